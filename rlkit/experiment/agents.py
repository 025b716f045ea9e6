"""The policies of a run with many agents, from the keywords of `rlkit.train` or a checkpoint."""

import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from rlkit.env.agents import AgentSpaces
from rlkit.experiment.config import OPTIONS, RunConfig
from rlkit.experiment.preset import preset, registered_name, variants
from rlkit.multiagent import MultiAgentPolicy, SelfPlay
from rlkit.multiagent.building import read_spec
from rlkit.multiagent.matchmaking import PolicyMapping, first_agents, own_id
from rlkit.multiagent.policy import KIND, LOADING_KEYWORDS, PLACEMENT
from rlkit.offline import Dataset
from rlkit.offline.source import fitted
from rlkit.policy import BasePolicy, algorithms
from rlkit.policy.hyperparameters import without_effect
from rlkit.redaction import hide
from rlkit.trainer.schedules import as_schedule, first_value

KEYWORDS = (*LOADING_KEYWORDS, "policies_to_train")
SHARED = "shared"
_OF_THE_SET = ("seed", *PLACEMENT)


def make_policies(
    cls: type[BasePolicy],
    values: Mapping[str, Any],
    given: Mapping[str, Any],
    spaces: tuple[Any, Any],
    seed: int,
    is_schedule: Callable[[type[BasePolicy], str, Any], bool],
) -> tuple[MultiAgentPolicy, dict[str, Any]]:
    """The set, and its schedules under the names "ID/NAME".

    `values` are the run's hyperparameters, which hold for the policies of its algorithm `cls`.
    Those of another algorithm start from their own preset.
    """
    for name in ("preprocess_fn", "soft_horizon", "whole_episodes"):
        if given.get(name):
            raise ValueError(f"{name} is for envs with one agent. Leave it out, or wrap the env.")
    observations, actions = spaces
    policies = MultiAgentPolicy(
        {},
        observation_space=observations,
        action_space=actions,
        max_policies_in_memory=given.get("max_policies_in_memory"),
        seed=seed,
    )
    policies.roster.placement = {name: values[name] for name in PLACEMENT if name in values}
    # Its pool belongs to one run, and the user may start another with the same object.
    mapping, eval_mapping = (
        copy.deepcopy(each) if isinstance(each, SelfPlay) else each
        for each in (given.get("policy_mapping"), given.get("eval_policy_mapping"))
    )
    specs = _specs(given.get("policies"), cls, mapping, observations, actions)
    agents = first_agents(specs, policies.agents, mapping, eval_mapping)
    own = {name: value for name, value in values.items() if name not in _OF_THE_SET}
    schedules, uses_own = {}, False
    for policy_id, spec in specs.items():
        if isinstance(spec, BasePolicy):
            continue
        name = registered_name(spec[0] if isinstance(spec, tuple) and spec else spec)
        if isinstance(name, str) and name in variants():
            algorithm = variants()[name]["algorithm"]
            spec = (algorithm, *spec[1:]) if isinstance(spec, tuple) else algorithm
        member, chosen = read_spec(policy_id, spec)
        is_own = member is cls and not (isinstance(name, str) and name in variants())
        uses_own |= is_own
        keywords = {**(own if is_own else _defaults(member, name)), **chosen}
        agent = actions.agents.index(agents.get(policy_id, actions.agents[0]))
        for idle in without_effect(member, keywords, actions[agent], observations[agent]):
            if idle not in chosen and not (is_own and idle in given):
                del keywords[idle]
        for key, value in keywords.items():
            if is_schedule(member, key, value):
                schedule = schedules[f"{policy_id}/{key}"] = as_schedule(key, value)
                keywords[key] = first_value(key, schedule)
        specs[policy_id] = member, keywords
    if not uses_own and (unused := [name for name in own if name in given]):
        raise ValueError(
            f"{unused[0]} has no effect: none of `policies` is to be built as a {cls.__name__}. "
            "Give it to a policy, as in policies={id: (algorithm, {name: value})}."
        )
    policies.fill(specs, mapping, given.get("policies_to_train"), eval_mapping)
    return policies, schedules


