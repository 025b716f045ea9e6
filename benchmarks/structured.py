"""PPO with default settings on sets, graphs and text. Writes results/structured.json.

python benchmarks/structured.py [dispatch] [paths] [mission] [--seeds 3]
"""

import itertools
import time
from functools import partial

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Graph, GraphInstance, Sequence

import rlkit
from parts import run_parts
from rlkit.env import Pick, make_envs

STEPS = {"dispatch": 200_000, "paths": 100_000, "mission": 800_000}
EPISODES = 1000
FETCH = "MiniGrid-Fetch-5x5-N2-v0"
FIRST_TEST_SEED = 10**6
APPROACH, NEEDED, SLACK, PAY = range(4, 8)


class Dispatch(gymnasium.Env):
    """A courier in a unit square picks the next job, and earns its pay for delivering in time.

    A job is where it starts and ends, the time to its start, the time to its end, the time that is
    then left to its deadline, and its pay. Jobs that can no longer be done in time disappear.
    """

    observation_space = Dict(jobs=Sequence(Box(-np.inf, np.inf, (8,)), stack=True))
    action_space = Pick("jobs", 64)

    def __init__(self, jobs=(3, 20)):
        self.range = jobs

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        rng = self.np_random
        jobs = rng.random((rng.integers(*self.range, endpoint=True), 8), np.float32)
        ride = np.hypot(*(jobs[:, 2:4] - jobs[:, :2]).T)
        jobs[:, APPROACH], jobs[:, NEEDED] = 0, ride
        jobs[:, SLACK], jobs[:, PAY] = 0.8 + 4 * jobs[:, SLACK], ride * (0.5 + jobs[:, PAY])
        return self._observe(jobs, (0.5, 0.5), 0), {}

    def step(self, action):
        jobs = self.jobs.copy()
        _, _, x, y, _, needed, _, pay = jobs[action].tolist()
        jobs[action, SLACK] = -np.inf
        obs = self._observe(jobs, (x, y), needed)
        return obs, pay, not len(self.jobs), False, {}

    def _observe(self, jobs, place, elapsed):
        further = np.hypot(jobs[:, 0] - place[0], jobs[:, 1] - place[1]) - jobs[:, APPROACH]
        jobs[:, APPROACH:SLACK] += further[:, None]
        jobs[:, SLACK] -= further + elapsed
        self.jobs = jobs[jobs[:, SLACK] >= 0]
        return {"jobs": self.jobs}


def index_rule(obs, pay=1.0, urgency=0.0):
    """The job with the most pay for its time, weighed by its urgency."""
    jobs = obs["jobs"]
    rate = jobs[:, PAY] ** pay / jobs[:, NEEDED]
    return int((rate * np.exp(-urgency * jobs[:, SLACK])).argmax())


