"""The return, length and id of each env's open episode, and a log of the finished ones."""

import numpy as np

from rlkit.data.collecting.stats import CollectStats


class Tally:
    """Counts reported episodes: whole games with unclipped scores, where an env has lives."""

    def __init__(self, num_envs: int) -> None:
        self.returns = np.zeros(num_envs)
        self.lens = np.zeros(num_envs, np.int64)
        self.ids = np.full(num_envs, -1, np.int64)
        """-1 until `number` is called, so that an episode that is never played uses up no id."""
        self.next_id = 0
        self._ones = np.ones(num_envs, np.int64)
        self.steps = 0
        self.episodes = 0
        self.finished_returns: list[np.ndarray] = []
        self.finished_lens: list[np.ndarray] = []
        self.metrics: dict[str, list[float]] = {}

    def report(self, seconds: float) -> CollectStats:
        """Hand over the steps and episodes since the last report."""
        steps, self.steps = self.steps, 0
        if not (self.episodes or self.metrics):
            return CollectStats(steps, 0, seconds)
        stats = CollectStats(
            steps, self.episodes, seconds, self.finished_returns, self.finished_lens, self.metrics
        )
        self.episodes, self.finished_returns, self.finished_lens, self.metrics = 0, [], [], {}
        return stats

    def add(self, envs: np.ndarray | None, score: np.ndarray, real: np.ndarray | None) -> None:
        """Count one step of `envs` (None: all, in order) in the rows that are real."""
        if score.ndim > 1 or self.returns.ndim > 1:
            self._fit(score)
        if real is not None:
            score = score * real if score.ndim == 1 else (score.T * real).T
        if envs is None:
            self.returns += score
            self.lens += self._ones if real is None else real
        else:
            self.returns[envs] += score
            self.lens[envs] += 1 if real is None else real

    def finish(self, envs: np.ndarray) -> None:
        self.episodes += len(envs)
        self.finished_returns.append(self.returns.take(envs, 0))
        self.finished_lens.append(self.lens.take(envs))
        self.drop(envs)

    def drop(self, envs: np.ndarray) -> None:
        self.returns[envs] = 0
        self.lens[envs] = 0
        if self.next_id:
            self.ids[envs] = -1

    def number(self, envs: np.ndarray) -> np.ndarray:
        """Give an id to the episodes of `envs` that have none, and return those envs."""
        envs = envs[self.ids[envs] < 0]
        if len(envs):
            self.ids[envs] = np.arange(self.next_id, self.next_id + len(envs))
            self.next_id += len(envs)
        return envs

    def _fit(self, score: np.ndarray) -> None:
        if score.shape[1:] == self.returns.shape[1:]:
            return
        if self.lens.any() or self.episodes:
            raise ValueError(
                f"The envs' rewards changed shape from {self.returns.shape[1:]} to "
                f"{score.shape[1:]}. Return the same number of rewards at every step."
            )
        self.returns = np.zeros((len(self.lens), *score.shape[1:]))
