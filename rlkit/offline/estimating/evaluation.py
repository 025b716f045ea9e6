"""An evaluation that plays no episodes, for a run whose `score` is "estimate"."""

import time
import warnings
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np

from rlkit.checks import check_optional_count
from rlkit.data import CollectStats
from rlkit.data.collect.protocol import Collecting
from rlkit.data.transforms import Transforms
from rlkit.errors import DatasetError
from rlkit.offline.dataset import Dataset
from rlkit.offline.estimating.api import Estimators
from rlkit.offline.estimating.decisions import Replay, decide
from rlkit.offline.estimating.ensemble import Training
from rlkit.offline.estimating.episodes import Episodes
from rlkit.policy import BasePolicy
from rlkit.policy.global_generators import seeded_globals
from rlkit.policy.protocol import Trainable
from rlkit.trainer import Evaluation
from rlkit.trainer.evaluation.callbacks import EvaluationCallbacks
from rlkit.trainer.evaluation.overrides import Overrides

SCORE = "estimate"
METRICS = (SCORE, f"{SCORE}/low", f"{SCORE}/high")
SCORES = METRICS[:2]
"""A run's `score` may be the estimate, or the lower end of its interval."""


class Estimation(Evaluation):
    """Stands in for an `Evaluation`, with the estimate of fitted Q evaluation as its one return.

    Its metrics are "estimate", and the ends of the 90% interval, "estimate/low" and
    "estimate/high". Weights for which the logs support no estimate get none, with a warning.

    Args:
        dataset: In the policy's spaces, with observations as it sees them.
        every: As for an `Evaluation`, and so are the other arguments.
        horizon: The time limit. By default the length of the longest logged episode.

    Raises:
        DatasetError: If the logs show too few starts of episodes.
    """

    def __init__(
        self,
        dataset: Dataset,
        *,
        every: int | None = None,
        every_iterations: int | None = None,
        deterministic: bool = True,
        hyperparameters: Mapping[str, object] | None = None,
        horizon: int | None = None,
        clip_rewards: str | tuple[float, float] | None = None,
        seed: int = 0,
    ) -> None:
        if not isinstance(dataset, Dataset):
            raise TypeError(f"Estimation needs a Dataset, as read_dataset gives, not {dataset!r}.")
        super().__init__(
            _no_env,
            every=every,
            every_iterations=every_iterations,
            deterministic=deterministic,
            hyperparameters=hyperparameters,
            horizon=int(dataset.lengths.max()) if horizon is None else horizon,
            clip_rewards=clip_rewards,
            seed=seed,
        )
        self.info_metrics = METRICS
        self._episodes = Episodes(dataset, 1.0, self.horizon)

    def join(self, policy: Trainable, collector: Collecting | None, against_random: bool) -> None:
        if not isinstance(policy, BasePolicy):
            raise ValueError("An estimate is of one agent's policy, but this run has several.")

    def run(
        self,
        policy: Any,
        episodes: int | None = None,
        steps: int | None = None,
        deterministic: bool | None = None,
        seed: int | None = None,
        callbacks: EvaluationCallbacks | None = None,
        hyperparameters: Mapping[str, object] | None = None,
    ) -> CollectStats:
        """`steps` are the gradient steps of the fit."""
        if episodes is not None:
            _no_env()
        started, seed = time.perf_counter(), self.seed if seed is None else seed
        greedy = self.deterministic if deterministic is None else deterministic
        transforms = Transforms(clip_rewards=self.clip_rewards)
        with self._overrides(policy, hyperparameters, greedy).applied(policy):
            decisions = decide(policy, self._episodes, transforms, greedy, seed)
        training = Training(
            check_optional_count("steps", steps), None, policy.device, policy.capture
        )
        try:
            found = Estimators(self._episodes, decisions, training, seed=seed).make("fqe")
        except DatasetError as reason:
            warnings.warn(f"These weights get no estimate, as {reason}", stacklevel=2)
            return CollectStats(0, 0, time.perf_counter() - started)
        metrics = {name: [value] for name, value in zip(METRICS, found, strict=True)}
        returns = [np.array([found.value])]
        return CollectStats(0, 0, time.perf_counter() - started, returns, metrics=metrics)

    def settings(self) -> dict[str, Any]:
        names = "every", "every_iterations", "deterministic", "hyperparameters", "horizon", "seed"
        return {"estimator": "fqe", **{name: getattr(self, name) for name in names}}

    def _check_read(self, policy: Trainable, overrides: Overrides, deterministic: bool) -> None:
        def replay(acting: Any) -> Replay:
            return Replay(acting.policy, self._episodes, Transforms(), not acting.explore, 0)

        with seeded_globals(self.seed, "estimate"):
            overrides.check_read(policy, deterministic, replay)


def _no_env(*arguments: object, **keywords: object) -> NoReturn:
    raise ValueError(
        "This run is judged by an estimate from its dataset, and plays no episodes. To play some, "
        "save it and call rlkit.evaluate(saved, env=...)."
    )
