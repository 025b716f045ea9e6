"""Keeps the state of a tensor env's rows, and moves them on by captured steps."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from rlkit.capture import CapturedStep
from rlkit.capture.arrays import Arrays
from rlkit.checks import check_optional_count
from rlkit.env import masks
from rlkit.env.protocol import NativeEnvs
from rlkit.env.tensor.attributes import Attributes
from rlkit.env.tensor.base import State, TensorEnv
from rlkit.env.tensor.forms import (
    Form,
    as_given,
    fitted,
    for_all,
    forms_of,
    forms_of_space,
    split_step,
)
from rlkit.env.tensor.rehearsal import drawing, rehearse
from rlkit.spaces import Columns, leaves, tree_map
from rlkit.spaces.masks import MASK_KEYS

TURN = "turn"


class Rows(nn.Module):
    """The state of all envs, and the two functions that change it in place.

    Attributes:
        state: As the env's `reset` lays it out.
        clock: The steps that each env has made in its episode.
        own: The env's attributes that have a row for each env.
    """

    env: TensorEnv
    clock: Tensor

    def __init__(self, env: TensorEnv, count: int, own: dict[str, Tensor]) -> None:
        super().__init__()
        self.name, self.count, self.own = type(env).__name__, count, own
        vars(self)["env"] = env  # Not as a submodule, even if it is a module.
        self.obs_forms, self.action_forms = (
            forms_of_space(_space(env, name), count, f"{self.name}.{name}")
            for name in ("observation_space", "action_space")
        )
        self.register_buffer("clock", torch.zeros(count, dtype=torch.int64))
        self.state: State = {}
        self.state_forms: dict[str, Any] = {}
        self.info_forms: dict[str, Any] | None = None

    def lay_out(self, first: object) -> None:
        """Take the layout, and for now the values, of what a reset has returned."""
        if not isinstance(first, dict):
            raise TypeError(
                f"{self.name}.reset returned a {type(first).__name__}. Return only the state, as "
                'a dict of tensors such as {"position": torch.rand(num_envs)}.'
            )
        self.state_forms = forms_of(first, self.count, f"{self.name}.reset returned state")
        if self.env.agents and self.state_forms.get(TURN) != Form((self.count,), torch.int64):
            raise ValueError(
                f"{self.name} has agents, so its state needs {TURN!r}: for each env, the position "
                "in `agents` of the one to move, as an int64."
            )
        self.state = tree_map(lambda x: x.detach().contiguous().clone(), first)

    def restart(self, inputs: Arrays) -> Arrays:
        """Start an episode in the rows that `which` marks. Other rows' outputs mean nothing."""
        with torch.no_grad():
            which, before = inputs["which"], tree_map(torch.clone, self.own)
            first = self._fit_state(self.env.reset(self.count), "reset")
            first = tree_map(lambda x: x.to(which.device), first)
            outputs = self._seen(first)
            self._keep(which, first, torch.zeros_like(self.clock), before)
            return outputs

    def advance(self, inputs: Arrays) -> Arrays:
        """Step the rows that `active` marks. Other rows' outputs mean nothing.

        Those rows may be past their episode's end, so they take the state of the row `stand_in`.
        """
        with torch.no_grad():
            active, stand_in = inputs["active"], inputs["stand_in"]
            before = tree_map(torch.clone, self.own)
            state = tree_map(lambda x: _where(active, x, x.index_select(0, stand_in)), self.state)
            result = self.env.step(state, as_given(inputs["action"], self.action_forms))
            state, reward, terminated, info = split_step(result, self.name)
            state, clock = self._fit_state(state, "step"), self.clock + 1
            limit = self.env.max_episode_steps
            outputs = self._seen(state)
            outputs["info"] = {**self._fit_info(info), **outputs["info"]}
            outputs["rew"], outputs["terminated"] = self._fit_outcome(reward, terminated)
            outputs["truncated"] = clock < 0 if limit is None else clock >= limit
            self._keep(active, state, clock, before)
            return outputs

    def _keep(self, rows: Tensor, state: State, clock: Tensor, own: dict[str, Tensor]) -> None:
        """Change only `rows`. The env has already changed `self.own`, which was `own` before."""
        targets = [*leaves(self.state), self.clock, *self.own.values()]
        new = [*leaves(state), clock, *self.own.values()]
        old = [*leaves(self.state), self.clock, *own.values()]
        values = [_where(rows, ours, theirs) for ours, theirs in zip(new, old, strict=True)]
        for target, value in zip(targets, values, strict=True):
            target.copy_(value)

    def _seen(self, state: State) -> Arrays:
        """The observation and its info; in a game also whose turn it is, and each agent's view."""
        outputs = self._view(state)
        if self.env.agents:
            turn = outputs[TURN] = state[TURN]
            outputs["views"] = {
                str(agent): self._view({**state, TURN: torch.full_like(turn, agent)})
                for agent in range(len(self.env.agents))
            }
        return outputs

    def _view(self, state: State) -> Arrays:
        # Copies, so that looking at a state cannot change it.
        obs = self.env.observe(tree_map(torch.clone, state))
        said = f"{self.name}.observe returned obs"
        obs = fitted(obs, self.obs_forms, said, "observation_space", casts=True)
        if (mask := self.env.action_masks(tree_map(torch.clone, state))) is None:
            return {"obs": obs, "info": {}}
        forms_of(mask, self.count, f"{self.name}.action_masks returned a mask")
        return {"obs": obs, "info": {masks.KEY: mask}}

    def _fit_state(self, state: object, method: str) -> State:
        said = f"{self.name}.{method} returned state"
        return fitted(state, self.state_forms, said, "the first reset", casts=False)

    def _fit_outcome(self, reward: object, terminated: object) -> tuple[Tensor, Tensor]:
        count, device, said = self.count, self.clock.device, f"{self.name}.step returned"
        shape = (count, len(self.env.agents)) if self.env.agents else (count,)
        # Collectors take float64, which not every other device has.
        form = Form(shape, torch.float64 if device.type == "cpu" else torch.float32)
        reward = fitted(for_all(reward, count, device), form, f"{said} reward", "rlkit", True)
        flags, form = for_all(terminated, count, device), Form((count,), torch.bool)
        return reward, fitted(flags, form, f"{said} terminated", "rlkit", casts=False)

    def _fit_info(self, info: dict[str, Any]) -> dict[str, Any]:
        info, said = for_all(info, self.count, self.clock.device), f"{self.name}.step returned info"
        if self.info_forms is not None:
            return fitted(info, self.info_forms, said, "the first step's", casts=False)
        forms = forms_of(info, self.count, said)
        wide = [key for key, form in forms.items() if type(form) is Form and len(form.shape) > 1]
        if taken := [key for key in info if key == masks.KEY or (key in MASK_KEYS and key in wide)]:
            raise ValueError(
                f"{said}[{taken[0]!r}], but the first action of an episode needs a mask too. "
                "Return it from a method action_masks(self, state), or if it is no mask, rename it."
            )
        if "env_id" in info:
            raise ValueError(f"{said}['env_id'], which rlkit adds itself. Use another name.")
        return info


