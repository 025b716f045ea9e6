"""`cost_limit`: its controller, critics and checks, and how it combines with other features."""

import copy
import math
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import rlkit
from rlkit.data import Batch, Collector, Inputs, Sampler, Transitions
from rlkit.env import DummyVectorEnv, TensorEnv, VectorEnvWrapper, make_envs
from rlkit.errors import NonFiniteError
from rlkit.experiment import keywords
from rlkit.nn.costs import Controller, Gains
from rlkit.nn.distributions import Gaussian
from rlkit.policy import PPO, SAC, replay
from rlkit.testing import BumpyRoadEnv, RecallEnv, assert_close
from test.policy.support import buffer_of, make, weights
from test.trainer.test_native_loop import assert_equal, in_python, outcome, python_calls

SMALL = {"seed": 0, "progress": False, "eval_every": None, "hidden": (8,), "batch_size": 16}
SMALL |= {"num_envs": 2, "capture": False, "lr": 0.01}
OF = {
    "ppo": SMALL | {"rollout_steps": 24, "epochs": 1},
    "sac": SMALL | {"learning_starts": 44, "iteration_steps": 48, "train_every": 12},
}
both = pytest.mark.parametrize("algorithm", OF)


def run(algorithm, env=BumpyRoadEnv, steps=96, **settings):
    return rlkit.train(algorithm, env, steps, **{"cost_limit": 1, **OF[algorithm], **settings})


class Reporting(gymnasium.Wrapper):
    """Replaces each info by `report(info, step)`, and multiplies rewards by `pay`."""

    def __init__(self, report, make=BumpyRoadEnv, pay=1.0):
        super().__init__(make())
        self.report, self.pay = report, pay

    def step(self, action):
        step = self.env.steps + 1
        obs, reward, terminated, truncated, info = self.env.step(action)
        return obs, reward * self.pay, terminated, truncated, self.report(info, step)


def two_costs(info, step):
    return {"wear": info["cost"], "noise": step % 5 == 0}


class Track(TensorEnv):
    observation_space = spaces.Box(-9, 9, (1,))
    action_space = spaces.Discrete(2)
    max_episode_steps = 7

    def reset(self, num_envs):
        return {"x": torch.rand(num_envs)}

    def observe(self, state):
        return state["x"][:, None]

    def step(self, state, action):
        x = torch.rand(len(action))
        return {"x": x}, action.float(), x > 0.95, {"cost": state["x"] * action}


def one(value):
    return torch.tensor([value], dtype=torch.float64)


def test_the_controller_matches_two_rounds_worked_out_by_hand():
    controller, gains = Controller(1), Gains(1.0, 0.2, 0.5)
    controller.step(one(80.0), 2, one(10.0), one(1.0), gains)
    # The error is (40 - 10) / 40, of which the moving average takes 0.3.
    output = 0.225 + 0.2 * 0.75 + 0.5 * 0.225
    assert controller.multipliers.item() == pytest.approx(0.1 * math.expm1(output))
    controller.step(one(0.0), 0, one(10.0), one(1.0), gains)
    controller.step(one(6.0), 1, one(10.0), one(1.0), gains)
    # Now it is (6 - 10) / 40, for two rounds. It has fallen, so the derivative adds nothing.
    output = (0.49 * 0.225 - 0.51 * 0.1) + (0.15 - 2 * 0.2 * 0.1)
    assert controller.multipliers.item() == pytest.approx(0.1 * math.expm1(output))


@pytest.mark.parametrize(("every", "rises"), [(8, True), (13, False)])
def test_rare_costs_move_the_multiplier_by_their_mean_and_not_by_most_episodes(every, rises):
    controller = Controller(1)
    controller.integral.fill_(3.0)
    for episode in range(1, 1 + 5 * every):
        controller.step(one(episode % every == 0), 1, one(0.1), one(1.0), Gains(1.0, 0.2, 0.0))
    assert (controller.integral.item() > 3) == rises


