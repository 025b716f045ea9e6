"""The number by which a run's best checkpoint is chosen and its target is judged."""

import warnings
from collections.abc import Iterable, Mapping
from statistics import fmean

from rlkit.multiagent.against_random import is_zero_sum
from rlkit.run_files import (
    AGAINST_RANDOM,
    RETURN,
    SUCCESS_RATE,
    broken_limits,
    score_of,
    split_score,
)
from rlkit.spelling import suggestion
from rlkit.trainer.logging.record import EvaluationResult, Totals

_FEWEST_EPISODES = 10
"""One lucky episode at the start of a run is not a mean."""
_OF_GAMES = (f"{AGAINST_RANDOM}/", "self_play/")


class Score:
    """`name` is "return" or an episode metric, after a "-" if less is better.

    None stands for the return or, in a zero-sum game, the return against random play.
    """

    def __init__(self, name: str | None = None) -> None:
        if name is not None and not (isinstance(name, str) and name.removeprefix("-")):
            advice = "Give 'return' or the name of a metric, such as 'success_rate'."
            raise TypeError(f"score is {name!r}. {advice}")
        self.name = name
        self.sign, self.metric = split_score(name)
        self._is_awaited = self.metric != RETURN and not self.metric.startswith(_OF_GAMES)
        self.is_against_random = self.metric.startswith(f"{AGAINST_RANDOM}/")

    def check_among(self, metrics: Iterable[str]) -> None:
        """For a run whose episodes can have no metrics but these, success and the return."""
        known = dict.fromkeys([SUCCESS_RATE, *metrics])
        if self.metric not in (RETURN, *known):
            raise ValueError(self._missing("this run's episodes can", known))

    def warn_if_unseen(self, totals: Totals) -> None:
        """Once, and early. It is no error yet, since an env or a hook may report it only rarely."""
        if self._is_awaited and totals.episodes >= _FEWEST_EPISODES:
            self._is_awaited = False
            if self.metric not in totals.recent_metrics:
                said = self._missing("training episodes so far", totals.recent_metrics)
                warnings.warn(f"{said} An evaluation that lacks it stops the run.", stacklevel=4)

    def of_run(self, totals: Totals, evaluates: bool, limits: Mapping[str, float]) -> float | None:
        """By the latest evaluation if the run `evaluates`, and else by recent training episodes.

        None too if those episodes break one of the `limits` on their mean costs.
        """
        if not evaluates:
            value, recent = self.of_training(totals), totals.recent_metrics
            costs = {key: fmean(recent[key]) for key in limits if key in recent}
        elif totals.evaluation is None:
            return None
        else:
            value, costs = self.of_evaluation(totals.evaluation), totals.evaluation["metrics"]
        return None if broken_limits(costs, limits) else value

    def of_evaluation(self, evaluation: EvaluationResult) -> float | None:
        """None if no episode finished. Raises if those that did have no such metric."""
        value = score_of(evaluation, self.name)
        if value is None and evaluation["episodes"]:
            raise ValueError(self._missing("evaluation episodes", evaluation["metrics"]))
        return value

    def of_training(self, totals: Totals) -> float | None:
        """Over the recent episodes; None while they are too few."""
        if self.metric == RETURN:
            values = totals.recent_returns
            is_judged = self.name is None and len(values) >= _FEWEST_EPISODES
            if is_judged and is_zero_sum(values, totals.recent_metrics):
                raise ValueError(
                    "target_return cannot go by training episodes in a zero-sum game: the agents' "
                    "returns add up to 0 however well they play. Give eval_every, to go by the "
                    "return against random play, or a score such as 'agent/NAME/return'."
                )
        else:
            values = totals.recent_metrics.get(self.metric, [])
            if not values and totals.episodes >= _FEWEST_EPISODES:
                raise ValueError(self._missing("training episodes", totals.recent_metrics))
        return self.sign * sum(values) / len(values) if len(values) >= _FEWEST_EPISODES else None

    def _missing(self, episodes: str, metrics: Iterable[str]) -> str:
        known = [RETURN, *metrics]
        if self.metric == SUCCESS_RATE:
            remedy = " Have the env set info['is_success'], true or false, at each episode's end."
        elif self.is_against_random:
            remedy = " Only an evaluation of many agents has it: give eval_every."
        else:
            summing = " To sum a key of the env's info, name it in info_metrics too."
            remedy = suggestion(self.metric, known) or summing
        return f"score is {self.name!r}, but {episodes} have only {', '.join(known)}.{remedy}"
