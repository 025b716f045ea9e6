"""A set of policies by id, with the mapping that seats them and the ids that learn."""

import copy
import os
from collections.abc import Hashable, Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, Self

import torch
from gymnasium import Space
from torch import nn

from rlkit import checkpoint
from rlkit.checkpoint.classes import stored_name
from rlkit.checks import check_count
from rlkit.data.acting import Acting
from rlkit.data.transforms import InputTransforms
from rlkit.env.agents import AgentSpaces
from rlkit.errors import CheckpointError
from rlkit.multiagent import matchmaking
from rlkit.multiagent.buffers import PolicyBuffers
from rlkit.multiagent.building import build, member_seed, read_spec
from rlkit.multiagent.kept_code import KeptCode
from rlkit.multiagent.matchmaking import EVALUATION, SLOTS, TRAINING, PolicyMapping
from rlkit.multiagent.members import Member
from rlkit.multiagent.scripted import RandomPolicy
from rlkit.multiagent.self_play import SelfPlay
from rlkit.multiagent.store import PolicyStore
from rlkit.policy import BasePolicy, Supports
from rlkit.policy.placement import PLACEMENT, available
from rlkit.redaction import hide
from rlkit.seeding import stream
from rlkit.spelling import suggestion

KIND = "multiagent"
"""The algorithm that a set's recipe names."""
ROLES = (*SLOTS, "policies_to_train")
"""Who plays and who learns."""
LOADING_KEYWORDS = ("policies", *ROLES, "max_policies_in_memory")
"""What loading takes beside the members' own slots."""
_FUNCTION = "function"


def _mapping(slot: str, doc: str) -> property:
    def get(policies: "MultiAgentPolicy") -> PolicyMapping | None:
        mapping = policies.matchmaker.mappings[slot]
        # An edit in place would escape the checks and never reach workers.
        return MappingProxyType(mapping) if isinstance(mapping, dict) else mapping

    return property(get, lambda policies, mapping: policies.matchmaker.set(slot, mapping), doc=doc)