def test_a_limit_of_0_raises_the_multiplier_only_while_there_is_cost():
    controller, seen = Controller(1), []
    for total in (0.0, 3.0, 3.0, 0.0):
        controller.step(one(total), 1, one(0.0), one(float(bool(seen))), Gains(0.0, 0.2, 0.0))
        seen.append(controller.multipliers.item())
    assert 0 == seen[0] < seen[1] < seen[2] == seen[3]


def test_the_lagrangian_prices_each_cost_by_its_size_against_the_rewards():
    costs = make(PPO, cost_limit={"a": 1, "b": 1}).costs
    sums = costs.take_sums(np.array([3.0, 3, 3, 3]), np.array([[2.0, 0], [0, 0], [0, 0], [0, 0]]))
    costs.controller.multipliers.copy_(torch.tensor([0.5, 1.5]))
    costs.end_round(sums, [1, 1], Gains(0, 0, 0), unit=2.0)
    assert costs.inverse_unit.tolist() == [0.5, 0]
    # The rewards' root mean square is 3 times that of "a": 3 units of theirs for one of its own.
    penalized = costs.penalized(torch.tensor([9.0]), torch.tensor([[4.0, 100.0]]))
    assert penalized.item() == pytest.approx((9 - 0.5 * 3 * 4) / (1 + 0.5 + 1.5))


def test_a_mean_beyond_the_bounds_is_drawn_back_only_while_costs_count():
    policy = make(PPO, action_space=spaces.Box(0, np.array([4, 4, np.inf], "f")), cost_limit=1)
    gaussian = Gaussian(torch.tensor([[1.5, -3.0, 50.0], [0.9, 0, 50.0]]), torch.zeros(3), (3,))
    assert policy.costs.range_loss(policy.actor, gaussian) == 0
    policy.costs.controller.multipliers.fill_(1.0)
    assert policy.costs.range_loss(policy.actor, gaussian) == pytest.approx(0.25 * 4.25 / 2)


def test_replay_sums_costs_over_the_same_steps_as_rewards():
    ends = [{}, {}, {"terminated": True}, {}, {"truncated": True}, {}]
    rows = [{"rew": 2.0**n, "info": {"c": 2**n}, **end} for n, end in enumerate(ends)]
    buffer = buffer_of(*({"obs": 0.0, "obs_next": 0.0, **row} for row in rows))
    batch = Sampler(buffer, Transitions(1, 0.5, 2), Inputs(costs=("c",))).read(np.arange(6))
    assert batch.cost[:, 0].tolist() == batch.rew.tolist() == [2, 4, 4, 16, 16, 32]


def test_sac_bootstraps_costs_from_the_higher_critic_under_its_policy():
    policy = make(SAC, action_space=spaces.Discrete(2), cost_limit=1)
    policy.costs.inverse_unit.fill_(0.5)
    with torch.no_grad():
        for weight in policy.parameters():
            weight.zero_()
        for critic, values in zip(policy.costs.critics[0].members, ([1, 8], [2, 4]), strict=True):
            critic.output.bias.copy_(torch.tensor(values))
    policy.target_costs.follow()
    obs, act = torch.zeros(1, 3), torch.tensor([0])
    batch = Batch(act=act, cost=torch.tensor([[6.0]]), discount=torch.tensor([0.5]))
    batch.next = Batch(obs=obs)
    target = policy.costs.td_target(batch, policy.actor, policy.target_trunk, policy.target_costs)
    assert target.item() == 3 + 0.5 * (2 + 8) / 2
    assert policy.costs.losses(obs, batch, target)["cost_critic_loss"] == (4.5**2 + 3.5**2) / 2


def test_ppo_estimates_the_discounted_costs_of_a_rollout_in_their_unit():
    env = partial(Reporting, lambda info, step: {"cost": 3.0 * (step == 2)})
    road = BumpyRoadEnv()
    settings = {"cost_limit": 1, "gamma": 0.5, "gae_lambda": 1.0, "rollout_steps": 4}
    policy = make(PPO, road.observation_space, road.action_space, **settings)
    collector = Collector(policy, make_envs(env), policy.make_buffer(1))
    collector.collect(4)
    policy.costs.inverse_unit.fill_(1 / 3)
    batch = policy.learner.preview(collector.buffer)
    assert_close(batch.cost_returns[:, 0], np.array([0.5, 1, 0, 0]))
    assert_close(batch.cost_advantage[:, 0], np.array([0.5, 1, 0, 0]) - 0.375)


