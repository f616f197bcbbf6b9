import math

import pytest
import scipy.linalg
import torch

import tn2circ as t2c
from tests import cases
from tests.benchmarks import conversions
from tests.convert import graphs
from tests.convert.test_discrete import assert_same, dtypes
from tests.reference import all_rows, assert_near, naive_train, random_cores, wide
from tests.test_examples import numbers, run_example
from tn2circ import canonicalize, compress, to_network
from tn2circ.convert import tensor_train
from tn2circ.convert.trees import Tree
from tn2circ.layers import Hadamard, Kronecker, Sum
from tn2circ.leaves import Gaussian, Table

SHAPE, RANKS = [2, 3, 4, 3, 2], [2, 5, 7, 3]


def distance(actual, expected):
    return ((wide(actual) - expected).norm() / expected.norm()).item()


def values(circuit):
    shape = list(circuit.num_states.values())
    return wide(circuit(all_rows(shape)).detach()).reshape(shape)


def assert_isometry(matrix, dtype=torch.float64):
    assert_near(matrix.mH @ matrix, torch.eye(matrix.shape[1]).double(), dtype)


def random_tree(n, units=4, layer="cp", dtype=torch.complex128):
    circuit = t2c.random_circuit(
        t2c.trees.random(n), units=units, num_states=2, layer=layer, dtype=dtype
    )
    torch.nn.init.normal_(circuit.store.weights)
    return circuit


@pytest.fixture
def merges(monkeypatch):
    """Send even small trees down the route that never makes their exact train."""
    monkeypatch.setattr(tensor_train, "_MAX_SWEPT_RANK", 0)


@dtypes
@pytest.mark.parametrize("center", [0, 2, 4, -2])
def test_a_canonical_train_has_isometries_around_its_center(center, dtype):
    train = t2c.MPS(random_cores(SHAPE, RANKS, dtype), log_scale=0.7)
    canonical, center = train.canonicalize(center), center % 5
    assert canonical.dtype == dtype
    assert_near(canonical.dense(), dense := naive_train(train.cores) * math.exp(0.7), dtype)
    assert canonical.log_scale == pytest.approx(dense.norm().log().item(), abs=1e-12)
    for core in canonical.cores[:center]:
        assert_isometry(core.flatten(0, 1), dtype)
    for core in canonical.cores[center + 1 :]:
        assert_isometry(core.flatten(1).T, dtype)


@pytest.mark.parametrize("overlap", [0, 10, 1e4, 1e9])
def test_wide_cores_become_isometries_however_parallel_their_columns(overlap):
    first, last = random_cores([300, 120], 100, torch.complex128)
    first = (first + overlap * first[..., :1]) * torch.logspace(-9, 9, 100)
    canonical = t2c.MPS([first, last]).canonicalize(1)
    assert_isometry(canonical.cores[0][0])
    assert_near(canonical.dense(), naive_train([first, last]))


@dtypes
@pytest.mark.parametrize("options", [{"max_rank": 1}, {"max_rank": 3}, {"tol": 0.3}], ids=str)
def test_a_truncated_train_reports_its_error(options, dtype):
    train = t2c.MPS(cores := random_cores(SHAPE, RANKS, dtype))
    dense = naive_train(cores)
    for result in (
        train.compress(**options),
        t2c.MPS.from_dense(dense.to(dtype), **options),
        t2c.to_tensor_train(t2c.Squared(train), **options),
    ):
        assert result.dtype == dtype and max(result.ranks) <= options.get("max_rank", 5)
        error = distance(result.dense(), dense)
        assert result.truncation_error == pytest.approx(error, abs=50 * torch.finfo(dtype).eps)
        assert 0.01 < error <= options.get("tol", 1)
    assert_same(train.cores, cores)


