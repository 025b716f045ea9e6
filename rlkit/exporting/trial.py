"""Tries an exported file against `policy.act` on made-up inputs."""

import copy
import math

import numpy as np
from numpy.random import Generator

from rlkit.exporting.signature import STARTED, Arrays, Runner, Signature, dotted, named_state
from rlkit.nn.constrained import ProposalHead
from rlkit.nn.normalizer import Normalizer
from rlkit.nn.trunk import NOISE
from rlkit.policy import BasePolicy
from rlkit.spaces import ObservationLeaf
from rlkit.spaces.columns import keyed, pick
from rlkit.spaces.masks import MASKED
from rlkit.spaces.padded import WORD_IDS, PaddedArray
from rlkit.spaces.rows import LINKS, PRESENT

# Rows and steps. Neither number of rows is the traced one, so a size that was baked in shows.
_EPISODES = ((1, 2), (13, 3))
# Looser than what usually holds, since the rounding of a large network is no fault of the file.
_TOLERANCE = 1e-4


def find_difference(run: Runner, policy: BasePolicy, signature: Signature) -> str | None:
    """Where the file departs from the policy. Sampled actions are checked for legality only."""
    rng = np.random.default_rng(0)
    scales = {leaf.name: leaf.scale for leaf in signature.actions.leaves if leaf.kind == "box"}
    near_ties = 0
    for rows, steps in _EPISODES:
        state = signature.first_state(rows)
        own_state = None
        for _ in range(steps):
            inputs = {**_sample(policy, signature, rng, rows), **state}
            found = run(inputs)
            tipped = _act_with_ties_tipped(policy, signature, inputs, own_state)
            expected, own_state = _act(policy, signature, inputs, own_state)
            for name, port in signature.outputs.items():
                want, got = expected[name], found[name]
                shape = (rows, *port.shape)
                if (got.shape, want.shape, got.dtype) != (shape, shape, port.dtype):
                    return f"{name} is {got.dtype}{got.shape}, not {port.dtype}{shape}"
                drawn = name == f"next_state.{NOISE}" or not name.startswith("next_state.")
                if drawn and signature.explore:
                    continue
                scale = scales.get(name, abs(want) if port.dtype.kind == "f" else 0)
                resolution = np.finfo(port.dtype).eps if port.dtype.kind == "f" else 0
                allowed = _TOLERANCE * (1 + scale) + resolution * abs(want.astype(float))
                answers = np.stack([want, *(each[name] for each in tipped)])
                close = abs(got.astype(float) - answers) <= allowed
                wrong = np.flatnonzero(~close.reshape(len(answers), rows, -1).all(2).any(0))
                # Rounding can tip one choice between two options that score nearly the same.
                near_ties += len(wrong)
                is_chosen = port.dtype.kind != "f" or (tipped and name in scales)
                if len(wrong) and (not is_chosen or near_ties > 1):
                    row = wrong[0]
                    return f"{name} is {got[row]!s:.80} where policy.act gives {want[row]!s:.80}"
            if not _is_legal(signature, inputs, found):
                return "it takes an action that the mask forbids"
            state = {name: expected[f"next_{name}"] for name in signature.state}
    return None


def example_inputs(policy: BasePolicy, signature: Signature) -> Arrays:
    """One made-up row, at the start of an episode."""
    return _sample(policy, signature, np.random.default_rng(0), 1) | signature.first_state(1)


def example_state(policy: BasePolicy, signature: Signature, rows: int) -> object:
    """The state that the policy returns for made-up first observations."""
    inputs = _sample(policy, signature, np.random.default_rng(0), rows)
    return _act(policy, signature, inputs, None)[1]


def _sample(policy: BasePolicy, signature: Signature, rng: Generator, rows: int) -> Arrays:
    codec, normalizers = signature.actions, dict(policy.normalizers)
    values = {
        leaf.name: _observations(leaf, normalizers.get(leaf.path), rng, rows)
        for leaf in signature.observations.leaves
        if not isinstance(leaf, PaddedArray)
    }
    values |= _padded(signature, policy.mask_key, rng, rows)
    for learnt in reversed(policy.input_transforms.present().of_observations):
        moments = learnt.final_moments()
        values["obs"] = moments.mean + np.sqrt(moments.var) * values["obs"]
    for path, act in zip(codec.paths, codec.flatten(codec.sample(rng, rows)), strict=True):
        values[dotted("prev_act", path)] = act
    values["prev_rew"] = rng.standard_normal(rows)
    if signature.mask_parts:
        width = sum(signature.inputs[name].zeros(1).size for name in signature.mask_parts)
        mask, act = rng.random((rows, width)) < 0.5, codec.from_env(codec.sample(rng, rows))
        mask[np.arange(rows)[:, None], codec.places(act, width)] = True
        for leaf, (first, _) in zip(codec.leaves, codec.mask_spans, strict=True):
            if leaf.among is not None:  # Only the first element is sure to be there.
                mask[:, first] = True
        for name in signature.mask_parts:
            shape = signature.inputs[name].shape
            part, mask = np.split(mask, [np.prod(shape, dtype=int)], axis=1)
            values[name] = part.reshape(rows, *shape)
    ports = signature.inputs.items()
    return {name: values[name].astype(port.dtype) for name, port in ports if name in values}


