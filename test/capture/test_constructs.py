"""The table of docs/operations.md: each construct runs as it says, and equals eager PyTorch.

`python -m test.capture.test_constructs` writes the table anew.
"""

import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from rlkit.capture import CapturedStep
from test.capture.constructs import CONSTRUCTS

PAGE = Path(__file__).parents[2] / "docs" / "operations.md"
NAMES = {"torch": torch, "nn": nn, "F": nn.functional, "D": torch.distributions}
SHAPES = {"x": (6, 8), "y": (6, 8), "sequence": (2, 3, 8), "image": (2, 4, 6, 6)}
CASES = {
    topic: [("", case) if isinstance(case, str) else case for case in cases]
    for topic, cases in CONSTRUCTS.items()
}
ALL = [case for cases in CASES.values() for case in cases]


def run(layer_source, expression, capture):
    """Results, gradients and the layer's buffers over five calls, and the report."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        layer = eval(layer_source or "nn.Module()", dict(NAMES))
    function = eval(f"lambda layer, {', '.join(SHAPES)}, action, mask: {expression}", dict(NAMES))

    def forward_and_backward(inputs):
        tensors = [inputs[name].requires_grad_() for name in SHAPES]
        result = function(layer, *tensors, inputs["action"], inputs["mask"])
        outputs = {"result": result}
        if result.requires_grad:
            weights = torch.arange(result.numel()).view(result.shape) % 3 - 0.7
            sources = [*tensors, *layer.parameters()]
            found = torch.autograd.grad(result, sources, weights, allow_unused=True)
            outputs |= {str(n): grad for n, grad in enumerate(found) if grad is not None}
        return outputs

    rng, generator, seen = np.random.default_rng(0), torch.Generator().manual_seed(0), []
    step = CapturedStep(forward_and_backward, layer, capture=capture, generator=generator)
    for _ in range(5):
        inputs = {name: rng.standard_normal(shape, np.float32) for name, shape in SHAPES.items()}
        inputs |= {"action": rng.integers(8, size=6), "mask": rng.random((6, 8)) < 0.4}
        seen += [*step(inputs).values(), *(buffer.numpy().copy() for buffer in layer.buffers())]
    return seen, step.report()


def checked_row(layer, expression):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        (got, report), (want, _) = run(layer, expression, True), run(layer, expression, False)
    for ours, theirs in zip(got, want, strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-4, 2e-5 * (1 + np.abs(theirs).max()))
    how, _, detail = report.partition(",")
    if how == "partly native":
        how += ": " + detail.partition("PyTorch runs ")[2]
    elif how == "eager":
        assert "on data" in detail, report
    construct = f"`{layer}`, as `{expression}`" if layer else f"`{expression}`"
    return f"| {construct} | {how} |"


def rows_of_the_page():
    return [line for line in PAGE.read_text().splitlines() if line.startswith("| `")]


@pytest.mark.parametrize("number", range(len(ALL)), ids=[layer or use for layer, use in ALL])
def test_construct_equals_eager_and_runs_as_the_docs_say(number):
    assert checked_row(*ALL[number]) == rows_of_the_page()[number]


def test_docs_list_no_other_constructs():
    assert len(rows_of_the_page()) == len(ALL)


if __name__ == "__main__":
    parts = [PAGE.read_text().partition("\n## ")[0].rstrip()]
    for topic, cases in CASES.items():
        rows = "\n".join(checked_row(*case) for case in cases)
        parts.append(f"## {topic}\n\n| Construct | Runs |\n|---|---|\n{rows}")
    PAGE.write_text("\n\n".join(parts) + "\n")
