"""The circuit as a torch module."""

import collections
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tn2circ.arrays import ArrayLike, as_finite, common_device, common_dtype
from tn2circ.circuit.batches import in_parts, is_read_in_place
from tn2circ.circuit.determinism import has_one_term
from tn2circ.circuit.rows import Columns
from tn2circ.circuit.table import LayerInfo, list_layers
from tn2circ.engine.evaluate import evaluate
from tn2circ.engine.store import Snapshot, Storage, Store
from tn2circ.errors import IntractableError, format_variables
from tn2circ.graph.expressions import Base, Conjugate, Expression, Mass, Product, Square
from tn2circ.graph.lowering import Lowering
from tn2circ.graph.nodes import Density, Elementwise, Graph, Weight
from tn2circ.graph.powers import Deterministic, Raised
from tn2circ.graph.refinement import refine
from tn2circ.layers import Layer
from tn2circ.limits import check_size, collector_paused, uncompiled
from tn2circ.scaled import UnitScaled
from tn2circ.scaled.floats import LN2, ldexp
from tn2circ.scaled.per_unit import finite
from tn2circ.trees import Tree


class Circuit(nn.Module):
    """The function that a layer computes, times `exp(log_scale)`.

    The layers' arrays are copied into flat parameters, in their common dtype.
    An array that was passed twice is one parameter.
    """

    expression: Expression
    storage: Storage
    operands: tuple["Circuit", ...] = ()  # of the operator that made it

    @collector_paused()
    def __init__(self, output: Layer, *, log_scale: float = 0.0) -> None:
        super().__init__()
        if not isinstance(output, Layer):
            raise TypeError(
                f"Circuit takes an output layer, not a {type(output).__name__}. "
                "For a tensor network, use `to_circuit`."
            )
        lowering = Lowering(output)
        self.expression = Base(refine(lowering.graph), lowering.num_states)
        self.store = Store(lowering.groups, as_finite(log_scale, "log_scale"))
        self.storage = Storage([self.store])

    @staticmethod
    def derive(expression: Expression, operands: Sequence["Circuit"]) -> "Circuit":
        """Return the result of an operator, which shares its operands' parameters."""
        circuit = Circuit.__new__(Circuit)
        nn.Module.__init__(circuit)
        circuit.expression, circuit.operands = expression, tuple(operands)
        # Each is a submodule once only, or `functional_call` would not put its parameters back.
        bases = [base for c in operands for base in (c.bases if c.operands else [c])]  # type: ignore[union-attr]
        circuit.bases = nn.ModuleList(dict.fromkeys(bases))
        stores = [store for operand in operands for store in operand.storage.stores]
        checks = [check for operand in operands for check in operand.storage.checks]
        circuit.storage = operands[0].storage if len(operands) == 1 else Storage(stores, checks)
        return circuit

    def forward(self, x: ArrayLike = None) -> Tensor:
        """Return c(x): (*batch,) with one output unit, else (*batch, outputs).

        `x` is (*batch, variable), and is left out if the circuit has no variables.
        Values beyond the dtype's range become 0 or infinite; `slog` has no such limit.
        """
        return self._answer(lambda x: (self.plain(functools.partial(self._evaluate, x)),), x)[0]

    @uncompiled
    def plain(self, compute: Callable[[float], UnitScaled]) -> Tensor:
        """Return the engine's values times the scale. `compute` gets their usual exponent."""
        whole = float(round(self.log_scale / LN2))
        values = compute(-whole)
        mantissa = values.mantissa * math.exp(math.remainder(self.log_scale, LN2))
        return ldexp(mantissa, finite(values.exponent + whole)).to(self.dtype)

    @uncompiled
    def slog(self, x: ArrayLike = None) -> tuple[Tensor, Tensor]:
        """Return the sign or phase of c(x), and log |c(x)|. A zero gives 0 and -inf."""

        def query(x: Tensor | None) -> tuple[Tensor, Tensor]:
            values, dtype = self._evaluate(x), self.dtype
            log_abs = values.log_abs() + self.log_scale
            return values.mantissa.sgn().to(dtype), log_abs.to(dtype.to_real())

        sign, log_abs = self._answer(query, x)
        return sign, log_abs

    @property
    def scope(self) -> frozenset[int]:
        """The variables that the circuit depends on."""
        return self.expression.memo("scope", lambda: frozenset(self.expression.num_states))

    @property
    def num_states(self) -> dict[int, int | None]:
        """Each variable's number of states, or None if it is continuous."""
        return {variable: count or None for variable, count in self.expression.num_states.items()}

    @property
    def num_outputs(self) -> int:
        """The number of units of the output layer."""
        return self.expression.num_outputs

    @property
    def log_scale(self) -> float:
        """The logarithm of a constant factor, kept in float64 whatever the dtype."""
        pairs = zip(self.expression.powers, self.storage.stores, strict=True)
        return math.fsum(power * store.log_scale for power, store in pairs)

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of its values, to which those of all its parameters promote."""
        return common_dtype(flat.dtype for flat in self.storage.flats)

    @property
    def device(self) -> torch.device:
        """The device of its parameters, to which rows are moved."""
        return common_device([store.weights for store in self.storage.stores])

    @property
    def layers(self) -> tuple[LayerInfo, ...]:
        """The layers as a flat table, inputs first and the output last."""
        return tuple(list_layers(self.expression, self.snapshot()))

    @property
    def tree(self) -> Tree:
        """The variable tree of a structured circuit, as nested tuples."""
        if fault := self.expression.structure.structure_fault:
            raise IntractableError(f"This circuit has no variable tree, because {fault}.")
        return self.expression.structure.tree()

    @property
    def is_smooth(self) -> bool:
        """Whether the inputs of each sum have equal scopes."""
        return not self.expression.structure.smoothness_fault

    @property
    def is_decomposable(self) -> bool:
        """Whether the inputs of each product have disjoint scopes."""
        return not self.expression.structure.decomposability_fault

    @property
    def is_structured(self) -> bool:
        """Whether it is smooth and decomposable, and splits each scope in one way only."""
        return not self.expression.structure.structure_fault

    @property
    def is_deterministic(self) -> bool:
        """Whether its structure and zeros prove that no sum has two non-zero terms at any x.

        The test is sufficient, not necessary, and only a structured circuit can pass it.
        """
        self.snapshot()  # it raises if an operator's operand has lost its zeros
        if isinstance(expression := self.expression, Deterministic | Raised):
            return True
        is_plain_square = isinstance(expression, Square) and expression.operand.num_outputs == 1
        inherits = is_plain_square or isinstance(expression, Product | Mass | Conjugate)
        if inherits and all(operand.is_deterministic for operand in self.operands):
            return True
        return has_one_term(expression, self.storage)

    @property
    def is_monotone(self) -> bool:
        """Whether all weights and leaves are real and non-negative."""
        return not self.monotonicity_fault

    @property
    def monotonicity_fault(self) -> str | None:
        """What keeps the circuit from being monotone, in words."""
        if self.dtype.is_complex:
            return f"it is {self.dtype}"
        weights, (stores, fault) = self.snapshot().weights, self._signs()
        for store in stores:
            if len(weights[store]) and (lowest := weights[store].min().item()) < 0:
                return f"one of its weights is {lowest:g}"
        return fault

    def keep_non_negative(self) -> None:
        """Read the weights through `abs` from now on, so that no optimiser changes their sign."""
        for store in self._signs()[0]:
            self.storage.stores[store].reads_abs = True

    def replace_(self, other: "Circuit") -> None:
        """Become `other`, which like this one was built from layers, and is not to be used again.

        If their structures differ, circuits that were derived from this one raise from now on.
        """
        old, new = self.store, other.store
        if old.blocks == new.blocks and self.expression.graph == other.expression.graph:
            old.load_state_dict(new.state_dict())
        else:
            self.expression, self.store, self.storage = other.expression, new, other.storage
            old.is_replaced = True

    def snapshot(self) -> Snapshot:
        """Return a frozen copy of the parameters as they are now."""
        return self.storage.snapshot()

    def check_rows(self, x: ArrayLike) -> tuple[Tensor, torch.Size]:
        """Return valid rows as (row, column) on the circuit's device, and their batch shape."""
        return self.columns.check(x, self.device)

    @property
    def columns(self) -> Columns:
        return self.expression.memo(Columns, lambda: Columns(self.expression))

    def __repr__(self) -> str:
        kinds = collections.Counter(layer.kind for layer in list_layers(self.expression, None))
        counts = ", ".join(f"{count} {kind}" for kind, count in kinds.most_common())
        fields: dict[str, Any] = {
            "scope": format_variables(self.scope),
            "outputs": self.num_outputs,
            "layers": f"{kinds.total()} ({counts})",
            "parameters": sum(parameter.numel() for parameter in self.parameters()),
            "dtype": self.dtype,
        }
        return f"Circuit({', '.join(f'{name}={value}' for name, value in fields.items())})"

    def _signs(self) -> tuple[list[int], str | None]:
        return self.expression.memo(_signs, lambda: _signs(self.expression.build(frozenset())))

    def _answer(self, query: Callable[..., tuple[Tensor, ...]], x: ArrayLike) -> tuple[Tensor, ...]:
        x = None if x is None else self.columns.shaped(x)
        if x is None or is_read_in_place(x, self.device):
            return query(x)
        return in_parts(query, self.device, [(x, 1)], self.num_outputs)

    def _evaluate(self, x: ArrayLike, usual_exponent: float = 0.0) -> UnitScaled:
        rows, batch = self.check_rows(x)
        if self.num_outputs > self.columns.count:  # else the result is no larger than `x`
            check_size(
                "The circuit's output", [len(rows), self.num_outputs], 24, "Pass fewer rows."
            )
        (values,) = evaluate([self.expression], self.storage, rows, usual_exponent)
        shape = (*batch, self.num_outputs) if self.num_outputs > 1 else batch
        return values.move(lambda tensor: tensor.expand(len(rows), -1).reshape(shape))


def _signs(graph: Graph) -> tuple[list[int], str | None]:
    """Return the stores whose signs can reach the output, and in words any other sign that can."""
    reached, stores, fault = {len(graph) - 1}, set(), None
    for number, (op, inputs, variable) in reversed(list(enumerate(graph))):
        if number not in reached:
            continue
        if isinstance(op, Weight):
            stores.add(op.store)
        elif isinstance(op, Density):
            for family in [family for family in op.families if not family.is_non_negative]:
                fault = f"the {family.name} functions of variable {variable} change sign"
        elif isinstance(op, Elementwise) and op.sign != "kept":
            fault = "it holds a logarithm" if op.sign == "any" else fault
            continue
        reached.update(inputs)
    return sorted(stores), fault