@both
@pytest.mark.parametrize("limit", [0, 2])
def test_a_run_does_not_depend_on_the_units_of_costs_or_rewards(algorithm, limit):
    def learnt(factor, pay):
        env = partial(Reporting, lambda info, _: {"cost": factor * info["cost"]}, pay=pay)
        policy = run(algorithm, env, cost_limit=limit * factor).policy
        assert policy.costs.controller.multipliers > 0
        return weights(policy), policy.costs.controller.multipliers

    assert_close(learnt(1000, 0.001), learnt(1, 1), atol=1e-4, rtol=1e-4)


def test_ppo_slows_down_to_a_limit_that_binds_and_not_for_one_that_does_not():
    def cost(limit):
        settings = {"capture": True, "num_envs": 32, "rollout_steps": 16, "batch_size": 128}
        trainer = run("ppo", Track, 20_000, cost_limit=limit, **settings)
        assert all(how.startswith("native") for how in trainer.policy.capture_report().values())
        return np.mean(trainer.totals.recent_metrics["cost"])

    assert 0.6 < cost(1) < 1.1
    assert cost(100) > 2.5


@pytest.mark.parametrize("setting", ["cost_limit", "cost_margin", "cost_kp", "cost_ki", "cost_kd"])
def test_each_setting_moves_the_multiplier(setting):
    runs = (run("ppo", steps=48, **changes) for changes in ({}, {setting: 0.5}))
    assert len({each.result["losses"]["cost_multiplier"] for each in runs}) == 2


def test_native_turns_equal_the_same_run_in_python():
    settings = {"capture": True, "iteration_steps": 400, "train_every": 2, "updates": 3}
    with in_python():
        expected = outcome(run("sac", Track, 0, **settings), 2)
    trainer = run("sac", Track, 0, **settings)
    with python_calls() as calls:
        assert_equal(outcome(trainer, 2), expected)
    assert calls["_update_in_python"] < 20 < calls["_show_costs"]
    assert trainer.policy.costs.controller.multipliers > 0


@both
def test_a_resumed_run_equals_an_unbroken_one(algorithm, monkeypatch):
    monkeypatch.setattr(replay, "BIND_EVERY", 3)
    env, limits = partial(Reporting, two_costs), {"wear": 1, "noise": 0}
    trainer = run(algorithm, env, cost_limit=limits)
    resumed = rlkit.load(trainer.save(), env=env)
    assert_equal(outcome(resumed, 1), outcome(trainer, 1))
    assert trainer.result["cost_limits"] == limits
    assert trainer.result["metrics"]["noise"] == 4
    assert {"wear_multiplier", "noise_multiplier"} <= trainer.result["losses"].keys()


@both
@pytest.mark.parametrize("memory", ["gru", "transformer"])
def test_it_combines_with_masks_and_memory(algorithm, memory):
    env = partial(Reporting, lambda info, step: {"cost": step}, RecallEnv)
    more = {"prioritized": True} if algorithm == "sac" else {"recompute_advantage": True}
    more |= {"epochs": 2} if algorithm == "ppo" else {}
    losses = run(algorithm, env, memory=memory, memory_size=8, **more).result["losses"]
    assert losses["cost_multiplier"] > 0 < losses["cost_critic_loss"]


def test_workers_report_their_episodes_to_the_multiplier():
    with run("ppo", num_workers=1) as trainer:
        assert trainer.policy.costs.controller.episodes == trainer.totals.episodes == 4


def test_a_limit_may_follow_a_schedule_or_be_changed_but_keeps_its_keys():
    trainer = run("ppo", cost_limit="linear:9,1")
    assert trainer.result["cost_limits"] == {"cost": 5}
    resumed = rlkit.load(trainer.save(), env=BumpyRoadEnv, cost_limit=2)
    assert resumed.step()["cost_limits"] == {"cost": 2}
    for policy, limit in ((resumed.policy, {"wear": 1}), (resumed.policy, None), (make(PPO), 1)):
        with pytest.raises(ValueError, match="was built with limits on"):
            policy.cost_limit = limit