@pytest.mark.parametrize("decay", [1, 0.8, 0.5])
def test_wide_bonds_are_truncated_as_accurately_as_narrow_ones(decay):
    cores = random_cores([6, 8, 2, 2, 8, 6], [6, 48, 48, 48, 6], torch.complex128)
    cores = [core * decay ** torch.arange(core.shape[2]) for core in cores]
    result = t2c.MPS(cores).compress(30)
    assert result.truncation_error == pytest.approx(
        distance(result.dense(), naive_train(cores)), rel=1e-6, abs=1e-14
    )
    for core in result.cores:
        assert_isometry(core.flatten(0, 1))


def test_a_long_thin_unfolding_is_factored_in_blocks():
    dense = naive_train(random_cores([4, 200, 200], [3, 2], torch.complex128))
    result = t2c.MPS.from_dense(dense)
    assert result.ranks == (3, 2)
    assert_near(result.dense(), dense)


def test_swept_cores_can_be_trained():
    train = t2c.MPS(random_cores(SHAPE, RANKS))
    for core in train.compress(1).cores + train.canonicalize(2).cores:
        core.requires_grad_().square().sum().backward()
        assert core.is_contiguous() and core.grad.equal(2 * core)


def test_one_bond_is_truncated_optimally():
    matrix = torch.randn(5, 7, dtype=torch.float64)
    singular = torch.linalg.svdvals(matrix)
    result = t2c.MPS.from_dense(matrix, max_rank=2)
    assert result.truncation_error == pytest.approx((singular[2:].norm() / singular.norm()).item())


@dtypes
def test_by_default_only_redundant_rank_goes(dtype):
    dense = naive_train(random_cores([4] * 5, [2, 3, 1, 2], dtype))
    padded = t2c.to_tensor_train(t2c.to_cp(t2c.MPS.from_dense(dense))).cores
    for result in (
        t2c.MPS.from_dense(dense.to(dtype)),
        t2c.MPS([core.to(dtype) for core in padded]).compress(),
    ):
        assert result.ranks == (2, 3, 1, 2) and result.truncation_error == 0
        assert_near(result.dense(), dense, dtype)


@pytest.mark.parametrize("scale", [1e-300, 1e-150, 1e150, 1e300])
def test_cutoffs_are_relative(scale):
    cores = random_cores(SHAPE, RANKS)
    expected = t2c.MPS(cores).compress(tol=0.2)
    for result, power in (
        (t2c.MPS([core * scale for core in cores]).compress(tol=0.2), 5),
        (t2c.MPS.from_dense(naive_train(cores) * scale, tol=0.2), 1),
    ):
        assert result.ranks == expected.ranks
        result.log_scale -= power * math.log(scale)
        assert_near(result.dense(), expected.dense())


def test_units_that_drift_apart_are_both_kept():
    first, second = (torch.diag(torch.tensor(d))[:, None] for d in ([1, 2.0**-8], [2.0**-8, 1]))
    states = torch.eye(2)
    train = t2c.MPS([states[None], *[first] * 200, *[second] * 200, states[..., None]])
    for result in (train.compress(), train.canonicalize(0), train.canonicalize(200)):
        assert set(result.ranks) == {2}
        assert result.log_scale == pytest.approx(-1599.5 * math.log(2))
    assert_near(torch.stack(train.schmidt_values()), torch.full((401, 2), 0.5**0.5), torch.float32)


def test_schmidt_values_are_those_of_each_unfolding():
    dense = naive_train(cores := random_cores(SHAPE, [2, 5, 4, 2], torch.complex128))
    spectra = t2c.MPS(cores, log_scale=1e6).schmidt_values()
    assert [len(spectrum) for spectrum in spectra] == [2, 5, 4, 2]
    for cut, spectrum in enumerate(spectra, 1):
        expected = torch.linalg.svdvals(dense.reshape(math.prod(SHAPE[:cut]), -1) / dense.norm())
        assert_near(spectrum, expected[: len(spectrum)])


