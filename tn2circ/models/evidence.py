"""What a caller knows about each row: values, masks and weights, checked and packed."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from tn2circ.arrays import ArrayLike, as_tensor
from tn2circ.circuit import Circuit
from tn2circ.circuit.batches import broadcast, name_row
from tn2circ.graph.nodes import Partial


class Evidence(NamedTuple):
    """Rows (row, column) laid out as `layout` says, and the batch shape that they came in."""

    x: Tensor
    layout: Partial
    batch: torch.Size

    @property
    def values(self) -> Tensor:
        """(row, variable), with NaN for a missing value and 0 outside the circuit's scope."""
        return self.x[:, : self.layout.first]

    @property
    def extras(self) -> Tensor:
        """(row, variable, width)."""
        return self.x[:, self.layout.first :].unflatten(1, self.layout[:2])

    def select(self, rows: Tensor) -> "Evidence":
        return Evidence(x := self.x[rows], self.layout, x.shape[:1])

    def with_values(self, values: Tensor, rows: Tensor | slice = slice(None)) -> "Evidence":
        """Return some rows with other values, and the same weights."""
        x = (
            torch.cat([values, self.x[rows, self.layout.first :]], 1)
            if self.layout.width
            else values
        )
        return self._replace(x=x)

    def with_extras(self, extras: Tensor, has_box: bool = False) -> "Evidence":
        dtype = torch.promote_types(self.x.dtype, extras.dtype)
        x = torch.cat([self.values.to(dtype), extras.flatten(1).to(dtype)], 1)
        return Evidence(x, Partial(self.layout.first, extras.shape[2], has_box), self.batch)


def read_evidence(
    circuit: Circuit,
    x: ArrayLike,
    observed: ArrayLike,
    weights: ArrayLike,
    batch: tuple[int, ...] = (),
) -> Evidence:
    """Return checked evidence, with all batch axes broadcast against each other and `batch`."""
    columns, device = circuit.columns, circuit.device
    if x is None:
        if observed is not None:
            raise ValueError("`observed` marks entries of `x`, but there is no `x`. Pass both.")
        x = torch.full((columns.count,), math.nan, device=device)
    x = columns.shaped(x).to(device)
    if not x.is_floating_point():
        x = x.float() if x.itemsize <= 2 else x.double()
    if observed is not None:
        x = x.where(read_mask(observed, "observed", x), math.nan)
    if weights is not None:
        weights = _read_weights(circuit, weights)
        batch = broadcast("`weights`", weights.shape[:-2], batch)
    batch = broadcast("`x`", x.shape[:-1], batch)
    rows = x.expand(*batch, -1).reshape(-1, x.shape[-1])[:, : columns.count]
    if len(circuit.scope) < columns.count:
        rows = rows.where(columns.in_scope(device), 0)
    columns.check_values(rows.detach().nan_to_num(0.0, math.inf, -math.inf), batch)
    evidence = Evidence(rows, Partial(columns.count), torch.Size(batch))
    if weights is None:
        return evidence
    return evidence.with_extras(weights.expand(*batch, -1, -1).reshape(-1, *weights.shape[-2:]))


def read_mask(mask: ArrayLike, name: str, x: Tensor) -> Tensor:
    """Return a boolean mask that broadcasts against `x`, and has no more columns."""
    mask = as_tensor(mask, name).to(x.device)
    if mask.dtype != torch.bool:
        raise TypeError(
            f"`{name}` is {mask.dtype}, but must be a boolean mask. Use `mask.bool()`, or for a "
            "list of variables, set those entries of an all-False mask to True."
        )
    if broadcast(f"`{name}`", mask.shape, x.shape)[-1] != x.shape[-1]:
        raise ValueError(f"`{name}` has {mask.shape[-1]} columns, but `x` has {x.shape[-1]}.")
    return mask


def _read_weights(circuit: Circuit, weights: ArrayLike) -> Tensor:
    weights = as_tensor(weights, "weights").to(circuit.device)
    counts = circuit.columns.states(circuit.device)
    expected = (len(counts), int(counts.max()))
    if weights.shape[-2:] != expected or weights.is_complex() or not expected[1]:
        raise ValueError(
            f"`weights` is {weights.dtype} of shape {tuple(weights.shape)}. Give a real weight for "
            f"each state of each discrete variable, as (*batch, {expected[0]}, {expected[1]})."
        )
    if weights.dtype not in (torch.float32, torch.float64):
        weights = weights.to(circuit.dtype.to_real())
    is_state = torch.arange(expected[1], device=counts.device) < counts[:, None]
    weights = weights.where(is_state, 1)  # padding may hold anything
    rows = weights.reshape(-1, *expected)
    for row, variable, state in (~((rows >= 0) & (rows < math.inf))).nonzero()[:1].tolist():
        value = rows[row, variable, state].item()
        where = f" in {name_row(row, weights.shape[:-2])}" if weights.ndim > 2 else ""
        raise ValueError(
            f"`weights` holds {value} for state {state} of variable {variable}{where}. "
            "Weights are finite and not negative: for logits, pass their softmax."
        )
    return weights
