"""Builds a member of a set from what the user gave for it: a name, a class or a function."""

import copy
import inspect
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from rlkit.multiagent.scripted import RandomPolicy, ScriptedPolicy
from rlkit.policy import BasePolicy, algorithms
from rlkit.policy.global_generators import seeded_globals
from rlkit.policy.protocol import Trainable
from rlkit.redaction import hide
from rlkit.spelling import suggestion


def read_spec(policy_id: str, spec: object) -> tuple[type[BasePolicy], dict[str, Any]]:
    """The class and keywords that a name, class, function or `(either, keywords)` stands for."""
    if isinstance(spec, tuple) and len(spec) == 2 and isinstance(spec[1], Mapping):
        cls, keywords = read_spec(policy_id, spec[0])
        return cls, {**keywords, **spec[1]}
    if isinstance(spec, str):
        known = {**algorithms(), "random": RandomPolicy}
        name = spec if spec in known else {n.lower(): n for n in known}.get(spec.lower(), spec)
        if name not in known:
            raise ValueError(
                f"The policy {policy_id!r} is to be a {name!r}, but there are only "
                f"{', '.join(sorted(known))}.{suggestion(name, known)}"
            )
        return known[name], {}
    if isinstance(spec, type) and issubclass(spec, BasePolicy):
        return spec, {}
    if callable(spec) and not isinstance(spec, type | Trainable):
        return ScriptedPolicy, {"function": spec}
    raise TypeError(
        f"The policy {policy_id!r} is {hide(spec)!r:.100}. Give an algorithm's name or class, "
        '(name, hyperparameters), "random", a function from observation to action, or a policy.'
    )


def build(cls: type[BasePolicy], arguments: Mapping[str, Any], seed: int) -> BasePolicy:
    """A new policy. It gets its own copy of any module among the arguments."""
    own = {name: x if name == "function" else copy.deepcopy(x) for name, x in arguments.items()}
    parameters = inspect.signature(cls.__init__).parameters
    if "seed" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        own.setdefault("seed", seed)
    with seeded_globals(seed, "member"):  # for a user's constructor that takes no seed
        return cls(**own)


def member_seed(seed: int, policy_id: str) -> int:
    """The seed of one member of a set that has `seed`."""
    entropy = [seed, zlib.crc32(policy_id.encode())]
    return int(np.random.SeedSequence(entropy).generate_state(1)[0]) >> 1
