"""Small envs whose right answers are known, so that a test can check what was learnt."""

import math
from copy import deepcopy
from typing import Any, Literal

import gymnasium
import numpy as np
from gymnasium import spaces

from rlkit.checks import check_count, check_number
from rlkit.testing.strict_env import StrictEnv, Transition, check_choice

Ending = Literal["terminated", "truncated"]


def _one_hot(index: int, size: int) -> np.ndarray:
    return (np.arange(size) == index).astype(np.float32)


class ConstantRewardEnv(StrictEnv):
    """Pays `reward` for each of `length` steps, whatever the action. It observes the step, one-hot.

    A truncated episode ends on the observation that it began with, so the task behind the time
    limit is an endless loop, and a learner sees every state that it has to bootstrap from.
    """

    def __init__(
        self,
        action_space: spaces.Space | None = None,
        *,
        length: int = 3,
        reward: float = 1.0,
        ending: Ending = "terminated",
    ) -> None:
        check_choice("ending", ending, ("terminated", "truncated"))
        if not isinstance(action_space, spaces.Space | None):
            raise TypeError(f"action_space must be a Gymnasium space, not {action_space!r}.")
        self.length = check_count("length", length, 1)
        self.reward, self.ending = float(reward), ending
        self.observation_space = spaces.Box(0, 1, (length,), np.float32)
        self.action_space = spaces.Discrete(2) if action_space is None else deepcopy(action_space)

    def observation(self, step: int = 0) -> np.ndarray:
        """The observation after `step` steps."""
        return _one_hot(step % self.length, self.length)

    def value(self, gamma: float, step: int = 0) -> float:
        """The true value of `observation(step)`, and of every action there."""
        if not 0 <= step < self.length:
            raise ValueError(f"step must be from 0 to {self.length - 1}, not {step}.")
        if not 0 <= gamma <= 1 or (gamma == 1 and self.ending == "truncated"):
            raise ValueError(f"gamma must be from 0 to 1, and below 1 if truncated, not {gamma}.")
        if self.ending == "truncated":
            return self.reward / (1 - gamma)
        return self.reward * sum(gamma**k for k in range(self.length - step))

    def _start(self) -> tuple[Any, dict[str, Any]]:
        return self.observation(), {}

    def _advance(self, action: object, step: int) -> Transition:
        ending = self.ending if step == self.length else None
        obs = self.observation(step)
        return obs, self.reward, ending == "terminated", ending == "truncated", {}


class BanditEnv(StrictEnv):
    """One step: see one of `contexts` contexts, one-hot, and earn 1 for `best_action`.

    Other Discrete actions earn 0. A Box action loses its mean squared distance from the best one,
    in half-ranges.
    """

    best_return = 1.0

    def __init__(self, action_space: spaces.Space | None = None, *, contexts: int = 3) -> None:
        space = spaces.Discrete(3) if action_space is None else deepcopy(action_space)
        self.contexts = check_count("contexts", contexts, 1)
        if isinstance(space, spaces.Discrete):
            best = space.start + (np.arange(contexts) + 1) % int(space.n)
        elif isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating):
            self._half_range = (space.high.astype(float) - space.low) / 2
            if not (space.is_bounded() and np.all(self._half_range > 0)):
                raise ValueError(f"BanditEnv needs finite bounds with low < high, not {space}.")
            # Off the bounds, where clipping alone would find it, and different on each axis.
            turns = np.add.outer(np.arange(contexts), np.arange(space.low.size)) % contexts
            offsets = np.linspace(-0.5, 0.5, contexts)[turns].reshape(contexts, *space.shape)
            best = space.low + self._half_range * (1 + offsets)
        else:
            raise TypeError(f"BanditEnv takes a Discrete or a float Box, not {space!r}.")
        self.observation_space = spaces.Box(0, 1, (contexts,), np.float32)
        self.action_space, self._best = space, best.astype(space.dtype)

    def best_action(self, obs: np.ndarray) -> Any:
        return self._best[np.argmax(obs, axis=-1)].copy()

    def _start(self) -> tuple[Any, dict[str, Any]]:
        self._context = int(self.np_random.integers(self.contexts))
        return _one_hot(self._context, self.contexts), {}

    def _advance(self, action: np.ndarray, step: int) -> Transition:
        best = self._best[self._context]
        if isinstance(self.action_space, spaces.Discrete):
            reward = action == best
        else:
            reward = 1 - np.mean(((action - best) / self._half_range) ** 2)
        return _one_hot(self._context, self.contexts), float(reward), True, False, {}


class RecallEnv(StrictEnv):
    """Shows one of `cues` cues, then nothing for `delay` steps, then pays 1 for naming the cue.

    Action `i` names cue `i`, and the last action waits. The mask allows only waiting until the
    question and only answers then, so nothing but memory can carry the cue: without it the mean
    return is `chance_return`. An illegal action is a ValueError.
    """

    best_return = 1.0

    def __init__(self, *, cues: int = 2, delay: int = 2) -> None:
        self.cues, self.delay = check_count("cues", cues, 2), check_count("delay", delay, 0)
        self.chance_return = 1 / cues
        self.action_space = spaces.Discrete(cues + 1)
        self.observation_space = spaces.Dict(
            cue=spaces.Box(0, 1, (cues,), np.float32),
            question=spaces.Box(0, 1, (1,), np.float32),
            action_mask=spaces.MultiBinary(cues + 1),
        )

    def _start(self) -> tuple[Any, dict[str, Any]]:
        self._cue = int(self.np_random.integers(self.cues))
        return self._observe(0), {}

    def _advance(self, action: int, step: int) -> Transition:
        mask = self._mask(step - 1)
        if not mask[action]:
            raise ValueError(f"The action {action!r} is illegal under the mask {mask}.")
        return self._observe(step), float(action == self._cue), step == self.delay + 2, False, {}

    def _mask(self, step: int) -> np.ndarray:
        asks = step == self.delay + 1
        return np.array([asks] * self.cues + [not asks], np.int8)

    def _observe(self, step: int) -> dict[str, np.ndarray]:
        return {
            "cue": _one_hot(self._cue if step == 0 else -1, self.cues),
            "question": np.array([step == self.delay + 1], np.float32),
            "action_mask": self._mask(step),
        }


