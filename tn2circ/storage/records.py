"""Objects as a flat list of JSON records, each of which may refer to earlier ones and to arrays.

Nothing recurses from one record into another, and an object that is used twice is one record.
"""

import reprlib
import sys
from collections.abc import Callable, Generator, Hashable, Sequence
from typing import Any, get_args, get_origin

import numpy as np
import torch
from torch import Tensor

from tn2circ.arrays import DTYPES, as_tensor, check_finite
from tn2circ.errors import TooLargeError
from tn2circ.graph.nodes import recurse
from tn2circ.limits import check_size, collector_paused
from tn2circ.storage.kinds import Kind, Saved, describe, kind_named

Record = dict[str, Any]
Visit = Callable[[Any, Any], Any]  # what becomes of a tensor or an object, given it and its type

_COMPLEX = ":complex"
_BYTES_PER_NODE = 1024


@collector_paused()
def encode(root: Any) -> tuple[list[Record], dict[str, np.ndarray]]:
    """Return the records of an object, its own last, and the arrays that they name."""
    records: list[Record] = []
    arrays: dict[str, np.ndarray] = {}
    if not isinstance(root, Saved):
        raise TypeError(
            f"Cannot save a {type(root).__name__}. Pass a network, a circuit or a model, and wrap "
            "a list of cores as TensorTrain(cores)."
        )

    def add_array(tensor: Tensor) -> str:
        if tensor.dtype not in DTYPES:
            raise TypeError(f"Cannot save {tensor.dtype} parameters. Use `.float()` first.")
        check_finite(tensor, "A parameter")
        tensor, name = tensor.detach().cpu().resolve_conj(), str(len(arrays))
        if tensor.is_complex():  # safetensors has no complex128
            tensor, name = torch.view_as_real(tensor), name + _COMPLEX
        arrays[name] = tensor.contiguous().numpy(force=True)
        return name

    def add(obj: Any) -> Generator[Any, int, int]:
        name, kind, values = describe(obj)
        numbers = {}
        for part in _parts(kind, values):
            if part not in numbers:
                numbers[part] = yield part
        own = _fields(kind, values, lambda p, t: add_array(p) if t is Tensor else numbers[p])
        records.append({"kind": name, **own})
        return len(records) - 1

    recurse(add, root)
    return records, arrays


@collector_paused()
def decode(records: Any, arrays: dict[str, np.ndarray]) -> Any:
    """Return the object of the last record, rebuilt by constructors that check their arguments."""
    if not isinstance(records, list) or not records:
        raise ValueError("It is inconsistent: it has no list of objects.")
    objects: list[Any] = []
    sizes: list[int] = []
    unused = dict(arrays)

    def measure(record: Any) -> None:
        """Refuse an object that operators on operators would blow up, before building any."""
        kind = _kind(record)
        parts = [_at(sizes, reference) for reference in _parts(kind, _values(kind, record))]
        sizes.append(kind.growth * sum(parts) or 1)
        check_size("The graph of this circuit", [sizes[-1]], _BYTES_PER_NODE)

    def fetch(reference: Any, hint: Any) -> Any:
        if hint is Tensor:
            return _take(unused, reference)
        if not isinstance(obj := _at(objects, reference), hint):
            raise ValueError(f"Object {reference} is a {type(obj).__name__}, which does not fit.")
        return obj

    def build(record: Record) -> None:
        kind = _kind(record)
        objects.append((kind.build or kind.cls)(**_fields(kind, _values(kind, record), fetch)))

    for step in (measure, build):
        for number, record in enumerate(records):
            try:
                step(record if isinstance(record, dict) else {})
            except TooLargeError:
                raise
            except (TypeError, ValueError) as error:
                raise ValueError(f"It is inconsistent at object {number}. {error}") from error
    if unused or not isinstance(objects[-1], Saved):
        raise ValueError("It is inconsistent: it has tensors or objects that belong to nothing.")
    return objects[-1]


def _kind(record: Record) -> Kind:
    if not isinstance(name := record.get("kind"), str) or not (kind := kind_named(name)):
        raise ValueError(
            f"Its kind {reprlib.repr(name)} is unknown. Upgrade tn2circ, or if it is a family of "
            "leaves from another module, import that first."
        )
    return kind


def _values(kind: Kind, record: Record) -> list[Any]:
    if different := record.keys() ^ {"kind", *kind.fields}:
        raise ValueError(f"Its field {reprlib.repr(min(different))} is missing or unknown.")
    return [record[name] for name in kind.fields]


def _fields(kind: Kind, values: Sequence[Any], visit: Visit) -> Record:
    pairs = zip(kind.fields.items(), values, strict=True)
    return {name: _convert(value, hint, visit) for (name, hint), value in pairs}


def _parts(kind: Kind, values: Sequence[Any]) -> list[Any]:
    """Return the objects in some fields, or the references to them."""
    parts: list[Any] = []
    _fields(kind, values, lambda part, hint: None if hint is Tensor else parts.append(part))
    return parts


def _convert(value: Any, hint: Any, visit: Visit) -> Any:
    """Return a value of this type with its sequences as tuples, and its parts visited."""
    if value is None and type(None) in get_args(hint):
        return None
    if hint is int or hint is bool or hint is str:
        if type(value) is hint and not (isinstance(value, int) and abs(value) >= 2**63):
            return value
    elif hint is float:
        if isinstance(value, int | float) and abs(value) <= sys.float_info.max:
            return float(value)
    elif hint is Hashable:  # the name of an index
        kind = tuple[Hashable, ...] if isinstance(value, list | tuple) else type(value)
        if kind in (int, str, tuple[Hashable, ...]):
            return _convert(value, kind, visit)
    elif get_origin(hint) is tuple:
        hints = get_args(hint)
        if isinstance(value, list | tuple) and hints[-1] is ...:
            return tuple([_convert(item, hints[0], visit) for item in value])
        if isinstance(value, list | tuple) and len(value) == len(hints):
            return tuple(
                [_convert(item, own, visit) for item, own in zip(value, hints, strict=True)]
            )
    else:
        return visit(value, hint)
    raise ValueError(
        f"{reprlib.repr(value)} is no {getattr(hint, '__name__', hint)} of the right size."
    )


def _at(earlier: list[Any], reference: Any) -> Any:
    if type(reference) is not int or not 0 <= reference < len(earlier):
        raise ValueError(f"{reprlib.repr(reference)} is not the number of an earlier object.")
    return earlier[reference]


def _take(arrays: dict[str, np.ndarray], name: Any) -> Tensor:
    """Return a tensor and remove it. Using each only once keeps memory within the file's length."""
    if not isinstance(name, str) or name not in arrays:
        raise ValueError(f"The tensor {reprlib.repr(name)} is missing, or used twice.")
    tensor = as_tensor(arrays.pop(name), name)
    if not tensor.numel() or (name.endswith(_COMPLEX) and tensor.shape[-1:] != (2,)):
        raise ValueError(f"The tensor {name!r} has the shape {tuple(tensor.shape)}.")
    return torch.view_as_complex(tensor) if name.endswith(_COMPLEX) else tensor
