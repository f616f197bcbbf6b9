"""Inspect, convert, sample and score model files: tn2circ's own, .npz of cores, or ITensor's."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from tn2circ import convert
from tn2circ.arrays import common_dtype
from tn2circ.errors import format_variables
from tn2circ.limits import check_size
from tn2circ.models import Monotone, Squared
from tn2circ.models.model import Model
from tn2circ.networks import TensorNetwork
from tn2circ.storage import load, save
from tn2circ.storage.atomic import replacing

_TARGETS: dict[str, Callable[..., Any]] = {
    "train": convert.to_tensor_train,
    "ring": convert.to_tensor_ring,
    "purified": convert.to_purified_train,
    "cp": convert.to_cp,
    "tucker": convert.to_tucker,
    "network": convert.to_network,
    "psd": convert.to_psd,
    "circuit": convert.to_circuit,
    "squared": Squared,
    "monotone": Monotone,
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    options = _parser().parse_args(arguments)
    try:
        with torch.no_grad():
            options.run(load(options.file, group=options.group, layout=options.layout), options)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader has seen enough, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (ValueError, TypeError, OSError, ImportError, MemoryError) as error:
        print("tn2circ:", *(str(error) or type(error).__name__).split(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"tn2circ: {' '.join(message.split())}. See `{self.prog} --help`.\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="tn2circ", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(run: Callable[[Any, argparse.Namespace], None]) -> Callable[..., Any]:
        own = commands.add_parser(run.__name__[1:], help=run.__doc__, description=run.__doc__)
        own.set_defaults(run=run)
        own.add_argument("file", help="a file of `save`, an .npz of cores or an ITensor .h5")
        own.add_argument("--group", help="which state of an ITensor file to read")
        own.add_argument("--layout", help="the order of the axes in an .npz, such as lrs")
        if run in (_sample, _score):
            own.add_argument("-o", "--output", help="an .npy file to write, instead of printing")
            own.add_argument(
                "--monotone",
                action="store_true",
                help="take a network's values as masses, not as amplitudes to be squared",
            )
        return own.add_argument

    command(_info)
    add = command(_convert)
    add("output", help="a .safetensors file, or an .npz for the cores of a train or ring")
    add("--to", choices=_TARGETS, help="the kind of result; by default it stays what it is")
    add("--max-rank", type=int, help="compress a train to this rank")
    add("--tol", type=float, help="compress a train within this relative error")
    add = command(_sample)
    add("count", type=int, help="the number of samples")
    add("--given", metavar="ROWS", help="an .npy of rows to complete where they hold NaN")
    add("--seed", type=int, help="makes the samples repeatable")
    add = command(_score)
    add("rows", help="an .npy of shape (row, variable); states count from 0, and NaN is missing")
    add("--mean", action="store_true", help="give only the mean over the rows")
    return parser


def _info(obj: Any, options: argparse.Namespace) -> None:
    """Describe what a file holds."""
    if isinstance(obj, TensorNetwork):  # it may be too wide to have a circuit
        num_states, arrays = dict[int, int | None](enumerate(obj.shape)), obj.tensors
    else:
        circuit = obj.circuit if isinstance(obj, Model) else convert.to_circuit(obj)
        num_states, arrays = circuit.num_states, list(circuit.parameters())
    groups: dict[int | None, list[int]] = {}
    for variable, count in num_states.items():
        groups.setdefault(count, []).append(variable)
    states = [f"{count or 'continuous'} for {format_variables(v)}" for count, v in groups.items()]
    facts = {
        "kind": type(obj).__name__,
        "variables": len(num_states),
        "states": ", ".join(states),
        "parameters": sum(array.numel() for array in arrays),
        "dtype": str(common_dtype(array.dtype for array in arrays)).removeprefix("torch."),
    }
    if ranks := getattr(obj, "ranks", None):
        facts["largest rank"] = max(ranks)
    if isinstance(obj, Model):
        facts["log Z"] = obj.log_partition().item()
    print(*(f"{name}: {value}" for name, value in facts.items()), sep="\n")


def _convert(obj: Any, options: argparse.Namespace) -> None:
    """Write it in another format, or as another kind of object."""
    limits = {k: v for k in ("max_rank", "tol") if (v := getattr(options, k)) is not None}
    if limits and options.to not in (None, "train"):
        raise ValueError("--max-rank and --tol apply only to `--to train`.")
    result = _TARGETS[options.to or "train"](obj, **limits) if options.to or limits else obj
    save(result, options.output)
    if limits:
        print(f"relative error: at most {result.truncation_error:.3g}")


def _sample(obj: Any, options: argparse.Namespace) -> None:
    """Draw exact samples, one for each line or row."""
    generator = torch.Generator()
    if options.seed is None:
        generator.seed()
    else:
        generator.manual_seed(options.seed % 2**64)
    _check_output(options.output, options.file, options.given)
    given = None if options.given is None else _rows(options.given)
    samples = _model(obj, options).sample(options.count, given, generator=generator)
    _write(samples if options.output else samples.flatten(0, -2), options.output)


def _score(obj: Any, options: argparse.Namespace) -> None:
    """Give the natural logarithm of each row's probability."""
    _check_output(options.output, options.file, options.rows)
    scores = _model(obj, options).log_prob(_rows(options.rows))
    if options.mean and not scores.numel():
        raise ValueError(f"{options.rows} has no rows, so there is no mean.")
    scores = scores.double().mean() if options.mean else scores
    _write(scores if options.output else scores.reshape(-1, 1), options.output)


def _model(obj: Any, options: argparse.Namespace) -> Model:
    if options.monotone:
        return Monotone(obj)
    return obj if isinstance(obj, Model) else Squared(obj)


def _rows(path: str) -> np.ndarray:
    try:
        rows = np.lib.format.open_memmap(path, "r")  # which checks the shape against the length
    except OSError:
        raise
    except Exception as error:  # numpy's parser has errors of its own
        remedy = "Write the rows with numpy.save"
        raise ValueError(f"{path} is no whole .npy file of numbers: {error}. {remedy}.") from error
    check_size(f"The rows of {path}", rows.shape, rows.itemsize, "Split the file.")
    return np.array(rows)


def _check_output(output: str | None, *inputs: str | None) -> None:
    if output is None:
        return
    if Path(output).suffix.lower() != ".npy":
        raise ValueError(f"The output {output} is written as .npy. End its name in that.")
    if Path(output).exists() and any(Path(output).samefile(path) for path in inputs if path):
        raise ValueError(f"The output {output} is also an input. Choose another name.")


def _write(values: Tensor, output: str | None) -> None:
    if output is None:
        sys.stdout.writelines(" ".join(map(str, row)) + "\n" for row in values.numpy())
        return
    with replacing(output) as stream:
        np.save(stream, values.numpy())


if __name__ == "__main__":
    sys.exit(main())
