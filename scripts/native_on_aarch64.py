"""Native steps against eager PyTorch, few enough for an emulator. `check-aarch64` runs this."""

import platform
import warnings

import numpy as np
import torch
from torch import nn

from rlkit.capture import CapturedStep
from rlkit.capture.cpu.pool import thread_pool
from rlkit.capture.cpu.processor import host
from rlkit.errors import CaptureWarning

CALLS = 6  # the first three are checked and made in Python, and the rest are one native call


def operations(inputs):
    x, index = inputs["x"], inputs["index"]
    return {
        "elementary": x.tanh() + x.exp() + x.abs().log1p() + x.erf() + x.sin() + x.sigmoid(),
        "softmax": x.log_softmax(1),
        "sorted": x.sort(0).values,
        "position": x.argmax(1),
        "picked": x[index].sum(0),
        "added": torch.zeros(5, 21).index_add(0, index % 5, x[: len(index)]),
        "double": (x.double() @ x.double().T / 21).tanh(),
        "integers": (index * 7 - 20) // 3,
        "from_pytorch": torch.linalg.inv(x[:4, :4] + 9 * torch.eye(4)),
    }


def check_operations(rng):
    steps = [CapturedStep(operations, nn.Module(), capture=capture) for capture in (True, False)]
    for _ in range(CALLS):
        inputs = {"x": rng.standard_normal((19, 21), np.float32), "index": rng.integers(19, size=9)}
        got, want = (step(inputs) for step in steps)
        for key in want:
            np.testing.assert_allclose(got[key], want[key], 1e-4, 1e-5, err_msg=key)
    try:
        steps[0](inputs | {"index": inputs["index"] + 19})
    except IndexError:
        print(f"operations equal eager's, and a bad index is refused: {steps[0].report()}")
    else:
        raise AssertionError("A bad index was not refused.")


def trained(x, **options):
    """The weights of two critics after some steps of gradient descent, and how the step ran."""
    torch.manual_seed(0)
    owner = nn.ModuleList(
        nn.Sequential(nn.Linear(7, 100), nn.Tanh(), nn.Linear(100, 90), nn.ReLU(), nn.Linear(90, 1))
        for _ in range(2)
    )

    def descend(inputs):
        loss = sum((critic(inputs["x"]) - inputs["x"][:, :1]).square().mean() for critic in owner)
        weights = list(owner.parameters())
        gradients = torch.autograd.grad(loss, weights)
        with torch.no_grad():
            for weight, gradient in zip(weights, gradients, strict=True):
                weight.sub_(owner.lr * gradient)
        return {"loss": loss}

    step = CapturedStep(descend, owner, **options)
    for call in range(CALLS):
        owner.lr = 0.1 / (1 + call)
        step({"x": x})
    return nn.utils.parameters_to_vector(owner.parameters()), step.report()


def check_training(rng):
    x = rng.standard_normal((260, 7), np.float32)
    eager, _ = trained(x, capture=False, threads=1)
    (one, _), (two, report) = (trained(x, threads=threads) for threads in (1, 2))
    assert thread_pool()._seats == 2, "No second thread has started. This check needs two cores."
    assert torch.equal(one, two)
    torch.testing.assert_close(two, eager)
    print(f"one and two threads train the same bits, and eager's weights: {report}")


if __name__ == "__main__":
    warnings.simplefilter("error", CaptureWarning)
    vectors = f"{host().registers} vectors of {host().vector_bytes} bytes"
    print(f"{platform.machine()}, {host().name}, {vectors}, torch {torch.__version__}", flush=True)
    check_operations(np.random.default_rng(0))
    check_training(np.random.default_rng(1))