def test_a_zero_train_and_a_single_site_survive():
    cores = random_cores(SHAPE, RANKS)
    zero = t2c.MPS([*cores[:2], 0 * cores[2], *cores[3:]])
    for result in (zero.compress(2), zero.canonicalize(1), t2c.MPS.from_dense(zero.dense())):
        assert not result.dense().any() and result.truncation_error == 0
    with pytest.raises(ValueError, match="0 everywhere"):
        zero.schmidt_values()
    single = t2c.MPS.from_dense([3, -4])
    assert_near(single.compress(1).canonicalize(0).dense(), [3, -4])
    assert single.schmidt_values() == []


@pytest.mark.parametrize("returns_nan", [False, True])
def test_a_failed_svd_falls_back_and_leaves_the_input(returns_nan, monkeypatch):
    train = t2c.MPS(cores := random_cores(SHAPE, RANKS, torch.complex128))
    expected, svd = train.compress(3), torch.linalg.svd

    def fail(*args, **kwargs):
        if returns_nan and torch.is_tensor(args[0]):
            return [part * math.nan for part in svd(*args, **kwargs)]
        raise torch.linalg.LinAlgError("failed to converge")

    monkeypatch.setattr(torch.linalg, "svd", fail)
    assert_near(train.compress(3).dense(), expected.dense())
    monkeypatch.setattr(scipy.linalg, "svd", fail)
    with pytest.raises(torch.linalg.LinAlgError):
        train.compress(3)
    assert_same(train.cores, cores)


@pytest.mark.parametrize("name", cases.BUILDERS)
def test_any_circuit_is_canonicalized_and_compressed(name):
    circuit, _ = cases.build(name, torch.complex128)
    dense, canonical = to_network(circuit).dense(), canonicalize(circuit)
    assert_near(to_network(canonical).dense(), dense)
    assert canonical.log_scale == pytest.approx(dense.norm().log().item(), abs=1e-11)
    *inner, _ = (layer for layer in canonical.layers if layer.parameters)
    for layer in inner:
        assert_isometry(layer.parameters[0] if layer.kind == "Table" else layer.parameters[0].T)
    result = compress(circuit, max_rank=2)
    error = distance(to_network(result).dense(), dense)
    assert result.truncation_error == pytest.approx(error, abs=1e-11)


@pytest.mark.parametrize("layer", ["cp", "tucker"])
def test_a_tree_is_truncated_within_the_tolerance(layer):
    circuit = random_tree(9, layer=layer)
    result = compress(circuit, tol=0.2)
    assert result.tree == circuit.tree
    assert result.truncation_error == pytest.approx(distance(values(result), values(circuit)))
    assert 0.02 < result.truncation_error <= 0.2


def test_a_train_and_its_circuit_are_truncated_alike():
    train = t2c.MPS(random_cores(SHAPE, RANKS))
    assert_near(values(compress(t2c.to_circuit(train), max_rank=2)), train.compress(2).dense())


