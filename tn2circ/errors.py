"""The library's exceptions."""

from collections.abc import Iterable


class IntractableError(ValueError):
    """A circuit lacks the structural property that an exact answer needs."""


class TooLargeError(ValueError):
    """A result, or the work of one row, would not fit in the memory limit."""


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
