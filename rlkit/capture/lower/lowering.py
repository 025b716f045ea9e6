"""The back end for the CPU: turns each operation of a step into statements for native code."""

from collections.abc import Callable
from functools import cache, partial, reduce
from inspect import signature
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._ops import OpOverload

from rlkit.capture.cpu.emitter import TYPES
from rlkit.capture.ir.expr import Buffer, Load, Operand, Unsupported, checked, const, dense
from rlkit.capture.ir.graph import Graph, Loop, Statement, covers, scratch
from rlkit.capture.lower import layers  # noqa: F401  (adds its rules, and those of `reductions`)
from rlkit.capture.lower.pointwise import ARITHMETIC, PREDICATES
from rlkit.capture.lower.rules import RULES
from rlkit.capture.trace.operations import Args, Kwargs, address_of, tensors_in
from rlkit.capture.trace.recording import DATA, NeedsValues, Replay, Tracer

_RANDOM = {"bernoulli", "exponential", "normal", "random", "uniform"}
_RANDOM |= {name + like for name in ("rand", "randn", "randint") for like in ("", "_like")}
_NO_STATEMENT = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "_local_scalar_dense"}
# Keywords that no rule needs: the real result shows their effect, or they change no value.
_SETTLED = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}
_SETTLED |= {"stable", "sparse_grad"}
_signature = cache(signature)


