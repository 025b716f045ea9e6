"""Follows a step's Python code as it runs, to find what it reads and whether it has effects."""

import builtins
import sys
import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from importlib.util import resolve_name
from inspect import unwrap
from types import CellType, CodeType, FrameType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.nn.utils import clip_grad
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.utils.hooks import RemovableHandle

from rlkit._garbage import without_collection
from rlkit.capture.ir.expr import Unsupported
from rlkit.capture.trace import purity
from rlkit.capture.trace.bytecode import Line, Path, listing
from rlkit.capture.trace.dependencies import CLASS_OF, DependencyFinder, is_library_class
from rlkit.capture.trace.line_log import LineLog
from rlkit.capture.trace.places import MISSING, Entry, Field, Length, Place, is_equal
from rlkit.capture.trace.source import SourceLine

Result = TypeVar("Result")

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_REGISTRIES = ("_parameters", "_buffers", "_modules")
_CONTENTS = vars(CellType)["cell_contents"]
_DEFINITION = [vars(FunctionType)[f"__{name}__"] for name in ("code", "defaults", "kwdefaults")]
_BY_NAME = {function.__name__: function for function in (getattr, hasattr, setattr, delattr)}
_STEP_CALLS = ("CapturedStep.__call__", "BoundStep.run")
_MODULE_CONSTRUCTORS = (nn.Module.__init__.__code__, nn.Module.__setstate__.__code__)


class SideEffect(Unsupported):
    """The step has changed something in Python, though perhaps only to fill a cache."""

    def __init__(self, label: str, fills: bool = False) -> None:
        super().__init__(f"it changes `{label}` in Python; return the value instead")
        self.fills = fills
        """Whether a dict has grown, as an optimiser's state does at its first step."""


def _attributes_of(module: nn.Module) -> dict[str, Any]:
    return object.__getattribute__(module, "__dict__")


