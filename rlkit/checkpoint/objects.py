"""Check that saved attributes suit an object, a module or an optimiser, and prepare the write."""

from collections import OrderedDict
from typing import Any

import torch

from rlkit.checkpoint import classes, versions
from rlkit.checkpoint.document import ABSENT, BUILD_ALIKE, mismatch
from rlkit.checkpoint.paths import Path, show
from rlkit.checkpoint.transaction import Action, Change, keep_attributes
from rlkit.errors import CheckpointError

_HOLDS = {"parameters": torch.Tensor, "buffers": torch.Tensor, "modules": torch.nn.Module}

Tables = dict[str, dict[str, Any]]


def plan_tables(obj: object, live: object, encoded: Tables, saved: Tables, path: Path) -> Change:
    """Give the function that writes `saved`, which is `encoded` once decoded, into `obj`.

    `live` is the object that `obj` takes the place of: itself, as a rule, or ABSENT.
    """
    cls, source = type(obj), obj if live is ABSENT else live
    present, unsaved = classes.state_of(source), classes.opted_out(type(obj))
    if set(encoded) != set(present):
        raise mismatch(path, f"an object with {', '.join(encoded)}", f"a {cls.__name__}")
    tables = {key: {n: v for n, v in saved[key].items() if n not in unsaved} for key in present}
    attributes = tables.pop("attributes")
    for name in attributes:
        item = encoded["attributes"][name]
        holds_code = type(item) is list and item[0] == "code"
        if name in classes.internals(cls) or classes.is_reserved(cls, name, holds_code):
            raise CheckpointError(
                f"it tries to set {show((*path, name))}, a method or a special attribute."
            )
        if not classes.can_hold(obj, name):
            raise CheckpointError(f"{show((*path, name))} is not an attribute of {cls.__name__}.")
    for table, items in tables.items():
        _check_table(table, items, None if live is ABSENT else present[table], path)
    held = present["attributes"]
    missing = [n for n, value in held.items() if n not in attributes and not classes.is_code(value)]
    if live is ABSENT:
        versions.check_complete(cls, [name for items in saved.values() for name in items], path)
    extra = [name for name in attributes if name not in held]
    # Attributes that appeared after the save go, or the load would not undo them.
    dropped = set(missing) - versions.attributes_to_keep(cls, missing, extra, path)

    def write() -> Action:
        undo = keep_attributes(obj)
        now = classes.attributes_of(source)
        kept = {name: now[name] for name in now if name not in attributes and name not in dropped}
        classes.set_attributes(obj, attributes | kept)
        for table, items in tables.items() if isinstance(obj, torch.nn.Module) else ():
            vars(obj)[f"_{table}"].update(items)
        return undo

    return write


def _check_table(
    table: str, saved: dict[str, Any], present: dict[str, Any] | None, path: Path
) -> None:
    for name, value in saved.items():
        if value is not None and not isinstance(value, _HOLDS[table]):
            raise ValueError(f"a {type(value).__name__} is listed among the {table}, as {name!r}")
    if present is None:
        return
    for name in (*saved, *present):
        if name not in saved or name not in present:
            raise _one_sided((*path, name), name in saved)
        # A buffer may start as None and be filled on first use; weights and layers may not.
        if table != "buffers" and saved[name] is not present[name]:
            if saved[name] is None or present[name] is None:
                raise _one_sided((*path, name), present[name] is None)
            raise mismatch((*path, name), "one thing", "another, which cannot take its values")


def _one_sided(path: Path, is_saved: bool) -> CheckpointError:
    has, lacks = ("the checkpoint", "the object") if is_saved else ("the object", "the checkpoint")
    return CheckpointError(f"{show(path)} is in {has} but not in {lacks}. {BUILD_ALIKE}")


def plan_optimizer(
    optimizer: torch.optim.Optimizer, state: dict[str, Any], defaults: dict[str, Any], path: Path
) -> Action:
    """Try the load on a shallow copy, so that torch's own checks come before any write."""
    trial = object.__new__(type(optimizer))
    vars(trial).update(vars(optimizer), defaults=dict.copy(defaults))
    vars(trial).update({name: OrderedDict() for name in vars(trial) if name.endswith("_hooks")})
    try:
        torch.optim.Optimizer.load_state_dict(trial, state)
    except ValueError as error:
        raise CheckpointError(f"{show(path)} cannot take its saved state: {error}.") from None
    return lambda: optimizer.load_state_dict(state)
