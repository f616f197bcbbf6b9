import math

import numpy as np
import pytest
import torch
from scipy import integrate

import tn2circ as t2c
from tests.cases import BUILDERS, build
from tests.reference import all_rows, assert_near, naive_values, random_cores
from tn2circ.layers import Hadamard, Kronecker, Sum
from tn2circ.leaves import Gaussian, Indicator, Table


def table(variable, units=2, states=2):
    return Table(variable, torch.randn(states, units, dtype=torch.float64))


def gaussian(variable, units=2):
    return Gaussian(variable, torch.randn(units).double(), torch.rand(units).double() + 0.5)


def mixed_layer(dtype=torch.float64):
    mixture = Sum(torch.randn(2, 5, dtype=dtype), gaussian(2), gaussian(2, 3))
    return Sum(torch.randn(2, 4, dtype=dtype), Kronecker(Hadamard(gaussian(0), table(1)), mixture))


MIXED_ROWS = torch.tensor([[0.3, 1, -0.7], [-1.2, 0, 0.1]], dtype=torch.float64)


def test_the_first_input_of_a_kronecker_is_slowest():
    circuit = t2c.Circuit(Kronecker(Table(1, [[1, 10]]), Table(0, [[1, 2, 3]])))
    assert circuit([0, 0]).tolist() == [1, 2, 3, 10, 20, 30]
    assert circuit.dtype == torch.float64


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_continuous_and_discrete_leaves_mix(dtype, route):
    layer = mixed_layer(dtype)
    circuit = t2c.Circuit(layer)
    assert_near(circuit(MIXED_ROWS), naive_values(layer, MIXED_ROWS))
    grid = torch.linspace(-12, 12, 201, dtype=torch.float64)
    rows = torch.cartesian_prod(grid, torch.arange(2.0).double(), grid)
    values, cell = naive_values(layer, rows), (grid[1] - grid[0]) ** 2
    assert_near(t2c.integrate(circuit)(), values.sum(0) * cell)
    assert_near(t2c.Squared(circuit).log_partition().exp(), values.abs().square().sum() * cell)


def test_a_product_of_many_gaussians_has_its_closed_form():
    a, b = gaussian(0, 1), gaussian(0, 1)
    product = t2c.multiply(t2c.square(t2c.Circuit(a)), t2c.Circuit(b))

    def density(x):
        return (
            naive_values(a, torch.tensor([[x]]).double()) ** 2
            * naive_values(b, torch.tensor([[x]]).double())
        ).item()

    expected = integrate.quad(density, -12, 12)[0]
    assert t2c.integrate(product)().item() == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_gradients_reach_means_widths_and_rows(dtype, route):
    model = t2c.Squared(t2c.Circuit(mixed_layer(dtype)))
    names, values = zip(*model.named_parameters(), strict=True)

    def log_prob(continuous, *parameters):
        x = torch.stack([continuous[0], MIXED_ROWS[:, 1], continuous[1]], dim=1)
        return torch.func.functional_call(model, dict(zip(names, parameters, strict=True)), (x,))

    assert torch.autograd.gradcheck(
        log_prob, (torch.randn(2, 2).double().requires_grad_(), *values)
    )


def test_torch_func_grad_works_and_a_second_derivative_raises(route):
    circuit, x = t2c.to_circuit(t2c.TensorTrain(random_cores([2, 3], 2))), torch.tensor([1, 2])
    parameters = dict(circuit.named_parameters())
    gradients = torch.func.grad(lambda p: torch.func.functional_call(circuit, p, (x,)))(parameters)
    (gradient,) = torch.autograd.grad(circuit(x), circuit.store.weights, create_graph=True)
    assert torch.equal(gradients["store.weights"], gradient)
    with pytest.raises(RuntimeError, match="first derivatives only"):
        gradient.sum().backward()


def test_autocast_does_not_lower_the_precision(route):
    model = t2c.Squared(t2c.random_circuit(t2c.trees.chain(5), units=8, num_states=2))
    with torch.autocast("cpu"):
        total = model.log_prob(all_rows([2] * 5)).exp().sum()
    assert_near(total, 1.0, torch.float32)


