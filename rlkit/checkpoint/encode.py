"""The walker: turn an object into a JSON document and the arrays that the document refers to.

Whatever has an identity becomes a numbered node, and `["ref", number]` stands for it. That keeps
shared references and cycles, and lets a reader load one part without the rest.
"""

import enum
import functools
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from rlkit import redaction
from rlkit.checkpoint import arrays, classes, generators, spaces, versions
from rlkit.checkpoint.container import Entry, document_entry
from rlkit.checkpoint.leaves import NOT_A_LEAF, encode_key, encode_leaf
from rlkit.checkpoint.paths import Path, check_depth, show
from rlkit.errors import CheckpointError

DICTS: dict[str, type] = {cls.__name__: cls for cls in (dict, OrderedDict, defaultdict, Counter)}
_KINDS: dict[type, str] = {
    **{cls: cls.__name__ for cls in (list, deque, set, frozenset, bytes, *DICTS.values())},
    **{np.ndarray: "array", np.memmap: "array", np.random.Generator: "generator"},
    **{torch.Tensor: "tensor", torch.nn.Parameter: "parameter", torch.Generator: "torch_generator"},
    **dict.fromkeys(spaces.KINDS.values(), "space"),
}
_MAX_INLINE_BYTES = 256
# Observations, actions and spaces are never redacted, whatever their keys and texts are.
_TASK_DATA = frozenset({"obs", "obs_next", "act", "observation_space", "action_space", "charset"})
_OPT_OUT = (
    "Name the attribute in its class's `_unsaved` tuple, or give that class `_save_state` and "
    "`_load_state` methods."
)

Node = dict[str, Any]


class _UnstorableError(Exception):
    """The value at hand cannot be stored."""

    def __init__(self, what: str, mend: str = _OPT_OUT) -> None:
        super().__init__(what)
        self.mend = mend


