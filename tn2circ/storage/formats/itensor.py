"""ITensor's HDF5 files."""

from tn2circ.interop import from_itensor

DESCRIPTION, SUFFIXES, OPTIONS = "ITensor files", (".h5", ".hdf5"), ("group",)

read = from_itensor


def matches(head: bytes) -> bool:
    return head.startswith(b"\x89HDF\r\n\x1a\n")
