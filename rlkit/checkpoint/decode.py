"""Turn a saved document back into objects: plan and check everything, and only then write."""

import collections
import copy
import math
from functools import partial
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


class Decoder:
    """One load. `plan` changes no object that existed before; `commit` then does."""

    def __init__(self, container: Container, document: Document, slots: Slots) -> None:
        self._container = container
        self._document = document
        self._slots = slots
        self._pairing = Pairing(document, self._upgrade)
        self._made: dict[int, Any] = {}
        self._space_sizes: dict[int, int] = {}
        self._root: Any = ABSENT
        self._transaction = Transaction()
        self.path: Path = ()  # where the plan got to, for the message if the file is malformed

    def plan(self, at: Path, receiver: object = ABSENT) -> Any:
        value = self._document.find(at)
        self._root = receiver
        self._pairing.pair(value, receiver, at)
        result = self._value(value, receiver, at)
        if receiver is not ABSENT and result is not receiver:
            raise CheckpointError(
                f"{show(at)} was saved as a {type(result).__name__}, which cannot be loaded into "
                f"this {type(receiver).__name__}. Choose a part with `at`, or call `build`."
            )
        self._slots.check_all_used()
        return result

    def commit(self) -> None:
        self._transaction.commit()

    def _upgrade(self, node: Node, obj: object, path: Path) -> None:
        migrate_node(self._document, self._copy, node, obj, path)

    def _copy(self, value: object, path: Path) -> Any:
        """Data is decoded once, and stays shared. Anything else is decoded apart from the load."""
        if self._document.is_data(value):
            return self._value(value, ABSENT, path)
        apart = Decoder(self._container, self._document, Slots({}))
        result = apart._value(value, ABSENT, path)
        apart.commit()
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
        is_slot = type(value) is list and value[:1] == ["code"]
        if live is not ABSENT and not is_slot and classes.is_code(live):
            if value is None:
                return live
            if not (type(value) is list and value[:1] == ["type"]):
                raise mismatch(path, "data", "a function or class")
        if type(value) is not list:
            if type(value) is dict:
                raise ValueError("not a known kind of value")
            return value
        self.path = path
        check_depth(path)
        number = self._document.number(value)
        if number is not None:
            if number not in self._made:
                self._made[number] = self._node(number, path)
            return self._made[number]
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
                if live is ABSENT or live is None:
                    return self._slots.require(path, name, identity)
                return live
            case ["secret", str(hidden)]:
                given = self._slots.get(path, None) if live is ABSENT or live is None else live
                return hidden if given is ABSENT else given
            case ["device", str(name)]:
                if isinstance(live, torch.device):
                    return live
                return self._pairing.devices.get(name) or decode_leaf(value)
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
            case "list" | "deque":
                return self._sequence(number, node, live, path)
            case "set" | "frozenset" as kind:
                keys = {self._key(key, path) for key in node["keys"]}
                return keys if kind == "set" else frozenset(keys)
            case kind if kind in DICTS:
                return self._dict(number, node, live, path)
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

    def _container_for(self, number: int, fresh: Any, live: object) -> Any:
        """Containers are replaced, as others may share them, unless the caller passed this one."""
        if live is self._root and type(live) is type(fresh):
            self._transaction.write(lambda: _refill(live, fresh))
            self._made[number] = live
        else:
            self._made[number] = fresh
        return self._made[number]

    def _sequence(self, number: int, node: Node, live: object, path: Path) -> Any:
        fresh: Any = [] if node["kind"] == "list" else collections.deque(maxlen=node["maxlen"])
        result = self._container_for(number, fresh, live)
        if type(node["items"]) is not list:
            raise ValueError("items must be a list")
        fresh.extend(self._children(["ref", number], live, path))
        return result

    def _dict(self, number: int, node: Node, live: object, path: Path) -> Any:
        fresh = DICTS[node["kind"]]()
        result = self._container_for(number, fresh, live)
        if node["kind"] == "defaultdict":
            factory = getattr(live, "default_factory", ABSENT)
            fresh.default_factory = self._value(
                node["factory"], factory, (*path, "default_factory")
            )
        for key, item in self._pairs(number, node, live, path):
            fresh[key] = item
        return result

    def _pairs(self, number: int, node: Node, live: object, path: Path) -> list[tuple[Any, Any]]:
        keys = [self._key(key, path) for key, _ in node["pairs"]]
        return list(zip(keys, self._children(["ref", number], live, path), strict=True))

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
        data = data.to(device)
        if node["kind"] == "parameter":
            return torch.nn.Parameter(data, trained)
        return data.requires_grad_(trained)

    def _generator(self, tree: dict[str, Any], live: object) -> np.random.Generator:
        fresh = generators.create(tree)
        if type(live) is not type(fresh) or type(live.bit_generator) is not type(
            fresh.bit_generator
        ):
            return fresh
        self._transaction.write(lambda: _reseed(live, fresh))
        return live

    def _torch_generator(self, node: Node, raw: np.ndarray, live: Any, path: Path) -> Any:
        if live is not ABSENT and live.device.type != node["device"]:
            # Each kind of device has its own algorithm, so the state means nothing on another.
            raise mismatch(path, f"a {node['device']} generator", f"one for {live.device.type}")
        fresh = torch.Generator(node["device"] if live is ABSENT else live.device)
        fresh.set_state(torch.from_numpy(raw))
        if live is ABSENT:
            return fresh
        self._transaction.write(lambda: _reseed_torch(live, fresh.get_state()))
        return live

    def _space(self, number: int, node: Node, live: Any, path: Path) -> Any:
        given = {k: self._value(v, ABSENT, (*path, k)) for k, v in node["arguments"].items()}
        inner = dict(self._pairs(number, node, live, path))
        # Counted with repeats: a few nodes that each hold the next twice describe a vast space.
        size = 1 + sum(self._space_sizes.get(id(member), 1) for member in inner.values())
        if size > MAX_SPACE_MEMBERS:
            raise ValueError(f"a space may have {MAX_SPACE_MEMBERS:,} members at most")
        space = spaces.create(node["space"], given, inner)
        generator = self._value(node["generator"], ABSENT, (*path, "np_random"))
        if generator is not None and not isinstance(generator, np.random.Generator):
            raise ValueError("a space's generator must be a generator")
        if live is not ABSENT:
            if not spaces.are_alike(space, live):
                raise mismatch(path, str(space), str(live))
            space = live
        self._space_sizes[id(space)] = size
        self._transaction.write(lambda: _give_generator(space, generator))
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
        obj = live
        # A frozen instance may be a constant that the whole program shares.
        if live is ABSENT or (classes.is_frozen(cls) and live is not self._root):
            obj = _uninitialized(cls, path)
        self._made[number] = obj
        if live is ABSENT:
            self._slots.fill_unsaved(obj, path)
        hook, existed = self._transaction.hook, obj is live
        if hooked:
            state = self._value(node["state"], ABSENT, path)
            if migrate := versions.migration(cls, node.get("versions", {}), path):
                migrate(obj, state)
            hook(
                path, lambda: obj._load_state(state), partial(keep_state, obj) if existed else None
            )
        else:
            self._upgrade(node, obj, path)
            values = self._children(["ref", number], live, path)
            keys = [key for key, _, _ in self._document.children(["ref", number])]
            saved = dict(zip(keys, values, strict=True))
            self._transaction.write(plan_tables(obj, live, node["tables"], saved, path))
            if isinstance(obj, torch.optim.Optimizer):
                state = self._value(node["state"], ABSENT, path)
                defaults = saved["attributes", "defaults"]
                load = plan_optimizer(obj, state, defaults, path)
                hook(path, load, None)  # it only replaces attributes, which the write puts back
        if hasattr(cls, "_after_load"):
            hook(path, lambda: obj._after_load(), (lambda: obj._after_load) if existed else None)
        return obj


