import itertools
import math

import numpy as np
import pytest
import torch

import tn2circ as t2c
from tests.reference import assert_near, naive_train, random_cores

TAB = [[1, 2], [3, 4]]


@pytest.mark.parametrize("layout", ["".join(axes) for axes in itertools.permutations("lsr")])
@pytest.mark.parametrize("squeezes", [False, True])
def test_every_layout_gives_the_same_train(layout, squeezes):
    cores = random_cores([2, 2, 2], 2)  # the shapes tell nothing
    given = [core.permute(["lsr".index(axis) for axis in layout]) for core in cores]
    if squeezes:
        given = [given[0].squeeze(layout.index("l")), given[1], given[2].squeeze(layout.index("r"))]
    train = t2c.MPS(given, layout=layout)
    assert all(map(torch.equal, train.cores, cores))
    assert (train.shape, train.ranks) == ((2, 2, 2), (2, 2))


@pytest.mark.parametrize("core", [[1, 2], [[[1], [2]]], [[1, 2]], [[1], [2]]])
def test_a_single_site_may_lack_either_end(core):
    assert t2c.TensorTrain([core]).dense().tolist() == [1, 2]


def test_constructors_copy_detach_and_promote():
    first, second = torch.ones(1, 2, 2, requires_grad=True), np.ones((2, 3), np.complex64)[::-1]
    train = t2c.TensorTrain([first, second])
    second[:], first.data[:] = 0, 0
    assert train.dtype == torch.complex64 and not train.cores[0].requires_grad
    assert train.dense().tolist() == [[2] * 3] * 2


def test_scales_outside_the_factors_count():
    assert t2c.CP([np.eye(2)] * 2, [2, -3]).dense().tolist() == [[2, 0], [0, -3]]
    cores = random_cores([2, 3], 2)
    assert_near(t2c.TensorTrain(cores, log_scale=2).dense(), naive_train(cores) * math.e**2)


def test_a_partial_tucker_leaves_the_other_modes_alone():
    tucker = t2c.Tucker(TAB, [[[1, 0], [0, 1], [1, 1]]], modes=[1])
    assert tucker.dense().tolist() == [[1, 2, 3], [3, 4, 7]]


@pytest.mark.parametrize("scale", [1, 1e-200])
@pytest.mark.parametrize("states", [{3: 2, 0: 5, 1: 2}, {2: 6}, {1: 4, 2: 1}, {}])
def test_tucker_factors_may_shrink_some_modes_and_grow_others(states, scale):
    core = expected = torch.randn(2, 3, 4, 5, dtype=torch.complex128)
    factors = [torch.randn(n, core.shape[k], dtype=core.dtype) for k, n in states.items()]
    for mode, factor in zip(states, factors, strict=True):
        expected = torch.tensordot(factor, expected, ([1], [mode])).movedim(0, mode)
    scale = scale if factors else 1
    factors[:1] = [factor / scale for factor in factors[:1]]
    torch.testing.assert_close(t2c.Tucker(core * scale, factors, modes=[*states]).dense(), expected)


@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 1e30), (torch.float64, 1e300)])
def test_dense_survives_extreme_partial_products(dtype, size):
    scales = [size, size, size, 1 / size, 1 / size, 1 / size]
    factors = [torch.tensor([[1], [2]], dtype=dtype) * scale for scale in scales]
    expected = naive_train([torch.tensor([[[1.0], [2.0]]])] * 6)
    core = torch.ones([1] * 6, dtype=dtype)
    for network in (
        t2c.CP(factors),
        t2c.MPS([f[None] for f in factors]),
        t2c.Tucker(core, factors),
    ):
        assert_near(network.dense(), expected, dtype)


def test_a_dense_tensor_too_large_is_refused():
    factors = [torch.ones(1000, 1)] * 5
    for network in (
        t2c.TensorTrain.random([2] * 2000, 1),
        t2c.CP(factors),
        t2c.Tucker(torch.ones([1] * 5), factors),
    ):
        with pytest.raises(t2c.TooLargeError, match=r"needs .* limit is 4 GiB.*memory_limit"):
            network.dense()


def test_a_random_train_follows_its_arguments():
    a, b = (
        t2c.MPS.random([2, 3, 4], [2, 5], generator=torch.Generator().manual_seed(3)) for _ in "ab"
    )
    assert (a.shape, a.ranks, a.dtype) == ((2, 3, 4), (2, 5), torch.get_default_dtype())
    assert torch.equal(a.dense(), b.dense())


def test_a_negative_eigenvalue_at_rounding_level_is_accepted():
    vectors = torch.randn(6, 2)
    matrix = vectors @ vectors.T
    assert torch.linalg.eigvalsh(matrix.double())[0] < 0
    assert t2c.to_circuit(t2c.PSDModel(matrix, torch.randn(6, 1))).num_outputs == 2


def ones(*shapes):
    return [torch.ones(shape) for shape in shapes]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: t2c.MPS(ones((1, 2, 3), (4, 2, 1))), "Core 0 has right rank 3, but core 1 .* 4"),
        (lambda: t2c.MPS(ones((2, 2, 3), (3, 2, 1))), "Core 0 has left rank 2"),
        (lambda: t2c.MPS(ones((1, 2, 3), (3, 2, 2))), "Core 1 has right rank 2"),
        (lambda: t2c.MPS(ones((2, 2), (2, 2), (2, 2))), r"Core 1 .* \(left, state, right\)"),
        (lambda: t2c.MPS(ones((1, 0, 1))), "size 1 or more"),
        (lambda: t2c.MPS([[[1, 2]], [[1], [math.inf]]]), r"Core 1 holds inf at index \(1, 0, 0\)"),
        (lambda: t2c.MPS([]), "empty"),
        (lambda: t2c.MPS([[1]], layout="lpr"), "letters l, s and r"),
        (lambda: t2c.MPS([[1]], log_scale=math.nan), "log_scale"),
        (lambda: t2c.MPS.random([2, 2], [1, 2]), "2 entries"),
        (lambda: t2c.CP(ones((2, 3), (2, 4))), "Factor 1 has rank 4"),
        (lambda: t2c.CP([1, 2], ones((2, 2), (3, 2))), "and then any weights"),
        (lambda: t2c.CP(ones((2, 3)), [1, 2]), "one weight for each"),
        (lambda: t2c.CP(ones((2, 1)), [math.nan]), "weights holds nan"),
        (lambda: t2c.Tucker(TAB, ones((3, 2))), "modes="),
        (lambda: t2c.Tucker(TAB, ones((3, 2), (2, 3))), "Factor 1 has rank 3, but axis 1"),
        (lambda: t2c.Tucker(TAB, ones((3, 2)), modes=[2]), "from 0 to 1"),
        (lambda: t2c.PSDModel([[1, 2], [2, 1]], [[0], [1]]), r"eigenvalue -1\."),
        (lambda: t2c.PSDModel([[1, 1], [0, 1]], [[0], [1]]), "not symmetric"),
        (lambda: t2c.PSDModel([[1]], [[0], [1]]), "2 anchors"),
        (lambda: t2c.PSDModel([[1]], [0]), r"\(anchor, variable\)"),
        (lambda: t2c.PSDModel([[1]], [[0]], lengthscale=0), "positive"),
        (lambda: t2c.PSDModel([[1]], [[0]], lengthscale=[1, 2]), "each of the 1 variables"),
    ],
)
def test_bad_networks_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_mapping_is_not_read_as_its_keys():
    with pytest.raises(TypeError, match="cores must be a list, not a dict"):
        t2c.MPS({0: [1, 2]})
