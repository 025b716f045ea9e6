"""`estimate`, against values that are worked out by hand or known exactly."""

import random
from itertools import chain

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Sequence

import rlkit
from rlkit import DatasetError
from rlkit.data import Batch
from rlkit.data.buffers.dataset_columns import buffer_around
from rlkit.data.transforms import InputTransforms, Transforms
from rlkit.offline import Dataset, Estimate, estimate, read_dataset, record
from rlkit.offline.estimating.episodes import Episodes
from rlkit.offline.estimating.importance import Weights
from rlkit.policy import DQN, PPO, SAC, TD3
from rlkit.testing import RandomEnv, RecallEnv

RNG = np.random.default_rng


def logs(episodes, states=8, ends="terminated", **columns):
    """Each episode is a list of (obs, act, rew, obs_next). `ends` may be one word for each."""
    obs, act, rew, after = map(np.array, zip(*chain(*episodes), strict=True))
    rows = {"obs": obs, "act": act, "rew": 1.0 * rew, "obs_next": after, **columns}
    last = np.cumsum([len(each) for each in episodes]) - 1
    for flag in ("terminated", "truncated"):
        rows[flag] = np.isin(np.arange(len(obs)), last[np.broadcast_to(ends, len(last)) == flag])
    return Dataset(buffer_around(rows), Discrete(states), Discrete(2), scaled_actions=False)


def corridor(count, limit=6, chance=0.5, unit=1):
    """Action 1 moves on, and each step costs 1. The fourth cell ends the episode."""
    rng, episodes = RNG(0), []
    for _ in range(count):
        cell, steps = 0, []
        while cell < 3 and len(steps) < limit:
            act = int(rng.random() < chance)
            steps.append((cell, act, -unit, cell := cell + act))
        episodes.append(steps)
    chances = np.array([chance if step[1] else 1 - chance for step in chain(*episodes)])
    ends = ["terminated" if each[-1][3] == 3 else "truncated" for each in episodes]
    return logs(episodes, 4, ends, info={"action_prob": chances})


def weights_by_hand():
    episodes = [[(0, 0, 1, 1), (1, 0, 2, 2)], [(0, 0, 4, 2)], [(0, 0, 0, 1), (1, 0, 6, 2)]] * 2
    ratios = np.array([2, 0.5, 0.5, 1, 3] * 2)  # the weights are (2, 1), (0.5) and (1, 3)
    return Weights(Episodes(logs(episodes), 0.5, None), np.log(ratios))


def test_importance_sampling_by_hand():
    weights = weights_by_hand()
    assert weights.plain(RNG(0), 0.9).value == pytest.approx((2 + 1 + 2 + 9) / 3)
    # The episode that has ended still counts in the second step's mean weight.
    assert weights.weighted(RNG(0), 0.9).value == pytest.approx(4 / 3.5 + 0.5 * 20 / 4.5)
    assert weights.effective == pytest.approx(2 * 4.5**2 / 10.25)


def test_doubly_robust_by_hand():
    q, v = np.array([[3, 1, 2, 2, 4] * 2, [2, 5, 2, 2, 5] * 2])
    first = 2 + 2 * (1 + 0.5 * (5 + 0.5 * (2 - 1)) - 3)
    second, third = 2 + 0.5 * (4 - 2), 2 + 1 * (0 + 0.5 * (5 + 3 * (6 - 4)) - 2)
    found = weights_by_hand().doubly_robust(q, v, RNG(0), 0.9)
    assert found.value == pytest.approx((first + second + third) / 3)


def test_an_episode_that_breaks_off_passes_its_weight_to_those_that_go_on():
    short, long = [(0, 0, 1, 2)], [(0, 0, 1, 1), (1, 0, 1, 1), (1, 0, 1, 2)]
    data = logs([short] * 3 + [long] * 2 + [long[:1]], ends=["terminated"] * 5 + ["truncated"])
    weights = Weights(Episodes(data, 1.0, None), np.zeros(len(data)))
    assert weights.weighted(RNG(0), 0.9).value == pytest.approx((3 * 1 + 3 * 3) / 6)


def test_intervals_are_students():
    assert Estimate.around(1, 2, 8, 0.9) == pytest.approx((1, 1 - 3.789, 1 + 3.789), abs=2e-3)


@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
def test_an_exact_q_function_leaves_no_error_in_a_deterministic_env(unit):
    found = estimate(lambda obs: 1, corridor(200, unit=unit), gamma=0.5)
    for name in ("fqe", "wis", "dr"):
        assert found[name] == pytest.approx([-1.75 * unit] * 3)
    assert found.effective_episodes == pytest.approx((corridor(200).lengths == 3).sum())


