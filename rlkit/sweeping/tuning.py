"""`rlkit.tune`: searches hyperparameters with Optuna, and writes the best as a preset."""

import copy
import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from rlkit.atomic import replace_bytes
from rlkit.checks import check_count
from rlkit.experiment import keywords
from rlkit.experiment.training import find_algorithm
from rlkit.extras import require
from rlkit.redaction import hide
from rlkit.run_files import excess_cost
from rlkit.sweeping.experiment import Experiment, Source
from rlkit.sweeping.running import Runner
from rlkit.sweeping.search import Search
from rlkit.sweeping.trial import Outcome, Trial
from rlkit.sweeping.tuned_preset import check_out, preset_text

FIRST_SEED = 100
"""Away from a sweep's, so that a result is not reported on the seeds that it was tuned on."""
_OVER = ", over the cost limit,"


class Score(NamedTuple):
    """Means over the seeds, in the order by which candidates are ranked."""

    keeping: float
    """0 if every seed kept its limits on cost, and the lower the further they were over them."""
    value: float
    evaluation_return: float
    training_return: float
    name: str


def tune(
    experiment: Source,
    out: str | os.PathLike[str],
    run_dir: str | os.PathLike[str] | None = None,
    *,
    candidates: int = 20,
    jobs: int | None = None,
    cluster: str | None = None,
    modules: Sequence[str] = (),
    progress: bool = True,
    **overrides: object,
) -> dict[str, Any]:
    """Try settings from the experiment's `search` table, and write the best to the preset `out`.

    Candidate 0 is the experiment as it stands, so the result is never worse on the tuning seeds.

    Args:
        out: A .toml file that does not exist, or that an earlier search wrote.
        candidates: How many settings to try. The other arguments are those of `sweep`.

    Returns:
        The values that won: none, if candidate 0 did.

    Raises:
        ValueError: The experiment has a mistake, or no candidate finished with a score.
        FileExistsError: `out` is another file, or `run_dir` holds another search.
    """
    optuna = require("optuna", "tune", "Tuning")
    path, count = check_out(out), check_count("candidates", candidates)
    plan = Experiment(experiment, overrides, modules)
    table = _take_search(plan)
    base = plan.trials(FIRST_SEED)
    with plan.blamed():
        if len({trial.home for trial in base}) > 1:
            raise ValueError("Tuning takes one algorithm and one env, with `search` and no grid.")
        search = Search(optuna, base[0], table)

    tried: list[tuple[Score, dict[str, Any], Trial]] = []
    with Runner(run_dir, jobs, cluster, modules, progress).open() as runner:
        together = math.ceil(runner.width(base) / len(base))
        for first in range(0, count + 1, together):
            numbers = range(first, min(first + together, count + 1))
            chosen = [search.ask(number, runner.root) for number in numbers]
            groups = [_candidate(plan, *pair) for pair in zip(numbers, chosen, strict=True)]
            outcomes = iter(runner.run([trial for group in groups for trial in group]))
            for number, values, group in zip(numbers, chosen, groups, strict=True):
                score = _score([next(outcomes) for _ in group])
                if score is not None:
                    tried.append((score, values, group[0]))
                search.tell(number, _objective(score, [each[0].value for each in tried]))
                said = "no score" if score is None else f"{score.name} {score.value:.2f}"
                said += _OVER * bool(score and score.keeping)
                runner.say(f"Candidate {number} of {count}: {said} with {in_words(values)}")
    if not tried:
        raise ValueError("No candidate finished with a return, so no preset was written.")
    score, values, trial = max(tried, key=lambda each: each[0])
    reached = f"mean {' '.join(score.name.split())} {score.value:.6g}"
    reached += _OVER * bool(score.keeping)
    remark = f"Best of {count + 1} candidates: {reached} on {len(base)} seed(s)."
    replace_bytes(path, preset_text(trial, remark).encode())
    return keywords.read(find_algorithm(trial.algorithm), values)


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


def _candidate(plan: Experiment, number: int, values: Mapping[str, Any]) -> list[Trial]:
    changed, name = copy.copy(plan), f"candidate-{number}"
    changed.overrides = {**plan.overrides, **values}
    trials = changed.trials(FIRST_SEED)
    home = trials[0].home.with_name(name)
    return [dataclasses.replace(each, method=name, home=home, criteria={}) for each in trials]


def _score(outcomes: Sequence[Outcome]) -> Score | None:
    scores = [each.score for each in outcomes if each.score is not None]
    if len(scores) < len(outcomes) or any(map(math.isnan, scores)):
        return None
    evaluation = fmean(each.evaluation_return or 0.0 for each in outcomes)
    training = fmean(each.training_return or 0.0 for each in outcomes)
    excess = fmean(excess_cost(each.metrics, each.cost_limits) for each in outcomes)
    return Score(-excess, fmean(scores), evaluation, training, outcomes[0].score_name)


def _objective(score: Score | None, values: Sequence[float]) -> float | None:
    """What the search is told, given all values so far.

    A failure counts as the worst of them, or the search would keep going there. A broken limit
    counts as less, by up to their range.
    """
    if score is None:
        return min(values, default=None)
    if not score.keeping:
        return score.value
    return min(values) + (max(values) - min(values) or 1) * math.tanh(score.keeping)


def in_words(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in hide(values).items()) or "nothing changed"
