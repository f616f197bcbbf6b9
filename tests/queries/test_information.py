"""Each query against its formula on dense tables, and against closed forms on long chains."""

import itertools
import math

import pytest
import torch

import tn2circ as t2c
from tests import cases
from tests.deterministic import build, markov_cores
from tests.reference import all_rows, assert_near, random_cores
from tn2circ import logic, queries
from tn2circ.circuit import zeros
from tn2circ.layers import Hadamard, Sum
from tn2circ.leaves import Gaussian, Table
from tn2circ.queries import integrals

X = all_rows(cases.SHAPE)


@pytest.fixture(params=["circuits", "table"])
def way(request, monkeypatch):
    if request.param == "circuits":
        monkeypatch.setattr(integrals, "SMALL_TABLE", 0)
        monkeypatch.setattr(integrals, "LARGE_TABLE", 0)
    return request.param


def model(name):
    if name == "born":
        return t2c.Squared(cases.build("train", torch.complex128)[0])
    if name == "mixture":
        return t2c.Mixture([model("born"), model("markov")], [1, 2])
    if name == "constrained":
        return model("squared markov").constrain(
            logic.linear_sum([1] * 4, 2, 4, num_states=cases.SHAPE)
        )
    if name.startswith("squared "):
        return t2c.Squared(build(name.split()[1], torch.complex128)[0])
    return t2c.Monotone(build(name, monotone=True)[0])


def check(query, formula, *names):
    """Compare the value, and the gradient on the support, with a formula on the first's support."""
    models = list(map(model, names))
    tables = [p.log_prob(X).exp() for p in models]
    actual = query(*models)
    expected = formula(
        *(table[tables[0] > 0] for table in tables), *[tables[-1]] * (formula is squares)
    )
    assert_near(actual, expected)
    weights = [w for p in models for w in p.parameters() if w.requires_grad]
    first, second = (
        torch.cat(
            [g * (w != 0) for g, w in zip(torch.autograd.grad(v, weights), weights, strict=True)]
        )
        for v in (actual, expected)
    )
    assert_near(first, second)


def squares(p, q, all_q):
    return (p - q).square().sum() + all_q.square().sum() - q.square().sum()


@pytest.mark.parametrize(
    "name", ["squared sparse_markov", "decision_tree", "product", "constrained"]
)
def test_entropies_of_deterministic_models(way, name):
    check(queries.entropy, lambda p: -(p * p.log()).sum(), name)
    check(lambda p: queries.renyi_entropy(p, 0.3), lambda p: (p**0.3).sum().log() / 0.7, name)


@pytest.mark.parametrize("name", ["born", "mixture"])
def test_queries_that_need_no_deterministic_p(way, name):
    check(lambda p: queries.renyi_entropy(p, 2), lambda p: -(p**2).sum().log(), name)
    check(queries.cross_entropy, lambda p, q: -(p * q.log()).sum(), name, "squared markov")
    check(
        lambda *m: queries.renyi_divergence(*m, 2),
        lambda p, q: (p**2 / q).sum().log(),
        name,
        "product",
    )
    check(queries.cauchy_schwarz, lambda p, q: -(p @ q / p.norm() / q.norm()).log(), name, "born")
    check(queries.squared_loss, squares, name, "sparse_markov")


@pytest.mark.parametrize(
    "names", [("constrained", "backward_markov"), ("decision_tree", "product")]
)
def test_divergences_of_deterministic_models(way, names):
    check(queries.kl_divergence, lambda p, q: (p * (p / q).log()).sum(), *names)
    check(
        lambda *m: queries.renyi_divergence(*m, 0.5),
        lambda p, q: -2 * (p * q).sqrt().sum().log(),
        *names,
    )


@pytest.mark.parametrize("names", [("squared markov", "product"), ("sparse_markov",) * 2])
def test_itakura_saito_sums_over_the_support(way, names):
    check(queries.itakura_saito, lambda p, q: (p / q - (p / q).log() - 1).sum(), *names)


@pytest.mark.parametrize("name", ["squared sparse_markov", "backward_markov"])
@pytest.mark.parametrize(("a", "b"), [([2, 0], [1, 3]), ([3], [0, 1])])
def test_mutual_information_of_a_markov_chain(way, name, a, b):
    p = model(name)
    joint = p.marginal(a + b).flatten(len(a)).flatten(0, -2)
    ratios = (joint / joint.sum(0) / joint.sum(1, keepdim=True))[joint > 0]
    assert_near(actual := queries.mutual_information(p, a, b), joint[joint > 0] @ ratios.log())
    (weights,) = p.parameters()
    assert torch.autograd.grad(actual, weights)[0].isfinite().all()


