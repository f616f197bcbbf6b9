"""`save` and `load`, which choose among the formats."""

import os
from pathlib import Path
from typing import Any

from tn2circ.convert.sources import read_foreign
from tn2circ.errors import explained
from tn2circ.storage.atomic import PathLike, replacing
from tn2circ.storage.formats import FORMATS, HEAD_BYTES, native


def save(obj: Any, path: PathLike) -> None:
    """Write a network, circuit or model to a safetensors file, or its cores to an `.npz`.

    The file is replaced at once, or else left as it was. Another library's object is saved
    as the network that it converts to.
    """
    if isinstance(obj, str | os.PathLike):
        raise TypeError("`save` takes the object first, and then the path.")
    obj, suffix = read_foreign(obj) or obj, Path(path).suffix.lower()
    chosen = next((f for f in FORMATS if suffix in f.SUFFIXES), native)
    if suffix == ".npy" or not hasattr(chosen, "write"):
        choices = " or ".join(f.SUFFIXES[0] for f in FORMATS if hasattr(f, "write"))
        raise ValueError(f"Cannot write {suffix} files. End the name in {choices}.")
    with replacing(path) as stream:
        chosen.write(obj, stream)


def load(path: PathLike, **options: str | None) -> Any:
    """Return what `save` wrote, or the network in an `.npz` of cores or an ITensor file.

    The result is on the CPU. No code in the file is run. A truncated, inconsistent,
    oversized or newer file raises `ValueError`.

    Args:
        options: `group` says which state to read, if an ITensor file holds several. `layout`
            gives the order of the axes in an `.npz`, if it is not "lsr" or "lshr".
    """
    with Path(path).open("rb") as stream:
        head = stream.read(HEAD_BYTES)
    options = {name: value for name, value in options.items() if value is not None}
    with explained(f"Cannot load {path}"):
        if (chosen := next((f for f in FORMATS if f.matches(head)), None)) is None:
            raise ValueError(
                f"It {f'starts with {head!r}' if head else 'is empty'}, so it is none of these: "
                f"{', '.join(f.DESCRIPTION for f in FORMATS)}. Pickles are never opened."
            )
        for name in options.keys() - chosen.OPTIONS:
            if owners := [f.DESCRIPTION for f in FORMATS if name in f.OPTIONS]:
                raise ValueError(f"`{name}` is only for {' and '.join(owners)}. Leave it out.")
            raise TypeError(f"`load` has no option `{name}`.")
        return chosen.read(path, **options)
