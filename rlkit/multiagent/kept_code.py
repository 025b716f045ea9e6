"""Finds the user's code for a saved set, since a checkpoint holds none."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

from rlkit.checkpoint.classes import stored_name
from rlkit.errors import CheckpointError
from rlkit.multiagent import matchmaking
from rlkit.multiagent.building import read_spec
from rlkit.multiagent.matchmaking import EVALUATION, SLOTS, TRAINING, PolicyMapping, Signature
from rlkit.multiagent.members import Member
from rlkit.multiagent.scripted import RandomPolicy, ScriptedPolicy
from rlkit.multiagent.self_play import SelfPlay
from rlkit.policy import BasePolicy, algorithms
from rlkit.policy.placement import for_this_machine

Key = tuple[str, int | None]
"""A member's id and serial."""


class KeptCode:
    """The code that was `given` on loading, and that of each set that was saved or loaded here.

    So a set can go back to any of its own checkpoints, whatever has been removed since.
    """

    def __init__(self, matchmaker: matchmaking.Matchmaker) -> None:
        self.matchmaker, self.store = matchmaker, matchmaker.store
        self.given: dict[str, Any] = {}
        self.replaced: dict[str, Any] = {}
        """The mappings and trained ids that the next load takes in place of the saved ones."""
        self._functions: dict[tuple[str, Signature], PolicyMapping | None] = {}
        self._builders: dict[Key, tuple[type[BasePolicy], dict[str, Any]]] = {}
        self._policies: weakref.WeakValueDictionary[Key, BasePolicy] = weakref.WeakValueDictionary()

    def keep(self) -> None:
        """Remember the code of the present members and mappings."""
        league = self.matchmaker.mappings[TRAINING]
        for name, member in self.store.members.items():
            key, recipe = (name, self.store.serials.get(name)), member.recipe
            if member.policy is not None:
                self._policies[key] = member.policy
            # Self-play makes ever more snapshots, which all have the code of their learner.
            is_snapshot = isinstance(league, SelfPlay) and name.startswith(f"{league.learner}_v")
            if not is_snapshot and (recipe["slots"] or recipe["algorithm"] is None):
                self._builders[key] = member.cls, member.arguments
        for slot, signature in self.matchmaker.signatures.items():
            self._functions[slot, signature] = self.matchmaker.mappings[slot]

    def mappings(
        self, tree: Mapping[str, Any], signatures: Mapping[str, Signature], ids: list[str] | None
    ) -> dict[str, PolicyMapping | None]:
        """The saved mappings. A subset `ids` of the members has none that it cannot fill."""
        found: dict[str, PolicyMapping | None] = {}
        for slot in SLOTS:
            if slot in self.replaced:
                found[slot] = None
            elif isinstance(saved := tree[slot], str):
                found[slot] = self._function(slot, signatures[slot], needed=ids is None)
            elif isinstance(saved, dict | SelfPlay | None):
                seated = matchmaking.seats(saved, self.matchmaker.agents).keys()
                found[slot] = saved if ids is None or seated <= set(ids) else None
            else:
                raise CheckpointError(f"its {slot} is damaged")
        if found[EVALUATION] is None and tree[EVALUATION] and EVALUATION not in self.replaced:
            if TRAINING in self.replaced:
                raise CheckpointError(
                    f"its {EVALUATION} is a function, or seats a policy that ids leaves out. Give "
                    f"{EVALUATION} too: None evaluates as in training"
                )
            found[TRAINING] = None  # or evaluation would fall back on it
        return found

    def returning(self, policy_id: str, tree: Mapping[str, Any]) -> Member:
        """The member to load into. One that has left the set since comes back with its own code."""
        saved, serial = tree["members"][policy_id], tree["serials"].get(policy_id)
        recipe, store = saved["recipe"], self.store
        if policy_id in store.members and store.serials.get(policy_id) == serial:
            return self.member(policy_id, recipe)
        policy = self._policies.get((policy_id, serial))
        # The user may have taken it for other work, so it returns only if loading changes nothing.
        is_free = all(policy is not each for each in store.children())
        if policy is not None and is_free and Member.of(policy).state() == saved["state"]:
            return Member.of(policy)
        code = self._builders.get((policy_id, serial))
        if code and stored_name(code[0]) == recipe["class"]:
            return Member(code[0], dict(code[1]), dict(recipe))
        return self.member(policy_id, recipe)

    def member(self, policy_id: str, recipe: Mapping[str, Any]) -> Member:
        """The present member, if it is built like the saved one; or else a new one."""
        present, given = self.store.members.get(policy_id), self.given
        if present is not None and _shape(present.recipe) == _shape(recipe):
            return present
        specs = given.get("policies")
        spec = specs.get(policy_id) if isinstance(specs, Mapping) else None
        if isinstance(spec, BasePolicy):
            return Member.of(spec)
        # A snapshot or a clone needs the same code as the policy that it was made from.
        known: list[Any] = [] if spec is None else [read_spec(policy_id, spec)]
        known += [(member.cls, member.arguments) for member in self.store.members.values()]
        known += [(given.get("algorithm"), {}), (algorithms().get(recipe["algorithm"]), {})]
        known += [(RandomPolicy, {}), (ScriptedPolicy, {})]
        fitting = (each for each in known if each[0] and stored_name(each[0]) == recipe["class"])
        cls, code = next(fitting, (None, {}))
        is_script = recipe["class"] == ScriptedPolicy.__name__
        borrowed = {} if is_script else code | given  # Another script's function would not do.
        code = borrowed if spec is None else given | code
        empty = [slot for slot in recipe["slots"] if slot not in code]
        if cls is None or empty:
            is_whole = cls is None or is_script
            mend = f"policies={{{policy_id!r}: ...}}" if is_whole else f"{empty[0]}=..."
            what = recipe["class"] + (f" with its own {' and '.join(empty)}" if empty else "")
            raise CheckpointError(
                f"The policy {policy_id!r} is a {what}, and code is never saved. Pass {mend} again."
            )
        arguments = {**recipe["arguments"], **{slot: code[slot] for slot in recipe["slots"]}}
        placement = self.store.placement if cls.has_actor else {}
        return Member(cls, for_this_machine(arguments) | placement, dict(recipe))

    def _function(self, slot: str, saved: Signature, needed: bool) -> Callable[..., str] | None:
        for function in (self.given.get(slot), self._functions.get((slot, saved))):
            if callable(function):
                return function
        if callable(present := self.matchmaker.mappings[slot]):
            if self.matchmaker.signatures[slot].seats_like(saved):
                return present
            raise CheckpointError(
                f"its {slot} was the function {saved.name!s:.100}, and the present one seats the "
                f"agents differently. Assign that one again, or pass {slot}=... to rlkit.load"
            )
        if needed:
            raise CheckpointError(
                f"its {slot} was a function, and code is never saved. Pass {slot}=... again"
            )
        return None

    def __reduce__(self) -> tuple[object, ...]:
        """A copy of a set, such as a worker's, starts with no past."""
        return type(self), (self.matchmaker,), {"given": self.given}


def _shape(recipe: Mapping[str, Any]) -> tuple[object, ...]:
    """What must agree for one policy to take another's state."""
    cls = algorithms().get(recipe["algorithm"])
    declared = {} if cls is None else cls.hyperparameters
    fixed = {n: v for n, v in recipe["arguments"].items() if n in declared and declared[n].fixed}
    spaces = [recipe["arguments"].get(name) for name in ("observation_space", "action_space")]
    return recipe["class"], sorted(recipe["slots"]), fixed, spaces
