import pytest
import torch

from tn2circ import trees


def variables(tree):
    return trees.fold(
        tree, lambda variable: [variable], lambda lists: [k for own in lists for k in own]
    )


def test_small_trees():
    assert trees.chain(1) == trees.balanced(1) == trees.random(1) == trees.quad(1, 1) == 0
    assert trees.chain(4) == (((0, 1), 2), 3)
    assert trees.balanced(5) == (((0, 1), 2), (3, 4))
    assert trees.quad(2, 4) == ((0, 1, 4, 5), (2, 3, 6, 7))
    assert trees.quad(3, 3) == ((0, 1, 3, 4), (2, 5), (6, 7), 8)


@pytest.mark.parametrize(("height", "width"), [(1, 9), (7, 1), (5, 13), (28, 28)])
def test_every_node_of_a_quad_tree_is_a_rectangle(height, width):
    def check(children):
        pixels = [pixel for child in children for pixel in child]
        rows, columns = {k // width for k in pixels}, {k % width for k in pixels}
        assert len(children) <= 4
        assert len(pixels) == (max(rows) - min(rows) + 1) * (max(columns) - min(columns) + 1)
        return pixels

    assert sorted(trees.fold(trees.quad(height, width), lambda k: [k], check)) == [
        *range(height * width)
    ]


def test_a_random_tree_has_each_variable_once_and_follows_its_seed():
    a, b, c = (trees.random(20, generator=torch.Generator().manual_seed(s)) for s in (1, 1, 2))
    assert a == b != c
    assert sorted(variables(a)) == list(range(20))


def test_a_tree_may_be_deeper_than_the_stack():
    assert trees.fold(trees.chain(100_000), lambda _: 1, sum) == 100_000
