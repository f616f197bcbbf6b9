"""Model counting, with or without weights."""

from torch import Tensor

from tn2circ.arrays import ArrayLike
from tn2circ.circuit import Circuit, integrate
from tn2circ.engine.evaluate import evaluate
from tn2circ.models.evidence import read_evidence
from tn2circ.models.masses import Masses
from tn2circ.models.signs import check_monotone


def count(constraint: Circuit, weights: ArrayLike = None, *, log: bool = False) -> Tensor:
    """Return the number of rows that satisfy a constraint, which is exact below 2^53.

    With `weights`, (*batch, variable, max states), each row counts by the product of its states'
    weights, and the result is (*batch,) and differentiable. `log` gives its log, at any scale.
    """
    total = integrate(constraint)
    check_monotone(constraint, "Counting", "Use `integrate` for other circuits.")
    if weights is None:
        return total.slog()[1] if log else total()
    evidence = read_evidence(constraint, None, None, weights)
    masses = Masses(constraint, is_squared=False)
    if log:
        values = masses.log_masses(evidence) + constraint.log_scale
    else:  # not through the logarithm, which has no gradient at 0
        pattern = masses.cheapest(evidence, len(evidence.x))
        values = constraint.plain(
            lambda usual: evaluate([pattern], constraint.storage, evidence.x, usual)[0]
        )
    return values.reshape(evidence.batch).to(constraint.dtype)
