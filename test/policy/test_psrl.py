"""PSRL's posterior and plans against values worked out by hand, and on tasks with known answers."""

import math
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete

import rlkit
from rlkit.errors import UnsupportedSpaceError
from rlkit.policy import PSRL
from rlkit.testing import assert_close
from test.policy.support import buffer_of, make

QUIET = {"seed": 0, "progress": False, "eval_every": None}


def after(*steps, states=2, **settings):
    """Each step is a state, an action, a reward, the next state, and any further columns."""
    policy = make(PSRL, Discrete(states), Discrete(2), gamma=0.5, **settings)
    learn(policy, *steps)
    return policy


def learn(policy, *steps):
    names = "obs", "act", "rew", "obs_next"
    rows = [dict(zip(names, step, strict=False), **dict(*step[4:])) for step in steps]
    return policy.update(buffer_of(*({"truncated": True} | row for row in rows)))


def dense(task, states=2):
    """`[pair, next state]`, with the end as the last state."""
    chances = np.zeros((len(task["reward"]), states + 2))
    np.add.at(chances, (task["pair"], task["next"]), task["chance"])
    return chances[:, :-1] + chances[:, -1:] * task["anywhere"]


END = {"terminated": True, "truncated": False}
STEPS = (0, 0, 1.0, 1), (0, 0, 3.0, 1), (0, 0, 8.0, 1, END), (1, 1, -2.0, 0)


def test_rewards_shrink_towards_the_mean_of_those_tried():
    policy = after(*STEPS[:2])
    learn(policy, *STEPS[2:])
    mean, spread = policy.posterior.rewards(prior_std=2.0)
    # The pairs' means are 4 and -2, so the prior's is 1. The first's squared deviations are 26.
    assert_close(mean, [13 / 4, 1, 1, -0.5])
    assert_close(spread, [math.sqrt(4 + 26 + 27 / 4) / 4, 2, 2, math.sqrt(4 + 9 / 2) / 2])


def test_a_termination_leads_to_the_end_and_a_time_limit_to_the_next_state():
    expected = np.array([[1, 3, 2], [1, 1, 1], [1, 1, 1], [2, 1, 1]]) / [[6], [3], [3], [4]]
    assert_close(dense(after(*STEPS, prior_count=3.0).task()), expected)


def test_only_states_that_have_been_seen_have_edges():
    task = after((7, 0, 1.0, 9), states=1000).task()
    assert set(task["pair"][task["chance"] > 0]) == {14, 15, 18, 19}
    assert np.flatnonzero(task["anywhere"]).tolist() == [7, 9, 1000]


def test_draws_have_the_posteriors_mean_and_spread():
    policy = after(*STEPS, prior_std=0.0)
    tasks = [policy.task(policy.rng) for _ in range(1500)]
    chances = np.array([dense(task) for task in tasks])
    assert_close(chances.sum(2), np.ones((1500, 4)))
    assert_close(chances.mean(0), dense(policy.task()), atol=0.03)
    # Beta(7/3, 5/3), and the variance that comes of four guesses in place of all states.
    variance = 7 * 5 / 12**2 / 5 + 4 * (1 / 4) ** 2 * (2 / 9) / (4 * 5)
    assert chances[:, 0, 1].var() == pytest.approx(variance, rel=0.1)
    rewards = np.array([task["reward"][0] for task in tasks])
    assert_close([rewards.mean(), rewards.std()], [13 / 4, math.sqrt(26 + 27 / 4) / 4], atol=0.1)


@pytest.mark.parametrize("mask", [[1, 1], [0, 1]])
def test_values_solve_the_mean_task_with_its_legal_actions(mask):
    masks = [1, 1], mask
    steps = [(*x[:4], dict(*x[4:], mask=masks[x[0]], mask_next=masks[x[3]])) for x in STEPS]
    policy = after(*steps, prior_count=3.0)
    chances, reward = dense(policy.task())[:, :2], np.array([13 / 4, 1, 1, -0.5])
    best = [0, 2 if mask[0] else 3]
    values = np.linalg.solve(np.eye(2) - 0.5 * chances[best], reward[best])
    assert_close(policy.actor.head.best.flatten(), reward + 0.5 * chances @ values, atol=5e-3)


def test_it_explores_by_the_draw_and_is_evaluated_by_the_mean():
    policy = make(PSRL, Discrete(1), Discrete(3))
    policy.actor.head.best.copy_(torch.tensor([3.0, 2, 1]))
    policy.actor.head.explored.copy_(torch.tensor([1.0, 2, 3]))
    assert [policy.act(0, deterministic=each)[0] for each in (True, False)] == [0, 2]
    masks = {True: [0, 1, 1], False: [1, 1, 0]}
    assert [policy.act(0, None, each, mask=masks[each])[0] for each in masks] == [1, 1]


