"""`rlkit sweep` and `rlkit tune`."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rlkit.cli import flags
from rlkit.cli.parsing import Parser, UsageError, add_flag, import_modules
from rlkit.experiment import files, options
from rlkit.experiment.preset import registered_name
from rlkit.experiment.training import find_algorithm, object_names
from rlkit.naming import module_of
from rlkit.sweeping import criteria, running, tuning
from rlkit.sweeping.attempt import LOG
from rlkit.sweeping.experiment import Experiment, Source
from rlkit.trainer.logging.progress import say

_OF_RUNNING = ("run_dir", "jobs", "cluster", "retries", "smoke", "modules", "progress")


def sweep(arguments: list[str]) -> int:
    parser = _parser("sweep", "Run seeds and settings side by side. Run it again to go on.")
    _add_lists(parser, "grid", "try each of these values, as in --grid lr 1e-3 3e-4")
    group = parser.add_argument_group("checking")
    group.add_argument("--smoke", action="store_true", help="one iteration of each; keep nothing")
    group.add_argument("--as-test", action="store_true", help="fail unless the criteria are met")
    add_flag(group, "retries", options.whole, "new seeds for a trial that does not pass the test")
    for name, doc in criteria.CRITERIA.items():
        add_flag(group, name, float, doc)
    source, values = _read(parser, arguments)
    values["criteria"] = {name: values.pop(name) for name in criteria.CRITERIA if name in values}
    is_test, is_smoke = values.pop("as_test", False), values.get("smoke", False)
    if is_test and is_smoke:
        raise UsageError("One iteration cannot be judged. Give --smoke or --as-test, not both.")
    if "retries" in values and not is_test:
        raise UsageError("--retries has no effect without --as-test.")
    if is_test:
        overrides = {name: value for name, value in values.items() if name not in _OF_RUNNING}
        for trial in Experiment(source, overrides, values["modules"]).trials():
            if not trial.criteria:
                raise UsageError(
                    f"--as-test has nothing to judge {trial.method} by. Give --min-return, or a "
                    "table `criteria` in the file."
                )
    elif not is_smoke:  # a test that found an earlier result there would test nothing
        _default_folder(source, values)
    with _resumable(values):
        outcomes = running.sweep(source, **values)

    failed = [each for each in outcomes if each.error is not None]
    missed = [each for each in outcomes if each.shortfalls]
    for each in (*failed, *missed):
        log = f" See {each.run_dir / LOG}" if each.run_dir and each.error else ""
        why = each.error or " and ".join(each.shortfalls)
        print(f"{each.method} on {each.env}, seed {each.seed}: {why}{log}")
    good = f"{len(outcomes) - len(failed) - len(missed) * is_test} of {len(outcomes)} trials"
    print(f"{good} {'passed' if is_test else 'ran one iteration' if is_smoke else 'finished'}.")
    if values.get("run_dir") and not is_smoke and len(failed) < len(outcomes):
        print(f"Compare them with: rlkit report {shlex.quote(values['run_dir'])} --out report.html")
    return 1 if failed or (is_test and missed) else 0


def tune(arguments: list[str]) -> int:
    parser = _parser("tune", "Search hyperparameters with Optuna, and write the best as a preset.")
    parser.add_argument("--out", metavar="FILE", required=True, help="the preset, a .toml file")
    add_flag(parser, "candidates", options.whole, "how many settings to try (default: 20)")
    _add_lists(parser, "search", "a range or values: --search lr log:1e-5,1e-2 --search epochs 4 8")
    source, values = _read(parser, arguments)
    for name, given in values.get("search", {}).items():
        if len(given) == 1 and given[0].startswith(("log:", "uniform:")):
            values["search"][name] = given[0]
    _default_folder(source, values)
    with _resumable(values):
        best = tuning.tune(source, **values)
    print(f"Best: {tuning.in_words(best)}.")
    print(f"Train with: rlkit train ALGORITHM ENV --preset {shlex.quote(values['out'])}")
    return 0


def _parser(command: str, description: str) -> Parser:
    more = f"Flags override the file. `rlkit {command} ppo --help` adds hyperparameters."
    parser = Parser(command, f"{description} {more}")
    parser.usage = f"rlkit {command} FILE [options]\n       rlkit {command} ALGORITHM ENV [options]"
    several = ", or several: ppo,a2c" if command == "sweep" else ""
    parser.add_argument(
        "what", metavar="FILE|ALGORITHM", help=f".toml or .yaml; or a name{several}"
    )
    parser.add_argument("env", nargs="*", default=[], metavar="ENV", help=flags.ENV_HELP)
    parser.add_argument("--run-dir", metavar="DIR", help="holds the trials; for a file, runs/NAME")
    add_flag(parser, "seeds", _seeds, "how many, or which: 5, or 3,4,7")
    add_flag(parser, "jobs", options.whole, "trials at once; by default, one for each core")
    parser.add_argument("--cluster", metavar="ADDRESS", help="run on this Ray cluster, or auto")
    return parser


def _add_lists(parser: Parser, name: str, doc: str) -> None:
    parser.add_argument(f"--{name}", nargs="+", action="append", metavar=("NAME", "X"), help=doc)


def _seeds(text: str) -> int | list[int]:
    if "," not in text:
        return options.whole(text)
    return [options.whole(part) for part in text.split(",") if part]


def _read(parser: Parser, arguments: list[str]) -> tuple[Source, dict[str, Any]]:
    """The experiment, and the keywords of `sweep` or `tune`."""
    modules = import_modules(arguments)
    names = [module.__name__ for module in modules]
    flags.add_options(parser, (name for name in options.OPTIONS if name not in ("seed", "run_dir")))
    what = flags.first_word([word for word in arguments if word not in ("--smoke", "--as-test")])
    is_file = what is not None and (files.is_file_name(what) or "." in what or Path(what).is_file())
    if is_file:
        classes = _algorithms_in(what, names, _encoding(arguments))
    else:
        classes = [find_algorithm(name) for name in what.split(",")] if what else []
    declared = {name: each for cls in classes for name, each in cls.hyperparameters.items()}
    if declared:
        flags.add_hyperparameters(parser, declared.values())
    values = parser.read(arguments)
    what, envs = values.pop("what"), values.pop("env")
    if is_file and envs:
        raise UsageError(f"{what} names its own env. Leave {envs[0]} out.")
    for key in ("grid", "search"):
        if key in values:
            values[key] = {name.replace("-", "_"): given for name, *given in values[key]}
    # Each trial's process must register these envs too.
    names += filter(None, map(module_of, [*envs, values.get("eval_env")]))
    slots = [name for cls in classes for name in object_names(cls) if name != "env"]
    values = flags.with_objects(values, modules, slots)
    source = what if is_file else {"algorithm": what.split(","), "env": envs or None}
    return source, {**values, "modules": names}


def _encoding(arguments: list[str]) -> str | None:
    """The file is read before the other flags are, since it decides what those may be."""
    parser = Parser("sweep", "", imports=False)
    parser.add_argument("--encoding", default=None)
    rest = [word for word in arguments if word not in ("-h", "--help")]
    return parser.parse_known_args(rest)[0].encoding


def _algorithms_in(file: Any, modules: Sequence[str], encoding: str | None) -> list[Any]:
    """Their hyperparameters become flags."""
    experiment = Experiment(file, {"encoding": encoding}, modules)
    named = [part.get("algorithm", []) for part in experiment.parts().values()]
    with experiment.blamed():
        return [
            find_algorithm(registered_name(name))
            for each in named
            for name in (each if isinstance(each, list) else [each])
        ]


def _default_folder(source: Source, values: dict[str, Any]) -> None:
    if "run_dir" not in values:
        if not isinstance(source, str):
            raise UsageError("Say where the trials go: --run-dir DIR.")
        values["run_dir"] = str(Path("runs", Path(source).stem))


@contextmanager
def _resumable(values: dict[str, Any]) -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        if values.get("run_dir") and not values.get("smoke"):
            say("Interrupted. The same command goes on from here.")
        raise
