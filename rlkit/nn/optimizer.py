"""The optimisers' common part, and Adam, written so that a whole gradient step can be captured."""

from collections.abc import Mapping
from itertools import groupby
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from rlkit.capture import across, require
from rlkit.errors import NonFiniteError
from rlkit.nn.derived import Derived, named_weights
from rlkit.nn.precision import in_float64

# The moments of a dead unit decay until they stick at subnormal values, which are many times slower
# to compute with on Intel CPUs. These bounds keep them out of that range, and move no weight.
LEAST_FIRST = 1e-30
_LEAST_SECOND = 1e-36


class Optimizer(Derived):
    """Takes the gradient of some parts of a policy as one flat vector. A subclass steps along it.

    Args:
        owner: The policy.
        *names: The dotted paths in it of the modules or parameters to train.
    """

    _unsaved: ClassVar[tuple[str, ...]] = ("rates", "decay", "follows_owner")

    def __init__(self, owner: nn.Module, *names: str) -> None:
        super().__init__(owner, *names)
        self.sizes: dict[str, int] = {}
        self.rates: dict[str, str] = {}
        self.decay: str | None = None
        self.follows_owner = False

    def follow(self, rates: Mapping[str, str], decay: str | None) -> None:
        """Before the first step: have each step read these attributes of the owner.

        Args:
            rates: By the dotted path of a part, the one that replaces `lr` unless it is None.
            decay: The one that holds the weight decay, or None for the rule's usual one. Without
                it, nothing decays.
        """
        self.rates, self.decay, self.follows_owner = dict(rates), decay, True

    @property
    def has_own_decay(self) -> bool:
        """Whether its rule has a weight decay by default, if only one of 0."""
        return self._usual_decay("") is not None

    def _named_parameters(self) -> dict[str, Tensor]:
        found: dict[int, tuple[str, Tensor]] = {}
        for name in self.names:
            for path, parameter in named_weights(self._owner, name):
                found.setdefault(id(parameter), (path, parameter))
        return dict(found.values())

    def minimize(
        self, loss: Tensor, lr: float, max_norm: float | None = None, apart: bool = False
    ) -> None:
        """One step down the gradient of `loss`, scaled down to `max_norm` if it is longer.

        With `apart`, that limit holds for the part of the gradient under each of `names`. A weight
        that several share counts for the first.
        """
        self.step(self.gradient(loss, max_norm, apart), lr)

    def gradient(self, loss: Tensor, max_norm: float | None = None, apart: bool = False) -> Tensor:
        """The flat, clipped gradient. Frozen and unused parameters get zeros.

        With several learners it is the mean of theirs, which is taken before clipping.

        Raises:
            NonFiniteError: The loss or its gradient is NaN or infinite.
        """
        what = f"the loss of {' and '.join(self.names)}"
        require(loss.isfinite(), lambda: _diverged(what))
        parameters = list(self._named_parameters().values())
        free = [parameter for parameter in parameters if parameter.requires_grad]
        found = iter(torch.autograd.grad(loss, free, materialize_grads=True) if free else ())
        grads = [next(found) if p.requires_grad else torch.zeros_like(p) for p in parameters]
        flat = across.mean(torch.cat([grad.reshape(-1) for grad in grads]))
        norm = torch.linalg.vector_norm(flat)
        require(norm.isfinite(), lambda: _diverged(f"the gradient of {what}"))
        if max_norm is None:
            return flat
        if not apart:
            return _clipped(flat, norm, max_norm)
        parts = flat.split(self._part_sizes())
        return torch.cat([_clipped(x, torch.linalg.vector_norm(x), max_norm) for x in parts])

    def step(self, gradient: Tensor, lr: float) -> None:
        """Move the weights against what `gradient` gave."""
        raise NotImplementedError

    def _part_of(self, path: str) -> str:
        return next(name for name in self.names if _is_within(path, name))

    def _part_sizes(self) -> list[int]:
        sizes = dict.fromkeys(self.names, 0)
        for path, size in self.sizes.items():
            sizes[self._part_of(path)] += size
        return [size for size in sizes.values() if size]

    def _rate_of(self, path: str) -> str | None:
        return next((rate for part, rate in self.rates.items() if _is_within(path, part)), None)

    def _lr_of(self, path: str, lr: float) -> float:
        attribute = self._rate_of(path)
        own = None if attribute is None else getattr(self._owner, attribute)
        return lr if own is None else own

    def _usual_decay(self, path: str) -> float | None:
        """That of the rule's class in `torch.optim`."""
        return None

    def _decay_of(self, path: str) -> float | None:
        """A parameter that is named alone, such as a temperature, is no weight to shrink."""
        if self.decay is None or path in self.names:
            return None
        given = getattr(self._owner, self.decay)
        return self._usual_decay(path) if given is None else given


class Group(NamedTuple):
    """Neighbours in the flat gradient that step alike."""

    weights: dict[str, Tensor]
    span: slice
    lr: float
    decay: float | None


