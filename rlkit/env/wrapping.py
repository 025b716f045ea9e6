"""The keyword `wrappers`: what goes around each env, as code or by name.

An entry is a function of an env, a name, or a dict with either under "wrapper" beside its
keywords. A name is "module:Name", or that of one of Gymnasium's wrappers alone.
"""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from rlkit.env.foreign import is_vector_env
from rlkit.env.layers import wrapper_chain
from rlkit.env.tensor_ids import as_single
from rlkit.naming import import_module
from rlkit.redaction import hide
from rlkit.spelling import suggestion

Wrapper = Callable[..., Any] | str | Mapping[str, Any]
Wrappers = Wrapper | Sequence[Wrapper] | None

KEYWORDS = ("wrappers", "eval_wrappers")
_GYMNASIUM = "gymnasium.wrappers"
# Those that a file may name: they take no code, write no file and open no window.
_HARMLESS = (
    *("AddRenderObservation", "AddWhiteNoise", "AtariPreprocessing", "ClipAction", "ClipReward"),
    *("DelayObservation", "DiscretizeAction", "DiscretizeObservation", "DtypeObservation"),
    *("FilterObservation", "FlattenObservation", "FrameStackObservation", "GrayscaleObservation"),
    *("MaxAndSkipObservation", "NormalizeObservation", "NormalizeReward", "ObstructView"),
    *("OrderEnforcing", "PassiveEnvChecker", "RecordEpisodeStatistics", "RenderCollection"),
    *("RepeatAction", "RescaleAction", "RescaleObservation", "ReshapeObservation"),
    *("ResizeObservation", "StickyAction", "TimeAwareObservation", "TimeLimit"),
)


def entries(wrappers: Wrappers) -> list[tuple[Any, dict[str, Any]]]:
    """Each wrapper, as code or a name, with its keywords. Nothing is imported."""
    if wrappers is None:
        return []
    found = []
    for entry in wrappers if isinstance(wrappers, list | tuple) else [wrappers]:
        keywords = dict(entry) if isinstance(entry, Mapping) else {"wrapper": entry}
        wrapper = keywords.pop("wrapper", None)
        if not (isinstance(wrapper, str) or callable(wrapper)):
            raise TypeError(
                'Each of wrappers must be a function of an env, a name such as "module:Name", or '
                f'a dict such as {{"wrapper": "TimeLimit", "max_episode_steps": 50}}, not '
                f"{hide(entry)!r:.200}."
            )
        found.append((wrapper, keywords))
    return found


def modules_named(wrappers: Wrappers) -> list[str]:
    """The modules from which these would run code that no file may choose by itself."""
    names = [each for each, _ in entries(wrappers) if isinstance(each, str)]
    return [_split(name)[0] for name in names if not _is_harmless(name)]


def as_data(wrappers: Wrappers) -> list[dict[str, Any]] | None:
    """Dicts with Gymnasium's own names under "wrapper", or None if any is other code."""
    described = []
    for wrapper, keywords in entries(wrappers):
        name = wrapper if isinstance(wrapper, str) else getattr(wrapper, "__name__", "")
        if not _is_harmless(name) or wrapper not in (name, getattr(gymnasium.wrappers, name, None)):
            return None
        described.append({"wrapper": _split(name)[1], **keywords})
    return described


def resolve(wrappers: Wrappers) -> list[functools.partial[Any]]:
    """A function of an env for each. Only for names that the user gave: they are imported."""
    functions = []
    for wrapper, keywords in entries(wrappers):
        code = _look_up(wrapper) if isinstance(wrapper, str) else wrapper
        if str(getattr(code, "__module__", "")).startswith(_GYMNASIUM):
            keywords = {name: _for_gymnasium(name, value) for name, value in keywords.items()}
        functions.append(functools.partial(code, **keywords))
    return functions


def make_wrapped(
    make: Callable[..., Any], wrappers: Sequence[functools.partial[Any]], /, **env_kwargs: object
) -> Any:
    """One env inside all that `resolve` gave, with the first innermost."""
    env = as_single(make(**env_kwargs))
    if is_vector_env(env):
        env.close()
        raise refusal("what this function makes")
    for wrapper in wrappers:
        name = getattr(wrapper.func, "__name__", type(wrapper.func).__name__)
        try:
            outer = wrapper(env)
            if not hasattr(outer, "step"):
                raise TypeError(f"A wrapper must return an env, not {outer!r:.100}.")
            if is_vector_env(outer):
                raise TypeError(
                    "wrappers go around single envs, but this one makes a vector env. Put it "
                    "around what make_envs returns."
                )
        except Exception as error:
            error.add_note(f"This is about {name}, in wrappers.")
            env.close()
            raise
        _warn_if_cut_sooner(outer)
        env = outer
    return env


def _warn_if_cut_sooner(env: object) -> None:
    """A TimeLimit cannot lengthen the episodes that one within it cuts."""
    layers = wrapper_chain(env)
    limits = [x._max_episode_steps for x in layers if type(x) is gymnasium.wrappers.TimeLimit]
    if type(env) is gymnasium.wrappers.TimeLimit and limits[0] > min(limits):
        warnings.warn(
            f"The TimeLimit of {limits[0]} in wrappers has no effect: the env's own ends episodes "
            f"after {min(limits)} steps. Pass env_kwargs={{'max_episode_steps': {limits[0]}}}.",
            stacklevel=2,
        )


def refusal(what: str) -> ValueError:
    return ValueError(
        f"wrappers go around single envs, but {what} is vectorised by itself. Use an id of "
        "Gymnasium's, or give a function that returns the vector env inside vector wrappers."
    )


def _split(name: str) -> tuple[str, str]:
    module, _, attribute = name.rpartition(":")
    return module or _GYMNASIUM, attribute


def _is_harmless(name: str) -> bool:
    module, attribute = _split(name)
    return module == _GYMNASIUM and attribute in _HARMLESS


def _look_up(name: str) -> Any:
    module_name, attribute = _split(name)
    module = gymnasium.wrappers if module_name == _GYMNASIUM else import_module(module_name)
    if not callable(code := getattr(module, attribute, None)):
        hint = suggestion(attribute, dir(module)) or ' Name your own as "module:Name".'
        raise ValueError(f"{module_name} has no wrapper {attribute!r}.{hint}")
    return code


def _for_gymnasium(name: str, value: object) -> object:
    """JSON and TOML have only lists, where Gymnasium insists on arrays and tuples."""
    if not isinstance(value, list):
        return value
    return np.array(value, np.float32) if name.startswith(("min_", "max_")) else tuple(value)
