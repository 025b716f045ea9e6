"""Tianshou: fused Adam, and a bare loop of collect and update in place of its trainer."""

from functools import partial
from typing import Any

import gymnasium
import numpy as np
import torch
from tianshou import data
from tianshou.algorithm import DQN, PPO, SAC
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.algorithm.modelfree.reinforce import ProbabilisticActorPolicy
from tianshou.algorithm.modelfree.sac import AutoAlpha, SACPolicy
from tianshou.algorithm.optim import TorchOptimizerFactory
from tianshou.env import DummyVectorEnv, SubprocVectorEnv
from tianshou.utils.net.common import ModuleWithVectorOutput, Net
from tianshou.utils.net.continuous import ContinuousActorProbabilistic, ContinuousCritic
from tianshou.utils.net.discrete import DiscreteActor, DiscreteCritic
from tianshou.utils.torch_utils import policy_within_training_step
from torch import nn
from torch.distributions import Categorical, Independent, Normal

from timing import workloads as w
from timing.runners import Job, adam_steps, buffers, count_weights, make_pool

PACKAGES = ("tianshou", "torch", "gymnasium", "envpool", "numba", "numpy")


class FusedAdam(TorchOptimizerFactory):
    """Keeps the optimisers that it makes, for counting."""

    def __init__(self) -> None:
        super().__init__(torch.optim.Adam, lr=w.LR, fused=True)
        self.made: list[torch.optim.Optimizer] = []

    def _create_optimizer_for_params(self, params: Any) -> torch.optim.Optimizer:
        self.made.append(super()._create_optimizer_for_params(params))
        return self.made[-1]


class NatureCNN(ModuleWithVectorOutput):
    def __init__(self) -> None:
        super().__init__(512)
        self.layers = nn.Sequential(
            *(nn.Conv2d(4, 32, 8, 4), nn.ReLU()),
            *(nn.Conv2d(32, 64, 4, 2), nn.ReLU()),
            *(nn.Conv2d(64, 64, 3, 1), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(3136, 512), nn.ReLU()),
        )

    def forward(self, obs: Any, state: Any = None, info: Any = None) -> tuple[torch.Tensor, Any]:
        return self.layers(torch.as_tensor(obs) / 255), state


def _ppo(workload: w.Workload, observations: Any, actions: Any, adam: FusedAdam) -> PPO:
    if workload.images:
        actor_body = critic_body = NatureCNN()
    else:
        actor_body, critic_body = (
            Net(state_shape=observations.shape, hidden_sizes=workload.hidden, activation=nn.Tanh)
            for _ in range(2)
        )
    if isinstance(actions, gymnasium.spaces.Discrete):
        policy = ProbabilisticActorPolicy(
            actor=DiscreteActor(
                preprocess_net=actor_body, action_shape=int(actions.n), softmax_output=False
            ),
            dist_fn=lambda logits: Categorical(logits=logits),
            action_space=actions,
            action_scaling=False,
        )
    else:
        policy = ProbabilisticActorPolicy(
            actor=ContinuousActorProbabilistic(
                preprocess_net=actor_body, action_shape=actions.shape, unbounded=True
            ),
            dist_fn=lambda moments: Independent(Normal(*moments), 1),
            action_space=actions,
            action_scaling=False,
        )
    return PPO(
        policy=policy,
        critic=DiscreteCritic(preprocess_net=critic_body),
        optim=adam,
        eps_clip=w.CLIP,
        vf_coef=w.VALUE_WEIGHT,
        ent_coef=w.ENTROPY_WEIGHT,
        max_grad_norm=w.MAX_GRAD_NORM,
        gae_lambda=w.GAE_LAMBDA,
        gamma=w.GAMMA,
        max_batchsize=workload.batch_size if workload.images else workload.chunk,
    )


def _dqn(workload: w.Workload, observations: Any, actions: Any, adam: FusedAdam) -> DQN:
    model = Net(
        state_shape=observations.shape, action_shape=int(actions.n), hidden_sizes=workload.hidden
    )
    return DQN(
        policy=DiscreteQLearningPolicy(model=model, action_space=actions, eps_training=w.EPSILON),
        optim=adam,
        gamma=w.GAMMA,
        target_update_freq=w.TARGET_EVERY,
        is_double=False,
        huber_loss_delta=1.0,
    )


def _sac(workload: w.Workload, observations: Any, actions: Any, adam: FusedAdam) -> SAC:
    body = partial(Net, state_shape=observations.shape, hidden_sizes=workload.hidden)
    actor = ContinuousActorProbabilistic(
        preprocess_net=body(), action_shape=actions.shape, unbounded=True, conditioned_sigma=True
    )
    first, second = (
        ContinuousCritic(preprocess_net=body(action_shape=actions.shape, concat=True))
        for _ in range(2)
    )
    return SAC(
        policy=SACPolicy(actor=actor, action_space=actions),
        policy_optim=adam,
        critic=first,
        critic_optim=adam,
        critic2=second,
        critic2_optim=adam,
        tau=w.TAU,
        gamma=w.GAMMA,
        alpha=AutoAlpha(-float(np.prod(actions.shape)), 0.0, adam),
    )


def build(workload: w.Workload, variant: str) -> Job:
    if workload.kind in buffers.KINDS:
        return buffers.build(workload, data)
    torch.manual_seed(0)
    if workload.vectorize == "envpool":
        envs = make_pool(workload.env, workload.num_envs)
        spaces = envs.observation_space, envs.action_space
    else:
        vectorizer = SubprocVectorEnv if workload.vectorize == "subprocess" else DummyVectorEnv
        envs = vectorizer([partial(gymnasium.make, workload.env)] * workload.num_envs)
        envs.seed(0)
        spaces = envs.observation_space[0], envs.action_space[0]
    adam = FusedAdam()
    on_policy = workload.kind in ("ppo", "collect")
    algorithm = {"dqn": _dqn, "sac": _sac}.get(workload.kind, _ppo)(workload, *spaces, adam)
    buffer = data.VectorReplayBuffer(workload.chunk if on_policy else w.BUFFER_SIZE, len(envs))
    collector = data.Collector(algorithm, envs, buffer, exploration_noise=True)
    collector.reset()
    if not on_policy:
        collector.collect(n_step=w.LEARNING_STARTS, random=True)

    def advance() -> None:
        with policy_within_training_step(algorithm.policy):
            if on_policy:
                collector.collect(n_step=workload.chunk)
                if workload.kind == "ppo":
                    algorithm.update(buffer, workload.batch_size, workload.epochs)
                collector.reset_buffer(keep_statistics=True)
                return
            for _ in range(workload.chunk // workload.train_every):
                collector.collect(n_step=workload.train_every)
                algorithm.update(buffer, workload.batch_size)

    return Job(
        advance,
        work=lambda: collector.collect_step,
        updates=lambda: min(map(adam_steps, adam.made)),
        parameters=count_weights(*adam.made),
        close=envs.close,
    )
