"""The policy in a checkpoint, without the rest of its run."""

from collections.abc import Mapping
from typing import Any

from rlkit.multiagent import MultiAgentPolicy
from rlkit.multiagent.policy import KIND
from rlkit.policy import BasePolicy
from rlkit.policy.recipe import rebuild
from rlkit.trainer.finding import Found, Saved, find
from rlkit.trainer.old_inputs import transforms_of_old_run


def load_policy(saved: Saved, **objects: object) -> BasePolicy | MultiAgentPolicy:
    """The policy of a run, or one that was saved alone. No env is needed.

    Keywords refill its slots, such as `encoder` or `algorithm`, and may set `device` and `capture`.
    A set of policies takes `ids` and new mappings, and errors are raised, as in `load`.
    """
    found = find(saved)
    meta, policy = found.meta(), rebuild_policy(found, objects)
    found.checkpoint.restore(policy, at=found.policy_path)
    if meta["kind"] == "trainer" and "input_transforms" not in meta["policy"]:
        policy.input_transforms = transforms_of_old_run(found)
    return policy


def rebuild_policy(found: Found, objects: Mapping[str, Any]) -> BasePolicy | MultiAgentPolicy:
    """A policy like the saved one, into which that can be restored."""
    if (saved := found.meta()["policy"]).get("algorithm") == KIND:
        return MultiAgentPolicy.from_recipe(saved, **objects)
    return rebuild(saved, found.checkpoint.attributes(found.policy_path), **objects)


def policy_slots(meta: Mapping[str, Any]) -> list[str]:
    """The names under which the policy of a checkpoint needs the user's code back."""
    unregistered = ["algorithm"] if meta["policy"].get("algorithm") is None else []
    return [*unregistered, *meta["policy"].get("slots", ())]
