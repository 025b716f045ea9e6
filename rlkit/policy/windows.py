"""Learning from rollouts with a transformer, whose states are put together only where needed."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from rlkit.capture import across
from rlkit.data import Batch, ReplayBuffer
from rlkit.data.buffers.windows import WINDOW, Queues
from rlkit.policy.acting.padding import bucket
from rlkit.policy.global_generators import has_users_code
from rlkit.policy.rollouts import Assess, RolloutLearner, view_of
from rlkit.spaces import concatenate, take

_GET_THE_ROLLOUT = ("process_fn", "learn", "post_process_fn")
_ROWS_AT_ONCE = 256


class WindowLearner(RolloutLearner):
    """Makes views of a rollout whose column `window` takes the place of each row's window.

    A sequence has one state, from before its first step. So it ends where the rollout goes on with
    another env's open episode, and is filled up with its own rows again.
    """

    def _assess_with(self, method: Assess, batch: Batch) -> tuple[dict[str, Any], np.ndarray]:
        queues, data, parts = self._queues(batch), view_of(batch, "act"), []
        following = {**view_of(batch.next), "act": data["act"]}
        is_open, last_values = batch.end & ~batch.terminated, []
        for start in range(0, len(is_open), _ROWS_AT_ONCE):
            rows = np.arange(start, min(start + _ROWS_AT_ONCE, len(is_open)))
            parts.append(self.evaluate(method, _rows(data, rows, queues.before(rows))))
            state = parts[-1].pop("state")
            if len(ends := np.flatnonzero(is_open[rows])):
                view = {**take(following, rows[ends]), "state": take(state, ends)}
                last_values.append(self.evaluate(method, view)["value"])
        now = concatenate(parts)
        value_next = np.roll(now["value"], -1, 0)
        value_next[is_open] = np.concatenate([value_next[:0], *last_values])
        return now, value_next

    def minibatches(
        self, batch: Batch, *columns: str, epochs: int = 1, size: int | None = None
    ) -> Iterator[dict[str, Any]]:
        policy = self._policy
        if (size := size or policy.batch_size) is None:
            yield from [self.whole(batch, *columns)] * epochs
            return
        sequences = self._sequences(batch, columns, min(policy.sequence_length, size))
        count, most = len(sequences.starts), across.maximum(len(sequences.starts))
        size = min(across.share(size // sequences.length), across.maximum(sequences.padded_count))
        for _ in range(epochs):
            for chosen in np.resize(policy.rng.permutation(count), (-(-most // size), size)):
                yield sequences.view(chosen)

    def whole(self, batch: Batch, *columns: str) -> dict[str, Any]:
        sequences = self._sequences(batch, columns, self._policy.sequence_length)
        numbers = np.arange(sequences.padded_count)
        chosen = numbers % len(sequences.starts)
        counts = (np.arange(sequences.length)[:, None] < sequences.lengths[chosen]) & (
            numbers == chosen
        )
        weight = counts.ravel() * (counts.size / across.mean(counts.sum()))
        return {**sequences.view(chosen), "weight": weight}

    def _add_next_state(self, batch: Batch, buffer: ReplayBuffer, slots: np.ndarray) -> Batch:
        """A user's code may give networks any rows, so for it each row has its whole window."""
        if "window" not in batch or not has_users_code(type(self._policy), _GET_THE_ROLLOUT):
            return batch
        queues = self._queues(batch).before(np.arange(len(slots)))
        batch.state = {**batch.get("state", {}), WINDOW: queues}
        del batch["window"]
        return super()._add_next_state(batch, buffer, slots)

    def _queues(self, batch: Batch) -> Queues:
        (slots, _), _ = self.inputs.state[WINDOW]
        if "window" in batch:
            return Queues(batch.window, batch.end, slots)
        whole = batch.state[WINDOW]
        return Queues({"newest": whole[:, -1], "whole": whole}, batch.end, slots)

    def _sequences(self, batch: Batch, columns: tuple[str, ...], longest: int) -> "_Sequences":
        data, steps = self._to_learn(batch, columns), self._policy.rollout_steps
        return _Sequences(data, batch.end, self._queues(batch), steps, longest)


class _Sequences:
    """Cuts a rollout, which usually has `steps` of each env, into sequences of equal length."""

    def __init__(
        self, data: dict[str, Any], end: np.ndarray, queues: Queues, steps: int, longest: int
    ) -> None:
        self._data, self._end, self._queues = data, end, queues
        self.length = -(-steps // -(-steps // longest))
        firsts = np.union1d([0], queues.resumed)
        stops = np.append(firsts[1:], len(end))
        pairs = zip(firsts, stops, strict=True)
        self.starts = np.concatenate([np.arange(*pair, self.length) for pair in pairs])
        self.lengths = np.diff(self.starts, append=len(end))
        is_regular = len(end) % steps == 0 and (self.lengths == self.length).all()
        self.padded_count = len(self.starts) if is_regular else bucket(len(self.starts))

    def view(self, chosen: np.ndarray) -> dict[str, Any]:
        starts, times = self.starts[chosen], np.arange(self.length)[:, None] % self.lengths[chosen]
        view = _rows(self._data, (starts + times).ravel(), self._queues.before(starts))
        view["restart"] = self._end[starts + times - 1] & (times > 0)
        view["original"] = (times * len(chosen) + np.arange(len(chosen))).ravel()
        return view


def _rows(data: dict[str, Any], rows: np.ndarray, queues: np.ndarray) -> dict[str, Any]:
    view = take(data, rows)
    return {**view, "state": {**view.get("state", {}), WINDOW: queues}}
