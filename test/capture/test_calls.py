"""An operation that has no rule runs in PyTorch, and the rest of its step stays native."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import rnn

from rlkit.capture import CapturedStep, require
from rlkit.capture.trace import schemas
from rlkit.errors import CaptureWarning

pytestmark = pytest.mark.filterwarnings("error::rlkit.errors.CaptureWarning")


def run(function, capture, calls=6):
    """The outputs and the state after each of several calls on new inputs, and the report."""
    owner, rng = nn.Module(), np.random.default_rng(0)
    owner.register_buffer("state", torch.linspace(1, 2, 12).reshape(3, 4))
    generator = torch.Generator().manual_seed(1)

    def outputs(inputs):
        results = function(inputs["x"], owner.state)
        results = results if isinstance(results, tuple) else (results,)
        return {str(number): value for number, value in enumerate(results)}

    step, seen = CapturedStep(outputs, owner, capture=capture, generator=generator), []
    for _ in range(calls):
        seen += step({"x": rng.normal(size=(3, 4)).astype(np.float32)}).values()
        seen += [owner.state.numpy().copy(), generator.get_state().numpy()]
    return seen, step.report()


def assert_equals_eager(function, tolerance=1e-5):
    got, report = run(function, True)
    for ours, theirs in zip(got, run(function, False)[0], strict=True):
        assert np.asarray(ours).dtype == np.asarray(theirs).dtype
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance)
    return report


def in_place_on_a_view(x, state):
    y = x * 2
    before = y + 1
    y.t()[1::2].erfinv_().nan_to_num_()
    return before, y, y + 1


def in_place_on_the_state(x, state):
    doubled, product = state * 2, state @ x.t()
    state[1:].add_(x[1:].abs()).i0_().clamp_(max=3)
    return doubled + 1, product.relu(), state @ x.t()


def in_place_on_a_constant(x, state):
    return x + torch.tensor([0.1, 0.2, 0.3, 0.4]).erfinv_()


def into_given_tensors(x, state):
    values, places = torch.empty(3), torch.empty(3, dtype=torch.int64)
    torch.median(x, 1, out=(values, places))
    torch.special.i0e(x[0], out=state[1])
    return values + 1, places + 1


def into_an_empty_tensor(x, state):
    first, second = torch.empty(0), torch.empty(0)
    torch.erfinv(x.tanh(), out=first)
    torch.add(first, 1, out=second)
    return second


def undeclared_statistics(x, state):
    mean, variance = state[0].double().half().float(), state[1]
    y = F.batch_norm(x.half(), mean, variance, training=True)
    return y.float(), mean + 1


def noise_before_and_after(x, state):
    before = torch.randn(3, 4)
    counts = torch.poisson(x.abs() * 20)
    return before, counts, torch.rand(2), torch.randperm(7), F.dropout(x, 0.5), torch.randn(20)


def noise_into_a_view_with_gaps(x, state):
    y = x.repeat(4, 4)
    y[:, ::2].normal_()
    return y


PARTLY_NATIVE = {
    "strided argument": lambda x, state: torch.erfinv((x.tanh() / 2).t()[1:, ::2]) + 1,
    "broadcast argument": lambda x, state: torch.special.i0(x[:1].expand(3, 4)) * x,
    "transposed result": lambda x, state: torch.linalg.inv(x @ x.t() + torch.eye(3)) @ x,
    "several results": lambda x, state: (*torch.cummax(x + 1, 1), *torch.kthvalue(x, 2)),
    "list of results": lambda x, state: tuple(torch.unbind_copy(x + state)),
    "empty argument": lambda x, state: torch.erfinv(x[:0]).sum() + x,
    "use that its rule lacks": lambda x, state: x.mul(8).round(decimals=1) + 1,
    "long scan": lambda x, state: x.repeat(4, 40).cumsum(1) / 9,
    "half": lambda x, state: ((x.half() * 2).float() + 1, x.half()),
    "complex": lambda x, state: (torch.fft.rfft(x).conj() * 2j).imag + 1,
    "bits": lambda x, state: (x * 2).view(torch.int32) // 2**20 + 1,
    **{
        each.__name__: each
        for each in (
            *(in_place_on_a_view, in_place_on_the_state, in_place_on_a_constant),
            *(into_given_tensors, into_an_empty_tensor, undeclared_statistics),
            *(noise_before_and_after, noise_into_a_view_with_gaps),
        )
    },
}


@pytest.mark.parametrize("name", PARTLY_NATIVE)
def test_partly_native_step_equals_eager(name):
    outside = torch.get_rng_state()
    assert assert_equals_eager(PARTLY_NATIVE[name]).startswith("partly native")
    assert torch.equal(torch.get_rng_state(), outside)


def test_report_names_each_operation_once():
    report = run(lambda x, state: x.tanh().erfinv().median() + x.i0().median(), True)[1]
    assert report.endswith("; PyTorch runs `erfinv`, `median`, `i0`")


def test_out_form_of_an_operation_with_a_rule_is_native():
    def function(x, state):
        torch.maximum(state, x, out=state)
        return torch.mm(x, state.t(), out=torch.empty(3, 3)), torch.cat([x, x], out=torch.empty(0))

    assert assert_equals_eager(function).startswith("native")


def test_bfloat16_is_rounded_as_pytorch_rounds_it():
    def function(x, state):
        y = torch.cat([x, x / 0, x * 0 / 0, x * 1e-40, torch.full_like(x, 1 + 2**-8)]).bfloat16()
        return y.float(), (y.t() * 0.3).float(), (y[:3] @ y[:3].t()).float()

    assert assert_equals_eager(function, 0).startswith("native")


def packed(x, state):
    sequences = rnn.pack_padded_sequence(x[..., None], (x[0] > 0).long() + 1, enforce_sorted=False)
    return sequences.data


SHAPED_BY_DATA = {
    "mask": lambda x, state: x[x > 0].sum(),
    "nonzero": lambda x, state: (x > 0).nonzero(),
    "unique": lambda x, state: x.round().unique(),
    "bincount": lambda x, state: (x.abs() * 3).long().flatten().bincount(),
    "repeats": lambda x, state: x[0].repeat_interleave((x[1] > 0).long() + 1),
    "split": lambda x, state: x.tensor_split((x[0, :1] > 0).long() + 1)[0],
    "packed": packed,
}


@pytest.mark.parametrize("name", SHAPED_BY_DATA)
def test_shape_that_depends_on_data_makes_the_step_eager(name):
    with pytest.warns(CaptureWarning, match="runs in eager PyTorch"):
        assert assert_equals_eager(SHAPED_BY_DATA[name]).startswith("eager")


def test_shape_that_changes_without_notice_is_an_error(monkeypatch):
    monkeypatch.setattr(schemas, "shaping_tensors", lambda *args: [])
    step = CapturedStep(lambda inputs: {"n": inputs["x"].nonzero().sum()}, nn.Module())
    for _ in range(5):
        assert step({"x": np.float32([0, 1, 1])})["n"] == 3
    with pytest.raises(RuntimeError, match="`nonzero` gave the shape"):
        step({"x": np.float32([0, 0, 1])})


def test_error_of_pytorch_or_a_refusal_stops_the_step_before_its_later_writes():
    owner = nn.Module()
    owner.register_buffer("counts", torch.zeros(3))

    def function(inputs):
        owner.counts[0] += 1
        torch.linalg.cholesky(inputs["x"])  # unused, but it can fail
        owner.counts[1] += 1
        require(inputs["x"].sum() < 9, lambda: KeyError("too large"))
        owner.counts[2:].add_(1).frac_().add_(inputs["x"][0, 0])
        return {}

    step, good = CapturedStep(function, owner), np.eye(2, dtype=np.float32)
    for _ in range(5):
        step({"x": good})
    with pytest.raises(torch.linalg.LinAlgError, match="not positive-definite"):
        step({"x": -good})
    assert owner.counts.tolist() == [6, 5, 1]
    with pytest.raises(KeyError, match="too large"):
        step({"x": good * 5})
    assert owner.counts.tolist() == [7, 6, 1]
    step({"x": good * 2})
    assert owner.counts.tolist() == [8, 7, 2] and step.report().startswith("partly native")
