"""Whatever is made of arrays on a GPU is there too, and can be saved and exported from there."""

import numpy as np
import pytest
import torch

import tn2circ as t2c
from tests.devices import jobs
from tests.reference import assert_near
from tn2circ.layers import Hadamard, Sum
from tn2circ.leaves import Binomial, Gaussian, Spline, Table

X = [[0, 1], [1, 1]]
MAKERS = {
    "train": lambda a: t2c.TensorTrain([a(2, 3), a(3, 2)]),
    "continuous train": lambda a: t2c.TensorTrain(
        [a(4, 3), a(3, 4)], leaves=[Spline(0, 4), Spline(1, 4)]
    ),
    "ring": lambda a: t2c.TensorRing([a(2, 2, 3), a(3, 2, 2)]),
    "purified": lambda a: t2c.PurifiedTrain([a(1, 2, 2, 3), a(3, 2, 2, 1)]),
    "cp": lambda a: t2c.CP([a(2, 3), a(2, 3)]),
    "tucker": lambda a: t2c.Tucker(a(3, 1), [a(2, 3), a(2, 1)]),
    "network": lambda a: t2c.TensorNetwork([a(2, 3, 2), a(3, 2, 2)], ["aij", "ijb"], "ab"),
    "psd": lambda a: t2c.PSDModel(a(3).diag(), a(3, 2), lengthscale=[1, 2]),
    "layers": lambda a: t2c.Circuit(
        Sum([[1, 2]], Hadamard(Table(0, a(2, 2)), Gaussian(1, a(2), 1.0)))
    ),
    "binomial": lambda a: t2c.Circuit(
        Sum([[1, 2]], Hadamard(*(Binomial(k, 2, logits=a(2)) for k in (0, 1))))
    ),
    "hmm": lambda a: t2c.hmm(a(3), a(3, 3), a(3, 2), 2),
    "gaussian_mixture": lambda a: t2c.gaussian_mixture(a(3), a(3, 2), 0.5),
}


@pytest.mark.parametrize("name", MAKERS)
def test_a_source_stays_where_its_arrays_are_until_it_is_saved(name, gpu, tmp_path):
    def log_prob(source):
        return (source if hasattr(source, "log_prob") else t2c.Squared(source)).log_prob(X)

    def make(device):
        torch.manual_seed(0)
        return MAKERS[name](lambda *shape: torch.rand(shape, dtype=torch.float64).to(device))

    source, expected = make(gpu), log_prob(make("cpu")).detach()
    t2c.save(source, tmp_path / "source.safetensors")
    found, loaded = log_prob(source), log_prob(t2c.load(tmp_path / "source.safetensors"))
    assert found.device == gpu and loaded.is_cpu and repr(source)
    assert_near(found, expected)
    assert_near(loaded, expected)


@pytest.mark.parametrize("library", ["tensornetwork", "quimb", "tensorly"])
def test_an_export_has_the_same_values(library, gpu):
    pytest.importorskip(library)
    model = jobs.train(3)
    expected = t2c.to_tensor_train(model).dense()
    exported = getattr(t2c.interop, f"to_{library}")(model.to(gpu))
    assert_near(t2c.to_tensor_train(exported).dense(), expected)


def test_weights_and_data_on_the_gpu_are_taken(gpu):
    weights, data = torch.rand(2, 3, 2).double(), torch.randint(2, (40, 5))
    constraint = t2c.logic.cardinality(3, 1)
    expected = t2c.logic.count(constraint, weights).detach()
    assert_near(t2c.logic.count(constraint.to(gpu), weights.to(gpu)), expected)
    assert t2c.trees.chow_liu(data.to(gpu)) == t2c.trees.chow_liu(data)


@pytest.mark.long
def test_a_density_is_fitted_where_its_data_is(gpu):
    data = torch.from_numpy(np.column_stack([np.arange(60) % 2, np.linspace(0, 1, 60) ** 2]))
    log_probs = t2c.fit_density(data.to(gpu), time_budget=3, progress=False).log_prob(data)
    assert log_probs.device == gpu and log_probs.isfinite().all()
