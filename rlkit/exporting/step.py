"""The acting step as a module from named tensors to named tensors, ready to be traced."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlkit.exporting.signature import STARTED, Signature, dotted
from rlkit.nn import Actor
from rlkit.policy import BasePolicy
from rlkit.spaces.columns import pick
from rlkit.utils import RunningMeanStd


def refusal(policy: BasePolicy) -> str | None:
    """Why a file could not act as this policy does; None if it could."""
    name = type(policy).__name__
    if not policy.has_actor or not isinstance(getattr(policy, "actor", None), Actor):
        return (
            f"{name} has no Actor, so rlkit cannot tell how it acts. Define `build` with "
            "`make_actor`, or export its networks yourself with torch.export."
        )
    if not policy.acts_natively(False):
        return (
            f"{name} has its own forward or map_action, or a forward hook, which the file would "
            "leave out. Put that change in `choose` or in the `network`, as tensor operations."
        )
    return None


def stand_in(policy: BasePolicy) -> BasePolicy:
    """A shallow copy with caches of its own, and its own Actor on the CPU in evaluation mode."""
    actor = copy.deepcopy(policy.actor).cpu().eval()
    actor.zero_grad()
    twin = copy.copy(policy)
    # The Actor comes first because a policy's device is that of its first parameter.
    others = {name: module for name, module in policy.named_children() if name != "actor"}
    vars(twin).update(_modules={"actor": actor, **others}, training=False, capture=False)
    vars(twin)["_parameters"] = {
        name: nn.Parameter(value.detach().cpu())
        for name, value in policy.named_parameters(recurse=False)
    }
    return twin


class Step(nn.Module):
    """Only the Actor is a submodule, so critics and optimisers stay out of the file."""

    def __init__(self, policy: BasePolicy, signature: Signature, explore: bool) -> None:
        super().__init__()
        self.actor = policy.actor.requires_grad_(False)
        self.choose, self.signature, self.explore = policy.choose, signature, explore
        self.observations, self.actions = policy.observation_codec, policy.action_codec
        transforms = policy.input_transforms.present()
        self.normalizers = nn.ModuleList(
            _Normalizer(each.final_moments()) for each in transforms.of_observations
        )
        self.clip_rewards = transforms.clip_rewards
        self.dtypes = [torch.from_numpy(np.zeros(0, dtype)).dtype for dtype in self.actions.dtypes]

    def forward(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        chosen = self.choose(self._view(inputs), self.explore)
        outputs = {
            leaf.name: pick(chosen["env_act"], leaf.path).to(dtype)
            for leaf, dtype in zip(self.actions.leaves, self.dtypes, strict=True)
        }
        for name in self.signature.state:
            outputs[f"next_{name}"] = (
                torch.ones_like(inputs[name])
                if name == STARTED
                else chosen["state"][name.removeprefix("state.")].contiguous()
            )
        return outputs

    def _view(self, inputs: dict[str, Tensor]) -> dict[str, Any]:
        for normalizer in self.normalizers:
            inputs = {**inputs, "obs": normalizer(inputs["obs"])}
        leaves = [
            inputs[leaf.name].long() if leaf.kind == "category" else inputs[leaf.name].float()
            for leaf in self.observations.leaves
        ]
        view = {"obs": self.observations.nest(leaves)}
        if parts := self.signature.mask_parts:
            flags = [inputs[name].bool().unsqueeze(-1).flatten(1) for name in parts]
            view["mask"] = torch.cat(flags, dim=1)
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
        return view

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


def _own_action(mapping: Any, act: Tensor) -> Tensor:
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
