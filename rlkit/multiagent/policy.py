"""A set of policies by id, with the mapping that seats them and the ids that learn."""

import weakref
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from rlkit.checks import check_count
from rlkit.env.agents import AgentSpaces
from rlkit.multiagent import matchmaking as mappings
from rlkit.multiagent import saving
from rlkit.multiagent.buffers import PolicyBuffers
from rlkit.multiagent.building import build_for
from rlkit.multiagent.evaluators import Evaluators
from rlkit.multiagent.kept_code import KeptCode
from rlkit.multiagent.members import Member
from rlkit.multiagent.self_play import SelfPlay
from rlkit.multiagent.store import Roster
from rlkit.policy import BasePolicy, Supports
from rlkit.redaction import hide
from rlkit.spelling import suggestion


class MultiAgentPolicy(BasePolicy):
    """`policy[id]` is an ordinary policy. Mode, device and checkpoints cover every member.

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
    """

    _version = 2

    def __init__(
        self,
        policies: Mapping[str, Any],
        *,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        policy_mapping: Any = None,
        policies_to_train: Iterable[str] | None = None,
        eval_policy_mapping: Any = None,
        max_policies_in_memory: int | None = None,
        seed: int | None = None,
    ) -> None:
        if not isinstance(observation_space, AgentSpaces) or not isinstance(
            action_space, AgentSpaces
        ):
            raise TypeError(
                "MultiAgentPolicy needs the single_observation_space and single_action_space of "
                "make_envs(function that makes a PettingZoo env)."
            )
        if not isinstance(policies, Mapping):
            raise TypeError(f"policies must be a dict by id, not {hide(policies)!r:.100}.")
        super().__init__(action_space, observation_space, action_bound_method=None, seed=seed)
        limit = max_policies_in_memory
        self.roster = Roster(
            None if limit is None else check_count("max_policies_in_memory", limit)
        )
        self.agents = tuple(action_space.agents)
        self.revision = 0
        """Changes whenever more than weights and hyperparameters does."""
        self.serials: dict[str, int] = {}
        """Tells each present policy from earlier ones of the same id."""
        self.placement: dict[str, Any] = {}
        """`device` and `capture` for the policies that are built here."""
        self._arguments: dict[str, Any] = {}
        self._trained: tuple[str, ...] = ()
        self._mapping = self._eval_mapping = None
        self._past_steps = 0
        self._collectors: weakref.WeakSet[Any] = weakref.WeakSet()
        self._signatures: dict[str, mappings.Signature] = {}
        self._kept = KeptCode()
        self._code: dict[str, Any] = {}
        if policies:
            self.fill(policies, policy_mapping, policies_to_train, eval_policy_mapping)
        elif (policy_mapping, policies_to_train, eval_policy_mapping) != (None,) * 3:
            raise ValueError("policies is empty, so there is nothing to map or to train.")

    def fill(self, specs: Mapping[str, Any], mapping: Any, trained: Any, eval_mapping: Any) -> None:
        played = mappings.plan(specs, self.agents, mapping, eval_mapping)
        for policy_id, spec in specs.items():
            agent = None if isinstance(spec, BasePolicy) else played.get(policy_id, [None])[0]
            self.add(policy_id, spec, agent=agent)
        self.policy_mapping = mappings.or_default(specs, self.agents, mapping)
        self.eval_policy_mapping = eval_mapping
        if trained is not None:
            self.policies_to_train = trained

    # Members

    @property
    def ids(self) -> tuple[str, ...]:
        return tuple(self.serials)

    @property
    def in_memory(self) -> tuple[str, ...]:
        """The ids of the policies that are not on disk, the least recently used first."""
        return tuple(self.roster.recent)

    @property
    def max_policies_in_memory(self) -> int | None:
        return self.roster.limit

    def __getitem__(self, policy_id: str) -> BasePolicy:
        self.check_id(policy_id, KeyError)
        member = self.roster.get(policy_id)
        if self.input_transforms.present().learnt:
            member.input_transforms = self.input_transforms
        return member

    def __contains__(self, policy_id: object) -> bool:
        return policy_id in self.serials

    def __iter__(self) -> Iterator[str]:
        return iter(self.ids)

    def add(
        self,
        policy_id: str,
        policy: Any,
        *,
        agent: Any = None,
        train: bool | None = None,
        **hyperparameters: Any,
    ) -> BasePolicy:
        """Add a policy, and return it. It plays once the mapping names it.

        Args:
            policy: A policy, an algorithm's name or class, "random", or a function from an
                observation to an action.
            agent: Whose spaces to build it for, where the agents' differ.
            train: By default it is trained if it can learn.
        """
        self._check_new(policy_id)
        if not isinstance(policy, BasePolicy):
            policy = build_for(self, policy_id, policy, agent, hyperparameters)
        elif hyperparameters or agent is not None:
            given = next(iter(hyperparameters), "agent")
            raise ValueError(f"{given} has no effect on {policy_id!r}, which is already built.")
        elif isinstance(policy, MultiAgentPolicy) or any(
            policy is m for m in self.roster.children()
        ):
            raise ValueError(
                f"{policy_id!r} must be a policy of its own. Add a copy.deepcopy of one, or map "
                "several agents to one id."
            )
        if policy.evolves:
            raise ValueError(
                f"{policy_id!r} is a {type(policy).__name__}, which scores whole episodes of "
                "an env of its own. Choose an algorithm that learns from steps."
            )
        member = Member.of(policy)
        if train:
            member.check_learns(policy_id)
        if self.observation_space.takes_turns and policy.corrects_lag:
            # An update may come between a move and its outcome.
            policy.stores_log_prob = True
        self.roster.add(policy_id, member)
        self.revision += 1
        self.serials[policy_id] = self.revision
        if member.learns if train is None else train:
            self._trained += (policy_id,)
        self._past_steps -= policy.gradient_steps
        return policy

    def remove(self, policy_id: str) -> None:
        """Remove a policy and its buffer. It still finishes the episodes that it is playing."""
        self.check_id(policy_id)
        if self.is_mapped(policy_id):
            raise ValueError(
                f"The policy {policy_id!r} cannot be removed while it is mapped to an agent. "
                "First assign a policy_mapping (and eval_policy_mapping) without it."
            )
        self._past_steps += self.peek(policy_id, "gradient_steps")
        self._trained = tuple(other for other in self._trained if other != policy_id)
        del self.serials[policy_id]
        self.revision += 1
        self.drop_retired()

    def drop_retired(self) -> None:
        """Let go of the removed policies whose last episodes have ended."""
        if len(self.roster.members) > len(self.serials):
            playing = {name for collector in self._collectors for name in collector.playing()}
            for policy_id in self.roster.members.keys() - self.serials.keys() - playing:
                self.roster.drop(policy_id)

    def knows(self, policy_id: str) -> bool:
        """Whether it is a member, or was removed and still has episodes to finish."""
        return policy_id in self.roster.members

    def peek(self, policy_id: str, name: str, default: Any = None) -> Any:
        return self.roster.peek(policy_id, name, default)

    def check_id(self, policy_id: Any, kind: type[Exception] = ValueError) -> None:
        if not isinstance(policy_id, str) or policy_id not in self.serials:
            hint = suggestion(str(policy_id), self.ids)
            raise kind(f"There is no policy {policy_id!r}; there are {list(self.ids)}.{hint}")

    def seed_for(self, policy_id: str) -> int:
        entropy = [self.seed, zlib.crc32(policy_id.encode())]
        return int(np.random.SeedSequence(entropy).generate_state(1)[0]) >> 1

    def _check_new(self, policy_id: Any) -> None:
        if not isinstance(policy_id, str) or not policy_id or set(policy_id) & set("./"):
            raise ValueError(f"A policy's id is a string with no '.' or '/', not {policy_id!r}.")
        if policy_id in self.serials:
            raise ValueError(f"There is already a policy {policy_id!r}. Choose another id.")
        self.drop_retired()
        if self.knows(policy_id):
            raise ValueError(
                f"The removed policy {policy_id!r} is still finishing its episodes. Choose another "
                "id, or call collector.reset_env() first."
            )

    # Who plays and who learns

    @property
    def policy_mapping(self) -> Any:
        """Assign it to change who plays, from each env's next episode on."""
        return mappings.shown(self._mapping)

    @policy_mapping.setter
    def policy_mapping(self, mapping: Any) -> None:
        self._mapping = self._checked(mapping, "policy_mapping")

    @property
    def eval_policy_mapping(self) -> Any:
        """Who plays in evaluation; None for the same as in training."""
        return mappings.shown(self._eval_mapping)

    @eval_policy_mapping.setter
    def eval_policy_mapping(self, mapping: Any) -> None:
        if isinstance(mapping, SelfPlay):
            raise ValueError(
                "A SelfPlay for evaluation would never get snapshots. Leave eval_policy_mapping "
                "out to evaluate against the pool of the training mapping."
            )
        self.revision += 1
        name = "eval_policy_mapping"
        self._eval_mapping = None if mapping is None else self._checked(mapping, name)

    @property
    def policies_to_train(self) -> tuple[str, ...]:
        """The ids of the policies that learn. Assign it to freeze some or to thaw them."""
        return self._trained

    @policies_to_train.setter
    def policies_to_train(self, ids: Iterable[str]) -> None:
        if isinstance(ids, str) or not isinstance(ids, Iterable):
            raise TypeError(f"policies_to_train must be a list of ids, not {ids!r}.")
        wanted = list(ids)
        for policy_id in wanted:
            self.check_id(policy_id)
            self.roster.members[policy_id].check_learns(policy_id)
        self._trained = tuple(policy_id for policy_id in self.serials if policy_id in wanted)
        self.revision += 1

    def seats(self) -> dict[str, list[Any]]:
        return mappings.seats(self._mapping, self.agents)

    def is_mapped(self, policy_id: str) -> bool:
        both = self._mapping, self._eval_mapping
        return any(policy_id in mappings.seats(mapping, self.agents) for mapping in both)

    def _checked(self, mapping: Any, name: str) -> Any:
        mapping = mappings.checked(mapping, self.agents, name)
        for policy_id, agents in mappings.seats(mapping, self.agents).items():
            for agent in agents:
                mappings.check_seat(self, policy_id, agent)
        self.revision += 1
        if callable(mapping):
            self._signatures[name] = mappings.Signature.of(mapping, self.agents, self.revision)
        return mapping

    # Hyperparameters: "lr" is that of every trained policy, and "ID/lr" that of one

    def holders(self, name: str) -> tuple[list[str], str]:
        roster = vars(self).get("_modules", {}).get("roster")
        if roster is None or "_trained" not in vars(self):
            return [], name
        policy_id, slash, field = name.rpartition("/")
        ids = [policy_id] if slash and policy_id in self.serials else () if slash else self._trained
        return [each for each in ids if field in roster.members[each].cls.hyperparameters], field

    def __getattr__(self, name: str) -> Any:
        if name in vars(self).get("_modules", ()):
            return self._modules[name]
        holders, field = self.holders(name)
        if not holders:
            raise AttributeError(f"Neither this set nor a policy that it trains has {name!r}.")
        return self.peek(holders[0], field)

    def __setattr__(self, name: str, value: Any) -> None:
        holders, field = self.holders(name)
        for policy_id in holders:
            self.roster.assign(policy_id, field, value)
        if not holders:
            if "_code" in vars(self):  # which `__init__` sets last
                self._check_assignable(name)
            super().__setattr__(name, value)
        if name == "capture" and "roster" in self._modules:
            self.placement["capture"] = value
            self.roster.set_capture(value)

    def _check_assignable(self, name: str) -> None:
        """A new attribute would be neither read nor saved."""
        if name == "max_policies_in_memory":
            raise AttributeError(f"{name} is fixed once a set is built. Pass it to rlkit.load.")
        if not name.startswith("_") and not hasattr(self, name):
            raise AttributeError(
                f"Assigning {name!r} would have no effect. A set takes policy_mapping, "
                "eval_policy_mapping, policies_to_train, and the hyperparameters of the trained "
                f"policies {list(self._trained)}. Assign any other as policy[id].NAME, and change "
                "the members with `add` and `remove`."
            )

    def settings(self) -> dict[str, Any]:
        return {
            f"{policy_id}/{name}": self.peek(policy_id, name)
            for policy_id in self.serials
            for name in self.roster.members[policy_id].cls.hyperparameters
        }

    # What a trainer calls

    @property
    def gradient_steps(self) -> int:
        """Of all policies, while they were members."""
        return self._past_steps + sum(self.peek(name, "gradient_steps") for name in self.serials)

    @gradient_steps.setter
    def gradient_steps(self, value: int) -> None:
        self._past_steps = value

    @property
    def supports(self) -> Supports:  # type: ignore[override]
        members = self.roster.members.values() if "roster" in self._modules else ()
        return Supports(exact_resume=all(member.cls.supports.exact_resume for member in members))

    def make_buffer(self, num_envs: int) -> PolicyBuffers:
        return PolicyBuffers(self, check_count("num_envs", num_envs))

    def update(self, buffer: Any) -> dict[str, float]:
        """Update each trained policy that has data in `buffer`, a set of buffers by id."""
        losses = {}
        for policy_id in [each for each in buffer if each in self._trained]:
            if len(buffer[policy_id]):
                try:
                    metrics = self.roster.get(policy_id).update(buffer[policy_id])
                except Exception as error:
                    error.add_note(f"In the update of the policy {policy_id!r}.")
                    raise
                losses.update({f"{policy_id}/{name}": value for name, value in metrics.items()})
        return losses

    def evaluator(self, deterministic: bool = True, seed: int = 0) -> Any:
        return Evaluators(self, deterministic, seed)

    def only(self) -> BasePolicy:
        """The one member, for what can take only an ordinary policy."""
        if len(self.serials) != 1:
            raise ValueError(
                f"There are the policies {list(self.ids)}. Choose one: policy[id], or ids=[id] "
                "when reading a saved run."
            )
        return self[self.ids[0]]

    def act(self, *arguments: Any, **keywords: Any) -> Any:
        raise TypeError(f"Ask one of the policies, as in policy[{self.ids[0]!r}].act(obs).")

    forward = decide = act

    def refresh(self) -> None:
        for policy in self.roster.present().values():
            policy.refresh()

    def capture_report(self) -> dict[str, str]:
        return {
            f"{policy_id}/{step}": report
            for policy_id, policy in self.roster.present().items()
            for step, report in policy.capture_report().items()
        }

    def recipe(self) -> dict[str, Any]:
        return {**saving.describe(self), "input_transforms": self.input_transforms.describe()}

    def _save_state(self) -> dict[str, Any]:
        return saving.pack(self)

    def _load_state(self, tree: dict[str, Any]) -> None:
        saving.unpack(self, tree)

    def _migrate(self, state: dict[str, Any], version: int) -> None:
        saving.add_signatures(state)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_collectors": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, "_collectors": weakref.WeakSet()})
