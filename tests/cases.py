"""The contract suite's models. A new kind adds one builder.

A builder gets a function that draws arrays, and returns a source with its
dense values (*states, output). Sizes are unequal and nothing is symmetric.
"""

import pytest
import torch

import tn2circ as t2c
from tests.reference import (
    DTYPES,
    all_rows,
    naive_cp,
    naive_train,
    naive_tucker,
    naive_values,
    wide,
)
from tn2circ.layers import Contraction, Hadamard, Kronecker, Sum
from tn2circ.leaves import Binomial, Hidden, Indicator, Table

SHAPE = (2, 3, 4, 2)
BUILDERS = {}


def case(builder):
    BUILDERS[builder.__name__] = builder
    return builder


def build(name, dtype, device="cpu", monotone=False):
    def draw(*shape):
        values = torch.randn(*shape, dtype=dtype)
        return values.abs() if monotone else values

    source, dense = BUILDERS[name](draw)
    return t2c.to_circuit(source).to(device), dense


def by_hand(layer, shape=SHAPE):
    return t2c.Circuit(layer), naive_values(layer, all_rows(shape)).reshape(*shape, -1)


def mix(draw, units, *inputs):
    return Sum(draw(units, sum(layer.num_units for layer in inputs)), *inputs)


def tables(draw, *widths):
    return [Table(k, draw(SHAPE[k], width)) for k, width in enumerate(widths)]


@case
def train(draw):
    cores = [draw(1, 2, 3), draw(3, 3, 5), draw(5, 4, 2), draw(2, 2, 1)]
    return t2c.TensorTrain(cores, log_scale=0.7), (naive_train(cores) * torch.e**0.7)[..., None]


@case
def wide_train(draw):
    cores = [draw(1, 2, 19), draw(19, 17, 37), draw(37, 1, 70), draw(70, 2, 1)]
    return t2c.TensorTrain(cores), naive_train(cores)[..., None]


@case
def one_site(draw):
    core = draw(1, 3, 1)
    return t2c.TensorTrain([core]), core[0] * torch.ones(1, dtype=torch.float64)


@case
def cp(draw):
    factors, weights = [draw(states, 3) for states in SHAPE], draw(3)
    return t2c.CP(factors, weights), naive_cp(factors, weights)[..., None]


@case
def many_mode_cp(draw):
    factors, weights = [draw(states, 3) for states in (2, 1, 2, 3, 1, 2, 2)], draw(3)
    return t2c.CP(factors, weights), naive_cp(factors, weights)[..., None]


@case
def tucker(draw):
    core, factors = draw(3, 2, 3, 1), [draw(*size) for size in [(2, 3), (3, 2), (4, 3), (2, 1)]]
    return t2c.Tucker(core, factors), naive_tucker(core, factors, range(4))[..., None]


@case
def partial_tucker(draw):
    core, factors = draw(2, 2, 3, 2), [draw(4, 3), draw(3, 2)]
    source = t2c.Tucker(core, factors, modes=[2, 1])
    return source, naive_tucker(core, factors, [2, 1])[..., None]


@case
def shuffled_chain(draw):
    a, b, c, d = tables(draw, 3, 2, 2, 3)
    prefix = mix(draw, 2, mix(draw, 4, Kronecker(d, c)))
    return by_hand(mix(draw, 2, Kronecker(a, mix(draw, 3, Hadamard(prefix, b)))))


@case
def tree(draw):
    a, b, c, d = tables(draw, 3, 2, 3, 4)
    halves = mix(draw, 2, Hadamard(c, a)), mix(draw, 3, Kronecker(d, b))
    return by_hand(mix(draw, 1, Kronecker(*halves)))


@case
def several_outputs(draw):
    a, b, c, d = tables(draw, 3, 3, 2, 2)
    return by_hand(mix(draw, 3, Hadamard(mix(draw, 2, Hadamard(a, b)), c, d)))


@case
def bare_products(draw):
    a, b = Table(0, draw(2, 2)), Indicator(1, 3)
    return by_hand(Hadamard(Kronecker(a, b), Kronecker(Table(2, draw(4, 3)), Indicator(3, 2))))


@case
def copied_indicators(draw):
    inner = Hadamard(Indicator(0, 2), Table(2, draw(4, 2)), Indicator(3, 2))
    return by_hand(mix(draw, 1, Kronecker(inner, Indicator(1, 3))))


