"""Lets a head return a distribution of `torch.distributions` in place of one of rlkit's."""

import copy
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch import distributions as td

from rlkit.nn.distributions import Categorical, Distribution, Joint, or_anything
from rlkit.nn.noise import is_correlating, normal_like
from rlkit.spaces import ActionLeaf, nest, pick

_Part = tuple[td.Distribution, ActionLeaf, Tensor | None]


class TorchDistribution(Distribution):
    """One of PyTorch's, with actions in their space's shape and one log-probability per row."""

    def __init__(self, inner: td.Distribution, shape: tuple[int, ...]) -> None:
        self.inner, self.shape = inner, shape

    def mode(self) -> Tensor:
        return self._shaped(_mode(self.inner))

    def sample(self) -> Tensor:
        if is_correlating() and (act := _gaussian_sample(self.inner)) is not None:
            return self._shaped(act)
        return self._shaped(self.inner.rsample() if self.inner.has_rsample else self.inner.sample())

    def log_prob(self, act: Tensor) -> Tensor:
        shape = self.inner.batch_shape + self.inner.event_shape
        return _per_row(self.inner.log_prob(act.reshape(shape)))

    def entropy(self) -> Tensor:
        """An estimate from one sample, where there is no closed form."""
        try:
            return _per_row(self.inner.entropy())
        except NotImplementedError:
            log_prob = self.log_prob(self.sample())
        if self.inner.has_rsample:
            return -log_prob
        # No gradient flows through the sample, so the score function stands in for it.
        return -log_prob.detach() * (1 + log_prob - log_prob.detach())

    def kl(self, other: Self) -> Tensor:
        return _per_row(td.kl_divergence(self.inner, other.inner))

    def outcomes(self) -> tuple[Tensor, float, Tensor]:
        act = self.inner.rsample()
        return self._shaped(act), 1.0, _per_row(self.inner.log_prob(act)).unsqueeze(1)

    def frozen(self) -> Self:
        return type(self)(_detached(self.inner), self.shape)


def adapted(output: object, leaves: Sequence[ActionLeaf], mask: Tensor | None = None) -> Any:
    """A head's output, with rlkit's methods. For a nested action it may be a nested dict."""
    if not (parts := _parts(output, leaves, mask)):
        return output
    own = [_adapted_leaf(*part) for part in parts]
    return Joint([leaf.path for leaf in leaves], own) if leaves[0].path else own[0]


def masked(output: object, leaves: Sequence[ActionLeaf], mask: Tensor | None) -> Any:
    """A head's output as it is, but for the options that the mask forbids."""
    if mask is None or not (parts := _parts(output, leaves, mask)):
        return output
    own = [_masked_leaf(*part) for part in parts]
    return nest([leaf.path for leaf in leaves], own) if isinstance(output, dict) else own[0]


def _parts(output: object, leaves: Sequence[ActionLeaf], mask: Tensor | None) -> list[_Part]:
    """Each leaf with its distribution and its mask; nothing for an output of another kind."""
    if isinstance(output, td.Distribution):
        if len(leaves) > 1:
            raise TypeError(
                f"The action has {len(leaves)} parts, so the head must return a dict with a "
                "distribution for each, nested as the action is."
            )
        return [(output, leaves[0], mask)]
    if not isinstance(output, dict) or not leaves[0].path:
        return []
    sizes = [leaf.mask_size for leaf in leaves]
    masks = [None] * len(leaves) if mask is None else mask.split(sizes, dim=1)
    parts = [(pick(output, leaf.path), leaf, own) for leaf, own in zip(leaves, masks, strict=True)]
    return parts if all(isinstance(part[0], td.Distribution) for part in parts) else []


