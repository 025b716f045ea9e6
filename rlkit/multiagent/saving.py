"""A set of policies in a checkpoint, where the members themselves are part of the state.

Each member is a checkpoint within the checkpoint, so one that is on disk is saved and loaded
without being built, and any subset can be taken out.
"""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import torch

from rlkit.checkpoint.classes import stored_name
from rlkit.data.transforms import InputTransforms
from rlkit.env.agents import AgentSpaces
from rlkit.errors import CheckpointError
from rlkit.multiagent.building import read_spec
from rlkit.multiagent.matchmaking import Signature, seats
from rlkit.multiagent.members import Member
from rlkit.multiagent.scripted import RandomPolicy, ScriptedPolicy
from rlkit.multiagent.self_play import SelfPlay
from rlkit.policy import BasePolicy, algorithms
from rlkit.spelling import suggestion

if TYPE_CHECKING:
    from rlkit.multiagent.policy import MultiAgentPolicy

KIND = "multiagent"
KEYWORDS = ("policies", "policy_mapping", "eval_policy_mapping", "max_policies_in_memory")
"""What loading takes beside the members' own slots."""
_MAPPINGS = {"policy_mapping": "_mapping", "eval_policy_mapping": "_eval_mapping"}
_PLACEMENT = ("device", "capture")
_OWN_CLASSES = {cls.__name__: cls for cls in (RandomPolicy, ScriptedPolicy)}
_FUNCTION = "function"


def describe(policies: "MultiAgentPolicy") -> dict[str, Any]:
    policies.drop_retired()
    recipes = {name: member.recipe for name, member in policies.roster.members.items()}
    slots = [slot for slot, held in _MAPPINGS.items() if callable(getattr(policies, held))]
    for recipe in recipes.values():
        unnamed = recipe["algorithm"] is None and recipe["class"] != RandomPolicy.__name__
        slots += ["policies"] if unnamed else recipe["slots"]
    return {
        "algorithm": KIND,
        "class": stored_name(type(policies)),
        "slots": list(dict.fromkeys(slots)),
        "members": recipes,
        "trained": list(policies.policies_to_train),
        "agents": list(policies.agents),
        "observation_spaces": list(policies.observation_space.spaces),
        "action_spaces": list(policies.action_space.spaces),  # type: ignore[attr-defined]
        "state_space": policies.observation_space.state_space,
        "takes_turns": policies.observation_space.takes_turns,
        "max_in_memory": policies.max_policies_in_memory,
    }


def rebuild(
    cls: type["MultiAgentPolicy"],
    recipe: Mapping[str, Any],
    ids: Iterable[str] | None = None,
    **objects: Any,
) -> "MultiAgentPolicy":
    """A set to load into, with the saved members that `ids` names."""
    try:
        agents, about = recipe["agents"], (recipe["state_space"], recipe["takes_turns"])
        policies = cls(
            {},
            observation_space=AgentSpaces(agents, recipe["observation_spaces"], *about),
            action_space=AgentSpaces(agents, recipe["action_spaces"], *about),
            max_policies_in_memory=objects.get("max_policies_in_memory", recipe["max_in_memory"]),
            seed=0,
        )
        recipes, trained = dict(recipe["members"]), list(recipe["trained"])
        slots = {slot for each in recipes.values() for slot in each["slots"]}
    except (KeyError, AssertionError) as error:
        raise CheckpointError("The checkpoint's description of its policies is damaged.") from error
    if "input_transforms" in recipe:
        policies.input_transforms = InputTransforms.from_description(recipe["input_transforms"])
    for name in objects:
        if name not in (known := [*KEYWORDS, *_PLACEMENT, "algorithm", *slots]):
            raise TypeError(f"The saved policies have no slot {name!r}.{suggestion(name, known)}")
    for slot in _MAPPINGS:
        if slot in objects and slot not in recipe["slots"]:
            raise ValueError(
                f"Loading takes {slot} only to refill a function, and this run had none. To change "
                f"it, use rlkit.load, and then assign trainer.policy.{slot}."
            )
    if isinstance(ids, str):
        raise TypeError(f"ids must be a list: write [{ids!r}].")
    wanted = list(recipes if ids is None else ids)
    policies.placement = {name: objects[name] for name in _PLACEMENT if name in objects}
    policies._code = {**objects, "ids": None if ids is None else wanted}
    for policy_id in wanted:
        if policy_id not in recipes:
            raise ValueError(f"The checkpoint has no policy {policy_id!r}, only {list(recipes)}.")
        policies.roster.add(policy_id, _member(policies, policy_id, recipes[policy_id]))
        policies.serials[policy_id] = 0
    policies._trained = tuple(policy_id for policy_id in trained if policy_id in wanted)
    return policies


