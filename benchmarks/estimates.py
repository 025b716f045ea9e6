"""Estimates from logs against true returns. Writes results/estimates.json.

python benchmarks/estimates.py [frozen_lake] [frozen_lake_networks] [pendulum] [cartpole]

Each of `--seeds` adds more logs of FrozenLake, and one more set of policies to the others. Those
need `pip install envpool`.
"""

import tempfile
import time
from pathlib import Path

import gymnasium
import numpy as np
import torch

import rlkit
from parts import run_parts
from rlkit.data.buffers.dataset_columns import buffer_around
from rlkit.offline import Dataset, estimate, read_dataset, record
from rlkit.policy import DQN

EPISODES = 500


class Lake:
    """The slippery FrozenLake-v1 as arrays, and epsilon-greedy policies around its best one."""

    def __init__(self):
        env = gymnasium.make("FrozenLake-v1")
        self.spaces, self.limit = (env.observation_space, env.action_space), 100
        assert env.spec.max_episode_steps == self.limit
        self.moves = np.zeros((16, 4, 16))
        for state, actions in env.unwrapped.P.items():
            for action, outcomes in actions.items():
                for chance, after, _, _ in outcomes:
                    self.moves[state, action, after] += chance
        cells = env.unwrapped.desc.ravel()
        self.pays, self.ends = 1.0 * (cells == b"G"), (cells == b"G") | (cells == b"H")
        q = np.zeros((16, 4))
        for _ in range(1000):
            q = self.moves @ (self.pays + 0.99 * ~self.ends * q.max(1))
        self.best = np.eye(4)[q.argmax(1)]

    def chances(self, epsilon):
        return (1 - epsilon) * self.best + epsilon / 4

    def true_return(self, epsilon):
        """By dynamic programming, within the time limit."""
        values = np.zeros(16)
        for _ in range(self.limit):
            q = self.moves @ (self.pays + ~self.ends * values)
            values = (self.chances(epsilon) * q).sum(1)
        return values[0]

    def policy(self, epsilon):
        policy = DQN(*self.spaces[::-1], hidden=(), dueling=False, epsilon=epsilon, seed=0)
        with torch.no_grad():
            policy.actor.head.output.weight.copy_(torch.tensor(self.best.T))
            policy.actor.head.output.bias.zero_()
        return policy

    def log(self, epsilon, rng):
        """What `record` would give, many times faster."""
        chances, steps = self.chances(epsilon), []
        episode, obs = np.arange(EPISODES), np.zeros(EPISODES, np.int64)
        for step in range(self.limit):
            act = rng.multinomial(1, chances[obs]).argmax(1)
            after = rng.multinomial(1, self.moves[obs, act]).argmax(1)
            steps.append((episode, obs, act, after, np.full(len(obs), step == self.limit - 1)))
            episode, obs = episode[~self.ends[after]], after[~self.ends[after]]
        episode, *columns = map(np.concatenate, zip(*steps, strict=True))
        obs, act, after, is_late = (each[np.argsort(episode, kind="stable")] for each in columns)
        rows = {"obs": obs, "act": act, "rew": self.pays[after], "obs_next": after}
        rows |= {"terminated": self.ends[after], "truncated": is_late}
        rows["policy"] = {"log_prob": np.log(chances[obs, act])}
        return Dataset(buffer_around(rows), *self.spaces, scaled_actions=False)


def coverage(logger, target, logs, seeds, **keywords):
    """How the estimates for the epsilon `target` fare, over fresh logs of the epsilon `logger`."""
    lake = Lake()
    truth, policy, results = lake.true_return(target), lake.policy(target), []
    for number in range(logs * len(seeds)):
        data = lake.log(logger, np.random.default_rng(number))
        options = {"deterministic": not target, "horizon": lake.limit, "seed": number}
        results.append(estimate(policy, data, **options, **keywords))
    effective = [each.effective_episodes for each in results if each.effective_episodes is not None]
    row = {"logger": logger, "target": target, "logs": len(results), "true": round(truth, 4)}
    row["logged"] = round(lake.true_return(logger), 4)
    row["effective_episodes"] = round(np.median(effective), 1) if effective else None
    for name in keywords.get("estimators", ("fqe", "wis", "dr")):
        found = np.array([each[name] for each in results if name in each])
        row[name] = {"given": len(found)}
        if len(found):
            value, low, high = found.T
            numbers = {"mean": value.mean(), "rms_error": np.sqrt(np.mean((value - truth) ** 2))}
            numbers |= {
                "width": np.mean(high - low),
                "coverage": np.mean((low <= truth) & (truth <= high)),
            }
            row[name] |= {key: round(float(number), 4) for key, number in numbers.items()}
    return row


def frozen_lake(seeds):
    """A target of 0 is the greedy policy."""
    return [coverage(*pair, 200, seeds) for pair in ((0.2, 0.1), (0.05, 0.0), (0.5, 0.0))]


def frozen_lake_networks(seeds):
    """The networks, in place of the table that these states would get."""
    return [coverage(0.2, 0.1, 6, seeds, estimators=["fqe"], fit_hidden=(64, 64))]


def ranking(algorithm, env, steps, count, seed, **keywords):
    """Policies from one run, as evenly spread in skill as it has them, on the logs of them all."""
    fast, saved, returns = f"envpool:{env}", [], []
    quick = rlkit.Evaluation(fast, episodes=50, num_envs=50)
    with rlkit.train(
        algorithm, env, 0, seed=seed, eval_every=None, progress=False, **keywords
    ) as run:
        for limit in steps:
            run.run(steps=limit)
            saved.append(run.save())
            returns.append(quick.run(run.policy).returns.mean())
    levels = np.linspace(min(returns), max(returns), count)
    chosen = dict.fromkeys(abs(np.array(returns) - level).argmin() for level in levels)
    policies, rows = [rlkit.load_policy(saved[number]) for number in chosen], []
    with tempfile.TemporaryDirectory() as folder:
        for number, policy in enumerate(policies):
            options = {"episodes": 40, "num_envs": 40, "seed": number, "deterministic": False}
            record(policy, fast, Path(folder) / f"{number}.rlkit", **options)
        data = read_dataset(folder)
    for number, policy in zip(chosen, policies, strict=True):
        true = (
            rlkit.Evaluation(fast, episodes=1000, num_envs=250, seed=1).run(policy).returns.mean()
        )
        start = time.process_time()
        found = estimate(saved[number], data)
        rows.append({"true": round(float(true), 1), "fqe": [round(x, 1) for x in found["fqe"]]})
        rows[-1] |= {
            "refused": list(found.refused),
            "seconds": round(time.process_time() - start, 1),
        }
    in_order = sorted(rows, key=lambda row: row["true"]) == sorted(rows, key=lambda row: row["fqe"])
    return {"seed": seed, "transitions": len(data), "policies": rows, "in_true_order": in_order}


def pendulum(seeds):
    steps, options = range(200, 4001, 200), {"iteration_steps": 200, "checkpoint_buffer": False}
    return [ranking("sac", "Pendulum-v1", steps, 5, seed, **options) for seed in seeds]


def cartpole(seeds):
    steps = range(1024, 20_481, 1024)
    return [ranking("ppo", "CartPole-v1", steps, 3, seed, schedule_steps=50_000) for seed in seeds]


if __name__ == "__main__":
    run_parts(__doc__, (frozen_lake, frozen_lake_networks, pendulum, cartpole), 1, "estimates.json")