@case
def shared_layers(draw):
    (a, b, c, d), (e, f, _, _) = tables(draw, 2, 3, 2, 2), tables(draw, 3, 3, 1, 1)
    left = mix(draw, 2, Kronecker(a, b), Hadamard(f, mix(draw, 3, e, a)))
    other = mix(draw, 3, left)
    right = mix(draw, 2, Hadamard(c, d))
    return by_hand(mix(draw, 1, Hadamard(left, right), Kronecker(right, other)))


@case
def shallow_mixture(draw):
    return by_hand(mix(draw, 1, *(Hadamard(*tables(draw, k, k, k, k)) for k in (1, 2, 3))))


@case
def tied(draw):
    table, weight = draw(2, 2), draw(2, 4)
    layer = Sum(table, Indicator(0, 2))
    for variable in range(1, 4):
        layer = Sum(weight, Kronecker(layer, Table(variable, table)))
    return by_hand(mix(draw, 1, layer), (2, 2, 2, 2))


@case
def tied_train(draw):
    weight, layer = draw(3, 6), Sum(draw(3, 2), Indicator(0, 2))
    for variable in range(1, 4):
        layer = Sum(weight, Kronecker(layer, Indicator(variable, 2)))
    return by_hand(layer, (2, 2, 2, 2))


@case
def contractions(draw):
    sizes = dict(zip("abcdijkh", (*SHAPE, 2, 3, 2, 3), strict=True))
    first, second, third = draw(2, 2, 3, 3), draw(2, 3, 4, 2, 3), draw(2, 3, 2)
    a, b, c, d = map(Indicator, range(4), SHAPE)
    left = Contraction([(a, "a"), (first, "iajh")], "hji", sizes)
    right = Contraction([(second, "ibckh"), (c, "c"), (b, "b")], "ikh", sizes)
    root = Contraction([(left, "hji"), (d, "d"), (third, "kjd"), (right, "ikh")], "", sizes)
    dense = torch.einsum("iajh,ibckh,kjd->abcd", *map(wide, (first, second, third)))
    return t2c.Circuit(root), dense[..., None]


@case
def product(draw):
    (a, a_dense), (b, b_dense) = train(draw), cp(draw)
    a, b = t2c.to_circuit(a), t2c.to_circuit(b)
    return t2c.multiply(a, t2c.conjugate(b)), a_dense * b_dense.conj()


@case
def squared_tree(draw):
    circuit, dense = several_outputs(draw)
    return t2c.square(circuit), (dense * dense.conj()).sum(-1, keepdim=True)


@case
def marginal(draw):
    source, dense = train(draw)
    summed = t2c.integrate(t2c.square(t2c.to_circuit(source)), [0, 2])
    return summed, (dense * dense.conj()).sum((0, 2), keepdim=True)


@case
def ring(draw):
    cores = [draw(3, 2, 2), draw(2, 3, 4), draw(4, 4, 2), draw(2, 2, 3)]
    dense = torch.einsum("iaj,jbk,kcl,ldi->abcd", *map(wide, cores))
    return t2c.TensorRing(cores, log_scale=-0.4), (dense * torch.e**-0.4)[..., None]


def graph_case(draw, indices):
    sizes = dict(zip("abcdhijkl", (*SHAPE, 3, 2, 3, 2, 4), strict=True))
    tensors = [draw(tuple(sizes[k] for k in names)) for names in indices]
    dense = torch.einsum(",".join(indices) + "->abcd", *map(wide, tensors))
    return t2c.TensorNetwork(tensors, indices, "abcd"), dense[..., None]


@case
def loopy_network(draw):
    return graph_case(draw, ["cij", "ikh", "jla", "klb", "hd"])


@case
def odd_network(draw):
    """It has a hyper-index, a shared variable, a trace, a scalar and loose parts."""
    return graph_case(draw, ["hab", "hbi", "hijjc", "", "kd", "k", "l", "l"])


@case
def binomials(draw):
    a, b, c, d = (Binomial(k, count, logits=draw(3).real) for k, count in enumerate(SHAPE))
    return by_hand(mix(draw, 1, Kronecker(mix(draw, 2, Hadamard(a, c, d)), b)))


@case
def mixed_refinements(draw):
    a, b, c, d = tables(draw, 2, 2, 2, 2)
    first = Hadamard(mix(draw, 2, Kronecker(a, b)), c, d)
    second = Kronecker(b, mix(draw, 1, Hadamard(d, c)), a)
    return by_hand(mix(draw, 1, first, second))


