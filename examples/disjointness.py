"""Unique disjointness, (1 - the sum over edges of x[u] x[v])^2, as a small squared circuit.

For some graphs every monotone circuit of this function is exponentially large.
"""

import argparse
import math

import torch

import tn2circ as t2c
from tn2circ.layers import Hadamard, Sum
from tn2circ.leaves import Table

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--vertices", type=int, default=1000)
parser.add_argument("--samples", type=int, default=200)
parser.add_argument("--figure", help="where to save a picture; it needs matplotlib")
options = parser.parse_args()
torch.manual_seed(0)


def disjointness(adjacency):
    """Return the model of any graph, given its symmetric 0/1 matrix, with O(n^2) parameters.

    A subtree's units are 1, its sum over inner edges, and x[u] for each of its vertices.
    """
    n = len(adjacency)

    def leaf(vertex):
        return Table(vertex, [[1, 0, 0], [1, 0, 1]]), [vertex]

    def merge(children):
        (left, us), (right, vs) = children
        a, b = torch.eye(2 + len(us)).double(), torch.eye(2 + len(vs)).double()
        between = adjacency[us][:, vs]
        linked = between.any(1)
        # Each term is a function of the left vertices times one of the right vertices.
        of_left = torch.cat([a, a[[0] * (1 + len(vs))], a[2:][linked]])
        of_right = torch.cat([b[[0] * len(a)], b[1:], between[linked] @ b[2:]])
        terms = torch.eye(len(of_left)).double()
        edges = terms[1] + terms[len(a)] + terms[len(a) + len(b) - 1 :].sum(0)
        units = [terms[:1], edges[None], terms[2 : len(a)], terms[len(a) + 1 :][: len(vs)]]
        weight = (terms[0] - edges)[None] if len(us) + len(vs) == n else torch.cat(units)
        return Sum(weight, Hadamard(Sum(of_left, left), Sum(of_right, right))), us + vs

    return t2c.Squared(t2c.Circuit(t2c.trees.fold(t2c.trees.balanced(n), leaf, merge)[0]))


three_edges = torch.eye(6).double().roll(3, 1)
names = ["000", "100", "010", "001", "110", "101", "011", "111"]
rows = [[[int(bit) for bit in top + bottom] for bottom in names] for top in names]
matrix = disjointness(three_edges).mass(rows).detach().round().int().numpy()
print(matrix)

n = options.vertices
graph = (torch.rand(n, n) < 3 / n).triu(1).double()
graph, num_edges = graph + graph.T, graph.sum().item()
p, degrees = disjointness(graph), graph.sum(1)
# For uniform x, Z / 2^n is the mean of (1 - S)^2, where S counts the edges with both ends on.
variance = 3 * num_edges / 16 + (degrees * (degrees - 1)).sum().item() / 16
by_hand = n * math.log(2) + math.log((1 - num_edges / 4) ** 2 + variance)
print(f"{n} vertices, {num_edges:.0f} edges")
print(f"log Z {p.log_partition().item():.10f}, by counting {by_hand:.10f}")
x = p.sample(options.samples).double()
counts = ((x @ graph) * x).sum(1) / 2
print(f"edges with both ends on: {counts.mean():.1f} in samples, {num_edges / 4:.1f} if uniform")
print(f"samples with exactly one, which have no mass: {(counts == 1).sum()}")

if options.figure:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(13, 3.8), layout="constrained")
    table, draws, histogram = figure.subplots(1, 3, width_ratios=[1, 1.6, 1.2])
    table.imshow(matrix, cmap="Blues", vmax=6)
    table.set(title="three disjoint edges", xticks=range(8), yticks=range(8))
    table.set(xticklabels=names, yticklabels=names)
    for row, column in torch.cartesian_prod(torch.arange(8), torch.arange(8)).tolist():
        table.text(column, row, matrix[row, column].item(), ha="center", va="center")
    t2c.plot.samples(x[:40, :100], min(n, 100), ax=draws).set(title="some samples", xlabel="vertex")
    histogram.hist(counts.numpy(), bins=15)
    histogram.axvline(num_edges / 4, color="black", label="mean if uniform")
    histogram.set(title=f"{n} vertices", xlabel="edges with both ends on", ylabel="samples")
    histogram.legend()
    figure.savefig(options.figure)
