"""Random small networks, losses and optimisers: compiled updates equal eager ones."""

import copy
import random
from itertools import pairwise

import pytest
import torch
from torch import distributions as D
from torch import nn, optim
from torch.nn import functional as F

import rlkit

pytestmark = pytest.mark.filterwarnings("error")

ACTIVATIONS = [nn.Tanh, nn.ReLU, nn.ELU, nn.SiLU, nn.GELU, nn.LeakyReLU]
EXTRAS = [nn.Identity, nn.Identity, nn.LayerNorm, lambda width: nn.Dropout(0.2)]
LOSSES = [
    F.mse_loss,
    F.smooth_l1_loss,
    lambda y, target: F.cross_entropy(y, target.argmax(1)),
    lambda y, target: F.binary_cross_entropy_with_logits(y, target.sigmoid()),
    lambda y, target: -D.Normal(y, F.softplus(y.flip(1)) + 0.5).log_prob(target).mean(),
    lambda y, target: (D.Normal(y, 0.3).rsample().tanh() * target).mean(),
    lambda y, target: -(D.Categorical(logits=y).entropy() * target[:, 0]).mean(),
]


def random_optimizer(r, weights):
    flag = lambda: r.random() < 0.4  # noqa: E731
    common = {"lr": r.choice([1e-3, 1e-2]), "weight_decay": r.choice([0, 0.1]), "maximize": flag()}
    way = r.choice([{}, {"foreach": True}, {"fused": True}])
    groups = [{"params": weights[:1], "lr": 3e-3}, {"params": weights[1:]}] if flag() else weights
    kind = r.choice([optim.Adam, optim.AdamW, optim.SGD, optim.RMSprop])
    if kind is optim.SGD:
        return kind(
            groups, **r.choice([{}, {"momentum": 0.9, "nesterov": flag()}]), **common, **way
        )
    if kind is optim.RMSprop:
        options = {"momentum": r.choice([0, 0.5]), "centered": flag(), "foreach": flag()}
        return kind(groups, eps=1e-4, **options, **common)
    return kind(groups, eps=1e-4, amsgrad=flag(), **common, **way)


def train(seed, compiled):
    r = random.Random(seed)
    torch.manual_seed(seed)
    sizes, layers = [r.choice([2, 3, 5, 8, 17]) for _ in range(r.randint(2, 4))], []
    for inputs, outputs in pairwise(sizes):
        layers += [nn.Linear(inputs, outputs), r.choice(EXTRAS)(outputs), r.choice(ACTIVATIONS)()]
    net = nn.Sequential(*layers[:-2])
    target_net, weights, losses = copy.deepcopy(net), list(net.parameters()), r.sample(LOSSES, 2)
    parts = [weights[:2], weights[2:]] if len(weights) > 2 and r.random() < 0.5 else [weights]
    optimizers = [random_optimizer(r, part) for part in parts]
    schedulers = [optim.lr_scheduler.ExponentialLR(each, 0.9) for each in optimizers]
    clip = r.choice([None, nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_])
    pieces, set_to_none, clears_first = r.choice([1, 2]), r.random() < 0.7, r.random() < 0.7

    def update(x, target, weight):
        if clears_first:
            net.zero_grad(set_to_none)
        for part, wanted in zip(x.chunk(pieces), target.chunk(pieces), strict=True):
            with torch.no_grad():
                wanted = wanted + target_net(part)
            loss = losses[0](net(part), wanted) + weight * losses[1](net(part), wanted)
            loss.backward()
        if clip:
            clip(weights, 0.1 + weight)
        for optimizer in optimizers:
            optimizer.step()
            if not clears_first:
                optimizer.zero_grad(set_to_none)
        for old, new in zip(target_net.parameters(), weights, strict=True):
            old.data.lerp_(new.data, 0.1)
        return loss.item()

    update, rows, history = rlkit.compile(update) if compiled else update, r.choice([4, 10]), []
    for call in range(10):
        loss = update(torch.randn(rows, sizes[0]), torch.randn(rows, sizes[-1]), 1 / (1 + call))
        states = [each.state_dict()["state"] for each in optimizers]
        gradients = [weight.grad for weight in weights]
        history.append(copy.deepcopy((loss, weights, target_net.state_dict(), states, gradients)))
        for scheduler in schedulers:
            scheduler.step()
    return history, update


@pytest.mark.parametrize("seed", range(8))
def test_random_update_equals_eager_after_every_call(seed):
    got, update = train(seed, compiled=True)
    assert update.report().startswith("native")
    torch.testing.assert_close(got, train(seed, compiled=False)[0], rtol=2e-3, atol=1e-4)
