"""`optimizer`, `optimizer_options`, `weight_decay` and `critic_lr`, against `torch.optim`."""

import copy

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from torch import nn

import rlkit
from rlkit.cli import main
from rlkit.nn import Adam, Optimizer, QHead
from rlkit.policy import A2C, ARS, DQN, ES, PPO, SAC, TRPO, BasePolicy, Supports, algorithms, shared
from rlkit.policy import hyperparameter as declare
from rlkit.testing import RandomEnv
from test.policy.support import TORQUE, VECTOR, make, train, weights

pytestmark = pytest.mark.filterwarnings("error::rlkit.errors.CaptureWarning")

RUN = {"seed": 0, "num_envs": 2, "hidden": (8,), "eval_every": None, "progress": False}
ROLLOUTS = {**RUN, "rollout_steps": 8, "batch_size": 8, "epochs": 1, "schedule_steps": 64}


class Lion(torch.optim.Optimizer):
    """A user's class. It has no weight decay, and counts in Python."""

    def __init__(self, params, lr, beta=0.9):
        super().__init__(params, {"lr": lr, "beta": beta})

    def step(self):
        for group in self.param_groups:
            for weight in (each for each in group["params"] if each.grad is not None):
                state = self.state[weight]
                state["count"] = state.get("count", 0) + 1
                state["mean"] = group["beta"] * state.get("mean", 0) + weight.grad
                weight.data -= group["lr"] / state["count"] * state["mean"].sign()


def env():
    return RandomEnv(VECTOR, Discrete(3))


def step_both(policy, optimizer, references, twin, steps=6):
    """The same random gradients, through `optimizer` and through `references` on `twin`."""
    generator = torch.Generator().manual_seed(0)
    for _ in range(steps):
        gradient = torch.randn(sum(optimizer.sizes.values()), generator=generator)
        parts = gradient.split(list(optimizer.sizes.values()))
        for path, part in zip(optimizer.sizes, parts, strict=True):
            twin.get_parameter(path).grad = part.view_as(twin.get_parameter(path)).clone()
        optimizer.step(gradient, policy.lr)
        for reference in references:
            reference.step()


@pytest.mark.parametrize(
    ("kind", "cls", "options", "decay"),
    [
        ("adam", torch.optim.Adam, {"eps": 1e-3, "betas": (0.5, 0.9)}, None),
        ("adam", torch.optim.Adam, {"eps": 1e-3}, 0.3),
        ("adam", torch.optim.Adam, {"eps": 1e-3, "amsgrad": True}, 0.3),
        ("adamw", torch.optim.AdamW, {"eps": 1e-3}, None),
        (torch.optim.AdamW, torch.optim.AdamW, {"eps": 1e-3}, 0.3),
        ("sgd", torch.optim.SGD, {"momentum": 0.9, "nesterov": True}, 0.3),
        ("rmsprop", torch.optim.RMSprop, {"alpha": 0.9, "centered": True}, None),
        ("RAdam", torch.optim.RAdam, {}, 0.3),
        (Lion, Lion, {"beta": 0.5}, None),
    ],
)
def test_steps_are_those_of_torch_optim(kind, cls, options, decay):
    settings = {"optimizer": kind, "optimizer_options": options, "weight_decay": decay}
    policy = make(PPO, lr=0.05, critic_lr=0.2, **settings)
    twin = copy.deepcopy(policy)
    groups = [{"params": twin.actor.parameters()}, {"params": twin.critic.parameters(), "lr": 0.2}]
    options = options | ({} if decay is None else {"weight_decay": decay})
    step_both(policy, policy.optimizer, [cls(groups, lr=0.05, **options)], twin)
    torch.testing.assert_close(weights(policy), weights(twin))


@pytest.mark.parametrize(
    ("options", "decay"),
    [({}, None), ({"adjust_lr_fn": "original", "nesterov": False, "momentum": 0.5}, 0.5)],
)
def test_muon_takes_hidden_matrices_and_adamw_the_rest(options, decay, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)  # ours is in float32
    settings = {"optimizer_options": options, "weight_decay": decay, "hidden": (8, 5)}
    policy = make(PPO, VECTOR, TORQUE, lr=0.05, optimizer="muon", **settings)
    twin, given = copy.deepcopy(policy), {} if decay is None else {"weight_decay": decay}
    named = dict(twin.named_parameters())
    hidden = [named.pop(f"{part}.body.{n}.weight") for part in ("actor", "critic") for n in (0, 2)]
    references = [
        torch.optim.Muon(hidden, 0.05, **{"adjust_lr_fn": "match_rms_adamw", **options, **given}),
        torch.optim.AdamW(named.values(), 0.05, eps=1e-5, **given),
    ]
    step_both(policy, policy.optimizer, references, twin)
    torch.testing.assert_close(weights(policy), weights(twin), atol=1e-4, rtol=0)