def test_limits_and_unequal_supports(way):
    p, q = model("sparse_markov"), model("markov")
    assert_near(queries.renyi_entropy(p, 1), queries.entropy(p))
    assert_near(queries.renyi_entropy(p, 0), p.log_prob(X).isfinite().sum().double().log())
    assert_near(queries.renyi_divergence(p, q, 1), queries.kl_divergence(p, q))
    for query in (queries.kl_divergence, queries.cross_entropy, queries.itakura_saito):
        assert query(q, p) == math.inf
    assert queries.itakura_saito(p, q) == queries.renyi_divergence(q, p, 1.5) == math.inf
    assert queries.renyi_divergence(p, q, -1) == -math.inf
    zeros, ones = (t2c.Monotone(logic.cardinality(4, k)) for k in (0, 4))
    assert queries.renyi_divergence(zeros, ones, 0.5) == math.inf
    assert queries.cauchy_schwarz(zeros, ones) == math.inf
    assert_near(queries.squared_loss(zeros, ones), 2)


def test_a_leak_far_below_rounding_makes_the_divergence_infinite():
    def chain(leak):
        matrices = [torch.ones(2 - (k == 0), 2).double() for k in range(30)]
        matrices[17][0, 1] = leak
        return t2c.Squared(t2c.TensorTrain(markov_cores(matrices)))

    assert queries.kl_divergence(chain(1e-200), chain(0)) == math.inf
    assert queries.kl_divergence(chain(0), chain(1e-200)) < 1e-12


def test_a_support_that_comes_from_cancelling_terms_counts():
    # The product of (1, 1) plus that of (1, -1) is 0 where the parity is odd.
    factors = [torch.tensor([[0.1, 0.1], [0.3, -0.3]], dtype=torch.float64)] * 20
    even, odd = (t2c.Monotone(logic.from_automaton([[0, 1], [1, 0]], 0, [k], 20)) for k in (0, 1))
    p = t2c.Squared(t2c.to_tensor_train(t2c.CP(factors)))
    assert_near(queries.cross_entropy(p, even), 19 * math.log(2))
    assert queries.cross_entropy(p, odd) == math.inf


def two_state_chain(n, flip, dtype):
    step = torch.tensor([[1 - flip, flip], [flip, 1 - flip]], dtype=dtype)
    cores = markov_cores([torch.ones(1, 2, dtype=dtype), *[step / 64] * (n - 1)])
    return t2c.Monotone(t2c.TensorTrain(cores, log_scale=1e12))


def test_long_chains_in_single_precision_match_closed_forms():
    def bits(a, b):
        return -a * math.log(b) - (1 - a) * math.log(1 - b)

    n = 110
    p, q = (two_state_chain(n, flip, torch.float32) for flip in (0.25, 0.125))
    same = (1 + 0.5**2) / 2  # the chance that two sites two apart agree
    for actual, expected in [
        (queries.entropy(p), math.log(2) + (n - 1) * bits(0.25, 0.25)),
        (queries.kl_divergence(p, q), (n - 1) * (bits(0.25, 0.125) - bits(0.25, 0.25))),
        (queries.mutual_information(p, range(49), range(50, n)), math.log(2) - bits(same, same)),
        (queries.mutual_information(p, 7, 9), math.log(2) - bits(same, same)),
        (queries.itakura_saito(p, q, log=True), math.log(2) + (n - 1) * math.log(2 + 6 / 7)),
    ]:
        assert actual.dtype == torch.float32
        assert_near(actual, expected, torch.float32)


def test_a_model_is_at_no_distance_from_a_rescaled_copy():
    cores = markov_cores([torch.rand(2 - (k == 0), 2).double() for k in range(100)])
    p, q = (t2c.Monotone(t2c.TensorTrain([core * k for core in cores])) for k in (1, 3))
    assert all(0 <= queries.renyi_divergence(p, q, alpha) < 1e-12 for alpha in (0.5, 2, 3))
    assert queries.itakura_saito(p, q) == 0 and queries.squared_loss(p, q, log=True) == -math.inf


def test_the_uniform_distribution_has_the_most_entropy():
    p = t2c.Squared(t2c.TensorTrain([torch.ones(1, 3, 1).double()] * 700))
    assert_near(value := queries.entropy(p), 700 * math.log(3))
    assert torch.autograd.grad(value, [*p.parameters()])[0].abs().max() < 1e-9


def test_a_born_machine_needs_only_its_rank_to_the_fourth():
    p = t2c.Squared(t2c.TensorTrain(random_cores([2] * 13, 12)))
    with t2c.memory_limit(20 * 8 * 12**4):
        actual = queries.renyi_entropy(p, 2)
    table = p.log_prob(all_rows([2] * 13))
    assert_near(actual, -(2 * table).logsumexp(0))
    assert_near(queries.entropy(p), -table.exp() @ table)  # from the table, as a last resort


def test_continuous_models_have_the_queries_that_only_multiply():
    p, q = (t2c.Monotone(t2c.Circuit(Gaussian(0, [mean], [1.0]))) for mean in (0.0, 3.0))
    assert_near(queries.renyi_entropy(p, 2), math.log(4 * math.pi) / 2)
    assert_near(queries.cauchy_schwarz(p, q), 9 / 4)
    with pytest.raises(t2c.IntractableError, match="continuous"):
        queries.entropy(p)


