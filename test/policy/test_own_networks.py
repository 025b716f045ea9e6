"""A user's modules: frozen parts, weights from another policy, and PyTorch's distributions."""

import copy

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from torch import distributions as td
from torch import nn

import rlkit
from rlkit.data import Batch, PrioritizedReplayBuffer
from rlkit.errors import UnsupportedSpaceError
from rlkit.nn import Adam
from rlkit.policy import BC, C51, DQN, PPO, QRDQN, SAC, TRPO, BasePolicy, shared
from rlkit.testing import RandomEnv
from test.policy.support import TORQUE, VECTOR, collector_for, filled, make, train, weights

OBS = np.linspace(-1, 1, 12, dtype=np.float32).reshape(4, 3)


def backbone(size=3):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(size, 3), nn.BatchNorm1d(3), nn.Dropout(0.5))


def watch_modes(module):
    modes = set()
    for layer in module.modules():
        layer.register_forward_pre_hook(lambda layer, _: modes.add(layer.training))
    return modes


def is_unchanged(module, size=3):
    return all(map(torch.equal, module.state_dict().values(), backbone(size).state_dict().values()))


@pytest.mark.parametrize("cls", [PPO, DQN, SAC])
def test_a_frozen_part_stays_as_it_was_given_and_the_rest_trains(cls):
    frozen, free = backbone().requires_grad_(False).eval(), backbone()
    modes = watch_modes(frozen)
    policy = make(cls, encoder=nn.Sequential(frozen, free))
    train(policy)
    train(copy.deepcopy(policy).eval().train())
    train(policy.eval().train())
    assert modes == {False} and is_unchanged(frozen)
    assert free[1].running_mean.any()
    if cls is DQN:
        policy.target.follow(0.5)
        assert is_unchanged(policy.target.module.trunk.encoder.whole[0])


def test_single_layers_stay_in_evaluation_mode_until_the_user_thaws_them():
    encoder = backbone()
    encoder[1].eval(), encoder[2].eval()
    policy = make(DQN, encoder=encoder)
    train(policy)
    assert not encoder[1].running_mean.any() and not encoder[2].training
    encoder.train()
    train(policy)
    assert encoder[1].running_mean.any()


def test_a_network_that_was_merely_left_in_evaluation_mode_trains():
    train(make(DQN, encoder=(encoder := backbone().eval())))
    assert encoder[1].running_mean.any()


def test_a_part_can_be_frozen_and_thawed_while_the_policy_is_in_evaluation_mode():
    policy = make(DQN, encoder=(encoder := backbone())).eval()
    encoder.requires_grad_(False).eval()
    train(policy.eval().train())
    assert is_unchanged(encoder)
    policy.eval()
    encoder.requires_grad_(True).train()
    assert policy.train().training and encoder[1].training


def test_fixed_weights_alone_do_not_freeze_a_part_that_passes_through_evaluation_mode():
    policy = make(DQN, encoder=(encoder := backbone().requires_grad_(False)))
    policy.eval().eval().train()
    assert encoder[1].training


def test_critics_keep_the_frozen_part_of_a_network_that_they_copy():
    network = nn.Sequential(backbone().requires_grad_(False).eval(), nn.Linear(3, 3))
    train(policy := make(PPO, network=network))
    assert is_unchanged(policy.critic.body[0])


def test_a_frozen_encoder_stays_frozen_when_captured_and_after_a_resume():
    settings = {"rollout_steps": 16, "num_envs": 1, "epochs": 4, "hidden": (4,), "progress": False}
    encoder = backbone(4).requires_grad_(False).eval()
    trainer = rlkit.train("ppo", "CartPole-v1", 16, encoder=encoder, schedule_steps=32, **settings)
    trainer.policy.eval()
    rlkit.load(trainer.save(), encoder=(again := backbone(4).requires_grad_(False))).run(32)
    assert is_unchanged(encoder, 4) and is_unchanged(again, 4)


def layers(activation):
    return {"network": lambda size: nn.Sequential(nn.Linear(size, 8), *activation)}


