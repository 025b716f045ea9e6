"""`rlkit.compile` leaves everything as the user's own function would, or says why it is eager."""

import copy
import gc
import math
import pickle
import warnings
import weakref
from collections import namedtuple
from dataclasses import dataclass
from numbers import Real
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.nn import functional as F
from torch.nn.utils import parametrizations

import rlkit
from rlkit.capture.lower import pointwise
from rlkit.data import Batch
from rlkit.nn import Adam

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Learner:
    def __init__(self, make=optim.Adam, net=None):
        torch.manual_seed(0)
        self.net = net() if net else nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
        self.optimizer = make(self.net.parameters())

    def loss(self, x):
        return (self.net(x) - x[:, :2]).square().mean()

    def update(self, x):
        loss = self.loss(x)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def state(self):
        gradients = [weight.grad for weight in self.net.parameters()]
        return copy.deepcopy(
            (self.net.state_dict(), self.optimizer.state_dict()["state"], gradients)
        )


def traces(function):
    return sum(map(len, function._step._programs.values()))


def compare(function=Learner.update, between=None, calls=8, tolerance=1e-5, **options):
    """Equal after each call, in results, weights, optimiser state and gradients."""

    def run(function):
        learner, history = Learner(**options), []
        for call in range(calls):
            result = function(learner, torch.randn(5, 3))
            history.append((result, learner.state(), between and between(learner, call)))
        return history

    compiled = rlkit.compile(function)
    torch.testing.assert_close(run(compiled), run(function), rtol=1e-3, atol=tolerance)
    return compiled


def natively(*args, **options):
    compiled = compare(*args, **options)
    assert compiled.report().startswith("native"), compiled.report()
    return compiled


def _groups(weights):
    first, *rest = weights
    return optim.AdamW([{"params": [first], "lr": 0.1, "weight_decay": 0}, {"params": rest}])


OPTIMIZERS = {
    "groups": _groups,
    "amsgrad": lambda w: optim.Adam(w, amsgrad=True, maximize=True, weight_decay=0.1),
    "foreach": lambda w: optim.AdamW(w, amsgrad=True, foreach=True),
    "fused": lambda w: optim.AdamW(w, fused=True),
    "tensor lr": lambda w: optim.Adam(w, torch.tensor(0.01)),
    "nesterov": lambda w: optim.SGD(w, 0.1, 0.9, nesterov=True, weight_decay=0.1, foreach=True),
    "fused sgd": lambda w: optim.SGD(w, 0.1, 0.9, dampening=0.1, fused=True),
    "rmsprop": lambda w: optim.RMSprop(w, centered=True, momentum=0.5, foreach=True),
    "adagrad": optim.Adagrad,
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizer_equals_eager_while_its_rate_changes(name):
    def anneal(learner, call):
        for group in learner.optimizer.param_groups:
            group["lr"] *= 0.9

    assert traces(natively(between=anneal, make=OPTIMIZERS[name])) == 2


def test_muon_equals_eager_to_the_precision_of_bfloat16():
    def net():
        return nn.Sequential(nn.Linear(3, 4, bias=False), nn.Linear(4, 2, bias=False))

    natively(make=lambda weights: optim.Muon(weights, 0.01), net=net, tolerance=3e-3)


def test_scheduler_changes_rate_and_momentum_without_a_warning_or_more_traces():
    def make(weights):
        optimizer = optim.Adam(weights)
        optimizer.scheduler = optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=30)
        return optimizer

    compiled = natively(between=lambda s, _: s.optimizer.scheduler.step(), make=make, calls=20)
    assert traces(compiled) <= 3


def test_loading_state_and_seeding_take_effect():
    def update(learner, x):
        return learner.update(F.dropout(x, 0.5))

    def rewind(learner, call):
        if call == 2:
            learner.saved = copy.deepcopy(
                (learner.net.state_dict(), learner.optimizer.state_dict())
            )
        if call == 6:
            learner.net.load_state_dict(learner.saved[0])
            learner.optimizer.load_state_dict(learner.saved[1])
            torch.manual_seed(7)

    natively(update, rewind, calls=12)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_gradients_accumulate_over_calls_until_an_eager_step(set_to_none):
    def step(learner, call):
        if call % 3 == 2:
            learner.optimizer.step()
            learner.optimizer.zero_grad(set_to_none)
        if call % 5 == 3:
            learner.loss(torch.ones(1, 3)).backward()

    natively(lambda learner, x: learner.loss(x).backward(), step, calls=18)


