"""PPO and SAC under a limit on cost, from their presets. Writes results/cost_limits.json.

python benchmarks/cost_limits.py [road] [cheetah] [cheetah_with_no_limit] [--seeds 3]

The cheetah needs envpool. It costs 1 for each step above Safety-Gymnasium's speed limit.
"""

import statistics
import time

import rlkit
from parts import run_parts
from rlkit.testing import BumpyRoadEnv

ROAD_LIMIT, CHEETAH_LIMIT, TOP_SPEED = 8, 25, 3.2096
EPISODES, POINTS = 20, 25


def speeding(info, **_):
    info["cost"] = info["x_velocity"] > TOP_SPEED
    return {"info": info}


def score(algorithm, env, steps, seed, **keywords):
    """The final weights' means in an evaluation, and those of the last training episodes."""
    curve, start = [], time.process_time()
    keywords |= {"seed": seed, "schedule_steps": steps, "eval_every": None, "progress": False}
    with rlkit.train(algorithm, env, 0, **keywords) as trainer:
        costs = []
        for point in range(1, POINTS + 1):
            while trainer.steps < steps * point / POINTS:
                record = trainer.step()
                costs += [record["metrics"].get("cost")] * record["new_episodes"]
            multiplier = record["losses"].get("cost_multiplier", 0)
            curve.append([round(x, 2) for x in (record["return_mean"], costs[-1], multiplier)])
        final, reports = trainer.evaluate(EPISODES), trainer.policy.capture_report().values()
    result = {
        "return": round(float(final.returns.mean()), 2),
        "cost": round(float(final.metrics["cost"].mean()), 2),
        "training_return": round(record["return_mean"], 2),
        "training_cost": round(statistics.fmean(trainer.totals.recent_metrics["cost"]), 2),
        "steps": trainer.steps,
        "cpu_seconds": round(time.process_time() - start, 1),
        "captured": all(report.startswith("native") for report in reports),
        "return, cost and multiplier": [" ".join(map(str, point)) for point in curve],
    }
    print(algorithm, seed, result, flush=True)
    return result


def road(seeds):
    results = {"limit": ROAD_LIMIT, "best_return": BumpyRoadEnv().best_return(ROAD_LIMIT)}
    for algorithm, steps in (("ppo", 150_000), ("sac", 50_000)):
        runs = (score(algorithm, BumpyRoadEnv, steps, x, cost_limit=ROAD_LIMIT) for x in seeds)
        results[algorithm] = list(runs)
    return results


def _cheetah(seeds, **keywords):
    env, keywords["preprocess_fn"] = "envpool:HalfCheetah-v4", speeding
    return [score("ppo", env, 1_000_000, seed, **keywords) for seed in seeds]


def cheetah(seeds):
    return _cheetah(seeds, cost_limit=CHEETAH_LIMIT)


def cheetah_with_no_limit(seeds):
    return _cheetah(seeds, info_metrics=["cost"])


if __name__ == "__main__":
    run_parts(__doc__, (road, cheetah, cheetah_with_no_limit), 3, "cost_limits.json")