def test_wide_products_are_compressed_at_any_scale():
    tables = [
        Table(k, torch.tensor([[1e-30, 1e30], [1e-30, -1e30]]).flip(k // 40)) for k in range(80)
    ]
    thin = [Table(k, torch.full((2, 1), 1e30)) for k in range(80)]
    for layer in (Sum(torch.ones(1, 2), Hadamard(*tables)), Sum([[2.0]], Kronecker(*thin))):
        circuit, x = t2c.Circuit(layer), torch.zeros(80).long()
        assert_near(compress(circuit).slog(x)[1], circuit.slog(x)[1], torch.float32)


@pytest.mark.parametrize("layer", ["cp", "tucker"])
def test_a_shuffled_tree_becomes_a_train_of_its_true_ranks(layer):
    circuit = random_tree(12, units=8, layer=layer)
    with t2c.memory_limit(2**24):
        train = t2c.to_tensor_train(circuit)
    assert max(train.ranks) <= 64 and train.truncation_error == 0
    assert_near(train.dense(), values(circuit))


@pytest.mark.parametrize("options", [{"max_rank": 6}, {"tol": 0.2}, {"tol": 1e-3}], ids=str)
def test_merged_subtrees_stay_within_their_bound(options, merges, monkeypatch):
    monkeypatch.setattr(t2c.linalg.interleaving, "_WORKING_RANK", 1)
    circuit = random_tree(12)
    train = t2c.to_tensor_train(circuit, **options)
    error = distance(train.dense(), values(circuit))
    assert 1e-6 < error <= train.truncation_error + 1e-12
    assert train.truncation_error <= min(3 * error, options.get("tol", 2))
    assert max(train.ranks) <= options.get("max_rank", 63)


def test_a_long_state_of_low_rank_converts_from_any_tree():
    def subtree(tree):
        if isinstance(tree, int):
            return Table(tree, torch.eye(2) * 1e-20)
        return Sum(torch.eye(2), Hadamard(*map(subtree, tree)))

    train = t2c.to_tensor_train(t2c.Circuit(Sum([[1, -1j]], subtree(t2c.trees.random(100)))))
    assert set(train.ranks) == {2}
    phase, log_abs = t2c.to_circuit(train).slog([[0] * 100, [1] * 100])
    assert_near(phase, torch.tensor([1, -1j]))
    assert log_abs.tolist() == pytest.approx([-2000 * math.log(10)] * 2)


def test_a_peps_is_truncated_to_a_train():
    network = graphs.peps(3, 4)
    train = t2c.to_tensor_train(network, max_rank=6)
    assert max(train.ranks) == 6
    assert train.truncation_error == pytest.approx(distance(train.dense(), network.dense()))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda train: train.compress(0), "max_rank must be at least 1"),
        (lambda train: train.compress(2.5), "max_rank must be an integer"),
        (lambda train: train.compress(tol=-1), "tol is -1"),
        (lambda train: t2c.to_tensor_train(t2c.to_cp(train), tol=math.nan), "tol must be"),
        (lambda train: train.canonicalize(3), "sites 0 to 2"),
        (lambda train: train.random(6, 3), r"\[2\] \* 6"),
        (lambda train: t2c.to_tensor_train(train.dense()), "from_dense"),
        (lambda train: train.from_dense(1.0), "axes"),
        (lambda train: train.from_dense([1, math.inf]), "holds inf"),
        (lambda _: compress(t2c.Circuit(Gaussian(0, [0], [1]))), "continuous"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(t2c.MPS(random_cores([2, 2, 2], 2)))


def test_the_example_loses_less_at_each_rank(monkeypatch, capsys):
    head, *rows = run_example("compression.py", monkeypatch, capsys, "--side", "2").splitlines()
    ranks, errors, losses, _ = zip(*map(numbers, rows), strict=True)
    assert ranks == (1, 2, 4) and errors[0] > errors[1] > errors[2] == 0
    assert losses[0] > losses[1] > losses[2] == numbers(head)[0]


@pytest.mark.parametrize("name", ["round_trip", "canonical_form", "compression", "from_dense"])
def test_the_benchmark_compares_like_with_like(name):
    pytest.importorskip("quimb")
    contest = getattr(conversions, name)(None, rank=4, sites=8)
    contest.check(contest.ours(), contest.baseline())


def test_truncation_makes_nothing_on_the_default_device(merges):
    circuit, train = random_tree(8), t2c.MPS(random_cores(SHAPE, RANKS))
    with torch.device("meta"):
        results = t2c.to_tensor_train(circuit, max_rank=3), train.compress(2), train.canonicalize(1)
        assert compress(circuit).device.type == "cpu"
    assert all(core.is_cpu for result in results for core in result.cores)


def test_the_minimum_cuts_are_the_ranks_of_a_generic_tree():
    circuit = random_tree(10, units=2, layer="tucker")
    ranks = t2c.MPS.from_dense(values(circuit)).ranks
    assert [2**bits for bits in t2c.linalg.min_cuts(Tree(circuit).nodes, 10)] == [1, *ranks, 1]