def test_gradients_from_an_eager_backward_pass_are_clipped_and_applied():
    def apply(learner, x):
        norm = nn.utils.clip_grad_norm_(learner.net.parameters(), 0.1)
        learner.optimizer.step()
        return norm

    def backward(learner, call):
        learner.optimizer.zero_grad()
        learner.loss(torch.randn(5, 3)).backward()

    natively(apply, backward)


@pytest.mark.parametrize("keep", [lambda g: g, lambda g: g.view(-1), lambda g: g.numpy()])
def test_gradient_that_the_user_keeps_is_not_overwritten(keep):
    natively(between=lambda s, call: keep(s.net[0].weight.grad) if call > 5 else None, calls=12)


def test_gradient_whose_data_is_replaced_between_calls_stays_true():
    def clip(learner, call):
        if call > 5:
            learner.net[0].weight.grad.data = learner.net[0].weight.grad.clamp(-0.01, 0.01)

    natively(lambda learner, x: learner.loss(x).backward(), clip, calls=10)


def test_frozen_weight_gets_no_gradient():
    natively(between=lambda s, call: s.net[0].bias.requires_grad_(call < 4) is None)


def _with_a_bias_that_cancels():
    return nn.Sequential(nn.Linear(3, 16), _Centre(), nn.Linear(16, 2))


class _Centre(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


def test_noise_in_a_zero_gradient_is_no_mismatch_but_a_wrong_rule_is(monkeypatch):
    def run():
        learner = Learner(lambda weights: optim.Adam(weights, eps=1e-15), _with_a_bias_that_cancels)
        update = rlkit.compile(learner.update)
        for _ in range(5):
            update(torch.randn(5, 3))
        return update.report()

    assert run().startswith("native")
    monkeypatch.setitem(pointwise.ARITHMETIC, "sqrt", lambda x: pointwise.sqrt(x) * 2)
    with pytest.warns(rlkit.CaptureWarning, match=r"differ from eager.*def update\(self, x\)"):
        run()


def test_noise_in_a_zero_gradient_is_no_mismatch_for_rlkits_adam():
    learner, owner = Learner(net=_with_a_bias_that_cancels), nn.Module()
    owner.net = learner.net
    optimizer = Adam(owner, "net", eps=1e-15)

    def update(x):
        optimizer.minimize(learner.loss(x), 1e-3)

    compiled = rlkit.compile(update)
    for _ in range(5):
        compiled(torch.randn(5, 3))
    assert compiled.report().startswith("native")


def _hooked(layer):
    layer.register_forward_hook(lambda module, inputs, output: output * 2)
    return layer


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "wrap", [nn.utils.weight_norm, nn.utils.spectral_norm, parametrizations.weight_norm, _hooked]
)
def test_hooks_and_parametrizations_are_compiled(wrap):
    def weight(learner, call):
        return learner.net.weight.detach().clone()

    compiled = compare(between=weight, net=lambda: wrap(nn.Linear(3, 2)))
    assert "native" in compiled.report()


def _with_a_target():
    net = nn.Linear(3, 2)
    net.target = nn.Linear(3, 2).requires_grad_(False)
    return net


def _assign(target, weight):
    old = target.data
    target.data = 0.1 * weight.data + 0.9 * target.data
    return (target - old).sum()


def _assign_in_place(target, weight):
    target.data += 0.1 * (weight.data - target.data)
    return target.sum()


@pytest.mark.parametrize("follow", [_assign, _assign_in_place])
def test_delayed_target_update_through_data_leaves_an_old_state_dict_as_eager_does(follow):
    def update(learner, x):
        loss = learner.update(x) + learner.net.target(x).mean()
        if learner.step % 2:
            loss = loss + follow(learner.net.target.weight, learner.net.weight)
        return loss

    def snapshot(learner, call):
        learner.step = call + 1
        return learner.net.target.state_dict()

    def make(weights):
        return optim.SGD(weights, 0.1)

    with mock.patch.object(Learner, "step", 0, create=True):
        natively(update, snapshot, calls=18, net=_with_a_target, make=make)