def test_the_return_stops_at_the_time_limit_though_a_truncated_step_has_a_future():
    data = corridor(200)
    assert estimate(lambda obs: 0, data)["fqe"].value == pytest.approx(-6)
    assert estimate(lambda obs: 1, data, horizon=2)["wis"].value == pytest.approx(-2)
    beyond = estimate(lambda obs: 0, data, horizon=50)
    assert beyond["fqe"].value == pytest.approx(-50) and "break off" in beyond.refused["wis"]


def test_a_time_limit_that_matters_and_that_the_logs_do_not_show_is_asked_for():
    episodes = [[(0, 1, 1, 0)] * length + [(0, 0, 1, 1)] for length in range(8)]
    with pytest.raises(DatasetError, match="Pass horizon="):
        estimate(lambda obs: 1, logs(episodes))
    assert estimate(lambda obs: 1, logs(episodes), horizon=30)["fqe"].value == pytest.approx(30)
    assert estimate(lambda obs: 0, logs(episodes)).horizon is None


def test_the_episode_in_which_logging_stopped_shows_no_time_limit():
    episodes = [[(0, 1, 1, 0)] * length + [(0, 0, 1, 1)] for length in range(8)]
    data = logs([*episodes, [(0, 1, 1, 0)] * 9], ends=["terminated"] * 8 + ["truncated"])
    with pytest.raises(DatasetError, match="Pass horizon="):
        estimate(lambda obs: 1, data)


@pytest.mark.parametrize("end", ["terminated", "truncated"])
def test_an_end_by_the_clock_is_seen_though_the_observation_has_no_time(end):
    acts = RNG(0).integers(2, size=(60, 5)).tolist()
    episodes = [[(0, a, a + 20 * a * (t == 4), 0) for t, a in enumerate(each)] for each in acts]
    assert estimate(lambda obs: 1, logs(episodes, ends=end))["fqe"].value == pytest.approx(25)


def test_the_interval_of_fqe_holds_the_noise_of_the_rewards_though_all_starts_are_alike():
    rewards = RNG(0).normal(size=400)
    value, low, high = estimate(lambda obs: 0, logs([[(0, 0, r, 1)] for r in rewards]))["fqe"]
    assert value == pytest.approx(rewards.mean())
    assert (high - low) / 2 == pytest.approx(1.645 * rewards.std() / 20, rel=0.15)


def random_env(obs, act, **keywords):
    return lambda: gymnasium.wrappers.TimeLimit(RandomEnv(obs, act, **keywords), 4)


VECTOR, TORQUE = Box(-1, 1, (2,)), Box(-2, 4, (2,))
IMAGE = Dict(image=Box(0, 255, (36, 36, 1), np.uint8), cell=Discrete(3, start=2))
CASES = {
    "epsilon-greedy, masks": (DQN, random_env(VECTOR, Discrete(4), mask="info"), {"epsilon": 0.5}),
    "several choices": (PPO, random_env(VECTOR, MultiDiscrete([2, 3]), mask="obs"), {}),
    "clipped Gaussian": (PPO, random_env(VECTOR, TORQUE), {"normalize_obs": True}),
    "squashed Gaussian": (SAC, random_env(VECTOR, TORQUE), {"frame_stack": 2}),
    "nested": (PPO, random_env(IMAGE, Dict(move=TORQUE, gear=Discrete(2))), {}),
    "set": (PPO, random_env(Sequence(VECTOR, stack=True), Discrete(2)), {}),
    "gru": (PPO, RecallEnv, {"memory": "gru", "previous_action": True, "previous_reward": True}),
    "transformer": (PPO, RecallEnv, {"memory": "transformer"}),
}


def policy_for(cls, make_env, **keywords):
    env = make_env()
    return cls(
        env.action_space, env.observation_space, hidden=(8,), seed=0, capture=False, **keywords
    )


@pytest.mark.parametrize("case", CASES)
def test_the_logging_policy_gets_the_mean_of_its_logs_and_is_left_as_it_was(case):
    cls, make_env, keywords = CASES[case]
    policy = policy_for(cls, make_env, **keywords)
    with torch.no_grad():  # so that what it does depends on what it sees
        for weight in policy.actor.head.parameters():
            weight.normal_(0, 0.3, generator=torch.Generator().manual_seed(0))
    data = record(policy, make_env, episodes=30, deterministic=False)

    def states():
        shared = (
            torch.get_rng_state().tolist(),
            np.random.get_state()[1].tolist(),
            random.getstate(),
        )
        return rlkit.checkpoint.save(policy), shared

    before = states()
    found = estimate(policy, data, estimators=["wis", "is", "dr"], deterministic=False, fit_steps=2)
    assert found.effective_episodes == pytest.approx(30, rel=1e-4)
    for name in ("wis", "is"):
        assert found[name].value == pytest.approx(data.returns.mean(), rel=1e-3, abs=1e-4)
    assert found["dr"].low < data.returns.mean() < found["dr"].high
    assert states() == before


