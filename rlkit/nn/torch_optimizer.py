"""Any class of `torch.optim`, or a user's subclass, as an optimiser of a policy's parts."""

import copy
from collections.abc import Callable, Mapping
from itertools import groupby
from typing import Any, Self

import torch
from torch import Tensor, nn

from rlkit.nn.optimizer import Optimizer


class TorchOptimizer(Optimizer):
    """Holds an instance of `kind`, with a group of parameters for each part and step size.

    Args:
        owner: The policy.
        *names: The dotted paths in it of the modules or parameters to train.
        options: For the constructor of `kind`. Each step sets `lr`.
    """

    _unsaved = ("kind", "options")
    inner: torch.optim.Optimizer

    def __init__(
        self,
        owner: nn.Module,
        *names: str,
        kind: Callable[..., torch.optim.Optimizer],
        options: Mapping[str, object],
    ) -> None:
        super().__init__(owner, *names)
        self.kind, self.options = kind, dict(options)
        self._build(self._named_parameters())

    def follow(self, rates: Mapping[str, str], decay: str | None) -> None:
        super().follow(rates, decay)
        self._build(self._named_parameters())
        for path in self.sizes:
            self._decay_of(path)  # so that one which it cannot apply is refused now

    def _group_of(self, path: str) -> tuple[str, str | None]:
        return self._part_of(path), self._rate_of(path)

    def _build(self, parameters: dict[str, Tensor]) -> None:
        parts = groupby(parameters, self._group_of)
        groups = [{"params": [parameters[path] for path in paths]} for _, paths in parts]
        self.inner = self.kind(groups, lr=1e-3, **self.options)
        self.sizes = {path: weight.numel() for path, weight in parameters.items()}

    def _held(self) -> dict[str, Tensor]:
        weights = (weight for group in self.inner.param_groups for weight in group["params"])
        return dict(zip(self.sizes, weights, strict=True))

    def refresh(self) -> None:
        """A new weight inherits the state of the one of its name and shape, as in `Adam`."""
        old, new, state = self._held(), self._named_parameters(), self.inner.state
        if list(old) != list(new) or any(old[path] is not new[path] for path in new):
            self._build(new)
            for path, weight in new.items():
                if path in old and old[path].shape == weight.shape and old[path] in state:
                    self.inner.state[weight] = state[old[path]]

    def restart(self, weights: set[Tensor]) -> None:
        if not weights.isdisjoint(self._held().values()):
            self._build(self._named_parameters())

    @torch.no_grad()
    def step(self, gradient: Tensor, lr: float) -> None:
        """Move the weights against what `gradient` gave. Frozen ones stay."""
        weights, groups = self._held(), self.inner.param_groups
        firsts = [next(paths) for _, paths in groupby(weights, self._group_of)]
        before = [dict(group) for group in groups]
        parts = gradient.split(list(self.sizes.values()))
        try:
            for weight, part in zip(weights.values(), parts, strict=True):
                weight.grad = part.view_as(weight) if weight.requires_grad else None
            for group, path in zip(groups, firsts, strict=True):
                group["lr"] = self._lr_of(path, lr)
                decay = self._decay_of(path)
                if "weight_decay" in group:
                    group["weight_decay"] = 0.0 if decay is None else decay
            self.inner.step()
        finally:
            for weight in weights.values():
                weight.grad = None
            for group, old in zip(groups, before, strict=True):
                group.update({name: old[name] for name in ("lr", "weight_decay") if name in old})

    def _decay_of(self, path: str) -> float | None:
        decay = super()._decay_of(path)
        if decay is not None and "weight_decay" not in self.inner.defaults:
            name = type(self.inner).__name__
            raise ValueError(f"weight_decay has no effect on {name}, which has none. Leave it out.")
        return decay

    def _usual_decay(self, path: str) -> float | None:
        return self.inner.defaults.get("weight_decay")

    def get_extra_state(self) -> dict[int, Any]:
        return self.inner.state_dict()["state"]

    def set_extra_state(self, state: dict[int, Any]) -> None:
        self.inner.load_state_dict({**self.inner.state_dict(), "state": copy.deepcopy(state)})

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        for state in self.inner.state.values():
            # PyTorch keeps the count of steps on the CPU.
            moved = {k: fn(v) for k, v in state.items() if isinstance(v, Tensor) and k != "step"}
            state.update(moved)
        return super()._apply(fn, recurse)
