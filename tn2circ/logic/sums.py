"""Bounds on a sum of whole numbers. The units of each node are the partial sums that matter."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tn2circ.arrays import as_count, is_sequence
from tn2circ.circuit import Circuit
from tn2circ.layers import Layer
from tn2circ.leaves import Indicator
from tn2circ.limits import check_size, collector_paused
from tn2circ.logic.assembly import Assembly, binary_tree, check_count, fixed, padded
from tn2circ.trees import Tree

_LARGEST = 2**62


def cardinality(num_variables: int, k: int, *, tree: Tree | None = None) -> Circuit:
    """Return the circuit that is 1 where exactly k binary variables are 1; a chain by default."""
    count, k = check_count(num_variables), as_count(k, "k", minimum=0)
    return linear_sum([1] * count, k, k, tree=tree)


@collector_paused()
def linear_sum(
    coefficients: Iterable[int],
    low: int | None = None,
    high: int | None = None,
    *,
    num_states: int | Sequence[int] = 2,
    tree: Tree | None = None,
) -> Circuit:
    """Return the circuit that is 1 where low <= sum of coefficients[i] x[i] <= high.

    All numbers are integers, and a bound of None is absent. Variable i takes the values from 0 to
    `num_states[i] - 1`. The tree is a chain by default.
    """
    factors = [_as_integer(a, "Each coefficient") for a in coefficients]
    counts: Any = num_states if is_sequence(num_states) else [num_states] * len(factors)
    counts = [as_count(count, "num_states") for count in counts]
    if len(counts) != len(factors) or not factors:
        raise ValueError(
            f"There are {len(factors)} coefficients and {len(counts)} numbers of states. "
            "Give one of each for every variable, and at least one variable."
        )
    check_count(len(counts))
    check_size("The states of these variables", [sum(counts)], 64)
    step = max(1, math.gcd(*factors))
    factors = [a // step for a in factors]
    ends = [a * (count - 1) for a, count in zip(factors, counts, strict=True)]
    least, most = sum(min(end, 0) for end in ends), sum(max(end, 0) for end in ends)
    if (span := most - least) >= _LARGEST:
        raise ValueError(f"The sum has a range of {span}, but the limit is 2^62. Scale it down.")
    low = 0 if low is None else min(max(-(-_as_integer(low, "low") // step) - least, 0), span + 1)
    high = span if high is None else max(min(_as_integer(high, "high") // step - least, span), -1)

    # Each term now counts up from 0. Counting down from the top may need fewer sums.
    terms = [
        a * np.arange(count) - min(end, 0)
        for a, count, end in zip(factors, counts, ends, strict=True)
    ]
    if _cap(span - high, span - low, span) < _cap(low, high, span):
        terms, low, high = [term.max() - term for term in terms], span - high, span - low
    return _add_up(terms, low, high, span, tree)


class _Sums(NamedTuple):
    layer: Layer
    values: np.ndarray  # the partial sum that each unit stands for, with padding perhaps left out
    top: int  # the largest that can occur


def _cap(low: int, high: int, span: int) -> int:
    """Return the largest sum to tell apart: all larger ones fail, or with no upper bound pass."""
    return high if high < span else low


def _add_up(terms: list[np.ndarray], low: int, high: int, span: int, tree: Tree | None) -> Circuit:
    nodes, assembly, cap = binary_tree(tree, len(terms)), Assembly(), _cap(low, high, span)
    parts: list[_Sums] = []
    for number, node in enumerate(nodes):
        if isinstance(node, int):
            own = terms[node]
            parts.append(_Sums(Indicator(node, len(own)), own, int(own.max())))
            continue
        left, right = (parts[k] for k in node)
        check_size("This constraint", [len(left.values), len(right.values)], 64)
        sums, top = left.values[:, None] + right.values, min(left.top + right.top, cap)
        if number == len(nodes) - 1:
            is_met = (low <= sums) & ((sums <= high) | (high == span))
            pairs = np.stack([*is_met.nonzero(), np.zeros(is_met.sum(), int)])
            return fixed(assembly.join(left.layer, right.layer, pairs, 1))
        sums = sums.clip(max=cap) if high == span else sums
        values = np.unique(sums[sums <= top])
        is_site = any(isinstance(nodes[k], int) for k in node)
        width = padded(len(values)) if is_site else max(1, len(values))
        if is_site and len(values) > max(0, top // 2):
            # A few sums that cannot occur yet let the sites of a chain share their weights.
            values = np.arange(min(cap, 1 << top.bit_length()) + 1)
            width = len(values)
        is_kept = np.isin(sums, values)
        pairs = np.stack([*is_kept.nonzero(), values.searchsorted(sums[is_kept])])
        parts.append(_Sums(assembly.join(left.layer, right.layer, pairs, width), values, top))
    (states,) = ((low <= terms[0]) & (terms[0] <= high)).nonzero()
    return fixed(assembly.select(parts[0].layer, states, 0 * states, 1))


def _as_integer(value: Any, name: str) -> int:
    return as_count(value, name, minimum=-_LARGEST)
