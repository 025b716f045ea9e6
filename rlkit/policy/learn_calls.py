"""Reads from a policy's `learn` which captured steps it calls, if that is all that it does.

Most are a line or two: a gradient step and, by the count of such steps, a delayed one. Such a
`learn` is called here on stand-ins, which offer it nothing else. With no global, closure or handler
of errors in its code, it cannot do to a policy what it has not done to them.
"""

import dis
import math
from collections.abc import Callable
from functools import cache, partial
from inspect import (
    CO_VARARGS,
    CO_VARKEYWORDS,
    getattr_static,
    isfunction,
    ismethod,
)
from types import CodeType
from typing import NamedTuple, NoReturn

_REACHES_OUT = ("GLOBAL", "DEREF", "NAME", "FUNCTION", "FORMAT", "CONVERT", "RAISE")
_SETTINGS = (int, bool, str, type(None))  # floats may follow schedules


class Call(NamedTuple):
    """`policy.captured(method, training)`, on the batch or on no inputs."""

    method: Callable[..., object]
    training: bool
    reads_batch: bool
    is_returned: bool


Calls = tuple[Call, ...]


class LearnCalls:
    """The calls of `policy.learn` at each count of gradient steps.

    Attributes:
        found: Each different sequence of calls that has been seen.
        settings: The attributes of the policy that they have been seen to depend on.
    """

    def __init__(self, policy: object) -> None:
        self._policy, self.settings = policy, dict[str, object]()
        self._learn = _function_of(policy)
        self._period = 1
        self.found: list[Calls] = []
        self._known: dict[int, int | None] = {}

    def holds(self) -> bool:
        """Whether the policy's `learn`, and all that it has read, are as they were."""
        present = (getattr(self._policy, name, self) for name in self.settings)
        pairs = zip(present, self.settings.values(), strict=True)
        is_same = all(type(now) is type(then) and now == then for now, then in pairs)
        return is_same and _function_of(self._policy) is self._learn

    def at(self, gradient_steps: int) -> int | None:
        """Their position in `found`, or None if `learn` then does more."""
        try:
            return self._known[gradient_steps % self._period]
        except KeyError:
            divisors = [self._period]
            calls = self._read(_Count(gradient_steps, divisors))
        if (period := math.lcm(*divisors)) != self._period:
            self._period, self._known = period, {}
        if calls is not None and calls not in self.found:
            self.found.append(calls)
        position = None if calls is None else self.found.index(calls)
        self._known[gradient_steps % period] = position
        return position

    def _read(self, count: "_Count") -> Calls | None:
        if self._learn is None or not _is_closed(self._learn.__code__):
            return None
        policy, settings, batch = self._policy, self.settings, _Opaque()
        made: list[tuple[Call, _Opaque]] = []
        methods: list[tuple[_Opaque, Callable[..., object]]] = []

        def call(method: Callable[..., object], training: bool, inputs: object) -> _Opaque:
            if inputs is not batch and (type(inputs) is not dict or inputs):
                _refuse()
            made.append((Call(method, training, inputs is batch, False), _Opaque()))
            return made[-1][1]

        def captured(method: object, training: bool = True) -> Callable[[object], _Opaque]:
            (found,) = (real for stand_in, real in methods if stand_in is method)
            return partial(call, found, bool(training))

        class Policy:
            __setattr__ = __delattr__ = _refuse

            def __getattribute__(self, name: str) -> object:
                if name in ("captured", "gradient_steps"):
                    return captured if name == "captured" else count
                stored = getattr_static(policy, name)
                # A property could compute anything, from the true count too.
                if not (isfunction(stored) or type(stored) in _SETTINGS):
                    _refuse()
                settings[name] = value = getattr(policy, name)
                if ismethod(value):
                    methods.append((_Opaque(), value))
                    return methods[-1][0]
                return value if type(value) in _SETTINGS else _refuse()

        try:
            result = self._learn(Policy(), batch)
        except Exception:  # Whatever it was, the real call will meet it or do without it.
            return None
        calls = tuple(each._replace(is_returned=metrics is result) for each, metrics in made)
        return calls if any(each.is_returned for each in calls) else None


def _function_of(policy: object) -> Callable[..., object] | None:
    learn = getattr(policy, "learn", None)
    is_plain = ismethod(learn) and learn.__self__ is policy and isfunction(learn.__func__)
    return learn.__func__ if learn and is_plain else None


@cache
def _is_closed(code: CodeType) -> bool:
    """Whether it can reach nothing but its two arguments."""
    names = " ".join(instruction.opname for instruction in dis.get_instructions(code))
    takes_more = code.co_kwonlyargcount or code.co_flags & (CO_VARARGS | CO_VARKEYWORDS)
    is_open = takes_more or code.co_exceptiontable or any(x in names for x in _REACHES_OUT)
    return code.co_argcount == 2 and not is_open


def _refuse(*_: object) -> NoReturn:
    raise TypeError("A stand-in can only be passed on.")


class _Opaque:
    __bool__ = __eq__ = __ne__ = __hash__ = __repr__ = _refuse
    __getattribute__ = __setattr__ = __delattr__ = _refuse


class _Count:
    """Stands for `gradient_steps`, of which only remainders can be known."""

    __bool__ = __eq__ = __ne__ = __hash__ = __repr__ = _refuse

    def __init__(self, value: int, divisors: list[int]) -> None:
        self.__value, self.__divisors = value, divisors

    def __add__(self, other: int) -> "_Count":
        return _Count(self.__value + other, self.__divisors) if type(other) is int else _refuse()

    __radd__ = __add__

    def __sub__(self, other: int) -> "_Count":
        return self + -other

    def __mod__(self, divisor: int) -> int:
        if type(divisor) is not int or divisor < 1:
            _refuse()
        self.__divisors.append(divisor)
        return self.__value % divisor
