"""A chain of operators between a chain and its conjugate, in three matrix products a site.

The message is in double precision, with one exponent. It is measured often enough that no term
can leave the float range, and if its entries drift too far apart for that, the plan takes over.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tn2circ.engine.chain import Chain, chain_of
from tn2circ.engine.seeds import pull_back
from tn2circ.engine.store import Snapshot
from tn2circ.graph.nodes import Node
from tn2circ.graph.weaving import Sandwich
from tn2circ.limits import check_size
from tn2circ.scaled import UnitScaled
from tn2circ.scaled.floats import double, log2_range

_RANGE = 960  # bits on either side of 1


class _Cores:
    """A chain's cores as (left, state*right), and the range of their entries."""

    def __init__(self, flat: Tensor, layout: np.ndarray) -> None:
        flat = flat[: (layout[:, 0] + layout[:, 1:4].prod(1)).max()]  # the operators may follow
        wide, self.range = flat.to(double(flat.dtype)), log2_range(flat)
        self.offsets = layout[:, 0].tolist()
        self.matrices = [
            wide.as_strided((left, states * right), (states * right, 1), offset)
            for offset, left, states, right, _ in layout.tolist()
        ]


class Operators:
    """The route for a `Sandwich`. Like the others, with None or False it leaves it to the plan."""

    def __init__(self, chain: Chain, sandwich: Sandwich, snapshot: Snapshot) -> None:
        self.chain, self._sandwich, self._snapshot = chain, sandwich, snapshot
        self._nodes = [sandwich.cores.get(variable) for variable in chain.variables.tolist()]
        self._sizes = 2 * max(sandwich.ranks) * chain.shapes.prod(1)  # of each site's products

    @classmethod
    def of(cls, sandwich: Sandwich, snapshot: Snapshot) -> "Operators | None":
        """Return the route, if the state is a chain and any bonds of the operators follow it."""
        if (chain := chain_of(sandwich.operand, snapshot)) is None:
            return None
        is_in_order = chain.variables[chain.variables >= 0].tolist() == list(sandwich.cores)
        return cls(chain, sandwich, snapshot) if is_in_order or max(sandwich.ranks) == 1 else None

    def forward(self) -> UnitScaled | None:
        check_size("This operator's message", [int(self._sizes.max())], 16, "Lower the ranks.")
        cores = self.chain.prepared(_Cores, self._snapshot)
        walked = cores and self._walk(cores.matrices, self._operators(), cores.range)
        return UnitScaled.of(*walked)[None] if walked else None

    def backward(self, adjoint: UnitScaled, gradients: Sequence[Tensor]) -> bool:
        check_size("This operator's gradient", [int(self._sizes.sum())], 16, "Lower the ranks.")
        if (cores := self.chain.prepared(_Cores, self._snapshot)) is None:
            return False
        matrices = [matrix.detach().requires_grad_() for matrix in cores.matrices]
        operators = {
            node: core.detach().requires_grad_() for node, core in self._operators().items()
        }
        with torch.enable_grad():
            walked = self._walk(matrices, operators, cores.range)
        if walked is None or not walked[0].requires_grad:
            return False
        value, exponent = walked
        seed = UnitScaled(adjoint.mantissa, adjoint.exponent + exponent).to_tensor(value.dtype)
        found = pull_back(value, [*matrices, *operators.values()], seed[0])

        def add(gradient: Tensor) -> None:
            for offset, part in zip(cores.offsets, found, strict=False):
                gradient[offset : offset + part.numel()] += part.flatten()

        # The adjoint of a unit that happens to be zero can overflow.
        is_finite = torch.stack([part.sum() for part in found]).sum().isfinite()
        if not (is_finite and self.chain.pull_back(self._snapshot, gradients, add)):
            return False
        for node, part in zip(operators, found[len(matrices) :], strict=True):
            self._snapshot.stack(node.op, gradients)[node.index] += part
        return True

    def _operators(self) -> dict[Node, Tensor]:
        nodes, dtype = dict.fromkeys(self._sandwich.cores.values()), double(self._snapshot.dtype)
        stacks = {op: self._snapshot.stack(op).to(dtype) for op in {node.op for node in nodes}}
        return {node: stacks[node.op][node.index] for node in nodes}

    def _walk(
        self, matrices: list[Tensor], operators: dict[Node, Tensor], bounds: tuple[float, float]
    ) -> tuple[Tensor, float] | None:
        """Return the outputs as mantissas and one exponent."""
        entries = [core.detach().flatten() for core in operators.values()]
        low, high = log2_range(torch.cat(entries)) if entries else (0, 0)
        shrinkage = -min(2 * bounds[0], 0) - min(low, 0)
        growth = max(2 * bounds[1], 0) + max(high, 0) + 2 * math.log2(self._sizes.max())
        message, exponent, room = matrices[0].new_ones(1, 1), 0.0, _RANGE + 0.0
        mixers: dict[tuple[Node, int], Tensor] = {}
        for core, node, (left, states, right) in zip(
            matrices, self._nodes, self.chain.shapes.tolist(), strict=True
        ):  # message: (left_c*bond, left)
            if (room := room - max(shrinkage, growth)) < 0:
                if not message.any():
                    return message.new_zeros(self._sandwich.num_outputs), 0.0
                least, top = log2_range(message.detach())
                if (room := _RANGE - (top - least) - max(shrinkage, growth)) < 0 or top < -_RANGE:
                    return None
                message, exponent = message * 2.0 ** -round(top), exponent + round(top)
            message = message.mm(core)  # (left_c*bond, state*right)
            if node:
                if (mixer := mixers.get((node, left))) is None:
                    mixer = operators[node].view(len(message) // left, states, states, -1)
                    mixer = mixer.permute(1, 3, 0, 2).flatten(2).flatten(0, 1)
                    mixer = mixers[node, left] = mixer.expand(left, -1, -1)
                message = mixer.bmm(message.view(left, -1, right))  # (left_c, out*bond, right)
            message = core.view(-1, right).mH.mm(message.view(left * states, -1)).view(-1, right)
        return message.view(right, -1, right).diagonal(0, 0, 2).sum(1), exponent
