"""A captured step stays true to its Python code, or says why it runs eagerly."""

import sys
import threading
from collections import OrderedDict
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from rlkit.capture import CapturedStep, require
from rlkit.capture.cpu import compiler
from rlkit.capture.guards import dict_versions, tensor_words
from rlkit.capture.guards.checks import Guards
from rlkit.capture.lower import pointwise
from rlkit.capture.program import CHECK_EVERY
from rlkit.data import Batch
from rlkit.errors import CaptureWarning

pytestmark = pytest.mark.filterwarnings("error::rlkit.errors.CaptureWarning")

X = {"x": np.float32([[1, -2], [3, 4]])}


@pytest.fixture(autouse=True)
def same_weights():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


class Model(nn.Module):
    offset = 0

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 2)
        self.scale, self.power, self.flag = 2.0, 1, False
        self.options = SimpleNamespace(shift=0.0)
        self.factors, self.table = [1.0], np.ones(2, np.float32)
        self.register_buffer("total", torch.zeros(()))

    def finish(self, y):
        return y

    def forward(self, inputs):
        y = self.layer(inputs["x"]) ** self.power * self.scale + self.options.shift + self.offset
        y = y * self.factors[-1] * torch.tensor(self.table.tolist())
        return {"y": self.finish(-y if self.flag else y)}


def traces(step):
    return sum(len(programs) for programs in step._programs.values())


def warmed(model, function=None, **options):
    """A step past its first checks, so that only the guards can notice a change."""
    step = CapturedStep(function or model, model, **options)
    for _ in range(5):
        step(X)
    return step


def eager(model):
    return model({"x": torch.tensor(X["x"])})["y"].detach().numpy()


