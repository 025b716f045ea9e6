"""CSV columns that are no plain numbers: the header gives the type, and each cell is JSON.

A header is the column's percent-encoded path and a type, as in `info.city:json` for objects and
`info.a%2Fb:int8` for numbers under an odd name. A cell begins with nothing that a spreadsheet runs.
"""

import base64
import csv
import json
import re
from typing import Any
from urllib.parse import quote, unquote

import numpy as np

from rlkit.checkpoint.leaves import NOT_A_LEAF, decode_leaf, encode_leaf
from rlkit.errors import DatasetError
from rlkit.offline.formats import extra_columns
from rlkit.offline.formats.csv_numbers import Cells
from rlkit.spaces.columns import Columns, Path, object_array

FIELD = "typed"
"""Stands before the path of such a column in a header's layout."""
_HEADER = re.compile(r"(info|column)((?:\.[\w%~-]*)*):(json|array|bool|u?int\d\d?|float\d\d)")


def header(path: Path, values: np.ndarray) -> str:
    start, keys = ("info", path[1:]) if path[0] == "info" else ("column", path)
    quoted = (quote(key, "", errors="surrogatepass").replace(".", "%2E") for key in keys)
    return f"{'.'.join((start, *quoted))}:{_kind(values)}"


def path_of(name: str) -> Path | None:
    """Where the column of this header belongs, if it is a typed one."""
    if (match := _HEADER.fullmatch(name)) is None or match[1] + match[2] == "column":
        return None
    keys = tuple(unquote(key, errors="surrogatepass") for key in match[2].split(".")[1:])
    return ("info", *keys) if match[1] == "info" else keys


def texts(path: Path, values: np.ndarray) -> list[str]:
    kind = _kind(values)
    if kind in ("json", "array"):
        rows = [_encoded(values[row : row + 1], kind) for row in range(len(values))]
    else:
        rows = values.tolist()
    cells = [json.dumps(row, ensure_ascii=False) for row in rows]
    cells = [cell.encode(errors="backslashreplace").decode() for cell in cells]  # lone surrogates
    if max(map(len, cells)) > csv.field_size_limit():
        raise DatasetError(f'{".".join(path)!r} is too long for a CSV cell. Use format="rlkit".')
    return cells


def values(cells: Cells) -> np.ndarray:
    kind, rows = cells.name.rpartition(":")[2], []
    for row, text in enumerate(cells.texts):
        try:
            rows.append(_decoded(json.loads(text), kind))
            if rows[row].shape[1:] != rows[0].shape[1:]:
                raise ValueError("its shape is not that of the others")
        except (ValueError, TypeError, LookupError, ArithmeticError, RecursionError) as error:
            raise cells.error(row, f"has {text!r:.80}, which is damaged ({error!s:.80}).") from None
    return np.concatenate(rows)


def _kind(values: np.ndarray) -> str:
    if values.dtype.kind in "biuf" and values.itemsize <= 8:
        return values.dtype.name
    return "json" if values.dtype == object and values.ndim == 1 else "array"


def _encoded(row: np.ndarray, kind: str) -> Any:
    """A plain value as a checkpoint spells it; any other as the bytes of a checkpoint."""
    leaf = encode_leaf(row[0]) if kind == "json" else NOT_A_LEAF
    if leaf is not NOT_A_LEAF and not (type(leaf) is list and leaf[0] == "enum"):
        return leaf
    return ["checkpoint", base64.b64encode(extra_columns.pack({"row": row}).tobytes()).decode()]


def _decoded(value: object, kind: str) -> np.ndarray:
    """One row."""
    if kind not in ("json", "array"):
        return np.array([value], kind)
    if type(value) is list and value[0] == "checkpoint":
        columns: dict[str, Columns] = {}
        extra_columns.unpack_into(columns, base64.b64decode(value[1], validate=True))
        return np.asarray(columns["row"]).reshape(1, *np.shape(columns["row"])[1:])
    return object_array([decode_leaf(value) if type(value) is list else value])
