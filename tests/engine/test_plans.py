"""Plans are folded, factored and bounded in memory."""

import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import tn2circ as t2c
from tests.reference import DTYPES, assert_near, naive_train, random_cores, wide
from tn2circ.engine import passes, schedule
from tn2circ.engine.chain import kernels
from tn2circ.engine.plan import Plan
from tn2circ.layers import Hadamard, Sum
from tn2circ.leaves import Table


def plan_of(circuit):
    return Plan(circuit.expression.build(frozenset()), circuit.snapshot())


def test_a_balanced_tree_takes_steps_by_depth_not_by_node():
    circuit = t2c.random_circuit(t2c.trees.balanced(1024), units=3, num_states=2)
    assert len(plan_of(circuit).steps) < 30
    assert len(plan_of(t2c.integrate(t2c.square(circuit))).steps) < 40


def test_squaring_a_layer_costs_the_cube_of_its_width():
    small, large = (
        plan_of(t2c.integrate(t2c.square(c))).num_operations[0]
        for c in (t2c.random_circuit(t2c.trees.quad(4, 4), units=k, num_states=2) for k in (32, 64))
    )
    assert large <= 8 * small


@pytest.mark.parametrize("tree", [t2c.trees.quad(4, 4), t2c.trees.balanced(9), t2c.trees.chain(5)])
@pytest.mark.parametrize("units", [3, 32, 100])
def test_a_squared_layer_holds_only_the_square_of_its_width(tree, units):
    circuit = t2c.random_circuit(tree, units=units, num_states=2)
    steps = plan_of(t2c.integrate(t2c.square(circuit))).steps
    assert max(step.num_units for step in steps) == units**2


def test_an_observed_square_costs_what_its_circuit_does():
    circuit = t2c.random_circuit(t2c.trees.quad(4, 4), units=16, num_states=2)
    assert plan_of(t2c.square(circuit)).num_operations[1] <= plan_of(circuit).num_operations[1] + 1


@pytest.mark.parametrize("route", ["plan", "kernels"], indirect=True)
def test_a_squared_core_is_never_written_out(route):
    cores = random_cores([2] * 16, 128)
    mass = naive_train(cores).square()
    model, x = t2c.Squared(t2c.TensorTrain(cores)), torch.zeros(4, 16)
    x[:, [3, 11]] = torch.tensor([[0.0, 0], [0, 1], [1, 0], [1, 1]])
    others = sorted(set(range(16)) - {3, 11})
    with t2c.memory_limit(32 * 2**20):  # one explicit squared core takes 4 GiB
        assert_near(model.log_partition().exp(), mass.sum())
        assert_near(t2c.integrate(model.mass, others)(x), mass.sum(others).flatten())


def test_a_batch_is_split_to_fit_the_limit(route):
    model = t2c.Squared(t2c.random_circuit(t2c.trees.chain(6), units=4, num_states=3).double())
    x, (weights,) = model.sample(300), model.parameters()
    results = []
    for limit in (2**30, 2**14):
        with t2c.memory_limit(limit):
            log_probs = model.log_prob(x)
        results.append(torch.cat([log_probs, *torch.autograd.grad(log_probs.sum(), weights)]))
    assert_near(results[1], results[0].detach())


def test_work_that_cannot_fit_is_refused_before_it_starts():
    circuit = t2c.random_circuit(t2c.trees.balanced(4), units=300, num_states=2)
    fourth_power = t2c.square(t2c.square(circuit))
    with pytest.raises(
        t2c.TooLargeError, match=r"GiB, but the memory limit is 4 GiB.*memory_limit"
    ):
        t2c.integrate(fourth_power)()


def test_posteriors_of_many_states_need_no_table_of_unit_pairs():
    model = t2c.Squared(t2c.random_circuit(t2c.trees.balanced(16), units=32, num_states=256))
    with t2c.memory_limit(2**23):  # such tables would take 16 MiB
        assert_near(model.marginals().sum(1), torch.ones(16), torch.float32)


def operations(model, observed):
    return model.plan(10_000, observed).operations / 10_000


