"""Each of torch's transforms gives the right result or raises, and leaves no trace in a cache."""

import pytest
import torch

import tn2circ as t2c
from tests.properties.queries import DIFFERENTIABLE, QUERIES, Query
from tests.properties.transforms import SUPPORTED, TRANSFORMS, along_a_line, number, slope

STEP = 1e-5


def near(value):
    return pytest.approx(value.item(), rel=1e-6, abs=1e-6)


def test_every_query_is_listed():
    names = {*t2c.physics.__all__, *t2c.queries.__all__} - {"pauli", "pauli_bases"}
    methods = {k for k, f in vars(t2c.Squared.__base__).items() if callable(f) and k[0] != "_"}
    assert names | methods - {"as_source", "forward", "plan"} <= QUERIES.keys()


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_derivatives_are_right_or_raise(name, request):
    f = along_a_line(Query(name))
    (ahead, rise), (behind, fall) = ((f(number(t)), slope(f, t)) for t in (STEP, -STEP))
    expected = [(ahead + behind) / 2, (ahead - behind) / (2 * STEP), (rise - fall) / (2 * STEP)]
    assert (rise + fall).item() / 2 == near(expected[1])
    # All reach the engine by one function, so a quick run tries the rarer transforms on a few.
    is_thorough = name in ("log_prob", "entanglement_entropy", "reduced_density_matrix")
    is_thorough |= request.config.getoption("--thorough")
    for transform in TRANSFORMS if is_thorough else ["forward mode", "func.grad", "twice"]:
        order, apply = TRANSFORMS[transform]
        try:
            result = apply(f)
        except RuntimeError:
            if transform in SUPPORTED:
                raise
        else:
            assert result.item() == near(expected[order]), transform
    assert slope(f, -STEP).item() == near(fall)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["log_prob of a long chain", "samples of a long chain"])
def test_a_compiled_query_is_right(name):
    query = Query(name)
    compiled = torch.compile(query, backend="eager")
    for _ in range(2):
        value, expected = compiled(), query.with_gradients()
        assert value.item() == near(expected[0])
        if value.requires_grad:
            assert torch.autograd.grad(value, query.p.circuit.store.weights)[0].allclose(
                expected[2]
            )
        query.p.circuit.store.weights.data.normal_()


@pytest.mark.filterwarnings("ignore")
def test_a_trace_never_freezes_a_result():
    model, x = Query("log_prob").p, torch.zeros(3, 4)
    with pytest.raises(RuntimeError):
        torch.jit.trace(model, x, check_trace=False)
