"""An einsum as a sequence of pairwise products, in the order that opt_einsum finds best."""

import functools
import math
from collections.abc import Sequence

import opt_einsum

from tn2circ.scaled.pairing import Labels, Pairing, roles

_MAX_GROWTH = 8  # of an intermediate result, over the largest operand
_MAX_EXHAUSTIVE = 8  # operands
_NOMINAL_ROWS = 256  # paths are chosen once, for a batch of this size


@functools.lru_cache(maxsize=4096)
def contraction_path(
    inputs: tuple[Labels, ...], output: Labels, sizes: Labels, has_rows: tuple[bool, ...]
) -> tuple[tuple[int, int, Pairing], ...]:
    """Return the steps (left, right, pairing) of an einsum of two or more operands.

    Operands are numbered in order, and each step's result takes the next number.
    opt_einsum chooses the order.
    """
    path = _path(inputs, output, sizes, has_rows, _NOMINAL_ROWS)
    largest = max(math.prod(sizes[k] for k in labels) for labels in (*inputs, output))
    if max(pairing.num_units for *_, pairing in path) > _MAX_GROWTH * largest and any(has_rows):
        # Work shared by all rows cannot be split to fit the budget, so it must not be large.
        return _path(inputs, output, sizes, has_rows, 2)
    return path


def _path(
    inputs: tuple[Labels, ...],
    output: Labels,
    sizes: Labels,
    has_rows: tuple[bool, ...],
    num_rows: int,
) -> tuple[tuple[int, int, Pairing], ...]:
    labels = [tuple(k for k in operand if sizes[k] > 1) for operand in inputs]
    output = tuple(k for k in output if sizes[k] > 1)
    rows, pending, steps = list(has_rows), list(range(len(inputs))), []
    for positions in _optimal_order(labels, output, (*sizes, num_rows), rows):
        group = [pending.pop(position) for position in sorted(positions, reverse=True)]
        while len(group) > 1:
            left, right = sorted((group.pop(), group.pop()), key=lambda k: not rows[k])
            kept = (*output, *(label for k in pending + group for label in labels[k]))
            natural = sum(roles(labels[left], labels[right], kept), ())
            if not pending and not group:
                natural = output
            elif set(labels[left]) <= set(natural):
                # An elementwise product is fastest with its longest axis innermost.
                natural = tuple(sorted(natural, key=sizes.__getitem__))
            steps.append((left, right, Pairing(labels[left], labels[right], natural, sizes)))
            group.append(len(labels))
            labels.append(natural)
            rows.append(rows[left])
        pending += group
    return tuple(steps)


def _optimal_order(
    inputs: list[Labels], output: Labels, sizes: Labels, has_rows: list[bool]
) -> Sequence[Sequence[int]]:
    if len(inputs) == 2:
        return [(0, 1)]
    row = len(sizes) - 1
    terms = [
        (row,) * rows + labels
        for labels, rows in zip([*inputs, output], [*has_rows, any(has_rows)], strict=True)
    ]
    *subscripts, result = ("".join(map(opt_einsum.get_symbol, term)) for term in terms)
    shapes = [[sizes[label] for label in term] for term in terms[:-1]]
    # By operations alone, a large elementwise product can look as good as a matrix product.
    strategy = opt_einsum.DynamicProgramming(minimize="combo", search_outer=True)
    strategy = strategy if len(inputs) <= _MAX_EXHAUSTIVE else "auto"
    equation = f"{','.join(subscripts)}->{result}"
    return opt_einsum.contract_path(equation, *shapes, shapes=True, optimize=strategy)[0]
