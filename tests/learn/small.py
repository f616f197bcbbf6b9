"""Small models and data that the tests of learning share."""

import torch

import tn2circ as t2c
from tests.reference import all_rows, naive_train, random_cores

SHAPE = (2, 3, 2, 4)


def rows(count, seed=0):
    """Return draws of one fixed, far from uniform distribution."""
    with torch.random.fork_rng():
        torch.manual_seed(7)
        masses = naive_train(random_cores(SHAPE, (2, 2, 2))).square().flatten()
    # Not by `sample`, whose stream may change: a real model's local optimum depends on the rows.
    generator = torch.Generator().manual_seed(seed)
    return all_rows(SHAPE)[masses.multinomial(count, replacement=True, generator=generator)]


def model(method="adam", seed=0, dtype=torch.float64):
    generator = torch.Generator().manual_seed(seed)
    if method != "em":
        return t2c.Squared(t2c.TensorTrain.random(SHAPE, 3, dtype=dtype, generator=generator))
    options = {"num_states": SHAPE, "monotone": True, "dtype": dtype, "generator": generator}
    return t2c.Monotone(t2c.random_circuit(((0, 1), (2, 3)), units=3, **options))


def table(p):
    return p.marginal(range(len(SHAPE))).detach()


def nll(p, x, **options):
    return -p.log_prob(x, **options).mean().item()


def entropy(x):
    shares = x.unique(dim=0, return_counts=True)[1].double() / len(x)
    return -shares.xlogy(shares).sum().item()
