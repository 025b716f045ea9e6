"""Navigate a saved document, and pair its nodes with the live objects that take them."""

import collections
import enum
import reprlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from rlkit.checkpoint import classes, spaces
from rlkit.checkpoint.encode import DICTS, Node
from rlkit.checkpoint.leaves import encode_key
from rlkit.checkpoint.paths import MAX_DEPTH, Path, check_depth, show
from rlkit.errors import CheckpointError

ABSENT: Any = object()
BUILD_ALIKE = "Build the object with the settings that it was saved with."
_NEEDS_RECEIVER = (
    *("object", "hooked", "tensor", "parameter", "generator", "torch_generator", "space"),
    *("code", "enum", "namedtuple", "device", "secret"),
)

# (what finds the child in a live object, its step in a path, its encoded value)
Child = tuple[Any, Any, Any]


class Given(NamedTuple):
    """In place of an encoded value: one that a migration supplied. No file can hold it."""

    value: Any


class Document:
    """The parsed JSON of a saved object. Nothing in it is trusted."""

    def __init__(self, name: str, tree: object) -> None:
        match tree:
            case {"root": root, "nodes": list(nodes)}:
                self.name, self.root, self.nodes = name, root, nodes
            case _:
                raise CheckpointError(f"it is malformed: its {name} has no root and nodes.")

    def number(self, value: object) -> int | None:
        """The number of the node that `value` refers to, if it is a reference."""
        if type(value) is not list or value[0] != "ref":
            return None
        _, number = value
        if type(number) is not int or not 0 <= number < len(self.nodes):
            raise ValueError("a reference leads nowhere")
        return number

    def children(self, value: object) -> list[Child]:
        number = self.number(value)
        match value if number is None else self.nodes[number]:
            case ["tuple", list(items)] | {"items": list(items)}:
                return [(i, i, item) for i, item in enumerate(items)]
            case ["namedtuple", _, dict(fields)]:
                return [(i, name, item) for i, (name, item) in enumerate(fields.items())]
            case {"pairs": list(pairs)}:
                return [(repr(key), key, item) for key, item in pairs]
            case {"tables": dict(tables)}:
                named = [(key, *pair) for key, items in tables.items() for pair in items.items()]
                return [((table, name), name, item) for table, name, item in named]
        return []

    def is_data(self, value: object) -> bool:
        """Whether a value holds only numbers, text and arrays, and so needs no receiver."""
        waiting, seen = [value], set()
        while waiting:
            item = waiting.pop()
            if type(item) is not list or (number := self.number(item)) in seen:
                continue
            node = {"kind": item[0]} if number is None else self.nodes[number]
            if node["kind"] in _NEEDS_RECEIVER:
                return False
            if number is not None:
                seen.add(number)
            waiting += [child for _, _, child in self.children(item)]
            waiting += [node.get("factory"), *node.get("values", ())]
        return True

    def find(self, at: Path) -> Any:
        value = self.root
        for depth, step in enumerate(at):
            children = self.children(self._through_hooks(value))
            found = [item for _, name, item in children if name == step]
            if not found:
                names = ", ".join(str(name)[:40] for _, name, _ in children[:30]) or "no parts"
                raise CheckpointError(f"it has no {show(at)}: {show(at[:depth])} has {names}.")
            value = found[0]
        return value

    def simple_attributes(self, at: Path) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for _, name, item in self.children(self.find(at)):
            match item:
                case ["tuple", list(items)] if not any(type(each) is list for each in items):
                    found[name] = tuple(items)
                case None | bool() | int() | float() | str():
                    found[name] = item
        return found

    def _through_hooks(self, value: object) -> Any:
        for _ in range(MAX_DEPTH):
            number = self.number(value)
            if number is None or self.nodes[number]["kind"] != "hooked":
                break
            value = self.nodes[number]["state"]
        return value


def live_children(obj: Any) -> dict[Any, Any]:
    """The parts of a live object, under the keys that `Document.children` gives."""
    if obj is ABSENT or obj is None:
        return {}
    cls = type(obj)
    if isinstance(obj, list | tuple | collections.deque):
        return dict(enumerate(obj))
    if cls in DICTS.values() or cls in spaces.KINDS.values():
        items = obj if isinstance(obj, dict) else spaces.members(obj)
        return {repr(encode_key(key)): item for key, item in items.items()}
    if classes.is_code(obj) or not classes.is_walkable(cls):
        return {}
    tables = classes.state_of(obj)
    return {(table, name): item for table in tables for name, item in tables[table].items()}


