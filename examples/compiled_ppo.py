"""PPO as a single script in plain PyTorch, sped up by one line: `@rlkit.compile`.

Run it with `python examples/compiled_ppo.py`.
"""

from dataclasses import dataclass

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical

import rlkit


@dataclass
class Args:
    env_id: str = "CartPole-v1"
    seed: int = 0
    total_steps: int = 100_000
    num_envs: int = 4
    rollout_steps: int = 128
    epochs: int = 4
    minibatch_size: int = 128
    lr: float = 1e-3
    gamma: float = 0.99
    gae_lambda: float = 0.95
    clip: float = 0.2
    value_weight: float = 0.5
    entropy_weight: float = 0.01
    max_grad_norm: float = 0.5


def mlp(inputs, outputs, last_gain):
    layers = [nn.Linear(inputs, 64), nn.Linear(64, 64), nn.Linear(64, outputs)]
    for layer, gain in zip(layers, (2**0.5, 2**0.5, last_gain), strict=True):
        nn.init.orthogonal_(layer.weight, gain)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])


class Agent(nn.Module):
    def __init__(self, obs_size, num_actions):
        super().__init__()
        self.actor, self.critic = mlp(obs_size, num_actions, 0.01), mlp(obs_size, 1, 1.0)

    def forward(self, obs):
        return Categorical(logits=self.actor(obs)), self.critic(obs).squeeze(-1)


def ppo_loss(agent, args, obs, action, old_log_prob, advantage, returns):
    policy, value = agent(obs)
    log_ratio = policy.log_prob(action) - old_log_prob
    ratio = log_ratio.exp()
    advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
    clipped = ratio.clamp(1 - args.clip, 1 + args.clip)
    policy_loss = -torch.min(ratio * advantage, clipped * advantage).mean()
    value_loss = 0.5 * (value - returns).pow(2).mean()
    entropy = policy.entropy().mean()
    loss = policy_loss + args.value_weight * value_loss - args.entropy_weight * entropy
    return loss, (ratio - 1 - log_ratio).mean().detach()


def make_update(agent, optimizer, args):
    @rlkit.compile
    def update(obs, action, old_log_prob, advantage, returns):
        loss, kl = ppo_loss(agent, args, obs, action, old_log_prob, advantage, returns)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm)
        optimizer.step()
        return loss.item(), kl.item()

    return update


@torch.no_grad()
def roll_out(agent, envs, obs, args):
    """The columns of one rollout, the next observation, and the returns of finished episodes."""
    steps, finished = [], []
    for _ in range(args.rollout_steps):
        policy, value = agent(obs)
        action = policy.sample()
        next_obs, reward, terminated, truncated, info = envs.step(action.numpy())
        reward = torch.tensor(reward, dtype=torch.float32)
        for env in np.flatnonzero(truncated & ~terminated):  # such an episode has a future
            reward[env] += args.gamma * agent(torch.tensor(info["final_obs"][env]))[1]
        ended = terminated | truncated
        if ended.any():
            finished += info["final_info"]["episode"]["r"][ended].tolist()
        steps.append((obs, action, policy.log_prob(action), value, reward, torch.tensor(ended)))
        obs = torch.tensor(next_obs)
    observations, action, log_prob, value, reward, ended = map(
        torch.stack, zip(*steps, strict=True)
    )
    advantage, later, next_value = torch.zeros_like(value), 0, agent(obs)[1]
    for t in reversed(range(args.rollout_steps)):
        discount = args.gamma * ~ended[t]
        error = reward[t] + discount * next_value - value[t]
        later = advantage[t] = error + discount * args.gae_lambda * later
        next_value = value[t]
    columns = observations, action, log_prob, advantage, advantage + value
    return [column.flatten(0, 1) for column in columns], obs, finished


def main(args):
    torch.manual_seed(args.seed)
    envs = gym.vector.SyncVectorEnv(
        [lambda: gym.wrappers.RecordEpisodeStatistics(gym.make(args.env_id))] * args.num_envs,
        autoreset_mode=gym.vector.AutoresetMode.SAME_STEP,
    )
    agent = Agent(envs.single_observation_space.shape[0], envs.single_action_space.n)
    optimizer = torch.optim.Adam(agent.parameters(), args.lr, eps=1e-5)
    iterations = args.total_steps // (args.num_envs * args.rollout_steps)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, iterations)
    update = make_update(agent, optimizer, args)

    obs, returns = torch.tensor(envs.reset(seed=args.seed)[0]), []
    for iteration in range(iterations):
        columns, obs, finished = roll_out(agent, envs, obs, args)
        returns += finished
        for _ in range(args.epochs):
            for rows in torch.randperm(len(columns[0])).split(args.minibatch_size):
                loss, kl = update(*(column[rows] for column in columns))
        scheduler.step()
        if iteration % 20 == 0:
            print(f"return {np.mean(returns[-20:]):.0f}, loss {loss:.3f}, KL {kl:.4f}")
    envs.close()
    return update


if __name__ == "__main__":
    print(main(Args()).report())
