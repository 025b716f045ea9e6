"""Every rule against eager PyTorch, over strides, broadcasting, dtypes, NaN and infinity."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from rlkit.capture import CapturedStep
from rlkit.capture.arrays import to_numpy
from rlkit.capture.backend import backend_of
from rlkit.capture.lower.pointwise import ARITHMETIC, PREDICATES
from rlkit.capture.lower.rules import RULES
from rlkit.capture.program import Program
from rlkit.capture.trace.dry_run import DryRun

pytestmark = pytest.mark.filterwarnings("error::rlkit.errors.CaptureWarning")

SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, 2.5, math.nan, math.inf, -math.inf, 1e-40, 30.0, -120.0]
BOTH = (True, False)
LAYOUTS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    "gapped": lambda x: x.repeat(*[1] * (x.ndim - 1), 3)[..., 1::3],
    "broadcast": lambda x: x[:1].expand(x.shape),
}
examples = settings(max_examples=4, derandomize=True, deadline=None, database=None)
shapes = st.lists(st.sampled_from([1, 2, 3, 8, 13, 40]), min_size=1, max_size=3).map(tuple)
layouts = st.sampled_from(sorted(LAYOUTS))
floats = st.sampled_from([np.float32, np.float64])
integers = st.sampled_from([np.int64, np.int32, np.int8, np.uint8])
seeds = st.integers(0, 1000)


def values(rng, shape, dtype=np.float32, special=True):
    if not np.issubdtype(dtype, np.floating):
        return rng.integers(-5, 9, shape).astype(dtype)
    array = rng.normal(0, 2, shape)
    if special:
        array = np.where(rng.random(shape) < 0.2, rng.choice(SPECIAL, shape), array)
    return array.astype(dtype)


def compare(
    function,
    arrays,
    layout="contiguous",
    grad=False,
    owner=None,
    tolerance=2e-5,
    watched=True,
    runs="native",
):
    """Run natively with no self-check in the way, then eagerly. If `watched`, it must be pure."""

    def step(tensors):
        if grad:
            tensors = [t.detach().requires_grad_(t.is_floating_point()) for t in tensors]
        result = function(*(LAYOUTS[layout](t) if t.ndim else t for t in tensors))
        results = list(result) if isinstance(result, tuple | list) else [result]
        if grad:
            weights = torch.arange(results[0].numel()).reshape(results[0].shape) % 3 + 1
            sources = [t for t in tensors if t.requires_grad] + list(owner.parameters())
            found = torch.autograd.grad((results[0] * weights).sum(), sources, allow_unused=True)
            results += [g for g in found if g is not None]
        return {str(n): value for n, value in enumerate(results)}

    owner = owner or nn.Module()
    dry_run = DryRun(step, step, arrays) if watched else DryRun(len, len, [])
    dry_run.undo()
    program = Program(step, owner, arrays, dry_run, backend_of(owner))
    assert program.declined is None
    assert program.description.startswith(runs), program.description
    saved = {name: value.clone() for name, value in owner.state_dict().items()}
    got = program.run(arrays) | to_numpy(owner.state_dict())
    owner.load_state_dict(saved)
    want = to_numpy(step([torch.tensor(a) for a in arrays])) | to_numpy(owner.state_dict())
    for key in want:
        assert np.asarray(got[key]).dtype == np.asarray(want[key]).dtype
        assert np.shape(got[key]) == np.shape(want[key])
        np.testing.assert_allclose(got[key], want[key], tolerance, tolerance, err_msg=key)


UNARY = {
    name: getattr(torch, name)
    for name in (
        *("neg", "abs", "sign", "reciprocal", "sqrt", "rsqrt", "exp", "expm1", "log", "log2"),
        *("log10", "log1p", "erf", "sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh"),
        *("atanh", "floor", "ceil", "trunc", "round", "tanh", "sigmoid", "relu", "square"),
        *("asinh", "acosh", "erfc", "exp2", "frac", "logit"),
    )
} | {
    "hardtanh": F.hardtanh,
    "hard_gates": lambda x: F.hardsigmoid(x) + F.hardswish(x) + F.celu(x, 0.5) + x.logit(0.1),
    "leaky_relu": lambda x: F.leaky_relu(x, 0.2),
    "elu": F.elu,
    "selu": F.selu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
    "mish": F.mish,
    "softplus": lambda x: F.softplus(x, 2.0),
    "logsigmoid": F.logsigmoid,
    "threshold": lambda x: F.threshold(x, 0.5, 7.0),
    "clamp": lambda x: (x.clamp(-1, 2), x.clamp_min(0.5), x.clamp_max(0.5)),
    "powers": lambda x: (x**3, x**-2, x**0, x**1.5, 2**x, 3 - x),
    "nan_to_num": lambda x: x.nan_to_num(3.0, 4.0),
}
# PyTorch's own vector and scalar code disagree on these at infinity.
FINITE_ONLY = {"gelu", "gelu_tanh", "mish", "sinh", "cosh"}


@pytest.mark.parametrize("name", UNARY)
@examples
@given(shapes, layouts, floats, seeds)
def test_function_of_one_tensor_equals_eager(name, shape, layout, dtype, seed):
    rng = np.random.default_rng(seed)
    compare(UNARY[name], [values(rng, shape, dtype, name not in FINITE_ONLY)], layout)


@pytest.mark.parametrize("name", UNARY)
def test_special_values_and_gradient_of_a_function_equal_eager(name):
    if name not in FINITE_ONLY:
        compare(UNARY[name], [np.array(SPECIAL, np.float32)])
    compare(UNARY[name], [values(np.random.default_rng(0), (5, 9), special=False)], grad=True)


@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "tanh", "sigmoid", "erf"])
def test_elementary_function_has_float32_accuracy(name):
    size = np.geomspace(1e-30, 80, 20_000)
    x = np.concatenate([size, -size]) if "log" not in name else np.concatenate([size, 1 / size])
    x = x.astype(np.float32)
    got = CapturedStep(lambda t: {"y": getattr(torch, name)(t["x"])}, nn.Module())({"x": x})["y"]
    exact = getattr(torch, name)(torch.tensor(x, dtype=torch.float64)).numpy()
    np.testing.assert_allclose(got, exact, rtol=1e-6 if name == "erf" else 4e-7)


@pytest.mark.parametrize("order", [0, 1])
def test_digamma_and_trigamma_have_float32_accuracy(order):
    between_poles = np.arange(-30, 0)[:, None] + np.linspace(0.02, 0.98, 20)
    x = np.concatenate([np.geomspace(1e-10, 1e10, 2000), between_poles.ravel()]).astype(np.float32)
    step = CapturedStep(lambda t: {"y": t["x"].polygamma(order)}, nn.Module())
    exact = torch.tensor(x, dtype=torch.float64).polygamma(order)
    np.testing.assert_allclose(step({"x": x})["y"], exact, rtol=2e-6, atol=2e-6)
    compare(torch.digamma, [np.array(SPECIAL, np.float32)])


@pytest.mark.parametrize("dtype", [np.int64, np.int8, np.uint8])
def test_shifts_and_powers_of_integers_equal_eager(dtype):
    a, b = (x.ravel().astype(dtype) for x in np.mgrid[-9:9, -2:70])
    compare(lambda a, b: (a << b, a >> b, 1 << b, (a + 1).__irshift__(2), a**b, 2**b, a**7), [a, b])


def test_running_product_and_its_gradient_are_right_at_zeros():
    x = np.float32([[2, 0, 3, 0, 5], [0, 4, 2, 1, 3], [2, -3, 0.5, 4, 0], [1, 2, 3, 4, 5]])
    compare(lambda x: x.cumprod(1) + torch.cumprod(x, dim=0), [x], grad=True)


@pytest.mark.parametrize("how", ["sum", "prod", "mean", "amax", "amin"])
def test_scattered_reduction_and_its_gradient_equal_eager(how):
    def function(x, source, index):
        spread = index[:, None].expand(-1, 9)
        kept, replaced = (x.scatter_reduce(0, spread, source, how, include_self=b) for b in BOTH)
        return kept + 2 * replaced

    rng = np.random.default_rng(0)
    arrays = [values(rng, (n, 9), special=False) for n in (4, 7)]
    compare(function, [*arrays, np.array([0, 2, 2, 0, 3, 2, 0])], grad=how != "prod")


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_padding_and_its_gradient_equal_eager(mode):
    def function(x):
        padded = [F.pad(x, (3, 0), mode), F.pad(x, (1, 2, 2, 1), mode)]
        return torch.cat([y.flatten() for y in (*padded, F.pad(x[None], (1,) * 6, mode))])

    compare(function, [values(np.random.default_rng(0), (2, 3, 4), special=False)], grad=True)


def test_searching_counts_edges_as_eager_does():
    def function(x, edges):
        rows = torch.searchsorted(edges.repeat(2, 1), x.view(2, -1), side="right")
        return torch.bucketize(x, edges), torch.bucketize(x, edges, right=True), rows

    compare(function, [np.array(SPECIAL, np.float32), np.float32([-1, 0, 0, 2.5, math.inf])])


BINARY = {
    "arithmetic": lambda a, b: (a * b, a + b, torch.sub(a, b, alpha=2), torch.rsub(a, b), a / b),
    "extremes": lambda a, b: (torch.maximum(a, b), torch.minimum(a, b), a.clamp(min=b)),
    "order": lambda a, b: (a < b, a <= b, a > b, a >= b, a == b, a != b, a > 0.5),
    "logic": lambda a, b: (a.logical_and(b), a.logical_or(b), a.logical_xor(b), a.logical_not()),
    "bits": lambda a, b: ((a > 0) & (b > 0), (a > 0) | (b > 0), (a > 0) ^ (b > 0), ~(a > 0)),
    "finite": lambda a, b: (a.isfinite(), a.isnan(), b.isinf()),
    "where": lambda a, b: (torch.where(a > 0, a, b), (a + b).masked_fill(b > 0, 3)),
    "in_place": lambda a, b: (a + b).mul_(a).add_(b, alpha=3).clamp_(0, 9),
    "booleans": lambda a, b: ((a > 0) + (b > 0), (a > 0) * b, 0.5 * ~(a > 0)),
}


@pytest.mark.parametrize("name", BINARY)
@settings(examples, max_examples=10)
@given(shapes, layouts, floats | integers, floats | integers, st.integers(0, 3), seeds)
def test_function_of_two_tensors_broadcasts_and_promotes(name, shape, layout, a, b, drop, seed):
    rng = np.random.default_rng(seed)
    other = tuple(n if rng.random() < 0.6 else 1 for n in shape[drop:])
    compare(BINARY[name], [values(rng, shape, a), values(rng, other, b)], layout)


DIFFERENTIABLE = {
    "lerp": lambda a, b: a.lerp(b, 0.3) + a.lerp(b, b.sigmoid()),
    "addc": lambda a, b: a.addcmul(a, b, value=2).addcdiv(a, b.abs() + 1),
    "atan2": torch.atan2,
    "logaddexp": torch.logaddexp,
    "xlogy": lambda a, b: torch.xlogy(a, b.abs()),
    "pow": lambda a, b: a.abs() ** b.tanh(),
    "extremes": lambda a, b: torch.minimum(a, b) + a.clamp(-b.abs(), b.abs()),
    "mse": lambda a, b: F.mse_loss(a, b) + F.mse_loss(a, b, reduction="none"),
    "huber": lambda a, b: F.huber_loss(a, b, delta=0.7, reduction="sum"),
    "smooth_l1": lambda a, b: F.smooth_l1_loss(a, b, beta=0.5) + F.l1_loss(a, b),
    "bce": lambda a, b: F.binary_cross_entropy_with_logits(a, b.detach().sigmoid()),
    "cross_entropy": lambda a, b: F.cross_entropy(a, b.argmax(1), ignore_index=1),
    "cat": lambda a, b: torch.cat([a, b, a[:, :1]], 1) * torch.stack([a, b], -1).sum(),
    "slices": lambda a, b: a[1:, ::2] * b[0, -1] + a.unbind(1)[0].sum() + b.chunk(2)[0].mean(),
    "rearrange": lambda a, b: a.flip(0).roll(2, 1) + b.roll(3) + a.t().reshape(a.shape),
    "repeat": lambda a, b: a.repeat(2, 1, 3) + b.repeat_interleave(3, dim=1),
    "pad": lambda a, b: F.pad(a, (2, -1, 0, 1), value=3.0),
    "triangles": lambda a, b: a.tril(1) + b.triu(-1),
    "gather": lambda a, b: a.gather(1, b.argsort(1)[:, :2]) + a.index_select(0, b.argmin(0)).sum(),
    "index": lambda a, b: a[torch.arange(len(a)), b.argmax(1) - a.shape[1]] + a[:, [0, 1, 0]].sum(),
    "apart": lambda a, b: a.repeat(3, 1, 1)[torch.tensor([[0], [2]]), :, torch.tensor([1, 0, 1])],
    "scatter": lambda a, b: a.scatter(1, b.argmax(1, True), 2.0).scatter_add(1, (b > 0).long(), b),
    "embedding": lambda a, b: F.embedding((b > 0).long(), a, padding_idx=0),
    "by_index": lambda a, b: (
        a.index_fill(1, b.argmax(1) - a.shape[1], 2.0).index_copy(0, torch.tensor([1]), b[:1])
        + a.take(b.argmax(0))
    ),
    "geometry": lambda a, b: (
        torch.linalg.cross(a[:, :3], b[:, :3]).diag_embed(1) * a.hypot(b).copysign(b).nansum()
    ),
    "statistics": lambda a, b: (
        sum((*torch.std_mean(a, 0), *a.detach().aminmax(dim=0))) * (b > 0).count_nonzero(0)
    ),
    "vectors": lambda a, b: a @ b[0] + a[0] @ b[1] + F.cosine_similarity(a, b),
    "batched": lambda a, b: torch.baddbmm(a[0, 0], a.repeat(2, 1, 1), b.t().repeat(2, 1, 1)),
    "scaled_product": lambda a, b: torch.addmm(a[:, :1], a, b.t(), beta=2, alpha=0.5),
    "masked_attention": lambda a, b: F.scaled_dot_product_attention(
        a[None, None], b[None, None], b[None, None], (b[:, :1] > 0) & (a[:, 0] > -1)
    ),
    "normal": lambda a, b: torch.distributions.Normal(a, b.exp()).log_prob(b).tanh(),
    "categorical": lambda a, b: torch.distributions.Categorical(logits=a).entropy(),
}


@pytest.mark.parametrize("name", DIFFERENTIABLE)
@examples
@given(st.sampled_from([(2, 3), (9, 17), (16, 8)]), st.sampled_from(sorted(LAYOUTS)[1:]), seeds)
def test_operation_and_its_gradient_equal_eager(name, shape, layout, seed):
    rng = np.random.default_rng(seed)
    arrays = [values(rng, shape, special=False) for _ in range(2)]
    compare(DIFFERENTIABLE[name], arrays, layout, grad=True, tolerance=2e-4)


@examples
@given(floats | integers, seeds)
def test_whole_number_division_rounds_as_eager_does(dtype, seed):
    rng = np.random.default_rng(seed)
    a, b = values(rng, 50, dtype, special=False), values(rng, 50, dtype, special=False)
    b[b == 0] = 3
    compare(lambda a, b: (a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc"), a % 3), [a, b])


REDUCTIONS = {
    "sum": lambda x, d, k: (x.sum(d, k), x.sum(), x.sum((0, -1) if x.ndim > 1 else 0)),
    "mean": lambda x, d, k: (x.mean(d, k), x.mean()),
    "amax": lambda x, d, k: (x.amax(d, k), x.amin(d, k), x.max(), x.min()),
    "max": lambda x, d, k: (*x.max(d, k), *x.min(d, k), x.argmax(d, k), x.argmin()),
    "any": lambda x, d, k: ((x > 1).any(d, k), (x > -1).all(d, k), x.any(), (x > 0).sum(d)),
    "logsumexp": lambda x, d, k: x.logsumexp(d, k),
    "softmax": lambda x, d, k: x.softmax(d),
    "log_softmax": lambda x, d, k: x.log_softmax(d),
    "cumsum": lambda x, d, k: x.cumsum(d),
    "sort": lambda x, d, k: (*x.sort(dim=d, descending=k, stable=True), x.topk(1, d, k)[0]),
    "norm": lambda x, d, k: (x.norm(2, d, k), x.norm(1), torch.linalg.vector_norm(x, 3, d)),
    "var": lambda x, d, k: (x.var(d, False, k), x.std(correction=0), *torch.var_mean(x, d, False)),
}


@pytest.mark.parametrize("name", REDUCTIONS)
@settings(examples, max_examples=8)
@given(shapes, layouts, floats, st.booleans(), st.booleans(), seeds)
def test_reduction_equals_eager(name, shape, layout, dtype, keep, special, seed):
    rng = np.random.default_rng(seed)
    axis, special = int(rng.integers(-len(shape), len(shape))), special and name != "var"
    array = values(rng, shape, dtype, special)
    grad = not special and name != "any"
    runs = ("native", "partly native") if name == "cumsum" and shape[axis] > 32 else "native"
    compare(lambda x: REDUCTIONS[name](x, axis, keep), [array], layout, grad, None, 2e-4, runs=runs)


@examples
@given(shapes, layouts, integers, seeds)
def test_integer_reductions_and_casts_equal_eager(shape, layout, dtype, seed):
    def function(x):
        casts = (x.to(t) for t in (torch.float32, torch.int16, torch.uint8, torch.bool))
        return x.sum(0), x.prod(-1), x.amax(0), x.argmin(-1), (x * 1.5).long(), x.abs(), *casts

    compare(function, [values(np.random.default_rng(seed), shape, dtype)], layout)


def test_made_tensors_equal_eager():
    def function(x):
        made = torch.arange(2, 20, 3), torch.arange(0, 1, 0.25), torch.linspace(-1, 3, 9)
        filled = torch.eye(3), torch.full((2,), 7), x.new_ones(2), torch.zeros_like(x), x[:0]
        spaced = torch.linspace(x.argmin(), x.argmax(), 4)
        return *made, *filled, spaced, F.one_hot(x.argmax(), 5), x * torch.tensor([1.0, 2.0, 3.0])

    compare(function, [np.float32([1, 5, 2])])


def test_scalars_are_indexed_and_searched_as_in_eager():
    def function(x, i):
        one = x[1]
        found = one.argmax(), one.argmin(0), *one.max(0), x.argmax(keepdim=True)
        return x.gather(0, i), x.index_select(0, i), one.index_select(0, i * 0), *found

    compare(function, [np.float32([1, 5, 2]), np.array(2)])


def test_gradients_of_views_and_of_a_weighted_loss_equal_eager():
    def function(a, b):
        views = a.diagonal(1), a.unfold(1, 3, 1), a[-1], a[-3::2, 9:], a[:, -4:-1:2]
        weights = {"weight": b[0].detach().abs(), "pos_weight": b[1].detach().abs()}
        loss = F.binary_cross_entropy_with_logits(a, (b > 0).float(), reduction="sum", **weights)
        return loss + sum(view.square().sum() for view in views)

    rng = np.random.default_rng(0)
    compare(function, [values(rng, (4, 5), special=False) for _ in range(2)], grad=True)


@pytest.mark.parametrize(
    "pool",
    [
        nn.MaxPool2d(2, dilation=2),
        nn.MaxPool2d(2, ceil_mode=True),
        nn.AvgPool2d(2, 1, 1, False, False),
    ],
)
def test_pooling_with_an_option_that_has_no_rule_is_left_to_pytorch(pool):
    x = values(np.random.default_rng(0), (1, 5, 5), special=False)
    compare(pool, [x], grad=True, runs="partly native")


def test_operations_on_lists_of_tensors_equal_eager():
    def function(a, b):
        results = torch._foreach_mul([a, b], 3.0)
        torch._foreach_lerp_(results, [a.exp(), b.abs()], 0.25)
        return results

    compare(function, [np.float32([1, 5, 2]), np.float32([[-1, 4]])])


def test_assignment_into_views_equals_eager_even_where_they_overlap():
    def function(x):
        y = x.clone()
        y[1:] = y[:-1].clone()
        y[:, 0] += y[:, 1]
        y[y > 1] = 0.5
        y[torch.tensor([0, 2])] = x[1]
        before = y * 2
        y.t()[2].zero_()
        return y, before, y.index_add(0, torch.tensor([1, 1]), x[:2], alpha=2)

    compare(function, [values(np.random.default_rng(0), (4, 5), special=False)])


@settings(examples, max_examples=40)
@given(*[st.sampled_from([1, 2, 5, 8, 17, 64, 130])] * 3, st.integers(0, 7), floats, seeds)
def test_matrix_product_equals_eager_in_every_layout(rows, depth, columns, turns, dtype, seed):
    def function(a, b, bias):
        a = LAYOUTS["transposed"](a) if turns & 1 else a
        b = LAYOUTS["transposed"](b) if turns & 2 else b
        return torch.addmm(bias, a, b) if turns & 4 else a @ b

    rng = np.random.default_rng(seed)
    arrays = [values(rng, s, dtype, False) for s in ((rows, depth), (depth, columns), (columns,))]
    arrays[0][0, 0] = rng.choice([1, math.nan, math.inf])
    compare(function, arrays, tolerance=2e-4)


LAYERS = {
    "layer_norm": (lambda: nn.LayerNorm(12), (5, 3, 12)),
    "plain_layer_norm": (lambda: nn.LayerNorm((3, 4), elementwise_affine=False), (3, 4)),
    "rms_norm": (lambda: nn.RMSNorm(12), (5, 12)),
    "batch_norm": (lambda: nn.BatchNorm1d(6), (10, 6)),
    "batch_norm_of_images": (lambda: nn.BatchNorm2d(3), (4, 3, 5, 2)),
    "frozen_batch_norm": (lambda: nn.BatchNorm1d(6).eval(), (10, 6)),
    "wide_linear": (lambda: nn.Linear(256, 250), (70, 256)),
    "convolution": (lambda: nn.Conv2d(3, 8, 3, stride=2), (2, 3, 9, 8)),
    "padded_convolution": (lambda: nn.Conv2d(2, 4, (3, 2), padding=1, dilation=2), (3, 2, 7, 12)),
    "convolution_in_time": (lambda: nn.Conv1d(2, 4, 3, padding=2, bias=False), (3, 2, 20)),
    "group_norm": (lambda: nn.GroupNorm(2, 6), (3, 6, 4, 5)),
    "max_pool": (lambda: nn.Sequential(nn.ReLU(), nn.MaxPool2d(3, 2, 1)), (2, 3, 9, 8)),
    "max_pool_in_time": (lambda: nn.MaxPool1d(2), (2, 3, 9)),
    "average_pool": (lambda: nn.AvgPool2d((3, 2), 1, (1, 0)), (2, 3, 9, 8)),
    "average_pool_in_time": (lambda: nn.AvgPool1d(2), (2, 3, 9)),
    "global_pool": (lambda: nn.AdaptiveAvgPool2d(1), (2, 3, 5, 4)),
    "attention": (lambda: nn.TransformerEncoderLayer(16, 2, 8, 0.0, batch_first=True), (20, 9, 16)),
    "gru_cell": (lambda: nn.GRUCell(5, 9), (4, 5)),
    "lstm_cell": (lambda: nn.LSTMCell(5, 9), (4, 5)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layer_its_gradients_and_its_statistics_equal_eager(name):
    torch.manual_seed(0)
    make, shape = LAYERS[name]
    layer = make()
    array = values(np.random.default_rng(0), shape, special=False)
    compare(layer, [array], grad=True, owner=layer, tolerance=2e-4)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("options", [{"proj_size": 2, "bidirectional": True}, {"bias": False}])
def test_lstm_equals_eager_through_several_backward_passes(options):
    def function(x):
        output, (h, c) = layer(x)
        early = torch.autograd.grad(output[:2].sum(), x, retain_graph=True)[0]
        slope = torch.autograd.grad(output.sum() + c.sum(), x, create_graph=True)[0]
        return slope.square() + h.sum(), early

    torch.manual_seed(0)
    layer = nn.LSTM(3, 4, **options)
    compare(
        function,
        [values(np.random.default_rng(0), (3, 2, 3), special=False)],
        grad=True,
        owner=layer,
        watched=False,
    )


CONVOLUTIONS = {
    "stacked": lambda: nn.Sequential(
        nn.Conv2d(4, 40, 4, 2), nn.ReLU(inplace=True), nn.Conv2d(40, 8, 3, padding=1), nn.Tanh()
    ),
    "grouped": lambda: nn.Conv2d(4, 8, 3, groups=4, bias=False),
    "transposed": lambda: nn.ConvTranspose2d(4, 1, 3, 2, output_padding=1),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution_that_pytorch_runs_equals_eager(name):
    def function(x):
        x = x * 0.1
        first = layer(x)
        changed = x.detach().clone()
        second = layer(changed).detach()
        changed[:, 0] = 0.3  # so the reordered copy of it is out of date
        return (first + second * layer(changed)).flatten(1) * 0.1, x + 1, changed

    torch.manual_seed(0)
    layer = CONVOLUTIONS[name]()
    array = values(np.random.default_rng(0), (32, 4, 26, 30), special=False)
    compare(function, [array], grad=True, owner=layer, tolerance=1e-3, runs="partly native")


def test_rules_name_real_operations():
    for name in (*ARITHMETIC, *PREDICATES, *RULES):
        assert hasattr(torch.ops.aten, name), name


@pytest.mark.parametrize(
    "after",
    [
        lambda y, z: y.relu(),
        lambda y, z: y * (1 - z * z),
        lambda y, z: y * z[:, :1] + z[0],
        lambda y, z: y.t().contiguous() * 2,
        lambda y, z: y + y.flip(0),
        lambda y, z: (y.relu(), y),
        lambda y, z: z.clone().add_(y),
    ],
)
@pytest.mark.parametrize("shape", [(13, 40), (12, 16), (3, 5)])
def test_a_loop_that_follows_a_product_gives_the_same_when_joined_to_it(after, shape):
    rng = np.random.default_rng(0)
    arrays = [values(rng, s, special=False) for s in ((shape[0], 3), (3, shape[1]), shape)]
    compare(lambda a, b, z: after(a @ b, z), arrays)


def test_a_product_is_not_moved_past_a_change_of_its_operand():
    def step(a, b):
        a = a + 1
        product = a @ b
        a.mul_(0)
        return product.relu(), a

    rng = np.random.default_rng(0)
    compare(step, [values(rng, shape, special=False) for shape in ((13, 3), (3, 40))])


def test_a_search_takes_an_edge_of_nan_for_the_largest():
    edges, x = np.float32([0, 1, 2, 3, 4, 5, 6, math.nan]), np.float32([-1, 1, 2.5, math.nan])
    for right in BOTH:
        compare(lambda a, b, right=right: torch.searchsorted(a, b, right=right), [edges, x])
