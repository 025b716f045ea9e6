"""Runs a policy's acting step, for a collector, for evaluation or for `policy.act`."""

from __future__ import annotations

from contextlib import AbstractContextManager, ExitStack
from contextvars import ContextVar
from functools import partial
from threading import get_ident
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from rlkit.capture import CapturedStep
from rlkit.capture.settings import drawing_from, in_mode
from rlkit.data.acting import Decision
from rlkit.data.batch.core import Batch
from rlkit.data.transforms import InputTransforms
from rlkit.nn.noise import noise_sizes, supplied
from rlkit.nn.noisy import noise_per_row
from rlkit.policy.acting.padding import bucket, call_padded
from rlkit.policy.acting.repeater import Repeater
from rlkit.policy.global_generators import seeded_globals
from rlkit.seeding import derive_seed, stream
from rlkit.spaces import Columns, tree_map
from rlkit.spaces.columns import entries, pick

if TYPE_CHECKING:
    from rlkit.policy.base import BasePolicy

Previous = tuple[Columns, np.ndarray] | None

in_forward: ContextVar[bool] = ContextVar("in_forward", default=False)
"""Whether rlkit is acting through a policy's public methods."""


def seeded_acting(rng: np.random.Generator) -> AbstractContextManager[None]:
    """For a user's acting code, where no run or evaluation has seeded the global generators."""
    return seeded_globals(int(rng.integers(2**63)), "acting")


def as_columns(value: Any) -> Columns:
    """A copy of a Batch, dict, tensor or array, as nested dicts of arrays."""
    if isinstance(value, Batch | dict):
        return {key: as_columns(item) for key, item in entries(value).items()}
    return np.array(value.detach().cpu().numpy() if isinstance(value, torch.Tensor) else value)


def no_previous(policy: BasePolicy, rows: int) -> tuple[Columns, np.ndarray]:
    codec = policy.action_codec
    zeros = [
        np.zeros((rows, *leaf.shape), np.int64 if leaf.kind == "choice" else np.float32)
        for leaf in codec.leaves
    ]
    return codec.nest(zeros), np.zeros(rows)


def readable(policy: BasePolicy, obs: Columns) -> Columns:
    """The leaves of `obs` that its space declares. An env may add keys of any kind."""
    if type(obs) is not dict:
        return obs
    codec = policy.observation_codec
    return codec.nest(codec.flatten(obs))


def behaviour(outputs: dict[str, Any]) -> dict[str, np.ndarray]:
    """The `policy` column. A buffer fills gaps with zeros, which `sampled` tells from real ones."""
    log_prob = outputs["log_prob"]
    return {"log_prob": log_prob, "sampled": np.ones(len(log_prob), bool)}


class Player:
    """The captured acting steps of a policy that has an Actor, with the noise of `source`."""

    def __init__(self, policy: BasePolicy, source: BasePolicy | Evaluator) -> None:
        self.policy, self.source = policy, source
        self.noise_sizes = noise_sizes(policy.action_codec)
        if for_weights := noise_per_row(policy.actor):
            self.noise_sizes["normal"] = self.noise_sizes.get("normal", 0) + for_weights
        self.steps: dict[tuple[bool, bool | None], CapturedStep] = {}
        self.repeaters: dict[bool, Repeater] = {}
        self.first_path = policy.observation_codec.leaves[0].path
        self.stateful = bool(policy.actor.trunk.state_layout)
        # A replay buffer stacks frames itself. A rollout's buffer is emptied mid-episode, so
        # there the frames are stored with the state.
        self.stored = [
            n for n in policy.actor.trunk.state_layout if policy.on_policy or n == "memory"
        ]
        self.casts = any(d.kind == "u" and d.itemsize > 1 for d in policy.action_codec.dtypes)
        nested = policy.action_codec.paths[0] != ()
        self.plain = not (self.stateful or self.casts or nested or policy.reads_previous)

    def view(
        self, obs: Columns, mask: np.ndarray | None, state: Any, previous: Previous
    ) -> tuple[dict[str, Any], int]:
        """The input of the acting step, and its number of rows."""
        policy = self.policy
        if type(obs) is dict:
            view, rows = {"obs": readable(policy, obs)}, len(pick(obs, self.first_path))
        else:
            view, rows = {"obs": obs}, len(obs)
        if mask is not None:
            policy.action_codec.check_maskable("The env's action mask")
            view["mask"] = mask
        if self.stateful:
            view["state"] = policy.actor.trunk.initial_state(rows) if state is None else state
        if policy.reads_previous:
            view["prev_act"], view["prev_rew"] = previous or no_previous(policy, rows)
        return view, rows

    def play(
        self,
        obs: Columns,
        mask: np.ndarray | None,
        state: Any,
        previous: Previous,
        explore: bool,
        details: bool = False,
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The view that the policy acted on, and the outputs of `BasePolicy.choose`."""
        policy = self.policy
        view, rows = self.view(obs, mask, state, previous)
        step = self.steps.get((explore, details))
        if step is None:
            step = self.steps[explore, details] = self._new_step(explore, details)
        if explore:
            self.add_noise(view, rows)
        outputs = step(view) if rows == 1 else call_padded(step, view, rows, bucket(rows))
        if self.casts:
            outputs["env_act"] = policy.action_codec.to_env(outputs["act"])
        return view, outputs

    def add_noise(self, view: dict[str, Any], rows: int) -> None:
        rng = self.source.rng
        for kind, size in self.noise_sizes.items():
            draw = rng.random if kind == "uniform" else rng.standard_normal
            view[kind] = draw((rows, size), np.float32)

    def _new_step(self, explore: bool, details: bool) -> CapturedStep:
        choose = partial(self._choose, explore, details)
        return self.policy.new_step(choose, "act", self.source.acting_noise, False)

    def _choose(self, explore: bool, details: bool, view: Batch) -> dict[str, Any]:
        with supplied({kind: view[kind] for kind in self.noise_sizes if explore}):
            return self.policy.choose(view, explore, details)

    def decide(
        self, obs: Columns, mask: np.ndarray | None, state: Any, previous: Previous, explore: bool
    ) -> Decision:
        stores = explore and self.policy.stores_log_prob
        view, outputs = self.play(obs, mask, state, previous, explore, stores)
        columns = (
            {"state": {name: view["state"][name] for name in self.stored}} if self.stored else {}
        )
        if stores:
            columns["policy"] = behaviour(outputs)
        return Decision(outputs["act"], outputs["env_act"], outputs.get("state"), columns)

    def repeater(self, explore: bool) -> Repeater | None:
        if not self.plain or (explore and self.policy.stores_log_prob):
            return None
        if (repeater := self.repeaters.get(explore)) is None:
            # A step of its own, so that no other call writes to the arrays that it hands out.
            step = self.steps[explore, None] = self._new_step(explore, False)
            repeater = self.repeaters[explore] = Repeater(self, step, explore)
        if repeater.thread != get_ident():
            return None
        repeater.renew()
        return repeater


def decide_by_forward(
    policy: BasePolicy,
    obs: Columns,
    info: Columns,
    mask: np.ndarray | None,
    state: Any,
    previous: Previous,
    exploration_noise: bool,
) -> Decision:
    """Act through the public methods, which a user's policy defines or overrides."""
    batch = Batch(obs=obs, info=info)
    if mask is not None:
        batch.mask = mask
    if previous is not None:
        batch.prev_act, batch.prev_rew = previous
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
    act = as_columns(result["act"])
    if exploration_noise:
        act = as_columns(policy.exploration_noise(Batch(act) if type(act) is dict else act, batch))
    if result.get("policy") is not None:
        columns["policy"] = as_columns(result["policy"])
    env_act = as_columns(policy.map_action(tree_map(np.copy, act)))
    return Decision(act, env_act, result.get("state"), columns)


class Evaluator:
    """Stands in for a policy in a Collector: the live weights, its own noise, and no effects."""

    records_observations = False

    def __init__(self, policy: BasePolicy, deterministic: bool, seed: int) -> None:
        self.policy, self.explore = policy, not deterministic
        self.action_space, self.observation_codec = policy.action_space, policy.observation_codec
        self.reads_previous = policy.reads_previous
        self.map_action_inverse = policy.map_action_inverse
        self.acting_noise = torch.Generator()
        self.reseed(seed)
        self.player = Player(policy, self) if policy.has_actor else None

    @property
    def mask_key(self) -> str:
        return self.policy.mask_key

    @property
    def input_transforms(self) -> InputTransforms:
        return self.policy.input_transforms

    def wants_seeding(self) -> bool:
        return self.policy.wants_seeding()

    def seeded_globals(self) -> AbstractContextManager[None]:
        return seeded_acting(self.rng)

    def reseed(self, seed: int) -> None:
        self.rng = stream(seed, "evaluator")
        self.acting_noise.manual_seed(derive_seed(seed, "evaluator noise"))

    def decide(
        self,
        obs: Columns,
        info: Columns,
        mask: np.ndarray | None,
        state: Any,
        previous: Previous,
        exploration_noise: bool,
    ) -> Decision:
        policy = self.policy
        if policy.wants_seeding():
            with self.seeded_globals():
                return self.decide(obs, info, mask, state, previous, exploration_noise)
        if self.player is not None and policy.acts_natively(exploration_noise):
            return self.player.decide(obs, mask, state, previous, self.explore)
        # An overridden `forward` may call the built-in one, which must use this noise too.
        attributes = vars(policy)
        with ExitStack() as stack:
            stack.callback(attributes.update, _player=attributes.get("_player"), rng=policy.rng)
            attributes.update(_player=self.player, rng=self.rng)
            stack.enter_context(in_mode(policy, self.explore))
            stack.enter_context(drawing_from(None if self.player else self.acting_noise))
            for layer in policy.modules() if self.explore else ():
                if getattr(layer, "track_running_stats", False):
                    stack.enter_context(in_mode(layer, False))
            return decide_by_forward(policy, obs, info, mask, state, previous, exploration_noise)

    def record_observations(self, obs: Columns) -> None:
        """Evaluation leaves the normalisers frozen."""
