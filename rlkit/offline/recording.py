"""Play a policy and keep its episodes."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np

from rlkit.data import Collector
from rlkit.data.acting import Decision, Previous
from rlkit.data.transforms import InputTransforms, normalized
from rlkit.env import BaseVectorEnv
from rlkit.env.agents import has_agents
from rlkit.env.foreign import is_live
from rlkit.env.statistics.access import EnvStatistics
from rlkit.multiagent.scripted import ScriptedPolicy
from rlkit.offline.controller import checked
from rlkit.offline.dataset import Dataset
from rlkit.offline.log import LEARNT_FROM, SPACES, Log, Options
from rlkit.offline.rows import pruned
from rlkit.offline.writing import prepare, write_dataset
from rlkit.policy import BasePolicy
from rlkit.policy.acting.step import ActingStep
from rlkit.policy.global_generators import seeded_globals
from rlkit.policy.protocol import Trainable
from rlkit.spaces import Columns, ObservationError, take, tree_map
from rlkit.spaces.padded import Widths
from rlkit.trainer.evaluation.evaluator import Evaluation


def record(
    policy: BasePolicy | Callable[[Any], Any],
    env: object,
    path: str | os.PathLike[str] | None = None,
    *,
    episodes: int | None = None,
    steps: int | None = None,
    format: str | None = None,
    seed: int = 0,
    deterministic: bool = True,
    overwrite: bool = False,
    **options: Any,
) -> Dataset:
    """Play exactly so many `episodes` or `steps`, and write them to `path` if there is one.

    Args:
        policy: A policy, which is not changed, or a function from one observation to the env's
            action. A function plays one env, unless `num_envs` or a vector env says otherwise.
        env: An id, a function that makes an env, or a live env, which is reseeded.
        format: As for `write_dataset`, and so is `overwrite`.
        deterministic: If false, the policy samples, and the column `policy.log_prob` holds each
            action's log-probability. For a Box, `policy.unscaled` holds the action that it is of.
        **options: Those of `rlkit.Evaluation`, such as `num_envs`, `env_kwargs` and `wrappers`.

    Raises:
        TypeError: If the policy or the env has several agents.
        ValueError: If a function returns something that is not in the action space.
    """
    is_function = callable(policy) and not isinstance(policy, type | Trainable)
    if not (is_function or isinstance(policy, BasePolicy)):
        raise TypeError(
            f"record takes the policy of one agent, such as trainer.policy or "
            f"rlkit.load_policy(path), or a function of the observation, not a "
            f"{type(policy).__name__}."
        )
    if (episodes is None) == (steps is None):
        raise TypeError("Give exactly one of episodes and steps to record.")
    if idle := [name for name in options if name.startswith(("every", "parallel", "video"))]:
        raise TypeError(f"{idle[0]} has no effect on recording.")
    recording = _Recording(env, seed=seed, deterministic=deterministic, **options)
    if not isinstance(policy, BasePolicy):
        if not deterministic:
            raise ValueError("deterministic has no effect on a function, which acts as it likes.")
        if recording.num_envs is None and not is_live(env):
            recording.num_envs = 1  # A controller may remember the steps before.
        policy = recording.scripted(policy)
    if path is not None:  # Before the playing, which may take hours.
        prepare(path, format, overwrite, policy.observation_space, policy.action_space)
    elif format is not None or overwrite:
        raise ValueError("format and overwrite have no effect without a path.")
    recording.buffer = _LogBuffer(steps)
    recording.run(policy, episodes, steps)
    dataset = Dataset._from_log(recording.buffer.log)
    if path is not None:
        write_dataset(dataset, path, format=format, overwrite=overwrite)
    return dataset


class _LogBuffer:
    """Stands in for a collector's buffer, and never overwrites."""

    keeps_unclipped_rewards = True

    def __init__(self, limit: int | None) -> None:
        self.limit = limit
        self.log = Log(Options())
        self.log.open("The recording", lambda number, row: f"step {number + row}")
        self.buffer_num = 0
        self.cuts: dict[int, int] = {}

    def write(self, rows: dict[str, Columns], ids: np.ndarray) -> None:
        count = self.log.rows.count
        wanted = slice(None if self.limit is None else int(self.limit) - count)
        kept = {key: rows[key] for key in (*LEARNT_FROM, "policy") if key in rows}
        kept["act"] = rows["env_act"]
        kept["info"] = {key: value for key, value in rows["info"].items() if key != "env_id"}
        episodes = [self.log.episode(env, self.cuts.get(env)) for env in ids[wanted].tolist()]
        columns = tree_map(np.copy, take(pruned(kept), wanted))
        self.log.add(columns, count, episodes=episodes, exact=True)

    def cut(self, ids: np.ndarray) -> None:
        self.cuts.update(dict.fromkeys(ids.tolist(), self.log.rows.count))


