"""What a `gymnasium.vector` env's own interface lacks: partial resets, masks and saved state."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorObservationWrapper
from gymnasium.wrappers.vector import NormalizeObservation, NormalizeReward

from rlkit.env import masks
from rlkit.env.foreign import is_envpool
from rlkit.env.layers import override, wrapper_chain
from rlkit.env.resuming.env_state import EnvState, lost, summary


@contextmanager
def resetting_only(venv: VectorEnv, mask: np.ndarray) -> Iterator[None]:
    """Within this, Gymnasium's own layers obey a `reset_mask`, which some refuse or ignore."""
    with ExitStack() as undo:
        for layer in wrapper_chain(venv):
            method = type(layer).reset
            if method is NormalizeObservation.reset:
                _shadow(layer, functools.partial(VectorObservationWrapper.reset, layer), undo)
                # The other envs' observations come again, and must not be counted twice.
                override(layer, "_update_running_mean", False, undo)
            elif method is NormalizeReward.reset:
                _shadow(layer, _keeping(layer, ~mask, "accumulated_reward", "_prev_dones"), undo)
            elif method is CartPoleVectorEnv.reset:
                reset = _keeping(layer, ~mask, "state", "steps", "prev_done")
                _shadow(layer, functools.partial(_observe_carts, layer, reset), undo)
        yield


def _shadow(layer: VectorEnv, reset: Callable[..., Any], undo: ExitStack) -> None:
    if "reset" not in vars(layer):
        override(layer, "reset", reset, undo)


def _keeping(layer: VectorEnv, others: np.ndarray, *names: str) -> Callable[..., Any]:
    """The layer's reset, after which the `others` get back their part of these arrays."""

    def reset(**kwargs: Any) -> Any:
        before = {name: getattr(layer, name) for name in names}
        before = {name: value.copy() for name, value in before.items() if value is not None}
        result = type(layer).reset(layer, **kwargs)
        for name, value in before.items():
            getattr(layer, name)[..., others] = value[..., others]
        return result

    return reset


def _observe_carts(core: CartPoleVectorEnv, reset: Callable[..., Any], **kwargs: object) -> Any:
    _, info = reset(**kwargs)
    return np.asarray(core.state).T.astype(np.float32), info


def mask_reader(venv: VectorEnv) -> Callable[[], Iterable[Any]] | None:
    """A function that gives each env's mask, if the envs or their vector have a method for it."""
    if (method := masks.find_method(wrapper_chain(venv), "single_action_space")) is not None:
        return functools.partial(masks.read, method)
    core = venv.unwrapped
    reader: Callable[[], Iterable[Any]] | None
    if isinstance(core, SyncVectorEnv):
        methods = [masks.find_method(wrapper_chain(env)) for env in core.envs]
        reader = (lambda: [*map(masks.read_if_any, methods)]) if any(methods) else None
    elif isinstance(core, AsyncVectorEnv) and all(core.call("has_wrapper_attr", masks.METHOD)):
        reader = functools.partial(core.call, masks.METHOD)
    else:
        return None
    if reader and venv.single_action_space != core.single_action_space:
        raise TypeError(
            f"The envs' {masks.METHOD}() is a mask for {core.single_action_space}, but the vector "
            f"wrappers take {venv.single_action_space}. Wrap each env instead."
        )
    return reader


class VectorState:
    """The state of a vector env's wrappers, and that of its envs where they are in this process."""

    def __init__(self, venv: VectorEnv) -> None:
        layers, core = wrapper_chain(venv), venv.unwrapped
        self._out_of_reach = None
        envs = core.envs if isinstance(core, SyncVectorEnv) else []
        if isinstance(core, AsyncVectorEnv) or is_envpool(core):
            layers, self._out_of_reach = layers[:-1], type(core).__name__
        self._parts = [EnvState(layers, others=(*envs, core), ignored=("env_fns",))]
        self._parts += [EnvState(wrapper_chain(env)) for env in envs]

    def read(self) -> list[dict[str, Any]]:
        return [part.read() for part in self._parts]

    def write(self, trees: list[dict[str, Any]]) -> str | None:
        """Returns why the envs are not as they were, if they are not."""
        if len(trees) != len(self._parts):
            return "it was saved from another kind of vector env, or by an older rlkit"
        problems = [
            p for part, tree in zip(self._parts, trees, strict=True) for p in part.write(tree)
        ]
        if self._out_of_reach:
            return (
                f"the envs of a gymnasium.vector {self._out_of_reach} cannot be saved; those of "
                "make_envs can"
            )
        if missing := list(dict.fromkeys(each for tree in trees for each in lost(tree))):
            return f"{summary(missing)}, and a gymnasium.vector env is never replayed"
        return summary(list(dict.fromkeys(problems))) or None
