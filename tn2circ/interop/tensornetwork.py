"""Google's tensornetwork: `FiniteMPS` and graphs of nodes, on its numpy and torch backends."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch

from tn2circ.convert.sources import Source, read_foreign, readers, sequence_readers
from tn2circ.errors import require
from tn2circ.interop.exports import as_train, scaled_arrays
from tn2circ.interop.geometry import simplest
from tn2circ.networks import TensorNetwork, TensorRing, TensorTrain
from tn2circ.scaled import share_scale

_BACKENDS = ("numpy", "pytorch")


def to_tensornetwork(network: Source, *, backend: str = "numpy") -> Any:
    """Return a `FiniteMPS` with the same amplitudes, norm and phase included.

    It is not in canonical form. Note that its `canonicalize()` rescales it to
    norm 1, unless called with `normalize=False`.

    A `TensorNetwork` or `TensorRing` keeps its graph, and gives `(nodes, open_edges)`
    with the edges in the order of the variables.

    Args:
        backend: "numpy" or "pytorch".
    """
    tn = require("tensornetwork", "tensornetwork")
    if backend not in _BACKENDS:
        raise ValueError(f'backend is {backend!r}. Choose "numpy" or "pytorch".')

    def convert(tensors: list[torch.Tensor], log_scale: float) -> list[Any]:
        if backend == "numpy":
            return scaled_arrays(tensors, log_scale)
        return [tensor.clone() for tensor in share_scale(tensors, log_scale, tensors[0].dtype)]

    network = read_foreign(network) or network
    if isinstance(network, TensorRing):
        network = network.as_network()
    if isinstance(network, TensorNetwork):
        arrays = convert(network.tensors, network.log_scale)
        return _connect([tn.Node(array, backend=backend) for array in arrays], network, tn)
    train = as_train(network)
    # By default the constructor would normalise the state.
    return tn.FiniteMPS(convert(train.cores, train.log_scale), canonicalize=False, backend=backend)


def _connect(nodes: list[Any], network: TensorNetwork, tn: Any) -> tuple[list[Any], list[Any]]:
    ends: dict[Hashable, list[Any]] = defaultdict(list)
    for node, names in zip(nodes, network.indices, strict=True):
        for name, edge in zip(names, node.edges, strict=True):
            ends[name].append(edge)
    open_edges, backend = dict.fromkeys(network.variables), nodes[0].backend.name
    dtype = np.dtype(str(network.dtype).removeprefix("torch."))
    for name, edges in ends.items():
        is_open = name in open_edges
        if len(edges) + is_open != 2:
            rank, size = len(edges) + is_open, network.sizes[name]
            copy = tn.CopyNode(rank, size, backend=backend, dtype=dtype)
            nodes.append(copy)
            for axis, edge in enumerate(edges):
                tn.connect(edge, copy[axis])
            edges = [copy[-1]]
        elif not is_open:
            tn.connect(*edges)
        if is_open:
            open_edges[name] = edges[0]
    return nodes, list(open_edges.values())


def _read(source: Any) -> Source:
    import tensornetwork as tn

    if isinstance(source, tn.FiniteMPS):
        return TensorTrain(source.tensors)
    if isinstance(source, tn.AbstractNode) and len(tn.reachable(source)) == 1:
        return _read_graph([source], [edge for edge in source.edges if edge.is_dangling()])
    raise TypeError(
        f"Cannot convert tensornetwork's {type(source).__name__}. Pass a FiniteMPS, or for a "
        "graph of nodes the list of its open edges in order, or (nodes, open_edges)."
    )


def _read_sequence(source: Sequence[Any]) -> Source | None:
    is_pair = len(source) == 2 and all(isinstance(part, list | tuple | set) for part in source)
    nodes, edges = source if is_pair else ((), source)
    kinds = {type(item) for item in itertools.chain(nodes, edges)}
    if not any(k.__module__.startswith("tensornetwork.") for kind in kinds for k in kind.__mro__):
        return None
    return _read_graph(list(nodes), edges)


def _read_graph(nodes: list[Any], open_edges: Sequence[Any]) -> Source:
    """Return the network of `nodes` and of all that are connected to them or to the edges."""
    import tensornetwork as tn

    if (
        isinstance(open_edges, set)
        or not all(isinstance(edge, tn.Edge) and edge.is_dangling() for edge in open_edges)
        or not all(isinstance(node, tn.AbstractNode) for node in nodes)
    ):
        raise TypeError(
            "The open edges of a graph have no order of their own. Pass the list of its dangling "
            "edges in the order of the variables, or (nodes, open_edges)."
        )
    nodes = list(dict.fromkeys([*nodes, *(edge.node1 for edge in open_edges)]))
    seen, labels = set(nodes), {edge: k for k, edge in enumerate(dict.fromkeys(open_edges))}
    variables = [labels[edge] for edge in open_edges]
    for node in nodes:  # it grows, in an order that `reachable` would leave to chance
        for edge in node.edges:
            if edge.is_dangling() and edge not in labels and edge.dimension > 1:
                raise ValueError(
                    f"Axis {edge.axis1} of the node {node.name!r} dangles, but is not among the "
                    "open edges. List it, or connect it."
                )
            labels.setdefault(edge, len(labels))
            nodes += (new := {edge.node1, edge.node2} - seen - {None})
            seen |= new
    tensors, indices = _without_copies(nodes, labels, len(set(variables)), tn)
    return simplest(TensorNetwork(tensors, indices, variables))


def _without_copies(
    nodes: list[Any], labels: dict[Any, int], num_open: int, tn: Any
) -> tuple[list[Any], list[list[int]]]:
    """Return the tensors and their labels, with each copy node as one hyper-index."""
    parents = list(range(len(labels)))

    def find(label: int) -> int:
        while parents[label] != label:
            parents[label] = parents[parents[label]]
            label = parents[label]
        return label

    tensors, indices, ties = [], [], []
    for node in nodes:
        own = [labels[edge] for edge in node.edges]
        if not isinstance(node, tn.CopyNode):
            tensors.append(node.tensor)
            indices.append(own)
            continue
        ties.append((node.dimension, own[0]))
        for label in own[1:]:
            first, second = sorted([find(own[0]), find(label)])
            if first != second < num_open:  # two variables cannot be one index
                tensors.append(torch.eye(node.dimension, dtype=torch.float32, device="cpu"))
                indices.append([first, second])
            else:
                parents[second] = first
    indices = [list(map(find, own)) for own in indices]
    uses = Counter([*range(num_open), *(label for own in indices for label in own)])
    for size, label in ties:
        while uses[find(label)] < 2:  # a lone leg is summed, or constant if it is open
            tensors.append(torch.ones(size, dtype=torch.float32, device="cpu"))
            indices.append([find(label)])
            uses[find(label)] += 1
    return tensors, indices


readers["tensornetwork"] = _read
sequence_readers.append(_read_sequence)
