"""A PSD model with A = W^H W is the sum of the squares of `Sum(W, Hadamard(Gaussians))`."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from tn2circ.circuit import Circuit
from tn2circ.convert.reading import read
from tn2circ.convert.sources import HasCircuit, Source, check_has_variables, to_circuit
from tn2circ.engine.sampling.continuous import integrand_of
from tn2circ.engine.terms import contract
from tn2circ.errors import IntractableError
from tn2circ.graph.expressions import Conjugate, Integral, Mass, Product, Square, Total
from tn2circ.layers import Hadamard, Sum
from tn2circ.leaves import Gaussian
from tn2circ.leaves.gaussian import LOG_SQRT_2PI, NormalProduct, Normals, log_normal
from tn2circ.limits import check_size, collector_paused
from tn2circ.networks import PSDModel
from tn2circ.scaled import UnitScaled, lift
from tn2circ.scaled.floats import double, float_format
from tn2circ.scaled.tensors import lower


@to_circuit.register
def _(model: PSDModel) -> Circuit:
    widths = model.lengthscale.expand(model.anchors.shape[1])
    leaves = map(Gaussian, range(len(widths)), model.anchors.T, widths)
    return Circuit(Sum(_root(model.matrix), Hadamard(*leaves)), log_scale=_log_kernel_scale(widths))


@collector_paused()
def to_psd(source: Source) -> PSDModel:
    """Return the PSD model whose function is the sum of the squared outputs of a source.

    The leaves must be Gaussians with one width for each variable. A circuit that is made of
    squares stands for itself: a square, a marginal of one, a product of two, or a sum with
    equal widths. The model's variables are the circuit's, in order.
    """
    circuit = to_circuit(source)
    if isinstance(source, HasCircuit) and not (circuit := source.mass).expression.is_mass:
        raise ValueError(
            f"A PSD model is a sum of squares, but the mass of this {type(source).__name__} model "
            "is not. For the square of its circuit, pass `p.circuit`."
        )
    check_has_variables(circuit)
    form = _of_mass(circuit) if circuit.expression.is_mass else _of_amplitude(circuit)
    means, widths = zip(*(form.normals[k] for k in sorted(form.normals)), strict=True)
    lengthscale, real = torch.stack(widths), circuit.dtype.to_real()
    matrix = form.matrix.times_exp(-2 * _log_kernel_scale(lengthscale))
    if circuit.expression.is_mass and not isinstance(circuit.expression, Square):
        matrix = _without_underflow(matrix, circuit.dtype)
    plain = lower(matrix, circuit.dtype)
    anchors = torch.stack(means, 1).to(real)
    return PSDModel(plain / 2 + plain.mH / 2, anchors, lengthscale=lengthscale.to(real))


class _Form(NamedTuple):
    """The sum of matrix[i, j] N_i(x) N_j(x), for products N of normal densities."""

    matrix: UnitScaled
    normals: dict[int, tuple[Tensor, Tensor]]  # for each variable: the means, and their one std

    def times_exp(self, logs: Tensor) -> "_Form":
        return self._replace(matrix=self.matrix * UnitScaled.of_log(logs, torch.float64))


def _of_amplitude(circuit: Circuit) -> _Form:
    if fault := circuit.expression.structure.structure_fault:
        raise IntractableError(f"This circuit is no PSD model, because {fault}.")
    graph, snapshot, leaves = circuit.expression.graph, circuit.snapshot(), {}
    for node in graph:
        if node.variable is not None and getattr(node.op, "integrand", None) is not NormalProduct:
            raise ValueError(
                f"A PSD model has Gaussian leaves, but variable {node.variable} has others. "
                "For discrete variables, use `to_tensor_train`, `to_cp` or `to_tucker`."
            )
    wiring = read(circuit)
    for region in wiring.regions:
        if region.variable is not None:
            parts = [
                integrand_of(op.families, [graph[k] for k in inputs], snapshot).normals  # type: ignore[attr-defined]
                for op, inputs, _ in map(graph.__getitem__, region.leaves)
            ]
            log_mass, mean, std = (torch.cat(own, 2)[0, 0] for own in zip(*parts, strict=True))
            leaves[region.variable] = log_mass, mean, std
    widths = _tied_widths({variable: std for variable, (*_, std) in leaves.items()})

    inner = [k for k in range(len(wiring.sizes)) if k != wiring.output]
    _check_anchors(*(wiring.sizes[k] for k in inner))
    values, num_anchors = wiring.enumerate(inner), math.prod(wiring.sizes[k] for k in inner)
    values[wiring.output] = torch.arange(circuit.num_outputs, device=wiring.device)[:, None]
    factors = [wiring.entries(*tensor, values) for tensor in wiring.tensors]
    root = lift(wiring.product(factors, (circuit.num_outputs, num_anchors)))
    if len(kept := (root.mantissa != 0).any(0).nonzero()[:, 0]) == 0 or len(factors) == 1:
        kept = torch.arange(num_anchors, device=wiring.device)
    units = {k: values[leg][kept] for k, leg in zip(sorted(leaves), wiring.legs, strict=True)}
    logs = torch.stack([leaves[k][0][own] for k, own in units.items()]).sum(0) + wiring.log_scale
    root = (root[:, kept] * UnitScaled.of_log(logs, torch.float64))[None]
    normals = {k: (leaves[k][1][own], widths[k]) for k, own in units.items()}
    return _Form((root.conj().mT @ root)[0], normals)


def _of_mass(circuit: Circuit) -> _Form:
    expression = circuit.expression
    if not circuit.scope:
        with torch.no_grad():
            value = contract(expression, circuit.storage)[None]
        return _Form(value.times_exp(circuit.log_scale), {})
    if not isinstance(expression, Square | Product | Total | Integral | Mass | Conjugate):
        raise ValueError(
            "This circuit is no PSD model, because a factor of it is not a square. "
            "Constrain by `square(circuit)`, or keep it as a circuit."
        )
    if isinstance(expression, Square):
        return _of_amplitude(circuit.operands[0])
    forms = list(map(_of_mass, circuit.operands))
    if isinstance(expression, Integral):
        return functools.reduce(_integrate, expression.variables, forms[0])
    return functools.reduce(_add if isinstance(expression, Total) else _multiply, forms)


def _integrate(form: _Form, variable: int) -> _Form:
    means, std = form.normals[variable]
    rest = {k: normals for k, normals in form.normals.items() if k != variable}
    return _Form(form.matrix, rest).times_exp(log_normal(means[:, None], means, std * math.sqrt(2)))


def _multiply(a: _Form, b: _Form) -> _Form:
    (m, _), (n, _) = a.matrix.shape, b.matrix.shape
    _check_anchors(m, n)
    matrix = (a.matrix[:, None, :, None] * b.matrix[:, None]).reshape(m * n, m * n)
    normals = {k: (means.repeat_interleave(n), std) for k, (means, std) in a.normals.items()}
    normals |= {k: (means.repeat(m), std) for k, (means, std) in b.normals.items()}
    logs = matrix.exponent.new_zeros(m * n)
    for k in a.normals.keys() & b.normals.keys():
        pair = NormalProduct.single((Normals(m), Normals(n)), [*a.normals[k], *b.normals[k]], logs)
        log_mass, means, stds = (part[0, 0] for part in pair.normals)
        logs, normals[k] = logs + log_mass, (means, stds[0])
    return _Form(matrix, normals).times_exp(logs[:, None] + logs)


def _add(a: _Form, b: _Form) -> _Form:
    if a.normals.keys() != b.normals.keys():
        raise ValueError("This sum is no PSD model, because its terms have different variables.")
    _check_anchors(a.matrix.shape[0] + b.matrix.shape[0])
    widths = _tied_widths({k: torch.stack([a.normals[k][1], b.normals[k][1]]) for k in a.normals})
    normals = {k: (torch.cat([a.normals[k][0], b.normals[k][0]]), widths[k]) for k in widths}
    mantissa = torch.block_diag(a.matrix.mantissa, b.matrix.mantissa)
    exponent = torch.block_diag(a.matrix.exponent, b.matrix.exponent)
    return _Form(UnitScaled.of(mantissa, exponent), normals)


def _tied_widths(stds: dict[int, Tensor]) -> dict[int, Tensor]:
    """Return the one width that each variable's Gaussians have, to the rounding of a product."""
    if not stds:
        return {}
    ranges = zip(*(own.aminmax() for own in stds.values()), strict=True)
    lowest, highest = map(torch.stack, ranges)
    is_untied = highest - lowest > 4 * torch.finfo(highest.dtype).eps * highest
    for (k,) in is_untied.nonzero()[:1].tolist():
        raise ValueError(
            f"A PSD model has one width for each variable, but those of variable "
            f"{list(stds)[k]} range from {lowest[k].item():g} to {highest[k].item():g}. "
            "Give its Gaussians a single `std`, which training keeps tied."
        )
    return dict(zip(stds, highest, strict=True))


