"""What the pictures share: their axes, their ticks, and text that is shown as it is written."""

import weakref
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
from torch import Tensor

from tn2circ.errors import require

Axes: TypeAlias = Any  # matplotlib's, which is imported only to draw

LITERAL = {"parse_math": False, "usetex": False}  # else two dollar signs make a formula

_labelled: weakref.WeakSet[Any] = weakref.WeakSet()  # the artists whose labels are literal


def matplotlib(module: str) -> Any:
    return require(f"matplotlib.{module}", "matplotlib")


def axes_of(ax: Axes | None, size: tuple[float, float] = (4.8, 3.2)) -> Axes:
    """Return the caller's axes, or those of a new figure of this size in inches."""
    if ax is None:
        return matplotlib("pyplot").subplots(figsize=size, layout="compressed")[1]
    if not isinstance(ax, matplotlib("axes").Axes):
        raise TypeError(
            f"ax is a {type(ax).__name__}, not one matplotlib Axes. Pass a single one, such as "
            "`plt.subplots()[1]`, or leave it out for a new figure."
        )
    return ax


def to_numpy(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().double().numpy()


def whole_ticks(*axes: Any) -> None:
    """Put the ticks of each x or y axis on whole numbers only."""
    for axis in axes:
        locator = matplotlib("ticker").MaxNLocator
        axis.set_major_locator(locator("auto", steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))


def start_at_zero(ax: Axes, artist: Any) -> None:
    """Let the y axis start at 0, and still grow with whatever is drawn later."""
    ax.update_datalim([(0, 0)], updatex=False)
    artist.sticky_edges.y.append(0)
    ax.autoscale_view()


def add_to_legend(ax: Axes, entries: Iterable[tuple[Any, Any]], title: str | None = None) -> None:
    """Give artists their labels, and if any has one, draw the legend again."""
    if not (entries := [(artist, label) for artist, label in entries if label is not None]):
        return
    for artist, label in entries:
        artist.set_label(str(label))
        _labelled.add(artist)
    # matplotlib would leave out a label that starts with an underscore.
    ours = [artist for artist in ax.get_children() if artist in _labelled]
    handles = list(dict.fromkeys([*ax.get_legend_handles_labels()[0], *ours]))
    legend = ax.legend(handles, [""] * len(handles), title=title, edgecolor="none")
    legend.get_title().set(**LITERAL)
    for text, handle in zip(legend.get_texts(), handles, strict=True):
        text.set(text=handle.get_label(), **(LITERAL if handle in _labelled else {}))


def as_labels(labels: Any, count: int, name: str, what: str) -> list[str]:
    """Return `count` pieces of a user's text."""
    listed = (
        list(labels) if isinstance(labels, Iterable) and not isinstance(labels, str) else [labels]
    )
    if len(listed) != count:
        raise ValueError(f"{name} has {len(listed)} entries. Give {count}, one for each {what}.")
    return [str(label) for label in listed]
