"""The hyperparameters that choose an optimiser, and the optimiser that they ask for."""

import inspect
import json
import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch

from rlkit.nn.muon import LR_FACTORS, Muon
from rlkit.nn.optimizer import Adam, AdamW, Optimizer
from rlkit.nn.torch_optimizer import TorchOptimizer
from rlkit.policy.hyperparameters import Hyperparameter
from rlkit.policy.module import PolicyModule
from rlkit.policy.namesakes import has_own
from rlkit.spelling import suggestion

Kind = str | type[torch.optim.Optimizer]

_OURS: dict[str, type[Adam]] = {"adam": Adam, "adamw": AdamW, "muon": Muon}
_OF_TORCH: dict[str, type[torch.optim.Optimizer]] = {
    name.lower(): cls
    for name, cls in vars(torch.optim).items()
    if isinstance(cls, type) and torch.optim.Optimizer in cls.__mro__[1:]
}
_CRITICS_ENCODER = "actor.trunk.critic_encoder"  # of `critic_only`
_SET_ELSEWHERE = ("lr", "weight_decay")


def _is_number(x: object, high: float = math.inf) -> bool:
    return isinstance(x, Real) and not isinstance(x, bool) and 0 <= float(x) < high


def _are(values: object, count: int, test: Callable[[Any], bool]) -> bool:
    return isinstance(values, tuple) and len(values) == count and all(map(test, values))


# The options of our own optimisers. PyTorch's check theirs.
_VALID: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "betas": ("two numbers in [0, 1)", lambda x: _are(x, 2, lambda beta: _is_number(beta, 1))),
    "eps": ("a number, at least 0", _is_number),
    "momentum": ("a number in [0, 1)", lambda x: _is_number(x, 1)),
    "nesterov": ("True or False", lambda x: isinstance(x, bool)),
    "ns_steps": ("a whole number below 100", lambda x: _is_number(x, 100) and type(x) is int),
    "ns_coefficients": ("three numbers", lambda x: _are(x, 3, lambda n: isinstance(n, Real))),
    "adjust_lr_fn": (" or ".join(map(repr, LR_FACTORS)), lambda x: x in LR_FACTORS),
}


class Setting(Hyperparameter):
    """One that the optimisers of `make_optimizer` follow. They leave a class's own namesake be."""

    def gives_way_in(self, cls: type) -> bool:
        return not self.kept_as and has_own(cls, self.name, "the optimiser")


class Choice(Setting):
    """An optimiser's name or class. A class of `torch.optim` becomes its name, which is no code."""

    def check(self, value: Any) -> Kind:
        if isinstance(value, type) and issubclass(value, torch.optim.Optimizer):
            value = next((name for name, cls in _OF_TORCH.items() if cls is value), value)
        elif not isinstance(value, str):
            raise TypeError(
                "optimizer must be a name such as 'adamw' or a class such as torch.optim.AdamW, "
                f"not {value!r:.100}. Give its keywords as optimizer_options={{...}}."
            )
        elif (value := value.lower()) not in _OF_TORCH:
            hint = suggestion(value, _OF_TORCH) or f" There are {', '.join(sorted(_OF_TORCH))}."
            raise ValueError(f"optimizer must be one of torch.optim, not {value!r:.100}.{hint}")
        cls = _OF_TORCH[value] if isinstance(value, str) else value
        if issubclass(cls, torch.optim.LBFGS | torch.optim.SparseAdam):
            raise ValueError(
                f"optimizer must step along one dense gradient, and {cls.__name__} does not. "
                "Choose another, such as 'adam'."
            )
        return value