def test_target_that_comes_to_share_a_weights_memory_sees_its_step():
    def update(learner, x):
        return learner.update(x) + _assign(learner.net.target.weight, learner.net.weight)

    def tie(learner, call):
        if call == 6:
            learner.net.target.weight.data = learner.net.weight.data

    with pytest.warns(rlkit.CaptureWarning, match="assigns to `data`.*line"):
        compare(update, tie, calls=10, net=_with_a_target)


def test_traces_that_take_turns_stay_out_of_python():
    compiled = rlkit.compile(lambda x, step: x + 1 if step % 2 else x * 3)
    for step in range(12):
        compiled(torch.ones(()), step)
    with mock.patch.object(compiled._step, "_call_in_python", side_effect=AssertionError):
        assert [compiled(torch.ones(()), step) for step in range(4)] == [3, 2, 3, 2]


# Numbers

USES = {
    "arithmetic": lambda x, v: x * (1 - v) / (2 + v**2),
    "branch": lambda x, v: x * v if v > 0.5 else -x,
    "max": lambda x, v: x * max(v, 0.4),
    "math": lambda x, v: x * math.exp(-v) + math.cos(v * math.pi),
    "cast": lambda x, v: x * float(v) if isinstance(v, Real) else x,
    "numpy": lambda x, v: x * np.clip(np.sqrt(v), 0.5, 0.9) * (np.float64(2) * v),
    "options": lambda x, v: x.add(x, alpha=v).clamp(-v, 1).lerp(x, v) + torch.full((3,), v),
    "distribution": lambda x, v: (
        torch.distributions.Normal(x, float(v)).rsample() + torch.tensor([v])
    ),
    "rounded": lambda x, v: x * round(v, 1) * int(v * 100),
}


@pytest.mark.parametrize("kind", [float, np.float32])
@pytest.mark.parametrize("use", USES)
def test_number_that_keeps_changing_is_an_input(use, kind):
    compiled = rlkit.compile(USES[use])
    for value in map(kind, np.linspace(1, 0.1, 14)):
        x = torch.randn(3)
        with torch.random.fork_rng():
            want = USES[use](x, value)
        torch.testing.assert_close(compiled(x, value), want)
    assert compiled.report().startswith("native") and traces(compiled) <= 3


def test_counter_may_decide_a_branch_and_a_list_may_hold_a_schedule():
    weights = [1.0, (2.0, "unit")]

    def scale(x, step):
        return x * weights[0] * weights[1][0] / (step + 1) if step % 3 else x

    compiled = rlkit.compile(scale)
    for step in range(40):
        weights[:] = 1 / (step + 1), (step / 2, "unit")
        torch.testing.assert_close(compiled(torch.ones(2), step), scale(torch.ones(2), step))
    assert compiled.report().startswith("native")


ARRAY_USES = {
    "element": lambda x, a: x * a[0] + float(a[-1]),
    "unpacked": lambda x, a: x * sum(a) if a.mean() > 0.5 else x * len(a),
    "tensor": lambda x, a: (x - torch.from_numpy(a)) / torch.tensor(np.sqrt(a + 1e-8)),
    "numpy": lambda x, a: torch.as_tensor((np.ones(3) - a[:, None]).astype("f4").sum(axis=0)) * x,
    "index": lambda x, a: x[np.argsort(a)],
}


@pytest.mark.parametrize("way", ["argument", "changed in place", "replaced"])
@pytest.mark.parametrize("use", ARRAY_USES)
def test_array_that_keeps_changing_is_an_input(use, way):
    held, rng = SimpleNamespace(array=np.ones(3)), np.random.default_rng(0)
    function = ARRAY_USES[use]
    compiled = rlkit.compile(
        function if way == "argument" else lambda x, _: function(x, held.array)
    )
    for _ in range(14):
        x, array = torch.randn(3), rng.random(3)
        if way == "replaced":
            held.array = array
        held.array[:] = array
        torch.testing.assert_close(compiled(x, array), function(x, array))
    assert compiled.report().startswith("native") and traces(compiled) <= 3


@pytest.mark.parametrize("enclose", [lambda a: (a,), lambda a: (a[:1],), lambda a: [a]])
def test_array_that_is_reached_in_two_ways_is_current_in_both(enclose):
    array = np.ones(2)
    other = enclose(array)
    compiled = rlkit.compile(lambda x: x * array[0] + other[0][0])
    with warnings.catch_warnings(action="ignore", category=rlkit.CaptureWarning):
        for array[0] in range(12):
            assert compiled(torch.ones(())) == 2 * array[0]


def test_array_that_must_be_a_constant_may_still_change():
    array = np.ones(2)
    compiled = rlkit.compile(lambda x: x * sum(array.tolist()))
    for call in range(12):
        array[1] = call // 4
        assert compiled(torch.ones(())) == array.sum()
    assert compiled.report().startswith("native")


def test_item_is_a_python_float_and_may_not_be_divided_by_when_zero():
    compiled = rlkit.compile(lambda x: (1 / x.sum().item(), float(x.max())))
    for _ in range(5):
        result = compiled(torch.tensor([1.0, 2.0]))
        assert result == (1 / 3, 2.0) and {*map(type, result)} == {float}
    assert compiled.report().startswith("native")
    with pytest.raises(ZeroDivisionError):
        compiled(torch.zeros(2))


# Arguments and results

Row = namedtuple("Row", "obs rest")


@dataclass(slots=True)
class Record:
    obs: torch.Tensor
    weight: float

    def weighted(self):
        return self.obs * self.weight


def test_arguments_and_results_may_be_nested():
    table, config = torch.arange(10.0), SimpleNamespace(scale=2.0)

    def function(row, batch, config, *, negate=False, rows=None):
        y = row.obs + row.rest["a"][0].weighted() + torch.as_tensor(batch.obs) * config.scale
        y = y + table[rows] + torch.from_numpy(batch.obs)
        return {"y": [-y if negate else y, None], "row": Row(y.sum().item(), (3, negate))}

    compiled = rlkit.compile(function)
    for call in range(12):
        config.scale = call / 2
        row = Row(torch.randn(4)[::2], {"a": [Record(torch.randn(2), call / 3)]})
        args = row, Batch(obs=np.float32([call, 1])), config
        kwargs = {"negate": call % 2 == 0, "rows": np.array([call % 10, 0])}
        got = compiled(*args, **kwargs)
        torch.testing.assert_close(got, function(*args, **kwargs), atol=1e-4, rtol=1e-5)
        assert type(got["row"]) is Row
    assert compiled.report().startswith("native")


def test_write_to_an_argument_reaches_the_callers_tensor_and_results_are_fresh():
    compiled, x = rlkit.compile(lambda x: x.add_(1) * 2), torch.zeros(2)
    assert [y[0] for y in [compiled(x) for _ in range(6)]] == [2, 4, 6, 8, 10, 12]
    assert x[0] == 6 and compiled.report().startswith("native")


def test_write_to_one_argument_shows_in_another_that_is_the_same_tensor():
    compiled, x = rlkit.compile(lambda a, b: a.add_(1) + b), torch.zeros(1)
    for _ in range(5):
        assert compiled(torch.zeros(1), torch.zeros(1)) == 1
    assert compiled(x, x) == 2 and x == 1


@pytest.mark.parametrize("writes", ["argument", "table"])
def test_argument_may_come_to_be_a_view_of_what_the_function_reaches_by_name(writes):
    table = torch.zeros(4)

    @rlkit.compile
    def function(x):
        (x if writes == "argument" else table).add_(1)
        return (table[2:] - x).sum()

    for _ in range(5):
        function(torch.zeros(2))
    assert function(table[2:]) == 0 and function.report().startswith("native")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_acting_without_gradients_is_native(mode):
    net = nn.Linear(3, 2)
    act = rlkit.compile(net)
    for _ in range(5):
        with mode():
            x = torch.randn(3)
            torch.testing.assert_close(act(x), net(x))
    assert act.report().startswith("native")


class Decorated(Learner):
    @rlkit.compile
    def twice(self, x):
        return self.once(x) + self.once(x)

    once = rlkit.compile(Learner.update)


