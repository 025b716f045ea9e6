import json

import gymnasium
import numpy as np
import pytest

import rlkit
from rlkit.env import make_envs
from rlkit.reporting.runs import _recent_means
from test.multiagent.envs import Turns
from test.multiagent.support import Parity, all_weights, collector_for, same, small_run, stream
from test.trainer.toys import PaysAction, Ticks


def test_each_agent_plays_its_own_episode_and_leaves_when_that_ends():
    lengths = iter([1, 3])
    collector = collector_for(
        lambda: Ticks(next(lengths)), {"all": Parity}, env_options={"num_agents": 2}
    )
    stats = collector.collect(n_episode=1)
    assert (stats.lens.tolist(), stats.returns.tolist(), stats.n_agent_steps) == ([3], [4], 4)
    assert stream(collector, "all", 0) == [(0, 0, 1, 1, True, False)]
    assert [row[:4] for row in stream(collector, "all", 1)] == [
        (0, 0, 1, 1),
        (1, 1, 1, 2),
        (2, 0, 1, 3),
    ]


@pytest.mark.parametrize("keywords", [{}, {"num_workers": 2}, {"vectorize": "subprocess"}])
def test_a_run_on_an_id_resumes_exactly_and_needs_no_code(keywords):
    wrappers = [{"wrapper": "TimeLimit", "max_episode_steps": 9}]
    with small_run("CartPole-v1", 14, num_agents=3, wrappers=wrappers, lr=1e-2, **keywords) as run:
        with rlkit.load(run.save(), capture=False) as resumed:
            assert resumed.run(42)["recent_returns"] == run.run(42)["recent_returns"]
            assert same(all_weights(run), all_weights(resumed))
        assert run.policy.agents == ("agent_0", "agent_1", "agent_2")
        assert rlkit.evaluate(run.save(), 2, capture=False).lens.tolist() == [9, 9]


def test_evaluation_plays_copies_to_their_own_time_limit(monkeypatch):
    monkeypatch.setattr("rlkit.trainer.evaluation.evaluator.FALLBACK_HORIZON", 5)
    wrappers = [{"wrapper": "TimeLimit", "max_episode_steps": 12}]
    limited = small_run(lambda: Ticks(-1), num_agents=2, wrappers=wrappers)
    assert limited.evaluate(2).lens.tolist() == [12, 12]
    with pytest.warns(UserWarning, match="cut after 5 steps"):
        assert small_run(lambda: Ticks(-1), num_agents=2).evaluate(2).lens.tolist() == [5, 5]


def test_copies_have_seeds_of_their_own_and_take_attributes():
    trainer = small_run(Ticks, num_agents=2, env_kwargs={"noise": 1.0}, rollout_steps=6)
    metrics = trainer.evaluate(1).metrics
    assert metrics["agent/agent_0/return"] != metrics["agent/agent_1/return"]
    trainer.set_env_attr("length", 2)
    assert rlkit.load(trainer.save(), env=Ticks).step()["recent_lengths"] == [2] * 6


class Sealed(Ticks):
    """Its count is in an iterator, which only its own hooks can save."""

    def reset(self, **options):
        self.clock = (time for time in range(99))
        return super().reset(**options)

    def step(self, action):
        self.time = next(self.clock)
        obs, reward, *rest = super().step(action)
        return obs, reward + np.random.rand(), *rest

    def state_dict(self):
        return {"time": self.time}

    def load_state_dict(self, state):
        self.time, self.clock = state["time"], (time for time in range(state["time"], 99))


@pytest.mark.filterwarnings("error::rlkit.errors.InexactResumeWarning")
def test_copies_that_save_themselves_and_draw_from_any_generator_resume_exactly():
    trainer = small_run(Sealed, 14, num_agents=2, env_kwargs={"noise": 1.0}, lr=1e-2)
    resumed = rlkit.load(trainer.save(), env=Sealed)
    assert resumed.step()["recent_returns"] == trainer.step()["recent_returns"]


@pytest.mark.filterwarnings("error::rlkit.errors.InexactResumeWarning")
def test_normalised_copies_that_are_replayed_resume_exactly():
    trainer = small_run("LunarLander-v3", 14, num_agents=2, wrappers=["NormalizeObservation"])
    resumed = rlkit.load(trainer.save(), capture=False)
    assert resumed.step()["losses"] == trainer.step()["losses"]