@pytest.mark.parametrize(
    ("source", "receiver", "setting"),
    [
        ((BC, {}), (PPO, {}), r"body.1.layer = ReLU\(\), but here it is Tanh"),
        ((BC, {}), (PPO, layers([nn.Tanh()])), "ReLU"),
        ((PPO, layers([nn.ELU(1.0)])), (PPO, layers([nn.ELU(0.5)])), "alpha"),
        ((PPO, layers([nn.ELU()])), (PPO, layers([])), "ends_with_weights"),
        ((PPO, {"action_space": TORQUE}), (PPO, {"action_space": Box(-2, 5, (2,))}), "high"),
        ((PPO, {}), (PPO, {"action_space": Discrete(3, start=1)}), "start"),
        ((PPO, {"normalize_obs": True}), (PPO, {}), "normalizes"),
        ((PPO, {}), (PPO, {"observation_space": Box(0, 9, (3,), np.uint8)}), "kind"),
        ((QRDQN, {"num_quantiles": 5}), (C51, {"num_atoms": 5}), "quantiles"),
    ],
)
def test_weights_that_would_compute_something_else_are_refused(source, receiver, setting):
    source, receiver = (make(cls, **settings) for cls, settings in (source, receiver))
    before = weights(receiver)
    state = {key: value + 1 for key, value in source.state_dict().items()}
    with pytest.raises(RuntimeError, match=setting):
        receiver.load_state_dict(state, strict=False)
    with pytest.raises(RuntimeError, match=setting):
        receiver.actor.load_state_dict(source.actor.state_dict())
    assert torch.equal(weights(receiver), before)


@pytest.mark.parametrize("names_settings", [True, False])
def test_an_actor_with_the_same_settings_loads_and_acts_the_same(names_settings):
    source = make(BC, action_space=TORQUE, seed=1)
    receiver = make(PPO, action_space=Box(-2, 2, (2,), np.float64), activation="relu")
    state = source.actor.state_dict()
    receiver.actor.load_state_dict(
        {key: value for key, value in state.items() if names_settings or "setting:" not in key}
    )
    np.testing.assert_allclose(receiver.act(OBS)[0], source.act(OBS)[0], rtol=1e-6)


def test_hidden_layers_alone_check_their_activation():
    with pytest.raises(RuntimeError, match="ReLU"):
        make(PPO).actor.body.load_state_dict(make(BC).actor.body.state_dict())


def test_hidden_layers_alone_load_into_plain_layers_and_back():
    body, plain = (
        make(PPO, hidden=(5,)).actor.body,
        nn.Sequential(nn.Linear(3, 5), nn.Tanh()),
    )
    plain.load_state_dict(body.state_dict())
    assert torch.equal(plain(torch.ones(3)), body(torch.ones(3)))
    body.load_state_dict(plain.state_dict())


def test_state_dicts_can_be_averaged_and_need_no_data():
    one, other = (make(SAC, action_space=TORQUE, seed=seed).actor for seed in (0, 1))
    expected, theirs = (weights(one) + weights(other)) / 2, other.state_dict()
    one.load_state_dict({key: (value + theirs[key]) / 2 for key, value in one.state_dict().items()})
    assert torch.equal(weights(one), expected)
    assert other.to("meta").state_dict().keys() <= theirs.keys()


class Head(nn.Module):
    def __init__(self, in_features, actions, make):
        super().__init__()
        self.output, self.make = nn.Linear(in_features, 4), make

    def forward(self, features, mask=None):
        return self.make(self.output(features))


def normal(y):
    return td.Normal(y[:, :2], y[:, 2:].exp())


def squashed(y):
    return td.TransformedDistribution(normal(y), td.TanhTransform(cache_size=1))


def mixture(y):
    parts = td.Independent(td.Normal(y.unflatten(1, (2, 2)), 1.0), 1)
    return td.MixtureSameFamily(td.Categorical(torch.tensor([0.3, 0.7]).expand(len(y), 2)), parts)


