"""benchmarks/gpu.py, which `make check-gpu` runs."""

import sys
from pathlib import Path

import pytest
import torch

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))

import gpu


def test_it_says_that_there_is_no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match=r"There is no GPU here .* nothing was tested"):
        gpu.main([])


@pytest.mark.parametrize(
    ("passes", "how", "fault"), [(False, "native", "tests failed"), (True, "eager", "ran eagerly")]
)
def test_a_failed_test_or_an_eager_step_fails_it(passes, how, fault, monkeypatch, capsys):
    monkeypatch.setattr(gpu, "run_tests", lambda device: passes)
    monkeypatch.setitem(gpu.WORKLOADS, "ppo", lambda device, capture, seconds: (1 + capture, how))
    with pytest.raises(SystemExit, match=fault):
        gpu.main(["--device", "cpu", "--only", "ppo"])
    assert f"| ppo | 2 | 1 | 2 | {how} |" in capsys.readouterr().out
