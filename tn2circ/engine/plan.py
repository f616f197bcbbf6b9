"""Plans: a graph as a list of batched steps, with its costs known before anything runs."""

import functools
import itertools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from torch import Tensor

from tn2circ.arrays import upload
from tn2circ.engine import steps
from tn2circ.engine.folding import Folder
from tn2circ.engine.schedule import schedule
from tn2circ.engine.simplify import (
    is_effect,
    reads_rows,
    simplify,
)
from tn2circ.engine.steps import Folds, Piece, Step
from tn2circ.engine.store import Snapshot
from tn2circ.graph.nodes import (
    Graph,
)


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
        self.num_rows, self.shares_x, self._device = num_rows, shares_x, snapshot.device
        self.commits_once = for_posteriors or self._device.type != "cpu"
        self.recordings: dict[Hashable, Any] = {}
        self._adjoint_orders: dict[int, tuple[bool, Tensor | None]] = {}

        varies = is_effect if shares_x else reads_rows
        graph = simplify(graph, for_posteriors, varies)
        nodes, blocks = schedule(graph, varies, num_rows, self._device)
        folder = Folder(nodes, snapshot, for_posteriors, shares_x, frozen)
        self.blocks = list(map(folder.add_block, blocks))
        self.steps, self._indices = folder.steps, folder.indices
        self.loads = list(folder.loads.values())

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
                order = (True, None if index == every else upload(index, self._device).argsort())
            else:
                order = (False, upload(index, self._device))
            self._adjoint_orders[step] = order
        return self._adjoint_orders[step]


def _pieces(step: Step) -> list[Piece]:
    return [piece for source in step.sources for piece in source.pieces]
