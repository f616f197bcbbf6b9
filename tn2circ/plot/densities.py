"""The exact density of one or two variables."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tn2circ.arrays import ArrayLike, as_count, as_tensor
from tn2circ.circuit.operators import check_variables
from tn2circ.errors import format_variables
from tn2circ.limits import check_size, chunks
from tn2circ.models.evidence import Evidence, read_evidence
from tn2circ.models.model import Model
from tn2circ.plot.axes import (
    LITERAL,
    Axes,
    add_to_legend,
    as_labels,
    axes_of,
    start_at_zero,
    to_numpy,
    whole_ticks,
)

_TAIL = 1e-3  # the most probability that the default limits leave out on each side
_MAX_BARS, _MAX_CURVES = 40, 6


@torch.no_grad()
def density(
    model: Model,
    variables: Iterable[int] | int | None = None,
    x: ArrayLike = None,
    observed: ArrayLike = None,
    *,
    limits: ArrayLike = None,
    points: int | None = None,
    names: Iterable[str] | str | None = None,
    colorbar: bool = True,
    ax: Axes = None,
    label: str | None = None,
    **style: Any,
) -> Axes:
    """Draw the joint distribution of one or two variables, with all others integrated out.

    One variable gives bars or a curve. Two give an image with the first on the x axis, or a curve
    for each state if one is continuous and the other has up to 6 states.

    Args:
        variables: which to draw; by default all of a model that has one or two.
        x: one row of evidence to condition on, with `observed` as in any query. Its entries for
            the drawn variables are ignored.
        limits: (low, high) for the continuous variables, or a pair for each of the two. By
            default at most a thousandth of the probability lies beyond each limit.
        points: along each continuous axis: 500 for a curve and 200 for an image.
        names: of the drawn variables, for the axes.
        colorbar: whether an image gets one.
        label: the entry of bars or curves in the legend.
        style: options of the bars, curves or image, such as `color`, `cmap` or `vmax`.
    """
    chosen = _chosen(model, variables)
    counts = [model.circuit.num_states[variable] for variable in chosen]
    names = [f"variable {variable}" for variable in chosen] if names is None else names
    names = as_labels(names, len(chosen), "names", "drawn variable")
    is_image = len(chosen) == 2 and not (
        None in counts and 0 < max(c or 0 for c in counts) <= _MAX_CURVES
    )
    points = as_count((200 if is_image else 500) if points is None else points, "points", minimum=2)
    check_size("This picture", [count or points for count in counts], 64, "Use fewer `points`.")

    evidence = _evidence(model, chosen, x, observed)
    ends = _limits(model, chosen, evidence.values[0], limits)
    grids = [
        np.arange(count) if count else np.linspace(ends[variable][0], ends[variable][1], points)
        for variable, count in zip(chosen, counts, strict=True)
    ]
    values = _evaluate(model, chosen, evidence, grids)
    quantity = "density" if None in counts else "probability"

    ax = axes_of(ax, (4.4, 3.6) if is_image else (4.8, 3.2))
    if is_image:
        _image(ax, grids, values, quantity if colorbar else None, style)
    elif len(chosen) == 2:
        along = counts.index(None)
        lines = [_curve(ax, grids[along], own, style) for own in np.moveaxis(values, along, 1)]
        name = "" if label is None else f"{label}, "
        add_to_legend(ax, [(line, f"{name}{k}") for k, line in enumerate(lines)], names[1 - along])
        names, counts = [names[along]], [None]
    else:
        draw = _bars if counts[0] else _curve
        add_to_legend(ax, [(draw(ax, grids[0], values, style), label)])
    ax.set_xlabel(names[0], **LITERAL)
    ax.set_ylabel(names[1] if is_image else quantity, **LITERAL)
    whole_ticks(*[axis for axis, count in zip((ax.xaxis, ax.yaxis), counts, strict=False) if count])
    return ax


def _chosen(model: Model, variables: Iterable[int] | int | None) -> list[int]:
    if not isinstance(model, Model):
        raise TypeError(
            f"`plot.density` takes a model, not a {type(model).__name__}. Wrap a network or "
            "circuit in `Squared` or `Monotone`."
        )
    scope = model.circuit.scope
    chosen = check_variables(model.circuit, sorted(scope) if variables is None else variables)
    if len(chosen) not in (1, 2):
        raise ValueError(
            f"A picture shows one or two variables, not {len(chosen)}. Pass `variables`, chosen "
            f"from {format_variables(scope)}: the others are integrated out."
        )
    return chosen


def _evidence(model: Model, chosen: list[int], x: ArrayLike, observed: ArrayLike) -> Evidence:
    """Return the one row to condition on, with NaN for each missing or drawn variable."""
    evidence = read_evidence(model.circuit, x, observed, None)
    if len(rows := evidence.values) != 1:
        raise ValueError(
            f"The evidence has {len(rows)} rows, but a picture shows one. Pass `x[0]`."
        )
    rows = rows.to(torch.float64, copy=True)
    rows[:, chosen] = math.nan
    return evidence.with_values(rows)


def _limits(model: Model, chosen: list[int], row: Tensor, limits: ArrayLike) -> dict[int, Any]:
    """Return the ends of each continuous variable's axis."""
    continuous = [variable for variable in chosen if not model.circuit.num_states[variable]]
    if limits is None:
        return {variable: _bulk(model, variable, row) for variable in continuous}
    if not continuous:
        raise ValueError("`limits` is for continuous variables. For these, use `ax.set_xlim`.")
    ends = to_numpy(as_tensor(limits, "limits").real)
    is_shaped = ends.shape in ((2,), (len(continuous), 2))
    if not (is_shaped and np.isfinite(ends).all() and (ends[..., 0] < ends[..., 1]).all()):
        raise ValueError(
            f"limits is {ends.tolist()}. Give a finite (low, high) with low < high, or one for "
            f"each of the continuous variables {continuous}."
        )
    return dict(zip(continuous, np.broadcast_to(ends, (len(continuous), 2)), strict=True))


