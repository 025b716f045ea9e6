"""PettingZoo envs behind the single-env interface, so that any vector env can host them.

Both kinds of env come to look alike. A step takes the action of the agent on turn, or
`{agent: action}`, and observes a list of events: what each agent learns now about its last
action. Agents go by their position in `possible_agents`; those whose event is not final act next.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from gymnasium import spaces

from rlkit.env.numeric import reader_for
from rlkit.env.rows import Transition, detach
from rlkit.env.state import has_hooks

# (agent, obs, reward since its last action, terminated, truncated, info, global state)
Event = tuple[int, Any, float, bool, bool, Any, Any]


class Events(list[Event]):
    """They are copies already, which spares the host its slow deep copy of an observation."""

    def __deepcopy__(self, memo: object) -> "Events":
        return self


class AgentSpaces(spaces.Tuple):
    """One space for each of `agents`. Its type tells a vector env's users what it hosts."""

    def __init__(
        self,
        agents: Sequence[Hashable],
        parts: Sequence[spaces.Space],
        state_space: spaces.Space | None,
        takes_turns: bool,
    ) -> None:
        super().__init__(parts)
        self.agents = list(agents)
        self.state_space = state_space
        self.takes_turns = takes_turns

    @property
    def are_equal(self) -> bool:
        return all(space == self.spaces[0] for space in self.spaces)


def has_agents(envs: object) -> bool:
    """Whether a vector env is made of PettingZoo envs."""
    return isinstance(getattr(envs, "single_action_space", None), AgentSpaces)


def is_pettingzoo(env: object) -> bool:
    """In PettingZoo, and only there, `action_space` is a method."""
    return not isinstance(env, type) and callable(getattr(env, "action_space", None))


def adapt(env: object) -> Any:
    """`env` as a host needs it."""
    if not is_pettingzoo(env):
        return env
    return _SelfSavingAgentEnv(env) if has_hooks(env) else AgentEnv(env)


class AgentEnv:
    def __init__(self, env: Any) -> None:
        agents = getattr(env, "possible_agents", None)
        if not agents:
            raise TypeError(
                f"{env} has no possible_agents. List there every agent that may ever appear."
            )
        self.env = env
        self.unwrapped = getattr(env, "unwrapped", env)
        state_space = getattr(env, "state_space", None)
        self._takes_turns = hasattr(env, "agent_iter")
        self.observation_space, self.action_space = (
            AgentSpaces(agents, [*map(space_of, agents)], state_space, self._takes_turns)
            for space_of in (env.observation_space, env.action_space)
        )
        self._agents = list(agents)
        self._numbers = {agent: number for number, agent in enumerate(agents)}
        self._readers = [reader_for(space) for space in self.observation_space.spaces]
        self._with_state = False
        self._steps_left: int | None = None

    def reset(
        self,
        seed: int | None = None,
        options: dict[str, Any] | None = None,
        with_state: bool = False,
        horizon: int | None = None,
    ) -> tuple[list[Event], dict[str, Any]]:
        self._with_state, self._steps_left = with_state, horizon
        result = self.env.reset(seed=seed, options=options)
        if self._takes_turns:
            events = self._turns(False)
        elif isinstance(result, tuple) and len(result) == 2:
            events = self._round((), (result[0], {}, {}, {}, result[1]), False)
        else:
            raise TypeError(f"The reset of {self.env} did not return (observations, infos).")
        if _is_over(events):
            raise ValueError(f"{self.env} has no agent that can act after its reset.")
        return Events(events), {}

    def step(self, actions: Any) -> tuple[Any, float, bool, bool, None]:
        if self._steps_left is not None:
            self._steps_left -= 1
        cut = self._steps_left == 0
        if self._takes_turns:
            self.env.step(actions)
            events = self._turns(cut)
        else:
            # The replay of an older checkpoint has pairs in place of a dict.
            named = {self._agents[number]: action for number, action in dict(actions).items()}
            acted = list(named)
            result = self.env.step(named)
            if len(result) != 5:
                raise TypeError(
                    f"The step of {self.env} returned {len(result)} values. PettingZoo's API is "
                    "(observations, rewards, terminations, truncations, infos)."
                )
            events = self._round(acted, result, cut)
        reward = sum([event[2] for event in events], 0.0)
        return Events(events), reward, _is_over(events), False, None

    def _turns(self, cut: bool) -> list[Event]:
        """Run the turns in which finished agents only learn how it ended, up to a real one."""
        env = self.env
        events: list[Event] = []
        # Reading an attribute through PettingZoo's wrappers is slow, and there is always one turn.
        while not events or env.agents:
            agent = env.agent_selection
            obs, reward, terminated, truncated, info = env.last()
            seen = obs, reward, terminated, truncated or cut, info
            events.append(self._event(agent, seen, self._state()))
            if not (terminated or truncated):
                if cut:
                    events += [self._off_turn(other) for other in env.agents if other != agent]
                break
            env.step(None)
            if len(events) > 2 * len(self._agents):
                raise ValueError(
                    f"{agent!r} has finished, but {env} keeps giving it turns. Its step must call "
                    "self._was_dead_step(action) for a finished agent."
                )
        return events

    def _off_turn(self, agent: Hashable) -> Event:
        env = self.env
        reward, terminated = env._cumulative_rewards[agent], env.terminations[agent]
        seen = env.observe(agent), reward, terminated, True, env.infos[agent]
        return self._event(agent, seen, self._state())

    def _round(
        self, acted: Sequence[Hashable], result: Sequence[Mapping[Hashable, Any]], cut: bool
    ) -> list[Event]:
        """The events in what the step of a parallel env has returned."""
        observations, rewards, terminations, truncations, infos = result
        present, infos = set(self.env.agents), infos or {}
        state = self._state()
        events = []
        for agent in dict.fromkeys([*acted, *self.env.agents, *rewards]):
            reward = rewards.get(agent, 0.0)
            terminated, truncated = terminations.get(agent, False), truncations.get(agent, False)
            if agent not in present and not (terminated or truncated):
                if agent in acted:
                    raise ValueError(
                        f"{agent!r} left {self.env}.agents, but was neither terminated nor "
                        "truncated. Set one of them in its last step."
                    )
                terminated = True  # It is paid while away: part of its return, but of no step.
            seen = observations.get(agent), reward, terminated, truncated or cut, infos.get(agent)
            events.append(self._event(agent, seen, state))
        return events

    def _event(self, agent: Hashable, seen: Transition, state: object) -> Event:
        obs, reward, terminated, truncated, info = seen
        if agent not in self._numbers:
            raise ValueError(f"{agent!r} is not among the possible_agents of {self.env}. Add it.")
        try:
            earned = float(reward)
        except (TypeError, ValueError):
            raise TypeError(f"{agent!r} got the reward {reward!r}. Give one number.") from None
        number = self._numbers[agent]
        obs, info = self._readers[number](obs), detach(info) if info else None
        return number, obs, earned, bool(terminated), bool(truncated), info, state

    def _state(self) -> Any:
        return detach(self.env.state(), objects=True) if self._with_state else None

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()


class _SelfSavingAgentEnv(AgentEnv):
    """For an env that has state hooks of its own, and so needs no replay."""

    def state_dict(self) -> dict[str, Any]:
        return {"env": self.env.state_dict(), "episode": (self._with_state, self._steps_left)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.env.load_state_dict(state["env"])
        self._with_state, self._steps_left = state["episode"]


def _is_over(events: list[Event]) -> bool:
    for event in events:  # noqa: SIM110
        if not (event[3] or event[4]):
            return False
    return True
