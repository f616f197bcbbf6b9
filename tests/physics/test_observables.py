import math

import numpy as np
import pytest
import torch

import tn2circ as t2c
from tests.physics.dense import (
    WIDE,
    assert_slope,
    average,
    dense_mpo,
    density,
    every_state,
    ghz,
    heisenberg,
    random_mpo,
    random_train,
    state_of,
)
from tests.reference import all_rows, assert_near
from tn2circ import physics
from tn2circ.engine import sandwiches
from tn2circ.engine.plan import Plan
from tn2circ.layers import Hadamard, Sum
from tn2circ.leaves import Gaussian, Indicator, Table
from tn2circ.physics import observables, trains


def matrices(sizes, dtype=WIDE):
    return {site: torch.randn(size, size, dtype=dtype) for site, size in sizes.items()}


def dense_correlations(rho, sizes, a, b):
    def entry(i, j):
        return average(rho, sizes, {i: a[i] @ b[i]} if i == j else {i: a[i], j: b[j]})

    return torch.stack([torch.stack([entry(i, j) for j in sizes]) for i in sizes])


@every_state
def test_observables_match_the_density_matrix(name, dtype):
    state, sizes, amplitudes = state_of(name, dtype)
    rho, a, b = density(amplitudes), matrices(sizes, dtype), matrices(sizes, dtype)
    string, mpo = dict(list(a.items())[::-2]), random_mpo(sizes.values(), dtype)
    for actual, expected in [
        (physics.expectation(state, string), average(rho, sizes, string)),
        (physics.energy(state, mpo), (rho @ dense_mpo(mpo)).trace()),
        (physics.correlations(state, a, b), dense_correlations(rho, sizes, a, b)),
        (
            physics.local_expectations(state, a),
            torch.stack([average(rho, sizes, {site: a[site]}) for site in sizes]),
        ),
    ]:
        assert actual.dtype == dtype
        assert_near(actual, expected, dtype)


@pytest.mark.parametrize("name", ["train", "shared_layers"])
def test_connected_correlations_follow_the_order_of_their_sites(name, route):
    state, sizes, amplitudes = state_of(name, torch.float64)
    rho, a, sites = density(amplitudes), matrices(sizes), [3, 0, 2]
    means = torch.stack([average(rho, sizes, {site: a[site]}) for site in sizes])
    expected = dense_correlations(rho, sizes, a, a) - means.outer(means)
    actual = physics.correlations(state, a, sites=sites, connected=True)
    assert_near(actual, expected[sites][:, sites])
    assert_near(physics.local_expectations(state, a, sites=sites), means[sites])


def test_correlations_hold_one_stack_of_messages_at_a_time(monkeypatch):
    monkeypatch.setattr(trains, "_RANGE", 0)
    state = random_train([2] * 60, 16, torch.float64)
    with t2c.memory_limit(8 * 16**2 * 60**2 / 4):  # what all stacks would take together
        table = physics.correlations(state, "Z", "X")
    assert_near(table[50, 3], physics.expectation(state, {50: "Z", 3: "X"}))


@pytest.mark.parametrize("layer", ["cp", "tucker"])
def test_an_mpo_follows_a_tree_that_splits_its_sites_otherwise(layer):
    tree = (((5, 0), (3, 6)), ((1, 4), 2))
    state = t2c.random_circuit(tree, units=3, num_states=2, layer=layer, outputs=2, dtype=WIDE)
    state.store.weights.data.normal_()
    rho, mpo = density(state(all_rows([2] * 7)).detach()), random_mpo([2] * 7)
    assert_near(physics.energy(state, mpo), (rho @ dense_mpo(mpo)).trace())


@pytest.mark.parametrize("layer", ["chain", "cp"])
@pytest.mark.parametrize("is_flipped", [False, True])
def test_a_sum_of_local_terms_also_gives_the_norm(layer, is_flipped, monkeypatch):
    tree = t2c.random_circuit(((0, 3), (2, 1)), units=3, num_states=2, dtype=WIDE)
    state = t2c.to_circuit(random_train([2] * 4, 3)) if layer == "chain" else tree
    first, core, _, last = heisenberg(4, anisotropy=0.3)
    mpo = [first[None].float(), core.to(WIDE), core, last[..., None]]
    mpo = [core.flip(0, 3) for core in mpo] if is_flipped else mpo
    rho = density(state(all_rows([2] * 4)).detach()[:, None])
    with monkeypatch.context() as patch:
        patch.delattr(observables, "_average")
        assert_near(physics.energy(state, mpo), (rho @ dense_mpo(mpo)).trace())
        assert_slope(lambda: physics.energy(state, mpo), *state.parameters())
    assert_slope(lambda: physics.energy(state, mpo), mpo[1].requires_grad_())


