"""Telling the user which envs a checkpoint could not bring back."""

import warnings

from rlkit.errors import InexactResumeWarning
from rlkit.spaces import Columns, leaves


def unsaved_rows(obs: Columns) -> list[int]:
    """Live objects, such as graphs, come back from a checkpoint as None."""
    objects = [column for column in leaves(obs) if column.dtype == object]
    return [row for column in objects for row, item in enumerate(column) if item is None]


def warn_inexact(reasons: dict[int, str]) -> None:
    envs_by_reason: dict[str, list[int]] = {}
    for env in sorted(reasons):
        envs_by_reason.setdefault(reasons[env].rstrip("."), []).append(env)
    parts = [f"{_name(envs)}: {reason}" for reason, envs in envs_by_reason.items()]
    warnings.warn(
        "The resume is inexact, because some envs could not be brought back to where they were "
        f"({'; '.join(parts)}). Their open episodes are cut, and they start new ones.",
        InexactResumeWarning,
        stacklevel=3,
    )


def _name(envs: list[int]) -> str:
    if len(envs) == 1:
        return f"env {envs[0]}"
    if envs[-1] - envs[0] == len(envs) - 1:
        return f"envs {envs[0]} to {envs[-1]}"
    return f"envs {', '.join(map(str, envs))}"