def test_a_policy_reads_its_rewards_clipped_also_where_the_observations_are_not_raw():
    policy = policy_for(PPO, make_env := random_env(VECTOR, Discrete(2)), previous_reward=True)
    policy.input_transforms = InputTransforms(Transforms(clip_rewards="sign"))
    with torch.no_grad():
        for weight in policy.actor.head.parameters():
            weight.normal_(generator=torch.Generator().manual_seed(0))
    data = record(policy, make_env, episodes=12, deterministic=False)
    found = estimate(policy, data, estimators="wis", deterministic=False, raw=False)
    assert found.effective_episodes == pytest.approx(12, rel=1e-4)


def test_a_policy_acts_through_its_own_forward():
    class Onward(DQN):
        def forward(self, batch, state=None):
            return Batch(act=np.ones(len(batch.obs), np.int64))

    found = estimate(Onward(Discrete(2), Discrete(4), hidden=(8,), seed=0), corridor(200))
    assert [found[name].value for name in found] == pytest.approx([-3] * 3)


def test_a_sampling_policy_is_valued_over_its_legal_actions_alone():
    acts = RNG(0).integers(2, size=40)
    rows = {"obs": 0 * acts, "obs_next": 0 * acts, "act": acts, "rew": 2.0 + acts}
    rows |= {"terminated": acts >= 0, "truncated": acts < 0, "mask": np.tile([1, 1, 0], (40, 1))}
    data = Dataset(buffer_around(rows), Discrete(1), Discrete(3), scaled_actions=False)
    policy = DQN(Discrete(3), Discrete(1), epsilon=1.0, seed=0)
    assert estimate(policy, data, deterministic=False)["fqe"].value == pytest.approx(2.5)


def drifting(act, unit=1.0):
    """Episodes of 5 steps in which the action moves a point, which is paid its next position."""
    after = (start := RNG(0).uniform(-1, 1, (200, 1))) + act.cumsum(1)
    obs, is_last = np.hstack([start, after[:, :-1]]), np.arange(1000) % 5 == 4
    rows = {"obs": obs / unit, "obs_next": after / unit, "act": act}
    rows = {key: values.reshape(-1, 1) for key, values in rows.items()}
    rows |= {"rew": unit * after.ravel(), "terminated": is_last & False, "truncated": is_last}
    data = Dataset(buffer_around(rows), Box(-np.inf, np.inf, (1,)), Box(-1, 1, (1,)))
    return data, unit * (5 * start.mean() + 15 * 0.3)


@pytest.mark.parametrize("unit", [1e-4, 1e4])
def test_networks_find_the_return_of_a_deterministic_continuous_policy_in_any_units(unit):
    data, truth = drifting(RNG(1).uniform(-1, 1, (200, 5)), unit)
    with torch.inference_mode():  # as around any other evaluation
        found = estimate(lambda obs: 0.3, data, fit_steps=800)
    assert found["fqe"].low < truth < found["fqe"].high < found["fqe"].low + unit
    assert found["fqe"].value == pytest.approx(truth, rel=0.05)
    assert "no density" in found.refused["wis"] and list(found) == ["fqe"]


def test_actions_that_the_logs_never_tried_are_refused():
    with pytest.raises(DatasetError, match="never tried in any like state"):
        estimate(lambda obs: 0.8, drifting(RNG(1).uniform(-0.5, 0, (200, 5)))[0])
    always_on = corridor(20, chance=1.0)
    with pytest.raises(DatasetError, match="100% of the policy's episodes would reach an action"):
        estimate(lambda obs: int(obs != 1), always_on)
    with pytest.raises(DatasetError, match="never tried, such as option 0"):
        estimate(lambda obs: int(obs != 1), always_on, fit_steps=1)
    policy = DQN(Discrete(2), Discrete(4), epsilon=1.0, seed=0)
    with pytest.raises(DatasetError, match=r"weights average 0\.125, not 1"):
        estimate(policy, always_on, estimators="wis", deterministic=False)


