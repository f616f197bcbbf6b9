import contextlib
import os

import numpy as np
import pytest
import torch

import tn2circ as t2c
from tests.reference import assert_fits, assert_near
from tests.storage.objects import RECIPES, build
from tn2circ.cli import main
from tn2circ.storage import load, save

TAB = t2c.Tucker([[1, 2], [3, 4]], [], modes=[])


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Return a function that runs a command line beside the file `tab`, and gives its output."""
    monkeypatch.chdir(tmp_path)
    save(TAB, "tab")
    np.save("rows.npy", np.asfortranarray([[0, np.nan], [np.nan, 0], [1, 1]]))

    def command(line, fails=False):
        try:
            status = main(line.split())
        except SystemExit as stop:
            status = stop.code
        output, errors = capsys.readouterr()
        assert (status != 0, errors.count("\n")) == (fails, int(fails))
        return errors if fails else output

    return command


def table(text):
    return torch.tensor(np.loadtxt(text.splitlines(), ndmin=2))


@pytest.mark.parametrize("name", RECIPES)
def test_info_describes_every_kind(run, name):
    save(obj := build(name), "file")
    assert run("info file").startswith(f"kind: {type(obj).__name__}\nvariables: ")


def test_info_gives_the_sizes_and_log_z(run):
    run("convert tab model --to squared")
    *lines, log_z = run("info model").splitlines()
    assert lines[1:] == ["variables: 2", "states: 2 for {0, 1}", "parameters: 4", "dtype: float64"]
    assert float(log_z.removeprefix("log Z: ")) == pytest.approx(np.log(30))


def test_info_describes_a_network_that_is_too_wide_for_a_circuit(run):
    indices = [[k, *(frozenset([k, j]) for j in range(6) if j != k)] for k in range(6)]
    save(t2c.TensorNetwork([torch.ones([2] * 6)] * 6, indices, range(6)), "wide")
    with t2c.memory_limit(10_000):
        assert "parameters: 384" in run("info wide")
        assert "this network" in run("sample wide 1", fails=True)


@pytest.mark.parametrize("kind", ["train", "ring", "cp", "tucker", "network"])
def test_convert_keeps_the_tensor(run, kind):
    run(f"convert tab out --to {kind}")
    assert kind in type(load("out")).__name__.lower()
    assert_near(load("out").dense(), TAB.dense())


def test_convert_compresses_and_reports_the_error(run):
    error = float(run("convert tab out.npz --max-rank 1").split()[-1])
    assert load("out.npz").ranks == (1,)
    assert error == pytest.approx(
        (load("out.npz").dense() - TAB.dense()).norm().item() / 30**0.5, rel=0.01
    )


def test_convert_reads_an_itensor_file(run):
    itensor = pytest.importorskip("tests.interop.test_itensor")
    cores = build("train").cores
    with itensor.h5py.File("states.h5", "w") as file:
        itensor.write_chain(file, "psi", cores)
        itensor.write_chain(file, "phi", cores[:1])
    run("convert states.h5 psi.npz --group psi")
    assert all(map(torch.equal, load("psi.npz").cores, cores))


def test_score_sums_out_what_is_missing(run):
    assert_near(table(run("score tab rows.npy")).exp(), [[1 / 6], [1 / 3], [8 / 15]])
    assert float(run("score tab rows.npy --mean")) == pytest.approx(np.log(8 / 270) / 3)
    assert run("score tab rows.npy --monotone -o out.npy") == ""
    assert np.exp(np.load("out.npy")) == pytest.approx([0.3, 0.4, 0.4])


def test_samples_fit_and_follow_the_seed(run):
    run("sample tab 3000 --seed 1 -o out.npy")
    samples = torch.tensor(np.load("out.npy"))
    assert_fits(samples, TAB.dense() ** 2)
    assert table(run("sample tab 3000 --seed 1")).long().equal(samples)
    assert run("sample tab 100") != run("sample tab 100")


def test_samples_complete_given_rows(run):
    run("sample tab 2000 --given rows.npy --seed 0 -o out.npy")
    samples = torch.tensor(np.load("out.npy")).long()
    assert samples.shape == (2000, 3, 2)
    assert_fits(samples[:, 1], torch.tensor([[1.0, 0.0], [9.0, 0.0]]))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "required: command"),
        ("sample tab many", "invalid int value"),
        ("sample tab -1", "at least 0"),
        ("sample tab 1000000000000", "memory limit"),
        ("info absent", "No such file or directory: 'absent'"),
        ("info rows.npy", "Cannot load rows.npy"),
        ("score tab tab", "tab is no whole .npy"),
        ("score tab none.npy --mean", "has no rows"),
        ("score tab cut.npy", "cut.npy is no whole .npy"),
        ("score tab bad.npy", "variable 1 is 2"),
        ("score tab rows.npy -o rows.npy", "also an input"),
        ("sample tab 1 -o tab", "End its name"),
        ("convert tab out --to cp --tol 0.1", "only to `--to train`"),
        ("convert tab out.npz", "not a Tucker"),
    ],
)
def test_an_error_is_one_line_and_changes_nothing(run, tmp_path, line, message):
    np.save("bad.npy", [[1, 2]]), np.save("none.npy", np.zeros((0, 2)))
    (tmp_path / "cut.npy").write_bytes((tmp_path / "bad.npy").read_bytes().replace(b"}", b" "))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert message in run(line, fails=True)
    assert before == {path: path.read_bytes() for path in tmp_path.iterdir()}


def test_a_closed_pipe_ends_the_command_quietly(run, capsys):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, contextlib.redirect_stdout(pipe):
        assert main(["sample", "tab", "5"]) == 1
    assert capsys.readouterr().err == ""
