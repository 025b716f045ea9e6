"""Watches a step run in eager PyTorch and turns each operation into statements.

Tensors are known by their storage, so views and in-place updates need no rules of their own.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from rlkit.capture import layers  # noqa: F401  (adds its rules, and those of `reductions`)
from rlkit.capture.emitter import TYPES
from rlkit.capture.expr import Buffer, Load, Unsupported, checked, const, rewrite
from rlkit.capture.graph import Graph, Loop, covers, scratch
from rlkit.capture.pointwise import ARITHMETIC, PREDICATES
from rlkit.capture.rules import RULES

_RANDOM = {"bernoulli", "exponential", "normal", "random", "uniform"}
_RANDOM |= {name + like for name in ("rand", "randn", "randint") for like in ("", "_like")}
# Stands for everything but the owner's floats, among the things that a value depends on.
_DATA = frozenset([""])

_active = threading.local()


class NeedsValues(Unsupported):
    """Python asked for the value of some of the owner's floats, so they cannot be inputs."""

    def __init__(self, names: frozenset[str]) -> None:
        super().__init__(f"it needs the value of {', '.join(sorted(names))}")
        self.names = names


def require(condition: Tensor, error: Callable[[], Exception]) -> None:
    """Inside a step, stop with `error()` unless the boolean scalar `condition` holds.

    A plain `if` would be a branch on data, which cannot be captured.
    """
    watcher = getattr(_active, "watcher", None)
    if watcher is not None:
        watcher.require(condition, error)
    elif not condition:
        raise error()


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, Tensor) else []


def memory_of(tensor: Tensor) -> Tensor:
    """The whole storage under a tensor, as a flat tensor."""
    return torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    if num_classes < 0:
        raise Unsupported("it calls `one_hot` without `num_classes`, so shapes depend on data")
    return torch.zeros(*tensor.shape, num_classes, dtype=torch.int64).scatter(
        -1, tensor[..., None], 1
    )