def test_an_env_to_evaluate_on_that_cannot_be_copied_is_refused():
    with pytest.raises(ValueError, match="no env that is already made"):
        small_run(Ticks, num_agents=2, eval_env=Ticks(), eval_every=14)


@pytest.mark.parametrize("use", [rlkit.load, rlkit.evaluate])
def test_a_saved_run_cannot_change_between_one_agent_and_many(use):
    many, one = (small_run("CartPole-v1", 0, num_agents=count).save() for count in (3, None))
    with pytest.raises(ValueError, match=r"this has one\. Give a PettingZoo env, or num_agents=3"):
        use(many, num_agents=None, capture=False)
    with pytest.raises(ValueError, match="This PPO plays one agent, and the env has many"):
        use(one, num_agents=2, capture=False)


class OnlySeven(PaysAction):
    def action_masks(self):
        return np.arange(100) == 7


def test_a_copy_gives_its_mask():
    assert set(small_run(OnlySeven, 14, num_agents=2).result["recent_returns"]) == {14}


def test_evaluation_gets_what_the_wrappers_of_the_copies_have_learnt():
    class Seen:
        def on_episode_step(self, episode):
            seen.append(float(episode.obs["agent_1"][0]))

    seen, keywords = [], {"num_agents": 2, "wrappers": ["NormalizeObservation"]}
    trainer = small_run(Ticks, 60, rollout_steps=30, eval_hooks=Seen(), **keywords)
    trainer.evaluate(1)
    expected = (np.arange(1, 6) - 2.5) / np.arange(6).std()
    np.testing.assert_allclose(seen, expected, atol=1e-3)
    with pytest.raises(ValueError, match="NormalizeObservation, which this env lacks"):
        rlkit.evaluate(trainer.save(), env=Ticks, wrappers=[], eval_hooks=None)


def test_frames_go_side_by_side():
    class Drawn(Ticks):
        def render(self):
            return np.zeros((2, 3, 3), np.uint8)

    assert make_envs(Drawn, num_agents=2).render()[0].shape == (2, 6, 3)


ONLY = Ticks()


@pytest.mark.parametrize(
    ("env", "count", "words"),
    [
        (Turns, 2, "copies of a single env with one agent"),
        (lambda: gymnasium.make_vec("CartPole-v1", 2), 2, "copies of a single env"),
        (lambda: ONLY, 2, "the same env object"),
        (ONLY, 2, "num_agents has no effect on an env that is already made"),
        (Ticks, 0, "num_agents must be at least 1"),
    ],
)
def test_what_cannot_be_copied_is_refused(env, count, words):
    with pytest.raises(ValueError, match=words):
        small_run(env, num_agents=count, num_envs=1)


def test_the_record_has_each_policys_least_and_greatest_return(tmp_path, capsys):
    lengths = iter([1, 2, 6] * 9)
    mapping = {"agent_0": "few", "agent_1": "many", "agent_2": "many"}
    keywords = {"num_envs": 1, "rollout_steps": 6, "eval_every": 6, "eval_episodes": 1}
    keywords["progress"] = True
    trainer = small_run(
        lambda: Ticks(next(lengths)), 6, num_agents=3, policy_mapping=mapping, run_dir=tmp_path,
        **keywords,
    )  # fmt: skip
    logged = json.loads((tmp_path / "progress.jsonl").read_text())
    for metrics in (trainer.result["metrics"], logged["metrics"], logged["evaluation"]["metrics"]):
        found = {
            n: [metrics[f"policy/{n}/return{end}"] for end in ("_min", "", "_max")]
            for n in trainer.policy
        }
        assert found == {"few": [1, 1, 1], "many": [2, 4, 6]}
    assert "policy/few=1, policy/many=4" in capsys.readouterr().err
    events = b"".join(path.read_bytes() for path in tmp_path.glob("events.*"))
    assert b"metrics/policy/many/return_min" in events
    names = ("policy/a/return_min", "policy/a/return_max", "policy/a/return")
    recent = _recent_means([(1, dict.fromkeys(names, value)) for value in (1, 3)])
    assert [recent[name] for name in names] == [1, 3, 2]
