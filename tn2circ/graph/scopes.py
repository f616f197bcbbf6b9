"""The scope of every node, and the structural properties that follow from them."""

import bisect
import itertools
from collections.abc import Collection, Iterable, Iterator
from typing import TypeAlias

from tn2circ.errors import format_variables
from tn2circ.graph.nodes import Add, Einsum, Graph
from tn2circ.trees import Tree

# The ends (start, stop, start, ...) of runs of variables, in the order that the graph meets
# them. In a tree each scope is one run, where sets would take quadratic memory on a chain.
Scope: TypeAlias = tuple[int, ...]


class Scopes(list[Scope]):
    """The scope of each node of a graph, counting only hidden legs and `within`, if given."""

    def __init__(self, graph: Graph, within: Collection[int] | None = None) -> None:
        self._positions: dict[int, int] = {}
        for node in graph:
            variable = node.variable
            if variable is not None and (within is None or variable in within or variable < 0):
                position = self._positions.setdefault(variable, len(self._positions))
                self.append((position, position + 1))
            else:
                self.append(union(map(self.__getitem__, node.inputs)) if node.inputs else ())
        self._variables = list(self._positions)

    def variables(self, scope: Scope) -> Iterator[int]:
        for start, stop in zip(scope[::2], scope[1::2], strict=True):
            yield from map(self._variables.__getitem__, range(start, stop))

    def is_ordered_like(self, other: "Scopes") -> bool:
        """Return whether equal scopes of the two stand for equal variables."""
        return self._variables == other._variables

    def has(self, scope: Scope, variable: int) -> bool:
        return bisect.bisect(scope, self._positions.get(variable, -1)) % 2 == 1

    def format(self, scopes: Iterable[Scope]) -> str:
        """Return scopes as text, such as `{0, 1} and {2}`."""
        parts = [format_variables(self.variables(s)) for s in itertools.islice(scopes, 7)]
        return " and ".join(parts if len(parts) < 7 else [*parts[:6], "more"])


def size(scope: Scope) -> int:
    return scope[1] - scope[0] if len(scope) == 2 else sum(scope[1::2]) - sum(scope[::2])


def union(scopes: Iterable[Scope]) -> Scope:
    parts = list(filter(None, scopes))
    if len(parts) < 2:
        return parts[0] if parts else ()
    if len(parts) == 2 and parts[0][-1] == parts[1][0]:  # as in any binary tree
        return parts[0][:-1] + parts[1][1:]
    ends: list[int] = []
    runs = [run for scope in parts for run in zip(scope[::2], scope[1::2], strict=True)]
    for start, stop in sorted(runs):
        if ends and start <= ends[-1]:
            ends[-1] = max(ends[-1], stop)
        else:
            ends += (start, stop)
    return tuple(ends)


class Structure:
    """Which structural properties a graph has.

    Each `*_fault` is None, or says in words where that property fails.
    """

    def __init__(self, graph: Graph) -> None:
        self.scopes = scopes = Scopes(graph)
        self.smoothness_fault: str | None = None
        self.decomposability_fault: str | None = None
        self.split_fault: str | None = None
        self.splits: dict[Scope, list[Scope]] = {}
        for node, scope in zip(graph, scopes, strict=True):
            if isinstance(node.op, Add):
                if len(parts := list(dict.fromkeys(scopes[k] for k in node.inputs))) > 1:
                    self.smoothness_fault = (
                        f"it is not smooth: a sum has inputs over {scopes.format(parts)}. "
                        "Give all inputs of a sum the same variables"
                    )
            elif isinstance(node.op, Einsum):
                parts = [scopes[k] for k in node.inputs if scopes[k]]
                if len(parts) > 1:
                    self._record_split(scope, parts)

    def _record_split(self, scope: Scope, parts: list[Scope]) -> None:
        text = self.scopes.format
        if sum(map(size, parts)) > size(scope):
            self.decomposability_fault = self.decomposability_fault or (
                f"it is not decomposable: a product has overlapping inputs, over {text(parts)}. "
                "Give the inputs of a product different variables, or use `multiply`"
            )
        elif (known := self.splits.setdefault(scope, parts)) != parts and set(known) != set(parts):
            self.split_fault = self.split_fault or (
                f"it is not structured: it splits the variables {text([scope])} both into "
                f"{text(known)}, and into {text(parts)}. Build it on one variable tree"
            )

    @property
    def integration_fault(self) -> str | None:
        return self.smoothness_fault or self.decomposability_fault

    @property
    def structure_fault(self) -> str | None:
        return self.integration_fault or self.split_fault

    def tree(self) -> Tree:
        """Return the variable tree of a structured graph."""
        trees: dict[Scope, Tree] = {(): ()}
        for scope in sorted(set(self.scopes) - {()}, key=size):
            if scope in self.splits:
                parts = tuple([tree for part in self.splits[scope] if (tree := trees[part]) != ()])
                trees[scope] = parts[0] if len(parts) == 1 else parts
            else:
                variable = next(self.scopes.variables(scope))
                trees[scope] = variable if variable >= 0 else ()
        return trees[self.scopes[-1]]
