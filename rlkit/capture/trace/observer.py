"""Follows the Python code of a step as it runs, and has `Reach` note its places just in time."""

from __future__ import annotations

import builtins
import gc
import sys
import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from importlib.util import resolve_name
from types import CellType, CodeType, FrameType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.utils.hooks import RemovableHandle

from rlkit.capture.ir.expr import Unsupported
from rlkit.capture.trace import purity
from rlkit.capture.trace.bytecode import Line, Path, listing
from rlkit.capture.trace.places import MISSING, Entry, Field, Length, Place, is_equal
from rlkit.capture.trace.reach import CLASS_OF, Reach, is_library_class

Result = TypeVar("Result")

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_REGISTRIES = ("_parameters", "_buffers", "_modules")
_CONTENTS = vars(CellType)["cell_contents"]
_DEFINITION = [vars(FunctionType)[f"__{name}__"] for name in ("code", "defaults", "kwdefaults")]
_BY_NAME = {function.__name__: function for function in (getattr, hasattr, setattr, delattr)}
_STEP_CALLS = ("CapturedStep.__call__", "BoundStep.run")
_BIRTHS = (nn.Module.__init__.__code__, nn.Module.__setstate__.__code__)


class Changes(Unsupported):
    """The step has changed something in Python, though perhaps only to fill a cache."""

    def __init__(self, label: str) -> None:
        super().__init__(f"it changes `{label}` in Python; return the value instead")


def _attributes_of(module: nn.Module) -> dict[str, Any]:
    attributes: dict[str, Any] = object.__getattribute__(module, "__dict__")
    return attributes


