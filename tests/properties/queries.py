"""A call of every public function that computes with a model, as a module of its parameters."""

import math

import torch
from torch import nn

import tn2circ as t2c
from tests.reference import all_rows, random_cores
from tn2circ import logic, physics, queries

SHAPE = (2, 3, 2, 2)
ROWS = all_rows(SHAPE)[::5]
HOLES = torch.tensor([[0, math.nan, 1, 1], [math.nan, 2, 0, math.nan]])


def train(shape=SHAPE, dtype=torch.float64):
    return t2c.Squared(t2c.TensorTrain(random_cores(shape, 2, dtype)))


def tree(leaf="table", **options):
    options = {"units": 2, "num_states": SHAPE, "dtype": torch.float64} | options
    return t2c.Squared(t2c.random_circuit(((0, 2), (1, 3)), leaf=leaf, **options))


def markov(length=13):  # with more joint states than a query would enumerate
    initial, transitions = 0.5 + torch.rand(2).double(), 0.5 + torch.rand(2, 2).double()
    return t2c.hmm(initial, transitions, torch.eye(2), length)


MODELS = {
    "train": train,
    "long": lambda: train([2] * 66),
    "qubits": lambda: train([2] * 4, torch.complex128),
    "tree": tree,
    "curves": lambda: tree(["gaussian", "spline", "fourier", "binomial"]),
    "mixture": lambda: t2c.Mixture([train(), tree()], [1, 2]),
    "markov": markov,
    "line": lambda: t2c.Circuit(t2c.leaves.Table(0, torch.rand(2, 1).double())),
    "rule": lambda: logic.cardinality(4, 2),
}
ZEROS = [0] * 13


def operator(w):
    return w[:4].view(2, 2)


