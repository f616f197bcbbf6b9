import pytest
import torch

import tn2circ as t2c
from tests.cases import build
from tests.reference import all_rows, assert_near, naive_square_train, random_cores
from tn2circ.layers import Hadamard, Sum
from tn2circ.leaves import Indicator, Table


def on(tree, num_states=2, **options):
    return t2c.random_circuit(tree, units=2, num_states=num_states, dtype=torch.float64, **options)


def test_the_factored_square_equals_the_explicit_one():
    cores = random_cores([2, 3, 4], [2, 3], torch.complex128)
    square = t2c.square(t2c.to_circuit(t2c.TensorTrain(cores)))
    assert sum(p.numel() for p in square.parameters()) == sum(core.numel() for core in cores)
    for core, expected in zip(
        t2c.to_tensor_train(square).cores, naive_square_train(cores), strict=True
    ):
        assert_near(core, expected)


def test_results_follow_their_operands_training():
    a, b, x = on((0, 1, 2)), on(((2, 0), 1)), all_rows([2] * 3)
    product = t2c.multiply(a, b)
    t2c.integrate(product)().backward()
    torch.optim.SGD(product.parameters(), lr=0.1).step()
    assert all(p.grad.abs().sum() > 0 for p in (*a.parameters(), *b.parameters()))
    assert_near(product(x), (a(x) * b(x)).detach())


def test_scales_multiply():
    a, b = (t2c.Circuit(Table(0, [[1.0], [2.0]]), log_scale=s) for s in (900, -300))
    total = t2c.integrate(t2c.multiply(t2c.square(a), b))
    assert_near(total.slog()[1], 1500 + torch.tensor(9.0).double().log())


def test_a_circuit_times_itself_counts_both_gradients():
    circuit = on((0, (1, 2)))
    (weights,) = circuit.parameters()
    first, second = (
        torch.autograd.grad(t2c.integrate(c)(), weights)[0]
        for c in (t2c.multiply(circuit, circuit), t2c.square(circuit))
    )
    assert_near(first, second)


def test_scopes_may_overlap_or_be_disjoint():
    a, x = on(((0, 1), 2)), all_rows([2] * 5)
    for b in (on((1, (3, 4))), on((3, 4))):
        expected = (a(x[:, :3]) * b(x)).detach()
        assert_near(t2c.multiply(a, b)(x), expected)
        assert_near(t2c.integrate(t2c.multiply(a, b))(), expected.sum())


def test_incompatible_splits_are_named():
    with pytest.raises(t2c.IntractableError, match=r"\{0, 1\} and \{2\}.*\{0\} and \{1, 2\}"):
        t2c.multiply(on(((0, 1), 2)), on((0, (1, 2))))
    with pytest.raises(ValueError, match=r"Variable 0 has 2 states .* 3 states"):
        t2c.multiply(on((0, 1)), on((0, 1), 3))


def test_a_missing_property_is_named():
    a, b = Table(0, [[1], [2]]), Table(1, [[1], [2]])
    unstructured = build("unstructured", torch.float64)[0]
    for operator in (t2c.square, t2c.Squared):
        with pytest.raises(t2c.IntractableError, match=r"Cannot square .* not structured"):
            operator(unstructured)
    for layer, fault in [(Sum([[1, 1]], a, b), "not smooth"), (Hadamard(a, a), "not decomposable")]:
        for operator in (t2c.square, t2c.integrate, t2c.Monotone, lambda c: t2c.multiply(c, c)):
            with pytest.raises(t2c.IntractableError, match=fault):
                operator(t2c.Circuit(layer))


@pytest.mark.parametrize(
    ("variables", "message"),
    [([5], r"Choose from \{0..2\}"), ([1, 1], "twice"), ([-1], "at least")],
)
def test_bad_variables_are_named(variables, message):
    with pytest.raises(ValueError, match=message):
        t2c.integrate(on((0, 1, 2)), variables)


def test_a_product_that_is_only_a_weight_integrates():
    product = t2c.multiply(t2c.Circuit(Indicator(0, 2)), t2c.Circuit(Table(0, [[1, 2], [3, 4]])))
    assert t2c.integrate(product)().tolist() == [1, 2, 3, 4]


def test_a_mask_is_no_list_of_variables():
    with pytest.raises(TypeError, match="integer, not True"):
        t2c.integrate(on((0, 1)), [True, False])
    assert t2c.integrate(on((0, 1)), torch.tensor(1)).scope == {0}


def test_a_network_is_no_operand():
    with pytest.raises(TypeError, match="to_circuit"):
        t2c.square(t2c.TensorTrain.random([2], 1))
