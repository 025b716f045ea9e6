"""Finds every place that a step's code can read or write, before that code runs.

A path such as `args.algo.beta` is followed exactly. A value that code may do anything with has
*escaped*: a container then counts in full, and an object by each attribute that any code of the
step names. So the places are all that the step reads or writes, and at times a few more.
"""

import functools
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from gc import get_referents
from itertools import filterfalse
from typing import Any

import numpy as np
from torch import Tensor, nn

from rlkit.capture.ir.expr import Unsupported
from rlkit.capture.trace import places, purity
from rlkit.capture.trace.bytecode import Key, Path
from rlkit.capture.trace.places import MISSING, ClassEntry, Entry, Field, Length, Place
from rlkit.capture.trace.source import SourceLine

# Beyond these, a look before each call would cost about as much as an eager step.
MAX_PLACES = 20_000
MAX_ARRAY_BYTES = 2**22

CLASS_OF = vars(object)["__class__"]
_FACTORY = vars(defaultdict)["default_factory"]
_FIELDS = (types.GetSetDescriptorType, types.MemberDescriptorType)
_UNBOUND = (types.MethodDescriptorType, types.WrapperDescriptorType)
_UNBOUND += (types.ClassMethodDescriptorType,)  # type: ignore[assignment]
_BOUND = (types.BuiltinMethodType, types.MethodWrapperType)
# Objects whose parts never change.
_PARTS: dict[type, Callable[[Any], Iterable[Any]]] = {
    tuple: tuple.__iter__,
    frozenset: frozenset.__iter__,
    slice: lambda value: (value.start, value.stop, value.step),
    property: lambda value: (value.fget, value.fset, value.fdel),
    staticmethod: lambda value: [value.__func__],
    classmethod: lambda value: [value.__func__],
    functools.partial: lambda value: (value.func, value.args, value.keywords),
    types.MappingProxyType: get_referents,
    weakref.ref: lambda value: [weakref.ref.__call__(value)],
}


def is_library_class(kind: type) -> bool:
    return kind is Tensor or purity.is_library(str(kind.__module__)) or purity.written_in_c(kind)


def _function_in(member: object) -> types.FunctionType | None:
    """The Python function of a method or a property."""
    if type(member) is staticmethod or type(member) is classmethod:
        member = member.__func__
    elif type(member) is property and member.fset is None:
        member = member.fget
    return member if type(member) is types.FunctionType else None


def _join(label: str, part: object) -> str:
    return f"{label}.{part}" if label and isinstance(part, str) else f"{label}[{part!r:.40}]"


