"""The spaces on which a policy is checked, and small runs on them."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium import Env, ObservationWrapper, Space
from gymnasium.spaces import (
    Box,
    Dict,
    Discrete,
    Graph,
    MultiBinary,
    MultiDiscrete,
    OneOf,
    Sequence,
    Text,
    Tuple,
    flatdim,
)
from torch import Tensor, nn

from rlkit.experiment.datasets import ONLINE_ONLY
from rlkit.experiment.preset import preset
from rlkit.experiment.training import find_algorithm, train
from rlkit.nn.tables import table_refusal
from rlkit.offline import Dataset, record
from rlkit.policy import BC, BasePolicy
from rlkit.policy.hyperparameters import without_effect
from rlkit.spaces import ActionCodec, ObservationCodec
from rlkit.trainer import Trainer

_VECTOR = Box(-1, 1, (5,), np.float32)
_STARTS = np.array([[1, -1], [0, 5]])

OBSERVATIONS: dict[str, Space] = {
    "vector": _VECTOR,
    "scalar": Box(-1, 1, (), np.float64),
    "matrix": Box(-1, 1, (5, 5), np.float32),
    "integers": Box(-3, 3, (2,), np.int32),
    "float_image": Box(-1, 1, (84, 84, 1), np.float32),
    "channels_first": Box(0, 255, (3, 8, 10), np.uint8),
    "channels_last": Box(0, 255, (10, 8, 3), np.uint8),
    "discrete": Discrete(5),
    "discrete_start": Discrete(3, start=-1),
    "multi_discrete": MultiDiscrete(np.array([[2, 3], [4, 1]]), start=_STARTS),
    "multi_binary": MultiBinary([3, 10, 10]),
    "tuple": Tuple([Discrete(10), _VECTOR]),
    "dict": Dict(task=Discrete(10), position=_VECTOR),
    "nested": Dict(
        items=Tuple([Dict(held=MultiBinary(2)), Discrete(2)]),
        camera=Box(0, 255, (6, 6), np.uint8),
    ),
}

# Further ones for an algorithm that keeps a table, as all of the above that nest are too many.
FINITE: dict[str, Space] = {
    "finite_dict": Dict(task=Discrete(3, start=1), rest=Tuple([MultiBinary(2), Discrete(2)])),
}

ACTIONS: dict[str, Space] = {
    "discrete": Discrete(5),
    "box": _VECTOR,
    "discrete_start": Discrete(3, start=-1),
    "multi_discrete": MultiDiscrete([1, 2, 3, 4]),
    "multi_discrete_start": MultiDiscrete(np.array([[2, 3], [3, 2]]), start=_STARTS),
    "multi_binary": MultiBinary([2, 2]),
    "scalar_box": Box(0, 3, (), np.float64),
    "tiny_box": Box(1e-4, 2e-4, (2, 2), np.float32),
    "integer_box": Box(0, 3, (2, 3), np.int32),
    "unbounded_box": Box(np.array([-np.inf, 0, -1], "f"), np.array([np.inf, np.inf, 1], "f")),
    "tuple": Tuple([Discrete(2), Discrete(3), _VECTOR]),
    "dict": Dict(
        choice=Discrete(3),
        parameters=Box(-1, 1, (1,), np.float32),
        inner=Dict(a=Tuple([Discrete(2), Discrete(3)])),
    ),
}

# Leaves whose size or form varies. Each is a key of a Dict, and "all" stands for all of them.
PADDED: dict[str, Space] = {
    "set": Sequence(Dict(place=Box(-1, 1, (2,)), kind=Discrete(3, start=1))),
    "graph": Graph(Box(-1, 1, (3,)), Discrete(2)),
    "text": Text(12, charset="ab ."),
    "one_of": OneOf([Discrete(3), Box(-1, 1, (2,))]),
}

# Each applies if the algorithm has that hyperparameter.
SMALL: dict[str, Any] = {
    **{"hidden": (16,), "batch_size": 12, "population_size": 4, "target_every": 3},
    **{"rollout_steps": 8, "epochs": 2},
    **{"buffer_size": 200, "learning_starts": 12, "train_every": 4, "updates": 1},
    **{"memory_size": 8, "sequence_length": 3, "burn_in": 1, "memory_window": 4},
}
# And each of these if its preset sets it.
SMALLER: dict[str, Any] = {"critic_hidden": (16,), "embedding_size": 16}


class OwnMemory(nn.Module):
    """A memory as a user might write it, whose output has another size than its state."""

    state_size = 4

    def __init__(self, in_features: int) -> None:
        super().__init__()
        self.recurrent = nn.Linear(in_features + self.state_size, self.state_size)

    def forward(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        after = self.recurrent(torch.cat([x, state], dim=1)).tanh()
        return torch.cat([after, state], dim=1), after


class Numbered(ObservationWrapper):
    """Shows the position of a one-hot observation's 1, for an algorithm that keeps a table."""

    def __init__(self, make_env: Callable[[], Env]) -> None:
        super().__init__(make_env())
        self.observation_space = Discrete(flatdim(self.env.observation_space))

    def observation(self, observation: np.ndarray) -> np.ndarray:
        return observation.argmax(-1)


