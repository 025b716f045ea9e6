"""How to build a policy again, as plain values. Code is never saved: it is a named slot."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from rlkit.checkpoint.classes import stored_name
from rlkit.data.transforms import InputTransforms
from rlkit.errors import CheckpointError
from rlkit.policy.global_generators import seeded_globals
from rlkit.policy.hyperparameters import without_effect
from rlkit.policy.module import PolicyModule
from rlkit.policy.placement import PLACEMENT, for_this_machine
from rlkit.policy.registry import algorithms
from rlkit.policy.saved_defaults import saved_defaults
from rlkit.redaction import holds_secret
from rlkit.spelling import suggestion


def fixed_settings(policy: PolicyModule) -> dict[str, Any]:
    """The hyperparameters that shaped a policy when it was built."""
    settings = policy.settings()
    unused = without_effect(type(policy), settings, policy.action_space, policy.observation_space)
    fixed = [name for name, each in policy.hyperparameters.items() if each.fixed]
    return {name: settings[name] for name in fixed if name not in unused}


def check_built_as_saved(policy: PolicyModule, state: Mapping[str, Any]) -> None:
    """For a policy that the user has built with today's defaults, to load an older one into."""
    declared, names = policy.hyperparameters, ("normalize_obs", "scale_rewards", "layer_norm")
    saved = {name: state.get(name, declared[name].former) for name in names if name in declared}
    built = fixed_settings(policy)
    if differing := [f"{n}={v}" for n, v in saved.items() if built.get(n, v) != v]:
        raise ValueError(f"it was saved with other defaults. Build it with {', '.join(differing)}")


def _is_plain(value: object) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_plain(item) for key, item in value.items())
    if isinstance(value, tuple | list):
        return type(value) in (tuple, list) and all(map(_is_plain, value))
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biuf"
    return isinstance(value, bool | int | float | str | np.number | spaces.Space | None)


def _plain(arguments: Mapping[str, Any]) -> dict[str, Any]:
    values = {n: str(v) if isinstance(v, torch.device) else v for n, v in arguments.items()}
    return {n: v for n, v in values.items() if _is_plain(v) and not holds_secret(v, n)}


def describe(policy: PolicyModule, takes_any_setting: bool) -> dict[str, Any]:
    """`takes_any_setting` is false for a constructor of the user's, which may not."""
    cls, fixed = type(policy), fixed_settings(policy)
    # Defaults may change between releases, so those that shape the networks are spelled out.
    arguments = {**(fixed if takes_any_setting else {}), **policy._arguments}
    plain = _plain(arguments)
    return {
        "algorithm": next((name for name, other in algorithms().items() if other is cls), None),
        "class": stored_name(cls),
        "arguments": plain,
        "slots": [name for name in arguments if name not in plain],
        "settings": _plain(fixed),
        "input_transforms": policy.input_transforms.describe(),
    }


def rebuild(recipe: object, settings: Mapping[str, Any], /, **objects: Any) -> Any:
    """A fresh policy to load into. `objects` fill its slots, and may set `device` and `capture`.

    `settings` are the saved policy's attributes, which take the place of today's defaults.
    """
    shape = {"class": str, "arguments": dict, "slots": list, "algorithm": str | None}
    if not isinstance(recipe, dict) or not all(
        isinstance(recipe.get(key, ...), kind) for key, kind in shape.items()
    ):
        raise CheckpointError("The checkpoint's description of its policy is damaged.")
    cls = objects.pop("algorithm", None) or algorithms().get(recipe["algorithm"])
    if not isinstance(cls, type):
        raise CheckpointError(
            f"The policy is a {recipe['class']}, and code is never saved. Pass its class as "
            "algorithm=, or first import the module that registers it with rlkit.policy.register "
            "(on the command line, --import MODULE)."
        )
    slots, arguments = [str(name) for name in recipe["slots"]], dict(recipe["arguments"])
    for name in objects:
        if name not in (*slots, *PLACEMENT):
            hint = suggestion(name, [*slots, *PLACEMENT])
            raise TypeError(f"The saved {recipe['class']} has no slot {name!r}.{hint}")
    if empty := [name for name in slots if name not in objects]:
        raise CheckpointError(
            f"The saved {recipe['class']} was built with {' and '.join(empty)}, and code and "
            f"secrets are never saved. Pass {', '.join(f'{name}=...' for name in empty)} again."
        )
    # Loading leaves the caller's generators as they were.
    with saved_defaults(cls, settings), seeded_globals(0, "rebuild"):
        policy = cls(**{**for_this_machine(arguments), **objects})
    if "input_transforms" in recipe:
        policy.input_transforms = InputTransforms.from_description(recipe["input_transforms"])
    return policy
