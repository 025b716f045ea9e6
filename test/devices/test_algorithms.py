"""No step of any algorithm mixes devices, or needs float64 on one."""

import pytest
import torch
from gymnasium.spaces import Dict

import rlkit
from rlkit.env import Pick
from rlkit.policy import algorithms
from rlkit.testing import RandomEnv
from rlkit.testing.policy_cases import ACTIONS, OBSERVATIONS, PADDED, AlgorithmUnderTest
from test.devices import stand_in
from test.policy.support import weights

BUILT_IN = sorted(n for n, cls in algorithms().items() if cls.__module__.startswith("rlkit."))
OBSERVED = {**OBSERVATIONS, "padded": Dict(PADDED)}
TAKEN = {**ACTIONS, "picks": Dict({key: Pick(key, 64) for key in ("set", "graph")})}


def trained(name, device, observations=None, actions=None, **settings):
    subject = AlgorithmUnderTest(name, {"device": device, **settings})
    spaces = OBSERVED[observations or subject.plain], TAKEN[actions or subject.actions[0]]
    wanted = {"epochs": 1, "line_search": 2, "cg_steps": 2, "actor_every": 2, "target_every": 2}
    wanted |= {"learning_starts": 8, "discriminator_steps": 1, "capture": False}
    trainer = subject.start(lambda: RandomEnv(*spaces, length=4), **wanted)
    trainer.run(iterations=1)
    assert trainer.policy.gradient_steps and trainer.policy.device.type == device
    return trainer


def check_learns_as_on_the_cpu(name, device, *spaces, **settings):
    ours, expected = (trained(name, each, *spaces, **settings).policy for each in (device, "cpu"))
    # Adam turns the rounding of a gradient that is nearly zero into a step.
    assert (weights(ours).cpu() - weights(expected)).norm() <= 0.01 * weights(expected).norm()


def test_the_stand_in_refuses_what_a_gpu_does():
    with stand_in.Operations(has_float64=False):
        x = torch.ones(2).to("meta")
        assert (x * torch.tensor(2.0)).tolist() == [2, 2]
        for wrong in (lambda: x + torch.ones(2), lambda: x.clamp(torch.tensor(0.0)), x.double):
            with pytest.raises((RuntimeError, TypeError), match="the device"):
                wrong()


@pytest.mark.parametrize("name", BUILT_IN)
def test_an_algorithm_learns_as_on_the_cpu(name, device):
    check_learns_as_on_the_cpu(name, device)


@pytest.mark.parametrize(
    ("name", "spaces", "settings"),
    [
        ("ppo", ("nested", "dict"), {"memory": "lstm", "curiosity": "icm", "optimizer": "muon"}),
        ("ppo", ("scalar", "scalar_box"), {"previous_action": True, "previous_reward": True}),
        ("ppo", ("vector", "box"), {"memory": "transformer", "memory_window": 2}),
        ("dqn", ("dict", "multi_discrete"), {"noisy": True, "prioritized": True, "memory": "gru"}),
        ("sac", ("dict", "box"), {"critic_subset": 1, "curiosity": "rnd", "frame_stack": 2}),
        ("sac", ("dict", "box"), {"critic_only": ["task"], "optimizer": "rmsprop"}),
        ("td3", ("integers", "box"), {"ou_noise": True, "critic_lr": 0.01, "weight_decay": 0.1}),
        ("ppo", ("padded", "picks"), {}),
        ("cql", ("vector", "box"), {}),
        ("gail", ("vector", "box"), {}),
    ],
)
def test_spaces_and_options_learn_as_on_the_cpu(name, spaces, settings, device):
    check_learns_as_on_the_cpu(name, device, *spaces, **settings)


@pytest.mark.parametrize("name", ["Pendulum-v1", "KeyDoor-v0"])
def test_a_tensor_env_steps_as_on_the_cpu(name, device):
    settings = {"num_envs": 2, "rollout_steps": 4, "epochs": 1, "hidden": (8,), "batch_size": 8}
    settings |= {"seed": 0, "capture": False, "progress": False, "eval_every": None}
    ours, expected = (
        weights(rlkit.train("ppo", f"tensor:{name}", 8, device=each, **settings).policy).cpu()
        for each in (device, "cpu")
    )
    assert (ours - expected).norm() <= 0.01 * expected.norm()


def test_a_run_moves_between_devices_with_all_its_state(device):
    settings = {"optimizer": "sgd", "optimizer_options": {"momentum": 0.9}}
    moved, kept = (trained("ppo", device, "vector", "box", **settings) for _ in range(2))
    moved.policy.device = "cpu"
    assert {each.device.type for each in moved.policy.buffers()} == {"cpu"}
    moved.restore(moved.save())
    moved.policy.device = device
    for each in (moved, kept):
        each.run(iterations=2)
    assert weights(moved.policy).equal(weights(kept.policy))


def test_noise_that_is_drawn_on_the_device_follows_the_seed(device):
    def learnt(global_seed):
        torch.get_device_module(device).manual_seed(global_seed)
        return weights(trained("sac", device, "vector", "box", critic_dropout=0.5).policy)

    assert learnt(1).equal(learnt(2))
