"""A second device, on a machine that has only a CPU.

Its tensors say that they are on `meta`, and hold their values in a CPU tensor, so whole runs work
on it. It refuses what a GPU refuses: NumPy arrays of its tensors, operations that mix them with the
CPU's, and, if it stands in for Apple's, float64.
"""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import dlpack
from torch.utils._python_dispatch import TorchDispatchMode

DEVICE = torch.device("meta")
_COPIES = ("copy_", "_foreach_copy_", "_to_copy", "_has_compatible_shallow_copy_type")
_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
_TAKE_A_NUMBER = ("fill", "fill_", "masked_fill", "masked_fill_", "where", *_INDEXING)
# Their kernels for CUDA take no scalar on the CPU, as those of other pointwise operations do.
_TAKE_NO_NUMBER = ("clamp", "clamp_")
_FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)


class OnDevice(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        tensor = cls._make_wrapper_subclass(
            cls, values.shape, dtype=values.dtype, device=DEVICE, **layout
        )
        tensor.held = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise RuntimeError(f"{func} ran after the stand-in was switched off.")

    def __repr__(self):
        return f"OnDevice({self.held})"

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, force=False):
        if not force:
            raise TypeError("A tensor on the device cannot become a NumPy array.")
        return self.detach().cpu().numpy()

    def untyped_storage(self):
        return self.held.untyped_storage()

    def set_(self, storage):
        return OnDevice(torch.empty(0, dtype=self.dtype).set_(storage))


def from_dlpack(tensor):
    if isinstance(tensor, OnDevice):
        return OnDevice(dlpack.from_dlpack(tensor.held))
    return dlpack.from_dlpack(tensor)


def _mapped(function, value):
    if isinstance(value, list | tuple):
        return type(value)(_mapped(function, item) for item in value)
    return function(value) if isinstance(value, Tensor) else value


def _check_mixing(func, args, tensors):
    name = func._opname
    if name in _COPIES:
        return
    is_pointwise = torch.Tag.pointwise in func.tags or name in _TAKE_A_NUMBER or "foreach" in name
    for tensor in (each for each in tensors if not isinstance(each, OnDevice)):
        if tensor.is_meta:
            raise RuntimeError(f"{func} got a tensor that the stand-in has no values for.")
        is_changed = tensor is args[0] and (func._schema.is_mutable or name in _INDEXING)
        is_number = not tensor.ndim and is_pointwise and name not in _TAKE_NO_NUMBER
        is_index = name in _INDEXING and any(tensor is index for index in args[1])
        if is_changed or not (is_number or is_index):
            raise RuntimeError(f"{func} mixes the device with a CPU tensor {list(tensor.shape)}.")


class Operations(TorchDispatchMode):
    """Runs the device's operations on the CPU. `generator` is the source of its own noise."""

    def __init__(self, has_float64):
        super().__init__()
        self.has_float64, self.generator = has_float64, torch.Generator()

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # skipping it would import it

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, tensors = dict(kwargs or {}), []
        _mapped(tensors.append, [*args, *kwargs.values()])
        target, reads_device = kwargs.get("device"), any(each.is_meta for each in tensors)
        if not reads_device and target != DEVICE:
            return func(*args, **kwargs)
        if reads_device:
            _check_mixing(func, args, tensors)
        originals = {id(each.held): each for each in tensors if isinstance(each, OnDevice)}
        stays = target in (None, DEVICE) and not (func._opname == "copy_" and args[0].is_cpu)
        kwargs.update({} if target is None else {"device": torch.device("cpu")})
        args, values = _mapped(lambda x: getattr(x, "held", x), (args, [*kwargs.values()]))
        result = self._run(func, args, dict(zip(kwargs, values, strict=True)))

        def on_device(values):
            if values.dtype == torch.float64 and not self.has_float64:
                raise TypeError(f"{func} needs float64 on the device.")
            return originals[id(values)] if id(values) in originals else OnDevice(values)

        return _mapped(on_device, result) if stays else result

    def _run(self, func, args, kwargs):
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        outer = torch.get_rng_state()
        torch.set_rng_state(self.generator.get_state())
        result = func(*args, **kwargs)
        self.generator.set_state(torch.get_rng_state())
        torch.set_rng_state(outer)
        return result

    # As in `torch.cuda`

    def get_rng_state(self, device):
        return self.generator.get_state()

    def set_rng_state(self, state, device):
        self.generator.set_state(state)

    def manual_seed(self, seed):
        self.generator.manual_seed(seed)


class Constructors(TorchFunctionMode):
    """PyTorch drops the values of a tensor that is made on `meta`, so they go by way of the CPU."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is Tensor.new_tensor and args[0].is_meta:
            func, kwargs = torch.tensor, {"dtype": args[0].dtype, "device": DEVICE, **kwargs}
            args = args[1:]
        is_for_device = func in _FROM_DATA and str(kwargs.get("device")) == "meta"
        if is_for_device and not isinstance(args[0], Tensor):
            return func(*args, **{**kwargs, "device": "cpu"}).to(DEVICE)
        return func(*args, **kwargs)


class Graphs:
    """In place of `CudaGraphs`: a graph runs its operations anew."""

    def __init__(self, device):
        self.device = device

    def record(self, work):
        return work

    def pinned_like(self, tensor):
        return torch.empty(tensor.shape, dtype=tensor.dtype)

    def wait(self):
        pass