def check_single(given: Mapping[str, object]) -> None:
    for name in KEYWORDS:
        if given.get(name) is not None:
            raise ValueError(f"{name} has no effect: the env is not a PettingZoo env.")


def read_datasets(
    policies: MultiAgentPolicy, config: RunConfig, saved: Mapping[str, Any] | None
) -> dict[str, Dataset]:
    """The keyword `dataset` by id. `saved` describes the datasets of a run that is resumed."""
    given: Any = config.dataset
    if not isinstance(given, dict):
        ids = list(policies.policies_to_train if saved is None else saved["policies"])
        if saved is None and len(ids) != 1:
            raise ValueError(
                f"There is one dataset, and {ids} are trained. Say which policy each dataset is "
                "for: dataset={id: ...}."
            )
        given = dict.fromkeys(ids, given)
    elif saved is not None and "dataset" not in config.given:  # Some may have been removed.
        given = {name: given[name] for name in saved["policies"]}
    read = {}
    for name, source in given.items():
        policies.roster.check_id(name)
        policies.roster.members[name].check_learns(name)
        spaces = policies[name].observation_space, policies[name].action_space
        read[name] = fitted(source, *spaces, config.scaled_actions, config.encoding)
    return read


def is_saved_set(meta: Mapping[str, Any]) -> bool:
    return meta["policy"].get("algorithm") == KIND


def rebuild(meta: Mapping[str, Any], **objects: Any) -> MultiAgentPolicy:
    return MultiAgentPolicy.from_recipe(meta["policy"], **objects)


def by_policy(
    policies: MultiAgentPolicy, changes: Mapping[str, Any], scheduled: Iterable[str]
) -> dict[str, Any]:
    """Changes on loading, with each bare name spelled out for the policies that it means."""
    spelled = {}
    for name, value in changes.items():
        holders, field = policies.holders(name)
        names = [f"{policy_id}/{field}" for policy_id in holders]
        names += [each for each in scheduled if each.partition("/")[2] == name]
        if not names:
            raise TypeError(f"Neither a run nor a policy that it trains has a setting {name!r}.")
        spelled.update(dict.fromkeys(names, value))
    return spelled


def _specs(
    policies: object,
    cls: type[BasePolicy],
    mapping: PolicyMapping | None,
    observations: AgentSpaces,
    actions: AgentSpaces,
) -> dict[str, Any]:
    if isinstance(policies, Mapping) and policies:
        return {name: cls if spec is None else spec for name, spec in policies.items()}
    if isinstance(policies, list | tuple) and policies:
        return _all_of(cls, policies)
    if policies is not None:
        raise TypeError(
            f"policies must be a list of ids or a dict by id, not {hide(policies)!r:.100}."
        )
    if isinstance(mapping, Mapping):
        return _all_of(cls, mapping.values())
    if isinstance(mapping, SelfPlay):
        return {mapping.learner: cls}
    if mapping is not None:
        raise ValueError("policy_mapping is a function, so list the ids that it gives: policies=.")
    if observations.are_equal and actions.are_equal:
        return {SHARED: cls}
    return {own_id(agent): cls for agent in actions.agents}


def _all_of(cls: type[BasePolicy], ids: Iterable[str]) -> dict[str, Any]:
    specs = dict.fromkeys(ids, cls)
    for name, other in {**algorithms(), "random": None}.items():
        if name in specs and other is not cls:
            raise ValueError(
                f"{name!r} is only an id here, so that policy would be a {cls.__name__}. Say what "
                f"each policy is, as in policies={{{name!r}: {name!r}, ...}}, or choose another id."
            )
    return specs


def _defaults(cls: type[BasePolicy], called: object) -> dict[str, Any]:
    values = preset(cls, None, {}, called if isinstance(called, str) else None)
    return {name: value for name, value in values.items() if name not in OPTIONS}
