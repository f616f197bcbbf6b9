"""The manual's code runs as printed, its links lead somewhere, and its reference is current."""

import importlib.util
import re
import runpy
import shlex
import tomllib
from pathlib import Path

import pytest

import tn2circ as t2c
from tn2circ.cli import main

ROOT = Path(__file__).parent.parent
PAGES = {
    page: page.read_text("utf-8") for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def blocks(page, *languages):
    return [code for language, code in FENCE.findall(PAGES[page]) if language in languages]


def pages_with(*languages):
    return [pytest.param(page, id=page.name) for page in PAGES if blocks(page, *languages)]


def commands(page):
    """Yield the words of each command in a page's shell blocks and in its text."""
    lines = [line for block in blocks(page, "sh", "console") for line in block.splitlines()]
    inline = r"`((?:python|pip|pytest) [^`]*|(?:examples/)?\w+\.py(?: [^`]*)?)`"
    lines += re.findall(
        inline, FENCE.sub("", PAGES[page]) if page.name != "architecture.md" else ""
    )
    for line in lines:
        for command in line.removeprefix("$ ").split("&&"):
            if words := shlex.split(command, comments=True):
                yield words


@pytest.mark.parametrize("page", pages_with("python"))
def test_the_python_runs(page, monkeypatch, tmp_path, request):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(blocks(page, "python"))
    for module in re.findall(r"^import (matplotlib|tensornetwork)", code, re.MULTILINE):
        pytest.importorskip(module)
    if "plot" in code:
        pyplot = pytest.importorskip("matplotlib.pyplot")
        pyplot.switch_backend("agg")
        request.addfinalizer(lambda: pyplot.close("all"))
    exec(compile(code, f"the code of {page.name}", "exec"), {})


def test_the_commands_of_tn2circ_run(monkeypatch, tmp_path, capsys):
    h5py = pytest.importorskip("h5py")
    from tests.interop.test_itensor import write_chain

    monkeypatch.chdir(tmp_path)
    with h5py.File("state.h5", "w") as file:
        write_chain(
            file, "psi", [core.cdouble() for core in t2c.TensorTrain.random([2] * 5, 3).cores]
        )
    listed = [words[1:] for page in PAGES for words in commands(page) if words[0] == "tn2circ"]
    assert [main(arguments) for arguments in listed] == [0] * len(listed)
    assert float(capsys.readouterr().out.split()[-1]) == pytest.approx(-3.466, abs=0.1)  # 32 states


def test_other_commands_name_scripts_options_and_extras_that_exist():
    """These install packages, need data or take minutes. CI runs those of the README."""
    for words in [words for page in PAGES for words in commands(page)]:
        program, *arguments = [word for word in words if not re.match(r"[A-Z_0-9]+=", word)]
        if program == "python" and arguments[0] == "-m":
            spec = importlib.util.find_spec(arguments[1])
            program = spec.origin.replace("__init__", "__main__")
        elif program == "python":
            program = ROOT / arguments[0]
        elif program.endswith(".py"):
            program = ROOT / "examples" / Path(program).name
        if program == "pip":
            for extras in re.findall(r"\.\[(.*)\]", arguments[-1]):
                assert set(extras.split(",")) <= set(PROJECT["optional-dependencies"]), words
        elif program == "pytest":
            assert all((ROOT / path).exists() for path in arguments if "tests/" in path), words
        elif program != "tn2circ":
            source = Path(program).read_text("utf-8")
            assert all(f'"{word}"' in source for word in arguments if word[:2] == "--"), words


def test_ci_runs_the_readmes_test_command():
    (block,) = blocks(ROOT / "README.md", "sh")
    command = block.splitlines()[1].partition("#")[0].strip()
    assert "pytest" in command and f"\n{command} " in (ROOT / ".ci/run").read_text("utf-8")


def test_every_link_leads_somewhere_and_the_readme_lists_every_page():
    for page, text in PAGES.items():
        prose = re.sub(r"`[^`]*`", "", FENCE.sub("", text))
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            target = (page.parent / path).resolve() if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in anchors, (page.name, path, anchor)
    listed = re.findall(r"^\| \[.*\]\((docs/.*\.md)\)", PAGES[ROOT / "README.md"], re.MULTILINE)
    assert sorted(ROOT / path for path in listed) == list(PAGES)[1:]


@pytest.fixture(scope="module")
def generator():
    return runpy.run_path(str(ROOT / "docs/api.py"))


def test_every_public_name_has_a_docstring(generator):
    entries = {name: value for _, name, value in generator["entries"]()}
    assert {"fit", "Model.log_prob", "TensorTrain.ranks", "physics.energy"} <= set(entries)
    assert [name for name, value in entries.items() if not generator["docstring"](value)] == []


def test_the_reference_is_current(generator):
    is_current = PAGES[ROOT / "docs/api.md"] == generator["render"]()
    assert is_current, "A docstring or signature has changed. Run `python docs/api.py`."