class Paths(gymnasium.Env):
    """Walk to the goal of a random graph, paying for each edge. Nodes only say where both are."""

    observation_space = Graph(Box(0, 1, (2,)), Box(0, 1, (1,)))
    action_space = Pick(n=32)

    def __init__(self, nodes=(6, 12)):
        self.range = nodes

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        rng = self.np_random
        count = int(rng.integers(*self.range, endpoint=True))
        ring = rng.permutation(count)
        pairs = np.hstack([[ring, np.roll(ring, 1)], rng.integers(count, size=(2, count // 2))])
        self.costs = np.zeros((count, count), np.float32)
        self.costs[pairs.min(0), pairs.max(0)] = rng.uniform(0.05, 1, pairs.shape[1])
        self.costs = np.triu(self.costs, 1) + np.triu(self.costs, 1).T
        self.links = np.argwhere(self.costs)
        self.edges = self.costs[self.costs > 0][:, None]
        self.at = int(rng.integers(count))
        far = np.flatnonzero((self.costs[self.at] == 0) & (np.arange(count) != self.at))
        self.goal = int(rng.choice(far)) if len(far) else (self.at + 1) % count
        self.left = 2 * count
        return self._observe()

    def step(self, action):
        cost, self.at, self.left = float(self.costs[self.at, action]), int(action), self.left - 1
        obs, info = self._observe()
        return obs, -cost, self.at == self.goal, not self.left, info

    def _observe(self):
        nodes = np.zeros((len(self.costs), 2), np.float32)
        nodes[self.at, 0] = nodes[self.goal, 1] = 1
        info = {"action_mask": self.costs[self.at] > 0}
        return GraphInstance(nodes, self.edges, self.links), info

    def cheapest(self, toll=0.0):
        """The cost of the best path from here, where each edge seems to cost `toll` more."""
        weights = np.where(self.costs > 0, self.costs.astype(float) + toll, np.inf)
        distance = np.where(np.arange(len(weights)) == self.goal, 0, np.inf)
        for _ in weights:
            distance = np.minimum(distance, (weights + distance).min(1))
        return distance[self.at] % toll if toll else distance[self.at]


def play(make_env, act, episodes=EPISODES, first=FIRST_TEST_SEED):
    """The return of each of the same episodes, and whether it terminated. `act` takes batches."""
    envs = [make_env() for _ in range(episodes)]
    live = {n: env.reset(seed=first + n) for n, env in enumerate(envs)}
    returns, ended = np.zeros(episodes), np.zeros(episodes, bool)
    while live:
        for chunk in np.array_split(list(live), -(-len(live) // 64)):
            obs, infos = zip(*(live[n] for n in np.resize(chunk, 64)), strict=True)
            for n, action in zip(chunk, act(list(obs), list(infos)), strict=False):
                seen, reward, ended[n], truncated, info = envs[n].step(action)
                returns[n], live[n] = returns[n] + reward, (seen, info)
                if ended[n] or truncated:
                    del live[n]
    return returns, ended


def by_rule(rule):
    return lambda observations, infos: [rule(obs) for obs in observations]


def by_policy(policy):
    return lambda observations, infos: policy.act(observations, info=infos)[0]


def trained(env, steps, seed, **keywords):
    """The final policy, and the processor's seconds that it took."""
    started = time.process_time()
    keywords |= {"steps": steps, "seed": seed, "eval_every": None, "progress": False}
    with rlkit.train("ppo", env, **keywords) as run:
        assert all(how.startswith("native") for how in run.policy.capture_report().values())
        return run.policy, round(time.process_time() - started)


def dispatch(seeds):
    sizes = {"3 to 20 jobs": Dispatch, "40 jobs": partial(Dispatch, (40, 40))}
    grid = list(itertools.product((0.75, 1, 1.25), (0, 0.1, 0.2, 0.3)))
    rules = [partial(index_rule, pay=pay, urgency=urgency) for pay, urgency in grid]
    best = int(np.argmax([play(Dispatch, by_rule(rule), 256, 0)[0].mean() for rule in rules]))
    players = {
        "earliest deadline": lambda obs: int(obs["jobs"][:, NEEDED:PAY].sum(1).argmin()),
        "nearest": lambda obs: int(obs["jobs"][:, APPROACH].argmin()),
        "most pay for its time": index_rule,
        "tuned index": rules[best],
    }
    results = {"steps": STEPS["dispatch"], "tuned pay and urgency": grid[best], "seconds": []}
    tuned = {}
    for size, env in sizes.items():
        returns = {name: play(env, by_rule(rule))[0] for name, rule in players.items()}
        results[size] = {name: round(each.mean(), 3) for name, each in returns.items()}
        results[size] |= {"ppo": [], "standard error of ppo less the tuned index": []}
        tuned[size] = returns["tuned index"]
    for seed in seeds:
        policy, seconds = trained(Dispatch, STEPS["dispatch"], seed)
        results["seconds"].append(seconds)
        for size, env in sizes.items():
            returns = play(env, by_policy(policy))[0]
            error = (returns - tuned[size]).std() / EPISODES**0.5
            results[size]["ppo"].append(round(returns.mean(), 3))
            results[size]["standard error of ppo less the tuned index"].append(round(error, 3))
    return results


def paths(seeds):
    best, fewest = [], []
    for number in range(EPISODES):
        env = Paths()
        env.reset(seed=FIRST_TEST_SEED + number)
        best.append(env.cheapest())
        fewest.append(env.cheapest(toll=1000))

    def summary(costs, arrived):
        shortest = (costs < np.array(best) + 1e-4) & arrived
        shares = {"arrives": np.mean(arrived), "shortest": shortest.mean()}
        return {name: round(x, 3) for name, x in {"cost": np.mean(costs), **shares}.items()}

    rng = np.random.default_rng(0)
    returns, arrived = play(
        Paths, lambda _, infos: [rng.choice(np.flatnonzero(x["action_mask"])) for x in infos]
    )
    results = {
        "steps": STEPS["paths"],
        "shortest": summary(np.array(best), True),
        "cheapest of the fewest edges": summary(np.array(fewest), True),
        "random": summary(-returns, arrived),
        "ppo": [],
    }
    for seed in seeds:
        policy, seconds = trained(Paths, STEPS["paths"], seed)
        returns, arrived = play(Paths, by_policy(policy))
        results["ppo"].append(summary(-returns, arrived) | {"seconds": seconds})
    return results


class Blind(torch.nn.Module):
    def forward(self, mission):
        return 0 * mission[:, :1]


def fetched(policy, env, hide=False):
    """The share of episodes in which it fetches the right object, with sampled actions."""
    with make_envs(env, EPISODES // 4, FIRST_TEST_SEED) as envs:
        wins = 0
        for _ in range(4):
            obs, live = envs.reset()[0], np.arange(len(envs))
            while len(live):
                seen = [{**each, "mission": ""} if hide else each for each in obs]
                actions = policy.act(seen + seen[:1] * (len(envs) - len(live)), None, False)[0]
                obs, rewards, terminated, truncated, _ = envs.step(actions[: len(live)], live)
                wins += int((rewards > 0).sum())
                obs, live = obs[~(terminated | truncated)], live[~(terminated | truncated)]
    return wins / EPISODES


def mission(seeds):
    """Of two objects the mission names one, and picking up either ends the episode."""
    pool, results = f"envpool:{FETCH}", {"steps": STEPS["mission"], "env": FETCH, "ppo": []}
    for seed in seeds:
        policy, seconds = trained(pool, STEPS["mission"], seed)
        scores = {"reading": fetched(policy, pool), "mission emptied": fetched(policy, pool, True)}
        scores["reading, in the minigrid package"] = fetched(policy, f"minigrid:{FETCH}")
        blind = trained(pool, STEPS["mission"], seed, encoder={"mission": Blind()})[0]
        scores["trained without the mission"] = fetched(blind, pool)
        results["ppo"].append(scores | {"seconds": seconds})
    return results


if __name__ == "__main__":
    run_parts(__doc__, (dispatch, paths, mission), 3, "structured.json")
