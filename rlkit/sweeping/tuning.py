"""`rlkit.tune`: searches hyperparameters with Optuna, and writes the best as a preset."""

import copy
import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from rlkit.atomic import replace_file
from rlkit.checks import check_count, check_path
from rlkit.experiment import files, keywords, options, preset
from rlkit.experiment.training import find_algorithm, object_names
from rlkit.extras import require
from rlkit.policy.hyperparameters import without_effect
from rlkit.redaction import hide
from rlkit.sweeping import space
from rlkit.sweeping.experiment import Experiment, Source
from rlkit.sweeping.records import read_record, write_record
from rlkit.sweeping.running import Runner, open_runner
from rlkit.sweeping.trial import Outcome, Trial, describe, settled
from rlkit.trainer.schedules import Schedule

FIRST_SEED = 100
"""Away from a sweep's, so that a result is not reported on the seeds that it was tuned on."""
_HEADER = "# Written by rlkit tune."
_OF_ONE_RUN = ("preset", "encoding", "progress", "dataset", "offline_steps", "scaled_actions")
_RANDOM_CANDIDATES = 8


class Score(NamedTuple):
    """Means over the seeds, in the order by which candidates are ranked."""

    value: float
    evaluation_return: float
    training_return: float
    name: str


def tune(
    experiment: Source,
    out: Any,
    run_dir: Any = None,
    *,
    candidates: int = 20,
    jobs: int | None = None,
    cluster: str | None = None,
    modules: Sequence[str] = (),
    progress: bool = True,
    **overrides: Any,
) -> dict[str, Any]:
    """Try settings from the experiment's `search` table, and write the best to the preset `out`.

    Candidate 0 is the experiment as it stands, so the result is never worse on the tuning seeds.
    Returns the values that won: none, if candidate 0 did. The other arguments are those of `sweep`.
    """
    optuna = require("optuna", "tune", "Tuning")
    path, count = _check_out(out), check_count("candidates", candidates)
    plan = Experiment(experiment, overrides, modules)
    search = _take_search(plan)
    base = plan.trials(FIRST_SEED)
    with plan.blamed():
        if len({trial.home for trial in base}) > 1:
            raise ValueError("Tuning takes one algorithm and one env, with `search` and no grid.")
        cls = find_algorithm(base[0].algorithm)
        search = search or space.usual(cls, base[0].keywords)
        if not search:
            raise ValueError("There is nothing to tune. Add a table `search`, or give --search.")
        distributions = space.distributions(optuna, cls, search)

    tried: list[tuple[Score, dict[str, Any], Trial]] = []
    with _quiet(optuna), open_runner(run_dir, jobs, cluster, modules, progress) as runner:
        study = optuna.create_study(direction="maximize")
        together = math.ceil(runner.width(base) / len(base))
        for first in range(0, count + 1, together):
            numbers = range(first, min(first + together, count + 1))
            asked = [_ask(optuna, study, distributions, search, runner, n) for n in numbers]
            chosen = [space.values(search, each.params) if each else {} for each in asked]
            groups = [_candidate(plan, *pair) for pair in zip(numbers, chosen, strict=True)]
            outcomes = iter(runner.run([trial for group in groups for trial in group]))
            for number, question, values, group in zip(numbers, asked, chosen, groups, strict=True):
                score = _score([next(outcomes) for _ in group])
                if score is not None:
                    tried.append((score, values, group[0]))
                if question is not None:
                    # A failure counts as the worst so far, or the search would keep going there.
                    worst = min((each[0][0] for each in tried), default=math.nan)
                    _tell(optuna, study, question, worst if score is None else score[0])
                said = "no score" if score is None else f"{score.name} {score.value:.2f}"
                runner.say(f"Candidate {number} of {count}: {said} with {in_words(values)}")
    if not tried:
        raise ValueError("No candidate finished with a return, so no preset was written.")
    score, values, trial = max(tried, key=lambda each: each[0])
    reached = f"mean {' '.join(score.name.split())} {score.value:.6g}"
    remark = f"Best of {count + 1} candidates: {reached} on {len(base)} seed(s)."
    text = _preset_text(trial, remark)
    replace_file(path, lambda file: file.writelines([text.encode()]))
    return keywords.read(cls, values)