class Observer:
    """Watches one run of `function`, and changes nothing about it.

    The user's code is followed line by line. Of code that is known to be pure, only the names and
    what it reads from modules are noted.

    Args:
        on_tensor: Called with each tensor that the step can access, before it does.
        arguments: Further objects that the function is given, by name.
    """

    def __init__(
        self,
        function: object,
        on_tensor: Callable[[Tensor], None],
        arguments: dict[str, object] | None = None,
    ) -> None:
        self.refusal: Unsupported | None = None
        """Why the step cannot be captured. Watching ends at the first reason."""
        self.line: SourceLine | None = None
        """The line of the user's code that is the cause."""
        self.lines = LineLog()
        self.weights: dict[tuple[int, object], Place] = {}
        """The attributes of modules that a norm hook sets before each use."""
        self._arguments = arguments or {}
        self._casts: dict[tuple[int, object], Place | None] = {}
        self.no_hooks: list[dict[Any, Any]] = []
        """The dicts of hooks that the step found empty."""
        self._function, self._finder = function, DependencyFinder(self._found_function, on_tensor)
        self._functions: dict[int, list[FunctionType]] = defaultdict(list)
        self._new_functions: list[FunctionType] = []
        # By id, since equal code may belong to functions with other globals.
        self._library_code: dict[int, CodeType] = {}
        self._user_code: dict[int, CodeType] = {}
        self._settled: dict[int, CodeType] = {}  # code whose further calls show nothing new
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
        idle = {identity for identity, code in self._finder.methods.items() if id(code) not in ran}
        return [place for identity, place in self._finder.places.items() if identity not in idle]

    def is_enclosed(self, value: object) -> bool:
        """Whether the run could reach it other than through a place that holds it."""
        return id(value) in self._finder.enclosed

    def casts(self) -> list[Place]:
        """The names `float` and `int`, in the globals of code that only calls them."""
        own = [Entry(vars(clip_grad), "float", "float")]
        ran = clip_grad._clip_grads_with_norm_, clip_grad.clip_grad_value_
        clips = any(id(unwrap(function).__code__) in self._library_code for function in ran)
        return [place for place in self._casts.values() if place] + own * clips

    def refuse(self, reason: str | Unsupported, line: SourceLine | None = None) -> None:
        """By default, the cause is the line of the user's that is running."""
        if not self.refusal:
            self.refusal = Unsupported(reason) if isinstance(reason, str) else reason
            self.line = line or self._finder.line or self.lines.definition

    def watch(self, run: Callable[[], Result]) -> Result:
        """Not a context manager: coverage tools lose track if they resume in another frame."""
        self._note(self._start)
        # A collection would run code that is no part of the step.
        with without_collection(), ExitStack() as stack:
            if "__getattribute__" not in vars(nn.Module):  # else a step is run inside a step
                nn.Module.__getattribute__ = self._module_reader()  # type: ignore[method-assign]
                stack.callback(delattr, nn.Module, "__getattribute__")
            for name in _BY_NAME:
                stack.callback(vars(builtins).__setitem__, name, vars(builtins)[name])
                vars(builtins)[name] = self._reporting_names(vars(builtins)[name])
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

    def _note(self, action: Callable[..., Any], *args: object) -> Any:
        """Do some bookkeeping, unwatched. Its exceptions never reach the step."""
        if self._busy or self.refusal or threading.get_ident() != self._thread:
            return None
        self._busy = True
        try:
            result = action(*args)
            while self._new_functions:
                self._open(self._new_functions.pop())
            return result
        except Unsupported as refusal:
            self.refuse(refusal.with_traceback(None))
        except Exception as error:  # any object may be met, and an eager step is always right
            self.refuse(f"what it reads could not be followed ({error!r})")
        finally:
            self._busy = False

    def _start(self) -> None:
        for name in _HOOKS:
            self._hooks(vars(torch_module)[f"_global{name}"], "every module")
        self._finder.follow(self._function, (), "the step")
        for name in self._arguments:
            self._finder.follow(self._finder.pin(Entry(self._arguments, name, name)), (), name)

    def _look_for_changes(self) -> None:
        if RemovableHandle.next_id != self._hook_number:
            names = [name for name in vars(nn.Module) if "hook" in name]
            self.refuse("it registers a hook", self.lines.that_names(*names))
        for place in self._finder.places.values():
            if place.changed():
                fills = isinstance(place, Length) and place.key is dict
                return self.refuse(SideEffect(place.label, fills), self.lines.that_changed(place))
        for _, registries in self._modules.values():
            for live, old in registries:
                for name in sorted(live.keys() | old.keys()):
                    is_weight = (id(live), name) in self.weights
                    if not (is_weight or is_equal(live.get(name), old.get(name))):
                        return self.refuse(SideEffect(name), self.lines.that_seems_to_change(name))
        return None

    # Frames

    def _on_call(self, frame: FrameType, event: str, arg: object) -> Any:
        return None if id(frame.f_code) in self._settled else self._note(self._enter, frame)

    def _enter(self, frame: FrameType) -> Any:
        """Gives the function that is to trace the frame, if any."""
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        if module.startswith("rlkit.capture."):
            if code.co_qualname in _STEP_CALLS:
                raise Unsupported("it calls another captured step")
            self._settled[id(code)] = code
            return None
        if module.startswith(("importlib._bootstrap", "_frozen_importlib")):
            return self._ignore_frame
        # Once an optimiser exists, a wrapper calls these, and they would pass for a library's.
        if module == "torch.random" and code.co_name in ("manual_seed", "seed"):
            raise Unsupported("it seeds PyTorch's generator")
        if code in _MODULE_CONSTRUCTORS:
            self._fresh[id(frame.f_locals["self"])] = frame.f_locals["self"]
        elif code.co_name in ("__setattr__", "__delattr__") and code.co_argcount > 1:
            target, name = (frame.f_locals[each] for each in code.co_varnames[:2])
            is_module = issubclass(type(target), nn.Module)
            if is_module and (id(_attributes_of(target)), name) not in self.weights:
                self._read(target, name, (), True)
        elif purity.is_library(module):
            self._settled[id(code)] = code
        by_user = frame.f_back is not None and frame.f_back.f_trace is self._trace_user
        if purity.is_library(module) or (purity.is_pure_for_libraries(module) and not by_user):
            if id(code) not in self._library_code:
                self._enter_library(frame, module)
            return None
        if id(code) not in self._user_code:
            self._finder.name([code.co_name])
            while self._new_functions:
                self._open(self._new_functions.pop())
            if id(code) not in self._functions and id(code) not in self._nested_code:
                if any(value is frame.f_back for value in frame.f_locals.values()):
                    return self._ignore_frame  # the handler of a signal
                raise Unsupported(f"it calls `{code.co_qualname}` in a way that cannot be followed")
            self._user_code[id(code)] = code
            start = SourceLine(code.co_filename, code.co_firstlineno)
            self.lines.definition = self.lines.definition or start
            self._has_run(code)
        self._line(frame, None)
        return self._trace_user

    def _has_run(self, code: CodeType) -> None:
        self._nested_code.update(id(each) for each in code.co_consts if type(each) is CodeType)
        self._new_functions += self._functions.get(id(code), ())

    def _enter_library(self, frame: FrameType, module: str) -> None:
        code = self._library_code[id(frame.f_code)] = frame.f_code
        self._has_run(code)
        self._finder.name([code.co_name, *code.co_names])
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
            self._finder.follow(self._finder.pin(place, value), (), place.label)
        elif callable(value) and purity.is_pure_function(value):
            self._finder.pin(place)
        elif callable(value):
            home = str((value if issubclass(kind, type) else kind).__module__)
            if not purity.is_pure_for_libraries(home):
                self._finder.follow(self._finder.pin(place), (), place.label)

    def _ignore_frame(self, frame: FrameType, event: str, arg: object) -> Any:
        """Traces a frame that is no part of the step: nothing is noted until it returns."""
        self._busy = event != "return"
        return self._ignore_frame

    def _on_user_event(self, frame: FrameType, event: str, arg: Any) -> Any:
        if event == "line":
            self._note(self._line, frame, frame.f_lineno)
        elif event == "return":
            self._note(self.lines.blame, self._finder.places.values(), self._finder.line)
            self.lines.last = SourceLine(frame.f_code.co_filename, frame.f_lineno)
            caller = frame.f_back
            while caller is not None and caller.f_trace is not self._trace_user:
                caller = caller.f_back
            self._finder.line = caller and SourceLine(caller.f_code.co_filename, caller.f_lineno)
        elif event == "exception":
            self._note(self._exception, frame, arg[0])
        return self._trace_user

    def _exception(self, frame: FrameType, kind: type) -> None:
        line = listing(frame.f_code).lines.get(frame.f_lineno)
        if line is not None and line.may_fail:
            raise Unsupported(f"it goes on after a failed check in `{frame.f_code.co_qualname}`")
        if issubclass(kind, AttributeError):
            self._finder.expect_absence()

    def _line(self, frame: FrameType, number: int | None) -> None:
        code, finder = frame.f_code, self._finder
        key = id(code), id(frame.f_globals), number
        self.lines.blame(finder.places.values(), finder.line)
        at = finder.line = SourceLine(code.co_filename, number or code.co_firstlineno)
        if key in self._lines or (line := listing(code).lines.get(number)) is None:
            return
        self._lines[key] = line
        self.lines.add(at, line)
        finder.name(line.attributes, asked=True)
        finder.name(line.optional, asked=True, optional=True)
        for name, path in line.globals:
            value = finder.pin(Entry(frame.f_globals, name, name))
            if value is MISSING and name not in _BY_NAME:
                value = finder.pin(Entry(frame.f_builtins, name, name))
            finder.follow(value, path, name)
            if (name == "float" and value is float) or (name == "int" and value is int):
                identity = id(frame.f_globals), name
                self._casts.setdefault(identity, finder.places[identity])
                if name in line.uncalled:
                    self._casts[identity] = None
        for relative, taken in line.imports:
            name = resolve_name(relative, frame.f_globals.get("__package__"))
            for each in [name] if taken else [name, name.partition(".")[0]]:
                module = finder.pin(Entry(sys.modules, each, each))
                for member in taken:
                    finder.follow(module, (member,), each)
                if not taken:
                    finder.follow(module, (), each)
        if line.cells:
            self._cell_paths[id(code)].update(line.cells)
            self._new_functions += self._functions.get(id(code), ())

    # Functions

    def _found_function(self, function: FunctionType) -> None:
        self._functions[id(function.__code__)].append(function)
        self._new_functions.append(function)

    def _open(self, function: FunctionType) -> None:
        """Follow the defaults and the closure of a function, once its code has run."""
        code, finder = function.__code__, self._finder
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        if id(code) in self._user_code:
            for part in _DEFINITION[: 3 if code.co_kwonlyargcount else 2]:
                label = f"{code.co_name}.{part.__name__}"
                finder.follow(finder.pin(Field(function, part, label)), (), label)
            for name, path in sorted(self._cell_paths[id(code)], key=str):
                finder.follow(finder.pin(Field(cells[name], _CONTENTS, name)), path, name)
        elif id(code) in self._library_code:  # it may be the wrapper of a decorator
            for name, cell in cells.items():
                if _may_be_users(value := Field(cell, _CONTENTS, name).value):
                    finder.follow(value, (), name)

    # Attributes whose names are data

    def _reporting_names(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`getattr` or one of its kin, which first reports the attribute's name."""

        def reporting(target: object, name: str, /, *rest: object) -> Any:
            if not self._busy and isinstance(name, str):
                by_user = sys._getframe(1).f_trace is self._trace_user
                self._note(self._finder.name, [name], by_user, by_user)
            return function(target, name, *rest)

        return reporting

    # Modules

    def _module_reader(self) -> Any:
        def get(module: nn.Module, name: str) -> Any:
            if not self._busy:
                self._note(self._read_in, sys._getframe(1), module, name)
            return object.__getattribute__(module, name)

        return get

    def _read_in(self, frame: FrameType, module: nn.Module, name: str) -> None:
        if frame.f_globals is globals() and frame.f_back:  # by way of `_reporting_names`
            frame = frame.f_back
        by_user = frame.f_trace is self._trace_user
        path = listing(frame.f_code).paths.get(frame.f_lasti, ()) if by_user else ()
        self._read(module, name, path[1:] if path[:1] == (name,) else (), by_user)

    def _read(self, module: nn.Module, name: str, path: Path, by_user: bool) -> None:
        if id(module) in self._fresh or (id(module), name, path, by_user) in self._reads:
            return
        weight = self.weights.get((id(_attributes_of(module)), name))
        if weight is not None and weight.changed():  # its hook has just made it
            return
        self._reads.add((id(module), name, path, by_user))
        attributes, kind, finder = _attributes_of(module), type(module), self._finder
        if id(module) not in self._modules:
            live = [attributes, *(attributes[each] for each in _REGISTRIES if each in attributes)]
            self._modules[id(module)] = module, [(d, dict(d)) for d in live if type(d) is dict]
            finder.follow(module, (), kind.__name__)
            if not is_library_class(kind):
                finder.pin(Field(module, CLASS_OF, kind.__name__))
                finder.class_attribute(kind, "__call__", f"{kind.__name__}.__call__")
        if name in _HOOKS[:2] and attributes[name]:
            finder.follow(attributes[name], (), f"{kind.__name__}.{name}")
            for hook in attributes[name].values():
                if type(hook) in (WeightNorm, SpectralNorm):
                    weight = Entry(attributes, hook.name, hook.name)
                    self.weights.setdefault(weight.identity, weight)
        elif name in _HOOKS:
            self._hooks(attributes[name], f"the backward pass of a {kind.__name__}")
        elif name == "__dict__":
            if by_user:
                finder.follow(attributes, path, "vars")
        elif by_user or name in attributes or name == "forward" or _is_own_attribute(kind, name):
            finder.follow(self._look_up(module, name, by_user), path, name)

    def _look_up(self, module: nn.Module, name: str, by_user: bool) -> Any:
        """Pin each place that decides `module.name`, and give what is found."""
        attributes, kind, finder = _attributes_of(module), type(module), self._finder
        own = Entry(attributes, name, name)
        if name in attributes:
            if by_user:  # a property would come first
                inherited = finder.class_attribute(kind, name, name)
                finder.follow(inherited if hasattr(inherited, "__set__") else None, (), name)
            return finder.pin(own)
        registries = [Entry(attributes[r], name, name) for r in _REGISTRIES if r in attributes]
        if not all(isinstance(entry.holder, dict) for entry in registries):
            raise Unsupported(f"it uses a {kind.__name__}, whose state capture cannot see")
        if any(name in vars(base) for base in kind.__mro__):
            finder.pin(own)
            inherited = finder.class_attribute(kind, name, name)
            if type(inherited) is MemberDescriptorType:
                return finder.pin(Field(module, inherited, name))
            return inherited
        for entry in registries:
            if entry.value is not MISSING:
                return finder.pin(entry)
        finder.class_attribute(kind, name, name)
        for entry in (own, *registries):  # as for `getattr` with a default: it must stay missing
            finder.pin(entry)
        return MISSING

    def _hooks(self, hooks: dict[Any, Any], owner: str) -> None:
        if hooks:
            self._finder.pin(Length(hooks, dict, "a hook"))
            raise Unsupported(f"{owner} has a hook")
        self.no_hooks.append(hooks)


def _is_own_attribute(kind: type, name: str) -> bool:
    """Whether an attribute is other than one that every module inherits."""
    definer = next((base for base in kind.__mro__ if name in vars(base)), None)
    return definer not in (nn.Module, object)


def _may_be_users(value: object) -> bool:
    """Whether it is a callable that may run the user's code."""
    kind = type(value)
    wraps = kind.__name__ in ("function", "method", "partial")
    return callable(value) and (wraps or not purity.is_pure_for_libraries(str(kind.__module__)))
