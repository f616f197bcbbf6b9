import os
from pathlib import Path

import numpy as np
import pytest
import torch

import tn2circ as t2c
from tests.interop import states
from tests.reference import assert_near
from tn2circ.interop import from_itensor

h5py = pytest.importorskip("h5py")

DATA = Path(os.environ.get("TN2CIRC_DATA", "data"))


def typed(parent, name, kind):
    group = parent.create_group(name)
    group.attrs["type"] = np.bytes_(kind)
    return group


def write_chain(parent, name, cores, kind="MPS", storage="storage"):
    """Write cores as ITensor's manual describes, with axes in another order at each site."""
    group = typed(parent, name, kind)
    group["length"] = len(cores)
    for site, core in enumerate(cores):
        # Ids that differ in their last bits only, and links that all have the same tags.
        legs = [(100 + site, "Site"), (200 + site, "Purifier")][: core.ndim - 2]
        indices = [(site, "Link"), *legs, (site + 1, "Link")]
        order = np.roll(range(core.ndim), site)
        tensor = typed(group, f"{kind}[{site + 1}]", "ITensor")
        typed(tensor, storage, "Dense{ComplexF64}")["data"] = (
            core.numpy().transpose(order).flatten("F")
        )
        kept = [axis for axis in order if core.shape[axis] > 1]
        tensor["inds/length"] = len(kept)
        for k, axis in enumerate(kept, 1):
            index = tensor.create_group(f"inds/index_{k}")
            index["id"], index["plev"] = np.uint64(2**64 - 1 - indices[axis][0]), 0
            index["dim"], index["tags/tags"] = core.shape[axis], np.bytes_(indices[axis][1])
    return group


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.h5"


@pytest.mark.parametrize("storage", ["store", "storage"])
def test_an_mps_is_found_and_read(path, storage):
    cores = [*states.train().cores, *states.train().cores, *states.train().cores]
    with h5py.File(path, "w") as file:
        write_chain(file.create_group("run"), "psi", cores, storage=storage)
        write_chain(file, "H", cores, "MPO")
        file["energy"] = -1.0
    assert all(map(torch.equal, from_itensor(path).cores, cores))


def test_complex_numbers_as_the_cpp_library_writes_them(path):
    core = states.normal(1, 3, 1)
    with h5py.File(path, "w") as file:
        storage = write_chain(file, "psi", [core])["MPS[1]/storage"]
        del storage["data"]
        storage["data"] = torch.view_as_real(core.flatten()).numpy()
        storage["data"].attrs["__complex__"] = "1"
    assert from_itensor(path).cores[0].equal(core)


def test_a_purified_state_may_lack_purifiers(path):
    cores = [states.normal(*shape) for shape in [(1, 2, 3, 2), (2, 3, 1, 4), (4, 2, 2, 1)]]
    with h5py.File(path, "w") as file:
        write_chain(typed(file, "rho", "LPDO{MPO}"), "X", cores, "MPO")
    state = from_itensor(path)
    assert type(state) is t2c.PurifiedTrain and all(map(torch.equal, state.cores, cores))


def test_one_of_several_states_is_chosen_by_name(path):
    trains = {name: states.train().cores for name in "ab"}
    with h5py.File(path, "w") as file:
        for name, cores in trains.items():
            write_chain(file, name, cores)
    with pytest.raises(ValueError, match=r"'a' \(MPS\), 'b' \(MPS\).*`group`"):
        from_itensor(path)
    assert from_itensor(path, "/b").cores[1].equal(trains["b"][1])


def replace_data(group, **options):
    del group["MPS[2]/storage/data"]
    group["MPS[2]/storage"].create_dataset("data", dtype=complex, **options)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda g: g["MPS[2]/storage"].attrs.create("type", "BlockSparse{Float64}"), "BlockSparse"),
        (lambda g: g.attrs.create("type", "MPO"), r"'psi' \(MPO\)"),
        (lambda g: g.pop("MPS[3]"), "damaged"),
        (lambda g: g["length"].write_direct(np.array(2**60)), "damaged"),
        (lambda g: g["length"].write_direct(np.array(3)), "2 open ones"),
        (lambda g: replace_data(g, shape=(5,)), "Tensor 2 has 5 entries"),
        (lambda g: replace_data(g, shape=(2**40,), chunks=(8,)), "memory limit"),
    ],
)
def test_what_cannot_be_read_is_refused_with_the_reason(path, damage, message):
    with h5py.File(path, "w") as file:
        damage(write_chain(file, "psi", states.train().cores))
    with pytest.raises(ValueError, match=message):
        from_itensor(path)


@pytest.mark.skipif(not (DATA / "qst_circuit.h5").is_file(), reason="no qst_circuit.h5")
def test_an_mps_written_by_julia_has_its_known_values():
    dense = from_itensor(DATA / "qst_circuit.h5").dense()
    assert dense[0, 0, 0, 0].item() == pytest.approx(-0.36575342190 - 0.04181284425j, abs=1e-10)
    assert dense[1, 0, 0, 0].abs().item() ** 2 == pytest.approx(0.17949362198, abs=1e-10)


@pytest.mark.skipif(not (DATA / "lpdo_4.h5").is_file(), reason="no lpdo_4.h5")
def test_a_purified_state_written_by_julia_has_its_known_values():
    model = t2c.Squared(from_itensor(DATA / "lpdo_4.h5"))
    assert_near(model.log_partition(), -11.50745403321)
    assert model.log_prob([0] * 4).exp().item() == pytest.approx(0.03361914628, abs=1e-10)


@pytest.mark.parametrize("name", ["psi/length", "psi/MPS[2]", "psi/MPS[1]/inds/index_1/dim"])
def test_a_huge_data_set_in_the_wrong_place_is_not_read(path, name):
    with h5py.File(path, "w") as file:
        write_chain(file, "psi", states.train().cores)
        del file[name]
        file.create_dataset(name, [2**40], float)
    with pytest.raises(ValueError, match=r"not one value|damaged"):
        from_itensor(path)


def test_a_state_cannot_take_its_numbers_from_another_file(path):
    (other := path.with_name("private")).write_bytes(bytes(range(16)))
    with h5py.File(path, "w") as file:
        storage = write_chain(file, "psi", [torch.ones(1, 2, 1)])["MPS[1]/storage"]
        del storage["data"]
        storage.create_dataset("data", [2], "i8", external=str(other))
    with pytest.raises(ValueError, match="within this file"):
        from_itensor(path)
