"""Samples of a squared circuit under any evidence, with discrete or continuous variables.

Gram matrices go up the tree of regions. Coming down, each child gets the state that
its parent leaves it, given the siblings already drawn and summing out the others.
That state is a vector while it is pure, and else a matrix. A draw so costs a few
evaluations of the squared circuit.

Each unit is scaled, row by row, to a mass of 1. Whatever then underflows has a
negligible probability, and exact zeros stay exact.
"""

import torch
from torch import Tensor

from tn2circ.engine.sampling.conditional.ascent import Messages
from tn2circ.engine.sampling.conditional.descent import Descent
from tn2circ.engine.sampling.conditional.tree import Tree
from tn2circ.engine.sampling.observations import Observations
from tn2circ.engine.store import Snapshot
from tn2circ.limits import check_size, chunks


def fill(
    samples: Tensor, given: Observations, snapshot: Snapshot, generator: torch.Generator | None
) -> None:
    """Complete `samples`, (draw, row, variable), by draws given each row's evidence."""
    tree = snapshot.memo(Tree, lambda: Tree(given.pattern, snapshot), owner=given.pattern)
    # Each chunk of rows is a walk over every region, so rather compute most messages twice.
    forgets = len(chunks(len(given.x), tree.row_bytes[False])) > 1 and bool(tree.blocks)
    check_size("A draw under this evidence", [tree.row_bytes[forgets]], 1, "Use fewer units.")
    for rows in chunks(len(given.x), tree.row_bytes[forgets]):
        messages = Messages(tree, given[rows], forgets)
        for draws in chunks(len(samples), tree.draw_bytes * len(given.x[rows])):
            Descent(messages, samples[draws, rows], generator).run()
