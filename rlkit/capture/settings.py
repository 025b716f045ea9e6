"""PyTorch's global settings: those that a trace depends on, and changes for one block only."""

import operator
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from rlkit.capture.trace.places import Field, Place

TORCH_STATE = threading.RLock()
"""Held while a step borrows the global generator or patches classes, as tracing does."""

_RESULT = property(operator.call)  # so that a function's result is a field of it


def torch_settings() -> list[Place]:
    """Those that change a step's results by more than rounding, unless the step sets them."""
    return [
        Field(torch.get_default_dtype, _RESULT, "torch.get_default_dtype()"),
        Field(torch._C._is_any_autocast_enabled, _RESULT, "torch.autocast"),
    ]


@contextmanager
def torch_threads(count: int | None) -> Iterator[None]:
    """Use this many threads, and then as many as before. None changes nothing."""
    before = torch.get_num_threads()
    if count in (None, before):
        yield
        return
    torch.set_num_threads(count or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def drawing_from(generator: torch.Generator | None) -> Iterator[None]:
    """Let `generator` stand in for PyTorch's global one."""
    if generator is None:
        yield
        return
    outer = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(outer)


@contextmanager
def in_mode(root: nn.Module, training: bool | None) -> Iterator[None]:
    """Put a module tree in training or evaluation mode. None changes nothing."""
    modes = [] if training is None else [(module, module.training) for module in root.modules()]
    if any(mode != training for _, mode in modes):
        set_mode(root, bool(training))
    try:
        yield
    finally:
        # Parents come first, so each child's own mode has the last word.
        for module, mode in modes:
            if module.training != mode:
                _set_own_mode(module, mode)


def set_mode(module: nn.Module, training: bool) -> None:
    """`module.train(training)`, at less cost."""
    if _set_own_mode(module, training):
        for child in module.children():
            set_mode(child, training)


def _set_own_mode(module: nn.Module, training: bool) -> bool:
    """Says whether the children are still to do. `Module.train` and `__setattr__` are slow."""
    attributes = vars(module)
    # A scripted module keeps its mode elsewhere.
    if "training" in attributes and getattr(module.train, "__func__", None) is nn.Module.train:
        attributes["training"] = training
        return True
    module.train(training)
    return False
