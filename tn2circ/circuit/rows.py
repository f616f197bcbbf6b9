"""The checks on the rows that a circuit is called with."""

import numpy as np
import torch
from torch import Tensor

from tn2circ.arrays import ArrayLike, as_tensor
from tn2circ.circuit.batches import name_row
from tn2circ.graph.expressions import Expression
from tn2circ.limits import chunks

_COMPUTABLE = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


class Columns:
    """What each column of `x` may hold."""

    def __init__(self, expression: Expression) -> None:
        self._num_states = expression.num_states
        self.count = max(expression.columns, default=-1) + 1
        self._counts = np.full(self.count, -1)
        self._counts[list(self._num_states)] = list(self._num_states.values())
        # A circuit on only some of its columns may be a part of something wider.
        self._is_exact = len(expression.columns) == self.count
        self._is_all_states = bool((self._counts > 0).all())
        self._is_ragged = len(set(self._num_states.values())) > 1
        self._most_states = max(self._num_states.values(), default=0)
        self._state_dtype = torch.uint8 if self._most_states <= 256 else torch.int64

    def states(self, device: torch.device) -> Tensor:
        """Return each column's number of states: 0 if it is continuous or outside the scope."""
        return torch.from_numpy(self._counts.clip(0)).to(device, non_blocking=True)

    def in_scope(self, device: torch.device) -> Tensor:
        return torch.from_numpy(self._counts >= 0).to(device, non_blocking=True)

    def check(self, x: ArrayLike, device: torch.device) -> tuple[Tensor, torch.Size]:
        """Return `x` as (row, column) on `device`, and its batch shape."""
        if x is None:
            if self._num_states:
                raise TypeError(
                    f"This circuit has {len(self._num_states)} variables, so it needs rows `x`. "
                    "To sum them all out, use `integrate`."
                )
            return torch.empty(1, 0, device=device), torch.Size()
        x = self.shaped(x)  # it is checked where it is, so that rows on the host cost no wait
        rows = self.check_values(x.reshape(x.shape[:-1].numel(), x.shape[-1]), x.shape[:-1])
        return rows.to(device, non_blocking=rows.is_cpu), x.shape[:-1]

    def shaped(self, x: ArrayLike, name: str = "x") -> Tensor:
        """Return `x` as a real tensor with the right number of columns."""
        x = as_tensor(x, name)
        if x.shape == (0,):
            x = x.reshape(0, self.count)
        width = x.shape[-1] if x.ndim else 0
        if width < self.count or (self._is_exact and width > self.count):
            raise ValueError(
                f"{name} has shape {tuple(x.shape)}, but the circuit needs "
                f"{'' if self._is_exact else 'at least '}{self.count} columns. "
                "Put the variables on the last axis, after any batch axes."
            )
        if x.is_complex():
            raise TypeError(
                f"{name} is {x.dtype}, but variables are real. Pass integers or floats."
            )
        if x.dtype == torch.bool:
            x = x.view(torch.uint8)
        elif x.dtype not in _COMPUTABLE and x.dtype not in (torch.float32, torch.float64):
            x = x.double()
        return x

    def check_values(self, rows: Tensor, batch: torch.Size) -> Tensor:
        """Return valid rows, as integers if they are all states."""
        if not (len(rows) and self._num_states):
            return rows
        if self._is_all_states and (states := self._as_states(rows)) is not None:
            return states
        self._check_each(rows, batch)
        return rows

    def _as_states(self, rows: Tensor) -> Tensor | None:
        """Return integer rows, if a quick look shows that all states are valid."""
        states, faults = rows, []
        if rows.is_floating_point():
            states, parts = rows.to(self._state_dtype), chunks(len(rows), 256 * rows.shape[1])
            faults = [(states[part] != rows[part]).any() for part in parts]
        lowest, highest = states.aminmax()
        if self._is_ragged:
            faults.append((states.amax(0) >= self.states(rows.device)).any())
        lowest, highest, *faults = torch.stack([lowest, highest, *faults]).tolist()
        return None if lowest < 0 or highest >= self._most_states or any(faults) else states

    def _check_each(self, rows: Tensor, batch: torch.Size) -> None:
        counts, is_outside = self.states(rows.device), ~self.in_scope(rows.device)
        for part in chunks(len(rows), 64 * self.count):
            values = rows[part, : self.count].detach()
            is_state = (values >= 0) & (values < counts) & (values == values.floor())
            is_valid = torch.where(counts > 0, is_state, values.isfinite()) | is_outside
            if not is_valid.all():
                row, variable = (~is_valid).nonzero()[0].tolist()
                where, value = name_row(part.start + row, batch), values[row, variable].item()
                raise _invalid(where, variable, value, self._num_states[variable])


def _invalid(where: str, variable: int, value: float, num_states: int) -> ValueError:
    remedy = (
        f"Give it a whole number from 0 to {num_states - 1}"
        if num_states
        else "Give it a finite number"
    )
    kind = f"has {num_states} states" if num_states else "is continuous"
    return ValueError(f"In {where} of x, variable {variable} is {value}, but it {kind}. {remedy}.")