class Options(Setting):
    """The keywords of the chosen optimiser. On a command line they are JSON."""

    def check(self, value: Any) -> dict[str, Any] | None:
        if value is None:
            return None
        if not isinstance(value, Mapping) or not all(isinstance(name, str) for name in value):
            raise TypeError(self._complaint("a dict of keywords, as in {'momentum': 0.9},", value))
        for name in value.keys() & _SET_ELSEWHERE:
            raise ValueError(f"{name} is a hyperparameter of its own. Move it out of {self.name}.")
        return {name: _plain(item) for name, item in value.items()} or None

    def parse(self, text: str) -> dict[str, Any] | None:
        try:
            return self.check(None if text.strip().lower() == "none" else json.loads(text))
        except (json.JSONDecodeError, TypeError):
            raise ValueError(self._complaint('JSON, as in {"momentum": 0.9},', text)) from None

    def why_unused(self, values: Mapping[str, Any]) -> str | None:
        """So a preset's options go, when the user chooses an optimiser that lacks one of them."""
        kind, options = values.get("optimizer"), values.get(self.name)
        if isinstance(kind, str):
            kind = Muon if kind.lower() == "muon" else _OF_TORCH.get(kind.lower())
        kind = Muon if kind is torch.optim.Muon else kind
        if not (isinstance(kind, type) and isinstance(options, Mapping)):
            return None  # `check` reports what is wrong with them
        known = _keywords(kind)
        for name in options:
            if known is not None and name not in (*known, *_SET_ELSEWHERE):
                listed = ", ".join(each for each in known if each not in _SET_ELSEWHERE)
                return f"on {kind.__name__}, which has no option {name!r}. It has {listed}"
        return None


def _plain(value: object) -> object:
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    return value.item() if isinstance(value, np.generic) else value


def _keywords(cls: type) -> list[str] | None:
    """Those of an optimiser's constructor, past its parameters; None if it takes any."""
    parameters = list(inspect.signature(cls).parameters.values())[1:]
    if any(each.kind is each.VAR_KEYWORD for each in parameters):
        return None
    return [each.name for each in parameters if each.kind is not each.VAR_POSITIONAL]


def _followed(policy: PolicyModule) -> dict[str, Any]:
    """The value of each `Setting` that the policy has."""
    declared = policy.hyperparameters
    return {n: v for n, v in policy.settings().items() if isinstance(declared[n], Setting)}


def make(
    policy: PolicyModule, names: Sequence[str], critics: Sequence[str], adam: Mapping[str, object]
) -> Optimizer:
    """See `BasePolicy.make_optimizer`."""
    critics = [critics] if isinstance(critics, str) else critics
    settings, parts = _followed(policy), (*names, *critics)
    kind, options = settings.get("optimizer", "adam"), settings.get("optimizer_options") or {}
    options = {**adam, **options} if kind in _OURS else options
    optimizer: Optimizer
    if kind in _OURS and options.keys() <= {*(_keywords(_OURS[kind]) or ())}:
        for name, value in options.items():
            if not _VALID[name][1](value):
                raise ValueError(f"{kind}'s {name} must be {_VALID[name][0]}, not {value!r:.100}.")
        optimizer = _OURS[kind](policy, *parts, **options)
    else:
        optimizer = TorchOptimizer(policy, *parts, kind=_OF_TORCH.get(kind, kind), options=options)
    of_critics = (*critics, _CRITICS_ENCODER) if critics and "critic_lr" in settings else ()
    decay = "weight_decay" if "weight_decay" in settings else None
    optimizer.follow(dict.fromkeys(of_critics, "critic_lr"), decay)
    return optimizer


def check_followed(policy: PolicyModule) -> None:
    """After `build`: refuse a setting that none of the optimisers which it made will follow."""
    settings = _followed(policy)
    made = [x for x in policy.modules() if isinstance(x, Optimizer) and x.follows_owner]
    for name, value in settings.items():
        users = [each for each in made if each.rates or name != "critic_lr"]
        if value not in (None, "adam") and not users:
            call = "make_optimizer(..., critics=[...])" if name == "critic_lr" else "make_optimizer"
            raise ValueError(
                f"{name} has no effect on {type(policy).__name__}, whose `build` does not call "
                f"self.{call}. Use that in place of its own optimiser, or leave {name} out."
            )
    muons = [each for each in made if isinstance(each, Muon)]
    if muons and not any(each.matrices for each in muons):
        raise ValueError("optimizer='muon' has no effect without hidden layers. Choose 'adamw'.")
