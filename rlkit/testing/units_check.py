"""Checks that an algorithm learns a toy task whatever units its numbers are in."""

import itertools
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from rlkit.offline import record
from rlkit.policy import BasePolicy
from rlkit.testing.envs import BanditEnv
from rlkit.testing.policy_cases import AlgorithmUnderTest

MOST_STEPS = 6_000
BOX_TOLERANCE = 0.15


class Units(NamedTuple):
    obs_scale: float = 1.0
    obs_shift: float = 0.0
    """In multiples of the observations' spread."""
    reward_scale: float = 1.0


UNITS = {
    "plain": Units(),
    "tiny_obs-huge_rewards": Units(obs_scale=1e-6, reward_scale=1e6),
    "huge_obs-tiny_rewards": Units(obs_scale=1e6, reward_scale=1e-6),
    "shifted_obs": Units(obs_shift=1000),
}
ACTIONS = {"discrete": spaces.Discrete(3), "box": spaces.Box(2e5, 6e5, (1,), np.float32)}


class ScaledBandit(BanditEnv):
    """Two contexts, with observations and rewards in other units."""

    def __init__(self, action_space: Space, units: Units) -> None:
        super().__init__(action_space, contexts=2)
        self.units = units
        self.observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float32)

    def observation(self, one_hot: np.ndarray) -> np.ndarray:
        shifted = one_hot.astype(float) + 0.5 * self.units.obs_shift  # A one-hot's spread is 0.5.
        return (self.units.obs_scale * shifted).astype(np.float32)

    def _start(self) -> tuple[Any, dict[str, Any]]:
        obs, info = super()._start()
        return self.observation(obs), info

    def _advance(self, action: np.ndarray, step: int) -> Any:
        obs, reward, *rest = super()._advance(action, step)
        return self.observation(obs), self.units.reward_scale * reward, *rest


def claims_any_units(cls: type[BasePolicy]) -> bool:
    """It has an Actor, and either scales its rewards or does not learn from their sizes."""
    declared = cls.hyperparameters
    return cls.has_actor and ("scale_rewards" in declared or "gamma" not in declared)


def learns_in_units(subject: AlgorithmUnderTest, action: str, units: Units) -> None:
    make_env = partial(ScaledBandit, ACTIONS[action], units)
    env = make_env()
    obs = env.observation(np.eye(2))
    best = env.best_action(obs)
    if subject.cls.needs_dataset:
        calls = itertools.count(1)
        env.action_space.seed(0)

        def expert(obs: np.ndarray) -> object:
            return env.best_action(obs) if next(calls) % 5 else env.action_space.sample()

        subject.datasets[make_env] = record(expert, make_env, steps=256, num_envs=8)
    tolerance = BOX_TOLERANCE * 2e5 if action == "box" else 0
    wanted = {"lr": 0.02 if subject.cls.evolves else 5e-3, "batch_size": 16}
    wanted |= {"temperature": 0.05, "train_every": 2, "population_size": 16, "noise_std": 0.2}
    wanted |= {"discriminator_lr": 0.01, "rollout_steps": 16}
    wanted |= {"log_std": -1.0} if action == "box" else {}
    make_readable, obs = subject.readable(make_env, obs)
    with subject.start(make_readable, **wanted) as trainer:
        in_a_row = 0
        while in_a_row < 3:
            trainer.run(steps=trainer.steps + 64)
            found = trainer.policy.act(obs)[0]
            in_a_row = in_a_row + 1 if np.abs(found - best).max() <= tolerance else 0
            if not in_a_row and trainer.steps >= MOST_STEPS:
                raise AssertionError(
                    f"after {trainer.steps} steps of a bandit in {units}, it takes "
                    f"{found.ravel()} where {best.ravel()} is best. If it learns in plain units, "
                    "look for a loss that reads the buffer's rewards in place of `batch.rew`, or "
                    "for a network that reads observations past the Actor's trunk."
                )