def _check_anchors(*counts: int) -> None:
    check_size("This PSD model's matrix", counts + counts, 24, "Keep it as a circuit.")


def _without_underflow(matrix: UnitScaled, dtype: torch.dtype) -> UnitScaled:
    """Drop the overlaps of distant anchors that are out of range, and count for nothing."""
    limits = float_format(dtype)
    floor = min(limits.min_exponent, matrix.exponent_range()[1] - 2 * limits.precision)
    return UnitScaled.of(matrix.mantissa * (matrix.exponent > floor), matrix.exponent)


def _log_kernel_scale(widths: Tensor) -> float:
    """Return the log of a kernel over the normal density of the same widths."""
    return (widths.double().log() + LOG_SQRT_2PI).sum().item()


def _root(matrix: Tensor) -> Tensor:
    """Return W with W^H W = matrix, and as many rows as the matrix's rank, or one."""
    wide = matrix.to(double(matrix.dtype))
    wide, rounding = wide / 2 + wide.mH / 2, torch.finfo(matrix.dtype).eps
    # On a unit diagonal, a small but real part of the matrix cannot pass for rounding.
    scales = wide.diagonal().real.clamp(min=0).sqrt()
    scales = scales.masked_fill(scales == 0, scales.max() + (scales.max() == 0))
    values, vectors = torch.linalg.eigh(wide / scales / scales[:, None])
    if values[0] < -8 * len(values) * rounding * values[-1]:  # that part was rounding after all
        scales, (values, vectors) = torch.ones_like(scales), torch.linalg.eigh(wide)
    noise = max(rounding, len(values) * torch.finfo(wide.dtype).eps) * values[-1]
    rank = max(1, int((values > noise).sum()))
    root = (vectors * values.clamp(min=0).sqrt())[:, -rank:].flip(1).mH * scales
    return root.to(matrix.dtype)