@pytest.mark.parametrize("route", ["plan"], indirect=True)
def test_either_missing_end_of_a_chain_costs_only_a_vector(route):
    model, sites = t2c.Squared(t2c.TensorTrain.random([2] * 40, 32)), torch.arange(40)
    for observed in (sites < 20, sites >= 20):
        assert operations(model, observed) < operations(model, None)
    assert operations(model, torch.rand(5, 40) < 0.5) > 20 * operations(model, None)


def test_a_missing_patch_of_an_image_costs_no_matrix_per_layer():
    model = t2c.Squared(t2c.random_circuit(t2c.trees.quad(8, 8), units=32, num_states=2))
    observed = torch.ones(8, 8, dtype=torch.bool)
    observed[2:4, 4:6] = False
    assert operations(model, observed.flatten()) < 1.1 * operations(model, None)


def test_a_plan_prints_its_contractions_and_follows_the_budget():
    model = t2c.Squared(t2c.random_circuit(t2c.trees.balanced(8), units=16, num_states=3))
    plan = model.plan(100_000)
    assert "a,ab->b a=16 b=16" in str(plan) and "multiply-adds, peak memory" in str(plan)
    assert plan.operations == 100_000 * (8 * 16 + 7 * 16 + 6 * 256 + 16)
    with t2c.memory_budget(2**20):
        small = model.plan(100_000)
    assert small.peak_memory <= 2**20 < plan.peak_memory and small.chunk_size < plan.chunk_size
    assert "chain kernels" in str(t2c.Squared(t2c.TensorTrain.random([2] * 99, 4)).plan(1))


class PeakMemory(TorchDispatchMode):
    """The most bytes that the results of torch's operations have held at once."""

    peak = live = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if torch.is_tensor(result) and not (func.is_view or func._schema.is_mutable):
            self.add(size := result.untyped_storage().nbytes())
            weakref.finalize(result.untyped_storage(), self.add, -size)
        return result

    def add(self, size):
        self.live += size
        self.peak = max(self.peak, self.live)


def test_z_of_a_wide_tree_holds_a_block_and_not_a_level(monkeypatch):
    monkeypatch.setattr(schedule, "_BLOCK_SIZE", 2**18)
    model = t2c.Squared(t2c.random_circuit(t2c.trees.quad(10, 10), units=270, num_states=2))
    model.circuit.snapshot()
    with t2c.memory_budget(2**24), PeakMemory() as memory:  # a level's Gram matrices take 56 MiB
        assert model.log_partition().isfinite()
    assert 2**20 < memory.peak < 2**24


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("units", [1, 19, 70])
def test_the_kernel_for_tables_gives_their_gram_matrices(units, dtype):
    tables = torch.randn(3, 37, units, dtype=dtype)
    assert_near(kernels().table_grams(tables), wide(tables).mT @ wide(tables).conj())


def test_a_large_z_that_cancels_gets_its_gradient_in_double_precision(monkeypatch):
    monkeypatch.setattr(passes, "_SMALL_STEP", 0)
    table = 1 + 1e-3 * torch.randn(5, 2)
    layer = Hadamard(Sum(torch.tensor([[1.0, -1]]), Table(0, table)), Table(1, torch.rand(3, 1)))
    single, twin = (t2c.Squared(t2c.Circuit(Sum(torch.ones(1, 1), layer))) for _ in "ab")
    with t2c.memory_budget(1):
        single.log_partition().backward()
    twin.double().log_partition().backward()
    torch.testing.assert_close(
        *(model.circuit.store.weights.grad.float() for model in (single, twin)), rtol=1e-3, atol=0
    )


def test_a_gradient_does_not_depend_on_what_the_forward_pass_kept(monkeypatch):
    monkeypatch.setattr(schedule, "_BLOCK_SIZE", 2**12)
    model = t2c.Squared(t2c.random_circuit(t2c.trees.quad(6, 6), units=4, num_states=5))
    x, weights = torch.randint(5, (40, 36)), model.circuit.store.weights
    loss = model.log_prob(x).sum()
    kept, again = (torch.autograd.grad(loss, weights, retain_graph=True)[0] for _ in "ab")
    (cached,) = torch.autograd.grad(model.log_prob(x).sum(), weights)
    assert torch.equal(kept, again) and torch.equal(kept, cached)
