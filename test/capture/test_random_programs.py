"""Random chains of views, in-place writes, reductions and products, against eager PyTorch."""

import random

import numpy as np
import pytest
import torch
from torch import nn

from test.capture.test_operations import compare


def _axis(r, x):
    return r.randrange(x.ndim)


def _sliced(r, x, y):
    axis = _axis(r, x)
    part = slice(r.randrange(x.shape[axis] + 1), None, r.choice([1, 1, 2, 3]))
    return x[(slice(None),) * axis + (part,)]


def _like(x, y):
    """Values of `y` in the shape of `x`: a view of `y` where that can be, so that they alias."""
    if y.shape == x.shape:
        return y
    if y.numel() >= x.numel():
        return y.flatten()[y.numel() - x.numel() :].reshape(x.shape)
    return y.sum().expand(x.shape)


def _index(r, x, y, axis):
    return (_like(x, y).detach() > 0.123).long() * r.randrange(x.shape[axis])


def _shifted(r, x, y):
    axis = _axis(r, x)
    size = x.shape[axis] - 1
    return x.narrow(axis, 1, size).copy_(x.narrow(axis, 0, size) * 0.5)


PURE = [
    _sliced,
    lambda r, x, y: x.transpose(_axis(r, x), _axis(r, x)),
    lambda r, x, y: x.select(_axis(r, x), -1),
    lambda r, x, y: x.unsqueeze(0).expand(2, *x.shape) if x.numel() < 300 else x,
    lambda r, x, y: x.reshape(r.choice([n for n in (1, 2, 3, 8) if x.numel() % n == 0]), -1),
    lambda r, x, y: x.diagonal(),
    lambda r, x, y: x.unfold(_axis(r, x), 2, 1),
    lambda r, x, y: x.flip(_axis(r, x)),
    lambda r, x, y: x.roll(1, _axis(r, x)),
    lambda r, x, y: x.clone(),
    lambda r, x, y: x.contiguous(),
    lambda r, x, y: x.to(r.choice([torch.float32, torch.float64])),
    lambda r, x, y: x.tanh(),
    lambda r, x, y: x + _like(x, y),
    lambda r, x, y: x * _like(x, y).sigmoid(),
    lambda r, x, y: x - x.mean(_axis(r, x), keepdim=True),
    lambda r, x, y: torch.where(x > 0.123, x, _like(x, y)),
    lambda r, x, y: x * (x > 0.123).sum(_axis(r, x), keepdim=True) / 8,
    lambda r, x, y: x.sum(_axis(r, x), keepdim=r.random() < 0.5),
    lambda r, x, y: x.logsumexp(_axis(r, x)),
    lambda r, x, y: x.softmax(_axis(r, x)),
    lambda r, x, y: x.cumsum(_axis(r, x)),
    lambda r, x, y: torch.cat([x, _like(x, y)], _axis(r, x)),
    lambda r, x, y: x @ _like(x, y).transpose(-1, -2).to(x) / 8 if x.numel() < 600 else x,
    lambda r, x, y: x.gather(axis := _axis(r, x), _index(r, x, y, axis)),
    lambda r, x, y: x.scatter_add(axis := _axis(r, x), _index(r, x, y, axis), x / 4),
    lambda r, x, y: x[torch.tensor([-1, 0, 0])],
]
IN_PLACE = [
    _shifted,
    lambda r, x, y: x.mul_(0.5),
    lambda r, x, y: x.copy_(_like(x, y) + 1),
    lambda r, x, y: x.add_(_like(x, y).clone()),
    lambda r, x, y: x.sub_(x.mean(_axis(r, x), keepdim=True)),
    lambda r, x, y: _sliced(r, x, y).fill_(0.7),
    lambda r, x, y: x.masked_fill_(_like(x, y) > 0.123, -1),
    lambda r, x, y: x.index_add_(0, torch.tensor([0]), x[-1:].clone()),
]


def _may_overlap(x):
    reach = 0
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += stride * (size - 1)
    return False


def check(seed):
    rng, grad = np.random.default_rng(seed), seed % 3 == 0
    shapes = [rng.choice([1, 2, 3, 8, 9, 16], rng.integers(1, 4)) for _ in range(3)]
    *arrays, state = (rng.normal(size=shape).astype(np.float32) for shape in shapes)
    owner = nn.Module()
    owner.register_buffer("state", torch.tensor(state))

    def apply(number, pool):
        r = random.Random(seed * 1000 + number)
        operation = r.choice(IN_PLACE if not grad and r.random() < 0.3 else PURE)
        x, y = r.choice(pool[-4:]), r.choice(pool)
        return x if operation in IN_PLACE and _may_overlap(x) else operation(r, x, y)

    # Keep the operations that suit their operands' shapes.
    pool, kept = [torch.tensor(array) for array in (*arrays, state)], []
    for number in range(20):
        try:
            pool.append(apply(number, pool))
        except (RuntimeError, ValueError, IndexError):
            continue
        kept.append(number)

    def function(*inputs):
        pool = [*inputs, owner.state]
        for number in kept:
            pool.append(apply(number, pool))
        return sum(x.tanh().mean() for x in [pool[0], *pool[-3:]] if x.numel()), *pool[2::5]

    # Its generators are seeded alike in each run, which capture cannot know.
    compare(function, arrays, grad=grad, owner=owner, tolerance=1e-3, watched=False)


@pytest.mark.parametrize("seed", range(30))
def test_random_program_equals_eager(seed):
    check(seed)
