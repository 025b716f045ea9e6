"""`compile`: a user's own function of tensors, run natively."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any, Generic, ParamSpec, TypeVar

from rlkit.capture.calls import CallStep
from rlkit.capture.requirements import active

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class _Methods(dict[object, "Compiled[..., Any]"]):
    """The traces of an instance's compiled methods. They die with it, and are never copied."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _Methods, ()


class Compiled(Generic[Parameters, Result]):
    """What `compile` returns. It is called as the function is, which stays at `__wrapped__`."""

    __wrapped__: Callable[Parameters, Result]

    def __init__(self, function: Callable[Parameters, Result]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._step = CallStep(function)

    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if active.watched:  # it is part of another step, which is being traced
            return self.__wrapped__(*args, **kwargs)
        return self._step.call(args, kwargs)

    def report(self) -> str:
        """How it has run so far: natively, or eagerly, and then why and at which line."""
        return self._step.report()

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None or type(self.__wrapped__) is not FunctionType:
            return self
        if active.watched or not type(instance).__dictoffset__:
            return MethodType(self, instance)
        methods = vars(instance).get("_compiled_methods")
        if methods is None:
            methods = vars(instance)["_compiled_methods"] = _Methods()
        if self not in methods:
            methods[self] = Compiled(self.__wrapped__)
        return MethodType(methods[self], instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        function = self.__wrapped__
        name = getattr(function, "__qualname__", "")
        if getattr(function, "__globals__", {}).get(name) is self:
            return name  # it has taken the function's place in its module
        return compile, (function,)


def compile(function: Callable[Parameters, Result]) -> Compiled[Parameters, Result]:
    """Run a function of tensors as native code, with its backward passes and optimiser steps.

    It also serves as a decorator, of functions and of methods. The function's modules and
    optimisers are found by themselves, and anything that it reads may change between calls.
    Results equal eager PyTorch's up to rounding, and have no graph. A function that cannot be
    compiled runs as it is, with a `CaptureWarning` that names the line which is the cause.

    Args:
        function: It takes and returns tensors, numbers and flags, nested in any tuples, lists,
            dicts, dataclasses or Batches. Other arguments, such as modules, are passed as they are.

    Returns:
        A function with the same signature. Its `report()` says how it runs.

    Raises:
        TypeError: If `function` is not callable.
    """
    if not callable(function):
        raise TypeError(f"`compile` takes a function, not a {type(function).__name__}.")
    return function if isinstance(function, Compiled) else Compiled(function)
