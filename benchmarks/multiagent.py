"""Learning results and collection speed with many agents.

    python benchmarks/multiagent.py speed                # about 15 s; wants an idle machine
    python benchmarks/multiagent.py learn                # every task; or name some: self_play
    python benchmarks/multiagent.py plot                 # the curves of docs/multiagent.md
    python benchmarks/multiagent.py docs                 # its table of the task `defaults`

Results go to benchmarks/results/multiagent/, one file for each task.
"""

import json
import platform
import statistics
import sys
import time
from typing import Any

import numpy as np

import rlkit
from command_line import add_names, make_parser
from doc_tables import markdown, publish
from files import DOCS, RESULTS, ROOT, read_json, write_json
from rlkit.env import make_envs
from rlkit.multiagent import MultiAgentCollector, MultiAgentPolicy, SelfPlay

sys.path.insert(0, str(ROOT))

from test.multiagent.envs import Copies, tic_tac_toe

FOLDER = RESULTS / "multiagent"
QUIET = {"progress": False, "eval_every": None}
CARTPOLE_TARGET = 800
GAMES_PER_SEAT = 500


def simple_spread() -> Any:
    from mpe2 import simple_spread_v4

    return simple_spread_v4.parallel_env()


class Curve(rlkit.Callback):
    def __init__(self) -> None:
        self.points: list[tuple[int, float]] = []

    def on_result(self, trainer: Any, result: Any) -> None:
        if result["return_mean"] is not None:
            self.points.append((result["env_steps"], round(result["return_mean"], 1)))

    def thinned(self) -> list[tuple[int, float]]:
        return self.points[:: -max(1, len(self.points) // 40)][::-1]


def cartpole(seed: int, second: Any = "ppo", steps: int = 300_000) -> dict[str, Any]:
    """Stops once the last 100 training episodes reach the target, summed over both agents."""
    curve = Curve()
    policies = {"agent_0": "ppo", "agent_1": second}
    with rlkit.train(
        "ppo",
        Copies,
        steps,
        seed=seed,
        policies=policies,
        target_return=CARTPOLE_TARGET,
        callbacks=curve,
        **QUIET,
    ) as trainer:
        evaluation = trainer.evaluate(10).metrics
    return {
        "steps": trainer.env_steps,
        "return": curve.points[-1][1],
        "evaluation": {name: evaluation[f"policy/{name}/return"].mean() for name in policies},
        "curve": curve.thinned(),
    }


def ppo_beside_dqn(seed: int) -> dict[str, Any]:
    dqn = {"lr": "linear:2e-3,0", "n_step": 3, "epsilon": "linear:1,0.04,16%"}  # as its preset
    return cartpole(seed, ("dqn", dqn), 100_000)


class IllegalMoves(rlkit.Callback):
    """Tic-tac-toe ends a game with the returns -1 and 0 after an illegal move, and only then."""

    count = 0

    def on_episode_end(self, trainer: Any, episode: Any) -> None:
        self.count += episode.total_reward != 0


def self_play(seed: int, steps: int = 150_000) -> dict[str, Any]:
    illegal = IllegalMoves()
    with rlkit.train(
        "ppo",
        tic_tac_toe,
        steps,
        seed=seed,
        policy_mapping=SelfPlay(every=20_000, mirror=0.5),
        num_envs=32,
        rollout_steps=64,
        hidden=(128, 128),
        activation="relu",
        lr="linear:3e-3,0",
        epochs=4,
        entropy_weight=0.1,
        callbacks=illegal,
        **QUIET,
    ) as trainer:
        trainer.policy.add("random", "random")
        returns = []
        for seat, other in (("player_1", "player_2"), ("player_2", "player_1")):
            trainer.policy.eval_policy_mapping = {seat: "shared", other: "random"}
            stats = trainer.evaluate(GAMES_PER_SEAT)
            returns += stats.metrics["policy/shared/return"].tolist()
            illegal.count += int(np.count_nonzero(stats.returns))
    return {
        "steps": trainer.env_steps,
        "wins": returns.count(1) / len(returns),
        "losses": returns.count(-1) / len(returns),
        "illegal_moves": illegal.count,
    }


def defaults(seed: int, steps: int = 300_000, games: int = 1000) -> dict[str, Any]:
    """PPO on tic-tac-toe with no learning keywords; then `games` in each seat against chance."""
    started = time.process_time()
    with rlkit.train("ppo", tic_tac_toe, steps=steps, seed=seed, **QUIET) as trainer:
        seconds = time.process_time() - started
        metrics = trainer.evaluate(games).metrics
    seats = {seat: metrics[f"against_random/{seat}/return"] for seat in trainer.policy.agents}
    return {
        "steps": trainer.env_steps,
        "seconds": round(seconds),
        "games": games,
        "wins": {seat: (returns == 1).mean() for seat, returns in seats.items()},
        "losses": {seat: (returns == -1).mean() for seat, returns in seats.items()},
    }


def defaults_table(runs: dict[str, Any]) -> str:
    head = ["Seed", "Won", "Lost", "Moving first: won, lost", "Moving second: won, lost"]
    lines = []
    for seed, run in sorted(runs.items()):
        wins, losses = run["wins"].values(), run["losses"].values()
        cells = [seed, f"{statistics.mean(wins):.1%}", f"{statistics.mean(losses):.1%}"]
        cells += [f"{won:.1%}, {lost:.1%}" for won, lost in zip(wins, losses, strict=True)]
        lines.append([*cells, f"{run['seconds']} s"])
    return markdown([*head, "Training"], lines)


def docs() -> None:
    publish("multiagent.md", "defaults", defaults_table(_read("defaults")))


def spread(seed: int, algorithm: str, steps: int = 60_000) -> dict[str, Any]:
    curve = Curve()
    settings = {"lr": "linear:2e-3,0", "gamma": 0.9, "gae_lambda": 0.8, "rollout_steps": 50}
    settings |= {"normalize_obs": True, "normalize_returns": True, "epochs": 5}
    with rlkit.train(
        algorithm, simple_spread, steps, seed=seed, callbacks=curve, **settings, **QUIET
    ) as trainer:
        returns = trainer.evaluate(100).returns
    return {"steps": trainer.env_steps, **_mean_and_error(returns), "curve": curve.thinned()}


def spread_random(seed: int) -> dict[str, Any]:
    policies = {"random": "random"}
    with rlkit.train("ppo", simple_spread, 0, seed=seed, policies=policies, **QUIET) as trainer:
        return _mean_and_error(trainer.evaluate(100).returns)


def _mean_and_error(returns: np.ndarray) -> dict[str, float]:
    error = returns.std(ddof=1) / np.sqrt(len(returns))
    return {"return": round(returns.mean(), 1), "standard_error": round(error, 1)}


TASKS = {
    "defaults": defaults,
    "self_play": self_play,
    "cartpole": cartpole,
    "ppo_beside_dqn": ppo_beside_dqn,
    "spread_mappo": lambda seed: spread(seed, "mappo"),
    "spread_ppo": lambda seed: spread(seed, "ppo"),
    "spread_random": spread_random,
}


def learn(names: list[str], seeds: list[int]) -> None:
    for name in names or TASKS:
        for seed in seeds:
            outcome = TASKS[name](seed)
            _write(name, {**_read(name), str(seed): outcome})
            print(name, seed, {k: v for k, v in outcome.items() if k != "curve"}, flush=True)


def bare_moves(env: Any, moves: int, rng: np.random.Generator) -> None:
    """PettingZoo's own loop, with the cheapest choice of a legal move."""
    draws = rng.random(moves + 9).tolist()
    while len(draws) > 9:
        env.reset()
        for _ in env.agent_iter():
            obs, _, terminated, truncated, _ = env.last()
            if terminated or truncated:
                env.step(None)
            else:
                legal = obs["action_mask"].nonzero()[0]
                env.step(int(legal[int(draws.pop() * len(legal))]))


def speed(rounds: int = 9, moves: int = 1024) -> None:
    """Moves a second. The two sides take turns, so that a busy machine slows both alike."""
    outcome: dict[str, Any] = {"machine": f"{platform.machine()}, {platform.system()}"}
    env, rng = tic_tac_toe(), np.random.default_rng(0)
    for num_envs in (8, 32):
        envs = make_envs(tic_tac_toe, num_envs, seed=0)
        policy = MultiAgentPolicy(
            {"shared": "ppo"},
            observation_space=envs.single_observation_space,
            action_space=envs.single_action_space,
            seed=0,
        )
        collector = MultiAgentCollector(policy, envs, policy.make_buffer(num_envs))
        collector.collect(moves)
        bare, ours = [], []
        for _ in range(rounds):
            collector.reset_buffer()
            started = time.process_time()
            bare_moves(env, moves, rng)
            between = time.process_time()
            collector.collect(moves)
            ours.append(moves / (time.process_time() - between))
            bare.append(moves / (between - started))
        outcome[f"{num_envs} envs"] = {
            "bare": round(statistics.median(bare)),
            "collector": round(statistics.median(ours)),
            "ratio": round(statistics.median(a / b for a, b in zip(ours, bare, strict=True)), 2),
        }
    print(json.dumps(outcome, indent=1))
    _write("speed", outcome)


def plot() -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5.6, 3), layout="constrained")
    axes = figure.subplots()
    for name, label, colour in (("mappo", "MAPPO", "C0"), ("ppo", "independent PPO", "C1")):
        for number, run in enumerate(_read(f"spread_{name}").values()):
            axes.plot(*zip(*run["curve"], strict=True), colour, label=None if number else label)
    level = statistics.mean(run["return"] for run in _read("spread_random").values())
    axes.axhline(level, color="grey", linestyle="--", label="random play")
    axes.set(xlabel="env steps", ylabel="training return, all agents", title="simple_spread")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(DOCS / "images" / "simple_spread.png", dpi=90)


def _read(name: str) -> dict[str, Any]:
    return read_json(FOLDER / f"{name}.json")


def _write(name: str, outcome: dict[str, Any]) -> None:
    write_json(FOLDER / f"{name}.json", outcome, indent=None)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("command", choices=["speed", "learn", "plot", "docs"])
    add_names(parser, "task", TASKS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    arguments = parser.parse_args()
    if arguments.command == "learn":
        learn(arguments.tasks, arguments.seeds)
    else:
        {"speed": speed, "plot": plot, "docs": docs}[arguments.command]()


if __name__ == "__main__":
    main()
