"""The examples that end in a picture, at a small size."""

import numpy as np
import pytest

from tests.test_examples import numbers, run_example


def test_sweeps_learn_images_and_complete_them(monkeypatch, capsys, tmp_path, pyplot):
    np.savez(data := tmp_path / "data.npz", train=np.eye(3, dtype="u1").repeat(3, 1)[:, ::-1][:2])
    options = str(data), "--rank", "3", "--picture", str(picture := tmp_path / "out.png")
    *_, loss, _ = run_example("mnist_sweeps.py", monkeypatch, capsys, *options).splitlines()
    assert numbers(loss) == [pytest.approx(np.log(2), abs=0.01)] and picture.stat().st_size
    grid = pyplot.gca().images[0].get_array()
    shown, given, completed = grid[:3], grid[4:7], grid[8:11]
    assert shown.std() > 0 and given.mask.any() and shown.tolist() == completed.tolist()


def test_the_readmes_picture_has_bars_and_stripes(monkeypatch, capsys, tmp_path, pyplot):
    options = "--side", "3", "--figure", str(picture := tmp_path / "out.png")
    run_example("pictures.py", monkeypatch, capsys, *options)
    (ax,) = [ax for ax in pyplot.gcf().axes if "samples" in ax.get_title()]
    for tile in np.pad(ax.images[0].get_array()[:3], ((0, 0), (0, 1))).T.reshape(-1, 4, 3)[:, :3]:
        assert (tile == tile[0]).all() or (tile.T[0] == tile.T).all()
    assert picture.stat().st_size