def test_muon_knows_hidden_layers_of_any_network():
    observations = Dict(image=Box(0, 255, (10, 10, 3), np.uint8), vector=VECTOR)
    policy = make(DQN, observations, optimizer="muon", memory="gru", noisy=True, dueling=True)
    matrices = {
        name
        for name, weight in policy.actor.named_parameters("actor")
        if weight.ndim > 1 and "head" not in name and "_std" not in name
    }
    assert set(policy.optimizer.matrices) == matrices and len(matrices) == 6
    policy = make(PPO, optimizer="muon")
    policy.critic = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2), nn.AdaptiveAvgPool1d(1))
    policy.critic.append(nn.Identity()).get_submodule("3").table = nn.Embedding(3, 3)
    policy.refresh()
    assert policy.optimizer.matrices == ("actor.body.0.weight", "critic.0.weight")


@pytest.mark.parametrize("kind", ["adam", "adamw", "muon", "sgd"])
def test_decay_spares_frozen_weights_and_the_temperature(kind):
    policy = make(SAC, optimizer=kind, weight_decay=0.5, lr=0.1)
    policy.log_factor.data.fill_(-2)
    policy.actor.head.requires_grad_(False)
    body, head = weights(policy.actor.body), weights(policy.actor.head)
    optimizer = policy.actor_optimizer
    optimizer.step(torch.zeros(sum(optimizer.sizes.values())), policy.lr)
    assert weights(policy.actor.body).norm() < body.norm()
    assert weights(policy.actor.head).equal(head) and policy.log_factor == -2


@pytest.mark.parametrize("kind", ["sgd", "adamw", type("Mine", (torch.optim.AdamW,), {})])
def test_es_decays_its_weights_once(kind):
    policy = make(ES, optimizer=kind, lr=0.1, weight_decay=0.5)
    before = weights(policy)
    policy.captured(policy.gradient_step)({"ascent": np.zeros(len(before))})
    torch.testing.assert_close(weights(policy), 0.95 * before)


@pytest.mark.parametrize(("cls", "critic"), [(PPO, "critic"), (SAC, "critics"), (TRPO, "critic")])
def test_critic_lr_moves_the_critics_alone(cls, critic):
    policy = make(cls, critic_lr=0.0)
    before = weights(policy.actor), weights(getattr(policy, critic))
    train(policy, 1)
    assert not weights(policy.actor).equal(before[0])
    assert weights(getattr(policy, critic)).equal(before[1])


@pytest.mark.parametrize(
    "cls",
    [
        cls
        for cls in algorithms().values()
        if cls.__module__.startswith("rlkit.") and "optimizer" in cls.hyperparameters
    ],
)
def test_every_algorithm_steps_its_actor_and_its_critics_as_asked(cls):
    has_critics = "critic_lr" in cls.hyperparameters
    policy = make(cls, optimizer="sgd", weight_decay=0, **{"critic_lr": 0.5} if has_critics else {})
    before = copy.deepcopy(dict(policy.named_parameters()))
    for name, part in policy.named_children():
        if isinstance(part, Optimizer) and name != "discriminator_optimizer":
            part.step(torch.ones(sum(part.sizes.values())), 0.25)
    steps = {"actor": 0 if issubclass(cls, TRPO) else 0.25, "log_factor": 0.25, "embeddings": 0.25}
    steps |= dict.fromkeys(("critic", "critics", "state_value"), 0.5)
    for name, weight in policy.named_parameters():
        step = steps.get(name.partition(".")[0], 0) * weight.requires_grad
        torch.testing.assert_close(weight, before[name] - step)


def test_critic_lr_covers_the_encoder_that_only_critics_read():
    observations = Dict(seen=VECTOR, secret=VECTOR)
    encoder = {"secret": nn.Linear(3, 2)}
    policy = make(PPO, observations, critic_only=["secret"], encoder=encoder, critic_lr=0.0)
    before = weights(encoder["secret"])
    policy.optimizer.step(torch.ones(sum(policy.optimizer.sizes.values())), 0.25)
    assert weights(policy.actor.trunk.critic_encoder).equal(before)


def test_critics_follow_the_schedule_of_lr_unless_they_have_their_own():
    def learnt(**settings):
        settings = {**ROLLOUTS, "lr": "linear:0.1,0", "capture": False, **settings}
        return weights(rlkit.train("ppo", env, 64, **settings).policy)

    assert learnt().equal(learnt(critic_lr="linear:0.1,0"))
    assert not learnt().equal(learnt(critic_lr=0.1))


