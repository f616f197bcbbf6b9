"""Where a circuit's numbers live, and the frozen copies that computations read."""

import copy
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from tn2circ.arrays import DTYPES, check_finite, common_device, common_dtype
from tn2circ.engine.memory import Pool
from tn2circ.graph.lowering import Group
from tn2circ.graph.nodes import Weight

T = TypeVar("T")

FLATS_PER_STORE = 2


class Block(NamedTuple):
    """The place of a group of equally shaped matrices in one of a store's flat parameters."""

    flat: int
    offset: int
    shape: tuple[int, int, int]  # (matrix, in, out)


class Store(nn.Module):
    """All arrays of a circuit, in two flat parameters.

    Attributes:
        weights: every weight and table.
        leaf_parameters: the real parameters of continuous leaves, or None.
        log_scale: the logarithm of a constant factor of the circuit.
        reads_abs: whether weights count by their absolute value, as monotone ones do.
        is_replaced: whether its circuit has moved on to another store.
    """

    is_replaced = False

    def __init__(self, groups: Sequence[Group], log_scale: float) -> None:
        super().__init__()
        self.log_scale, self.reads_abs = log_scale, False
        matrices = [matrix for group in groups for matrix in group.matrices]
        dtype, device = common_dtype(matrix.dtype for matrix in matrices), common_device(matrices)
        blocks, lengths = [], [0, 0]
        for group in groups:
            flat, (rows, columns) = int(not group.is_weight), group.matrices[0].shape
            blocks.append(Block(flat, lengths[flat], (len(group.matrices), rows, columns)))
            lengths[flat] += len(group.matrices) * rows * columns
        self.blocks = tuple(blocks)
        flats = [
            torch.empty(length, dtype=kind, device=device)
            for length, kind in zip(lengths, (dtype, dtype.to_real()), strict=True)
        ]
        for group, block in zip(groups, blocks, strict=True):
            stack = _stack(flats[block.flat], block)
            torch.stack([matrix.to(stack) for matrix in group.matrices], out=stack)
        if not (flats[0].sum() + flats[1].sum()).isfinite():
            for array in (array for group in groups for array in group.arrays):
                check_finite(array.values, array.name)
        self.weights = nn.Parameter(flats[0])
        self.leaf_parameters = nn.Parameter(flats[1]) if lengths[1] else None

    @property
    def flats(self) -> tuple[Tensor, Tensor]:
        weights, leaf_parameters = self.weights, self.leaf_parameters
        return weights, weights.new_empty(0) if leaf_parameters is None else leaf_parameters

    def get_extra_state(self) -> Tensor:
        # Not a buffer, which `.float()` would round.
        return torch.tensor([self.log_scale, self.reads_abs], dtype=torch.float64, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        self.log_scale, self.reads_abs = state[0].item(), bool(state[1])


class Snapshot:
    """A copy of some stores' parameters, and whatever has been computed from it.

    Neither `.data` edits nor fused optimisers leave a trace on a tensor, so the
    only safe test of a cached result is that the parameters still equal the copy.
    """

    def __init__(self, stores: Sequence[Store], flats: Sequence[Tensor], pool: Pool) -> None:
        self._pool, self._blocks = pool, [store.blocks for store in stores]
        self._reads_abs = [store.reads_abs for store in stores]
        self.log_scales = [store.log_scale for store in stores]
        self._copies = [pool.empty_like(flat.detach()).copy_(flat.detach()) for flat in flats]
        self.dtype = common_dtype(flat.dtype for flat in flats)
        self.device = common_device(flats)  # a part on the CPU, such as a constraint, is moved
        if self.dtype not in DTYPES:
            raise TypeError(f"The circuit is in {self.dtype}. Use `.float()` or `.double()`.")
        self.flats = list(self._copies)
        for k, flat in enumerate(self._copies):
            store, is_leaves = divmod(k, FLATS_PER_STORE)
            if len(flat):
                check_finite(flat, f"The circuit's `{('weights', 'leaf_parameters')[is_leaves]}`")
            if is_leaves:
                self.flats[k] = flat.real  # `.to(torch.complex128)` makes every parameter complex
            elif self._reads_abs[store]:
                self.flats[k] = flat.abs()
        self.flats = [flat.to(self.device) for flat in self.flats]
        self._memo: dict[object, Any] = {}
        self._owned = weakref.WeakKeyDictionary[object, dict[object, Any]]()

    @property
    def weights(self) -> list[Tensor]:
        """The flat weights of each store, as they are read."""
        return self.flats[::FLATS_PER_STORE]

    def with_flats(self, flats: Sequence[Tensor]) -> "Snapshot":
        """Return a snapshot of this layout that reads other values, and has computed nothing."""
        twin = copy.copy(self)
        twin.flats, twin._copies = list(flats), []
        twin._memo, twin._owned = {}, weakref.WeakKeyDictionary()
        return twin

    def is_current(self, stores: Sequence[Store], flats: Sequence[Tensor]) -> bool:
        same_reading = self._reads_abs == [store.reads_abs for store in stores]
        same_scales = self.log_scales == [store.log_scale for store in stores]
        return same_reading and same_scales and all(map(_same_bits, self._copies, flats))

    def memo(self, key: object, compute: Callable[[], T], owner: object = None) -> T:
        """Return something that depends on these parameters alone, computing it once.

        It is forgotten with its `owner`, if it has one.
        """
        known = self._memo if owner is None else self._owned.setdefault(owner, {})
        if key not in known:
            known[key] = compute()
        return known[key]

    def block(self, op: Weight) -> Block:
        """Return where the matrices of `op` are, with `flat` counted over all stores."""
        block = self._blocks[op.store][op.group]
        return block._replace(flat=FLATS_PER_STORE * op.store + block.flat)

    def stack(self, op: Weight, flats: Sequence[Tensor] | None = None) -> Tensor:
        """Return a view (matrix, in, out) of all matrices of `op`, here or in like tensors."""
        block = self.block(op)
        stack = _stack((flats or self.flats)[block.flat], block)
        return (stack.mT if op.transposed else stack)[:, op.start : op.stop]

    def zero_gradients(self) -> list[Tensor]:
        """Return tensors like `flats`, in which to add up their gradients."""
        return [self._pool.empty_like(flat).zero_() for flat in self.flats]

    def stored_gradients(self, gradients: Sequence[Tensor]) -> list[Tensor]:
        """Turn gradients of the values as they are read into those of the values as stored."""
        gradients = [g.to(own.device) for g, own in zip(gradients, self._copies, strict=True)]
        return [
            (gradient * own.sgn()).masked_fill_(own == 0, 0)  # where it may be infinite
            if k % FLATS_PER_STORE == 0 and self._reads_abs[k // FLATS_PER_STORE]
            else gradient.to(own.dtype)
            for k, (gradient, own) in enumerate(zip(gradients, self._copies, strict=True))
        ]


class Storage:
    """The stores of a circuit, and their latest snapshot.

    Each of `checks` raises if the parameters have lost a property that an operator relies on.
    """

    def __init__(self, stores: Sequence[Store], checks: Iterable[Callable[[], None]] = ()) -> None:
        self.stores, self.checks = tuple(stores), tuple(dict.fromkeys(checks))
        self._latest: Snapshot | None = None
        self._pool = Pool(count=2 * len(self.stores))  # for the next copy, and the next gradient

    @property
    def flats(self) -> list[Tensor]:
        return [flat for store in self.stores for flat in store.flats]

    def snapshot(self, flats: Sequence[Tensor] | None = None) -> Snapshot:
        if any([store.is_replaced for store in self.stores]):
            raise ValueError(
                "This was derived from a circuit whose ranks a sweep has changed since. "
                "Derive it again from the trained circuit."
            )
        flats, latest = flats or self.flats, self._latest
        if latest is None or not latest.is_current(self.stores, flats):
            for check in self.checks:
                check()
            latest = self._latest = Snapshot(self.stores, flats, self._pool)
        return latest

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_latest": None}


def _stack(flat: Tensor, block: Block) -> Tensor:
    count, rows, columns = block.shape
    return flat[block.offset : block.offset + count * rows * columns].view(block.shape)


def _same_bits(own: Tensor, flat: Tensor) -> bool:
    if (own.dtype, own.device, own.shape) != (flat.dtype, flat.device, flat.shape):
        return False
    if not len(own):
        return True
    a, b = own.view(torch.int32), flat.detach().resolve_conj().contiguous().view(torch.int32)
    if not a.is_cpu:
        return torch.equal(a, b)
    # numpy is faster here, and wakes no torch threads to spin beside the kernels.
    return _same_arrays(a.numpy(), b.numpy())


def _same_arrays(a: np.ndarray, b: np.ndarray, step: int = 2**18) -> bool:
    return all((a[k : k + step] == b[k : k + step]).all() for k in range(0, len(a), step))
