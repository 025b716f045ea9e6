"""`rlkit train`, `rlkit resume` and `rlkit eval`."""

import shlex
from typing import Any

from rlkit.cli import flags
from rlkit.cli.parsing import ENV_HELP, Parser, UsageError
from rlkit.data import CollectStats
from rlkit.experiment import keywords, loading
from rlkit.experiment.config import OPTIONS, names
from rlkit.experiment.training import find_algorithm, object_names, prepare
from rlkit.offline import Estimation
from rlkit.policy import algorithms
from rlkit.sweeping.experiment import FILE_KEYS
from rlkit.trainer import Trainer
from rlkit.trainer.finding import find
from rlkit.trainer.folder import resume_command
from rlkit.trainer.logging.progress import say
from rlkit.trainer.logging.record import summarise_evaluation


def train(arguments: list[str]) -> None:
    purpose = "Train from a preset. `rlkit train ppo --help` adds hyperparameters."
    parser = Parser("train ALGORITHM [ENV]", purpose, arguments)
    flags.add_options(parser, OPTIONS)
    experiment: dict[str, Any] = {}
    if (taken := parser.take_experiment()) is not None:
        experiment = _one_run(*taken)
    else:
        parser.add_argument("algorithm", help="see `rlkit list`; or --import an experiment")
        parser.add_argument("env", nargs="?", default=None, help=ENV_HELP)
    slots, declared = [], []
    if (name := experiment.get("algorithm", parser.first_word())) is not None:
        cls = find_algorithm(name)
        slots, declared = object_names(cls), list(cls.hyperparameters.values())
        flags.add_hyperparameters(parser, declared)
    values = parser.read()
    code = flags.to_repeat(parser, values)
    values = experiment | values
    values = flags.imported_modules(parser, declared) | flags.with_objects(parser, values, slots)
    algorithm, env = values.pop("algorithm"), values.pop("env", None)
    trainer, limits = prepare(algorithm, env, values.pop("steps", None), values)
    _run_and_evaluate(trainer, limits.given(), code)


def _one_run(module: str, experiment: dict[str, Any]) -> dict[str, Any]:
    """A module's experiment as the arguments of `rlkit.train`."""
    for key in (*FILE_KEYS, "search"):
        is_single = key in ("algorithm", "env") and type(experiment.get(key)) not in (list, tuple)
        if key in experiment and not is_single:
            command = "tune" if "search" in experiment else "sweep"
            raise UsageError(
                f"The experiment of {module} has `{key}` as only several runs take it. Use "
                f"`rlkit {command} --import {module}`."
            )
    if "algorithm" not in experiment:
        raise UsageError(f'The experiment of {module} has no "algorithm". Add one, such as "ppo".')
    return keywords.read(find_algorithm(experiment["algorithm"]), experiment)


def resume(arguments: list[str]) -> None:
    parser = Parser("resume RUN", "Go on with a run, by default to its last limit.", arguments)
    flags.add_run(parser)
    flags.add_options(parser, (n for n in OPTIONS if n not in loading.FIXED))
    flags.add_members(parser, trains=True)
    if (path := parser.first_word()) is None:
        parser.read()
        raise UsageError("Name the run first: rlkit resume RUN [options].")
    found = find(path)
    if (cls := algorithms().get(found.meta()["policy"].get("algorithm"))) is not None:
        flags.add_hyperparameters(parser, [h for h in cls.hyperparameters.values() if not h.fixed])
    values = parser.read()
    code = flags.to_repeat(parser, values)
    values = flags.with_saved_objects(parser, values, found)
    del values["run"]
    limits = {name: values.pop(name) for name in names("limit") if name in values}
    _run_and_evaluate(loading.load(found, **values), limits, code)


def evaluate(arguments: list[str]) -> None:
    parser = Parser("eval RUN", "Evaluate a saved policy, by default as its run did.", arguments)
    flags.add_run(parser)
    flags.add_options(parser, loading.UNPREFIXED, "eval_")
    parser.add_argument("--video", metavar="FILE", help="also film the policy: an .mp4 or .gif")
    flags.add_options(parser, (*loading.AS_IN_TRAINING, "device", "capture", *loading.OF_WORKERS))
    flags.add_members(parser, trains=False)
    values = flags.to_evaluate(parser, parser.read())
    _print_evaluation(loading.evaluate(**values))
    if "video" in values:
        print(f"Wrote {values['video']}.")


def _run_and_evaluate(trainer: Trainer, limits: dict[str, Any], code: list[str]) -> None:
    """`code` holds the flags that the command to resume must repeat."""
    steps_before = trainer.steps
    with trainer:
        try:
            trainer.run(**limits)
        except (KeyboardInterrupt, SystemExit):
            advice = ""
            if trainer.stop_reason == "signal" and trainer.run_dir is not None:
                advice = f" Go on with: {resume_command(trainer.run_dir)} {shlex.join(code)}"
            say(f"Interrupted at {trainer.totals.in_words()}.{advice}".rstrip())
            raise
        if steps_before and trainer.steps == steps_before:
            flag = str(trainer.stop_reason).replace("_", "-")
            print(f"The run had already reached its limit. To go on, raise --{flag}.")
        totals, seed = trainer.totals, (trainer.recipe or {}).get("seed")
        where = "" if trainer.run_dir is None else f", in {trainer.run_dir}"
        print(f"Trained for {totals.in_words()} in {totals.seconds:.1f} s (seed {seed}{where}).")
        if isinstance(trainer.evaluation, Estimation):
            _print_estimate(trainer.evaluate(log=True))
        elif trainer.evaluation is not None:
            _print_evaluation(trainer.evaluate(log=True))


def _print_estimate(stats: CollectStats) -> None:
    if found := [values[0] for values in stats.metrics.values()]:
        print("Estimated return {:.4g} (90%: {:.4g} to {:.4g})".format(*found))


def _print_evaluation(stats: CollectStats) -> None:
    summary = summarise_evaluation(stats, {"env_steps": 0})
    if not summary["episodes"]:
        print(f"Evaluation: no episode finished in {stats.n_collected_steps:,} steps.")
        return
    print(
        "Evaluation over {episodes} episodes: return {return_mean:.2f} +/- {return_std:.2f} "
        "(min {return_min:.2f}, max {return_max:.2f}), length {length_mean:.1f}".format(**summary)
    )
    # With many agents that return is their sum, which in a zero-sum game says nothing.
    for name, mean in sorted(summary["metrics"].items()):
        if not (name.startswith(("policy/", "self_play/")) and name.count("/") > 1):
            print(f"  {name} {mean:.3g}" if 0 < abs(mean) < 0.01 else f"  {name} {mean:.2f}")