class _RecordingActor:
    """An evaluator whose decisions also store the actions that the env gets."""

    bind_acting = None

    def __init__(self, evaluator: ActingStep, envs: BaseVectorEnv | None) -> None:
        """It pads, and applies the normalisers that `envs` lack, so that raw data is stored."""
        self.evaluator = evaluator
        codec, self.widths = evaluator.observation_codec, Widths()
        self.pads = codec is not None and bool(codec.padded)
        self.observation_codec = None if self.pads else codec
        carried = evaluator.input_transforms.present()
        lacking = [] if envs is None else EnvStatistics(envs).lacking(carried.of_observations)
        self.normalizers = [each for each in lacking if not each.obstacle()]
        left = carried.of_observations[: len(carried.of_observations) - len(self.normalizers)]
        left += [each for each in carried.learnt if each.changes == "rewards"]
        self.input_transforms = InputTransforms(replace(carried, learnt=left))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.evaluator, name)

    def decide(
        self,
        obs: Columns,
        info: dict[str, Columns],
        mask: np.ndarray | None,
        state: Columns,
        previous: Previous,
        noise: bool,
    ) -> Decision:
        obs = normalized(obs, self.normalizers)
        evaluator, columns = self.evaluator, {}
        if self.pads:
            obs = evaluator.observation_codec.pad(obs, self.widths)
            if fault := evaluator.observation_codec.find_fault(obs):
                raise ObservationError(fault)
        # Correlated noise depends on earlier steps, so importance sampling would go wrong on
        # log-probabilities that ignore them.
        policy = evaluator.policy
        if evaluator.explore and policy.acts_natively(noise) and not policy.correlates_noise:
            outputs = evaluator.run(obs, mask, state, previous, details=True)
            decision = Decision(outputs["act"], outputs["env_act"], outputs.get("state"), {})
            columns["policy"] = {"log_prob": outputs["log_prob"]}
            # A density is that of the action before clipping, which the env's has lost.
            if any(leaf.kind == "box" for leaf in policy.action_codec.leaves):
                columns["policy"]["unscaled"] = outputs["act"]
        else:
            decision = evaluator.decide(obs, info, mask, state, previous, noise)
        # An env may change the action that it is given.
        columns["env_act"] = tree_map(np.copy, decision.env_act)
        return decision._replace(columns=columns)


class _Recording(Evaluation):
    """An evaluation that keeps what it plays."""

    buffer: _LogBuffer

    def scripted(self, function: Callable[[Any], Any]) -> BasePolicy:
        """The function as a policy for these envs."""
        with seeded_globals(self.seed, "evaluation"), ExitStack() as stack:
            envs = self._envs(stack, 1, self.seed)
            _check_single(envs)
            spaces = envs.single_action_space, envs.single_observation_space
        return ScriptedPolicy(*spaces, self.seed, lambda obs: checked(function(obs), spaces[0]))

    def _collector(self, evaluator: Any, envs: BaseVectorEnv, **options: Any) -> Collector:
        _check_single(envs)
        self.buffer.buffer_num = len(envs)
        # After a preprocess_fn, observations are those that the policy was built for.
        owners = (self._policy if self.preprocess_fn else envs, envs)
        for name, owner in zip(SPACES, owners, strict=True):
            declared, own = getattr(owner, f"single_{name}", None), getattr(self._policy, name)
            self.buffer.log.spaces[name] = own if declared is None else declared
        actor = _RecordingActor(evaluator, None if self.preprocess_fn else envs)
        return super()._collector(actor, envs, buffer=self.buffer, **options)


def _check_single(envs: BaseVectorEnv) -> None:
    if has_agents(envs):
        raise TypeError("record takes an env with one agent, but this one has several.")