class AlgorithmUnderTest:
    """Starts small runs of an algorithm, given as a name or a class, with these `settings`."""

    def __init__(self, algorithm: str | type[BasePolicy], settings: Mapping[str, Any]) -> None:
        self.algorithm, self.settings = algorithm, settings
        self.cls = cls = find_algorithm(algorithm)
        self.datasets: dict[Any, Dataset] = {}
        self.defaults = preset(cls, None, {}, self.algorithm)
        codecs = {name: ActionCodec(space) for name, space in ACTIONS.items()}
        self.actions = [name for name in ACTIONS if not cls.supports.refusal(codecs[name])]
        self.refused = [name for name in ACTIONS if name not in self.actions]
        self.maskable = [n for n in self.actions if cls.supports.masks and codecs[n].mask_size]
        # Only an Actor promises to read every observation.
        self.observations = list(OBSERVATIONS) if cls.has_actor else ["vector"]
        self.unread: list[str] = []
        self.plain, self.nested = "vector", "dict" if cls.has_actor else "vector"
        """The observations of the checks that are about something else."""
        self.is_tabular = cls.supports.table_size is not None
        if (size := cls.supports.table_size) is not None:
            read = {name: ObservationCodec(space) for name, space in OBSERVATIONS.items()}
            self.unread = [n for n in read if table_refusal(read[n], codecs["discrete"], size)]
            self.observations = [name for name in (*read, *FINITE) if name not in self.unread]
            self.plain, self.nested = "discrete", "finite_dict"

    def readable(
        self, make_env: Callable[[], Env], one_hots: np.ndarray
    ) -> tuple[Callable[[], Env], np.ndarray]:
        """An env of one-hot observations, and some of those, in a form that the algorithm reads."""
        if self.is_tabular:
            return partial(Numbered, make_env), one_hots.argmax(-1)
        return make_env, one_hots

    def start(self, env: Callable[[], Env], **wanted: Any) -> Trainer:
        """A run that has not yet taken a step, with the `wanted` settings that apply to it."""
        run = {"seed": 0, "num_envs": 2, "schedule_steps": 1000}
        run |= {} if self.cls.on_policy else {"iteration_steps": 16}
        if self.defaults.get("num_workers") and wanted.get("num_workers") != 0:
            run |= {"background": False, "iteration_steps": 16}  # timing must play no part
            run |= {} if self.cls.on_policy else {"fragment_steps": 4}
        known = {*self.cls.hyperparameters, *run, "capture", "num_workers"}
        small = SMALL | {name: value for name, value in SMALLER.items() if name in self.defaults}
        values = {name: value for name, value in (small | run | wanted).items() if name in known}
        if self.defaults.get("worker_gradients"):  # each is that of a whole rollout
            values.pop("batch_size", None)
        if self.cls.needs_dataset:
            values = self._with_dataset(values, env, wanted.get("offline_steps"))
        idle = without_effect(self.cls, {**values, **self.settings})
        values = {name: values[name] for name in values if name not in idle} | dict(self.settings)
        return train(self.algorithm, env, 0, eval_every=None, progress=False, **values)

    def _with_dataset(
        self, values: dict[str, Any], env: Callable[[], Env], offline_steps: int | None
    ) -> dict[str, Any]:
        """The run stays offline, unless it is on-policy or can do as `offline_steps` asks."""
        if env not in self.datasets:
            with env() as one:
                untrained = BC(one.action_space, one.observation_space, seed=0, capture=False)
            self.datasets[env] = record(untrained, env, steps=64, num_envs=8, deterministic=False)
        values = {**values, "dataset": self.datasets[env]}
        if self.cls.on_policy:
            return values
        if offline_steps and "n_step" in self.cls.hyperparameters:
            return {**values, "offline_steps": offline_steps}
        unused = ("num_envs", "num_workers", *ONLINE_ONLY)
        return {n: v for n, v in values.items() if n not in unused} | {"iteration_steps": 4}