def test_an_energy_of_exactly_zero_has_its_gradient():
    state = t2c.to_circuit(t2c.TensorTrain([np.array([[[1e-30], [0]]])] * 20))
    value = physics.energy(state, [np.eye(2)[None, :, :, None]] * 19 + [[[[0, 1], [1, 0]]]])
    (gradient,) = torch.autograd.grad(value, state.store.weights)
    assert value == 0
    assert_near(gradient * 1e-30, [0] * 39 + [2])


def test_an_mpo_too_wide_for_the_tree_is_refused_with_a_remedy():
    tree = (tuple(range(0, 40, 2)), tuple(range(1, 40, 2)))
    state = t2c.random_circuit(tree, units=2, num_states=2)
    with pytest.raises(t2c.TooLargeError, match=r"bonds along.*to_tensor_train"):
        physics.energy(state, heisenberg(40))


def test_a_wide_cp_state_agrees_with_its_train():
    cp = t2c.CP([torch.randn(2, 3, dtype=WIDE) * 0.2 + 1 for _ in range(23)])
    train, mpo = t2c.to_tensor_train(cp), heisenberg(23)
    assert_near(physics.energy(cp, mpo), physics.energy(train, mpo))
    assert_near(physics.correlations(cp, "X", "Y"), physics.correlations(train, "X", "Y"))


@pytest.mark.parametrize("name", ["train", "shared_layers", "hidden_legs", "product"])
def test_gradients_reach_the_state_and_the_operators(name):
    state, sizes, _ = state_of(name)
    a, mpo, weights = matrices(sizes), random_mpo(sizes.values()), list(state.parameters())
    matrix, core = a[1].requires_grad_(), mpo[2].requires_grad_()
    assert_slope(lambda: physics.expectation(state, a), *weights, matrix)
    assert_slope(lambda: physics.energy(state, mpo), *weights, core)
    assert_slope(lambda: physics.local_expectations(state, a), *weights, matrix)
    assert_slope(lambda: physics.correlations(state, a, connected=True), *weights, matrix)


def test_a_real_state_has_gradients_of_complex_operators(route):
    state = t2c.to_circuit(random_train([2] * 5, 3, torch.float64))
    assert_slope(lambda: physics.expectation(state, {1: "Y", 3: "Y"}), *state.parameters())
    assert_slope(lambda: physics.correlations(state, "Y"), *state.parameters())


def test_an_expectation_of_exactly_zero_has_its_gradient():
    state = t2c.to_circuit(t2c.TensorTrain([np.array([[[1e200], [0]]])] * 3))
    value = physics.expectation(state, {1: "X"})
    (gradient,) = torch.autograd.grad(value, state.store.weights)
    assert value == 0
    assert_near(gradient * 1e200, [0, 0, 0, 2, 0, 0])


