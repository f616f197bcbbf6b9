"""A circuit's picture counts every layer once, and stays small whatever the circuit."""

import itertools
import re
from collections import Counter

import pytest
import torch

import tn2circ as t2c
from tn2circ.layers import Hadamard, Sum
from tn2circ.leaves import Gaussian, Table
from tn2circ.plot.folding import fold


def on_tree(tree, **options):
    return t2c.random_circuit(tree, units=3, num_states=2, **options)


def skipping():
    product = Hadamard(Table(0, torch.ones(3, 2)), Gaussian(1, [0.0, 1.0], 1.0))
    deeper = Sum(torch.ones(2, 2), Sum(torch.ones(2, 2), product))
    return t2c.Circuit(Sum(torch.ones(1, 4), product, deeper))


def mixture():
    parts = [t2c.Squared(on_tree(tree(20))) for tree in (t2c.trees.chain, t2c.trees.balanced)]
    return t2c.Mixture(parts).circuit


CIRCUITS = {
    "leaf": lambda: t2c.Circuit(Table(4, torch.ones(3, 2))),
    "skipping": skipping,
    "small tree": lambda: on_tree(t2c.trees.balanced(6), layer="tucker"),
    "chain": lambda: t2c.to_circuit(t2c.TensorTrain.random([2] * 784, 3)),
    "quad-tree": lambda: on_tree(t2c.trees.quad(28, 28)),
    "purified": lambda: t2c.to_circuit(t2c.PurifiedTrain([torch.ones(1, 2, 3, 1)] * 20)),
    "mixture": mixture,
}


@pytest.mark.parametrize("name", CIRCUITS)
def test_every_layer_is_counted_and_no_text_overlaps(name, ax):
    circuit = CIRCUITS[name]()
    assert t2c.plot.circuit(circuit, ax=ax) is ax
    texts, shown = [text.get_text() for text in ax.texts], Counter()
    for text, after in itertools.pairwise([*texts, ""]):
        if kind := re.fullmatch(r"(\w+) \(.*\)", text):
            is_count = after.startswith("\N{MULTIPLICATION SIGN}")
            shown[kind[1]] += int(after[1:].replace(",", "")) if is_count else 1
    assert shown == Counter(layer.kind for layer in circuit.layers)

    ax.apply_aspect()
    extents = [text.get_window_extent() for text in ax.texts]
    assert not any(a.overlaps(b) for a, b in itertools.combinations(extents, 2))
    assert all(ax.bbox.contains(*corner) for extent in extents for corner in extent.corners())
    assert min(text.get_fontsize() for text in ax.texts) > 6


def test_a_long_chain_folds_into_one_repeated_step(ax):
    ranks = [2, 4, *[8] * 780, 2]
    t2c.plot.circuit(t2c.Squared(t2c.TensorTrain.random([2] * 784, ranks)), ax=ax)
    texts = {text.get_text() for text in ax.texts}
    assert {"Sum (2 to 8)", "781 levels", "781 variables", "variable 0", "variable 783"} <= texts
    assert ax.get_title() == "2,350 layers (units) over 784 variables"


def test_a_quad_tree_has_a_row_for_each_depth():
    rows = fold(on_tree(t2c.trees.quad(16, 16)).layers)
    assert [[len(layers) for layers in box.cells.values()] for (box,) in rows] == [
        *([4**depth] * 2 for depth in range(4)),
        [256],
    ]


@pytest.mark.parametrize("name", ["skipping", "small tree"])
def test_a_small_circuit_has_an_arrow_for_each_edge(name):
    layers, edges = CIRCUITS[name]().layers, set()
    numbers = {id(layer): k for k, layer in enumerate(layers)}
    for box in itertools.chain(*fold(layers)):
        own = [numbers[id(layer)] for (layer,) in box.cells.values()]
        edges |= set(itertools.pairwise(own))
        for below in box.inputs if own else ():
            assert below.row == box.row + 1
            while not below.cells:
                (below,) = below.inputs
            edges.add((own[-1], numbers[id(next(iter(below.cells.values()))[0])]))
    assert edges == {(k, below) for k, layer in enumerate(layers) for below in layer.inputs}