class Observer:
    """Watches one run of `function`, and changes nothing about it.

    The user's code is followed line by line. Of code that is known to be pure, only the names and
    what it reads from modules are noted.

    Args:
        on_tensor: Is told of each tensor that the step can get at, before it does.
    """

    def __init__(self, function: Callable[..., Any], on_tensor: Callable[[Tensor], None]) -> None:
        self.objection: Unsupported | None = None
        """Why the step cannot be captured. Watching ends at the first."""
        self.no_hooks: list[dict[Any, Any]] = []
        """The dicts of hooks that the step found empty."""
        self._function, self._reach = function, Reach(self._found_function, on_tensor)
        self._functions: dict[int, list[FunctionType]] = defaultdict(list)
        self._new_functions: list[FunctionType] = []
        # By id, since equal code may belong to functions with other globals.
        self._library_code: dict[int, CodeType] = {}
        self._user_code: dict[int, CodeType] = {}
        self._settled: dict[int, CodeType] = {}  # further calls of it tell nothing new
        self._nested_code: set[int] = set()
        self._lines: dict[tuple[int, int, int | None], Line] = {}
        self._cell_paths: dict[int, set[tuple[str, Path]]] = defaultdict(set)
        self._modules: dict[int, tuple[nn.Module, list[tuple[Any, Any]]]] = {}
        self._reads: set[tuple[int, str, Path, bool]] = set()
        self._fresh: dict[int, nn.Module] = {}
        self._hook_number = RemovableHandle.next_id
        self._thread, self._busy = threading.get_ident(), False
        self._trace_user = self._on_user_event  # one object, by which the user's frames are known

    def places(self) -> list[Place]:
        """All that the run depended on, each with its value from before the run."""
        ran = self._library_code.keys() | self._user_code.keys()
        idle = {identity for identity, code in self._reach.methods.items() if id(code) not in ran}
        return [place for identity, place in self._reach.places.items() if identity not in idle]

    def refuse(self, reason: str) -> None:
        self.objection = self.objection or Unsupported(reason)

    def watch(self, run: Callable[[], Result]) -> Result:
        """Not a context manager: coverage tools lose track if they resume in another frame."""
        self._note(self._start)
        with ExitStack() as stack:
            if gc.isenabled():  # a collection would run code that is no part of the step
                gc.disable()
                stack.callback(gc.enable)
            if "__getattribute__" not in vars(nn.Module):  # else a step is run inside a step
                nn.Module.__getattribute__ = self._module_reader()  # type: ignore[method-assign]
                stack.callback(delattr, nn.Module, "__getattribute__")
            for name in _BY_NAME:
                stack.callback(vars(builtins).__setitem__, name, vars(builtins)[name])
                vars(builtins)[name] = self._telling(vars(builtins)[name])
            outer = sys.gettrace()
            sys.settrace(self._on_call)
            try:
                return run()
            finally:
                if (tracer := sys.gettrace()) != self._on_call:
                    self.refuse("a debugger took over while it ran")
                if tracer in (None, self._on_call):
                    sys.settrace(outer)
                self._note(self._look_for_changes)
                self._busy = True

    def _note(self, action: Callable[..., Any], *args: Any) -> Any:
        """Do some bookkeeping, unwatched. Its objections never reach the step."""
        if self._busy or self.objection or threading.get_ident() != self._thread:
            return None
        self._busy = True
        try:
            result = action(*args)
            while self._new_functions:
                self._open(self._new_functions.pop())
            return result
        except Unsupported as objection:
            self.objection = objection.with_traceback(None)
            return None
        except Exception as error:  # objects can be strange, and eager is always right
            self.refuse(f"what it reads could not be followed ({error!r})")
            return None
        finally:
            self._busy = False

    def _start(self) -> None:
        for name in _HOOKS:
            self._hooks(vars(torch_module)[f"_global{name}"], "every module")
        self._reach.follow(self._function, (), "the step")

    def _look_for_changes(self) -> None:
        changed = [place.label for place in self._reach.places.values() if place.changed()]
        for _, registries in self._modules.values():
            for live, old in registries:
                names = sorted(live.keys() | old.keys())
                changed += [n for n in names if not is_equal(live.get(n), old.get(n))]
        if RemovableHandle.next_id != self._hook_number:
            raise Unsupported("it registers a hook")
        if changed:
            raise Changes(changed[0])

    # Frames

    def _on_call(self, frame: FrameType, event: str, arg: Any) -> Any:
        return None if id(frame.f_code) in self._settled else self._note(self._enter, frame)

    def _enter(self, frame: FrameType) -> Any:
        """Gives the function that is to trace the frame, if any."""
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        if code.co_qualname in _STEP_CALLS and module.startswith("rlkit.capture."):
            raise Unsupported("it calls another captured step")
        if module.startswith("rlkit.capture."):
            self._settled[id(code)] = code
            return None
        if module.startswith(("importlib._bootstrap", "_frozen_importlib")):
            return self._look_away
        if code in _BIRTHS:
            self._fresh[id(frame.f_locals["self"])] = frame.f_locals["self"]
        elif code.co_name in ("__setattr__", "__delattr__") and code.co_argcount > 1:
            target, name = (frame.f_locals[each] for each in code.co_varnames[:2])
            if issubclass(type(target), nn.Module):
                self._read(target, name, (), True)
        elif purity.is_library(module):
            self._settled[id(code)] = code
        by_user = frame.f_back is not None and frame.f_back.f_trace is self._trace_user
        if purity.is_library(module) or (purity.serves_libraries(module) and not by_user):
            if id(code) not in self._library_code:
                self._enter_library(frame, module)
            return None
        if id(code) not in self._user_code:
            self._reach.name([code.co_name])
            while self._new_functions:
                self._open(self._new_functions.pop())
            if id(code) not in self._functions and id(code) not in self._nested_code:
                if any(value is frame.f_back for value in frame.f_locals.values()):
                    return self._look_away  # the handler of a signal
                raise Unsupported(f"it calls `{code.co_qualname}` in a way that cannot be followed")
            self._user_code[id(code)] = code
            self._has_run(code)
        self._line(frame, None)
        return self._trace_user

    def _has_run(self, code: CodeType) -> None:
        self._nested_code.update(id(each) for each in code.co_consts if type(each) is CodeType)
        self._new_functions += self._functions.get(id(code), ())

    def _enter_library(self, frame: FrameType, module: str) -> None:
        code = self._library_code[id(frame.f_code)] = frame.f_code
        self._has_run(code)
        self._reach.name([code.co_name, *code.co_names])
        if module.startswith(("rlkit.", "torch.nn.modules.")):
            # The user may replace the functions and classes that it calls.
            spaces = [frame.f_globals]
            for space in spaces:
                for name in filter(space.__contains__, code.co_names):
                    self._replaceable(Entry(space, name, name), spaces)

    def _replaceable(self, place: Entry, spaces: list[dict[str, Any]]) -> None:
        value, kind = place.value, type(place.value)
        if kind is ModuleType:
            followed = value.__name__.startswith(("rlkit.", "torch.nn.functional"))
            if followed and all(vars(value) is not space for space in spaces):
                spaces.append(vars(value))
        elif kind is FunctionType:
            self._reach.follow(self._reach.pin(place, value), (), place.label)
        elif callable(value) and purity.is_pure_function(value):
            self._reach.pin(place)
        elif callable(value) and not purity.serves_libraries(
            str((value if issubclass(kind, type) else kind).__module__)
        ):
            self._reach.follow(self._reach.pin(place), (), place.label)

    def _look_away(self, frame: FrameType, event: str, arg: Any) -> Any:
        """Traces a frame that is no part of the step: nothing is noted until it returns."""
        self._busy = event != "return"
        return self._look_away

    def _on_user_event(self, frame: FrameType, event: str, arg: Any) -> Any:
        if event == "line":
            self._note(self._line, frame, frame.f_lineno)
        elif event == "exception":
            self._note(self._exception, frame, arg[0])
        return self._trace_user

    def _exception(self, frame: FrameType, kind: type) -> None:
        line = listing(frame.f_code).lines.get(frame.f_lineno)
        if line is not None and line.may_fail:
            raise Unsupported(f"it goes on after a failed check in `{frame.f_code.co_qualname}`")
        if issubclass(kind, AttributeError):
            self._reach.expect_absence()

    def _line(self, frame: FrameType, number: int | None) -> None:
        code, reach = frame.f_code, self._reach
        key = id(code), id(frame.f_globals), number
        if key in self._lines or (line := listing(code).lines.get(number)) is None:
            return
        self._lines[key] = line
        reach.name(line.attributes, asked=True)
        reach.name(line.optional, asked=True, optional=True)
        for name, path in line.globals:
            value = reach.pin(Entry(frame.f_globals, name, name))
            if value is MISSING and name not in _BY_NAME:
                value = reach.pin(Entry(frame.f_builtins, name, name))
            reach.follow(value, path, name)
        for relative, taken in line.imports:
            name = resolve_name(relative, frame.f_globals.get("__package__"))
            for each in [name] if taken else [name, name.partition(".")[0]]:
                module = reach.pin(Entry(sys.modules, each, each))
                for member in taken:
                    reach.follow(module, (member,), each)
                if not taken:
                    reach.follow(module, (), each)
        if line.cells:
            self._cell_paths[id(code)].update(line.cells)
            self._new_functions += self._functions.get(id(code), ())

    # Functions

    def _found_function(self, function: FunctionType) -> None:
        self._functions[id(function.__code__)].append(function)
        self._new_functions.append(function)

    def _open(self, function: FunctionType) -> None:
        """Go into the defaults and the closure of a function, once its code has run."""
        code, reach = function.__code__, self._reach
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        if id(code) in self._user_code:
            self._open_users(function, cells)
        elif id(code) in self._library_code:  # it may be the wrapper of a decorator
            for name, cell in cells.items():
                value = Field(cell, _CONTENTS, name).value
                if callable(value) and not purity.serves_libraries(_home_of_object(value)):
                    reach.follow(value, (), name)

    def _open_users(self, function: FunctionType, cells: dict[str, CellType]) -> None:
        code, reach = function.__code__, self._reach
        for part in _DEFINITION[: 3 if code.co_kwonlyargcount else 2]:
            label = f"{code.co_name}.{part.__name__}"
            reach.follow(reach.pin(Field(function, part, label)), (), label)
        for name, path in sorted(self._cell_paths[id(code)], key=str):
            reach.follow(reach.pin(Field(cells[name], _CONTENTS, name)), path, name)

    # Attributes whose names are data

    def _telling(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`getattr` or one of its kin, which first tells the name that it is given."""

        def telling(target: Any, name: str, /, *rest: Any) -> Any:
            if not self._busy and isinstance(name, str):
                by_user = sys._getframe(1).f_trace is self._trace_user
                self._note(self._reach.name, [name], by_user, by_user)
            return function(target, name, *rest)

        return telling

    # Modules

    def _module_reader(self) -> Any:
        def get(module: nn.Module, name: str) -> Any:
            if not self._busy:
                self._note(self._read_in, sys._getframe(1), module, name)
            return object.__getattribute__(module, name)

        return get

    def _read_in(self, frame: FrameType, module: nn.Module, name: str) -> None:
        if frame.f_globals is globals() and frame.f_back is not None:  # by way of `_telling`
            frame = frame.f_back
        by_user = frame.f_trace is self._trace_user
        path = listing(frame.f_code).paths.get(frame.f_lasti, ()) if by_user else ()
        self._read(module, name, path[1:] if path[:1] == (name,) else (), by_user)

    def _read(self, module: nn.Module, name: str, path: Path, by_user: bool) -> None:
        if id(module) in self._fresh or (id(module), name, path, by_user) in self._reads:
            return
        self._reads.add((id(module), name, path, by_user))
        attributes, kind, reach = _attributes_of(module), type(module), self._reach
        if id(module) not in self._modules:
            live = [attributes, *(attributes[each] for each in _REGISTRIES if each in attributes)]
            self._modules[id(module)] = module, [(d, dict(d)) for d in live if type(d) is dict]
            reach.follow(module, (), kind.__name__)
            if not is_library_class(kind):
                reach.pin(Field(module, CLASS_OF, kind.__name__))
                reach.class_attribute(kind, "__call__", f"{kind.__name__}.__call__")
        if name in _HOOKS:
            self._hooks(attributes[name], f"a {kind.__name__}")
        elif name == "__dict__":
            if by_user:
                reach.follow(attributes, path, "vars")
        elif by_user or name in attributes or name == "forward" or _not_torchs(kind, name):
            reach.follow(self._look_up(module, name, by_user), path, name)

    def _look_up(self, module: nn.Module, name: str, by_user: bool) -> Any:
        """Pin each place that decides `module.name`, and give what is found."""
        attributes, kind, reach = _attributes_of(module), type(module), self._reach
        own = Entry(attributes, name, name)
        if name in attributes:
            if by_user:  # a property would come first
                inherited = reach.class_attribute(kind, name, name)
                reach.follow(inherited if hasattr(inherited, "__set__") else None, (), name)
            return reach.pin(own)
        registries = [Entry(attributes[r], name, name) for r in _REGISTRIES if r in attributes]
        if not all(isinstance(entry.holder, dict) for entry in registries):
            raise Unsupported(f"it uses a {kind.__name__}, whose state capture cannot see")
        if any(name in vars(base) for base in kind.__mro__):
            reach.pin(own)
            inherited = reach.class_attribute(kind, name, name)
            if type(inherited) is MemberDescriptorType:
                return reach.pin(Field(module, inherited, name))
            return inherited
        for entry in registries:
            if entry.value is not MISSING:
                return reach.pin(entry)
        reach.class_attribute(kind, name, name)
        for entry in (own, *registries):  # as for `getattr` with a default: it must stay missing
            reach.pin(entry)
        return MISSING

    def _hooks(self, hooks: dict[Any, Any], owner: str) -> None:
        if hooks:
            self._reach.pin(Length(hooks, dict, "a hook"))
            raise Unsupported(f"{owner} has a hook")
        self.no_hooks.append(hooks)


def _not_torchs(kind: type, name: str) -> bool:
    """Whether an attribute is other than one that every module inherits."""
    return next((base for base in kind.__mro__ if name in vars(base)), None) not in (
        nn.Module,
        object,
    )


def _home_of_object(value: Any) -> str:
    """The module of the class of a callable object, or "" for what only wraps a function."""
    kind = type(value)
    wraps = kind.__name__ in ("function", "method", "partial")
    return "" if wraps else str(kind.__module__)