class Pairing:
    """Which live object receives each node.

    This is settled before anything is decoded, because the first path to a shared node may be
    one on which the receiver still holds None.
    """

    def __init__(self, document: Document, upgrade: Callable[[Node, Any, Path], None]) -> None:
        """`upgrade` migrates an object's node, whose parts can only then be found by name."""
        self._document = document
        self._upgrade = upgrade
        self._taken: dict[int, Path] = {}
        self._weights: set[int] = set()
        self._visited: set[tuple[int, int]] = set()
        self.receivers: dict[int, Any] = {}
        self.buffers: set[int] = set()
        self.classes: dict[str, type] = {}  # the caller passed an instance, so more may be made
        self.devices: dict[str, torch.device] = {}  # where the weights of each saved device went

    def pair(self, value: object, live: object, path: Path, table: str | None = None) -> None:
        if live is ABSENT or live is None:
            return
        check_depth(path)
        self._note_classes(live)
        if (number := self._document.number(value)) is not None:
            if (number, id(live)) in self._visited:
                return
            self._visited.add((number, id(live)))
            if not self._take(number, live, path, table):
                return
            if (node := self._document.nodes[number])["kind"] == "object":
                self._upgrade(node, live, path)
        children = self._document.children(value)
        parts = live_children(live) if children else {}
        for key, step, item in children:
            if type(item) is list and key in parts:
                self.pair(item, parts[key], (*path, step), key[0] if type(key) is tuple else None)

    def _note_classes(self, live: object) -> None:
        for item in (live, *live) if isinstance(live, dict | set | frozenset) else (live,):
            if isinstance(item, enum.Enum) or (isinstance(item, tuple) and type(item) is not tuple):
                self.classes[classes.class_name(type(item))] = type(item)

    def _take(self, number: int, live: object, path: Path, table: str | None) -> bool:
        """Make `live` the receiver of a node if it can be, and say whether it now is."""
        node = self._document.nodes[number]
        if not self._fits(node, live, path, table):
            return False
        kind = node["kind"]
        is_weight = _is_trained(node) or isinstance(live, torch.nn.Module)
        is_fixed = is_weight or table == "buffers"
        is_loose = kind == "tensor" and not is_fixed and "shared_at" not in node
        # These are made anew from their receiver, which can therefore serve several nodes.
        is_template = is_loose or kind in ("list", "deque", *DICTS) or classes.is_frozen(type(live))
        if number in self.receivers or (id(live) in self._taken and not is_template):
            if is_weight and number in self.receivers:
                raise CheckpointError(
                    f"{show(path)} was saved as the same object as "
                    f"{show(self._taken[id(self.receivers[number])])}, but here they are two."
                )
            if is_weight and id(live) in self._weights:
                raise CheckpointError(
                    f"{show(path)} and {show(self._taken[id(live)])} were saved as two objects, "
                    "but here they are one."
                )
            return False
        self.receivers[number] = live
        if not is_template:
            self._taken[id(live)] = path
        if is_weight:
            self._weights.add(id(live))
        if table == "buffers":
            self.buffers.add(number)
        if kind in ("object", "hooked"):
            self.classes[node["class"]] = type(live)
        elif isinstance(live, torch.Tensor) and is_fixed:
            self.devices.setdefault(node["device"], live.device)
        return kind != "hooked"

    def _fits(self, node: Node, live: object, path: Path, table: str | None) -> bool:
        kind, cls = node["kind"], type(live)
        if kind in ("object", "hooked"):
            if classes.is_code(live) or not (classes.has_hooks(cls) or classes.is_walkable(cls)):
                return False
            if classes.is_named(cls, node["class"]):
                return True
            if classes.is_frozen(cls):  # a value such as a schedule, not a part of the structure
                return False
            was = node["class"].rpartition(".")[2][:200]
            advice = f" If the class was renamed, give it `_stored_as = {was!r}`."
            advice *= not cls.__module__.startswith(("rlkit.", "torch."))
            raise mismatch(path, f"a {node['class']}", f"a {classes.class_name(cls)}", advice)
        if isinstance(live, torch.nn.Module | torch.optim.Optimizer):
            raise mismatch(path, f"a {kind}", f"a {classes.class_name(cls)}")
        if kind in ("tensor", "parameter") and isinstance(live, torch.Tensor):
            if _is_trained(node) or table in ("parameters", "buffers"):
                _check_tensor(node, live, path)
            return True
        if kind == "space" and cls in spaces.KINDS.values():
            if cls.__name__ != node["space"]:
                raise mismatch(path, f"a {node['space']} space", reprlib.repr(live))
            return True
        return (
            (kind in ("list", "deque") and isinstance(live, list | tuple | collections.deque))
            or (kind in DICTS and cls in DICTS.values())
            or (kind == "generator" and cls is np.random.Generator)
            or (kind == "torch_generator" and cls is torch.Generator)
        )


def mismatch(path: Path, saved: str, here: str, advice: str = "") -> CheckpointError:
    fault = f"{show(path)} was saved as {saved[:200]}, but here it is {here[:200]}."
    return CheckpointError(f"{fault} {BUILD_ALIKE}{advice}")


def _is_trained(node: Node) -> bool:
    """Whether an optimiser may hold this tensor, as it does a bare `requires_grad` temperature."""
    return node["kind"] == "parameter" or (node["kind"] == "tensor" and bool(node["requires_grad"]))


def _check_tensor(node: Node, live: torch.Tensor, path: Path) -> None:
    if torch.nn.parameter.is_lazy(live) or live.is_meta:
        raise CheckpointError(f"{show(path)} has no memory yet. Run the module once, then load.")
    saved = f"torch.{node['dtype']} of shape {tuple(node['shape'])}"
    here = f"{live.dtype} of shape {tuple(live.shape)}"
    if saved != here:
        raise mismatch(path, saved, here)
