"""Builds a policy with the settings that it was saved with in place of today's defaults."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

from rlkit.nn.context import set_to

_SAVED: ContextVar[tuple[type, Mapping[str, Any]] | None] = ContextVar("saved", default=None)


def saved_defaults(cls: type, settings: Mapping[str, Any]) -> AbstractContextManager[None]:
    """Within it, a new `cls` has these defaults, whatever its constructor passes on."""
    return set_to(_SAVED, (cls, settings))


def saved_settings(cls: type) -> Mapping[str, Any] | None:
    """Those of the saved policy that this `cls` is being built for, if it is."""
    loading = _SAVED.get()
    return loading[1] if loading is not None and loading[0] is cls else None
