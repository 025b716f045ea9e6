"""The ids of Gymnasium's Atari games, and of those games as "atari:" preprocesses them."""

import re
from typing import TypeGuard

import gymnasium
from gymnasium.envs.registration import EnvSpec

from rlkit.extras import require
from rlkit.spelling import suggestion

PREFIX = "atari:"
OTHER_OBSERVATIONS = ("obs_type", "sound_obs", "continuous")
"""The emulator's keywords that ask for another env than the preprocessing is for."""
_ONLY_ALES = re.compile(r"(ale_py:)?(ALE/.+|\w+NoFrameskip(-v\d+)?)|ale_py:\w+-v\d+")


def register(name: str) -> None:
    """Have ale-py register its ids, if only it can have this one."""
    if name not in gymnasium.registry and _ONLY_ALES.fullmatch(name):
        require("ale_py", "atari", f"The env {name!r:.100}")


def is_raw(env: object) -> bool:
    """Whether it is the id of a game, with no prefix. Nothing is imported."""
    if not isinstance(env, str):
        return False
    if env in gymnasium.registry:
        return gymnasium.registry[env].entry_point == "ale_py.env:AtariEnv"
    return _ONLY_ALES.fullmatch(env) is not None


def is_id(env: object) -> TypeGuard[str]:
    """Whether it has the prefix."""
    return isinstance(env, str) and env.startswith(PREFIX)


def with_prefix(raw: str) -> str:
    """The id of the same game, preprocessed."""
    return PREFIX + raw.removeprefix("ale_py:")


def spec(name: str) -> EnvSpec:
    """Gymnasium's entry for an id with the prefix. An id with no version names the newest."""
    require("ale_py", "atari", f"The env {name!r:.100}")
    games, bare = list(filter(is_raw, gymnasium.registry)), name.removeprefix(PREFIX)
    if not (found := [each for each in games if bare in (each, each.rpartition("-v")[0])]):
        hint = suggestion(name, [PREFIX + each for each in games])
        raise ValueError(f"No Atari game of Gymnasium's has the id {name!r:.100}.{hint}")
    return gymnasium.registry[max(found)]


def namesake(name: str) -> str:
    """envpool's id for the same game."""
    return re.sub(rf"^{PREFIX}|ALE/|NoFrameskip|-v\d+$", "", name) + "-v5"
