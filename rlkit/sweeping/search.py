"""Draws the candidates of `rlkit.tune` with Optuna, from the values that each setting may take."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from rlkit.experiment import keywords, options
from rlkit.experiment.config import OPTIONS
from rlkit.experiment.training import find_algorithm, keyword_names
from rlkit.policy import BasePolicy
from rlkit.redaction import hide
from rlkit.sweeping.records import read_record, write_record
from rlkit.sweeping.trial import Trial, describe

_RANDOM_CANDIDATES = 8
_USUAL: dict[str, Any] = {
    "lr": "log:1e-5,1e-2",
    "gamma": [0.9, 0.95, 0.98, 0.99, 0.995, 0.999],
    "gae_lambda": [0.8, 0.9, 0.95, 0.98, 1.0],
}


class Search:
    """`table` has a range or a list by setting. If empty, the usual ones that `base` lacks."""

    def __init__(self, optuna: ModuleType, base: Trial, table: dict[str, Any]) -> None:
        cls = find_algorithm(base.algorithm)
        usual = [n for n in _USUAL if n in cls.hyperparameters and n not in base.keywords]
        self._optuna, self._table = optuna, table or {name: _USUAL[name] for name in usual}
        if not self._table:
            raise ValueError("There is nothing to tune. Add a table `search`, or give --search.")
        keywords.check_names(cls, self._table, keyword_names(cls))
        self._distributions = {name: self._distribution(cls, name) for name in self._table}
        self._asked: dict[int, object] = {}
        with self._quiet():
            self._study = self._optuna.create_study(direction="maximize")

    def ask(self, number: int, root: Path) -> dict[str, Any]:
        """A candidate's values. One that `root` knows gets them again, so a search can go on."""
        if number == 0:
            return {}
        file, table, study = root / "candidates" / f"{number}.json", self._table, self._study
        if (record := read_record(file)) is not None:
            if record.get("search") != describe(table):
                raise FileExistsError(f"{root} holds another search. Choose another run_dir.")
            study.enqueue_trial(record["drawn"])
        samplers = self._optuna.samplers
        study.sampler = samplers.TPESampler(seed=number, n_startup_trials=_RANDOM_CANDIDATES)
        with self._quiet():
            asked = self._asked[number] = study.ask(self._distributions)
        write_record(file, {"search": describe(table), "drawn": asked.params})
        return {name: _value(table[name], drawn) for name, drawn in asked.params.items()}

    def tell(self, number: int, score: float | None) -> None:
        if number in self._asked:
            state = self._optuna.trial.TrialState.FAIL if score is None else None
            with self._quiet():
                self._study.tell(self._asked.pop(number), score, state)

    def _distribution(self, cls: type[BasePolicy], name: str) -> object:
        entry, kinds = self._table[name], self._optuna.distributions
        if isinstance(entry, list | tuple) and entry:
            for choice in entry:
                keywords.read(cls, {name: choice})
            return kinds.CategoricalDistribution(range(len(entry)))  # Optuna takes only scalars
        low, high, is_log = _range(name, entry)
        ends = [keywords.read(cls, {name: end})[name] for end in (low, high)]
        option = OPTIONS.get(name)
        if isinstance(ends[0], int) or (option is not None and option.parse is options.whole):
            return kinds.IntDistribution(int(low), int(high), log=is_log)
        return kinds.FloatDistribution(low, high, log=is_log)

    @contextmanager
    def _quiet(self) -> Iterator[None]:
        logging = self._optuna.logging
        level = logging.get_verbosity()
        logging.set_verbosity(logging.ERROR)
        try:
            yield
        finally:
            logging.set_verbosity(level)


def _value(entry: object, drawn: Any) -> object:
    if isinstance(entry, list | tuple):
        return entry[drawn]
    # Floats keep four digits, so that a preset reads well and is exactly what was run.
    return float(f"{drawn:.4g}") if isinstance(drawn, float) else drawn


def _range(name: str, entry: object) -> tuple[float, float, bool]:
    scale, _, ends = str(entry).partition(":")
    try:
        low, high = map(float, ends.split(","))
    except ValueError:
        scale = ""
    if scale not in ("log", "uniform"):
        raise ValueError(
            f'To search {name}, give "log:LOW,HIGH", "uniform:LOW,HIGH" or a list of values, not '
            f"{hide({name: entry})[name]!r}."
        )
    if not -math.inf < low < high < math.inf or (scale == "log" and low <= 0):
        raise ValueError(f"The range of {name} must rise, and on a log scale start above 0.")
    return low, high, scale == "log"
