"""Checking constructors for the kinds whose fields no public one takes as they are."""

from collections.abc import Sequence
from typing import get_args

from torch import Tensor

from tn2circ.circuit import Circuit, add, calculus
from tn2circ.graph import expressions
from tn2circ.graph.merging import Merging
from tn2circ.graph.powers import Raised
from tn2circ.layers import Contraction
from tn2circ.leaves import Leaf
from tn2circ.models import Mixture
from tn2circ.models.model import Model
from tn2circ.networks import TensorTrain


def train(
    cores: Sequence[Tensor],
    log_scale: float,
    truncation_error: float,
    leaves: Sequence[Leaf | None],
) -> TensorTrain:
    result = TensorTrain(cores, log_scale=log_scale, leaves=leaves or None)
    if truncation_error:
        result.truncation_error = truncation_error
    return result


def reciprocal(operand: Circuit) -> Circuit:
    if operand.scope or operand.expression.hidden:
        raise ValueError("Only a circuit without variables has a reciprocal.")
    return Circuit.derive(expressions.Reciprocal(operand.expression), [operand])


def mass(operand: Circuit) -> Circuit:
    if operand.num_outputs > 1 or operand.expression.hidden:
        raise ValueError("A mass has one output, and no hidden legs.")
    return Circuit.derive(expressions.Mass(operand.expression), [operand])


def total(operands: Sequence[Circuit]) -> Circuit:
    if len(operands) == 1 and not operands[0].expression.hidden:  # in a mixture of one model
        return Circuit.derive(expressions.Total(operands[0].expression), operands)
    return add(*operands)


def deterministic(operand: Circuit, merging: Merging) -> Circuit:
    if merging not in get_args(Merging):
        raise ValueError(f"Its merging is none of {get_args(Merging)}.")
    calculus.deterministic(operand, "A power or a logarithm")
    return calculus.proved(operand, merging)


def power(operand: Circuit, exponent: float, keeps_sign: bool) -> Circuit:
    form = calculus.deterministic(operand, "A power")
    if keeps_sign or not exponent.is_integer():
        return calculus.power(form, exponent)
    return calculus.derive(Raised, [form], exponent, False)  # of the absolute value, as in a square


def mixture(models: Sequence[Model], weights: Sequence[Circuit]) -> Mixture:
    plain = Circuit(Contraction([(1.0, ())], (), {})).expression.graph
    for weight in weights:
        is_plain = (
            isinstance(weight.expression, expressions.Base) and weight.expression.graph == plain
        )
        if (
            not is_plain
            or weight.dtype.is_complex
            or weight.log_scale
            or len(weight.store.weights) > 1
        ):
            raise ValueError("Each weight of a mixture is one real number.")
    return Mixture.of_factors(models, weights)