class Encoder:
    """Walks one object. With `standalone`, only what loads without a receiver is accepted."""

    def __init__(self, name: str, standalone: bool = False) -> None:
        self._name = name
        self._standalone = standalone
        self._column: Path | None = None  # the object array that the walk is inside
        self._nodes: list[Node] = []
        # Values are held, or a temporary's id could be reused by another.
        self._seen: dict[int, tuple[int, Any]] = {}
        self._code: dict[int, tuple[int, Any]] = {}
        self._storages: dict[int, list[tuple[Node, int]]] = defaultdict(list)
        self._entries: dict[str, Entry] = {}
        self.dropped: dict[tuple[Path, str], None] = {}

    def entries(self, obj: object, path: Path = ()) -> dict[str, Entry]:
        root = self._value(obj, path)
        for sharers in self._storages.values():
            for node, offset in sharers if len(sharers) > 1 else ():
                node["shared_at"] = offset
        document = document_entry({"root": root, "nodes": self._nodes})
        return {self._name: document, **self._entries}

    def _value(self, value: object, path: Path) -> Any:
        check_depth(path)
        try:
            return self._encode(value, path)
        except _UnstorableError as error:
            if self._column is not None:
                self.dropped[self._column, str(error)] = None
                return None
            mend = "Use plain values there." if self._standalone else error.mend
            fault = f"{show(path)} is {error}, which cannot be stored."
            raise CheckpointError(f"{fault} {mend}") from None

    def _encode(self, value: Any, path: Path) -> Any:
        cls = type(value)
        if isinstance(value, enum.Enum):
            self._require_buildable(cls)
        if isinstance(value, str | bytes | PurePath) and (hidden := self._hidden(value, path)):
            return ["secret", hidden]
        is_bulk = cls is bytes and len(value) > _MAX_INLINE_BYTES
        if not is_bulk and (leaf := encode_leaf(value)) is not NOT_A_LEAF:
            return leaf
        if cls is tuple:
            return ["tuple", self._items(value, path)]
        if isinstance(value, tuple) and hasattr(cls, "_fields"):
            self._require_buildable(cls)
            fields = self._fields(zip(cls._fields, value, strict=True), path)
            return ["namedtuple", classes.class_name(cls), fields]
        if classes.is_code(value):
            if self._standalone or self._column is not None:
                raise _UnstorableError("a function or class")
            number, _ = self._code.setdefault(id(value), (len(self._code), value))
            return ["code", str(getattr(value, "__qualname__", cls.__name__)), number]
        kind = self._kind(value)
        if id(value) not in self._seen:
            number, node = len(self._nodes), Node(kind=kind)
            self._seen[id(value)] = number, value
            self._nodes.append(node)
            if (entry := self._fill(node, value, path)) is not None:
                self._entries[f"{self._name}/{number}"] = entry
        return ["ref", self._seen[id(value)][0]]

    def _hidden(self, value: str | bytes | PurePath, path: Path) -> str | None:
        """What stands in the file for a value that holds a secret."""
        if isinstance(value, bytes) and len(value) > _MAX_INLINE_BYTES:
            return None
        names = [step for step in path if type(step) is str]
        if not _TASK_DATA.isdisjoint(names):
            return None
        if self._column is not None:
            hidden = redaction.hide_in_data(value, names[-2:])
            return None if hidden is value else hidden
        if value and any(map(_names_a_secret, names[-2:])):
            return redaction.HIDDEN
        return redaction.hide(value) if redaction.holds_secret(value) else None

    def _kind(self, value: Any) -> str:
        """The kind of this value's node. Refusals come here, before a node exists."""
        cls = type(value)
        match kind := _KINDS.get(cls):
            case "array" if not arrays.is_storable(value.dtype):
                raise _UnstorableError(f"an array of dtype {value.dtype}")
            case "array" if value.dtype.hasobject:
                return "object_array"
            case "tensor" | "parameter":
                if value.layout != torch.strided or value.is_nested or value.is_meta:
                    raise _UnstorableError("a sparse, nested or meta tensor")
                if arrays.torch_dtype_name(value.dtype) not in arrays.TORCH_DTYPES:
                    raise _UnstorableError(f"a tensor of dtype {value.dtype}")
        for key in value if kind in ("set", "frozenset") or kind in DICTS else ():
            self._check_key(key, cls)
        if kind is not None and (kind != "generator" or generators.is_storable(value)):
            return kind
        if spaces.kind_of(value) is not None:
            return "space"
        if torch.nn.parameter.is_lazy(value):
            raise _UnstorableError("a lazy tensor", "Run the module once, then save.")
        if not (classes.has_hooks(cls) or classes.is_walkable(cls)):
            raise _UnstorableError(f"a {classes.class_name(cls)}")
        self._require_buildable(cls)
        return "hooked" if classes.has_hooks(cls) else "object"

    def _require_buildable(self, cls: type) -> None:
        has_no_receiver = self._standalone or self._column is not None
        if has_no_receiver and classes.registered(classes.class_name(cls)) is None:
            raise _UnstorableError(f"a {classes.class_name(cls)}")

    def _check_key(self, key: object, owner: type) -> None:
        if isinstance(key, enum.Enum):
            self._require_buildable(type(key))
        if type(key) is not str and encode_key(key) is NOT_A_LEAF:
            raise _UnstorableError(f"a {owner.__name__} keyed by {type(key).__name__}")

    def _items(self, items: Iterable[Any], path: Path) -> list[Any]:
        return [self._value(item, (*path, i)) for i, item in enumerate(items)]

    def _fields(self, fields: Iterable[tuple[str, Any]], path: Path) -> dict[str, Any]:
        return {name: self._value(value, (*path, name)) for name, value in fields}

    def _pairs(self, items: dict[Any, Any], path: Path) -> list[Any]:
        return [[encode_key(k), self._value(v, (*path, k))] for k, v in items.items()]

    def _fill(self, node: Node, value: Any, path: Path) -> Entry | None:
        """Describe the value in its node, and give its array if it has one."""
        match node["kind"]:
            case "list":
                node["items"] = self._items(value, path)
            case "deque":
                node.update(items=self._items(value, path), maxlen=value.maxlen)
            case "set" | "frozenset":  # Sorted so that equal states give equal bytes.
                node["keys"] = sorted(map(encode_key, value), key=repr)
            case kind if kind in DICTS:
                node["pairs"] = self._pairs(value, path)
                if kind == "defaultdict":
                    node["factory"] = self._value(value.default_factory, (*path, "default_factory"))
            case "bytes":
                return arrays.array_entry(np.frombuffer(value, np.uint8))
            case "array":
                # The order in memory decides the order of a sum, and so its last bits.
                if value.flags.f_contiguous and not value.flags.c_contiguous:
                    node["transposed"], value = True, value.T
                node.update(dtype=value.dtype.str, shape=value.shape)
                return arrays.array_entry(value)
            case "object_array":
                return self._object_array(node, value, path)
            case "tensor" | "parameter":
                return self._tensor(node, value)
            case "torch_generator":
                node["device"] = value.device.type
                return arrays.tensor_entry(value.get_state())
            case "generator":
                node["state"] = self._value(generators.describe(value), path)
            case "space":
                node["space"] = spaces.kind_of(value)
                node["arguments"] = self._fields(spaces.arguments(value).items(), path)
                node["pairs"] = self._pairs(spaces.members(value), path)
                # The public `np_random` would seed a space that has no generator yet.
                node["generator"] = self._value(value._np_random, (*path, "np_random"))
            case _:
                self._object(node, value, path)
        return None

    def _object_array(self, node: Node, value: np.ndarray, path: Path) -> Entry:
        """One bit for each element, and the values of those that are not None."""
        present, items = np.zeros(value.size, bool), []
        outer = self._column
        self._column = path if outer is None else outer
        skipped = {id(None)}  # a column of live objects repeats a few envs many times
        for i, item in enumerate(value.reshape(-1)):
            if id(item) in skipped:
                continue
            if (encoded := self._value(item, (*path, i))) is None:
                skipped.add(id(item))
            else:
                present[i] = True
                items.append(encoded)
        self._column = outer
        node.update(shape=value.shape, values=items)
        return arrays.array_entry(np.packbits(present))

    def _tensor(self, node: Node, value: torch.Tensor) -> Entry:
        node.update(dtype=arrays.torch_dtype_name(value.dtype), shape=list(value.shape))
        node.update(device=str(value.device), requires_grad=value.requires_grad and value.is_leaf)
        if value.numel():
            sharers = self._storages[value.untyped_storage().data_ptr()]
            sharers.append((node, int(value.storage_offset())))
        return arrays.tensor_entry(value)

    def _object(self, node: Node, value: object, path: Path) -> None:
        cls: Any = type(value)
        node["class"] = classes.class_name(cls)
        if declared := versions.declared(cls):
            node["versions"] = declared
        if node["kind"] == "hooked":
            if not hasattr(cls, "_load_state"):
                fault = "which has `_save_state` but no `_load_state`"
                raise CheckpointError(f"{show(path)} is a {cls.__name__}, {fault}.")
            node["state"] = self._value(cls._save_state(value), path)
            return
        tables = classes.state_of(value)
        for name, item in tables["attributes"].items():
            if type(name) is not str or classes.is_reserved(cls, name, classes.is_code(item)):
                raise CheckpointError(
                    f"{show((*path, name))} has the name of a method or a special attribute, "
                    f"which a checkpoint may not set. {_OPT_OUT}"
                )
        node["tables"] = {name: self._fields(items.items(), path) for name, items in tables.items()}
        if isinstance(value, torch.optim.Optimizer):
            node["state"] = self._value(value.state_dict(), path)


@functools.lru_cache(maxsize=1024)
def _names_a_secret(name: str) -> bool:
    return redaction.holds_secret("text", name)
