"""The back end for the CPU: turns each operation of a step into statements.

An operation that no rule serves becomes a call of PyTorch, between the native kernels.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only

from rlkit.capture.ir.expr import DTYPES, Load, Unsupported
from rlkit.capture.ir.graph import Call, Graph, Statement
from rlkit.capture.lower import calls
from rlkit.capture.lower.memory import Memory
from rlkit.capture.lower.operators import plain_name, values_of
from rlkit.capture.requirements import Reduce
from rlkit.capture.trace import schemas
from rlkit.capture.trace.operations import Args, Kwargs, address_of, flattened, tensors_in
from rlkit.capture.trace.recording import DATA, LentGenerator, NeedsValues, Replay, Tracer

_FILLS = {"bernoulli_", "exponential_", "normal_", "random_", "uniform_"}
_FILLS |= {"cauchy_", "geometric_", "log_normal_"}


class Lowering(Tracer):
    def __init__(
        self, floats: dict[str, Tensor], graph: Graph, schedule: Callable[[list[Statement]], Replay]
    ) -> None:
        super().__init__(floats)
        self.graph, self._schedule = graph, schedule
        self._memory = Memory(graph, self._keep)
        # Set by the first random operation that PyTorch runs in the middle of the step.
        self._noise: LentGenerator | None = None

    def deliver(self, tensor: Tensor, array: np.ndarray) -> None:
        target = torch.from_numpy(array)
        buffer = self._memory.adopt(target)
        if target.dtype == buffer.dtype:
            try:
                return self._memory.store(target, self._memory.load(tensor), is_new=False)
            except Unsupported:
                pass
        return self._call(torch.ops.aten.copy_.default, (target, tensor), {}, target, [target])

    def written(self) -> set[int]:
        targets = (load.buffer for each in self.graph.statements for load in each.writes())
        return {buffer.address for buffer in targets if buffer and buffer.address}

    def finish(self) -> Replay:
        return self._schedule(self.graph.statements)

    def require(self, condition: Tensor, error: Callable[[], Exception]) -> None:
        super().require(condition, error)
        self.graph.require(self._memory.load(condition), error)

    def reduce(self, now: Reduce, in_replay: Reduce, tensor: Tensor) -> None:
        with self._pausing(), self._noting_failure():
            self._before_writing(tensor)
            view = self._memory.view(tensor)
        self.graph.append(Call(calls.REDUCTION, in_replay, ([view], {}), [], [view], large=False))
        self._sources[address_of(tensor)] = DATA
        super().reduce(now, in_replay, tensor)

    def _before_writing(self, tensor: Tensor) -> None:
        """What Python makes anew for each call must not carry a write over to the next."""
        address = address_of(tensor)
        if address in self._floats:
            raise NeedsValues(self._floats[address])
        if address in self.constants and tensor.numel():
            if not tensor.untyped_storage().resizable():
                raise Unsupported("it writes to the memory of a NumPy array; `clone` it first")
            self.constants.remove(address)
            self._memory.move_to_scratch(tensor)

    def _trace(self, func: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        name, inputs = func._opname, tensors_in([*args, *kwargs.values()])
        if func.namespace != "aten" or name == "set_":
            raise Unsupported(f"it calls `{func}`, whose effects are not known")
        if len(self.graph.statements) > self.graph.costs.max_statements:
            raise Unsupported(f"it has more than {self.graph.costs.max_statements:,} operations")
        for tensor in inputs:
            self._memory.buffer(tensor)
        if schemas.returns_numbers(func):
            self.take_values(inputs)
        if shaping := schemas.shaping_tensors(func, args, kwargs):
            what = "it indexes with a mask" if name == "index" else f"it calls `{name}`"
            self.take_values(shaping, f"{what}, so shapes depend on data; use `torch.where`")
        if schemas.is_view(func):
            return func(*args, **kwargs)

        changed = schemas.changed_tensors(func, args, kwargs)
        for tensor in changed:
            self._before_writing(tensor)
        shapes = [tensor.shape for tensor in changed]
        sources = self._sources_of([tensor for tensor in inputs if tensor.numel()])
        result = func(*args, **kwargs)
        if func._schema.returns and not tensors_in(result):
            return result
        for tensor, shape in zip(changed, shapes, strict=True):
            if tensor.shape != shape:
                self._resized(tensor, shape)
        if not name.startswith("resize"):
            self._lower(func, args, kwargs, result, changed)
        for tensor in (*tensors_in(result), *changed):
            address = address_of(tensor)
            self._sources[address] = self._sources.get(address, sources) | sources
            self._sources[address] |= DATA if schemas.is_random(func) else frozenset()
        return result

    def _resized(self, tensor: Tensor, old_shape: torch.Size) -> None:
        """An empty tensor that is given as `out` grows to the size of the result."""
        if old_shape.numel() or self._memory.holds(tensor):
            raise Unsupported("it resizes a tensor that is in use")
        self._memory.allocate(tensor)

    def _lower(
        self, func: OpOverload, args: Args, kwargs: Kwargs, result: Any, changed: list[Tensor]
    ) -> None:
        declared = func._schema.arguments
        in_place = bool(declared) and declared[0].is_write
        outputs, start = args[0] if in_place else result, len(self.graph.statements)
        try:
            if schemas.is_random(func):
                values: list[Any] = [(outputs, self._draw(func, args, kwargs, outputs))]
            else:
                values = values_of(self.graph, self._memory.load, func, args, kwargs, outputs)
        except Unsupported:
            del self.graph.statements[start:]
            self._call(func, args, kwargs, result, changed)
            return
        for output, value in values:
            if output is not None and output.numel():
                self._memory.store(output, value, is_new=not func._schema.is_mutable)

    def _draw(self, func: OpOverload, args: Args, kwargs: Kwargs, output: Tensor) -> Load:
        """Noise that depends on no data is drawn before each replay, and is an input of it."""
        name = func._opname
        shaped = name in _FILLS or name.endswith("_like")
        own = kwargs.get("generator") is not None
        if self._noise or own or not isinstance(output, Tensor) or tensors_in(args[shaped:]):
            raise Unsupported("it must be drawn in its turn")
        noise, kind = torch.empty_like(output), name.removesuffix("_like")
        # How many numbers PyTorch takes from its generator depends on the strides and the type.
        if noise.stride() != output.stride() or noise.dtype not in DTYPES:
            raise Unsupported("its target has gaps, or a type that kernels lack")
        if name in _FILLS:
            draw = partial(getattr(noise, name), *args[1:])
        elif kind in ("rand", "randn"):
            draw = partial(noise.uniform_ if kind == "rand" else noise.normal_)
        elif kind == "randint":
            draw = partial(noise.random_, *(args[1:] if shaped else args[:-1]))
        elif kind == "randperm":
            draw = partial(torch.randperm, args[0], out=noise)
        else:
            raise Unsupported(f"`{func}` is no plain noise")
        self.draws.append(draw)
        return self._memory.load(noise)

    def _call(
        self, func: OpOverload, args: Args, kwargs: Kwargs, result: object, changed: list[Tensor]
    ) -> None:
        """Have PyTorch run the operation in each replay."""
        function: Callable[..., object] = func
        if schemas.is_random(func):
            if any(isinstance(arg, torch.Generator) for arg in (*args, *kwargs.values())):
                raise Unsupported(f"`{func}` draws from a generator of its own")
            if self._noise is None:
                self._noise = LentGenerator()
                self.draws.append(self._noise.use)
            function = self._noise.drawing(func)
        view, results = self._memory.view, flattened(result)
        made = [t for t in tensors_in(result) if t.numel() and not self._memory.holds(t)]
        for tensor in made:
            if torch._debug_has_internal_overlap(tensor) == 1:
                raise Unsupported(f"`{func}` gives a tensor whose elements overlap")
            self._memory.allocate(tensor)
        views = {id(tensor): view(tensor) for tensor in made}
        self.graph.call(
            plain_name(func).strip("_"),
            function,
            tree_map_only(Tensor, view, (list(args), kwargs)),
            [views.get(id(each)) for each in results],
            [view(tensor) for tensor in changed],
        )
