"""`rlkit train`, `rlkit resume` and `rlkit eval`."""

import sys
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import Any

from rlkit.cli.parsing import (
    Parser,
    UsageError,
    add_flag,
    fill_slots,
    import_modules,
    resolve_env,
)
from rlkit.data import CollectStats
from rlkit.experiment import loading, options
from rlkit.experiment.training import find_algorithm, prepare
from rlkit.trainer import Trainer, WandbLogger
from rlkit.trainer.folder import find, resume_command
from rlkit.trainer.record import summarise_evaluation
from rlkit.trainer.schedules import parse_schedule

_ENV_HELP = "a Gymnasium id, envpool:Pong-v5, module:Env-v0 or module:function"
_TITLES = {
    "run": "the run",
    "limit": "stopping",
    "env": "envs",
    "workers": "rollout workers",
    "collector": "collecting",
    "evaluation": "evaluation",
    "trainer": "logs, checkpoints and schedules",
}


def train(arguments: list[str]) -> int:
    modules = import_modules(arguments)
    parser = Parser("train", "Train from a preset. `rlkit train ppo --help` adds hyperparameters.")
    parser.usage = "rlkit train ALGORITHM ENV [options]"
    parser.add_argument("algorithm", help="see `rlkit list`")
    parser.add_argument("env", help=_ENV_HELP)
    _add_options(parser, options.OPTIONS)
    _add_wandb(parser)
    slots = [name for name, option in options.OPTIONS.items() if option.parse is None]
    if (name := _first_word(arguments)) is not None:
        declared = find_algorithm(name).hyperparameters
        _add_hyperparameters(parser, declared.values())
        slots += [name for name, each in declared.items() if each.kind is object]
    values = _with_objects(parser.read(arguments), modules, slots)
    algorithm, env = values.pop("algorithm"), values.pop("env")
    trainer, limits = prepare(algorithm, env, values.pop("steps", None), values)
    return _run_and_evaluate(trainer, limits.given())


def resume(arguments: list[str]) -> int:
    modules = import_modules(arguments)
    parser = _parser_of_saved("resume", "Go on with a run, by default to the limit that it had.")
    _add_options(parser, (n for n in options.OPTIONS if n not in (*loading.FIXED, "num_envs")))
    _add_wandb(parser)
    if (path := _first_word(arguments)) is None:
        parser.read(arguments)
        raise UsageError("Name the run first: rlkit resume DIR [options].")
    found = find(path)
    if (cls := loading.saved_algorithm(found)) is not None:
        _add_hyperparameters(parser, [h for h in cls.hyperparameters.values() if not h.fixed])
    values = _with_objects(parser.read(arguments), modules, loading.slots(found))
    del values["path"]
    limits = {name: values.pop(name) for name in options.names("limit") if name in values}
    return _run_and_evaluate(loading.load(found, **values), limits)


def evaluate(arguments: list[str]) -> int:
    modules = import_modules(arguments)
    parser = _parser_of_saved("eval", "Evaluate the policy of a run, or one saved alone.")
    add_flag(parser, "episodes", options.whole, "how many; by default as in the run")
    _add_options(parser, (*loading.FOR_EVALUATION, "device", "capture"))
    values = parser.read(arguments)
    found = find(values.pop("path"))
    values = _with_objects(values, modules, loading.slots(found, to_evaluate=True))
    _print_evaluation(loading.evaluate(found, **values))
    return 0


def _run_and_evaluate(trainer: Trainer, limits: Mapping[str, Any]) -> int:
    steps_before = trainer.env_steps
    with trainer:
        try:
            trainer.run(**limits)
        except (KeyboardInterrupt, SystemExit):
            saved = trainer.run_dir if trainer.stop_reason == "signal" else None
            advice = "" if saved is None else f" Go on with: {resume_command(saved)}"
            print(f"Interrupted at {trainer.env_steps:,} env steps.{advice}", file=sys.stderr)
            raise
    if steps_before and trainer.env_steps == steps_before:
        flag = str(trainer.stop_reason).replace("_", "-")
        print(f"The run had already reached its limit. To go on, raise --{flag}.")
    seed = (trainer.recipe or {}).get("seed")
    where = "" if trainer.run_dir is None else f", in {trainer.run_dir}"
    print(
        f"Trained for {trainer.env_steps:,} env steps in {trainer.totals.seconds:.1f} s "
        f"(seed {seed}{where})."
    )
    if trainer.evaluation is not None:
        _print_evaluation(trainer.evaluate())
    return 0


def _print_evaluation(stats: CollectStats) -> None:
    summary = summarise_evaluation(stats, 0)
    if not summary["episodes"]:
        print(f"Evaluation: no episode finished in {stats.n_collected_steps:,} steps.")
        return
    print(
        "Evaluation over {episodes} episodes: return {return_mean:.2f} +/- {return_std:.2f} "
        "(min {return_min:.2f}, max {return_max:.2f}), length {length_mean:.1f}".format(**summary)
    )


def _parser_of_saved(command: str, description: str) -> Parser:
    parser = Parser(command, description)
    parser.usage = f"rlkit {command} PATH [options]"
    parser.add_argument("path", help="a run folder or a checkpoint file")
    parser.add_argument("--env", help=f"in place of the run's own: {_ENV_HELP}")
    return parser


def _first_word(arguments: list[str]) -> str | None:
    """The first positional argument, which decides what other flags there are."""
    words = iter(arguments)
    for word in words:
        if not word.startswith("-"):
            return word
        if word.startswith("--") and "=" not in word and word[:5] not in ("--no-", "--hel"):
            next(words, None)
    return None


def _add_options(parser: Parser, names: Iterable[str]) -> None:
    groups = {key: parser.add_argument_group(title) for key, title in _TITLES.items()}
    for name in names:
        group, parse, doc = options.OPTIONS[name]
        if parse is not None:
            add_flag(groups[group], name, _or_none(parse), doc, parse is options.boolean)


def _add_wandb(parser: Parser) -> None:
    parser.add_argument("--wandb", metavar="PROJECT", help="also log to Weights & Biases")


def _add_hyperparameters(parser: Parser, declared: Iterable[Any]) -> None:
    group = parser.add_argument_group(
        "hyperparameters",
        "The preset may override a default. A float also takes a schedule, such as linear:1e-3,0.",
    )
    for each in declared:
        if each.kind is not object:
            parse = _or_schedule(each.parse) if each.kind is float else each.parse
            doc = f"{each.doc} (default: {each.default})"
            add_flag(group, each.name, parse, doc, each.kind is bool)


def _or_none(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    return lambda text: None if text.lower() == "none" else parse(text)


def _or_schedule(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    return lambda text: parse_schedule(text) if ":" in text else parse(text)


def _with_objects(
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