@pytest.mark.parametrize(
    ("cls", "space", "head", "best"),
    [
        (PPO, Discrete(4), lambda y: td.Categorical(logits=y), lambda y: y.argmax(1)),
        (PPO, MultiBinary(4), lambda y: td.Bernoulli(logits=y), lambda y: y > 0),
        (PPO, TORQUE, normal, lambda y: (2 * y[:, :2]).clamp(-2, 2)),
        (PPO, TORQUE, mixture, lambda y: (2 * y[:, 2:]).clamp(-2, 2)),
        (
            TRPO,
            TORQUE,
            lambda y: td.Independent(normal(y), 1),
            lambda y: (2 * y[:, :2]).clamp(-2, 2),
        ),
        (SAC, TORQUE, squashed, lambda y: 2 * y[:, :2].tanh()),
    ],
)
def test_a_head_may_return_a_torch_distribution(cls, space, head, best):
    policy = make(cls, action_space=space)
    policy.actor.head = Head(8, None, head)
    before = weights(policy.actor.head)
    train(policy)
    assert not torch.equal(weights(policy.actor.head), before)
    output = policy.actor.head.output(policy.actor.body(torch.tensor(OBS))).detach()
    act, _, details = policy.act(OBS, details=True)
    np.testing.assert_allclose(act, best(output), atol=1e-6)
    assert details.log_prob.shape == (4,)


class Reinforce(BasePolicy):
    on_policy = True
    supports = rlkit.policy.Supports(values=False)
    includes = (shared.NETWORK, shared.LEARNING, shared.ROLLOUT)

    def build(self):
        self.actor, _ = self.make_actor(Head, make=lambda y: td.Categorical(logits=y))
        self.optimizer = Adam(self, "actor")

    def step(self, batch):
        distribution = self.actor(batch)
        loss = -(distribution.log_prob(batch.act) * batch.rew).mean()
        self.optimizer.minimize(loss, self.lr)
        return {"loss": loss, "forbidden": (distribution.probs * ~batch.mask).sum()}

    def learn(self, batch):
        return self.captured(self.step)({key: batch[key] for key in ("obs", "act", "rew", "mask")})


class Odd(RandomEnv):
    def reset(self, **options):
        return super().reset(**options)[0], {"action_mask": np.array([0, 1, 0, 1])}

    def step(self, action):
        assert action in (1, 3)
        return *super().step(action)[:4], {"action_mask": np.array([0, 1, 0, 1])}


@pytest.mark.filterwarnings("ignore::rlkit.errors.CaptureWarning")
def test_an_algorithm_of_the_users_gets_its_torch_distribution_under_the_mask():
    trainer = rlkit.train(
        Reinforce, lambda: Odd(VECTOR, Discrete(4)), 32, rollout_steps=8, num_envs=2, progress=False
    )
    assert trainer.result["losses"]["forbidden"] == 0
    assert len(trainer.evaluate(episodes=2).returns) == 2


def test_a_nested_action_takes_a_dict_of_torch_distributions():
    policy = make(PPO, action_space=Dict(gear=Discrete(2), push=Box(-1, 1, (2,))))
    policy.actor.head = Head(
        8, None, lambda y: {"gear": td.Categorical(logits=y[:, :2]), "push": td.Normal(y[:, 2:], 1)}
    )
    train(policy)
    assert policy.act(OBS, mask=[[0, 1]] * 4)[0]["gear"].tolist() == [1] * 4


def test_a_torch_distribution_of_the_wrong_shape_is_named():
    policy = make(PPO, action_space=Box(-1, 1, (3,)))
    policy.actor.head = Head(8, None, normal)
    with pytest.raises(ValueError, match=r"Normal samples \(1, 2\)"):
        policy.act(OBS[0])


class Orders(BasePolicy):
    def forward(self, batch, state=None):
        return Batch(act=batch.obs[:, :1] * 10_000)


