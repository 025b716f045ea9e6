"""Finds the globals, random generators and connections that the user's code in an env uses."""

import random
import re
import sys
import types
from collections.abc import Iterable
from typing import Any

import numpy as np

from rlkit.env.resuming import bytecode, kinds
from rlkit.env.resuming.inventory import CODE, LINKS, pickle_checksum

SIMULATORS = ("gymnasium", "pettingzoo", "mpe2", "rlkit")
"""The packages whose envs and wrappers touch nothing outside themselves."""

_LIBRARIES = (*SIMULATORS, "numpy", "scipy", "torch", "pandas", "pygame", "mujoco", "Box2D")
_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]")
_TORCH_DRAWS = ("rand", "normal", "bernoulli", "multinomial", "poisson", "distributions")
_MEMBERS = (*CODE, property, staticmethod, classmethod)


def is_users(thing: object) -> bool:
    """Whether a class or function is from neither Python nor a library that is known here."""
    return _is_users_module(kinds.module_of(thing))


def _is_users_module(name: str) -> bool:
    package = name.partition(".")[0]
    return package not in sys.stdlib_module_names and package not in _LIBRARIES


def look_up(scope: object, name: str) -> Any:
    """A variable of a function, a class or a module. None if it has no value."""
    if not isinstance(scope, types.FunctionType):
        return vars(scope).get(name)
    cells = dict(zip(scope.__code__.co_freevars, scope.__closure__ or (), strict=True))
    try:
        return cells[name].cell_contents if name in cells else scope.__globals__.get(name)
    except ValueError:  # The cell is empty.
        return None


class CodeScan:
    """Follows the user's code from `step` and `reset`, through all methods that it names.

    `objects` are those that the env holds. They are saved by value, and so not watched here.
    """

    def __init__(self, objects: Iterable[Any]) -> None:
        self.generators: set[str] = set()
        """Which of the global generators of "python", "numpy" and "torch" it draws from."""
        self.links: set[str] = set()
        """The packages through which it reaches other processes or native simulators."""
        self.classes: dict[type, None] = {}
        """The classes that it may make objects of."""
        self._variables: dict[str, tuple[Any, str]] = {}
        self._names = set(bytecode.ENTRIES)
        self._followed: set[types.FunctionType] = set()
        self._held = {id(obj): obj for obj in objects}
        envs = {type(obj) for obj in self._held.values() if hasattr(type(obj), "step")}
        self._packages = {kinds.module_of(b).partition(".")[0] for c in envs for b in c.__mro__}
        for obj in self._held.values():
            self._visit(obj)
        count = -1
        while count != (count := len(self._followed) + len(self.classes)):
            for cls in list(self.classes):
                if self._is_own(kinds.module_of(cls)):
                    self._follow_class(cls)
        samples = "sample" in self._names and "pandas" in sys.modules
        samples = samples and any(kinds.comes_from(cls, ("pandas",)) for cls in self.classes)
        if samples or "rvs" in self._names:
            self.generators.add("numpy")  # SciPy and pandas draw from it.
        self._held.clear()

    def variables(self) -> dict[str, int | None]:
        """A checksum for each global, enclosed and class variable that it uses."""
        return {name: pickle_checksum(look_up(*at)) for name, at in self._variables.items()}

    def _is_own(self, module: str) -> bool:
        """Whether it is the user's or the env's own code, and not some library that they use."""
        path = getattr(sys.modules.get(module), "__file__", None) or ""
        is_envs = module.partition(".")[0] in self._packages
        return _is_users_module(module) and (is_envs or not _INSTALLED.search(path))

    def _follow_class(self, cls: type) -> None:
        for name, member in list(vars(cls).items()):
            if name in self._names and isinstance(member, _MEMBERS):
                self._visit(member)
            elif name in self._names and not (name[:2] == "__" or hasattr(member, "__get__")):
                self._watch(f"{cls.__name__}.{name}", cls, name)

    def _watch(self, label: str, scope: object, name: str) -> None:
        if id(value := look_up(scope, name)) not in self._held:
            self._variables[label] = scope, name
            self._visit(value)
            self._note_link(kinds.module_of(type(value)))

    def _visit(self, thing: object) -> None:
        is_method = isinstance(thing, types.MethodType | types.BuiltinFunctionType)
        owner = getattr(thing, "__self__", None) if is_method else thing
        if owner is random or owner is random._inst:
            self.generators.add("python")
        elif owner is np.random or owner is np.random.mtrand._rand or thing is np.random.seed:
            self.generators.add("numpy")
        cls = thing if isinstance(thing, type) else type(thing)
        if cls not in self.classes:
            self.classes.update(dict.fromkeys(cls.__mro__))
        for function in bytecode.functions_behind(thing):
            if self._is_own(kinds.module_of(function)) and function not in self._followed:
                self._followed.add(function)
                self._follow(function)

    def _note_link(self, module: str) -> None:
        self.links.update(link for link in LINKS if f"{module}.".startswith(f"{link}."))

    def _follow(self, function: types.FunctionType) -> None:
        reading = bytecode.read(function.__code__)
        self._names |= reading.names
        for module in reading.imports:
            self._note_link(module)
            if module in ("random", "numpy", "numpy.random") and "random" in reading.names:
                self.generators.add("python" if module == "random" else "numpy")
        for name, *attributes in reading.uses:
            scope: Any = function
            while isinstance(value := look_up(scope, name), types.ModuleType) and attributes:
                scope, name = value, attributes.pop(0)
                self._note_link(value.__name__)
                if value.__name__ == "torch" and name.startswith(_TORCH_DRAWS):
                    self.generators.add("torch")
            only_writes = attributes[:1] in (["append"], ["write"])
            if isinstance(value, (*CODE, types.ModuleType)):
                self._visit(value)
                self._note_link(kinds.module_of(value))
            elif callable(value) and not self._is_own(kinds.module_of(type(value))):
                self._visit(value)
            elif not only_writes and (scope is function or self._is_own(scope.__name__)):
                self._watch(name, scope, name)
