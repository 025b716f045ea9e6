"""Returns on a task's test episodes, which are the same for every policy, and scores from them."""

from collections.abc import Callable
from typing import Any

from files import RESULTS, read_json
from unseen.catalogue import Task

REFERENCES = RESULTS / "defaults" / "references.json"
TEST_SEED = 1_000_000
RANDOM_PASSES = 5


def mean_return(task: Task, act: Callable[[Any], Any]) -> float:
    total = 0.0
    with task.make(TEST_SEED) as env:
        for episode in range(task.episodes):
            obs, _ = env.reset(seed=TEST_SEED + episode)
            done = False
            while not done:
                obs, reward, terminated, truncated, _ = env.step(act(obs))
                total += float(reward)
                done = terminated or truncated
    return total / task.episodes


def measure_references(task: Task) -> dict[str, float]:
    """The returns that score 0 and 1."""
    with task.make(TEST_SEED) as env:
        actions = env.action_space
    actions.seed(TEST_SEED)
    passes = [mean_return(task, lambda obs: actions.sample()) for _ in range(RANDOM_PASSES)]
    good = task.best_known if task.good_action is None else mean_return(task, task.good_action)
    return {"random": rounded(sum(passes) / RANDOM_PASSES), "good": rounded(good)}


def read_references() -> dict[str, dict[str, float]]:
    return read_json(REFERENCES)


def score(value: float, reference: dict[str, float]) -> float:
    return (value - reference["random"]) / (reference["good"] - reference["random"])


def rounded(value: float) -> float:
    return float(f"{value:.6g}")
