"""The base of every policy: how it is built, how it acts, and how it updates from a buffer."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from typing import Any, ClassVar, Self

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from rlkit import checkpoint
from rlkit.capture import CapturedStep, across
from rlkit.capture.step import NOT_RUN
from rlkit.data import PrioritizedReplayBuffer, ReplayBuffer, VectorReplayBuffer, returns
from rlkit.data.acting import Decision, Previous
from rlkit.data.batch.core import Batch
from rlkit.data.sampling.spec import Spec
from rlkit.nn import ActionValues, Actor, Bodies, Distribution, Normalizer, Optimizer, View
from rlkit.nn.curiosity import CURIOSITIES
from rlkit.nn.frozen import frozen_parts
from rlkit.nn.mapping import Action
from rlkit.nn.noise import correlated, noise_sizes
from rlkit.nn.noisy import exploring
from rlkit.nn.reward_scale import RewardScale
from rlkit.nn.torch_distributions import adapted
from rlkit.nn.trunk import NOISE
from rlkit.policy import critic_only, networks, optimizers, recipe
from rlkit.policy.acting import scaling
from rlkit.policy.acting.inference import Request
from rlkit.policy.acting.step import ActingStep, BoundActing, as_columns, behaviour
from rlkit.policy.cost_limits import check_has_costs, limited_keys
from rlkit.policy.families.population import PopulationLearner, Scores
from rlkit.policy.global_generators import are_seeded, has_users_code, seeded_globals
from rlkit.policy.hyperparameters import Hyperparameter, hyperparameter
from rlkit.policy.learner import Learner
from rlkit.policy.module import PolicyModule
from rlkit.policy.placement import available, keeping_dtypes
from rlkit.policy.registry import ANY_ACTION, Supports, check_actions, is_built_in
from rlkit.policy.replay import ReplayLearner, make_replay_buffer
from rlkit.policy.rollouts import RolloutLearner
from rlkit.policy.windows import WindowLearner
from rlkit.seeding import stream
from rlkit.spaces import ActionCodec, Columns, ObservationCodec, Padder, Path, pick
from rlkit.spaces.masks import AUTO, VERSION_1, check_mask_key

_CACHES = ("_learner", "_acting", "_evaluators", "_normalizers", "padder")
_REBUILT = ("capture", "observation_codec", "acting_codec", "action_codec", "encoder", "network")
_ACTING = ("forward", "choose", "acting_distribution", "explore", "exploration_noise", "map_action")
_SEED = Hyperparameter(None, "", int, name="seed")


class BasePolicy(PolicyModule):
    """Subclass it in one of two ways.

    Define `forward` and `learn`, and keep any networks and optimisers that you like. Or, as the
    built-in algorithms do, define `build` and `learn`, and get spaces, masks, memory, capture and
    export from an `Actor`.

    Args:
        action_space: Of one env.
        observation_space: Of one env. A policy that defines `build` needs it.
        action_scaling: Scale a Box action from [-1, 1] to the space's bounds. An Actor always does.
        action_bound_method: How it is first brought into [-1, 1]: "clip", "tanh" or None. Without
            scaling, "clip" is to the space's own bounds.
        seed: Fixes the initial weights and all noise, also what a subclass draws from the global
            generators of Python, NumPy and PyTorch. By default it is drawn from PyTorch.
        device: Where the networks that `build` makes live.
        capture: Run steps as native code where possible.
        **hyperparameters: Values for those that the class declares.

    Raises:
        TypeError, ValueError: A hyperparameter is unknown, out of range, or would have no effect.
        UnsupportedSpaceError: The algorithm cannot read or act in these spaces.
    """

    supports: ClassVar[Supports] = Supports(ANY_ACTION, masks=False, memory=False, values=False)
    on_policy: ClassVar[bool] = False
    """Whether `learn` gets each rollout once, and not samples from replay."""
    explores_with: ClassVar[str | None] = None
    """The hyperparameter, if any, that its distribution's `sample` and `log_prob` take."""
    evolves: ClassVar[bool] = False
    """Whether it searches in weight space, with the `Population` that `build` makes."""
    needs_dataset: ClassVar[bool] = False
    """Whether it is offline by default or, if `on_policy`, learns from demonstrations."""
    has_actor: ClassVar[bool] = False
    _has_users_acting: ClassVar[bool] = False
    corrects_lag: ClassVar[bool] = False
    """Whether, though `on_policy`, it can learn from actions that older weights took."""
    cannot_split: ClassVar[str | None] = None
    """Why several learners cannot share its updates, if so: "it ..."."""
    per_learner: ClassVar[tuple[str, ...]] = ()
    """Attributes and buffers that may differ between learners. Any module may have such a list."""
    stores_log_prob: bool = False
    """Whether exploring fills the column `policy.log_prob`, for learning from stale rollouts."""
    limited_costs: tuple[str, ...] = ()
    """The keys of `info` that its `cost_limit` is about. A collector sums them for each episode."""
    _unsaved: ClassVar[tuple[str, ...]] = (*_CACHES, *_REBUILT)
    _version = 2

    mask_key = hyperparameter(
        AUTO,
        'Where the action mask is, such as "obs.mask" or "info.legal"; or "none"',
        fixed=True,
        formerly=VERSION_1,
    )

    compute_episodic_return = staticmethod(returns.compute_episodic_return)
    compute_nstep_return = staticmethod(returns.compute_nstep_return)

    gradient_steps: int
    """Counts each `learn`, unless that adds to it itself."""
    rng: np.random.Generator
    """Seeded and saved, for draws outside captured steps."""
    _learner: Learner | None
    _acting: ActingStep | None
    _normalizers: tuple[Any, list[Any]]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.has_actor = cls.build is not BasePolicy.build
        cls._has_users_acting = not cls.has_actor or has_users_code(cls, _ACTING)

    def __init__(
        self,
        action_space: spaces.Space,
        observation_space: spaces.Space | None = None,
        action_scaling: bool = False,
        action_bound_method: str | None = "clip",
        *,
        seed: int | None = None,
        device: str | torch.device = "cpu",
        capture: bool = True,
        **hyperparameters: Any,
    ) -> None:
        super().__init__(action_space, observation_space, hyperparameters)
        check_mask_key(self.mask_key)
        if keys := limited_keys(self.hyperparameters, vars(self)):
            self.limited_costs = tuple(keys)
        self.action_scaling, self.action_bound_method = action_scaling, action_bound_method
        self.capture = bool(capture)
        self.gradient_steps = 0
        self.seed = int(torch.randint(2**31, ())) if seed is None else _SEED.check(seed)
        self.rng = stream(self.seed, "policy")
        self.acting_noise, self.learning_noise, weights = (
            torch.Generator().manual_seed(int(n)) for n in self.rng.integers(2**63, size=3)
        )
        self.observation_codec: Any = None
        self.acting_codec: Any = None
        """That of the parts of an observation that acting reads: all but `critic_only`."""
        self.action_codec: Any = None
        self.reads_previous = any(vars(self).get(f"previous_{x}") for x in ("action", "reward"))
        self._after_load()
        curiosity = CURIOSITIES.get(vars(self).get("curiosity", ""))
        if not self.has_actor:
            if curiosity or self.correlates_noise:
                name = "curiosity" if curiosity else "noise_correlation"
                raise ValueError(f"{name} needs an Actor, and {type(self).__name__} has none.")
            if "scale_rewards" in self.hyperparameters:
                self.keep_env_units(f"{type(self).__name__} has no Actor")
            scaling.check_scaling(action_space, action_scaling, action_bound_method)
            if self.supports.actions != ANY_ACTION:
                check_actions(type(self).__name__, self.supports, ActionCodec(action_space))
            self.requested_device = available(device)
            return
        if not all(isinstance(space, spaces.Space) for space in (observation_space, action_space)):
            raise TypeError(
                f"{type(self).__name__} needs the observation_space and action_space of one env. "
                "A vector env has them as single_observation_space and single_action_space."
            )
        observed = self.observation_space
        self.observation_codec = networks.observation_codec(observed, vars(self))
        hidden = vars(self).get("critic_only", ())
        self.acting_codec, _ = critic_only.split(self.observation_codec, hidden)
        self.action_codec = ActionCodec.for_policy(action_space, observed, self.mask_key)
        check_actions(type(self).__name__, self.supports, self.action_codec)
        asked = self._arguments.get("action_scaling")
        scaling.check_left_to_actor(type(self), self.action_codec, asked, action_bound_method)
        with networks.building(self.seed, weights):
            if vars(self).get("scale_rewards"):
                self.reward_scale = RewardScale()
            self.build()
            optimizers.check_followed(self)
            check_has_costs(self)
            if self.correlates_noise:
                self._add_noise_state()
            if hidden:
                networks.check_has_critic(self)
            if curiosity:
                codecs = self.observation_codec, self.action_codec
                self.curious = curiosity(*codecs, self.curiosity_hidden)
            self.to(available(device))
        self._learner = None

    # Building

    def build(self) -> None:
        """Make `self.actor`, other networks and optimisers. The seed fixes their weights."""

    def _add_noise_state(self) -> None:
        if NOISE in self.actor.trunk.state_layout:
            raise ValueError(
                f"This {type(self).__name__} already carries noise from step to step, as ou_noise "
                "does. Leave out that or noise_correlation."
            )
        if not (size := noise_sizes(self.action_codec).get("normal")):
            raise ValueError(
                f"noise_correlation has no effect: {type(self).__name__} samples no Gaussian for "
                f"{self.action_space}. Leave it out."
            )
        self.actor.trunk.add_state(NOISE, (size,))

    def make_actor(
        self, head: Callable[..., nn.Module], orthogonal: bool = False, **options: object
    ) -> tuple[Actor, Bodies]:
        """An Actor for the spaces and `shared.NETWORK`, and the maker of further hidden layers.

        Args:
            head: Called as `head(in_features, self.action_codec, **options)`.
            orthogonal: Give layers orthogonal initial weights, as policy gradients prefer.
        """
        if self.memory and not self.supports.memory:
            raise ValueError(f"{type(self).__name__} cannot train memory. Try frame_stack.")
        codecs, head = (self.observation_codec, self.action_codec), partial(head, **options)
        return networks.make_actor(*codecs, self.settings(), head, orthogonal)

    def make_optimizer(self, *names: str, critics: Sequence[str] = (), **adam: object) -> Optimizer:
        """The optimiser that `shared.OPTIMIZER` asks for; without that group, Adam.

        Args:
            *names: Dotted paths of the modules or parameters to train.
            critics: Further ones. They step by `critic_lr`, where the policy has a value for it.
            **adam: The algorithm's own `betas` and `eps`, for "adam", "adamw" and "muon".
        """
        return optimizers.make(self, names, critics, adam)

    def keep_env_units(self, reason: str) -> None:
        """In `build`, before `make_actor`: turn `scale_rewards` off, and refuse it if given."""
        if self._arguments.get("scale_rewards"):
            raise ValueError(f"scale_rewards has no effect here: {reason}. Leave it out.")
        vars(self)["scale_rewards"] = False
        self._modules.pop("reward_scale", None)

    def reset_networks(self, *names: str) -> None:
        """Give these parts new initial weights, in place, and restart their optimisers and targets.

        Frozen weights and running statistics stay. Call it outside captured steps.

        Args:
            *names: Dotted paths of modules or parameters, such as "critics" or "actor.head".

        Raises:
            ValueError: Neither `build` nor a `reset_parameters` method sets one of the weights.
        """
        self.refresh()
        networks.reset(self, names, across.first(int(self.rng.integers(2**63))))

    def make_buffer(self, num_envs: int) -> Any:
        """A buffer that suits this policy's hyperparameters."""
        if self.evolves:
            return Scores(num_envs)
        seed = [self.seed, 1]
        if self.on_policy:
            steps = getattr(self, "rollout_steps", 128)
            return VectorReplayBuffer(steps * num_envs, num_envs, seed=seed)
        return make_replay_buffer(self, num_envs, seed)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "actor" and isinstance(value, Actor):
            value.adapts = is_built_in(type(self))
        if name in ("capture", "actor", "on_policy"):
            self._after_load()

    # Acting

    def forward(self, batch: Batch, state: Any = None) -> Batch:
        """The policy's own actions for `batch.obs`, as `act`, and maybe `state` and `policy`.

        A built-in policy explores in training mode and is deterministic after `eval()`.
        """
        if not self.has_actor:
            raise NotImplementedError(f"{type(self).__name__} must define forward, or build.")
        rows = as_columns(batch)
        if self.padder is not None:
            rows["obs"], rows["info"] = self.padder(rows["obs"], rows.get("info", {}))
        if (mask := rows.get("mask")) is None:
            mask = self.action_codec.find_mask(rows["obs"], rows.get("info"))
        previous = (rows["prev_act"], rows["prev_rew"]) if "prev_act" in rows else None
        state = None if state is None else as_columns(state)
        stores = self.training and self.stores_log_prob
        outputs = self.acting.run(rows["obs"], mask, state, previous, stores, self.training)
        stored = {"policy": behaviour(outputs)} if stores else {}
        return Batch({"act": outputs["act"], "state": outputs.get("state"), **stored})

    def act(
        self,
        obs: Any,
        state: Any = None,
        deterministic: bool = True,
        *,
        mask: Any = None,
        info: Any = None,
        prev_act: Any = None,
        prev_rew: Any = None,
        details: bool = False,
        raw: bool = True,
    ) -> tuple[Any, ...]:
        """The env action for one raw observation, or actions for a batch, and the next state.

        It changes nothing that training depends on.

        Args:
            state: None at the start of an episode, then what the last call returned.
            mask: The action mask, unless it is in `obs` or in `info`.
            prev_act: The last env action, and `prev_rew` its reward, if the policy reads them.
            details: Also return a Batch of `log_prob`, `value` and the `unscaled` action.
            raw: False if the inputs have been through the `input_transforms` already.
        """
        if (evaluator := self._evaluators.get(deterministic)) is None:
            evaluator = self._evaluators[deterministic] = self.evaluator(deterministic, self.seed)
        with evaluator.seeded_globals() if self._has_users_acting else nullcontext():
            request = Request(self, obs, info, mask, raw)
            previous = request.previous(prev_act, prev_rew, goes_on=state is not None)
            return request.answer(evaluator, state, previous, details)

    def pad(self, obs: Any) -> dict[str, np.ndarray]:
        """The arrays, by name, that an exported file takes for one raw observation or a batch.

        Sets, graphs and texts are padded. Each array has an axis of rows.

        Raises:
            ValueError: The observation does not fit the space.
        """
        codec, columns = self.acting_codec, Request(self, obs, {}, None, False).obs
        codec = codec or ObservationCodec(self.observation_space)
        arrays = zip(codec.leaves, codec.flatten(codec.pad(columns, {})), strict=True)
        return {leaf.name: array.astype(leaf.space.dtype) for leaf, array in arrays}

    @cached_property
    def padder(self) -> Padder | None:
        """For what `act` and `forward` are given, if it has sets, graphs or texts."""
        spaces = self.observation_space, self.action_space
        padder = Padder.if_needed(self.acting_codec, *spaces, self.mask_key)
        if padder is None and self.has_actor and self.observation_codec.padded:
            return Padder(self.acting_codec)  # Only critics read such parts, for `details`.
        return padder

    def evaluator(self, deterministic: bool = True, seed: int = 0) -> ActingStep:
        """What to give a Collector in place of this policy, to watch it without changing it."""
        return ActingStep(self, deterministic, seed)

    def map_action(self, act: Any) -> Any:
        """The env's actions for the policy's own."""
        if self.has_actor:
            return self.action_codec.to_env(as_columns(act))
        return scaling.scale(act, self.action_space, self.action_scaling, self.action_bound_method)

    def map_action_inverse(self, act: Any) -> Any:
        if self.has_actor:
            return self.action_codec.from_env(act)
        space = self.action_space
        return scaling.unscale(act, space, self.action_scaling, self.action_bound_method)

    def exploration_noise(self, act: Any, batch: Batch) -> Any:
        """Perturb own actions, for a collector with `exploration_noise=True`."""
        return act

    def acting_distribution(self, features: Tensor, view: View) -> Distribution:
        """What it acts by, given the trunk's features of `view`: by default the Actor's output."""
        return self.actor.distribution(features, view)

    def explore(self, distribution: Distribution) -> Action:
        """An Actor's action in training mode."""
        return adapted(distribution, self.action_codec.leaves).sample(*self._exploration())

    def log_prob(self, distribution: Distribution, act: Action) -> Tensor:
        """The log-probability with which `explore` takes `act`."""
        return adapted(distribution, self.action_codec.leaves).log_prob(act, *self._exploration())

    @property
    def correlates_noise(self) -> bool:
        """Whether it includes `shared.NETWORK`, and `noise_correlation` is set."""
        return bool(vars(self).get("noise_correlation"))

    def _exploration(self) -> tuple[float, ...]:
        return (getattr(self, self.explores_with),) if self.explores_with else ()

    def value(self, features: Tensor, distribution: Distribution) -> Tensor:
        """Each row's estimated return, if it `supports` values. Q-values give their best."""
        if isinstance(distribution, ActionValues):
            return distribution.of(distribution.mode()).mean(1)
        raise NotImplementedError(f"{type(self).__name__} declares values, but defines no `value`.")

    @torch.no_grad()
    def choose(self, view: View, explore: bool, details: bool = False) -> dict[str, Any]:
        """The acting step, in PyTorch: own `act`, `env_act`, and any `state`."""
        features, state = self.actor.trunk.advance(view)
        with exploring(explore):
            distribution = self.acting_distribution(features, view)
        if not explore:
            act = adapted(distribution, self.action_codec.leaves).mode()
            if self.correlates_noise and NOISE in view.get("state", ()):
                state[NOISE] = view["state"][NOISE]
        elif self.correlates_noise:
            with correlated(view["state"][NOISE], self.noise_correlation) as state[NOISE]:
                act = self.explore(distribution)
        else:
            act = self.explore(distribution)
        if isinstance(distribution, Distribution):
            state.update(distribution.next_state())
        outputs = {"act": act, "env_act": self.actor.to_env(act)}
        if details:
            outputs.update(self._details(features, view, distribution, act))
            if "value" in outputs and "reward_scale" in self._modules:
                outputs["value"] = outputs["value"] * self.reward_scale()  # in the env's units
        return {**outputs, "state": state} if state else outputs

    @torch.no_grad()
    def assess(self, view: View) -> dict[str, Any]:
        """Like `choose` with details, but for the actions that `view` holds."""
        features, state = self.actor.trunk.advance(view)
        distribution = self.actor.distribution(features, view)
        outputs = self._details(features, view, distribution, view["act"])
        return {**outputs, "state": state} if state else outputs

    def critic_input(self, features: Tensor, view: View) -> Tensor | None:
        """What `value` gets as its features; None if the view lacks something that it needs."""
        return features

    def _details(
        self, features: Tensor, view: View, distribution: Distribution, act: Action
    ) -> dict[str, Tensor]:
        trunk, inputs = self.actor.trunk, None
        if self.supports.values and trunk.serves_critics(view):
            inputs = self.critic_input(trunk.for_critics(features, view), view)
        value = {} if inputs is None else {"value": self.value(inputs, distribution)}
        return {"log_prob": self.log_prob(distribution, act), **value}

    # What a collector calls; see `rlkit.data.acting`

    def acts_natively(self, exploration_noise: bool) -> bool:
        """Whether the captured acting step does all that the public methods would."""
        cls, own = type(self), vars(self)
        return (
            cls.has_actor
            and cls.forward is BasePolicy.forward
            and cls.map_action is BasePolicy.map_action
            and (cls.exploration_noise is BasePolicy.exploration_noise or not exploration_noise)
            and not (own["_forward_hooks"] or own["_forward_pre_hooks"])
            and own.keys().isdisjoint(("forward", "map_action", "exploration_noise"))
        )

    def wants_seeding(self) -> bool:
        """Whether acting runs the user's code, and no run has seeded the global generators."""
        return self._has_users_acting and not are_seeded()

    def seeded_globals(self) -> AbstractContextManager[None]:
        return self.acting.seeded_globals()

    def decide(
        self,
        obs: Columns,
        info: Columns,
        mask: np.ndarray | None,
        state: Any,
        previous: Previous,
        exploration_noise: bool,
    ) -> Decision:
        if not (self.evolves and self.training):
            return self.acting.decide(obs, info, mask, state, previous, exploration_noise)
        with self.seeded_globals() if self.wants_seeding() else nullcontext():
            return self.population.decide(self, obs, info, mask, state, previous, exploration_noise)

    def bind_acting(
        self, arrays: dict[str, Columns], exploration_noise: bool, earlier: object
    ) -> BoundActing | None:
        if self.evolves or type(self).decide is not BasePolicy.decide:
            return None
        return (self._acting or self.acting).bind_acting(arrays, exploration_noise, earlier)

    @property
    def acting(self) -> ActingStep:
        """The policy's own acting step."""
        if self._acting is None:
            self._acting = ActingStep(self)
        return self._acting

    @property
    def normalizers(self) -> list[tuple[Path, Normalizer]]:
        """The observation normalisers, each with the path of its leaf."""
        if not self.has_actor:
            return []
        # Past `nn.Module.__getattr__`, which is slow for something read at every step.
        encoder: Any = vars(self)["_modules"]["actor"]._modules["trunk"]._modules["encoder"]
        if self._normalizers[0] is not encoder:
            self._normalizers = encoder, self.actor.trunk.normalizers()
        return self._normalizers[1]

    @property
    def records_observations(self) -> bool:
        return self.training and bool(self.normalizers)

    def record_observations(self, obs: Columns) -> None:
        for path, normalizer in self.normalizers:
            normalizer.record(pick(obs, path))

    def record_costs(self, metrics: Mapping[str, Sequence[float] | np.ndarray]) -> None:
        """Take in finished training episodes: for each of `limited_costs`, the sum in each."""
        self.costs.record_episodes(metrics)

    # Learning

    @property
    def learner(self) -> Learner:
        """What carries out `update`, with helpers for `process_fn` and `learn`."""
        if self._learner is None:
            kind: type[Learner] = RolloutLearner if self.on_policy else ReplayLearner
            if self.on_policy and self.has_actor and self.actor.trunk.reach:
                kind = WindowLearner
            chosen = PopulationLearner if self.evolves else kind if self.has_actor else Learner
            self._learner = chosen(self)
        return self._learner

    def update(self, buffer: Any) -> dict[str, float]:
        """Sample, `process_fn`, `learn` and `post_process_fn`; return the mean metrics.

        That is done once on a rollout, or `updates` times from replay. `buffer` is one like that
        of `make_buffer`, or a `Mixture`.

        Raises:
            ValueError: The buffer is empty, or lacks something that the networks read.
        """
        if self._is_users and not are_seeded():
            with seeded_globals(self.seed, "update", self.gradient_steps):
                return BasePolicy.update(self, buffer)
        return (self._learner or self.learner).update(buffer)

    def batch_spec(self) -> Spec:
        """The kind of batch that `learn` gets; by default, what the hyperparameters call for."""
        return (self._learner or self.learner).default_spec()

    def process_fn(self, batch: Batch, buffer: ReplayBuffer, indices: np.ndarray) -> Batch:
        """Add what `learn` needs to a sample, such as returns. `indices` are its rows' slots."""
        return batch

    def learn(self, batch: Batch) -> dict[str, Any]:
        """Change the weights, and return metrics. Under `priority` may be an error for each row."""
        raise NotImplementedError(f"{type(self).__name__} must define learn.")

    def post_process_fn(self, batch: Batch, buffer: ReplayBuffer, indices: np.ndarray) -> None:
        """Called after each `learn`. Errors that it put in `batch.weight` become priorities."""
        if isinstance(buffer, PrioritizedReplayBuffer):
            self.learner.prioritize(batch, buffer, indices)

    def captured(self, method: Callable[..., Any], training: bool = True) -> CapturedStep:
        """One of this policy's methods as a step: a Batch of arrays in, a dict of arrays out.

        Args:
            method: Gets float32 tensors on the policy's device, and returns a dict of tensors.
            training: The mode in which the networks run it.
        """
        return (self._learner or self.learner).steps.get(method, training)

    def capture_report(self) -> dict[str, str]:
        """For each step that has run: "native, ..." or "eager, because ..."."""
        acting = [self._acting, *self._evaluators.values()]
        steps = [step for each in acting if each for step in each.steps.values()]
        ran = [how for step in steps if (how := step.report()) != NOT_RUN]
        report = {"act": max(ran, key=lambda how: "eager" in how)} if ran else {}
        return report | self.learner.steps.report()

    # Saving and copying

    def recipe(self) -> dict[str, Any]:
        """What `rlkit.policy.recipe.rebuild` needs, as plain values."""
        return recipe.describe(self, type(self).__init__ is BasePolicy.__init__)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the policy alone, for `rlkit.load_policy`."""
        checkpoint.save(self, path, meta={"kind": "policy", "policy": self.recipe()})

    def _migrate(self, state: dict[str, Any], version: int) -> None:
        """Keep an older policy acting as it was trained."""
        if hasattr(type(self), "_save_state"):  # its own tree holds none of these attributes
            return
        recipe.check_built_as_saved(self, state)
        state["mask_key"] = VERSION_1
        state["_frozen"] = [] if state["training"] else list(frozen_parts(self))
        if not self.has_actor and state["action_bound_method"] == "clip":
            state["action_bound_method"] = scaling.CLIP_TO_ONE

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        return super()._apply(keeping_dtypes(fn) if self.has_actor else fn, recurse)

    def _after_load(self) -> None:
        super()._after_load()
        self._learner = None
        self._evaluators: dict[bool, ActingStep] = {}
        self._acting = None
        self._normalizers = None, []
        vars(self).pop("padder", None)
        if vars(self).get("action_codec") is not None:
            self.action_codec.look_for_masks(self.mask_key)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _CACHES}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._after_load()
