"""Hyperparameters that many algorithms have. A class takes a group by naming it in `includes`."""

import math
from dataclasses import replace
from typing import Any

from rlkit.nn.curiosity import CURIOSITIES
from rlkit.nn.encoders import CNNS
from rlkit.nn.mlp import ACTIVATIONS, ARCHITECTURES
from rlkit.nn.padded import ROUNDS
from rlkit.policy.cost_limits import CostLimit, OfCostLimit
from rlkit.policy.hyperparameters import hyperparameter as declare
from rlkit.policy.optimizers import Choice, Options, Setting

__all__ = [
    "ACTION_NOISE", "ACTOR_CRITIC", "COSTS", "CRITICS", "CRITIC_OPTIMIZER", "CURIOSITY",
    "DELAYED_ACTOR", "ENTROPY", "EVOLUTION", "GAUSSIAN", "LEARNING", "NETWORK", "ONE_PASS",
    "OPTIMIZER", "Q_LEARNING", "REPLAY", "REWARDS", "ROLLOUT", "TARGETS", "WITHOUT_ENTROPY",
]  # fmt: skip

# For what shapes the layers that a `network` replaces, and what also needs there to be some.
_LAYERS: dict[str, Any] = {"fixed": True, "unless": "network"}
_OF_HIDDEN = {**_LAYERS, "needs": "hidden"}
_MEMORIES = ("lstm", "gru", "transformer")
_OF_BUILT_IN: dict[str, Any] = {"fixed": True, "needs": "memory", "for_memory": _MEMORIES}
_OF_TRANSFORMER = {**_OF_BUILT_IN, "for_memory": ("transformer",)}
_OF_RECURRENT: dict[str, Any] = {"needs": "memory", "for_memory": ("lstm", "gru", "a module")}

NETWORK: dict[str, Any] = {
    "hidden": declare((64, 64), "Sizes of each network's hidden layers", **_LAYERS),
    "activation": declare("relu", "Of those layers", choices=tuple(ACTIVATIONS), **_OF_HIDDEN),
    "architecture": declare(
        "mlp", "Plain layers, or residual blocks", choices=tuple(ARCHITECTURES), **_OF_HIDDEN
    ),
    "cnn": declare(
        "nature",
        "For large images, or for boards",
        choices=tuple(CNNS),
        fixed=True,
        unless="encoder",
    ),
    "min_cnn_side": declare(5, "Images with both sides shorter are vectors", low=5, fixed=True),
    "graph_rounds": declare(ROUNDS, "How far a Graph's nodes hear, in edges", low=1, fixed=True),
    "text_key": declare(
        "auto",
        'The vector of bytes that holds a text, or "none"; by default any named mission',
        formerly="none",
        fixed=True,
    ),
    "encoder": declare(None, "Your module for the observation, or a dict of modules by leaf"),
    "network": declare(None, "Your hidden layers: a function from input size to module"),
    "normalize_obs": declare(
        None,
        "Standardise inputs by running statistics; by default, those not for your own encoder",
        kind=bool,
        formerly=False,
        fixed=True,
        for_measured_observations=True,
    ),
    "frame_stack": declare(1, "How many of the latest observations it sees", low=1, fixed=True),
    "previous_action": declare(False, "The last action is an input", fixed=True),
    "previous_reward": declare(False, "The last reward is an input", fixed=True),
    "critic_only": declare(
        (), "Keys of the observation that only critics read", kind=list, fixed=True
    ),
    "memory": declare(
        None, "lstm, gru or transformer", kind=str, choices=_MEMORIES, or_module=True, fixed=True
    ),
    "memory_size": declare(64, "Units of that memory", low=1, **_OF_BUILT_IN),
    "memory_window": declare(
        64, "Steps that a transformer attends to", low=2, high=4096, **_OF_TRANSFORMER
    ),
    "memory_layers": declare(1, "Its blocks, each with such a window", low=1, **_OF_TRANSFORMER),
    "sequence_length": declare(16, "Steps that gradients flow back", low=1, needs="memory"),
    "noise_correlation": declare(
        0.0,
        "Between the Gaussian noise of one exploring step and the next",
        high=1,
        fixed=True,
        for_actions="Box",
    ),
    "threads": declare(None, "Per step, at most; by default as suits", kind=int, low=1, fixed=True),
}