@pytest.mark.parametrize(("actions", "states"), [(2, 6 * 4), (20, 6)])
def test_each_observation_is_one_state_with_its_mask_if_that_has_room(actions, states):
    space = Dict(a=MultiDiscrete([2, 3], start=[1, -1]), action_mask=Box(0, 1, (actions,)))
    rows = torch.cartesian_prod(*map(torch.tensor, ([1, 2], [-1, 0, 1], [0, 1], [0, 1])))
    actor = make(PSRL, space, Discrete(actions)).actor
    obs = {"a": rows[:, :2], "action_mask": rows[:, 2:].repeat(1, actions // 2).float()}
    assert actor.trunk({"obs": obs}).unique().tolist() == list(range(states))
    assert len(actor.head.best) == states


@pytest.mark.parametrize(
    ("space", "reason"),
    [
        (Box(0, 1, (1,)), "not finite in number"),
        (Box(0, np.inf, (1,), np.int64), "not finite in number"),
        (Discrete(125_001), "limit of 250,000 entries"),
        (Discrete(10**15), "limit of 250,000 entries"),
        (Box(0, 255, (210, 160, 3), np.uint8), "limit of 250,000 entries"),
    ],
)
def test_observations_that_fit_no_table_are_refused_with_the_reason(space, reason):
    with pytest.raises(UnsupportedSpaceError, match=reason):
        PSRL(Discrete(2), space)


def test_an_observation_outside_its_bounds_is_refused_before_it_is_counted():
    policy = make(PSRL, Box(0, 1, (2,), np.int64), Discrete(2))
    with pytest.raises(ValueError, match=r"observation \[2 0\], which is not in Box"):
        learn(policy, ([2, 0], 0, 1.0, [0, 0]))
    assert not policy.posterior.visits.any()


def masked(state, act, reward, following, mask, mask_next):
    return state, act, reward, following, {"mask": mask, "mask_next": mask_next}


def test_a_plan_counts_on_an_action_only_after_the_steps_that_leave_it_legal():
    # Action 0 pays 3 and must then rest for a step; action 1 pays 1.
    steps = masked(0, 0, 3.0, 0, [1, 1], [0, 1]), masked(0, 1, 1.0, 0, [0, 1], [1, 1])
    policy = after(*steps * 5, states=1, prior_count=0.01)
    # The rewards shrink to 17/6 and 7/6, and each value is one of them and half the other value.
    assert_close(policy.actor.head.best[0], [41 / 9, 31 / 9], atol=0.02)


def test_a_time_limit_with_a_blank_mask_counts_only_for_its_reward():
    policy = after(masked(0, 0, 3.0, 1, [1, 1], [0, 0]))
    assert (policy.posterior.visits.sum(), policy.posterior.counts.sum()) == (1, 0)


def test_a_mask_that_tells_more_than_the_table_holds_is_refused():
    policy = make(PSRL, Dict(at=Discrete(2), action_mask=MultiBinary(20)), Discrete(20))
    free, held = ({"at": 0, "action_mask": np.arange(20) < count} for count in (20, 1))
    learn(policy, (free, 0, 1.0, free))
    with pytest.raises(ValueError, match=r"tells something .* give it in `info`"):
        learn(policy, (free, 0, 1.0, held))


def test_masks_that_vary_past_the_limit_are_refused():
    policy, masks = make(PSRL, Discrete(1), Discrete(50_000)), ~np.eye(7, 50_000, 1, bool)
    with pytest.raises(ValueError, match="over 250,000 entries"):
        learn(policy, *(masked(0, 0, 1.0, 0, masks[n], masks[n + 1]) for n in range(6)))


class Errands(gymnasium.Env):
    """Three errands, each once. Only the mask shows which are done, and a late one pays more."""

    observation_space, action_space = Dict(action_mask=MultiBinary(3)), Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.left = np.ones(3, np.int8)
        return {"action_mask": self.left.copy()}, {}

    def step(self, action):
        self.left[action] = 0
        reward = float((3 - self.left.sum()) * [2, 3, 1][action])
        return {"action_mask": self.left.copy()}, reward, not self.left.any(), False, {}


def test_it_learns_a_task_whose_state_is_in_its_mask():
    with rlkit.train("psrl", Errands, 1500, capture=False, **QUIET) as trainer:
        masks = np.array([[1, 1, 1], [1, 1, 0], [0, 1, 0]])
        assert trainer.policy.act({"action_mask": masks})[0].tolist() == [2, 0, 1]


class River(gymnasium.Env):
    """Drifting left pays a little at once. Swimming right mostly fails, and pays at the far end."""

    observation_space, action_space = Discrete(6), Discrete(2)

    def __init__(self, unit=1.0):
        self.unit = unit

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = 0
        return 0, {}

    def step(self, action):
        reward = {(0, 0): 0.005, (5, 1): 1.0}.get((self.place, int(action)), 0.0)
        move = self.np_random.choice([-1, 0, 1], p=[0.05, 0.6, 0.35]) if action else -1
        self.place = min(max(self.place + move, 0), 5)
        return self.place, self.unit * reward, False, False, {}


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_it_finds_a_distant_large_reward_past_a_near_small_one(unit):
    with rlkit.train("psrl", partial(River, unit), 6000, horizon=100, **QUIET) as trainer:
        assert trainer.policy.act(np.arange(6))[0].tolist() == [1] * 6


def test_a_run_that_starts_from_another_keeps_its_posterior():
    source = after(*STEPS, states=6, scale_rewards=True)
    with rlkit.train("psrl", River, 0, init_from=source, **QUIET) as trainer:
        assert_close(trainer.policy.task(), source.task())
