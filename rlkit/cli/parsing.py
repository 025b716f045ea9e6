"""The parser of a subcommand, which first imports the user's own modules."""

import argparse
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import ModuleType
from typing import Any, NoReturn

from rlkit.naming import import_module
from rlkit.spelling import suggestion

ENV_HELP = "a Gymnasium id, envpool:Pong-v5, module:Env-v0 or module:function"

Parse = Callable[[str], object]
Group = argparse._ArgumentGroup | None


class UsageError(ValueError):
    """The command line itself is wrong."""


class Parser(argparse.ArgumentParser):
    """Flags that are not given are absent from the result, so that presets show through."""

    def __init__(
        self, usage: str, description: str, arguments: Sequence[str], imports: bool = True
    ) -> None:
        """`usage` is the command's name, and then its positional arguments."""
        name, usage = f"rlkit {usage.split()[0]}", f"rlkit {usage} [options]"
        super().__init__(name, usage, description, allow_abbrev=False)
        self.argument_default = argparse.SUPPRESS
        self._arguments = _join_negative_values(arguments)
        self.modules: list[ModuleType] = []
        """Imported before any parsing, since they may add algorithms, and so flags."""
        self._of_experiment: str | None = None
        if imports:
            doc = "import this first: it may register envs and algorithms, and its variables fill "
            doc += "the slots of the same name; a dict `experiment` there may describe the runs"
            self.add_argument("--import", action="append", metavar="MODULE", help=doc)
            self.modules = [import_module(name) for name in self.peek("--import")]

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")

    def add_flag(
        self, name: str, parse: Parse, doc: str, group: Group = None, is_switch: bool = False
    ) -> None:
        """`--name VALUE`. A switch also stands alone, and has a `--no-name`."""

        def read(text: str) -> object:
            try:
                return parse(text)
            except (TypeError, ValueError) as error:
                raise argparse.ArgumentTypeError(f"{text!r}: {str(error).rstrip('.')}") from None

        add, flag = (group or self).add_argument, name.replace("_", "-")
        keywords: dict[str, Any] = {"dest": name, "type": read, "help": doc.replace("%", "%%")}
        if is_switch:
            add(f"--{flag}", nargs="?", const=True, metavar="BOOL", **keywords)
            add(f"--no-{flag}", dest=name, action="store_false", help=argparse.SUPPRESS)
        else:
            add(f"--{flag}", metavar="X", **keywords)

    def peek(self, flag: str) -> list[str]:
        """The values of a flag that decides what other flags there are."""
        pairs = zip(self._arguments, [*self._arguments[1:], ""], strict=False)
        words = [f"{word}={following}" if word == flag else word for word, following in pairs]
        parts = (word.partition("=") for word in words)
        return [value for name, _, value in parts if name == flag and value]

    def first_word(self) -> str | None:
        """The first positional argument, which also decides what other flags there are."""
        awaited = 0.0  # how many more words may be values of the last flag
        for word in self._arguments:
            if word.startswith("--") or word == "-h":
                count = getattr(self._option_string_actions.get(word), "nargs", None)
                is_alone = count == 0 or "=" in word or word.startswith("--no-")
                awaited = 0 if is_alone else math.inf if count == "+" else 1
            elif awaited:
                awaited -= 1
            elif not word.startswith("-"):
                return word
        return None

    def experiments(self) -> dict[str, Mapping[str, Any]]:
        """The dicts named `experiment` in the imported modules, by module."""
        found = {module.__name__: vars(module).get("experiment") for module in self.modules}
        return {name: each for name, each in found.items() if isinstance(each, Mapping)}

    def take_experiment(self) -> tuple[str, dict[str, Any]] | None:
        """If no positional argument says what to run: the module that does, and its experiment.

        That dict then says it all, so the module's other variables fill no slots.
        """
        if self.first_word() is not None or not (found := self.experiments()):
            return None
        if len(found) > 1:
            raise UsageError(f"{' and '.join(found)} each have an experiment. Import only one.")
        ((self._of_experiment, experiment),) = found.items()
        return self._of_experiment, dict(experiment)

    def read(self) -> dict[str, Any]:
        values, extra = self.parse_known_args(self._arguments)
        if extra:
            flag = extra[0].partition("=")[0]
            self.error(f"unknown argument {flag}.{suggestion(flag, self._option_string_actions)}")
        return {name: value for name, value in vars(values).items() if name != "import"}

    def fill_slots(self, slots: Iterable[str]) -> dict[str, Any]:
        """The imported modules' variables that are named like a slot."""
        modules = [module for module in self.modules if module.__name__ != self._of_experiment]
        found = [pair for module in modules for pair in vars(module).items()]
        names = set(slots)
        return {n: value for n, value in found if n in names and not isinstance(value, ModuleType)}


def _join_negative_values(arguments: Sequence[str]) -> list[str]:
    """argparse takes "-1e3", "-1,1" and "-cost" for flags."""
    joined: list[str] = []
    for word in arguments:
        follows_flag = bool(joined) and joined[-1].startswith("--") and "=" not in joined[-1]
        if follows_flag and word[:1] == "-" and word[:2] != "--" and word != "-h":
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined
