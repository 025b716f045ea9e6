"""`ActingStep`: how a policy acts, for collectors, evaluation, `policy.act` and export."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from contextvars import ContextVar
from functools import partial
from typing import Any, Protocol, cast

import numpy as np
import torch
from gymnasium import spaces
from torch import Generator, nn

from rlkit.capture import CapturedStep
from rlkit.capture.arrays import Arrays
from rlkit.capture.bound import Noise
from rlkit.capture.settings import drawing_from, in_mode
from rlkit.capture.table import Table
from rlkit.data.acting import Decision, Previous
from rlkit.data.batch.core import Batch
from rlkit.data.batch.leaves import as_array
from rlkit.data.transforms import InputTransforms
from rlkit.env.step_buffer import EMPTY, Layout
from rlkit.nn import Actor
from rlkit.nn.noise import noise_sizes, supplied
from rlkit.nn.noisy import noise_per_row
from rlkit.policy.acting.padding import bucket, call_padded
from rlkit.policy.global_generators import seeded_globals
from rlkit.seeding import derive_seed, stream
from rlkit.spaces import ActionCodec, Columns, ObservationCodec, pick, tree_map
from rlkit.spaces.tensors import is_wide_unsigned

in_forward: ContextVar[bool] = ContextVar("in_forward", default=False)
"""Whether rlkit is acting through a policy's public methods."""


class Policy(Protocol):
    """What acting needs of a `BasePolicy`, which documents these members."""

    training: bool
    reads_previous: bool
    limited_costs: tuple[str, ...]
    stores_log_prob: bool
    action_space: spaces.Space
    action_codec: ActionCodec
    observation_codec: ObservationCodec
    acting_codec: ObservationCodec
    input_transforms: InputTransforms
    rng: np.random.Generator
    acting_noise: Generator

    @property
    def actor(self) -> Actor: ...
    @property
    def has_actor(self) -> bool: ...
    @property
    def on_policy(self) -> bool: ...
    @property
    def correlates_noise(self) -> bool: ...
    @property
    def mask_key(self) -> str: ...
    def __call__(self, batch: Batch, state: object, /) -> object: ...
    def choose(self, view: Batch, explore: bool, details: bool) -> dict[str, Any]: ...
    def exploration_noise(self, act: Columns, batch: Batch) -> Columns: ...
    def map_action(self, act: Columns) -> Columns: ...
    def map_action_inverse(self, act: Columns) -> Columns: ...
    def acts_natively(self, exploration_noise: bool) -> bool: ...
    def wants_seeding(self) -> bool: ...
    def new_step(
        self, method: Callable[..., Any], name: str, noise: Generator | None, training: bool | None
    ) -> CapturedStep: ...


def as_columns(value: object) -> Columns:
    """A copy of a Batch, dict, tensor or array, as nested dicts of arrays."""
    return tree_map(lambda leaf: np.array(as_array(leaf)), value)


def no_previous(policy: Policy, rows: int) -> tuple[Columns, np.ndarray]:
    return policy.action_codec.zeros(rows), np.zeros(rows)


def behaviour(outputs: dict[str, Any]) -> dict[str, np.ndarray]:
    """The `policy` column. A buffer fills gaps with zeros, which `sampled` tells from real ones."""
    log_prob = outputs["log_prob"]
    return {"log_prob": log_prob, "sampled": np.ones(len(log_prob), bool)}


