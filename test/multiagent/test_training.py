import copy
import gc
import weakref
from functools import partial

import numpy as np
import pytest
import torch

import rlkit
from rlkit.multiagent import SelfPlay
from rlkit.policy import PPO
from test.multiagent.envs import Copies, Party, Turns, number, tic_tac_toe
from test.multiagent.support import SMALL, all_weights, same, small_run, weights

MIXED = partial(Copies, ("CartPole-v1", "Pendulum-v1"))
SMALL_DQN = ("dqn", {"hidden": (8,), "learning_starts": 10, "train_every": 4, "batch_size": 4})


class Seats(rlkit.Callback):
    def __init__(self):
        self.at_start, self.at_end = {}, {}

    def on_episode_start(self, trainer, episode):
        self.at_start[episode.id] = dict(episode.policies)

    def on_episode_end(self, trainer, episode):
        self.at_end[episode.id] = dict(episode.policies)


def test_equal_spaces_share_a_policy_and_others_have_their_own():
    assert small_run(Copies).policy.ids == ("shared",)
    trainer = small_run(MIXED, 28)
    assert trainer.policy.ids == ("agent_0", "agent_1")
    assert trainer.policy["agent_1"].act(np.zeros(3))[0].shape == (1,)
    assert {"agent_0/actor_loss", "agent_1/actor_loss"} <= trainer.result["losses"].keys()


def test_each_algorithm_keeps_its_own_pace_and_schedules():
    policies = {"host": "ppo", "early": (SMALL_DQN, {"lr": 0.02}), "late": "random"}
    trainer = small_run(Party, 112, policies=policies, lr="linear:1e-3,0")
    assert trainer.policy.policies_to_train == ("host", "early")
    assert trainer.policy["host"].gradient_steps == 112 // 14
    assert trainer.policy["early"].gradient_steps == (112 // 2 - 10) // 4
    assert trainer.result["schedules"].keys() == {"host/lr", "early/epsilon"}
    assert trainer.policy["early"].epsilon == 0.05 and trainer.policy["host"].lr < 2e-4
    assert trainer.policy["early"].lr == 0.02


def test_a_replay_buffer_holds_buffer_size_of_its_own_agents_steps():
    dqn = ("dqn", {"buffer_size": 20, "learning_starts": 1000})
    trainer = small_run(Party, 56, policies={"host": dqn, "early": "ppo", "late": "ppo"})
    assert len(trainer.collector.buffer["host"]) == 20


@pytest.mark.parametrize(("count", "env_steps"), [("env", 56), ("agent", 28)])
def test_steps_are_counted_by_env_or_by_agent(count, env_steps):
    trainer = small_run(Party, 56, count_steps_by=count, lr="linear:1,0")
    assert (trainer.env_steps, trainer.result["agent_steps"]) == (env_steps, 2 * env_steps)
    assert trainer.result["schedules"]["shared/lr"] == 14 / env_steps
    assert rlkit.load(trainer.save(), env=Party).totals.steps == 56


def test_changes_take_effect_between_episodes_and_reach_evaluation():
    seats = Seats()
    trainer = small_run(Party, 14, callbacks=seats)  # Both envs are at step 3 of 4.
    policy = trainer.policy
    policy.add("new", PPO, hidden=(4,), rollout_steps=7)
    policy.policy_mapping = dict.fromkeys(Party.possible_agents, "new")
    policy.remove("shared")
    assert policy.ids == ("new",)
    assert "policy/new/return" in trainer.evaluate(1).metrics
    result = trainer.step()
    assert [seats.at_end[episode]["host"] for episode in range(6)] == ["shared"] * 4 + ["new"] * 2
    assert seats.at_end.items() <= seats.at_start.items()
    assert all(name.startswith("new/") for name in result["losses"])
    assert policy.in_memory == ("new",) and list(trainer.collector.buffer) == ["new"]


@pytest.mark.parametrize("mapping", [{"a": "x", "b": "y"}, lambda agent, e: "xy"[e.id % 2]])
def test_removing_a_mapped_policy_is_an_error(mapping):
    policy = small_run(Turns, policies=["x", "y"], policy_mapping=mapping).policy
    with pytest.raises(ValueError, match="'y' cannot be removed while it is mapped"):
        policy.remove("y")
    assert policy.ids == ("x", "y")


def test_a_run_goes_on_after_a_policy_with_a_schedule_is_removed():
    trainer = small_run(Turns, 14, policies=["a", "b"], lr="linear:1,0", schedule_steps=56)
    trainer.policy.policy_mapping = {"a": "a", "b": "a"}
    trainer.policy.remove("b")
    assert trainer.step()["schedules"] == {"a/lr": 0.75}


def test_schedules_wait_while_their_policy_is_frozen():
    keywords = {"policies": ["a", "b"], "lr": "linear:1,0", "schedule_steps": 56}
    trainer = small_run(Turns, 28, policies_to_train=["a"], **keywords)
    assert (trainer.policy["a"].lr, trainer.policy["b"].lr) == (0.75, 1)
    trainer.policy.policies_to_train = ["b"]
    for each in (rlkit.load(trainer.save(), env=Turns), trainer):
        each.step()
        assert (each.policy["a"].lr, each.policy["b"].lr) == (0.75, 0.5)


def test_a_schedule_under_a_bare_name_replaces_those_of_the_trained_policies():
    trainer = small_run(Turns, 14, policies=["a", "b"], lr="linear:1,0", schedule_steps=56)
    trainer.schedule("lr", "linear:0.5,0")
    assert trainer.step()["schedules"] == {"a/lr": 0.375, "b/lr": 0.375}


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("mapping", "A set takes policy_mapping"),
        ("policies", "`add` and `remove`"),
        ("max_policies_in_memory", "Pass it to rlkit.load"),
        ("epsilon", "no effect"),
        ("nobody/lr", "no effect"),
    ],
)
def test_an_assignment_that_would_have_no_effect_is_refused(name, words):
    with pytest.raises(AttributeError, match=words):
        setattr(small_run(Turns).policy, name, 0.5)


