import functools
import math
from unittest import mock

import pytest
import torch

import tn2circ as t2c
from tests.physics.dense import (
    PURE,
    assert_slope,
    density,
    every_state,
    ghz,
    partial_trace,
    random_train,
    state_of,
)
from tests.reference import all_rows, assert_near
from tn2circ import physics
from tn2circ.linalg import spectra
from tn2circ.physics import entanglement


@every_state
def test_reduced_density_matrices_are_partial_traces(name, dtype, monkeypatch):
    state, sizes, amplitudes = state_of(name, dtype)
    monkeypatch.setattr(entanglement, "_MAX_DENSE_PURITY", 1)
    for sites in (list(sizes)[::-2], list(sizes)):
        expected = partial_trace(density(amplitudes), sizes, sites)
        matrix = physics.reduced_density_matrix(state, sites)
        assert matrix.dtype == dtype
        assert_near(matrix, expected, dtype)
        if name != "wide_train":
            assert_near(physics.purity(state, sites), (expected @ expected).trace(), dtype)


@pytest.mark.parametrize("name", PURE)
def test_spectra_and_entropies_match_the_dense_state(name):
    state, sizes, amplitudes = state_of(name)
    entropies = []
    for cut in range(len(sizes) + 1):
        matrix = amplitudes.reshape(math.prod(list(sizes.values())[:cut]), -1)
        expected = torch.linalg.svdvals(matrix / matrix.norm()).square()
        spectrum = physics.entanglement_spectrum(state, cut)
        assert_near(torch.cat([spectrum, 0 * expected])[: len(expected)], expected)
        entropies.append(torch.special.entr(expected).sum())
    actual = physics.entanglement_entropy(state)
    torch.testing.assert_close(actual, torch.stack(entropies)[1:-1], rtol=0, atol=1e-12)


def test_renyi_entropies():
    state = random_train([2, 3, 2, 3], 4)
    spectrum = physics.entanglement_spectrum(state, 2)
    second = physics.entanglement_entropy(state, 2, alpha=2)
    assert_near(second, -physics.purity(state, [0, 1], log=True))
    assert_near(physics.entanglement_entropy(state, 2, alpha=0.5), 2 * spectrum.sqrt().sum().log())
    assert_near(physics.entanglement_entropy(state, 2, alpha=math.inf), -spectrum[0].log())
    near = physics.entanglement_entropy(state, 2, alpha=1.005)
    assert_near(near, spectrum.pow(1.005).sum().log() / -0.005)
    for alpha in (1 - 2**-53, 1 + 2**-52):  # as a range of orders has in the place of 1
        entropy = physics.entanglement_entropy(state, 2, alpha=alpha)
        assert_near(entropy, torch.special.entr(spectrum).sum())


