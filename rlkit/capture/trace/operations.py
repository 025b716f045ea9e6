"""Logs a step's operations at PyTorch's dispatcher, so that two runs can be compared."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from rlkit.capture.devices import with_numbers_on_device
from rlkit.capture.requirements import Reduce, active
from rlkit.capture.trace.rewrites import REWRITES

Args = Sequence[Any]
Kwargs = dict[str, Any]
Function = Callable[..., Any]
SET_DATA = vars(torch._C.TensorBase)["data"].__set__


def address_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def placement(tensor: Tensor) -> tuple[object, ...]:
    """Equal for tensors that see the same memory in the same way."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def flattened(value: object) -> list[Any]:
    """All that nested lists and tuples hold, in one list."""
    if isinstance(value, list | tuple):
        return [each for part in value for each in flattened(part)]
    return [value]


def tensors_in(value: object) -> list[Tensor]:
    return [each for each in flattened(value) if isinstance(each, Tensor)]


def nth_arguments(n: int, args: Args) -> list[Any]:
    """Those with which a `_foreach_` operation treats its nth tensor."""
    return [arg[n] if isinstance(arg, list | tuple) else arg for arg in args]


def _contents(tensor: Tensor) -> bytes:
    dense = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.flatten())
    return dense.view(torch.uint8).numpy().tobytes()


class Intercepting(TorchFunctionMode):
    """Within it, `handle(func, args, kwargs)` makes each call of a PyTorch function."""

    def __init__(self, handle: Callable[[Function, Args, Kwargs], object]) -> None:
        super().__init__()
        self._handle = handle

    def __torch_function__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        return self._handle(func, args, kwargs or {})


class OperationLog(TorchDispatchMode):
    """Its `fingerprint` lists the operations of a run, with their operands and constants."""

    def __init__(self) -> None:
        super().__init__()
        self.fingerprint: list[Any] = []
        self.paused = False
        self.constants: set[int] = set()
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
        # Autocast's copies of the weights would pass for constants.
        caches = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        active.log = self
        try:
            with sdpa_kernel(SDPBackend.MATH), Intercepting(self.call), self:
                yield
        finally:
            active.log = None
            torch.set_autocast_cache_enabled(caches)
            torch.distributions.Distribution.set_default_validate_args(validate)

    def call(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        """Make a call of a PyTorch function, before it reaches the dispatcher."""
        if func == SET_DATA:  # it asks the dispatcher a question, and computes nothing
            with torch._C._DisableTorchDispatch():
                return func(*args)
        result = REWRITES[func](*args, **kwargs) if func in REWRITES else None
        return func(*args, **kwargs) if result is None else result

    @contextmanager
    def _pausing(self) -> Iterator[None]:
        """Within it, operations are no part of the step."""
        outer, self.paused = self.paused, True
        try:
            yield
        finally:
            self.paused = outer

    def require(self, condition: Tensor, error: Callable[[], Exception]) -> None:
        with self._pausing():
            holds = bool(condition)
        if not holds:
            raise error()

    def reduce(self, now: Reduce, in_replay: Reduce, tensor: Tensor) -> None:
        """Reduce a tensor of the step's own in place, among its peers."""
        with self._pausing():
            now(tensor)

    def _describe(self, value: object) -> Any:
        if isinstance(value, Tensor):
            address = address_of(value)
            return self._names.get(address, address), value.storage_offset()
        if isinstance(value, list | tuple):
            return [self._describe(item) for item in value]
        return value if value == value else "nan"

    def __torch_dispatch__(
        self, func: OpOverload, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if self.paused or func.namespace == "profiler":  # optimisers mark their steps for it
            return func(*args, **kwargs)
        if func is torch.ops.aten.lift_fresh.default:
            # A constant made from Python or NumPy values: only its contents identify it.
            with torch._C.DisableTorchFunction():
                self.fingerprint.append(_contents(args[0]))
            self._number(args[0])
            self.constants.add(address_of(args[0]))
            return func(*args)
        if torch.is_inference_mode_enabled():
            # There `reshape` and its kin arrive whole, and would pass for views when they copy.
            with self, torch._C.DisableTorchFunction():
                result = func.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
        self.fingerprint.append((func, self._describe([*args, *kwargs.values()])))
        given = set(map(address_of, tensors_in([*args, *kwargs.values()])))
        result = self.run(func, args, kwargs)
        for tensor in tensors_in(result):
            if address_of(tensor) not in given:
                self._number(tensor)
        return result

    def _number(self, tensor: Tensor) -> None:
        self._names.setdefault(address_of(tensor), -len(self._names))
        self._alive.append(tensor)

    def run(self, func: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        return func(*with_numbers_on_device(func, args), **kwargs)
