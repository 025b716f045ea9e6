"""The values that tuning may try for each setting."""

import math
from collections.abc import Mapping
from typing import Any

from rlkit.experiment import keywords, options
from rlkit.experiment.training import keyword_names
from rlkit.redaction import hide

_USUAL: dict[str, Any] = {
    "lr": "log:1e-5,1e-2",
    "gamma": [0.9, 0.95, 0.98, 0.99, 0.995, 0.999],
    "gae_lambda": [0.8, 0.9, 0.95, 0.98, 1.0],
}


def usual(cls: Any, fixed: Mapping[str, Any]) -> dict[str, Any]:
    return {n: each for n, each in _USUAL.items() if n in cls.hyperparameters and n not in fixed}


def distributions(optuna: Any, cls: Any, search: Mapping[str, Any]) -> dict[str, Any]:
    """A list becomes a choice among its positions, since Optuna takes only plain scalars."""
    keywords.check_names(cls, search, keyword_names(cls))
    made = {}
    for name, entry in search.items():
        if isinstance(entry, list | tuple) and entry:
            for choice in entry:
                keywords.read(cls, {name: choice})
            made[name] = optuna.distributions.CategoricalDistribution(range(len(entry)))
            continue
        low, high, is_log = _range(name, entry)
        ends = [keywords.read(cls, {name: end})[name] for end in (low, high)]
        option = options.OPTIONS.get(name)
        if isinstance(ends[0], int) or (option is not None and option.parse is options.whole):
            made[name] = optuna.distributions.IntDistribution(int(low), int(high), log=is_log)
        else:
            made[name] = optuna.distributions.FloatDistribution(low, high, log=is_log)
    return made


def values(search: Mapping[str, Any], drawn: Mapping[str, Any]) -> dict[str, Any]:
    """Floats keep four digits, so that a preset reads well and is exactly what was run."""
    return {
        name: search[name][value]
        if isinstance(search[name], list | tuple)
        else (float(f"{value:.4g}") if isinstance(value, float) else value)
        for name, value in drawn.items()
    }


def _range(name: str, entry: Any) -> tuple[float, float, bool]:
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