def test_a_scripted_policy_is_clipped_to_the_bounds_of_its_space_only():
    policy = Orders(Box(0, 10_000, (1,)), VECTOR)
    obs = np.array([[0.5, 0, 0], [2, 0, 0], [-1, 0, 0]])
    assert policy.act(obs)[0].tolist() == [[5000], [10_000], [0]]
    assert Orders(Box(0, 9, (3,))).map_action(np.array([5.0, 11.0])).tolist() == [5, 9]
    assert Orders(Box(0, 8, (1,)), action_scaling=True).map_action(np.array([0.5, 3])).tolist() == [
        6,
        8,
    ]


def test_the_error_for_infinite_bounds_names_the_wrapper_that_declares_them():
    def env():
        return gymnasium.wrappers.ClipAction(gymnasium.make("Pendulum-v1"))

    with pytest.raises(UnsupportedSpaceError, match=r"ClipAction.*leave it out"):
        rlkit.train("sac", env, 0)


def test_post_process_fn_follows_each_learn_and_takes_errors_from_weight():
    calls = []

    class Ported(BasePolicy):
        batch_size, updates, prioritized, priority_alpha, priority_beta = 4, 2, True, 1.0, 0.4

        def forward(self, batch, state=None):
            return Batch(act=np.zeros(len(batch.obs), int))

        def learn(self, batch):
            calls.append("learn")
            batch.weight = torch.full((4,), 7.0)

        def post_process_fn(self, batch, buffer, indices):
            super().post_process_fn(batch, buffer, indices)
            calls.append(buffer.weight[indices].round(3).tolist())

    policy = Ported(Discrete(2), VECTOR, seed=0)
    policy.update(filled(policy))
    assert calls == ["learn", [7] * 4] * 2


def test_importance_weights_do_not_become_priorities():
    class Fixed(DQN):
        def learn(self, batch):
            return {"priority": np.full(8, 3.0)}

    policy = make(Fixed, prioritized=True, priority_alpha=1.0)
    collector = collector_for(policy)
    collector.collect(n_step=2)
    policy.update(collector.buffer)
    assert collector.buffer.weight[collector.buffer.sample_indices(0)] == pytest.approx([3, 3])


@pytest.mark.parametrize(
    ("change", "metrics", "expected"),
    [
        (Batch.to_torch, {}, 2),
        (Batch.to_torch, {"priority": np.full(4, 3.0)}, 3),
        (lambda batch: batch.update(weight=batch.weight / 2), {"priority": np.full(4, 3.0)}, 3),
        (lambda batch: batch.weight.fill(5), {}, 5),
    ],
)
def test_only_errors_become_priorities_whatever_learn_does_to_the_batch(change, metrics, expected):
    class Own(BasePolicy):
        batch_size = 4

        def learn(self, batch):
            change(batch)
            return dict(metrics)

    buffer = PrioritizedReplayBuffer(1, alpha=1.0, beta=1.0)
    buffer.add(Batch(obs=0.0, act=0, rew=0.0, terminated=False, truncated=False))
    buffer.update_weight([0], [2.0])
    Own(Discrete(2)).update(buffer)
    assert buffer.weight[[0]] == pytest.approx([expected])


class Jittery(PPO):
    def exploration_noise(self, act, batch):
        return np.where(np.random.random(len(act)) < 0.5, 0, act)


def test_workers_keep_an_encoder_frozen_and_resume_the_global_generators_exactly():
    def frozen():
        return backbone(4).requires_grad_(False).eval()

    settings = {"rollout_steps": 8, "num_envs": 2, "epochs": 1, "hidden": (4,), "capture": False}
    settings |= {"num_workers": 1, "seed": 0, "schedule_steps": 64, "progress": False}
    with rlkit.train(Jittery, "CartPole-v1", 16, encoder=frozen(), **settings) as unbroken:
        saved = unbroken.save()
        unbroken.run(48)
    with rlkit.load(saved, algorithm=Jittery, encoder=(encoder := frozen())) as resumed:
        resumed.run(48)
    assert torch.equal(weights(resumed.policy), weights(unbroken.policy))
    assert is_unchanged(encoder, 4)
