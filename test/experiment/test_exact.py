"""One seed gives one set of weights, however the run is vectorised, watched or interrupted."""

import json
import subprocess
import sys
import warnings

import pytest
import torch

import rlkit
from rlkit.data import Batch
from rlkit.env import make_envs
from rlkit.policy import BasePolicy

REPLAY = {"learning_starts": 60, "buffer_size": 200, "batch_size": 16, "iteration_steps": 50}
ROLLOUTS = {"rollout_steps": 25, "batch_size": 25, "epochs": 2}
COMMON = {"seed": 3, "num_envs": 2, "hidden": (16,), "normalize_obs": True, "progress": False}
RUNS = {
    "ppo": ("ppo", "CartPole-v1", {**ROLLOUTS, "memory": "lstm"}),
    "dqn": (
        "dqn",
        "CartPole-v1",
        {**REPLAY, "train_every": 3, "updates": 1, "prioritized": True, "memory": "lstm"},
    ),
    "sac": ("sac", "Pendulum-v1", {**REPLAY, "prioritized": True, "memory": "lstm", "horizon": 30}),
    "mujoco": ("ppo", "Hopper-v5", ROLLOUTS),
}
BREAK, END = 150, 300

RESUME = """
import sys, warnings, rlkit

warnings.simplefilter("error", rlkit.InexactResumeWarning)
if __name__ == "__main__":
    for folder in sys.argv[2:]:
        with rlkit.load(folder) as trainer:
            trainer.restore(folder)
            trainer.run(int(sys.argv[1]))
"""


def run(name, steps, **keywords):
    algorithm, env, own = RUNS[name]
    keywords = {**COMMON, **own, "schedule_steps": END, "eval_every": None, **keywords}
    with rlkit.train(algorithm, env, steps, **keywords) as trainer:
        return trainer


def assert_same_weights(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    """Runs in worker envs that were evaluated, logged and saved, then finished elsewhere."""
    root = tmp_path_factory.mktemp("runs")
    for name in RUNS:
        watched = {"eval_every": 100, "eval_episodes": 2, "checkpoint_every": 50}
        run(name, BREAK, vectorize="subprocess", run_dir=root / name, **watched)
    folders = [str(root / name) for name in RUNS]
    subprocess.run([sys.executable, "-c", RESUME, str(END), *folders], check=True, timeout=900)
    return root


@pytest.mark.parametrize("name", RUNS)
def test_a_watched_and_resumed_run_in_workers_equals_a_plain_one(resumed, name):
    plain = run(name, END)
    assert plain.result["gradient_steps"] > 0
    assert_same_weights(rlkit.load_policy(resumed / name), plain.policy)
    last = json.loads((resumed / name / "progress.jsonl").read_text().splitlines()[-1])
    for key in ("time", "steps_per_second", "since_restore", "evaluation"):
        del last[key]
    assert last == {key: plain.result[key] for key in last}


def test_parallel_evaluation_gives_the_same_scores_and_weights():
    watched = {"memory": None, "eval_every": 100, "eval_episodes": 2}
    here, there = (run("ppo", END, eval_parallel=flag, **watched) for flag in (False, True))
    assert there.result["evaluation"] == here.result["evaluation"] is not None
    assert_same_weights(there.policy, here.policy)


@pytest.mark.parametrize("name", ["ppo", "dqn", "sac"])
def test_a_seed_repeats_and_restoring_in_place_rewinds(name):
    algorithm, env, own = RUNS[name]
    keywords = {**COMMON, **own, "memory": None, "schedule_steps": END}
    trainer, twin, other = (
        rlkit.train(algorithm, env, 0, **{**keywords, "seed": seed}) for seed in (3, 3, 4)
    )
    assert not all(map(torch.equal, trainer.policy.parameters(), other.policy.parameters()))
    twin.run(END)
    trainer.run(BREAK)
    saved = trainer.save()
    trainer.run(END)
    assert_same_weights(trainer.policy, twin.policy)
    with warnings.catch_warnings(action="error"):
        trainer.restore(saved)
    assert trainer.env_steps == BREAK
    trainer.run(END)
    assert_same_weights(trainer.policy, twin.policy)


class Reinforce(BasePolicy):
    """Written with no thought of saving: its own optimiser, and torch's global generator."""

    on_policy = True

    def __init__(self, **keywords):
        super().__init__(**keywords)
        self.logits = torch.nn.Parameter(torch.zeros(2))
        self.optimizer = torch.optim.Adam(self.parameters(), lr=0.1)

    def forward(self, batch, state=None):
        return Batch(act=torch.distributions.Categorical(logits=self.logits).sample([len(batch)]))

    def learn(self, batch):
        loss = -self.logits.log_softmax(0)[torch.as_tensor(batch.act)].mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return {"loss": loss}


def test_a_users_own_policy_on_a_live_env_resumes_exactly():
    def envs():
        return make_envs("CartPole-v1", 2)

    unbroken = rlkit.train(Reinforce, envs(), 500, seed=0, progress=False)
    loaded = rlkit.load(unbroken.save(), algorithm=Reinforce, env=envs())
    assert loaded.run(1000)["recent_returns"] == unbroken.run(1000)["recent_returns"]
    assert unbroken.policy.logits.any()
    assert_same_weights(loaded.policy, unbroken.policy)


def test_on_envpool_a_resume_works_and_says_that_it_is_inexact():
    pytest.importorskip("envpool")
    trainer = rlkit.train("ppo", "envpool:CartPole-v1", 50, **COMMON, **ROLLOUTS, lr=1e-3)
    assert list(trainer.evaluate(4).returns) == list(trainer.evaluate(4).returns)
    with pytest.warns(rlkit.InexactResumeWarning, match="envpool"):
        loaded = rlkit.load(trainer.save())
    assert_same_weights(loaded.policy, trainer.policy)
    assert loaded.run(100)["iteration"] == 2
