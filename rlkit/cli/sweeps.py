"""`rlkit sweep` and `rlkit tune`."""

import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rlkit.cli import flags
from rlkit.cli.parsing import ENV_HELP, Parser, UsageError
from rlkit.experiment.config import OPTIONS
from rlkit.experiment.env_ids import stay_on_workers
from rlkit.experiment.options import whole
from rlkit.experiment.training import find_algorithm, object_names
from rlkit.naming import module_of
from rlkit.sweeping import criteria, running, tuning
from rlkit.sweeping.attempt import LOG
from rlkit.sweeping.experiment import Experiment, Source
from rlkit.trainer.logging.progress import say

_OF_RUNNING = ("run_dir", "jobs", "cluster", "retries", "smoke", "modules", "progress")


def sweep(arguments: list[str]) -> int:
    parser = _parser("sweep", "Run seeds and settings side by side; again, to go on.", arguments)
    _add_lists(parser, "grid", "try each of these values, as in --grid lr 1e-3 3e-4")
    group = parser.add_argument_group("checking")
    group.add_argument("--smoke", action="store_true", help="one iteration of each; keep nothing")
    group.add_argument("--as-test", action="store_true", help="fail unless the criteria are met")
    parser.add_flag("retries", whole, "new seeds for a trial that does not pass the test", group)
    for name, doc in criteria.CRITERIA.items():
        parser.add_flag(name, float, doc, group)
    source, folder, values = _read(parser)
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
        _default_folder(folder, values)
    outcomes = _run(running.sweep, source, values)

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


def tune(arguments: list[str]) -> None:
    parser = _parser("tune", "Search hyperparameters, and write the best as a preset.", arguments)
    parser.add_argument("--out", metavar="FILE", required=True, help="the preset, a .toml file")
    parser.add_flag("candidates", whole, "how many settings to try (default: 20)")
    _add_lists(parser, "search", "a range or values: --search lr log:1e-5,1e-2 --search epochs 4 8")
    source, folder, values = _read(parser)
    for name, given in values.get("search", {}).items():
        if len(given) == 1 and given[0].startswith(("log:", "uniform:")):
            values["search"][name] = given[0]
    _default_folder(folder, values)
    print(f"Best: {tuning.in_words(_run(tuning.tune, source, values))}.")
    print(f"Train with: rlkit train ALGORITHM ENV --preset {shlex.quote(values['out'])}")


def _parser(command: str, description: str, arguments: list[str]) -> Parser:
    more = f"Flags override the file. `rlkit {command} ppo --help` adds hyperparameters."
    usage = f"{command} (FILE | ALGORITHM ENV... | --import MODULE)"
    parser = Parser(usage, f"{description} {more}", arguments)
    several = ", or several: ppo,a2c" if command == "sweep" else ""
    doc, count = f"TOML or YAML; or a name{several}", "?" if parser.experiments() else None
    parser.add_argument("what", nargs=count, metavar="FILE|ALGORITHM", help=doc)
    parser.add_argument("env", nargs="*", default=[], metavar="ENV", help=ENV_HELP)
    parser.add_argument("--run-dir", metavar="DIR", help="holds the trials; by default runs/NAME")
    parser.add_flag("seeds", _seeds, "how many, or which: 5, or 3,4,7")
    parser.add_flag("jobs", whole, "trials at once; by default, one for each core")
    parser.add_argument("--cluster", metavar="ADDRESS", help="run on this Ray cluster, or auto")
    return parser


def _add_lists(parser: Parser, name: str, doc: str) -> None:
    parser.add_argument(f"--{name}", nargs="+", action="append", metavar=("NAME", "X"), help=doc)


def _seeds(text: str) -> int | list[int]:
    return [whole(part) for part in text.split(",") if part] if "," in text else whole(text)


def _read(parser: Parser) -> tuple[Source, str | None, dict[str, Any]]:
    """The experiment, its own folder if it has one, and the keywords of `sweep` or `tune`."""
    names = [module.__name__ for module in parser.modules]
    flags.add_options(parser, (n for n in OPTIONS if n not in ("seed", "run_dir", "loggers")))
    what = parser.first_word() or ""
    if what.endswith(".py"):
        raise UsageError(f"A file is never run as code. If you trust it, use --import {what[:-3]}.")
    source: Source | None = None
    folder = None
    if (taken := parser.take_experiment()) is not None:
        module, table = taken
        source, folder = table, str(table.pop("run_dir", None) or Path("runs", module))
    elif "." in what or Path(what).is_file():
        source, folder = what, str(Path("runs", Path(what).stem))
    if source is not None:
        experiment = Experiment(source, {"encoding": [None, *parser.peek("--encoding")][-1]}, names)
        named = [part.get("algorithm", []) for part in experiment.parts().values()]
        listed = [name for each in named for name in (each if isinstance(each, list) else [each])]
        with experiment.blamed():
            classes = list(map(find_algorithm, listed))
    else:
        classes = [find_algorithm(name) for name in what.split(",")] if what else []
    if declared := {name: each for cls in classes for name, each in cls.hyperparameters.items()}:
        flags.add_hyperparameters(parser, declared.values())
    values = parser.read()
    what, envs = values.pop("what", ""), values.pop("env")
    if source is not None and envs:
        raise UsageError(f"{what} names its own env. Leave {envs[0]} out.")
    for key in values.keys() & {"grid", "search"}:
        values[key] = {name.replace("-", "_"): given for name, *given in values[key]}
    if not stay_on_workers(values):  # Each trial's process must register these envs too.
        names += filter(None, map(module_of, [*envs, values.get("eval_env")]))
    slots = [name for cls in classes for name in object_names(cls) if name != "env"]
    values = flags.with_objects(parser, values, slots)
    values = flags.imported_modules(parser, declared.values()) | values
    if source is None:
        source = {"algorithm": what.split(","), "env": envs or None}
    return source, folder, {**values, "modules": names}


def _default_folder(folder: str | None, values: dict[str, Any]) -> None:
    if "run_dir" not in values:
        if folder is None:
            raise UsageError("Say where the trials go: --run-dir DIR.")
        values["run_dir"] = folder


def _run(function: Callable[..., Any], source: Source, values: dict[str, Any]) -> Any:
    try:
        return function(source, **values)
    except (KeyboardInterrupt, SystemExit):
        if values.get("run_dir") and not values.get("smoke"):
            say("Interrupted. The same command goes on from here.")
        raise
