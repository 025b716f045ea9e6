"""Whatever a step reads or changes in Python, captured equals eager at every call."""

import builtins
import gc
import operator
import random
import signal
import sys
import time
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from rlkit.capture import CapturedStep, program
from rlkit.capture.trace.observer import Observer
from rlkit.errors import CaptureWarning
from test.capture.python_state import EFFECTS, GUARDED, QUIET_EFFECTS, UNGUARDED, compare

pytestmark = pytest.mark.filterwarnings("error::rlkit.errors.CaptureWarning")

X = {"x": np.float32([1, -2, 3])}


@pytest.fixture
def unchecked(monkeypatch):
    """With no check against eager PyTorch to fall back on, only the guards keep a step right."""
    monkeypatch.setattr(program.Program, "run_checked", program.Program.run)


def traces(step):
    return sum(map(len, step._programs.values()))


@pytest.mark.parametrize("name", GUARDED)
def test_read_is_native_and_current(name, unchecked):
    read, write = GUARDED[name]
    step = compare([f"y = y * {read}"], [""] * 4 + [f"v = 2.0; {write}", f"v = 0.5; {write}"])
    assert step.report().startswith("native")


@pytest.mark.parametrize("name", UNGUARDED)
def test_read_that_cannot_be_guarded_is_eager_from_the_first_call(name):
    read, write = UNGUARDED[name]
    assert compare([f"y = y * {read}"], [""]).report().startswith("eager, because it ")
    compare([f"y = y * {read}"], [""] * 4 + [f"v = 2.0; {write}"])


@pytest.mark.parametrize("name", EFFECTS)
def test_side_effect_is_eager_from_the_first_call_and_happens_once_in_each(name):
    assert compare([EFFECTS[name]], [""]).report().startswith("eager, because ")
    compare([EFFECTS[name]], [""] * 11)


@pytest.mark.parametrize("name", QUIET_EFFECTS)
def test_side_effect_that_shows_only_at_times_is_never_missed(name):
    change = "flag = 0; GLOBAL = owner.beta = {}; seen.clear()"
    compare(
        [QUIET_EFFECTS[name]], [c for v in (0.5, 2.0, 0.7) for c in [""] * 4 + [change.format(v)]]
    )


def check_random_step(seed):
    r = random.Random(seed)
    reads = r.sample(list(GUARDED.values()), r.randint(1, 5))
    reads += r.sample(list(UNGUARDED.values()), r.random() < 0.1)
    forms = ["y = y * {}", "y = y + (1 - {}) / 2", "y = y.tanh() - {} * x"]
    statements = [r.choice(forms).format(f"({read})") for read, _ in reads]
    statements += r.sample(list(EFFECTS.values()), r.random() < 0.2)
    statements += r.sample(list(QUIET_EFFECTS.values()), r.random() < 0.4)
    if r.random() < 0.3:  # the step itself changes what it reads
        write = r.choice([write for _, write in reads if "." in write.partition("=")[0]] or [""])
        statements.append(f"v = {r.choice(['1.0', '2.0', 'owner.beta'])}; {write}")
    r.shuffle(statements)
    writes = [write for _, write in reads] + ["flag = GLOBAL = v", "owner.beta = v", "seen.clear()"]
    rate = r.choice([0.15, 0.3, 1])
    changes = [
        f"v = {r.choice([0.5, 1.0, 2.0, r.uniform(0, 2)])}; {r.choice(writes)}"
        if r.random() < rate
        else ""
        for _ in range(16)
    ]
    return compare(statements, changes)


@pytest.mark.parametrize("seed", range(30))
def test_random_step_equals_eager_at_every_call(seed, request):
    if seed % 2:
        request.getfixturevalue("unchecked")
    check_random_step(seed)


@pytest.mark.parametrize(
    "name", ["global", "argparse", "slot", "inherited", "closure", "deep", "owner's config"]
)
def test_float_that_anneals_becomes_an_input(name):
    read, write = GUARDED[name]
    changes = [f"v = {1 - call / 30}; {write}" for call in range(30)]
    step = compare([f"y = y * {read} + (1 - {read}) ** 2"], changes)
    assert step.report().startswith("native") and traces(step) == 2


def test_float_gives_the_same_bits_as_a_constant_and_as_an_input():
    def results(values):
        args = SimpleNamespace()

        def function(inputs):
            weight = args.beta
            weight *= 0.3
            loss = (inputs["x"] * (1 - args.beta)).sum()
            return {"y": loss * weight + inputs["x"].double() * args.beta, "loss": loss / weight}

        step = CapturedStep(function, nn.Module())
        for args.beta in values:
            outputs = step(X)
        assert step.report().startswith("native")
        return outputs["y"].tolist(), outputs["loss"]

    assert results([0.1, 0.2, 0.9999]) == results([0.9999])


def test_unread_part_of_a_config_may_change_freely():
    owner = nn.Module()
    owner.args, table = SimpleNamespace(beta=2.0, step=0), {"beta": 3.0, "step": 0}
    step = CapturedStep(lambda inputs: {"y": inputs["x"] * owner.args.beta * table["beta"]}, owner)
    for call in range(20):
        owner.args.step = table["step"] = call
        assert step(X)["y"].tolist() == [6, -12, 18]
    assert traces(step) == 1