LEARNING: dict[str, Any] = {
    "lr": declare(3e-4, "The optimiser's step size"),
    "gamma": declare(0.99, "Discount per step", high=1),
    "batch_size": declare(64, "Transitions in each gradient step", low=1),
    "max_grad_norm": declare(None, "Longer gradients are scaled down to this", kind=float),
}

# For the optimisers that `make_optimizer` gives.
OPTIMIZER: dict[str, Any] = {
    "optimizer": Choice(
        "adam",
        "adam, adamw, muon, sgd, rmsprop or another of torch.optim; in Python, also a class",
        str,
        fixed=True,
        formerly="adam",
        kept_as="_optimizer_kind",  # `policy.optimizer` is the optimiser itself
    ),
    "optimizer_options": Options(
        None, 'Its further keywords, such as {"momentum": 0.9}', dict, optional=True, fixed=True
    ),
    "weight_decay": Setting(
        None, "As in torch.optim; by default the optimiser's own", float, optional=True
    ),
}

# In place of OPTIMIZER, where `make_optimizer` is given `critics`.
CRITIC_OPTIMIZER: dict[str, Any] = {
    **OPTIMIZER,
    "critic_lr": Setting(None, "The critics' step size; by default lr", float, optional=True),
}

# For an algorithm whose `build` makes `self.costs`, if it has `limited_costs`.
COSTS: dict[str, Any] = {
    "cost_limit": CostLimit(
        None, 'On the mean sum of info["cost"] in an episode; or by key', float, optional=True
    ),
    "cost_margin": OfCostLimit(0.1, "Share of a limit that training aims under", float, high=1),
    "cost_kp": OfCostLimit(1.0, "A multiplier's proportional gain", float),
    "cost_ki": OfCostLimit(0.2, "Its integral gain", float),
    "cost_kd": OfCostLimit(0.3, "Its derivative gain", float),
}

# `update` divides `batch.rew` by the scale, and `act` multiplies values by it.
REWARDS = {
    "scale_rewards": declare(True, "Learn in units of typical rewards", fixed=True, formerly=False),
}

# Part of ROLLOUT and of REPLAY. `update` adds the bonus, so an algorithm need do nothing.
CURIOSITY = {
    "curiosity": declare(
        None, "Also reward surprise", kind=str, choices=tuple(CURIOSITIES), fixed=True
    ),
    "curiosity_weight": declare(0.01, "The reward for a typical surprise", needs="curiosity"),
    "curiosity_lr": declare(1e-3, "Adam's step size, for the predictions", needs="curiosity"),
    "curiosity_hidden": declare((64,), "Their hidden layers", fixed=True, needs="curiosity"),
}

ROLLOUT = {
    "rollout_steps": declare(128, "Steps of each env between updates", low=1, fixed=True),
    "gae_lambda": declare(0.95, "From one-step (0) to Monte Carlo (1) advantages", high=1),
    **CURIOSITY,
}

GAUSSIAN = {
    "log_std": declare(0.0, "Box actions' first log spread", low=-20, fixed=True, for_actions="Box")
}

# After LEARNING, for policy gradients that take one step on each rollout.
ONE_PASS = {
    "batch_size": declare(None, "Transitions per gradient step; by default all", kind=int, low=1),
    **GAUSSIAN,
}

# In place of NETWORK and LEARNING, for search in weight space: no gradient flows through time, and
# actions have no noise.
EVOLUTION = {
    **{n: each for n, each in NETWORK.items() if n not in ("sequence_length", "noise_correlation")},
    "normalize_obs": replace(NETWORK["normalize_obs"], default=True),
    "population_size": declare(32, "Episodes per update, in mirrored pairs", low=2, fixed=True),
    "noise_std": declare(0.05, "Spread of the noise on each weight"),
}

