"""Learning from replay: the Learner, and a buffer that suits the policy."""

from functools import lru_cache
from operator import itemgetter
from typing import Any

import numpy as np
import torch

from rlkit.capture import across
from rlkit.data import Batch, Mixture, ReplayBuffer, Sampler, VectorReplayBuffer
from rlkit.data.buffers.prioritized import PrioritizedReplayBuffer, PrioritizedVectorReplayBuffer
from rlkit.data.sampling.spec import Sequences, Spec, Transitions
from rlkit.data.sampling.transitions import BoundSample
from rlkit.data.sampling.views import stored_costs
from rlkit.policy.acting.padding import bucket
from rlkit.policy.cost_limits import NO_DATASET, tune_multipliers
from rlkit.policy.global_generators import has_users_code
from rlkit.policy.learner import ActorLearner
from rlkit.policy.losses import mean_metrics
from rlkit.policy.protocol import Learning

BIND_EVERY = 256
_ROWS_FOR_COSTS = 4096
# A spec checks its values, so an unchanged one is looked up.
_transitions, _sequences = lru_cache(Transitions), lru_cache(Sequences)
SAMPLING = ("batch_size", "gamma", "n_step", "sequence_length", "burn_in", "updates")


class ReplayLearner(ActorLearner):
    """Off-policy: each update learns from `updates` samples of a buffer or a mixture.

    A small update takes microseconds, so all that seldom changes is settled in `_bind`.
    """

    def __init__(self, policy: Learning) -> None:
        super().__init__(policy)
        self._settings = itemgetter("seed", *(n for n in SAMPLING if n in self._attributes))
        self._bound_settings: object = None
        self._notes: dict[str, float] = {}
        """Curiosity's metrics of the latest sample."""

    def default_spec(self) -> Spec:
        policy, n_step = self._policy, self._attributes.get("n_step")
        size, gamma = policy.batch_size, policy.gamma if n_step else 1.0
        if not self.inputs.has_memory:
            return _transitions(size, gamma, n_step)
        length = min(policy.sequence_length, size)
        return _sequences(size // length, length, gamma, n_step, policy.burn_in, centered=True)

    def update(self, source: ReplayBuffer | Mixture) -> dict[str, float]:
        attributes, sampler = self._attributes, self._sampler()
        if (
            sampler is None
            or sampler.source is not source
            or self._settings(attributes) != self._bound_settings
            or not attributes["gradient_steps"] % BIND_EVERY
        ):
            sampler = self._bind(source)
        for _, normalizer in self._policy.normalizers if self._normalizes else ():
            normalizer.merge_if_due()
        if self.inputs.costs and attributes["gradient_steps"] % BIND_EVERY < self._updates:
            self._tune_multipliers(source)
        records = []
        for _ in range(self._updates):
            batch, slots = sampler.sample(self._process)
            metrics = self._learn(sampler, batch, slots)
            records.append(metrics | self._notes if self._notes else metrics)
        return records[0] if self._updates == 1 else mean_metrics(records)

    def _bind(self, source: ReplayBuffer | Mixture) -> Sampler:
        policy, sampler = self._policy, self.sampler_for(source)
        own, dataset = source[:2] if isinstance(source, Mixture) else (source, source)
        if not policy.gradient_steps:
            sampler.check()
        if not policy.gradient_steps % BIND_EVERY:
            self._record_statistics(dataset if own is None else own)
        if prioritized := own is not None and self._attributes.get("prioritized"):
            if not isinstance(own, PrioritizedReplayBuffer):
                raise TypeError(
                    f"The policy has prioritized=True, but a {type(own).__name__} has no "
                    "priorities. Use policy.make_buffer(num_envs)."
                )
            own.set_beta(policy.priority_beta)
        self._normalizes, self._updates = bool(policy.normalizers), getattr(policy, "updates", 1)
        # Others may set the buffer's beta, and a user's `batch_spec` may depend on anything.
        lasts = not (prioritized or has_users_code(type(policy)) or "batch_spec" in vars(policy))
        self._bound_settings = self._settings(self._attributes) if lasts else None
        return sampler

    def _tune_multipliers(self, source: ReplayBuffer | Mixture) -> None:
        if isinstance(source, Mixture):
            raise ValueError(NO_DATASET)
        slots = source.sample_indices(_ROWS_FOR_COSTS)
        costs = stored_costs(source, self.inputs.costs, slots)
        rewards = source.gather(slots, "rew")
        self.units.convert(Batch(rew=rewards), observe=False)  # At first, it knows no unit yet.
        tune_multipliers(self._policy, rewards, costs, self.units.latest_unit)

    def priorities(self, buffer: ReplayBuffer, slots: np.ndarray) -> np.ndarray:
        """The priority that a gradient step would give each of those slots. No weight changes.

        The policy defines `td_error(batch)`, `[sample, any]`. Memory starts from the stored state.
        """
        if not hasattr(self._policy, "td_error"):
            name = type(self._policy).__name__
            raise TypeError(f"{name} defines no td_error to take priorities from.")
        if not len(slots):
            return np.zeros(0, np.float32)
        sampler = Sampler(buffer, self._policy.batch_spec(), self.inputs)
        batch = sampler.read(np.resize(slots, bucket(len(slots))))
        self.units.convert(batch, self._policy.gradient_steps, observe=False)
        return self.steps.get(self._priority, training=False)(batch)["priority"][: len(slots)]

    @torch.no_grad()
    def _priority(self, batch: Batch) -> dict[str, torch.Tensor]:
        return {"priority": self._policy.td_error(batch).abs().mean(1)}

    def is_plain(self) -> bool:
        """Whether a sample needs nothing but `convert_rewards` on its way to `process_fn`."""
        return self._curiosity is None and not self._attributes.get("prioritized")

    def bind_sample(self, sampler: Sampler) -> BoundSample | None:
        """Rows that draw its batches, once `update` has seen all that it needs to of them."""
        sample = sampler.bind_sample()
        return None if sample and "mask" in sample.batch and not self._has_noted_masks else sample

    def convert_rewards(self, batch: Batch) -> None:
        """Put the rewards of the next gradient step's sample in the policy's unit."""
        units = self.units
        if units.scale is not None and units.convert(batch, self._attributes["gradient_steps"]):
            units.share_with(self._policy.actor)

    def _process(self, batch: Batch, buffer: ReplayBuffer, slots: np.ndarray) -> Batch:
        """Make one buffer's sample ready to learn from."""
        policy = self._policy
        if not self._has_noted_masks and "mask" in batch.__dict__:
            self._note_masks(buffer)
        self.convert_rewards(batch)
        if self._curiosity is not None:
            self._notes = self._curiosity.add_to_sample(batch, buffer, slots, policy.batch_spec())
        return policy.process_fn(batch, buffer, slots)


def make_replay_buffer(policy: Learning, num_envs: int, seed: list[int]) -> VectorReplayBuffer:
    size = across.share(getattr(policy, "buffer_size", 100_000))
    options: dict[str, Any] = {"seed": seed, "stack_num": getattr(policy, "frame_stack", 1)}
    if single_frames := getattr(policy, "single_frames", False):
        shape = policy.observation_space.shape
        if options["stack_num"] > 1 or len(shape or ()) < 2:
            raise ValueError(
                "single_frames is for envs that stack frames themselves, on the first axis of a "
                "Box. With frame_stack, frames are stored singly already."
            )
        options.update(stack_num=shape[0], save_only_last_obs=shape[0] > 1, ignore_obs_next=True)
    if getattr(policy, "prioritized", False):
        options.update(alpha=policy.priority_alpha, beta=policy.priority_beta)
    cls = PrioritizedVectorReplayBuffer if "alpha" in options else VectorReplayBuffer
    buffer = cls(size, num_envs, **options)
    if single_frames:
        buffer.check_writes_with(_check_stacks)
    return buffer


def _check_stacks(rows: dict[str, Any]) -> None:
    """Were the first axis colours or rows of pixels, replay would show what the env never did."""
    moved = rows["obs_next"][:, :-1] == rows["obs"][:, 1:]
    # An env may blank its final observation.
    if not moved.all() and not moved[~(rows["terminated"] | rows["truncated"])].all():
        raise ValueError(
            "single_frames takes an observation's first axis for frames that move up by one in "
            f"each step, but in these of shape {rows['obs'].shape[1:]} they do not. Set "
            "single_frames=False; frame_stack can stack frames and store each once."
        )
