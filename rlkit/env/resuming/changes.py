"""Saves what has changed in an env's attributes, and loads that into another env like it."""

import contextlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from rlkit.env.resuming import kinds
from rlkit.env.resuming.inventory import Inventory, Item, same
from rlkit.env.resuming.reach import CodeScan
from rlkit.env.resuming.values import Decoder, Encoder

Tree = dict[str, Any]
_BY_PATH = ("edits", "contents", "lost")
_MISSING: Any = object()


class ChangeTracker:
    """Follows the attributes of some `layers`, such as an env and its wrappers, from now on.

    Make it while they are new, so that constants (large tables, paths, credentials) are not saved.
    The layers may refer to `others`, which are not saved; nor are attributes named in `ignored`.
    """

    def __init__(
        self, layers: Sequence[Any], others: Sequence[Any] = (), ignored: Collection[str] = ()
    ) -> None:
        self._tracked = layers, others, ignored
        self._inventory = Inventory(*self._tracked)
        self.reach = CodeScan(self.objects())
        self._variables = self.reach.variables()

    def objects(self) -> list[Any]:
        """All that the layers held at first, and they themselves."""
        replaced = [v for item in self._inventory for k, v in item.slots() if k in item.assigned]
        return [*(item.obj for item in self._inventory), *replaced]

    def read(self, owns_generators: bool = False, secrets: Iterable[str] = ()) -> Tree:
        """The changes as plain data. "lost" lists those that could not be read: (path, why).

        `owns_generators` says that the caller saves what the layers draw from global generators.
        `secrets` are those that they were given, which they may keep under any name.
        """
        encoder, edits, contents = Encoder(self._inventory, secrets), {}, {}
        lost = encoder.lost
        lost |= {f"code {link}": f"its code calls {link}" for link in sorted(self.reach.links)}
        if self.reach.generators and not owns_generators:
            names = " and ".join(sorted(self.reach.generators))
            lost["code generators"] = f"its code draws from the global generator of {names}"
        for item in self._inventory:
            if item.path not in self._inventory.layers and not item.has_changed():
                continue
            if item.kind is None:
                lost[item.path] = f"{item.path} is a {type(item.obj).__name__}, not plain data"
            elif isinstance(item.content, dict):
                edits[item.path] = _read_edits(item, item.kind.read(item.obj), encoder)
            else:
                with encoder.attempt(item.path):
                    contents[item.path] = encoder.content(item.kind, item.obj, item.names)
        variables = self.reach.variables()
        tree: Tree = {
            "layers": list(self._inventory.layers),
            "edits": edits,
            "contents": contents,
            "new": encoder.new,
            "used": sorted(encoder.used),
            "lost": lost,
            "variables": {k: v for k, v in variables.items() if v != self._variables[k]},
        }
        tree["constants"] = self._constants(tree)
        # A checkpoint hides all texts under a key that looks secret, as the path `Env.auth` does.
        return {**tree, **{name: list(tree[name].items()) for name in _BY_PATH}}

    def write(self, tree: Tree) -> list[str]:
        """Put the layers in the state that `read` gave, in place, apart from what was lost.

        Returns what else keeps them from being as they were. A layer that was built with other
        constants is left as it is, since the state may not fit it.
        """
        try:
            return self._write({**tree, **{name: dict(tree[name]) for name in _BY_PATH}})
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            return [f"its saved state does not fit: {error}"]

    def _write(self, tree: Tree) -> list[str]:
        inventory, constants = self._inventory, self._constants(tree)
        other = [name for name, value in tree["constants"].items() if constants.get(name) != value]
        other += [x for x in (*tree["edits"], *tree["contents"]) if x not in inventory.by_path]
        problems = [f"it was built with another {name}" for name in other]
        added = [name for name in inventory.layers if name not in tree["layers"]]
        problems += [f"it was saved without its {name}" for name in added]
        unfit = {*added, *(name.partition(".")[0] for name in other)}
        decoder = Decoder(inventory, tree["new"], self._classes())
        writes: list[Any] = []
        # All is decoded before anything is written, so that a misfit changes nothing.
        for item in inventory:
            if item.layer in unfit or item.path in tree["lost"]:
                continue
            kind, content = item.kind, item.content
            if item.path in tree["edits"]:
                content = _edited(item, tree["edits"][item.path], decoder)
            elif item.path in tree["contents"] and kind is not None:
                content = decoder.content(kind, item.obj, tree["contents"][item.path])
            elif isinstance(kind, kinds.Generator) or not item.has_changed():
                continue
            elif content is None:
                problems.append(f"{item.path} has changed since, and cannot be changed back")
                continue
            if isinstance(kind, kinds.Array):
                present = kind.read(item.obj)
                if (present.shape, present.dtype) != (content.shape, content.dtype):
                    raise ValueError(f"{item.path} has another shape or dtype")
            writes.append((kind, item.obj, content))
        for kind, obj, content in writes:
            kind.write(obj, content)
        now = self.reach.variables()
        moved = [name for name, value in tree["variables"].items() if now.get(name) != value]
        return problems + [f"it uses the variable {name}, which is not its own" for name in moved]

    def _constants(self, tree: Tree) -> dict[str, int]:
        decoder = Decoder(self._inventory, [], ())
        changed: dict[str, Any] = dict.fromkeys(tree["contents"])
        for path, edits in tree["edits"].items():
            changed[path] = set()
            for key in (*(key for key, _ in edits["set"]), *edits["dropped"], *edits["kept"]):
                with contextlib.suppress(ValueError, LookupError):  # The key is a new object.
                    changed[path].add(decoder.value(key))
        return self._inventory.constants(changed, tree["used"])

    def _classes(self) -> Iterable[type]:
        """Those that the layers' code names, or that they have objects of."""
        present = Inventory(*self._tracked, checksums=False)
        return [*self.reach.classes, *present.classes]


