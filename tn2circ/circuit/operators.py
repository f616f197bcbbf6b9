"""Operators on circuits. Results share their operands' parameters, and so follow their training."""

import functools
from collections.abc import Callable, Iterable, Sequence
from operator import call
from typing import Any

from tn2circ.arrays import as_count, is_sequence
from tn2circ.circuit.circuit import Circuit
from tn2circ.errors import IntractableError, format_variables
from tn2circ.graph.expressions import Conjugate, Expression, Integral, Product, Square, Total

_MAX_SHARED = 16  # results of operators on one circuit, whose graphs and plans are kept


def multiply(a: Circuit, b: Circuit) -> Circuit:
    """Return the circuit of a(x) b(x), whose outputs are the Kronecker product of theirs.

    The two must split their shared variables compatibly. Weights stay factored,
    so layers of K units cost O(K^3) time and O(K^2) memory where they are integrated.
    """
    for name, circuit in (("a", a), ("b", b)):
        if fault := check_circuit(circuit, "multiply").expression.integration_fault:
            raise IntractableError(f"Cannot multiply `{name}`, because {fault}.")
    product = product_of(a, b)
    product.expression.graph  # noqa: B018  # building it finds incompatible splits now
    return product


def product_of(a: Circuit, b: Circuit) -> Circuit:
    """Return the product of circuits that are known to be compatible."""
    return derive(Product, [a, b])


def add(a: Circuit, b: Circuit, *others: Circuit) -> Circuit:
    """Return the circuit of a(x) + b(x), for any number of circuits with equally many outputs.

    A term is constant in the variables that it lacks. The result is structured, and so can
    be squared, if the terms' trees have a common refinement.
    """
    terms = [check_circuit(term, "add") for term in (a, b, *others)]
    if len(widths := {term.num_outputs for term in terms}) > 1:
        raise ValueError(
            f"Cannot add circuits with {' and '.join(map(str, sorted(widths)))} outputs. "
            "Put a Sum on top, to make them equally wide."
        )
    if any(term.expression.hidden for term in terms):
        raise ValueError(
            "Cannot add a circuit with hidden legs, which has no values until it is squared. "
            "Add the squares, or use a `Mixture`."
        )
    # A sum of sums is one sum, or adding in a loop would nest ever deeper.
    terms = [t for c in terms for t in (c.operands if type(c.expression) is Total else [c])]
    return derive(Total, terms)


def square(c: Circuit) -> Circuit:
    """Return the circuit of |c(x)|^2, summed over outputs and hidden legs, for a structured c.

    Its integral is the Z of `Squared(c)`. It shares the parameters of `c`, and adds none.
    """
    return derive(Square, [check_square(c)])


def check_square(c: Circuit) -> Circuit:
    """Return the circuit, if it can be squared."""
    if fault := check_circuit(c, "square").expression.structure.structure_fault:
        raise IntractableError(f"Cannot square this circuit, because {fault}.")
    return c


def conjugate(c: Circuit) -> Circuit:
    """Return the circuit of the complex conjugate of c(x), which shares the parameters of `c`."""
    return derive(Conjugate, [check_circuit(c, "conjugate")])


def integrate(c: Circuit, variables: Iterable[int] | int | None = None) -> Circuit:
    """Return the circuit with `variables`, or all of them, summed or integrated out.

    `c` must be smooth and decomposable. The other variables keep their numbers, so `x` keeps its
    columns. With none left, call the result without `x`, or use its `slog()` at any scale.
    """
    if fault := check_circuit(c, "integrate").expression.integration_fault:
        raise IntractableError(f"Cannot integrate this circuit, because {fault}.")
    chosen = c.scope if variables is None else frozenset(check_variables(c, variables))
    return derive(Integral, [c], chosen)


def derive(kind: Callable[..., Expression], operands: Sequence[Circuit], *fields: Any) -> Circuit:
    """Return the circuit of an operator's expression."""
    return Circuit.derive(shared(kind, operands, *fields), operands)


def shared(
    kind: Callable[..., Expression], operands: Sequence[Circuit], *fields: Any
) -> Expression:
    """Return that expression. Repeated calls, as in a training loop, share it and so its plans."""
    latest = operands[0].expression.memo(shared, lambda: functools.lru_cache(_MAX_SHARED)(call))
    return latest(kind, *(c.expression for c in operands), *fields)


def check_variables(c: Circuit, variables: Iterable[int] | int) -> list[int]:
    """Return distinct variables of the circuit's scope as a list."""
    listed = variables if is_sequence(variables) else [variables]
    chosen: dict[int, None] = {}
    for item in listed:  # type: ignore[union-attr]
        variable = as_count(item, "Each variable", minimum=0)
        if variable not in c.scope:
            raise ValueError(
                f"Variable {variable} is not in the circuit. "
                f"Choose from {format_variables(c.scope)}."
            )
        if variable in chosen:
            raise ValueError(f"Variable {variable} is listed twice. List each one once.")
        chosen[variable] = None
    return list(chosen)


def check_circuit(c: Circuit, operator: str) -> Circuit:
    if not isinstance(c, Circuit):
        raise TypeError(
            f"`{operator}` takes circuits, not a {type(c).__name__}. Use `to_circuit` on a "
            "network, or `p.circuit` or `p.mass` of a model."
        )
    return c