REPLAY: dict[str, Any] = {
    "buffer_size": declare(100_000, "Transitions kept for replay", low=1, fixed=True),
    "learning_starts": declare(1000, "Random steps before the first update"),
    "train_every": declare(1, "Env steps between updates", low=1),
    "updates": declare(1, "Gradient steps in each update", low=1),
    "n_step": declare(1, "Rewards summed before bootstrapping", low=1),
    "prioritized": declare(False, "Replay large errors more often", fixed=True),
    "priority_alpha": declare(0.6, "How much errors matter", fixed=True, needs="prioritized"),
    "priority_beta": declare(0.4, "How much of the bias is undone", high=1, needs="prioritized"),
    "burn_in": declare(4, "Steps that refresh memory before a sequence", **_OF_RECURRENT),
    "single_frames": declare(False, "Store one frame of an env's own stack per step", fixed=True),
    **CURIOSITY,
}

# In place of NETWORK, LEARNING and REPLAY, for the off-policy actor-critics.
ACTOR_CRITIC = {
    **NETWORK,
    **LEARNING,
    **REPLAY,
    **REWARDS,
    "hidden": replace(NETWORK["hidden"], default=(256, 256)),
    "batch_size": replace(LEARNING["batch_size"], default=256),
    "buffer_size": replace(REPLAY["buffer_size"], default=1_000_000),
}

TARGETS = {"tau": declare(0.005, "How far target networks move each time that they follow", high=1)}

DELAYED_ACTOR = {"actor_every": declare(1, "Steps of the critics for each of the actor", low=1)}

ACTION_NOISE = {
    "action_noise": declare(0.1, "Spread of exploration, for actions scaled to [-1, 1]"),
    "target_noise": declare(0.2, "Spread of the noise that smooths the target's action"),
    "target_noise_clip": declare(0.5, "Bound on that noise", needs="target_noise"),
}

ENTROPY = {
    "temperature": declare(1.0, "Weight of entropy; tuning learns a factor on it"),
    "tune_temperature": declare(True, "Steer the entropy towards target_entropy"),
    "target_entropy": declare(
        None,
        "By default from coordinate_entropy, or 0.4 of a uniform choice's",
        kind=float,
        low=-math.inf,
        needs="tune_temperature",
    ),
    "coordinate_entropy": declare(
        -1.0,
        "That default, for each coordinate of a Box",
        low=-math.inf,
        needs="tune_temperature",
        unless="target_entropy",
        for_actions="Box",
    ),
}

# For `Supports`: with these, soft values are plain discounted returns.
WITHOUT_ENTROPY = {"temperature": 0.0, "tune_temperature": False}

CRITICS = {
    "num_critics": declare(2, "Independent Q-networks", low=1, fixed=True),
    "critic_hidden": declare(None, "Their hidden layers; by default hidden", kind=tuple, **_LAYERS),
    "critic_dropout": declare(0.0, "Share of their units that is dropped", high=0.99, **_LAYERS),
    "critic_layer_norm": declare(False, "Layer normalisation before their activations", **_LAYERS),
    **DELAYED_ACTOR,
}

# After LEARNING and REPLAY, for DQN and its relatives.
Q_LEARNING = {
    **REWARDS,
    "lr": 1e-3,
    "max_grad_norm": 10.0,
    "train_every": 4,
    "epsilon": declare(0.1, "Chance of a random action while training", high=1),
    "target_every": declare(100, "Gradient steps between copies to the target", low=1),
    "double": declare(True, "The online network picks the action that the target values"),
    "dueling": declare(False, "Learn state values and advantages apart", fixed=True),
    "layer_norm": declare(True, "Normalise each hidden layer", formerly=False, **_OF_HIDDEN),
    "noisy": declare(False, "Explore by learned noise on the weights", fixed=True),
    "noisy_std": declare(0.5, "Initial scale of that noise", fixed=True, needs="noisy"),
}
