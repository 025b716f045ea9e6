"""Hyperparameters: declared once, with a type, a default and a line of meaning."""

import dataclasses
import math
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any, ClassVar, Protocol, TypeVar, cast

import numpy as np
from gymnasium import spaces

from rlkit.checks import parse_flag, parse_sizes
from rlkit.errors import UnsupportedSpaceError
from rlkit.policy.saved_defaults import saved_settings
from rlkit.spaces import ActionCodec, ObservationCodec
from rlkit.spaces.action import is_countable
from rlkit.spaces.columns import walk
from rlkit.spelling import suggestion

T = TypeVar("T")
Space = spaces.Space | None

_EXPECTED = {
    float: "a number",
    int: "a whole number",
    bool: "True or False",
    str: "a name",
    tuple: "a tuple of positive whole numbers, such as (64, 64)",
    list: 'a list of names, such as ["position", "arm.force"]',
}


@dataclasses.dataclass(frozen=True)
class Hyperparameter:
    default: Any
    doc: str
    kind: type
    low: float = 0
    high: float = math.inf
    choices: tuple[str, ...] = ()
    optional: bool = False
    fixed: bool = False
    needs: str | None = None
    unless: str | None = None
    for_actions: str | None = None
    for_measured_observations: bool = False
    for_memory: tuple[str, ...] = ()
    or_module: bool = False
    formerly: Any = ...
    name: str = ""
    kept_as: str = ""

    @property
    def attribute(self) -> str:
        """Where a policy holds the value: under its name, unless that is the name of a part."""
        return self.kept_as or self.name

    @property
    def former(self) -> Any:
        """Its value in a checkpoint from before it was declared."""
        return self.default if self.formerly is ... else self.formerly

    def check(self, value: Any) -> Any:
        """`value` as this hyperparameter's own type, or an error that says what it must be."""
        is_plain = type(value) is self.kind is float and not self.choices
        if is_plain and self.low <= value <= self.high and abs(value) < math.inf:
            return value  # first, since schedules assign one every few steps
        if self.kind is object or (value is None and self.optional):
            return value
        if self.or_module and callable(value):
            return value
        if not _fits(value, self.kind):
            raise TypeError(self._complaint(_EXPECTED[self.kind], value))
        if self.kind is tuple:
            return tuple(int(item) for item in value)
        if self.kind is list:
            return tuple(str(item) for item in value)
        value = self.kind(value)
        if self.choices and value not in self.choices:
            raise ValueError(self._complaint(f"one of {', '.join(map(repr, self.choices))}", value))
        is_number = self.kind in (int, float)
        if is_number and not (self.low <= value <= self.high and abs(value) < math.inf):
            limits = f"between {self.low} and {self.high}"
            limits = limits if self.high < math.inf else f"finite and at least {self.low}"
            raise ValueError(self._complaint(limits, value))
        return value

    def parse(self, text: str) -> Any:
        """A value as typed on a command line."""
        word = text.strip().lower()
        if word == "none" and self.optional:
            return None
        try:
            if self.kind is tuple:
                value: Any = parse_sizes(word)
            elif self.kind is list:
                names = (name.strip(" '\"") for name in text.strip(" ()[]").split(","))
                value = [name for name in names if name and word != "none"]
            elif self.kind in (int, float):
                value = float(word)
            elif self.kind is bool:
                value = parse_flag(word)
            else:
                value = word if self.choices else text.strip()
            return self.check(value)
        except (TypeError, ValueError) as error:
            if str(error).startswith(f"{self.name} must") and isinstance(error, ValueError):
                raise
            raise ValueError(self._complaint(_EXPECTED[self.kind], text)) from None

    def why_unused(self, values: Mapping[str, Any]) -> str | None:
        """Why it has no effect, if so. `values` are the others, and both spaces or None."""
        actions, observations = values["action_space"], values["observation_space"]
        if self.needs and not values[self.needs]:
            return f"without {self.needs}. Set that, or leave it out"
        if self.unless and values[self.unless] is not None:
            return f"beside {self.unless}, which takes its place. Leave one of them out"
        if self.for_memory:
            memory = values["memory"] if isinstance(values["memory"], str) else "a module"
            if memory not in self.for_memory:
                return f"where memory is {memory}. Leave it out"
        if self.for_actions and isinstance(actions, spaces.Space):
            kind = getattr(spaces, self.for_actions)
            fits = any(isinstance(leaf, kind) for _, leaf in walk(actions))
            if observations is not None and is_countable(actions):
                codec = ActionCodec.for_policy(actions, observations, values["mask_key"])
                if kind is spaces.Box and codec.mask_size:
                    return "where a mask makes the Box's integers choices. Leave it out"
                fits |= codec.leaves[0].label == self.for_actions
            if not fits:
                return f"without a {self.for_actions} action. Leave it out"
        if self.for_measured_observations:
            in_state = values.get("central_critic") and _may_have_units(values.get("state_space"))
            if not (in_state or _may_have_units(observations, values.get("min_cnn_side", 0))):
                return "without a Box observation that is no pixels, bits or mask. Leave it out"
        return None

    def check_effect(self, value: object, values: Mapping[str, Any]) -> None:
        # Turning off what is unused asks for nothing.
        asks = value is True or (value != self.default and value is not False)
        if asks and (why := self.why_unused(values)):
            raise ValueError(f"{self.name} has no effect {why}.")

    def gives_way_in(self, cls: type) -> bool:
        """Whether a class that inherits it has an attribute of its own by the same name."""
        return False

    def _complaint(self, expected: str, value: object) -> str:
        others = " or a module" * self.or_module + " or None" * self.optional
        return f"{self.name} must be {expected}{others}, not {value!r}."


