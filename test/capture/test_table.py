"""Rows that repeat, branch, count and draw."""

import threading
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from rlkit.capture import CapturedStep
from rlkit.capture.noise import add_numpy_draw, add_torch_draw
from rlkit.capture.series import Series
from rlkit.capture.table import Slot, Table


def test_a_loop_reads_branches_counts_and_stops_where_its_series_ends():
    read, counts, left = Series(np.zeros((), np.int64)), {"odd": 0}, np.array(9)
    written = Series(read.cell, 9)
    read.load(np.array([1, 0, 1, 1]))
    odd, rows, table = Table(), Table(), Table()
    odd.increase(counts, "odd", np.array(10))
    read.add_read(rows)
    rows.switch(read.cell, [Table(), odd])
    written.add_write(rows)
    table.repeat(left, rows)
    assert table.runner()() == 1
    assert (counts["odd"], left, written.take().tolist()) == (30, 5, [1, 0, 1, 1])


def test_an_attempt_is_finished_in_python_unless_it_raised_and_frees_its_lock():
    slot, lock, seen, rows, table = Slot(), threading.Lock(), [], Table(), Table()
    rows.call(lambda: seen.append(lock.locked() and 1 / (4 - len(seen))))
    rows.stop()

    def finish():
        seen.append(slot.stopped)
        slot.use(rows, lock)

    table.attempt(slot, finish)
    run = table.runner()
    assert [run(), run()] == [0, 0] and seen == [1, 1 / 3, 2]
    seen.append(0)
    with pytest.raises(ZeroDivisionError):
        run()
    assert len(seen) == 4 and not lock.locked()


def test_a_repeated_step_sees_what_a_callback_a_count_or_native_code_changes():
    owner, counts, shared = nn.Module(), {"n": 0}, np.zeros(1)
    owner.scale = 1.0
    steps = [
        lambda inputs: {"y": inputs["x"] * owner.scale},
        lambda inputs: {"y": inputs["x"] * (counts["n"] // 10)},
        lambda inputs: {"y": inputs["x"] * float(shared[0])},
    ]
    changes = [Table() for _ in steps]
    changes[0].call(lambda: setattr(owner, "scale", 2.0))
    changes[1].increase(counts, "n", np.array(20))
    changes[2].copy(shared, np.array([2.0]))
    for step, change in zip(steps, changes, strict=True):
        bound, table = CapturedStep(step, owner).bind({"x": np.ones(1)}), Table()
        for _ in range(5):
            bound.add_to(table)
        table.extend(change)
        bound.add_to(table)
        assert table.runner()() == 0 and bound.outputs["y"] == 2


def test_other_threads_run_beside_a_long_loop():
    flag, rows, table = np.zeros((), np.int64), Table(), Table()
    rows.expect(flag, 0, 0)
    table.repeat(np.array(10**10), rows)
    threading.Timer(0.01, flag.fill, [1]).start()
    assert table.runner()() == 1


def test_native_draws_are_those_of_pytorch_and_numpy():
    ours, theirs = (torch.Generator().manual_seed(5) for _ in range(2))
    rng, reference = np.random.default_rng(1), np.random.default_rng(1)
    floats, integers, doubles = torch.empty(3, 101), torch.zeros(50, dtype=torch.int64), np.zeros(7)
    table = Table()
    add_torch_draw(table, partial(floats.uniform_), ours)
    add_torch_draw(table, partial(integers.random_, -2, 7), ours)
    add_numpy_draw(table, rng, "normal", doubles)
    assert not table.calls_python
    for _ in range(5):
        table.runner()()
        assert torch.equal(floats, torch.rand(3, 101, generator=theirs))
        assert torch.equal(integers, torch.randint(-2, 7, (50,), generator=theirs))
        assert torch.equal(torch.randn(3, generator=ours), torch.randn(3, generator=theirs))
        assert doubles.tolist() == reference.standard_normal(7).tolist()
        ours.set_state(theirs.get_state())
