"""Other libraries' objects, in and out. Each library is imported only when it is used."""

from tn2circ.interop.tensornetwork import to_tensornetwork

__all__ = ["to_tensornetwork"]
