"""Results and settings as flat numbers or as JSON, for logs and for people."""

import functools
import json
import math
from collections.abc import Mapping
from numbers import Integral, Real
from pathlib import Path
from typing import Any, TypeVar

from rlkit.atomic import replace_bytes
from rlkit.redaction import hide

Value = TypeVar("Value")

# A metric may be named after a URL. Names repeat in every iteration, and searching them is slow.
_safe_name = functools.lru_cache(maxsize=4096)(hide)


def scalars(tree: Mapping[str, Any], prefix: str = "") -> dict[str, float]:
    """The numbers in a result, under names such as "losses/value_loss"."""
    flat: dict[str, float] = {}
    for key, value in tree.items():
        if isinstance(value, float | int):
            flat[f"{prefix}{key}"] = value
        elif isinstance(value, dict):
            flat.update(scalars(value, f"{prefix}{key}/"))
    return flat


def with_safe_names(metrics: Mapping[str, Value]) -> dict[str, Value]:
    return {_safe_name(name): value for name, value in metrics.items()}


def write_json(path: Path, tree: Mapping[str, Any]) -> None:
    """Replace a file with these settings or records, less their secrets."""
    replace_bytes(path, json.dumps(hide(plain(tree)), indent=2).encode() + b"\n")


def to_json(tree: object) -> str:
    """One line of strict JSON, which has no NaN or infinity: those become null."""
    try:
        return json.dumps(tree, allow_nan=False)
    except (TypeError, ValueError):
        return json.dumps(plain(tree), allow_nan=False)


def plain(value: object) -> Any:
    """JSON's types only. Anything else is described, for people to read."""
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Real):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, Path):
        return str(value)
    if hasattr(value, "tolist") and not isinstance(value, type):
        return plain(value.tolist())
    return f"<{code_name(value)}>"


def code_name(value: object) -> str:
    """Where a function, a class or an object's class comes from, as "module:name"."""
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"{getattr(named, '__module__', '')}:{named.__qualname__}"
