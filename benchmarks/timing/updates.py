"""`python -m timing.updates FILE ROUNDS`: every algorithm's update, captured and eager."""

import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import rlkit
from rlkit.offline import record
from rlkit.policy import algorithms
from timing import results

_WARM_UP = 8  # updates, to be past tracing and the first checks against eager PyTorch


def _start(name: str, env: str, capture: bool) -> rlkit.Trainer:
    cls, keywords = algorithms()[name], {}
    is_offline = False
    if getattr(cls, "needs_dataset", False):
        with rlkit.train("ppo", env, steps=0, seed=0) as untrained:
            keywords["dataset"] = record(untrained.policy, env, steps=1000, deterministic=False)
        is_offline = not cls.on_policy
    if not (cls.on_policy or cls.evolves):
        keywords["iteration_steps"] = 16
        if not is_offline:
            keywords["learning_starts"] = 500
    return rlkit.train(
        name,
        env,
        steps=0,
        schedule_steps=10**9,
        seed=0,
        capture=capture,
        eval_every=None,
        **keywords,
    )


def _stretch(trainer: rlkit.Trainer, updates: int) -> dict[str, Any]:
    before, seconds = trainer.policy.gradient_steps, 0.0
    while (done := trainer.policy.gradient_steps - before) < updates:
        seconds += trainer.step()["time"]["learning"]
    return {"work": done, "seconds": seconds}


def measure(name: str, rounds: int) -> results.Figures:
    cls = algorithms()[name]
    env = "CartPole-v1" if "Discrete" in cls.supports.actions else "Pendulum-v1"
    env = "Pendulum-v1" if name == "sac" else env
    with ExitStack() as stack:
        ways = {"captured": True, "eager": False}
        trainers = {way: stack.enter_context(_start(name, env, on)) for way, on in ways.items()}
        figures: results.Figures = {way: {"rounds": []} for way in ways}
        for way, trainer in trainers.items():
            _stretch(trainer, _WARM_UP if ways[way] else 1)
        for _ in range(rounds):
            for way, trainer in trainers.items():
                figures[way]["rounds"].append(_stretch(trainer, 1))
        policy = trainers["captured"].policy
        figures["captured"].update(
            env=env,
            hidden=policy.hidden,
            batch_size=getattr(policy, "batch_size", None),
            eager_steps=[s for s, how in policy.capture_report().items() if "eager" in how],
        )
    return figures


def main(path: Path, rounds: int) -> None:
    for name, cls in sorted(algorithms().items()):
        # A search in weight space, or a table, has no gradient step to capture.
        if not (cls.evolves or cls.supports.table_size):
            results.merge(path, name, measure(name, rounds))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
