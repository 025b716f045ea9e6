"""Places inside a saved object, for messages, and the limit on their depth."""

from typing import Any

from rlkit.errors import CheckpointError

MAX_DEPTH = 100

Path = tuple[Any, ...]


def show(path: Path) -> str:
    """``("policy", "layers", 0)`` as ``policy.layers[0]``."""
    text = "".join(f".{step}" if isinstance(step, str) else f"[{step!r}]" for step in path)
    text = text.removeprefix(".") or "the top level"
    return text if len(text) <= 200 else f"{text[:100]}...{text[-100:]}"


def check_depth(path: Path) -> None:
    if len(path) > MAX_DEPTH:
        raise CheckpointError(f"{show(path)} is nested more than {MAX_DEPTH} levels deep.")
