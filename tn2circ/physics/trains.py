"""Density matrices and correlations of a train, from a walk of Gram matrices from each end.

This needs no plan, and autograd gives its gradients. It is in double precision and in the train's
own gauge. A train whose units drift too far apart for that is left to the engine.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from tn2circ.arrays import common_dtype
from tn2circ.convert.tensor_train import stored_cores
from tn2circ.limits import check_size, collector_paused
from tn2circ.physics.states import FEWER, State
from tn2circ.scaled.floats import double, log2_range

# Bits on either side of 1 for an entry, and for a unit's share of a Gram matrix. No term has more
# than four such factors, so none leaves the float range.
_RANGE = 200
_CACHED_ENTRIES = 2**17


class _Walk:
    """The Gram matrix (left_c, left) before each core, divided by a scale so as to have trace 1.

    A stack (slot, left_c, left) holds such matrices with operators at earlier sites.
    """

    def __init__(self, cores: Sequence[Tensor]) -> None:
        self.cores, self.grams = cores, [cores[0].new_ones(1, 1)]
        self.halves, self.scales = list[Tensor](), list[Tensor]()
        for core in cores:
            left, _, right = shape = core.shape
            half = self.grams[-1].mm(core.view(left, -1))
            gram = core.view(-1, right).mH.mm(half.view(-1, right))
            self.halves.append(half.view(shape))  # (left_c, state, right)
            self.scales.append(gram.detach().trace())
            self.grams.append(gram / self.scales[-1])

    def carry(self, stack: Tensor, k: int) -> Tensor:
        """Return a stack on the other side of core k."""
        return self._close(stack @ self.cores[k].flatten(1), k)

    def mark(self, matrices: Tensor, k: int) -> Tensor:
        """Return the stack after core k that has there each of some matrices (slot, in, out)."""
        return self._close(matrices.mT[:, None] @ self.halves[k], k)

    def open(self, positions: Sequence[int], stop: int) -> Tensor:
        """Return the stack before core `stop` whose slots are a (ket, bra) for each position."""
        stack, held = self.grams[start := min(positions, default=stop)][None], 0
        for k, core in enumerate(self.cores[start:stop], start):
            size = len(stack) * (core[0].numel() ** 2 if k in positions else core.numel())
            held = size + held * torch.is_grad_enabled()
            check_size("This density matrix", [held], 3 * core.itemsize, FEWER)
            if k in positions:
                stack = torch.einsum("nLl,lsr->nsLr", stack / self.scales[k], core)
                stack = torch.einsum("nsLr,LSR->nsSRr", stack, core.conj()).flatten(0, 2)
            else:
                stack = self.carry(stack, k)
        return stack

    def _close(self, halves: Tensor, k: int) -> Tensor:
        core, count = self.cores[k].flatten(0, 1), len(halves)
        bra = (core.mH / self.scales[k]).expand(count, -1, -1)
        return bra.bmm(halves.reshape(count, *core.shape))


class Train:
    """A train's two walks. Sites are counted by their position along it."""

    def __init__(self, cores: Sequence[Tensor]) -> None:
        self._forward = _Walk(cores)
        self._backward = _Walk([core.permute(2, 1, 0).contiguous() for core in reversed(cores)])
        self._length = len(cores)

    @property
    def is_in_range(self) -> bool:
        """Whether the train is not 0, and every unit of every Gram matrix is 0 or moderate."""
        grams = self._forward.grams + self._backward.grams
        shares = torch.cat([gram.diagonal() for gram in grams]).real
        scales = torch.stack(self._forward.scales + self._backward.scales).real
        return bool(((shares.abs() > 2.0**-_RANGE) | (shares == 0)).all() & (scales > 0).all())

    def site_densities(self, positions: Sequence[int]) -> Tensor:
        """Return each site's density matrix (ket, bra), flat and one after another."""
        matrices = []
        for k in positions:
            ket, bra = self._forward.halves[k], self._backward.halves[-1 - k]
            matrix = ket.transpose(0, 1).flatten(1).mm(bra.permute(1, 2, 0).flatten(1).mH)
            matrices.append(matrix.flatten() / matrix.trace())
        return torch.cat(matrices)

    def density(self, positions: Sequence[int]) -> Tensor:
        """Return the flat density matrix (ket, bra) of some sites, up to a factor."""
        positions = [k for k in positions if self._forward.cores[k].shape[1] > 1]
        if len(positions) == 1:
            return self.site_densities(positions)
        left, right, cut = self._split(positions)
        ket = self._forward.open(left, cut).flatten(1)
        bra = self._backward.open([self._length - 1 - k for k in right], self._length - cut)
        places = {k: 2 * place for place, k in enumerate(left + right)}
        sizes = [self._forward.cores[k].shape[1] for k in places]
        matrix = ket.mm(bra.flatten(1).T).view([size for size in sizes for _ in range(2)])
        axes = [places[k] + side for side in range(2) for k in positions]
        return matrix.permute(axes).flatten()

    def pairs(self, operators: dict[int, Tensor]) -> Tensor:
        """Return the expectations of all pairs of operators on different sites, and 0 for others.

        Args:
            operators: for some sites, equally many matrices (slot, in, out). The table has a
                row and a column for each, in this order.
        """
        left, right, cut = self._split(list(operators))
        mirrored = {self._length - 1 - k: operators[k] for k in right}
        upper, a = _pairs(self._forward, self._backward, {k: operators[k] for k in left}, cut)
        lower, b = _pairs(self._backward, self._forward, mirrored, self._length - cut)
        across = b.mm(a.T) / _mass(self._forward, self._backward, cut)
        table = torch.cat([pad(upper, (0, len(b))), torch.cat([across, lower], 1)])
        places = {k: place for place, k in enumerate(left + right)}
        slots = torch.arange(len(table), device=table.device).view(len(places), -1)
        slots = slots[[places[k] for k in operators]].flatten()
        return (table + table.T)[slots[:, None], slots]

    @staticmethod
    def _split(positions: Sequence[int]) -> tuple[list[int], list[int], int]:
        """Return the sites that each walk takes, in its order, and the cut at which they meet."""
        left = (ascending := sorted(positions))[: (len(positions) + 1) // 2]
        return left, ascending[len(left) :][::-1], max(left, default=-1) + 1


@collector_paused()
def walk(state: State, query: Callable[..., Tensor], *operators: Tensor) -> Tensor | None:
    """Return `query(train, *operators)`, or None if the state is no train that can be walked."""
    if (cores := stored_cores(state.circuit)) is None:
        return None
    if max(map(abs, log2_range(state.circuit.store.weights.detach()))) > _RANGE:
        return None
    wide = double(common_dtype(tensor.dtype for tensor in (cores[0], *operators)))
    inputs, count = [tensor.to(wide).contiguous() for tensor in (*cores, *operators)], len(cores)
    with torch.no_grad():
        if not (train := Train(inputs[:count])).is_in_range:
            return None
        result = query(train, *inputs[count:])
    return _Recomputed.apply(lambda *own: query(Train(own[:count]), *own[count:]), result, *inputs)


class _Recomputed(torch.autograd.Function):
    """A function's known result. Autograd sees the function only if the gradient is wanted.

    It would keep every stack, and most callers who have gradients on do not use them.
    """

    @staticmethod
    def forward(function: Callable[..., Tensor], result: Tensor, *inputs: Tensor) -> Tensor:
        return result.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
        ctx.function, _, *tensors = inputs
        ctx.save_for_backward(*tensors)

    @staticmethod
    def backward(ctx: Any, adjoint: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *torch.func.vjp(ctx.function, *ctx.saved_tensors)[1](adjoint)


def _mass(own: _Walk, other: _Walk, cut: int) -> Tensor:
    return (own.grams[cut] * other.grams[-1 - cut]).sum()


def _pairs(
    own: _Walk, other: _Walk, operators: dict[int, Tensor], stop: int
) -> tuple[Tensor, Tensor]:
    """Return the lower triangle of the pairs before core `stop`, and their flat stack there."""
    count, gram = sum(map(len, operators.values())), own.grams[stop]
    sizes = [core.numel() for core in own.cores[min(operators, default=stop) : stop]]
    held = sum(sizes) if torch.is_grad_enabled() else max(sizes, default=0)
    check_size("These correlations", [count, held], gram.itemsize, FEWER)
    rows, stacks = [gram.new_zeros(0, count)], list[Tensor]()  # each small enough for the cache
    for k in range(min(operators, default=stop), stop):
        if k in operators:
            ends = other.mark(operators[k], len(other.cores) - 1 - k).flatten(1)
            row = torch.cat([ends[:, :0], *(ends.mm(stack.flatten(1).T) for stack in stacks)], 1)
            rows.append(pad(row / _mass(own, other, k), (0, count - row.shape[1])))
        for number, stack in enumerate(stacks):
            stacks[number] = own.carry(stack, k)
        if k in operators:
            stacks.append(own.mark(operators[k], k))
            if len(stacks) > 1 and stacks[-2].numel() < _CACHED_ENTRIES:
                stacks[-2:] = [torch.cat(stacks[-2:])]
    return torch.cat(rows), torch.cat([gram[None][:0], *stacks]).flatten(1)
