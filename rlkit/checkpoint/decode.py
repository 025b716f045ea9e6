"""Turn a saved document back into objects: plan and check everything, and only then write."""

import math
from collections import deque
from collections.abc import Iterable
from functools import partial
from types import BuiltinFunctionType
from typing import Any

import numpy as np
import torch

from rlkit.checkpoint import arrays, classes, generators, spaces, versions
from rlkit.checkpoint.container import Container, check_shape
from rlkit.checkpoint.document import ABSENT, Document, Given, Pairing, live_children, mismatch
from rlkit.checkpoint.encode import DICTS, Node
from rlkit.checkpoint.leaves import decode_enum, decode_leaf
from rlkit.checkpoint.migrating import migrate_node
from rlkit.checkpoint.objects import plan_optimizer, plan_tables
from rlkit.checkpoint.paths import Path, check_depth, show
from rlkit.checkpoint.slots import Slots
from rlkit.checkpoint.transaction import Action, Transaction, keep_state
from rlkit.errors import CheckpointError

MAX_SPACE_MEMBERS = 100_000
_SEQUENCES = ("list", "deque")


class Decoder:
    """One load. Decoding changes no object that existed before; the transaction then does."""

    def __init__(self, container: Container, document: Document, slots: Slots) -> None:
        self._container = container
        self._document = document
        self._slots = slots
        self._pairing = Pairing(document, self._upgrade)
        self._made: dict[int, Any] = {}
        self._space_sizes: dict[int, int] = {}
        self._root: Any = ABSENT
        self._transaction = Transaction()
        self._path: Path = ()  # where the plan got to, for the message if the file is malformed

    def load(self, at: Path, receiver: object) -> Any:
        self._root = receiver
        try:
            value = self._document.find(at)
            self._pairing.pair(value, receiver, at)
            result = self._value(value, receiver, at)
        except (CheckpointError, OSError, MemoryError):
            raise
        except Exception as error:
            # Decoding only reads, so whatever trips it is something in the file.
            raise CheckpointError(
                f"its {self._document.name} is malformed at or after {show(self._path)} "
                f"({type(error).__name__}: {str(error)[:200]})."
            ) from error
        if receiver is not ABSENT and result is not receiver:
            raise CheckpointError(
                f"{show(at)} was saved as a {type(result).__name__}, which cannot be loaded into "
                f"this {type(receiver).__name__}. Choose a part with `at`, or call `build`."
            )
        self._slots.check_all_used()
        self._transaction.commit()
        return result

    def _upgrade(self, node: Node, obj: object, path: Path) -> None:
        migrate_node(self._document, self._copy, node, obj, path)

    def _copy(self, value: object, path: Path) -> Any:
        """Data is decoded once, and stays shared. Anything else is decoded apart from the load."""
        if self._document.is_data(value):
            return self._value(value, ABSENT, path)
        apart = Decoder(self._container, self._document, Slots({}))
        result = apart._value(value, ABSENT, path)
        apart._transaction.commit()
        return result

    def _given(self, value: object, live: object, path: Path) -> Any:
        """Weights that a migration computed go into the tensor that optimisers hold."""
        if isinstance(value, torch.Tensor) and isinstance(live, torch.Tensor) and value is not live:
            if not _can_overwrite(live, value):
                here = f"{live.dtype} of shape {tuple(live.shape)}"
                raise mismatch(path, f"{value.dtype} of shape {tuple(value.shape)}", here)
            self._transaction.write(lambda: _overwrite(live, value, live.requires_grad), last=True)
            return live
        return value

    def _value(self, value: object, live: object, path: Path) -> Any:
        if type(value) is Given:
            return self._given(value.value, live, path)
        tag = value[:1] if type(value) is list else None
        if live is not ABSENT and tag not in (["code"], ["type"]) and classes.is_code(live):
            if value is not None:
                raise mismatch(path, "data", "a function or class")
            return live
        if type(value) is dict:
            raise ValueError("not a known kind of value")
        if tag is None:
            return value
        self._path = path
        check_depth(path)
        if (number := self._document.number(value)) is not None:
            if number not in self._made:
                self._made[number] = self._node(number, path)
            return self._made[number]
        has_live = live is not ABSENT and live is not None
        match value:
            case ["tuple", list()]:
                return tuple(self._children(value, live, path))
            case ["namedtuple", str(name), dict(fields)]:
                cls = self._class(name, live, path)
                if not issubclass(cls, tuple) or getattr(cls, "_fields", None) != tuple(fields):
                    raise mismatch(path, f"a tuple of {list(fields)}", f"another {cls.__name__}")
                return tuple.__new__(cls, self._children(value, live, path))
            case ["enum", str(name), member]:
                return decode_enum(self._class(name, live, path), member)
            case ["code", str(name), int(identity)]:
                return live if has_live else self._slots.require(path, name, identity)
            case ["secret", str(hidden)]:
                given = live if has_live else self._slots.get(path, None)
                return hidden if given is ABSENT else given
            case ["device", str(name)]:
                device = live if isinstance(live, torch.device) else self._pairing.devices.get(name)
                return device or decode_leaf(value)
        return decode_leaf(value)

    def _children(self, value: object, live: object, path: Path) -> list[Any]:
        parts = live_children(live)
        return [
            self._value(item, parts.get(key, ABSENT), (*path, step))
            for key, step, item in self._document.children(value)
        ]

    def _key(self, key: object, path: Path) -> Any:
        match key:
            case ["ref" | "code" | "namedtuple", *_]:
                raise ValueError("a key must be a plain value")
            case ["tuple", list(items)]:
                check_depth(path)
                return tuple(self._key(item, (*path, i)) for i, item in enumerate(items))
        return self._value(key, ABSENT, path)

    def _class(self, name: str, live: object, path: Path) -> type:
        if live is not ABSENT and classes.is_named(type(live), name):
            return type(live)
        cls = self._pairing.classes.get(name) or classes.registered(name)
        if cls is None:
            raise CheckpointError(
                f"{show(path)} is a {name[:200]}, and there is no such object to load it into. "
                "Provide one, or pass the class to `rlkit.checkpoint.register`."
            )
        return cls

    def _node(self, number: int, path: Path) -> Any:
        node = self._document.nodes[number]
        live = self._pairing.receivers.get(number, ABSENT)
        entry = f"{self._document.name}/{number}"
        match node["kind"]:
            case kind if kind in DICTS or (kind in _SEQUENCES and type(node["items"]) is list):
                return self._collection(number, node, live, path)
            case "set" | "frozenset" as kind:
                keys = {self._key(key, path) for key in node["keys"]}
                return keys if kind == "set" else frozenset(keys)
            case "bytes":
                return self._raw(entry).tobytes()
            case "array":
                dtype = arrays.parse_dtype(node["dtype"])
                array = arrays.read_array(self._container, entry, dtype, node["shape"])
                return array.T if node.get("transposed") else array
            case "object_array":
                return self._object_array(number, node, self._raw(entry), path)
            case "tensor" | "parameter":
                return self._tensor(number, node, entry, live)
            case "generator":
                return self._generator(self._value(node["state"], ABSENT, path), live)
            case "torch_generator":
                return self._torch_generator(node, self._raw(entry), live, path)
            case "space":
                return self._space(number, node, live, path)
            case "object" | "hooked":
                return self._object(number, node, path)
        raise ValueError("not a known kind of node")

    def _raw(self, entry: str) -> np.ndarray:
        size = self._container.size(entry)
        return arrays.read_array(self._container, entry, np.dtype(np.uint8), [size])

    def _collection(self, number: int, node: Node, live: Any, path: Path) -> Any:
        """Collections are replaced, as others may share them, unless the caller passed this one."""
        kind = node["kind"]
        fresh: Any = deque(maxlen=node["maxlen"]) if kind == "deque" else DICTS.get(kind, list)()
        self._made[number] = fresh
        if live is self._root and type(live) is type(fresh):
            self._transaction.replace(live.copy, partial(_refill, live), fresh)
            self._made[number] = live
        if kind == "defaultdict":
            own = getattr(live, "default_factory", ABSENT)
            fresh.default_factory = self._value(node["factory"], own, (*path, "default_factory"))
        if kind in DICTS:
            fresh.update(self._pairs(number, node, live, path))
        else:
            fresh.extend(self._children(["ref", number], live, path))
        return self._made[number]

    def _pairs(self, number: int, node: Node, live: object, path: Path) -> dict[Any, Any]:
        keys = [self._key(key, path) for key, _ in node["pairs"]]
        return dict(zip(keys, self._children(["ref", number], live, path), strict=True))

    def _object_array(self, number: int, node: Node, bits: np.ndarray, path: Path) -> np.ndarray:
        shape = check_shape(node["shape"])
        size = math.prod(shape)
        if len(bits) != (size + 7) // 8:
            raise ValueError(f"shape {shape} does not fit the {len(bits):,} stored bytes")
        array = self._made[number] = np.empty(shape, object)
        flat = array.reshape(-1)
        places = np.flatnonzero(np.unpackbits(bits, count=size)).tolist()
        for i, item in zip(places, node["values"], strict=True):
            flat[i] = self._value(item, ABSENT, (*path, i))
        return array

    def _tensor(self, number: int, node: Node, entry: str, live: Any) -> torch.Tensor:
        dtype, trained = arrays.TORCH_DTYPES[node["dtype"]], bool(node["requires_grad"])
        data = arrays.read_tensor(self._container, entry, dtype, node["shape"])
        if trained and not (dtype.is_floating_point or dtype.is_complex):
            raise ValueError(f"a tensor of {dtype} cannot require gradients")
        if live is not ABSENT and _can_overwrite(live, data):
            is_weight = node["kind"] == "parameter" or trained or number in self._pairing.buffers
            # A flat vector and its views must stay one memory. Other tensors are replaced.
            is_view = node.get("shared_at") == live.storage_offset()
            if is_weight or is_view or live is self._root:
                self._transaction.write(lambda: _overwrite(live, data, trained))
                return live
        device = self._pairing.devices.get(node["device"], "cpu") if live is ABSENT else live.device
        if node["kind"] == "parameter":
            return torch.nn.Parameter(data.to(device), trained)
        return data.to(device).requires_grad_(trained)

    def _generator(self, tree: dict[str, Any], live: Any) -> np.random.Generator:
        fresh = generators.create(tree)
        bits: Any = live.bit_generator if type(live) is type(fresh) else None
        is_same_kind = type(bits) is type(fresh.bit_generator)
        if not is_same_kind:
            return fresh
        # The pickling protocol is the only way to assign a seed sequence.
        state = fresh.bit_generator.__getstate__()
        self._transaction.replace(bits.__getstate__, bits.__setstate__, state)
        return live

    def _torch_generator(self, node: Node, raw: np.ndarray, live: Any, path: Path) -> Any:
        if live is not ABSENT and live.device.type != node["device"]:
            # Each kind of device has its own algorithm, so the state means nothing on another.
            raise mismatch(path, f"a {node['device']} generator", f"one for {live.device.type}")
        fresh = torch.Generator(node["device"] if live is ABSENT else live.device)
        fresh.set_state(torch.from_numpy(raw))
        if live is ABSENT:
            return fresh
        self._transaction.replace(live.get_state, live.set_state, fresh.get_state())
        return live

    def _space(self, number: int, node: Node, live: Any, path: Path) -> Any:
        given = {k: self._value(v, ABSENT, (*path, k)) for k, v in node["arguments"].items()}
        inner = self._pairs(number, node, live, path)
        # Counted with repeats: a few nodes that each hold the next twice describe a vast space.
        size = 1 + sum(self._space_sizes.get(id(member), 1) for member in inner.values())
        if size > MAX_SPACE_MEMBERS:
            raise ValueError(f"a space may have {MAX_SPACE_MEMBERS:,} members at most")
        space = spaces.create(node["space"], given, inner)
        generator = self._value(node["generator"], ABSENT, (*path, "np_random"))
        if generator is not None and not isinstance(generator, np.random.Generator):
            raise ValueError("a space's generator must be a generator")
        if live is not ABSENT and not spaces.are_alike(space, live):
            raise mismatch(path, str(space), str(live))
        space = space if live is ABSENT else live
        self._space_sizes[id(space)] = size
        assign = partial(setattr, space, "_np_random")
        self._transaction.replace(lambda: space._np_random, assign, generator)
        return space

    def _object(self, number: int, node: Node, path: Path) -> Any:
        name, receivers = node["class"], self._pairing.receivers
        if number not in receivers and classes.registered(name) is None:
            self._pairing.pair(["ref", number], self._slots.get(path, -1 - number), path)
        live = receivers.get(number, ABSENT)
        cls = self._class(name, live, path)
        hooked = node["kind"] == "hooked"
        if hooked != classes.has_hooks(cls) or not (hooked or classes.is_walkable(cls)):
            raise mismatch(path, f"a {name}", "a class that saves its state in another way")
        # A frozen instance may be a constant that the whole program shares.
        existed = live is not ABSENT and (live is self._root or not classes.is_frozen(cls))
        obj = self._made[number] = live if existed else _uninitialized(cls, path)
        if live is ABSENT:
            self._slots.fill_unsaved(obj, path)
        hook = self._transaction.hook
        if hooked:
            state = self._value(node["state"], ABSENT, path)
            if migrate := versions.migration(cls, node.get("versions", {}), path):
                migrate(obj, state)
            prepare_undo = partial(keep_state, obj) if existed else None
            hook(path, lambda: obj._load_state(state), prepare_undo)
        else:
            self._upgrade(node, obj, path)
            values, encoded = iter(self._children(["ref", number], live, path)), node["tables"]
            saved = {table: {key: next(values) for key in encoded[table]} for table in encoded}
            self._transaction.write(plan_tables(obj, live, encoded, saved, path))
            if isinstance(obj, torch.optim.Optimizer):
                state = self._value(node["state"], ABSENT, path)
                load = plan_optimizer(obj, state, saved["attributes"]["defaults"], path)
                hook(path, load, None)  # it only replaces attributes, which the write puts back
        if hasattr(cls, "_after_load"):
            hook(path, lambda: obj._after_load(), (lambda: obj._after_load) if existed else None)
        return obj


