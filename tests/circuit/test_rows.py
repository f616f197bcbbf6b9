import numpy as np
import pytest
import torch

import tn2circ as t2c
from tests.reference import assert_near, naive_train, random_cores
from tn2circ.leaves import Gaussian, Table

ROWS = np.array([[0, 1, 1], [1, 0, 1]])


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


KINDS = ["?", "i1", "u1", "i2", "u2", "i4", "u4", "u8", "f2", "f4", "f8", ">i4"]
FORMS = {
    "lists": ROWS.tolist(),
    "read-only": read_only(ROWS),
    "negative strides": ROWS[::-1, ::-1].copy()[::-1, ::-1],
    "column-major": torch.tensor(ROWS.T.copy()).T,
    "bfloat16": torch.tensor(ROWS).bfloat16(),
    "with gradient": torch.tensor(ROWS).float().requires_grad_(),
    **{kind: ROWS.astype(kind) for kind in KINDS},
}


@pytest.mark.parametrize("x", FORMS.values(), ids=FORMS)
def test_ordinary_rows_just_work(x, route):
    cores = random_cores([2, 3, 2], 2)
    values = t2c.to_circuit(t2c.TensorTrain(cores))(x)
    assert_near(values, naive_train(cores)[tuple(ROWS.T)])
    values.sum().backward()


@pytest.mark.parametrize("batch", [(), (0,), (1,), (2, 0), (2, 3, 4)])
def test_batch_axes_come_first(batch, route):
    model = t2c.Squared(t2c.TensorTrain.random([2, 3, 2], 2))
    x = model.sample(batch)
    assert x.shape == (*batch, 3)
    assert model.log_prob(x).shape == model.circuit(x).shape == batch
    model.log_prob(x).sum().backward()
    several = t2c.random_circuit((0, 1, 2), units=2, num_states=3, outputs=5)
    assert several(x).shape == several.slog(x)[1].shape == (*batch, 5)


def test_a_flipped_axis_of_size_one_is_ordinary():
    circuit = t2c.to_circuit(t2c.TensorTrain([np.flip(np.array([[[2.0], [3.0]]]), 0)]))
    assert circuit(np.array([[1]])[::-1]).tolist() == [3]


def test_an_empty_list_is_an_empty_batch():
    assert t2c.Squared(t2c.TensorTrain.random([2, 3], 2)).log_prob([]).shape == (0,)


@pytest.mark.parametrize("value", [2, -1, 0.5, 256, 256.0, float("inf"), 2**40])
def test_states_are_checked_for_each_variable(value):
    model = t2c.Squared(t2c.TensorTrain([torch.ones(1, states, 1) for states in (2, 3, 5)]))
    assert model.log_partition().exp().item() == pytest.approx(30)
    assert model.log_prob([1, 2, 4]).exp().item() == pytest.approx(1 / 30)
    with pytest.raises(ValueError, match=rf"row 1 of x, variable 0 is {value}.* from 0 to 1"):
        model.log_prob([[0, 0, 0], [value, 0, 0]])


def test_a_bad_row_is_named_as_the_caller_indexes_it():
    x = torch.zeros(2, 3, 1)
    x[1, 2] = torch.inf
    with pytest.raises(ValueError, match=r"row \(1, 2\) .* continuous"):
        t2c.Circuit(Gaussian(0, [0], [1]))(x)


@pytest.mark.parametrize("x", [[0, 0], [[0] * 4], 0])
def test_the_number_of_columns_is_checked(x):
    with pytest.raises(ValueError, match="needs 3 columns"):
        t2c.to_circuit(t2c.TensorTrain.random([2] * 3, 2))(x)


def test_columns_outside_the_scope_are_ignored():
    assert t2c.Circuit(Table(1, [[2], [3]]))([np.nan, 1, -7]) == 3
    circuit = t2c.to_circuit(t2c.CP([[[1], [2]], [[3], [4]]]))
    assert t2c.integrate(circuit, [1])([1, 99]) == 14
    with pytest.raises(TypeError, match="needs rows"):
        circuit()


def test_rows_are_answered_in_parts_and_named_by_their_own_number():
    circuit = t2c.to_circuit(t2c.TensorTrain.random([2, 3, 5], 2, dtype=torch.float64))
    x = torch.tensor([[1.0, 2, 4], [0, 1, 3]]).repeat(50, 1)
    expected = circuit(x)
    with t2c.memory_budget(2000):
        torch.testing.assert_close(circuit(x), expected)
        x[77, 1] = 3
        with pytest.raises(ValueError, match="row 77 of x, variable 1 is 3"):
            circuit.slog(x)


def test_a_circuit_without_columns_takes_rows_without_any():
    constant = t2c.Circuit(t2c.layers.Contraction([(3.0, ())], (), {}))
    assert constant(torch.zeros(2, 0)).tolist() == [3, 3]
