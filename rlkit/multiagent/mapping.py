"""Which policy plays which agent: a dict, a function of agent and episode, or `SelfPlay`."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np

from rlkit.multiagent.self_play import SelfPlay
from rlkit.multiagent.stats import AgentEpisode
from rlkit.policy.hyperparameters import suggestion

TRIALS = 64
"""How many made-up episodes show what a function maps to."""


def own_id(agent: Any) -> str:
    """The id of the policy that is named after an agent."""
    return str(agent).replace(".", "_").replace("/", "_")


def have_equal_spaces(*groups: Any) -> bool:
    return all(space == group[0] for group in groups for space in group)


def checked(mapping: Any, agents: Sequence[Any], name: str) -> Any:
    """A mapping in the form that is kept."""
    if isinstance(mapping, Mapping):
        for agent in mapping:
            if agent not in agents:
                hint = suggestion(str(agent), [str(each) for each in agents])
                raise ValueError(f"{name} has {agent!r}, but the agents are {list(agents)}.{hint}")
        if missing := [agent for agent in agents if agent not in mapping]:
            raise ValueError(f"{name} gives no policy for {missing}. Name one for every agent.")
        return dict(mapping)
    if isinstance(mapping, SelfPlay) or (callable(mapping) and not isinstance(mapping, type)):
        return mapping
    raise TypeError(
        f"{name} is {mapping!r:.100}. Give a dict from agent to policy id, a function "
        "(agent, episode) -> id, or SelfPlay()."
    )


def shown(mapping: Any) -> Any:
    """An edit in place would escape the checks and never reach workers, so it is refused."""
    return MappingProxyType(mapping) if type(mapping) is dict else mapping


def assign(mapping: Any, agents: Sequence[Any], episode: AgentEpisode) -> dict[Any, str]:
    if type(mapping) is dict:
        return dict(mapping)
    if isinstance(mapping, SelfPlay):
        return dict(zip(agents, mapping.assign(len(agents), episode.rng), strict=True))
    for agent in agents:
        # Filled as it goes, so that the function can see who has the earlier seats.
        policy_id = mapping(agent, episode)
        if not isinstance(policy_id, str):
            raise TypeError(f"policy_mapping gave {policy_id!r:.100} for {agent!r}. Return an id.")
        episode.policies[agent] = str(policy_id)
    return episode.policies


def seats(mapping: Any, agents: Sequence[Any]) -> dict[str, list[Any]]:
    """The agents that each policy may play. Of a function, those that trials show."""
    if mapping is None:
        return {}
    if isinstance(mapping, SelfPlay):
        return {policy_id: list(agents) for policy_id in (mapping.learner, *mapping.pool)}
    found: dict[str, dict[Any, None]] = {}
    rng = np.random.default_rng(0)
    for trial in range(1 if type(mapping) is dict else TRIALS):
        for agent, policy_id in assign(mapping, agents, AgentEpisode(trial, 0, rng=rng)).items():
            found.setdefault(policy_id, {})[agent] = None
    return {policy_id: list(played) for policy_id, played in found.items()}
