"""File formats. Each module here is one, and is found by being here. It has:

- `DESCRIPTION`, for messages, and `SUFFIXES`, the endings by which `save` chooses it.
- `matches(head)`, whether a file that starts with these bytes is of this format.
- `read(path, **options)`, with the names of its options in `OPTIONS`. A bad file is a `ValueError`.
- `write(obj, stream)`, unless it is only read.
"""

import importlib
import pkgutil

HEAD_BYTES = 16
FORMATS = [importlib.import_module(f".{m.name}", __name__) for m in pkgutil.iter_modules(__path__)]
