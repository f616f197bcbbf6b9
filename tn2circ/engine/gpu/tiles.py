"""Rows times the matrices that their codes pick, as batched products.

Rows are sorted into tiles that share a code. The number of tiles has a bound that depends on
no code, so the host need not know them.
"""

import torch
from torch import Tensor

from tn2circ.engine.gpu.cores import Scaled, rescale
from tn2circ.limits import chunks
from tn2circ.scaled.floats import float_format

_MIN_TILE, _MAX_TILE = 4, 128  # rows


def tiling(num_rows: int, num_codes: int) -> tuple[int, int]:
    """Return how many tiles any rows fit in, and their size."""
    size = min(_MAX_TILE, 1 << (num_rows // num_codes).bit_length() >> 1)
    return (num_rows, 1) if size < _MIN_TILE else (num_rows // size + num_codes, size)


def span_bytes(num_rows: int, num_codes: int, rank: int, itemsize: int) -> int:
    """Return about how much memory the tiles of one span go through."""
    count, size = tiling(num_rows, num_codes)
    return count * (itemsize * rank * (2 * rank + 6 * size) + 64 * size)


def segments(tables: Tensor, codes: Tensor) -> list[slice]:
    """Split spans to fit the budget. Splitting rows instead would repeat every launch."""
    _, num_codes, rank, _ = tables.shape
    return chunks(len(codes), span_bytes(codes.shape[1], num_codes, rank, tables.itemsize))


def take(values: Tensor, index: Tensor) -> Tensor:
    """Return `values[span, index[span]]` for each span."""
    return values[torch.arange(len(index), device=index.device)[:, None], index]


class Tiles:
    """The tiles of (span, row) codes.

    Attributes:
        codes: (span, tile).
        rows: (span, tile*size), the row in each place; 0 in a spare one.
        places: (span, row), its inverse.
    """

    def __init__(self, codes: Tensor, num_codes: int) -> None:
        (num_spans, num_rows), device = codes.shape, codes.device
        count, size = self.shape = tiling(num_rows, num_codes)
        rows = torch.arange(num_rows, device=device).expand_as(codes)
        self.codes, self.rows, self.places = codes, rows, rows
        if size == 1:
            return

        def below(ordered: Tensor, count: int, right: bool) -> Tensor:
            every = torch.arange(count, device=device, dtype=ordered.dtype).repeat(num_spans, 1)
            return torch.searchsorted(ordered, every, right=right)

        ordered, order = codes.contiguous().int().sort(dim=1, stable=True)
        starts = below(ordered, num_codes + 1, right=False)
        num_tiles = (starts.diff() + (size - 1)) // size
        ends = num_tiles.cumsum(1)
        self.codes = below(ends, count, right=True).clamp_(max=num_codes - 1)
        gaps = (ends - num_tiles) * size - starts[:, :-1]
        self.places = order.scatter(1, order, rows + gaps.gather(1, ordered.long()))
        self.rows = order.new_zeros(num_spans, count * size).scatter_(1, self.places, rows)

    def spread(self, vectors: Tensor) -> Tensor:
        """Return (span, row, unit) as (span, tile, size, unit), with zeros in spare places."""
        tiled = vectors.new_zeros(*self.rows.shape, vectors.shape[2])
        tiled.scatter_(1, self.places[..., None].expand_as(vectors), vectors)
        return tiled.unflatten(1, self.shape)


def walk(tables: Tensor, codes: Tensor, vectors: Tensor) -> Scaled:
    """Return each row's vector after each span, and the exponent that this span took from it."""
    tiles, rank = Tiles(codes, tables.shape[1]), vectors.shape[1]
    sources = torch.cat([tiles.rows[:1], tiles.places[:-1].gather(1, tiles.rows[1:])])
    trail = vectors.new_empty(*sources.shape, rank)
    shifts = torch.zeros_like(sources, dtype=torch.int32)
    period = float_format(vectors.dtype).precision // 4
    steps = zip(sources, take(tables, tiles.codes), trail.unflatten(1, tiles.shape), strict=True)
    for span, (source, matrices, out) in enumerate(steps):
        vectors = vectors.index_select(0, source)
        if span % period == 0:
            vectors, shifts[span] = rescale(vectors, 1)
        vectors = torch.bmm(vectors.view_as(out), matrices, out=out).view(-1, rank)
    return Scaled(take(trail, tiles.places), shifts.gather(1, tiles.places))


def multiply(tables: Tensor, codes: Tensor, vectors: Tensor) -> Tensor:
    """Return the products of each span's own vectors, (span, row, unit)."""
    products = torch.empty_like(vectors)
    for part in segments(tables, codes):
        tiles = Tiles(codes[part], tables.shape[1])
        tiled = tiles.spread(vectors[part]) @ take(tables[part], tiles.codes)
        products[part] = take(tiled.flatten(1, 2), tiles.places)
    return products


def add_outer_products(tables: Tensor, codes: Tensor, lefts: Tensor, rights: Tensor) -> None:
    """Add each row's outer product to the matrix that it picks."""
    for part in segments(tables, codes):
        tiles = Tiles(codes[part], tables.shape[1])
        products = tiles.spread(lefts[part]).mT @ tiles.spread(rights[part])
        spans = torch.arange(len(products), device=products.device)[:, None]
        # Unlike `index_add_`, this sorts on CUDA, and so rounds the same way every time.
        tables[part].index_put_((spans, tiles.codes), products, accumulate=True)
