import copy
import functools
import math

import pytest
import torch

import tn2circ as t2c
from tests.cases import build
from tests.reference import all_rows, assert_near, naive_square_train, random_cores
from tn2circ.layers import Contraction, Hadamard, Kronecker, Sum
from tn2circ.leaves import Gaussian, Hidden, Indicator, Table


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


def test_a_sum_keeps_each_term_s_scale():
    a, b = (t2c.Circuit(Table(0, [[k], [0.0]]), log_scale=s) for k, s in ((2, 900), (-3, 899)))
    total = t2c.add(a, b, t2c.Circuit(Table(0, [[0], [5.0]]), log_scale=-2000))
    assert_near(total.slog([[0], [1]])[1], [900 + math.log(2 - 3 / math.e), math.log(5) - 2000])
    b.load_state_dict(a.state_dict())
    assert_near(total.slog([0])[1], 900 + math.log(4))


def test_a_sum_is_structured_if_its_terms_have_a_common_refinement():
    total = t2c.add(on((0, 1, 2, 3, 4)), on(((0, 1), 2, 3, 4)), on((4, (2, 0, 1), 3)))
    unordered = (t2c.trees.fold(t, int, frozenset) for t in (total.tree, (((0, 1), 2), 3, 4)))
    assert len(set(unordered)) == 1
    crossing = t2c.add(on(((0, 1), 2)), on((0, (1, 2))))
    assert_near(t2c.integrate(crossing)(), crossing(all_rows([2] * 3)).sum().detach())
    with pytest.raises(t2c.IntractableError, match=r"\{0, 1\} and \{2\}.*\{0\} and \{1, 2\}"):
        t2c.square(crossing)


def test_a_term_gets_the_variables_that_it_lacks_where_the_others_have_them():
    c, x = on((((0, 1), 2), 3)), all_rows([2] * 4)
    for a, b in [(c, t2c.integrate(c, [1])), (c, on((0, 3))), (on((0, 1)), on((1, 2, 3)))]:
        expected = sum(term(x[:, : term.columns.count]) for term in (a, b)).detach()
        model = t2c.Squared(t2c.add(a, b))
        assert_near(t2c.to_tensor_train(model).dense().flatten(), expected)
        table = expected.square().view(2, 2, 2, 2) / expected.square().sum()
        assert_near(model.marginal([0, 3]), table.sum((1, 2)))
        assert_near(model.marginal([1, 2]), table.sum((0, 3)))
    mixed = on(((0, 1), 2), [None, 2, None], leaf=["gaussian", "table", "spline"])
    part, x = t2c.integrate(mixed, [1]), torch.tensor([[0.3, 0, 0.2], [0.3, 1, 0.2]])
    total = t2c.integrate(t2c.square(t2c.add(mixed, part)))()
    assert_near(t2c.add(mixed, part)(x), (mixed(x) + part(x)).detach())
    by_parts = t2c.integrate(t2c.square(mixed))() + 4 * t2c.integrate(t2c.square(part))()
    assert_near(total, by_parts.detach())


def test_adding_in_a_loop_nests_nothing():
    total = functools.reduce(t2c.add, [t2c.Circuit(Table(0, [[1], [k]])) for k in range(400)])
    assert copy.deepcopy(total)([[0], [1]]).tolist() == [400, sum(range(400))]


def test_a_term_without_a_continuous_variable_has_values_but_no_integral():
    bell = t2c.Circuit(Gaussian(0, [0], [1]))
    total, x = t2c.add(t2c.integrate(t2c.square(bell)), bell), torch.randn(5, 1).double()
    assert_near(total(x), (bell(x) + 0.5 / math.sqrt(math.pi)).detach())
    (gradient,) = torch.autograd.grad(total(x).sum(), bell.store.leaf_parameters)
    (own,) = torch.autograd.grad(bell(x).sum(), bell.store.leaf_parameters)
    assert_near(gradient - own, [0, -2.5 / math.sqrt(math.pi)])
    with pytest.raises(t2c.IntractableError, match="not smooth"):
        t2c.integrate(total)


def test_hidden_legs_are_summed_only_by_a_square():
    weight = torch.randn(1, 6).double()
    circuit = t2c.Circuit(Sum(weight, Kronecker(Indicator(0, 2), Hidden(3))))
    mass = weight.view(2, 3).square().sum(1)
    assert (circuit.scope, circuit.tree) == ({0}, 0)
    assert_near(t2c.square(t2c.multiply(circuit, circuit))([[0], [1]]), mass.square())
    for use in (lambda c: c([0]), lambda c: t2c.add(c, c), lambda c: t2c.integrate(c)()):
        with pytest.raises(ValueError, match="hidden legs"):
            use(circuit)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: t2c.add(on((0, 1)), on((0, 1), outputs=3)), "1 and 3 outputs"),
        (lambda: Contraction([(Indicator(0, 2), "a")], "", {"a": 2}), "Label 'a'"),
        (lambda: Contraction([(torch.eye(2), "aa")], "a", {"a": 2}), "repeat"),
        (lambda: Contraction([(torch.ones(2, 3), "ab")], "ab", {"a": 3, "b": 2}), r"\(2, 3\)"),
    ],
)
def test_shapes_that_do_not_fit_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_a_network_is_no_operand():
    with pytest.raises(TypeError, match="to_circuit"):
        t2c.square(t2c.TensorTrain.random([2], 1))


def test_an_operator_that_is_called_again_keeps_its_plans_and_follows_the_weights():
    a, b = (t2c.to_circuit(t2c.TensorTrain.random([2, 3], 2, dtype=torch.float64)) for _ in "ab")
    first = t2c.integrate(t2c.multiply(a, b))
    before = first()
    b.store.weights.data *= 2
    second = t2c.integrate(t2c.multiply(a, b))
    assert second.expression is first.expression
    assert_near(second(), 4 * before)
