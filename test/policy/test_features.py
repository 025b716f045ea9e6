"""Short versions of benchmarks/features.py: spaces, masks and memory learn together, captured."""

import pytest

import rlkit
from rlkit.testing import ImageVectorEnv, RecallEnv

pytestmark = pytest.mark.filterwarnings("error::rlkit.errors.CaptureWarning")


def score(algorithm, env, steps, **keywords):
    keywords |= {"seed": 0, "hidden": (32,), "lr": 3e-3, "eval_every": None, "progress": False}
    keywords |= {"rollout_steps": 16, "batch_size": 64, "epochs": 4} if algorithm == "ppo" else {}
    with rlkit.train(algorithm, env, steps, **keywords) as trainer:
        assert all(line.startswith("native") for line in trainer.policy.capture_report().values())
        return trainer.evaluate(episodes=200).returns.mean()


def test_ppo_reads_an_image_and_a_vector_for_a_nested_action():
    assert score("ppo", lambda: ImageVectorEnv(size=6), 5000) > ImageVectorEnv.one_leaf_return + 0.1


@pytest.mark.parametrize(
    ("algorithm", "memory", "settings"), [("ppo", "lstm", {}), ("dqn", "gru", {"n_step": 3})]
)
def test_recall_needs_memory(algorithm, memory, settings):
    sizes = {"memory": memory, "memory_size": 16, "sequence_length": 4}
    assert score(algorithm, RecallEnv, 5000, **settings, **sizes) == 1
    assert score(algorithm, RecallEnv, 5000, **settings) < 0.65
