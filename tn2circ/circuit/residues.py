"""Sums of products without rounding, modulo a few primes, to tell whether two are exactly equal.

Every float is a whole number times a power of two, and so has a residue. Unequal values agree
in all residues with a chance of 2^-48.
"""

import collections
import functools
import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from tn2circ.engine.store import Snapshot
from tn2circ.engine.terms import constants
from tn2circ.errors import TooLargeError
from tn2circ.graph.nodes import (
    Add,
    Einsum,
    Elementwise,
    Graph,
    Identity,
    Node,
    Ones,
    Weight,
    operands_of,
)
from tn2circ.limits import check_size
from tn2circ.scaled import Numbers, contraction_path, lift
from tn2circ.scaled.per_unit import finite

_PRIMES = (65519, 65479, 65447)  # each is 3 modulo 4, so that complex residues are a field too
_MAX_TERMS = 2**22  # of one sum, for float64 to hold it exactly
_STACK_SIZE, _MAX_STACKS = 2**14, 64


def residues(
    graph: Graph, snapshot: Snapshot, leaf: Callable[[Node], Tensor] | None = None
) -> Tensor:
    """Return the outputs as (prime, 1, unit), given whole numbers for any indicators.

    The snapshot is on the CPU. Only sums and products are exact: other operations count by their
    rounded values.
    """
    constant, values = constants(graph, snapshot), dict[int, Tensor]()
    dtype = torch.complex128 if snapshot.dtype.is_complex else torch.float64

    @functools.lru_cache(_MAX_STACKS)
    def stack(weight: Weight, functions: tuple[Elementwise, ...], start: int, stop: int) -> Tensor:
        numbers = lift(snapshot.stack(weight)[start:stop].to(snapshot.dtype))
        for function in reversed(functions):
            numbers = function.at(numbers)
        return _of_floats(numbers).to(dtype).view(len(_PRIMES), -1, weight.num_units)

    def convert(number: int) -> Tensor:
        functions, node = list[Elementwise](), graph[number]
        while isinstance(node.op, Elementwise):
            functions.append(node.op)
            node = graph[node.inputs[0]]
        if isinstance(node.op, Weight):  # small matrices are converted together
            count = max(1, _STACK_SIZE // node.op.num_units)
            start = node.index // count * count
            return stack(node.op, (*functions,), start, start + count)[:, node.index - start, None]
        is_leaf = graph[number].variable is not None
        return _of_floats(leaf(node) if leaf and is_leaf else constant(number)).to(dtype)

    needed, known = {len(graph) - 1}, dict[Node, Tensor]()
    uses = collections.Counter[int]()
    for number in reversed(range(len(graph))):
        if number in needed and isinstance(graph[number].op, Add | Einsum):
            needed.update(graph[number].inputs)
            uses.update(graph[number].inputs)
    for number in sorted(needed):
        node = graph[number]
        if isinstance(node.op, Add):
            values[number] = reduced(torch.stack([values[k] for k in node.inputs]).sum(0))
        elif isinstance(node.op, Einsum):
            values[number] = _contract(node, values)
        else:
            values[number] = known[node] if node in known else convert(number)
            if type(node.op) in (Ones, Identity):
                known[node] = values[number]
            continue
        uses.subtract(node.inputs)
        for k in {k for k in node.inputs if not uses[k]}:
            del values[k]
    return values[len(graph) - 1]


def is_count(values: Tensor, factors: Iterable[int]) -> bool:
    """Return whether residues are those of a product of whole numbers."""
    powers = collections.Counter(factors).items()
    count = [math.prod(pow(base, n, prime) for base, n in powers) % prime for prime in _PRIMES]
    return not reduced(values - values.new_tensor(count).view(-1, 1, 1)).any()


def reduced(values: Tensor) -> Tensor:
    """Return the residues nearest to 0 of whole numbers (prime, 1, unit)."""
    if values.is_complex():
        return torch.complex(reduced(values.real), reduced(values.imag))
    primes = _tables()[0]
    return values - (values / primes).round_() * primes


def _contract(node: Node, values: dict[int, Tensor]) -> Tensor:
    operands, op = operands_of(node), node.op
    parts = {k: values[n].conj() if flag else values[n] for k, (n, _, flag) in enumerate(operands)}
    labels = op.inputs
    if len(operands) == 1:
        parts[1], labels = parts[0].new_ones(len(_PRIMES), 1, 1), (*labels, ())
    path = contraction_path(labels, op.output, op.sizes, (False,) * len(labels))
    for number, (left, right, pairing) in enumerate(path, len(labels)):
        check_size("Comparing supports exactly", [len(_PRIMES), pairing.num_units], 48)
        if pairing.num_terms > _MAX_TERMS:
            raise TooLargeError(
                f"An exact sum needs {pairing.num_terms:,} terms, but the limit is "
                f"{_MAX_TERMS:,}. Use fewer units."
            )
        parts[number] = reduced(pairing(parts.pop(left), parts.pop(right)))
    return parts[number]


def _of_floats(numbers: Numbers) -> Tensor:
    scaled = lift(numbers).move(lambda tensor: tensor.reshape(1, 1, -1))
    (primes, powers), mantissa = _tables(), scaled.mantissa

    def convert(part: Tensor) -> Tensor:
        fraction, exponent = torch.frexp(part)
        shift = (exponent + finite(scaled.exponent) - 53).remainder(primes - 1).long()
        return reduced((fraction * 2**53).long() % primes.long() * powers.gather(2, shift))

    if mantissa.is_complex():
        return torch.complex(convert(mantissa.real), convert(mantissa.imag))
    return convert(mantissa)


@functools.cache
def _tables() -> tuple[Tensor, Tensor]:
    """Return the primes as (prime, 1, 1), and the residues of the powers of two."""
    primes = torch.tensor(_PRIMES, dtype=torch.float64, device="cpu").view(-1, 1, 1)
    powers, square = torch.ones_like(primes), torch.full_like(primes, 2)
    while powers.shape[2] < max(_PRIMES):
        powers, square = torch.cat([powers, powers * square % primes], 2), square**2 % primes
    return primes, powers