def test_each_keyword_of_a_set_is_an_attribute_of_the_same_name():
    keywords = {
        "policy_mapping": {"a": "x", "b": "y"},
        "eval_policy_mapping": {"a": "y", "b": "x"},
        "policies_to_train": ("y",),
        "max_policies_in_memory": 2,
    }
    saved = small_run(Turns, policies=["x", "y"], **keywords).save()
    assert {name: getattr(rlkit.load_policy(saved), name) for name in keywords} == keywords


def test_a_set_does_not_act_and_says_who_does():
    policy = small_run(Turns).policy
    assert not isinstance(policy, rlkit.policy.BasePolicy)
    with pytest.raises(AttributeError, match=r"policy\[id\]\.act"):
        policy.act(number(0))


def test_every_member_follows_mode_and_dtype():
    policy = small_run(Turns, policies=["a", "b"], max_policies_in_memory=1).policy
    policy.eval()
    assert not any(module.training for name in policy for module in policy[name].modules())
    policy.train()
    assert all(policy[name].training for name in policy)
    policy = small_run(Turns, policies=["a", "b"]).policy.to("meta")
    assert {policy[name].device.type for name in policy} == {"meta"}


def by_lot(agent, episode):
    return ["first", "second", "third"][episode.rng.integers(3)]


@pytest.mark.parametrize("env", [Copies, tic_tac_toe])
def test_add_remap_remove_save_load_and_go_on(env):
    has_floats = env is Copies
    trainer = small_run(
        env, 28, policies=["gone"], normalize_obs=has_floats, schedule_steps=200, lr="linear:1e-2,0"
    )
    policy = trainer.policy
    policy.add("first", copy.deepcopy(policy["gone"]), train=False)
    policy.add("second", "ppo", memory="gru", memory_size=4, hidden=(4,), rollout_steps=5, epochs=1)
    policy.add("third", SMALL_DQN)
    frozen, first = weights(policy["first"]), weights(policy["second"])
    policy.policy_mapping = by_lot
    policy.remove("gone")
    while_finishing = trainer.save()
    trainer.run(140)
    later = trainer.save()
    trainer.run(200)
    assert same(frozen, weights(policy["first"])) and not same(first, weights(policy["second"]))
    with pytest.raises(rlkit.CheckpointError, match="policy_mapping"):
        rlkit.load(later, env=env)
    for saved in (while_finishing, later):
        resumed = rlkit.load(saved, env=env, policy_mapping=by_lot, capture=False)
        resumed.run(200)
        assert resumed.policy.policies_to_train == ("second", "third")
        assert same(all_weights(trainer), all_weights(resumed))
        for key in ("recent_returns", "metrics", "losses", "gradient_steps", "agent_steps"):
            assert resumed.result[key] == trainer.result[key]


