"""What a `gymnasium.vector` env's own interface lacks: partial resets, masks and saved state."""

import functools
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import numpy as np
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorObservationWrapper
from gymnasium.wrappers.vector import NormalizeObservation, NormalizeReward

from rlkit.env import masks
from rlkit.env.foreign import is_envpool
from rlkit.env.layers import override, wrapper_chain
from rlkit.env.resuming.env_state import EnvState, lost, summary

# The layers that refuse or ignore a `reset_mask`, by their `reset`, with what they keep per env.
_KEPT: dict[object, tuple[str, ...]] = {
    NormalizeObservation.reset: (),
    NormalizeReward.reset: ("accumulated_reward", "_prev_dones"),
    CartPoleVectorEnv.reset: ("state", "steps", "prev_done"),
}


def obey_reset_mask(venv: VectorEnv, mask: np.ndarray, undo: ExitStack) -> None:
    """Until `undo` is closed, a reset of Gymnasium's own layers leaves the other envs alone."""
    for layer in () if mask.all() else wrapper_chain(venv):
        if type(layer).reset in _KEPT and "reset" not in vars(layer):
            override(layer, "reset", functools.partial(_reset_sparing, layer, ~mask), undo)
        if type(layer).reset is NormalizeObservation.reset:
            # The other envs' observations come again, and must not be counted twice.
            override(layer, "_update_running_mean", False, undo)


def _reset_sparing(layer: Any, others: np.ndarray, **kwargs: Any) -> tuple[Any, Any]:
    if (reset := type(layer).reset) is NormalizeObservation.reset:
        return VectorObservationWrapper.reset(layer, **kwargs)
    before = {name: getattr(layer, name) for name in _KEPT[reset]}
    before = {name: value.copy() for name, value in before.items() if value is not None}
    obs, info = reset(layer, **kwargs)
    for name, value in before.items():
        getattr(layer, name)[..., others] = value[..., others]
    return layer.state.T.astype(np.float32) if reset is CartPoleVectorEnv.reset else obs, info


def mask_reader(venv: VectorEnv) -> Callable[[], Iterable[Any]] | None:
    """A function that gives each env's mask, if the envs or their vector have a method for it."""
    if (method := masks.find_method(wrapper_chain(venv), "single_action_space")) is not None:
        return functools.partial(masks.read, method)
    core = venv.unwrapped
    envs = core.envs if isinstance(core, SyncVectorEnv) else []
    methods = [masks.find_method(wrapper_chain(env)) for env in envs]
    if isinstance(core, AsyncVectorEnv) and all(core.call("has_wrapper_attr", masks.METHOD)):
        method = functools.partial(core.call, masks.METHOD)
    elif not any(methods):
        return None
    if venv.single_action_space != core.single_action_space:
        raise TypeError(
            f"The envs' {masks.METHOD}() is a mask for {core.single_action_space}, but the vector "
            f"wrappers take {venv.single_action_space}. Wrap each env instead."
        )
    return method or (lambda: [*map(masks.read_if_any, methods)])


class VectorState:
    """The state of a vector env's wrappers, and that of its envs where they are in this process."""

    def __init__(self, venv: VectorEnv) -> None:
        layers, core = wrapper_chain(venv), venv.unwrapped
        envs = core.envs if isinstance(core, SyncVectorEnv) else []
        is_elsewhere = isinstance(core, AsyncVectorEnv) or is_envpool(core)
        self._out_of_reach = type(layers.pop()).__name__ if is_elsewhere else None
        self._parts = [EnvState(layers, others=(*envs, core), ignored=("env_fns",))]
        self._parts += [EnvState(wrapper_chain(env)) for env in envs]

    def read(self) -> list[dict[str, Any]]:
        return [part.read() for part in self._parts]

    def write(self, trees: list[dict[str, Any]]) -> str | None:
        """Returns why the envs are not as they were, if they are not."""
        if len(trees) != len(self._parts):
            return "it was saved from another kind of vector env, or by an older rlkit"
        problems = [why for each in map(EnvState.write, self._parts, trees) for why in each]
        if name := self._out_of_reach:
            return f"the envs of a gymnasium.vector {name} cannot be saved; those of make_envs can"
        if missing := list(dict.fromkeys(each for tree in trees for each in lost(tree))):
            return f"{summary(missing)}, and a gymnasium.vector env is never replayed"
        return summary(list(dict.fromkeys(problems))) or None
