"""Off-policy steps and the updates that they earn, as one native call."""

import numpy as np

from rlkit.capture.series import Series
from rlkit.capture.table import Table
from rlkit.data import Collector, ReplayBuffer
from rlkit.data.collect.turns import Turns
from rlkit.policy import BasePolicy
from rlkit.policy.update_loop import UpdateLoop
from rlkit.trainer.logging.iteration import Iteration


class Stretches:
    """Does what `Replay` does by `collect` and `update` in turn, where nothing comes between them.

    It keeps the tables of updates from one iteration to the next, and no state of the run.
    """

    def __init__(self) -> None:
        self._updates: UpdateLoop | None = None

    def __reduce__(self) -> tuple[type["Stretches"], tuple[()]]:
        return Stretches, ()  # Tables hold addresses.

    def run(
        self, iteration: Iteration, collector: object, steps: int, every: int, owed: dict[str, int]
    ) -> int:
        """Collect `steps` into a buffer that is not empty, and update once per `every`.

        Args:
            owed: Its entry "unspent" counts the steps that have not yet earned an update.

        Returns:
            The number of steps taken, which is 0 if these parts need Python between them.
        """
        policy = iteration.policy
        if not (iteration.is_plain and isinstance(policy, BasePolicy)):
            return 0
        if not (isinstance(collector, Collector) and isinstance(collector.buffer, ReplayBuffer)):
            return 0
        if self._updates is None or not self._updates.is_for(policy, collector.buffer):
            self._updates = UpdateLoop(policy, collector.buffer)
        updates = self._updates
        if not (collector.is_plain() and updates.begin(iteration.scheduled)):
            return 0

        lengths, earned = _turns(owed["unspent"], steps, every, collector.env_num)
        turn = Series(np.zeros(2, np.int64))
        turn.load(np.stack([lengths * collector.env_num, earned], 1))
        taken, left = turn.cell[:1], turn.cell[1:]
        before, after, update = Table(), Table(), Table()
        iteration.add_schedules(before)
        turn.add_read(after)
        iteration.add_count(after, taken)
        after.increase(owed, "unspent", taken)
        update.increase(owed, "unspent", np.array(-every))
        updates.add_to(update)
        after.repeat(left, update)
        turns = Turns(lengths, before, after, updates.check_buffer)
        try:
            stats = collector.run_natively(turns)
        finally:
            losses = updates.take_losses()
        iteration.enter(stats, losses, turns.other_seconds)
        return stats.n_collected_steps


def _turns(unspent: int, steps: int, every: int, envs: int) -> tuple[np.ndarray, np.ndarray]:
    """For each turn, the steps of each env up to the next update, and the updates due then."""
    earned = (unspent + envs * np.arange(-(-steps // envs) + 1)) // every
    due = earned[1:] - earned[:-1]
    ends = np.append(due[:-1].nonzero()[0], len(due) - 1)
    return ends - np.append(-1, ends[:-1]), due[ends]