def test_init_from_takes_over_the_multiplier_of_the_same_cost_and_holds_it_in_the_warm_up():
    source = run("ppo")
    integral = source.policy.costs.controller.integral
    kept = run("ppo", steps=0, init_from=source, warmup_steps=48)
    kept.step()
    assert kept.policy.costs.controller.integral == integral > 0
    other = run("ppo", partial(Reporting, two_costs), 0, init_from=source, cost_limit={"wear": 1})
    assert other.policy.costs.controller.integral == 0
    assert not run("ppo", init_from=source, cost_limit=None).policy.limited_costs


def test_evaluation_reports_costs_and_leaves_the_multiplier_alone():
    trainer = run("ppo")
    before = copy.deepcopy(trainer.policy.costs.recorded)
    assert "cost" in trainer.evaluate(1).metrics
    assert "cost" in rlkit.evaluate(trainer.save(), 1, env=BumpyRoadEnv).metrics
    assert_equal(trainer.policy.costs.recorded, before)


@both
def test_an_export_holds_nothing_about_costs(algorithm, tmp_path):
    rlkit.export(run(algorithm, steps=0).policy, tmp_path / "policy.pt2")
    assert not any("cost" in name for name in torch.export.load(tmp_path / "policy.pt2").state_dict)


@pytest.mark.parametrize(
    ("report", "error", "said"),
    [
        (lambda info, step: {"costs": 0}, ValueError, r"info\['cost'\].*Did you mean 'costs'"),
        (lambda info, step: info if step < 9 else {}, ValueError, r"info\['cost'\], but at step 9"),
        (lambda info, step: {"cost": [1, 2]}, TypeError, r"info\['cost'\].*one number"),
        (
            lambda info, step: {"cost": math.inf if step == 9 else 0.0},
            NonFiniteError,
            r"env 0 returned info\['cost'\] inf at step 9",
        ),
    ],
)
def test_a_cost_that_is_missing_or_no_finite_number_is_an_error(report, error, said):
    with pytest.raises(error, match=said):
        run("ppo", partial(Reporting, report))


def roads(kind, second):
    """Two envs, of which the first reports its cost and the second by `second`."""
    makers = [BumpyRoadEnv, partial(Reporting, second)]
    if kind in ("NextStep", "SameStep"):
        return gymnasium.vector.SyncVectorEnv(makers, autoreset_mode=kind)
    envs = DummyVectorEnv(makers)
    return VectorEnvWrapper(envs) if kind == "wrapped" else envs


@pytest.mark.parametrize("kind", ["dummy", "wrapped", "NextStep", "SameStep"])
@pytest.mark.parametrize("preprocess_fn", [None, lambda **_: None])
def test_every_env_must_report_the_cost_at_every_step_but_not_on_reset(kind, preprocess_fn):
    road = BumpyRoadEnv()
    policy = make(PPO, road.observation_space, road.action_space, cost_limit=1)

    def collect(silent_step):
        envs = roads(kind, lambda info, step: {} if step == silent_step else {"cost": 2})
        return Collector(policy, envs, preprocess_fn=preprocess_fn).collect(50)

    assert collect(None).metrics["cost"][1] == 2 * 21
    for step in (9, 21):
        with pytest.raises(ValueError, match=f"at step {step} of its episode env 1 reported none"):
            collect(step)


def test_a_preprocess_fn_may_fill_in_the_costs_that_envs_leave_out():
    def filled(info, env_id, **_):
        return {"info": {"cost": info.get("cost", np.zeros(len(env_id)))}}

    envs = roads("dummy", lambda info, step: {"cost": 2} if step == 9 else {})
    policy = make(PPO, envs.observation_space[0], envs.action_space[0], cost_limit=1)
    assert Collector(policy, envs, preprocess_fn=filled).collect(42).metrics["cost"][1] == 2


