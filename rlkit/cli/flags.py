"""The flags that stand for keywords of `rlkit.train`, made from their declarations."""

import json
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from rlkit.cli.parsing import ENV_HELP, Parser
from rlkit.env import wrapping
from rlkit.experiment import env_ids
from rlkit.experiment.config import GROUPS, OPTIONS
from rlkit.experiment.options import boolean
from rlkit.naming import module_of, resolve_env
from rlkit.policy.hyperparameters import Hyperparameter
from rlkit.redaction import hide
from rlkit.trainer import WandbLogger
from rlkit.trainer.schedules import is_schedule_text, parse_schedule


def add_run(parser: Parser, env: bool = True) -> None:
    """For a command whose first argument is a saved run."""
    parser.add_argument("run", metavar="RUN", help="a run folder or a checkpoint file")
    if env:
        parser.add_argument("--env", help=f"in place of the run's own: {ENV_HELP}")


def add_switches(parser: Parser, **docs: str) -> None:
    for name, doc in docs.items():
        parser.add_flag(name, boolean, doc, is_switch=True)


def add_options(parser: Parser, names: Iterable[str], prefix: str = "") -> None:
    """The flags of these settings, which are declared under their names with `prefix`."""
    groups = {key: parser.add_argument_group(title) for key, title in GROUPS.items()}
    for name in names:
        if (option := OPTIONS[prefix + name]).parse is not None:
            is_switch = option.parse is boolean
            parser.add_flag(name, option.read, option.doc, groups[option.group], is_switch)
        elif name == "loggers":
            doc = "also log to Weights & Biases"
            groups[option.group].add_argument("--wandb", metavar="PROJECT", help=doc)


def add_hyperparameters(parser: Parser, declared: Iterable[Hyperparameter]) -> None:
    group = parser.add_argument_group(
        "hyperparameters",
        "The preset may override a default. A float also takes a schedule, such as linear:1e-3,0.",
    )
    for each in declared:
        if each.kind is not object:
            doc = f"{each.doc} (default: {each.default})"
            parser.add_flag(each.name, partial(_read, each), doc, group, each.kind is bool)


def _read(declared: Hyperparameter, text: str) -> object:
    is_schedule = declared.kind is float and is_schedule_text(text)
    return parse_schedule(text) if is_schedule else declared.parse(text)


def to_repeat(parser: Parser, values: Mapping[str, Any]) -> list[str]:
    """The flags that stood for code, which is never saved, so that a resume needs them again."""
    pairs = [("import", module.__name__) for module in parser.modules]
    pairs += [(name, values[name]) for name in env_ids.KEYWORDS if module_of(values.get(name))]
    for name in wrapping.KEYWORDS:
        if wrapping.modules_named(values.get(name)):
            pairs.append((name, json.dumps(hide(values[name]))))
    if "wandb" in values:
        pairs.append(("wandb", values["wandb"]))
    return [word for name, value in pairs for word in (f"--{name.replace('_', '-')}", value)]


def with_objects(parser: Parser, values: dict[str, Any], slots: Iterable[str]) -> dict[str, Any]:
    """Add what imported modules put in slots, and turn names of code into the code."""
    envs = {n: resolve_env(values[n]) for n in env_ids.KEYWORDS if values.get(n) is not None}
    values = {**parser.fill_slots(slots), **values, **envs}
    if (project := values.pop("wandb", None)) is not None:
        own = values.get("loggers", ())
        own = own if isinstance(own, list | tuple) else [own]
        values["loggers"] = [*own, WandbLogger(project=project)]
    return values
