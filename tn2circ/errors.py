"""The library's exceptions, and the parts of messages that many modules share."""

import importlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any


class IntractableError(ValueError):
    """A circuit lacks the structural property that an exact answer needs."""


class TooLargeError(ValueError):
    """A result, or the work of one row, would not fit in the memory limit."""


@contextmanager
def explained(context: str) -> Iterator[None]:
    """Put a sentence before the message of any `ValueError` in this block."""
    try:
        yield
    except ValueError as error:
        kind = TooLargeError if isinstance(error, TooLargeError) else ValueError
        raise kind(f"{context}. {error}") from error


def require(module: str, package: str) -> Any:
    """Return an optional module, or raise with the command that installs its package."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # it is installed, but broken
        raise ModuleNotFoundError(
            f"This needs {package}. Install it with `pip install {package}`.", name=error.name
        ) from None


def format_variables(variables: Iterable[int]) -> str:
    """Return a set of variables as short text, such as `{0..5, 9}`."""
    runs: list[list[int]] = []
    for variable in sorted(variables):
        if runs and variable == runs[-1][1] + 1:
            runs[-1][1] = variable
        else:
            runs.append([variable, variable])
    parts = [f"{a}" if a == b else f"{a}, {b}" if b == a + 1 else f"{a}..{b}" for a, b in runs]
    return "{" + ", ".join(parts if len(parts) <= 8 else [*parts[:6], "...", parts[-1]]) + "}"
