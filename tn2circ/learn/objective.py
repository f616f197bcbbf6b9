"""The weighted loss of a batch over all processes, and the parameters that lower it."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tn2circ.circuit.batches import in_parts
from tn2circ.learn.data import MASKS, Batch
from tn2circ.learn.team import Team
from tn2circ.models.evidence import read_evidence
from tn2circ.models.mixture import Mixture
from tn2circ.models.model import Constrained, Model

Loss = Callable[..., Tensor]


class NotFinite(ValueError):
    """A loss or its gradient is infinite or NaN."""


class Sums(NamedTuple):
    """Over some rows: their weighted losses, their weights, and their number."""

    loss: float = 0.0
    weight: float = 0.0
    rows: float = 0.0

    def plus(self, other: "Sums") -> "Sums":
        return Sums(*map(sum, zip(self, other, strict=True)))

    def mean(self, name: str) -> float:
        if not self.weight:
            raise ValueError(
                f"{name} has no row with a weight above 0. Give it at least one, "
                "and if it is an iterable, make it start afresh on each pass."
            )
        return self.loss / self.weight


class Objective:
    """A model's loss: by default, each row's negative log-likelihood."""

    def __init__(self, model: Model, loss: Loss | None, team: Team) -> None:
        self.model, self.loss, self.team = model, loss, team

    def check(self, batch: Batch) -> None:
        """Raise if the model does not take these rows."""
        if self.loss is not None:
            return
        if "x" not in batch.fields or batch.fields.keys() - {"x", "weights", *MASKS}:
            raise ValueError(
                f"{batch.place} has the arrays {', '.join(map(repr, batch.fields))}. Name the rows "
                "'x', and any others 'observed', 'given', 'weights' or 'row_weights'."
            )
        check_rows(self.model, batch.fields["x"], batch.fields.get("observed"), batch.place)

    def total(self, batch: Batch, when: str, loss: Loss | None = None) -> tuple[Tensor, Sums]:
        """Return this process's weighted sum of losses, and the finite sums of all processes."""
        losses = batch.weights
        if len(losses):
            try:
                losses = (loss or self.loss or _likelihood_loss)(self.model, **batch.fields)
            except ValueError as error:
                self.check(batch)
                raise type(error)(f"{when}, on {batch.place}: {error}") from error
        if getattr(losses, "shape", None) != batch.weights.shape or losses.is_complex():
            raise ValueError(
                f"`loss` must return a real tensor with one entry for each of the "
                f"{len(batch.weights)} rows, but it gave {losses!r}."
            )
        total = losses.double() @ batch.weights
        if not math.isfinite((sums := self.sums(total, batch)).loss):
            is_bad = ~losses.isfinite()
            rows, values = batch.numbers[is_bad.cpu()].tolist(), losses[is_bad].tolist()
            own = list(zip(rows, values, strict=True))
            found = [pair for pairs in self.team.gather(own) for pair in pairs]
            row, value = min(found, default=("some", sums.loss))
            raise NotFinite(
                f"{when}, the loss of row {row} of {batch.place} is {value}. If the model rules "
                "that row out, drop it or start without zeros. Otherwise lower `lr`, or for EM "
                "raise `smoothing`. The model holds its last good parameters."
            )
        return total, sums

    def sums(self, total: Tensor, batch: Batch) -> Sums:
        """Return the sums of all processes, given this one's total on its share of a batch."""
        sums = torch.stack([total.detach(), batch.weights.sum(), total.new_full((), batch.size)])
        self.team.sum_(sums)
        return Sums(*sums.tolist())

    def gradients(self, total: Tensor, tensors: Sequence[Tensor], when: str) -> list[Tensor]:
        """Return the finite gradients of the sum of all processes' totals."""
        if total.requires_grad:
            found = torch.autograd.grad(total, tensors, materialize_grads=True)
        elif total:
            raise ValueError(
                f"{when}, the loss does not depend on the parameters, so nothing would be learnt. "
                "Call `fit` outside `torch.inference_mode`, and do not detach the `loss`."
            )
        else:  # this process has no rows
            found = tuple(map(torch.zeros_like, tensors))
        gradients = [gradient.resolve_conj().contiguous() for gradient in found]
        self.team.sum_(*gradients)
        if not torch.stack([g.sum().to(self.team.device) for g in gradients]).isfinite().all():
            raise NotFinite(
                f"{when}, the gradient is not finite. Lower `lr`, or use double precision. "
                "The model holds its last good parameters."
            )
        return gradients

    @torch.no_grad()
    def mean(self, batches: Iterable[Batch], name: str, when: str) -> float:
        sums = Sums()
        for batch in batches:
            sums = sums.plus(self.total(batch, when)[1])
        return sums.mean(name)


def check_rows(model: Model, x: Tensor, observed: Tensor | None, name: str) -> None:
    if x.ndim != 2:
        raise ValueError(f"{name} has shape {tuple(x.shape)}. Make it (row, variable).")

    def check(x: Tensor, observed: Tensor | None) -> tuple[()]:
        if observed is None and not x.is_floating_point():
            model.circuit.columns.check(x, x.device)
        else:
            read_evidence(model.circuit, x, observed, None)
        return ()

    try:
        in_parts(check, model.circuit.device, [(x, 1), (observed, 1)])
    except ValueError as error:
        raise ValueError(f"The model does not take {name}. {error}") from None


def trainable(model: Model) -> list[Tensor]:
    """Return the parameters that want a gradient, apart from those of constraints."""
    found: dict[Tensor, None] = {}
    pending = [model]
    for part in pending:
        if isinstance(part, Constrained):
            pending.append(part.model)
        elif isinstance(part, Mixture):
            pending += part.models  # type: ignore[arg-type]
            found.update(dict.fromkeys(part.factors.parameters()))
        else:
            found.update(dict.fromkeys(part.parameters()))
    if not (parameters := [p for p in found if p.requires_grad and p.numel()]):
        raise ValueError("The model has nothing to train. Call `model.requires_grad_()` first.")
    return parameters


def _likelihood_loss(model: Model, **fields: Tensor) -> Tensor:
    return -model.log_prob(**fields)
