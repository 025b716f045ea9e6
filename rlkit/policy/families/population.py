"""Search in weight space: mirrored noise from seeds, a population that acts at once, its scores.

A *member* is one integer. `+seed` adds the noise of that seed to the actor's weights, and `-seed`
subtracts it. Members and their returns are thus all that another process has to exchange.
"""

from types import MethodType
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from rlkit.data import Batch, CollectStats
from rlkit.data.acting import Decision, Previous
from rlkit.data.sampling.views import scalar_rewards
from rlkit.errors import NonFiniteError
from rlkit.nn import PolicyHead
from rlkit.nn.reward_scale import summarize
from rlkit.policy.learner import Learner
from rlkit.policy.protocol import Learning
from rlkit.spaces import ActionCodec, Columns, round_up, take, tree_map
from rlkit.spaces.masks import COUNTED

__all__ = ["Population", "greedy_head", "searched", "weighted_noise"]


def greedy_head(in_features: int, actions: ActionCodec, gain: float) -> PolicyHead:
    """Members take its most likely action, so a Box's spread is no weight to search over."""
    head = PolicyHead(in_features, actions, gain=gain)
    for name, parameter in head.named_parameters():
        parameter.requires_grad_(not name.endswith("log_std"))
    return head


def searched(actor: nn.Module) -> dict[str, Tensor]:
    """The weights that noise covers, in its order: all but the frozen ones."""
    return {name: weight for name, weight in actor.named_parameters() if weight.requires_grad}


def noise(member: int, size: int) -> np.ndarray:
    draw = np.random.default_rng(abs(member)).standard_normal(size, np.float32)
    return draw if member > 0 else -draw


