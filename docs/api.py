"""Write api.md, the reference, from the package's docstrings: `python docs/api.py`."""

import dataclasses
import inspect
import re
import textwrap
from pathlib import Path

import tn2circ as t2c
from tn2circ.circuit.table import LayerInfo
from tn2circ.models.model import Constrained, Model

PAGE = Path(__file__).with_suffix(".md")

# The section of a name of `t2c` itself, by the subpackage that defines it.
TOPICS = {
    "networks": "Networks",
    "convert": "Conversions",
    "circuit": "Circuits and operators",
    "models": "Models",
    "learn": "Learning",
    "storage": "Files",
}
OTHERS = "Settings and errors"
RESULTS = [Model, Constrained, LayerInfo]  # classes that users meet, but do not call

# Names that the package's own modules share, and that are not for users.
INTERNAL = re.compile(
    r"(layers\.Array|trees\.T|leaves\.\w+\.random|Mixture\.of_factors|TensorNetwork\.operands"
    r"|\w+\.(as_source|plain_cores)"
    r"|Circuit\.(derive|plain|snapshot|check_rows|columns|monotonicity_fault|keep_non_negative))\b"
)


def public_names():
    """Return each section's public objects, by name."""
    sections = {title: {} for title in [*TOPICS.values(), OTHERS]}
    named = {name: getattr(t2c, name) for name in t2c.__all__}
    for name, value in (named | {kind.__name__: kind for kind in RESULTS}).items():
        if inspect.ismodule(value):
            own = [k for k, v in vars(value).items() if inspect.getmodule(v) is value]
            listed = getattr(value, "__all__", None) or [k for k in own if not k.startswith("_")]
            sections[f"t2c.{name}"] = {"": value}
            sections[f"t2c.{name}"] |= {f"{name}.{k}": getattr(value, k) for k in listed}
        else:
            sections[TOPICS.get(value.__module__.split(".")[1], OTHERS)][name] = value
    return sections


def entries():
    """Yield the section, name and object of everything in the reference, members included."""
    sections = public_names()
    shown = [value for named in sections.values() for value in named.values()]
    for title, named in sections.items():
        for name, value in named.items():
            found = {name: value} | members(name, value, shown)
            yield from [(title, *item) for item in found.items() if not INTERNAL.match(item[0])]


def members(name, value, shown):
    """Return a class's methods and properties, but for those of a base with an entry of its own."""
    kinds = value.__mro__ if inspect.isclass(value) and not is_alias(name, value) else []
    ours = [kind for kind in kinds if kind.__module__.startswith("tn2circ")]
    keys = [key for kind in ours if kind is value or kind not in shown for key in vars(kind)]
    found = {f"{name}.{key}": getattr(value, key) for key in keys if not key.startswith("_")}
    return {k: v for k, v in found.items() if inspect.isroutine(v) or isinstance(v, property)}


def is_alias(name, value):
    return inspect.isclass(value) and name.rpartition(".")[2] != value.__name__


def docstring(value):
    """Return an object's own docstring, and not the signature that a dataclass makes up."""
    text = inspect.cleandoc(value.__doc__ or "")
    return "" if inspect.isclass(value) and text.startswith(f"{value.__name__}(") else text


def signature(value):
    """Return the parameters with their defaults, or nothing for what users do not call."""
    if not callable(value) or value in RESULTS or dataclasses.is_dataclass(value):
        return ""
    if inspect.isclass(value) and not inspect.isfunction(value.__init__):
        return ""
    parameters = inspect.signature(value).parameters.values()
    bare = [own.replace(annotation=own.empty) for own in parameters if own.name != "self"]
    return str(inspect.Signature(bare)).replace("'", '"')


def markdown(text):
    """Return a docstring with its sections as lists, and its formulas safe from Markdown."""

    def section(match):
        title, body = match[1], textwrap.dedent(match[2])
        if title not in ("Args", "Attributes"):
            return f"{title}: {body}"
        items = re.sub(r"^(\*?\w[\w, ]*):", r"- `\1`:", body, flags=re.MULTILINE)
        return "Attributes:\n\n" * (title == "Attributes") + items.replace("\n    ", "\n  ")

    text = re.sub(r"^([A-Z]\w+):\n((?: {4}.*\n?)+)", section, text, flags=re.MULTILINE)
    return re.sub(r"(`[^`]*`)|([*<$])", lambda match: match[1] or f"\\{match[2]}", text)


def render():
    """Return the page."""
    parts, titles = [], []
    for title, name, value in entries():
        if title not in titles:
            titles.append(title)
            parts.append(f"## {title}")
        owner, _, member = name.rpartition(".")
        if is_alias(name, value):
            parts += [f"### {name}", f"Another name for `{value.__name__}`."]
        elif owner.rpartition(".")[2][:1].isupper():
            parts.append(f"**`.{member}{signature(value)}`** {markdown(docstring(value))}")
        else:
            parts += [f"### {name}"] * bool(name)
            parts += [f"`t2c.{name}{signature(value)}`"] * bool(signature(value))
            parts.append(markdown(docstring(value)))
            if inspect.isclass(value) and Model in value.__mro__[1:]:
                parts.append("It has every query of [Model](#model).")
    links = [f"[{title}](#{title.lower().replace('.', '').replace(' ', '-')})" for title in titles]
    header = (
        "# API reference\n\n`python docs/api.py` writes this page from the docstrings. Arrays may "
        "be torch tensors, numpy\narrays or nested lists, and results are tensors. Variables count "
        "from 0, and logarithms are natural."
    )
    return "\n\n".join([header, " ·\n".join(links), *parts]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), "utf-8", newline="\n")
