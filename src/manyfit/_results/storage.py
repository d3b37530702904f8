"""The file format: a zip of one JSON document and NumPy's .npy arrays, with no pickle.

JSON's own values stand for themselves. Any other is {tag: content}. The records' names and fields
are part of the format: a change to them needs a new VERSION, and a step in `migrations`.
"""

import dataclasses
import datetime
import decimal
import json
import os
import secrets
import uuid
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from .._engine.tables import Tables
from .._extras import require
from .._inputs import columns, transforms
from .._inputs.cubes import CubeCoding
from .._inputs.curves import CurveCoding
from .._inputs.factors import Contrast, Factor
from .._inputs.formulas import Column, FormulaCoding
from .._inputs.frames import library_of
from .._inputs.labels import Label
from .._inputs.source import PlainCoding
from .._kernels.results import Results
from .description import Description, RowOrder
from .migrations import migrate

VERSION = 2
_DOCUMENT = "manyfit.json"
_RECORDS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (
        Tables,
        Results,
        Description,
        RowOrder,
        Label,
        PlainCoding,
        CubeCoding,
        CurveCoding,
        FormulaCoding,
        Factor,
        Contrast,
        Column,
    )
}
_SPELT: dict[str, Any] = {
    "Decimal": decimal.Decimal,
    "UUID": uuid.UUID,
    "time": datetime.time.fromisoformat,
    "date": datetime.date.fromisoformat,
    "datetime": datetime.datetime.fromisoformat,
    "bytes": bytes.fromhex,
}
_PANDAS: dict[str, Callable] = {  # each one's arguments
    "Timestamp": lambda value: [value.isoformat()],
    "Timedelta": lambda value: [value.isoformat()],
    "Period": lambda value: [str(value.start_time), value.freqstr],
    "Interval": lambda value: [value.left, value.right, value.closed],
}
_JSON = {type(None), bool, int, float, str}


def _check_formula(coding: FormulaCoding) -> None:
    unknown = transforms.unknown_terms(coding) + [
        m for m in coding.modules.values() if m != "numpy"
    ]
    if unknown:
        raise ValueError(
            "A saved formula may use only arithmetic, NumPy's elementwise functions and "
            f"formulaic's transforms, and {unknown[0]} uses more. Compute it as a column."
        )


def _fields(record: Any) -> dict[str, Any]:
    if isinstance(record, tuple):
        return record._asdict()  # type: ignore[attr-defined]
    if isinstance(record, FormulaCoding):
        _check_formula(record)
    if isinstance(record, CurveCoding):
        record = dataclasses.replace(record, model=None, jac=None, _compiled=None)
    return {f.name: getattr(record, f.name) for f in dataclasses.fields(record) if f.name[0] != "_"}


def _encode(value: Any, archive: zipfile.ZipFile) -> Any:
    def each(items: Any) -> list:
        return [item if type(item) in _JSON else _encode(item, archive) for item in items]

    name = type(value).__name__
    if type(value) in _JSON:
        return value
    if _RECORDS.get(name) is type(value):
        return {name: {key: _encode(item, archive) for key, item in _fields(value).items()}}
    if isinstance(value, list | tuple | dict):
        items = each(map(list, value.items()) if isinstance(value, dict) else value)
        return (
            items
            if isinstance(value, list)
            else {"tuple" if isinstance(value, tuple) else "dict": items}
        )
    if isinstance(value, np.ma.MaskedArray):
        return {"masked": each([value.data, np.ma.getmaskarray(value)])}
    if isinstance(value, np.ndarray) and value.dtype.kind in "OT":
        return {"objects": [list(value.shape), each(value.ravel().tolist())]}
    if isinstance(value, np.ndarray | np.generic):
        member = f"{len(archive.filelist)}.npy"
        with archive.open(member, "w", force_zip64=True) as file:
            np.lib.format.write_array(file, np.asarray(value, order="C"), allow_pickle=False)
        return {"array" if isinstance(value, np.ndarray) else "scalar": member}
    if library_of(value) == "narwhals":
        return {"column": _encode(columns.take_apart(value), archive)}
    if library_of(value) == "xarray":
        return {
            "coords": _encode(
                {k: (c.dims, c.values, c.attrs) for k, c in value.coords.items()}, archive
            )
        }
    if transforms.is_elementwise(value):
        return {"ufunc": value.__name__}
    if library_of(value) == "pandas" and name in _PANDAS:
        return {name: each(_PANDAS[name](value))}
    if name in _SPELT:
        return {name: value.hex() if name == "bytes" else str(value)}
    raise TypeError(
        f"A key or constant of type {name} cannot be saved; convert it to text or a number."
    )


def _decode(value: Any, archive: zipfile.ZipFile) -> Any:
    if not isinstance(value, dict):
        return [_decode(item, archive) for item in value] if isinstance(value, list) else value
    ((tag, content),) = value.items()
    if tag in _RECORDS:
        record = _RECORDS[tag](
            **{k: _decode(v, archive) for k, v in content.items() if k[0] != "_"}
        )
        if isinstance(record, FormulaCoding):
            _check_formula(record)
        return record
    if tag in ("array", "scalar"):
        with archive.open(content) as file:
            array = np.lib.format.read_array(file, allow_pickle=False)
        return array if tag == "array" else array[()]
    content = _decode(content, archive)
    match tag:
        case "tuple" | "dict":
            return tuple(content) if tag == "tuple" else dict(content)
        case "masked":
            return np.ma.array(content[0], mask=content[1])
        case "objects":
            return np.fromiter(content[1], object, len(content[1])).reshape(content[0])
        case "column":
            return columns.put_together(**content)
        case _ if tag in _PANDAS:
            return getattr(require("pandas", "frames"), tag)(*content)
        case "coords":
            return require("xarray", "xarray").Dataset(coords=content)
        case "ufunc" if transforms.is_elementwise(vars(np).get(content)):
            return vars(np)[content]
    return _SPELT[tag](content)


def write(path: Any, kind: str, state: dict[str, Any]) -> None:
    """A reader sees the old file or the whole new one, even if this process dies."""
    path = Path(path)
    if not path.parent.is_dir():
        raise FileNotFoundError(f"{path} cannot be written: there is no folder {path.parent}.")
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with partial.open("xb") as file:
            with zipfile.ZipFile(file, "w") as archive:
                document = {"version": VERSION, "kind": kind, "state": _encode(state, archive)}
                archive.writestr(_DOCUMENT, json.dumps(document))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read(path: Any) -> tuple[str, dict[str, Any]]:
    """The kind of thing that was saved, and its state."""
    with Path(path).open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                document = json.loads(archive.read(_DOCUMENT))
                if document["version"] <= VERSION:
                    state = _decode(document["state"], archive)
                    return document["kind"], migrate(state, document["version"])
        except (ModuleNotFoundError, MemoryError):
            raise
        except Exception as error:
            raise damaged(path, error) from None
    raise ValueError(
        f"{path} has format version {document['version']}, and this manyfit reads up to {VERSION}. "
        "Upgrade manyfit."
    )


def damaged(path: Any, cause: Any) -> ValueError:
    return ValueError(f"{path} was not saved by manyfit, or is truncated or damaged: {cause}")
