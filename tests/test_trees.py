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


def walk(parents, count=3000):
    """Return rows in which each variable mostly copies its parent, which is listed before it."""
    x = torch.randint(3, (count, len(parents)))
    for variable, parent in parents.items():
        if parent is not None:
            x[:, variable] = x[:, parent].where(torch.rand(count) < 0.7, x[:, variable])
    return x


def edges(tree):
    found = set()

    def merge(variables):
        found.update(frozenset([child, variables[-1]]) for child in variables[:-1])
        return variables[-1]

    return trees.fold(tree, lambda variable: variable, merge), found


@pytest.mark.parametrize("kind", ["states", "missing", "continuous"])
def test_chow_liu_finds_the_tree_and_its_centre(kind):
    parents = {6: None, 2: 6, 4: 2, 0: 4, 5: 0, 1: 4, 3: 1}
    x = walk(parents)
    if kind != "states":
        noise = torch.rand(x.shape)
        x = x.where(noise < 0.6, torch.nan) if kind == "missing" else 1e6 * (x + noise)
    expected = {frozenset(pair) for pair in parents.items() if pair[1] is not None}
    assert edges(trees.chow_liu(x)) == (4, expected)


def test_the_spectral_order_finds_a_shuffled_chain():
    order = [3, 7, 0, 5, 1, 6, 2, 4]
    x = walk(dict(zip(order, [None, *order], strict=False)))
    found = trees.spectral_order(torch.cat([x, torch.zeros(len(x), 1)], 1))
    assert [k for k in found if k < 8] in (order, order[::-1])
    assert trees.chain(order[:3]) == ((3, 7), 0)


@pytest.mark.parametrize("most", [0, 64], ids=["counted", "multiplied"])
def test_mutual_information_uses_the_rows_that_hold_both(most, monkeypatch):
    monkeypatch.setattr(trees, "_BINS_FOR_PRODUCT", most)
    x = [[0, 5, 1], [1, 9, 1], [0, 5, 1], [1, 9, 1], [0, torch.nan, 1]]
    shares, ln2 = torch.tensor([0.6, 0.4]).double(), torch.tensor(2.0).double().log()
    expected = [[-shares.xlogy(shares).sum(), ln2, 0], [ln2, ln2, 0], [0, 0, 0]]
    torch.testing.assert_close(trees.mutual_information(x), torch.tensor(expected).double())


@pytest.mark.parametrize("x", [[[1]], [[0, 0, 0]] * 2, [[torch.nan, 1], [torch.nan, 0]]])
def test_data_without_information_still_give_every_variable(x):
    assert sorted(variables(trees.chow_liu(x))) == [*range(len(x[0]))]
    assert sorted(trees.spectral_order(x)) == [*range(len(x[0]))]


def test_a_column_that_few_rows_hold_is_no_hub():
    x = (torch.rand(2000, 5) < 0.2).long().cumsum(1) % 2
    noise = torch.randn(2000, 1).masked_fill(torch.arange(2000)[:, None] >= 12, torch.nan)
    table = trees.mutual_information(torch.cat([x, noise], 1), weighted=True)
    assert table[5, :5].max() < table[:5, :5].diagonal(1).min() / 10