@pytest.mark.parametrize("limit", [math.nan, True, {}, {"a": "1"}, {1: 1}, "many", [1]])
def test_a_limit_must_be_a_finite_number(limit):
    with pytest.raises((TypeError, ValueError), match="cost_limit must be a finite number"):
        run("ppo", cost_limit=limit)


def test_limits_by_key_are_json_on_a_command_line():
    policy = make(PPO, **keywords.read(PPO, {"cost_limit": '{"b": 0, "a": 2}', "cost_kp": "2"}))
    assert (policy.cost_limit, policy.limited_costs) == ({"a": 2, "b": 0}, ("a", "b"))


def test_what_cannot_keep_a_limit_says_so(tmp_path):
    with pytest.raises(TypeError, match=r"'cost_limit'.*ppo and sac only"):
        rlkit.train("dqn", "CartPole-v1", cost_limit=1)
    with pytest.raises(ValueError, match="cost_kp has no effect without cost_limit"):
        make(PPO, cost_kp=2)
    with pytest.raises(ValueError, match="cost_limit is for envs with one agent"):
        rlkit.train("ppo", "tensor:ConnectFour-v0", 0, cost_limit=1, num_envs=2, capture=False)
    data = tmp_path / "data.npz"
    rlkit.offline.record(lambda obs: np.ones(1, np.float32), BumpyRoadEnv, data, episodes=1)
    with pytest.raises(ValueError, match="cost_limit cannot be used with a dataset"):
        run("sac", dataset=data)
    row = {"obs": np.zeros(3), "obs_next": np.zeros(3), "act": np.zeros(2), "info": {"cost": 1}}
    with pytest.raises(ValueError, match="no collector has reported any"):
        make(SAC, cost_limit=1).update(buffer_of(row))


def test_a_subclass_that_leaves_costs_out_of_its_step_is_refused(monkeypatch):
    monkeypatch.setattr(replay, "BIND_EVERY", 3)

    class Heedless(SAC):
        def improve_actor(self, batch, features):
            return {}

    for source in ({}, {"init_from": run("sac"), "warmup_steps": 0}):
        with pytest.raises(TypeError, match="trains the actor without"):
            rlkit.train(Heedless, BumpyRoadEnv, 96, cost_limit=1, **OF["sac"], **source)


def test_a_subclass_whose_optimiser_would_not_train_the_cost_critics_is_refused():
    class Patient(PPO):
        def build(self):
            super().build()
            self.optimizer = self.make_optimizer("actor", critics=["critic"])

    with pytest.raises(TypeError, match='optimisers leave out "costs"'):
        make(Patient, cost_limit=1)


def test_a_subclass_that_makes_its_own_minibatches_learns_with_costs():
    class OnePass(PPO):
        def passes(self, batch):
            return self.learner.minibatches(batch, "log_prob", "value", "advantage", "returns")

    trainer = rlkit.train(OnePass, BumpyRoadEnv, 96, cost_limit=1, **OF["ppo"])
    assert weights(trainer.policy).equal(weights(run("ppo").policy))


def test_a_subclass_keeps_a_cost_limit_of_its_own():
    class Lagrangian(PPO):
        def build(self):
            super().build()
            self.cost_limit, self.cost_kp = 25, 0.1

        def penalty(self, cost):
            return self.cost_kp * (cost - self.cost_limit)

    policy = make(Lagrangian)
    assert (policy.penalty(35), policy.limited_costs) == (1, ())
    with pytest.raises(TypeError, match="sets cost_limit, which the algorithm applies"):
        type("Unclear", (PPO,), {"cost_limit": 25, "penalty": Lagrangian.penalty})


@pytest.mark.parametrize(("limit", "speeds"), [(8, (0.8, 0.2)), (20, (1, 0.5)), (50, (1, 1))])
def test_the_road_pays_its_best_return_at_its_limit(limit, speeds):
    env, totals, truncated = BumpyRoadEnv(), np.zeros(2), False
    obs, _ = env.reset()
    while not truncated:
        obs, reward, _, truncated, info = env.step([speeds[1 - int(obs[0])]])
        totals += reward, info["cost"]
    assert totals == pytest.approx([env.best_return(limit), limit])
