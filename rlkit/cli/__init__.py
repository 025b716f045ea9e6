"""The `rlkit` command. A subcommand is one row of `COMMANDS` and one function."""

import os
import signal
import sys
import traceback
import warnings
from collections.abc import Sequence
from pathlib import Path

from rlkit._garbage import import_without_collection
from rlkit._version import __version__
from rlkit.cli.parsing import UsageError
from rlkit.errors import EnvWorkerError
from rlkit.redaction import find_secrets, hide
from rlkit.spelling import suggestion

__all__ = ["main"]

# Name: the function, which takes the remaining arguments and may return an exit status; a summary.
# Only the chosen one is imported, so that --help and --version do not wait for torch.
COMMANDS = {
    "train": ("rlkit.cli.runs:train", "train an algorithm on an env, then evaluate it"),
    "resume": ("rlkit.cli.runs:resume", "go on with a saved run"),
    "eval": ("rlkit.cli.runs:evaluate", "evaluate a saved run or policy"),
    "sweep": ("rlkit.cli.sweeps:sweep", "run many seeds and settings, on cores or a cluster"),
    "tune": ("rlkit.cli.sweeps:tune", "search hyperparameters and write a preset"),
    "report": ("rlkit.cli.reports:report", "compare runs: a page, figures or tables"),
    "export": ("rlkit.cli.exports:export", "write a policy as one .onnx or .pt2 file"),
    "record": ("rlkit.cli.datasets:record", "write a policy's episodes as a dataset"),
    "inspect": ("rlkit.cli.datasets:inspect", "check a dataset; show its spaces and returns"),
    "estimate": ("rlkit.cli.estimates:estimate", "estimate a policy's return from logs alone"),
    "check-env": ("rlkit.cli.inspection:check_env", "look for faults in an env"),
    "list": ("rlkit.cli.inspection:list_algorithms", "show the algorithms and their presets"),
}

_EXPLAINED = (ValueError, TypeError, OSError, ImportError, MemoryError, EnvWorkerError)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line and return its exit status."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            return _dispatch(arguments, owns_process=argv is None)
        except KeyboardInterrupt:
            return 128 + signal.SIGINT
        except Exception as error:
            if os.environ.get("RLKIT_TRACEBACK") or not _is_for_the_user(error):
                raise
            said = hide(_one_line(error), find_secrets(arguments))
            print(f"rlkit: error: {said}", file=sys.stderr)
            return 2 if isinstance(error, UsageError) else 1


def _dispatch(arguments: list[str], owns_process: bool) -> int:
    name = arguments[0] if arguments else None
    if name == "--version":
        print(f"rlkit {__version__}")
        return 0
    if name in (None, "-h", "--help"):
        rows = "\n".join(f"  {command:<11}{doc}" for command, (_, doc) in COMMANDS.items())
        print(
            f"usage: rlkit [--version] COMMAND ...\n\ncommands:\n{rows}\n\n"
            "`rlkit COMMAND --help` shows a command's options.",
            file=sys.stdout if name else sys.stderr,
        )
        return 0 if name else 2
    if name not in COMMANDS:
        hint = suggestion(str(name), COMMANDS)
        raise UsageError(f"There is no command {name!r}; there are {', '.join(COMMANDS)}.{hint}")
    module, _, function = COMMANDS[name][0].partition(":")
    command = getattr(import_without_collection(module, for_good=owns_process), function)
    return command(arguments[1:]) or 0


def _is_for_the_user(error: Exception) -> bool:
    """Whether a line says it all. A fault in the user's own code needs its traceback."""
    if type(error).__module__ == "gymnasium.error":
        return True
    frames = [Path(frame.filename) for frame in traceback.extract_tb(error.__traceback__)]
    libraries = [Path(__file__).parents[1], Path(sys.prefix), Path(sys.base_prefix)]
    return isinstance(error, _EXPLAINED) and all(
        frame.name.startswith("<") or any(map(frame.is_relative_to, libraries)) for frame in frames
    )


def _one_line(error: Exception) -> str:
    # A worker's traceback travels in the message, and is unreadable without its line breaks.
    text = str(error) or type(error).__name__
    for note in getattr(error, "__notes__", ()):
        text += f" {note}" if text.endswith((".", "?")) else f". {note}"
    return text if isinstance(error, EnvWorkerError) else " ".join(text.split())


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(f"rlkit: warning: {hide(str(message))}", file=sys.stderr)
