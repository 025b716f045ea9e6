"""A step that is bound to its caller's arrays does all that a plain call does."""

import threading

import numpy as np
import pytest
import torch
from torch import nn

from rlkit.capture import CapturedStep, require
from rlkit.capture.bound import BoundStep, Noise
from rlkit.errors import CaptureWarning

pytestmark = pytest.mark.filterwarnings("error::rlkit.errors.CaptureWarning")


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.sign = 2.0, 1

    def forward(self, inputs):
        require((inputs["obs"]["x"] < 100).all(), lambda: KeyError("too large"))
        total = inputs["state"] + inputs["obs"]["x"].mul_(self.scale) * self.sign
        return {"state": total, "out": {"legal": total * inputs["mask"]}}


def arrays(dtype=np.float32):
    x = np.array([1, 9, 2, 9, 3], dtype)[::2]
    return {
        "obs": {"x": x},
        "mask": np.array([True, False, True]),
        "state": np.zeros(3, np.float32),
    }


@pytest.mark.parametrize(
    ("capture", "dtype", "pad_to"),
    [(True, np.float32, None), (True, np.float16, 8), (False, np.float32, 4)],
)
def test_state_carries_itself_and_changes_take_effect_at_once(capture, dtype, pad_to):
    model, inputs = Counter(), arrays(dtype)
    step = CapturedStep(model, model, capture=capture)
    bound = step.bind(inputs, {"state": inputs["state"]}, pad_to=pad_to)
    legal, expected = bound.run()["out"]["legal"], np.float32([2, 4, 6])
    for call in range(15):
        inputs["obs"]["x"][0], model.scale = call, [0.5, 3, np.float64(2)][call % 3]
        model.sign = 1 if call < 7 else -1
        expected += np.float32([call, 2, 3]) * model.scale * model.sign
        assert bound.run()["out"]["legal"] is legal
        assert inputs["state"].tolist() == expected.tolist()
        assert legal.tolist() == [expected[0], 0, expected[2]]
    assert step.report().startswith("native" if capture else "eager")


def test_a_warm_call_runs_no_python_and_a_failed_one_writes_nothing(monkeypatch):
    model, inputs = Counter(), arrays()
    bound = CapturedStep(model, model).bind(inputs, {"state": inputs["state"]})
    for _ in range(3):
        bound.run()
    monkeypatch.delattr(BoundStep, "_finish_in_python")
    inputs["obs"]["x"][0] = 100
    with pytest.raises(KeyError, match="too large"):
        bound.run()
    inputs["obs"]["x"][0], model.scale = 1, 1.0
    assert bound.run()["state"].tolist() == [7, 14, 21]


def test_noise_is_numpys_and_is_drawn_once_in_each_run():
    rng, reference = np.random.default_rng(3), np.random.default_rng(3)
    inputs = {kind: np.zeros((3, 1), np.float32) for kind in ("uniform", "normal")}
    step = CapturedStep(lambda inputs: {"y": inputs["uniform"] + inputs["normal"]}, nn.Module())
    bound = step.bind(inputs, noise=[Noise(rng, *pair) for pair in inputs.items()], pad_to=4)
    for _ in range(10):
        draws = [f((3, 1), np.float32) for f in (reference.random, reference.standard_normal)]
        np.testing.assert_array_equal(bound.run()["y"], sum(draws))
        assert rng.integers(100) == reference.integers(100)


def test_a_binding_follows_its_step_into_eager_pytorch():
    step = CapturedStep(lambda inputs: {"y": inputs["x"].sum()}, nn.Module())
    bound = step.bind({"x": np.ones(2)})
    assert [bound.run()["y"].item() for _ in range(5)] == [2] * 5
    with pytest.warns(CaptureWarning, match="a reason"):
        step._give_up("a reason")
    step._function = lambda inputs: {"y": -inputs["x"].sum()}
    assert bound.run()["y"] == -2


def test_bindings_in_threads_share_one_trace_and_get_their_own_results():
    step = CapturedStep(lambda inputs: {"y": inputs["x"] * 2 + 0 * torch.rand(1)}, nn.Module())
    wrong = []

    def work(value):
        bound = step.bind({"x": np.full(1000, value, np.float32)})
        wrong.extend(value for _ in range(300) if (bound.run()["y"] != 2 * value).any())

    threads = [threading.Thread(target=work, args=(n,)) for n in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not wrong and [len(traces) for traces in step._programs.values()] == [1]


def test_a_native_run_waits_for_a_thread_that_is_using_the_trace():
    step, x = CapturedStep(lambda inputs: {"y": inputs["x"] * 2}, nn.Module()), np.ones(2)
    bound = step.bind({"x": x})
    for _ in range(5):
        outputs = bound.run()
    assert bound._unlocked is not None
    x += 1
    with step._lock:
        (thread := threading.Thread(target=bound.run)).start()
        thread.join(0.1)
        assert thread.is_alive() and outputs["y"].tolist() == [2, 2]
    thread.join()
    assert bound.outputs["y"].tolist() == [4, 4]


def test_arrays_that_do_not_fit_are_refused():
    step, x = CapturedStep(lambda inputs: {"y": inputs["x"]}, nn.Module()), {"x": np.ones(2)}
    with pytest.raises(TypeError, match="not to a list"):
        step.bind({"x": [1.0]})
    with pytest.raises(ValueError, match="cannot be padded"):
        step.bind(x, pad_to=1)
    with pytest.raises(ValueError, match="float32"):
        step.bind(x, noise=[Noise(np.random.default_rng(0), "uniform", x["x"])])
    with pytest.raises(ValueError, match=r"'y' has shape \(2,\)"):
        step.bind(x, {"y": np.ones(3)}).run()
    with pytest.raises(ValueError, match="no output 'z'"):
        step.bind(x, {"z": np.ones(2)}).run()


def test_a_call_sees_its_inputs_in_the_order_of_their_keys():
    step = CapturedStep(lambda inputs: {"y": torch.cat([*inputs["obs"].values()])}, nn.Module())
    parts = {"a": np.zeros(1), "b": np.ones(1)}
    for keys in ["ab"] * 8 + ["ba", "ab"] * 8:
        result = step({"obs": {key: parts[key] for key in keys}})
        assert result["y"].tolist() == [float(key == "b") for key in keys]
    assert not step.report().startswith("eager")