def _masked_leaf(inner: td.Distribution, leaf: ActionLeaf, mask: Tensor | None) -> td.Distribution:
    if isinstance(inner, td.Independent):
        base = _masked_leaf(inner.base_dist, leaf, mask)
        return td.Independent(base, inner.reinterpreted_batch_ndims)
    own = _adapted_leaf(inner, leaf, mask)
    if isinstance(own, Categorical) and isinstance(inner, td.Categorical):
        return td.Categorical(logits=own.log_probs().reshape(inner.param_shape))
    return inner


def _adapted_leaf(inner: td.Distribution, leaf: ActionLeaf, mask: Tensor | None) -> Distribution:
    shape, base = inner.batch_shape + inner.event_shape, inner
    if not shape or shape[1:].numel() != leaf.size:
        raise ValueError(
            f"The head's {type(inner).__name__} samples {tuple(shape)}, but each row of "
            f"{leaf.name} has the shape {leaf.shape}."
        )
    while isinstance(base, td.Independent):
        base = base.base_dist
    if isinstance(base, td.Categorical) and leaf.kind == "choice":
        logits = base.logits.reshape(shape[0], leaf.size, -1)
        if set(leaf.counts) != {logits.shape[2]}:
            raise ValueError(
                f"The head's Categorical has {logits.shape[2]} options, but {leaf.name} is "
                f"{leaf.space}. For choices of different sizes, use rlkit.nn.PolicyHead."
            )
        if mask is None:
            return Categorical(logits, None, leaf.shape)
        if mask.shape[1] == leaf.mask_size:
            return Categorical(logits, or_anything(mask.bool().reshape(logits.shape)), leaf.shape)
    if mask is not None and leaf.mask_size:
        raise TypeError(
            f"The head's {type(inner).__name__} cannot obey this action mask. Return a "
            "Categorical, or for a joint mask use rlkit.nn.PolicyHead."
        )
    return TorchDistribution(inner, leaf.shape)


def _per_row(values: Tensor) -> Tensor:
    return values.reshape(len(values), -1).sum(1)


def _gaussian_sample(inner: td.Distribution) -> Tensor | None:
    """A sample made of `normal_like`, if `inner` is a Gaussian or a function of one."""
    if isinstance(inner, td.Independent):
        return _gaussian_sample(inner.base_dist)
    if isinstance(inner, td.Normal):
        return inner.loc + inner.scale * normal_like(inner.loc)
    if isinstance(inner, td.MultivariateNormal):
        return inner.loc + (inner.scale_tril * normal_like(inner.loc).unsqueeze(-2)).sum(-1)
    if not isinstance(inner, td.TransformedDistribution):
        return None
    act = _gaussian_sample(inner.base_dist)
    for transform in () if act is None else inner.transforms:
        act = transform(act)
    return act


def _mode(inner: td.Distribution) -> Tensor:
    """The action to evaluate with, also where PyTorch defines no mode."""
    if isinstance(inner, td.Independent):
        return _mode(inner.base_dist)
    if isinstance(inner, td.Bernoulli):  # its own is NaN at even odds
        return (inner.logits > 0).float()
    if isinstance(inner, td.Beta):  # it has no single peak while a concentration is 1 or less
        has_peak = (inner.concentration0 > 1) & (inner.concentration1 > 1)
        return torch.where(has_peak, inner.mode, inner.mean)
    if isinstance(inner, td.MixtureSameFamily):
        weights = inner.mixture_distribution.probs
        modes, axis = _mode(inner.component_distribution), weights.ndim - 1
        heaviest = weights.argmax(-1).reshape(*weights.shape[:-1], *[1] * (modes.ndim - axis))
        return modes.take_along_dim(heaviest, axis).squeeze(axis)
    if isinstance(inner, td.TransformedDistribution):
        mode = _mode(inner.base_dist)
        for transform in inner.transforms:
            mode = transform(mode)
        return mode
    return inner.mode


def _detached(value: object) -> Any:
    if isinstance(value, Tensor):
        return value.detach().clone()
    if isinstance(value, td.Distribution):
        value = copy.copy(value)
        vars(value).update({name: _detached(part) for name, part in vars(value).items()})
    return value
