import math

import numpy as np
import pytest
import torch

import tn2circ as t2c
from tests.interop import states
from tests.interop.states import assert_same, normal
from tests.reference import assert_near
from tn2circ.interop import from_quimb, to_quimb

qtn = pytest.importorskip("quimb.tensor")


def contracted(network, output_inds=None):
    output_inds = output_inds or network.site_inds
    return torch.tensor(network.contract(all, output_inds=output_inds, optimize="greedy").data)


def shuffled(network):
    """Return the same state with its tensors, and the axes of each, in another order."""
    tensors = [tensor.transpose(*tensor.inds[::-1]) for tensor in network.tensors[::-1]]
    return qtn.TensorNetwork(tensors).view_like_(network)


@pytest.mark.parametrize("is_circuit", [False, True])
@pytest.mark.parametrize("build", states.NETWORKS)
def test_every_network_goes_out_and_comes_back(build, is_circuit):
    network = build()
    state = to_quimb(t2c.to_circuit(network) if is_circuit else network)
    assert_near(contracted(state), network.dense())
    assert_same(state, network.dense())


@pytest.mark.parametrize("convert", [lambda network: network, t2c.to_circuit])
def test_chains_stay_chains(convert):
    for network, is_cyclic in [(states.train(), False), (states.ring(), True)]:
        state = to_quimb(convert(network))
        assert type(state) is qtn.MatrixProductState and state.cyclic == is_cyclic
        assert state.norm() == pytest.approx(network.dense().norm().item())
        back = from_quimb(shuffled(state))
        assert type(back) is type(network) and back.ranks == network.ranks
        assert_near(back.dense(), network.dense())


def test_a_grid_is_a_peps_that_quimb_can_work_with():
    network = states.grid()
    peps = to_quimb(network)
    assert type(peps) is qtn.PEPS and (peps.Lx, peps.Ly) == (2, 3)
    assert peps.bond_size((0, 1), (0, 2)) == 3 and "k1,2" in peps[1, 2].inds
    assert (peps.select("X1").num_tensors, peps.select("Y1").num_tensors) == (3, 2)
    norm = peps.make_norm().contract(all, optimize="greedy")
    assert norm == pytest.approx(network.dense().norm().item() ** 2)


@pytest.mark.parametrize("shape", [(3,), (3, 2)])
def test_the_shortest_chains(shape):
    for network in [states.ring(shape), t2c.to_tensor_train(states.ring(shape))]:
        state = to_quimb(network)
        assert_near(torch.tensor(np.array(state.to_dense())).reshape(shape), network.dense())
        assert type(from_quimb(state)) is type(network)
        assert_same(state, network.dense())


@pytest.mark.parametrize(
    "build",
    [
        lambda: shuffled(qtn.PEPS.rand(2, 3, 2, phys_dim=3, dtype=complex, seed=0)),
        lambda: qtn.MERA.rand(4, dtype=complex, seed=0),
        lambda: qtn.MPS_rand_state(4, 3, seed=0).gate(normal(4, 4).numpy(), (3, 1), contract=False),
    ],
)
def test_states_come_in_by_site_with_their_exponent(build):
    state = build()
    expected = contracted(state) * 10**2.5
    state.exponent = 2.5
    assert_same(state, expected)


@pytest.mark.parametrize("kind", ["Circuit", "CircuitMPS", "CircuitPermMPS"])
def test_gate_circuits_come_in_by_qubit(kind):
    # With torch's arrays, quimb has nothing to compile.
    circuit = getattr(qtn, kind)(4, to_backend=torch.tensor, convert_eager=True)
    expected = torch.eye(16, dtype=torch.complex128)[0].reshape(2, 2, 2, 2)
    for pair in [(0, 3), (1, 2), (3, 1)]:
        gate = torch.linalg.qr(normal(4, 4)).Q
        circuit.apply_gate_raw(gate.numpy(), pair)
        expected = torch.tensordot(gate.reshape(2, 2, 2, 2), expected, ([2, 3], pair))
        expected = expected.movedim((0, 1), pair)
    assert_same(circuit, expected)


def test_a_plain_network_has_its_outer_indices_or_those_listed():
    a, b, c = normal(2, 3, 2), normal(3, 4), normal(3, 5)
    tensors = [qtn.Tensor(t.numpy(), k) for t, k in [(a, "tht"), (b, "hy"), (c, "hx")]]
    assert_same(tensors[1], b)
    assert_same(tensors[1] & tensors[2], b.T @ c)
    network = qtn.TensorNetwork(tensors)
    with pytest.raises(ValueError, match=r"hyper-index 'h'.*output_inds"):
        t2c.to_circuit(network)
    assert_same(from_quimb(network, "xh"), torch.einsum("tht,hy,hx->xh", a, b, c))


def test_a_scale_beyond_the_arrays_goes_into_the_exponent():
    train = t2c.TensorTrain(states.train().cores, log_scale=1e5)
    state = to_quimb(train)
    assert state.exponent == pytest.approx(1e5 / math.log(10))
    assert from_quimb(state).log_scale == pytest.approx(1e5, rel=1e-15)


def test_what_is_no_state_is_refused():
    operator = qtn.MPO_rand(3, 2, seed=0)
    with pytest.raises(ValueError, match="MatrixProductOperator is an operator"):
        t2c.to_circuit(operator)
    order = operator.upper_inds + operator.lower_inds
    assert_same(from_quimb(operator, order), contracted(operator, order))
    state = qtn.MPS_rand_state(3, 2, seed=0)
    state[1].new_ind("extra", size=2)
    with pytest.raises(ValueError, match="'extra' at no site"):
        t2c.to_circuit(state)
    with pytest.raises(TypeError, match="from_dense"):
        t2c.to_circuit(state.to_dense(["k0", "k1", "k2", "extra"], to_qarray=True))


@pytest.mark.parametrize(("length", "cyclic"), [(4, False), (4, True), (2, True)])
def test_an_mpo_gives_the_energy_of_its_matrix(length, cyclic):
    mpo = qtn.MPO_rand(length, 3, cyclic=cyclic, dtype=complex, seed=0)
    state = qtn.MPS_rand_state(length, 2, dtype=complex, seed=1)
    vector = np.asarray(state.to_dense()).ravel()
    expected = vector.conj() @ np.asarray(mpo.to_dense()) @ vector
    mpo.exponent = 2.0
    assert t2c.physics.energy(state, mpo).item() == pytest.approx(100 * expected)
    with pytest.raises(TypeError, match="MatrixProductState is no MPO"):
        t2c.physics.energy(state, state)
