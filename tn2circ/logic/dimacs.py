"""Reading a CNF from a DIMACS file."""

import os
import re
from pathlib import Path

from tn2circ.limits import check_size, collector_paused

_HEADER = re.compile(r"p\s+cnf\s+(\d{1,18})\s+(\d{1,18})(\s+c(\s.*)?)?", re.ASCII | re.IGNORECASE)
_LITERALS = re.compile(r"((?:[-+]?[0-9]{1,18}(?:\s+|$))*)(\S*)")  # and the word after them


@collector_paused()
def read_dimacs(path: str | os.PathLike[str]) -> tuple[list[list[int]], int]:
    """Return the clauses of a DIMACS CNF file, and its number of variables.

    A clause ends at a 0, whatever the lines. Comments start with `c`, and `%` ends the file.
    """
    check_size(f"Reading {path}", [os.path.getsize(path)], 32)
    text = Path(path).read_text("utf-8-sig", "replace").partition("\x1a")[0]  # DOS's end of file
    stripped = enumerate(map(str.strip, text.split("\n")), 1)
    lines = ((number, line) for number, line in stripped if line[:1] not in "cC")
    number, line = next(lines, (0, ""))
    if not line:
        raise ValueError(f"{path} has no line `p cnf <variables> <clauses>`. Is it a DIMACS file?")
    if not (header := _HEADER.fullmatch(line)):
        raise ValueError(
            f"Line {number} of {path} is {line[:40]!r}, but a DIMACS file starts with `p cnf "
            "<variables> <clauses>`. Add that line, start each comment with `c`, and save it as "
            "UTF-8."
        )
    count, clauses = int(header[1]), list[list[int]]([[]])
    for number, line in lines:
        words, stray = _LITERALS.match(line).groups()  # type: ignore[union-attr]
        for word in words.split():
            if not (literal := int(word)):
                clauses.append([])
            elif abs(literal) <= count:
                clauses[-1].append(literal)
            else:
                stray = word
                break
        if stray.startswith("%"):
            break
        if stray not in ("", "c", "C"):
            raise ValueError(
                f"Line {number} of {path} has {stray[:40]!r}, which is no literal. Write whole "
                f"numbers from -{count} to {count}, as the header declares, with spaces between."
            )
    if not clauses[-1]:  # else the last clause lacks its 0
        clauses.pop()
    if len(clauses) != int(header[2]):
        raise ValueError(
            f"{path} has {len(clauses)} clauses, but its header declares {header[2]}. Check that "
            "the file is complete and that each clause ends with one 0, or correct the header."
        )
    return clauses, count
