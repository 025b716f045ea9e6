"""Spaces as JSON, in the form that Minari gives them."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from rlkit.errors import DatasetError
from rlkit.offline.log import SPACES, reported_as
from rlkit.spaces.columns import ANY_TEXT, MAX_DEPTH, is_text


def encode(space: spaces.Space) -> dict[str, Any]:
    fields: dict[str, Any]
    match space:
        case spaces.Box():
            fields = {"shape": space.shape, "low": space.low.tolist(), "high": space.high.tolist()}
        case spaces.Discrete():
            fields = {"n": int(space.n), "start": int(space.start)}
        case spaces.MultiDiscrete():
            fields = {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
        case spaces.MultiBinary():
            return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
        case spaces.Text():
            lengths = {"min_length": space.min_length, "max_length": space.max_length}
            return {"type": "Text", **lengths, "charset": space.characters}
        case _ if is_text(space):
            return encode(ANY_TEXT)
        case spaces.Tuple():
            return {"type": "Tuple", "subspaces": [encode(part) for part in space.spaces]}
        case spaces.Dict() if all(type(key) is str for key in space.spaces):
            return {"type": "Dict", "subspaces": {k: encode(v) for k, v in space.spaces.items()}}
        case _:
            raise DatasetError(f'this format cannot store {space}. Use format="rlkit".')
    kind = "Box" if "low" in fields else "Discrete" if "n" in fields else "MultiDiscrete"
    return {"type": kind, "dtype": str(space.dtype), **fields}


def encode_both(given: dict[str, Any]) -> dict[str, Any]:
    return {name: encode(given[name]) for name in SPACES}


def decode_both(header: Mapping[str, Any]) -> dict[str, spaces.Space]:
    """The spaces that a header has, each as JSON or as a string of JSON."""
    found = {}
    for name in SPACES:
        if (node := header.get(name)) is not None:
            # Gymnasium refuses with every kind of error, even assertions.
            with reported_as(f"its {name} is not a valid space", Exception):
                found[name] = _decode(json.loads(node) if isinstance(node, str) else node, 0)
    return found


def _decode(node: dict[str, Any], depth: int) -> spaces.Space:
    if depth > MAX_DEPTH:
        raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep")
    dtype = np.dtype(str(node.get("dtype", "int64")))
    if dtype.kind not in "biuf":
        raise ValueError(f"{dtype} is not numeric")
    match node["type"]:
        case "Box":
            ends = (np.array(node[end], dtype).reshape(node["shape"]) for end in ("low", "high"))
            low, high = ends
            return spaces.Box(low, high, dtype=dtype.type)
        case "Discrete":
            return spaces.Discrete(node["n"], start=node["start"], dtype=dtype.type)
        case "MultiDiscrete":
            return spaces.MultiDiscrete(node["nvec"], dtype.type, start=node.get("start"))
        case "MultiBinary":
            return spaces.MultiBinary(node["n"])
        case "Text":
            least, charset = node["min_length"], node["charset"]
            return spaces.Text(node["max_length"], min_length=least, charset=charset)
        case "Tuple":
            return spaces.Tuple([_decode(part, depth + 1) for part in node["subspaces"]])
        case "Dict":
            return spaces.Dict([(k, _decode(v, depth + 1)) for k, v in node["subspaces"].items()])
    raise ValueError(f"{node['type']!r:.80} is no known kind")