def test_a_refused_estimator_is_left_out_by_default_and_an_error_by_name():
    found = estimate(lambda obs: 1, corridor(30))
    assert list(found) == ["fqe"] and "wis        refused: the effective sample" in found.summary()
    for ask in (
        lambda: found["dr"],
        lambda: estimate(lambda obs: 1, corridor(30), estimators="dr"),
    ):
        with pytest.raises(DatasetError, match="dr is refused: the effective sample size is"):
            ask()
    episodes = [[(0, 0, 1, 1)]] * 20
    assert "lack the probabilities" in estimate(lambda obs: 0, logs(episodes)).refused["wis"]
    for chance, fault in ((0.0, "is no probability"), (50.0, "is above 1")):
        data = logs(episodes, info={"propensity": np.where(np.arange(20) == 3, chance, 1)})
        assert fault in (reason := estimate(lambda obs: 0, data).refused["wis"])
        assert "step 0 of episode 3" in reason
    data = logs(episodes, policy={"log_prob": np.zeros(20), "sampled": np.arange(20) != 3})
    assert "episode 3, the action has no logged" in estimate(lambda obs: 0, data).refused["wis"]


def test_densities_of_clipped_actions_are_refused():
    policy = policy_for(TD3, make_env := random_env(VECTOR, TORQUE), action_noise=1.0)
    data = record(policy, make_env, episodes=12, deterministic=False)
    with pytest.raises(DatasetError, match="clipped to their bounds"):
        estimate(policy, data, estimators="wis", deterministic=False)


def test_noise_that_lingers_allows_only_the_deterministic_policy():
    policy = TD3(Box(-1, 1, (1,)), VECTOR, ou_noise=True, seed=0)
    data = record(lambda obs: obs[:1], random_env(VECTOR, Box(-1, 1, (1,))), episodes=8)
    with pytest.raises(ValueError, match="noise lingers"):
        estimate(policy, data, deterministic=False)
    with pytest.raises(DatasetError, match="no density"):
        estimate(policy, data, estimators="wis")


def test_logs_with_no_starts_of_episodes_are_refused():
    with pytest.raises(DatasetError, match="do not show where episodes start"):
        estimate(lambda obs: 0, logs([[(n % 8, 0, 1, 0)] for n in range(50)], ends="truncated"))
    with pytest.raises(DatasetError, match="at least 5 episodes"):
        estimate(lambda obs: 0, corridor(4))


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"estimators": "WIS"}, ValueError, "'wis'"),
        ({"confidence": 90}, ValueError, "between 0 and 1"),
        ({"gamma": 2}, ValueError, "gamma"),
        ({"estimators": "wis", "fit_steps": 5}, ValueError, "no effect"),
        ({"deterministic": False}, ValueError, "no effect on a function"),
        ({"horizn": 5}, TypeError, "no option 'horizn'"),
    ],
)
def test_bad_arguments_are_named(keywords, error, message):
    with pytest.raises(error, match=message):
        estimate(lambda obs: 1, corridor(10), **keywords)


@pytest.mark.parametrize("column", ["action_prob", "action_logp"])
@pytest.mark.parametrize("ending", ["csv", "json"])
def test_probabilities_are_read_from_other_peoples_files(tmp_path, column, ending):
    chances = np.array([0.25, 0.75, 0.75, 0.75] * 10)
    rows = {"obs": [0] * 40, "actions": [1, 0, 0, 0] * 10, "rewards": [8, 1, 1, 1] * 10}
    rows |= {"dones": [1] * 40, column: (chances if "prob" in column else np.log(chances)).tolist()}
    lines = [",".join(map(str, row)) for row in (rows, *zip(*rows.values(), strict=True))]
    batch = str({"type": "SampleBatch", **rows}).replace("'", '"')
    (path := tmp_path / f"log.{ending}").write_text("\n".join(lines) if ending == "csv" else batch)
    assert estimate(lambda obs: 1, path, estimators="is")["is"].value == pytest.approx(8)


@pytest.mark.parametrize("name", ["a.rlkit", "a.jsonl", "a.csv", "a.npz"])
def test_actions_before_clipping_are_kept_in_every_format(tmp_path, name):
    policy = policy_for(PPO, make_env := random_env(VECTOR, TORQUE))
    record(policy, make_env, tmp_path / name, episodes=12, deterministic=False)
    assert abs(read_dataset(tmp_path / name).buffer.policy.unscaled).max() > 1
    found = estimate(policy, tmp_path / name, estimators="wis", deterministic=False)
    assert found.effective_episodes == pytest.approx(12, rel=1e-4)
