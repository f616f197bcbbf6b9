"""tn2circ's own files: safetensors, with the records of an object as JSON in the metadata."""

import json
import os
import zlib
from typing import Any, BinaryIO

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from tn2circ.errors import explained
from tn2circ.limits import check_size, format_size
from tn2circ.storage.atomic import PathLike
from tn2circ.storage.records import decode, encode

DESCRIPTION, SUFFIXES, OPTIONS = "files of `save`", (".safetensors",), ()
VERSION = 1

_MAX_HEADER, _ENTRY = 10**8, 128  # bytes: all that safetensors reads, and those for one tensor


def matches(head: bytes) -> bool:
    return head[8:9] == b"{" and int.from_bytes(head[:8], "little") <= _MAX_HEADER


def write(obj: Any, stream: BinaryIO) -> None:
    records, arrays = encode(obj)
    text = json.dumps(records, separators=(",", ":"))
    with explained(f"Cannot save this {type(obj).__name__}"):
        decode(json.loads(text), arrays)  # never replace a good file by one that will not open
    if (length := len(json.dumps(text)) + _ENTRY * (len(arrays) + 1)) > _MAX_HEADER:
        raise ValueError(
            f"The structure of this object takes {format_size(length)}, but safetensors allows "
            f"{format_size(_MAX_HEADER)}. Save its `state_dict()`, or its cores as .npz."
        )
    metadata = {"format": "tn2circ", "version": str(VERSION), "objects": text}
    stream.write(safetensors.numpy.save(arrays, metadata | {"crc32": _checksum(text, arrays)}))


def read(path: PathLike) -> Any:
    check_size("This file", [os.path.getsize(path)], 1)
    try:
        with safe_open(os.fspath(path), "numpy") as file:
            metadata = file.metadata() or {}
            _check_version(metadata)
            names = file.keys()
            if other := {file.get_slice(name).get_dtype() for name in names} - {"F32", "F64"}:
                raise ValueError(f"It holds {min(other)} tensors, but only F32 and F64 are used.")
            arrays = {name: file.get_tensor(name) for name in names}
        text = metadata.get("objects", "")
        if "crc32" in metadata and metadata["crc32"] != _checksum(text, arrays):
            raise ValueError("It is damaged: its contents do not match its checksum.")
        return decode(json.loads(text), arrays)
    except (SafetensorError, json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"It is truncated or damaged: {error}") from error


def _check_version(metadata: dict[str, str]) -> None:
    if metadata.get("format") != "tn2circ":
        raise ValueError(
            "It is a safetensors file that `save` did not write, so it holds no structure. "
            "If it is a state_dict, build the model and use `load_state_dict`."
        )
    if (version := metadata.get("version")) not in [str(k + 1) for k in range(VERSION)]:
        raise ValueError(
            f"It has format version {version}, but this release reads up to {VERSION}. "
            "Upgrade to a newer tn2circ."
        )


def _checksum(text: str, arrays: dict[str, np.ndarray]) -> str:
    total = zlib.crc32(text.encode())
    for name in sorted(arrays):
        total = zlib.crc32(arrays[name].reshape(-1).data, total)
    return str(total)