def _bulk(model: Model, variable: int, row: Tensor) -> np.ndarray:
    """Return the nearest half standard deviations beyond which no more than `_TAIL` lies."""
    mean, variance = (moment[variable].double() for moment in model.moments(row))
    reach = math.ceil(_TAIL**-0.5)  # enough for any distribution, by Chebyshev's inequality
    steps = torch.arange(-reach, reach + 0.1, 0.5, dtype=row.dtype, device=row.device)
    edges = mean + variance.sqrt() * steps
    high = row.new_full((len(edges), len(row)), math.inf)
    high[:, variable] = edges
    below, places = to_numpy(model.log_box_prob(-math.inf, high, row).exp()), to_numpy(edges)
    return places[[max(0, (below <= _TAIL).sum() - 1), -max(1, (below >= 1 - _TAIL).sum())]]


def _evaluate(
    model: Model, chosen: list[int], evidence: Evidence, grids: list[np.ndarray]
) -> np.ndarray:
    """Return the conditional density on a grid, with an axis for each drawn variable."""
    places = np.stack(np.meshgrid(*grids, indexing="ij"), -1)
    row, log_given = evidence.values, model.masses.log_condition(evidence)
    flat, parts = torch.from_numpy(places).to(row).flatten(0, -2), []
    for part in chunks(len(flat), 4 * row.nbytes):
        rows = row.repeat(len(flat[part]), 1)
        rows[:, chosen] = flat[part]
        parts.append(model.masses.log_masses(evidence.with_values(rows)) - log_given)
    return np.exp(to_numpy(torch.cat(parts))).reshape(places.shape[:-1])


def _bars(ax: Axes, states: np.ndarray, values: np.ndarray, style: dict[str, Any]) -> Any:
    if len(states) <= _MAX_BARS:
        return ax.bar(states, values, **style)[0]
    return ax.stairs(values, np.arange(len(states) + 1) - 0.5, **{"fill": True} | style)


def _curve(ax: Axes, grid: np.ndarray, values: np.ndarray, style: dict[str, Any]) -> Any:
    (line,) = ax.plot(grid, values, **style)
    ax.fill_between(grid, values, color=line.get_color(), alpha=0.15, linewidth=0)
    ax.margins(x=0)
    start_at_zero(ax, line)
    return line


def _image(
    ax: Axes, grids: list[np.ndarray], values: np.ndarray, bar: str | None, style: dict[str, Any]
) -> None:
    extent = []
    for grid in grids:  # each value is at the centre of its pixel
        half = (grid[1] - grid[0] if len(grid) > 1 else 1) / 2
        extent += [grid[0] - half, grid[-1] + half]
    defaults = {"aspect": "auto", "interpolation": "nearest"} | (
        {} if "norm" in style else {"vmin": 0}
    )
    image = ax.imshow(values.T, origin="lower", extent=extent, **defaults | style)
    if bar:  # inside the axes' own box, so that their neighbours keep their places
        ax.figure.colorbar(image, cax=ax.inset_axes((1.03, 0, 0.045, 1)), label=bar)
