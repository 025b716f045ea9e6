"""The preset file in which `rlkit.tune` writes the settings of its best trial."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rlkit.checks import check_path
from rlkit.env import wrapping
from rlkit.env.state import is_plain
from rlkit.experiment import keywords, preset
from rlkit.experiment.config import OPTIONS
from rlkit.experiment.starting import with_last_epsilon
from rlkit.experiment.training import find_algorithm, object_names
from rlkit.policy.hyperparameters import without_effect
from rlkit.redaction import hide
from rlkit.sweeping.trial import Trial, describe, settled
from rlkit.trainer.schedules import Schedule

_HEADER = "# Written by rlkit tune."
_OF_ONE_RUN = ("env", "preset", "encoding", "progress", "loggers")
_OF_ITS_DATASET = ("dataset", "offline_steps", "scaled_actions")


def check_out(out: str | os.PathLike[str]) -> Path:
    path = check_path("out", out)
    if path.suffix.lower() != ".toml":
        raise ValueError(f"The preset is TOML, so its name must end in .toml, and {path} does not.")
    if path.exists() and not path.read_bytes().startswith(_HEADER.encode()):
        raise FileExistsError(
            f"{path} exists, and rlkit tune did not write it. Choose another out."
        )
    return path


def preset_text(trial: Trial, remark: str) -> str:
    """Complete, so that it means the same whatever becomes of rlkit's own presets.

    What a file cannot hold, which is code and secrets, is named in a comment.
    """
    cls, given = find_algorithm(trial.algorithm), trial.keywords
    values, secret = _without_secrets(settled(trial.algorithm, trial.env, given))
    idle = [name for name in without_effect(cls, values) if name not in given]
    left_out = (*keywords.NEVER_FROM_A_FILE, *idle, *_OF_ONE_RUN, *_OF_ITS_DATASET)
    values = with_last_epsilon(values, given)
    data, code, objects = {}, [], object_names(cls)
    for name, value in values.items():
        if name in left_out or (value is None and name in objects):
            continue
        if name in wrapping.KEYWORDS:
            value = wrapping.as_data(value)
            is_data = value is not None and is_plain(value)
        elif name == "init_from":
            is_data = isinstance(value, str)
        else:
            is_setting = name in OPTIONS or name in cls.hyperparameters
            is_function = callable(value) and not isinstance(value, Schedule)
            is_data = is_setting and name not in objects and not is_function
        if is_data:
            data[name] = describe(value)
        else:
            code.append(name)
    reasons = [f"{name} is a secret" for name in secret]
    reasons += [f"{name} has no place in a preset" for name in code]
    notes = [f"# {reason}, and was left out. Give it when you train." for reason in reasons]
    algorithm = trial.algorithm if isinstance(trial.algorithm, str) else None
    return "\n".join([f"{_HEADER} {remark}", *notes, preset.to_toml(algorithm, data)])


def _without_secrets(values: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The rest, and the names of what was left out. The user's env keywords join a preset's."""
    kept, secret, shown = {}, [], hide(values)
    for name, value in values.items():
        if shown[name] is value:
            kept[name] = value
        elif name in ("env_kwargs", "eval_env_kwargs"):
            kept[name] = {key: item for key, item in value.items() if shown[name].get(key) is item}
            secret += [f"{hide(key)!r} of {name}" for key in value if key not in kept[name]]
        else:
            secret.append(name)
    return kept, secret
