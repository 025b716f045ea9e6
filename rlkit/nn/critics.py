"""Networks that score states, or states and actions."""

import torch
from gymnasium import spaces
from torch import Tensor, nn

from rlkit.nn.encoders import Encoder
from rlkit.nn.mapping import LeafMapping, action_features, action_size
from rlkit.nn.mlp import Bodies, orthogonal
from rlkit.nn.padded import SIZE
from rlkit.nn.picking import PickValues, candidates_in
from rlkit.nn.settings import KeepsSettings
from rlkit.nn.trunk import View
from rlkit.spaces import ActionCodec, ObservationCodec, pick


class ValueNetwork(KeepsSettings):
    """Hidden layers and a linear one, from `[rows, in_features]` to `[rows, outputs]`.

    It leaves out the tail that features have where an action picks.
    """

    _unsaved = ("before_tail",)

    def __init__(self, in_features: int, bodies: Bodies, outputs: int = 1) -> None:
        super().__init__()
        self.before_tail = in_features if bodies.features_have_tail else None
        self.body, size = bodies.make(in_features)
        self.output = orthogonal(nn.Linear(size, outputs), bodies.gain and 1.0)

    def forward(self, features: Tensor) -> Tensor:
        if self.before_tail is not None:
            features = features[:, : self.before_tail].contiguous()
        return self.output(self.body(features))


class CentralCritic(ValueNetwork):
    """Values an agent's own features together with the global state, which only training has."""

    def __init__(
        self, in_features: int, bodies: Bodies, space: spaces.Space | None, normalize: bool | None
    ) -> None:
        if not isinstance(space, spaces.Space):
            raise ValueError(
                "central_critic needs the space of the env's global state. Use a PettingZoo env "
                "that has `state_space` and `state()`, or pass state_space."
            )
        encoder = Encoder(ObservationCodec(space), None, 1, normalize, bodies.gain)
        super().__init__(in_features + encoder.size, bodies)
        self.encoder = encoder

    def join(self, features: Tensor, view: View) -> Tensor | None:
        """Its input, or None for a view that has no `global_state`."""
        if "global_state" not in view:
            return None
        if self.before_tail is not None:
            features = features[:, : self.before_tail - self.encoder.size]
        return torch.cat([features, self.encoder(self.encoder.leaves_of(view["global_state"]))], 1)

    def observe(self, view: View) -> None:
        """Update its normalisers with a view of arrays."""
        self.encoder.observe(view["global_state"])


class Discriminator(nn.Module):
    """From a view's `obs` and own `act` to one logit per row. It normalises the observations."""

    _unsaved = ("picks",)

    def __init__(
        self, observations: ObservationCodec, actions: ActionCodec, bodies: Bodies
    ) -> None:
        super().__init__()
        self.encoder = Encoder(observations, normalize=True, gain=bodies.gain, picks=actions.picks)
        plain = [leaf for leaf in actions.leaves if leaf.among is None]
        self.paths = tuple(leaf.path for leaf in plain)
        self.mappings = nn.ModuleList(LeafMapping(leaf) for leaf in plain)
        self.picks = tuple((x.path, x.among) for x in actions.leaves if x.among is not None)
        taken = action_size(plain) + SIZE * len(self.picks)
        self.network = ValueNetwork(self.encoder.size + taken, bodies)

    def forward(self, view: View) -> Tensor:
        seen = self.encoder(self.encoder.leaves_of(view["obs"]))
        # Clipped as the env clips them, or samples beyond the bounds would give the policy away.
        taken = action_features(self.mappings, self.paths, view["act"])
        if self.picks:
            picked = candidates_in(seen, self.encoder.picks, view["obs"])
            taken += [picked[among].chosen(pick(view["act"], path)) for path, among in self.picks]
            seen = seen[:, : self.encoder.size]
        return self.network(torch.cat([seen, *taken], dim=1)).squeeze(1)

    def observe(self, *views: View) -> None:
        """Update its normalisers with views of arrays."""
        self.encoder.observe(*(view["obs"] for view in views))


class QEnsemble(nn.Module):
    """`size` independent Q-networks for a Box or Discrete action. A Box's may have `outputs`."""

    discrete: bool
    inputs: int
    members: nn.ModuleList

    def __init__(
        self,
        in_features: int,
        actions: ActionCodec,
        bodies: Bodies,
        size: int = 2,
        outputs: int = 1,
    ) -> None:
        super().__init__()
        (leaf,) = actions.leaves
        self.discrete = leaf.kind == "choice"
        if (bodies.dropout or bodies.layer_norm) and not bodies.hidden:
            raise ValueError(
                "critic_dropout and critic_layer_norm have no effect without hidden layers. Set "
                "critic_hidden, or turn them off."
            )
        if not self.discrete and bodies.network is None and not bodies.hidden:
            raise ValueError(
                "`hidden` or `critic_hidden` is empty, so critics would be linear in the action."
            )
        if self.discrete and outputs != 1:
            raise ValueError(f"A Discrete action has one value for each option, not {outputs}.")
        self.inputs = in_features + (0 if self.discrete else leaf.size)
        self.members = nn.ModuleList(
            ValueNetwork(self.inputs, bodies, leaf.mask_size or outputs)
            if leaf.among is None
            else PickValues(self.inputs, leaf.among, bodies)
            for _ in range(size)
        )

    def forward(self, features: Tensor, act: Tensor | None = None) -> Tensor:
        """`[members, rows, outputs]`; or, with no discrete `act`, `[members, rows, options]`."""
        if act is not None:
            act = act.reshape(len(features), -1)
            features = features if self.discrete else torch.cat([features, act], dim=1)
        q = torch.stack([member(features) for member in self.members])
        if self.discrete and act is not None:
            return q.gather(2, act.long().expand(len(q), -1, -1))
        return q

    def first_value(self, features: Tensor, act: Tensor) -> Tensor:
        """`[rows]`: the first member's value of Box actions, which are `[rows, size]`."""
        return self.members[0](torch.cat([features, act], dim=1)).squeeze(1)

    def clipped(self, act: Tensor) -> Tensor:
        """The action that the env takes: it clips a plain Gaussian's samples to the range."""
        return act if self.discrete else act.clamp(-1, 1)