def test_restoring_in_place_brings_back_the_members_of_that_time():
    trainer = small_run(Turns, 14, policies=["a", "b"])
    saved, before, kept = trainer.save(), all_weights(trainer), trainer.policy["a"]
    trainer.policy.add("c", "random")
    trainer.policy.policy_mapping = {"a": "a", "b": "c"}
    trainer.policy.remove("b")
    trainer.run(42)
    trainer.restore(saved)
    assert same(before, all_weights(trainer)) and trainer.policy["a"] is kept
    assert trainer.policy.policy_mapping == {"a": "a", "b": "b"}


def test_a_subset_loads_by_id_without_the_others_code():
    policies = {"host": "ppo", "early": lambda obs: 1, "late": "random"}
    trainer = small_run(Party, 14, policies=policies)
    saved = trainer.save()
    subset = rlkit.load_policy(saved, ids=["host"])
    assert subset.ids == ("host",) and same(
        weights(subset["host"]), weights(trainer.policy["host"])
    )
    with pytest.raises(rlkit.CheckpointError, match=r"policies=\{'early'"):
        rlkit.load_policy(saved)
    assert rlkit.load_policy(saved, policies=policies)["early"].act(number(0))[0] == 1
    with pytest.raises(ValueError, match="no policy 'guest'"):
        rlkit.load_policy(saved, ids=["guest"])


def test_each_member_gets_its_own_encoder_and_loading_refills_it():
    trainer = small_run(Turns, 14, policies=["a", "b"], encoder=torch.nn.Linear(1, 3))
    assert not torch.equal(trainer.policy["a"].encoder.weight, trainer.policy["b"].encoder.weight)
    resumed = rlkit.load(trainer.save(), env=Turns, encoder=torch.nn.Linear(1, 3), lr=0.5)
    assert same(all_weights(trainer), all_weights(resumed))
    assert resumed.policy["a"].lr == resumed.policy["b"].lr == 0.5


def in_turn(agent, episode):
    return f"p{(2 * episode.id + (agent == 'b')) % 50}"


def test_fifty_policies_train_with_two_in_memory():
    ids = [f"p{n}" for n in range(50)]
    keywords = {"policies": ids, "policy_mapping": in_turn, "num_envs": 1, "rollout_steps": 100}
    trainer = small_run(Turns, max_policies_in_memory=2, **keywords)
    first = weakref.ref(trainer.policy["p0"])
    trainer.run(100)
    gc.collect()
    assert first() is None and len(trainer.policy.in_memory) == 2
    assert sum(isinstance(module, PPO) for module in trainer.policy.modules()) == 2
    assert trainer.result["gradient_steps"] == len(trainer.result["losses"]) // 6 == 50
    assert same(all_weights(trainer), all_weights(small_run(Turns, 100, **keywords)))


def test_a_run_with_policies_on_disk_resumes_exactly():
    keywords = {"policies": ["first", "second", "third"], "lr": "linear:1e-2,0"}
    trainer = small_run(
        Turns, 14, policy_mapping=by_lot, max_policies_in_memory=2, schedule_steps=99, **keywords
    )
    resumed = rlkit.load(trainer.save(), env=Turns, policy_mapping=by_lot)
    trainer.run(42)
    resumed.run(42)
    assert len(resumed.policy.in_memory) == 2 and same(all_weights(trainer), all_weights(resumed))


def test_an_env_whose_state_cannot_be_saved_restarts_with_a_warning():
    class Guests(Party):
        def reset(self, seed=None, options=None):
            self.guests = (name for name in self.possible_agents)
            return super().reset(seed, options)

    saved = small_run(Guests, 14).save()
    with pytest.warns(rlkit.InexactResumeWarning, match="Guests.guests holds a generator"):
        resumed = rlkit.load(saved, env=Guests)
    assert set(resumed.step()["recent_returns"]) == {740}


