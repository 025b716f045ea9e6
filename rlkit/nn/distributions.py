"""Distributions over a policy's own actions. They obey masks, and do not branch on data."""

import copy
import math
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from rlkit.nn.links import atanh
from rlkit.nn.mapping import Action
from rlkit.nn.noise import normal_like, uniform_like
from rlkit.nn.precision import beside, in_float64
from rlkit.spaces import Path, nest, pick

# Far below any real logit, yet finite, so that 0 * log(0) is 0 and not NaN.
_FORBIDDEN = -1e30
_HALF_LOG_TAU = 0.5 * math.log(2 * math.pi)


class Distribution:
    """What a head returns. Actions are `[rows, *shape]`; a subclass defines what it needs."""

    shape: tuple[int, ...]

    def mode(self) -> Any:
        """The action to evaluate with."""
        raise NotImplementedError

    def sample(self) -> Any:
        """The action to explore with."""
        raise NotImplementedError

    def log_prob(self, act: Tensor) -> Tensor:
        """`[rows]`."""
        raise NotImplementedError

    def entropy(self) -> Tensor:
        """`[rows]`."""
        raise NotImplementedError

    def kl(self, other: Self) -> Tensor:
        """KL(self ‖ other), `[rows]`, for a distribution of the same head on the same rows."""
        raise NotImplementedError

    def outcomes(self) -> tuple[Tensor | None, Tensor | float, Tensor]:
        """For expectations: actions, their weights, and log-probabilities `[rows, outcome]`.

        A Box has one differentiable sample, of weight 1. A Discrete has every option, and None.
        """
        raise NotImplementedError

    def next_state(self) -> dict[str, Tensor]:
        """After acting: the new value of each state that `Trunk.add_state` has declared."""
        return {}

    def frozen(self) -> Self:
        """A copy that takes no gradient, and stays as it is when the weights change."""
        other = copy.copy(self)
        for name, value in vars(self).items():
            if isinstance(value, Tensor):
                setattr(other, name, value.detach().clone())
        return other

    def _shaped(self, flat: Tensor) -> Tensor:
        return flat.reshape(-1, *self.shape)

    def _flat(self, act: Tensor) -> Tensor:
        return act.reshape(-1, math.prod(self.shape))


def or_anything(legal: Tensor) -> Tensor:
    """`[..., options]`, with all of them allowed where none is."""
    # A final observation may forbid everything. Its value must still be finite.
    return legal | ~legal.any(-1, keepdim=True)


class Combinations:
    """A joint mask, `[rows, combinations]`. It makes one choice of several with these `counts`."""

    def __init__(self, mask: Tensor, counts: Sequence[int]) -> None:
        self.legal, self.counts = or_anything(mask).unsqueeze(1), counts

    def total(self, scores: Tensor) -> Tensor:
        """`[rows, 1, combinations]`: for each, the sum of the scores of its options."""
        total = scores[:, 0, : self.counts[0]]
        for choice, count in enumerate(self.counts[1:], 1):
            total = (total.unsqueeze(2) + scores[:, choice, :count].unsqueeze(1)).flatten(1)
        return total.unsqueeze(1)

    def number(self, options: Tensor) -> Tensor:
        """`[rows, choices]` to `[rows, 1]`."""
        number = options[:, :1]
        for choice, count in enumerate(self.counts[1:], 1):
            number = number * count + options[:, choice : choice + 1]
        return number

    def options(self, number: Tensor) -> Tensor:
        """The inverse of `number`."""
        options = []
        for choice in range(1, len(self.counts)):
            stride = math.prod(self.counts[choice:])
            options.append(beside((in_float64(number) / stride).floor().long(), number))
            number = number - options[-1] * stride
        return torch.cat([*options, number], dim=1)


Legal = Tensor | Combinations | None
"""What may be chosen: flags laid out as the scores, a joint mask, or anything."""


