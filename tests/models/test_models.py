import math

import pytest
import torch

import tn2circ as t2c
from tests.reference import all_rows, assert_near, random_cores
from tn2circ.layers import Sum
from tn2circ.leaves import Gaussian, Table


def train(model, x, steps, rate):
    optimiser, losses = torch.optim.Adam(model.parameters(), lr=rate), []
    for _ in range(steps):
        optimiser.zero_grad()
        loss = -model.log_prob(x).mean()
        loss.backward()
        assert all(0 < p.grad.norm() < math.inf for p in model.parameters())
        optimiser.step()
        losses.append(loss.item())
    return losses


STARTS = {
    "train": lambda: t2c.Squared(t2c.TensorTrain.random([2] * 784, 8)),
    "quad-tree": lambda: t2c.Squared(
        t2c.random_circuit(t2c.trees.quad(28, 28), units=4, num_states=2)
    ),
    "monotone tucker": lambda: t2c.Monotone(
        t2c.random_circuit(
            t2c.trees.random(784), units=3, num_states=2, layer="tucker", monotone=True
        )
    ),
}


@pytest.mark.parametrize("start", STARTS.values(), ids=STARTS)
def test_gradients_do_not_vanish_on_784_variables(start):
    losses = train(start(), torch.zeros(4, 784), steps=100, rate=0.01)
    assert losses[0] == pytest.approx(784 * math.log(2), rel=0.1)
    assert losses[-1] < 5


def test_a_monotone_model_stays_monotone_and_keeps_its_zeros():
    model = t2c.Monotone(t2c.Circuit(Sum([[0.1, 1, 0]], Table(0, [[1, 0, 1], [0.1, 1, 1]]))))
    train(model, [[1]], steps=3, rate=0.5)
    assert next(model.parameters()).min() < 0
    assert model.circuit.is_monotone
    assert_near(model.log_prob([[0], [1]]).exp().sum(), 1.0)
    cp = t2c.to_cp(model)
    assert cp.weights[2] == cp.factors[0][0, 1] == 0
    assert_near(cp.dense(), model.mass([[0], [1]]).detach())


def test_a_gaussian_mixture_is_normalised():
    model = t2c.Monotone(t2c.Circuit(Sum([[1, 3]], Gaussian(0, [-1, 2], [1, 0.5]))))
    expected = (math.exp(-0.5) + 6 * math.exp(-8)) / (4 * math.sqrt(2 * math.pi))
    assert_near(model.log_prob([0]).exp(), expected)
    first, *_, last = train(model, [[-1.0], [-0.5]], steps=20, rate=0.05)
    assert last < first - 1


def test_the_scale_is_in_z_but_not_in_probabilities():
    cores, x = [core.abs() for core in random_cores([2, 3], 2)], all_rows([2, 3])
    for kind, power in ((t2c.BornMachine, 2), (t2c.Monotone, 1)):
        plain, scaled = (kind(t2c.TensorTrain(cores, log_scale=s)) for s in (0, 1e9))
        assert torch.equal(plain.log_prob(x), scaled.log_prob(x))
        assert_near(scaled.log_partition(), plain.log_partition().detach() + power * 1e9)


def test_the_global_seed_repeats_samples_when_there_is_no_generator(route):
    model, draws = t2c.Squared(t2c.TensorTrain.random([3] * 9, 2)), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        draws.append(model.sample(torch.Size([4, 5])))
    assert torch.equal(draws[0], draws[1]) and not torch.equal(draws[0], draws[2])


def test_bad_models_are_named():
    signed, positive = t2c.MPS([[1, -2]]), t2c.MPS([[1, 2]])
    for make, error, message in [
        (lambda: t2c.Monotone(signed), ValueError, "is -2. Use `Squared`"),
        (lambda: t2c.Monotone(t2c.MPS([[1j]])), ValueError, "complex128"),
        (lambda: t2c.Monotone(t2c.Circuit(Table(0, [[1, 1]]))), ValueError, "one output"),
        (lambda: t2c.Monotone(t2c.Squared(positive)), TypeError, "another distribution"),
        (lambda: t2c.Squared(signed).sample(-1), ValueError, "at least 0"),
        (lambda: t2c.Squared(signed).sample(generator=7), TypeError, "torch.Generator"),
        (lambda: t2c.Squared(signed).sample(1.5), TypeError, "integer"),
        (lambda: t2c.Squared(signed).sample(10**12), t2c.TooLargeError, "several calls"),
    ]:
        with pytest.raises(error, match=message):
            make()
