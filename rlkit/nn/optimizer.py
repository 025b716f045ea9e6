"""Adam, written so that a whole gradient step can be captured."""

import torch
from torch import Tensor, nn

from rlkit.capture import require
from rlkit.errors import NonFiniteError
from rlkit.nn.derived import Derived, named_weights

# The moments of a dead unit decay until they stick at subnormal values, which are many times slower
# to compute with on Intel CPUs. These bounds keep them out of that range, and move no weight.
_LEAST_FIRST = 1e-30
_LEAST_SECOND = 1e-36


class Adam(Derived):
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
        self.sizes: dict[str, int] = {}
        self.register_buffer("first", torch.zeros(0))
        self.register_buffer("second", torch.zeros(0))
        self.register_buffer("steps", torch.zeros((), dtype=torch.int64))
        self.refresh()

    def _named_parameters(self) -> dict[str, Tensor]:
        found: dict[int, tuple[str, Tensor]] = {}
        for name in self.names:
            for path, parameter in named_weights(self._owner, name):
                found.setdefault(id(parameter), (path, parameter))
        return dict(found.values())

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

        Raises:
            NonFiniteError: The loss or its gradient is NaN or infinite.
        """
        what = f"the loss of {' and '.join(self.names)}"
        require(loss.isfinite(), lambda: _diverged(what))
        parameters = list(self._named_parameters().values())
        free = [parameter for parameter in parameters if parameter.requires_grad]
        found = iter(torch.autograd.grad(loss, free, materialize_grads=True) if free else ())
        grads = [next(found) if p.requires_grad else torch.zeros_like(p) for p in parameters]
        flat = torch.cat([grad.reshape(-1) for grad in grads])
        norm = torch.linalg.vector_norm(flat)
        require(norm.isfinite(), lambda: _diverged(f"the gradient of {what}"))
        if max_norm is None:
            return flat
        if not apart:
            return _clipped(flat, norm, max_norm)
        parts = flat.split(self._part_sizes())
        return torch.cat([_clipped(x, torch.linalg.vector_norm(x), max_norm) for x in parts])

    def _part_sizes(self) -> list[int]:
        sizes = dict.fromkeys(self.names, 0)
        for path, size in self.sizes.items():
            sizes[next(name for name in sizes if f"{path}.".startswith(f"{name}."))] += size
        return [size for size in sizes.values() if size]

    @torch.no_grad()
    def step(self, gradient: Tensor, lr: float) -> None:
        """Move the weights against what `gradient` gave."""
        beta1, beta2 = self.betas
        self.steps.add_(1)
        # Temporaries are reused, for large networks, which run eagerly.
        first = (self.first * beta1).add_(gradient * (1 - beta1))
        second = (gradient * gradient).mul_(1 - beta2).add_(self.second * beta2)
        self.first.copy_(first.masked_fill_(first.abs() < _LEAST_FIRST, 0))
        self.second.copy_(second.clamp_(min=_LEAST_SECOND))
        steps = self.steps.double()
        size, unbias = (lr / (1 - beta1**steps)).float(), (1 - beta2**steps).rsqrt().float()
        change = (size * self.first).div_(self.second.sqrt().mul_(unbias).add_(self.eps))
        parts = change.split(list(self.sizes.values()))
        for parameter, part in zip(self._named_parameters().values(), parts, strict=True):
            if parameter.requires_grad:
                parameter.sub_(part.view_as(parameter))


def _clipped(gradient: Tensor, norm: Tensor, max_norm: float) -> Tensor:
    return gradient * (max_norm / (norm + 1e-6)).clamp(max=1)


def _diverged(what: str) -> NonFiniteError:
    return NonFiniteError(
        f"{what[0].upper()}{what[1:]} is NaN or infinite. This step changed no weights. Look for "
        "huge rewards or observations, a learning rate that is too high, or a fault in a loss."
    )