def _check_out(out: Any) -> Path:
    path = check_path("out", out)
    if path.suffix.lower() != ".toml":
        raise ValueError(f"The preset is TOML, so its name must end in .toml, and {path} does not.")
    if path.exists() and not path.read_bytes().startswith(_HEADER.encode()):
        raise FileExistsError(
            f"{path} exists, and rlkit tune did not write it. Choose another out."
        )
    return path


def _take_search(plan: Experiment) -> dict[str, Any]:
    """An override that fixes a setting takes it out of the file's search."""
    with plan.blamed():
        own, given = (each.pop("search", None) or {} for each in (plan.table, plan.overrides))
        if not isinstance(own, Mapping) or not isinstance(given, Mapping):
            raise ValueError("search must be a table of settings, each with a range or a list.")
        if "criteria" in plan.table or "criteria" in plan.overrides:
            raise ValueError("`criteria` have no effect on tuning. Leave them out.")
        if plan.path is not None:
            plan.check_runs_no_code({"grid": own})
    return {**{name: each for name, each in own.items() if name not in plan.overrides}, **given}


def _ask(
    optuna: Any, study: Any, distributions: Any, search: Any, runner: Runner, number: int
) -> Any:
    """A candidate that the folder knows gets the values that it had, so a search can go on."""
    if number == 0:
        return None
    file = runner.root / "candidates" / f"{number}.json"
    if (record := read_record(file)) is not None:
        if record.get("search") != describe(search):
            raise FileExistsError(f"{runner.root} holds another search. Choose another run_dir.")
        study.enqueue_trial(record["drawn"])
    study.sampler = optuna.samplers.TPESampler(seed=number, n_startup_trials=_RANDOM_CANDIDATES)
    question = study.ask(distributions)
    write_record(file, {"search": describe(search), "drawn": question.params})
    return question


def _tell(optuna: Any, study: Any, question: Any, value: float) -> None:
    if math.isnan(value):
        study.tell(question, state=optuna.trial.TrialState.FAIL)
    else:
        study.tell(question, value)


def _candidate(plan: Experiment, number: int, values: Mapping[str, Any]) -> list[Trial]:
    changed, name = copy.copy(plan), f"candidate-{number}"
    changed.overrides = {**plan.overrides, **values}
    return [
        dataclasses.replace(trial, method=name, home=trial.home.with_name(name), criteria={})
        for trial in changed.trials(FIRST_SEED)
    ]


def _score(outcomes: Sequence[Outcome]) -> Score | None:
    scores = [each.score for each in outcomes if each.score is not None]
    if len(scores) < len(outcomes):
        return None
    evaluation = fmean(each.evaluation_return or 0.0 for each in outcomes)
    training = fmean(each.training_return or 0.0 for each in outcomes)
    return Score(fmean(scores), evaluation, training, outcomes[0].score_name)


def in_words(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in hide(values).items()) or "nothing changed"


def _preset_text(trial: Trial, remark: str) -> str:
    """Complete, so that it means the same whatever becomes of rlkit's own presets."""
    cls, given = find_algorithm(trial.algorithm), dict(trial.keywords)
    values, secret = _without_secrets(settled(trial.algorithm, trial.env, given))
    idle = [name for name in without_effect(cls, values) if name not in given]
    left_out = (*object_names(cls), *keywords.NEVER_FROM_A_FILE, *idle, *_OF_ONE_RUN)
    lines = [
        files.toml_line(name, describe(value))
        for name, value in values.items()
        if name not in left_out and (name in options.OPTIONS or name in cls.hyperparameters)
        if not callable(value) or isinstance(value, Schedule)
    ]
    named = [files.toml_line("algorithm", trial.algorithm)] * isinstance(trial.algorithm, str)
    head = [f"{_HEADER} {remark}", f"version = {preset.VERSION}", *named, "", "[default]"]
    notes = [f"# {name} is a secret, and was left out. Give it when you train." for name in secret]
    return "\n".join([*head, *notes, *lines, ""])


def _without_secrets(values: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The rest, and the names of what was left out. The user's env keywords join a preset's."""
    kept, secret, shown = {}, [], hide(values)
    for name, value in values.items():
        if shown[name] is value:
            kept[name] = value
        elif name in ("env_kwargs", "eval_env_kwargs"):
            kept[name] = {key: item for key, item in value.items() if shown[name].get(key) is item}
            secret += [f"{hide(key)!r} of {name}" for key in value if key not in kept[name]]
        else:
            secret.append(name)
    return kept, secret


@contextmanager
def _quiet(optuna: Any) -> Iterator[None]:
    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(level)
