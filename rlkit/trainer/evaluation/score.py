"""The number by which a run's best checkpoint is chosen and its target is judged."""

from collections.abc import Iterable

from rlkit.run_files import AGAINST_RANDOM, RETURN, SUCCESS_RATE, score_of, split_score
from rlkit.spelling import suggestion
from rlkit.trainer.logging.record import EvaluationResult, Totals, mean

_FEWEST_EPISODES = 10
"""One lucky episode at the start of a run is not a mean."""


class Score:
    """`name` is "return" or an episode metric, after a "-" if less is better.

    None stands for the return or, in a zero-sum game, the return against random play.
    """

    def __init__(self, name: str | None = None) -> None:
        if name is not None and not (isinstance(name, str) and name.removeprefix("-")):
            raise TypeError(
                f"score is {name!r}. Give 'return' or the name of a metric, such as 'success_rate'."
            )
        self.name = name
        self.sign, self.metric = split_score(name)

    @property
    def is_against_random(self) -> bool:
        return self.metric.startswith(f"{AGAINST_RANDOM}/")

    def of_evaluation(self, evaluation: EvaluationResult) -> float | None:
        """None if no episode finished. Raises if those that did have no such metric."""
        value = score_of(evaluation, self.name)
        if value is None and evaluation["episodes"]:
            raise self._missing("evaluation", evaluation["metrics"])
        return value

    def of_training(self, totals: Totals) -> float | None:
        """Over the recent episodes; None while they are too few."""
        if self.metric == RETURN:
            values = totals.recent_returns
        else:
            values = totals.recent_metrics.get(self.metric, [])
            if not values and totals.episodes >= _FEWEST_EPISODES:
                raise self._missing("training", totals.recent_metrics)
        value = mean(values) if len(values) >= _FEWEST_EPISODES else None
        return None if value is None else self.sign * value

    def _missing(self, kind: str, metrics: Iterable[str]) -> ValueError:
        known = [RETURN, *metrics]
        if self.metric == SUCCESS_RATE:
            remedy = " Have the env set info['is_success'], true or false, at each episode's end."
        elif self.is_against_random:
            remedy = " Only an evaluation of many agents has it: give eval_every."
        else:
            remedy = suggestion(self.metric, known) or (
                " To sum a key of the env's info, name it in info_metrics too."
            )
        return ValueError(
            f"score is {self.name!r}, but {kind} episodes have only {', '.join(known)}.{remedy}"
        )
