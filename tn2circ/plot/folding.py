"""A circuit's layers, gathered into few enough boxes to draw."""

import collections
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from tn2circ.circuit.table import LayerInfo

PRODUCTS = ("Hadamard", "Kronecker")
_MAX_ROWS, _MAX_COLUMNS = 12, 8


@dataclass(eq=False)
class Box:
    """Some layers, by kind. A box of none is a lane, which takes an arrow past a row.

    Attributes:
        inputs: the boxes of the next row that feed it, in order.
        depths: those of its layers. With several, it also feeds itself.
    """

    row: int
    cells: dict[str, list[LayerInfo]] = field(default_factory=dict)
    inputs: dict["Box", None] = field(default_factory=dict)
    depths: set[int] = field(default_factory=set)


def fold(layers: Sequence[LayerInfo]) -> list[list[Box]]:
    """Return the rows of boxes, from the output down.

    A small circuit has a box for each layer, or sum and its product. In a wide one the inner layers
    of one depth share a box, and in a deep one so do those of all but the first and last depths.
    """
    parts, depths = _levels(layers)
    deepest, widths = max(depths.values()), collections.Counter(depths.values())
    is_deep = deepest >= _MAX_ROWS
    is_folded = is_deep or max(widths.values()) > _MAX_COLUMNS

    def row_of(depth: int) -> int:
        return min(depth, 1) + max(0, depth - (deepest - 2)) if is_deep else depth

    boxes: dict[Hashable, Box] = {}
    homes: dict[int, Box] = {}
    for top, own in parts.items():
        depth, leaf = depths[top], None if own[0].inputs else own[0].kind
        row = row_of(depth - 1) + 1 if leaf else row_of(depth)
        box = homes[top] = boxes.setdefault((row, leaf) if is_folded else top, Box(row))
        box.depths.add(depth)
        for layer in own:
            box.cells.setdefault(layer.kind, []).append(layer)
    for top, own in parts.items():
        homes[top].inputs |= {homes[k]: None for k in own[-1].inputs if homes[k] is not homes[top]}

    rows = [[homes[len(layers) - 1]]]
    while read := [below for box in rows[-1] for below in box.inputs]:
        row = len(rows)
        nearest = {b: b if b.row == row else Box(row, inputs={b: None}) for b in read}
        for box in rows[-1]:
            box.inputs = {nearest[below]: None for below in box.inputs}
        rows.append(list(nearest.values()))
    return rows


def _levels(layers: Sequence[LayerInfo]) -> tuple[dict[int, list[LayerInfo]], dict[int, int]]:
    """Return each sum with a product that only it reads, or other layer, and its depth."""
    uses = collections.Counter(k for layer in layers for k in layer.inputs)
    parts, depths = {}, {len(layers) - 1: 0}
    for top in reversed(range(len(layers))):
        if top in depths:
            own = parts[top] = [layers[top]]
            if own[0].kind == "Sum" and len(below := own[0].inputs) == 1:
                is_private = layers[below[0]].kind in PRODUCTS and uses[below[0]] == 1
                own += [layers[below[0]]] * is_private
            for k in own[-1].inputs:
                depths[k] = max(depths.get(k, 0), depths[top] + 1)
    return parts, depths
