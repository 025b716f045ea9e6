"""Sees to it that a collector shows a policy its inputs as training did, and only once."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from rlkit.data.collect.options import RewardClip
from rlkit.data.collect.preprocess import PreprocessFn, Preprocessor
from rlkit.data.transforms import InputTransforms, Transforms, normalized, warn_if_normalized
from rlkit.env.backends.normalizing import NormalizedEnv
from rlkit.env.backends.padding import PaddedEnv
from rlkit.env.protocol import ColumnarEnv
from rlkit.env.statistics.access import EnvStatistics
from rlkit.env.statistics.learnt import Learnt, pooled
from rlkit.spaces import Padder
from rlkit.spaces.masks import AUTO

_GROWTH = 1.05
_OR_CLEAR = "If the inputs are already as it expects, call policy.input_transforms.clear()."


def transforms_of(policy: object) -> InputTransforms:
    return getattr(policy, "input_transforms", None) or InputTransforms()


def reads_rewards(policy: object) -> bool:
    """Of a policy, or of the acting step that stands in for one."""
    return bool(getattr(getattr(policy, "policy", policy), "previous_reward", False))


def _padder_for(policy: Any, env: ColumnarEnv) -> Padder | None:
    actions = policy.action_space if env.action_space is None else env.action_space
    mask_key = getattr(policy, "mask_key", AUTO)
    return Padder.if_needed(policy.observation_codec, env.observation_space, actions, mask_key)


class Inputs:
    """Reads the transforms of some envs when they are wanted, and keeps the last reading."""

    is_fixed = False
    """Whether the envs have nothing that may learn."""

    def __init__(self) -> None:
        self._last = Transforms()
        self._is_stale = True
        self._steps = self._read_at = 0

    def read(self, again: bool) -> Transforms:
        if again or self._is_stale:
            self._last = self._read() or self._last
            self._is_stale, self._read_at = False, self._steps
        return self._last

    def offer(self, policy: object) -> None:
        """Become what `policy` follows, if it seems that it is to be trained on these envs."""
        carrier = transforms_of(policy)
        has_weights = hasattr(policy, "parameters") and next(policy.parameters(), None) is not None
        if carrier.source is not None or not has_weights or not self._may_teach():
            return
        if not getattr(policy, "gradient_steps", 0) or carrier.present().learnt:
            carrier.source = self

    def moved(self, steps: int = 0) -> None:
        """The envs have stepped, been reset or been restored."""
        self._is_stale = True
        self._steps += steps
        # Envs in other processes may be closed before anyone asks, so ask now and then.
        if steps and not self.is_fixed and self._steps >= _GROWTH * self._read_at:
            self.read(again=True)

    def check_resume(self, saved: Transforms) -> None:
        """Refuse a saved policy whose inputs these envs would not give."""

    def _may_teach(self) -> bool:
        """Whether there may be any transform, and the envs are not set up for evaluation."""
        return True

    def _read(self) -> Transforms | None:
        """None if the envs can no longer be reached."""
        raise NotImplementedError


class CollectorInputs(Inputs):
    """Joins a policy's `input_transforms` to the envs and `preprocess_fn` of one collector.

    Fresh wrappers go on from what the policy has, and normalisers stand in for missing ones.
    """

    def __init__(
        self, policy: object, env: object, preprocess_fn: PreprocessFn | None, clip: RewardClip
    ) -> None:
        super().__init__()
        self.preprocessor = Preprocessor(preprocess_fn)
        self._clip, self._reads_rewards = clip, reads_rewards(policy)
        self._statistics = EnvStatistics(env)
        self.is_fixed = not self._statistics.may_learn
        self._carrier = transforms_of(policy)
        carried = self._carrier.present(again=True)
        self._inherited = carried.preprocessed if preprocess_fn is not None else []
        self.supplied = self._check(carried)
        """The normalisers that the env lacks."""
        self._has_looked = False
        self._statistics.adopt(carried.learnt)
        self._padder = _padder_for(policy, env) if isinstance(env, ColumnarEnv) else None

    def completed(self, env: ColumnarEnv) -> ColumnarEnv:
        """`env`, with the normalisers that it lacks, and padded if the policy needs that."""
        env = NormalizedEnv(env, self._normalize) if self.supplied else env
        if self._padder is not None:
            env = self.preprocessor.padded = PaddedEnv(env, self._padder)
        return env

    def check_resume(self, saved: Transforms) -> None:
        if len(lacking := self._check(saved)) > len(self.supplied):
            raise ValueError(
                f"The run was saved with {lacking[0].wrapper} around its envs, and this one has "
                "none. Wrap the envs as in that run."
            )

    def _check(self, carried: Transforms) -> list[Learnt]:
        """The normalisers that the env lacks, and that can stand in for wrappers."""
        inputs = ["observations"] + ["rewards"] * self._reads_rewards
        edited = [name for name in inputs if name in carried.preprocessed]
        if edited and self.preprocessor.function is None:
            raise ValueError(
                f"This policy was trained with a preprocess_fn that changes its {edited[0]}. Pass "
                f"the same preprocess_fn here. {_OR_CLEAR}"
            )
        lacking = [x for x in self._statistics.lacking(carried.learnt) if x.changes in inputs]
        for each in lacking:
            if each.changes == "rewards" or each.obstacle():
                reason = each.obstacle() if each.changes != "rewards" else "it reads them"
                raise ValueError(
                    f"This policy was trained on {each.changes} from {each.wrapper}, which this "
                    f"env lacks and rlkit cannot stand in for: {reason}. Wrap the env as in "
                    f"training, and the wrapper gets what was learnt. {_OR_CLEAR}"
                )
        return lacking

    def _may_teach(self) -> bool:
        is_plain = self.is_fixed and self.preprocessor.function is None and self._clip is None
        return not (is_plain or self._statistics.is_frozen())

    def _normalize(self, obs: np.ndarray, ids: np.ndarray) -> np.ndarray:
        count = len(self.supplied)
        # Another collector may be training the policy.
        if self._carrier.source not in (None, self):
            latest = self._carrier.present().of_observations[-count:]
            self.supplied = latest if len(latest) == count else self.supplied
        if not self._has_looked:
            self._has_looked = True
            warn_if_normalized(obs, self.supplied, "call policy.input_transforms.clear()")
        return normalized(obs, self.supplied)

    def _read(self) -> Transforms | None:
        if not self._statistics.is_reachable:
            return None
        preprocessed = sorted({*self._inherited, *self.preprocessor.has_changed})
        learnt = [*self._statistics.read(), *self.supplied]
        return Transforms(learnt, preprocessed, self._clip, self.preprocessor.kept())


class Workers(Protocol):
    @property
    def pool(self) -> Any: ...
    def foreach_worker(self, function: Callable[[Any], Any], /) -> list[Any]: ...


class WorkerInputs(Inputs):
    """Those of the collectors in all rollout workers, as one. Each checks a resume itself."""

    def __init__(self, workers: Workers) -> None:
        super().__init__()
        self._workers = workers
        self.read(again=True)

    def _read(self) -> Transforms | None:
        if self.is_fixed or self._workers.pool.is_closed:
            return None
        answers = self._workers.foreach_worker(_read_in_worker)
        self.is_fixed = all(is_fixed for _, is_fixed in answers)
        if self.is_fixed:
            del self._workers  # The policy may outlive them.
        each = [transforms for transforms, _ in answers]
        preprocessed = sorted({name for one in each for name in one.preprocessed})
        learnt = pooled([one.learnt for one in each])
        return replace(each[0], learnt=learnt, preprocessed=preprocessed)


def _read_in_worker(worker: object) -> tuple[Transforms, bool]:
    """Also whether that will never change."""
    inputs = getattr(getattr(worker, "collector", None), "inputs", None)  # Some jobs have none.
    if inputs is None:
        return Transforms(), True
    return inputs.read(again=True), inputs.is_fixed and inputs.preprocessor.function is None