def unsaved(tree: Tree) -> list[str]:
    """Why `ChangeTracker.read` could not read all, one sentence for each place."""
    return [why for _, why in tree["lost"]]


def _read_edits(item: Item, now: dict[Any, Any], encoder: Encoder) -> Tree:
    """The keys of a dict, or the attributes of an object, that are not as they were."""
    first, kept = item.content, []
    edits: Tree = {"set": [], "dropped": [], "kept": [], "order": []}
    for position, (key, value) in enumerate(now.items()):
        is_same = same(first.get(key, _MISSING), value)
        if is_same and key not in item.assigned:
            continue
        if not kinds.is_inert(value):
            is_constant = is_same and isinstance(value, str | bytes | int)
            with encoder.attempt(None if is_constant else item.path_of(key, position)):
                pair = encoder.value(key, ()), encoder.value(value, (*item.names, key))
                edits["set"].append(pair)
                continue
        kept.append(key)
    dropped = [key for key in (*first, *sorted(item.assigned - first.keys())) if key not in now]
    expected = [key for key in {**first, **now} if key in now]
    order = list(now) if isinstance(item.obj, dict) and list(now) != expected else []
    for name, keys in (("dropped", dropped), ("kept", kept), ("order", order)):
        for key in keys:
            with encoder.attempt(item.path, "a key of "):
                edits[name].append(encoder.value(key, ()))
    return edits


def _edited(item: Item, edits: Mapping[str, Any], decoder: Decoder) -> dict[Any, Any]:
    if not isinstance(item.kind, kinds.Keyed) or item.content is None:
        raise ValueError(f"{item.path} is now another kind of {type(item.obj).__name__}")
    now = item.kind.read(item.obj)
    content = {**item.content, **{k: v for k, v in now.items() if kinds.is_inert(v)}}
    content.update(decoder.content(item.kind, item.obj, edits["set"]))
    for key in map(decoder.value, edits["dropped"]):
        content.pop(key, None)
    content.update({key: now[key] for key in map(decoder.value, edits["kept"]) if key in now})
    ordered = {key: content[key] for key in map(decoder.value, edits["order"]) if key in content}
    return {**ordered, **content}