@pytest.mark.parametrize(
    ("kind", "options"), [("muon", None), ("sgd", {"momentum": 0.9}), ("rmsprop", {"eps": 1e-4})]
)
def test_scheduled_steps_stay_captured_equal_eager_ones_and_resume_exactly(kind, options):
    schedules = dict.fromkeys(("lr", "critic_lr", "weight_decay"), "linear:0.02,0.01")
    settings = {"optimizer": kind, "optimizer_options": options, **ROLLOUTS, **schedules}
    trainer = rlkit.train("ppo", "CartPole-v1", 48, **settings)
    resumed, native = rlkit.load(trainer.save()), trainer.policy
    eager = rlkit.train("ppo", "CartPole-v1", 64, capture=False, **settings).policy
    (programs,) = native.captured(native.gradient_step)._programs.values()
    traces = list(programs)
    for each in (trainer, resumed):
        each.run(64)
    assert native.capture_report()["gradient_step"].startswith("native") and programs == traces
    assert weights(resumed.policy).equal(weights(native))
    torch.testing.assert_close(weights(native), weights(eager), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("kind", "options"),
    [(torch.optim.SGD, {"momentum": 0.5}), (Lion, None)],
)
def test_a_run_with_a_class_resumes_and_needs_only_the_users_own_again(kind, options):
    settings = {"optimizer": kind, "optimizer_options": options, "critic_lr": 0.01}
    trainer = rlkit.train("ppo", "CartPole-v1", 32, capture=False, **ROLLOUTS, **settings)
    saved, slots = trainer.save(), {"optimizer": Lion} if kind is Lion else {}
    if slots:
        with pytest.raises(rlkit.CheckpointError, match="Pass optimizer="):
            rlkit.load(saved)
    resumed = rlkit.load(saved, capture=False, **slots)
    for each in (trainer, resumed):
        each.run(64)
    assert weights(resumed.policy).equal(weights(trainer.policy))
    assert resumed.policy.settings() == trainer.policy.settings()


@pytest.mark.parametrize("kind", ["muon", "rmsprop"])
def test_state_survives_copies_and_replaced_parts_and_goes_with_a_reset(kind):
    def stepped(policy):
        policy.refresh()
        policy.optimizer.step(torch.ones(sum(policy.optimizer.sizes.values())), 0.1)
        return weights(policy)

    policy, loaded = make(PPO, optimizer=kind), make(PPO, optimizer=kind, seed=1)
    train(policy, 1)
    loaded.load_state_dict(policy.state_dict())
    copied, replaced, fresh = (copy.deepcopy(policy) for _ in range(3))
    replaced.critic = copy.deepcopy(policy.critic)
    expected = stepped(policy)
    assert all(stepped(each).equal(expected) for each in (loaded, copied, replaced))
    replaced.actor.body = nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 8))
    before = weights(replaced.actor.body)
    train(replaced, 1)
    assert (weights(replaced.actor.body) != before).any()
    fresh.reset_networks("actor", "critic")
    new = make(PPO, optimizer=kind)
    torch.nn.utils.vector_to_parameters(weights(fresh), new.parameters())
    assert stepped(fresh).equal(stepped(new))


def test_a_workers_gradient_steps_by_the_learners_optimiser():
    policy = make(A2C, optimizer="sgd", lr=0.5, critic_lr=0.25, batch_size=None)
    actor, critic = weights(policy.actor), weights(policy.critic)
    policy.apply_gradient(np.ones(len(actor) + len(critic)))
    torch.testing.assert_close(weights(policy), torch.cat([actor - 0.5, critic - 0.25]))


def test_init_from_leaves_the_optimiser_to_the_new_run():
    source = rlkit.train("ppo", env, 0, optimizer="sgd", optimizer_options={"momentum": 0.5}, **RUN)
    started = rlkit.train("ppo", env, 0, init_from=source, **RUN).policy
    assert type(started.optimizer) is Adam and weights(started).equal(weights(source.policy))


def test_an_algorithm_of_the_users_gets_the_options_from_its_group():
    class Fitted(BasePolicy):
        supports = Supports(actions=("Discrete",))
        includes = (shared.NETWORK, shared.LEARNING, shared.OPTIMIZER)
        optimizer = "sgd"

        def build(self):
            self.actor, _ = self.make_actor(QHead)
            self.optimizer = self.make_optimizer("actor")

    class Child(Fitted):
        pass

    policy = make(Child, weight_decay=0.5)
    before = weights(policy)
    policy.optimizer.step(torch.zeros(len(before)), 1.0)
    torch.testing.assert_close(weights(policy), before / 2)
    assert policy.settings()["optimizer"] == "sgd"


def test_a_subclass_with_an_optimiser_of_its_own_refuses_the_options():
    class Own(PPO):
        def build(self):
            super().build()
            self.optimizer = Adam(self, "actor", "critic")

    train(make(Own), 1)
    for name, value in [("optimizer", "sgd"), ("weight_decay", 0.1), ("critic_lr", 0.1)]:
        with pytest.raises(ValueError, match=f"{name} has no effect on Own"):
            make(Own, **{name: value})


