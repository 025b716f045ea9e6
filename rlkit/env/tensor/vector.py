"""A tensor env as a vector env, and as collectors see it."""

import copy
from typing import Any

import numpy as np
import torch

from rlkit.checks import check_flag
from rlkit.env import rows
from rlkit.env.backends.public_adapter import PublicAdapter, VectorAdapter
from rlkit.env.protocol import ColumnarEnv, NativeEnvs, Step
from rlkit.env.resuming.env_state import summary
from rlkit.env.tensor.actions import TensorActionCheck
from rlkit.env.tensor.base import TensorEnv
from rlkit.env.tensor.simulator import Simulator
from rlkit.env.vector import Actions, BaseVectorEnv, Ids, ResetResult, Seeds, StepResult
from rlkit.seeding import derive_seed
from rlkit.spaces import Columns, object_array, take


class TensorVectorEnv(BaseVectorEnv):
    """The rows of a `TensorEnv`, as `make_envs` returns them. They share one random stream.

    Args:
        device: Where the state lives. By default on the CPU, or in a run where its policy is.
        capture: If false, the env runs in eager PyTorch. In a run, by default as its policy does.
    """

    is_async = False

    def __init__(
        self,
        env: TensorEnv,
        num_envs: int,
        device: str | torch.device | None = None,
        capture: bool | None = None,
    ) -> None:
        self.simulator, self.env_num = Simulator(env, num_envs), num_envs
        self._seen = env.observation_space
        self.observation_space = [env.observation_space] * num_envs
        self.action_space = [copy.deepcopy(env.action_space) for _ in range(num_envs)]
        self.check_actions = TensorActionCheck(env.action_space)
        self._asked = device, None if capture is None else check_flag("capture", capture)
        self._follow(torch.device("cpu"), True)

    @property
    def state(self) -> dict[str, Any]:
        """The env's state. These are the live tensors, so writing into them changes the envs."""
        return self.simulator.state

    def capture_report(self) -> dict[str, str]:
        """How `reset` and `step` have run so far, as for a policy."""
        return self.simulator.report()

    def _follow(self, device: torch.device, capture: bool) -> None:
        own_device, own_capture = self._asked
        place = torch.device(own_device or device), capture if own_capture is None else own_capture
        if place != (self.simulator.device, self.simulator.capture):
            self.simulator.place(*place)

    def reset_columns(self, ids: np.ndarray, kwargs: dict[str, Any]) -> dict[str, Columns]:
        """Copies of what a reset of these envs gives."""
        self._check_open()
        if given := [k for k, v in kwargs.items() if v and k not in ("seed", "return_info")]:
            raise ValueError(
                f"A tensor env's reset takes no {given[0]}. Make that an attribute of the env, and "
                "assign it with set_env_attr."
            )
        if kwargs.get("seed") is not None:
            self._seed_env(rows.spread_seed(kwargs["seed"], ids.tolist()))
        return take(self.simulator.restart(ids), ids)

    def step_columns(self, actions: object, ids: np.ndarray) -> dict[str, Columns]:
        """Copies of what a step of these envs gives."""
        self._check_open()
        return take(self.simulator.advance(self.check_actions(actions, len(ids)), ids), ids)

    def _rows(self, obs: Columns, info: dict[str, Columns], ids: np.ndarray) -> ResetResult:
        return rows.public_rows(obs, {**info, "env_id": ids}, self._seen)

    def reset(self, id: Ids = None, **kwargs: object) -> ResetResult:
        ids = np.array(rows.check_ids(id, self.env_num), np.int64)
        if not len(ids):
            return object_array([]), object_array([])
        first = self.reset_columns(ids, kwargs)
        return self._rows(first["obs"], first["info"], ids)

    def step(self, action: Actions, id: Ids = None) -> StepResult:
        ids = np.array(rows.check_ids(id, self.env_num), np.int64)
        step = self.step_columns(action, ids)
        obs, infos = self._rows(step["obs"], step["info"], ids)
        return obs, step["rew"], step["terminated"], step["truncated"], infos

    def seed(self, seed: Seeds = None) -> list[int | None]:
        self._check_open()
        self._seed_env(seeds := self._seed_spaces(seed))
        return seeds

    def _seed_env(self, seeds: list[int | None]) -> None:
        if given := [each for each in seeds if each is not None]:
            self.simulator.generator.manual_seed(derive_seed(given[0], "tensor env", *given[1:]))

    def get_env_attr(self, key: str, id: Ids = None) -> list[Any]:
        return self.simulator.attributes.get(key, rows.check_ids(id, self.env_num))

    def set_env_attr(self, key: str, value: object, id: Ids = None) -> None:
        """One that the env names in `per_env` takes one value, or one for each of these envs."""
        self.simulator.attributes.set(key, value, rows.check_ids(id, self.env_num))

    def render(self, **kwargs: object) -> list[Any]:
        return list(self.simulator.render())

    def close(self) -> None:
        self.is_closed = True

    def _time_limit(self) -> int | None:
        return self.simulator.env.max_episode_steps

    def _set_replay(self, replay: bool | int) -> None:
        if replay is not False:
            raise ValueError(
                f"replay={replay!r} has no effect: a tensor env is always saved. Leave it out."
            )

    def _as_columnar(self) -> ColumnarEnv:
        return (TensorAdapter if self._behaves_like(TensorVectorEnv) else PublicAdapter)(self)

    def _snapshot_envs(self) -> dict[str, Any]:
        return {"tensor": self.simulator.saved()}

    def _restore_envs(self, tree: dict[str, Any]) -> dict[int, str]:
        if "tensor" not in tree:
            return self._all_inexact("it was saved from another kind of vector env")
        problems = self.simulator.load(tree["tensor"])
        return self._all_inexact(summary(problems)) if problems else {}


class TensorAdapter(VectorAdapter):
    """Skips the rows of the public interface, and offers the env's bound steps."""

    venv: TensorVectorEnv

    def native(self) -> NativeEnvs:
        self.venv._check_open()
        return self.venv.simulator.native

    def reset(self, ids: np.ndarray, **kwargs: object) -> tuple[Columns, dict[str, Any]]:
        ids = np.array(rows.check_ids(ids, self.num_envs), np.int64)
        first = self.venv.reset_columns(ids, kwargs)
        return first["obs"], {**first["info"], "env_id": ids}

    def restart(self, ids: np.ndarray) -> tuple[Columns, dict[str, Any]]:
        first = self.venv.simulator.restart(ids)
        return take(first["obs"], ids), {**take(first["info"], ids), "env_id": ids}

    def step(self, actions: Columns, ids: np.ndarray) -> Step:
        step = self.venv.step_columns(actions, ids)
        ends, info = (step["terminated"], step["truncated"]), {**step["info"], "env_id": ids}
        return Step(ids, step["obs"], step["rew"].astype(np.float64, copy=False), *ends, info)
