"""rlkit, through its public API and with its default checks on."""

from typing import Any

import torch
from torch import Tensor, nn

import rlkit
from timing import workloads as w
from timing.runners import Job, buffers

PACKAGES = ("rlkit", "torch", "gymnasium", "envpool", "numba", "numpy")


def _with_own_loss(kind: str) -> type:
    """A user's subclass, with one loss replaced by another from the literature."""
    from rlkit.policy import DQN, PPO, SAC

    class PenalisedPPO(PPO):
        def actor_loss(self, ratio: Tensor, advantage: Tensor) -> Tensor:
            return advantage.abs() * (ratio - 1).square() / (2 * self.clip) - ratio * advantage

    class PseudoHuberDQN(DQN):
        def td_loss(self, error: Tensor) -> Tensor:
            return (1 + error.square()).sqrt() - 1

    class HuberSAC(SAC):
        def critic_loss(self, q: Tensor, target: Tensor) -> Tensor:
            error = (q - target).abs()
            return torch.where(error < 1, 0.5 * error.square(), error - 0.5)

    return {"ppo": PenalisedPPO, "dqn": PseudoHuberDQN, "sac": HuberSAC}[kind]


def _own_network(in_features: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Linear(in_features, 64), nn.LayerNorm(64), nn.SiLU()),
        *(nn.Linear(64, 64), nn.LayerNorm(64), nn.SiLU()),
    )


def _hyperparameters(workload: w.Workload, kind: str) -> dict[str, Any]:
    """All that bear on the work done, so that no preset or default can change it."""
    values: dict[str, Any] = {
        "lr": w.LR,
        "gamma": w.GAMMA,
        "batch_size": workload.batch_size,
        "hidden": workload.hidden,
        "activation": "tanh" if kind == "ppo" else "relu",
        "normalize_obs": False,
        "frame_stack": 1,
        "previous_action": False,
        "previous_reward": False,
        "memory": None,
    }
    if workload.lstm:
        values.update(memory="lstm", memory_size=w.LSTM_UNITS, sequence_length=w.SEQUENCE_LENGTH)
    if kind == "ppo":
        return values | {
            "rollout_steps": workload.steps,
            "epochs": workload.epochs or 1,
            "gae_lambda": w.GAE_LAMBDA,
            "clip": w.CLIP,
            "entropy_weight": w.ENTROPY_WEIGHT,
            "value_weight": w.VALUE_WEIGHT,
            "max_grad_norm": w.MAX_GRAD_NORM,
            "normalize_advantage": True,
            "normalize_returns": False,
            "recompute_advantage": False,
            "dual_clip": None,
            "value_clip": None,
            "target_kl": None,
        }
    values.update(
        buffer_size=w.BUFFER_SIZE,
        learning_starts=w.LEARNING_STARTS,
        train_every=workload.train_every,
        updates=1,
        n_step=1,
        prioritized=False,
        single_frames=False,
    )
    if kind == "dqn":
        return values | {
            "epsilon": w.EPSILON,
            "target_every": w.TARGET_EVERY,
            "double": False,
            "dueling": False,
            "layer_norm": False,
            "max_grad_norm": 10.0,
        }
    return values | {
        "tau": w.TAU,
        "temperature": 1.0,
        "tune_temperature": True,
        "target_entropy": None,
        "max_grad_norm": None,
    }


def _eager_steps(policy: Any) -> str:
    report = policy.capture_report().items()
    return "; ".join(f"{step} is {how}" for step, how in report if how.startswith("eager"))


def make_trainer(workload: w.Workload, variant: str = "", **changes: Any) -> rlkit.Trainer:
    kind = "ppo" if workload.kind == "collect" else workload.kind
    env, keywords = workload.env, _hyperparameters(workload, kind)
    if variant == "network":
        del keywords["hidden"], keywords["activation"]
        keywords["network"] = _own_network
    elif variant == "plain":
        keywords["env_kwargs"] = {"plain": True}
    if kind != "ppo":
        keywords["iteration_steps"] = workload.chunk
    if workload.vectorize == "envpool":
        env, keywords["env_kwargs"] = f"envpool:{env}", {"num_threads": 1}
    elif workload.vectorize == "tensor":
        env = f"tensor:{env}"
    elif workload.vectorize == "subprocess":
        keywords.update(vectorize="shmem", envs_per_worker=workload.num_envs // workload.cores)
    return rlkit.train(
        _with_own_loss(kind) if variant == "loss" else kind,
        env,
        steps=0,
        preset="default",
        seed=0,
        num_envs=workload.num_envs,
        progress=False,
        **{"eval_every": None, **keywords, **changes},
    )


def build(workload: w.Workload, variant: str, **changes: Any) -> Job:
    if workload.kind in buffers.KINDS:
        return buffers.build(workload, rlkit.data)
    trainer = make_trainer(workload, variant, **changes)
    policy, collector = trainer.policy, trainer.collector
    job = Job(
        advance=lambda: trainer.run(steps=trainer.env_steps + workload.chunk),
        work=lambda: trainer.env_steps,
        updates=lambda: policy.gradient_steps,
        parameters=sum(p.numel() for p in policy.parameters() if p.requires_grad),
        note=lambda: _eager_steps(policy),
        close=trainer.close,
    )
    if workload.kind != "collect":
        return job
    collected = 0

    def collect() -> None:
        nonlocal collected
        collected += collector.collect(n_step=workload.chunk).n_collected_steps
        collector.reset_buffer(keep_statistics=True)

    return job._replace(advance=collect, work=lambda: collected)