class MultiAgentPolicy(nn.Module):
    """The policies of many agents. `policy[id]` is an ordinary policy, which acts and exports.

    Mode, device and checkpoints cover every member. The attribute `lr`, or any other
    hyperparameter, is that of all trained members, and "ID/lr" that of one.

    Args:
        policies: For each id, what `add` takes.
        observation_space: The `single_observation_space` of a vector env of PettingZoo envs.
        action_space: Its `single_action_space`.
        policy_mapping: A dict from agent to id, a function `(agent, episode) -> id`, or
            `SelfPlay`. By default the only policy plays all agents, or each plays its namesake.
        policies_to_train: By default, all that can learn.
        eval_policy_mapping: For evaluation, if it is to differ.
        max_policies_in_memory: The least recently used wait on disk.
        seed: With its id, fixes each policy that is built here.

    Raises:
        TypeError: If the spaces are not those of many agents.
        ValueError: If a mapping leaves an agent without a policy that fits its spaces.
    """

    _version = 2
    _former_bases = ("BasePolicy",)

    def __init__(
        self,
        policies: Mapping[str, object],
        *,
        observation_space: Space,
        action_space: Space,
        policy_mapping: PolicyMapping | None = None,
        policies_to_train: Iterable[str] | None = None,
        eval_policy_mapping: PolicyMapping | None = None,
        max_policies_in_memory: int | None = None,
        seed: int | None = None,
    ) -> None:
        if type(observation_space) is not AgentSpaces or type(action_space) is not AgentSpaces:
            raise TypeError(
                "MultiAgentPolicy needs the single_observation_space and single_action_space of "
                "make_envs(function that makes a PettingZoo env)."
            )
        if not isinstance(policies, Mapping):
            raise TypeError(f"policies must be a dict by id, not {hide(policies)!r:.100}.")
        super().__init__()
        self.observation_space, self.action_space = observation_space, action_space
        self.agents = tuple(action_space.agents)
        self.seed = int(torch.randint(2**31, ())) if seed is None else check_count("seed", seed, 0)
        self.input_transforms = InputTransforms()
        store = PolicyStore(max_policies_in_memory)
        self.matchmaker = matchmaking.Matchmaker(store, observation_space, action_space)
        self._code = KeptCode(self.matchmaker)
        self.roster = store  # Last, as it ends free assignment. Its name is in `state_dict` keys.
        if policies:
            self.fill(policies, policy_mapping, policies_to_train, eval_policy_mapping)
        elif (policy_mapping, policies_to_train, eval_policy_mapping) != (None,) * 3:
            raise ValueError("policies is empty, so there is nothing to map or to train.")

    def fill(
        self,
        specs: Mapping[str, object],
        mapping: PolicyMapping | None,
        trained: Iterable[str] | None,
        eval_mapping: PolicyMapping | None,
    ) -> None:
        """Give an empty set its members, each built for an agent that it plays."""
        agents = matchmaking.first_agents(specs, self.agents, mapping, eval_mapping)
        for name, spec in specs.items():
            self.add(name, spec, agent=None if isinstance(spec, BasePolicy) else agents.get(name))
        self.policy_mapping = matchmaking.or_default(specs, self.agents, mapping)
        self.eval_policy_mapping = eval_mapping
        if trained is not None:
            self.policies_to_train = trained

    # Members

    @property
    def ids(self) -> tuple[str, ...]:
        return tuple(self.roster.serials)

    @property
    def in_memory(self) -> tuple[str, ...]:
        """The ids of the policies that are not on disk, the least recently used first."""
        return tuple(self.roster.recent)

    @property
    def max_policies_in_memory(self) -> int | None:
        return self.roster.limit

    @property
    def revision(self) -> int:
        """Rises whenever more than weights and hyperparameters changes."""
        return self.roster.revision

    def __getitem__(self, policy_id: str) -> BasePolicy:
        self.roster.check_id(policy_id, KeyError)
        member = self.roster.get(policy_id)
        if self.input_transforms.present().learnt:
            member.input_transforms = self.input_transforms
        return member

    def __iter__(self) -> Iterator[str]:
        return iter(self.ids)

    def add(
        self,
        policy_id: str,
        policy: object,
        *,
        agent: Hashable = None,
        train: bool | None = None,
        **hyperparameters: object,
    ) -> BasePolicy:
        """Add a policy, and return it. It plays once the mapping names it.

        Args:
            policy: A policy, an algorithm's name or class, "random", or a function from an
                observation to an action.
            agent: Whose spaces to build it for, where the agents' differ.
            train: By default it is trained if it can learn.

        Raises:
            ValueError: If the id is taken, or the policy is ES or ARS or already a member.
        """
        self.roster.check_new(policy_id)
        if not isinstance(policy, BasePolicy):
            policy = self._build(policy_id, policy, agent, hyperparameters)
        elif hyperparameters or agent is not None:
            given = next(iter(hyperparameters), "agent")
            raise ValueError(f"{given} has no effect on {policy_id!r}, which is already built.")
        if policy.evolves:
            raise ValueError(
                f"{policy_id!r} is a {type(policy).__name__}, which scores whole episodes of "
                "an env of its own. Choose an algorithm that learns from steps."
            )
        member = Member.of(policy)
        self.roster.add(policy_id, member, member.learns if train is None else bool(train))
        if self.action_space.takes_turns and policy.corrects_lag:
            policy.stores_log_prob = True  # An update may come between a move and its outcome.
        return policy

    def remove(self, policy_id: str) -> None:
        """Remove a policy that no mapping names, and its buffer. It finishes its open episodes."""
        self.roster.check_id(policy_id)
        if self.matchmaker.is_mapped(policy_id):
            raise ValueError(
                f"The policy {policy_id!r} cannot be removed while it is mapped to an agent. "
                "First assign a policy_mapping (and eval_policy_mapping) without it."
            )
        self.roster.remove(policy_id)

    def only(self) -> BasePolicy:
        """The one member, for what can take only an ordinary policy."""
        if len(self.ids) != 1:
            raise ValueError(
                f"There are the policies {list(self.ids)}. Choose one: policy[id], or ids=[id] "
                "when reading a saved run."
            )
        return self[self.ids[0]]

    def _build(
        self, policy_id: str, spec: object, agent: Hashable, keywords: Mapping[str, object]
    ) -> BasePolicy:
        cls, own = read_spec(policy_id, spec)
        if agent is None and not (self.observation_space.are_equal and self.action_space.are_equal):
            raise ValueError(
                f"The agents' spaces differ, so it is not clear which {policy_id!r} is for. Map an "
                "agent to it, or pass agent= to `add`."
            )
        if agent is not None and agent not in self.agents:
            raise ValueError(f"There is no agent {agent!r}; there are {list(self.agents)}.")
        number = 0 if agent is None else self.agents.index(agent)
        spaces = {name: each[number] for name, each in self.matchmaker.spaces.items()}
        placement = self.roster.placement if cls.has_actor else {}
        arguments = {**spaces, **placement, **own, **keywords}
        if arguments.get("central_critic") and arguments.get("state_space") is None:
            arguments["state_space"] = self.observation_space.state_space
        return build(cls, arguments, member_seed(self.seed, policy_id))

    # Who plays and who learns

    policy_mapping = _mapping(TRAINING, "Who plays. An env takes a new one with its next episode.")
    eval_policy_mapping = _mapping(EVALUATION, "Who plays in evaluation; None for as in training.")

    @property
    def policies_to_train(self) -> tuple[str, ...]:
        """The ids of the policies that learn. Assign it to freeze some or to thaw them."""
        return self.roster.trained

    @policies_to_train.setter
    def policies_to_train(self, ids: Iterable[str]) -> None:
        if isinstance(ids, str) or not isinstance(ids, Iterable):
            raise TypeError(f"policies_to_train must be a list of ids, not {ids!r}.")
        self.roster.train_only(list(ids))

    # Hyperparameters

    def holders(self, name: str) -> tuple[list[str], str]:
        """The ids of the members that "lr" or "ID/lr" refers to, and the bare name."""
        policy_id, slash, field = name.rpartition("/")
        store = self.roster
        ids = {policy_id} & store.serials.keys() if slash else store.trained
        return [each for each in ids if field in store.members[each].cls.hyperparameters], field

    def __getattr__(self, name: str) -> Any:
        if name == "roster":
            return super().__getattr__(name)
        holders, field = self.holders(name)
        if not holders:
            raise AttributeError(
                f"Neither this set nor a policy that it trains has a setting {name!r}. For a "
                "member's methods, write policy[id], as in policy[id].act(obs)."
            )
        return self.roster.peek(holders[0], field)

    def __setattr__(self, name: str, value: Any) -> None:
        is_built = "roster" in self._modules
        holders, field = self.holders(name) if is_built else ((), name)
        for policy_id in holders:
            self.roster.assign(policy_id, field, value)
        if holders:
            return
        if name == "max_policies_in_memory":
            raise AttributeError(f"{name} is fixed once a set is built. Pass it to rlkit.load.")
        if is_built and not name.startswith("_") and not hasattr(self, name):
            raise AttributeError(
                f"Assigning {name!r} would have no effect. A set takes policy_mapping, "
                "eval_policy_mapping, policies_to_train, and the hyperparameters of the trained "
                f"policies {list(self.policies_to_train)}. Assign any other as policy[id].NAME, "
                "and change the members with `add` and `remove`."
            )
        super().__setattr__(name, value)

    def settings(self) -> dict[str, Any]:
        """The present value of each member's hyperparameters, by "ID/NAME"."""
        store = self.roster
        names = [(each, n) for each in self.ids for n in store.members[each].cls.hyperparameters]
        return {f"{policy_id}/{name}": store.peek(policy_id, name) for policy_id, name in names}

    @property
    def device(self) -> torch.device:
        return next(self.parameters(), torch.empty(0)).device

    @device.setter
    def device(self, device: str | torch.device) -> None:
        self.to(available(device))

    @property
    def capture(self) -> bool:
        return self.roster.placement.get("capture", True)

    @capture.setter
    def capture(self, capture: bool) -> None:
        self.roster.set_capture(capture)

    # What a trainer calls

    @property
    def gradient_steps(self) -> int:
        """Of all policies, while they were members."""
        return self.roster.gradient_steps

    @property
    def supports(self) -> Supports:
        members = self.roster.members.values()
        return Supports(exact_resume=all(member.cls.supports.exact_resume for member in members))

    def make_buffer(self, num_envs: int) -> PolicyBuffers:
        """A buffer for each policy that learns, for a collector of `num_envs` envs."""
        return PolicyBuffers(self.matchmaker, check_count("num_envs", num_envs))

    def update(self, buffer: PolicyBuffers | Mapping[str, Any]) -> dict[str, float]:
        """Update each trained policy that has data in `buffer`. Returns losses by "ID/NAME"."""
        losses = {}
        for policy_id in [each for each in buffer if each in self.roster.trained]:
            if len(buffer[policy_id]):
                try:
                    metrics = self.roster.get(policy_id).update(buffer[policy_id])
                except Exception as error:
                    error.add_note(f"In the update of the policy {policy_id!r}.")
                    raise
                losses.update({f"{policy_id}/{name}": value for name, value in metrics.items()})
        return losses

    def evaluator(self, deterministic: bool = True, seed: int = 0) -> "Evaluators":
        """What to give a collector in place of this set, to watch it without changing it."""
        return Evaluators(self, deterministic, seed)

    def refresh(self) -> None:
        for policy in self.roster.present().values():
            policy.refresh()

    def capture_report(self) -> dict[str, str]:
        """That of each policy in memory, by "ID/STEP"."""
        reports = [(name, each.capture_report()) for name, each in self.roster.present().items()]
        return {f"{name}/{step}": text for name, steps in reports for step, text in steps.items()}

    # Saving

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the set alone, for `rlkit.load_policy`."""
        checkpoint.save(self, path, meta={"kind": "policy", "policy": self.recipe()})

    def recipe(self) -> dict[str, Any]:
        """What `from_recipe` needs, as plain values."""
        self.roster.drop_retired()
        recipes = {name: member.recipe for name, member in self.roster.members.items()}
        slots = [slot for slot in SLOTS if slot in self.matchmaker.signatures]
        for recipe in recipes.values():
            unnamed = recipe["algorithm"] is None and recipe["class"] != RandomPolicy.__name__
            slots += ["policies"] if unnamed else recipe["slots"]
        return {
            "algorithm": KIND,
            "class": stored_name(type(self)),
            "slots": list(dict.fromkeys(slots)),
            "members": recipes,
            "trained": list(self.policies_to_train),
            "agents": list(self.agents),
            "observation_spaces": list(self.observation_space.spaces),
            "action_spaces": list(self.action_space.spaces),
            "state_space": self.observation_space.state_space,
            "takes_turns": self.observation_space.takes_turns,
            "max_in_memory": self.max_policies_in_memory,
            "input_transforms": self.input_transforms.describe(),
        }

    @classmethod
    def from_recipe(
        cls, recipe: Mapping[str, Any], ids: Iterable[str] | None = None, **objects: Any
    ) -> Self:
        """A set to load into, with the saved members that `ids` names.

        `objects` refill slots. The mappings and `policies_to_train` may also replace saved ones.
        """
        try:
            agents, about = recipe["agents"], (recipe["state_space"], recipe["takes_turns"])
            limit = objects.get("max_policies_in_memory", recipe["max_in_memory"])
            observations = AgentSpaces(agents, recipe["observation_spaces"], *about)
            actions = AgentSpaces(agents, recipe["action_spaces"], *about)
            recipes, trained = dict(recipe["members"]), list(recipe["trained"])
            slots = {slot for each in recipes.values() for slot in each["slots"]}
        except (KeyError, AssertionError) as error:
            raise CheckpointError("The checkpoint describes its policies wrongly.") from error
        for name in objects:
            if name not in (known := [*LOADING_KEYWORDS, *PLACEMENT, "algorithm", *slots]):
                hint = suggestion(name, known)
                raise TypeError(f"The saved policies have no slot {name!r}.{hint}")
        if isinstance(ids, str):
            raise TypeError(f"ids must be a list: write [{ids!r}].")
        spaces: dict[str, Any] = {"observation_space": observations, "action_space": actions}
        policies = cls({}, **spaces, max_policies_in_memory=limit, seed=0)
        if "input_transforms" in recipe:
            policies.input_transforms = InputTransforms.from_description(recipe["input_transforms"])
        store, code = policies.roster, policies._code
        wanted = list(dict.fromkeys(recipes if ids is None else ids))
        if recipes and not wanted:
            raise ValueError(f"ids is empty. Name some of {list(recipes)}, or leave it out.")
        store.placement = {name: objects[name] for name in PLACEMENT if name in objects}
        code.given = {**objects, "ids": None if ids is None else wanted}
        for name in wanted:
            if name not in recipes:
                raise ValueError(f"The checkpoint has no policy {name!r}, only {list(recipes)}.")
            store.put(name, code.member(name, recipes[name]))
        store.serials = dict.fromkeys(wanted, 0)
        store.trained = tuple(name for name in trained if name in wanted)
        for name in (name for name in ROLES if name in objects):
            value = objects[name]
            if not (ids is None and name in recipe["slots"] and callable(value)):  # no mere refill
                # The pool of a SelfPlay belongs to one run.
                setattr(policies, name, copy.deepcopy(value) if type(value) is SelfPlay else value)
                code.replaced[name] = getattr(policies, name)
        return policies

    def _save_state(self) -> dict[str, Any]:
        self.roster.drop_retired()
        self._code.keep()
        mappings, signatures = self.matchmaker.mappings, self.matchmaker.signatures
        return self.roster.pack() | {
            **{slot: _FUNCTION if callable(each) else each for slot, each in mappings.items()},
            "signatures": {slot: list(signature) for slot, signature in signatures.items()},
            "agents": list(self.agents),
            "seed": self.seed,
            "training": self.training,
        }

    def _load_state(self, tree: dict[str, Any]) -> None:
        if tree["agents"] != list(self.agents):
            raise CheckpointError(f"its agents were {tree['agents']}, not {list(self.agents)}")
        code, ids = self._code, self._code.given.pop("ids", None)
        # All that can be missing is looked for before anything changes.
        signatures = {slot: matchmaking.Signature(*s) for slot, s in tree["signatures"].items()}
        mappings = code.mappings(tree, signatures, ids)
        wanted = [name for name in tree["members"] if ids is None or name in ids]
        members = {name: code.returning(name, tree) for name in wanted}
        self.matchmaker.mappings = mappings
        self.matchmaker.signatures = {n: s for n, s in signatures.items() if mappings[n]}
        self.seed = tree["seed"]
        self.train(bool(tree["training"]))
        self.roster.unpack(tree, members)
        for name in ROLES:  # it was given for this checkpoint, and not for the next
            code.given.pop(name, None)
            if name in code.replaced:
                setattr(self, name, code.replaced.pop(name))
        code.keep()

    def _migrate(self, state: dict[str, Any], version: int) -> None:
        """Version 1 says of a mapping function only that there was one."""
        functions = [slot for slot in SLOTS if state[slot] == _FUNCTION]
        state["signatures"] = {slot: [state["revision"], None, None] for slot in functions}


class Evaluators:
    """Stands in for a set in a collector: the live weights, its own noise, and no effects."""

    def __init__(self, policies: MultiAgentPolicy, deterministic: bool, seed: int) -> None:
        self.policies, self.deterministic = policies, deterministic
        self.reseed(seed)

    @property
    def input_transforms(self) -> InputTransforms:
        return self.policies.input_transforms

    def reseed(self, seed: int) -> None:
        self.rng = stream(seed, "seating")

    def get(self, policy_id: str) -> Acting:
        store = self.policies.roster
        policy, kept = store.get(policy_id), store.members[policy_id].evaluators
        if self.deterministic not in kept:
            kept[self.deterministic] = policy.evaluator(self.deterministic)
        # Seeded for each use, so that it makes no difference whether it was on disk meanwhile.
        kept[self.deterministic].reseed(int(self.rng.integers(2**31)))
        return kept[self.deterministic]
