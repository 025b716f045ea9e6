"""A tensor env in which agents take turns, as the multi-agent collector sees it."""

import copy
from typing import Any

import numpy as np
import torch

from rlkit.env.agents import AgentSpaces, Event, Events
from rlkit.env.games import GameEnvs
from rlkit.env.protocol import ColumnarEnv
from rlkit.env.rows import Transition
from rlkit.env.tensor.base import TensorEnv
from rlkit.env.tensor.simulator import TURN
from rlkit.env.tensor.vector import TensorVectorEnv
from rlkit.spaces import Columns, take, unstack


class TensorGames(TensorVectorEnv, GameEnvs):
    """Gives the events of `rlkit.env.agents`, as hosted PettingZoo envs do, from one batched step.

    The public `step` takes the movers' actions, and returns a reward for each agent.
    """

    def __init__(
        self,
        env: TensorEnv,
        num_envs: int,
        device: str | torch.device | None = None,
        capture: bool | None = None,
    ) -> None:
        super().__init__(env, num_envs, device, capture)
        agents = list(env.agents)
        if isinstance(env.agents, str) or len(set(agents)) < len(agents):
            raise ValueError(f"{type(env).__name__}.agents must list distinct names.")
        observations, actions = (
            AgentSpaces(agents, [copy.deepcopy(space) for _ in agents], None, takes_turns=True)
            for space in (env.observation_space, env.action_space)
        )
        self.observation_space = [observations] * num_envs
        self.action_space = [copy.deepcopy(actions) for _ in range(num_envs)]
        self._owed = np.zeros((num_envs, len(agents)))  # Rewards since each agent's last turn.
        self._steps_left = np.zeros(num_envs, np.int64)  # Until the horizon; negative with none.

    def _begin(self, ids: list[int], options: list[dict[str, Any]]) -> list[list[Event]]:
        """Start games. Their seeds are not needed, since the envs' own stream is saved."""
        envs = np.array(ids, np.int64)
        first = self.reset_columns(envs, {})
        self._owed[envs], self._steps_left[envs] = 0.0, [x["horizon"] or -1 for x in options]
        return [Events([event]) for event in self._movers(first["obs"], first, envs)]

    def _step(self, actions: list[Any], ids: list[int]) -> tuple[list[int], list[Transition]]:
        envs = np.array(ids, np.int64)
        step = self.step_columns(actions, envs)
        self._owed[envs] += step["rew"]
        self._steps_left[envs] -= 1
        cut = step["truncated"] | (self._steps_left[envs] == 0)
        ends = {
            row: self._last_events(step, row, ids[row], bool(cut[row]))
            for row in (step["terminated"] | cut).nonzero()[0].tolist()
        }
        movers = self._movers(step["obs"], step, envs)
        events = [ends.get(row) or Events([event]) for row, event in enumerate(movers)]
        return ids, [(each, 0.0, row in ends, False, None) for row, each in enumerate(events)]

    def _movers(self, obs: Columns, outputs: dict[str, Columns], envs: np.ndarray) -> list[Event]:
        """What the agent on turn in each env learns now."""
        turns = outputs[TURN]
        if ((turns < 0) | (turns >= self._owed.shape[1])).any():
            raise ValueError(f"state[{TURN!r}] holds {turns}, not positions in the env's `agents`.")
        earned, self._owed[envs, turns] = self._owed[envs, turns].tolist(), 0.0
        infos = unstack(outputs["info"]) or [None] * len(envs)
        parts = zip(turns.tolist(), unstack(obs, self._seen), earned, infos, strict=True)
        return [(turn, seen, rew, False, False, info, None) for turn, seen, rew, info in parts]

    def _last_events(self, step: dict[str, Columns], row: int, env: int, cut: bool) -> Events:
        events, only, terminated = Events(), slice(row, row + 1), bool(step["terminated"][row])
        for agent, view in enumerate(step["views"].values()):
            obs = unstack(take(view["obs"], only), self._seen)[0]
            info = take(step["info"] | view["info"], row) or None
            events.append((agent, obs, float(self._owed[env, agent]), terminated, cut, info, None))
        return events

    def _as_columnar(self) -> ColumnarEnv:
        raise TypeError("These envs have many agents. Use multiagent.MultiAgentCollector.")

    def _snapshot_envs(self) -> dict[str, Any]:
        games = {"owed": self._owed.copy(), "steps_left": self._steps_left.copy()}
        return {**super()._snapshot_envs(), "games": games}

    def _restore_envs(self, tree: dict[str, Any]) -> dict[int, str]:
        if "games" not in tree:
            return self._all_inexact("it was saved from another kind of vector env")
        order = np.arange(self.env_num) % len(tree["games"]["owed"])
        self._owed, self._steps_left = (tree["games"][k][order] for k in ("owed", "steps_left"))
        return super()._restore_envs(tree)