class Simulator:
    """Runs `count` rows of an env. All that goes in and out is NumPy's, with a row for each env.

    Attributes:
        attributes: Reads, assigns and saves those of the env.
        native: The two bound steps, which do all the work of `advance` and `restart`.
        generator: Stands in for PyTorch's global one while the env's methods run.
    """

    def __init__(self, env: TensorEnv, count: int) -> None:
        self.env, self.count = env, count
        check_optional_count(f"{type(env).__name__}.max_episode_steps", env.max_episode_steps)
        self.attributes = Attributes(env, count)
        self._rows = rows = Rows(env, count, self.attributes.own)
        self.generator = torch.Generator()
        self.generator.seed()
        self._action = _zeros(rows.action_forms)
        self._which, self._active = np.zeros(count, bool), np.ones(count, bool)
        self._stand_in = np.zeros(1, np.int64)
        rows.lay_out(self._rehearse("reset", lambda: env.reset(count)))
        nobody = {"which": torch.from_numpy(self._which)}
        self._rehearse("observe", lambda: rows.restart(nobody))
        self.place(torch.device("cpu"), capture=True)

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k not in ("native", "_restart", "_advance")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.place(self.device, self.capture)

    @property
    def state(self) -> State:
        """The live tensors."""
        return self._rows.state

    def place(self, device: torch.device, capture: bool) -> None:
        """Move the state, and start with new steps. Earlier bindings must not be used again."""
        rows = self._rows
        self.device, self.capture = device, capture
        self.attributes.move(device)
        rows.state, rows.own = tree_map(lambda x: x.to(device), rows.state), self.attributes.own
        rows.to(device)
        options: dict[str, Any] = {"capture": capture, "generator": self.generator}
        self._restart = CapturedStep(rows.restart, rows, name=f"{rows.name}.reset", **options)
        options["prepare"] = self._rehearse_step
        self._advance = CapturedStep(rows.advance, rows, name=f"{rows.name}.step", **options)
        inputs = {"action": self._action, "active": self._active, "stand_in": self._stand_in}
        step, restart = self._advance.bind(inputs), self._restart.bind({"which": self._which})
        self.native = NativeEnvs(self._action, step, self._which, restart)

    def restart(self, ids: np.ndarray) -> Arrays:
        """Start episodes in these rows. The next call overwrites what this one returns."""
        self._which.fill(False)
        self._which[ids] = True
        return self.native.restart.run()

    def advance(self, actions: Columns, ids: np.ndarray) -> Arrays:
        """Give each of these rows its action. The next call overwrites what this one returns."""

        def spread(target: np.ndarray, given: np.ndarray) -> None:
            target[...] = given[0]
            target[ids] = given

        tree_map(spread, self._action, actions)
        try:
            self._active.fill(False)
            self._active[ids], self._stand_in[0] = True, ids[0]
            return self.native.step.run()
        finally:
            self._active.fill(True)

    def _rehearse_step(self) -> None:
        """Once, when the first actions are known."""
        rows, given = self._rows, self.native.step.inputs
        if rows.info_forms is not None:
            return
        inputs = tree_map(lambda array: torch.from_numpy(array).to(self.device), given)
        before = tree_map(torch.clone, {"state": rows.state, "clock": rows.clock})

        def step() -> Arrays:
            live = {"state": rows.state, "clock": rows.clock}
            outputs = {**rows.advance(inputs), **tree_map(torch.clone, live)}
            tree_map(Tensor.copy_, live, before)
            return outputs

        info = self._rehearse("step", step)["info"]
        info.pop(masks.KEY, None)
        rows.info_forms = forms_of(info, self.count, "info")

    def _rehearse(self, method: str, run: Callable[[], Any]) -> Any:
        return rehearse(self.env, method, run, self.attributes.own)

    def render(self) -> np.ndarray:
        with torch.no_grad(), drawing(0):
            frames = self.env.render(tree_map(torch.clone, self.state))
        images = frames.cpu().numpy() if isinstance(frames, Tensor) else np.asarray(frames)
        if images.dtype != np.uint8 or images.ndim != 4 or images.shape[::3] != (self.count, 3):
            raise ValueError(
                f"{self._rows.name}.render returned {images.dtype} of shape {list(images.shape)}. "
                f"Return uint8 images of shape [{self.count}, height, width, 3]."
            )
        return images

    def report(self) -> dict[str, str]:
        return {"reset": self._restart.report(), "step": self._advance.report()}

    def saved(self) -> dict[str, Any]:
        rows = self._rows
        tensors = {"state": rows.state, "clock": rows.clock, "own": rows.own}
        return {
            "rows": tree_map(lambda x: x.cpu().numpy().copy(), tensors),
            "generator": self.generator.get_state().numpy(),
            "attributes": self.attributes.saved(),
        }

    def load(self, tree: dict[str, Any]) -> list[str]:
        """Row `i` takes saved row `i`, counting round. Returns what could not be restored."""
        rows, problems = self._rows, self.attributes.load(tree["attributes"])
        self.generator.set_state(torch.from_numpy(np.array(tree["generator"])))
        live = {"state": rows.state, "clock": rows.clock, "own": rows.own}
        order = np.arange(self.count) % len(tree["rows"]["clock"])
        saved = tree_map(lambda array: torch.from_numpy(array[order]), tree["rows"])
        if forms_of(saved, self.count, "rows") != forms_of(live, self.count, "rows"):
            return [*problems, "its state had other keys, shapes or dtypes"]
        tree_map(Tensor.copy_, live, saved)
        return problems


def _space(env: TensorEnv, name: str) -> spaces.Space:
    if not isinstance(space := getattr(env, name, None), spaces.Space):
        raise TypeError(
            f"{type(env).__name__}.{name} is {space!r}. Make it one of gymnasium.spaces, for a "
            "single env."
        )
    return space


def _where(rows: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    return torch.where(rows.reshape(-1, *[1] * (chosen.ndim - 1)), chosen, other)


def _zeros(forms: Any) -> Columns:
    if isinstance(forms, Form):
        return torch.zeros(forms.shape, dtype=forms.dtype).numpy()
    parts = forms.items() if isinstance(forms, dict) else enumerate(forms)
    return {str(key): _zeros(form) for key, form in parts}