class _Rewrites(TorchFunctionMode):
    """Replaces `one_hot`, which checks its range by a branch on data."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_one_hot if func is torch.nn.functional.one_hot else func)(*args, **(kwargs or {}))


class _Escapes(_Rewrites):
    """Catches the calls that take values out of PyTorch without an operation to show for it."""

    differentiates = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("numpy", "tolist", "__array__", "__repr__", "__dlpack__", "register_hook"):
            raise Unsupported(f"it calls `{name}` on a tensor")
        self.differentiates |= func is torch.autograd.grad
        if name == "backward":
            raise Unsupported("it calls `backward`; give the loss to `rlkit.nn.Adam.minimize`")
        return super().__torch_function__(func, types, args, kwargs)


class Watcher(TorchDispatchMode):
    """Notes a step's operations and their constants. Two runs that differ there are two steps."""

    def __init__(self) -> None:
        super().__init__()
        self.fingerprint: list[Any] = []
        self.paused = False
        self._names: dict[int, int] = {}
        self._alive: list[Tensor] = []  # so that no address is used twice

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it would import it, which takes over a second

    @contextmanager
    def watching(self) -> Iterator[None]:
        # Argument checks of `torch.distributions` branch on data.
        validate = torch.distributions.Distribution._validate_args
        torch.distributions.Distribution.set_default_validate_args(False)
        _active.watcher = self
        try:
            with self.calls(), self:
                yield
        finally:
            _active.watcher = None
            torch.distributions.Distribution.set_default_validate_args(validate)

    def calls(self) -> TorchFunctionMode:
        return _Rewrites()

    def require(self, condition: Tensor, error: Callable[[], Exception]) -> None:
        self.paused = True
        holds = bool(condition)
        self.paused = False
        if not holds:
            raise error()

    def _describe(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            address = _storage(value)
            return self._names.get(address, address), value.storage_offset()
        if isinstance(value, list | tuple):
            return [self._describe(item) for item in value]
        return value if value == value else "nan"

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.paused:
            return func(*args, **kwargs)
        if func is torch.ops.aten.lift_fresh.default:
            # A constant made from Python or NumPy values: only its contents identify it.
            with torch._C.DisableTorchFunction():
                self.fingerprint.append(args[0].numpy().tobytes())
            self._name(args[0])
            return func(*args)
        self.fingerprint.append((func, self._describe([*args, *kwargs.values()])))
        result = self.run(func, args, kwargs)
        if not func.is_view and not func._schema.is_mutable:
            for tensor in _tensors(result):
                self._name(tensor)
        return result

    def _name(self, tensor: Tensor) -> None:
        self._names.setdefault(_storage(tensor), -len(self._names))
        self._alive.append(tensor)

    def run(self, func: Any, args: Any, kwargs: Any) -> Any:
        return func(*args, **kwargs)


class Tracer(Watcher):
    """Builds the graph, and keeps what it takes to undo the run that it watched."""

    def __init__(self, floats: dict[str, Tensor]) -> None:
        super().__init__()
        self.graph = Graph()
        self.escapes = _Escapes()
        self.external: dict[Buffer, Tensor] = {}
        self.draws: list[Callable[..., Any]] = []
        self.failure: Unsupported | None = None
        self._buffers: dict[int, Buffer] = {}
        self._originals: list[tuple[Tensor, Tensor]] = []
        self._sources = {_storage(cell): frozenset([name]) for name, cell in floats.items()}

    def calls(self) -> TorchFunctionMode:
        return self.escapes

    def undo(self) -> None:
        for memory, original in self._originals:
            if not torch.equal(memory, original):
                memory.copy_(original)

    def require(self, condition: Tensor, error: Callable[[], Exception]) -> None:
        super().require(condition, error)
        valid = self.load(condition)
        target = scratch((), torch.bool)
        self.graph.append(Loop(target, checked(valid, valid, 0), error=error))

    def load(self, tensor: Tensor) -> Load:
        if tensor.device.type != "cpu" or tensor.layout != torch.strided:
            raise Unsupported(f"it uses a {tensor.layout} tensor on {tensor.device}")
        if tensor.dtype not in TYPES:
            raise Unsupported(f"it uses a tensor of {tensor.dtype}")
        address = _storage(tensor)
        if not tensor.numel():
            buffer = Buffer(0, tensor.dtype)
        elif address in self._buffers:
            buffer = self._buffers[address]
        else:
            buffer = self._buffers[address] = self._outside(tensor)
        if buffer.dtype != tensor.dtype or tensor.is_neg() or tensor._is_zerotensor():
            raise Unsupported("it views a tensor's memory as another type")
        return Load(buffer, tensor.shape, tensor.stride(), int(tensor.storage_offset()))

    def _outside(self, tensor: Tensor) -> Buffer:
        paused, self.paused = self.paused, True
        memory = memory_of(tensor)
        self._originals.append((memory, memory.clone()))
        self.paused = paused
        buffer = Buffer(memory.numel(), tensor.dtype, _storage(tensor))
        self.external[buffer] = tensor
        return buffer

    def _loads(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._loads(item) for item in value]
        return self.load(value) if isinstance(value, Tensor) else value

    def run(self, func: Any, args: Any, kwargs: Any) -> Any:
        try:
            with torch._C.DisableTorchFunction():
                return self._trace(func, args, kwargs)
        except Unsupported as failure:
            self.failure = self.failure or failure  # the step may catch it
            raise

    def _trace(self, func: Any, args: Any, kwargs: Any) -> Any:
        name = func._opname
        inputs = _tensors([*args, *kwargs.values()])
        operands, options = self._loads(args), {key: self._loads(v) for key, v in kwargs.items()}
        sources = frozenset().union(*(self._sources.get(_storage(t), _DATA) for t in inputs))
        if name in ("_local_scalar_dense", "is_nonzero", "equal") and sources:
            if not sources & _DATA:
                raise NeedsValues(sources)
            raise Unsupported("it branches on data or reads a tensor's value, as `.item()` does")
        in_place = name.endswith("_") and not name.endswith("__")
        name = name.removesuffix("_") if in_place else name
        known = name.removeprefix("_foreach_")
        if in_place and torch.Tag.inplace_view in func.tags and name not in ("resize", "set"):
            return func(*args, **kwargs)
        if (
            func.is_view
            or name in ("_unsafe_view", "_local_scalar_dense")
            or "unsafe_split" in name
        ):
            return func(*args, **kwargs)
        if "out" in kwargs or not any(known in t for t in (ARITHMETIC, PREDICATES, RULES, _RANDOM)):
            raise Unsupported(f"capture has no rule for the operation `{func}`")

        result = func(*args, **kwargs)
        outputs = args[0] if in_place else result
        values: Any
        if name in _RANDOM:
            values, sources = self._draw(func, args, kwargs, outputs), _DATA
        elif known != name:
            values = [
                self._lower(func, known, out, _nth(n, args), _nth(n, operands), options)
                for n, out in enumerate(outputs)
            ]
        else:
            values = self._lower(func, name, outputs, args, operands, options)
        if isinstance(outputs, Tensor):
            outputs, values = [outputs], [values]
        for output, value in zip(outputs, values, strict=True):
            if output is not None and output.numel():
                self._store(output, value, in_place)
                earlier = self._sources.get(_storage(output), _DATA) if in_place else frozenset()
                self._sources[_storage(output)] = sources | earlier
        return result

    def _lower(self, func: Any, name: str, out: Any, args: Any, operands: Any, options: Any) -> Any:
        try:
            if name in RULES:
                return RULES[name](self.graph, out, *operands, **options)
            dtype = _common_type(args) if name in PREDICATES else out.dtype
            if name not in PREDICATES and any(o.dtype == torch.float64 for o in _tensors(args)):
                dtype = torch.promote_types(dtype, _common_type(args))
            operands = [o.to(dtype) if isinstance(o, Load) else o for o in operands]
            return (PREDICATES.get(name) or ARITHMETIC[name])(*operands, **options)
        except (TypeError, AttributeError, ZeroDivisionError) as error:
            raise Unsupported(f"capture has no rule for this use of `{func}`") from error

    def _draw(self, func: Any, args: Any, kwargs: Any, output: Tensor) -> Load:
        """Noise is drawn by PyTorch before each replay, and is an input of the native code."""
        mutable = func._schema.is_mutable
        shaped = mutable or func._opname.endswith("_like")
        if _tensors(args[shaped:]) or kwargs.get("generator") is not None:
            raise Unsupported(
                f"`{func}` draws from a distribution that depends on data, or from a generator of "
                "its own; draw plain noise and transform it"
            )
        noise, name = torch.empty_like(output), func._opname.removesuffix("_like")
        if mutable:
            draw = partial(getattr(noise, name), *args[1:])
        elif name in ("rand", "randn"):
            draw = partial(noise.uniform_ if name == "rand" else noise.normal_)
        elif name == "randint":
            draw = partial(noise.random_, *(args[1:] if shaped else args[:-1]))
        else:
            raise Unsupported(f"capture has no rule for `{func}`; use `rand`, `randn` or `randint`")
        self.draws.append(draw)
        return self.load(noise)

    def _store(self, tensor: Tensor, value: Any, in_place: bool) -> None:
        address = _storage(tensor)
        # Memory that is wholly overwritten gets a new name, so most buffers are written only once.
        if not in_place or (self._buffers[address].address is None and covers(self.load(tensor))):
            size = tensor.untyped_storage().nbytes() // tensor.element_size()
            self._buffers[address] = Buffer(size, tensor.dtype)
        target = self.load(tensor)
        value = const(value, target.dtype)
        if len(value.shape) > target.rank:
            value = rewrite(value, lambda load: load.strided((), ()))
        self.graph.assign(target, value)


def _common_type(args: Sequence[Any]) -> torch.dtype:
    def promote(a: Any, b: Any) -> Tensor:
        rank = max(getattr(value, "ndim", 0) for value in (a, b))
        return torch.empty((1,) * rank, dtype=torch.result_type(a, b))

    numbers = [arg for arg in args if isinstance(arg, Tensor | int | float)]
    dtype: torch.dtype = reduce(promote, numbers).dtype  # type: ignore[union-attr]
    return dtype


def _nth(n: int, args: Sequence[Any]) -> list[Any]:
    """The arguments with which a `_foreach_` operation treats its nth tensor."""
    return [arg[n] if isinstance(arg, list | tuple) else arg for arg in args]
