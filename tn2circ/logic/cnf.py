"""A CNF, compiled by PySDD, and its diagram smoothed into one layer for each node of the tree."""

import contextvars
import functools
import os
import tempfile
import threading
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from tn2circ.arrays import as_count, is_sequence
from tn2circ.circuit import Circuit
from tn2circ.errors import TooLargeError, require
from tn2circ.layers import Layer
from tn2circ.leaves import Indicator
from tn2circ.limits import check_size, collector_paused
from tn2circ.logic.assembly import Assembly, Split, binary_tree, check_count, fixed, padded
from tn2circ.logic.dimacs import read_dimacs
from tn2circ.trees import Tree

# PySDD recurses down the tree in C, where an overflow ends the process. A level takes about 40 KB
# of stack, so the usual 8 MB would hold a chain of only 200 variables.
_MAX_DEPTH, _STACK_PER_LEVEL = 10_000, 2**17
_stack_lock = threading.Lock()
_ELEMENT_BYTES = 256


@collector_paused()
def from_cnf(
    clauses: Iterable[Iterable[int]] | str | os.PathLike[str],
    num_variables: int | None = None,
    *,
    tree: Tree | None = None,
) -> Circuit:
    """Return the circuit that is 1 where every clause has a true literal, and else 0.

    Args:
        clauses: lists of DIMACS literals, in which 1 is variable 0 true and -1 is it false;
            or the path of a DIMACS file.
        num_variables: a file gives its own by default.
        tree: that of the models to multiply with; a chain by default. It decides the size,
            which is exponential for some formulas.
    """
    if isinstance(clauses, str | os.PathLike):
        clauses, declared = read_dimacs(clauses)
        num_variables = declared if num_variables is None else num_variables
    count = check_count(num_variables)
    checked = [_check_clause(clause, number, count) for number, clause in enumerate(clauses)]
    vtree, is_over = _Vtree(binary_tree(tree, count)), threading.Event()
    with _worker(_STACK_PER_LEVEL * (vtree.depth + 64)) as worker:
        try:  # the context holds the memory limit
            job = worker.submit(contextvars.copy_context().run, _compile, vtree, checked, is_over)
            return _smooth(vtree, job.result())
        finally:
            is_over.set()  # so that Ctrl-C stops the worker too


def _check_clause(clause: Any, number: int, count: int) -> list[int]:
    if not is_sequence(clause):
        raise TypeError(f"Clause {number} is {clause!r}. Give a list of literals for each clause.")
    literals = [as_count(k, f"Each literal of clause {number}", -(2**63)) for k in clause]
    for literal in literals:
        if not 1 <= abs(literal) <= count:
            raise ValueError(
                f"Clause {number} has the literal {literal}. Literals count from 1 to {count}, "
                "negative for false, and a list needs no closing 0."
            )
    return literals


class _Vtree:
    """A binary tree with the smaller child of each node on the left, as the primes.

    That mirrors a chain into the order of an OBDD. The other way, it can be exponentially larger.

    Attributes:
        positions: of each node from left to right, which is how PySDD numbers them.
    """

    def __init__(self, nodes: list[Split]) -> None:
        self.nodes, self.children = nodes, dict[int, tuple[int, int]]()
        sizes, depths = [1] * len(nodes), [0] * len(nodes)
        for number, node in enumerate(nodes):
            if isinstance(node, tuple):
                self.children[number] = node if sizes[node[0]] < sizes[node[1]] else node[::-1]
                sizes[number] += sum(sizes[k] for k in node)
                depths[number] = 1 + max(depths[k] for k in node)
        self.depth = depths[-1]
        if self.depth > _MAX_DEPTH:
            raise TooLargeError(
                f"The tree is {self.depth:,} levels deep, but PySDD is safe up to {_MAX_DEPTH:,}. "
                "Use `tree=trees.balanced(n)`, or `from_automaton` for a long chain."
            )
        self.positions, firsts = [0] * len(nodes), [0] * len(nodes)
        for number in reversed(range(len(nodes))):
            self.positions[number] = firsts[number]
            if number in self.children:
                left, right = self.children[number]
                self.positions[number] += sizes[left]
                firsts[left], firsts[right] = firsts[number], self.positions[number] + 1

    def manager(self) -> Any:
        sdd, at = require("pysdd.sdd", "pysdd"), self.positions
        lines = [
            f"L {at[k]} {node + 1}"
            if isinstance(node, int)
            else f"I {at[k]} {at[self.children[k][0]]} {at[self.children[k][1]]}"
            for k, node in enumerate(self.nodes)
        ]
        with tempfile.TemporaryDirectory() as folder:  # PySDD takes other trees only as files
            path = Path(folder, "tree.vtree")
            path.write_text("\n".join([f"vtree {len(lines)}", *lines, ""]), "ascii")
            return sdd.SddManager.from_vtree(sdd.Vtree.from_file(os.fsencode(path)))


