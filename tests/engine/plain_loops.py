"""A chain's log probabilities and gradients, against the baseline's loops in double precision."""

import torch

import tn2circ as t2c
from tests.benchmarks import baselines
from tests.reference import assert_near, wide


def gradient_cores(model):
    """Return a chain's gradient as cores, with 0 for entries that are rightly infinite."""
    (weights,) = model.parameters()
    assert not weights.grad.real.isnan().any()
    weights.data = torch.where(weights.grad.isfinite(), weights.grad, 0)
    return [core.cpu() for core in t2c.to_tensor_train(model).cores]


def check(cores, num_rows, device="cpu", is_sampled=False):
    model, dtype = t2c.Squared(t2c.TensorTrain(cores)).to(device), cores[0].dtype
    x = torch.stack([torch.randint(core.shape[1], (num_rows,)) for core in cores], 1)
    x, weights = model.sample(num_rows) if is_sampled else x, torch.linspace(1, -0.3, num_rows)
    log_probs = model.log_prob(x)
    log_probs.backward(weights.to(log_probs))
    cores = [wide(core).detach().requires_grad_() for core in cores]
    expected = 2 * baselines.log_amplitude(cores, x) - baselines.log_partition(cores)
    expected.backward(weights.double())
    assert (log_probs.dtype, log_probs.device) == (dtype.to_real(), model.circuit.device)
    assert_near(log_probs.cpu(), expected.detach(), dtype)
    found = torch.cat([core.flatten() for core in gradient_cores(model)])
    assert_near(found, torch.cat([core.grad.flatten() for core in cores]), dtype)
