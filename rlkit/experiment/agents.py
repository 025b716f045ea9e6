"""The policies of a run with many agents, from the keywords of `rlkit.train` or a checkpoint."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

from rlkit.experiment.config import OPTIONS, RunConfig
from rlkit.experiment.keywords import split_schedules
from rlkit.experiment.preset import preset, registered_name, variants
from rlkit.multiagent import MultiAgentPolicy, SelfPlay
from rlkit.multiagent.building import read_spec
from rlkit.multiagent.matchmaking import first_agents, own_id
from rlkit.multiagent.policy import LOADING_KEYWORDS
from rlkit.offline import Dataset
from rlkit.offline.source import fitted
from rlkit.policy import BasePolicy, algorithms
from rlkit.policy.placement import PLACEMENT
from rlkit.redaction import hide

KEYWORDS = LOADING_KEYWORDS
SHARED = "shared"
_OF_THE_SET = ("seed", *PLACEMENT)


def make_policies(
    cls: type[BasePolicy],
    values: dict[str, Any],
    given: dict[str, Any],
    spaces: tuple[Any, Any],
    switches: dict[str, bool],
) -> tuple[MultiAgentPolicy, dict[str, Any]]:
    """The set, and its schedules under the names "ID/NAME".

    `values` are the run's hyperparameters, which hold for the policies of its algorithm `cls`.
    Those of another algorithm start from their own preset, with the `[if.NAME]` of `switches`.
    """
    for name in ("preprocess_fn", "soft_horizon", "whole_episodes"):
        if given.get(name):
            raise ValueError(f"{name} is for envs with one agent. Leave it out, or wrap the env.")
    observations, actions = spaces
    most = given.get("max_policies_in_memory")
    options = {"seed": values["seed"], "max_policies_in_memory": most}
    policies = MultiAgentPolicy({}, observation_space=observations, action_space=actions, **options)
    policies.roster.placement = {name: values[name] for name in PLACEMENT if name in values}
    # Its pool belongs to one run, and the user may start another with the same object.
    mapping, eval_mapping = (
        copy.deepcopy(each) if isinstance(each, SelfPlay) else each
        for each in (given.get("policy_mapping"), given.get("eval_policy_mapping"))
    )
    if not (specs := _specs(given.get("policies"), cls, mapping)):
        are_alike = observations.are_equal and actions.are_equal
        specs = dict.fromkeys([SHARED] if are_alike else map(own_id, actions.agents), cls)
    agents = first_agents(specs, policies.agents, mapping, eval_mapping)
    own = {name: value for name, value in values.items() if name not in _OF_THE_SET}
    schedules: dict[str, Any] = {}
    uses_own = False
    for policy_id, spec in specs.items():
        if isinstance(spec, BasePolicy):
            continue
        name = registered_name(spec[0] if isinstance(spec, tuple) and spec else spec)
        if is_variant := isinstance(name, str) and name in variants():
            algorithm = variants()[name]["algorithm"]
            spec = (algorithm, *spec[1:]) if isinstance(spec, tuple) else algorithm
        member, chosen = read_spec(policy_id, spec)
        is_own = member is cls and not is_variant
        uses_own |= is_own
        called = name if type(name) is str else None
        defaults = own if is_own else preset(member, None, switches, called)
        keywords = {n: v for n, v in defaults.items() if n not in OPTIONS} | dict(chosen)
        agent = actions.agents.index(agents.get(policy_id, actions.agents[0]))
        kept = {*chosen, *(given if is_own else ())}
        first, curves = split_schedules(member, keywords, kept, observations[agent], actions[agent])
        specs[policy_id] = member, first
        schedules |= {f"{policy_id}/{key}": each for key, each in curves.items()}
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


def check_mapped(subset: object) -> None:
    if isinstance(subset, MultiAgentPolicy) and subset.policy_mapping is None:
        raise ValueError(
            "A saved mapping is a function, or seats a policy that ids leaves out. Say which of "
            f"{list(subset.ids)} plays which of {list(subset.agents)}: give policy_mapping, and "
            "eval_policy_mapping if the run had one."
        )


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


def _specs(policies: object, cls: type[BasePolicy], mapping: object) -> dict[str, Any]:
    """What each policy is to be, by id. Empty if neither keyword names any."""
    if isinstance(policies, Mapping) and policies:
        return {name: cls if spec is None else spec for name, spec in policies.items()}
    if isinstance(policies, list | tuple) and policies:
        return _all_of(cls, policies)
    if policies is not None:
        shown = f"{hide(policies)!r:.100}"
        raise TypeError(f"policies must be a list of ids or a dict by id, not {shown}.")
    if isinstance(mapping, Mapping):
        return _all_of(cls, mapping.values())
    if isinstance(mapping, SelfPlay):
        return {mapping.learner: cls}
    if mapping is not None:
        raise ValueError("policy_mapping is a function, so list the ids that it gives: policies=.")
    return {}


def _all_of(cls: type[BasePolicy], ids: Iterable[str]) -> dict[str, Any]:
    specs = dict.fromkeys(ids, cls)
    for name, other in {**algorithms(), "random": None}.items():
        if name in specs and other is not cls:
            raise ValueError(
                f"{name!r} is only an id here, so that policy would be a {cls.__name__}. Say what "
                f"each policy is, as in policies={{{name!r}: {name!r}, ...}}, or choose another id."
            )
    return specs
