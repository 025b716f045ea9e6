"""The flags that stand for keywords of `rlkit.train`, made from their declarations."""

import json
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import Any

from rlkit.cli.parsing import Parser, add_flag, fill_slots
from rlkit.env import wrapping
from rlkit.experiment import options
from rlkit.naming import module_of, resolve_env
from rlkit.redaction import hide
from rlkit.trainer import WandbLogger
from rlkit.trainer.schedules import is_schedule_text, parse_schedule

ENV_HELP = "a Gymnasium id, envpool:Pong-v5, module:Env-v0 or module:function"
_TITLES = {
    "run": "the run",
    "limit": "stopping",
    "dataset": "learning from a dataset",
    "env": "envs",
    "workers": "rollout workers",
    "collector": "collecting",
    "hindsight": "hindsight replay",
    "evaluation": "evaluation",
    "trainer": "logs, checkpoints and schedules",
}


def first_word(arguments: list[str]) -> str | None:
    """The first positional argument, which decides what other flags there are."""
    words = iter(arguments)
    for word in words:
        if not word.startswith("-"):
            return word
        if word.startswith("--") and "=" not in word and word[:5] not in ("--no-", "--hel"):
            next(words, None)
    return None


def parser_of_saved(command: str, description: str, then: str = "", env: bool = True) -> Parser:
    """For a command whose first argument is a saved run. `then` is what follows in its usage."""
    parser = Parser(command, description)
    parser.usage = " ".join(["rlkit", command, "RUN", *then.split(), "[options]"])
    parser.add_argument("run", metavar="RUN", help="a run folder or a checkpoint file")
    if env:
        parser.add_argument("--env", help=f"in place of the run's own: {ENV_HELP}")
    return parser


def add_options(parser: Parser, names: Iterable[str]) -> None:
    groups = {key: parser.add_argument_group(title) for key, title in _TITLES.items()}
    for name in names:
        if (option := options.OPTIONS[name]).parse is not None:
            _add_option(groups[option.group], name, option)


def add_unprefixed(parser: Parser, names: Iterable[str]) -> None:
    """The `eval_` options of these names, for a command that does nothing but evaluate."""
    for name in names:
        _add_option(parser, name, options.OPTIONS[f"eval_{name}"])


def _add_option(group: Any, name: str, option: options.Option) -> None:
    add_flag(group, name, option.read, option.doc, option.parse is options.boolean)


def add_wandb(parser: Parser) -> None:
    parser.add_argument("--wandb", metavar="PROJECT", help="also log to Weights & Biases")


def add_hyperparameters(parser: Parser, declared: Iterable[Any]) -> None:
    group = parser.add_argument_group(
        "hyperparameters",
        "The preset may override a default. A float also takes a schedule, such as linear:1e-3,0.",
    )
    for each in declared:
        if each.kind is not object:
            parse = _or_schedule(each.parse) if each.kind is float else each.parse
            doc = f"{each.doc} (default: {each.default})"
            add_flag(group, each.name, parse, doc, each.kind is bool)


def _or_schedule(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    return lambda text: parse_schedule(text) if is_schedule_text(text) else parse(text)


def naming_code(values: Mapping[str, Any], modules: list[ModuleType]) -> list[str]:
    """The flags that stood for code, which is never saved, so that a resume needs them again."""
    words = [word for module in modules for word in ("--import", module.__name__)]
    for name in ("env", "eval_env"):
        if module_of(values.get(name)):
            words += [f"--{name.replace('_', '-')}", values[name]]
    for name in wrapping.KEYWORDS:
        if wrapping.modules_named(values.get(name)):
            words += [f"--{name.replace('_', '-')}", json.dumps(hide(values[name]))]
    if "wandb" in values:
        words += ["--wandb", values["wandb"]]
    return words


def with_objects(
    values: dict[str, Any], modules: list[ModuleType], slots: Iterable[str]
) -> dict[str, Any]:
    """Add what imported modules put in slots, and turn names of code into the code."""
    for name in ("env", "eval_env"):
        if values.get(name) is not None:
            values[name] = resolve_env(values[name])
    values = {**fill_slots(modules, slots), **values}
    if (project := values.pop("wandb", None)) is not None:
        own = values.get("loggers", ())
        own = own if isinstance(own, list | tuple) else [own]
        values["loggers"] = [*own, WandbLogger(project=project)]
    return values
