import copy
import dataclasses
import inspect
import pickle
from pathlib import Path

import pytest
import torch

import tn2circ as t2c
from tests import cases
from tests.reference import DTYPES, assert_near, random_cores
from tests.storage.objects import RECIPES, assert_identical, assert_same_bits, build, values
from tn2circ import logic, networks
from tn2circ.circuit import slopes
from tn2circ.graph import expressions, nodes, weaving
from tn2circ.layers import Sum
from tn2circ.leaves import Indicator, Table
from tn2circ.leaves.base import FAMILIES, Family, Leaf
from tn2circ.models.model import Model
from tn2circ.storage import features, load, save
from tn2circ.storage.kinds import KINDS, kind_named
from tn2circ.storage.records import encode

# Only operators and queries make these, so a file holds the operator instead.
NEVER_SAVED = {
    expressions.Marginal,
    nodes.Concat,
    nodes.Identity,
    nodes.Ones,
    nodes.Power,
    nodes.Scale,
    slopes.Slope,
    slopes.Varied,
    weaving.Sandwich,
}


@pytest.fixture
def reloaded(tmp_path):
    def round_trip(obj):
        save(obj, tmp_path / "model.safetensors")
        return load(tmp_path / "model.safetensors")

    return round_trip


def descendants(cls):
    below = {k for child in cls.__subclasses__() for k in (child, *descendants(child))}
    public = {k for k in below if not k.__name__.startswith("_")}
    return {k for k in public if k.__module__.startswith("tn2circ.") and not inspect.isabstract(k)}


def test_every_class_is_a_kind():
    operations = {k for k in vars(nodes).values() if dataclasses.is_dataclass(k)}
    classes = {k for k in operations if k.__module__ == nodes.__name__}
    classes |= {getattr(networks, name) for name in networks.__all__}
    classes |= descendants(Model) | descendants(expressions.Expression)
    assert classes - NEVER_SAVED == {kind.cls for kind in KINDS.values()} - {Leaf, features.Tied}
    assert descendants(Family) <= set(FAMILIES.values()) and not KINDS.keys() & FAMILIES


def test_every_kind_has_a_recipe_and_a_place_in_the_manual():
    names = {*KINDS, *(family.name for family in descendants(Family))}
    assert {record["kind"] for name in RECIPES for record in encode(build(name))[0]} == names
    manual = (Path(__file__).parents[2] / "docs" / "files.md").read_text("utf-8").splitlines()
    for name in names:
        (row,) = (line for line in manual if f"`{name}`" in "".join(line.split("|")[1:2]))
        assert all(f"`{field}`" in row for field in kind_named(name).fields)


@pytest.mark.parametrize("name", RECIPES)
def test_every_kind_comes_back_bit_for_bit(name, reloaded):
    assert_identical(reloaded(build(name)), build(name))


@pytest.mark.parametrize("name", RECIPES)
def test_files_of_version_1_still_open(name):
    """For a new recipe, `save(build(name), path)` makes the file. Never write one again."""
    loaded = load(Path(__file__).parent / "version-1" / f"{name}.safetensors")
    original = build(name)
    assert type(loaded) is type(original)
    if isinstance(original, torch.nn.Module):  # a later release may lay its parameters out anew
        assert num_trained(loaded) == num_trained(original)
    else:
        assert_same_bits(vars(loaded), vars(original))
    assert_near(values(loaded), values(original).detach(), values(original).dtype)


def num_trained(module):
    return sum(parameter.numel() for parameter in module.parameters() if parameter.requires_grad)


@pytest.mark.parametrize("name", cases.BUILDERS)
def test_every_circuit_of_the_contract_keeps_its_graph(name, reloaded):
    circuit, _ = cases.build(name, DTYPES[len(name) % 4])
    loaded = reloaded(circuit)
    assert list(loaded.expression.graph) == list(circuit.expression.graph)
    assert_same_bits(loaded.state_dict(), circuit.state_dict())


