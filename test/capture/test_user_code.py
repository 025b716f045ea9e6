"""What people write in losses and encoders gives eager's results, natively wherever it can."""

import warnings
from collections import deque

import numpy as np
import pytest
import torch
from torch import distributions as D
from torch import nn
from torch.nn import functional as F

from rlkit.capture import CapturedStep
from rlkit.errors import CaptureWarning

pytestmark = pytest.mark.filterwarnings("error::rlkit.errors.CaptureWarning")


class Owner(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.decay = 0.5, 1.0
        self.register_buffer("average", torch.ones(4))
        self.rng = np.random.default_rng(0)
        self.recent, self.logs = deque(maxlen=50), {"loss": []}
        self.terms, self.counts = {"a"}, np.zeros(2)


def run(function, capture, change=lambda owner, call: None):
    owner, rng = Owner(), np.random.default_rng(1)
    step = CapturedStep(
        lambda inputs: {"y": function(owner, inputs["x"])},
        owner,
        capture=capture,
        generator=torch.Generator().manual_seed(0),
    )
    results = []
    for call in range(8):
        change(owner, call)
        results.append(step({"x": rng.normal(size=(6, 4)).astype(np.float32)})["y"])
    return np.array(results), owner, step.report()


def _sum_from_a_constant(owner, x):
    total = torch.tensor(0.0)
    total += x.mean()
    return total


def _fill_in_a_constant(owner, x):
    scale = torch.tensor([1.0, 2.0, 3.0, 4.0])
    before = x * scale
    scale[1:3] *= x[0, :2]
    return before + scale


def _scale_a_local_float(owner, x):
    weight = owner.weight
    weight *= 2
    return x * weight


def _gradient_penalty(owner, x):
    shift = x.exp()
    (slope,) = torch.autograd.grad(x.requires_grad_().tanh().sum(), x)
    return slope + shift


@torch.inference_mode()
def _infer(owner, x):
    return F.linear(x.t().reshape(6, 4), x).double()


NATIVE = {
    "inference mode": _infer,
    "sum from a constant": _sum_from_a_constant,
    "fill in a constant": _fill_in_a_constant,
    "scale a local float": _scale_a_local_float,
    "gradient penalty": _gradient_penalty,
    "reshape an input in place": lambda owner, x: x.unsqueeze_(0).transpose_(1, 2) * 2,
    "floats in a list": lambda owner, x: x[:, :2] * torch.tensor([owner.weight, 1 - owner.weight]),
    "floats in new_tensor": lambda owner, x: x * x.new_tensor([[owner.weight]]),
    "floats in FloatTensor": lambda owner, x: x * torch.FloatTensor([owner.weight]),
    "float as a tensor": lambda owner, x: x * torch.tensor(owner.weight),
    "float in NumPy": lambda owner, x: x * np.sqrt(owner.weight),
    "attribute that comes later": lambda owner, x: x + getattr(owner, "bonus", 0),
    "member of a set": lambda owner, x: x + ("b" in owner.terms),
    "normal sample": lambda owner, x: D.Normal(x, x[0].exp()).sample(),
    "normal around a tensor": lambda owner, x: torch.normal(x, 0.3) + torch.normal(1.0, x.exp()),
    "normal of a size": lambda owner, x: x + torch.normal(1.0, 2.0, x.shape),
    "categorical sample": lambda owner, x: D.Categorical(logits=x).sample(),
    "gumbel softmax": lambda owner, x: F.gumbel_softmax(x, hard=True),
    "dropout at a float": lambda owner, x: F.dropout(x, owner.weight),
    "divergence": lambda owner, x: D.kl_divergence(D.Normal(x, 2.0), D.Normal(0.0, x.exp())),
    "categorical divergence": lambda owner, x: D.kl_divergence(
        D.Categorical(logits=x), D.Categorical(logits=-x)
    ),
    "squashed normal": lambda owner, x: D.TransformedDistribution(
        D.Normal(x, 1.0), D.TanhTransform()
    ).log_prob(x.sin() / 2),
    "bernoulli": lambda owner, x: D.Bernoulli(logits=x).entropy(),
}


def _change(owner, call):
    if call == 5:
        owner.weight, owner.bonus = 0.25, 3
        owner.terms.add("b")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", NATIVE)
def test_idiom_runs_natively_and_equals_eager(name):
    got, _, report = run(NATIVE[name], True, _change)
    np.testing.assert_allclose(got, run(NATIVE[name], False, _change)[0], 1e-4, 1e-5)
    assert report.startswith("native")


def _decay(owner, x):
    owner.decay *= 0.9999
    return x * owner.decay


def _assign_data(owner, x):
    owner.average.data = owner.average.mul_(0.9) + 0.1 * x.mean(0)
    return x - owner.average


def _sum_in_numpy_memory(owner, x):
    return torch.from_numpy(np.zeros(4, np.float32)).add_(x[0])


def _count_in_an_array(owner, x):
    owner.counts += 1
    return x * owner.counts[0]


EAGER = {
    "changes `decay`": _decay,
    "assigns to `data`": _assign_data,
    "NumPy array": _sum_in_numpy_memory,
    "changes `counts`": _count_in_an_array,
    "changes `rng`": lambda owner, x: -x if owner.rng.random() < 0.05 else x,
    "changes `recent`": lambda owner, x: owner.recent.append(x.mean()) or x,
    "changes `logs.loss`": lambda owner, x: owner.logs["loss"].append(x.mean()) or x,
    "reads a tensor's value": lambda owner, x: torch.tensor([x.max() > 3, x.min() < -3]),
}


@pytest.mark.parametrize("reason", EAGER)
def test_idiom_that_cannot_be_captured_says_why_and_happens_once_per_call(reason):
    def state(owner):
        logged = len(owner.recent), len(owner.logs["loss"]), owner.counts.tolist()
        return owner.decay, owner.average.tolist(), owner.rng.random(), logged

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", CaptureWarning)
        got, owner, report = run(EAGER[reason], True)
    want, reference, _ = run(EAGER[reason], False)
    np.testing.assert_array_equal(got, want)
    assert state(owner) == state(reference)
    assert reason in report and len(caught) == 1


def test_constant_that_is_a_view_may_move_to_shared_memory():
    table = torch.zeros(100_000).view(2, -1)
    step = CapturedStep(lambda inputs: {"y": inputs["x"] + table[1, -1]}, nn.Module())
    for _ in range(5):
        step({"x": np.float32(1)})
    table.share_memory_().fill_(2)
    assert step({"x": np.float32(1)})["y"] == 3


def test_sampling_from_probabilities_that_are_not_finite_is_an_error():
    step = CapturedStep(lambda inputs: {"y": inputs["p"].multinomial(1)}, nn.Module())
    for _ in range(5):
        assert step({"p": np.float32([0, 2, 0])})["y"] == [1]
    for bad in ([np.nan, 1, 0], [-1, 2, 0], [0, 0, 0], [np.inf, 1, 1]):
        with pytest.raises(RuntimeError, match="probabilit"):
            step({"p": np.float32(bad)})


@pytest.mark.parametrize("capture", [True, False])
def test_input_may_have_the_other_byte_order(capture):
    step = CapturedStep(lambda inputs: {"y": inputs["x"] + 1}, nn.Module(), capture=capture)
    swapped = np.array([1, 2], np.dtype(np.float32).newbyteorder())
    assert [step({"x": swapped})["y"].tolist() for _ in range(5)] == [[2, 3]] * 5
