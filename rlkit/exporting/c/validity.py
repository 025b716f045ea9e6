"""The inputs for which the C returns 1: those on which `policy.act` would raise."""

from functools import partial

import torch
from torch import Tensor

from rlkit.capture.requirements import require
from rlkit.exporting.signature import STARTED, Signature, dotted
from rlkit.exporting.step import Tensors, joined_mask
from rlkit.spaces import Columns, ObservationLeaf, pick
from rlkit.spaces.padded import WORD_IDS, GraphPart, OneOfPart, Part, TextPart
from rlkit.spaces.rows import LINKS, PRESENT, VALUE


def require_valid(signature: Signature, inputs: Tensors) -> None:
    """Stop the step that is being traced, on one row, unless it can act on these inputs."""
    codec, always = signature.observations, torch.ones(1, dtype=torch.bool)
    obs = codec.nest([inputs[leaf.name] for leaf in codec.leaves])  # type: ignore[misc]
    for part in codec.parts:
        _require_part(part, pick(obs, part.path), always)
    for leaf in signature.actions.leaves:
        if (name := dotted("prev_act", leaf.path)) in inputs:
            _require_part(ObservationLeaf((), leaf.space, name), inputs[name], inputs[STARTED])
    if "prev_rew" in inputs:
        _require("prev_rew", inputs["prev_rew"].isfinite(), inputs[STARTED])
    _require_a_choice(signature, obs, joined_mask(signature, inputs))


def require_no_nan(outputs: Tensors) -> None:
    """Finite inputs can still overflow. A NaN in the state would spoil the rest of the episode."""
    for name, values in outputs.items():
        if values.is_floating_point():
            _require(name, ~values.isnan())


def _require(name: str, valid: Tensor, counts: Tensor | None = None) -> None:
    """`counts` has the first axes of `valid`, and is false where anything will do."""
    if counts is not None:
        valid = valid | ~counts.reshape(*counts.shape, *[1] * (valid.ndim - counts.ndim))
    require(valid.all(), partial(ValueError, f"{name} is not finite, or is outside its space"))


def _require_part(part: Part, values: Columns, counts: Tensor) -> None:
    if isinstance(part, ObservationLeaf):
        if values.is_floating_point():
            _require(part.name, values.isfinite(), counts)
        elif part.kind == "category":
            first, stop = torch.tensor(part.start), torch.tensor(part.start + part.counts)
            _require(part.name, (values >= first) & (values < stop), counts)
        return
    inside = counts.unsqueeze(-1)
    if isinstance(part, TextPart):
        ids = values[VALUE]
        _require(part.name, (ids >= 0) & (ids < WORD_IDS), values[PRESENT] & inside)
    elif isinstance(part, OneOfPart):
        _require(part.name, values[PRESENT].sum(-1) == 1, counts)
    elif isinstance(part, GraphPart):
        nodes, links = values["nodes"][PRESENT], values["edges"][LINKS].long()
        ends = links.clamp(0, nodes.shape[-1] - 1)
        is_node = nodes.gather(-1, ends.flatten(-2)).reshape(links.shape) & (ends == links)
        _require(part.name, is_node, values["edges"][PRESENT] & inside)
    for members in part.members:
        present = pick(values, members.flags) & inside
        present = present if members.option is None else present[..., members.option]
        for each in members.parts:
            _require_part(each, pick(values, (*members.path, *each.path)), present)


def _require_a_choice(signature: Signature, obs: Columns, mask: Tensor | None) -> None:
    """Each choice needs a legal option, and a `Pick` one that is there."""
    actions = signature.actions
    if mask is not None and mask.shape[1] != actions.mask_size:  # a flag for each combination
        return _require("mask", mask.any(1))
    padded = {".".join(part.path): part for part in signature.observations.padded}
    for leaf, (start, stop) in zip(actions.leaves, actions.mask_spans, strict=True):
        if leaf.among is not None:
            part = padded[leaf.among]
            legal = pick(obs, (*part.path, *(part.countable or ()), PRESENT))
            if mask is not None:
                width = min(legal.shape[1], leaf.mask_size)
                legal = legal[:, :width] & mask[:, start : start + width]
            _require(part.name, legal.any(1))
        elif mask is not None and leaf.mask_size:
            for options in mask[:, start:stop].split(leaf.counts, dim=1):
                _require("mask", options.any(1))
