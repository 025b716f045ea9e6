"""The optimiser, targets, memory, normaliser and encoders, against PyTorch's and NumPy's own."""

import copy

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, MultiBinary, MultiDiscrete
from torch import nn

from rlkit.capture.settings import drawing_from
from rlkit.errors import NonFiniteError
from rlkit.nn import Adam, Target
from rlkit.nn.encoders import Encoder
from rlkit.nn.memory import Recurrent
from rlkit.nn.mlp import MLP
from rlkit.nn.normalizer import Normalizer
from rlkit.spaces import ObservationCodec
from rlkit.testing import assert_close


@pytest.fixture(autouse=True)
def seeded():
    with drawing_from(torch.Generator().manual_seed(0)):
        yield


@pytest.mark.parametrize("max_norm", [None, 0.05])
def test_adam_equals_torch_adam(max_norm):
    owner = nn.ModuleDict({"net": MLP(3, (4, 2), "tanh"), "unused": nn.Linear(1, 1)})
    owner.net[0].bias.requires_grad_(False)
    twin, options = copy.deepcopy(owner), {"betas": (0.8, 0.99), "eps": 1e-5}
    ours = Adam(owner, "net", "unused", "net.0", **options)
    theirs = torch.optim.Adam(twin.parameters(), lr=0.01, **options)
    for x in torch.randn(50, 8, 3):
        ours.minimize((owner.net(x) - 1).square().mean(), 0.01, max_norm)
        theirs.zero_grad()
        (twin.net(x) - 1).square().mean().backward()
        if max_norm:
            nn.utils.clip_grad_norm_(twin.parameters(), max_norm)
        theirs.step()
    assert_close(owner.state_dict(), twin.state_dict(), atol=1e-5)


def test_adam_keeps_the_moments_of_the_parts_that_stay():
    owner = nn.ModuleDict({"a": nn.Linear(1, 1), "b": nn.Linear(1, 1)})
    adam = Adam(owner, "a", "b")
    adam.minimize(owner.b(owner.a(torch.ones(1))).sum(), 0.1)
    kept = adam.first[2:].tolist()
    owner.a = nn.Linear(2, 2)
    adam.refresh()
    assert adam.first.tolist() == [0] * 6 + kept


def test_the_moments_of_a_dead_unit_are_never_subnormal_and_its_weight_stays():
    owner = nn.ModuleDict({"net": nn.Linear(1, 1, bias=False)})
    adam, moments, weights = Adam(owner, "net", betas=(0.6, 0.7)), [], []
    for gradient in [1.0] + [0.0] * 400:
        adam.step(torch.tensor([gradient]), 0.1)
        moments += [adam.first.item(), adam.second.item()]
        weights.append(owner.net.weight.item())
    assert min(filter(None, moments)) >= torch.finfo(torch.float32).tiny
    assert moments[:4] == pytest.approx([0.4, 0.3, 0.24, 0.21])
    assert weights[-1] == weights[100] != weights[0]


def test_a_target_follows_weights_by_tau_and_copies_statistics():
    owner = nn.ModuleDict({"net": nn.BatchNorm1d(1)})
    target = Target(owner, "net").train()
    with torch.no_grad():
        owner.net.weight.fill_(5)
        owner.net.running_mean.fill_(3)
    target.follow(0.25)
    assert (target.module.weight, target.module.running_mean) == (2, 3)
    assert not target.module.training
    assert not target(torch.ones(1, 1)).requires_grad


def test_a_target_follows_a_layer_that_differs_only_in_its_settings():
    owner = nn.ModuleDict({"net": nn.Sequential(nn.LeakyReLU(0.5))})
    target = Target(owner, "net")
    owner.net[0] = nn.LeakyReLU(0.25)
    target.refresh()
    assert target(torch.tensor(-1.0)) == -0.25


@pytest.mark.parametrize(("kind", "reference"), [("lstm", nn.LSTM), ("gru", nn.GRU)])
def test_memory_equals_torch(kind, reference):
    ours, theirs = Recurrent(kind, 3, 4), reference(3, 4)
    bias = ours.recurrent.bias
    theirs.load_state_dict(
        {
            "weight_ih_l0": ours.input.weight,
            "bias_ih_l0": ours.input.bias,
            "weight_hh_l0": ours.recurrent.weight,
            "bias_hh_l0": torch.zeros(16) if bias is None else bias,
        }
    )
    x, zeros = torch.randn(5, 2, 3), torch.zeros(10, ours.state_size)
    restart = torch.zeros(5, 2, dtype=torch.bool)
    restart[3, 1] = True
    output = ours.unroll(x.flatten(0, 1), zeros[:2], zeros, restart)[0].unflatten(0, (5, 2))
    assert_close(output[:, 0], theirs(x[:, 0])[0], atol=1e-6)
    assert_close(output[:, 1], torch.cat([theirs(x[:3, 1])[0], theirs(x[3:, 1])[0]]), atol=1e-6)


