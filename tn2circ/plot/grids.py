"""Samples, side by side."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tn2circ.arrays import ArrayLike, as_count, as_tensor, is_sequence
from tn2circ.plot.axes import LITERAL, Axes, as_labels, axes_of, matplotlib, to_numpy, whole_ticks

_MISSING = (0.78, 0.86, 0.95)


def samples(
    x: ArrayLike,
    shape: Sequence[int] | None = None,
    *,
    columns: int | None = None,
    labels: Iterable[str] | None = None,
    ax: Axes = None,
    **style: Any,
) -> Axes:
    """Draw samples as a grid of images, or as one line of pixels each. NaN is light blue.

    Args:
        x: (sample, variable), or (grid row, grid column, variable).
        shape: of each image: (height, width), (height, width, 3) for colour, or (variables,)
            for lines. By default it is square if it can be, and else lines.
        columns: of the grid of images; by default about twice as many as rows.
        labels: one for each row of the grid.
        style: options of `Axes.imshow`, such as `cmap`. The scale is shared by all samples.
    """
    rows = as_tensor(x, "x")
    if rows.is_complex():
        raise TypeError(f"x is {rows.dtype}, but variables are real. Pass integers or floats.")
    if rows.ndim not in (1, 2, 3) or not rows.numel():
        raise ValueError(
            f"x has shape {tuple(rows.shape)}. Give it the axes (sample, variable) or (grid row, "
            "grid column, variable), none of them empty, and pass each image's sizes as `shape`."
        )
    sizes, values = _sizes(shape, rows.shape[-1]), to_numpy(rows).reshape(-1, rows.shape[-1])
    is_lines = len(sizes) == 1
    if columns is None:
        usual = rows.shape[1] if rows.ndim == 3 else _columns(len(values), sizes)
        columns = 1 if is_lines else usual
    elif is_lines:
        raise ValueError(f"`columns` is for images. Pass the `shape` of {sizes[0]} variables.")
    columns = as_count(columns, "columns")
    num_rows, (height, width, *colours) = -(-len(values) // columns), (1,) * is_lines + sizes
    names = [] if labels is None else as_labels(labels, num_rows, "labels", "row of the grid")

    known = values[np.isfinite(values)]
    low, high = known.min(initial=0), known.max(initial=0) + (not known.any())
    gap = 0 if is_lines else -(-max(height, width) // 16)
    blank = high if colours else low  # white
    tiles = np.full((num_rows * columns, height + gap, width + gap, *colours), blank)
    tiles[: len(values), :height, :width] = values.reshape(-1, height, width, *colours)
    mosaic = tiles.reshape(num_rows, columns, *tiles.shape[1:]).swapaxes(1, 2)
    mosaic = mosaic.reshape(num_rows * (height + gap), columns * (width + gap), *colours)
    mosaic = mosaic[: -gap or None, : -gap or None]

    inches = min(6.4 / max(mosaic.shape[:2]), 1.2 / width)  # for each pixel
    margin = 0.2 + 0.1 * max(map(len, names), default=0)
    size = (mosaic.shape[1] * inches + margin, mosaic.shape[0] * inches + 0.2)
    ax = axes_of(ax, (6.4, 3.2) if is_lines else size)
    defaults: dict[str, Any] = {"aspect": "auto" if is_lines else "equal"}
    if colours:
        is_known = np.isfinite(mosaic).all(2, keepdims=True)
        mosaic = np.where(is_known, (mosaic - low) / (high - low), _MISSING)
    else:
        defaults["cmap"] = matplotlib("cm").gray_r.with_extremes(bad=_MISSING)
        defaults |= {} if "norm" in style else {"vmin": low, "vmax": high}
    ax.imshow(mosaic, origin="upper", **defaults | style)
    if is_lines:
        ax.set(xlabel="variable", ylabel="" if names else "sample")
        whole_ticks(ax.xaxis, ax.yaxis)
    else:
        _frame(ax, len(values), columns, (width, height), gap)
    if names:
        ax.set_yticks(np.arange(num_rows) * (height + gap) + (height - 1) / 2, names, **LITERAL)
    return ax


def _sizes(shape: Sequence[int] | None, count: int) -> tuple[int, ...]:
    if shape is None:
        return (side, side) if (side := math.isqrt(count)) ** 2 == count > 1 else (count,)
    listed: Any = shape if is_sequence(shape) else [shape]
    sizes = tuple([as_count(size, "Each size in shape") for size in listed])
    if math.prod(sizes) != count or sizes[2:] not in ((), (3,)):
        raise ValueError(
            f"shape is {sizes}, but each sample has {count} variables. Give (height, width) or "
            f"(height, width, 3) with that product, or ({count},) for lines."
        )
    return sizes


def _columns(count: int, sizes: tuple[int, ...]) -> int:
    """Return the columns of a grid about twice as wide as high, and full if it can be."""
    ideal = math.sqrt(2 * count * sizes[0] / sizes[min(1, len(sizes) - 1)])
    options = range(min(count, math.ceil(ideal / 1.5)), min(count, math.ceil(1.5 * ideal)) + 1)
    return min(options, key=lambda columns: (-count % columns, abs(columns - ideal)))


def _frame(ax: Axes, count: int, columns: int, sizes: tuple[int, int], gap: int) -> None:
    """Outline each image, in place of the axes' own frame and ticks."""
    corners = np.stack(np.divmod(np.arange(count), columns)[::-1], 1)
    square = np.array([(0, 0), (1, 0), (1, 1), (0, 1)])
    outlines = corners[:, None] * np.add(sizes, gap) + square * sizes - 0.5
    look = {"facecolor": "none", "edgecolor": "0.6", "linewidth": 0.6, "clip_on": False}
    ax.add_collection(matplotlib("collections").PolyCollection(outlines, **look), autolim=False)
    ax.set(xticks=[], yticks=[], frame_on=False)
    ax.tick_params(length=0)
