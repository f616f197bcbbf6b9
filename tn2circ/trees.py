"""Variable trees: nested tuples whose leaves are variable numbers.

A tree says how a structured circuit splits its variables. Any nested tuples
will do, such as `((0, 2), (1, 3, 4))`; this module builds the usual ones.
"""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import torch

from tn2circ.arrays import as_count, device_of

Tree: TypeAlias = int | tuple["Tree", ...]
T = TypeVar("T")


def chain(n: int) -> Tree:
    """Return `((0, 1), 2)...`, the tree of a tensor train with n sites."""
    tree: Tree = 0
    for variable in range(1, as_count(n, "n")):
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


def _halve(variables: list[int]) -> Tree:
    middle = (len(variables) + 1) // 2
    if len(variables) == 1:
        return variables[0]
    return (_halve(variables[:middle]), _halve(variables[middle:]))


def _join(children: list[Tree]) -> Tree:
    return children[0] if len(children) == 1 else tuple(children)
