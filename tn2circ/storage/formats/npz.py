"""numpy archives with one array for each core."""

import re
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np

from tn2circ.arrays import check_finite
from tn2circ.interop.exports import arrays_and_rest
from tn2circ.limits import check_size
from tn2circ.networks import PurifiedTrain, TensorRing, TensorTrain
from tn2circ.storage.atomic import PathLike

Chain = TensorTrain | TensorRing | PurifiedTrain

DESCRIPTION, SUFFIXES, OPTIONS = ".npz archives of cores", (".npz",), ("layout",)


def matches(head: bytes) -> bool:
    return head.startswith((b"PK\x03\x04", b"PK\x05\x06"))  # a zip file, or an empty one


def write(chain: Any, stream: BinaryIO) -> None:
    if not isinstance(chain, Chain):
        raise TypeError(
            f"An .npz holds the cores of a train or a ring, not a {type(chain).__name__}. "
            "Convert it with `to_tensor_train`, or save it whole as .safetensors."
        )
    if isinstance(chain, TensorTrain):
        chain.plain_cores("An .npz")
    for site, core in enumerate(chain.cores):
        check_finite(core, f"Core {site}")
    cores, log_scale = arrays_and_rest(chain.cores, chain.log_scale)
    arrays: dict[str, Any] = {f"core_{site}": core for site, core in enumerate(cores)}
    if log_scale:
        arrays["log_scale"] = log_scale
    np.savez(stream, **arrays)


def read(path: PathLike, layout: str | None = None) -> Chain:
    with _refusing_damage():
        archive = zipfile.ZipFile(path)  # `np.load` would search all names for each array
    with archive:
        check_size("This archive", [sum(entry.file_size for entry in archive.filelist)], 1)
        entries = {entry.filename.removesuffix(".npy"): entry for entry in archive.filelist}
        scale = entries.pop("log_scale", None)
        cores = [_array(archive, entries[name]) for name in _in_order(entries)]
        log_scale: Any = _array(archive, scale) if scale else 0.0
    layout = layout or ("lshr" if any(core.ndim == 4 for core in cores) else "lsr")
    if len(layout) == 4:
        return PurifiedTrain(cores, layout=layout, log_scale=log_scale)
    is_ring = cores[0].ndim == 3 == len(layout) and cores[0].shape[layout.find("l")] > 1
    return (TensorRing if is_ring else TensorTrain)(cores, layout=layout, log_scale=log_scale)


@contextmanager
def _refusing_damage() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each decompressor, and numpy's parser, has errors of its own
        raise ValueError(f"It is damaged, or not from numpy.savez: {error}") from error


def _array(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> np.ndarray:
    with _refusing_damage(), archive.open(entry) as stream:
        array = np.lib.format.read_array(stream, allow_pickle=False)
    if array.dtype.kind not in "biufc" or array.dtype.char in "gG":
        raise ValueError(f"{entry.filename} holds {array.dtype}. Use numbers of up to 64 bits.")
    return array


def _in_order(names: Iterable[str]) -> list[str]:
    """Return names that differ only in a number, by that number."""
    names = sorted(names)
    matches = [re.fullmatch(r"(.*?)(\d{1,9})(\D*)", name) for name in names]
    numbered = {int(match[2]): match for match in matches if match}
    if len(numbered) < len(names) or len({m.group(1, 3) for m in numbered.values()}) != 1:
        shown = names if len(names) < 7 else [*names[:3], "...", *names[-3:]]
        raise ValueError(
            f"It holds the arrays {shown}, but an archive of cores has only numbered ones, such "
            "as core_0, core_1, and perhaps log_scale. Read it with numpy.load, and pass the "
            "cores to TensorTrain."
        )
    first = min(1, *numbered)
    if missing := set(range(first, first + len(numbered))) - numbered.keys():
        raise ValueError(f"Core {min(missing)} is missing. Number the cores from 0 or 1.")
    return [numbered[number][0] for number in sorted(numbered)]
