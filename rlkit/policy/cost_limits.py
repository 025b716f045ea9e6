"""The hyperparameter `cost_limit`, and the rounds in which a Learner tunes its multipliers."""

import json
import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np

from rlkit.capture import across
from rlkit.nn.costs import Costs, Gains
from rlkit.nn.derived import named_weights
from rlkit.nn.optimizer import Optimizer
from rlkit.policy.hyperparameters import Hyperparameter
from rlkit.policy.module import PolicyModule
from rlkit.policy.namesakes import has_own
from rlkit.policy.protocol import Learning

COST = "cost"
NO_DATASET = (
    "cost_limit cannot be used with a dataset: its multipliers follow the costs of the policy's "
    "own episodes. Learn from the dataset first, and give that run as init_from."
)
_EXPECTED = 'a finite number, or a dict of them by key of the info, as in {"speed": 25},'

Limit = float | dict[str, float] | None


class OfCostLimit(Hyperparameter):
    """A setting of the controller. It leaves a class's own namesake be."""

    def why_unused(self, values: Mapping[str, Any]) -> str | None:
        is_set = values.get("cost_limit") is not None  # 0 is a limit too
        return None if is_set else "without cost_limit. Set that, or leave it out"

    def gives_way_in(self, cls: type) -> bool:
        return has_own(cls, self.name, "the algorithm")


class CostLimit(Hyperparameter):
    """A number for `info["cost"]`, or numbers by key. On a command line those are JSON."""

    def check(self, value: Any) -> Limit:
        if value is None:
            return None
        limits = _by_key(value)
        for key, limit in limits.items():
            is_number = isinstance(limit, Real) and not isinstance(limit, bool)
            if not (isinstance(key, str) and key and is_number):
                raise TypeError(self._complaint(_EXPECTED, value))
        if not limits or not all(map(math.isfinite, limits.values())):
            raise ValueError(self._complaint(_EXPECTED, value))
        checked = {key: float(limit) for key, limit in limits.items()}
        return checked if isinstance(value, Mapping) else checked[COST]

    def parse(self, text: str) -> Limit:
        word = text.strip()
        try:
            if word.startswith("{"):
                return self.check(json.loads(word))
            return None if word.lower() == "none" else self.check(float(word))
        except (TypeError, ValueError, RecursionError):
            raise ValueError(self._complaint(_EXPECTED, text)) from None

    def gives_way_in(self, cls: type) -> bool:
        return has_own(cls, self.name, "the algorithm")

    def check_effect(self, value: object, values: Mapping[str, Any]) -> None:
        """Limits may change, but each key has critics of its own."""
        if (new := sorted(_by_key(value))) != (old := sorted(_by_key(values[self.name]))):
            raise ValueError(
                f"The policy was built with limits on {old or 'no cost'}, and cannot have them on "
                f"{new or 'none'}. Start a new run with that cost_limit, and this one as init_from."
            )


def _by_key(limit: object) -> Mapping[Any, Any]:
    return {} if limit is None else limit if isinstance(limit, Mapping) else {COST: limit}


def limited_keys(declared: Mapping[str, Hyperparameter], values: Mapping[str, Any]) -> list[str]:
    """Those of a policy's `cost_limit`, unless its class has given that name another meaning."""
    is_ours = isinstance(declared.get("cost_limit"), CostLimit)
    return sorted(_by_key(values["cost_limit"])) if is_ours else []


def limits_of(policy: object) -> dict[str, float]:
    """The present limits of any policy or set of policies, by key. Most have none."""
    keys, settings = getattr(policy, "limited_costs", ()), vars(policy)
    return {key: _by_key(settings["cost_limit"])[key] for key in keys}


def check_has_costs(policy: PolicyModule) -> None:
    """After `build`, which a subclass may have replaced, or may have given other optimisers."""
    if not policy.limited_costs:
        return
    if not isinstance(costs := getattr(policy, "costs", None), Costs):
        raise _ignored(policy, "`build` makes no cost critics")
    parts = [name for x in policy.modules() if isinstance(x, Optimizer) for name in x.names]
    trained = {id(weight) for part in parts for _, weight in named_weights(policy, part)}
    if parts and trained.isdisjoint(map(id, costs.parameters())):
        raise _ignored(policy, 'optimisers leave out "costs"')


def tune_multipliers(policy: Learning, rewards: np.ndarray, costs: np.ndarray, unit: float) -> None:
    """One round of the controller, given some steps as the env reported them.

    `unit` is the reward that the policy learns as 1.
    """
    if not policy.costs.has_collector:
        raise ValueError(
            "cost_limit goes by the costs of whole episodes, and no collector has reported any. "
            "Fill the buffer with a Collector of one agent that acts with this policy, or pass "
            'finished episodes to policy.record_costs, as in {"cost": [12.0, 30.0]}.'
        )
    if not policy.gradient_steps:
        policy.costs.uses.zero_()  # those of init_from say nothing about this class
    elif policy.gradient_steps >= getattr(policy, "actor_every", 1):
        for uses, part in zip(policy.costs.uses, ("critics", "actor"), strict=True):
            if not uses:
                raise _ignored(policy, f"gradient step trains the {part} without `self.costs`")
    aims = [limit - policy.cost_margin * abs(limit) for limit in limits_of(policy).values()]
    gains = Gains(policy.cost_kp, policy.cost_ki, policy.cost_kd)
    sums = across.total(policy.costs.take_sums(rewards, costs))
    policy.costs.end_round(sums, aims, gains, unit)


def _ignored(policy: object, why: str) -> TypeError:
    return TypeError(
        f"cost_limit would have no effect on {type(policy).__name__}, whose {why}. Call the method "
        "that it overrides, or copy that one's lines about costs."
    )