def _worker(stack_bytes: int) -> ThreadPoolExecutor:
    """Return a running thread with a stack of this size."""
    worker = ThreadPoolExecutor(1)
    with _stack_lock:
        usual = threading.stack_size(stack_bytes)
        try:
            worker.submit(int).result()
        finally:
            threading.stack_size(usual)
    return worker


def _compile(vtree: _Vtree, clauses: list[list[int]], is_over: threading.Event) -> Any:
    """Return the diagram, with each clause conjoined at the lowest node that has its variables."""
    manager, waiting = vtree.manager(), defaultdict(list)
    if not all(clauses):
        return manager.false()
    # Of the nodes between two leaves, their common ancestor is listed last.
    at, numbers = vtree.positions, np.argsort(vtree.positions)
    leaves = {node + 1: at[k] for k, node in enumerate(vtree.nodes) if isinstance(node, int)}
    for clause in clauses:
        places = [leaves[abs(literal)] for literal in clause]
        waiting[numbers[min(places) : max(places) + 1].max()].append(clause)

    def conjoin(a: Any, b: Any) -> Any:
        if is_over.is_set():
            raise KeyboardInterrupt
        result = manager.conjoin(a, b)
        if manager.dead_size() > manager.live_size() + 2**16:
            manager.garbage_collect()
        remedy = "Choose a tree that keeps the variables of each clause close."
        check_size("Compiling this formula", [manager.live_size()], _ELEMENT_BYTES, remedy)
        return result

    results: dict[int, Any] = {}
    for number in range(len(at)):
        parts = [results.pop(k) for k in vtree.children.get(number, ())]
        result = conjoin(*parts) if parts else manager.true()
        for clause in waiting[number]:
            result = conjoin(
                result, functools.reduce(manager.disjoin, map(manager.literal, clause))
            )
        results[number] = result
    return result


def _smooth(vtree: _Vtree, root: Any) -> Circuit:
    """Return the circuit whose units at each node are the functions that its parent asks for."""
    nodes, true = vtree.nodes, root.manager.true()
    asked = {len(nodes) - 1: {} if root.is_false() else {root.id: (0, root)}}

    def units(number: int, function: Any) -> list[int]:
        if number not in vtree.children:  # a leaf's units are its states
            return [0, 1] if function.is_true() else [int(function.literal > 0)]
        known = asked.setdefault(number, {})
        return [known.setdefault(function.id, (len(known), function))[0]]

    assembly, terms, widths = Assembly(), {}, {}
    if len(nodes) == 1:
        states = np.array([] if root.is_false() else units(0, root), int)
        return fixed(assembly.select(Indicator(0, 2), states, 0 * states, 1))
    for number, (left, right) in reversed(vtree.children.items()):
        own, here, functions = [], vtree.positions[number], asked.pop(number, {})
        for unit, function in functions.values():
            side = -1 if function.is_true() else function.vtree().position() - here
            elements = [(function, true) if side < 0 else (true, function)]
            for prime, sub in elements if side else function.elements():
                if not sub.is_false():
                    own += [(a, b, unit) for a in units(left, prime) for b in units(right, sub)]
        order = [0, 1, 2] if nodes[number] == (left, right) else [1, 0, 2]
        terms[number], widths[number] = np.array(own, int).reshape(-1, 3).T[order], len(functions)

    layers: list[Layer] = []
    for number, node in enumerate(nodes):
        if isinstance(node, int):
            layers.append(Indicator(node, 2))
        else:
            first, second = (layers[k] for k in node)
            layers.append(assembly.join(first, second, terms[number], padded(widths[number])))
    return fixed(layers[-1])