class Declares(Protocol):
    hyperparameters: ClassVar[dict[str, Hyperparameter]]


def _may_have_units(space: object, min_cnn_side: int = 0) -> bool:
    try:
        leaves = ObservationCodec(space).leaves if isinstance(space, spaces.Space) else []
    except UnsupportedSpaceError:  # for whatever reads the observations to report
        return True
    return not leaves or any(leaf.unless_smaller(min_cnn_side).has_units for leaf in leaves)


def _fits(value: object, kind: type) -> bool:
    if kind is tuple:
        return isinstance(value, tuple | list) and all(_fits(n, int) and n > 0 for n in value)
    if kind is list:  # a Tuple space's keys are positions
        return isinstance(value, tuple | list) and all(type(n) in (str, int) for n in value)
    if isinstance(value, bool | np.bool_):
        return kind is bool
    if kind is int:
        return isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
    return isinstance(value, Real if kind is float else kind)


def hyperparameter(default: T, doc: str, *, kind: type | None = None, **options: Any) -> T:
    """Declare a hyperparameter in the body of a policy class.

    Args:
        default: Its value unless the constructor is given another. None makes it optional.
        doc: One line of meaning, which `--help` shows.
        kind: float, int, bool, str, tuple (of sizes), list (of names) or object (code); by default
            the default's.
        **options: `low` (by default 0), `high`, `choices`; `optional` allows None; `fixed` forbids
            assigning it later. It has no effect without the hyperparameter that `needs` names,
            beside the one that `unless` names, or if no action is a `for_actions`, such as "Box";
            setting it is then an error. `formerly` is its value in checkpoints from before it
            was declared, if that is not the default. `for_memory` names the kinds of memory that
            it acts on, and `or_module` also allows a module, or a function that makes one.

    Returns:
        The declaration. On an instance, the attribute is the value.
    """
    kind = kind or (object if default is None else type(default))
    options = {"optional": default is None, "fixed": kind is object, **options}
    return cast(T, Hyperparameter(default, doc, kind if kind in _EXPECTED else object, **options))


def declared_in(cls: type) -> dict[str, Hyperparameter]:
    """Those of a class and its bases. A plain value in a subclass changes the default."""
    found: dict[str, Hyperparameter] = {}
    for base in reversed(cls.__mro__):
        own, excluded = vars(base), vars(base).get("excludes", ())
        included = [item for group in own.get("includes", ()) for item in group.items()]
        if unknown := {*excluded} - {name for name, _ in included}:
            raise TypeError(f"{base.__name__} excludes {min(unknown)!r}, but does not include it.")
        for name, value in [*(item for item in included if item[0] not in excluded), *own.items()]:
            if isinstance(value, Hyperparameter):
                name = value.name if name == value.kept_as else name
                found[name] = dataclasses.replace(value, name=name)
            elif name in found:
                found[name] = dataclasses.replace(found[name], default=found[name].check(value))
    return {name: each for name, each in found.items() if not each.gives_way_in(cls)}


def resolve(cls: type[Declares], given: dict[str, Any], **of_env: Space) -> dict[str, Any]:
    """The value of every hyperparameter of `cls`, for an `action_space` and `observation_space`."""
    declared = cls.hyperparameters
    for name in given:
        if name not in declared:
            hint = suggestion(name, [*declared, "seed", "device", "capture"])
            raise TypeError(f"{cls.__name__} has no hyperparameter {name!r}.{hint}")
    saved = saved_settings(cls)
    defaults = {
        name: each.default
        if saved is None or each.kind is object or isinstance(each.default, type)  # code is unsaved
        else saved.get(each.attribute, each.former)
        for name, each in declared.items()
    }
    values = {name: each.check(given.get(name, defaults[name])) for name, each in declared.items()}
    for name, each in declared.items():
        is_asked_for = saved is None and name in given
        if is_asked_for or each.kind is object or values[name] != defaults[name]:
            each.check_effect(values[name], values | of_env)
    return values


def without_effect(
    cls: type[Declares],
    given: Mapping[str, Any],
    action_space: Space = None,
    observation_space: Space = None,
) -> list[str]:
    """The hyperparameters among `given` that a preset, which cannot know, must leave out."""
    declared = cls.hyperparameters
    values = {name: given.get(name, each.default) for name, each in declared.items()}
    values.update(action_space=action_space, observation_space=observation_space)
    return [name for name in given if name in declared and declared[name].why_unused(values)]
