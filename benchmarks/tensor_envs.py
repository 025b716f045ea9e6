"""Trains on the built-in tensor envs from their presets, and reports the scores.

    python benchmarks/tensor_envs.py run           # every row; or name rows: 'ppo/*Breakout*'
    python benchmarks/tensor_envs.py table         # the Markdown table of docs/tensor-envs.md
    python benchmarks/tensor_envs.py docs          # put it there, and draw the curves

A score is the mean return of 100 deterministic episodes after the last step. A policy for one of
Gymnasium's tasks also plays them there, from the same first states. Connect Four's score is the
percentage won of 1,000 games against `wary_moves`, half of them as the second player. Each row has
one JSON file under benchmarks/results/tensor/; finished seeds are kept, unless its preset changed.
"""

import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch

import rlkit
from doc_tables import markdown, publish
from files import DOCS, RESULTS
from rlkit.env import TensorEnv, make_envs, tensor_env
from rlkit.spaces import tree_map
from scores.catalogue import Row
from scores.command import run_rows
from scores.report import CURVE_POINTS, curves
from scores.results import add_run, describe, read, seeds_to_run

EPISODES, GAMES = 100, 1000
GAME = "tensor:ConnectFour-v0"
UNTUNED = {"preset": "default"}
ROWS = [
    Row("ppo", "tensor:CartPole-v1", 100_000, 475, 3),
    Row("ppo", "tensor:Acrobot-v1", 100_000, -100, 3),
    Row("sac", "tensor:Pendulum-v1", 20_000, -200, 3),
    Row("ppo", "tensor:Pendulum-v1", 300_000, -200, 3),
    Row("ppo", "tensor:MountainCar-v0", 600_000, -150, 3),
    Row("ppo", "tensor:MountainCarContinuous-v0", 200_000, 90, 3),
    Row("ppo", "tensor:KeyDoor-v0", 300_000, 1, 3),
    Row("ppo", "tensor:Breakout-v0", 1_000_000, 30, 3),
    Row("ppo", GAME, 700_000, 80, 3),
    Row("ppo", "tensor:KeyDoor-v0", 100_000, 1, 3, UNTUNED),
    Row("ppo", "tensor:Breakout-v0", 150_000, 15, 2, UNTUNED),
]


def wary_moves(env: TensorEnv, state: dict[str, Any], rng: torch.Generator) -> torch.Tensor:
    """Take a win, or else block a loss, or else move at random."""
    legal, turn = env.action_masks(state), state["turn"]
    count, columns = legal.shape
    rank = torch.rand(legal.shape, generator=rng)
    for mover, weight in ((turn, 4), (1 - turn, 2)):
        each = tree_map(lambda x: x.repeat_interleave(columns, 0), {**state, "turn": mover})
        reward = env.step(each, torch.arange(columns).repeat(count))[1]
        wins = reward.gather(1, each["turn"][:, None]).reshape(count, columns) > 0
        rank += weight * wins
    return torch.where(legal, rank, -1).argmax(dim=1)


