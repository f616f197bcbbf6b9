"""Powers, quotients, logarithms and exponentials of circuits.

They rely on properties of the weights' values. Each result checks them again whenever the
parameters have changed, and so does whatever is made from it.
"""

import functools
from collections.abc import Callable
from typing import get_args

import torch

from tn2circ.arrays import as_finite
from tn2circ.circuit.circuit import Circuit
from tn2circ.circuit.determinism import has_one_term
from tn2circ.circuit.exponential import Exponential, is_additive
from tn2circ.circuit.operators import check_circuit, derive, multiply, shared
from tn2circ.circuit.slopes import Logarithm
from tn2circ.circuit.zeros import has_zeros, on_cpu, zeros_of
from tn2circ.engine.store import Storage
from tn2circ.errors import IntractableError
from tn2circ.graph.expressions import Conjugate, Integral, Mass, Product, Square, Total
from tn2circ.graph.merging import Merging
from tn2circ.graph.powers import Deterministic, Raised
from tn2circ.limits import check_size


def power(c: Circuit, alpha: float) -> Circuit:
    """Return the circuit of c(x)^alpha, which is 0 wherever c is.

    A deterministic circuit takes any real exponent, and gains no units; a fractional one needs
    non-negative weights. Any other must be structured, and takes 1, 2, 3... by multiplying.

    A result that relies on determinism follows the training of `c` for as long as its zero
    weights stay the same, and from then on raises `IntractableError`.
    """
    c, alpha = check_circuit(c, "power"), as_finite(alpha, "alpha")
    is_natural = alpha.is_integer() and alpha > 0
    if form := find_deterministic(c) if is_natural else deterministic(c, f"The power {alpha:g}"):
        if alpha.is_integer():
            return derive(Raised, [form], alpha, not c.expression.is_mass)
        return _non_negative(derive(Raised, [form], alpha, False), c, "A fractional power")
    if alpha == 1:
        return c
    if fault := (structure := c.expression.structure).structure_fault:
        raise IntractableError(f"Cannot raise this circuit to a power, because {fault}.")
    _check_one_output(c, "A power of a circuit that is not deterministic")

    def widest() -> int:
        nodes = zip(c.expression.graph, structure.scopes, strict=True)
        return max([2, *[node.op.num_units for node, scope in nodes if scope and node.inputs]])

    shape = [c.expression.memo(power, widest)] * int(min(alpha, 64))
    check_size(f"The power {alpha:g} of this circuit", shape, 8)
    return _product([c] * int(alpha))


def quotient(a: Circuit, b: Circuit) -> Circuit:
    """Return the circuit of a(x) / b(x), and 0 where b is 0.

    It is `a` times `power(b, -1)`, so `b` must be deterministic, and compatible with `a`.
    """
    deterministic(check_circuit(b, "quotient"), "A quotient by `b`")
    return multiply(check_circuit(a, "quotient"), power(b, -1))


def log(c: Circuit) -> Circuit:
    """Return the circuit of log c(x), and 0 where c is 0.

    `c` must be deterministic and non-negative. The result has twice its units and the same tree,
    so that `integrate(multiply(c, log(c)))` is exact. As after `power`, the zeros must stay.
    """
    form = deterministic(check_circuit(c, "log"), "A logarithm")
    return _non_negative(derive(Logarithm, [form]), c, "A logarithm")


def exp(c: Circuit) -> Circuit:
    """Return the circuit of exp(c(x)), where c is a sum of functions of one discrete variable each.

    The result is fully factorised, and so is compatible with any circuit.
    """
    _check_one_output(check_circuit(c, "exp"), "An exponential")
    if isinstance(c.expression, Total):
        return _product([exp(term) for term in c.operands])
    _check_discrete(c, "An exponential")
    return _guarded(derive(Exponential, [c]), functools.partial(_check_additive, c))


def deterministic(c: Circuit, what: str) -> Circuit:
    """Return an equal circuit whose weights can be raised one by one, or say why there is none."""
    _check_discrete(c, what)
    if form := find_deterministic(c):
        return form
    cause = c.expression.structure.structure_fault
    raise IntractableError(
        f"{what} needs a deterministic circuit, but "
        f"{cause or 'the zeros of this one do not prove that each sum has one non-zero term'}."
    )


