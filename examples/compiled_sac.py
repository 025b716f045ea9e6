"""SAC as a single script in plain PyTorch, sped up by one line: `@rlkit.compile`.

Run it with `python examples/compiled_sac.py`.
"""

import copy
from dataclasses import dataclass

import gymnasium as gym
import torch
from torch import nn
from torch.distributions import Normal
from torch.nn import functional as F

import rlkit


@dataclass
class Args:
    env_id: str = "Pendulum-v1"
    seed: int = 0
    total_steps: int = 15_000
    learning_starts: int = 1000
    batch_size: int = 128
    lr: float = 1e-3
    gamma: float = 0.99
    tau: float = 0.005
    actor_every: int = 2


def mlp(inputs, outputs):
    hidden = nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(64, outputs))


class Actor(nn.Module):
    def __init__(self, obs_size, action_size):
        super().__init__()
        self.net = mlp(obs_size, 2 * action_size)

    def forward(self, obs):
        """An action in [-1, 1], and the logarithm of its density."""
        mean, log_std = self.net(obs).chunk(2, -1)
        normal = Normal(mean, log_std.clamp(-5, 2).exp())
        sample = normal.rsample()
        action = sample.tanh()
        return action, (normal.log_prob(sample) - (1 - action**2 + 1e-6).log()).sum(-1)


class Critics(nn.Module):
    def __init__(self, obs_size, action_size):
        super().__init__()
        self.first, self.second = (mlp(obs_size + action_size, 1) for _ in range(2))

    def forward(self, obs, action):
        pair = torch.cat([obs, action], -1)
        return self.first(pair).squeeze(-1), self.second(pair).squeeze(-1)


class SAC:
    def __init__(self, obs_size, action_size, args):
        self.args, self.target_entropy = args, -action_size
        self.actor, self.critics = Actor(obs_size, action_size), Critics(obs_size, action_size)
        self.targets = copy.deepcopy(self.critics)
        self.log_alpha = torch.zeros(1, requires_grad=True)
        self.actor_optimizer = torch.optim.Adam(self.actor.parameters(), args.lr)
        self.critic_optimizer = torch.optim.Adam(self.critics.parameters(), args.lr)
        self.alpha_optimizer = torch.optim.Adam([self.log_alpha], args.lr)

    @rlkit.compile
    def update(self, step, obs, action, reward, next_obs, terminated):
        args, alpha = self.args, self.log_alpha.exp().item()
        with torch.no_grad():
            next_action, log_prob = self.actor(next_obs)
            next_value = torch.min(*self.targets(next_obs, next_action)) - alpha * log_prob
            target = reward + args.gamma * (1 - terminated) * next_value
        critic_loss = sum(F.mse_loss(value, target) for value in self.critics(obs, action))
        self.critic_optimizer.zero_grad()
        critic_loss.backward()
        self.critic_optimizer.step()

        if step % args.actor_every == 0:
            action, log_prob = self.actor(obs)
            actor_loss = (alpha * log_prob - torch.min(*self.critics(obs, action))).mean()
            self.actor_optimizer.zero_grad()
            actor_loss.backward()
            self.actor_optimizer.step()

            alpha_loss = -self.log_alpha * (log_prob.detach() + self.target_entropy).mean()
            self.alpha_optimizer.zero_grad()
            alpha_loss.backward()
            self.alpha_optimizer.step()

        for weight, copied in zip(
            self.critics.parameters(), self.targets.parameters(), strict=True
        ):
            copied.data.copy_(args.tau * weight.data + (1 - args.tau) * copied.data)
        return {"critic_loss": critic_loss.item(), "alpha": alpha}


def main(args):
    torch.manual_seed(args.seed)
    env = gym.wrappers.RecordEpisodeStatistics(gym.make(args.env_id))
    (obs_size,), (action_size,) = env.observation_space.shape, env.action_space.shape
    agent, logs = SAC(obs_size, action_size, args), {}
    shapes = [(obs_size,), (action_size,), (), (obs_size,), ()]
    replay = [torch.zeros(args.total_steps, *shape) for shape in shapes]

    obs = torch.tensor(env.reset(seed=args.seed)[0])
    for step in range(args.total_steps):
        learning = step >= args.learning_starts
        with torch.no_grad():
            action = agent.actor(obs)[0] if learning else 2 * torch.rand(action_size) - 1
        next_obs, reward, terminated, truncated, info = env.step(
            action.numpy() * env.action_space.high
        )
        transition = obs, action, reward, torch.tensor(next_obs), terminated
        for column, value in zip(replay, transition, strict=True):
            column[step] = value
        obs = torch.tensor(env.reset()[0] if terminated or truncated else next_obs)
        if learning:
            rows = torch.randint(step + 1, (args.batch_size,))
            logs = agent.update(step, *(column[rows] for column in replay))
        if terminated or truncated:
            print(f"step {step + 1}: return {info['episode']['r']:.0f}", logs)
    env.close()
    return agent.update


if __name__ == "__main__":
    print(main(Args()).report())
