"""The kinds of mutable object that an env's state is made of, each read and written in place."""

import collections
import contextlib
import copyreg
import enum
import functools
import io
import random
import sys
import types
import zlib
from collections.abc import Callable, Collection
from typing import Any, Generic, TypeVar

import numpy as np

from rlkit.seeding import BIT_GENERATORS, checked_state, seeds_of

_T = TypeVar("_T")
_Content = TypeVar("_Content")
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_NATIVE_METHODS = (types.BuiltinFunctionType, types.WrapperDescriptorType)
_slot_names = copyreg._slotnames  # type: ignore[attr-defined]
# They draw, log or lock, and so never decide what an env returns.
INERT_PACKAGES = (
    *("logging", "loguru", "tqdm", "wandb", "tensorboard", "torch.utils.tensorboard", "typing"),
    *("pygame.surface", "pygame.time", "pygame.font", "pygame.freetype", "pygame._freetype"),
    *("matplotlib", "tkinter", "pyglet", "PIL.ImageFont", "threading", "_thread", "_csv", "re"),
    *("gymnasium.envs.registration", "gymnasium.envs.mujoco.mujoco_rendering", "mujoco.rendering"),
    *("tempfile", "weakref", "importlib"),
)
# An env may refer to the run's policy or trainer, which are saved elsewhere.
_RUN_PARTS = ("policy", "trainer", "multiagent", "distributed", "data.collector")
# A table's attributes are only caches.
_NEVER_OPENED = (*(f"rlkit.{name}" for name in _RUN_PARTS), "pandas")


def by_class(function: Callable[[type], _T]) -> Callable[[type], _T]:
    """Caches a function of a class."""
    return functools.lru_cache(maxsize=1024)(function)


def module_of(thing: object) -> str:
    """Some classes of extension modules name none."""
    return str(getattr(thing, "__module__", None))


def comes_from(thing: object, packages: tuple[str, ...]) -> bool:
    """Whether a class or function belongs to one of these packages or modules."""
    return f"{module_of(thing)}.".startswith(tuple(f"{package}." for package in packages))


class Kind(Generic[_T, _Content]):
    """`read` gives a shallow copy of what an object holds, which `write` puts back."""

    read: Callable[[_T], _Content]
    write: Callable[[_T, _Content], None]

    def option(self, obj: _T) -> object:
        """What `create` must know besides the class."""
        return None

    def create(self, cls: type[_T], option: object) -> _T:
        """An object to write into. No constructor of the user's runs."""
        return cls.__new__(cls)


class Keyed(Kind[_T, dict[Any, Any]]):
    """Its content is a dict of further objects."""


class Listed(Kind[_T, list[Any]]):
    """Its content is a list of further objects."""


class _Mapping(Keyed[dict]):
    def _base(self, obj: dict) -> Any:
        return collections.OrderedDict if isinstance(obj, collections.OrderedDict) else dict

    def read(self, obj: dict) -> dict:
        return dict(self._base(obj).items(obj))

    def write(self, obj: dict, content: dict) -> None:
        base = self._base(obj)
        base.clear(obj)
        for key, value in content.items():
            base.__setitem__(obj, key, value)

    def option(self, obj: dict) -> object:
        return obj.default_factory if isinstance(obj, collections.defaultdict) else None

    def create(self, cls: type[dict], option: Any) -> dict:
        obj = cls.__new__(cls)
        if isinstance(obj, collections.defaultdict):
            obj.default_factory = option
        return obj


class Attributes(Keyed[object]):
    """An object of a class that is written in Python, without its `ignored` attributes."""

    def __init__(self, ignored: Collection[str] = ()) -> None:
        self._ignored = ignored

    def read(self, obj: object) -> dict[str, Any]:
        content = _copy_of_dict(obj) if type(obj).__dictoffset__ else {}
        for name in _slot_names(type(obj)):
            with contextlib.suppress(AttributeError):
                content[name] = object.__getattribute__(obj, name)
        return {name: value for name, value in content.items() if name not in self._ignored}

    def write(self, obj: object, content: dict[str, Any]) -> None:
        present, slots = self.read(obj), _slot_names(type(obj))
        for name in present.keys() - content.keys():
            object.__delattr__(obj, name)
        for name, value in content.items():
            if name in slots:
                object.__setattr__(obj, name, value)
            else:
                vars(obj)[name] = value


def _copy_of_dict(obj: object) -> dict[str, Any]:
    """`dict(vars(obj))`, without making the env's steps a tenth slower from then on.

    After `vars`, CPython no longer specialises attribute reads while the dict shares its keys with
    the class. Adding and deleting a key that is not a string ends that sharing.
    """
    attributes: dict = vars(obj)
    content = dict(attributes)
    attributes[0] = None
    del attributes[0]
    return content