def test_get_reads_only_its_own_entry_of_a_dict():
    table = {"beta": 3.0, "rng": np.random.default_rng(0)}
    step = CapturedStep(lambda inputs: {"y": inputs["x"] * table.get("beta", 1)}, nn.Module())
    for table["call"], table["beta"] in enumerate([3.0] * 6 + [2.0] * 6):
        assert step(X)["y"][0] == table["beta"]
    assert traces(step) == 2


def test_default_dtype_is_the_present_one():
    step = CapturedStep(lambda inputs: {"y": inputs["x"] * torch.ones(3)}, nn.Module())
    try:
        for dtype in [torch.float32] * 5 + [torch.float64] * 5 + [torch.float32]:
            torch.set_default_dtype(dtype)
            assert step(X)["y"].itemsize == dtype.itemsize
    finally:
        torch.set_default_dtype(torch.float32)
    assert step.report().startswith("native")


def test_autocast_holds_only_for_the_calls_inside_it():
    layer = nn.Linear(3, 8)

    def function(inputs):
        return {"y": layer(inputs["x"]).float()}

    step, eager = CapturedStep(function, layer), CapturedStep(function, layer, capture=False)
    for enabled in [False] * 5 + [True] * 5 + [False]:
        layer.bias.data.add_(0.25)
        with torch.autocast("cpu", enabled=enabled):
            got = torch.from_numpy(step(X)["y"])
            np.testing.assert_allclose(got, eager(X)["y"], atol=0.05 if enabled else 1e-5)
        assert torch.equal(got, got.bfloat16().float()) == enabled
    assert step.report().startswith("native")


def test_effect_in_a_branch_that_is_not_taken_does_no_harm(capsys):
    options = SimpleNamespace(debug=False)

    def function(inputs):
        if options.debug:
            print("step")
        return {"y": nn.Softmax(0)(inputs["x"])}

    step = CapturedStep(function, nn.Module())
    for _ in range(5):
        step(X)
    assert step.report().startswith("native")
    options.debug = True
    with pytest.warns(CaptureWarning, match="calls `print`"):
        step(X), step(X)
    assert capsys.readouterr().out == "step\nstep\n"


def test_step_inside_a_step_runs_once_per_call():
    model = nn.Module()
    model.register_buffer("total", torch.zeros(()))
    inner = CapturedStep(lambda inputs: {"total": model.total.add_(1)}, model)
    outer = CapturedStep(lambda inputs: inner(X), nn.Module())
    with pytest.warns(CaptureWarning, match="eager") as caught:
        assert [outer(X)["total"] for _ in range(6)] == [1, 2, 3, 4, 5, 6]
    assert len(caught) == 1 and inner.report().startswith("native")


def test_watching_leaves_python_as_it_was_even_if_the_step_fails():
    def tracer(frame, event, arg):
        return None

    outer, before = sys.gettrace(), dict(vars(builtins))
    sys.settrace(tracer)
    try:
        with pytest.raises(KeyError):
            CapturedStep(lambda inputs: inputs["absent"], nn.Module())(X)
        assert sys.gettrace() is tracer
    finally:
        sys.settrace(outer)
    assert vars(builtins) == before and gc.isenabled()
    assert "__getattribute__" not in vars(nn.Module)


def test_another_tracer_sees_a_return_for_each_call_that_it_saw():
    stack, strays = [], []

    def tracer(frame, event, arg):
        if event == "call":
            stack.append(frame)
        elif event == "return" and stack.pop() is not frame:
            strays.append(frame.f_code.co_name)
        return tracer

    step, outer = CapturedStep(lambda inputs: {"y": inputs["x"] * 2}, nn.Module()), sys.gettrace()
    sys.settrace(tracer)
    try:
        step(X)
    finally:
        sys.settrace(outer)
    assert not strays and not stack and step.report().startswith("native")


def test_change_by_code_that_python_has_specialised_is_seen():
    class Config:
        def __init__(self):
            self.sign = 1

    def assign(config, sign):
        for _ in range(100):
            config.sign = sign

    config = Config()
    step = CapturedStep(lambda inputs: {"y": inputs["x"] * config.sign}, nn.Module())
    for sign in ([1] * 5 + [-1] * 5) * 3:
        assign(Config(), sign), assign(config, sign)
        assert step(X)["y"][0] == sign


def test_signal_that_arrives_during_a_step_is_no_effect_of_it():
    heard = []

    def step():
        yield

    running, observer = step(), Observer(step, print)
    acts = map(operator.call, [partial(signal.raise_signal, signal.SIGUSR1), running.__next__])
    outer = signal.signal(signal.SIGUSR1, lambda number, frame: heard.append(time.time()))
    try:
        observer.watch(partial(list, acts))
    finally:
        signal.signal(signal.SIGUSR1, outer)
    assert len(heard) == 1 and observer.refusal is None
