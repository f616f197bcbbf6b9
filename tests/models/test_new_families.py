"""A family of leaves needs nothing outside its own file. This file has two."""

from dataclasses import dataclass

import pytest
import torch

import tn2circ as t2c
from tests.reference import assert_near
from tn2circ.layers import Array
from tn2circ.leaves.base import FAMILIES, NAMED
from tn2circ.leaves.basis import Basis, BasisLeaf, as_domain
from tn2circ.leaves.table import Formula, FormulaLeaf


@pytest.fixture
def families():
    @dataclass(frozen=True)
    class Monomials(Basis):
        name = "Monomial"
        lowest: int

        @property
        def degree(self):
            return self.lowest + self.num_units - 1

        def values(self, t):
            return torch.stack([t**k for k in range(self.lowest, self.degree + 1)], -1)

    class Monomial(BasisLeaf, name="monomial"):
        def __init__(self, variable, values, domain, lowest):
            super().__init__(variable, values)
            self.family = Monomials(self.num_states, as_domain(domain, variable), lowest)

        @classmethod
        def random(cls, variable, start):
            return cls(variable, 3, start.domain, 1), torch.ones(3), torch.ones(3)

    @dataclass(frozen=True)
    class Decays(Formula):
        name, num_parameters = "Decay", 1

        def log_table(self, parameters):
            return -parameters[0] * torch.arange(self.num_states)[:, None]

        def leaf(self, variable, arrays):
            return Decay(variable, self.num_states, *arrays)

    class Decay(FormulaLeaf, name="decay"):
        def __init__(self, variable, num_states, rates):
            self.parameters = (Array.of(rates, "rates"),)
            self.family = Decays(len(rates), num_states).checked(variable)
            super().__init__(variable, len(rates))

        @classmethod
        def random(cls, variable, start):
            rates = start.spread(start.num_units)
            return cls(variable, start.states_of(variable), rates), None, None

    yield Monomial, Decay
    for name in ("Monomial", "Decay"):
        FAMILIES.pop(name, None), NAMED.pop(name.lower())


def test_new_families_are_integrated_converted_and_saved(families, tmp_path):
    monomial, decay = families
    leaves = [monomial(0, 1, (0, 1), 2), decay(1, 3, torch.tensor([0.5]).double())]
    t2c.save(t2c.TensorTrain(torch.ones(2, 1, 1, 1), leaves=leaves), path := tmp_path / "file")
    z = t2c.Squared(t2c.load(path)).log_partition().exp()
    assert_near(z, (1 + torch.e**-1 + torch.e**-2) / 5)

    circuit = t2c.random_circuit((0, 1), units=2, leaf=["monomial", "decay"], num_states=4)
    x = t2c.Squared(circuit).sample(5)
    for source in (t2c.to_tensor_train(circuit), circuit):
        t2c.save(source, path)
        assert_near(t2c.to_circuit(t2c.load(path))(x), circuit(x).detach(), torch.float32)
    del FAMILIES["Decay"]
    with pytest.raises(ValueError, match=r"'Decay' is unknown.*import that first"):
        t2c.load(path)
