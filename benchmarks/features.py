"""Evidence that spaces, masks and memory work together. Writes results/features.json.

python benchmarks/features.py [images] [masks] [recall] [cartpole] [--seeds 5]
"""

import statistics
from functools import partial

import gymnasium
from gymnasium.spaces import Box, Discrete

import rlkit
from parts import run_parts
from rlkit.policy import algorithms
from rlkit.testing import HiddenVelocityCartPole, ImageVectorEnv, RandomEnv, RecallEnv

MASKED_STEPS = 100_000

RECALL = {
    "ppo": {"steps": 30_000, "rollout_steps": 32, "batch_size": 128, "epochs": 4, "lr": 3e-3},
    "dqn": {"steps": 20_000, "num_envs": 4, "train_every": 8, "lr": 3e-3, "n_step": 3},
}
CARTPOLE = {
    "steps": 120_000,
    "memory": "gru",
    "memory_size": 32,
    "hidden": (32,),
    "normalize_obs": True,
    "normalize_returns": True,
    "previous_action": True,
    "rollout_steps": 128,
    "sequence_length": 16,
    "epochs": 6,
    "entropy_weight": 0.003,
    "lr": rlkit.Linear(2e-3, 0),
}


def score(algorithm, env, seeds, episodes, **keywords):
    """The mean return of each seed's final policy, and whether all of its steps ran natively."""
    returns, reports = [], []
    for seed in seeds:
        with rlkit.train(
            algorithm, env, seed=seed, eval_every=None, progress=False, **keywords
        ) as trainer:
            returns.append(round(float(trainer.evaluate(episodes).returns.mean()), 3))
            reports += trainer.policy.capture_report().values()
    return {
        "steps": trainer.env_steps,
        "returns": returns,
        "median": statistics.median(returns),
        "captured": all(report.startswith("native") for report in reports),
    }


def images(seeds):
    settings = {"steps": 20_000, "rollout_steps": 32, "batch_size": 64, "epochs": 4, "lr": 1e-3}
    return score("ppo", ImageVectorEnv, seeds, 500, **settings)


class Referee(gymnasium.Wrapper):
    """Counts the actions that the last mask forbade, and plays a legal one in their place."""

    def __init__(self, place, tally, observations):
        super().__init__(RandomEnv(observations, Discrete(6), mask=place, blank_final_mask=True))
        self.place, self.tally = place, tally

    def reset(self, **keywords):
        return self._note(self.env.reset(**keywords))

    def step(self, action):
        self.tally["steps"] += 1
        self.tally["illegal"] += not self.legal[action]
        return self._note(self.env.step(action if self.legal[action] else self.legal.argmax()))

    def _note(self, result):
        self.legal = result[0 if self.place == "obs" else -1]["action_mask"]
        return result


def masks(seeds):
    """Warm-up, exploration and evaluation, with half of the steps for each place of the mask."""
    results = {}
    for name, cls in sorted(algorithms().items()):
        if not (cls.supports.masks and "Discrete" in cls.supports.actions):
            continue
        tally = results[name] = {"steps": 0, "illegal": 0}
        light = {"hidden": (32,), "batch_size": 64, "train_every": 64, "epochs": 1}
        keywords = {key: value for key, value in light.items() if key in cls.hyperparameters}
        keywords["num_workers"] = 0  # the referees must count in this process
        observations = Discrete(4) if cls.supports.table_size else Box(-1, 1, (4,))
        for place in ("obs", "info"):
            env = partial(Referee, place, tally, observations)
            score(name, env, seeds[:1], 100, steps=MASKED_STEPS // 2, num_envs=16, **keywords)
    return results


def recall(seeds):
    env, results = partial(RecallEnv, cues=4, delay=3), {}
    for algorithm, settings in RECALL.items():
        for memory in (None, "lstm", "gru"):
            sizes = {"memory": memory, "memory_size": 32, "sequence_length": 8} if memory else {}
            results[f"{algorithm}, {memory or 'no memory'}"] = score(
                algorithm, env, seeds, 400, hidden=(32,), gamma=0.9, **settings, **sizes
            )
    return results


def cartpole(seeds):
    return score("ppo", HiddenVelocityCartPole, seeds, 20, **CARTPOLE)


if __name__ == "__main__":
    run_parts(__doc__, (images, masks, recall, cartpole), 5, "features.json")
