"""Loading a run with some of its policies, and with other roles."""

import pytest

import rlkit
from rlkit.cli import main
from rlkit.multiagent import SelfPlay
from test.multiagent.envs import Turns
from test.multiagent.support import same, small_run, weights


def by_lot(agent, episode):
    return episode.rng.choice(["x", "y", "z", "script"])


def seated(agent, episode):
    return {"a": "x", "b": "z"}[agent]


def league(**keywords):
    policies = {"x": None, "y": None, "z": None, "script": lambda obs: 0}
    trainer = small_run(Turns, 70, policies=policies, policy_mapping=by_lot, **keywords)
    trainer.schedule("y/lr", lambda steps: 1e-3)
    return trainer


@pytest.mark.parametrize("mapping", [seated, {"a": "x", "b": "z"}])
@pytest.mark.parametrize("keywords", [{}, {"num_workers": 1}, {"max_policies_in_memory": 2}])
def test_a_run_goes_on_with_a_subset_and_without_the_code_of_the_rest(mapping, keywords):
    roles = {"ids": ["x", "z"], "policy_mapping": mapping, "policies_to_train": ["x"]}
    whole = league(lr="linear:1e-2,0", schedule_steps=500, **keywords)
    with whole, rlkit.load(whole.save(), env=Turns, **roles) as trainer:
        policy = trainer.policy
        assert (policy.ids, policy.policies_to_train) == (("x", "z"), ("x",))
        assert policy.gradient_steps == whole.policy.gradient_steps
        assert same(weights(policy["x"]), weights(whole.policy["x"]))
        scheduled, saved = trainer.run(112)["schedules"], trainer.save()
        assert "x/lr" in scheduled and "y/lr" not in scheduled
        assert not same(weights(policy["x"]), weights(whole.policy["x"]))
        assert same(weights(policy["z"]), weights(whole.policy["z"]))
        assert trainer.evaluate(2).metrics["policy/z/return"].tolist() == [27, 27]
    code = {"policy_mapping": mapping} if callable(mapping) else {}
    assert rlkit.load_policy(saved, **code).ids == ("x", "z")


def test_a_mapping_alone_is_replaced_and_self_play_starts_its_own_pool():
    saved = small_run(Turns, 14, policies=["a", "b"]).save()
    swapped = {"a": "b", "b": "a"}
    stats = rlkit.evaluate(saved, 1, env=Turns, eval_policy_mapping=swapped)
    assert stats.metrics["policy/a/return"] == [27]
    given = SelfPlay(every=14, learner="a")
    trainer = rlkit.load(saved, env=Turns, ids=["a"], policy_mapping=given)
    trainer.run(28)
    assert trainer.policy.ids == ("a", "a_v1") and not given.pool


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"ids": ["a"]}, "give policy_mapping"),
        ({"ids": []}, "ids is empty"),
        ({"ids": ["c"]}, "no policy 'c'"),
        ({"ids": ["a"], "policy_mapping": {"a": "a", "b": "b"}}, "the policy 'b'"),
        ({"ids": ["a"], "policy_mapping": {"a": "a", "b": "a"}}, "eval_policy_mapping too"),
        ({"policies_to_train": ["c"]}, "no policy 'c'"),
    ],
)
def test_roles_that_do_not_fit_are_refused_before_any_file_is_written(keywords, words, tmp_path):
    saved = small_run(Turns, policies=["a", "b"], eval_policy_mapping={"a": "b", "b": "a"}).save()
    with pytest.raises((ValueError, rlkit.CheckpointError), match=words):
        rlkit.load(saved, env=Turns, run_dir=tmp_path / "run", **keywords)
    assert not (tmp_path / "run").exists()
    with pytest.raises(ValueError, match="no effect beside an eval_policy_mapping"):
        rlkit.evaluate(saved, env=Turns, policy_mapping={"a": "a", "b": "a"})


def test_the_command_line_resumes_a_subset(tmp_path):
    roles = {"policies": ["a", "b"], "eval_policy_mapping": {"a": "b", "b": "a"}}
    small_run(Turns, 14, run_dir=tmp_path, **roles)
    words = ["resume", str(tmp_path), "--env=test.multiagent.envs:Turns", "--steps=28", "--ids=b"]
    words += ['--policy-mapping={"a": "b", "b": "b"}', "--eval-policy-mapping=none"]
    assert main([*words, "--policies-to-train=b"]) == 0
    assert rlkit.load_policy(tmp_path).ids == ("b",)
