"""Toy PettingZoo envs whose transitions can be worked out by hand."""

import gymnasium
import numpy as np
import pettingzoo
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

BOX = spaces.Box(-1000, 1000, (1,), np.float32)
TWO = spaces.Discrete(2)


def number(value):
    return np.array([value], np.float32)


def tic_tac_toe():
    return pettingzoo.make("aec", "classic/tictactoe-v3")


class Turns(AECEnv):
    """a, b, a, b move. a sees the number of moves made, and b sees that plus 100.

    The moves pay (a, b): (10, 0), (1, 20), (30, 2), (-5, 5). Then both are terminated.
    """

    metadata = {"name": "turns"}  # noqa: RUF012
    possible_agents = ("a", "b")
    state_space = BOX
    PAY = ((10, 0), (1, 20), (30, 2), (-5, 5))

    def observation_space(self, agent):
        return BOX

    def action_space(self, agent):
        return TWO

    def reset(self, seed=None, options=None):
        self.agents, self.moves, self.agent_selection = ["a", "b"], 0, "a"
        self.rewards, self._cumulative_rewards = {"a": 0, "b": 0}, {"a": 0, "b": 0}
        self.terminations, self.truncations = {"a": False, "b": False}, {"a": False, "b": False}
        self.infos = {"a": {}, "b": {}}

    def observe(self, agent):
        return number(self.moves + 100 * (agent == "b"))

    def state(self):
        return number(-self.moves)

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent]:
            self._was_dead_step(action)
            return
        self._cumulative_rewards[agent] = 0
        self.rewards = dict(zip("ab", self.PAY[self.moves], strict=True))
        self._accumulate_rewards()
        self.moves += 1
        self.terminations = dict.fromkeys("ab", self.moves == 4)
        self.agent_selection = "b" if agent == "a" else "a"


class Party(ParallelEnv):
    """Four steps. "early" is terminated at step 2, when "late" joins; the rest are truncated.

    At step t, "host" sees t, "early" 10 + t and "late" 20 + t. They earn t, 10 t and 100 t. One
    array is reused for each agent's observations.
    """

    metadata = {"name": "party"}  # noqa: RUF012
    possible_agents = ("host", "early", "late")
    state_space = BOX

    def observation_space(self, agent):
        return BOX

    def action_space(self, agent):
        return TWO

    def reset(self, seed=None, options=None):
        self.agents, self.t = ["host", "early"], 0
        self.arrays = {agent: number(0) for agent in self.possible_agents}
        return self.seen(self.agents), {agent: {} for agent in self.agents}

    def seen(self, agents):
        for agent in agents:
            self.arrays[agent][0] = 10 * self.possible_agents.index(agent) + self.t
        return {agent: self.arrays[agent] for agent in agents}

    def state(self):
        return number(-self.t)

    def step(self, actions):
        assert list(actions) == self.agents
        self.t += 1
        rewards = {agent: self.t * 10 ** self.possible_agents.index(agent) for agent in actions}
        told = [*self.agents, "late"] if self.t == 2 else self.agents
        terminations = {agent: agent == "early" and self.t == 2 for agent in told}
        truncations = dict.fromkeys(told, self.t == 4)
        self.agents = [agent for agent in told if not (terminations[agent] or truncations[agent])]
        return self.seen(told), rewards, terminations, truncations, {agent: {} for agent in told}


class Copies(ParallelEnv):
    """Each agent has a Gymnasium env to itself, and leaves when that ends."""

    metadata = {"name": "copies"}  # noqa: RUF012

    def __init__(self, makers=("CartPole-v1", "CartPole-v1")):
        self.envs = {
            f"agent_{n}": gymnasium.make(make) if isinstance(make, str) else make()
            for n, make in enumerate(makers)
        }
        self.possible_agents = list(self.envs)

    def observation_space(self, agent):
        return self.envs[agent].observation_space

    def action_space(self, agent):
        return self.envs[agent].action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.envs)
        first = {a: env.reset(seed=seed + n) for n, (a, env) in enumerate(self.envs.items())}
        return tuple({agent: pair[part] for agent, pair in first.items()} for part in range(2))

    def step(self, actions):
        steps = {agent: self.envs[agent].step(action) for agent, action in actions.items()}
        self.agents = [agent for agent, step in steps.items() if not (step[2] or step[3])]
        return tuple({agent: step[part] for agent, step in steps.items()} for part in range(5))