def test_a_subclass_keeps_the_meaning_of_its_own_weight_decay():
    class Penalised(DQN):
        weight_decay = declare(0.5, "Of a penalty in the loss")

    ours, plain = make(Penalised), make(DQN)
    assert train(ours, 1) == train(plain, 1) and weights(ours).equal(weights(plain))


def test_an_attribute_that_a_subclass_assigns_and_reads_is_its_own():
    class Penalised(PPO):
        def __init__(self, *args, critic_lr=0.5, **kwargs):
            super().__init__(*args, **kwargs)
            self.critic_lr = critic_lr

        def build(self):
            super().build()
            self.weight_decay = 0.5

        @torch.no_grad()
        def penalty(self):
            return sum(self.critic_lr * self.weight_decay * x.sum() for x in self.parameters())

    ours, plain = make(Penalised), make(PPO)
    assert train(ours, 1) == train(plain, 1) and weights(ours).equal(weights(plain))
    assert ours.weight_decay == ours.critic_lr == 0.5
    with pytest.raises(TypeError, match="no hyperparameter 'weight_decay'"):
        make(Penalised, weight_decay=0.1)


def test_a_value_that_a_subclass_does_not_read_is_the_optimisers():
    class Assigning(DQN):
        def build(self):
            super().build()
            self.weight_decay = ByDefault.weight_decay

    class ByDefault(DQN):
        weight_decay = 0.5

    for cls in (Assigning, ByDefault):
        policy = make(cls, optimizer="sgd")
        before = weights(policy.actor)
        policy.optimizer.step(torch.zeros(len(before)), 1.0)
        torch.testing.assert_close(weights(policy.actor), before / 2)


def test_a_class_attribute_that_could_be_applied_twice_is_refused():
    with pytest.raises(TypeError, match="Penalised sets weight_decay, which the optimiser applies"):

        class Penalised(DQN):
            weight_decay = 0.5

            def td_loss(self, error):
                return error.square() + self.weight_decay * weights(self.actor).square().sum()


@pytest.mark.parametrize(
    ("cls", "settings", "message"),
    [
        (ARS, {"optimizer": "sgd"}, "ARS has no hyperparameter 'optimizer'"),
        (DQN, {"critic_lr": 0.1}, "DQN has no hyperparameter 'critic_lr'"),
        (TRPO, {"lr": 0.1, "critic_lr": 0.1}, "lr has no effect beside critic_lr"),
        (DQN, {"optimizer": "adamm"}, "Did you mean 'adam"),
        (DQN, {"optimizer": "lbfgs"}, "LBFGS does not"),
        (DQN, {"optimizer": nn.Linear}, "must be a name such as"),
        (DQN, {"optimizer": "muon", "hidden": ()}, "without hidden layers"),
        (DQN, {"optimizer_options": {"momentum": 0.9}}, "Adam, which has no option 'momentum'"),
        (DQN, {"optimizer_options": {"lr": 0.9}}, "lr is a hyperparameter of its own"),
        (DQN, {"optimizer_options": {"betas": [0.9, 1]}}, "betas must be two numbers"),
        (DQN, {"optimizer_options": 0.9}, "must be a dict"),
        (DQN, {"optimizer": "sgd", "optimizer_options": {"momentum": -1}}, "momentum"),
        (DQN, {"optimizer": Lion, "weight_decay": 0.1}, "weight_decay has no effect on Lion"),
    ],
)
def test_what_cannot_work_is_refused_by_name(cls, settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make(cls, **settings)


@pytest.mark.parametrize("cls", [PPO, SAC])
def test_the_choice_is_fixed(cls):
    with pytest.raises(AttributeError, match="optimizer is fixed"):
        make(cls).optimizer = "sgd"


def test_flags_and_preset_files_choose_too(tmp_path):
    preset = tmp_path / "mine.toml"
    preset.write_text('[default]\noptimizer = "muon"\noptimizer_options = {ns_steps = 2}\n')
    start = {"preset": preset, **RUN}
    assert rlkit.train("ppo", env, 0, **start).policy.optimizer.ns_steps == 2
    assert type(rlkit.train("ppo", env, 0, optimizer="adam", **start).policy.optimizer) is Adam
    flags = ["--optimizer", "AdamW", "--optimizer-options", '{"betas": [0.5, 0.6]}']
    flags += ["--iterations", "1", "--rollout-steps", "2", "--capture", "false"]
    main(["train", "ppo", "CartPole-v1", "--run-dir", str(tmp_path / "r"), *flags])
    assert rlkit.load_policy(tmp_path / "r").optimizer.betas == (0.5, 0.6)
