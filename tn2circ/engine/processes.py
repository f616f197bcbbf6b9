"""Whether this process is a fork, in which torch's threads no longer exist.

It is apart from the kernels so that it is imported with the package, before any fork.
"""

import os

_IMPORTER = os.getpid()


def is_forked() -> bool:
    return os.getpid() != _IMPORTER