CHANGES = {
    "float": lambda m: setattr(m, "scale", 5.0),
    "float to int": lambda m: setattr(m, "scale", 7),
    "float to tensor": lambda m: setattr(m, "scale", torch.tensor(3.0)),
    "int": lambda m: setattr(m, "power", 2),
    "flag": lambda m: setattr(m, "flag", True),
    "nested object": lambda m: setattr(m.options, "shift", 9.0),
    "list item": lambda m: m.factors.__setitem__(0, 4.0),
    "list length": lambda m: m.factors.append(3.0),
    "array": lambda m: m.table.fill(2),
    "class attribute": lambda m: setattr(type(m), "offset", 6),
    "shadowed class attribute": lambda m: setattr(m, "offset", 6),
    "method of the instance": lambda m: setattr(m, "finish", torch.tanh),
    "method of the class": lambda m: setattr(type(m), "finish", lambda self, y: y + 1),
    "submodule": lambda m: setattr(m, "layer", nn.Linear(2, 2)),
    "parameter": lambda m: setattr(m.layer, "bias", nn.Parameter(torch.ones(2))),
    "data": lambda m: setattr(m.layer.bias, "data", torch.ones(2)),
    "swapped": lambda m: torch.utils.swap_tensors(m.layer.bias, nn.Parameter(torch.ones(2))),
    "in place": lambda m: m.layer.weight.data.mul_(2),
    "state dict": lambda m: m.load_state_dict(Model().state_dict()),
    "assigned state dict": lambda m: m.load_state_dict(Model().state_dict(), assign=True),
    "moved": lambda m: m.double().float().layer.bias.data.add_(1),
    "shared memory": lambda m: m.share_memory().layer.bias.data.add_(1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_change_takes_effect_on_the_next_call(change):
    model = type("Own", (Model,), {})()
    step = warmed(model)
    before = step(X)["y"]
    CHANGES[change](model)
    after = step(X)["y"]
    np.testing.assert_allclose(after, eager(model), rtol=1e-5)
    assert not np.allclose(after, before)
    assert step.report().startswith("native")


@pytest.mark.parametrize("change", ["int", "array", "data", "class attribute"])
def test_change_is_noticed_where_no_layout_in_memory_is_as_expected(change, monkeypatch):
    monkeypatch.setattr(tensor_words, "_read", lambda address: 0)
    monkeypatch.setattr(tensor_words, "_offsets", tensor_words._offsets.__wrapped__)
    monkeypatch.setattr(dict_versions, "_address", lambda watched: id(None) + 8)
    monkeypatch.setattr(dict_versions, "_sees_changes", dict_versions._sees_changes.__wrapped__)
    assert tensor_words.tensor_words(torch.ones(2)) is None
    assert tensor_words.array_words(np.ones(2)) is None
    assert dict_versions.version_address({}) is None
    test_change_takes_effect_on_the_next_call(change)


def test_native_calls_take_any_key_and_notice_another_layout():
    key = "x'); raise SystemExit #"
    step = CapturedStep(lambda inputs: {key: inputs[key] + len(inputs)}, nn.Module())
    for _ in range(5):
        assert step({key: np.float32([1])})[key].tolist() == [2]
    assert step({key: np.float32([1]), "other": np.zeros(1)})[key].tolist() == [3]
    assert step({key: np.float32([1, 5])})[key].tolist() == [2, 6]
    assert step({key: np.int64([2**40 + 1])})[key].tolist() == [2**40 + 2]
    assert step({key: np.int32([7])})[key].tolist() == [8]
    assert step({key: np.float32([[1]])})[key].tolist() == [[2]]
    assert step({key: np.float32([1, 0, 5])[::-2]})[key].tolist() == [6, 2]
    assert step({key: np.array([3], ">f4")})[key].tolist() == [4]
    assert step({key: np.array(3, np.float32)})[key] == 4
    assert step(OrderedDict({key: torch.ones(1)}))[key].tolist() == [2]
    assert step(Batch({key: np.float32([4])}))[key].tolist() == [5]


def test_native_calls_keep_no_reference_to_earlier_inputs():
    step = CapturedStep(lambda inputs: {"n": torch.tensor(len(inputs))}, nn.Module())
    x, other = np.ones(2), {"x": np.ones(3)}
    before = sys.getrefcount(x)
    assert [step(Batch(x=x))["n"] for _ in range(6)] + [step(other)["n"]] == [1] * 7
    assert sys.getrefcount(x) == before
    assert [step({})["n"] for _ in range(6)] == [0] * 6 and step(OrderedDict(other))["n"] == 1


def test_scheduled_float_and_equal_values_need_no_new_trace():
    model = Model()
    step = warmed(model)
    for value in np.linspace(0, 1, 50).tolist():
        model.scale, model.options.shift, model.unread = value, float("0"), value
        np.testing.assert_allclose(step(X)["y"], eager(model), rtol=1e-5)
    assert traces(step) == 1


def test_float_that_python_branches_on_is_guarded():
    model = Model()
    step = warmed(model, lambda inputs: {"y": inputs["x"] * (10 if model.scale > 1 else 20)})
    model.scale = 0.5
    assert step(X)["y"][0, 0] == 20
    model.scale = 2.0
    assert step(X)["y"][0, 0] == 10
    assert traces(step) == 2


def test_value_that_keeps_changing_ends_in_eager_with_its_name():
    model = Model()
    step = warmed(model)
    with pytest.warns(CaptureWarning, match="`table` keeps changing.*self.table.tolist") as caught:
        for value in range(20):
            model.table[0] = value
            np.testing.assert_allclose(step(X)["y"], eager(model), rtol=1e-5)
    assert len(caught) == 1


def test_frozen_parameter_is_noticed():
    model = Model()

    def descend(inputs):
        free = [p for p in model.parameters() if p.requires_grad]
        for p, grad in zip(free, torch.autograd.grad(model(inputs)["y"].sum(), free), strict=True):
            p.data.sub_(grad)
        return {}

    step = warmed(model, descend)
    bias = model.layer.bias.requires_grad_(False).clone()
    step(X)
    assert torch.equal(model.layer.bias, bias)


def test_changed_closure_is_seen_at_once_however_small_the_change():
    model, factor = Model(), [1.0]
    step = warmed(model, lambda inputs: {"y": inputs["x"] * factor[0]})
    factor[0] = 1.00001
    assert step(X)["y"][0, 0] == np.float32(1.00001)


def test_periodic_check_catches_what_the_guards_would_miss(monkeypatch):
    monkeypatch.setattr(Guards, "broken", lambda guards: None)
    model, factor = Model(), [1.0]
    step = warmed(model, lambda inputs: {"y": inputs["x"] * factor[0]})
    factor[0] = 1.00001
    with pytest.warns(CaptureWarning, match="fault in rlkit"):
        results = [step(X)["y"][0, 0] for _ in range(CHECK_EVERY)]
    assert results[-1] == np.float32(1.00001)


def test_checks_have_no_side_effects():
    model = Model()
    step = CapturedStep(lambda inputs: {"total": model.total.add_(inputs["x"].abs_()[0, 0])}, model)
    assert [step(X)["total"] for _ in range(CHECK_EVERY + 2)] == [*range(1, CHECK_EVERY + 3)]
    assert X["x"][0, 1] == -2


def test_tracing_leaves_the_sign_of_a_zero_as_it_was():
    owner = nn.Module()
    owner.zero = nn.Buffer(torch.zeros(()))
    step = CapturedStep(lambda inputs: {"y": inputs["x"][0, 0].copysign(owner.zero.neg_())}, owner)
    assert [step(X)["y"] for _ in range(5)] == [-1, 1, -1, 1, -1]


def test_wrong_native_result_is_never_returned(monkeypatch):
    monkeypatch.setitem(pointwise.ARITHMETIC, "mul", lambda a, b: a + b)
    model = Model()
    step = CapturedStep(lambda inputs: {"total": model.total.add_(inputs["x"][1, 1] * 3)}, model)
    with pytest.warns(CaptureWarning, match="differ from eager"):
        assert [step(X)["total"] for _ in range(3)] == [12, 24, 36]


def _count(model, x):
    model.power += 1
    return x * model.power


def _log(model, x):
    model.factors.append(1.0)
    return x * len(model.factors)


DECLINED = {
    "branches on data": lambda model, x: x if x.sum() > 0 else -x,
    "`numpy`": lambda model, x: torch.tensor(x.numpy() * 2),
    "`tolist`": lambda model, x: torch.tensor(x.tolist()),
    "indexes with a mask": lambda model, x: x[x > 0],
    "changes `power`": _count,
    "changes `factors`": _log,
}


@pytest.mark.parametrize("reason", DECLINED)
def test_step_that_cannot_be_captured_runs_eagerly_with_one_warning(reason):
    def run(capture):
        model = Model()

        def function(inputs):
            return {"y": DECLINED[reason](model, inputs["x"] + model.total.add_(1))}

        step = CapturedStep(function, model, capture=capture)
        return [step(X)["y"].tolist() for _ in range(12)], step.report()

    with pytest.warns(CaptureWarning, match=reason) as caught:
        results, report = run(True)
    assert len(caught) == 1
    assert results == run(False)[0]
    assert report.startswith("eager") and reason in report


def test_hook_runs_on_every_call_and_capture_returns_when_it_is_removed():
    model, seen = Model(), []
    step = warmed(model)
    handle = model.layer.register_forward_hook(lambda *args: seen.append(1))
    with pytest.warns(CaptureWarning, match=r"changes `seen`.*seen.append"):
        step(X), step(X)
    seen.clear()
    step(X), step(X)
    assert len(seen) == 2
    handle.remove()
    step(X)
    assert step.report().startswith("native")


def test_failed_requirement_stops_the_step_before_its_writes():
    model = Model()

    def function(inputs):
        require(inputs["x"].isfinite().all(), lambda: KeyError("not finite"))
        model.total.add_(1)
        return {}

    bad = {"x": X["x"] * np.float32("nan")}
    step = CapturedStep(function, model)
    for good_calls in range(8):
        with pytest.raises(KeyError, match="not finite"):
            step(bad)
        assert model.total == good_calls
        step(X)


@pytest.mark.parametrize("bad", [3, -4, 2**40])
def test_index_out_of_range_is_an_error(bad):
    step = CapturedStep(lambda inputs: {"y": torch.arange(3)[inputs["i"]]}, nn.Module())
    for _ in range(5):
        assert step({"i": np.array([2, -3])})["y"].tolist() == [2, 0]
    with pytest.raises(IndexError, match="out of range"):
        step({"i": np.array([0, bad])})


def test_integer_division_by_zero_is_an_error_and_not_a_crash():
    step = CapturedStep(lambda inputs: {"y": inputs["a"] // inputs["b"]}, nn.Module())
    for _ in range(5):
        step({"a": np.array([7]), "b": np.array([2])})
    assert step({"a": np.array([-(2**63)]), "b": np.array([-1])})["y"] == -(2**63)
    with pytest.raises(IndexError, match="division by zero"):
        step({"a": np.array([7]), "b": np.array([0])})


def test_noise_equals_eager_and_leaves_the_global_generator_alone():
    def run(capture):
        model = nn.Dropout(0.5)

        def function(inputs):
            x = inputs["x"].repeat(5, 4)
            noise = torch.randn_like(x.t()).t() + torch.rand(8) + torch.randint(2, 9, (10, 1))
            return {"y": model(x) + noise}

        generator = torch.Generator().manual_seed(1)
        step = CapturedStep(function, model, capture=capture, generator=generator)
        return np.array([step(X)["y"] for _ in range(8)])

    state = torch.get_rng_state()
    captured = run(True)
    np.testing.assert_allclose(captured, run(False), atol=1e-5)
    assert not np.allclose(captured[-1], captured[-2])
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("capture", [True, False])
def test_users_settings_are_left_as_they_were(capture):
    model, threads = Model().eval(), torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        with torch.inference_mode():
            warmed(model, capture=capture, training=True)
            assert torch.is_inference_mode_enabled()
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(threads)
    assert not model.layer.training
    assert "__getattribute__" not in vars(nn.Module)
    assert torch.distributions.Distribution._validate_args


def test_outputs_are_fresh_and_inputs_may_have_any_layout():
    step = CapturedStep(lambda inputs: {"out": {"y": inputs["in"]["x"] + 1}}, nn.Module())
    arrays = [np.arange(6, dtype=np.uint16).reshape(2, 3).T[::-1] + n for n in range(6)]
    results = [step({"in": {"x": array}})["out"]["y"] for array in arrays]
    np.testing.assert_array_equal(results, np.array(arrays) + 1)


def test_threads_that_share_a_step_get_their_own_results():
    step = CapturedStep(lambda inputs: {"y": inputs["x"] * 2}, nn.Module())
    wrong = []

    def work(value):
        x = np.full(1000, value, np.float32)
        wrong.extend(value for _ in range(300) if (step({"x": x})["y"] != 2 * value).any())

    threads = [threading.Thread(target=work, args=(n,)) for n in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not wrong
    assert step.report().startswith("native")


def test_damaged_or_unwritable_cache_is_harmless(tmp_path, monkeypatch):
    monkeypatch.setenv("RLKIT_CACHE_DIR", str(tmp_path))
    assert compiler._cached("key", lambda: b"first") == b"first"
    assert compiler._cached("key", lambda: b"second") == b"first"
    (tmp_path / "key").write_bytes((tmp_path / "key").read_bytes()[:-1])
    assert compiler._cached("key", lambda: b"third") == b"third"
    (tmp_path / "other").write_bytes((tmp_path / "key").read_bytes())
    assert compiler._cached("other", lambda: b"its own") == b"its own"
    monkeypatch.setenv("RLKIT_CACHE_DIR", str(tmp_path / "key" / "below a file"))
    assert compiler._cached("key", lambda: b"fourth") == b"fourth"