@case
def added(draw):
    (a, a_dense), (b, b_dense), last = train(draw), cp(draw), draw(2, 1)
    total = t2c.add(t2c.to_circuit(a), t2c.to_circuit(b), t2c.Circuit(Table(3, last), log_scale=-1))
    return total, a_dense + b_dense + wide(last) / torch.e


STRUCTURED = list(BUILDERS)
WITH_CHAINS = {name for name in BUILDERS if "train" in name or "chain" in name}
WITH_CHAINS |= {"one_site", "cp", "tree", "tied", "product", "marginal", "purified"}


@case
def unstructured(draw):
    a, b, c, d = tables(draw, 2, 2, 2, 2)
    first = Hadamard(mix(draw, 2, Hadamard(a, b)), mix(draw, 2, Hadamard(c, d)))
    return by_hand(mix(draw, 1, first, Kronecker(mix(draw, 3, Hadamard(a, c, d)), b)))


WITH_VALUES = list(BUILDERS)


@case
def purified(draw):
    cores = [draw(1, 2, 2, 3), draw(3, 3, 1, 2), draw(2, 4, 3, 4), draw(4, 2, 2, 1)]
    dense = torch.einsum("iawj,jbxk,kcyl,ldzm->abcdwxyz", *map(wide, cores))
    return t2c.PurifiedTrain(cores), dense.flatten(4)


@case
def hidden_legs(draw):
    """Its dense values have an output for each state of its hidden legs."""
    a, b, c, d = tables(draw, 2, 2, 3, 2)
    weights, outputs = [draw(3, 8), draw(1, 54)], []

    def root(first, second):
        prefix = Sum(weights[0], Kronecker(a, first, b))
        return Sum(weights[1], Kronecker(second, prefix, c, d))

    for states in all_rows((2, 3)):
        x = torch.cat([all_rows(SHAPE), states.expand(48, 2)], 1)
        outputs.append(naive_values(root(Indicator(4, 2), Indicator(5, 3)), x))
    return t2c.Circuit(root(Hidden(2), Hidden(3))), torch.cat(outputs, 1).reshape(*SHAPE, -1)


dtypes = pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: str(dtype)[6:])
ONE_OUTPUT = [name for name in BUILDERS if build(name, torch.float64)[1].shape[-1] == 1]


def constrained(name, dtype):
    first, second = name.split(" x ")
    model, mass = build_named(first, dtype)
    other, factor = build_named(second, dtype)
    return model.constrain(other.mass), mass * factor


def mixture(name, dtype):
    models, masses = zip(*(build_named(part, dtype) for part in name.split(" + ")), strict=True)
    weights = torch.arange(1, len(models) + 1).double()
    mass = sum(weight * mass / mass.sum() for weight, mass in zip(weights, masses, strict=True))
    return t2c.Mixture(models, weights), mass / weights.sum()


def build_named(name, dtype):
    if " + " in name:
        return mixture(name, dtype)
    if name.startswith("monotone "):
        return build_model(t2c.Monotone, name.split()[1], dtype.to_real())
    return build_model(t2c.Squared, name, dtype)


PRODUCTS = [
    "train x monotone train",
    "tree x cp",
    "cp x monotone unstructured",
    "monotone tree x monotone shallow_mixture",
    "tree + train x monotone cp",
]
MODELS = [
    pytest.param(kind, name, dtype, id=f"{kind.__name__}-{name}-{str(dtype)[6:]}")
    for kind, names, kinds in [
        (t2c.Squared, [*STRUCTURED, "purified", "hidden_legs"], DTYPES),
        (t2c.Monotone, ONE_OUTPUT, DTYPES[:2]),
        (constrained, PRODUCTS[:3] + PRODUCTS[4:], DTYPES[::3]),
        (constrained, PRODUCTS[3:4], DTYPES[:2]),
        (mixture, ["hidden_legs + monotone unstructured + train"], DTYPES[::3]),
    ]
    for name in names
    for dtype in kinds
]
models = pytest.mark.parametrize(("kind", "name", "dtype"), MODELS)


def build_model(kind, name, dtype, device="cpu"):
    """Return a model and its dense mass."""
    if kind in (constrained, mixture):
        model, mass = kind(name, dtype)
        return model.to(device), mass
    circuit, dense = build(name, dtype, device, monotone=kind is t2c.Monotone)
    return kind(circuit), dense[..., 0] if kind is t2c.Monotone else dense.abs().square().sum(-1)