def test_an_array_passed_twice_is_one_parameter_and_none_is_aliased():
    values = np.arange(4.0).reshape(2, 2)
    circuit = t2c.Circuit(Sum(values, Hadamard(Table(0, values), Table(1, values))))
    values[:] = 0
    assert [parameter.numel() for parameter in circuit.parameters()] == [4]
    assert circuit([1, 1]).tolist() == [9, 35]


def test_a_refilled_buffer_gives_each_layer_its_own_values():
    buffer, leaves = np.empty((2, 1)), []
    for variable in range(3):
        buffer[:] = variable + 1
        leaves.append(Table(variable, buffer))
    buffer[:] = 0
    assert t2c.Circuit(Hadamard(*leaves))([0, 0, 0]) == 6


def test_many_states_need_no_square_matrix():
    cores = [torch.rand(1, 50_000, 2), torch.rand(2, 50_000, 1)]
    with t2c.memory_limit(2**27):
        for kind in (t2c.Squared, t2c.Monotone):
            assert kind(t2c.TensorTrain(cores)).sample(2).shape == (2, 2)
        assert t2c.Squared(t2c.Circuit(Table(0, cores[0][0]))).sample(2).shape == (2, 1)
        assert not t2c.to_circuit(t2c.TensorTrain(cores)).is_deterministic


def test_dtypes_are_promoted():
    layer = Sum(torch.ones(1, 2, dtype=torch.complex64), Table(0, torch.ones(3, 2).double()))
    assert t2c.Circuit(layer).dtype == torch.complex128
    assert t2c.Circuit(Table(0, torch.ones(3, 2, dtype=torch.int32))).dtype == torch.float64
    assert t2c.Circuit(Table(0, torch.ones(3, 2).half())).dtype == torch.float32


def test_log_scale_keeps_double_precision():
    circuit = t2c.Circuit(Table(0, [[-2.0]]), log_scale=1e4 + 0.1).float()
    assert circuit.log_scale == 1e4 + 0.1
    assert circuit([0]) == -math.inf
    assert [part.item() for part in circuit.slog([0])] == pytest.approx(
        [-1, 1e4 + 0.1 + math.log(2)]
    )


def test_structural_properties():
    def properties(layer):
        circuit = t2c.Circuit(layer)
        assert_near(
            circuit(all_rows([2] * 3)[:, : len(circuit.scope)]),
            naive_values(layer, all_rows([2] * 3)).squeeze(1),
        )
        return circuit.is_smooth, circuit.is_decomposable, circuit.is_structured

    a, b, c = map(table, range(3))
    weight = torch.randn(1, 4)
    assert properties(Sum(weight, Hadamard(a, b), Hadamard(b, a))) == (True, True, True)
    assert properties(Sum(weight, Hadamard(a, b), a)) == (False, True, False)
    assert properties(Hadamard(Hadamard(a, b), a)) == (True, False, False)
    splits = Hadamard(Hadamard(a, b), c), Hadamard(a, Hadamard(b, c))
    assert properties(Sum(weight, *splits)) == (True, True, False)


def test_scope_and_tree():
    assert t2c.to_circuit(t2c.TensorTrain.random([2] * 4, 2)).tree == t2c.trees.chain(4)
    tree = ((4, 0), (1, 7, (3, 2)))
    circuit = t2c.random_circuit(tree, units=2, num_states=2)
    assert (circuit.tree, circuit.scope) == (tree, {0, 1, 2, 3, 4, 7})
    assert t2c.square(circuit).tree == tree
    assert t2c.integrate(circuit, [4, 3]).tree == (0, (1, 7, 2))
    with pytest.raises(t2c.IntractableError, match="not structured"):
        _ = build("unstructured", torch.float64)[0].tree