@pytest.mark.parametrize("name", ["operators", "families", "constrained", "mixture"])
def test_copies_share_and_train_as_the_original_does(name, reloaded):
    original = build(name)
    copies = [reloaded(original), copy.deepcopy(original), pickle.loads(pickle.dumps(original))]
    for module in [original, *copies]:
        values(module).abs().sum().backward()
        torch.optim.SGD(module.parameters(), lr=1e-4).step()
    assert not values(original).equal(values(build(name)))
    copies.append(build(name))
    copies[-1].load_state_dict(original.state_dict())
    for module in copies:
        assert_identical(module, original)


def test_a_mixture_shares_its_weights_with_its_mass(reloaded):
    mixture = build("mixture")
    model = mixture.constrain(mixture.mass)
    assert_identical(reloaded(model), model)


def test_a_loaded_power_still_checks_what_it_relies_on(reloaded):
    table = t2c.Circuit(Sum([[1.0, 0.0], [0.0, 2.0]], Indicator(0, 2)))
    root = reloaded(t2c.power(table, 0.5))
    (weights,) = root.parameters()
    weights.data *= -1
    with pytest.raises(ValueError, match="non-negative"):
        root([0])
    weights.data.fill_(1)
    with pytest.raises(t2c.IntractableError, match="zero pattern"):
        root([0])


def test_a_logical_constraint_stays_fixed(reloaded):
    for constraint in [logic.cardinality(3, 1), logic.from_automaton([[0, 1], [1, 0]], 0, [1], 3)]:
        model = t2c.Squared(t2c.TensorTrain(random_cores([2] * 3, 2))).constrain(constraint)
        assert_identical(reloaded(model), model)


def test_a_change_of_dtype_is_kept(reloaded):
    assert reloaded(t2c.Circuit(Indicator(0, 2)).float()).dtype == torch.float32
    model = build("mixture").float()
    assert_identical(reloaded(model), model)


def test_extreme_numbers_keep_their_bits(reloaded):
    train = t2c.TensorTrain([[-0.0, 5e-324, 1.7976931348623157e308]], log_scale=-1e300 / 3)
    assert_same_bits(vars(reloaded(train)), vars(train))


def test_a_chain_deeper_than_the_stack(reloaded):
    circuit = t2c.to_circuit(t2c.TensorTrain(random_cores([2] * 1500, 2)))
    assert reloaded(circuit).store.weights.equal(circuit.store.weights)


@pytest.mark.parametrize("name", [None, 0.5, ("id", 2**64)])
def test_names_that_the_format_lacks_become_numbers(name, reloaded):
    network = t2c.TensorNetwork([torch.rand(2, 3)], [["a", name]], [name, "a"])
    loaded = reloaded(network)
    assert loaded.variables == (1, 0) and loaded.dense().equal(network.dense())


def test_a_loaded_model_does_not_depend_on_its_file(tmp_path):
    save(build("hidden"), path := tmp_path / "ψ 1")
    loaded = load(str(path))
    path.write_bytes(bytes(path.stat().st_size))
    assert_identical(loaded, build("hidden"))


def test_another_librarys_object_is_saved_as_its_network(reloaded):
    pytest.importorskip("tensornetwork")
    train = t2c.TensorTrain(random_cores([2, 3], 2))
    assert_identical(reloaded(t2c.interop.to_tensornetwork(train)), train)


def test_a_mixture_and_its_own_mass_stay_tied(reloaded):
    parts = [t2c.Squared(t2c.TensorTrain.random([2, 3], 2)) for _ in range(2)]
    mixture = t2c.Mixture(parts, [1, 2])
    model = reloaded(reloaded(mixture.constrain(mixture.mass)))
    assert len(list(model.parameters())) == len(list(mixture.parameters()))


def test_the_logarithm_of_a_mass_with_signed_weights(reloaded):
    signed, plain = (t2c.Circuit(Table(0, values)) for values in ([[-1], [0]], [[0], [2]]))
    logarithm = t2c.log(t2c.add(t2c.square(signed), plain))
    assert_identical(reloaded(logarithm), logarithm)
