"""Batch renormalisation."""

import pytest
import torch
from torch import nn

from rlkit.nn.mlp import MLP
from rlkit.nn.renorm import BatchRenorm, renormalized, running_statistics
from rlkit.testing import assert_close


def output_and_gradient(layer, x):
    x = x.clone().requires_grad_()
    y = layer(x)
    return y.detach(), torch.autograd.grad((y * torch.arange(len(x))[:, None] ** 2).sum(), x)[0]


@pytest.mark.parametrize("seed", range(3))
def test_it_is_batch_normalisation_while_it_warms_up(seed):
    x = torch.randn(6, 4, generator=torch.Generator().manual_seed(seed)) * 3 + 2
    ours, theirs = BatchRenorm(4, 0.1, warmup=1), nn.BatchNorm1d(4, eps=1e-3)
    assert_close(output_and_gradient(ours, x), output_and_gradient(theirs, x), atol=1e-4)
    assert_close(ours.running_mean, theirs.running_mean, atol=1e-6)
    assert not torch.allclose(ours(x), theirs(x), atol=0.1)


@pytest.mark.parametrize(
    ("mean", "spread", "ratio", "shift"), [(3, 2, 2, 3), (9, 4, 3, 5), (-9, 0.25, 1 / 3, -5)]
)
def test_afterwards_a_bounded_correction_without_gradient_applies(mean, spread, ratio, shift):
    standard = torch.tensor([[-1.4], [-0.2], [0.2], [1.4]])
    layer, x = BatchRenorm(1, 0.5, warmup=0, eps=0.0), standard * spread + mean
    y, gradient = output_and_gradient(layer, x)
    assert_close(y, standard * ratio + shift, atol=1e-4)
    assert_close(gradient, ratio * output_and_gradient(nn.BatchNorm1d(1), x)[1], atol=1e-2)
    statistics = layer.running_mean.item(), layer.running_var.item()
    assert statistics == pytest.approx((mean / 2, (1 + spread**2) / 2))


def test_running_statistics_are_read_and_not_changed_outside_training():
    layer, x = BatchRenorm(1, 0.5, warmup=9, eps=0.0), torch.tensor([[5.0], [7.0]])
    layer.running_mean.fill_(1)
    layer.running_var.fill_(4)
    with running_statistics():
        assert layer(x).tolist() == [[2], [3]]
    assert layer.eval()(x).tolist() == [[2], [3]]
    assert layer.train()(x).tolist() == [[-1], [1]]


def test_an_mlp_is_normalised_throughout_and_another_body_at_its_ends():
    def sizes(body):
        layers = renormalized(body, 3, 0.1, 0)
        return [len(each.bias) if isinstance(each, BatchRenorm) else None for each in layers]

    assert sizes(MLP(3, (4, 5))) == [3, None, None, 4, None, None, 5]
    assert sizes(nn.Linear(3, 7)) == [3, None, 7]
