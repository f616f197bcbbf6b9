"""Groups of like nodes, each turned into the batched steps that compute them."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from tn2circ.arrays import upload
from tn2circ.engine import steps
from tn2circ.engine.schedule import standardise
from tn2circ.engine.simplify import (
    Choose,
    Effect,
    Joint,
    Pick,
    Subcircuit,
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


class Folder:
    """It collects `steps` as it is given a graph's groups, inputs first. See `Plan` for options.

    Attributes:
        loads: the step that reads each group of weights.
        indices: the host's copy of each tensor of folds, by its id.
    """

    def __init__(
        self,
        nodes: Graph,
        snapshot: Snapshot,
        for_posteriors: bool,
        shares_x: bool,
        frozen: frozenset[int],
    ) -> None:
        self._nodes, self._snapshot, self._device = nodes, snapshot, snapshot.device
        self._for_posteriors, self._shares_x, self._frozen = for_posteriors, shares_x, frozen
        self.steps: list[Step] = []
        self.loads: dict[Weight, int] = {}
        self.indices: dict[int, list[int]] = {}
        self._places: dict[int, Place] = {}

    def add_block(self, groups: list[list[int]]) -> range:
        """Return the numbers of the steps that compute these groups."""
        start = len(self.steps)
        for group in groups:
            step = self._add_group([self._nodes[k] for k in group])
            self._places.update((k, (step, fold)) for fold, k in enumerate(group))
        return range(start, len(self.steps))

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
        has_rows = not self._shares_x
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
            not (op.is_integrated or self._shares_x),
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
        if op not in self.loads:
            count = self._snapshot.block(op).shape[0]
            trains = not (self._for_posteriors or op.store in self._frozen)
            self.loads[op] = self._add(steps.Load(count, op.num_units, False, trains, (), op))
        return self.loads[op], index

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
            self.indices[id(index := self._tensor(folds))] = folds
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