class Lowering(Tracer):
    def __init__(
        self, floats: dict[str, Tensor], graph: Graph, schedule: Callable[[list[Statement]], Replay]
    ) -> None:
        super().__init__(floats)
        self.graph, self._schedule = graph, schedule
        self._buffers: dict[int, Buffer] = {}

    def deliver(self, tensor: Tensor, array: np.ndarray) -> None:
        buffer = Buffer(array.size, tensor.dtype, array.ctypes.data)
        self.graph.assign(dense(buffer, array.shape), self.load(tensor))

    def written(self) -> set[int]:
        targets = (statement.target.buffer for statement in self.graph.statements)
        return {buffer.address for buffer in targets if buffer and buffer.address}

    def finish(self) -> Replay:
        return self._schedule(self.graph.statements)

    def require(self, condition: Tensor, error: Callable[[], Exception]) -> None:
        super().require(condition, error)
        valid = self.load(condition)
        self.graph.append(Loop(scratch((), torch.bool), checked(valid, valid, 0), error=error))

    def load(self, tensor: Tensor) -> Load:
        if tensor.device.type != "cpu" or tensor.layout != torch.strided:
            raise Unsupported(f"it uses a {tensor.layout} tensor on {tensor.device}")
        if tensor.dtype not in TYPES:
            raise Unsupported(f"it uses a tensor of {tensor.dtype}")
        address = address_of(tensor)
        if tensor.numel() and address not in self._buffers:
            self._buffers[address] = Buffer(self._keep(tensor).numel(), tensor.dtype, address)
        buffer = self._buffers[address] if tensor.numel() else Buffer(0, tensor.dtype)
        if buffer.dtype != tensor.dtype or tensor.is_neg() or tensor._is_zerotensor():
            raise Unsupported("it views a tensor's memory as another type")
        return Load(buffer, tensor.shape, tensor.stride(), int(tensor.storage_offset()))

    def _loads(self, value: object) -> Any:
        if isinstance(value, list | tuple):
            return [self._loads(item) for item in value]
        return self.load(value) if isinstance(value, Tensor) else value

    def _before_writing(self, tensor: Tensor) -> None:
        """What Python makes anew for each call must not carry a write over to the next."""
        address = address_of(tensor)
        if address in self._floats:
            raise NeedsValues(self._floats[address])
        if address in self.constants and tensor.numel():
            if not tensor.untyped_storage().resizable():
                raise Unsupported("it writes to the memory of a NumPy array; `clone` it first")
            self.constants.remove(address)
            buffer = self._buffers[address]
            copy = self._buffers[address] = Buffer(buffer.size, buffer.dtype)
            self.graph.assign(dense(copy, [copy.size]), dense(buffer, [copy.size]))

    def _trace(self, func: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        name = func._opname
        inputs = tensors_in([*args, *kwargs.values()])
        operands = self._loads(args)
        options = {key: self._loads(value) for key, value in kwargs.items() if key not in _SETTLED}
        sources = self._sources_of(inputs)
        if name in ("_local_scalar_dense", "is_nonzero", "equal"):
            self.take_values(inputs)
        in_place = name.endswith("_") and not name.endswith("__")
        name = name.removesuffix("_") if in_place else name
        known = name.removeprefix("_foreach_")
        reshapes = torch.Tag.inplace_view in func.tags and name not in ("resize", "set")
        if reshapes or func.is_view or name in _NO_STATEMENT:
            return func(*args, **kwargs)
        if "out" in kwargs or not any(known in t for t in (ARITHMETIC, PREDICATES, RULES, _RANDOM)):
            raise Unsupported(f"capture has no rule for the operation `{func}`")

        for tensor in tensors_in(args[0]) if in_place else ():
            self._before_writing(tensor)
        result = func(*args, **kwargs)
        outputs = args[0] if in_place else result
        values: Any
        if name in _RANDOM:
            values, sources = self._draw(func, args, kwargs, outputs), DATA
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
                earlier = self._sources.get(address_of(output), DATA) if in_place else frozenset()
                self._sources[address_of(output)] = sources | earlier
        return result

    def _lower(
        self, func: OpOverload, name: str, out: Any, args: Args, operands: Args, options: Kwargs
    ) -> Any:
        try:
            if name in RULES:
                result = [out] if "out" in _signature(RULES[name]).parameters else []
                return RULES[name](self.graph, *result, *operands, **options)
            dtype = _common_type(args) if name in PREDICATES else out.dtype
            if name not in PREDICATES and any(o.dtype == torch.float64 for o in tensors_in(args)):
                dtype = torch.promote_types(dtype, _common_type(args))
            operands = [o.to(dtype) if isinstance(o, Load) else o for o in operands]
            return (PREDICATES.get(name) or ARITHMETIC[name])(*operands, **options)
        except (TypeError, AttributeError, ZeroDivisionError, StopIteration) as error:
            raise Unsupported(f"capture has no rule for this use of `{func}`") from error

    def _draw(self, func: OpOverload, args: Args, kwargs: Kwargs, output: Tensor) -> Load:
        """Noise is drawn by PyTorch before each replay, and is an input of the native code."""
        mutable = func._schema.is_mutable
        shaped = mutable or func._opname.endswith("_like")
        if tensors_in(args[shaped:]) or kwargs.get("generator") is not None:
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

    def _store(self, tensor: Tensor, value: Operand, in_place: bool) -> None:
        address = address_of(tensor)
        # Memory that is wholly overwritten gets a new name, so most buffers are written only once.
        if not in_place or (self._buffers[address].address is None and covers(self.load(tensor))):
            size = tensor.untyped_storage().nbytes() // tensor.element_size()
            self._buffers[address] = Buffer(size, tensor.dtype)
        target = self.load(tensor)
        value = const(value, target.dtype)
        if len(value.shape) > target.rank:
            value = value.rewrite(lambda load: load.strided((), ()))
        self.graph.assign(target, value)


def _common_type(args: Args) -> torch.dtype:
    def promote(a: Any, b: Any) -> Tensor:
        rank = max(getattr(value, "ndim", 0) for value in (a, b))
        return torch.empty((1,) * rank, dtype=torch.result_type(a, b))

    numbers = [arg for arg in args if isinstance(arg, Tensor | int | float)]
    return reduce(promote, numbers).dtype  # type: ignore[union-attr]


def _nth(n: int, args: Args) -> list[Any]:
    """The arguments with which a `_foreach_` operation treats its nth tensor."""
    return [arg[n] if isinstance(arg, list | tuple) else arg for arg in args]
