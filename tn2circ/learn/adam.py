"""Adam, with a warm-up, cosine decay, clipping, a pull toward the start and weight averaging."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam

from tn2circ.circuit import Circuit
from tn2circ.learn.data import Batch, Data
from tn2circ.learn.leaf_updates import find_widths
from tn2circ.learn.objective import Objective, trainable
from tn2circ.learn.schedule import Schedule, as_amount
from tn2circ.learn.trainer import Trainer

_MATRIX_STEP = 0.1
_WARM_UP = 0.02  # of the run
_MIN_STEPS, _MIN_EPOCHS = 1000, 10
_MAX_NORM = 2.0  # relative to the usual gradient
_MEMORY = ("starts", "averages", "means", "squares", "counts", "usual_norm")


class Adam(Trainer):
    default_batch_size = 256

    def __init__(
        self,
        objective: Objective,
        data: Data,
        batch_size: int | None,
        *,
        lr: float | None = None,
        pull: float = 0.0,
        average: float = 0.1,
    ) -> None:
        super().__init__(objective, data, batch_size)
        # Each entry moves by about `lr` in a step, and so a matrix by up to its width times that.
        stores = self.model.circuit.storage.stores
        width = max([5, *(min(block.shape[1:]) for store in stores for block in store.blocks)])
        self._lr = _MATRIX_STEP / width if lr is None else as_amount(lr, "lr")
        self._pull = as_amount(pull, "pull", allows_zero=True)
        self._average = as_amount(average, "average", allows_zero=True)
        self._parameters = trainable(self.model)
        self._values = [_as_real(parameter.detach()) for parameter in self._parameters]
        owners: dict[object, Circuit] = {
            part.store.leaf_parameters: part
            for part in self.model.modules()
            if isinstance(part, Circuit) and hasattr(part, "store")
        }
        self._widths = {
            k: find_widths(owners[p]) for k, p in enumerate(self._parameters) if p in owners
        }
        self.starts, self.averages = ([v.clone() for v in self._values] for _ in range(2))
        self.means, self.squares = ([torch.zeros_like(v) for v in self._values] for _ in range(2))
        self.counts = [v.new_zeros((), dtype=torch.float32) for v in self._values]
        self.usual_norm = [torch.zeros((), dtype=torch.float64, device="cpu")]

    def default_epochs(self) -> int:
        return max(_MIN_EPOCHS, -(-_MIN_STEPS // (self.num_batches or _MIN_STEPS)))

    def step(self, batch: Batch, share: float, schedule: Schedule) -> None:
        with torch.enable_grad():
            total, sums = self.objective.total(batch, self.when)
            self.sums, self.good = self.sums.plus(sums), self.current()
            if not sums.weight:
                return
            # By the usual weight of a batch: its own would shrink its heaviest rows.
            total = total / (sums.rows * self.sums.weight / self.sums.rows)
        gradients = self.objective.gradients(total, self._parameters, self.when)
        gradients = list(map(_as_real, gradients))
        # A Gaussian moves in units of its std, so that `lr` suits data of any scale.
        units = {k: _in_units(self._values[k], places) for k, places in self._widths.items()}
        moved = [torch.zeros_like(v) if k in units else v for k, v in enumerate(self._values)]
        for k, unit in units.items():
            gradients[k] *= unit
        self._clip(gradients)
        self.steps += 1
        lr = self._lr * schedule.cosine() * min(1, max(self.steps / 50, schedule.done / _WARM_UP))
        # The functional form, because the class imports torch's compiler, which takes seconds.
        adam(
            *(moved, gradients, self.means, self.squares, [], self.counts),
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.99,
            lr=lr,
            weight_decay=0.0,
            eps=1e-8,
            maximize=False,
        )
        for k, unit in units.items():
            self._values[k].addcmul_(moved[k], unit)
        for value, start, average in zip(self._values, self.starts, self.averages, strict=True):
            if self._pull:
                value.lerp_(start, -math.expm1(-lr * self._pull))
            average.lerp_(value, 1 / (1 + self._average * (self.steps - 1)))

    def result(self) -> list[Tensor]:
        averages = dict(zip(self._parameters, self.averages, strict=True))
        copies = self.current()
        for parameter, copy in zip(self.model.parameters(), copies, strict=True):
            if parameter in averages:
                _as_real(copy).copy_(averages[parameter])
        return copies

    def state(self) -> dict[str, Any]:
        return super().state() | {name: getattr(self, name) for name in _MEMORY}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        for name in _MEMORY:
            for own, saved in zip(getattr(self, name), state[name], strict=True):
                own.copy_(saved)

    def _clip(self, gradients: list[Tensor]) -> None:
        """A row near a zero of the amplitude has a huge gradient, which would stall Adam."""
        norms = [torch.linalg.vector_norm(g).to(self.objective.team.device) for g in gradients]
        norm = math.hypot(*torch.stack(norms).tolist())
        usual = self.usual_norm[0].item() or norm
        if norm > (most := _MAX_NORM * usual):
            for gradient in gradients:
                gradient *= most / norm
        self.usual_norm[0].fill_(0.9 * usual + 0.1 * min(norm, most))


def _in_units(values: Tensor, widths: Tensor) -> Tensor:
    return values[widths].abs().where(widths.view(-1, *[1] * (values.ndim - 1)) >= 0, 1)


def _as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
