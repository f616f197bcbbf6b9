"""The check that a circuit is non-negative, and so can be a mass."""

from tn2circ.circuit import Circuit
from tn2circ.graph.expressions import Conjugate, Integral, Product, Total


def monotone_parts(circuit: Circuit, what: str, remedy: str) -> list[Circuit]:
    """Return the checked parts of a function that are non-negative only by their weights."""
    parts, pending = [], [circuit]
    while pending:
        part = pending.pop()
        if type(part.expression) in (Product, Total, Integral, Conjugate) and part.num_outputs == 1:
            pending += part.operands
        elif not part.expression.is_mass:
            check_monotone(part, what, remedy)
            parts.append(part)
    return parts


def check_monotone(circuit: Circuit, what: str, remedy: str) -> None:
    """Raise unless a circuit is one function, with nothing negative in it."""
    if fault := circuit.monotonicity_fault:
        raise ValueError(f"{what} needs real, non-negative weights, but {fault}. {remedy}")
    if circuit.expression.hidden:
        raise ValueError(f"{what} has no hidden legs, which are summed after squaring. {remedy}")
    if circuit.num_outputs > 1:
        raise ValueError(
            f"{what} needs one output, but this circuit has {circuit.num_outputs}. "
            "Put a Sum with one output on top."
        )
