"""Fitted Q evaluation (Le et al. 2019) by networks, each on its own resample of the episodes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rlkit.capture import CapturedStep
from rlkit.errors import DatasetError
from rlkit.nn import Adam
from rlkit.offline.estimating.episodes import Episodes
from rlkit.offline.estimating.support import Neighbours, check_options_tried
from rlkit.offline.estimating.transitions import EARLIER, Transitions
from rlkit.policy.networks import building

MEMBERS = 8
BATCH_SIZE = 64
LR = 1e-3
"""With more, noisy targets wash out the differences between states and between actions."""
_MOST_STAGES = 64
_DRAWN_AT_ONCE = 100
_ROWS_AT_ONCE = 1024


class Training(NamedTuple):
    """`steps` and `hidden` are None for what suits the task."""

    steps: int | None = None
    hidden: Sequence[int] | None = None
    device: torch.device | str = "cpu"
    capture: bool = True


class QNetworks(nn.Module):
    """`MEMBERS` networks side by side. Output `k` is the return within `k + 1` stages.

    Args:
        sizes: Of the input and the hidden layers.
        scales: For each output, a typical return, which is its unit.
        passing: The share of a stage that one step takes.
    """

    scales: Tensor

    def __init__(self, sizes: Sequence[int], scales: np.ndarray, passing: float) -> None:
        super().__init__()
        self.passing, self.lr = passing, LR
        self.register_buffer("scales", torch.tensor(scales, dtype=torch.float32))
        self.weights, self.biases = nn.ParameterList(), nn.ParameterList()
        for before, after in zip(sizes, (*sizes[1:], len(scales)), strict=True):
            for parameters, rows in ((self.weights, before), (self.biases, 1)):
                parameters.append((2 * torch.rand(MEMBERS, rows, after) - 1) / math.sqrt(before))
        with torch.no_grad():
            self.weights[-1].zero_()
            self.biases[-1].zero_()
        self.optimizer = Adam(self, "weights", "biases")

    def forward(self, x: Tensor) -> Tensor:
        """`[member, row, feature]` to `[member, row, stage]`."""
        for number, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            # Layer normalisation keeps values bounded without a target network (Gallici et al.
            # 2025), whose lag would be paid once for each step of the horizon.
            x = torch.baddbmm(bias, F.layer_norm(x, x.shape[-1:]).relu() if number else x, weight)
        return x * self.scales

    def learn(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        with torch.no_grad():
            after = self(batch["after"])
            after = after + self.passing * (F.pad(after[..., :-1], (1, 0)) - after)
            target = batch["reward"] + batch["discount"] * after
        loss = ((self(batch["before"]) - target) / self.scales).square().mean()
        self.optimizer.minimize(loss, self.lr)
        return {"loss": loss.detach()}


class EnsembleFit:
    """A `Fit` whose error is the spread of its members, with that of the starts.

    `untried` is the share of the policy's steps near which the logs have no like action.

    Raises:
        DatasetError: If that share is too high, or the fit diverges.
    """

    doubt = 0.0

    @torch.inference_mode(False)  # The caller may well have turned gradients off.
    def __init__(self, data: Transitions, rng: np.random.Generator, training: Training) -> None:
        self._data, self._device, episodes = data, training.device, data.episodes
        check_options_tried(data)
        self._states = data.states.features(data.state[: len(data.taken)])
        self._actions = data.actions.features(data.taken)
        self.untried = Neighbours(data, self._states, self._actions, rng).check_walks()
        # With the time in the state, one output serves. Otherwise a logged step teaches them all.
        stages = 1 if episodes.has_clock else min(episodes.horizon, _MOST_STAGES)
        self._unit = float(np.sqrt(np.square(episodes.reward).mean())) or 1.0
        scales = np.maximum(_typical_returns(episodes, stages) / self._unit, 1)
        size, seed = self._states.shape[1] + self._actions.shape[1], int(rng.integers(2**31))
        hidden = training.hidden or (64 if size <= 16 else 128,) * 2
        with building(seed, torch.Generator().manual_seed(seed)):
            passing = 0.0 if episodes.has_clock else stages / episodes.horizon
            self._networks = QNetworks((size, *hidden), scales, passing).to(training.device)
        self._train(training.steps or _usual_steps(episodes), training.capture, rng)

        starts = episodes.first[episodes.starts]
        values = self._expected(starts, np.full(len(starts), episodes.horizon))
        means, (low, high) = values.mean(1), episodes.possible_returns()
        self.value = float(means.mean())
        slack = max(high - low, abs(high)) / 4 + self._unit
        if not low - slack <= self.value <= high + slack:
            raise DatasetError(
                f"the fit diverged to {self.value:.3g}, though returns lie between {low:.3g} and "
                f"{high:.3g}. Log a policy that is more like this one, or pass a gamma below 1."
            )
        left = np.full(len(starts), EARLIER * episodes.horizon)
        self.earlier = float(self._expected(starts, left).mean())
        of_fit = means.var(ddof=1) * (1 + 1 / MEMBERS)
        of_starts = values.mean(0).var(ddof=1) / len(starts)
        self.error = math.sqrt(of_fit + of_starts)
        # Welch and Satterthwaite's degrees of freedom.
        parts = of_fit**2 / (MEMBERS - 1) + of_starts**2 / (len(starts) - 1)
        self.samples = 1 + int(self.error**4 / parts) if parts else MEMBERS

    def along_logs(self) -> tuple[np.ndarray, np.ndarray]:
        episodes = self._data.episodes
        rows, left = np.arange(len(episodes.time)), (episodes.horizon - episodes.time).clip(1)
        q, v = self._values(rows, self._data.taken, left), self._expected(rows, left)
        return q.mean(0), v.mean(0)

    def _train(self, steps: int, capture: bool, rng: np.random.Generator) -> None:
        data, episodes, networks = self._data, self._data.episodes, self._networks
        count = len(episodes.lengths)
        # Each member draws steps by its own bootstrap weights of their episodes.
        edges = (rng.standard_exponential((MEMBERS, count)) * episodes.lengths).cumsum(1)
        ends = episodes.terminated | (episodes.has_clock & (episodes.time >= episodes.horizon - 1))
        discount = (episodes.gamma * ~ends).astype(np.float32)[:, None]
        reward = (episodes.reward / self._unit).astype(np.float32)[:, None]
        learn = CapturedStep(networks.learn, networks, name="estimate", capture=capture)
        for start in range(0, steps, _DRAWN_AT_ONCE):
            shape = min(_DRAWN_AT_ONCE, steps - start), BATCH_SIZE
            drawn = np.stack([np.searchsorted(x, x[-1] * rng.random(shape)) for x in edges], 1)
            block = episodes.first[drawn] + rng.integers(episodes.lengths[drawn])
            following = episodes.following[block]
            networks.lr = LR * min(1.0, 2 * (1 - start / steps))
            for rows, visits, acts in zip(block, following, data.draw(following, rng), strict=True):
                before, after = self._inputs(rows, data.taken[rows]), self._inputs(visits, acts)
                paid, kept = reward.take(rows, 0), discount.take(rows, 0)
                learn({"before": before, "after": after, "reward": paid, "discount": kept})

    def _inputs(self, visits: np.ndarray, actions: np.ndarray) -> np.ndarray:
        states = self._states.take(self._data.state[visits], 0)
        return np.concatenate([states, self._actions.take(actions, 0)], -1)

    def _expected(self, visits: np.ndarray, left: np.ndarray) -> np.ndarray:
        pairs = zip(self._data.options[visits].T, self._data.weights[visits].T, strict=True)
        return np.sum([self._values(visits, acts, left) * weight for acts, weight in pairs], 0)

    @torch.no_grad()
    def _values(self, visits: np.ndarray, actions: np.ndarray, left: np.ndarray) -> np.ndarray:
        """`[member, visit]` in the env's units, between the two stages around the steps `left`."""
        networks, values = self._networks, []
        stage = left * networks.passing if networks.passing else np.ones(len(left))
        whole = np.minimum(stage.astype(np.int64), len(networks.scales) - 1)
        for start in range(0, len(visits), _ROWS_AT_ONCE):
            span = slice(start, start + _ROWS_AT_ONCE)
            x = torch.from_numpy(self._inputs(visits[span], actions[span])).to(self._device)
            q = F.pad(networks(x.expand(MEMBERS, -1, -1)), (1, 0)).cpu().numpy()
            below, above = (q[:, np.arange(len(x)), whole[span] + n] for n in (0, 1))
            values.append(below + (stage[span] - whole[span]) * (above - below))
        return self._unit * np.concatenate(values, 1)


def _reach(episodes: Episodes) -> float:
    """About how many steps ahead rewards count."""
    return min(episodes.horizon, 1 / max(1 - episodes.gamma, 1e-12))


def _usual_steps(episodes: Episodes) -> int:
    """Values travel back about a step of the episode in each few gradient steps."""
    return int(min(2000 + 20 * _reach(episodes), 30_000))


def _typical_returns(episodes: Episodes, stages: int) -> np.ndarray:
    """For each number of stages, the root mean square of the logged rewards' sums over them."""
    sums, rows = np.append(0, episodes.reward.cumsum()), np.arange(len(episodes.time))
    spans = np.minimum(np.arange(1, stages + 1) * episodes.horizon / stages, _reach(episodes))
    stop = episodes.last[episodes.episode] + 1
    totals = (sums[np.minimum(rows + round(span), stop)] - sums[:-1] for span in spans)
    return np.array([np.sqrt(np.square(each).mean()) for each in totals])
