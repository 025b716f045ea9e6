"""Prioritised experience replay (Schaul et al. 2016), the proportional variant."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rlkit.capture import across
from rlkit.checkpoint import register
from rlkit.checks import check_count, check_number
from rlkit.data.batch.conversion import to_numpy
from rlkit.data.batch.core import Batch
from rlkit.data.buffers.reading import empty_buffer_error
from rlkit.data.buffers.replay import ReplayBuffer, VectorReplayBuffer
from rlkit.data.buffers.saving import require
from rlkit.data.buffers.segment_tree import SegmentTree, refusal
from rlkit.data.buffers.store import Store
from rlkit.data.buffers.weights import weigh
from rlkit.data.checks import check_indices
from rlkit.errors import NonFiniteError
from rlkit.spaces.leaf import all_finite

# Keeps a transition with no error from never being drawn again.
_EPSILON = float(np.finfo(np.float32).eps)


@register
class PrioritizedReplayBuffer(ReplayBuffer):
    """Samples in proportion to priority. Batches carry importance weights under `weight`.

    Args:
        alpha: how much errors matter; 0 is uniform.
        beta: how much of the sampling bias the weights undo; 1 is all of it.
        weight_norm: divide the weights by the largest in their batch.

    The other arguments are those of `ReplayBuffer`.
    """

    def __init__(
        self, size: int, alpha: float, beta: float, weight_norm: bool = True, **kwargs: Any
    ) -> None:
        self._alpha = check_number("alpha", alpha, 0)
        self.set_beta(beta)
        super().__init__(check_count("size", size), **kwargs)
        self.weight_norm = bool(weight_norm)
        self.weight = SegmentTree(self.maxsize)
        self._max_priority = 1.0

    @property
    def alpha(self) -> float:
        return self._alpha

    @property
    def beta(self) -> float:
        return self._beta

    def set_beta(self, beta: float) -> None:
        self._beta = check_number("beta", beta, 0)

    def _after_load(self) -> None:
        super()._after_load()
        tree = self.weight
        require(type(tree) is SegmentTree and len(tree) == self._size, "its tree has another size")
        require(self._store.holds(np.flatnonzero(tree._values)).all(), "it ranks an empty slot")
        for name in ("alpha", "beta", "max_priority"):
            check_number(name, getattr(self, f"_{name}"), 0)

    def _written(self, slots: np.ndarray) -> None:
        self.weight._assign(slots, self._max_priority)

    def reset(self, keep_statistics: bool = False) -> None:
        self.weight._assign(self._store.stored(), 0.0)
        self._max_priority = 1.0
        super().reset(keep_statistics)

    def _priorities(self) -> np.ndarray:
        return self.weight._values[: self._size]

    def adopt(self, store: Store, slots: np.ndarray, priorities: np.ndarray) -> None:
        super().adopt(store, slots, priorities)
        self.weight = SegmentTree(self.maxsize)
        self.weight[slots] = priorities
        self._max_priority = float(priorities.max(initial=self._max_priority))

    def update_weight(self, index: ArrayLike, new_weight: ArrayLike) -> None:
        """Set the priorities of those slots to `(|new_weight| + eps) ** alpha`.

        Raises:
            NonFiniteError: If a new weight is NaN or infinite. No priority is changed.
            IndexError: If a slot holds no transition.
        """
        slots = check_indices(index, self._size).ravel()
        errors = np.asarray(to_numpy(new_weight), float)
        if errors.ndim and errors.size != slots.size:
            raise ValueError(f"Got {errors.size} errors for {slots.size} slots; pass one each.")
        errors = errors.ravel() if errors.ndim else np.full(slots.size, errors)
        if not all_finite(errors):
            row = np.argmin(np.isfinite(errors))
            raise NonFiniteError(
                f"The new priority of slot {slots[row]} is {errors[row]}. None was changed. "
                "The value estimates have probably diverged."
            )
        are_ranked = np.count_nonzero(self.weight._values.take(slots)) == len(slots)
        if not are_ranked and len(empty := slots[~self._store.holds(slots)]):
            raise IndexError(f"Slot {empty[0]} holds no transition, so it has no priority.")
        with np.errstate(over="ignore"):
            priorities = (np.abs(errors) + _EPSILON) ** self._alpha
        largest = float(priorities.max(initial=self._max_priority))
        if largest > self.weight._limit:
            raise refusal(largest)
        self.weight._assign(slots, priorities)
        self._max_priority = largest

    def importance_weights(self, slots: np.ndarray) -> np.ndarray:
        """The `weight` of a sample of those slots, by `weight_norm` and among all learners.

        An empty slot gets 0.
        """
        weights = self.weight._values.take(slots)
        if weights.ndim != 1:
            return self.importance_weights(np.ravel(slots)).reshape(weights.shape)[()]
        # Dividing by the batch's largest weight cancels the buffer's p_min.
        smallest = 0.0 if self.weight_norm else self.weight.minimum()
        if across.count() > 1 and self._beta:
            # Each learner draws from its own part, so a priority counts against that part's mean.
            mean = self.weight.reduce() / len(self)
            smallest = mean * across.minimum((smallest or weights[weights > 0].min()) / mean)
        weigh(weights, smallest, self._beta)
        return weights

    def get_weight(self, index: ArrayLike) -> np.ndarray:
        """`(p / p_min) ** -beta` of each slot by itself; a sample's `weight` may be rescaled."""
        priorities = self.weight[index]
        if not np.all(priorities):
            raise IndexError("One of those slots holds no transition, so it has no weight.")
        return (self.weight.minimum() / priorities) ** self._beta

    def _read(self, slots: np.ndarray) -> Batch:
        # First, while the draw has left the priorities in the cache.
        weights = self.importance_weights(slots)
        batch = super()._read(slots)
        batch.__dict__["weight"] = weights
        return batch

    def _draw(self, count: int, rings: slice) -> np.ndarray:
        if rings != self._rings:
            return self._draw_among(count, self._store.stored(rings))
        tree = self.weight
        return tree._find(self._rng.random(count), _positive(tree.reduce()))

    def _draw_among(self, count: int, candidates: np.ndarray) -> np.ndarray:
        priorities = self.weight._values[candidates]
        return self._rng.choice(candidates, count, p=priorities / _positive(priorities.sum()))


@register
class PrioritizedVectorReplayBuffer(VectorReplayBuffer, PrioritizedReplayBuffer):
    """One ring per env, with one tree of priorities over them all.

    Takes `total_size` and `buffer_num`, then the arguments of `PrioritizedReplayBuffer`.
    """


def _positive(total: float) -> float:
    if total <= 0:
        raise empty_buffer_error()
    return total