class Choices(Distribution):
    """Scores `[rows, choices, options]`, of which only the `legal` ones can be chosen.

    Under a joint mask there is one choice, among the combinations; `parts` keeps the given scores.
    """

    def __init__(self, scores: Tensor, legal: Legal, shape: tuple[int, ...]) -> None:
        self.parts, self.shape, self.joint = scores, shape, None
        if isinstance(legal, Combinations):
            self.joint, scores, legal = legal, legal.total(scores), legal.legal
        self.scores, self.legal = scores, legal

    def _action(self, chosen: Tensor) -> Tensor:
        """From a position in `scores` for each choice."""
        return self._shaped(chosen if self.joint is None else self.joint.options(chosen))

    def _chosen(self, act: Tensor) -> Tensor:
        options = self._flat(act).long()
        return options if self.joint is None else self.joint.number(options)

    def _best(self, values: Tensor) -> Tensor:
        return self.restricted(values).argmax(-1)

    def restricted(self, values: Tensor, fill: float = -math.inf) -> Tensor:
        """`values`, laid out as the scores, with `fill` at the options that are not legal."""
        return values if self.legal is None else values.masked_fill(~self.legal, fill)

    def mode(self) -> Tensor:
        return self._action(self._best(self.scores))

    def count_legal(self) -> Tensor:
        """`[rows, choices]`."""
        return self.restricted(torch.ones_like(self.scores), 0).sum(-1)


class Categorical(Choices):
    """Independent choices, with the scores as logits."""

    def log_probs(self) -> Tensor:
        return self.restricted(self.scores, _FORBIDDEN).log_softmax(-1)

    def sample(self) -> Tensor:
        gumbel = -(-uniform_like(self.scores).clamp_min(1e-20).log()).log()
        return self._action(self._best(self.scores + gumbel))

    def log_prob(self, act: Tensor) -> Tensor:
        return self.log_probs().gather(2, self._chosen(act).unsqueeze(2)).squeeze(2).sum(1)

    def entropy(self) -> Tensor:
        log_probs = self.restricted(self.log_probs(), 0)
        return -(log_probs.exp() * log_probs).sum((1, 2))

    def kl(self, other: Self) -> Tensor:
        log_probs = self.log_probs()
        return (log_probs.exp() * self.restricted(log_probs - other.log_probs(), 0)).sum((1, 2))

    def outcomes(self) -> tuple[None, Tensor, Tensor]:
        log_probs = self.log_probs().squeeze(1)
        return None, log_probs.exp(), self.restricted(log_probs.unsqueeze(1), 0).squeeze(1)


class ActionValues(Choices):
    """Q-values `[rows, choices, options]`. A sample is greedy, but for a chance `epsilon`."""

    def of(self, act: Tensor) -> Tensor:
        """The values of `act`, `[rows, choices]`."""
        return self.parts.gather(2, self._flat(act).long().unsqueeze(2)).squeeze(2)

    def sample(self, epsilon: float = 0.0) -> Tensor:
        noise = uniform_like(torch.cat([self.scores, self.scores[..., :1]], dim=-1))
        random, greedy = self._best(noise[..., 1:]), self._best(self.scores)
        return self._action(torch.where(noise[..., 0] < epsilon, random, greedy))

    def log_prob(self, act: Tensor, epsilon: float = 0.0) -> Tensor:
        greedy = (self._chosen(act) == self._best(self.scores)).float()
        return (greedy * (1 - epsilon) + epsilon / self.count_legal()).log().sum(1)