def test_refusals_name_the_property_and_an_estimate_that_runs():
    p = t2c.Squared(t2c.TensorTrain(random_cores([2] * 22, 2)))
    q = t2c.Monotone(t2c.Circuit(Hadamard(*(Table(k, [[1], [1]]) for k in range(22)))))
    tree = t2c.Squared(t2c.random_circuit(t2c.trees.balanced(22), units=2, num_states=2))
    names = {"queries": queries, "p": p, "q": q, "num_samples": 10, "in_a": torch.arange(22) < 9}
    names["in_b"] = ~names["in_a"]
    for call, message in [
        (lambda: queries.entropy(p), "For p, .* deterministic"),
        (lambda: queries.renyi_entropy(p, 0.5), "deterministic"),
        (lambda: queries.kl_divergence(p, q), "For p, .* deterministic"),
        (lambda: queries.cross_entropy(q, p), "For q, .* deterministic"),
        (lambda: queries.renyi_divergence(p, q, 0.5), "deterministic"),
        (lambda: queries.itakura_saito(p, q), "deterministic"),
        (lambda: queries.mutual_information(p, range(21), 21), "deterministic"),
        (lambda: queries.cauchy_schwarz(p, tree), "compatible"),
    ]:
        with pytest.raises(t2c.IntractableError, match=message) as caught:
            call()
        mean, error = eval(str(caught.value).split("`")[-2], names)
        assert mean.isfinite() and error >= 0
    assert queries.mutual_information(p, 3, 4) > 0
    for call, error, message in [
        (lambda: queries.entropy(p.circuit), TypeError, "takes models"),
        (lambda: queries.squared_loss(p, model("born")), ValueError, "differ in the variables"),
        (lambda: queries.mutual_information(p, [1, 2], [2]), ValueError, "listed twice"),
        (lambda: queries.entropy(t2c.Monotone(logic.cardinality(30, 31))), ValueError, "0 every"),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_nothing_is_made_on_the_default_device(way):
    p, q = model("squared sparse_markov"), model("markov")
    expected = queries.kl_divergence(p, q)
    with torch.device("meta"):
        assert queries.kl_divergence(p, q) == expected and queries.itakura_saito(p, q) == math.inf
        assert logic.count(t2c.exp(t2c.log(logic.linear_sum([1], 0, 1)))) == 2


def test_an_order_within_rounding_of_one_gives_the_limit():
    p, q = (t2c.Squared(t2c.TensorTrain.random([2] * 3, 2, dtype=torch.float64)) for _ in "pq")
    assert t2c.queries.renyi_entropy(p, 1 - 1e-16) == t2c.queries.entropy(p)
    assert t2c.queries.renyi_divergence(p, q, 1 + 1e-12) == t2c.queries.kl_divergence(p, q)


def test_proofs_are_kept_only_while_the_zeros_stay(monkeypatch):
    p, q = (two_state_chain(40, flip, torch.float64) for flip in (0.25, 0.125))
    before, (own,), (other,) = queries.kl_divergence(p, q), p.parameters(), q.parameters()
    other.data *= 3
    with monkeypatch.context() as patch:
        patch.setattr(zeros, "on_cpu", None)  # which any proof would call
        assert_near(queries.kl_divergence(p, q), before)
    place = (other != 0).nonzero()[20]
    other.data[place] = 0
    assert queries.kl_divergence(p, q) == math.inf
    own.data[place] = 0
    assert queries.kl_divergence(p, q) < math.inf
    own.data += 1
    with pytest.raises(t2c.IntractableError, match="deterministic"):
        queries.entropy(p)


def test_a_proof_that_rests_on_cancelling_weights_is_not_kept():
    circuit = t2c.Circuit(Sum([[1, 1]], Hadamard(Table(0, [[1, 1], [1, -1]]), Table(1, [[1, 2]]))))
    marginal = t2c.integrate(circuit, 0)
    assert marginal.is_deterministic
    circuit.store.weights.data[circuit.store.weights < 0] = -2
    assert not marginal.is_deterministic


def test_a_long_chain_has_the_gradient_of_its_closed_form():
    counts = [1, *[3] * 30, 2, *[4] * 20]
    steps = [torch.rand(shape).double().requires_grad_() for shape in itertools.pairwise(counts)]
    p = t2c.Monotone(t2c.TensorTrain(markov_cores(steps)))
    total, mean = torch.ones(1).double(), torch.zeros(1).double()
    for step in steps:
        total, mean = total @ step, mean @ step + total @ (step * step.log())
    assert_near(
        actual := queries.entropy(p), expected := total.sum().log() - mean.sum() / total.sum()
    )
    (weights,) = p.parameters()
    found = torch.autograd.grad(actual, weights)[0][weights != 0]
    wanted = torch.cat([part.flatten() for part in torch.autograd.grad(expected, steps)])
    assert_near(found.sort().values, wanted.sort().values)