def _padded(signature: Signature, mask_key: str, rng: Generator, rows: int) -> Arrays:
    """Unless fixed, widths differ from the traced one, from each other and from call to call."""
    arrays = [leaf for leaf in signature.observations.leaves if isinstance(leaf, PaddedArray)]
    names = dict.fromkeys(axis for leaf in arrays for axis in leaf.axes)
    widths = {axis: int(rng.integers(4, 9)) for axis in names} | signature.widths
    picked = [leaf.mask_size for leaf in signature.actions.leaves if leaf.among is not None]
    values: Arrays = {}
    for leaf in arrays:
        shape = (rows, *[widths[axis] for axis in leaf.axes])
        if leaf.is_value:
            drawn = _observations(leaf.element, None, rng, math.prod(shape))
            is_mask = leaf.path[-1] in (MASKED, mask_key.rpartition(".")[2])
            drawn = np.ones_like(drawn) if is_mask and picked else drawn  # `mask` stands for it
            values[leaf.name] = drawn.reshape(*shape, *leaf.shape)
        elif leaf.path[-1] == PRESENT and leaf.shape:  # of a OneOf
            values[leaf.name] = rng.integers(leaf.size, size=(*shape, 1)) == np.arange(leaf.size)
        elif leaf.path[-1] == PRESENT:
            counts = 1 + rng.integers(min([shape[-1], *picked]), size=(*shape[:-1], 1))
            values[leaf.name] = np.arange(shape[-1]) < counts
        elif leaf.path[-1] == LINKS:
            nodes = values[dotted("obs", (*leaf.path[:-2], "nodes", PRESENT))].sum(-1)
            values[leaf.name] = rng.integers(nodes[..., None, None], size=(*shape, 2))
        else:
            values[leaf.name] = rng.integers(WORD_IDS, size=shape)
    return values


def _observations(
    leaf: ObservationLeaf, normalizer: Normalizer | None, rng: Generator, rows: int
) -> np.ndarray:
    shape, space = (rows, *leaf.shape), leaf.space
    if leaf.kind == "category":
        return leaf.start + rng.integers(leaf.counts, size=shape)
    if normalizer is not None:
        drawn = normalizer.mean.numpy() + normalizer.var.numpy() ** 0.5 * rng.standard_normal(shape)
        is_float = np.issubdtype(space.dtype, np.floating)
        return drawn if is_float else np.clip(drawn.round(), space.low, space.high)  # type: ignore
    low, high = getattr(space, "low", 0), getattr(space, "high", 1)
    if np.issubdtype(space.dtype, np.floating):
        return np.clip(rng.standard_normal(shape), low, high)
    return np.clip(rng.integers(int(leaf.divisor) + 1, size=shape), low, high)


def _is_legal(signature: Signature, inputs: Arrays, outputs: Arrays) -> bool:
    if not signature.mask_parts:
        return True
    codec = signature.actions
    parts = [inputs[name].reshape(len(inputs[name]), -1) for name in signature.mask_parts]
    mask = np.concatenate(parts, axis=1)
    act = codec.from_env(codec.nest([outputs[leaf.name] for leaf in codec.leaves]))
    return bool(np.take_along_axis(mask, codec.places(act, mask.shape[1]), axis=1).all())


def _act_with_ties_tipped(
    policy: BasePolicy, signature: Signature, inputs: Arrays, state: object
) -> list[Arrays]:
    """If it picks among proposals, which often nearly tie: its outputs as rounding may tip them."""
    if not (policy.has_actor and isinstance(head := policy.actor.head, ProposalHead)):
        return []
    margins, outputs = head.margins, []
    for factor in (0.9, 1.1):
        head.margins = factor * margins
        outputs.append(_act(policy, signature, inputs, copy.deepcopy(state))[0])
    head.margins = margins
    return outputs


def _act(
    policy: BasePolicy, signature: Signature, inputs: Arrays, state: object
) -> tuple[Arrays, object]:
    """What the file should return, and the policy's own next state."""
    observations, actions = signature.observations, signature.actions
    obs = observations.nest([inputs[leaf.name] for leaf in observations.leaves])
    prev_act = prev_rew = None
    if state is not None:
        prev_rew, names = inputs.get("prev_rew"), [dotted("prev_act", p) for p in actions.paths]
        prev_act = actions.nest([inputs[name] for name in names]) if names[0] in inputs else None
    act, state = policy.act(
        obs, state, mask=inputs.get("mask"), info={}, prev_act=prev_act, prev_rew=prev_rew
    )
    act = keyed(act, policy.action_space)
    outputs = {leaf.name: pick(act, leaf.path) for leaf in actions.leaves}
    if STARTED in inputs:
        outputs[f"next_{STARTED}"] = np.ones_like(inputs[STARTED])
    outputs |= {f"next_{name}": x.numpy().copy() for name, x in named_state(state).items()}
    return outputs, state
