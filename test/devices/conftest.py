"""Each fixture runs a test on a stand-in and, where there is one, on a GPU."""

import re
from contextlib import contextmanager

import pytest
import torch

from rlkit.capture import arguments, backend
from rlkit.capture.devices import HAVE_FLOAT64
from rlkit.capture.trace import purity
from test.devices import stand_in

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
DEVICES = ["stand_in", pytest.param("cuda", marks=needs_gpu)]


@contextmanager
def standing_in(monkeypatch, has_float64):
    operations = stand_in.Operations(has_float64)
    monkeypatch.setattr(torch, "get_device_module", lambda device: operations)
    monkeypatch.setattr(torch, "from_dlpack", stand_in.from_dlpack)
    with operations, stand_in.Constructors():
        yield "meta"


@pytest.fixture(params=DEVICES)
def device(request, monkeypatch):
    """The stand-in is like Apple's GPU: steps run eagerly, and there is no float64."""
    if request.param == "cuda":
        yield "cuda"
        return
    with standing_in(monkeypatch, has_float64=False) as name:
        yield name


@pytest.fixture(params=DEVICES)
def graph_device(request, monkeypatch):
    """The stand-in is like CUDA: steps are recorded as graphs."""
    if request.param == "cuda":
        yield "cuda"
        return
    request.addfinalizer(lambda: HAVE_FLOAT64.remove("meta"))
    HAVE_FLOAT64.add("meta")
    monkeypatch.setitem(backend.BACKENDS, "meta", backend.CudaBackend)
    monkeypatch.setattr(backend, "CudaGraphs", stand_in.Graphs)
    monkeypatch.setattr(arguments, "Tensor", stand_in.OnDevice)  # a GPU's are no subclass
    # Its code is the device's, and no part of a step.
    libraries = re.compile(f"{re.escape(stand_in.__name__)}$|{purity._LIBRARIES.pattern}")
    monkeypatch.setattr(purity, "_LIBRARIES", libraries)
    with standing_in(monkeypatch, has_float64=True) as name:
        yield name