def test_a_normalizer_changes_only_when_it_merges():
    rows, normalizer = np.random.default_rng(0).normal(5, 2, (5000, 2)), Normalizer((2,))
    x = torch.tensor([[5.0, 1000]])
    for part in (rows[:4500], rows[4500:]):
        before = normalizer(x)
        for row in part:
            normalizer.record(row[None])
        assert normalizer(x).equal(before)
        normalizer.merge()
    assert_close([normalizer.mean, normalizer.var], [rows.mean(0), rows.var(0)])
    assert_close(normalizer(x), [[(5 - rows[:, 0].mean()) / rows[:, 0].std(), 10]], atol=1e-6)


def test_a_normalizer_recovers_from_rows_that_are_not_finite():
    normalizer = Normalizer()
    normalizer.record(np.array([np.nan]))
    with pytest.raises(NonFiniteError):
        normalizer.merge()
    normalizer.record(np.array([1.0, 3]))
    normalizer.merge()
    assert (normalizer.mean, normalizer.count) == (2, 2)


def read(space, value, frames=1):
    """What a user's encoder would get."""
    encoder = Encoder(ObservationCodec(space), frames=frames)
    return encoder.readers[0](torch.as_tensor(np.asarray(value))[None])[0]


@pytest.mark.parametrize("dtype", [np.uint8, np.int32, np.float32])
def test_images_arrive_channels_first_and_scaled(dtype):
    image = np.arange(6 * 8 * 3, dtype=dtype).reshape(6, 8, 3)
    first = image.transpose(2, 0, 1)
    assert_close(read(Box(0, 255, (6, 8, 3), dtype), image), first / 255)
    assert_close(read(Box(0, 255, (3, 6, 8), dtype), first), first / 255)
    stacked = read(Box(0, 255, (6, 8, 3), dtype), [image, 0 * image], frames=2)
    assert_close(stacked, np.concatenate([first, 0 * first]) / 255)


def test_categories_arrive_one_hot_from_their_start():
    assert read(MultiDiscrete([2, 3], start=[5, -1]), [6, -1]).tolist() == [0, 1, 1, 0, 0]


def test_only_float_leaves_are_normalised():
    masks = Dict(first=Box(0, 1, (2,)), second=Box(0, 1, (3,)))
    space = Dict(action_mask=masks, bits=MultiBinary(2), image=Box(0, 1, (5, 5, 1)), x=Box(0, 1))
    encoder = Encoder(ObservationCodec(space), normalize=True)
    assert [path for path, _ in encoder.normalizers()] == [("x",)]


def test_the_board_network_sees_a_pattern_alike_in_every_place():
    codec = ObservationCodec(Box(0, 1, (2, 15, 15)))
    boards = torch.zeros(2, 2, 15, 15)
    boards[0, 0, 6, 6:8] = boards[1, 0, 7, 7:9] = 1
    features = Encoder(codec, cnn_name="board")([boards])
    lines, cells = features[:, :-225].view(2, 2, 15, -1), features[:, -225:].view(2, 15, 15)
    torch.testing.assert_close(lines[0, :, 3:11], lines[1, :, 4:12])
    torch.testing.assert_close(cells[0, 3:11, 3:11], cells[1, 4:12, 4:12])
    assert not torch.allclose(cells[0], cells[1])
    with pytest.raises(ValueError, match="pass min_cnn_side=5"):
        Encoder(codec, cnn_name="board", min_cnn_side=16)


def test_the_small_cnn_reads_large_images_and_is_refused_elsewhere():
    codec = ObservationCodec(Box(0, 255, (4, 84, 84), np.uint8))
    encoder, frames = Encoder(codec, cnn_name="small"), torch.randint(256, (2, 4, 84, 84))
    assert (encoder.size, Encoder(codec).size) == (256, 512)
    torch.testing.assert_close(encoder([frames.byte()]), encoder.parts[0](frames / 255))
    with pytest.raises(ValueError, match="cnn has no effect"):
        Encoder(ObservationCodec(Box(0, 1, (4,))), cnn_name="small")