class _Unsaved(int):
    """A checksum. The encoder refuses it, so a change in it makes a resume inexact."""


class _Mujoco(Keyed[object]):
    """MuJoCo's structs, whose arrays are views of their memory.

    Integer arrays are left out, since they hold indices and pointers that C code trusts.
    """

    def read(self, obj: object) -> dict[str, Any]:
        cls = type(obj)
        fields = {n: getattr(obj, n) for n, p in vars(cls).items() if isinstance(p, property)}
        arrays = {n: v for n, v in fields.items() if isinstance(v, np.ndarray) and v.size}
        # The other arrays lie in an arena that each step fills anew.
        arrays = {name: array for name, array in arrays.items() if array is getattr(obj, name)}
        content: dict[str, Any] = {n: v for n, v in arrays.items() if v.dtype.kind in "fb"}
        if cls.__name__ == "MjModel":
            indices = b"".join(v.tobytes() for v in arrays.values() if v.dtype.kind == "i")
            return content | {"opt": fields["opt"], "integer arrays": _Unsaved(zlib.crc32(indices))}
        numbers = (float, int) if cls.__name__ == "MjOption" else (float,)
        return content | {n: v for n, v in fields.items() if type(v) in numbers}

    def write(self, obj: object, content: dict[str, Any]) -> None:
        for name, value in self.read(obj).items():
            if type(value) in (float, int):
                setattr(obj, name, content[name])


class _Sequence(Listed[Collection]):
    def __init__(self, base: type[Collection]) -> None:
        self._base: Any = base

    def read(self, obj: Collection) -> list[Any]:
        return list(self._base.__iter__(obj))

    def write(self, obj: Collection, content: list[Any]) -> None:
        self._base.clear(obj)
        getattr(self._base, "update" if self._base is set else "extend")(obj, content)

    def option(self, obj: Collection) -> Any:
        return obj.maxlen if isinstance(obj, collections.deque) else None

    def create(self, cls: type[Collection], option: Any) -> Any:
        obj = cls.__new__(cls)
        if isinstance(obj, collections.deque):
            collections.deque.__init__(obj, (), option)
        return obj


class _ObjectArray(Listed[np.ndarray]):
    def read(self, obj: np.ndarray) -> list[Any]:
        return list(obj.flat)

    def write(self, obj: np.ndarray, content: list[Any]) -> None:
        for index, item in zip(np.ndindex(obj.shape), content, strict=True):
            obj[index] = item

    def option(self, obj: np.ndarray) -> Any:
        return obj.shape

    def create(self, cls: type, option: Any) -> Any:
        return np.empty(option, object)


class Array(Kind[_T, np.ndarray]):
    """Its content is an array, which `read` does not copy."""

    def read(self, obj: _T) -> np.ndarray:
        return np.asarray(obj)

    def write(self, obj: _T, content: np.ndarray) -> None:
        np.copyto(self.read(obj), content, casting="no")


def as_tensor(array: np.ndarray) -> Any:
    """Only an env that has imported torch has tensors."""
    return sys.modules["torch"].from_numpy(array)


class _Tensor(Array[Any]):
    def read(self, obj: Any) -> np.ndarray:
        return obj.detach().cpu().numpy()

    def write(self, obj: Any, content: np.ndarray) -> None:
        obj.detach().copy_(as_tensor(content))


class Generator(Kind[_T, Any]):
    """Its content is the state of a random generator, as plain data."""

    def create(self, cls: type, option: object) -> Any:
        return cls(0)


class _NumpyGenerator(Generator[np.random.Generator]):
    def read(self, obj: np.random.Generator) -> Any:
        return obj.bit_generator.state, seeds_of(obj)

    def write(self, obj: np.random.Generator, content: tuple[dict, dict | None]) -> None:
        state, seeds = content
        # The pickling protocol is the only way to assign a seed sequence.
        bits: Any = obj.bit_generator
        bits.__setstate__((checked_state(state), seeds and np.random.SeedSequence(**seeds)))

    def option(self, obj: np.random.Generator) -> Any:
        return type(obj.bit_generator).__name__

    def create(self, cls: type, option: object) -> Any:
        name = BIT_GENERATORS[BIT_GENERATORS.index(option)]
        return np.random.Generator(getattr(np.random, name)(0))


class _RandomState(Generator[np.random.RandomState]):
    def read(self, obj: np.random.RandomState) -> Any:
        return obj.get_state(legacy=False)

    def write(self, obj: np.random.RandomState, content: dict) -> None:
        obj.set_state(checked_state(content))


