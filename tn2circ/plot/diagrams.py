"""A circuit as boxes and arrows. Lengths are in points, when the text has its usual size."""

from typing import Any, NamedTuple

from tn2circ.circuit.table import list_layers
from tn2circ.convert.sources import Source, to_circuit
from tn2circ.models.model import Model
from tn2circ.plot.axes import Axes, axes_of, matplotlib
from tn2circ.plot.folding import PRODUCTS, Box, fold

_FONT, _LETTER, _CELL, _GAP, _LOOP, _CARDS = 8.5, 5.0, 14.0, 24.0, 16.0, 4.0
_SUM, _PRODUCT, _LEAF, _INK = "#cfe2f5", "#fde3c0", "#d5ecd0", "0.35"


class _Cell(NamedTuple):
    text: str
    colour: str = "white"
    times: str = ""


class _Frame(NamedTuple):
    """Where a box is."""

    x: float
    top: float
    bottom: float


def circuit(source: Source, *, ax: Axes = None) -> Axes:
    """Draw the layers of a circuit, from the leaves up, with their numbers of units.

    Where there are too many, layers share a box that counts them: those of one depth in a wide
    circuit, and all the middle ones in a deep one, whose box then feeds itself. The text is
    sized to the axes as they are now.

    Args:
        source: a circuit, a model for the circuit inside it, or anything that `to_circuit` takes.
    """
    drawn = source.circuit if isinstance(source, Model) else to_circuit(source)
    rows = fold(layers := list_layers(drawn.expression, None))
    cells = {box: _cells(box) for row in rows for box in row}
    listed = [cell for own in cells.values() for cell in own]
    width = 8 + _LETTER * max(len(cell.text) for cell in listed)
    beside = 8 + 1.2 * _LETTER * max(len(cell.times) for cell in listed)
    frames = _place(rows, cells, width + beside + _CARDS)

    left = -width / 2 - (_LOOP if any(map(_has_loop, cells)) else 8)
    right = max(frame.x for frame in frames.values()) + width / 2 + beside
    bottom, top = min(frame.bottom for frame in frames.values()) - 2, 2
    title = f"{_count(len(layers), 'layer')} (units) over {_count(len(drawn.scope), 'variable')}"
    size = (max(right - left, _LETTER * len(title)) + 6) / 72, (top - bottom + 23) / 72
    scale, is_new, ax = 1.0, ax is None, axes_of(ax, size)
    if not is_new:
        room = ax.get_position(original=True).transformed(ax.figure.transSubfigure)
        scale = min(room.width / (right - left), room.height / (top - bottom)) * 72 / ax.figure.dpi
    ax.set(xlim=(left, right), ylim=(bottom, top), aspect="equal")
    ax.set_axis_off()
    ax.set_title(title, fontsize=_FONT * scale)
    for box, frame in frames.items():
        _draw_box(ax, cells[box], frame, width, scale)
        _draw_arrows(ax, box, frames, width, scale)
    return ax


def _cells(box: Box) -> list[_Cell]:
    """Return a cell for each kind of layer, sums first, and one for any variables or levels."""
    cells = []
    for kind, layers in sorted(box.cells.items(), key=lambda item: item[0] != "Sum"):
        low, high = (end(layer.num_units for layer in layers) for end in (min, max))
        colour = _SUM if kind == "Sum" else _PRODUCT if kind in PRODUCTS else _LEAF
        times = f"\N{MULTIPLICATION SIGN}{len(layers):,}" if len(layers) > 1 else ""
        cells.append(_Cell(f"{kind} ({low:,}{f' to {high:,}' * (high > low)})", colour, times))
        if not box.inputs and (scope := {variable for leaf in layers for variable in leaf.scope}):
            many = _count(len(scope), "variable")
            cells.append(_Cell(many if len(scope) > 1 else f"variable {min(scope)}"))
    return cells + [_Cell(_count(len(box.depths), "level"))] * _has_loop(box)


def _has_loop(box: Box) -> bool:
    return bool(box.inputs) and len(box.depths) > 1


def _count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _place(rows: list[list[Box]], cells: dict[Box, list[_Cell]], pitch: float) -> dict[Box, _Frame]:
    """Spread each row evenly, or beside a straight spine if no row has two inner boxes."""
    inner = {box for box in cells if box.cells and box.inputs}
    has_spine = len(rows) > 2 and all(len(inner.intersection(row)) <= 1 for row in rows)
    frames, top, most = {}, 0.0, max(map(len, rows))
    for row in rows:
        height = _CELL * max(len(cells[box]) for box in row)
        for k, box in enumerate(sorted(row, key=lambda box: has_spine and box not in inner)):
            column = k if has_spine else (k + 0.5) * most / len(row) - 0.5
            frames[box] = _Frame(column * pitch, top, top - (_CELL * len(cells[box]) or height))
        top -= height + _GAP
    return frames


def _draw_box(ax: Axes, cells: list[_Cell], frame: _Frame, width: float, scale: float) -> None:
    def rectangle(x: float, y: float, height: float, colour: str) -> None:
        look = {"facecolor": colour, "edgecolor": _INK, "linewidth": 0.7 * scale}
        ax.add_patch(matplotlib("patches").Rectangle((x - width / 2, y), width, height, **look))

    for shift in (_CARDS, _CARDS / 2) if any(cell.times for cell in cells) else ():
        rectangle(frame.x + shift, frame.bottom + shift, frame.top - frame.bottom, "white")
    font = {"fontsize": _FONT * scale, "va": "center_baseline", "usetex": False}
    for k, cell in enumerate(cells):
        middle = frame.top - (k + 0.5) * _CELL
        rectangle(frame.x, middle - _CELL / 2, _CELL, cell.colour)
        ax.text(frame.x, middle, cell.text, ha="center", color="black", **font)
        if cell.times:
            ax.text(frame.x + width / 2 + _CARDS + 3, middle, cell.times, **font)


def _draw_arrows(ax: Axes, box: Box, frames: dict[Box, _Frame], width: float, scale: float) -> None:
    """Draw the arrows into a box. Each is a curve and then a straight end, which takes the head."""

    def arrow(*points: tuple[float, float]) -> None:
        path: Any = matplotlib("path").Path
        curve = path(points, [path.MOVETO, *[path.CURVE4] * 3, path.LINETO, path.LINETO])
        look = {"color": _INK, "linewidth": 0.7 * scale, "mutation_scale": 7 * scale, "zorder": 0.5}
        style = "-|>" if box.cells else "-"
        ax.add_patch(matplotlib("patches").FancyArrowPatch(path=curve, arrowstyle=style, **look))

    x, top, bottom = frames[box]
    sources = sorted(frames[below] for below in box.inputs)
    straight = next(
        (k for k, source in enumerate(sources) if source.x == x), len(sources) / 2 - 0.5
    )
    for k, source in enumerate(sources):
        port, end = (
            x + (k - straight) * width / max(4, 2 * len(sources)),
            bottom if box.cells else top,
        )
        low, high = source.top, source.top + _GAP - 6
        bends = (source.x, (low + 3 * high) / 4), (port, (3 * low + high) / 4 + 2)
        arrow((source.x, low), *bends, (port, high), (port, high + 1), (port, end))
    if _has_loop(box):
        side, low, high = x - width / 2, bottom + _CELL / 2, top - _CELL / 2
        bends = (side - 1.1 * _LOOP, high), (side - 1.1 * _LOOP, low)
        arrow((side, high), *bends, (side - 6, low), (side - 5, low), (side, low))