# A name, its kind of model, and a function of two such models and some positive numbers.
DIFFERENTIABLE = {
    "call": ("train", lambda p, q, w: p.circuit(ROWS)),
    "slog": ("qubits", lambda p, q, w: sum(p.circuit.slog([0, 1, 1, 0]))),
    "operators": ("tree", lambda p, q, w: t2c.integrate(t2c.multiply(p.mass, q.circuit))()),
    "add": ("train", lambda p, q, w: t2c.add(p.circuit, t2c.conjugate(q.circuit))(ROWS)),
    "power": ("markov", lambda p, q, w: t2c.power(p.circuit, 0.5)(ZEROS)),
    "quotient": ("markov", lambda p, q, w: t2c.quotient(p.circuit, q.circuit)(ZEROS)),
    "log": ("markov", lambda p, q, w: t2c.log(p.circuit)(ZEROS)),
    "exp": ("line", lambda p, q, w: t2c.exp(p)([1])),
    "log_partition": ("tree", lambda p, q, w: p.log_partition()),
    "log_prob": ("tree", lambda p, q, w: p.log_prob(ROWS)),
    "log_prob of a long chain": ("long", lambda p, q, w: p.log_prob([[0, 1] * 33, [1] * 66])),
    "log_prob with holes": ("long", lambda p, q, w: p.log_prob([0, math.nan] * 33)),
    "log_prob by x": ("curves", lambda p, q, w: p.log_prob(w[:4] * (torch.arange(4) < 3) / 2)),
    "log_prob of a mixture": ("mixture", lambda p, q, w: p.log_prob(HOLES) + p.weights),
    "constrain": ("train", lambda p, q, w: p.constrain(q.mass).log_prob(ROWS)),
    "log_evidence": ("train", lambda p, q, w: p.log_evidence(HOLES, weights=w[:12].view(4, 3))),
    "log_box_prob": ("curves", lambda p, q, w: p.log_box_prob(-1, w[:4] / 2)),
    "marginal": ("train", lambda p, q, w: p.marginal([1, 0], HOLES)),
    "most_probable": ("train", lambda p, q, w: p.most_probable(2)[1]),
    "sample": ("train", lambda p, q, w: draw(p, return_log_prob=True)[1]),
    "count": ("rule", lambda p, q, w: logic.count(p, w[:8].view(4, 2))),
    "entropy": ("markov", lambda p, q, w: queries.entropy(p)),
    "entropy of a table": ("train", lambda p, q, w: queries.entropy(p)),
    "renyi_entropy": ("markov", lambda p, q, w: queries.renyi_entropy(p, 2)),
    "cross_entropy": ("markov", lambda p, q, w: queries.cross_entropy(p, q)),
    "kl_divergence": ("markov", lambda p, q, w: queries.kl_divergence(p, q)),
    "renyi_divergence": ("markov", lambda p, q, w: queries.renyi_divergence(p, q, 0.5)),
    "itakura_saito": ("markov", lambda p, q, w: queries.itakura_saito(p, q, log=True)),
    "mutual_information": ("train", lambda p, q, w: queries.mutual_information(p, 0, 1)),
    "cauchy_schwarz": ("train", lambda p, q, w: queries.cauchy_schwarz(p, q)),
    "squared_loss": ("train", lambda p, q, w: queries.squared_loss(p, q)),
    "expectation": ("qubits", lambda p, q, w: physics.expectation(p, {0: operator(w), 2: "Y"})),
    "local_expectations": ("qubits", lambda p, q, w: physics.local_expectations(p, operator(w))),
    "correlations": ("qubits", lambda p, q, w: physics.correlations(p, operator(w), "X")),
    "energy": ("qubits", lambda p, q, w: physics.energy(p, list(w.view(4, 1, 2, 2, 1)))),
    "reduced_density_matrix": ("tree", lambda p, q, w: physics.reduced_density_matrix(p, [2, 1])),
    "purity": ("qubits", lambda p, q, w: physics.purity(p, [0, 2])),
    "entanglement_spectrum": ("qubits", lambda p, q, w: physics.entanglement_spectrum(p, 2)),
    "entanglement_entropy": ("train", lambda p, q, w: physics.entanglement_entropy(p)),
    "overlap": ("qubits", lambda p, q, w: sum(physics.overlap(p, q))),
    "fidelity": ("qubits", lambda p, q, w: physics.fidelity(p, q)),
    "log_likelihood": ("qubits", lambda p, q, w: physics.log_likelihood(p, "XYZX", [0, 1, 0, 0])),
}
QUERIES = DIFFERENTIABLE | {
    "marginals": ("long", lambda p, q, w: p.marginals([0, math.nan] * 33)),
    "moments": ("curves", lambda p, q, w: torch.stack(p.moments())),
    "mode": ("markov", lambda p, q, w: p.mode()),
    "samples of a long chain": ("long", lambda p, q, w: draw(p)),
    "samples of a tree": ("tree", lambda p, q, w: draw(p)),
    "samples under evidence": ("mixture", lambda p, q, w: draw(p, HOLES)),
    "continuous samples": ("curves", lambda p, q, w: draw(p)),
    "monotone samples": ("markov", lambda p, q, w: draw(p)),
    "measure": ("qubits", lambda p, q, w: physics.measure(p, ["XYZX"] * 9, generator=seeded())),
    "estimate": ("train", lambda p, q, w: estimate(p)),
    "to_tensor_train": ("tree", lambda p, q, w: t2c.to_tensor_train(p).dense()),
}


def seeded():
    return torch.Generator().manual_seed(0)


def draw(model, *evidence, **options):
    return model.sample(9, *evidence, generator=seeded(), **options)


def estimate(model):
    return queries.estimate(model, lambda x: x[:, 1], 50, generator=seeded())[0]


class Query(nn.Module):
    """It gives one real number, in which every entry of the result counts."""

    def __init__(self, name):
        super().__init__()
        torch.manual_seed(0)
        self.name, make = name, MODELS[QUERIES[name][0]]
        self.p, self.q, self.w = make(), make(), nn.Parameter(0.5 + torch.rand(16).double())

    def forward(self):
        result = QUERIES[self.name][1](self.p, self.q, self.w).flatten()
        numbers = result.real + 2 * result.imag if result.is_complex() else result.double()
        return numbers @ torch.arange(1, len(numbers) + 1).double().cos()

    def with_gradients(self):
        value, trained = self(), [p for p in self.parameters() if p.requires_grad]
        if not value.requires_grad:
            return [value]
        return [value.detach(), *torch.autograd.grad(value, trained, materialize_grads=True)]
