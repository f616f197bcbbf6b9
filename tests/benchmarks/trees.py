"""A squared quad-tree over 28x28 pixels of 256 levels, beside cirkit at its fastest."""

import torch

import tn2circ as t2c
from tests.benchmarks.jobs import Contest, job, same_log_probs, training_contest
from tn2circ.layers import Hadamard, Sum
from tn2circ.leaves import Table


def quad_trees(units, dtype, side, device):
    """Return cirkit's amplitude and Z, folded and optimised, and our model of the same weights."""
    from cirkit.pipeline import PipelineContext
    from cirkit.symbolic import functional, layers
    from cirkit.templates import data_modalities, utils

    kind = "complex" if dtype.is_complex else "real"
    start = utils.Parameterization(initialization="uniform", dtype=kind)
    symbolic = data_modalities.image_data(
        (1, side, side),
        "quad-tree-4",
        input_layer="embedding",
        num_input_units=units,
        sum_product_layer="cp-t",
        num_sum_units=units,
        input_params={"weight": start},
        sum_weight_param=start,
    )
    square = functional.multiply(symbolic, functional.conjugate(symbolic))
    context = PipelineContext(backend="torch", semiring="complex-lse-sum", fold=True, optimize=True)
    amplitude, total = context.compile(symbolic), context.compile(functional.integrate(square))

    ours = {}
    for layer in symbolic.topological_ordering():
        inputs = [ours[part] for part in symbolic.layer_inputs(layer)]
        if isinstance(layer, layers.HadamardLayer):
            ours[layer] = Hadamard(*inputs)
            continue
        weight = context._compiler.compile_parameter(layer.weight.ref())()[0].detach()
        ours[layer] = Sum(weight, *inputs) if inputs else Table(*layer.scope, weight.T)
    model = t2c.Squared(t2c.Circuit(ours[symbolic.outputs[0]]))
    return amplitude.to(device), total.to(device), model.to(device)


def log_prob(data, *, units, dtype, count=256, side=28, device="cpu"):
    (amplitude, total, model), x = (
        quad_trees(units, dtype, side, device),
        pixels(count, side, device),
    )
    log_z = total().real.detach().squeeze()
    return Contest(
        torch.no_grad()(lambda: model.log_prob(x)),
        torch.no_grad()(lambda: 2 * amplitude(x).real.flatten() - log_z),
        same_log_probs,
    )


def gradient(data, *, units, dtype, count=256, side=28, device="cpu"):
    (amplitude, total, model), x = (
        quad_trees(units, dtype, side, device),
        pixels(count, side, device),
    )
    leaves = list(amplitude.parameters())
    return training_contest(model, x, leaves, lambda: (total() - 2 * amplitude(x)).real.mean())


def pixels(count, side, device):
    return torch.randint(256, (count, side * side)).to(device)


TARGETS = {
    (log_prob, 32): (20, 12),
    (gradient, 32): (10, 5),
    (log_prob, 128): (15, 10),
    (gradient, 128): (10, 3),
    (log_prob, 45): (15, 10),
    (gradient, 45): (10, 3),
}
NAMES = {log_prob: "log_prob", gradient: "loss and gradient"}
JOBS = [
    job(
        f"cirkit: {NAMES[prepare]}, {units} units, {kind}",
        target,
        prepare,
        units=units,
        dtype=dtype,
    )
    for (prepare, units), targets in TARGETS.items()
    for kind, dtype, target in zip(
        ("real", "complex"), (torch.float32, torch.complex64), targets, strict=True
    )
]
