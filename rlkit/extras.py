"""Imports a package that only one of rlkit's extras installs."""

import importlib
from typing import Any


def require(module: str, extra: str, purpose: str) -> Any:
    """The module, or an error with the command that installs it. `purpose` begins the sentence."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f'{purpose} needs the extra `{extra}`: run `pip install ".[{extra}]"` in a clone of '
            f"rlkit ({error})."
        ) from error
