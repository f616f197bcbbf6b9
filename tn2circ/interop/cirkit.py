"""cirkit: a circuit as one of its symbolic circuits, with the same values."""

import math
from typing import Any

import torch
from torch import Tensor

from tn2circ.circuit import Circuit
from tn2circ.convert.sources import Source, check_has_variables, to_circuit
from tn2circ.engine.terms import constants, identity, spell_out
from tn2circ.errors import require
from tn2circ.graph.nodes import Add, Density, Einsum, OneHot
from tn2circ.leaves.gaussian import Normals
from tn2circ.limits import check_size
from tn2circ.scaled import Numbers
from tn2circ.scaled.tensors import lower

_MAX_LOG_FACTOR = 16  # cirkit may merge it into a weight of single precision


def to_cirkit(source: Source) -> Any:
    """Return a symbolic circuit whose parameters start at the source's values.

    It may have tables and Gaussian leaves. Compile it with the semiring "complex-lse-sum"
    unless it is monotone; its precision is then torch's default dtype.
    """
    require("cirkit.symbolic.circuit", "libcirkit")
    circuit = to_circuit(source)
    check_has_variables(circuit)
    if circuit.expression.hidden:
        raise ValueError("cirkit has no hidden legs. Export `square(circuit)`, which sums them.")
    if fault := circuit.expression.structure.smoothness_fault:
        raise ValueError(f"Cannot export this circuit to cirkit, because {fault}.")
    return _Builder(circuit).result()


class _Builder:
    def __init__(self, circuit: Circuit) -> None:
        from cirkit.symbolic import layers
        from cirkit.utils.scope import Scope

        self._kinds, self._scope = layers, Scope
        self._circuit, self._snapshot = circuit, circuit.snapshot()
        self._graph, self._scopes = circuit.expression.graph, circuit.expression.structure.scopes
        self._value = constants(self._graph, self._snapshot)
        self._inputs: dict[Any, list[Any]] = {}
        self._layers: dict[int, Any] = {}  # of each node with variables, but for the indicators

    def result(self) -> Any:
        from cirkit.symbolic.circuit import Circuit as Symbolic

        for number, (node, scope) in enumerate(zip(self._graph, self._scopes, strict=True)):
            if scope and not isinstance(node.op, OneHot):
                self._layers[number] = self._convert(number)
        top, log_scale = self._times(len(self._graph) - 1, None), self._circuit.log_scale
        width = top.num_output_units
        if abs(log_scale) > _MAX_LOG_FACTOR:
            logs = torch.full((width,), log_scale, dtype=torch.float64, device="cpu")
            value = self._parameter(logs, is_learnable=False)
            factor = self._add(self._kinds.ConstantValueLayer(width, log_space=True, value=value))
            top = self._add(self._kinds.HadamardLayer(width, 2), top, factor)
        elif log_scale:  # a sum, which more of cirkit's operators take
            top = self._sum([top], self._eye(width) * math.exp(log_scale), is_learnable=False)
        return Symbolic(list(self._inputs), self._inputs, [top])

    def _convert(self, number: int) -> Any:
        op, inputs, variable = self._graph[number]
        if isinstance(op, Einsum):
            return self._einsum(number)
        if isinstance(op, Add):
            blocks = self._eye(op.num_units).repeat(len(inputs), 1)
            return self._sum([self._times(k, None) for k in inputs], blocks, is_learnable=False)
        if isinstance(op, Density) and op.families == (Normals(op.num_units),):
            mean, std = (lower(self._value(k), self._circuit.dtype).real[0] for k in inputs)
            mean, std = map(self._parameter, (mean, std.abs().expand_as(mean)))
            scope = self._scope([variable])
            return self._add(self._kinds.GaussianLayer(scope, op.num_units, mean=mean, stddev=std))
        names = [family.name for family in op.families] if isinstance(op, Density) else []
        raise ValueError(
            f"cirkit has no layer for {' times '.join(names) or type(op).__name__} leaves. Export "
            "discrete or Gaussian ones, and multiply continuous circuits in cirkit."
        )

    def _einsum(self, number: int) -> Any:
        terms = spell_out(self._graph, self._scopes, number, self._value, self._snapshot)
        nodes = [factor.node for factor in terms.factors]
        widths = [self._graph[k].op.num_units for k in nodes]
        if len(nodes) == 1:
            return self._times(nodes[0], terms.weight)
        if terms.is_kronecker and len(set(widths)) == 1:
            kind, inputs = self._kinds.KroneckerLayer, [self._times(k, None) for k in nodes]
        else:
            # cirkit's products need equally wide inputs, so each repeats its units, one a term.
            check_size(
                "This product's inputs, made equally wide,", [sum(widths), terms.num_terms], 16
            )
            kind, inputs = self._kinds.HadamardLayer, []
            every = torch.arange(terms.num_terms, device=self._snapshot.device)
            for factor, width in zip(terms.factors, widths, strict=True):
                is_whole = factor.labels == terms.labels
                copies = None if is_whole else self._eye(width)[:, terms.units(factor, every)]
                inputs.append(self._times(factor.node, copies, is_learnable=False))
        product = self._add(kind(inputs[0].num_output_units, len(inputs)), *inputs)
        return product if terms.weight is None else self._sum([product], terms.weight)

    def _times(self, number: int, weight: Numbers | None, is_learnable: bool = True) -> Any:
        """Return the layer of a node times an (in, out) weight, where None is the identity."""
        op, _, variable = self._graph[number]
        if not isinstance(op, OneHot):
            layer = self._layers[number]
            return layer if weight is None else self._sum([layer], weight, is_learnable)
        table = self._eye(op.num_units) if weight is None else lower(weight, self._circuit.dtype)
        if len(table) == 1:  # cirkit wants two states
            table = torch.cat([table, torch.zeros_like(table)])
        values = self._parameter(table.T, is_learnable and weight is not None)
        scope, (states, units) = self._scope([variable]), table.shape
        return self._add(self._kinds.EmbeddingLayer(scope, units, num_states=states, weight=values))

    def _sum(self, inputs: list[Any], weight: Numbers, is_learnable: bool = True) -> Any:
        values = self._parameter(lower(weight, self._circuit.dtype).T, is_learnable)
        sizes = inputs[0].num_output_units, weight.shape[1], len(inputs)
        return self._add(self._kinds.SumLayer(*sizes, weight=values), *inputs)

    def _parameter(self, tensor: Tensor, is_learnable: bool = True) -> Any:
        from cirkit.symbolic.dtypes import DataType
        from cirkit.symbolic.initializers import ConstantTensorInitializer
        from cirkit.symbolic.parameters import Parameter, TensorParameter

        start = ConstantTensorInitializer(tensor.numpy(force=True).copy())
        dtype = DataType.COMPLEX if tensor.is_complex() else DataType.REAL
        return Parameter.from_input(
            TensorParameter(*tensor.shape, initializer=start, learnable=is_learnable, dtype=dtype)
        )

    def _eye(self, size: int) -> Tensor:
        return identity(size, self._snapshot)

    def _add(self, layer: Any, *inputs: Any) -> Any:
        self._inputs[layer] = list(inputs)
        return layer
