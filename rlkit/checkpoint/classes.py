"""What the walker knows of classes: their names, which may be built, and where state lives."""

import dataclasses
import functools
import inspect
import types
from contextlib import suppress
from typing import Any, Generic, TypeVar

import numpy as np
import torch

C = TypeVar("C", bound=type)

# The tables of a module, in the order of the walk: an owner is met before any alias of it.
MODULE_TABLES = ("parameters", "buffers", "modules")

_MODULE_INTERNALS = frozenset(vars(torch.nn.Module())) - {"training"} | {"_compiled_call_impl"}
_RNN_INTERNALS = frozenset({"_flat_weights", "_flat_weight_refs"})
_OPTIMIZER_INTERNALS = frozenset(
    f"_optimizer_{event}_{when}_hooks"
    for event in ("step", "state_dict", "load_state_dict")
    for when in ("pre", "post")
) | {"state", "param_groups", "_zero_grad_profile_name", "_warned_capturable_if_run_uncaptured"}
_STATELESS_BASES = (object, types.SimpleNamespace, Generic)
_IMMUTABLE_TYPE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE: never set on a class written in Python

_registry: dict[str, type] = {}


def register(cls: C) -> C:
    """Allow checkpoints to create instances of `cls`. Also works as a decorator.

    Loading into an object that exists needs no registration. A created instance gets its
    attributes from the file, and its ``__init__`` does not run.

    Raises:
        ValueError: If a class of another module is registered under the same name.
    """
    if not isinstance(cls, type):
        raise TypeError(f"register takes a class, not an instance of {type(cls).__name__}.")
    name = class_name(cls)
    other = _registry.get(name, cls)
    if other.__module__ != cls.__module__:
        raise ValueError(f"{name} is already registered, from {other.__module__}. Rename one.")
    _registry[name] = cls
    return cls


def registered(name: str) -> type | None:
    return _registry.get(name)


def class_name(cls: type) -> str:
    """The name in files. Ours omit the module, so that moving a class breaks no checkpoint."""
    return f"{'rlkit' if is_ours(cls) else cls.__module__}.{stored_name(cls)}"


def stored_name(cls: type) -> str:
    """A class keeps its name in files through a renaming by declaring `_stored_as`."""
    name = vars(cls).get("_stored_as", cls.__qualname__)
    if not isinstance(name, str):
        raise TypeError(f"{cls.__name__}._stored_as must be a name, not {name!r}.")
    return name


def short_name(cls: type) -> str:
    return stored_name(cls).rpartition(".")[2]


def is_ours(cls: type) -> bool:
    return cls.__module__.startswith("rlkit.")


def is_named(cls: type, name: str) -> bool:
    """Modules are not compared: a script's classes move from `__main__` once it is imported."""
    return short_name(cls) == name.rpartition(".")[2]


def is_code(value: object) -> bool:
    if isinstance(value, type | types.ModuleType | functools.partial | np.ufunc):
        return True
    if not callable(value) or isinstance(value, torch.nn.Module):
        return False
    return inspect.isroutine(value) or hasattr(value, "__wrapped__")


def has_hooks(cls: type) -> bool:
    return hasattr(cls, "_save_state")


def is_frozen(cls: type) -> bool:
    return dataclasses.is_dataclass(cls) and cls.__dataclass_params__.frozen  # type: ignore[attr-defined]


def is_walkable(cls: type) -> bool:
    """Whether attributes are all the state there is, which a base written in C rules out."""
    return cls is not object and all(
        base in _STATELESS_BASES
        or not (
            base.__flags__ & _IMMUTABLE_TYPE
            or isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
            or isinstance(vars(base).get("__init__"), types.WrapperDescriptorType)
        )
        for base in cls.__mro__
    )


def opted_out(cls: type) -> set[str]:
    names: set[str] = set()
    for base in cls.__mro__:
        declared = vars(base).get("_unsaved", ())
        if isinstance(declared, str):
            raise TypeError(f"{base.__name__}._unsaved must be a tuple: write ({declared!r},).")
        names.update(declared)
    return names


def internals(cls: type) -> frozenset[str]:
    """Attributes that belong to torch or Python, and that a file may not set."""
    if issubclass(cls, torch.nn.RNNBase):
        return _MODULE_INTERNALS | _RNN_INTERNALS
    if issubclass(cls, torch.nn.Module):
        return _MODULE_INTERNALS
    if issubclass(cls, torch.optim.Optimizer):
        return _OPTIMIZER_INTERNALS
    return frozenset({"__orig_class__"})


def is_reserved(cls: type, name: str, holds_code: bool) -> bool:
    """Whether setting this attribute from a file could change what the object's code does."""
    if (name.startswith("__") and name.endswith("__")) or name in ("_unsaved", "_stored_as"):
        return True
    if holds_code or name in getattr(cls, "__dataclass_fields__", ()):
        return False
    member = next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), None)
    is_method = callable(member) and inspect.isroutine(member)
    return is_method or isinstance(member, classmethod | functools.partialmethod)


def state_of(obj: Any) -> dict[str, dict[str, Any]]:
    """An object's state by table: its attributes, and what torch keeps apart from them."""
    if hasattr(type(obj), "_before_walk"):
        obj._before_walk()
    tables: dict[str, dict[str, Any]] = {}
    if isinstance(obj, torch.nn.Module):
        tables = {table: vars(obj)[f"_{table}"] for table in MODULE_TABLES}
    elif isinstance(obj, torch.optim.Optimizer):
        tables["parameters"] = {
            f"param_groups[{i}][{j}]": parameter
            for i, group in enumerate(obj.param_groups)
            for j, parameter in enumerate(group["params"])
        }
    hidden, unsaved = internals(type(obj)), opted_out(type(obj))
    tables["attributes"] = {k: v for k, v in attributes_of(obj).items() if k not in hidden}
    return {
        table: {name: value for name, value in items.items() if name not in unsaved}
        for table, items in tables.items()
    }


def attributes_of(obj: object) -> dict[str, Any]:
    found = dict(_instance_dict(obj) or {})
    for name, slot in _slots(type(obj)).items():
        with suppress(AttributeError):
            found[name] = slot.__get__(obj)
    return found


def can_hold(obj: object, name: str) -> bool:
    return _instance_dict(obj) is not None or name in _slots(type(obj))


def needs_value(obj: object, name: str) -> bool:
    """Whether reading this attribute of a blank instance would fail: its class has no default."""
    return name in _slots(type(obj)) or (can_hold(obj, name) and not hasattr(type(obj), name))


def set_attributes(obj: object, values: dict[str, Any]) -> None:
    """Make `values` all of the attributes, bypassing `__setattr__` and properties."""
    slots, present = _slots(type(obj)), attributes_of(obj)
    for name, slot in slots.items():
        if name in values:
            slot.__set__(obj, values[name])
        elif name in present:
            slot.__delete__(obj)
    if (own := _instance_dict(obj)) is not None:
        own.clear()
        own.update({name: value for name, value in values.items() if name not in slots})


def _instance_dict(obj: object) -> dict[str, Any] | None:
    try:
        return object.__getattribute__(obj, "__dict__")
    except AttributeError:
        return None


def _slots(cls: type) -> dict[str, Any]:
    return {
        name: member
        for base in cls.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    }


register(types.SimpleNamespace)