@pytest.mark.parametrize("name", ["train", "tree"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_gradients(name, dtype, monkeypatch):
    state = state_of(name, dtype)[0]
    monkeypatch.setattr(entanglement, "_MAX_DENSE_PURITY", 2)
    for function in [
        lambda: physics.reduced_density_matrix(state, [2, 0]),
        lambda: physics.purity(state, [0]),
        lambda: physics.purity(state, [1, 3]),
        lambda: physics.entanglement_spectrum(state, 2),
        lambda: physics.entanglement_entropy(state),
    ]:
        assert_slope(function, *state.parameters())


@pytest.mark.parametrize("layer", ["cp", "tucker"])
def test_one_cut_of_a_shuffled_tree(layer):
    tree = (((5, 0), (3, 6)), ((1, 4), 2))
    state = t2c.random_circuit(tree, units=3, num_states=2, layer=layer, dtype=torch.complex128)
    state.store.weights.data.normal_()
    amplitudes = state(all_rows([2] * 7)).detach()
    for cut in range(1, 7):
        expected = torch.linalg.svdvals(amplitudes.view(2**cut, -1) / amplitudes.norm()).square()
        spectrum = physics.entanglement_spectrum(state, cut)
        assert_near(torch.cat([spectrum, 0 * expected])[: len(expected)], expected)


def test_the_middle_cut_of_a_tree_needs_no_train():
    state = t2c.random_circuit(t2c.trees.balanced(128), units=6, num_states=2, dtype=torch.float64)
    with t2c.memory_limit(2**22):
        second = physics.entanglement_entropy(state, 64, alpha=2)
    assert second.item() == pytest.approx(-physics.purity(state, range(64), log=True).item())


@pytest.mark.parametrize("order", [1, -1])
def test_one_cut_of_a_chain_of_tables_needs_only_matrices(order, monkeypatch):
    tree = functools.reduce(lambda *pair: pair, range(24)[::order])
    state = t2c.random_circuit(tree, units=6, num_states=2, dtype=torch.complex128)
    state.store.weights.data.normal_()
    expected = physics.entanglement_entropy(state)[11]
    monkeypatch.setattr(spectra, "triangle", spy := mock.Mock(wraps=spectra.triangle))
    assert_near(physics.entanglement_entropy(state, 12), expected)
    assert max(call.args[0].numel() for call in spy.call_args_list) <= 2 * 6**3


def test_a_cut_at_an_end_has_a_gradient_of_zero():
    state = t2c.to_circuit(ghz(3))
    physics.entanglement_entropy(state, 3).backward()
    assert not state.store.weights.grad.any()


def test_equal_and_zero_schmidt_values_have_finite_gradients():
    cores = [torch.nn.functional.pad(core, (0, 1, 0, 0, 0, 1)) for core in ghz(6).cores]
    state = t2c.to_circuit(t2c.TensorTrain([cores[0][:1], *cores[1:-1], cores[-1][..., :1]]))
    entropy = physics.entanglement_entropy(state, 3)
    (gradient,) = torch.autograd.grad(entropy, state.store.weights)
    assert_near(entropy, math.log(2))
    assert gradient.abs().max() < 1e-12


def test_a_long_float32_chain_is_exact_at_any_scale():
    state = ghz(300, torch.float32, factor=100.0, log_scale=-1e12)
    expected = torch.tensor([0.5, 0, 0, 0.5]).diag()
    assert_near(physics.reduced_density_matrix(state, [299, 7]), expected, torch.float32)
    assert_near(physics.entanglement_entropy(state, 100), math.log(2), torch.float32)


def test_a_purity_beyond_the_float_range_has_its_logarithm():
    state = t2c.PurifiedTrain([torch.eye(4)[None, :, :, None]] * 80)
    assert_near(physics.purity(state, log=True), -80 * math.log(4), torch.float32)


def test_a_site_with_many_states_needs_no_superoperator():
    state = random_train([200, 3], 2, torch.float64)
    amplitudes = state.dense()
    with t2c.memory_limit(2**24):
        assert_near(physics.reduced_density_matrix(state, 0), density(amplitudes))


def test_what_has_no_answer_is_refused():
    for name in ("several_outputs", "hidden_legs"):
        with pytest.raises(ValueError, match=r"needs a pure state.*reduced_density_matrix"):
            physics.entanglement_entropy(state_of(name)[0], 2)
    with pytest.raises(ValueError, match="cut is 4, but the state has 3 sites"):
        physics.entanglement_spectrum(ghz(3), 4)
    with pytest.raises(TypeError, match="For a set of sites"):
        physics.entanglement_entropy(ghz(3), [0, 1])
    with pytest.raises(ValueError, match="alpha must be above 0"):
        physics.entanglement_entropy(ghz(3), 1, alpha=0)
    with pytest.raises(ValueError, match="listed twice"):
        physics.reduced_density_matrix(ghz(3), [1, 1])
    with pytest.raises(t2c.TooLargeError, match="fewer sites"):
        physics.reduced_density_matrix(ghz(30), range(30))
