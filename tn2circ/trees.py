"""Variable trees: nested tuples whose leaves are variable numbers.

A tree says how a structured circuit splits its variables. Any nested tuples
will do, such as `((0, 2), (1, 3, 4))`; this module builds the usual ones.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch
from torch import Tensor

from tn2circ.arrays import ArrayLike, as_count, as_real_rows, device_of, is_sequence
from tn2circ.limits import check_size, chunks, collector_paused

Tree: TypeAlias = int | tuple["Tree", ...]
T = TypeVar("T")

_FEW_BINS, _MANY_BINS, _ALL_BINS = 8, 64, 8192
_BINS_FOR_PRODUCT = 10  # of a variable; beyond that, counting beats a product of one-hot rows


def chain(n: int | Sequence[int]) -> Tree:
    """Return `((0, 1), 2)...`, the tree of a train with n sites, or with the listed variables."""
    listed: Any = n if is_sequence(n) else range(as_count(n, "n"))
    variables = [as_count(variable, "Each variable", minimum=0) for variable in listed]
    if not variables:
        raise ValueError("A chain needs at least one variable.")
    tree: Tree = variables[0]
    for variable in variables[1:]:
        tree = (tree, variable)
    return tree


def balanced(n: int) -> Tree:
    """Return the binary tree that halves variables 0 to n - 1, in order."""
    return _halve(list(range(as_count(n, "n"))))


def random(n: int, *, generator: torch.Generator | None = None) -> Tree:
    """Return a balanced binary tree over n variables in a random order."""
    device = device_of(generator) or "cpu"
    return _halve(torch.randperm(as_count(n, "n"), generator=generator, device=device).tolist())


def quad(height: int, width: int) -> Tree:
    """Return the tree that merges 2x2 blocks of an image, whose pixels are numbered row by row.

    A block at an odd edge has two children.
    """
    height, width = as_count(height, "height"), as_count(width, "width")
    grid: list[list[Tree]] = [list(range(i * width, (i + 1) * width)) for i in range(height)]
    while len(grid) > 1 or len(grid[0]) > 1:
        grid = [
            [
                _join([cell for row in grid[i : i + 2] for cell in row[j : j + 2]])
                for j in range(0, len(grid[0]), 2)
            ]
            for i in range(0, len(grid), 2)
        ]
    return grid[0][0]


def chow_liu(data: ArrayLike) -> Tree:
    """Return the tree of the greatest mutual information between neighbours, for rows of data.

    A node is `(child, ..., its own variable)`, as `layer="conditional"` reads it, and the root
    is the variable that makes the tree shallowest. `data` is as for `mutual_information`.
    """
    from scipy.sparse import csgraph  # SciPy takes long to import

    information = mutual_information(data, weighted=True).numpy()
    edges = csgraph.minimum_spanning_tree(np.triu(information.max() + 1 - information, 1))

    def from_root(root: int) -> tuple[list[int], list[int]]:
        order, parents = csgraph.breadth_first_order(edges, root, directed=False)
        return order.tolist(), parents.tolist()

    order, parents = from_root(from_root(0)[0][-1])
    longest = order[-1:]
    while parents[longest[-1]] >= 0:
        longest.append(parents[longest[-1]])
    order, parents = from_root(longest[len(longest) // 2])
    children: list[list[Tree]] = [[] for _ in order]
    for variable in order[:0:-1]:
        children[parents[variable]].append(_join([*children[variable], variable]))
    return _join([*children[order[0]], order[0]])


def spectral_order(data: ArrayLike) -> list[int]:
    """Return the variables in an order that keeps dependent ones close, to pass to `chain`.

    It sorts the Fiedler vector of the graph whose edges are the weighted `mutual_information`.
    """
    affinity = mutual_information(data, weighted=True).fill_diagonal_(0)
    # Faint edges between all variables keep an independent one from taking the vector over.
    affinity += (affinity.mean().item() or 1.0) / 100
    roots = affinity.sum(1).rsqrt()
    vectors = torch.linalg.eigh(roots[:, None] * affinity * roots).eigenvectors
    order = (roots * vectors[:, max(0, len(roots) - 2)]).argsort(stable=True).tolist()
    return order if order[0] < order[-1] else order[::-1]


def mutual_information(data: ArrayLike, *, weighted: bool = False) -> Tensor:
    """Return the mutual information of each two columns of (row, variable) data, in nats.

    NaN is a missing value. A continuous column is cut at 8 quantiles, and so is, more finely,
    one of more whole numbers than the rows can resolve. It takes O(rows variables^2) time.
    If `weighted`, each pair counts by the share of rows that hold both,
    because a few rows look dependent by chance.
    """
    x = as_real_rows(data, "data").cpu()
    check_size("The table of all pairs of these variables", [x.shape[1]] * 2, 32)
    most = max(_FEW_BINS, min(_MANY_BINS, math.isqrt(len(x) // 4), _ALL_BINS // x.shape[1]))
    bins = torch.stack([_bins(column.double().numpy(), most) for column in x.T], 1)
    sizes = bins.amax(0).long().clamp(min=0) + 1
    owners = torch.arange(len(sizes), device="cpu").repeat_interleave(sizes)
    check_size("The table of all pairs of these variables' states", [len(owners)] * 2, 24)
    counts = _count_pairs(bins, sizes, owners)

    def by_variable(table: Tensor) -> Tensor:  # (bin, any) to (any, variable)
        return table.new_zeros(len(sizes), table.shape[1]).index_add_(0, owners, table).T

    # Each pair has its own marginals, from the rows that hold both.
    singles = by_variable(counts)
    totals, alone = by_variable(singles), by_variable(singles.xlogy(singles))
    joint = by_variable(by_variable(counts.xlogy(counts)))
    gains = (joint - alone - alone.T + totals.xlogy(totals)).clamp(min=0)
    return gains / (len(x) if weighted else totals.clamp(min=1))


@collector_paused()
def fold(tree: Any, leaf: Callable[[int], T], merge: Callable[[list[T]], T]) -> T:
    """Return the value of `tree` computed from the leaves up, at any depth.

    `merge` gets the values of two or more children. A malformed tree raises.
    """
    seen: set[int] = set()
    stack: list[tuple[Any, list[T]]] = [((tree,), [])]
    while True:
        node, values = stack[-1]
        if len(values) == len(node):
            value = values[0] if len(values) == 1 else merge(values)
            stack.pop()
            if not stack:
                return value
            stack[-1][1].append(value)
        elif isinstance(child := node[len(values)], tuple | list | range):
            if not child:
                raise ValueError("The tree has an empty node. Remove it, or give it a variable.")
            stack.append((child, []))
        else:
            variable = as_count(child, "Each leaf of a tree", minimum=0)
            if variable in seen:
                raise ValueError(f"Variable {variable} is in the tree twice. List each one once.")
            seen.add(variable)
            values.append(leaf(variable))


def _count_pairs(bins: Tensor, sizes: Tensor, owners: Tensor) -> Tensor:
    """Return how many rows are in each two bins, given each row's bins and each bin's variable."""
    total, firsts = len(owners), sizes.cumsum(0) - sizes
    counts = owners.new_zeros(total, total, dtype=torch.float64)
    if total <= _BINS_FOR_PRODUCT * len(sizes):
        states = (torch.arange(total, device="cpu") - firsts[owners]).to(bins.dtype)
        for rows in chunks(len(bins), 8 * total):
            is_in = (bins[rows][:, owners] == states).float()
            counts += is_in.T @ is_in
        return counts
    for rows in chunks(len(bins), 32 * len(sizes)):
        own = bins[rows].T.contiguous()
        places = (own + firsts[:, None]).masked_fill_(own < 0, total)  # one more for the missing
        for k, (first, size) in enumerate(zip(firsts.tolist(), sizes.tolist(), strict=True)):
            pairs = (own[k] + 1).long().add(places[k:] - first, alpha=size + 1).view(-1)
            table = pairs.bincount(minlength=(total - first + 1) * (size + 1)).view(-1, size + 1)
            counts[first:, first : first + size] += table[:-1, 1:]
    return counts.maximum(counts.T)


def _bins(column: np.ndarray, most: int) -> Tensor:
    """Return the number of each value's bin, or -1 for a missing one."""
    known = column[~np.isnan(column)]
    edges = np.unique(known)
    if len(edges) > (count := most if (edges == edges.round()).all() else _FEW_BINS):
        edges = np.unique(np.quantile(known, np.arange(1, count + 1) / count, method="lower"))
    return torch.from_numpy(np.where(np.isnan(column), -1, edges.searchsorted(column)).astype("i1"))


def _halve(variables: list[int]) -> Tree:
    middle = (len(variables) + 1) // 2
    if len(variables) == 1:
        return variables[0]
    return (_halve(variables[:middle]), _halve(variables[middle:]))


def _join(children: list[Tree]) -> Tree:
    return children[0] if len(children) == 1 else tuple(children)
