"""Valid files of each format, with random changes to their structure or to their bytes."""

import functools
import io
import json
import zipfile

import numpy as np
import safetensors.numpy

from tests.storage.objects import RECIPES, build
from tn2circ.storage.records import encode

NUMBERS = [-2, -1, 0, 1, 2, 3, 1000, 10**5, 2**31, 2**40, 2**63 - 1]
ODD = [None, 10**400, 1e308, -1e308, 1e-320, 0.5, float("nan"), "0", "", True, [], {}, [[[]]]]
DTYPES = ["f2", "f4", ">f8", "g", "c8", "G", "?", "i1", "u8", "S3", "U2", "m8[s]", "f8,f8"]
CNF = "c x \n p cnf 4 3 \n 1 -2 0 \n 2 3 -4 0 c y \n 4 0 \n % \n 0"


def slots(value):
    """Yield the container and the key of everything in some JSON."""
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from slots(value[key])


def change_json(draw, value):
    container, key = draw.choice(places := list(slots(value)))
    old = container[key]
    alike = [c[k] for c, k in places if type(c[k]) is type(old) and c[k] != old] or ODD
    near = [draw.choice(alike)]
    if isinstance(old, int | float):
        near += [old - 1, old + 1, -old, draw.choice(NUMBERS)]
    elif isinstance(old, list):
        near += [old[1:], old[:-1], old + old[-1:], old[::-1]]
    container[key] = json.loads(json.dumps(draw.choice(near if draw.random() < 0.85 else ODD)))


def change_array(draw, array, dtypes=DTYPES):
    array, value = np.asarray(array), draw.choice([0, -1, 1e-44, 1e38, 1e308, np.inf, np.nan])
    changes = [
        lambda: array.astype(draw.choice(dtypes)),
        lambda: np.full_like(array, value),
        lambda: np.where(np.arange(array.size).reshape(array.shape), array, value),
        lambda: np.atleast_1d(array)[: draw.choice([0, 1])],
        lambda: np.atleast_1d(array)[..., :1],
        lambda: array.flat[0],
        lambda: array.T,
        lambda: array[None],
        array.flatten,
    ]
    try:
        return np.asarray(draw.choice(changes)(), order="C")
    except (TypeError, ValueError, IndexError, OverflowError):  # not every change suits every array
        return array


def change_bytes(draw, content):
    start = draw.randrange(len(content))
    new = draw.choice([draw.randbytes(1), draw.randbytes(4), b"\0" * 8, b"\xff" * 4, b"9"])
    rest = content[start + draw.choice([len(new)] * 8 + [0, len(content)]) :]
    return content[:start] + new + rest


@functools.cache
def encoded(name):
    records, arrays = encode(build(name))
    return json.dumps(records), arrays


def native(draw, path):
    text, arrays = encoded(draw.choice(list(RECIPES)))
    records, arrays = json.loads(text), dict(arrays)
    for _ in range(draw.choice([1, 1, 1, 2, 4])):
        style, last = draw.random(), len(records) - 1
        if style < 0.6:
            change_json(draw, records)
        elif style < 0.8:
            name = draw.choice(list(arrays))
            arrays[name] = change_array(draw, arrays[name], ["f2", "f4", "f8", "i8"])
        else:  # put an operator or a model on top
            other = json.loads(encoded(draw.choice(["calculus", "mixture", "mixture_mass"]))[0])
            record = draw.choice([r for r in other if r.keys() & {"operand", "circuit", "a"}])
            for field in record.keys() & {"operand", "circuit", "a", "b"}:
                record[field] = draw.choice([last, last, last - 1])
            records.append(record)
    metadata = {"format": "tn2circ", "version": "1", "objects": json.dumps(records)}
    content = safetensors.numpy.save(arrays, metadata)
    if draw.random() < 0.1:  # safetensors' own header
        end = 8 + int.from_bytes(content[:8], "little")
        change_json(draw, header := json.loads(content[8:end]))
        content = (
            len(new := json.dumps(header).encode()).to_bytes(8, "little") + new + content[end:]
        )
    path.write_bytes(change_bytes(draw, content) if draw.random() < 0.05 else content)


def npz(draw, path):
    cores = build(draw.choice(["train", "ring", "purified"])).cores
    entries = {f"core_{k}": core.numpy() for k, core in enumerate(cores)}
    if draw.random() < 0.3:
        entries["log_scale"] = np.array(0.5)
    name, style = draw.choice(list(entries)), draw.choice(["array"] * 3 + ["name", "head", "zip"])
    if style == "array":
        entries[name] = change_array(draw, entries[name])
    elif style == "name":
        entries[draw.choice(["core_9", "../core_0", "", "core_²", "core_٣", "1" * 99])] = np.ones(2)
    method = draw.choice([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_LZMA])
    with zipfile.ZipFile(path, "w", method) as archive:
        for own, array in entries.items():
            np.save(stream := io.BytesIO(), array)
            content = stream.getvalue()
            if style == "head" and own == name:
                change_json(draw, head := {"descr": array.dtype.str, "shape": list(array.shape)})
                text = repr(head | {"fortran_order": False}).replace("[", "(").replace("]", ",)")
                content = content[:10] + text.encode().ljust(117) + content[127:]
                content = change_bytes(draw, content) if draw.random() < 0.5 else content
            archive.writestr(f"{own}.npy", content)
    if style == "zip":
        path.write_bytes(change_bytes(draw, path.read_bytes()))


def itensor(draw, path):
    from tests.interop.test_itensor import h5py, typed, write_chain

    with h5py.File(path, "w") as file:
        if draw.random() < 0.7:
            write_chain(file, "psi", build("train").cores)
        else:
            write_chain(typed(file, "rho", "LPDO{MPO}"), "X", build("purified").cores, "MPO")
        file.visit((names := []).append)
        old = file[name := draw.choice(names)]
        values = old[()] if isinstance(old, h5py.Dataset) else 1
        style = draw.choice(["number", "array", "array", "huge", "type", "link", "gone", "bytes"])
        if style == "type":
            old.attrs[draw.choice(["type", "__complex__"])] = draw.choice(["MPS", 1, [1, 2], ""])
        elif style != "bytes":
            del file[name]
        if style == "number":
            file[name] = draw.choice([*NUMBERS, np.inf, np.nan, "x", np.bytes_(b"\xff")])
        elif style == "array":
            file[name] = change_array(draw, values, DTYPES[:9] + DTYPES[-1:])
        elif style == "huge":  # of which nothing is stored
            shape, dtype = draw.choice([([2**40], "f8"), ([2**28], "i8"), ([9], "S100000000")])
            file.create_dataset(name, shape, dtype)
        elif style == "link":
            file[name] = draw.choice([file, *map(h5py.SoftLink, ["/" + name, "/" + names[0]])])
    if style == "bytes":
        path.write_bytes(change_bytes(draw, path.read_bytes()))


def dimacs(draw, path):
    words = CNF.split(" ")
    others = [*words, *map(str, NUMBERS + ODD), "-", "+1", "-0", "\r", "\x1a", "\x85", "٣", "1_0"]
    for _ in range(draw.choice([1, 1, 2, 4])):
        start = draw.randrange(len(words))
        words[start : start + draw.choice([0, 1, 1])] = draw.choices(others, k=draw.choice([0, 1]))
    content = " ".join(words).encode()
    path.write_bytes(change_bytes(draw, content) if draw.random() < 0.2 else content)
