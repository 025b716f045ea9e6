"""The flags that stand for keywords of `rlkit.train`, made from their declarations."""

import json
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from rlkit.checks import check_instances, parse_flag
from rlkit.cli.parsing import ENV_HELP, Parse, Parser, UsageError
from rlkit.env import wrapping
from rlkit.experiment import env_ids, keywords, loading
from rlkit.experiment.config import GROUPS, OPTIONS
from rlkit.experiment.options import json_object, words
from rlkit.naming import module_of, resolve_env
from rlkit.policy.hyperparameters import Hyperparameter
from rlkit.redaction import hide
from rlkit.trainer import Logger, WandbLogger
from rlkit.trainer.finding import Found, find


def add_run(parser: Parser, env: bool = True) -> None:
    """For a command whose first argument is a saved run."""
    parser.add_argument("run", metavar="RUN", help="a run folder or a checkpoint file")
    if env:
        parser.add_argument("--env", help=f"in place of the run's own: {ENV_HELP}")


def add_switches(parser: Parser, **docs: str) -> None:
    for name, doc in docs.items():
        parser.add_flag(name, parse_flag, doc, is_switch=True)


def add_options(parser: Parser, names: Iterable[str], prefix: str = "") -> None:
    """The flags of these settings, which are declared under their names with `prefix`."""
    groups = {key: parser.add_argument_group(title) for key, title in GROUPS.items()}
    for name in names:
        if (option := OPTIONS[prefix + name]).parse is not None:
            is_switch = option.parse is parse_flag
            parser.add_flag(name, option.read, option.doc, groups[option.group], is_switch)
        elif name == "loggers":
            add = groups[option.group].add_argument
            add("--wandb", metavar="PROJECT", help="also log to Weights & Biases")
            add("--wandb-name", metavar="NAME", help="the name of the run there")
            add("--wandb-checkpoints", action="store_true", help="upload the checkpoints there")


def add_members(parser: Parser, trains: bool) -> None:
    """For a command that loads a set of policies."""
    group = parser.add_argument_group("many agents")
    parser.add_flag("ids", words, "load only these policies, as A,B", group)
    parser.add_flag("policy_mapping", json_object, "a new one, as JSON from agent to id", group)
    read = partial(_or_none, json_object)
    parser.add_flag("eval_policy_mapping", read, "that of evaluation; none: as in training", group)
    if trains:
        parser.add_flag("policies_to_train", words, "those that learn from now on, as A,B", group)


def _or_none(parse: Parse, text: str) -> object:
    return None if text.lower() == "none" else parse(text)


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
    pairs += [(name, values[name]) for name in ("wandb", "wandb_name") if name in values]
    repeated = [word for name, value in pairs for word in (f"--{name.replace('_', '-')}", value)]
    return repeated + ["--wandb-checkpoints"] * ("wandb_checkpoints" in values)


def to_evaluate(parser: Parser, values: dict[str, Any]) -> dict[str, Any]:
    """The keywords of `rlkit.evaluate`, for a command that has `add_run`."""
    found = find(values.pop("run"))
    return {"saved": found, **with_saved_objects(parser, values, found, to_evaluate=True)}


def with_saved_objects(
    parser: Parser, values: dict[str, Any], found: Found, to_evaluate: bool = False
) -> dict[str, Any]:
    """As `with_objects`, for the slots of a saved run, which a module's `experiment` fills too."""
    slots = loading.slots(found, to_evaluate)
    held: dict[str, Any] = {}
    for experiment in parser.experiments().values():
        if "experiments" not in experiment:  # or else it is not known which of them the run is
            held |= {name: experiment[name] for name in slots if name in experiment}
    for name in ("env", "algorithm"):
        if isinstance(held.get(name), list | tuple):  # nor which of these
            del held[name]
    return with_objects(parser, held | values, slots, found.meta().get("run"))


def imported_modules(parser: Parser, declared: Iterable[Hyperparameter]) -> dict[str, Any]:
    """Imported code for a keyword such as `memory`. A script may have other things of that name."""
    found = parser.fill_slots(each.name for each in declared if each.or_module)
    return {name: value for name, value in found.items() if callable(value)}


def with_objects(
    parser: Parser,
    values: dict[str, Any],
    slots: Iterable[str],
    run: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Add what imported modules put in slots, and turn names of code into the code.

    `run` holds the settings of the saved run that the command is about.
    """
    named = () if env_ids.stay_on_workers(values, run) else env_ids.KEYWORDS
    envs = {name: resolve_env(values[name]) for name in named if type(values.get(name)) is str}
    values = {**parser.fill_slots(slots), **values, **envs}
    name, uploads = values.pop("wandb_name", None), values.pop("wandb_checkpoints", False)
    if (project := values.pop("wandb", None)) is not None:
        own = check_instances("loggers", values.get("loggers", ()), Logger)
        logger = WandbLogger(project=project, name=name, upload_checkpoints=uploads)
        values["loggers"] = [*own, logger]
    elif name is not None or uploads:
        flag = "--wandb-checkpoints" if uploads else "--wandb-name"
        raise UsageError(f"{flag} has no effect without --wandb PROJECT.")
    return values
