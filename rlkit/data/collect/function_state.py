"""The data that a user's function keeps: in its object, its variables or its arguments."""

import functools
import types
from collections.abc import Callable
from typing import Any

from rlkit.env.resuming import bytecode, kinds
from rlkit.env.resuming.reach import is_users, look_up
from rlkit.env.statistics.attributes import DataWatch, copied, data_in, is_assignable, with_value


class FunctionState:
    """Reads and writes what has changed since `function` was first seen."""

    def __init__(self, function: object) -> None:
        while isinstance(function, functools.partial):
            function = function.func
        self._owner = function.__self__ if isinstance(function, types.MethodType) else function
        self._watch = DataWatch(data_in(self._items()))

    def read(self) -> dict[str, Any]:
        return self._watch.changed(data_in(self._items()))

    def write(self, values: dict[str, Any]) -> None:
        owner, items = self._owner, self._items()
        self._watch.loaded.update(values)
        for name in values.keys() & data_in(items).keys():
            new = with_value(items[name], values[name])
            if not isinstance(owner, types.FunctionType):
                if is_assignable(owner, name):
                    object.__setattr__(owner, name, new)
            elif name in (enclosed := owner.__code__.co_freevars):
                (owner.__closure__ or ())[enclosed.index(name)].cell_contents = new
            else:
                owner.__globals__[name] = new

    def _items(self) -> dict[str, Any]:
        owner = self._owner
        if isinstance(owner, types.FunctionType) and is_users(owner):
            return {name: look_up(owner, name) for name in _variables(owner)}
        return kinds.ATTRIBUTES.read(owner) if _is_users_object(owner) else {}


def with_own_data(function: object) -> Any:
    """A function that does the same, but to copies of the data that it keeps."""
    copies: dict[int, Any] = {}

    def copy_once(item: object) -> Any:
        if id(item) not in copies:
            copies[id(item)] = item  # For what refers back to it.
            copies[id(item)] = _with_parts(item, copy_once)
        return copies[id(item)]

    return copy_once(function)


def _with_parts(item: object, inner: Callable[[Any], Any]) -> object:
    if isinstance(item, types.MethodType):
        return types.MethodType(item.__func__, inner(item.__self__))
    if isinstance(item, functools.partial):
        keywords = {name: inner(value) for name, value in item.keywords.items()}
        return functools.partial(inner(item.func), *map(inner, item.args), **keywords)
    if isinstance(item, types.FunctionType):
        return _function_with(item, inner) if is_users(item) else item
    if data_in({"item": item}):
        return copied(item)
    if not _is_users_object(item):
        return item
    twin = kinds.ATTRIBUTES.create(type(item), None)
    kinds.ATTRIBUTES.write(twin, {k: inner(v) for k, v in kinds.ATTRIBUTES.read(item).items()})
    return twin


def _function_with(function: types.FunctionType, change: Callable[[Any], Any]) -> Any:
    """With `change` applied to its default arguments and the variables that it uses."""
    code, scope = function.__code__, function.__globals__
    used = _variables(function) & scope.keys()
    twin = types.FunctionType(
        code,
        {**scope, **{name: change(scope[name]) for name in used}},
        argdefs=tuple(map(change, function.__defaults__ or ())),
        closure=tuple(types.CellType(change(look_up(function, name))) for name in code.co_freevars),
    )
    twin.__kwdefaults__ = {k: change(v) for k, v in (function.__kwdefaults__ or {}).items()}
    return twin


def _variables(function: types.FunctionType) -> set[str]:
    """The global and enclosed ones that it names."""
    code = function.__code__
    named = {name for name, *_ in bytecode.read(code).uses} - set(code.co_cellvars)
    return named & {*function.__globals__, *code.co_freevars}


def _is_users_object(item: object) -> bool:
    """One that is all in its attributes, and is no env."""
    cls = type(item)
    is_plain = kinds.kind_of(item) is kinds.ATTRIBUTES
    return is_plain and is_users(cls) and not (hasattr(cls, "step") or hasattr(cls, "__del__"))
