"""One circuit at some rows: the choice between its plan and the chain kernels."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tn2circ.engine import passes
from tn2circ.engine.chain import Chain, find_sites
from tn2circ.engine.plan import Plan
from tn2circ.engine.store import Snapshot
from tn2circ.graph.expressions import Base, Expression, Integral, Square
from tn2circ.scaled import UnitScaled
from tn2circ.scaled.floats import double


class Job:
    """The outputs of `expression`, for each row of `x`, or once if it has no variables."""

    def __init__(self, expression: Expression, snapshot: Snapshot, x: Tensor) -> None:
        self._expression, self._snapshot = expression, snapshot
        self._x = x if expression.num_states else x.new_empty(1, 0)
        self._is_mass = isinstance(expression, Integral) and isinstance(expression.operand, Square)
        self._chain_rows = None if self._is_mass else self._x
        self._is_double = False

    def forward(self) -> UnitScaled:
        if self._expression.num_states:
            result, self._is_double = self._solve()
            return result
        result, self._is_double = self._snapshot.memo(self._expression, self._solve)
        return result.move(torch.clone)

    def backward(self, adjoint: UnitScaled, gradients: Sequence[Tensor]) -> None:
        """Add to `gradients`, which are like the snapshot's flats, and then perhaps like `x`."""
        if not len(self._x):
            return
        chain, snapshot = self._chain(), self._snapshot
        if not (chain and chain.backward(snapshot, self._chain_rows, adjoint, gradients[0])):
            passes.backward(self._plan(), snapshot, self._x, adjoint, gradients, self._is_double)

    def _solve(self) -> tuple[UnitScaled, bool]:
        """Return the outputs, and whether they needed more precision than the model has."""
        result = self._compute()
        if not self._is_mass:
            return result, False
        mass, dtype = result.mantissa.real, self._snapshot.dtype
        is_lost = mass < 0 if self._expression.num_states else mass <= 0
        if dtype != double(dtype) and is_lost.any():
            self._is_double = True
            result = self._compute()
        mass = result.mantissa.real.clamp(min=0)
        exponent = result.exponent.masked_fill(mass == 0, -math.inf)
        return UnitScaled(mass.to(result.mantissa.dtype), exponent), self._is_double

    def _compute(self) -> UnitScaled:
        if not len(self._x):
            shape, dtype = (0, self._expression.num_outputs), self._snapshot.dtype
            return UnitScaled.of(self._x.new_zeros(shape, dtype=dtype))
        chain = self._chain()
        result = chain.forward(self._snapshot, self._chain_rows) if chain else None
        if result is None:
            return passes.forward(self._plan(), self._snapshot, self._x, self._is_double)
        return result

    def _plan(self) -> Plan:
        expression, snapshot = self._expression, self._snapshot
        return expression.memo(
            snapshot.device, lambda: Plan(expression.build(frozenset()), snapshot)
        )

    def _chain(self) -> Chain | None:
        """Return the chain whose values, sum or squared norm this job is, if there is one."""
        base, snapshot = self._expression, self._snapshot
        if isinstance(base, Integral) and not base.num_states:
            base = base.operand.operand if self._is_mass else base.operand
        if self._is_double or not isinstance(base, Base):
            return None
        if (sites := base.memo("sites", lambda: find_sites(base.graph))) is None:
            return None
        sums_states = base is not self._expression and not self._is_mass
        key = (Chain, sums_states, snapshot.dtype)
        return base.memo(key, lambda: Chain(sites, snapshot, sums_states))
