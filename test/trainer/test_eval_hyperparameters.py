import numpy as np
import pytest
import torch

import rlkit
from rlkit.cli import main
from rlkit.data import Batch
from rlkit.policy import DQN
from rlkit.trainer.evaluation.overrides import TRIAL_STEPS
from test.trainer.toys import Adder, PaysAction, make_trainer

SMALL = {"seed": 0, "hidden": (8,), "num_envs": 2, "progress": False, "capture": False}
SMALL |= {"learning_starts": 10, "iteration_steps": 20, "batch_size": 4, "eval_every": None}
GREEDY = {"eval_deterministic": False, "eval_hyperparameters": {"epsilon": 0}}


def dqn(env=PaysAction, steps=0, **keywords):
    return rlkit.train("dqn", env, steps, **{**SMALL, **keywords})


def distinct(stats):
    return len(set(stats.returns))


@pytest.mark.parametrize("capture", [False, True])
def test_evaluation_acts_by_its_own_epsilon(capture):
    trainer = dqn(epsilon=1.0, capture=capture, **GREEDY)
    assert distinct(trainer.evaluate()) == 1
    assert distinct(trainer.evaluate(hyperparameters={})) > 5
    assert distinct(trainer.evaluate(hyperparameters={"epsilon": 1})) > 5
    assert distinct(trainer.evaluate()) == distinct(trainer.evaluate(deterministic=True)) == 1
    assert trainer.policy.epsilon == 1.0 and "epsilon" not in vars(DQN)


def test_training_and_its_schedule_are_not_disturbed():
    keywords = {"steps": 100, "epsilon": "linear:1,0.5", "train_every": 4, "updates": 1}
    plain, watched = dqn(**keywords), dqn(**keywords, **GREEDY, eval_every=20)
    assert watched.result["evaluation"]["return_std"] == 0
    assert plain.policy.gradient_steps > 0
    assert all(map(torch.equal, plain.policy.parameters(), watched.policy.parameters()))
    for key in ("recent_returns", "schedules", "losses"):
        assert watched.result[key] == plain.result[key]


def test_they_are_saved_and_the_command_line_takes_them(tmp_path, capsys):
    words = ["train", "dqn", "test.trainer.toys:PaysAction", "--steps=0", "--no-capture"]
    saved = dqn(epsilon=1.0, **GREEDY).save()
    assert distinct(rlkit.load(saved, env=PaysAction).evaluate()) == 1
    assert distinct(rlkit.evaluate(saved, env=PaysAction)) == 1
    assert distinct(rlkit.evaluate(saved, env=PaysAction, deterministic=True)) == 1
    assert distinct(rlkit.load(saved, env=PaysAction, eval_hyperparameters={}).evaluate()) > 5
    with pytest.raises(ValueError, match="has lr, which evaluation does not read"):
        rlkit.load(saved, env=PaysAction, eval_hyperparameters={"lr": 0.1})
    words += ["--epsilon=1", "--no-eval-deterministic", "--iterations=1", "--steps=20"]
    assert main([*words, '--eval-hyperparameters={"epsilon": 0}', f"--run-dir={tmp_path}"]) == 0
    assert "+/- 0.00" in capsys.readouterr().out
    again = ["eval", str(tmp_path), "--env", words[2], "--no-capture"]
    assert main([*again, '--hyperparameters={"epsilon": 1}']) == 0
    assert "+/- 0.00" not in capsys.readouterr().out


class Timid(Adder):
    """Acts `boldness`, which it also adds `daring` to while it explores."""

    boldness = daring = None

    def __init__(self, *spaces):
        super().__init__(*spaces)
        self.boldness, self.daring = 1, 0

    def forward(self, batch, state=None):
        act = self.boldness + (self.daring if self.training else 0)
        return Batch(act=np.full(len(batch.obs), act))


@pytest.mark.parametrize("parallel", [False, True])
def test_a_number_that_a_users_policy_reads(parallel):
    values = {"hyperparameters": {"boldness": 7}, "parallel": parallel}
    evaluation = rlkit.Evaluation(PaysAction, every=10, **values)
    result = make_trainer(Timid, PaysAction, evaluation=evaluation).run(20)
    assert (result["return_mean"], result["evaluation"]["return_mean"]) == (1, 7)
    assert vars(Timid)["boldness"] is None


def test_what_a_users_policy_reads_only_in_training_is_refused():
    evaluation = rlkit.Evaluation(PaysAction, hyperparameters={"daring": 7})
    with pytest.raises(ValueError, match="Only exploring reads it"):
        make_trainer(Timid, PaysAction, evaluation=evaluation)


def test_what_a_users_policy_reads_only_late_in_an_episode_is_set_with_a_warning():
    class Patient(Timid):
        def forward(self, batch, state=None):
            acted.append(self.daring if len(acted) > 2 * TRIAL_STEPS else None)
            return Batch(act=np.zeros(len(batch.obs), int))

    acted = []
    evaluation = rlkit.Evaluation(PaysAction, hyperparameters={"daring": 7})
    with pytest.warns(UserWarning, match="unless your policy reads it later"):
        trainer = make_trainer(Patient, PaysAction, evaluation=evaluation)
    trainer.evaluate(steps=3)
    assert (acted[-1], trainer.policy.daring) == (7, 0)


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"epsilon": 0.5}, "give eval_deterministic=False"),
        ({"gamma": 0.5}, "gamma, which evaluation does not read. Leave it out"),
        ({"epsilom": 0.5}, "Did you mean 'epsilon'"),
        ({"hidden": (4,)}, "fixed"),
        ({"epsilon": 2}, "between 0 and 1"),
        ([0.5], "must be a dict"),
    ],
)
def test_a_value_that_would_do_nothing_is_refused_before_any_file_is_written(
    values, words, tmp_path
):
    with pytest.raises((ValueError, TypeError), match=words):
        dqn(eval_hyperparameters=values, run_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()
    with pytest.raises((ValueError, TypeError), match=words):
        dqn().evaluate(hyperparameters=values)


@pytest.mark.parametrize("most", [None, 1])
def test_a_set_takes_them_for_all_members_or_for_one(most):
    keywords = {"num_agents": 2, "policies": ["agent_0", "agent_1"], "epsilon": 0.5}
    values = {"agent_1/epsilon": 1, "epsilon": 0}
    keywords |= {"eval_deterministic": False, "max_policies_in_memory": most}
    trainer = rlkit.load(dqn(**keywords, eval_hyperparameters=values).save(), env=PaysAction)
    metrics = trainer.evaluate().metrics
    assert len({*metrics["policy/agent_0/return"]}) == 1 < len({*metrics["policy/agent_1/return"]})
    assert [trainer.policy[name].epsilon for name in trainer.policy] == [0.5, 0.5]
    trainer.policy.policy_mapping = dict.fromkeys(trainer.policy.agents, "agent_0")
    with pytest.raises(ValueError, match="no policy with it plays"):
        trainer.evaluate(hyperparameters=values)
    trainer.policy.remove("agent_1")
    assert distinct(rlkit.load(trainer.save(), env=PaysAction).evaluate()) == 1


def test_a_recording_takes_them_and_keeps_only_its_own_steps():
    options = {"episodes": 10, "deterministic": False, "hyperparameters": {"epsilon": 0}}
    dataset = rlkit.offline.record(dqn(epsilon=1.0).policy, PaysAction, **options)
    assert len(dataset) == 10 and len(set(dataset.returns)) == 1
