"""Observables and entropies of a train in float64, beside quimb. Neither side keeps values."""

import numpy as np
import opt_einsum
import torch

import tn2circ as t2c
from tests.benchmarks.jobs import Contest, job
from tests.physics.dense import heisenberg
from tests.reference import random_cores
from tn2circ import physics


def states(sites, rank):
    """Return a function that gives our state with all its caches void, and quimb's state."""
    import quimb.tensor as qtn

    cores = random_cores([2] * sites, rank)
    circuit = t2c.to_circuit(t2c.TensorTrain(cores)).requires_grad_(False)

    def fresh():
        circuit.store.weights[: 2 * rank] *= -1  # the first core, which changes no observable
        return circuit

    arrays = [cores[0][0], *cores[1:-1], cores[-1][..., 0]]
    return fresh, qtn.MatrixProductState([array.numpy() for array in arrays], shape="lpr")


def zipper(*rows):
    """Return a function that contracts chains site by site, which beats quimb's own choice."""
    import quimb.tensor as qtn

    tensors = [row[site] for site in range(rows[0].L) for row in rows]
    steps = [(0, 1), *((len(tensors) + k - 2, k) for k in range(2, len(tensors)))]
    network, path = qtn.TensorNetwork(tensors), opt_einsum.paths.ssa_to_linear(steps)
    return lambda: network.contract(all, optimize=path)


def agree(ours, theirs):
    torch.testing.assert_close(
        ours, torch.as_tensor(theirs, dtype=ours.dtype), rtol=1e-9, atol=1e-11
    )


def energy(data, *, rank, sites=100):
    import quimb.tensor as qtn

    (fresh, ket), mpo = states(sites, rank), heisenberg(sites)
    operator = qtn.MatrixProductOperator([core.numpy() for core in mpo], shape="ludr")
    bra = ket.H.mangle_inner_()
    norm = zipper(ket, bra)
    numerator = zipper(ket.reindex_sites(operator.lower_ind_id), operator, bra)
    return Contest(lambda: physics.energy(fresh(), mpo), lambda: numerator() / norm(), agree)


def correlations(data, *, rank, sites=100):
    """quimb's own calls take O(n^3) for all pairs, so this is an O(n^2) sweep over its tensors."""
    import quimb.tensor as qtn

    (fresh, ket), z = states(sites, rank), physics.pauli("Z", dtype=torch.float64)
    bra = ket.H.mangle_inner_()

    def baseline():
        marked = [ket[k].gate(z.numpy(), ket.site_ind(k)) for k in range(sites)]
        rights = [qtn.Tensor()]
        for k in reversed(range(1, sites)):
            rights.insert(0, rights[0] @ ket[k] @ bra[k])
        ends = {k: rights[k] @ marked[k] @ bra[k] for k in range(1, sites)}
        table, left = np.zeros((sites, sites)), qtn.Tensor()
        for i in range(sites - 1):
            message, row = left @ marked[i] @ bra[i], []
            for j in range(i + 1, sites):
                row.append(message @ ends[j])
                message = message @ ket[j] @ bra[j]
            table[i, i + 1 :], left = row, left @ ket[i] @ bra[i]
        return (table + table.T) / float(left @ ket[-1] @ bra[-1]) + np.eye(sites)

    return Contest(lambda: physics.correlations(fresh(), z), baseline, agree)


def local_expectations(data, *, rank, sites=100):
    (fresh, ket), z = states(sites, rank), physics.pauli("Z", dtype=torch.float64)
    terms = {(k,): z.numpy() for k in range(sites)}

    def baseline():
        values = ket.compute_local_expectation(terms, method="canonical", return_all=True)
        return np.array([values[where] for where in terms])

    return Contest(lambda: physics.local_expectations(fresh(), z), baseline, agree)


def entropies(data, *, rank, sites=100):
    fresh, ket = states(sites, rank)
    ket = ket / ket.norm()

    def baseline():
        own, info = ket.copy(), {}  # it moves its centre from one cut to the next
        return np.log(2) * np.array([own.entropy(cut, info=info) for cut in range(1, sites)])

    return Contest(lambda: physics.entanglement_entropy(fresh()), baseline, agree)


JOBS = [
    job("all local expectations, 100 sites, rank 32, beside quimb", 2, local_expectations, rank=32),
    job("entropies at all cuts, 100 sites, rank 32, beside quimb", 2, entropies, rank=32),
    job("energy, 100 sites, rank 32, beside quimb", 2, energy, rank=32),
    job("energy, 100 sites, rank 256, beside quimb", 1, energy, rank=256),
    job("all-pairs correlations, 100 sites, rank 32, beside quimb", 2, correlations, rank=32),
    job("all-pairs correlations, 100 sites, rank 128, beside quimb", 1, correlations, rank=128),
]
