import json
import os
import pickle
import stat

import numpy as np
import pytest
import safetensors.numpy
import torch
from safetensors import safe_open

import tn2circ as t2c
from tests.storage.objects import assert_identical, build
from tn2circ.storage import load, save
from tn2circ.storage.formats import native


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def rewrite(path, name, change):
    """Write an object's file as another program might: changed, and without a checksum."""
    save(build(name), path)
    with safe_open(path, "numpy") as file:
        metadata = file.metadata()
    arrays, records = safetensors.numpy.load_file(path), json.loads(metadata.pop("objects"))
    del metadata["crc32"]
    change(records, arrays, metadata)
    safetensors.numpy.save_file(arrays, path, {"objects": json.dumps(records)} | metadata)


def test_the_checksum_is_optional(path):
    rewrite(path, "mixture", lambda *_: None)
    assert_identical(load(path), build("mixture"))


def test_any_truncation_or_flipped_bit_is_refused(path):
    save(build("train"), path)
    whole = path.read_bytes()
    for position in range(0, len(whole), 5):
        flipped = bytearray(whole)
        flipped[position] ^= 1 << position % 8
        path.write_bytes(whole[:position])
        with pytest.raises(ValueError, match=r"model\.safetensors.*(truncated|empty|starts with)"):
            load(path)
        path.write_bytes(flipped)
        try:
            loaded = load(path)
        except ValueError:
            continue
        assert_identical(loaded, build("train"))  # the name of the checksum itself was hit


def first(records, kind):
    return next(record for record in records if record["kind"] == kind)


def squares(records, *_):
    records += [{"kind": "Square", "operand": len(records) - 1 + k} for k in range(60)]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("cp", lambda r, a, m: m.update(version="2"), "version 2.*newer"),
        ("cp", lambda r, a, m: m.pop("format"), "state_dict"),
        ("cp", lambda r, a, m: m.update(objects="[" * 10**5), "damaged"),
        ("cp", lambda r, a, m: r[0].update(kind="os.system"), "'os.system' is unknown"),
        ("cp", lambda r, a, m: r[0].update(log_scale=1), "'log_scale' is missing or unknown"),
        ("cp", lambda r, a, m: r[0].update(factors=["0", "0"]), "used twice"),
        ("cp", lambda r, a, m: r[0].update(factors=["0"]), "belong to nothing"),
        ("cp", lambda r, a, m: a.update({"1": np.ones((3, 5))}), "Factor 1 has rank 5"),
        ("cp", lambda r, a, m: a.update({"1": np.ones((3, 2), int)}), "I64"),
        ("circuit", lambda r, a, m: a["0"].fill(np.nan), "holds nan"),
        ("circuit", lambda r, a, m: first(r, "Weight").update(stop=9), "does not fit"),
        ("circuit", lambda r, a, m: r[-1]["nodes"].reverse(), "does not come before"),
        ("circuit", lambda r, a, m: r[-1]["nodes"][0].__setitem__(2, 2**40), "memory limit"),
        ("circuit", squares, "memory limit"),
        ("hidden", lambda r, a, m: r[-1].update(circuit=len(r) - 1), "no.* earlier object"),
        ("families", lambda r, a, m: first(r, "Spline").update(domain=[1, 0]), "low < high"),
        ("monotone", lambda r, a, m: r[-2].update(reads_abs=False), "non-negative"),
    ],
)
def test_an_inconsistent_file_is_refused_with_the_reason(path, name, change, message):
    rewrite(path, name, change)
    with pytest.raises(ValueError, match=message):
        load(path)


def test_a_file_beyond_the_memory_limit_is_not_read(path):
    save(t2c.TensorTrain([torch.ones(10_000)]), path)
    with t2c.memory_limit(30_000), pytest.raises(t2c.TooLargeError, match="This file needs 39"):
        load(path)


class Trap:
    def __reduce__(self):
        return pytest.fail, ("The pickle was run.",)


@pytest.mark.parametrize(
    "write",
    [
        lambda stream: pickle.dump(Trap(), stream),
        lambda stream: torch.save(Trap(), stream),
        lambda stream: np.savez(stream, core_0=np.array([Trap()])),
        lambda stream: np.save(stream, np.ones(3)),
    ],
)
def test_pickles_and_other_files_are_refused(path, write):
    with path.open("wb") as stream:
        write(stream)
    with pytest.raises(ValueError, match="Cannot load"):
        load(path)


class Subclass(t2c.Squared):
    pass


def diverged():
    model = build("hidden")
    model.circuit.store.weights.data[0] = torch.nan
    return model


def broken():
    train = build("train")
    del train.cores[1]
    return train


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (diverged, "holds nan"),
        (broken, "right rank 2"),
        (lambda: build("monotone").half(), "float16"),
        (lambda: Subclass(build("cp")), "Subclass"),
        (lambda: build("train").cores, r"TensorTrain\(cores\)"),
        (lambda: "other.safetensors", "object first"),
    ],
)
def test_what_would_not_load_never_replaces_a_file(path, make, message):
    save(build("cp"), path)
    with pytest.raises((TypeError, ValueError), match=message):
        save(make(), path)
    assert_identical(load(path), build("cp"))
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("name", ["model.safetensors", "cores.npz"])
def test_a_full_disk_leaves_the_old_file(tmp_path, name, monkeypatch):
    save(build("purified"), path := tmp_path / name)

    def fail(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="No space"):
        save(build("train"), path)
    assert_identical(load(path), build("purified"))
    assert list(tmp_path.iterdir()) == [path]


def test_saving_keeps_links_and_permissions(path):
    path.touch(0o600)
    (link := path.with_name("latest")).symlink_to(path)
    save(build("cp"), link)
    assert link.is_symlink() and stat.S_IMODE(path.stat().st_mode) == 0o600
    assert_identical(load(path), build("cp"))


def test_a_structure_that_safetensors_could_not_read_is_not_written(path, monkeypatch):
    monkeypatch.setattr(native, "_MAX_HEADER", 1000)
    with pytest.raises(ValueError, match="safetensors allows 1000 bytes"):
        save(build("mixture"), path)


def test_a_read_only_file_is_kept(path, monkeypatch):
    save(build("cp"), path)
    monkeypatch.setattr(os, "access", lambda *_: False)  # no mode would stop root
    with pytest.raises(PermissionError, match="read-only"):
        save(build("train"), path)


def test_a_path_that_cannot_be_written_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent.model"):
        save(build("cp"), tmp_path / "absent" / "model")
    with pytest.raises(ValueError, match="is a folder"):
        save(build("cp"), tmp_path)
    with pytest.raises(ValueError, match=r"Cannot write \.h5"):
        save(build("cp"), tmp_path / "model.h5")
