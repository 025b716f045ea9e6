"""Makes `load_state_dict` refuse weights that would compute something else here.

An activation, or the bounds of the actions, changes a network's function but none of its tensors.
So a state dict gains an entry for each such setting, which holds it in its key. Unlike a value or
metadata, that survives whatever is done to a dict of tensors: filtering, averaging, safetensors.
"""

import re
import zlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

MARK = "setting:"
# Idle layers change no value in evaluation. A plain one's function follows from its tensors.
_IDLE = re.compile(r"Identity|Flatten|.*Dropout.*")
_PLAIN_LAYERS = re.compile(r"Linear|Sequential|Module.*|Parameter.*")
_FOR_TRAINING = re.compile(r"(, )?(inplace|momentum)=[\w.]+")


class KeepsSettings(nn.Module):
    """Its state dict names its settings and those of its parts. One that names none still loads.

    Settings are the kinds and options of PyTorch's layers, and the attributes that a class names
    in `_setting_names`.
    """

    _names_parts = True
    """Whether it also names those of the parts that are not of this class."""

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, *args: Any) -> None:
        super()._save_to_state_dict(destination, prefix, *args)
        keys = [f"{prefix}{MARK}{name}={value}" for name, value in _settings(self)]
        if isinstance(self, nn.Sequential) and not prefix and hasattr(destination, "_metadata"):
            # On its own it must fit a plain Sequential, which would refuse the keys.
            destination._metadata[""][MARK] = keys
        else:
            destination.update({key: torch.zeros((), dtype=torch.float32) for key in keys})

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *args: Any
    ) -> None:
        _check_settings(self, dict.fromkeys(metadata.get(MARK, ())), "")
        _check_settings(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, metadata, *args)


def _check_settings(root: nn.Module, state_dict: dict[str, Any], prefix: str) -> None:
    """Take the settings out of `state_dict`. If one differs, raise before any weight changes."""
    keys = [key for key in state_dict if key.startswith(prefix) and MARK in key]
    if not keys:
        return
    ours = {
        _place(f"{prefix}{path}{'.' * bool(path)}{name}"): value
        for path, module in root.named_modules(remove_duplicate=False)
        if isinstance(module, KeepsSettings)
        for name, value in _settings(module)
    }
    for key in keys:
        name, _, saved = key.partition("=")
        name = _place(name)
        if ours.get(name, saved) != saved:
            raise RuntimeError(
                f"These weights were made with {name} = {saved}, but here it is "
                f"{ours[name]}, so they would compute something else. Nothing was loaded into this "
                f"{type(root).__name__}. Build it with the settings and spaces of their source; "
                f"or, to take them anyway, load a dict without the keys that have {MARK!r} in them."
            )
        del state_dict[key]


def _place(name: str) -> str:
    """A setting's dotted path, whichever module has written it."""
    return name.replace(MARK, "").replace("/", ".")


def _settings(module: nn.Module, path: str = "") -> Iterator[tuple[str, str]]:
    """Names and values, down to the parts that keep their own. Neither has a dot."""
    for name in getattr(type(module), "_setting_names", ()):
        if hasattr(module, name) and not getattr(getattr(module, name), "is_meta", False):
            yield path + name, _text(getattr(module, name))
    if not getattr(module, "_names_parts", True):
        return
    kind = type(module).__name__
    if _IDLE.fullmatch(kind):
        yield f"{path}layer", "none"
    elif type(module).__module__.startswith("torch.nn.") and not _PLAIN_LAYERS.fullmatch(kind):
        options = _FOR_TRAINING.sub("", module.extra_repr())
        yield f"{path}layer", _text(f"{kind}({options})")
    if isinstance(module, nn.Sequential):  # one more layer at its end would shift no tensor's name
        layers = [layer for layer in module if not _IDLE.fullmatch(type(layer).__name__)]
        yield f"{path}ends_with_weights", _text(bool(layers and list(layers[-1].parameters())))
    for name, child in module._modules.items():
        if child is not None and not isinstance(child, KeepsSettings):
            yield from _settings(child, f"{path}{name}/")


def _text(value: object) -> str:
    if isinstance(value, Tensor):
        # Rounded, as the same bound may have been declared in float32 or in float64.
        numbers = value.flatten().tolist()
        value = " ".join(f"{n + 0:.5g}" if value.is_floating_point() else str(n) for n in numbers)
    text = str(value).replace(".", ",")
    return text if len(text) <= 80 else f"{text[:60]} #{zlib.crc32(text.encode()):08x}"