def test_determinism_is_proved_from_zeros():
    copy = torch.eye(2)[:, :, None] * torch.eye(2)
    ghz = [copy.sum(0, keepdim=True), copy, copy.sum(2, keepdim=True)]
    markov = [torch.rand(rank, 2, 1) * torch.eye(2) for rank in (1, 2, 2)]
    markov[-1] = markov[-1].sum(2, keepdim=True)
    for cores, expected in [(ghz, True), (markov, True), (random_cores([2, 2, 2], 2), False)]:
        assert t2c.to_circuit(t2c.TensorTrain(cores)).is_deterministic == expected
    assert t2c.Circuit(Sum([[1, 2]], Table(0, [[1, 0], [0, 3]]))).is_deterministic
    assert not t2c.Circuit(Sum([[1, -1]], Table(0, [[1, 1], [0, 3]]))).is_deterministic
    assert not t2c.Circuit(Sum([[1, 2]], gaussian(0))).is_deterministic
    assert t2c.Circuit(Sum([[1, 2]], Hadamard(gaussian(0), Indicator(1, 2)))).is_deterministic


def test_monotonicity_reads_the_weights_only():
    assert t2c.Circuit(Sum([[1, 0]], Gaussian(0, [-1, 2], [1, 1]))).is_monotone
    assert not t2c.Circuit(Sum([[1, -1]], Table(0, [[1, 1]]))).is_monotone
    assert not t2c.Circuit(Table(0, [[1j]])).is_monotone


def test_layers_and_repr_describe_what_was_built():
    weight = torch.randn(1, 6, dtype=torch.float64)
    a, b = table(0), gaussian(3)
    circuit = t2c.Circuit(Sum(weight, Kronecker(a, b), Hadamard(b, a)))
    assert [
        (layer.kind, layer.inputs, layer.num_units, layer.scope) for layer in circuit.layers
    ] == [
        ("Table", (), 2, {0}),
        ("Gaussian", (), 2, {3}),
        ("Kronecker", (0, 1), 4, {0, 3}),
        ("Hadamard", (1, 0), 2, {0, 3}),
        ("Sum", (2, 3), 1, {0, 3}),
    ]
    assert torch.equal(torch.cat(circuit.layers[-1].parameters, dim=1), weight)
    assert repr(circuit) == (
        "Circuit(scope={0, 3}, outputs=1, layers=5 (1 Table, 1 Gaussian, 1 Kronecker, "
        "1 Hadamard, 1 Sum), parameters=14, dtype=torch.float64)"
    )


@pytest.mark.parametrize("name", BUILDERS)
def test_layers_are_listed_inputs_first(name):
    circuit, _ = build(name, torch.float64)
    for each in (circuit, t2c.integrate(circuit, min(circuit.scope))):
        assert all(k < n for n, layer in enumerate(each.layers) for k in layer.inputs)
        assert (each.layers[-1].num_units, each.layers[-1].scope) == (each.num_outputs, each.scope)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Sum(torch.ones(2, 3), table(0)), ValueError, r"\(2, 3\).*2 units"),
        (lambda: Sum(torch.ones(2), table(0)), ValueError, r"axes \(out, in\)"),
        (lambda: Sum(torch.ones(1, 2), [table(0)]), TypeError, "separate arguments"),
        (lambda: Hadamard(table(0), table(1, 3)), ValueError, "Input 1 .* 3 units"),
        (lambda: Kronecker(), ValueError, "at least one"),
        (lambda: Table(-1, [[1]]), ValueError, "at least 0"),
        (lambda: Table(0, [[1], [1, 2]]), ValueError, "ragged"),
        (lambda: Table(0, [["a"]]), TypeError, "must hold numbers"),
        (lambda: Gaussian(0, [0, 1], [1, 0]), ValueError, "positive"),
        (lambda: Gaussian(0, [0, 1], [1, 1, 1]), ValueError, "2 means"),
        (lambda: Gaussian(0, [1j], [1]), TypeError, "complex"),
        (lambda: Table(3, [[1, math.nan]]), ValueError, r"variable 3 holds nan at index \(0, 1\)"),
        (lambda: Sum([[1, 1]], table(0, 1), table(0, 1, 3)), ValueError, "2 states .* 3 states"),
        (lambda: Sum([[1, 1]], table(0, 1), gaussian(0, 1)), ValueError, "is continuous"),
        (lambda: torch.ones(2), TypeError, "to_circuit"),
    ],
)
def test_bad_layers_are_named(make, error, message):
    with pytest.raises(error, match=message):
        t2c.Circuit(make())