def test_training_finds_the_ground_state_with_one_plan(monkeypatch):
    plans, init = [], Plan.__init__
    monkeypatch.setattr(Plan, "__init__", lambda *args: plans.append(init(*args)))
    state = t2c.Squared(random_train([2] * 4, 4, torch.float64))
    optimizer = torch.optim.LBFGS(state.parameters(), max_iter=60, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        (energy := physics.energy(state, heisenberg(4))).backward()
        return energy

    closure()
    count = len(plans)
    optimizer.step(closure)
    assert closure().item() == pytest.approx(-(3 + 2 * math.sqrt(3)) / 4, abs=1e-6)
    assert len(plans) == count


def test_strings_on_networks_of_one_shape_share_a_plan(monkeypatch):
    physics.expectation(random_train([2] * 5, 3), {0: "Z"})
    monkeypatch.delattr(Plan, "__init__")
    train = random_train([2] * 5, 3)
    rho, x = density(train.dense().reshape(-1, 1)), physics.pauli("X")
    expected = average(rho, dict.fromkeys(range(5), 2), {1: x, 4: x})
    assert_near(physics.expectation(train, {1: "X", 4: "X"}), expected)


def test_a_long_float32_chain_is_exact_at_any_scale():
    state = t2c.to_circuit(ghz(300, torch.float32, factor=0.01, log_scale=1e12))
    string = physics.expectation(state, dict.fromkeys(range(300), "X"))
    assert string.dtype == torch.float32
    assert_near(string, 1.0, torch.float32)
    assert_near(physics.energy(state, heisenberg(300)), 299 / 4, torch.float32)
    table = physics.correlations(state, "Z", sites=[0, 150, 299])
    assert_near(table, torch.ones(3, 3), torch.float32)


@pytest.mark.parametrize("dtype", [torch.float64, WIDE])
def test_a_chains_walk_rescales_and_agrees_with_the_plan(dtype, monkeypatch):
    cores = [core * 1e30 for core in random_train([2, 3] * 6, 3, dtype).cores]
    state, mpo = t2c.to_circuit(t2c.TensorTrain(cores)), random_mpo([2, 3] * 6, dtype)
    inputs = state.store.weights, mpo[5].requires_grad_()

    def solve():
        return (value := physics.energy(state, mpo)), *torch.autograd.grad(value.real, inputs)

    with monkeypatch.context() as patch:
        patch.delattr(Plan, "__init__")
        walked = solve()
    monkeypatch.setattr(sandwiches, "_RANGE", 0)
    for actual, expected in zip(walked, solve(), strict=True):
        assert_near(actual, expected)


def test_a_unit_that_is_never_entered_does_not_spoil_gradients():
    cores = ghz(40).cores
    for core in cores:
        core[:, 1] *= 1e9
    cores[0][:, 1] = 0
    state = t2c.to_circuit(t2c.TensorTrain(cores))
    for letter, value, slope in [("Z", 1, 0), ("X", 0, 2)]:
        result = physics.expectation(state, {0: letter})
        (gradient,) = torch.autograd.grad(result, state.store.weights)
        assert result == value and not gradient.isnan().any()
        assert gradient[2].item() == pytest.approx(slope)  # of flipping the first spin


def test_units_may_drift_apart():
    # Each branch of this GHZ state is 1e-400 of the other at one end, and they end up equal.
    cores = ghz(10).cores
    for site, core in enumerate(cores):
        core[:, int(site < 5)] *= 1e-80
    state = t2c.TensorTrain(cores)
    assert_near(physics.expectation(state, dict.fromkeys(range(10), "X")), 1.0)
    assert_near(physics.correlations(state, "Z", connected=True), torch.ones(10, 10))
    assert_near(physics.reduced_density_matrix(state, [4]), torch.eye(2) / 2)


def test_continuous_variables_are_traced_out():
    table, leaf = torch.randn(2, 3).double(), Gaussian(1, [0.0, 1, 2], [1.0, 2, 1])
    state = t2c.Squared(t2c.Circuit(Sum([[1.0, -2, 3]], Hadamard(Table(0, table), leaf))))
    up, down = state.marginal([0]).detach()
    assert_near(physics.expectation(state, {0: "Z"}), up - down)
    with pytest.raises(ValueError, match=r"\{1\} are continuous"):
        physics.correlations(state, "Z")


def test_what_was_planned_in_inference_mode_can_be_trained():
    state = t2c.to_circuit(random_train([2] * 3, 2))
    for function in (
        lambda: physics.correlations(state, "X"),
        lambda: physics.energy(state, heisenberg(3)),
    ):
        with torch.inference_mode():
            function()
        assert_slope(function, *state.parameters())


def test_degenerate_cases():
    state = random_train([2, 3], 2)
    assert_near(physics.expectation(state, {}), 1.0)
    assert physics.correlations(state, "Z", sites=[]).shape == (0, 0)
    assert physics.local_expectations(state, "Z", sites=[]).shape == (0,)
    assert_near(physics.energy(t2c.TensorTrain([[1.0, 2]]), [[[0, 1], [1, 0]]]), 0.8)
    assert_near(physics.expectation(t2c.Circuit(Indicator(0, 1)), {0: [[3]]}), 3.0)
    assert_near(physics.expectation(t2c.Circuit(Indicator(0, 2)), {0: [[3, 1], [1, 5]]}), 4.0)


def test_monotone_weights_count_by_their_size():
    model = t2c.Monotone(t2c.TensorTrain([[1.0, 2]]))
    model.circuit.store.weights.data[0] *= -1
    assert_near(physics.expectation(model.circuit, {0: "X"}), 0.8)
    with pytest.raises(TypeError, match="no amplitudes"):
        physics.expectation(model, {0: "X"})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: physics.expectation(s, {7: "Z"}), "Variable 7 is not"),
        (lambda s: physics.expectation(s, {0: "Q"}), "names no Pauli"),
        (lambda s: physics.expectation(s, {0: np.eye(3)}), "site has 2 states"),
        (lambda s: physics.expectation(s, {0: [1, 2]}), r"axes \(out, in\)"),
        (lambda s: physics.expectation(s, {1: [[1, math.nan], [0, 1]]}), "site 1 holds nan"),
        (lambda s: physics.expectation(s, ["Z"]), "must map single sites"),
        (lambda s: physics.expectation(s, {(0, 1): np.eye(4)}), "reduced_density_matrix"),
        (lambda s: physics.correlations(s, {0: "Z"}), r"no entry for the sites \{1, 2\}"),
        (lambda s: physics.measure(s, 100), "a row for each shot"),
        (lambda s: physics.energy(s, heisenberg(4)), "4 cores, but the state has 3"),
        (lambda s: physics.energy(s, [heisenberg(3)[1]] * 3), "boundary vector"),
        (lambda s: physics.energy(s, [c.movedim(-1, 1) for c in heisenberg(3)]), "Permute"),
        (lambda s: physics.expectation(ghz(3, factor=0.0), {0: "Z"}), "0 everywhere"),
        (lambda s: physics.expectation(state_of("unstructured")[0], {}), "not structured"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(ghz(3))
