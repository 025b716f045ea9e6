"""The return, length and id of each env's open episode, and a log of the finished ones."""

import numpy as np

from rlkit.data.collect.info_metrics import InfoSums, pad_success
from rlkit.data.collect.stats import CollectStats
from rlkit.data.jit import light_kernel
from rlkit.run_files import SUCCESS_RATE


class Tally:
    """Counts reported episodes: whole games with unclipped scores, where an env has lives."""

    def __init__(self, num_envs: int, info_metrics: tuple[str, ...] = ()) -> None:
        self.info_sums = InfoSums(info_metrics, num_envs) if info_metrics else None
        self.returns = np.zeros(num_envs)
        self.lens = np.zeros(num_envs, np.int64)
        self.ids = np.full(num_envs, -1, np.int64)
        """-1 until `number` is called, so that an episode that is never played uses up no id."""
        self.next_id = 0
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
        if self.metrics:
            pad_success(self.metrics, self.episodes)
        stats = CollectStats(
            steps, self.episodes, seconds, self.finished_returns, self.finished_lens, self.metrics
        )
        self.episodes, self.finished_returns, self.finished_lens, self.metrics = 0, [], [], {}
        return stats

    def add(self, envs: np.ndarray, score: np.ndarray, real: np.ndarray | None) -> None:
        """Count one step of `envs` in the rows that are real."""
        if score.ndim > 1 or self.returns.ndim > 1:
            self._fit(score)
        count_step(self.returns, self.lens, envs, score, real)

    def measure(self, envs: np.ndarray, success: np.ndarray | None) -> dict[str, list[float]]:
        """What the infos say of the episodes that `envs` are about to finish."""
        metrics = {} if self.info_sums is None else self.info_sums.finish(envs)
        if success is not None:
            metrics[SUCCESS_RATE] = success.tolist()
            self.metrics.setdefault(SUCCESS_RATE, [])
        pad_success(self.metrics, self.episodes)
        return metrics

    def finish(self, envs: np.ndarray) -> None:
        self.episodes += len(envs)
        returns, lens = np.empty((len(envs), *self.returns.shape[1:])), np.empty(len(envs), int)
        _hand_over(self.returns, self.lens, self.ids, envs, returns, lens)
        self.finished_returns.append(returns)
        self.finished_lens.append(lens)

    def drop(self, envs: np.ndarray) -> None:
        self.returns[envs] = 0
        self.lens[envs] = 0
        if self.info_sums is not None:
            self.info_sums.drop(envs)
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


@light_kernel
def _hand_over(
    returns: np.ndarray,
    lens: np.ndarray,
    ids: np.ndarray,
    envs: np.ndarray,
    final_returns: np.ndarray,
    final_lens: np.ndarray,
) -> None:
    """Move out the counts of envs that `count_step` has accepted."""
    width = returns.size // len(lens)
    for row in range(len(envs)):
        env = envs[row]
        final_lens[row], lens[env], ids[env] = lens[env], 0, -1
        for k in range(width):
            final_returns.flat[row * width + k] = returns.flat[env * width + k]
            returns.flat[env * width + k] = 0


@light_kernel
def count_step(
    returns: np.ndarray,
    lens: np.ndarray,
    envs: np.ndarray,
    score: np.ndarray,
    real: np.ndarray | None,
) -> None:
    width = returns.size // len(lens)
    if score.size != len(envs) * width or (real is not None and len(real) != len(envs)):
        raise ValueError("The envs did not return one reward each. Return one row per env id.")
    for row in range(len(envs)):
        env = envs[row]
        if not 0 <= env < len(lens):
            raise IndexError("The envs returned an env id that is out of range.")
        if real is None or real[row]:
            lens[env] += 1
            for k in range(width):
                returns.flat[env * width + k] += score.flat[row * width + k]