def pack(policies: "MultiAgentPolicy") -> dict[str, Any]:
    policies.drop_retired()
    _keep_code(policies)
    mappings = {slot: getattr(policies, held) for slot, held in _MAPPINGS.items()}
    signatures = {slot: policies._signatures[slot] for slot in mappings if callable(mappings[slot])}
    return {
        "members": {
            name: {"recipe": member.recipe, "state": member.state(), "assigned": member.assigned}
            for name, member in policies.roster.members.items()
        },
        **{slot: _FUNCTION if callable(each) else each for slot, each in mappings.items()},
        "signatures": {slot: list(signature) for slot, signature in signatures.items()},
        "agents": list(policies.agents),
        "serials": policies.serials,
        "trained": list(policies.policies_to_train),
        "revision": policies.revision,
        "past_steps": policies._past_steps,
        "seed": policies.seed,
        "training": policies.training,
    }


def add_signatures(tree: dict[str, Any]) -> None:
    """Version 1 says of a mapping function only that there was one."""
    functions = [slot for slot in _MAPPINGS if tree[slot] == _FUNCTION]
    tree["signatures"] = {slot: [tree["revision"], None, None] for slot in functions}


def unpack(policies: "MultiAgentPolicy", tree: Mapping[str, Any]) -> None:
    if tree["agents"] != list(policies.agents):
        raise CheckpointError(f"its agents were {tree['agents']}, not {list(policies.agents)}")
    roster, ids = policies.roster, policies._code.pop("ids", None)
    saved = {name: each for name, each in tree["members"].items() if ids is None or name in ids}
    # All that can be missing is looked for before anything changes.
    signatures = {slot: Signature(*each) for slot, each in tree["signatures"].items()}
    mappings = {slot: _mapping(policies, slot, tree[slot], signatures, ids) for slot in _MAPPINGS}
    if mappings["eval_policy_mapping"] is None and tree["eval_policy_mapping"] is not None:
        mappings["policy_mapping"] = None  # or evaluation would fall back on it
    members = {
        name: _returning(policies, name, tree["serials"].get(name), each)
        for name, each in saved.items()
    }
    vars(policies).update(
        {held: mappings[slot] for slot, held in _MAPPINGS.items()},
        serials={name: serial for name, serial in tree["serials"].items() if name in members},
        _signatures=signatures,
        _trained=(),  # until the roster has them all
        _past_steps=tree["past_steps"],
        seed=tree["seed"],
        # It never repeats, so that whoever follows the set notices the load too.
        revision=max(policies.revision + 1, tree["revision"]),
    )
    for name in [name for name in roster.members if roster.members[name] is not members.get(name)]:
        roster.drop(name)
    policies.train(bool(tree["training"]))
    for name, member in members.items():
        if name not in roster.members:
            roster.add(name, member)
        member.discard()
        member.stored, member.assigned = saved[name]["state"], dict(saved[name]["assigned"])
        roster.get(name)  # Verifies it, and sends the surplus to disk.
    roster.members = members
    vars(policies)["_trained"] = tuple(name for name in tree["trained"] if name in members)
    for slot in _MAPPINGS:  # it was given for this checkpoint, and not for the next
        policies._code.pop(slot, None)
    _keep_code(policies)


def _keep_code(policies: "MultiAgentPolicy") -> None:
    kept, league = policies._kept, policies._mapping
    for name, member in policies.roster.members.items():
        is_copy = isinstance(league, SelfPlay) and name.startswith(f"{league.learner}_v")
        kept.keep(name, policies.serials.get(name), member, is_copy)
    for slot, held in _MAPPINGS.items():
        if callable(function := getattr(policies, held)):
            kept.mappings[slot, policies._signatures[slot]] = function


