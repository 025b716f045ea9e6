"""A matrix product computes only the columns that are read."""

import numpy as np
import pytest
import torch
from torch import nn

from rlkit.capture import CapturedStep, backend
from rlkit.capture.ir.graph import Product

pytestmark = pytest.mark.filterwarnings("error::rlkit.errors.CaptureWarning")

WIDTH = 150
READERS = {
    "the middle": (lambda y: y[:, 70:75].tanh(), 5),
    "two stretches": (lambda y: y[:, 3:20].sum(1) + y[1:2, 40:60].sum(), 57),
    "every other one": (lambda y: y[::2, 100::2] * 2, 49),
    "one": (lambda y: y[:, -1] + 1, 1),
    "by another product": (lambda y: y[:, 10:50].T @ y[:, 20:30], 40),
    "nearly all": (lambda y: y[:, 10:] + 1, WIDTH),
    "across rows": (lambda y: y.reshape(-1)[140:160] + 1, WIDTH),
    "by index": (lambda y: y[:, :5].sum() + y.gather(1, y.argmax(1, keepdim=True)), WIDTH),
}


@pytest.mark.parametrize("name", READERS)
def test_only_columns_that_are_read_are_computed(name, monkeypatch):
    read, columns = READERS[name]
    torch.manual_seed(0)
    layer, x = nn.Linear(24, WIDTH), np.random.default_rng(0).standard_normal((9, 24), np.float32)
    seen, narrow = [], backend.narrow_products
    monkeypatch.setattr(backend, "narrow_products", lambda s: seen.extend(narrow(s)) or list(seen))

    @torch.no_grad()
    def step(batch):
        return {"y": read(layer(batch["x"]))}

    captured = CapturedStep(step, layer)
    for _ in range(3):
        result = captured({"x": x})["y"]
    np.testing.assert_allclose(result, step({"x": torch.tensor(x)})["y"], rtol=1e-4, atol=1e-5)
    assert next(s for s in seen if isinstance(s, Product)).target.shape == (9, columns)
