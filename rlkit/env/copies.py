"""Copies of an env with one agent, as the agents of one env with many."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np
from gymnasium import Space

from rlkit.env import masks
from rlkit.env.agents import is_pettingzoo
from rlkit.env.foreign import is_vector_env
from rlkit.env.layers import wrapper_chain
from rlkit.env.tensor_ids import as_single
from rlkit.seeding import derive_seed

ByAgent = dict[str, Any]


class AgentCopies:
    """A parallel PettingZoo env in which "agent_0", "agent_1", ... each have an env to themselves.

    An agent leaves when its own episode ends, and the whole episode ends with the last.

    Args:
        make: Makes one copy, from the `env_kwargs`.
        count: Of agents.

    Raises:
        ValueError: If `make` gives a vector env, or one that has many agents already.
    """

    def __init__(self, make: Callable[..., Any], count: int, /, **env_kwargs: object) -> None:
        self.envs: ByAgent = {}
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            for number in range(count):
                self.envs[f"agent_{number}"] = env = as_single(make(**env_kwargs))
                if is_vector_env(env) or is_pettingzoo(env):
                    raise refusal("what this function makes")
            self._drivers = {agent: _with_masks(env) for agent, env in self.envs.items()}
            on_failure.pop_all()
        self.possible_agents = list(self.envs)
        self.agents: list[str] = []

    def observation_space(self, agent: str) -> Space:
        return self.envs[agent].observation_space

    def action_space(self, agent: str) -> Space:
        return self.envs[agent].action_space

    def reset(self, seed: int | None = None, options: object = None) -> tuple[ByAgent, ...]:
        results = {}
        for agent, env in self._drivers.items():
            own = None if seed is None else derive_seed(seed, "copy", agent)
            results[agent] = env.reset(seed=own, **({"options": options} if options else {}))
        self.agents = list(self.envs)
        return _by_part(results, "reset", ("obs", "info"))

    def step(self, actions: Mapping[str, object]) -> tuple[ByAgent, ...]:
        results = {agent: self._drivers[agent].step(action) for agent, action in actions.items()}
        parts = _by_part(results, "step", ("obs", "reward", "terminated", "truncated", "info"))
        self.agents = [agent for agent in results if not (parts[2][agent] or parts[3][agent])]
        return parts

    def render(self) -> object:
        """Images go side by side."""
        frames = [env.render() for env in self.envs.values()]
        return np.concatenate(frames, axis=1) if isinstance(frames[0], np.ndarray) else frames[0]

    def close(self) -> None:
        for env in self.envs.values():
            if hasattr(env, "close"):
                env.close()


def refusal(what: str) -> ValueError:
    return ValueError(
        f"num_agents makes copies of a single env with one agent, and {what} is none. Leave "
        "num_agents out, or give an id of Gymnasium's or a function that makes such an env."
    )


def _with_masks(env: Any) -> Any:
    method = masks.find_method(wrapper_chain(env))
    return env if method is None else masks.MaskInInfo(env, method)


def _by_part(results: ByAgent, method: str, names: tuple[str, ...]) -> tuple[ByAgent, ...]:
    """Each agent's tuple becomes a tuple of dicts by agent."""
    for agent, result in results.items():
        if not masks.is_sound(result, len(names)):
            expected = ", ".join(names)
            raise TypeError(f"The {method} of the env of {agent!r} must return ({expected}).")
    return tuple({agent: x[part] for agent, x in results.items()} for part in range(len(names)))
