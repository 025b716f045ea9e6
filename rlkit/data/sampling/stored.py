"""Batches of steps as they are stored, with no targets: a rollout, or every column."""

import numpy as np

from rlkit.data.batch.core import AlignedBatch, Batch, wrap
from rlkit.data.buffers.reading import empty_buffer_error
from rlkit.data.buffers.replay import ReplayBuffer
from rlkit.data.buffers.windows import WINDOW
from rlkit.data.sampling.spec import Inputs
from rlkit.data.sampling.views import ViewReader, scalar_rewards, stored_costs, stored_state


class ColumnReader:
    def __init__(self, buffer: ReplayBuffer) -> None:
        self.draw, self.read = buffer.sample, buffer.__getitem__


class RolloutReader:
    def __init__(self, buffer: ReplayBuffer, inputs: Inputs) -> None:
        self.buffer, self.inputs = buffer, inputs

    def draw(self, count: int) -> tuple[Batch, np.ndarray]:
        slots = self.buffer.sample_indices(count)
        if not len(slots):
            raise empty_buffer_error()
        return self.read(slots), slots

    def read(self, slots: np.ndarray) -> Batch:
        buffer, inputs = self.buffer, self.inputs
        is_unlike = buffer.stack_num not in (1, inputs.frame_stack)
        if is_unlike and inputs.observations is not None and not buffer.save_only_last_obs:
            raise ValueError(
                f"The buffer has stack_num={buffer.stack_num} but the policy has frame_stack="
                f"{inputs.frame_stack}, so it would learn from other inputs than it acts on. Set "
                "both."
            )
        single_frames = inputs.frame_stack > 1
        data = vars(ViewReader(buffer, inputs, False, single_frames)(slots))
        if names := [name for name in inputs.state if name != WINDOW]:
            self._require("state", slots)
            data["state"] = stored_state(buffer, inputs, slots, names)
        if WINDOW in inputs.state:
            data["window"] = self._window(slots)
        data.update({key: buffer.gather(slots, key) for key in ("act", "terminated")})
        data.update(rew=scalar_rewards(buffer.gather(slots, "rew")), end=buffer.ends(slots))
        if inputs.costs:
            data["cost"] = stored_costs(buffer, inputs.costs, slots)
        if buffer.has("policy") and "sampled" in (stored := buffer.gather(slots, "policy")):
            if not stored["sampled"].all():
                raise ValueError(
                    "Some actions of this rollout were random or deterministic, so their "
                    "probability is unknown. Empty the buffer, and collect with the policy in "
                    "training mode."
                )
            data["log_prob"] = stored["log_prob"]
        data["next"] = ViewReader(buffer, inputs, True, single_frames)(slots)
        return wrap(data, AlignedBatch)

    def _require(self, column: str, slots: np.ndarray) -> None:
        if not self.buffer.has(column) and (self.buffer.prev(slots) != slots).any():
            raise ValueError(
                "This policy has memory or stacks frames, but the rollout has no column "
                f"`{column}`. Fill the buffer with a Collector that acts with this policy, and not "
                "at random."
            )

    def _window(self, slots: np.ndarray) -> dict[str, np.ndarray]:
        self._require("window", slots)
        if self.buffer.has("window"):
            return self.buffer.gather(slots, "window")
        (_, size), dtype = self.inputs.state[WINDOW]
        return {"newest": np.zeros((len(slots), size), dtype), "whole": np.full(len(slots), None)}
