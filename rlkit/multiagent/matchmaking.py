"""Which policy plays which agent: a dict, a function of agent and episode, or `SelfPlay`."""

import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from rlkit.multiagent.self_play import SelfPlay
from rlkit.multiagent.stats import AgentEpisode
from rlkit.spelling import suggestion

if TYPE_CHECKING:
    from rlkit.multiagent.policy import MultiAgentPolicy

TRIALS = 64
"""How many made-up episodes show what a function maps to."""


class Signature(NamedTuple):
    """What a checkpoint knows of a mapping function. None stands for what is not known."""

    revision: int
    """That of the set when the function was assigned."""
    name: str | None
    seating: int | None
    """A checksum of its answers in the trials, if they repeat."""

    @classmethod
    def of(cls, function: Any, agents: Sequence[Any], revision: int) -> "Signature":
        first, second = (repr([*map(dict.values, _trials(function, agents))]) for _ in range(2))
        name = getattr(function, "__qualname__", type(function).__qualname__)
        return cls(revision, name, zlib.crc32(first.encode()) if first == second else None)

    def seats_like(self, saved: "Signature") -> bool:
        if saved.seating is None or self.seating is None:
            return saved.name in (None, self.name)
        return saved.seating == self.seating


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


def or_default(ids: Iterable[str], agents: Sequence[Any], mapping: Any) -> Any:
    """With no mapping, the only policy plays all agents, or each plays its namesake."""
    if mapping is not None:
        return mapping
    ids = list(ids)
    mapping = {agent: ids[0] if len(ids) == 1 else own_id(agent) for agent in agents}
    if not set(mapping.values()) <= set(ids):
        raise ValueError(
            f"Say which of the policies {ids} plays which of the agents {list(agents)}: "
            "give policy_mapping."
        )
    return mapping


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
    for seating in _trials(mapping, agents):
        for agent, policy_id in seating.items():
            found.setdefault(policy_id, {})[agent] = None
    return {policy_id: list(played) for policy_id, played in found.items()}


def _trials(mapping: Any, agents: Sequence[Any]) -> Iterator[dict[Any, str]]:
    rng = np.random.default_rng(0)
    for trial in range(1 if type(mapping) is dict else TRIALS):
        yield assign(mapping, agents, AgentEpisode(trial, 0, rng=rng))


def plan(
    ids: Iterable[str], agents: Sequence[Any], mapping: Any, eval_mapping: Any
) -> dict[str, list[Any]]:
    """The agents that each policy will play, which tell what spaces to build it for."""
    both = {"eval_policy_mapping": eval_mapping, "policy_mapping": or_default(ids, agents, mapping)}
    played: dict[str, list[Any]] = {}
    for name, each in both.items():
        if each is not None:
            played |= seats(checked(each, agents, name), agents)
    return played


def check_seat(policies: "MultiAgentPolicy", policy_id: str, agent: Any) -> None:
    """The set has that policy, and its spaces are the agent's."""
    if policy_id not in policies:
        raise ValueError(
            f"The mapping gives {agent!r} the policy {policy_id!r}, but there are only "
            f"{list(policies.ids)}. Add it, or change the mapping."
            + suggestion(str(policy_id), policies.ids)
        )
    number = policies.agents.index(agent)
    for name in ("observation_space", "action_space"):
        own, needed = policies.peek(policy_id, name), getattr(policies, name)[number]
        if own is not None and own != needed:
            raise ValueError(
                f"The policy {policy_id!r} cannot play {agent!r}: its {name} is {own}, and the "
                f"agent's is {needed}. Give that agent a policy of its own."
            )