def _mapping(
    policies: "MultiAgentPolicy",
    slot: str,
    saved: Any,
    signatures: Mapping[str, Signature],
    ids: list[str] | None,
) -> Any:
    """The saved seating. A subset of the members that cannot fill it has none."""
    if not isinstance(saved, str):
        if not isinstance(saved, dict | SelfPlay | None):
            raise CheckpointError(f"its {slot} is damaged")
        return saved if ids is None or seats(saved, policies.agents).keys() <= set(ids) else None
    signature, present = signatures[slot], getattr(policies, _MAPPINGS[slot])
    for function in (policies._code.get(slot), policies._kept.mappings.get((slot, signature))):
        if callable(function):
            return function
    if callable(present) and policies._signatures[slot].seats_like(signature):
        return present
    if callable(present):
        raise CheckpointError(
            f"its {slot} was the function {signature.name!s:.100}, and the present one seats the "
            f"agents differently. Assign that one again, or pass {slot}=... to rlkit.load"
        )
    if ids is None:
        raise CheckpointError(
            f"its {slot} was a function, and code is never saved. Pass {slot}=... again"
        )
    return None


def _returning(
    policies: "MultiAgentPolicy", policy_id: str, serial: int | None, saved: Mapping[str, Any]
) -> Member:
    """The member to load into. One that has left the set since comes back with its own code."""
    recipe, kept = saved["recipe"], policies._kept
    if policies.knows(policy_id) and policies.serials.get(policy_id) == serial:
        return _member(policies, policy_id, recipe)
    policy = kept.policy(policy_id, serial)
    is_free = policy is not None and all(policy is not each for each in policies.roster.children())
    # The user may have taken it for other work, so it returns only if loading leaves it as it is.
    if policy is not None and is_free and Member.of(policy).state() == saved["state"]:
        return Member.of(policy)
    if (code := kept.code_of(policy_id, serial)) and stored_name(code.cls) == recipe["class"]:
        return Member(code.cls, dict(code.arguments), dict(recipe))
    return _member(policies, policy_id, recipe)


def _member(policies: "MultiAgentPolicy", policy_id: str, recipe: Mapping[str, Any]) -> Member:
    """The present member, if it is built like the saved one; or else a new one."""
    present = policies.roster.members.get(policy_id)
    if present is not None and _shape(present.recipe) == _shape(recipe):
        return present
    objects = policies._code
    specs = objects.get("policies") or {}
    specs = dict(specs) if isinstance(specs, Mapping) else {}
    if isinstance(spec := specs.get(policy_id), BasePolicy):
        return Member.of(spec)
    # A snapshot or a clone needs the same code as the policy that it was made from.
    known: list[Any] = [] if spec is None else [read_spec(policy_id, spec)]
    known += [(member.cls, member.arguments) for member in policies.roster.members.values()]
    known += [(objects.get("algorithm"), {}), (algorithms().get(recipe["algorithm"]), {})]
    known += [(_OWN_CLASSES.get(recipe["class"]), {})]
    fitting = [each for each in known if each[0] and stored_name(each[0]) == recipe["class"]]
    code = {**(fitting[0][1] if fitting else {}), **(objects if spec is None else {})}
    if spec is not None:
        code = {**objects, **code}
    elif recipe["class"] == ScriptedPolicy.__name__:
        code = {}
    empty = [slot for slot in recipe["slots"] if slot not in code]
    if not fitting or empty:
        plain = not fitting or recipe["class"] == ScriptedPolicy.__name__
        mend = f"policies={{{policy_id!r}: ...}}" if plain else f"{empty[0]}=..."
        raise CheckpointError(
            f"The policy {policy_id!r} is a {recipe['class']}"
            + (f" with its own {' and '.join(empty)}" if empty else "")
            + f", and code is never saved. Pass {mend} again."
        )
    cls, arguments = fitting[0][0], dict(recipe["arguments"])
    if str(arguments.get("device")).startswith("cuda") and not torch.cuda.is_available():
        arguments["device"] = "cpu"
    arguments.update({slot: code[slot] for slot in recipe["slots"]})
    return Member(cls, arguments | (policies.placement if cls.has_actor else {}), dict(recipe))


def _shape(recipe: Mapping[str, Any]) -> Any:
    """What must agree for one policy to take another's state."""
    cls = algorithms().get(recipe["algorithm"])
    declared = {} if cls is None else cls.hyperparameters
    fixed = {n: v for n, v in recipe["arguments"].items() if n in declared and declared[n].fixed}
    spaces = [recipe["arguments"].get(name) for name in ("observation_space", "action_space")]
    return recipe["class"], sorted(recipe["slots"]), fixed, spaces