def test_evaluation_leaves_no_trace_and_has_its_own_mapping():
    keywords = {"policies": {"shared": None, "random": "random"}, "normalize_obs": True}
    keywords["policy_mapping"] = {"agent_0": "shared", "agent_1": "shared"}
    against = {"agent_0": "shared", "agent_1": "random"}
    watched = small_run(
        Copies, 42, eval_every=14, eval_episodes=2, eval_policy_mapping=against, **keywords
    )
    assert same(all_weights(watched), all_weights(small_run(Copies, 42, **keywords)))
    assert "policy/random/return" in watched.result["evaluation"]["metrics"]
    assert watched.evaluate(2).returns.tolist() == watched.evaluate(2).returns.tolist()


def test_self_play_keeps_a_pool_of_frozen_snapshots_and_resumes_exactly():
    league = SelfPlay(every=28, opponent="losses", pool_size=2)
    trainer = small_run(tic_tac_toe, 84, policy_mapping=league)
    assert trainer.policy.ids == ("shared", "shared_v2", "shared_v3") and not league.pool
    snapshot = weights(trainer.policy["shared_v3"])
    assert same(snapshot, weights(trainer.policy["shared"]))
    noise = [copy.deepcopy(trainer.policy[name].rng).random() for name in ("shared", "shared_v3")]
    assert noise[0] != noise[1]
    resumed = rlkit.load(trainer.save(), env=tic_tac_toe)
    for each in (trainer, resumed):
        each.run(126)
    assert same(snapshot, weights(trainer.policy["shared_v3"]))
    assert same(all_weights(trainer), all_weights(resumed))
    assert trainer.policy.policy_mapping.pool == resumed.policy.policy_mapping.pool
    assert 0 <= trainer.result["metrics"]["self_play/win_rate"] <= 1


@pytest.mark.parametrize(
    ("rule", "chances"), [("latest", [0, 1]), ("uniform", [0.5, 0.5]), ("losses", [0.9, 0.1])]
)
def test_self_play_draws_opponents_by_its_rule_and_seats_evenly(rule, chances):
    league, rng = SelfPlay(opponent=rule), np.random.default_rng(0)
    league.pool = {"old": (8, 8), "new": (0, 8)}
    assert list(league.chances().values()) == pytest.approx(chances)
    games = [league.assign(2, rng) for _ in range(1000)]
    assert np.mean(["old" in game for game in games]) == pytest.approx(chances[0], abs=0.05)
    assert np.mean([game.index("shared") for game in games]) == pytest.approx(0.5, abs=0.05)


class Secret(Party):
    """One step. The reward is a coin that only the global state shows."""

    def reset(self, seed=None, options=None):
        self.coin = float(np.random.default_rng(seed).choice([-1, 1]))
        return super().reset()

    def state(self):
        return number(self.coin)

    def step(self, actions):
        self.agents = []
        flags = dict.fromkeys(actions, True)
        return self.seen(actions), dict.fromkeys(actions, self.coin), flags, {}, {}


def test_only_the_central_critic_can_value_what_the_global_state_shows():
    keywords = {**SMALL, "seed": 0, "rollout_steps": 32, "lr": 0.02, "normalize_obs": True}
    runs = {name: rlkit.train(name, Secret, 384, **keywords) for name in ("mappo", "ppo")}
    losses = {name: run.result["losses"]["shared/critic_loss"] for name, run in runs.items()}
    assert losses["mappo"] < 0.1 and losses["ppo"] > 0.8
    details = runs["mappo"].policy["shared"].act(number(0), details=True)[2]
    assert "log_prob" in details and "value" not in details


def test_a_member_exports_and_needs_no_global_state(tmp_path):
    trainer = small_run(Turns, 14, policies=["a", "b"], central_critic=True, normalize_obs=True)
    with pytest.raises(ValueError, match="Choose one"):
        rlkit.export(trainer, tmp_path / "b.pt2")
    rlkit.export(trainer.save(), tmp_path / "b.pt2", ids=["b"])
    obs = np.linspace(-500, 500, 9, dtype=np.float32)[:, None]
    exported = torch.export.load(tmp_path / "b.pt2").module()({"obs": torch.from_numpy(obs)})
    assert exported["action"].tolist() == trainer.policy["b"].act(obs)[0].tolist()