class Bernoulli(Distribution):
    def __init__(self, logits: Tensor, shape: tuple[int, ...]) -> None:
        self.logits, self.shape = logits, shape

    def mode(self) -> Tensor:
        return self._shaped((self.logits > 0).float())

    def sample(self) -> Tensor:
        return self._shaped((uniform_like(self.logits) < self.logits.sigmoid()).float())

    def log_prob(self, act: Tensor) -> Tensor:
        return (self._flat(act) * self.logits - F.softplus(self.logits)).sum(1)

    def entropy(self) -> Tensor:
        return (F.softplus(self.logits) - self.logits.sigmoid() * self.logits).sum(1)

    def kl(self, other: Self) -> Tensor:
        gap = self.logits.sigmoid() * (self.logits - other.logits)
        return (gap - F.softplus(self.logits) + F.softplus(other.logits)).sum(1)


class Gaussian(Distribution):
    def __init__(self, mean: Tensor, log_std: Tensor, shape: tuple[int, ...]) -> None:
        self.mean, self.log_std, self.shape = mean, log_std, shape

    def mode(self) -> Tensor:
        return self._shaped(self.mean)

    def sample(self) -> Tensor:
        return self._shaped(self.mean + self.log_std.exp() * normal_like(self.mean))

    def log_prob(self, act: Tensor) -> Tensor:
        return self._density((self._flat(act) - self.mean) * (-self.log_std).exp())

    def _density(self, noise: Tensor) -> Tensor:
        return (-0.5 * noise * noise - self.log_std - _HALF_LOG_TAU).sum(1)

    def entropy(self) -> Tensor:
        return (self.log_std + 0.5 + _HALF_LOG_TAU).expand_as(self.mean).sum(1)

    def kl(self, other: Self) -> Tensor:
        log_ratio = self.log_std - other.log_std
        distance = (self.mean - other.mean) * (-other.log_std).exp()
        return (0.5 * ((2 * log_ratio).exp() + distance.square() - 1) - log_ratio).sum(1)


class Squashed(Gaussian):
    """The tanh of a Gaussian (Haarnoja et al. 2018, appendix C)."""

    def mode(self) -> Tensor:
        return super().mode().tanh()

    def sample(self) -> Tensor:
        return super().sample().tanh()

    def log_prob(self, act: Tensor) -> Tensor:
        act = self._flat(act).clamp(-1 + 1e-6, 1 - 1e-6)
        inner = atanh(act)
        return super().log_prob(inner) - self._log_slope(inner)

    def entropy(self) -> Tensor:
        """An estimate from one sample: there is no closed form."""
        return -self.outcomes()[2].squeeze(1)

    def outcomes(self) -> tuple[Tensor, float, Tensor]:
        noise = normal_like(self.mean)
        inner = self.mean + self.log_std.exp() * noise
        log_prob = self._density(noise) - self._log_slope(inner)
        return self._shaped(inner.tanh()), 1.0, log_prob.unsqueeze(1)

    @staticmethod
    def _log_slope(inner: Tensor) -> Tensor:
        # log(1 - tanh(x)^2), in a form that stays exact where tanh saturates.
        return (2 * (math.log(2) - inner - F.softplus(-2 * inner))).sum(1)


class Joint(Distribution):
    """Independent parts, one for each leaf of a nested action."""

    def __init__(self, paths: Sequence[Path], parts: Sequence[Distribution]) -> None:
        self.paths, self.parts = paths, parts

    def mode(self) -> Any:
        return nest(self.paths, [part.mode() for part in self.parts])

    def sample(self) -> Any:
        return nest(self.paths, [part.sample() for part in self.parts])

    def log_prob(self, act: Action) -> Tensor:
        pairs = zip(self.parts, self.paths, strict=True)
        return torch.stack([part.log_prob(pick(act, path)) for part, path in pairs]).sum(0)

    def entropy(self) -> Tensor:
        return torch.stack([part.entropy() for part in self.parts]).sum(0)

    def kl(self, other: Self) -> Tensor:
        pairs = zip(self.parts, other.parts, strict=True)
        return torch.stack([ours.kl(theirs) for ours, theirs in pairs]).sum(0)

    def frozen(self) -> Self:
        return type(self)(self.paths, [part.frozen() for part in self.parts])
