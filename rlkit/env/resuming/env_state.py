"""The state of one env and its wrappers, by value and through hooks of their own."""

import contextlib
import copy
import functools
import operator
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from gymnasium.wrappers import HumanRendering, PassiveEnvChecker, RecordVideo

from rlkit.env import state
from rlkit.env.foreign import Steppable
from rlkit.env.resuming import kinds
from rlkit.env.resuming.changes import ChangeTracker, Tree, unsaved
from rlkit.env.resuming.generators import OwnGenerators
from rlkit.env.resuming.reach import SIMULATORS, CodeScan
from rlkit.redaction import HIDDEN, find_secrets

_PURE = (*SIMULATORS, "numpy", "Box2D", "pymunk")


class EnvState:
    """Saves and restores the `layers` of an env, which must be new, with `ChangeTracker`s.

    The outermost layer with `state_dict` and `load_state_dict` saves itself, and is trusted to
    save whatever within it is not plain data. `parts` has the layers of each further env that
    these hold, which is saved in the same way.
    """

    def __init__(
        self,
        layers: list[Any],
        others: Sequence[Any] = (),
        ignored: Collection[str] = (),
        parts: Sequence[list[Any]] = (),
    ) -> None:
        self._parts = [EnvState(own, layers) for own in parts]
        others = [*others, *(layer for own in parts for layer in own)]
        self.hooked: Any = next(filter(state.has_hooks, layers), None)
        depth = next((i for i, each in enumerate(layers) if each is self.hooked), len(layers))
        self._outer = _track(layers[:depth], [*layers, *others], ignored)
        self._inner = _track(layers[depth:], [*layers, *others], ignored)
        scans = CodeScan(filter(state.has_hooks, layers)), self._outer.reach, self._inner.reach
        self._draws = {name for scan in scans for name in scan.generators}
        core: Any = layers[-1] if layers else None
        self._core = core
        self.secrets = find_secrets(getattr(getattr(core, "spec", None), "kwargs", None))
        """The secrets among the keywords that the env was made with."""
        self._generators: OwnGenerators | None = None
        self.is_simulator = all(map(_is_harmless, (*layers, *self._outer.objects())))
        """Whether it is known that stepping it touches nothing else."""
        for part in self._parts:
            self._draws |= part._draws
            self.secrets |= part.secrets
            self.is_simulator &= part.is_simulator

    def with_own_generators(self, env: Steppable) -> Any:
        """What to step and reset in place of `env`, so that its random draws are state too."""
        if self._draws:
            self._generators = OwnGenerators(env, self._draws)
        return self._generators or env

    def read(self) -> Tree:
        return self._read(self._generators is not None, self.secrets)

    def _read(self, owns_generators: bool, secrets: set[str]) -> Tree:
        tree: Tree = {"outer": self._outer.read(owns_generators, secrets)}
        if self._parts:
            tree["parts"] = [part._read(owns_generators, secrets) for part in self._parts]
            tree["np_random"] = [state.generator_state(part._core) for part in self._parts]
        if self.hooked is not None:
            tree["inner"] = self._inner.read(secrets=secrets)
            tree["hooked"] = copy.deepcopy(self.hooked.state_dict())
        if self._generators is not None:
            tree["generators"] = self._generators.read()
        return tree

    def write(self, tree: Tree) -> list[str]:
        """Returns what keeps the env from being as it was, apart from what `lost` names."""
        if "hooked" in tree and self.hooked is None:
            return ["it was saved by its state_dict, but now has no load_state_dict"]
        problems = self._outer.write(tree["outer"])
        if "hooked" in tree:
            self._inner.write(tree["inner"])
            load_by_hook(self.hooked, tree["hooked"])
        elif self.hooked is not None:
            problems.append(f"it was saved before {type(self.hooked).__name__} had a state_dict")
        if self._generators is not None:
            self._generators.write(tree.get("generators", {}))
        saved = tree.get("parts", ()), tree.get("np_random", ())
        for part, own, generator in zip(self._parts, *saved, strict=False):
            problems += part.write(own)
            state.set_generator_state(part._core, generator)
        return problems


def load_by_hook(layer: state.SelfSaving, saved: object) -> None:
    """Calls `load_state_dict`. Where a checkpoint hid a secret, the layer keeps its own."""
    present = functools.cache(layer.state_dict)

    def refilled(value: object, path: tuple[Any, ...]) -> Any:
        if type(value) is dict:
            return {key: refilled(part, (*path, key)) for key, part in value.items()}
        if type(value) is list or type(value) is tuple:
            return type(value)(refilled(part, (*path, i)) for i, part in enumerate(value))
        if isinstance(value, str) and HIDDEN in value:
            with contextlib.suppress(LookupError, TypeError):
                return functools.reduce(operator.getitem, path, present())
        return value

    layer.load_state_dict(refilled(copy.deepcopy(saved), ()))


def lost(tree: Tree) -> list[str]:
    """What `EnvState.read` could not read."""
    return unsaved(tree["outer"]) + [why for part in tree.get("parts", ()) for why in lost(part)]


def summary(problems: list[str]) -> str:
    more = f" (and {len(problems) - 2} more)" if len(problems) > 2 else ""
    return ", and ".join(problems[:2]) + more


def _track(chosen: list[Any], everything: list[Any], ignored: Collection[str]) -> ChangeTracker:
    # The checker holds on to the first results, with whatever live objects are in their infos.
    chosen = [x for x in chosen if not (state.has_hooks(x) or type(x) is PassiveEnvChecker)]
    others = {id(layer): layer for layer in everything if all(layer is not x for x in chosen)}
    return ChangeTracker(chosen, list(others.values()), ignored)


def _is_harmless(obj: object) -> bool:
    """False for a user's env, wrapper or subclass, and for a function that one was given."""
    if isinstance(obj, functools.partial):
        return all(map(_is_harmless, (obj.func, *obj.args, *obj.keywords.values())))
    cls = type(obj)
    if hasattr(cls, "step") and hasattr(cls, "reset"):
        writes = isinstance(obj, RecordVideo | HumanRendering)
        return kinds.comes_from(cls, SIMULATORS) and not writes
    return not callable(obj) or isinstance(obj, np.ufunc) or kinds.comes_from(obj, _PURE)


def share_equal_arrays(tree: object, seen: dict[Any, np.ndarray]) -> Any:
    """`tree` with one array for all large ones that are equal, which a checkpoint stores once."""
    if isinstance(tree, np.ndarray) and tree.nbytes > 4096 and tree.flags.c_contiguous:
        return seen.setdefault(state.fingerprint(tree), tree) if tree.dtype != object else tree
    if type(tree) is dict:
        return {key: share_equal_arrays(value, seen) for key, value in tree.items()}
    if type(tree) is list or type(tree) is tuple:
        return type(tree)(share_equal_arrays(value, seen) for value in tree)
    return tree