def _refill(live: Any, items: Any) -> Action:
    before = copy.copy(live)
    live.clear()
    (live.update if isinstance(live, dict) else live.extend)(items)
    return lambda: _refill(live, before)


def _overwrite(live: torch.Tensor, data: torch.Tensor, trained: bool) -> Action:
    before = live.detach().clone(), live.requires_grad
    live.detach().copy_(data)
    if live.is_leaf:
        live.requires_grad_(trained)
    return lambda: _overwrite(live, *before)


def _reseed(live: np.random.Generator, saved: np.random.Generator) -> Action:
    before = copy.deepcopy(live)
    generators.copy_into(live, saved)
    return lambda: generators.copy_into(live, before)


def _reseed_torch(live: torch.Generator, state: torch.Tensor) -> Action:
    before = live.get_state()
    live.set_state(state)
    return lambda: live.set_state(before)


def _give_generator(space: Any, generator: np.random.Generator | None) -> Action:
    before, space._np_random = space._np_random, generator
    return lambda: _give_generator(space, before)


def _uninitialized(cls: type, path: Path) -> Any:
    if issubclass(cls, torch.optim.Optimizer):
        raise CheckpointError(
            f"{show(path)} is an optimiser, which loads only into an existing one."
        )
    # A class's own __new__ may want arguments, and is as much a constructor as __init__.
    obj = _native_base(cls).__new__(cls)
    if isinstance(obj, torch.nn.Module):
        torch.nn.Module.__init__(obj)
    return obj


def _native_base(cls: type) -> Any:
    return next(
        base for base in cls.__mro__ if type(vars(base).get("__new__")) is type(object.__new__)
    )


def _can_overwrite(live: torch.Tensor, data: torch.Tensor) -> bool:
    if (live.shape, live.dtype, live.layout) != (data.shape, data.dtype, data.layout):
        return False
    expanded = any(n > 1 and step == 0 for n, step in zip(live.shape, live.stride(), strict=True))
    return not (expanded or live.is_inference())
