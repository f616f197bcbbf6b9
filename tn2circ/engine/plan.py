"""Plans: a graph as a list of batched steps, with its costs known before anything runs."""

import functools
import itertools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from tn2circ.arrays import upload
from tn2circ.engine import steps
from tn2circ.engine.schedule import schedule, standardise
from tn2circ.engine.simplify import (
    Choose,
    Effect,
    Joint,
    Pick,
    Subcircuit,
    is_effect,
    reads_rows,
    simplify,
)
from tn2circ.engine.steps import Folds, Piece, Source, Step
from tn2circ.engine.store import Snapshot
from tn2circ.graph.nodes import (
    Add,
    Concat,
    Density,
    Einsum,
    Elementwise,
    Graph,
    Node,
    OneHot,
    Tabulated,
    Weight,
)
from tn2circ.scaled import contraction_path

Place = tuple[int, int]  # a step, and a fold of it


class Plan:
    """The steps that compute a graph's output, which is the only fold of the last one.

    It depends on the snapshot's layout and device, not on its values. With `for_posteriors`,
    its downward pass finds the shares of the leaves that rows may miss, and no gradients.
    With `shares_x`, the leaves read the same values in all rows, which differ only by effects.
    The weights of the `frozen` stores get no gradients.
    It serves any number of rows, but is laid out for about `num_rows`.

    Attributes:
        blocks: runs of steps, which the downward pass can compute again one at a time.
        lasting: the shared steps that rows read, and for gradients (True) that later blocks do.
        recordings: of its passes on a GPU.
        commits_once: whether the downward pass hands over all its findings together.
    """

    def __init__(
        self,
        graph: Graph,
        snapshot: Snapshot,
        num_rows: int = 1,
        for_posteriors: bool = False,
        shares_x: bool = False,
        frozen: frozenset[int] = frozenset(),
    ) -> None:
        self.steps: list[Step] = []
        self.blocks: list[range] = []
        self.num_rows, self.recordings = num_rows, dict[Hashable, Any]()
        self.shares_x, varies = shares_x, is_effect if shares_x else reads_rows
        graph = simplify(graph, for_posteriors, varies)
        self._nodes, blocks = schedule(graph, varies, num_rows, snapshot.device)
        self._snapshot, self._device = snapshot, snapshot.device
        self._for_posteriors, self._frozen = for_posteriors, frozen
        self.commits_once = for_posteriors or self._device.type != "cpu"
        self._places: dict[int, Place] = {}
        self._loads: dict[Weight, int] = {}
        self._indices: dict[int, list[int]] = {}  # the host's copy of each tensor of folds, by id
        self._adjoint_orders: dict[int, tuple[bool, Tensor | None]] = {}
        for block in blocks:
            start = len(self.steps)
            for group in block:
                step = self._add_group([self._nodes[k] for k in group])
                self._places.update((k, (step, fold)) for fold, k in enumerate(group))
            self.blocks.append(range(start, len(self.steps)))
        self.loads = list(self._loads.values())
        del self._nodes, self._snapshot, self._places, self._loads

        last_uses = {p.step: k for k, s in enumerate(self.steps) for p in _pieces(s)}
        self.releases: list[list[int]] = [[] for _ in self.steps]
        for step, last_use in last_uses.items():
            self.releases[last_use].append(step)
        self.kinds = set(map(type, self.steps))
        self.shared_steps = [k for k, step in enumerate(self.steps) if not step.has_rows]
        self.row_steps = [k for k, step in enumerate(self.steps) if step.has_rows]
        self._crossing = {
            k for block in self.blocks for k in block if last_uses.get(k, block.stop) >= block.stop
        }
        read = {p.step for k in self.row_steps for p in _pieces(self.steps[k])}
        self.lasting = {
            for_gradients: {*needed, *self.loads, len(self.steps) - 1} & set(self.shared_steps)
            for for_gradients, needed in ((False, read), (True, read | self._crossing))
        }

    def kept(self, num_rows: int, room: int) -> set[int]:
        """Return the steps that cross blocks, and those of the last blocks that fit in `room`."""
        start = self.blocks[-1].start
        for block, (shared, per_row) in zip(
            self.blocks[::-1], self._block_sizes[::-1], strict=True
        ):
            if (room := room - shared - num_rows * per_row) >= 0:
                start = block.start
        return self._crossing.union(self._costly, range(start, len(self.steps)))

    @functools.cached_property
    def num_operations(self) -> tuple[int, int]:
        """Multiply-adds that are done once, and for each row."""
        shared, per_row = (
            sum(self.steps[k].num_operations for k in part if type(self.steps[k]) is not steps.Load)
            for part in (self.shared_steps, self.row_steps)
        )
        return shared, per_row

    @functools.cached_property
    def num_weights(self) -> int:
        """The shared numbers that every chunk of rows is multiplied by."""
        return sum(
            step.num_folds * step.pairing.adjoints[1].num_units
            for step in self.steps
            if isinstance(step, steps.Contract) and step.sums_rows[1]
        )

    @functools.cached_property
    def num_values(self) -> dict[bool, tuple[int, int]]:
        """The peak count of numbers held, (shared, for each row), with and without gradients."""
        sizes = self._sizes

        def peak(part: list[int]) -> int:
            live = highest = 0
            for k in part:
                highest = max(highest, live := live + sizes[k])
                kind, released = self.steps[k].has_rows, set(self.releases[k]) - self.lasting[False]
                live -= sum(sizes[j] for j in released if self.steps[j].has_rows == kind)
            return highest

        shared, per_row = self._count(self._crossing | self.lasting[True])
        most_shared, most_per_row = map(max, zip(*self._block_sizes, strict=True))
        if self.commits_once:  # the findings, which are like the leaves' values, wait for the end
            per_row += sum(
                sizes[k]
                for k in self.row_steps
                if not self.steps[k].sources or isinstance(self.steps[k], steps.Gather)
            )
        return {
            False: (peak(self.shared_steps), peak(self.row_steps)),
            True: (shared + most_shared, per_row + most_per_row),
        }

    @functools.cached_property
    def num_numbers(self) -> tuple[int, int]:
        """The size of all values that are shared, and of those for each row."""
        return self._count(range(len(self.steps)))

    @functools.cached_property
    def _costly(self) -> list[int]:
        return [k for k, s in enumerate(self.steps) if isinstance(s, steps.Gram) and s.is_costly]

    @functools.cached_property
    def _sizes(self) -> list[int]:
        return [0 if isinstance(s, steps.Load) else s.num_folds * s.num_units for s in self.steps]

    @functools.cached_property
    def _block_sizes(self) -> list[tuple[int, int]]:
        return [self._count(set(block) - self._crossing) for block in self.blocks]

    def _count(self, part: Iterable[int]) -> tuple[int, int]:
        counts = [0, 0]
        for k in part:
            counts[self.steps[k].has_rows] += self._sizes[k]
        return counts[0], counts[1]

    def adjoint_order(self, step: int, folds: Sequence[Folds | None]) -> tuple[bool, Tensor | None]:
        """Say how adjoints of these folds of a step, concatenated, make up that of the step.

        Either each fold is there once, (True, the order or None), or they add up, (False, index).
        """
        if step not in self._adjoint_orders:
            every = list(range(self.steps[step].num_folds))
            parts = [
                self._indices[id(part)] if isinstance(part, Tensor) else steps.take(every, part)
                for part in folds
            ]
            if sorted(index := list(itertools.chain(*parts))) == every:
                order = (True, None if index == every else self._tensor(index).argsort())
            else:
                order = (False, self._tensor(index))
            self._adjoint_orders[step] = order
        return self._adjoint_orders[step]

    def _add(self, step: Step) -> int:
        self.steps.append(step)
        return len(self.steps) - 1

    def _add_group(self, nodes: list[Node]) -> int:
        op, count = nodes[0].op, len(nodes)
        columns = list(zip(*(node.inputs for node in nodes), strict=True))
        if isinstance(op, Einsum):
            return self._add_einsum(op, columns)
        if isinstance(op, Concat):
            columns = list(itertools.compress(columns, op.widths))
        if isinstance(op, Add | Concat | Elementwise):
            sources = tuple(map(self._source, columns))
            head = count, op.num_units, *self._needs(sources), sources
            kind = steps.Total if isinstance(op, Add) else steps.Join
            return self._add(steps.Apply(*head, op) if isinstance(op, Elementwise) else kind(*head))
        if isinstance(op, Effect):
            sources = tuple(map(self._source, columns))
            return self._add(steps.Call(count, op.num_units, True, False, sources, op))
        if isinstance(op, Tabulated):
            head = count, op.num_units, False, not self._for_posteriors, ()
            return self._add(steps.Tabulate(*head, op.family, self._parameters(nodes, 1)))
        if isinstance(op, Density | Joint):
            return self._add_densities(nodes)
        variables, finds_shares = self._tensor([node.index for node in nodes]), self._for_posteriors
        has_rows = not self.shares_x
        if isinstance(op, Pick | Choose):
            sources = tuple(map(self._source, columns))
            head = count, op.num_units, True, self._needs(sources)[1], sources
            if isinstance(op, Choose):
                return self._add(steps.Select(*head, variables))
            return self._add(steps.Gather(*head, op.shape, variables, self._table(op, columns[0])))
        if isinstance(op, OneHot) and op.evidence:
            head = count, op.num_units, has_rows, finds_shares or op.evidence.width > 0, ()
            return self._add(steps.Weigh(*head, variables, op.evidence, finds_shares))
        if isinstance(op, OneHot):
            return self._add(steps.Indicate(count, op.num_units, has_rows, False, (), variables))
        if isinstance(op, Subcircuit):
            trains = not (finds_shares or op.stores <= self._frozen)
            return self._add(steps.Delegate(count, op.num_units, True, trains, (), op))
        return self._add(steps.Constant(count, op.num_units, False, False, (), op))

    def _add_densities(self, nodes: list[Node]) -> int:
        ops = [node.op.density if isinstance(node.op, Joint) else node.op for node in nodes]
        count, (op, _) = getattr(nodes[0].op, "count", 1), standardise(ops[0])
        constants = [standardise(own)[1] for own in ops for _ in range(count)]
        step = steps.Evaluate(
            len(nodes),
            op.num_units,
            not (op.is_integrated or self.shares_x),
            bool(op.evidence) or not self._for_posteriors,
            (),
            op,
            self._tensor([node.index for node in nodes]).flatten(),
            self._parameters(nodes, count),
            upload(constants, self._device, torch.float64)[:, None],
            self._for_posteriors,
        )
        return self._add(step)

    def _parameters(self, nodes: list[Node], count: int) -> tuple[tuple[Weight, Tensor], ...]:
        """Return where each parameter is stored, for nodes that each stand for `count` leaves."""
        stride = len(nodes[0].inputs) // count
        columns = [
            [self._nodes[k] for n in nodes for k in n.inputs[p::stride]] for p in range(stride)
        ]
        return tuple((c[0].op, self._tensor([weight.index for weight in c])) for c in columns)

    def _add_einsum(self, op: Einsum, columns: list[tuple[int, ...]]) -> int:
        count, sources = len(columns[0]), list(map(self._source, columns, op.conjugated))
        is_gram = _is_gram(op) and columns[0] == columns[1]
        needs = [self._needs([source]) for source in sources]
        inputs = [[self.steps[piece.step] for piece in source.pieces] for source in sources]
        messages = [
            own for own in inputs if isinstance(own[0], steps.Contract | steps.Total | steps.Select)
        ]
        for message in itertools.chain(*messages):
            message.fan_in = max(message.fan_in, len(messages))
        path = contraction_path(op.inputs, op.output, op.sizes, tuple([n[0] for n in needs]))
        for position, (left, right, pairing) in enumerate(path, 1):
            (has_rows, left_gradient), (right_rows, right_gradient) = needs[left], needs[right]
            needs.append((has_rows, left_gradient or right_gradient))
            step = (steps.Gram if is_gram else steps.Contract)(
                count,
                pairing.num_units,
                *needs[-1],
                (sources[left], sources[right]),
                pairing,
                ends_node=position == len(path),
                sums_rows=(False, has_rows and not right_rows),
                differentiates=(left_gradient, right_gradient),
            )
            if isinstance(step, steps.Gram):
                step.table = self._gram_table(op, columns[0], sources[0])
            sources.append(Source((Piece(self._add(step), None, None),)))
        return len(self.steps) - 1

    def _table(self, op: Pick, numbers: Sequence[int]) -> tuple[Weight, Tensor] | None:
        """Return the stored matrices that a pick takes whole rows of, if it does."""
        weight, nodes = self._nodes[numbers[0]].op, [self._nodes[k] for k in numbers]
        if not isinstance(weight, Weight) or weight.transposed:
            return None
        if op.shape != (1, *self._snapshot.block(weight).shape[1:]):
            return None
        return weight, self._tensor([node.index for node in nodes])

    def _gram_table(
        self, op: Einsum, numbers: Sequence[int], source: Source
    ) -> tuple[Weight, slice | None] | None:
        shape = Pick((1, op.sizes[op.inputs[0][0]], op.sizes[op.inputs[0][1]]))
        table, folds = self._table(shape, numbers), source.pieces[0].folds
        if table is None or source.is_conjugated or isinstance(folds, Tensor):
            return None
        return table[0], folds

    def _needs(self, sources: Sequence[Source]) -> tuple[bool, bool]:
        """Return whether any source has rows, and whether any has a gradient."""
        inputs = [self.steps[piece.step] for source in sources for piece in source.pieces]
        return inputs[0].has_rows, any([step.has_gradient for step in inputs])

    def _place(self, number: int) -> Place:
        op, _, index = self._nodes[number]
        if not isinstance(op, Weight):
            return self._places[number]
        if op not in self._loads:
            count = self._snapshot.block(op).shape[0]
            trains = not (self._for_posteriors or op.store in self._frozen)
            self._loads[op] = self._add(steps.Load(count, op.num_units, False, trains, (), op))
        return self._loads[op], index

    def _source(self, numbers: Sequence[int], is_conjugated: bool = False) -> Source:
        by_step: dict[int, tuple[list[int], list[int]]] = {}
        for place, (step, fold) in enumerate(map(self._place, numbers)):
            folds, places = by_step.setdefault(step, ([], []))
            folds.append(fold)
            places.append(place)
        pieces = tuple(
            Piece(step, self._index(f, self.steps[step].num_folds), self._index(p, len(numbers)))
            for step, (f, p) in by_step.items()
        )
        joined = [place for _, places in by_step.values() for place in places]
        order = None if joined == sorted(joined) else self._tensor(joined).argsort()
        return Source(pieces, order, is_conjugated)

    def _index(self, folds: list[int], total: int) -> Folds | None:
        """Return the cheapest index that takes these folds: a slice makes no copy."""
        stride = folds[1] - folds[0] if len(folds) > 1 else 1
        if stride <= 0 or any(b - a != stride for a, b in itertools.pairwise(folds)):
            self._indices[id(index := self._tensor(folds))] = folds
            return index
        return None if len(folds) == total else slice(folds[0], folds[-1] + 1, stride)

    def _tensor(self, numbers: list[int]) -> Tensor:
        return upload(numbers, self._device)


def _is_gram(op: Einsum) -> bool:
    """Return whether an einsum is `sa,sb->ab`, with one operand conjugated."""
    if len(op.inputs) != 2 or op.conjugated[0] == op.conjugated[1]:
        return False
    a, b = op.inputs
    return (
        len(a) == len(b) == 2
        and a[0] == b[0]
        and op.output == (a[1], b[1])
        and op.sizes[a[1]] == op.sizes[b[1]]
    )


def _pieces(step: Step) -> list[Piece]:
    return [piece for source in step.sources for piece in source.pieces]