def weighted_noise(actor: nn.Module, seeds: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The sum of each seed's noise times its weight, without holding all the noise at once."""
    total = np.zeros(sum(weight.numel() for weight in searched(actor).values()))
    for seed, weight in zip(seeds.tolist(), weights.tolist(), strict=True):
        if weight:
            total += weight * noise(seed, len(total))
    return total


class Scores:
    """Takes a buffer's place in a collector, and keeps only each member's sum of rewards."""

    def __init__(self, num_envs: int) -> None:
        self.buffer_num = self.maxsize = num_envs
        self.reset()

    def reset(self, keep_statistics: bool = False) -> None:
        self.finished: dict[int, list[float]] = {}
        self.members = np.zeros(self.buffer_num, np.int64)
        """Who is playing in each env; 0 is nobody."""
        self.sums = np.zeros(self.buffer_num)

    def write(self, rows: dict[str, Columns], ids: np.ndarray) -> None:
        if "member" not in rows.get("policy", ()):
            raise ValueError(
                "No member of a population took these actions, so there is nobody to credit. "
                "Collect with the policy in training mode, and not at random."
            )
        members = rows["policy"]["member"]
        if (replaced := self.members[ids] != members).any():
            played = ids[replaced & (self.members[ids] != 0)]
            self.add(self.members[played], self.sums[played])
            self.members[ids], self.sums[ids[replaced]] = members, 0
        self.sums[ids] += scalar_rewards(rows["rew"])

    def cut(self, ids: np.ndarray) -> None:
        """A member keeps what it earned in an episode that was broken off."""

    def add(self, members: ArrayLike, returns: ArrayLike) -> None:
        """Enter returns that were earned elsewhere."""
        members, returns = np.asarray(members), np.asarray(returns, float)
        if members.ndim != 1 or members.shape != returns.shape:
            raise ValueError(
                f"Give one return per member, not {returns.shape} for {members.shape}."
            )
        if len(members) and (members.dtype.kind not in "iu" or not members.all()):
            raise ValueError("A member is a nonzero integer from policy.population.members.")
        if not np.isfinite(returns).all():
            member = members[~np.isfinite(returns)][0]
            raise NonFiniteError(f"Member {member} has no finite return.")
        for member, value in zip(members.tolist(), returns.tolist(), strict=True):
            self.finished.setdefault(member, []).append(value)

    def returns(self) -> dict[int, float]:
        """By member; the mean, for one that played in several envs."""
        earned = {member: list(values) for member, values in self.finished.items()}
        for env in np.flatnonzero(self.members):
            earned.setdefault(int(self.members[env]), []).append(float(self.sums[env]))
        return {member: sum(values) / len(values) for member, values in earned.items()}

    def __len__(self) -> int:
        return len(self.returns())


class Population:
    """The `members` of the present generation. Env `i` is played by `playing[i % len(playing)]`."""

    _unsaved: ClassVar[tuple[str, ...]] = ("_noise",)
    _noise: np.ndarray | None = None
    rewards: tuple[float, float] = (0, 0)
    """The summary of those that members have read as inputs, since the last generation."""

    def __init__(self, size: int, rng: np.random.Generator) -> None:
        if size % 2:
            raise ValueError(f"population_size must be even, for mirrored pairs, not {size}.")
        self.size = size
        self.renew(rng)

    def renew(self, rng: np.random.Generator) -> None:
        seeds = rng.integers(1, 2**63, self.size // 2)
        self.members = np.stack([seeds, -seeds], axis=1).ravel()
        self.seat(self.members)

    def seat(self, members: np.ndarray) -> None:
        self.playing, self._noise = np.array(members, np.int64), None

    def add_rewards(self, summary: tuple[float, float]) -> None:
        self.rewards = self.rewards[0] + summary[0], self.rewards[1] + summary[1]

    def take_rewards(self) -> tuple[float, float]:
        """`rewards`, which it then forgets."""
        rewards, self.rewards = self.rewards, (0, 0)
        return rewards

    def _after_load(self) -> None:
        self._noise = None

    def decide(
        self,
        policy: Learning,
        obs: Columns,
        info: Columns,
        mask: np.ndarray | None,
        state: Any,
        previous: Previous,
        exploration_noise: bool,
    ) -> Decision:
        """Act in each env with the weights of its member, all in one forward pass."""
        if not policy.acts_natively(exploration_noise):
            raise TypeError(
                f"{type(policy).__name__}'s members act through its Actor alone, so they would "
                "skip your forward, map_action, exploration_noise or hook. Wrap the env instead."
            )
        if "env_id" not in info:
            raise ValueError("Members are seated by info['env_id']. Keep it in preprocess_fn.")
        size = sum(weight.numel() for weight in searched(policy.actor).values())
        if self._noise is None or self._noise.shape[1] != size:
            self._noise = np.stack([noise(member, size) for member in self.playing.tolist()])
        if mask is not None and COUNTED not in info:
            policy.actor.note_masks(mask.shape[1])
        view, rows = policy.acting.view(obs, mask, state, previous)
        if "reward_scale" in policy.actor.trunk._modules:
            self.add_rewards(summarize(np.ravel(view["prev_rew"])))
        seats = info["env_id"] % len(self.playing)
        # Envs drop out as their episodes end. Each batch size is traced, so there are only a few.
        index = np.arange(max(rows, min(round_up(rows, base=8), len(self.playing)))) % rows
        step = policy.captured(MethodType(act_as_members, policy), training=False)
        inputs = {"view": take(view, index), "noise": self._noise[seats[index]]}
        outputs = take(step(inputs), slice(rows))
        env_act = policy.map_action(outputs["act"]) if policy.acting.casts else outputs["env_act"]
        columns = {"policy": {"member": self.playing[seats]}}
        return Decision(outputs["act"], env_act, outputs.get("state"), columns)


class PopulationLearner(Learner):
    """`learn` gets `seeds` and `returns`, `[pair, (plus, minus)]`. Then comes a new generation."""

    def update(self, scores: object) -> dict[str, float]:
        policy, population = self._policy, self._policy.population
        if not isinstance(scores, Scores):
            raise TypeError(
                f"{type(policy).__name__} learns from its members' returns, which a "
                f"{type(scores).__name__} does not hold. Use policy.make_buffer(num_envs)."
            )
        returns = scores.returns()
        if strangers := returns.keys() - set(population.members.tolist()):
            raise ValueError(
                f"{len(strangers)} of these returns are not those of the present generation. "
                "Call collector.reset_buffer() after each update."
            )
        seeds = [n for n in population.members[::2].tolist() if {n, -n} <= returns.keys()]
        if not seeds:
            raise ValueError("No mirrored pair has played yet. Collect in two envs or more first.")
        pairs = np.array([[returns[seed], returns[-seed]] for seed in seeds])
        rows = np.arange(len(seeds))
        batch = policy.process_fn(Batch(seeds=np.array(seeds), returns=pairs), scores, rows)
        metrics = policy.learn(batch)
        policy.gradient_steps += 1
        policy.post_process_fn(batch, scores, rows)
        # Only now: every member of a generation must see its inputs through the same filter.
        self.update_statistics(population.take_rewards())
        population.renew(policy.rng)
        return {**metrics, "return_std": float(pairs.std())}


def play(collector: Any, members: np.ndarray) -> tuple[np.ndarray, list[CollectStats]]:
    """One episode for each member, as many at once as there are envs: returns and statistics."""
    population, returns, stats = collector.policy.population, [], []
    try:
        for start in range(0, len(members), collector.env_num):
            population.seat(members[start : start + collector.env_num])
            collector.reset_buffer()
            stats.append(collector.collect(n_episode=len(population.playing), equal_share=True))
            returns.append(collector.buffer.sums[: len(population.playing)])
    finally:
        population.seat(population.members)
        collector.reset_buffer()
    return np.concatenate([np.zeros(0), *returns]), stats


class _Member(nn.Module):
    """The deterministic acting step, as a module whose weights `functional_call` can replace."""

    def __init__(self, policy: Learning) -> None:
        super().__init__()
        self.actor, self.choose = policy.actor, policy.choose

    def forward(self, view: dict[str, Any]) -> dict[str, Any]:
        outputs = self.choose(tree_map(lambda x: x.unsqueeze(0), view), False)
        return tree_map(lambda x: x.squeeze(0), outputs)


@torch.no_grad()
def act_as_members(policy: Learning, batch: Batch) -> dict[str, Any]:
    """`choose` for each row of `view`, with weights that are moved along that row of `noise`."""
    weights, member = searched(policy.actor), _Member(policy)
    parts = batch.noise.split([weight.numel() for weight in weights.values()], dim=1)
    moved = {
        f"actor.{name}": weight + policy.noise_std * part.reshape(-1, *weight.shape)
        for (name, weight), part in zip(weights.items(), parts, strict=True)
    }
    act = torch.vmap(lambda own, view: torch.func.functional_call(member, own, (view,)))
    return act(moved, tree_map(lambda x: x, batch.view))
