"""A deterministic automaton, unrolled into a chain whose units are its states."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tn2circ.arrays import as_count, is_sequence
from tn2circ.circuit import Circuit
from tn2circ.layers import Kronecker, Layer
from tn2circ.leaves import Indicator
from tn2circ.limits import collector_paused
from tn2circ.logic.assembly import Assembly, check_count, fixed, tied


@collector_paused()
def from_automaton(transitions: Any, start: int, accepting: Iterable[int], length: int) -> Circuit:
    """Return the chain that is 1 on the words of `length` symbols that an automaton accepts.

    Args:
        transitions: `transitions[state][symbol]` is the next state, or None to reject the word.
        accepting: the states in which a word may end.
    """
    table, length = _read_table(transitions), check_count(length, "length")
    num_states, num_symbols = table.shape
    start = _as_state(start, "start", num_states)
    ends = accepting if is_sequence(accepting) else [accepting]
    ends = [_as_state(state, "Each accepting state", num_states) for state in ends]

    # A state from which no word is accepted needs no unit.
    is_live = np.isin(np.arange(num_states + 1), ends)  # the last stands for None
    while (more := is_live[table].any(1) & ~is_live[:-1]).any():
        is_live[:-1] |= more
    units, width = is_live.cumsum() - 1, max(1, int(is_live.sum()))
    states, symbols = is_live[table].nonzero()
    targets, assembly = table[states, symbols], Assembly()

    layer: Layer
    for site in range(length):
        leaf, is_last = Indicator(site, num_symbols), site == length - 1
        if site > 1 and not is_last:  # these are all alike
            layer = tied(layer, Kronecker(layer, leaf))  # noqa: F821
            continue
        is_used = ((states == start) | (site > 0)) & (np.isin(targets, ends) | (not is_last))
        terms = np.stack([units[states], symbols, units[targets] * (not is_last)])[:, is_used]
        if site == 0:
            layer = assembly.select(leaf, terms[1], terms[2], 1 if is_last else width)
        else:
            layer = assembly.join(layer, leaf, terms, 1 if is_last else width)
    return fixed(layer)


def _read_table(transitions: Any) -> np.ndarray:
    """Return the next states as (state, symbol), with -1 for None."""
    rows = [
        _listed(row, "Each row of transitions", "symbol")
        for row in _listed(transitions, "transitions", "state")
    ]
    if len(widths := {len(row) for row in rows}) != 1 or 0 in widths:
        raise ValueError(
            f"The rows of transitions have the lengths {sorted(widths)}. Give every state an "
            "entry for each symbol, with None where it rejects the word."
        )
    name = "Each next state in transitions"
    return np.array([[-1 if k is None else _as_state(k, name, len(rows)) for k in r] for r in rows])


def _listed(items: Any, name: str, index: str) -> list[Any]:
    if isinstance(items, Mapping) and items.keys() == set(range(len(items))):
        return [items[k] for k in range(len(items))]
    if isinstance(items, Mapping | set | str) or not is_sequence(items):
        raise TypeError(f"{name} must be a list, with an entry for each {index} from 0 on.")
    return items.tolist() if hasattr(items, "tolist") else list(items)


def _as_state(value: Any, name: str, num_states: int) -> int:
    if (state := as_count(value, name, minimum=0)) >= num_states:
        raise ValueError(f"{name} must be one of the states 0 to {num_states - 1}, not {state}.")
    return state
