"""Every public function, as a call on a model of n variables."""

import functools

import torch

import tn2circ as t2c
from tests.deterministic import markov_cores
from tests.reference import random_cores
from tn2circ import physics, queries

DOUBLE = torch.float64


def train(n, dtype=torch.complex128):
    ranks = [2 + k % 3 + k // 3 for k in range(n - 1)]  # hardly two cores have one shape
    return t2c.Squared(t2c.TensorTrain(random_cores([2] * n, ranks, dtype)))


def random_model(tree, kind, n, **options):
    options = {"units": 2, "dtype": DOUBLE, "monotone": kind is t2c.Monotone, **options}
    return kind(t2c.random_circuit(tree(n), **options))


def markov(n):
    matrices = [torch.rand(2 if k else 1, 2, dtype=DOUBLE) + 0.1 for k in range(n)]
    return t2c.Monotone(t2c.TensorTrain(markov_cores(matrices)))


def psd(n):
    root = torch.randn(3, 3, dtype=DOUBLE)
    return t2c.Squared(t2c.PSDModel(root @ root.T, torch.rand(3, n, dtype=DOUBLE)))


def purified(n):
    cores = random_cores([4] * n, 2)
    return t2c.Squared(t2c.PurifiedTrain([core.unflatten(1, (2, 2)) for core in cores]))


balanced = functools.partial(random_model, t2c.trees.balanced)
chain = functools.partial(random_model, t2c.trees.chain)
DISCRETE = {
    "train": train,
    "tree": functools.partial(balanced, t2c.Squared, num_states=2),
    "hmm": lambda n: t2c.random_hmm(n, units=2, num_states=2, dtype=DOUBLE),
    "binomial": functools.partial(chain, t2c.Monotone, leaf="binomial", num_states=2),
    "purified": purified,
    "mixture": lambda n: t2c.Mixture([train(n, DOUBLE), markov(n)]),
    "constrained": lambda n: train(n).constrain(
        t2c.logic.from_cnf([[1, -2]], n, tree=t2c.trees.chain(n))
    ),
}
CONTINUOUS = {
    "psd": psd,
    "gaussian": functools.partial(chain, t2c.Monotone, leaf="gaussian"),
    **{
        leaf: functools.partial(chain, t2c.Squared, leaf=leaf, num_states=4)
        for leaf in ("spline", "fourier", "polynomial")
    },
}
MODELS = {**DISCRETE, **CONTINUOUS, "markov": markov}


def rows(p):
    """Return rows that every model allows. They are on the CPU, whatever the model is on."""
    return (
        (torch.arange(3 * len(p.circuit.scope)).view(3, -1) % 5 > 0)
        .long()
        .index_fill(1, torch.tensor(1), 0)
    )


def mask(p):
    return torch.arange(rows(p).numel()).view(3, -1) % 7 % 2 == 0


def seeded():
    return torch.Generator().manual_seed(1)


def with_gradients(p, values):
    parameters = [parameter for parameter in p.parameters() if parameter.requires_grad]
    return values, *torch.autograd.grad(values.real.sum(), parameters, materialize_grads=True)


def dense(network):
    return network.dense()


def fitted(p, **options):
    t2c.fit(p, rows(p).repeat(2, 1), rows(p), epochs=2, progress=False, **options)
    return p.log_prob(rows(p))


def bases(p):
    return torch.arange(rows(p).numel()).view(3, -1) % 3


def mpo(p):
    return [torch.tensor([[1.0, 2], [2, -1]]).view(1, 2, 2, 1)] * len(p.circuit.scope)


QUERIES = {
    "gradient": lambda p: with_gradients(p, p.log_prob(rows(p))),
    "masked gradient": lambda p: with_gradients(p, p.log_prob(rows(p), mask(p))),
    "moments": lambda p: p.moments(rows(p), mask(p)),
    "box": lambda p: p.log_box_prob(-0.5, 0.7),
    "sample": lambda p: p.sample(3, generator=seeded(), return_log_prob=True),
    "conditional sample": lambda p: p.sample(2, rows(p), mask(p), generator=seeded()),
}
OTHERS = {
    "train": {
        "marginal": lambda p: p.marginal([2, 0], rows(p), mask(p)),
        "mode": lambda p: p.mode(),
        "slog": lambda p: p.circuit.slog(rows(p)),
        "to_tensor_train": lambda p: dense(t2c.to_tensor_train(p)),
        "to_tensor_ring": lambda p: dense(t2c.to_tensor_ring(p)),
        "to_network": lambda p: t2c.to_circuit(t2c.to_network(p))(rows(p)),
        "to_circuit": lambda p: t2c.to_circuit(t2c.to_tensor_train(p))(rows(p)),
        "canonicalize": lambda p: dense(t2c.to_tensor_train(p).canonicalize(1)),
        "compress": lambda p: dense(t2c.to_tensor_train(p).compress(2)),
        "from_dense": lambda p: dense(t2c.TensorTrain.from_dense(dense(t2c.to_tensor_train(p)))),
        "expectation": lambda p: with_gradients(p, physics.expectation(p, {0: "Z", 2: "Y"})),
        "energy": lambda p: with_gradients(p, physics.energy(p, mpo(p))),
        "local_expectations": lambda p: physics.local_expectations(p, "X"),
        "correlations": lambda p: physics.correlations(p, "Z", connected=True),
        "reduced_density_matrix": lambda p: physics.reduced_density_matrix(p, [2, 1]),
        "purity": lambda p: physics.purity(p, [0, 2]),
        "entanglement_entropy": lambda p: with_gradients(p, physics.entanglement_entropy(p)),
        "overlap": lambda p: physics.overlap(p, p),
        "fidelity": lambda p: physics.fidelity(p, p),
        "log_likelihood": lambda p: physics.log_likelihood(p, bases(p), rows(p)),
        "measure": lambda p: physics.measure(p, bases(p), generator=seeded()),
        "renyi_entropy": lambda p: queries.renyi_entropy(p, 2),
        "cauchy_schwarz": lambda p: 1 + queries.cauchy_schwarz(p, p),
        "estimate": lambda p: queries.estimate(p, lambda x: x.sum(1), 5, generator=seeded()),
        "adam": fitted,
        "sweep": lambda p: fitted(p, method="sweep", max_rank=2),
    },
    "tree": {
        "to_tensor_train": lambda p: dense(t2c.to_tensor_train(p)),
        "truncation": lambda p: dense(t2c.to_tensor_train(p, max_rank=2)),
        "to_tucker": lambda p: dense(t2c.to_tucker(p)),
        "to_cp": lambda p: dense(t2c.to_cp(p)),
        "compress": lambda p: t2c.compress(p.circuit, max_rank=1)(rows(p)),
        "energy": lambda p: physics.energy(p, mpo(p)),
    },
    "markov": {
        "mode": lambda p: p.mode(rows(p), mask(p)),
        "entropy": lambda p: with_gradients(p, queries.entropy(p)),
        "kl_divergence": lambda p: 1 + queries.kl_divergence(p, p),
        "mutual_information": lambda p: queries.mutual_information(p, [0], [1]),
        "power": lambda p: t2c.power(p.circuit, 0.3)(rows(p)),
        "log": lambda p: t2c.log(p.circuit)(rows(p)),
    },
    "purified": {"to_purified_train": lambda p: t2c.to_purified_train(p).cores},
    "psd": {"to_psd": lambda p: t2c.to_psd(p).matrix},
    "hmm": {"em": lambda p: fitted(p, method="em")},
    "gaussian": {"em": lambda p: fitted(p, method="em")},
}
JOBS = {
    **{f"{m}: {name}": call for m in (*DISCRETE, *CONTINUOUS) for name, call in QUERIES.items()},
    **{f"{m}: {name}": call for m, calls in OTHERS.items() for name, call in calls.items()},
}
