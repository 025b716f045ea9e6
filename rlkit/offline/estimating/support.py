"""Whether logs whose states do not repeat have tried what a policy does, where it would go."""

import numpy as np

from rlkit.errors import DatasetError
from rlkit.offline.estimating.transitions import Transitions

MOST_UNTRIED = 0.25
_MOST_NEW_OPTIONS = 0.02
_REFERENCES, _NEIGHBOURS = 10_000, 100
_BASELINES, _PROBES, _LONGEST_WALK = 200, 1500, 250


def check_options_tried(data: Transitions) -> None:
    """Raise a `DatasetError` if the policy often chooses an option that the logs never have."""
    steps = len(data.taken)
    options, weights = data.options[:steps].ravel(), data.weights[:steps].ravel()
    shares = np.bincount(options, weights, len(data.actions.rows))
    for column in np.flatnonzero(data.actions.counts):
        values = data.actions.rows[:, column]
        is_new = ~np.isin(values, values[data.taken])
        if (share := shares[is_new].sum() / steps) > _MOST_NEW_OPTIONS:
            raise DatasetError(
                f"in {share:.0%} of the logged states the policy takes an action that the logs "
                f"never tried, such as option {values[(shares * is_new).argmax()]:.0f}. Log a "
                "policy that explores."
            )


class Neighbours:
    """Finds the logged steps near a state.

    Args:
        states: The features of each distinct state, as are `actions` of each action.
    """

    def __init__(
        self, data: Transitions, states: np.ndarray, actions: np.ndarray, rng: np.random.Generator
    ) -> None:
        self._data, self._states, self._actions, self._rng = data, states, actions, rng
        self._rows = rows = rng.permutation(len(data.taken))[:_REFERENCES]
        self._places, self._done = states[data.state[rows]], actions[data.taken[rows]]
        self._squares = np.square(self._places).sum(1)
        self._count = int(np.clip(len(rows) // 20, min(10, len(rows) - 1), _NEIGHBOURS))

    def check_walks(self) -> float:
        """The share of the policy's steps for which no logged one nearby has a like action.

        Its episodes are pieced together from the most similar logged steps (Fonteneau et al. 2010).

        Raises:
            DatasetError: If that share is too high.
        """
        data, episodes, rng = self._data, self._data.episodes, self._rng
        tolerance = self._tolerance()
        untried: list[bool] = []
        while len(untried) < _PROBES:
            visit = episodes.first[rng.choice(episodes.starts)]
            for _ in range(min(episodes.horizon, _LONGEST_WALK)):
                near, distances = self._near(visit)
                done, act = self._done[near], self._actions[data.draw(np.array([visit]), rng)]
                gaps = np.square(done - act).sum(1)
                untried.append(gaps.min() > max(tolerance, done.var(0).sum()))
                # At random among the best few, or a walk could circle through the same steps.
                best = np.argsort(distances + gaps / 4 + 1e3 * (gaps > gaps.min() + tolerance))[:3]
                row = self._rows[near[rng.choice(best[gaps[best] <= gaps.min() + tolerance])]]
                if episodes.terminated[row]:
                    break
                visit = episodes.following[row]
        if (share := float(np.mean(untried))) > MOST_UNTRIED:
            raise DatasetError(
                f"in about {share:.0%} of its steps the policy would take an action that the logs "
                "never tried in any like state. Log a policy that explores more, or one that is "
                "more like it."
            )
        return share

    def _near(self, visit: int) -> tuple[np.ndarray, np.ndarray]:
        """Positions among the references, and their squared distances, less a constant."""
        distances = self._squares - 2 * (self._places @ self._states[self._data.state[visit]])
        near = np.flatnonzero(distances <= np.partition(distances, self._count)[self._count])
        return near, distances[near]

    def _tolerance(self) -> float:
        """A squared distance: a little more than from a logged action to another episode's."""
        episode, gaps = self._data.episodes.episode[self._rows], []
        for position, row in enumerate(self._rows[:_BASELINES]):
            near = self._near(row)[0]
            if len(near := near[episode[near] != episode[position]]):
                gaps.append(np.square(self._done[near] - self._done[position]).sum(1).min())
        usual = 2 * float(np.quantile(gaps, 0.9)) if gaps else 0.0
        return max(usual, min(1.0, self._data.actions.counts.count(0) / 16)) + 1e-6
