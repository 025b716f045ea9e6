"""A policy as a PyTorch module: its hyperparameters, device, modes, steps and state dict."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Self

import torch
from gymnasium import spaces
from torch import Generator

from rlkit.capture import CapturedStep, across
from rlkit.capture.exchanges import counting_reductions
from rlkit.capture.settings import set_mode
from rlkit.data.batch.core import AlignedBatch, Batch, wrap
from rlkit.data.transforms import InputTransforms
from rlkit.nn.derived import Derived
from rlkit.nn.frozen import frozen_parts, still_frozen
from rlkit.nn.settings import KeepsSettings
from rlkit.policy.global_generators import has_users_code, seeding_constructor
from rlkit.policy.hyperparameters import Hyperparameter, declared_in, resolve
from rlkit.policy.placement import available, in_float32
from rlkit.spaces import tree_map


class PolicyModule(KeepsSettings):
    """What `BasePolicy` is before it acts or learns: a module that knows how it was built.

    Its hyperparameters are checked attributes. Its frozen parts, optimisers and targets stay right
    through `train`, `load_state_dict` and checkpoints.
    """

    hyperparameters: ClassVar[dict[str, Hyperparameter]] = {}
    includes: ClassVar[tuple[dict[str, Any], ...]] = ()
    """The groups of hyperparameters that it takes from `rlkit.policy.shared`."""
    excludes: ClassVar[tuple[str, ...]] = ()
    """Names in its own `includes` that it has no use for, and so refuses."""
    _unsaved: ClassVar[tuple[str, ...]] = ("_arguments", "input_transforms")  # in the recipe
    _is_users: ClassVar[bool] = False
    _names_parts = False  # a user's networks keep the keys that they have elsewhere

    action_space: spaces.Space
    observation_space: Any
    _look_frozen: Sequence[str] = ()
    """The parts with fixed weights that only the policy's `eval` has put in evaluation mode."""
    input_transforms: InputTransforms
    """What wrappers and the collector did to its inputs in training."""

    if TYPE_CHECKING:
        # Hyperparameters and submodules are attributes whose types only the subclass knows.
        def __getattr__(self, name: str) -> Any: ...

        double: Any

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.hyperparameters = declared_in(cls)
        for name, declared in cls.hyperparameters.items():
            if declared.kept_as:
                if name in vars(cls):  # as a class attribute, it would hide the part of that name
                    delattr(cls, name)
                    setattr(cls, declared.kept_as, declared)
            # One from `includes` hides a method of its name, such as `double`, as any other does.
            elif callable(getattr(cls, name, None)):
                setattr(cls, name, declared)
        cls._is_users = has_users_code(cls)
        if cls._is_users and "__init__" in vars(cls):
            cls.__init__ = seeding_constructor(cls.__init__)  # type: ignore[method-assign]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        policy = super().__new__(cls)
        vars(policy)["_arguments"] = _by_keyword(cls, args, kwargs)
        vars(policy)["input_transforms"] = InputTransforms()
        return policy

    def __init__(
        self, actions: spaces.Space, observations: spaces.Space | None, given: dict[str, Any]
    ) -> None:
        super().__init__()
        values = resolve(type(self), given, action_space=actions, observation_space=observations)
        vars(self).update({self.hyperparameters[name].attribute: v for name, v in values.items()})
        for name, value in given.items():
            if isinstance(value, type) and self._arguments.get(name) is value:
                self._arguments[name] = values[name]  # a class that has a name needs no slot
        self.action_space, self.observation_space = actions, observations
        self._frozen: list[str] = []
        """While it is in evaluation mode, the parts that `train` must leave there."""

    def __setattr__(self, name: str, value: Any) -> None:
        declared = self.hyperparameters.get(name)
        if declared is not None and (not declared.kept_as or isinstance(value, str | type)):
            if declared.fixed:
                raise AttributeError(f"{name} is fixed once a policy is built. Make a new policy.")
            value = declared.check(value)
            declared.check_effect(value, vars(self))
            vars(self)[name] = value
        elif name == "device":
            self.to(device := available(value))
            # As a new attribute, it would make earlier checkpoints seem incomplete.
            if "requested_device" in vars(self) or next(self.parameters(), None) is None:
                self.requested_device = device
        else:
            super().__setattr__(name, value)

    @property
    def device(self) -> torch.device:
        parameter = next(self.parameters(), None)
        return self.requested_device if parameter is None else parameter.device

    def train(self, mode: bool = True) -> Self:
        """As for any module, but parts that are frozen and in evaluation mode stay in it."""
        frozen = [name for name in frozen_parts(self) if name not in self._look_frozen]
        frozen += [name for name in still_frozen(self, self._frozen) if name not in frozen]
        vars(self).update(training=mode, _frozen=[] if mode else frozen)
        for child in self.children():
            set_mode(child, mode)
        for name in frozen if mode else ():
            self.get_submodule(name).eval()
        if mode:
            vars(self).pop("_look_frozen", None)
        else:
            vars(self)["_look_frozen"] = sorted({*frozen_parts(self)} - {*frozen})
        return self

    def settings(self) -> dict[str, Any]:
        """The present value of each hyperparameter."""
        return {name: vars(self)[each.attribute] for name, each in self.hyperparameters.items()}

    def refresh(self) -> None:
        """Fit optimisers and targets to networks that have been replaced."""
        for child in self.children():
            if isinstance(child, Derived):
                child.refresh()

    def new_step(
        self, method: Callable[..., Any], name: str, noise: Generator | None, training: bool | None
    ) -> CapturedStep:
        if self._is_users and across.count() > 1:
            method = partial(_with_mean_metrics, method)

        def step(inputs: dict[str, Any]) -> dict[str, Any]:
            tensors = tree_map(lambda x: x.float() if x.dtype == torch.float64 else x, inputs)
            batch = wrap(tensors, AlignedBatch if "restart" in tensors else Batch)
            with in_float32():
                return method(batch) or {}

        return CapturedStep(
            step,
            self,
            name=f"{type(self).__name__}.{name}",
            capture=self.capture,
            generator=noise,
            threads=vars(self).get("threads"),
            training=training,
            prepare=self.refresh if training else None,
        )

    def _before_walk(self) -> None:
        self.refresh()

    def _save_to_state_dict(self, *args: Any) -> None:
        self.refresh()
        super()._save_to_state_dict(*args)

    def _load_from_state_dict(self, *args: Any) -> None:
        self.refresh()
        super()._load_from_state_dict(*args)

    def _after_load(self) -> None:
        for declared in self.hyperparameters.values():
            vars(self).setdefault(
                declared.attribute, declared.former
            )  # it may be newer than the file


def _with_mean_metrics(method: Callable[[Batch], Any], batch: Batch) -> Any:
    """A gradient step's numbers are the same for all learners, so that `learn` may go by them."""
    with counting_reductions() as counter:
        outputs = method(batch)
    if not (counter.reductions and isinstance(outputs, dict)):
        return outputs
    tensors = {name: x for name, x in outputs.items() if isinstance(x, torch.Tensor)}
    numbers = {
        n: x.detach().float() for n, x in tensors.items() if not x.ndim and x.is_floating_point()
    }
    means = across.mean(torch.stack([*numbers.values()])).unbind() if numbers else ()
    return outputs | dict(zip(numbers, means, strict=True))


def _by_keyword(cls: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A constructor call, all by keyword."""
    names: list[str] = []
    for base in cls.__mro__ if args else ():
        if "__init__" in vars(base):
            own = list(inspect.signature(vars(base)["__init__"]).parameters.values())[1:]
            names += [p.name for p in own if p.kind is p.POSITIONAL_OR_KEYWORD]
            if not any(p.kind is p.VAR_POSITIONAL for p in own):  # else it hands them on
                break
    return {**dict(zip(names, args, strict=False)), **kwargs}
