"""The order of a graph's nodes: blocks that fit in the cache, and in each, like nodes together."""

import bisect
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import replace

import torch

from tn2circ.graph.nodes import Density, Graph, Node, Weight, prune

# Leaves are folded across this many levels: enough to hide their overhead on a chain,
# and few enough that they do not all wait in memory.
_LEAF_WINDOW = 32
_BLOCK_SIZE = 2**22  # numbers
_GPU_SCALE = 16  # a GPU needs larger blocks to outweigh its launches

Block = list[list[int]]  # groups of nodes that are computed together, inputs first


def schedule(
    graph: Graph, varies: Callable[[Node], bool], num_rows: int, device: torch.device
) -> tuple[Graph, list[Block]]:
    """Return the graph renumbered, and its blocks in order, for batches of about `num_rows`."""
    heights: list[int] = []
    for node in graph:
        heights.append(1 + max([heights[k] for k in node.inputs], default=0))
    # With its deepest input first, a node does not keep the others waiting.
    nodes = prune(graph, len(graph) - 1, heights.__getitem__)
    has_rows: list[bool] = []
    for node in nodes:
        has_rows.append(varies(node) or any([has_rows[k] for k in node.inputs]))
    blocks = _cut(
        nodes, has_rows, num_rows, _BLOCK_SIZE * (1 if device.type == "cpu" else _GPU_SCALE)
    )
    return nodes, _fold(nodes, has_rows, blocks)


def nominal_rows(num_rows: int) -> int:
    """Return the one of a few batch sizes whose plan suits this one."""
    return 4 if num_rows < 16 else 32 if num_rows < 128 else 256


@functools.lru_cache(maxsize=4096)
def standardise(op: Density) -> tuple[Density, tuple[float, ...]]:
    families, constants = op.integrand.standardise(op.families)
    return replace(op, families=families), constants


def _cut(nodes: Graph, has_rows: list[bool], num_rows: int, block_size: int) -> list[int]:
    """Return each node's block. Blocks are runs of nodes, cut where few values cross."""
    sizes, last_uses = [], list(range(len(nodes)))
    for number, (op, inputs, _) in enumerate(nodes):
        size = 0 if isinstance(op, Weight) else op.num_units * max(1, len(inputs) - 1)
        for k in inputs:
            if not isinstance(nodes[k].op, Weight):
                last_uses[k] = number
            elif not has_rows[number]:  # which may be copied, to double precision
                size += nodes[k].op.num_units
        sizes.append(size * num_rows if has_rows[number] else size)
    changes = [0] * len(nodes)
    for number, last_use in enumerate(last_uses):
        changes[number] += 1
        changes[last_use] -= 1
    crossing, totals = list(itertools.accumulate(changes)), [0, *itertools.accumulate(sizes)]

    blocks: list[int] = []
    while totals[-1] - totals[start := len(blocks)] > 1.5 * block_size:
        first = bisect.bisect(totals, totals[start] + block_size / 2) - 1
        last = min(bisect.bisect(totals, totals[start] + block_size * 1.25), len(nodes)) - 1
        end = min(
            range(last, first - 1, -1), key=lambda k: crossing[k] + isinstance(nodes[k].op, Weight)
        )
        blocks += [start] * (end + 1 - start)
    return blocks + [len(blocks)] * (len(nodes) - len(blocks))


def _fold(nodes: Graph, has_rows: list[bool], blocks: list[int]) -> list[Block]:
    """Group a block's like nodes at one distance from the output.

    Each group is in the order its consumers read it, so that their operands are slices.
    """
    depths = [0] * len(nodes)
    keys: list[Hashable] = [None] * len(nodes)
    for number in reversed(range(len(nodes))):
        op, inputs, _ = nodes[number]
        if isinstance(op, Weight):
            continue
        if not any([nodes[k].inputs for k in inputs]):
            # Nodes that read only leaves take the second last level of a window, leaves the last.
            is_leaf = all([isinstance(nodes[k].op, Weight) for k in inputs])
            depths[number] = max(
                depths[number], (depths[number] | _LEAF_WINDOW - 1) - (not is_leaf)
            )
        for k in inputs:
            depths[k] = max(depths[k], depths[number] + 1)
        kinds = [nodes[k].op if isinstance(nodes[k].op, Weight) else has_rows[k] for k in inputs]
        keys[number] = (standardise(op)[0] if isinstance(op, Density) else op, *kinds)

    places = [(-block, depth) for block, depth in zip(blocks, depths, strict=True)]
    levels: dict[Hashable, dict[Hashable, dict[int, None]]] = defaultdict(lambda: defaultdict(dict))
    levels[places[-1]][keys[-1]][len(nodes) - 1] = None
    found: dict[int, Block] = defaultdict(list)
    for place in sorted(set(places)):
        for members in levels.pop(place, {}).values():
            found[place[0]].append(group := list(members))
            op, inputs, _ = nodes[group[0]]
            for position, k in enumerate(inputs if not has_rows[group[0]] else ()):
                # Rather reorder the results than weights that are larger.
                if isinstance(nodes[k].op, Weight) and nodes[k].op.num_units > op.num_units:
                    group.sort(key=lambda j, p=position: nodes[nodes[j].inputs[p]].index)  # type: ignore[misc]
            for column in zip(*(nodes[k].inputs for k in group), strict=True):
                for k in column:
                    if keys[k] is not None:
                        levels[places[k]][keys[k]][k] = None
    return [groups[::-1] for groups in reversed(found.values())]
