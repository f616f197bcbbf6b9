"""Every query on every kind of model, against dense enumeration."""

import copy
import pickle

import pytest
import torch
from torch.func import functional_call

import tn2circ as t2c
from tests.cases import (
    MODELS,
    ONE_OUTPUT,
    STRUCTURED,
    WITH_VALUES,
    build,
    build_model,
    dtypes,
    models,
)
from tests.reference import all_rows, assert_fits, assert_near, has_right_gradients


def flat(dense):
    return dense.flatten(0, -2).squeeze(1)


@dtypes
@pytest.mark.parametrize("name", WITH_VALUES)
def test_values(name, dtype, route, device):
    circuit, dense = build(name, dtype, device)
    x = all_rows(dense.shape[:-1])
    values, (sign, log_abs) = circuit(x), circuit.slog(x)
    assert (values.dtype, sign.dtype, log_abs.dtype) == (dtype, dtype, dtype.to_real())
    assert values.device == sign.device == log_abs.device == device
    assert_near(values, flat(dense), dtype)
    assert_near(sign * log_abs.exp(), flat(dense), dtype)
    assert_near(t2c.conjugate(circuit)(x), flat(dense).conj(), dtype)


@dtypes
@pytest.mark.parametrize("name", WITH_VALUES)
def test_integrals(name, dtype, route, device):
    circuit, dense = build(name, dtype, device)
    scope, x = sorted(circuit.scope), all_rows(dense.shape[:-1])
    for variables in (scope, scope[:1], scope[::-2]):
        expected = flat(dense.sum(variables, keepdim=True).expand_as(dense))
        error = (t2c.integrate(circuit, variables)(x).cpu() - expected).abs().max()
        # Signed sums cancel, so rounding is relative to their terms.
        assert error <= 50 * torch.finfo(dtype).eps * dense.abs().sum(variables).max()


@dtypes
@pytest.mark.parametrize("name", STRUCTURED)
def test_squares_and_products(name, dtype, route, device):
    (a, a_dense), (b, b_dense) = build(name, dtype, device), build(name, dtype, device)
    scope, x = sorted(a.scope), all_rows(a_dense.shape[:-1])
    squares = a_dense.abs().square().sum(-1, keepdim=True)
    products = (a_dense[..., None] * b_dense[..., None, :]).flatten(-2)
    for circuit, dense in ((t2c.square(a), squares), (t2c.multiply(a, b), products)):
        assert_near(circuit(x), flat(dense), dtype)
        for variables in (scope, scope[-1:], scope[::2]):
            expected = flat(dense.sum(variables, keepdim=True).expand_as(dense))
            error = (t2c.integrate(circuit, variables)(x).cpu() - expected).abs().max()
            assert error <= 100 * torch.finfo(dtype).eps * dense.abs().sum(variables).max()


@models
def test_probabilities(kind, name, dtype, route, device):
    model, mass = build_model(kind, name, dtype, device)
    x = all_rows(mass.shape)
    log_probs, log_z = model.log_prob(x), model.log_partition()
    assert log_probs.dtype == log_z.dtype == dtype.to_real()
    assert log_probs.device == log_z.device == device
    assert_near(log_z.exp(), mass.sum(), dtype)
    assert_near(log_probs.exp(), mass.flatten() / mass.sum(), dtype)
    assert_near(model.mass(x), mass.flatten(), dtype)


@models
@pytest.mark.parametrize("route", ["plan", "kernels"], indirect=True)
def test_samples(kind, name, dtype, route, device):
    model, mass = build_model(kind, name, dtype, device)
    samples = model.sample(20_000, generator=torch.Generator().manual_seed(1))
    assert samples.shape == (20_000, mass.ndim) and samples.dtype == torch.int64
    assert samples.device == device
    assert_fits(samples, mass)
    assert torch.equal(samples, model.sample(20_000, generator=torch.Generator().manual_seed(1)))


@pytest.mark.parametrize(
    ("kind", "name", "dtype"), [m for m in MODELS if m.values[2].to_real() == torch.float64]
)
def test_gradients(kind, name, dtype, route, device):
    model, mass = build_model(kind, name, dtype, device)
    x = all_rows(mass.shape)[torch.multinomial(mass.flatten(), 6, replacement=True)]
    names, values = zip(*model.named_parameters(), strict=True)

    def log_prob(*parameters):
        return functional_call(model, dict(zip(names, parameters, strict=True)), (x,))

    assert has_right_gradients(log_prob, values, atol=1e-7)


@pytest.mark.parametrize("name", WITH_VALUES)
def test_gradients_of_complex_values(name, route, device):
    circuit, dense = build(name, torch.complex128, device)
    x = all_rows(dense.shape[:-1])[:5]
    names, values = zip(*circuit.named_parameters(), strict=True)

    def evaluate(*parameters):
        return functional_call(circuit, dict(zip(names, parameters, strict=True)), (x,))

    assert has_right_gradients(evaluate, values, atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
@pytest.mark.parametrize("name", STRUCTURED)
def test_single_precision_gradients_match_double(name, dtype, route, device):
    model, mass = build_model(t2c.Squared, name, dtype)
    twin = copy.deepcopy(model)
    for parameter in twin.parameters():
        parameter.data = parameter.data.to(torch.promote_types(dtype, torch.float64))
    model.to(device)
    x = all_rows(mass.shape)[mass.flatten().topk(2).indices]
    for each in (model, twin):
        each.log_prob(x).sum().backward()
    for single, double in zip(model.parameters(), twin.parameters(), strict=True):
        assert_near(single.grad, double.grad, dtype)


@dtypes
@pytest.mark.parametrize("name", ONE_OUTPUT)
@pytest.mark.parametrize("convert", [t2c.to_tensor_train, t2c.to_cp, t2c.to_tucker])
def test_conversions(convert, name, dtype, device):
    circuit, dense = build(name, dtype, device)
    network = convert(circuit)
    expected = dense.reshape([dense.shape[k] for k in sorted(circuit.scope)])
    assert network.dtype == dtype and network.dense().device == device
    assert_near(network.dense(), expected, dtype)
    assert_near(t2c.to_circuit(network)(all_rows(expected.shape)), expected.flatten(), dtype)


@pytest.mark.parametrize("name", STRUCTURED)
def test_models_copy_like_any_module(name):
    model, mass = build_model(t2c.Squared, name, torch.float64)
    x = all_rows(mass.shape)
    expected = model.log_prob(x)
    restored, _ = build_model(t2c.Squared, name, torch.float64)
    restored.load_state_dict(model.state_dict())
    twins = [copy.deepcopy(model), pickle.loads(pickle.dumps(model)), restored]
    for parameter in model.parameters():
        parameter.data.normal_()
    for twin in twins:
        assert torch.equal(twin.log_prob(x), expected)


@pytest.mark.parametrize("name", STRUCTURED)
def test_nothing_is_made_on_the_default_device(name, route):
    model, mass = build_model(t2c.Squared, name, torch.complex128)
    x = all_rows(mass.shape)
    with torch.device("meta"):
        log_probs, samples = model.log_prob(x), model.sample(3)
        log_probs[log_probs.isfinite()].sum().backward()
        if model.circuit.num_outputs == 1:
            assert t2c.to_tensor_train(model).cores[0].is_cpu
    assert samples.is_cpu
    assert_near(log_probs.exp(), mass.flatten() / mass.sum())