def percent_won(policy: rlkit.policy.BasePolicy, games: int) -> float:
    env, rng, won = tensor_env(GAME), torch.Generator().manual_seed(0), 0
    for seat in range(2):
        state = env.reset(games // 2)
        is_open = torch.ones(games // 2, dtype=torch.bool)
        while is_open.any():
            if state["turn"][0] == seat:
                legal = env.action_masks(state) | ~is_open[:, None]
                obs = env.observe(state).float().numpy()
                moves = torch.as_tensor(policy.act(obs, mask=legal.numpy())[0])
            else:
                moves = wary_moves(env, state, rng)
            state, reward, is_over = env.step(state, moves)
            won += int((is_open & (reward[:, seat] > 0)).sum())
            is_open &= ~is_over
    return 100 * won / games


def scores_on_both(policy: rlkit.policy.BasePolicy, name: str) -> dict[str, float]:
    """On the tensor env and on Gymnasium's, from the same first states."""
    ours, theirs = (make_envs(each, EPISODES, seed=0) for each in (f"tensor:{name}", name))
    ours.reset()
    first, _ = theirs.reset()
    for part, values in zip(
        ours.state.values(), np.transpose(theirs.get_env_attr("state")), strict=True
    ):
        part.copy_(torch.from_numpy(values))
    scores = {}
    for key, envs in (("score", ours), ("gymnasium", theirs)):
        obs, playing, total = first.copy(), np.arange(EPISODES), 0.0
        while len(playing):
            actions = policy.act(obs)[0][playing]
            obs[playing], rew, terminated, truncated, _ = envs.step(actions, playing)
            playing, total = playing[~(terminated | truncated)], total + rew.sum()
        scores[key] = total / EPISODES
    return scores


def start(row: Row, seed: int) -> rlkit.Trainer:
    keywords = {"seed": seed, "schedule_steps": row.steps, "eval_every": None, "progress": False}
    return rlkit.train(row.algorithm, row.env, steps=0, **keywords, **row.keywords)


def train(row: Row, trainer: rlkit.Trainer) -> dict[str, Any]:
    """`seconds` is the processor time of training alone, with its compiling."""
    curve, seconds, is_game = [], 0.0, row.env == GAME
    for point in range(1, CURVE_POINTS + 1):
        began = time.process_time()
        trainer.run(steps=row.steps * point // CURVE_POINTS)
        seconds += time.process_time() - began
        value = (
            percent_won(trainer.policy["shared"], 100) if is_game else trainer.result["return_mean"]
        )
        curve.append(None if value is None else round(value, 2))
    if is_game:
        scores = {"score": percent_won(trainer.policy["shared"], GAMES)}
    elif (namesake := row.env.removeprefix("tensor:")) in gymnasium.registry:
        scores = scores_on_both(trainer.policy, namesake)
    else:
        scores = {"score": trainer.evaluate(EPISODES).returns.mean()}
    rounded = {name: round(float(value), 2) for name, value in scores.items()}
    return {**rounded, "seconds": round(seconds, 1), "curve": curve}


def run(row: Row, results: Path) -> None:
    with start(row, 0) as trainer:
        settings = describe(trainer, row.steps)
    for seed in seeds_to_run(row, results, settings, range(row.seeds)):
        with start(row, seed) as trainer:
            add_run(row, results, seed, done := train(row, trainer))
        print(f"{row.name}, seed {seed}: {done['score']} in {done['seconds']} s", flush=True)


def table(rows: Sequence[Row], results: Path) -> str:
    head = ["Trained on `tensor:`", "Steps", "Seconds", "Score of each seed", "On Gymnasium's env"]
    lines = []
    for row in rows:
        if runs := list(read(row, results)["runs"].values()):
            name = f"{row.env.removeprefix('tensor:')}, {row.algorithm}"
            name += "".join(f", {key}: {value}" for key, value in row.keywords.items())
            seconds = f"{statistics.median(each['seconds'] for each in runs):.1f}"
            scores = [
                ", ".join(
                    np.format_float_positional(x[key], 4, fractional=False, trim="-")
                    for x in runs
                    if key in x
                )
                for key in ("score", "gymnasium")
            ]
            lines.append([name, f"{row.steps:,}", seconds, *scores])
    return markdown(head, lines)


def write_docs(rows: Sequence[Row], results: Path) -> None:
    publish("tensor-envs.md", "scores", table(rows, results))
    drawn = [row for row in rows if row.env.removeprefix("tensor:") not in gymnasium.registry]
    (DOCS / "images" / "tensor-envs.svg").write_text(curves(drawn, results), "utf-8")


if __name__ == "__main__":
    run_rows(__doc__, ROWS, run, table, write_docs, results=RESULTS / "tensor")