def test_evaluation_in_another_process_follows_a_new_policy_and_mapping():
    class Swap(rlkit.Callback):
        def on_result(self, trainer, result):
            if result["iteration"] == 1:
                trainer.policy.add("script", lambda obs: 0)
                trainer.policy.policy_mapping = lambda agent, episode: "script"

    trainer = small_run(Turns, 28, eval_every=14, eval_parallel=True, callbacks=Swap())
    assert trainer.result["evaluation"]["metrics"]["policy/script/return"] == 31.5


class Counting(Party):
    """Remembers earlier episodes, which no replay could bring back."""

    episodes = 0

    def reset(self, seed=None, options=None):
        self.episodes += 1
        return super().reset()

    def step(self, actions):
        obs, rewards, *rest = super().step(actions)
        return obs, dict.fromkeys(rewards, self.episodes), *rest

    def state_dict(self):
        return {"episodes": self.episodes, "t": self.t, "agents": list(self.agents)}

    def load_state_dict(self, state):
        vars(self).update(state)


def test_an_env_with_state_hooks_resumes_through_them():
    trainer = small_run(Counting, 14)
    resumed = rlkit.load(trainer.save(), env=Counting)
    assert resumed.step()["recent_returns"] == trainer.step()["recent_returns"]
    assert resumed.result["recent_returns"] == [8, 8, 16, 16, 24, 24]


def test_captured_runs_with_a_central_critic_resume_exactly_from_a_folder(tmp_path):
    keywords = {"central_critic": True, "normalize_obs": True, "capture": True}
    with small_run(Party, 14, run_dir=tmp_path / "run", **keywords):
        pass
    with rlkit.load(tmp_path / "run", env=Party) as resumed:
        resumed.run(28)
    assert same(all_weights(resumed), all_weights(small_run(Party, 28, **keywords)))
    assert all("native" in report for report in resumed.policy.capture_report().values())


def test_a_live_env_trains_and_ppo_and_dqn_both_learn_their_own_task():
    class Choice(Party):
        def step(self, actions):
            obs, _, *rest = super().step(actions)
            return obs, {a: float(act == (a == "host")) for a, act in actions.items()}, *rest

    dqn = ("dqn", {**SMALL_DQN[1], "lr": 0.02, "gamma": 0.0, "batch_size": 16})
    trainer = rlkit.train(
        "ppo",
        Choice(),
        400,
        eval_env=Choice,
        policies={"host": "ppo", "early": dqn, "late": lambda obs: 0},
        **{**SMALL, "num_envs": 1, "seed": 0, "rollout_steps": 40, "lr": 0.02, "gamma": 0.0},
    )
    assert trainer.evaluate(1).returns.tolist() == [8]


@pytest.mark.parametrize(
    ("env", "keywords", "words"),
    [
        ("CartPole-v1", {"policies": ["a"]}, "not a PettingZoo env"),
        ("CartPole-v1", {"central_critic": True}, "global state"),
        (Copies, {"central_critic": True}, "global state"),
        (Turns, {"policies": ["x", "y"]}, "give policy_mapping"),
        (Turns, {"policy_mapping": {"a": "x"}}, r"no policy for \['b'\]"),
        (Turns, {"policy_mapping": {"a": "x", "b": "x", "c": "x"}}, "has 'c'"),
        (Turns, {"policies": ["x"], "policy_mapping": lambda *_: "y"}, "the policy 'y'"),
        (Turns, {"policies": {"a": None, "b": "random"}, "policies_to_train": ["b"]}, "cannot be"),
        (Turns, {"policies": {"a": "dqn", "b": "dqn"}}, "has no effect"),
        (Turns, {"policies": {"a": None, "b": "es"}}, "whole episodes"),
        (Turns, {"policy_mapping": {"a": "ppo", "b": "random"}}, "'random' is only an id"),
        (Turns, {"policies": ["ppo", "dqn"]}, "'dqn' is only an id"),
        (Turns, {"eval_policy_mapping": SelfPlay()}, "never get snapshots"),
        (Turns, {"whole_episodes": True}, "for envs with one agent"),
        (Turns, {"count_steps_by": "player"}, "count_steps_by"),
        (MIXED, {"policies": ["one"]}, "cannot play 'agent_1'"),
    ],
)
def test_bad_settings_say_what_is_wrong(env, keywords, words):
    with pytest.raises(ValueError, match=words):
        small_run(env, **keywords)
