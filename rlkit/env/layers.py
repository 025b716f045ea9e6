"""The layers of an env: its wrappers, adapters and the env within them."""

from contextlib import ExitStack
from typing import Any


def wrapper_chain(env: object) -> list[Any]:
    """Gymnasium's or PettingZoo's wrappers from the outside in, then `env.unwrapped`."""
    layers, core = [], getattr(env, "unwrapped", env)
    while env is not core and hasattr(env, "env"):
        layers.append(env)
        env = env.env
    return [*layers, core]


def layers_of(env: object) -> list[Any]:
    """The wrappers and adapters of any library, and also envs that are built on other envs."""
    layers = [env]
    while (inner := inner_of(layers[-1])) is not None and all(inner is not x for x in layers):
        layers.append(inner)
    return layers


def inner_of(layer: object) -> Any:
    """The next layer in, or None."""
    fields = getattr(layer, "__dict__", {})  # Lookups may be forwarded past the next layer.
    for inner in map(fields.get, ("columnar", "venv", "env")):
        if hasattr(type(inner), "step") or "step" in getattr(inner, "__dict__", ()):
            return inner
    return None


def override(layer: object, name: str, value: object, undo: ExitStack) -> None:
    """Gives a layer this attribute, or this method, until `undo` is closed."""
    fields = vars(layer)
    if name in fields:
        undo.callback(fields.__setitem__, name, fields[name])
    else:
        undo.callback(fields.pop, name)
    fields[name] = value
