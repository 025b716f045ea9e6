"""PPO with each memory, and with and without critic_only. Writes results/memory.json.

python benchmarks/memory.py [recall] [popgym] [critic_only] [--seeds 3]

The part popgym needs `pip install popgym`.
"""

import statistics
import time
from functools import partial

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict

import rlkit
from parts import run_parts
from rlkit.testing import RecallEnv

MEMORIES = ("transformer", "gru", "lstm")


class NoisyPendulum(gymnasium.ObservationWrapper):
    """Pendulum through noisy `sensors`. With `shows_truth`, also the exact reading."""

    NOISE = np.array([0.3, 0.3, 2.0])  # on the cosine, the sine and the angular velocity

    def __init__(self, shows_truth):
        super().__init__(gymnasium.make("Pendulum-v1"))
        parts = {"sensors": Box(-np.inf, np.inf, (3,), np.float32)}
        if shows_truth:
            parts["truth"] = self.env.observation_space
        self.observation_space = Dict(parts)

    def observation(self, observation):
        noisy = observation + self.NOISE * self.np_random.standard_normal(3)
        parts = {"sensors": noisy.astype(np.float32), "truth": observation}
        return {key: parts[key] for key in self.observation_space}


def score(name, env, steps, seeds, **keywords):
    """Each seed's mean return over 50 episodes after each number of `steps`, and its CPU time.

    The time is that of training, with tracing and compiling.
    """
    curves, seconds = [], []
    for seed in seeds:
        curve, spent = [], 0.0
        with rlkit.train(
            "ppo", env, 0, seed=seed, eval_every=None, progress=False, **keywords
        ) as trainer:
            for limit in steps:
                start = time.process_time()
                trainer.run(steps=limit)
                spent += time.process_time() - start
                curve.append(round(float(trainer.evaluate(50).returns.mean()), 3))
            reports = trainer.policy.capture_report().values()
        curves.append(curve)
        seconds.append(round(spent, 1))
        print(name, seed, curve, seconds[-1], flush=True)
    return {
        "steps": steps,
        "returns": curves,
        "medians": [statistics.median(returns) for returns in zip(*curves, strict=True)],
        "cpu_seconds": seconds,
        "captured": all(report.startswith("native") for report in reports),
    }


def recall(seeds):
    """Up to the end of the default schedule of the step size."""
    env, steps = partial(RecallEnv, cues=4, delay=50), [20_000, 50_000, 100_000, 200_000, 300_000]
    return {"transformer": score("recall", env, steps, seeds, memory="transformer")}


def popgym(seeds):
    from popgym.envs import PositionOnlyCartPoleEasy, RepeatPreviousEasy

    results = {}
    for memory in MEMORIES:
        for env in (RepeatPreviousEasy, PositionOnlyCartPoleEasy):
            name = f"{env.__name__}, {memory}"
            results[name] = score(name, env, [50_000, 100_000], seeds, memory=memory)
    return results


def critic_only(seeds):
    run = partial(score, steps=[50_000, 100_000], seeds=seeds, preset="Pendulum-v1")
    return {
        "with": run("with", partial(NoisyPendulum, True), critic_only=["truth"]),
        "without": run("without", partial(NoisyPendulum, False)),
    }


if __name__ == "__main__":
    run_parts(__doc__, (recall, popgym, critic_only), 3, "memory.json")