class DependencyFinder:
    """Its methods raise `Unsupported` on meeting something whose state cannot be looked at.

    Args:
        on_function: Called with each Python function that is found.
        on_tensor: Called with each tensor.
    """

    def __init__(
        self, on_function: Callable[[types.FunctionType], None], on_tensor: Callable[[Tensor], None]
    ) -> None:
        self._on_function, self._on_tensor = on_function, on_tensor
        self.places: dict[tuple[int, object], Place] = {}
        self.methods: dict[tuple[int, object], types.CodeType] = {}
        """Those of the places that matter only if this code has run."""
        self.line: SourceLine | None = None
        """The line of the user's code that is running."""
        self.enclosed: set[int] = set()
        """The ids of values that the step can reach through no place, as the parts of a tuple."""
        self._escaped: dict[int, Any] = {}
        self._objects: list[tuple[Any, str, set[str]]] = []  # each with the names that it has
        self._pending: deque[tuple[Any, str]] = deque()
        # The names of attributes in any code; in the user's; and those that may be absent.
        self._names: set[str] = set()
        self._asked: set[str] = set()
        self._optional: set[str] = set()
        self._reflective = False

    def pin(self, place: Place, method: types.FunctionType | None = None) -> Any:
        """Note a place, which may matter only if `method` runs. Gives the value it first had."""
        identity = place.identity
        if identity not in self.places:
            if len(self.places) > MAX_PLACES:
                raise Unsupported(f"it reads `{place.label}` among too many values to watch")
            self.places[identity], place.line = place, self.line
            if method is not None:
                self.methods[identity] = method.__code__
        elif method is None:
            self.methods.pop(identity, None)
        return self.places[identity].value

    def name(self, names: Iterable[str], asked: bool = False, optional: bool = False) -> None:
        """Note attribute names that code is about to use. `asked` means the user's code."""
        names = set(names)
        new = names - (self._optional if optional else self._asked if asked else self._names)
        if not new:
            return
        self._names |= new
        if asked:
            if opaque := new & purity.OPAQUE_NAMES:
                raise Unsupported(f"it uses `{min(opaque)}`, which capture cannot follow")
            self._asked |= new
            self._optional |= new if optional else set()
        for value, label, present in list(self._objects):
            if asked or not present.isdisjoint(new):
                self._attributes(value, label, new)
        if asked and new & purity.REFLECTIVE_NAMES:
            self._reflect()
        self._drain()

    def expect_absence(self) -> None:
        """The user's code has met an `AttributeError`, which it may catch."""
        self.name(self._asked, asked=True, optional=True)

    def follow(self, value: object, path: Path, label: str) -> None:
        """Code takes `path` from `value`, and may do anything with what it finds there."""
        for part in path:
            look_up = self._item if isinstance(part, Key) else self._attribute
            key: Any = part.value if isinstance(part, Key) else part
            if (found := look_up(value, key, _join(label, key))) is MISSING:
                break
            value, label = found, _join(label, key)
        self._pending.append((value, label))
        self._drain()

    def class_attribute(self, kind: type, name: str, label: str) -> Any:
        """What a class has or inherits under `name`."""
        for base in kind.__mro__:
            if purity.written_in_c(base):
                value = vars(base).get(name, MISSING)
            else:
                value = self.pin(ClassEntry(base, name, label))
            if value is not MISSING:
                return value
        return MISSING

    # One part of a path. MISSING means that more than a plain look-up happens there.

    def _item(self, value: Any, key: object, label: str) -> Any:
        if type(value) in (dict, OrderedDict):
            return self.pin(Entry(value, key, label))
        if type(value) in (list, tuple) and type(key) is int and -len(value) <= key < len(value):
            if type(value) is tuple:
                self.enclosed.add(id(value[key]))
                return value[key]
            self.pin(Length(value, list, label.rpartition("[")[0]))
            return self.pin(places.Item(value, key % len(value), label))
        return MISSING

    def _attribute(self, value: Any, name: str, label: str) -> Any:
        kind = type(value)
        if issubclass(kind, types.ModuleType):
            return self.pin(Entry(vars(value), name, label))
        if issubclass(kind, type):
            if not purity.is_pure_class(value) or hasattr(kind, name):
                return MISSING
            found = self.class_attribute(value, name, label)
            return MISSING if hasattr(type(found), "__get__") else found
        if issubclass(kind, nn.Module | Tensor | np.ndarray) or purity.is_constant(kind):
            return MISSING
        hidden = type(kind.__getattribute__) is not types.WrapperDescriptorType
        if hidden or kind is types.MethodType or not purity.is_transparent(kind):
            return MISSING
        inherited = self.class_attribute(kind, name, label)
        attributes = self._dict_of(value, label.rpartition(".")[0])
        if type(inherited) is types.MemberDescriptorType and name != "__dict__":
            return self.pin(Field(value, inherited, label))
        if hasattr(type(inherited), "__set__"):
            return MISSING
        own = MISSING if attributes is None else self.pin(Entry(attributes, name, label))
        return inherited if own is MISSING and not hasattr(type(inherited), "__get__") else own

    def _dict_of(self, value: object, label: str) -> dict[str, Any] | None:
        """The attributes of an object, which must keep that dict and its class."""
        kind = type(value)
        ours = is_library_class(kind)
        if not ours:
            self.pin(Field(value, CLASS_OF, label))
        for base in kind.__mro__:
            if type(getter := vars(base).get("__dict__")) in _FIELDS:
                field = Field(value, getter, label)
                return field.value if ours else self.pin(field)
        return None

    # Escapes

    def _drain(self) -> None:
        while self._pending:
            value, label = self._pending.popleft()
            if value is MISSING or id(value) in self._escaped or purity.is_constant(type(value)):
                continue
            self._escaped[id(value)] = value
            self._escape(value, label)

    def _take(self, place: Place, method: types.FunctionType | None = None) -> None:
        self._pending.append((self.pin(place, method), place.label))

    def _take_parts(self, parts: Iterable[object], label: str) -> None:
        for part in parts:
            self.enclosed.add(id(part))
            self._pending.append((part, label))

    def _escape(self, value: Any, label: str) -> None:
        kind = type(value)
        if any(value is reflection for reflection in purity.REFLECTIONS):
            self._reflect()
        elif issubclass(kind, nn.Module):  # the observer sees each read of a module
            self._pending.append((kind, kind.__name__))
        elif issubclass(kind, type):
            if not purity.is_pure_class(value):
                raise Unsupported(f"it uses `{label}`, which is not known to be free of effects")
            if not purity.written_in_c(value):
                if not is_library_class(kind):
                    self._pending.append((kind, label))
                self._add_object(value, value.__name__)
        elif kind is types.MethodType:
            self._pending.append((value.__func__, label))
            if not str(type(value.__self__).__module__).startswith("rlkit.policy."):
                self._take_parts([value.__self__], label)
        elif purity.is_pure_function(value):
            return
        elif kind.__module__ == "rlkit.capture.compiled":  # inside a step, it is what it wraps
            self._pending.append((vars(value).get("__wrapped__"), label))
        elif kind in _UNBOUND:
            self._pending.append((value.__objclass__, label))
        elif kind in _BOUND and not isinstance(value.__self__, types.ModuleType | None):
            self._take_parts([value.__self__], label)
        elif purity.is_transparent(kind):
            self._contents(value, label)
            self._pending.append((kind, label))
            self._add_object(value, label)
        elif callable(value):
            raise Unsupported(f"it calls `{label}`, which is not known to be free of effects")
        else:
            raise Unsupported(
                f"it reads or changes `{label}`, a {kind.__name__}, whose state capture cannot see"
            )

    def _contents(self, value: Any, label: str) -> None:
        kind = type(value)
        for base, parts in _PARTS.items():
            if issubclass(kind, base):
                self._take_parts(parts(value), label)
        if kind is types.FunctionType:
            self._on_function(value)
        elif issubclass(kind, Tensor):
            self._on_tensor(value)
        elif issubclass(kind, np.ndarray):
            if value.nbytes > MAX_ARRAY_BYTES or value.dtype.hasobject:
                what = "holds objects" if value.dtype.hasobject else "is too large to watch"
                raise Unsupported(f"it reads `{label}`, an array that {what}; keep it as a tensor")
            self.pin(places.Elements(value, places.Elements, label))
        elif issubclass(kind, dict):
            self.pin(Length(value, dict, label))
            if dict.__len__(value) > 1:
                order: type = OrderedDict if issubclass(kind, OrderedDict) else dict
                self.pin(places.Members(value, order, label))
            for key in list(dict.keys(value)):
                self._pending.append((key, label))
                self._take(
                    Entry(value, key, _join(label, key) if type(key) in (str, int) else label)
                )
            if issubclass(kind, defaultdict):
                self._take(Field(value, _FACTORY, label))
        elif issubclass(kind, list):
            for index in range(self.pin(Length(value, list, label))):
                self._take(places.Item(value, index, _join(label, index)))
        elif issubclass(kind, set | deque):
            order = set if issubclass(kind, set) else deque
            members = self.pin(places.Members(value, order, label))
            self._take_parts(members, label)

    def _add_object(self, value: Any, label: str) -> None:
        kind = type(value)
        has_names = issubclass(kind, type) or kind.__dictoffset__ or not purity.written_in_c(kind)
        if has_names and kind not in (staticmethod, classmethod):
            spaces = [vars(base) for base in (value if issubclass(kind, type) else kind).__mro__]
            own = None if issubclass(kind, type) else self._dict_of(value, label)
            self._objects.append((value, label, set(own or ()).union(*spaces)))
            self._attributes(value, label, self._names)
            self._unnamed_attributes(value, label)

    def _reflect(self) -> None:
        if not self._reflective:
            self._reflective = True
            for value, label, _ in list(self._objects):
                self._unnamed_attributes(value, label)

    def _unnamed_attributes(self, value: Any, label: str) -> None:
        """Pin special methods and, if the code uses reflection, every attribute."""
        kind = type(value)
        if issubclass(kind, type):
            for base in filterfalse(is_library_class, value.__mro__):
                for name, member in list(vars(base).items()):
                    if self._reflective or (name.startswith("__") and _is_method(member)):
                        self._take(ClassEntry(base, name, _join(label, name)), _function_in(member))
        if issubclass(kind, type | Tensor | types.FunctionType):
            return
        ours = is_library_class(kind) and kind is not types.ModuleType
        whole = issubclass(kind, types.SimpleNamespace) or (ours and hasattr(kind, "keys"))
        if whole or (self._reflective and not ours):
            self._pending.append((self._dict_of(value, label), label))
            self._attributes(value, label, {name for base in kind.__mro__ for name in vars(base)})

    def _attributes(self, value: Any, label: str, names: set[str]) -> None:
        kind = type(value)
        if issubclass(kind, type):
            self._class_attributes(value, label, names)
            return
        attributes = self._dict_of(value, label)
        if issubclass(kind, types.ModuleType | types.FunctionType | Tensor):
            names = names & self._asked
            if not names:
                return
        if issubclass(kind, types.ModuleType) and "__getattr__" in vars(value):
            names = names | {"__getattr__"}
        ours = is_library_class(kind)
        inherited = {n: vars(b)[n] for b in reversed(kind.__mro__) for n in names & vars(b).keys()}
        for name, member in inherited.items():
            if type(member) is types.MemberDescriptorType and not ours:
                self._take(Field(value, member, _join(label, name)))
        if attributes is not None:
            absent = names & (self._asked if hasattr(kind, "__getattr__") else self._optional)
            shadows = inherited.keys() & (self._asked if ours else names)
            if issubclass(kind, Tensor | types.FunctionType):
                shadows = set()
            for name in sorted(names & attributes.keys() | absent | shadows):
                self._take(Entry(attributes, name, _join(label, name)))

    def _class_attributes(self, kind: type, label: str, names: set[str]) -> None:
        users: list[type] = []
        for base in kind.__mro__:
            if base is nn.Module or base is Tensor or purity.written_in_c(base):
                continue
            members, ours = places.namespace(base), is_library_class(base)
            for name in sorted(names & members.keys()):
                method, path = _function_in(members[name]), _join(label, name)
                if method or not ours or name in self._asked:
                    self._take(ClassEntry(base, name, path), method)
                    for user in users:  # each could come to override it
                        self.pin(ClassEntry(user, name, path), method)
            if not ours:
                users.append(base)
                for name in sorted(names & self._optional):
                    self.pin(ClassEntry(base, name, _join(label, name)))


def _is_method(member: object) -> bool:
    return _function_in(member) is not None or (callable(member) and not isinstance(member, type))
