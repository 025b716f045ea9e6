"""A policy's acting as a module from named tensors to named tensors, ready to be traced."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from rlkit.capture.trace.operations import Args, Function, Intercepting, Kwargs
from rlkit.data.batch.core import Batch, wrap
from rlkit.exporting.signature import STARTED, Signature, dotted, map_state, named_state
from rlkit.nn.mapping import LeafMapping
from rlkit.policy import BasePolicy
from rlkit.policy.acting.scaling import scale_box
from rlkit.spaces import Columns, ObservationLeaf, nest, pick, tree_map
from rlkit.spaces.padded import PaddedArray
from rlkit.utils import RunningMeanStd

Tensors = dict[str, Tensor]


def joined_mask(signature: Signature, inputs: Tensors) -> Tensor | None:
    """`[rows, flags]`, from the inputs that hold the mask, if any do."""
    flags = [inputs[name].bool().unsqueeze(-1).flatten(1) for name in signature.mask_parts]
    return torch.cat(flags, dim=1) if flags else None


class Step(nn.Module):
    """The policy is no submodule, so the file holds only the weights that acting uses."""

    policy: BasePolicy

    def __init__(self, policy: BasePolicy, signature: Signature) -> None:
        super().__init__()
        vars(self)["policy"] = policy
        self.signature, self.actions = signature, signature.actions
        self.paths = [leaf.path for leaf in signature.observations.leaves]
        transforms = policy.input_transforms.present()
        moments = (each.final_moments() for each in transforms.of_observations)
        self.normalizers = nn.ModuleList(map(_Normalizer, moments))
        self.clip_rewards = transforms.clip_rewards
        self.dtypes = [torch.from_numpy(np.zeros(0, dtype)).dtype for dtype in self.actions.dtypes]

    def forward(self, inputs: Tensors) -> Tensors:
        for normalizer in self.normalizers:
            inputs = {**inputs, "obs": normalizer(inputs["obs"])}
        mask = joined_mask(self.signature, inputs)
        env_act, state = self.act(inputs, {} if mask is None else {"mask": mask})
        outputs = {
            leaf.name: pick(env_act, leaf.path).to(dtype)
            for leaf, dtype in zip(self.actions.leaves, self.dtypes, strict=True)
        }
        return outputs | {f"next_{name}": state[name].contiguous() for name in self.signature.state}

    def act(self, inputs: Tensors, view: dict[str, Any]) -> tuple[Columns, Tensors]:
        """The env's actions and the next state, by name. `view` holds any mask, and is to fill."""
        raise NotImplementedError


class ForwardStep(Step):
    """For a policy with its own `forward`, which gets tensors where it usually gets arrays.

    Args:
        state: One that `forward` has returned, as an example of its structure.
    """

    def __init__(self, policy: BasePolicy, signature: Signature, state: object) -> None:
        super().__init__(policy, signature)
        self.state_like = lambda inputs: map_state(lambda name, _: inputs[name], state)

    def act(self, inputs: Tensors, view: dict[str, Any]) -> tuple[Columns, Tensors]:
        policy, codec, space = self.policy, self.signature.observations, self.actions.space
        obs = nest(self.paths, [inputs[leaf.name] for leaf in codec.leaves])
        with Intercepting(_stay_in_torch):
            result = policy(Batch(obs=obs, info={}, **view), self.state_like(inputs))
            act = tree_map(torch.as_tensor, result["act"])
            if getattr(policy.map_action, "__func__", None) is not BasePolicy.map_action:
                act = policy.map_action(act)
            elif policy.has_actor:
                act = policy.actor.to_env(act)
            elif isinstance(space, spaces.Box):
                scales, bound_method = policy.action_scaling, policy.action_bound_method
                act = scale_box(torch, act, space, scales, bound_method)
        return act, named_state(result.get("state"))


def _stay_in_torch(func: Function, args: Args, kwargs: Kwargs) -> object:
    """A `forward` often ends in `.numpy()`, which is left out of its trace."""
    if func is Tensor.__array__:
        raise TypeError("it passes a tensor to NumPy, as the built-in forward does")
    return args[0] if func is Tensor.numpy else func(*args, **kwargs)


class ChooseStep(Step):
    """For a policy that acts by `choose`: the function that its ActingStep runs."""

    def __init__(self, policy: BasePolicy, signature: Signature) -> None:
        super().__init__(policy, signature)
        self.actor, self.explore = policy.actor, signature.explore

    def act(self, inputs: Tensors, view: dict[str, Any]) -> tuple[Columns, Tensors]:
        codec = self.signature.observations
        leaves = [_for_networks(leaf, inputs[leaf.name]) for leaf in codec.leaves]
        view["obs"] = nest(self.paths, leaves)
        trunk = self.actor.trunk
        if keys := [key for key in trunk.state_layout if f"state.{key}" in inputs]:
            view["state"] = {key: inputs[f"state.{key}"] for key in keys}
        if trunk.previous_action:
            own = [
                _own_action(mapping, inputs[dotted("prev_act", path)])
                for mapping, path in zip(self.actor.mappings, self.actions.paths, strict=True)
            ]
            view["prev_act"] = self.actions.nest([_once(inputs[STARTED], act) for act in own])
        if trunk.previous_reward:
            view["prev_rew"] = _once(inputs[STARTED], self._clipped(inputs["prev_rew"]))
        acting = self.policy.acting
        for kind, size in acting.noise_sizes.items() if self.explore else ():
            draw = torch.rand if kind == "uniform" else torch.randn
            view[kind] = draw(leaves[0].shape[0], size)
        chosen = acting.choose(self.explore, False, wrap(view))
        started = {STARTED: torch.ones_like(inputs[STARTED])} if STARTED in inputs else {}
        return chosen["env_act"], named_state(chosen.get("state")) | started

    def _clipped(self, reward: Tensor) -> Tensor:
        if self.clip_rewards is None:
            return reward
        return reward.sign() if self.clip_rewards == "sign" else reward.clamp(*self.clip_rewards)


class _Normalizer(nn.Module):
    """`RunningMeanStd.norm` in PyTorch."""

    def __init__(self, moments: RunningMeanStd) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.tensor(np.array(moments.mean)))
        self.std = nn.Buffer(torch.tensor(np.sqrt(moments.var + moments.eps)))
        self.limit = moments.clip_max

    def forward(self, obs: Tensor) -> Tensor:
        result = ((obs.double() - self.mean) / self.std).float()
        return result if self.limit is None else result.clamp(-self.limit, self.limit)


def _for_networks(leaf: ObservationLeaf, values: Tensor) -> Tensor:
    if isinstance(leaf, PaddedArray):
        return _for_networks(leaf.element, values) if leaf.is_value else values
    return values.long() if leaf.kind == "category" else values.float()


def _own_action(mapping: LeafMapping, act: Tensor) -> Tensor:
    """`ActionLeaf.from_env` in PyTorch."""
    if mapping.kind == "choice":
        return act.long() - mapping.start
    if mapping.kind == "box":
        act = (act.double() - mapping.center) / (mapping.scale + (mapping.scale == 0))
    return act.float()


def _once(started: Tensor, values: Tensor) -> Tensor:
    """`values` in the rows whose episode has started, and zeros in the others."""
    started = started.reshape(-1, *[1] * (values.ndim - 1))
    return torch.where(started, values, torch.zeros_like(values))
