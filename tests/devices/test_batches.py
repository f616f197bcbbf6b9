"""Batches beyond the memory budget, and data on another device than the model's."""

import copy
import gc
import math

import pytest
import torch

import tn2circ as t2c
from tests.devices import jobs
from tests.engine.test_plans import PeakMemory
from tests.reference import assert_near

QUERIES = {
    "log_prob": lambda p, x, *_: p.log_prob(x),
    "given": lambda p, x, seen, weights: p.log_prob(x, seen, given=seen & seen[0], weights=weights),
    "log_evidence": lambda p, x, seen, weights: p.log_evidence(x[0, 0], seen, weights=weights),
    "marginal": lambda p, x, seen, _: p.marginal([2, 0], x, seen),
    "marginals": lambda p, x, seen, _: p.marginals(x, seen),
    "moments": lambda p, x, seen, _: p.moments(x, seen)[1],
    "box": lambda p, x, seen, _: p.log_box_prob(x - 0.5, 3, x, seen),
    "circuit": lambda p, x, *_: p.circuit(x),
}


@pytest.mark.parametrize("name", QUERIES)
def test_parts_give_what_the_whole_gives(name):
    model, x = jobs.train(4), torch.randint(2, (3, 5, 4)).double()
    arguments = x, torch.rand(5, 4) < 0.5, torch.rand(3, 1, 4, 2).double().requires_grad_()
    whole = QUERIES[name](model, *arguments)
    with t2c.memory_budget(1200):
        parts = QUERIES[name](model, *arguments)
    assert_near(parts, whole.detach())
    inputs = [*model.parameters(), arguments[2]]
    if whole.requires_grad:
        found = [
            torch.autograd.grad(v.real.square().sum(), inputs, materialize_grads=True)
            for v in (parts, whole)
        ]
        for actual, expected in zip(*found, strict=True):
            assert_near(actual, expected)


def test_an_error_in_a_part_names_the_row_of_the_whole():
    model, x = jobs.train(4), torch.zeros(3, 5, 4)
    weights = torch.ones(3, 5, 4, 2)
    weights[2, 1, 0] = 0
    with t2c.memory_budget(1200):
        with pytest.raises(ValueError, match=r"row \(2, 1\) has probability 0"):
            model.marginals(x, weights=weights)
        x[2, 3, 1] = 7
        with pytest.raises(ValueError, match="row 13 of x, variable 1 is 7"):
            model.log_prob(x.flatten(0, 1))


def test_a_result_beyond_the_limit_is_refused_before_any_part():
    x = torch.full((4,), math.nan).expand(10**10, 4)
    with pytest.raises(t2c.TooLargeError, match="fewer rows"):
        jobs.train(4).marginals(x)


def test_a_batch_on_the_host_is_not_kept_on_the_device(gpu):
    def bytes_of_rows():
        found = [t for t in gc.get_objects() if issubclass(type(t), torch.Tensor)]
        return sum(t.nbytes for t in found if t.shape[1:] == (7,) and t.device == gpu)

    twin, x = jobs.DISCRETE["tree"](7), torch.randint(2, (900, 7))
    model = copy.deepcopy(twin).to(gpu)
    with t2c.memory_budget(2**16):
        log_probs = model.log_prob(x)
    gc.collect()
    assert log_probs.device == gpu and bytes_of_rows() < len(x)
    found = jobs.with_gradients(model, log_probs), jobs.with_gradients(twin, twin.log_prob(x))
    for actual, expected in zip(*found, strict=True):
        assert_near(actual, expected.detach())


def test_data_follows_the_model_in_both_directions(gpu):
    model = jobs.train(4)
    x, observed = jobs.rows(model), jobs.mask(model)
    expected = model.log_prob(x, observed).detach()
    assert torch.equal(model.log_prob(x.to(gpu), observed.to(gpu)), expected)
    for evidence in ((x.to(gpu), observed), (x.numpy(), observed.to(gpu))):
        log_probs = model.to(gpu).log_prob(*evidence)
        assert log_probs.device == gpu
        assert_near(log_probs, expected)


PAIRS = {
    "constrain": lambda p, q: p.constrain(q.mass).log_prob([0, 1, 1, 0]),
    "multiply": lambda p, q: t2c.multiply(p.circuit, q.circuit)([0, 1, 1, 0]),
}


@pytest.mark.parametrize("moved", [0, 1])
@pytest.mark.parametrize("name", PAIRS)
def test_an_operand_on_the_cpu_joins_one_on_the_gpu(name, moved, gpu):
    pair = torch.nn.ModuleList([jobs.markov(4), jobs.markov(4)])
    expected = jobs.with_gradients(pair, PAIRS[name](*pair))
    pair[moved].to(gpu)
    found = jobs.with_gradients(pair, PAIRS[name](*pair))
    assert found[0].device == gpu and pair[1 - moved].circuit.device.type == "cpu"
    for actual, wanted in zip(found, expected, strict=True):
        assert_near(actual, wanted.detach())


@pytest.mark.parametrize(
    "query",
    [
        lambda p, q: t2c.Mixture([p, q]),
        lambda p, q: t2c.physics.overlap(p.circuit, q.circuit),
        t2c.queries.kl_divergence,
    ],
)
def test_models_on_two_devices_are_refused(query, gpu):
    with pytest.raises(ValueError, match=r"on cpu and .* one device"):
        query(jobs.markov(3), jobs.markov(3).to(gpu))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs CUDA")
@pytest.mark.parametrize("kernels", [False, True])
@pytest.mark.parametrize("name", jobs.MODELS)
def test_a_generator_on_the_gpu_repeats_its_samples(name, kernels, gpu):
    model, generator = jobs.MODELS[name](20).to(gpu), torch.Generator(gpu)
    with t2c.gpu_kernels(kernels):
        draws = [model.sample(500, generator=generator.manual_seed(seed)) for seed in (1, 1, 2)]
    assert_near(draws[0], draws[1])
    assert not torch.equal(draws[0], draws[2])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs CUDA")
def test_autocast_does_not_lower_the_precision(gpu):
    model = jobs.DISCRETE["tree"](64, units=64, dtype=torch.float32).to(gpu)
    x = torch.randint(2, (2**16, 64))
    with torch.autocast("cuda", torch.bfloat16):
        log_probs = model.log_prob(x)
    assert_near(log_probs, model.double().log_prob(x).detach(), torch.float32)


@torch.no_grad()
def test_a_million_rows_take_little_more_memory_than_their_result():
    model, x = jobs.DISCRETE["tree"](2), torch.zeros(2, dtype=torch.uint8).expand(2**20, 2)
    with t2c.memory_budget(2**22), PeakMemory() as memory:
        log_probs = model.log_prob(x)
    assert_near(log_probs, model.log_prob(x[0]).expand(len(x)))
    assert memory.peak < 2 * log_probs.nbytes + 2**23