class ActingStep:
    """A policy's Actor, its exploration and a source of noise.

    The policy's own, `policy.acting`, follows its mode and draws from its generators. Any other
    can stand in for the policy in a `Collector`: it has the live weights, noise of its own, and no
    effect on training.

    Args:
        policy: Whose weights and methods it uses.
        deterministic: Whether it leaves out exploration. None for the policy's own.
        seed: For the noise of one that stands in.
    """

    records_observations = False

    def __init__(self, policy: Policy, deterministic: bool | None = None, seed: int = 0) -> None:
        self.policy, self._deterministic = policy, deterministic
        self.action_space, self.observation_codec = policy.action_space, policy.acting_codec
        self.reads_previous, self.limited_costs = policy.reads_previous, policy.limited_costs
        self.map_action_inverse = policy.map_action_inverse
        self.wants_seeding = policy.wants_seeding
        self._generator = Generator()
        if deterministic is not None:
            self.reseed(seed)
        self.steps: dict[tuple[bool, bool], CapturedStep] = {}
        if not policy.has_actor:
            return
        self.noise_sizes = noise_sizes(policy.action_codec)
        if for_weights := noise_per_row(policy.actor):
            self.noise_sizes["normal"] = self.noise_sizes.get("normal", 0) + for_weights
        self._state_names = list(policy.actor.trunk.state_layout)
        self._for_networks = list(policy.actor.trunk.network_state)
        self.casts = any(map(is_wide_unsigned, policy.action_codec.dtypes))
        """Whether the env's actions have a dtype that a step cannot return."""

    @property
    def explore(self) -> bool:
        return self.policy.training if self._deterministic is None else not self._deterministic

    @property
    def rng(self) -> np.random.Generator:
        return self.policy.rng if self._deterministic is None else self._rng

    @property
    def acting_noise(self) -> Generator:
        return self.policy.acting_noise if self._deterministic is None else self._generator

    @property
    def mask_key(self) -> str:
        return self.policy.mask_key

    @property
    def input_transforms(self) -> InputTransforms:
        return self.policy.input_transforms

    def reseed(self, seed: int) -> None:
        """Start the noise of a stand-in afresh."""
        self._rng = stream(seed, "evaluator")
        self._generator.manual_seed(derive_seed(seed, "evaluator noise"))

    def seeded_globals(self) -> AbstractContextManager[None]:
        """For a user's acting code, where no run or evaluation has seeded the global generators."""
        return seeded_globals(int(self.rng.integers(2**63)), "acting")

    def record_observations(self, obs: object) -> None:
        """A stand-in leaves the normalisers frozen."""

    def view(
        self, obs: Columns, mask: np.ndarray | None, state: Columns, previous: Previous
    ) -> tuple[dict[str, Any], int]:
        """The input of `choose`, but for its noise, and the number of rows."""
        policy = self.policy
        view = {"obs": self.observation_codec.declared(obs)}
        rows = len(pick(obs, self.observation_codec.leaves[0].path))
        if mask is not None:
            policy.action_codec.check_maskable("The env's action mask")
            view["mask"] = mask
        if self._state_names:
            view["state"] = policy.actor.trunk.initial_state(rows) if state is None else state
        if self.reads_previous:
            view["prev_act"], view["prev_rew"] = previous or no_previous(policy, rows)
        return view, rows

    def choose(self, explore: bool, details: bool, view: Batch) -> dict[str, Any]:
        """The function that is traced. To explore, `view` has `[rows, size]` of each noise."""
        with supplied({kind: view[kind] for kind in self.noise_sizes if explore}):
            return self.policy.choose(view, explore, details)

    def captured(self, explore: bool, details: bool) -> CapturedStep:
        if (explore, details) not in self.steps:
            choose = partial(self.choose, explore, details)
            step = self.policy.new_step(choose, "act", self.acting_noise, False)
            self.steps[explore, details] = step
        return self.steps[explore, details]

    def run(
        self,
        obs: Columns,
        mask: np.ndarray | None,
        state: Columns,
        previous: Previous,
        details: bool = False,
        explore: bool | None = None,
    ) -> dict[str, Any]:
        """What `policy.choose` gives for any number of rows, as new arrays."""
        view, rows = self.view(obs, mask, state, previous)
        whole = self.policy.observation_codec
        if details and whole is not self.observation_codec and whole.find_fault(obs) is None:
            view["obs"] = whole.declared(obs)  # a value needs what only critics read
        return self._run(view, rows, self.explore if explore is None else explore, details)

    def _run(self, view: dict[str, Any], rows: int, explore: bool, details: bool) -> dict[str, Any]:
        for kind, size in self.noise_sizes.items() if explore else ():
            draw = self.rng.random if kind == "uniform" else self.rng.standard_normal
            view[kind] = draw((rows, size), np.float32)
        outputs = call_padded(self.captured(explore, details), view, rows, bucket(rows))
        if self.casts:
            outputs["env_act"] = self.policy.action_codec.to_env(outputs["act"])
        return outputs

    def columns(self, view: dict[str, Any], outputs: dict[str, Any]) -> dict[str, Columns]:
        """What a buffer keeps of a step beside the action."""
        # A replay buffer stacks frames itself. A rollout's buffer is emptied mid-episode, so
        # there the frames are stored with the state.
        stored = [name for name in self._for_networks if self.policy.on_policy or name == "memory"]
        columns = {"state": {name: view["state"][name] for name in stored}} if stored else {}
        if self.policy.stores_log_prob and "log_prob" in outputs:
            columns["policy"] = behaviour(outputs)
        return columns

    def bind_acting(
        self, arrays: dict[str, Columns], exploration_noise: bool, earlier: object
    ) -> "BoundActing | None":
        """Join it to `obs` and any `mask`; None if it must act through the policy's own methods."""
        policy = self.policy
        if not policy.acts_natively(exploration_noise):
            return None
        explore = self.explore
        settings = self, self.rng, explore, explore and policy.stores_log_prob
        if isinstance(earlier, BoundActing) and earlier.settings == settings:
            return earlier
        return BoundActing(settings, arrays)

    def decide(
        self,
        obs: Columns,
        info: dict[str, Columns],
        mask: np.ndarray | None,
        state: Columns,
        previous: Previous,
        exploration_noise: bool,
    ) -> Decision:
        """Act in any number of envs, through the policy's public methods if they are its own."""
        policy, explore = self.policy, self.explore
        if policy.wants_seeding():
            with self.seeded_globals():
                return self.decide(obs, info, mask, state, previous, exploration_noise)
        if policy.acts_natively(exploration_noise):
            view, rows = self.view(obs, mask, state, previous)
            outputs = self._run(view, rows, explore, explore and policy.stores_log_prob)
            columns = self.columns(view, outputs)
            return Decision(outputs["act"], outputs["env_act"], outputs.get("state"), columns)
        batch = Batch(obs=obs, info=info)
        if mask is not None:
            batch.mask = mask
        if previous is not None:
            batch.prev_act, batch.prev_rew = previous
        with drawing_from(None if policy.has_actor else self.acting_noise):
            if self._deterministic is None:
                return _decide_by_forward(policy, batch, state, exploration_noise)
            with self._in_policys_place():
                return _decide_by_forward(policy, batch, state, exploration_noise)

    def _in_policys_place(self) -> ExitStack:
        """An overridden `forward` may call the built-in one, which must use this noise too."""
        module, attributes = cast(nn.Module, self.policy), vars(self.policy)
        with ExitStack() as stack:
            stack.callback(attributes.update, _acting=attributes["_acting"], rng=self.policy.rng)
            attributes.update(_acting=self, rng=self.rng)
            stack.enter_context(in_mode(module, self.explore))
            for layer in module.modules() if self.explore else ():
                if getattr(layer, "track_running_stats", False):
                    stack.enter_context(in_mode(layer, False))
            return stack.pop_all()


