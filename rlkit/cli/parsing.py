"""What the subcommands share: flags made from declarations, and the user's own modules."""

import argparse
import difflib
from collections.abc import Callable, Iterable, Sequence
from types import ModuleType
from typing import Any, NoReturn

from rlkit.naming import import_module


class UsageError(ValueError):
    """The command line itself is wrong."""


class Parser(argparse.ArgumentParser):
    """Flags that are not given are absent from the result, so that presets show through."""

    def __init__(self, command: str, description: str, imports: bool = True) -> None:
        super().__init__(
            f"rlkit {command}",
            description=description,
            allow_abbrev=False,
            argument_default=argparse.SUPPRESS,
        )
        if not imports:
            return
        self.add_argument(
            "--import",
            dest="modules",
            action="append",
            metavar="MODULE",
            help="import this first: it may register envs and algorithms, and its variables fill "
            "the slots of the same name",
        )

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")

    def read(self, arguments: Sequence[str]) -> dict[str, Any]:
        values, extra = self.parse_known_args(_join_negative_values(arguments))
        if extra:
            flag = extra[0].partition("=")[0]
            near = difflib.get_close_matches(flag, self._option_string_actions, n=1)
            self.error(f"unknown argument {flag}" + (f" (did you mean {near[0]}?)" if near else ""))
        found = vars(values)
        found.pop("modules", None)
        return found


def add_flag(
    group: Any, name: str, parse: Callable[[str], Any], doc: str, is_switch: bool = False
) -> None:
    """`--name VALUE`. A switch also stands alone, and has a `--no-name`."""

    def read(text: str) -> Any:
        try:
            return parse(text)
        except (TypeError, ValueError) as error:
            raise argparse.ArgumentTypeError(f"{text!r}: {str(error).rstrip('.')}") from None

    flag = name.replace("_", "-")
    keywords: dict[str, Any] = {"dest": name, "type": read, "help": doc.replace("%", "%%")}
    if is_switch:
        group.add_argument(f"--{flag}", nargs="?", const=True, metavar="BOOL", **keywords)
        group.add_argument(f"--no-{flag}", dest=name, action="store_false", help=argparse.SUPPRESS)
    else:
        group.add_argument(f"--{flag}", metavar="X", **keywords)


def import_modules(arguments: Sequence[str]) -> list[ModuleType]:
    """Import what `--import` names, before parsing: it may add algorithms, and so flags."""
    names = [
        following if word == "--import" else word.removeprefix("--import=")
        for word, following in zip(arguments, [*arguments[1:], ""], strict=False)
        if word == "--import" or word.startswith("--import=")
    ]
    return [import_module(name) for name in names if name]


def fill_slots(modules: Iterable[ModuleType], slots: Iterable[str]) -> dict[str, Any]:
    """The modules' variables that are named like a slot."""
    names = list(slots)
    return {
        name: vars(module)[name]
        for module in modules
        for name in names
        if name in vars(module) and not isinstance(vars(module)[name], ModuleType)
    }


def _join_negative_values(arguments: Sequence[str]) -> list[str]:
    """argparse takes "-1e3" and "-1,1" for flags."""
    joined: list[str] = []
    for word in arguments:
        follows_flag = bool(joined) and joined[-1].startswith("--") and "=" not in joined[-1]
        if follows_flag and word[:1] == "-" and word[1:2] in tuple("0123456789."):
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined
