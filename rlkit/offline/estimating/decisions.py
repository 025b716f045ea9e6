"""What a policy would have done at each logged moment, and how likely it finds what was done."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rlkit.capture.arrays import as_input, to_numpy
from rlkit.capture.settings import in_mode
from rlkit.data.batch.core import wrap
from rlkit.data.buffers.dataset_columns import columns_of
from rlkit.data.transforms import Transforms, normalized, warn_if_normalized
from rlkit.nn import NOISE, Distribution, Squashed
from rlkit.nn.distributions import Joint
from rlkit.nn.mapping import Action
from rlkit.nn.noisy import exploring
from rlkit.nn.torch_distributions import adapted
from rlkit.offline.estimating.episodes import Episodes
from rlkit.offline.replaying import buffer_for
from rlkit.policy import BasePolicy
from rlkit.policy.global_generators import seeded_globals
from rlkit.policy.placement import in_float32
from rlkit.spaces import ActionCodec, Columns, concatenate, leaves, pick, take, tree_map
from rlkit.spaces.observation import ObservationCodec
from rlkit.spaces.padded import PaddedPart, Part

MOST_OPTIONS = 64
"""Expectations run over all of so many actions, and otherwise over `DRAWS` samples."""
DRAWS = 8
_ROWS_AT_ONCE = 512
_LARGEST_BOARD = 1024

Step = Callable[[np.ndarray, Columns], tuple[dict[str, np.ndarray], Columns]]
"""From some visits and the policy's state before them, to results and the state after."""


@dataclass
class Decisions:
    """Actions are *codes*: rows of the policy's own actions, equal if the env's are."""

    codec: ActionCodec
    observations: ObservationCodec
    inputs: dict[str, Columns]
    """For each visit: `obs`, and any `mask`, `prev_act` and `prev_rew`."""
    taken: np.ndarray
    """`[step, code]`: the logged actions."""
    options: np.ndarray
    """`[visit, option, code]`: what the policy may do, or `[1, ...]` if that is the same at all."""
    weights: np.ndarray
    """`[visit, option]`: how likely each is."""
    log_probs: np.ndarray | None
    """The policy's, of each logged action. None if it has no density in a Box."""
    at_bounds: np.ndarray
    """The steps whose action lies on a bound of its Box, with no record of it before clipping."""
    features: np.ndarray | None
    """`[visit, feature]`: the trunk's, if it remembers or reads what is not `is_flat`."""
    hides_state: bool
    """Whether it remembers something that `features` lack."""


def is_flat(part: Part) -> bool:
    """Whether a part of an observation can be read as a vector, with no encoder."""
    if isinstance(part, PaddedPart):
        return False
    return part.kind != "image" or part.size <= _LARGEST_BOARD


def decide(
    policy: BasePolicy, episodes: Episodes, transforms: Transforms, deterministic: bool, seed: int
) -> Decisions:
    """Show the policy each episode in order. It and its generators stay as they are."""
    with seeded_globals(seed, "estimate"), torch.no_grad(), in_float32():
        return Replay(policy, episodes, transforms, deterministic, seed).run()


class Replay:
    """Asks a policy to act at logged visits."""

    def __init__(
        self,
        policy: BasePolicy,
        episodes: Episodes,
        transforms: Transforms,
        deterministic: bool,
        seed: int,
    ) -> None:
        self.policy, self.episodes, self.samples = policy, episodes, not deterministic
        self.acting = policy.evaluator(deterministic, seed)
        self.codec = policy.action_codec or ActionCodec(policy.action_space)
        self.observations = policy.observation_codec or ObservationCodec(
            episodes.dataset.observation_space
        )
        self.is_native = policy.acts_natively(False) and type(policy).choose is BasePolicy.choose
        self.step: Step = self._by_actor if self.is_native else self._by_forward
        layout = policy.actor.trunk.state_layout if policy.has_actor else {}
        if self.samples and NOISE in layout:
            raise ValueError(
                "This policy's exploration noise lingers from step to step, so its sampled actions "
                "depend on noise that no log holds. Estimate it with deterministic=True."
            )
        remembers = policy.reads_previous or bool(layout.keys() - {NOISE})
        self.gives_features = remembers or not all(map(is_flat, self.observations.parts))
        self.inputs = self._inputs(transforms)
        self.logged = self._logged_actions()
        self.every_action = self._list_actions() if self.samples and self.is_native else None

    def run(self) -> Decisions:
        steps = len(self.episodes.time)
        with in_mode(self.policy, False):
            has_state = self.step(np.zeros(1, np.int64), None)[1] is not None
            found = self._in_lockstep() if has_state else self._in_blocks()
        logged = take(self.logged, slice(steps))
        taken = self._codes(logged)
        if self.every_action is None:
            options = found["options"]
            weights = np.full(options.shape[:2], 1 / options.shape[1])
        else:
            options, weights = self._codes(self.every_action)[None], found["weights"]
        boxes = [leaf for leaf in self.codec.leaves if leaf.kind == "box"]
        log_probs = found["log_probs"][:steps].astype(np.float64) if "log_probs" in found else None
        if log_probs is None and not boxes:
            with np.errstate(divide="ignore"):
                log_probs = np.log((options[:steps] == taken[:, None]).all(2).mean(1))
        at_bounds = np.zeros(steps, bool)
        for leaf in boxes:
            on_edge = leaf.bounded & (abs(pick(logged, leaf.path)) == 1)
            at_bounds |= on_edge.reshape(steps, -1).any(1)
        return Decisions(
            *(self.codec, self.observations, self.inputs, taken, options, weights, log_probs),
            *(at_bounds, found.get("features"), has_state and not self.is_native),
        )

    def collect(self, steps: int) -> None:
        """Only act, in a collector's place, for the check that acting reads a hyperparameter."""
        with torch.no_grad(), in_mode(self.policy, False):
            self.step(np.zeros(steps, np.int64), None)

    def _inputs(self, transforms: Transforms) -> dict[str, Columns]:
        policy, last = self.policy, self.episodes.last
        columns = columns_of(buffer_for(policy, self.episodes.dataset, transforms.clip_rewards))
        goes_on = self.episodes.is_truncated

        def with_finals(now: Columns, after: Columns) -> Columns:
            # Nothing can act on a terminal observation, so the one before stands in for it.
            pairs = concatenate([take(now, last), take(after, last)])
            return concatenate([now, take(pairs, np.arange(len(last)) + goes_on * len(last))])

        inputs = {"obs": with_finals(columns["obs"], columns["obs_next"])}
        if "mask" in columns:
            inputs["mask"] = with_finals(columns["mask"], columns.get("mask_next", columns["mask"]))
        elif policy.has_actor and (mask := self.codec.find_mask(inputs["obs"])) is not None:
            inputs["mask"] = mask
        for key in ("act", "rew") if policy.reads_previous else ():
            inputs[f"prev_{key}"] = with_finals(columns[f"prev_{key}"], columns[key])
        if normalizers := transforms.of_observations:
            warn_if_normalized(inputs["obs"], normalizers, "pass raw=False")
            inputs["obs"] = normalized(inputs["obs"], normalizers)
        return inputs

    def _logged_actions(self) -> Columns:
        """For each visit, as the policy's own; before clipping, where the logs have that."""
        codec, episodes = self.codec, self.episodes
        own = codec.from_env(columns_of(episodes.dataset.buffer)["act"])
        if (kept := episodes.own_actions()) is not None:
            fits = np.isclose(self._codes(kept), self._codes(own), atol=1e-3).all(1)
            rows = np.arange(len(fits)) + fits * len(fits)
            own = take(
                concatenate([own, tree_map(lambda a, b: a.astype(b.dtype), kept, own)]), rows
            )
        return concatenate([own, take(own, episodes.last)])

    def _list_actions(self) -> Columns:
        """All actions, or None if there are too many."""
        parts = self.codec.leaves
        if self.codec.picks or any(leaf.kind == "box" for leaf in parts):
            return None
        counts = [n for x in parts for n in (x.counts if x.kind == "choice" else [2] * x.size)]
        if math.prod(counts) > MOST_OPTIONS:
            return None
        grid = np.array(list(itertools.product(*map(range, counts))))
        columns = np.split(grid, np.cumsum([leaf.size for leaf in parts])[:-1], 1)
        shaped = [x.reshape(-1, *leaf.shape) for x, leaf in zip(columns, parts, strict=True)]
        return tree_map(lambda a, b: a.astype(b.dtype), self.codec.nest(shaped), self.logged)

    def _codes(self, own: Columns) -> np.ndarray:
        parts = self.codec.flatten(self.codec.from_env(self.codec.to_env(own)))
        return np.hstack([part.reshape(len(part), -1) for part in parts], dtype=np.float32)

    def _in_blocks(self) -> dict[str, np.ndarray]:
        visits = np.arange(len(self.episodes.time) + len(self.episodes.last))
        blocks = np.split(visits, visits[_ROWS_AT_ONCE::_ROWS_AT_ONCE])
        return concatenate([self.step(block, None)[0] for block in blocks])

    def _in_lockstep(self) -> dict[str, np.ndarray]:
        """Episodes of like length go side by side. One that has ended idles, unrecorded."""
        episodes, parts, places = self.episodes, [], []
        order = np.argsort(episodes.lengths, kind="stable")
        for start in range(0, len(order), _ROWS_AT_ONCE // 4):
            group, state = order[start : start + _ROWS_AT_ONCE // 4], None
            lengths, finals = episodes.lengths[group], len(episodes.time) + group
            for time in range(lengths[-1] + 1):
                visits = np.where(time < lengths, episodes.first[group] + time, finals)
                found, state = self.step(visits, state)
                parts.append(take(found, time <= lengths))
                places.append(visits[time <= lengths])
        return take(concatenate(parts), np.argsort(np.concatenate(places)))

    def _arguments(self, visits: np.ndarray) -> tuple[Columns, Columns, Columns]:
        rows = take(self.inputs, visits)
        previous = (rows["prev_act"], rows["prev_rew"]) if "prev_act" in rows else None
        return rows["obs"], rows.get("mask"), previous

    def _by_forward(self, visits: np.ndarray, state: Columns) -> tuple[Columns, Columns]:
        obs, mask, previous = self._arguments(visits)
        draws = range(DRAWS if self.samples else 1)
        made = [self.acting.decide(obs, {}, mask, state, previous, False) for _ in draws]
        codes = [self._codes(self.codec.from_env(each.env_act)) for each in made]
        return {"options": np.stack(codes, 1)}, made[-1].state

    def _by_actor(self, visits: np.ndarray, state: Columns) -> tuple[Columns, Columns]:
        policy, (obs, mask, previous) = self.policy, self._arguments(visits)
        arrays = self.acting.view(obs, mask, state, previous)[0]
        view = wrap(self._tensors(arrays))
        features, after = policy.actor.trunk.advance(view)
        with exploring(self.samples):
            distribution = policy.acting_distribution(features, view)
        plain = adapted(distribution, self.codec.leaves)
        if isinstance(distribution, Distribution):
            after.update(distribution.next_state())
        found: dict[str, Columns] = {"features": features} if self.gives_features else {}
        if self.samples:
            logged = self._tensors(take(self.logged, visits))
            found["log_probs"] = policy.log_prob(distribution, logged)
            found["log_probs"] = found["log_probs"].masked_fill(
                _is_beyond(plain, logged), -math.inf
            )
        found = to_numpy(found)
        if self.every_action is not None:
            found["weights"] = self._probabilities(distribution, mask, len(visits))
        else:
            drawn = [policy.explore(distribution) for _ in range(DRAWS * self.samples)]
            acts = [to_numpy({"act": act})["act"] for act in drawn or [plain.mode()]]
            found["options"] = np.stack([self._codes(act) for act in acts], 1)
        return found, {**arrays["state"], **to_numpy(after)} if "state" in arrays else None

    def _probabilities(
        self, distribution: Distribution, mask: np.ndarray | None, rows: int
    ) -> np.ndarray:
        count, columns = len(next(leaves(self.every_action))), []
        for number in range(count):
            act = self._tensors(take(self.every_action, np.full(rows, number)))
            columns.append(self.policy.log_prob(distribution, act).exp().cpu().numpy())
        chances = np.stack(columns, 1).astype(np.float64)
        if mask is not None:  # `log_prob` answers only for legal actions
            legal = np.asarray(mask[:, self.codec.places(self.every_action, mask.shape[1])].all(2))
            chances *= legal | ~legal.any(1, keepdims=True)
        return chances / chances.sum(1, keepdims=True)

    def _tensors(self, arrays: Columns) -> Columns:
        def convert(array: np.ndarray) -> Tensor:
            tensor = torch.from_numpy(np.ascontiguousarray(as_input(array)))
            tensor = tensor.float() if tensor.dtype == torch.float64 else tensor
            return tensor.to(self.policy.device)

        return tree_map(convert, arrays)


def _is_beyond(distribution: Distribution, act: Action) -> Tensor:
    """The rows that a squashed part cannot reach, though its `log_prob` is finite there."""
    pairs = [(distribution, pick(act, ()))]
    if isinstance(distribution, Joint):
        parts = zip(distribution.parts, distribution.paths, strict=True)
        pairs = [(part, pick(act, path)) for part, path in parts]
    flags = [
        (values.reshape(len(values), -1).abs() > 1).any(1) & isinstance(part, Squashed)
        for part, values in pairs
    ]
    return torch.stack(flags).any(0)