class BoundActing:
    """An `ActingStep` on fixed arrays, as `rlkit.data.acting.BoundActing` describes it.

    Args:
        settings: The step, its generator, whether it explores, and whether it gives details.
        arrays: The `obs` and any `mask` that each call reads.
    """

    def __init__(
        self, settings: tuple[ActingStep, np.random.Generator, bool, bool], arrays: Arrays
    ) -> None:
        self._step, rng, explore, details = self.settings = settings
        self._view, rows = self._step.view(arrays["obs"], arrays.get("mask"), None, None)
        noise = []
        for kind, size in self._step.noise_sizes.items() if explore else ():
            self._view[kind] = array = np.zeros((rows, size), np.float32)
            noise.append(Noise(rng, "uniform" if kind == "uniform" else "normal", array))
        step = self._step.captured(explore, details)
        self._bound = step.bind(self._view, noise=noise, pad_to=bucket(rows))
        self._carries = "state" in self._view or "prev_act" in self._view
        self.revision = 0
        self._state: Columns = None
        self.env_act: Columns = None
        self.decided = EMPTY

    def act(self, state: Columns, previous: Previous) -> Columns:
        if self._carries:
            act, rew = previous or (None, None)
            for key, rows in (("state", state), ("prev_act", act), ("prev_rew", rew)):
                if key in self._view:
                    _fill(self._view[key], rows)
        self._bound.run()
        return self.take_outputs()

    def add_to(self, table: Table) -> None:
        if "state" in self._view:
            tree_map(table.copy, self._view["state"], self._state)
        self._bound.add_to(table)
        self._bound.add_output_check(table)
        if self._step.casts:
            table.call(self.take_outputs)

    def carry(self, state: Columns) -> Columns:
        if state is not self._state is not None:
            _fill(self._state, state)
        return self._state

    def take_outputs(self) -> Columns:
        outputs, casts = self._bound.outputs, self._step.casts
        env_act = self._step.policy.action_codec.to_env(outputs["act"]) if casts else None
        # A step keeps its output arrays for as long as their dtypes and shapes stay.
        if self.revision != self._bound.revision:
            columns = self._step.columns(self._view, outputs)
            self.decided = Layout({"act": outputs["act"], **columns})
            self.env_act = as_columns(env_act) if casts else outputs["env_act"]
            self._state, self.revision = outputs.get("state"), self._bound.revision
        elif casts:
            _fill(self.env_act, env_act)
        return self._state


def _fill(target: Columns, source: Columns) -> None:
    """Copy nested arrays, or zeros for None."""
    if type(target) is dict:
        for key, part in target.items():
            _fill(part, None if source is None else source[key])
    else:
        target[...] = 0 if source is None else source


def _decide_by_forward(
    policy: Policy, batch: Batch, state: object, exploration_noise: bool
) -> Decision:
    columns = {} if state is None or isinstance(state, tuple) else {"state": as_columns(state)}
    token = in_forward.set(True)
    try:
        with torch.no_grad():
            result = policy(batch, state)
    finally:
        in_forward.reset(token)
    if not isinstance(result, Batch | dict) or "act" not in result:
        raise TypeError(
            f"{type(policy).__name__}.forward must return a Batch with the key `act`, "
            f"not {result!r:.200}."
        )
    if policy.correlates_noise and result.get("state") is None:
        raise ValueError(
            f"noise_correlation has no effect, since {type(policy).__name__}.forward returns no "
            "`state`. Pass `state` on to the built-in forward, and return the one that it gives."
        )
    act = as_columns(result["act"])
    if exploration_noise:
        act = as_columns(policy.exploration_noise(Batch(act) if type(act) is dict else act, batch))
    if result.get("policy") is not None:
        columns["policy"] = as_columns(result["policy"])
    env_act = as_columns(policy.map_action(tree_map(np.copy, act)))
    return Decision(act, env_act, result.get("state"), columns)
