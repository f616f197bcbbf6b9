"""The ways to compute a job on a chain. With None or False, each leaves a job to the plan."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tn2circ.engine.chain import Chain, chain_of, kernels, purified_chain_of
from tn2circ.engine.gpu.masks import Masked
from tn2circ.engine.sandwiches import Operators
from tn2circ.engine.store import Snapshot
from tn2circ.graph.expressions import Expression, Integral, Marginal, Square
from tn2circ.graph.nodes import Partial
from tn2circ.graph.weaving import Sandwich
from tn2circ.limits import chunks
from tn2circ.scaled import UnitScaled


class Vectors:
    """A vector for each row: amplitudes, and a monotone chain's sums."""

    def __init__(self, chain: Chain, snapshot: Snapshot, x: Tensor) -> None:
        self.chain, self._snapshot, self._x = chain, snapshot, x
        self.work = chain.row_work * len(x)

    def forward(self) -> UnitScaled | None:
        if packed := self.chain.packed(self._snapshot, self.work):
            return kernels().values(packed, self._x)
        plain = self.chain.plain(self._snapshot)
        return plain.values(self._x) if plain else None

    def backward(self, adjoint: UnitScaled, gradients: Sequence[Tensor]) -> bool:
        packed = self.chain.packed(self._snapshot, self.work, is_gradient=True)
        if packed is None:
            plain = self.chain.plain(self._snapshot)
            found = plain.value_gradient(self._x, adjoint) if plain else None
            return self.chain.add_gradient(self._snapshot, gradients, found)

        def add(gradient: Tensor) -> None:
            kernels().add_value_gradients(packed, self._x, adjoint, gradient)

        return self.chain.pull_back(self._snapshot, gradients, add)


class Grams:
    """A Gram matrix for each row: the squared norm under its evidence, or under none."""

    def __init__(
        self, chain: Chain, snapshot: Snapshot, x: Tensor, evidence: Partial | None
    ) -> None:
        self.chain, self._snapshot, self._x, self._evidence = chain, snapshot, x, evidence
        self.work = chain.gram_work * len(x)

    def forward(self) -> UnitScaled | None:
        if packed := self.chain.packed_for_grams(self._snapshot, self.work):
            parts = [kernels().masses(packed, self._weights(rows)) for rows in self._chunks()]
            return UnitScaled.cat(parts)
        if masked := self._masked():
            return masked.masses()
        plain = None if self._evidence else self.chain.plain(self._snapshot)
        return plain.squared_norm() if plain else None

    def backward(self, adjoint: UnitScaled, gradients: Sequence[Tensor]) -> bool:
        packed = self.chain.packed_for_grams(self._snapshot, self.work, is_gradient=True)
        if masked := self._masked():
            return self.chain.add_gradient(self._snapshot, gradients, masked.gradient(adjoint))
        if packed is None:
            plain = None if self._evidence else self.chain.plain(self._snapshot)
            found = plain.norm_gradient(adjoint) if plain else None
            return self.chain.add_gradient(self._snapshot, gradients, found)
        evidence, slopes = self._evidence or Partial(0), list[np.ndarray]()
        wants_slopes = evidence.width > 0 and len(gradients) > len(self._snapshot.flats)

        def add(gradient: Tensor) -> None:
            for rows in self._chunks():
                arguments = packed, self._weights(rows), adjoint[rows], gradient, wants_slopes
                slopes.append(kernels().differentiate_masses(*arguments))

        if not self.chain.pull_back(self._snapshot, gradients, add):
            return False
        for rows, own in zip(self._chunks(), slopes, strict=True) if wants_slopes else ():
            is_allowed = self.chain.state_weights(self._x[rows], evidence, is_soft=False)
            target = gradients[-1][rows, evidence.first :].unflatten(1, (-1, evidence.width))
            self._scatter(np.where(is_allowed > 0, own, 0), target)
        return True

    def posteriors(self, inverse_mass: UnitScaled, probabilities: Tensor) -> bool:
        """Add each state's probability to `probabilities`, (row, variable, state)."""
        if masked := self._masked():
            return masked.posteriors(inverse_mass, probabilities)
        if packed := self.chain.packed_for_grams(self._snapshot, 3 * self.work):
            for rows in self._chunks():
                weights = self._weights(rows)
                shares = kernels().state_shares(packed, weights, inverse_mass[rows])
                self._scatter(shares, probabilities[rows])
        return bool(packed)

    def _masked(self) -> Masked | None:
        return self._evidence and self.chain.masked(self._snapshot, self._x, self._evidence)

    def _chunks(self) -> list[slice]:
        return chunks(len(self._x), self.chain.weights_bytes)

    def _weights(self, rows: slice) -> np.ndarray | None:
        return self.chain.state_weights(self._x[rows], self._evidence) if self._evidence else None

    def _scatter(self, values: np.ndarray, target: Tensor) -> None:
        variables, states = self.chain.slots()
        used = variables >= 0
        index = (torch.from_numpy(variables[used]), torch.from_numpy(states[used]))
        terms = torch.from_numpy(values[:, used].T).to(target.dtype)
        target.permute(1, 2, 0).index_put_(index, terms, accumulate=True)


Route = Vectors | Grams | Operators


def chain_route(expression: Expression, snapshot: Snapshot, x: Tensor) -> Route | None:
    """Return the route for a chain's values, or for its sum or squared norm over whole rows."""
    if isinstance(expression, Sandwich):
        return Operators.of(expression, snapshot)
    base, is_squared, evidence = expression, False, None
    if isinstance(expression, Integral) and not expression.num_states:
        is_squared = isinstance(expression.operand, Square)
        base = expression.operand.operand if is_squared else expression.operand
    elif isinstance(expression, Marginal) and expression.is_all_mixed:
        base, is_squared, evidence = expression.operand, expression.is_squared, expression.evidence
    elif isinstance(expression, Square) and expression.operand.hidden:
        base, is_squared, evidence = expression.operand, True, Partial(x.shape[1])
    if is_squared or base is expression:
        chain = (purified_chain_of if base.hidden and is_squared else chain_of)(base, snapshot)
        if chain is None:
            return None
        return Grams(chain, snapshot, x, evidence) if is_squared else Vectors(chain, snapshot, x)
    if evidence and evidence.width:
        return None
    chain = chain_of(base, snapshot, "each and sum" if evidence else "sum")
    if chain is None:
        return None
    return Vectors(chain, snapshot, chain.with_missing_states(x) if evidence else x)
