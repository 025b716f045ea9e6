"""Imports a package that only one of rlkit's extras installs."""

import importlib
from typing import Any


def advice(extra: str) -> str:
    return f'run `pip install ".[{extra}]"` in a clone of rlkit'


def missing(extra: str, purpose: str, cause: ImportError) -> ImportError:
    """The error with the command that installs the extra. `purpose` begins the sentence."""
    return ImportError(f"{purpose} needs the extra `{extra}`: {advice(extra)} ({cause}).")


def require(module: str, extra: str, purpose: str) -> Any:
    """The module, or the error that names its extra."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise missing(extra, purpose, error) from error
