import pytest
import torch

from rlkit.policy.losses import huber, quantile_huber_loss


@pytest.mark.parametrize("kappa", [0.5, 1.0, 3.0])
def test_huber_has_the_values_and_gradients_of_pytorchs(kappa):
    error = torch.linspace(-4, 4, 33, requires_grad=True)
    ours = huber(error, kappa)
    theirs = torch.nn.functional.huber_loss(error, torch.zeros(33), reduction="none", delta=kappa)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), error) for y in (ours, theirs)))


def test_quantile_loss_matches_values_worked_by_hand():
    quantiles, targets = torch.tensor([[0.0, 2.0]]), torch.tensor([[0.5, -1.0, 4.0]])
    # At 1/4 the errors are 0.5, -1 and 4; at 3/4 they are -1.5, -3 and 2.
    low = 0.25 * 0.125 + 0.75 * 0.5 + 0.25 * 3.5
    high = 0.25 * 1.0 + 0.25 * 2.5 + 0.75 * 1.5
    assert quantile_huber_loss(quantiles, targets).tolist() == pytest.approx([(low + high) / 6])


def test_quantile_loss_takes_given_fractions_and_threshold():
    loss = quantile_huber_loss(torch.zeros(1), torch.tensor([1.0, -3.0]), torch.tensor([0.9]), 2.0)
    assert loss.item() == pytest.approx((0.9 * 0.5 + 0.1 * 4.0) / 2 / 2)


def test_quantile_loss_is_flat_at_the_true_quantiles():
    targets = (torch.arange(1000) + 0.5) / 10
    quantiles = torch.tensor([12.5, 37.5, 62.5, 87.5], requires_grad=True)
    quantile_huber_loss(quantiles, targets, kappa=0.01).backward()
    assert quantiles.grad.abs().max() < 1e-6


def test_quantile_loss_shares_one_target_among_several_critics():
    generator = torch.Generator().manual_seed(0)
    quantiles = torch.randn(3, 5, 4, generator=generator)
    targets = torch.randn(5, 7, generator=generator)
    each = torch.stack([quantile_huber_loss(critic, targets) for critic in quantiles])
    torch.testing.assert_close(quantile_huber_loss(quantiles, targets), each)