class ImageVectorEnv(StrictEnv):
    """One step, with an image and a vector to read, and a discrete and a continuous answer.

    Half of the reward is for naming the image's bright quadrant. The other half falls with the
    distance of `action["arm"][0]` from the vector, to nothing at 1. A policy that ignores either
    leaf earns at most `one_leaf_return` on average.
    """

    best_return = 1.0
    one_leaf_return = 0.75

    def __init__(self, *, size: int = 12) -> None:
        self.size = check_count("size", size, 6)
        self.observation_space = spaces.Dict(
            image=spaces.Box(0, 255, (size, size, 3), np.uint8),
            vector=spaces.Box(-1, 1, (1,), np.float32),
        )
        self.action_space = spaces.Dict(
            quadrant=spaces.Discrete(4), arm=spaces.Tuple([spaces.Box(-1, 1, (1,), np.float32)])
        )

    def best_action(self, obs: dict[str, np.ndarray]) -> dict[str, Any]:
        brightness = [self._quadrant(obs["image"], i).mean() for i in range(4)]
        return {"quadrant": np.argmax(brightness), "arm": (obs["vector"].copy(),)}

    def _quadrant(self, image: np.ndarray, index: int) -> np.ndarray:
        halves = slice(self.size // 2), slice(self.size // 2, None)
        return image[halves[index // 2], halves[index % 2]]

    def _start(self) -> tuple[Any, dict[str, Any]]:
        self._bright = int(self.np_random.integers(4))
        self._target = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self._observe(), {}

    def _advance(self, action: dict[str, Any], step: int) -> Transition:
        nearness = max(0.0, 1 - abs(float(action["arm"][0][0] - self._target[0])))
        reward = (float(action["quadrant"] == self._bright) + nearness) / 2
        return self._observe(), reward, True, False, {}

    def _observe(self) -> dict[str, np.ndarray]:
        image = self.np_random.integers(64, size=(self.size, self.size, 3), dtype=np.uint8)
        self._quadrant(image, self._bright)[:] += 192
        return {"image": image, "vector": self._target.copy()}


class BumpyRoadEnv(StrictEnv):
    """A road that is smooth and bumpy by turns. The action sets the next step's speed, from 0 to 1.

    A step pays its speed. Its `info["cost"]` is the square of that speed, and four times as much
    on a bump. Under a limit on an episode's cost it is best to drive four times as fast where the
    road is smooth, which earns `best_return(limit)`; a steady speed earns a fifth less.

    Args:
        speeds: Make the action Discrete, with so many evenly spaced speeds.
    """

    _STRETCHES, _BUMP = 10, 4.0  # of each kind, after a first step at rest

    def __init__(self, *, speeds: int | None = None) -> None:
        self.speeds = None if speeds is None else check_count("speeds", speeds, 2)
        self.observation_space = spaces.Box(0, 1, (2,), np.float32)
        box = spaces.Box(0, 1, (1,), np.float32)
        self.action_space = box if speeds is None else spaces.Discrete(speeds)

    def best_return(self, limit: float) -> float:
        """The most that an episode can earn at that cost, with any speeds to choose from."""
        budget = check_number("limit", limit, 0) / self._STRETCHES
        smooth = min(1.0, math.sqrt(budget / (1 + 1 / self._BUMP)))
        bumpy = min(1.0, math.sqrt((budget - smooth**2) / self._BUMP))
        return self._STRETCHES * (smooth + bumpy)

    def _start(self) -> tuple[Any, dict[str, Any]]:
        self._speed = 0.0
        return np.zeros(2, np.float32), {}

    def _advance(self, action: Any, step: int) -> Transition:
        reward, cost = self._speed, self._speed**2 * (1.0 if step % 2 else self._BUMP)
        self._speed = float(action[0] if self.speeds is None else action / (self.speeds - 1))
        obs = np.array([step % 2, self._speed], np.float32)
        return obs, reward, False, step > 2 * self._STRETCHES, {"cost": cost}


class HiddenVelocityCartPole(gymnasium.ObservationWrapper):
    """CartPole-v1 that shows only the cart's position and the pole's angle."""

    def __init__(self) -> None:
        super().__init__(gymnasium.make("CartPole-v1"))
        full: Any = self.env.observation_space
        self.observation_space = spaces.Box(full.low[::2], full.high[::2], dtype=np.float32)

    @property
    def spec(self) -> None:  # type: ignore[override]
        """None, because remaking this env from CartPole's id would bring the velocities back."""
        return None

    def observation(self, observation: np.ndarray) -> np.ndarray:
        return observation[::2].copy()
