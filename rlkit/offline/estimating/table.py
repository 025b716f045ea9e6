"""Fitted Q evaluation with a value for each state and action, whose least squares are exact."""

from collections.abc import Iterator

import numpy as np

from rlkit.errors import DatasetError
from rlkit.offline.estimating.results import resamples
from rlkit.offline.estimating.transitions import EARLIER, Transitions

MOST_UNTRIED = 0.1


class TableFit:
    """A `Fit` that is made afresh for each resample of the episodes (Hao et al. 2021).

    `untried` is the chance that an episode of the policy meets an action which the logs never took
    in that state. The table then follows the logs for a step.

    Raises:
        DatasetError: If that chance is too high.
    """

    def __init__(self, data: Transitions, rng: np.random.Generator) -> None:
        self._episodes = episodes = data.episodes
        steps, states, actions = len(data.taken), len(data.states.rows), len(data.actions.rows)
        self._state = data.state[:steps]
        pairs, self._pair = np.unique(self._state * actions + data.taken, return_inverse=True)
        places = (data.state[:, None] * actions + data.options).ravel()
        chances = np.bincount(places, data.weights.ravel(), states * actions)
        self._state_of = pairs // actions
        chosen = chances[pairs] / np.bincount(data.state)[self._state_of]
        # One more state, which is worth nothing, stands for the end.
        lacking = np.append((1 - np.bincount(self._state_of, chosen, states)).clip(0), 0)
        as_logged = np.bincount(self._pair) / np.bincount(self._state)[self._state_of]
        self._policy = chosen + lacking[self._state_of] * as_logged
        after = np.where(episodes.terminated, states, data.state[episodes.following])
        self._size, self._after = states + 1, after
        self._moves, self._counts = np.unique(self._pair * self._size + after, return_counts=True)
        self._starts = self._state[episodes.first[episodes.starts]]

        self.untried = self._chance_of(lacking)
        if self.untried > MOST_UNTRIED:
            raise DatasetError(
                f"{self.untried:.0%} of the policy's episodes would reach an action that the logs "
                "never tried in that state. Log more episodes, of a policy that explores."
            )
        self.doubt = self.untried * float(np.ptp(episodes.totals(episodes.reward)))
        count, used = len(episodes.lengths), np.flatnonzero(self._policy[self._pair] > 0)
        curve = [v[self._starts, 0].mean() for _, v in self._backups(np.ones((1, count)), used)]
        self.value, self.earlier = curve[-1], curve[int(EARLIER * (len(curve) - 1))]
        values = [self._refit(x, used) for x in resamples(rng, count, len(self._moves))]
        self.error, self.samples = float(np.concatenate(values).std()), len(self._starts)

    def along_logs(self) -> tuple[np.ndarray, np.ndarray]:
        episodes = self._episodes
        q, v = np.zeros((2, len(self._pair)))
        backups = self._backups(np.ones((1, len(episodes.lengths))), np.arange(len(q)))
        order = np.argsort(episodes.time, kind="stable")
        bounds = np.searchsorted(episodes.time[order], np.arange(episodes.horizon + 1))
        for time, (of_pairs, of_states) in zip(range(episodes.horizon)[::-1], backups, strict=True):
            rows = order[bounds[time] : bounds[time + 1]]
            q[rows], v[rows] = of_pairs[self._pair[rows], 0], of_states[self._state[rows], 0]
        return q, v

    def _refit(self, weights: np.ndarray, rows: np.ndarray) -> np.ndarray:
        for _, v in self._backups(weights, rows):  # noqa: B007
            pass
        of_starts = weights[:, self._episodes.starts]
        return (of_starts * v[self._starts].T).sum(1) / of_starts.sum(1)

    def _backups(
        self, weights: np.ndarray, rows: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Q `[pair, resample]` and V `[state, resample]`, with 1 to `horizon` steps left.

        Only the steps `rows` are fitted, and Q has only their pairs.
        """
        episodes = self._episodes
        pairs, pair = np.unique(self._pair[rows], return_inverse=True)
        moves, move = np.unique(pair * self._size + self._after[rows], return_inverse=True)
        source, target = np.divmod(moves, self._size)
        episode, reward = episodes.episode[rows], episodes.reward[rows]
        counts = np.stack([np.bincount(move, each[episode]) for each in weights], 1)
        paid = np.stack([np.bincount(pair, each[episode] * reward) for each in weights], 1)
        of_pair = np.unique(source, return_index=True)[1]
        states, of_state = np.unique(self._state_of[pairs], return_index=True)
        totals = np.add.reduceat(counts, of_pair)
        mean, onward = paid / totals, episodes.gamma * counts / totals[source]
        v, policy = np.zeros((self._size, len(weights))), self._policy[pairs, None]
        for _ in range(episodes.horizon):
            q = mean + np.add.reduceat(onward * v[target], of_pair)
            v[states] = np.add.reduceat(policy * q, of_state)
            yield q, v

    def _chance_of(self, lacking: np.ndarray) -> float:
        """That an episode takes an action of those which have these probabilities by state."""
        pair, target = np.divmod(self._moves, self._size)
        flow = self._policy[pair] * self._counts / np.bincount(self._pair)[pair]
        chance = np.zeros(self._size)
        for _ in range(self._episodes.horizon):
            later = np.bincount(self._state_of[pair], flow * chance[target], self._size)
            chance = lacking + (1 - lacking) * self._episodes.gamma * later
        return float(chance[self._starts].mean())
