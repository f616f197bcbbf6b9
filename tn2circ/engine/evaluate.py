"""The engine's entry point, as one differentiable torch function.

The backward pass needs only the inputs, and computes again whatever the forward pass did not
keep. So memory stays bounded when gradients are recorded, and cached results serve then too.
"""

import contextvars
import inspect
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from tn2circ.arrays import common_device
from tn2circ.engine.jobs import Job
from tn2circ.engine.store import Snapshot, Storage
from tn2circ.graph.expressions import Expression, Square
from tn2circ.limits import computing_on, uncompiled
from tn2circ.scaled import UnitScaled

_FEW_OUTPUTS = 16


@uncompiled
def evaluate(
    expressions: Sequence[Expression], storage: Storage, x: Tensor, usual_exponent: float = 0.0
) -> list[UnitScaled]:
    """Return each expression's outputs as (row, output), without the stores' `log_scale`.

    An expression without variables gives one row. `x` is (row, column), and already checked.
    For gradients, the mantissa of a zero counts as having `usual_exponent`.
    """
    if any([expression.hidden for expression in expressions]):
        raise ValueError(
            "This circuit has hidden legs, which are summed after squaring, so it has no values "
            "of its own. Use `square(circuit)` or `Squared(circuit)`."
        )
    operands = [e.operand if _squares_afterwards(e) else e for e in expressions]
    flats = storage.flats
    x = x.to(common_device(flats)) if len(storage.stores) > 1 else x
    outputs = _Evaluate.apply(_Call(operands, storage, usual_exponent), x, *flats)
    values = map(UnitScaled, outputs[::2], outputs[1::2])
    return [
        value if operand is expression else (value * value.conj()).sum(1)[:, None]
        for expression, operand, value in zip(expressions, operands, values, strict=True)
    ]


def _squares_afterwards(expression: Expression) -> bool:
    """A square with few outputs is its operand's values, squared, and so gets its kernels."""
    return (
        isinstance(expression, Square)
        and expression.operand.num_outputs <= _FEW_OUTPUTS
        and not expression.operand.hidden
    )


class _Call:
    """What the backward pass needs to know of the forward one."""

    snapshot: Snapshot
    jobs: list[Job]
    exponents: list[Tensor]

    def __init__(
        self, expressions: Sequence[Expression], storage: Storage, usual_exponent: float
    ) -> None:
        self.usual_exponent = usual_exponent
        self.expressions, self.storage = expressions, storage
        trains = [any([flat.requires_grad for flat in store.flats]) for store in storage.stores]
        self.frozen = frozenset([k for k, is_trained in enumerate(trains) if not is_trained])
        self.expects_backward = torch.is_grad_enabled() and any(trains)
        self.context = contextvars.copy_context()  # it holds the memory limit


class _Evaluate(torch.autograd.Function):
    @staticmethod
    def forward(call: _Call, x: Tensor, *flats: Tensor) -> tuple[Tensor, ...]:
        call.snapshot = call.storage.snapshot(flats)
        jobs = [Job(e, call.snapshot, x.detach(), call.frozen) for e in call.expressions]
        with computing_on(call.snapshot.device):
            values = [job.forward(call.expects_backward) for job in jobs]
        # Only autograd keeps the rows, and it may move them off the device.
        call.jobs = [job.at(x.new_empty(0, 0)) for job in jobs]
        call.exponents = [value.exponent.nan_to_num(neginf=call.usual_exponent) for value in values]
        return tuple(tensor for value in values for tensor in (value.mantissa, value.exponent))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: tuple) -> None:
        ctx.call, x, *ctx.flats = inputs
        if x.is_inference():  # it cannot be saved, and need not be: it cannot change either
            ctx.flats.append(x)
        else:
            ctx.save_for_backward(x)  # torch raises if they change before the backward pass
        ctx.mark_non_differentiable(*output[1::2])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *adjoints: Tensor | None) -> tuple[Tensor | None, ...]:
        wants_x = ctx.needs_input_grad[1]
        gradients = _Gradient.apply(
            ctx.call, wants_x, *adjoints[::2], *ctx.flats, *ctx.saved_tensors
        )
        return (None, gradients[-1], *gradients[:-1]) if wants_x else (None, None, *gradients)


class _Gradient(torch.autograd.Function):
    """The backward pass. It depends on all inputs, so that differentiating it again raises."""

    @staticmethod
    def forward(call: _Call, wants_x: bool, *tensors: Tensor | None) -> tuple[Tensor, ...]:
        snapshot, x = call.snapshot, tensors[-1]
        assert x is not None
        gradients = [*snapshot.zero_gradients(), *([torch.zeros_like(x)] if wants_x else [])]

        def add_gradients() -> None:
            for job, exponent, adjoint in zip(call.jobs, call.exponents, tensors, strict=False):
                if adjoint is not None:
                    seed = UnitScaled.of(adjoint.detach(), -exponent)
                    with computing_on(snapshot.device):
                        job.at(x.detach()).backward(seed, gradients)

        call.context.copy().run(add_gradients)
        count = len(snapshot.flats)
        return (*snapshot.stored_gradients(gradients[:count]), *gradients[count:])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: tuple) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *adjoints: Tensor) -> NoReturn:
        raise RuntimeError(
            "tn2circ gives first derivatives only. For a Hessian-vector product, "
            "take a finite difference of gradients in float64."
        )


for _function in (_Evaluate, _Gradient):  # or `apply` works it out again on every call
    _function.forward.__signature__ = inspect.signature(_function.forward)  # type: ignore[union-attr]