def find_deterministic(c: Circuit) -> Circuit | None:
    """Return that circuit, if there is one. A square becomes a power, with no more units."""
    expression, operands = c.expression, c.operands
    if expression.hidden or 0 in expression.num_states.values():
        return None
    if isinstance(expression, Deterministic | Raised):
        return c
    if isinstance(expression, Mass):
        return find_deterministic(operands[0])
    if isinstance(expression, Square) and operands[0].num_outputs == 1:
        form = find_deterministic(operands[0])
        if form or not operands[0].expression.hidden:
            return form and derive(Raised, [form], 2.0, False)
    if isinstance(expression, Product) and all(forms := list(map(find_deterministic, operands))):
        return derive(Product, forms)  # type: ignore[arg-type]
    mergings = get_args(Merging)[: 1 if isinstance(expression, Product | Square) else None]
    return next((proved(c, merging) for merging in mergings if _proves(c, merging)), None)


def proved(c: Circuit, merging: Merging) -> Circuit:
    """Return a circuit that is known to be deterministic, for as long as its zeros stay."""
    check = functools.partial(_check_zeros, c, zeros_of(c.snapshot()), merging)
    return _guarded(derive(Deterministic, [c], merging), check)


def _proves(c: Circuit, merging: Merging) -> bool:
    if merging == "none" or c.expression.structure.structure_fault:
        return c.is_deterministic
    return has_one_term(shared(Deterministic, [c], merging), c.storage)


def _check_zeros(c: Circuit, zeros: list[torch.Tensor], merging: Merging) -> None:
    if not (has_zeros(c.snapshot(), zeros) and _proves(c, merging)):
        raise IntractableError(
            "The zero pattern of a deterministic circuit has changed since its power, quotient or "
            "logarithm was taken. Call that operator again. Train it as a `Monotone` model, or by "
            "the operator's result alone, for its zeros to stay."
        )


def _non_negative(result: Circuit, c: Circuit, what: str) -> Circuit:
    return _guarded(result, functools.partial(_check_sign, c, what))


def _check_sign(c: Circuit, what: str) -> None:
    if c.expression.is_mass:
        return
    if isinstance(c.expression, Product | Total | Integral | Conjugate | Deterministic):
        for operand in c.operands:
            _check_sign(operand, what)
    elif fault := c.monotonicity_fault:
        raise ValueError(
            f"{what} needs real, non-negative weights, but {fault}. For one of |c|, start from "
            "`power(square(c), 0.5)`."
        )


def _check_additive(c: Circuit) -> None:
    expression, structure = c.expression, c.expression.structure

    def test() -> bool:  # without a product, there is nothing to compute
        return not structure.splits or is_additive(expression, on_cpu(c.storage))

    fault = expression.hidden or structure.decomposability_fault
    if fault or not c.snapshot().memo(is_additive, test, expression):
        raise IntractableError(
            "An exponential needs a sum of functions of one variable each, but this circuit "
            "multiplies some, or has come to by training. Build it with `add`, from one circuit "
            "for each variable."
        )


def _check_discrete(c: Circuit, what: str) -> None:
    for variable in [k for k, count in c.expression.num_states.items() if not count][:1]:
        raise IntractableError(f"{what} needs discrete variables, but {variable} is continuous.")


def _check_one_output(c: Circuit, what: str) -> None:
    if c.num_outputs > 1 or c.expression.hidden:
        raise ValueError(
            f"{what} needs one output and no hidden legs, but this circuit has {c.num_outputs} "
            f"and {len(c.expression.hidden)}. Put a Sum with one output on top, or square it."
        )


def _guarded(result: Circuit, check: Callable[[], None]) -> Circuit:
    check()
    result.storage = Storage(result.storage.stores, [*result.storage.checks, check])
    return result


def _product(factors: list[Circuit]) -> Circuit:
    middle = len(factors) // 2
    if not middle:
        return factors[0]
    return derive(Product, [_product(factors[:middle]), _product(factors[middle:])])
