"""Arrays and data loaders, as checked batches of weighted rows."""

import contextlib
import math
import zlib
from collections.abc import Iterator, Mapping, Sized
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler

from tn2circ.arrays import as_tensor
from tn2circ.circuit.batches import broadcast
from tn2circ.learn.team import Team
from tn2circ.limits import split_evenly
from tn2circ.models.evidence import read_mask

MASKS = ("observed", "given")


class Batch(NamedTuple):
    """One process's share of a batch, without its rows of weight 0."""

    fields: dict[str, Tensor]  # the arguments of the loss
    weights: Tensor
    numbers: Tensor  # of the rows, within `place`
    place: str
    size: int  # with the rows of weight 0

    def select(self, rows: Tensor) -> "Batch":
        """Return the rows with these numbers, which are on the CPU."""
        fields = {
            name: array.index_select(0, rows.to(array.device, non_blocking=True))
            for name, array in self.fields.items()
        }
        return Batch(fields, self.weights[rows], self.numbers[rows], self.place, len(rows))


class Data:
    """The rows of an array, of a mapping of named arrays, or of a `DataLoader` of either.

    Args:
        extras: further named arrays, which for a loader are masks that all rows share.

    Attributes:
        whole: all rows, unless they come from a loader.
        checksum: of those rows, or of a loader's sizes.
        is_conditional: whether the rows have `given`; None until a loader has been read.
    """

    def __init__(self, source: Any, name: str, extras: Mapping[str, Any], team: Team) -> None:
        self.name, self._extras, self._team = name, extras, team
        self.loader = source if isinstance(source, DataLoader) else None
        self.whole, self.checksum = None, 0
        self.is_conditional: bool | None = None
        if self.loader is None:
            self.whole = _read(source, extras, name)
            self.checksum = self._shared_checksum(self.whole)
            self.is_conditional = "given" in self.whole.fields
        elif own := [key for key, array in extras.items() if not is_shared_mask(key, array)]:
            raise ValueError(
                f"`{own[0]}` has an entry for each row, which a DataLoader cannot follow. Let its "
                f'data set return dicts, such as {{"x": ..., "{own[0]}": ...}}.'
            )
        else:
            rows = len(source.dataset) if isinstance(source.dataset, Sized) else None
            self.checksum = zlib.crc32(repr((rows, source.batch_size)).encode())

    def num_batches(self, batch_size: int) -> int | None:
        if self.whole:
            return -(-self.whole.size // batch_size)
        with contextlib.suppress(TypeError):
            return len(self.loader or ())
        return None

    def batches(self, batch_size: int, seed: int | None = None) -> Iterator[Batch]:
        """Yield each batch, shuffled if there is a seed. Close it if it is not used up."""
        if self.whole is None:
            yield from self._load(seed or 0)
            return
        order = torch.arange(count := self.whole.size, device="cpu")
        if seed is not None and batch_size < count:
            order = torch.randperm(count, generator=torch.Generator().manual_seed(seed), out=order)
        for part in split_evenly(count, -(-count // batch_size)):
            yield self._own(self.whole, order[part][self._team.rank :: self._team.size])

    def _load(self, seed: int) -> Iterator[Batch]:
        loader, team = self.loader, self._team
        assert loader is not None
        samplers = [loader.sampler, getattr(loader.batch_sampler, "sampler", None)]
        splitters = [sampler for sampler in samplers if isinstance(sampler, DistributedSampler)]
        for sampler in splitters:
            sampler.set_epoch(seed)
        # A loader draws from its own generators or from torch's. All are lent the seed.
        owners = [loader, *samplers]
        generators = {torch.default_generator, *(getattr(o, "generator", None) for o in owners)}
        with contextlib.ExitStack() as stack:
            for generator in generators:
                if isinstance(generator, torch.Generator):
                    stack.callback(generator.set_state, generator.get_state())
                    generator.manual_seed(seed)
            for number, item in enumerate(loader):
                batch = _read(_unpack(item), self._extras, f"batch {number} of {self.name}")
                self.is_conditional = "given" in batch.fields
                if splitters or team.size == 1:
                    yield self._own(batch, batch.numbers)
                else:
                    self._shared_checksum(batch)
                    yield self._own(batch, batch.numbers[team.rank :: team.size])

    def _own(self, batch: Batch, rows: Tensor) -> Batch:
        own = batch.select(rows[batch.weights[rows] > 0])
        device = self._team.device
        weights, *arrays = (
            t.to(device, non_blocking=t.is_cpu) for t in (own.weights, *own.fields.values())
        )
        fields = dict(zip(own.fields, arrays, strict=True))
        return own._replace(fields=fields, weights=weights, size=len(rows))

    def _shared_checksum(self, batch: Batch) -> int:
        checksum = 0
        for array in (*batch.fields.values(), batch.weights):
            # A mask that all rows share is not written out.
            values = array[:1] if array.stride(0) == 0 else array
            checksum = zlib.crc32(np.ascontiguousarray(values.numpy(force=True)).data, checksum)
        if len(set(self._team.gather(checksum))) > 1:
            raise ValueError(
                f"The processes have different rows as {batch.place}. Give them all the same data, "
                "which `fit` shares out, or a DataLoader with a DistributedSampler. To train a "
                "separate model in each, pass distributed=False."
            )
        return checksum


def check_conditions(train: Data, valid: Data) -> None:
    if train.is_conditional and valid.is_conditional is False:
        raise ValueError(
            "The rows of train are conditioned on `given`, but those of valid are not. Pass "
            'valid as {"x": ..., "given": ...}, or one mask (variable,) as `given=`.'
        )


def is_shared_mask(name: str, array: Any) -> bool:
    return name in MASKS and math.prod(as_tensor(array, name).shape[:-1]) == 1


def _unpack(item: Any) -> Any:
    if not isinstance(item, list | tuple):
        return item
    if len(item) != 1:
        raise ValueError(
            f"The DataLoader gives {len(item)} arrays for each batch, which could be labels, "
            'weights or masks. Let it give x alone, or dicts like {"x": ..., "row_weights": ...}.'
        )
    return item[0]


def _read(source: Any, extras: Mapping[str, Any], place: str) -> Batch:
    named = dict(source) if isinstance(source, Mapping) else {"x": source}
    if twice := [name for name in extras if name in named]:
        raise ValueError(f"`{twice[0]}` is both an argument and in {place}. Give it once.")
    fields = {
        name: as_tensor(array, place if name == "x" else f"`{name}`").detach()
        for name, array in {**named, **extras}.items()
    }
    weights = fields.pop("row_weights", None)
    main = fields.get("x", next(iter(fields.values()), None))
    if main is None or main.ndim < 1 + ("x" in fields) or not len(main):
        raise ValueError(
            f"{place} has shape {() if main is None else tuple(main.shape)}. Give one or more "
            "rows, as (row, variable): for a single variable, that is x[:, None]."
        )
    for name, array in fields.items():
        if name in MASKS and "x" in fields:
            mask = read_mask(array, name, main)
            fields[name] = array = mask.expand(broadcast(name, mask.shape, main.shape))
        if array.shape[:1] != main.shape[:1]:
            raise ValueError(
                f"`{name}` has shape {tuple(array.shape)}, but {place} has {len(main)} rows. "
                "Give it one entry for each."
            )
    numbers = torch.arange(len(main), device="cpu")
    weights = torch.ones_like(numbers) if weights is None else weights.cpu()
    if weights.shape != numbers.shape or weights.is_complex():
        raise ValueError(
            f"`row_weights` is {weights.dtype} of shape {tuple(weights.shape)}, but {place} has "
            f"{len(main)} rows. Give a real weight for each."
        )
    weights = weights.double()
    for (row,) in (~((weights >= 0) & weights.isfinite())).nonzero()[:1].tolist():
        raise ValueError(
            f"Row {row} of {place} has the weight {weights[row].item()}. "
            "Make it finite, and 0 or more."
        )
    return Batch(fields, weights, numbers, place, len(main))