def test_compiled_methods_belong_to_their_instance_and_may_call_each_other():
    first, reference, x = Decorated(), Learner(), torch.ones(5, 3)
    for _ in range(5):
        torch.testing.assert_close(first.twice(x), reference.update(x) + reference.update(x))
    assert first.twice.report().startswith("native") and first.once.report() == "not run yet"
    second = pickle.loads(pickle.dumps(copy.deepcopy(first)))
    second.twice(x)
    torch.testing.assert_close(first.state(), reference.state())
    alive = weakref.ref(first)
    del first
    gc.collect()
    assert alive() is None


def test_what_is_not_callable_is_refused():
    with pytest.raises(TypeError, match="takes a function, not a Tensor"):
        rlkit.compile(torch.ones(1))


# Steps that run eagerly. The line that is the cause ends in "# cause".


def _prints(learner, x):
    y = x * 2
    print(end="")  # cause
    return y


def _branches(learner, x):
    loss = learner.update(x)
    if loss.item() > 1:  # cause
        loss = -loss
    return loss


def _masks(learner, x):
    y = x * 2
    y = y[y > 0]  # cause
    return y.sum()


def _counts(learner, x):
    y = x * learner.net[0].in_features
    learner.net[0].in_features += 1  # cause
    return y


_LOG = []
_SCHEDULER = optim.lr_scheduler.ExponentialLR(optim.SGD([nn.Parameter()]), 0.9)


def _logs(learner, x):
    y = x * bool(_LOG is not None)
    _LOG.append(1)  # cause
    return y


def _keeps_its_graph(learner, x):
    y = learner.loss(x)
    return y + 1  # cause


def _keeps_another_graph(learner, x):
    learner.update(x)
    return learner.loss(x)  # cause


def _asks_for_its_gradient(learner, x):
    x.requires_grad_()  # cause
    return learner.update(x)


def _freezes(learner, x):
    weight = learner.net[0].weight
    weight.requires_grad_(not weight.requires_grad)  # cause
    return x


def _schedules(learner, x):
    _SCHEDULER.optimizer.step()
    _SCHEDULER.step()  # cause
    return x


def _changes_shape(learner, x):
    y = x * 2
    return y.repeat(learner.rows, 1)  # cause


@pytest.mark.parametrize(
    "function",
    [
        _prints,
        _branches,
        _masks,
        _counts,
        _logs,
        _keeps_its_graph,
        _keeps_another_graph,
        _asks_for_its_gradient,
        _freezes,
        _schedules,
        _changes_shape,
    ],
)
def test_eager_step_names_the_line_that_is_the_cause(function, monkeypatch):
    monkeypatch.setattr(Learner, "rows", 0, raising=False)
    with pytest.warns(rlkit.CaptureWarning, match=r"compile\.py, line \d+: `.*# cause`") as caught:
        compiled = compare(function, lambda s, call: setattr(s, "rows", call + 1), calls=14)
    assert len(caught) == 1 and compiled.report().startswith("eager, because ")


def test_seeding_inside_is_seen_though_an_optimizer_has_had_it_wrapped():
    def seeded(learner, x):
        torch.manual_seed(3)
        return x + torch.rand(3)

    with pytest.warns(rlkit.CaptureWarning, match="seeds.*`torch.manual_seed"):
        compare(seeded, calls=3)


def _fills_a_dict(x, logs, array):
    logs["calls"] += 1


def _changes_an_array(x, logs, array):
    array += 1


def _writes_through_data(x, logs, array):
    x.data.add_(1)


def _converts_in_c(x, logs, array):
    x += torch.FloatTensor(array)


@pytest.mark.parametrize(
    "function", [_fills_a_dict, _changes_an_array, _writes_through_data, _converts_in_c]
)
def test_use_of_an_argument_that_cannot_be_replayed_happens_once_in_each_call(function):
    def run(function):
        arguments = torch.zeros(2), {"calls": 0}, np.arange(2.0)
        for _ in range(6):
            function(*arguments)
        return arguments

    with pytest.warns(rlkit.CaptureWarning, match="test_compile.py, line"):
        torch.testing.assert_close(run(rlkit.compile(function)), run(function))


def test_argument_with_a_graph_passes_its_gradient_on():
    weight = torch.ones(2, requires_grad=True)
    compiled = rlkit.compile(lambda y: y.sum().backward())
    with pytest.warns(rlkit.CaptureWarning, match="computed before it was called"):
        for _ in range(5):
            compiled(weight * 3)
    assert weight.grad.tolist() == [15, 15]