def _refill(live: Any, items: Iterable[Any]) -> None:
    live.clear()
    (live.update if isinstance(live, dict) else live.extend)(items)


def _overwrite(live: torch.Tensor, data: torch.Tensor, trained: bool) -> Action:
    before = live.detach().clone(), live.requires_grad
    live.detach().copy_(data)
    if live.is_leaf:
        live.requires_grad_(trained)
    return lambda: _overwrite(live, *before)


def _uninitialized(cls: type, path: Path) -> Any:
    if issubclass(cls, torch.optim.Optimizer):
        raise CheckpointError(
            f"{show(path)} is an optimiser, which loads only into an existing one."
        )
    # A class's own __new__ may want arguments, and is as much a constructor as __init__.
    news = (vars(base).get("__new__") for base in cls.__mro__)
    obj = next(new for new in news if isinstance(new, BuiltinFunctionType))(cls)
    if isinstance(obj, torch.nn.Module):
        torch.nn.Module.__init__(obj)
    return obj


def _can_overwrite(live: torch.Tensor, data: torch.Tensor) -> bool:
    if (live.shape, live.dtype, live.layout) != (data.shape, data.dtype, data.layout):
        return False
    expanded = any(n > 1 and step == 0 for n, step in zip(live.shape, live.stride(), strict=True))
    return not (expanded or live.is_inference())
