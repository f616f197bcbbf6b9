"""Schmidt values, descending and up to a factor, without their vectors."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear

from tn2circ.limits import check_size
from tn2circ.linalg.factors import Factor, Node, absorb, across, triangle
from tn2circ.linalg.sweeps import canonical_form
from tn2circ.scaled.floats import double


def train_spectra(cores: Sequence[Tensor], cuts: Sequence[int]) -> list[Tensor]:
    """Return the values across each of some ascending cuts, which count the sites on the left."""
    if not cuts:
        return []
    ends = [Factor(cores[0].new_ones(1, 1, dtype=double(cores[0].dtype)), 0.0)]
    lefts, rights = list(ends), list(ends)
    for core in cores[: cuts[-1]]:
        lefts.append(absorb(Node((), core), [lefts[-1], None, None], 2)[0].reduced())
    for core in reversed(cores[cuts[0] :]):
        rights.append(absorb(Node((), core), [None, None, rights[-1]], 0)[0].reduced())
    return [torch.linalg.svdvals(across(lefts[k], rights[len(cores) - k])) for k in cuts]


def tree_spectrum(nodes: Sequence[Node], cut: int) -> Tensor:
    """Return the values between the legs -1 to -`cut` of a tree and its others, if both exist.

    In canonical form, a subtree on one side of the cut is the identity on its bond. So only
    the nodes with legs on both sides are contracted, each to a tensor (left, right, bond).
    """
    tensors, sides = canonical_form(nodes)[0], list[bool | None]()  # left, right, or None for both

    def sides_below(number: int) -> list[bool | None]:
        return [sides[k] if k >= 0 else -k <= cut for k in nodes[number].children]

    for number in range(len(nodes)):
        first, *others = set(sides_below(number))
        sides.append(None if others else first)
    # The centre moves down while all that it passes is on one side, as along a chain.
    root, above = len(nodes) - 1, set[bool | None]()
    while (below := sides_below(root)).count(None) == 1 and len({*below, *above}) <= 2:
        rest = triangle(tensors[root].movedim(axis := below.index(None), -1).flatten(0, -2))
        root, above = nodes[root].children[axis], {*below, *above} - {None}
        tensors[root] = linear(tensors[root], rest)

    joints: dict[int, Tensor] = {}
    for number in [k for k in range(root + 1) if sides[k] is None]:
        joint = tensors[number].reshape(1, 1, -1)
        parts = zip(
            nodes[number].children, sides_below(number), tensors[number].shape, strict=False
        )
        for child, side, size in parts:
            part = joints.pop(child) if side is None else side
            joint = _take_in(joint.unflatten(2, (size, -1)), part)
        joints[number] = joint
    return torch.linalg.svdvals(_take_in(joint[..., None], True in above)[..., 0])


def _take_in(joint: Tensor, part: bool | Tensor) -> Tensor:
    """Return (left, right, child, rest) as (left, right, rest), in bases without spare rank."""
    if isinstance(part, Tensor):
        shape = [*joint.shape[:2], *part.shape[:2], joint.shape[3]]
        check_size("The state across this cut", shape, 3 * joint.itemsize, "Compress it first.")
        joint = torch.einsum("lrcx,abc->larbx", joint, part).flatten(2, 3).flatten(0, 1)
    else:
        joint = joint.transpose(1, 2).flatten(0, 1) if part else joint.flatten(1, 2)
    for _ in range(2):
        joint = triangle(joint.flatten(1)).unflatten(1, joint.shape[1:]).transpose(0, 1)
    return joint
