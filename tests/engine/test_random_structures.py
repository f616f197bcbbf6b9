"""Random trees, layers, shapes and integrated variables, against dense enumeration."""

import itertools
import math

import torch
from hypothesis import given
from hypothesis import strategies as st

import tn2circ as t2c
from tests.reference import DTYPES, all_rows, assert_fits, assert_near, naive_values
from tn2circ.engine.sampling import canonical
from tn2circ.layers import Hadamard, Kronecker, Sum
from tn2circ.leaves import Indicator, Table
from tn2circ.models import masses


@st.composite
def trees(draw, variables):
    if len(variables) == 1:
        return variables[0]
    cuts = draw(st.sets(st.integers(1, len(variables) - 1), min_size=1, max_size=3))
    ends = [0, *sorted(cuts), len(variables)]
    return tuple(draw(trees(variables[a:b])) for a, b in itertools.pairwise(ends))


def coarsen(draw, tree):
    """Return a tree with some nodes merged into their parents, which stays compatible."""
    if isinstance(tree, int):
        return tree
    children = [coarsen(draw, child) for child in tree]
    merges = [isinstance(child, tuple) and draw(st.booleans()) for child in children]
    return sum((c if m else (c,) for c, m in zip(children, merges, strict=True)), ())


def random_layer(draw, tree, shape, dtype, made):
    def mix(*inputs, units=None):
        size = units or draw(st.integers(1, 3)), sum(layer.num_units for layer in inputs)
        return Sum(torch.randn(size, dtype=dtype), *inputs)

    def term():
        if isinstance(tree, int):
            values = torch.randn(shape[tree], draw(st.integers(1, 3)), dtype=dtype)
            return Table(tree, values) if draw(st.booleans()) else Indicator(tree, shape[tree])
        children = [random_layer(draw, c, shape, dtype, made) for c in draw(st.permutations(tree))]
        if math.prod(child.num_units for child in children) <= 12 and draw(st.booleans()):
            return Kronecker(*children)
        units = min(child.num_units for child in children)
        return Hadamard(*(c if c.num_units == units else mix(c, units=units) for c in children))

    if tree in made and draw(st.booleans()):
        return made[tree]
    style = draw(st.sampled_from(["sum", "bare", "sum", "two terms"]))
    made[tree] = term() if style == "bare" else mix(term(), *([term()] * (style == "two terms")))
    return made[tree]


def random_circuit(draw, tree, shape, dtype):
    layer = random_layer(draw, tree, shape, dtype, {})
    layer = Sum(torch.randn(draw(st.integers(1, 2)), layer.num_units, dtype=dtype), layer)
    return t2c.Circuit(layer), naive_values(layer, all_rows(shape)).reshape(*shape, -1)


def setting(draw):
    torch.manual_seed(draw(st.integers(0, 2**31)))
    shape = draw(st.lists(st.integers(1, 3), min_size=1, max_size=5))
    tree = draw(trees(draw(st.permutations(range(len(shape))))))
    return shape, tree, draw(st.sampled_from(DTYPES[1::2]))


def assert_integral(draw, circuit, dense):
    variables = sorted(draw(st.sets(st.sampled_from(sorted(circuit.scope)))))
    terms = dense.abs().sum(variables) if variables else dense.abs()
    expected = dense.sum(variables, keepdim=True).expand_as(dense) if variables else dense
    values = t2c.integrate(circuit, variables)(all_rows(dense.shape[:-1]))
    assert (values.reshape(dense.shape) - expected).abs().max() <= 1e-10 * terms.max()


@given(st.data())
def test_squares_samples_and_conversions(data):
    shape, tree, dtype = setting(data.draw)
    circuit, dense = random_circuit(data.draw, tree, shape, dtype)
    mass = dense.abs().square().sum(-1)
    assert circuit.is_structured
    assert_integral(data.draw, t2c.square(circuit), mass[..., None])
    if mass.numel() > 1:
        assert_fits(t2c.Squared(circuit).sample(5000), mass)
    if circuit.num_outputs == 1:
        for convert in (t2c.to_tensor_train, t2c.to_cp, t2c.to_tucker):
            assert_near(convert(circuit).dense(), dense[..., 0])


@given(st.data())
def test_products_of_compatible_circuits(data):
    shape, tree, dtype = setting(data.draw)
    (a, a_dense), (b, b_dense) = (
        random_circuit(data.draw, coarsen(data.draw, tree), shape, kind)
        for kind in (dtype, torch.float64)
    )
    if summed := sorted(data.draw(st.sets(st.sampled_from(range(len(shape))), max_size=2))):
        b, b_dense = t2c.integrate(b, summed), b_dense.sum(summed, keepdim=True)
    dense = (a_dense.conj()[..., None] * b_dense[..., None, :]).flatten(-2)
    assert_integral(data.draw, t2c.multiply(t2c.conjugate(a), b), dense)


def test_forgetting_messages_to_fit_the_budget_keeps_draws_exact():
    circuit = t2c.random_circuit(t2c.trees.balanced(64), units=3, num_states=2, dtype=torch.float64)
    circuit.store.weights.data.normal_()
    model, x = t2c.Squared(circuit), torch.randint(2, (64,))
    observed = torch.rand(64) < 0.5
    observed[[0, 1, 40]] = False
    with t2c.memory_budget(2**23):
        samples = model.sample((), x.expand(5000, -1), observed)
    assert_fits(samples[:, [0, 1, 40]], model.marginal([0, 1, 40], x, observed).detach())


def test_wide_hadamard_layers_sample_in_factored_form(monkeypatch):
    monkeypatch.setattr(canonical, "_MAX_DENSE", 0)

    def node(*children):
        return Sum(torch.randn(7, 7, dtype=torch.complex128), Hadamard(*children))

    a, b, c, d = (
        Table(k, torch.randn(n, 7, dtype=torch.complex128)) for k, n in enumerate([5, 6, 9, 5])
    )
    e = Table(4, torch.randn(2, 7, dtype=torch.complex128))
    layer = Sum(torch.randn(1, 7), Hadamard(node(a, b), node(c, d), e))
    mass = naive_values(layer, all_rows([5, 6, 9, 5, 2])).abs().square().view(5, 6, 9, 5, 2)
    assert_fits(t2c.Squared(t2c.Circuit(layer)).sample(200_000), mass)


@given(st.data())
def test_queries_under_random_masks(monkeypatch, data):
    monkeypatch.setattr(masses, "_PLANNING_WORK", 0)
    shape, tree, dtype = setting(data.draw)
    circuit, dense = random_circuit(data.draw, tree, shape, dtype)
    model = t2c.Squared(circuit)
    mass = dense.abs().square().sum(-1).flatten()
    rows = all_rows(shape)
    x = rows[torch.multinomial(mass, 2, replacement=True)]
    columns = st.lists(
        st.tuples(st.booleans(), st.booleans()), min_size=len(shape), max_size=len(shape)
    )
    observed = torch.tensor(data.draw(columns)).T
    tables = mass * ((rows == x[:, None]) | ~observed[:, None]).all(2)
    assert_near(model.log_prob(x, observed).exp(), tables.sum(1) / mass.sum())
    indicators = torch.nn.functional.one_hot(rows).double()
    expected = torch.einsum("br,rvs->bvs", tables / tables.sum(1, keepdim=True), indicators)
    assert_near(model.marginals(x, observed), expected)
    for samples, table in zip(model.sample(3000, x, observed).unbind(1), tables, strict=True):
        assert_fits(samples, table.view(shape), level=1e-6)