class Adam(Optimizer):
    """Adam (Kingma and Ba 2015), with flat moments. Parameters keep their own memory.

    Args:
        owner: The policy.
        *names: The dotted paths in it of the modules or parameters to train.
    """

    first: Tensor
    second: Tensor
    steps: Tensor

    def __init__(
        self,
        owner: nn.Module,
        *names: str,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
    ) -> None:
        super().__init__(owner, *names)
        self.betas, self.eps = betas, eps
        self.register_buffer("first", torch.zeros(0))
        self.register_buffer("second", torch.zeros(0))
        self.register_buffer("steps", torch.zeros((), dtype=torch.int64))
        self.refresh()

    def refresh(self) -> None:
        parameters = self._named_parameters()
        sizes = {name: parameter.numel() for name, parameter in parameters.items()}
        if list(sizes.items()) != list(self.sizes.items()):
            for moment in ("first", "second"):
                flat = getattr(self, moment)
                old = dict(zip(self.sizes, flat.split(list(self.sizes.values())), strict=True))
                old = {name: part for name, part in old.items() if len(part) == sizes.get(name)}
                kept = [old.get(name, flat.new_zeros(size)) for name, size in sizes.items()]
                setattr(self, moment, torch.cat([flat[:0], *kept]))
            self.sizes = sizes

    def restart(self, weights: set[Tensor]) -> None:
        # All moments share one count of steps, so none can start afresh alone.
        if not weights.isdisjoint(self._named_parameters().values()):
            for state in self.buffers():
                state.zero_()

    @torch.no_grad()
    def step(self, gradient: Tensor, lr: float) -> None:
        """Move the weights against what `gradient` gave."""
        self.steps.add_(1)
        for group in self._groups(lr):
            parts = self._change(group, gradient[group.span]).split(
                [weight.numel() for weight in group.weights.values()]
            )
            for weight, part in zip(group.weights.values(), parts, strict=True):
                if weight.requires_grad:
                    weight.sub_(part.view_as(weight))

    def _groups(self, lr: float) -> list[Group]:
        """With one step size and no decay, there is one."""
        parameters, groups, start = self._named_parameters(), [], 0
        rows = [(path, self._lr_of(path, lr), self._decay_of(path)) for path in parameters]
        # By identity: in a trace these floats are inputs, whose values Python may not compare.
        for _, run in groupby(rows, lambda row: (self._family(row[0]), id(row[1]), id(row[2]))):
            paths, rates, decays = zip(*run, strict=True)
            span = slice(start, start := start + sum(self.sizes[path] for path in paths))
            groups.append(Group({p: parameters[p] for p in paths}, span, rates[0], decays[0]))
        return groups

    def _family(self, path: str) -> str | None:
        """Weights are in one group only if this is the same for them."""
        return None

    def _change(self, group: Group, gradient: Tensor) -> Tensor:
        """What to take from a group's weights, flat."""
        if group.decay is not None:
            gradient = gradient + group.decay * flattened(group)
        return self._adaptive_change(group, gradient)

    def _adaptive_change(self, group: Group, gradient: Tensor) -> Tensor:
        (beta1, beta2), mean, square = self.betas, self.first[group.span], self.second[group.span]
        # Temporaries are reused, for large networks, which run eagerly.
        first = (mean * beta1).add_(gradient * (1 - beta1))
        second = (gradient * gradient).mul_(1 - beta2).add_(square * beta2)
        mean.copy_(first.masked_fill_(first.abs() < LEAST_FIRST, 0))
        square.copy_(second.clamp_(min=_LEAST_SECOND))
        steps = in_float64(self.steps)
        size, unbias = (group.lr / (1 - beta1**steps)).float(), (1 - beta2**steps).rsqrt().float()
        return (size * mean).div_(square.sqrt().mul_(unbias).add_(self.eps))


class AdamW(Adam):
    """Adam whose weight decay is apart from the gradient (Loshchilov and Hutter 2019)."""

    def _usual_decay(self, path: str) -> float | None:
        return 0.01

    def _change(self, group: Group, gradient: Tensor) -> Tensor:
        return with_decay(self._adaptive_change(group, gradient), group)


def flattened(group: Group) -> Tensor:
    return torch.cat([weight.reshape(-1) for weight in group.weights.values()])


def with_decay(change: Tensor, group: Group) -> Tensor:
    """A change that also shrinks the weights, by the share `lr * decay`."""
    return change if group.decay is None else change + group.lr * group.decay * flattened(group)


def _is_within(path: str, part: str) -> bool:
    return f"{path}.".startswith(f"{part}.")


def _clipped(gradient: Tensor, norm: Tensor, max_norm: float) -> Tensor:
    return gradient * (max_norm / (norm + 1e-6)).clamp(max=1)


def _diverged(what: str) -> NonFiniteError:
    return NonFiniteError(
        f"{what[0].upper()}{what[1:]} is NaN or infinite. This step changed no weights. Look for "
        "huge rewards or observations, a learning rate that is too high, or a fault in a loss."
    )
