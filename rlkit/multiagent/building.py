"""A new member of a set, from what the user gave for it."""

import copy
import inspect
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from rlkit.multiagent.matchmaking import have_equal_spaces
from rlkit.multiagent.scripted import RandomPolicy, ScriptedPolicy
from rlkit.policy import BasePolicy, algorithms
from rlkit.policy.global_generators import seeded_globals
from rlkit.redaction import hide
from rlkit.spelling import suggestion

if TYPE_CHECKING:
    from rlkit.multiagent.policy import MultiAgentPolicy


def read_spec(policy_id: str, spec: Any) -> tuple[type[BasePolicy], dict[str, Any]]:
    """The class and keywords that a name, class, function or `(either, keywords)` stands for."""
    if isinstance(spec, tuple) and len(spec) == 2 and isinstance(spec[1], Mapping):
        cls, keywords = read_spec(policy_id, spec[0])
        return cls, {**keywords, **spec[1]}
    if isinstance(spec, str):
        known = {**algorithms(), "random": RandomPolicy}
        spec = spec if spec in known else {n.lower(): n for n in known}.get(spec.lower(), spec)
        if spec not in known:
            raise ValueError(
                f"The policy {policy_id!r} is to be a {spec!r}, but there are only "
                f"{', '.join(sorted(known))}.{suggestion(spec, known)}"
            )
        return known[spec], {}
    if isinstance(spec, type) and issubclass(spec, BasePolicy):
        return spec, {}
    if callable(spec) and not isinstance(spec, type | BasePolicy):
        return ScriptedPolicy, {"function": spec}
    raise TypeError(
        f"The policy {policy_id!r} is {hide(spec)!r:.100}. Give an algorithm's name or class, "
        '(name, hyperparameters), "random", a function from observation to action, or a policy.'
    )


def build(cls: type[BasePolicy], arguments: Mapping[str, Any], seed: int) -> BasePolicy:
    """A new policy. It gets its own copy of any module among the arguments."""
    own = {n: v if n == "function" else copy.deepcopy(v) for n, v in arguments.items()}
    parameters = inspect.signature(cls.__init__).parameters
    if "seed" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        own.setdefault("seed", seed)
    with seeded_globals(seed, "member"):  # for a user's constructor that takes no seed
        return cls(**own)


def build_for(
    policies: "MultiAgentPolicy", policy_id: str, spec: Any, agent: Any, keywords: Mapping[str, Any]
) -> BasePolicy:
    """The policy that `spec` stands for, on the spaces of `agent`, or of any if all are equal."""
    cls, own = read_spec(policy_id, spec)
    agents = policies.agents
    observations: Any = policies.observation_space
    actions: Any = policies.action_space
    if agent is None and not have_equal_spaces(observations, actions):
        raise ValueError(
            f"The agents' spaces differ, so it is not clear which {policy_id!r} is for. Map an "
            "agent to it, or pass agent= to `add`."
        )
    if agent is not None and agent not in agents:
        raise ValueError(f"There is no agent {agent!r}; there are {list(agents)}.")
    number = 0 if agent is None else agents.index(agent)
    arguments = {
        "observation_space": observations[number],
        "action_space": actions[number],
        **(policies.placement if cls.has_actor else {}),
        **own,
        **keywords,
    }
    if arguments.get("central_critic") and arguments.get("state_space") is None:
        arguments["state_space"] = observations.state_space
    return build(cls, arguments, policies.seed_for(policy_id))
