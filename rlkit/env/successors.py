"""Resumes with another number of envs: new envs take over the saved state, but no episode."""

import warnings
from functools import partial
from typing import Any

from rlkit.env.backends.hosted import HostedVectorEnv
from rlkit.env.layers import layers_of, wrapper_chain
from rlkit.env.resuming import kinds
from rlkit.env.resuming.changes import ChangeTracker
from rlkit.env.tensor_ids import is_tensor_vector
from rlkit.env.vector import BaseVectorEnv
from rlkit.errors import InexactResumeWarning
from rlkit.seeding import derive_seed, reseed

_OF_A_SUBCLASS = ("values", "state", "added")


def take_over(
    envs: BaseVectorEnv, snapshot: dict[str, Any], seed: int, renew: bool = False
) -> None:
    """Give env `i` the state of saved env `i`, counting round. All need a reset afterwards.

    Those beyond the saved ones, or all with `renew`, get random streams of their own from `seed`.
    No action is replayed.
    """
    count = envs.env_num
    kept = 0 if renew else min(snapshot["num_envs"], count)
    envs._restore(_for_count(snapshot, count, kept))
    if isinstance(core := layers_of(envs)[-1], HostedVectorEnv):
        for env_id in range(kept, count):
            own = derive_seed(seed, "successor", env_id)
            core.foreach_env(partial(_reseed_generators, own), env_id)
            core._call("seed", [env_id], [(own,)])
    elif renew and is_tensor_vector(core):
        core.seed(derive_seed(seed, "successor"))


def _for_count(tree: dict[str, Any], count: int, kept: int) -> dict[str, Any]:
    if "foreign" in tree or "action_spaces" not in tree:
        return {}  # Another library's vector env keeps its own state, which fits no other.
    resized = {**tree, "num_envs": count}
    resized["action_spaces"] = [*tree["action_spaces"][:kept], *[[]] * (count - kept)]
    if "envs" in tree:
        saved = tree["envs"]
        resized["envs"] = [{**saved[i % len(saved)], "reason": "cut"} for i in range(count)]
    if "inner" in tree:
        resized["inner"] = _for_count(tree["inner"], count, kept)
    if count != tree["num_envs"] and any(map(tree.get, _OF_A_SUBCLASS)):
        resized = {key: part for key, part in resized.items() if key not in _OF_A_SUBCLASS}
        warnings.warn(
            "The resume is inexact: what a vector env or vector wrapper of your own kept may have "
            "a row for each saved env, so it starts afresh, apart from the statistics that the "
            "policy carries.",
            InexactResumeWarning,
            stacklevel=2,
        )
    return resized


def _reseed_generators(seed: int, env: object) -> None:
    """Also those that `reset(seed=...)` leaves alone, which would repeat the saved env's draws."""
    for number, part in enumerate(ChangeTracker(wrapper_chain(env)).objects()):
        if isinstance(kinds.kind_of(part), kinds.Generator):
            reseed(part, derive_seed(seed, "generator", number))
