import numpy as np
import torch

import rlkit
from rlkit.data import Batch
from rlkit.env import make_envs
from rlkit.multiagent import MultiAgentCollector, MultiAgentPolicy
from rlkit.policy import BasePolicy

SMALL = {"num_envs": 2, "hidden": (8,), "capture": False, "progress": False, "eval_every": None}
SMALL_PPO = {**SMALL, "rollout_steps": 7, "epochs": 1}


class Parity(BasePolicy):
    """Plays the parity of what it sees, and notes the size of each batch."""

    def __init__(self, action_space, observation_space):
        super().__init__(action_space, observation_space)
        self.batches = []

    def forward(self, batch, state=None):
        self.batches.append(len(batch.obs))
        return Batch(act=batch.obs[:, 0].astype(np.int64) % 2)

    def learn(self, batch):
        return {}


def collector_for(env, policies, num_envs=1, mapping=None, env_options=None, **options):
    envs = make_envs(env, num_envs, seed=0, **env_options or {})
    policy = MultiAgentPolicy(
        policies,
        observation_space=envs.single_observation_space,
        action_space=envs.single_action_space,
        policy_mapping=mapping,
        seed=0,
    )
    return MultiAgentCollector(policy, envs, policy.make_buffer(num_envs), **options)


def stream(collector, policy_id, ring):
    """(obs, act, rew, obs_next, terminated, truncated) for each stored step of one ring."""
    rows = collector.buffer[policy_id].buffers[ring][:]
    if not len(collector.buffer[policy_id].buffers[ring]):
        return []
    columns = rows.obs[:, 0], rows.act, rows.rew, rows.obs_next[:, 0]
    return list(
        zip(*(c.tolist() for c in (*columns, rows.terminated, rows.truncated)), strict=True)
    )


def small_run(env, steps=0, **keywords):
    return rlkit.train("ppo", env, steps, **{"seed": 0, **SMALL_PPO, **keywords})


def weights(policy):
    return {name: tensor.clone() for name, tensor in policy.state_dict().items()}


def same(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[n], second[n]) for n in first)


def all_weights(trainer):
    return {
        f"{policy_id}/{name}": tensor
        for policy_id in trainer.policy
        for name, tensor in weights(trainer.policy[policy_id]).items()
    }
