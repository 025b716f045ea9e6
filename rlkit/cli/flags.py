"""The flags that stand for keywords of `rlkit.train`, made from their declarations."""

import json
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from rlkit.checks import check_instances
from rlkit.cli.parsing import ENV_HELP, Parser
from rlkit.env import wrapping
from rlkit.experiment import env_ids, keywords, loading
from rlkit.experiment.config import GROUPS, OPTIONS
from rlkit.experiment.options import boolean
from rlkit.naming import module_of, resolve_env
from rlkit.policy.hyperparameters import Hyperparameter
from rlkit.redaction import hide
from rlkit.trainer import Logger, WandbLogger
from rlkit.trainer.finding import find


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
    doc = "The preset may override a default. A float also takes a schedule, such as linear:1e-3,0."
    group = parser.add_argument_group("hyperparameters", doc)
    for each in declared:
        if each.kind is not object:
            doc, read = f"{each.doc} (default: {each.default})", keywords.read_hyperparameter
            parser.add_flag(each.name, partial(read, each), doc, group, each.kind is bool)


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


def to_evaluate(parser: Parser, values: dict[str, Any]) -> dict[str, Any]:
    """The keywords of `rlkit.evaluate`, for a command that has `add_run`."""
    found = find(values.pop("run"))
    return {"saved": found, **with_objects(parser, values, loading.slots(found, to_evaluate=True))}


def imported_modules(parser: Parser, declared: Iterable[Hyperparameter]) -> dict[str, Any]:
    """Imported code for a keyword such as `memory`. A script may have other things of that name."""
    found = parser.fill_slots(each.name for each in declared if each.or_module)
    return {name: value for name, value in found.items() if callable(value)}


def with_objects(parser: Parser, values: dict[str, Any], slots: Iterable[str]) -> dict[str, Any]:
    """Add what imported modules put in slots, and turn names of code into the code."""
    envs = {n: resolve_env(values[n]) for n in env_ids.KEYWORDS if values.get(n) is not None}
    values = {**parser.fill_slots(slots), **values, **envs}
    if (project := values.pop("wandb", None)) is not None:
        own = check_instances("loggers", values.get("loggers", ()), Logger)
        values["loggers"] = [*own, WandbLogger(project=project)]
    return values