class _PythonGenerator(Generator[random.Random]):
    def read(self, obj: random.Random) -> Any:
        version, words, gauss = obj.getstate()
        return version, np.array(words, np.uint32), gauss

    def write(self, obj: random.Random, content: tuple[int, np.ndarray, float | None]) -> None:
        version, words, gauss = content
        obj.setstate((version, tuple(words.tolist()), gauss))


class _TorchGenerator(Generator[Any]):
    def read(self, obj: Any) -> Any:
        return obj.get_state().numpy()

    def write(self, obj: Any, content: np.ndarray) -> None:
        obj.set_state(as_tensor(content.copy()))

    def option(self, obj: Any) -> Any:
        return str(obj.device)

    def create(self, cls: type, option: object) -> Any:
        return sys.modules["torch"].Generator(option)


ATTRIBUTES, ARRAY, TENSOR = Attributes(), Array[np.ndarray](), _Tensor()
_MAPPINGS = (dict, collections.OrderedDict, collections.defaultdict, collections.Counter)
BUILT_IN: dict[type, Kind] = {
    **dict.fromkeys(_MAPPINGS, _Mapping()),
    **{base: _Sequence(base) for base in (list, collections.deque, set, bytearray)},
    types.SimpleNamespace: ATTRIBUTES,
    np.ndarray: _ObjectArray(),
    np.random.Generator: _NumpyGenerator(),
    np.random.RandomState: _RandomState(),
    random.Random: _PythonGenerator(),
}
"""The classes that any env may have objects of, with the kind that `create` makes of each."""


def kind_of(obj: Any) -> Kind | None:
    """None for an object that cannot be looked into."""
    cls = type(obj)
    if cls is np.ndarray or (cls is np.memmap and obj.flags.writeable):
        return (
            BUILT_IN[np.ndarray] if obj.dtype == object else None if obj.dtype.hasobject else ARRAY
        )
    kind = kind_of_class(cls)
    if kind is TENSOR:
        return None if obj.is_sparse or "bfloat" in str(obj.dtype) else kind
    # A subclass of a container that has attributes as well is more than its kind can hold.
    if cls not in BUILT_IN and kind is not ATTRIBUTES and isinstance(obj, tuple(BUILT_IN)):
        return None if getattr(obj, "__dict__", None) else kind
    return kind


@by_class
def kind_of_class(cls: type) -> Kind | None:
    if cls in BUILT_IN:
        return BUILT_IN[cls]
    name = f"{module_of(cls)}.{cls.__name__}"
    if name in ("torch.Tensor", "torch.nn.parameter.Parameter"):
        return TENSOR
    if name in ("torch._C.Generator", "torch.Generator"):
        return _TorchGenerator()
    if comes_from(cls, ("mujoco",)) and cls.__name__ in ("MjData", "MjModel", "MjOption"):
        return _Mujoco()
    if issubclass(cls, enum.Enum) or is_inert_class(cls):
        return None
    for base in cls.__mro__[:-1]:
        if base in BUILT_IN:
            return BUILT_IN[base] if isinstance(BUILT_IN[base], Keyed | _Sequence) else None
        if not _is_plain_class(base):
            return None
    return ATTRIBUTES


def _is_plain_class(cls: type) -> bool:
    """Whether all that this class adds to an object is in its attributes."""
    if cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) != _HEAP_TYPE:
        return comes_from(cls, ("typing",))
    if comes_from(cls, ("abc", "typing", "collections", "argparse", "gymnasium")):
        return True
    if comes_from(cls, (*sys.stdlib_module_names, *_NEVER_OPENED)):
        return False
    members = vars(cls)
    is_native = any(isinstance(members.get(x), _NATIVE_METHODS) for x in ("__new__", "__init__"))
    if is_native or "__module__" not in members:
        return False  # It comes from an extension module.
    pickles_itself = "__reduce__" in members or "__reduce_ex__" in members
    return "__dataclass_fields__" in members or "step" in members or not pickles_itself


@by_class
def is_inert_class(cls: type) -> bool:
    own = [base for base in cls.__mro__ if not comes_from(base, ("typing",))]
    return any(comes_from(base, INERT_PACKAGES) for base in own) and not hasattr(cls, "run")


def is_inert(obj: object) -> bool:
    """Whether it cannot affect what the env returns, such as a logger, a window or a log file."""
    if type(obj) is list or type(obj) is tuple or type(obj) is dict:  # Such as sprites.
        parts = obj.values() if type(obj) is dict else obj
        return bool(obj) and all(is_inert_class(type(part)) for part in parts)
    if isinstance(obj, io.IOBase):
        is_console = obj in (sys.stdout, sys.stderr)
        return is_console or obj.closed or (obj.seekable() and not obj.readable())
    return isinstance(obj, types.ModuleType) or is_inert_class(type(obj))
