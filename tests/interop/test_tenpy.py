import numpy as np
import pytest
import torch

import tn2circ as t2c
from tests.interop import states
from tests.interop.states import assert_same
from tests.reference import assert_near, random_cores
from tn2circ.interop import to_tenpy

tenpy = pytest.importorskip("tenpy")


def amplitudes(psi):
    """Return the dense tensor as TeNPy itself contracts it."""
    vector = tenpy.algorithms.exact_diag.get_full_wavefunction(psi, undo_sort_charge=True)
    return torch.tensor(vector * psi.norm).reshape(psi.dim)


def charged(conserve="Sz"):
    """Return a complex state of unequal spins, made by random gates that keep the charge."""
    sites = [tenpy.SpinSite(S=s, conserve=conserve) for s in (0.5, 1, 1.5, 0.5)]
    for site in sites:
        site.change_charge(site.leg.flip_charges_qconj().conj())  # so that sorting permutes
        site.sort_charge()
    psi = tenpy.MPS.from_product_state(sites, [0, 2, 1, 0], dtype=complex, unit_cell_width=4)
    np.random.seed(0)
    tenpy.RandomUnitaryEvolution(psi, {"N_steps": 3, "trunc_params": {"chi_max": 50}}).run()
    psi.norm = 2.5
    return psi


@pytest.mark.parametrize("conserve", ["Sz", "parity"])
@pytest.mark.parametrize("form", ["A", "B", "C", "G", ["A", "Th", "G", "B"], None])
def test_every_form_comes_in_with_its_norm_and_order_of_states(form, conserve):
    psi = charged(conserve)
    assert list(psi.sites[2].perm) != [0, 1, 2, 3]
    expected = amplitudes(psi)
    if form:
        psi.convert_form(form)
    else:
        psi.form = [None] * psi.L
    assert_same(psi, expected)


@pytest.mark.parametrize("build", states.NETWORKS)
def test_every_network_goes_out_in_canonical_form(build):
    network = build()
    psi = to_tenpy(network)
    assert_near(amplitudes(psi), network.dense())
    assert np.abs(psi.norm_test()).max() < 1e-12
    assert psi.norm == pytest.approx(network.dense().norm().item())


@pytest.mark.parametrize("conserve", ["Sz", "parity"])
@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_charges_are_found_again_in_any_gauge(conserve, dtype):
    psi = charged(conserve)
    cores = t2c.to_tensor_train(psi).cores
    for k in range(3):
        mix = torch.linalg.qr(states.normal(*[cores[k].shape[2]] * 2)).Q
        cores[k], cores[k + 1] = cores[k] @ mix, torch.tensordot(mix.mH, cores[k + 1], 1)
    back = to_tenpy(t2c.TensorTrain([core.to(dtype) for core in cores]), psi.sites)
    assert_near(amplitudes(back), amplitudes(psi) / psi.norm, dtype)
    assert back.chi == psi.chi and back.get_total_charge(True) == psi.get_total_charge(True)
    assert back.overlap(psi) == pytest.approx(psi.norm, rel=1e-5)
    assert np.abs(back.norm_test()).max() < 1e-12


def test_a_state_of_mixed_charge_is_refused():
    site = tenpy.SpinHalfSite("Sz")
    for train in [t2c.TensorTrain(random_cores([2] * 60, 4)), t2c.TensorTrain([[1, 1e-6]])]:
        with pytest.raises(ValueError, match="no definite charge"):
            to_tenpy(train, site)


@pytest.mark.parametrize("shape", [(3,), (2, 3)])
def test_a_product_state_keeps_its_norm_and_phase(shape):
    train = t2c.TensorTrain(random_cores(shape, 1, torch.complex128))
    assert_same(to_tenpy(train), train.dense())


def test_grouped_sites_have_their_joint_states_in_order():
    psi = charged()
    expected = amplitudes(psi).reshape(6, 8)
    psi.group_sites(2)
    assert_same(psi, expected)
    assert_same(to_tenpy(psi, psi.sites), expected)


def test_a_purification_is_a_purified_train():
    sites = [tenpy.SpinHalfSite("Sz")] * 3
    psi = tenpy.PurificationMPS.from_infiniteT(sites, unit_cell_width=3)
    psi.apply_local_op(1, 3 * sites[1].Id + 2 * sites[1].Sz, unitary=False)  # up: 4, down: 2
    model = t2c.Squared(psi)
    assert_near(model.marginal([1]), [0.8, 0.2])
    assert model.log_partition().exp().item() == pytest.approx(10)


def test_what_tenpy_or_a_train_cannot_hold_is_refused():
    site = tenpy.SpinHalfSite(None)
    infinite = tenpy.MPS.from_product_state([site] * 2, [0, 1], "infinite", unit_cell_width=2)
    with pytest.raises(ValueError, match="bc='infinite'"):
        t2c.to_circuit(infinite)
    with pytest.raises(TypeError, match="SpinHalfSite"):
        t2c.to_circuit(site)
    with pytest.raises(ValueError, match=r"\(2, 2, 2, 2\) states"):
        to_tenpy(states.train(), site)
    for core, log_scale in zip([[0.0], [1.0], [1.0]], [0, 800, -800], strict=True):
        with pytest.raises(ValueError, match="TeNPy cannot hold"):
            to_tenpy(t2c.TensorTrain([core], log_scale=log_scale))


@pytest.mark.parametrize("plus_adjoint", [False, True])
def test_an_mpo_gives_tenpys_energy(plus_adjoint):
    psi = charged()
    terms = tenpy.networks.terms.TermList(
        [[("Sp", 0), ("Sm", 2)], [("Sz", 1)], [("Sm", 1), ("Sp", 2), ("Sz", 3)]], [1 + 2j, 0.7, -3j]
    )
    graph = tenpy.networks.mpo.MPOGraph.from_term_list(
        terms, psi.sites, "finite", unit_cell_width=4
    )
    mpo = graph.build_MPO()
    mpo.explicit_plus_hc = plus_adjoint
    assert t2c.physics.energy(psi, mpo).item() == pytest.approx(mpo.expectation_value(psi))


def test_what_is_no_finite_mpo_is_refused():
    model = tenpy.TFIChain({"L": 4, "bc_MPS": "infinite"})
    with pytest.raises(ValueError, match="MPO with bc='infinite'"):
        t2c.physics.energy(states.train(), model.H_MPO)
    with pytest.raises(TypeError, match=r"TFIChain.*finite MPO"):
        t2c.physics.energy(states.train(), model)
