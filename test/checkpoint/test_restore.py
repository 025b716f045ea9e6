import dataclasses
import functools
import threading

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn
from torch.nn import functional as F

from rlkit import checkpoint
from rlkit.errors import CheckpointError
from test.checkpoint.support import Known, Thing, copy_of, load


class Learner(nn.Module):
    """What a user might write, with no thought for checkpoints."""

    def __init__(self, seed, width=4):
        super().__init__()
        torch.manual_seed(seed)
        self.body = nn.Sequential(nn.Linear(3, width), nn.LayerNorm(width), nn.BatchNorm1d(width))
        self.memory = nn.LSTM(width, width)
        self.head = nn.utils.parametrizations.spectral_norm(nn.Linear(width, 2))
        self.act = F.relu
        self.register_buffer("average", torch.zeros(()), persistent=False)
        self.log_scale = torch.zeros(1, requires_grad=True)
        self.optimizer = torch.optim.Adam([*self.parameters(), self.log_scale], lr=0.1)
        self.schedule = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda n: 0.9**n)
        self.rng = np.random.default_rng(seed)
        self.noise = torch.Generator().manual_seed(seed)
        self.steps, self.state = 0, None

    def learn(self):
        x = torch.randn(5, 3, generator=self.noise) + self.rng.normal()
        y, state = self.memory(self.act(self.body(x)), self.state)
        loss = (self.head(y) * self.log_scale.exp() - self.average - self.steps).square().mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.schedule.step()
        self.state = tuple(part.detach() for part in state)
        self.average = 0.5 * self.average + loss.detach()
        self.steps += 1
        return loss.item()


def learn(learner, steps):
    return [learner.learn() for _ in range(steps)]


def test_resumed_learner_equals_an_unbroken_one_however_often_it_is_loaded():
    expected = learn(Learner(0), 6)
    first = Learner(0)
    learn(first, 3)
    saved = checkpoint.read(checkpoint.save(first))
    assert learn(first, 3) == expected[3:]  # saving changed nothing
    second = Learner(1)
    for _ in range(3):
        saved.restore(second)
        assert learn(second, 3) == expected[3:]
    assert checkpoint.save(second) == checkpoint.save(first)


def test_weights_and_buffers_keep_their_memory_and_hooks_stay():
    into, calls = Learner(1), []
    into.body.register_forward_hook(lambda *_: calls.append(1))

    def addresses():
        return [
            (id(t), t.data_ptr()) for t in (*into.parameters(), *into.buffers(), into.log_scale)
        ]

    before = addresses()
    saved = Learner(0)
    saved.body[0].requires_grad_(False)
    load(saved.eval(), into)
    assert addresses() == before
    assert not into.body[2].training and not into.body[0].weight.requires_grad
    into.learn()
    assert calls == [1]


def flat_module(value):
    module = nn.Linear(2, 1, bias=False)
    module.flat = torch.full((3,), value)
    module.weight.data = module.flat[1:].view(1, 2)
    return module


def test_flat_vector_and_its_views_stay_one_memory():
    into = load(flat_module(1.0), flat_module(0.0))
    into.flat += 1
    assert into.weight.tolist() == [[2, 2]]


def test_arrays_and_tensors_on_loan_are_not_written_to():
    array, start = np.zeros(2), torch.zeros(2, 2)
    into = Thing(a=array, t=torch.from_numpy(array), start=start, h=start[0], c=start[0])
    ones = torch.ones(2)
    load(Thing(a=np.ones(2), t=ones.double(), start=start.clone(), h=ones, c=ones * 2), into)
    assert not array.any() and not into.start.any()
    assert (into.t.tolist(), into.h.tolist(), into.c.tolist()) == ([1, 1], [1, 1], [2, 2])


def changed(change):
    learner = Learner(1)
    change(learner)
    return learner


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Learner(1, width=5), r"body\.0\.weight was saved as .*\(4, 3\).* \(5, 3\)"),
        (lambda: Learner(1).double(), r"average was saved as torch.float32 .* torch.float64"),
        (lambda: changed(lambda m: m.body.append(nn.Tanh())), r"body\.3 is in the object but not"),
        (lambda: changed(lambda m: m.body.pop(2)), r"body\.2 is a .*BatchNorm1d"),
        (lambda: changed(lambda m: setattr(m, "memory", nn.GRU(4, 4))), r"memory .*LSTM.*GRU"),
        (lambda: changed(lambda m: setattr(m.body[0], "bias", None)), r"0\.bias is in the check"),
        (lambda: changed(lambda m: delattr(m, "act")), r"slot act is empty: it held relu"),
        (lambda: changed(lambda m: setattr(m, "steps", len)), r"steps was saved as data"),
        (
            lambda: changed(lambda m: m.optimizer.param_groups[0]["params"].pop()),
            r"optimizer\.param_groups\[0\]\[\d+\] is in the checkpoint",
        ),
    ],
)
def test_mismatch_names_its_path_and_changes_nothing(make, message):
    saved, into = Learner(0), make()
    saved.learn()
    before = checkpoint.save(into)
    with pytest.raises(CheckpointError, match=message):
        load(saved, into)
    assert checkpoint.save(into) == before


def test_weights_must_be_shared_as_they_were_when_saved():
    layer = nn.Linear(1, 1)
    tied, apart = nn.Sequential(layer, layer), nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    with pytest.raises(CheckpointError, match="here they are two"):
        load(tied, apart)
    with pytest.raises(CheckpointError, match="here they are one"):
        load(apart, tied)


def test_lazy_module_says_to_run_it_first():
    saved = nn.LazyLinear(2)
    with pytest.raises(CheckpointError, match=r"weight .*Run the module once"):
        checkpoint.save(saved)


def test_transformer_and_convolution_load_without_registration():
    def make():
        return nn.Sequential(nn.Conv1d(2, 2, 1), nn.TransformerEncoderLayer(4, 2, 8)).eval()

    saved, x = make(), torch.randn(3, 2, 4)
    assert torch.equal(load(saved, make())(x), saved(x))


def test_other_space_is_a_mismatch_and_an_equal_one_is_kept():
    def make(high):
        return Thing(space=spaces.Dict(a=spaces.Box(0, high, (1,))))

    with pytest.raises(CheckpointError, match=r"space\.a was saved as Box\(0.0, 1.0"):
        load(make(1), make(2))
    into = make(1)
    space = into.space
    assert load(make(1), into).space is space


def test_shared_object_is_found_where_its_first_path_is_still_none():
    part = Thing(n=1)
    into = load(Thing(latest=part, part=part), Thing(latest=None, part=Thing(n=0)))
    assert into.latest is into.part and into.part.n == 1


def test_attributes_set_after_the_save_are_removed():
    assert vars(load(Thing(a=1), Thing(a=0, later=2, callback=len))) == {"a": 1, "callback": len}


def test_setattr_and_descriptors_are_bypassed():
    class Guarded:
        rate = property(lambda self: vars(self)["rate"])

        def __init__(self, rate):
            vars(self)["rate"] = rate

        def __setattr__(self, name, value):
            raise AttributeError(name)

    assert load(Guarded(1), Guarded(0)).rate == 1


def test_frozen_dataclass_is_replaced_not_changed():
    frozen = dataclasses.make_dataclass("Frozen", ["n"], frozen=True)
    constant = frozen(0)
    into = load(Thing(a=frozen(1), b=frozen(2)), Thing(a=constant, b=constant))
    assert (constant.n, into.a.n, into.b.n) == (0, 1, 2)


class Base(Thing):
    _unsaved = ("lock",)


@checkpoint.register
class Cached(Base):
    _unsaved = ("total",)

    def _after_load(self):
        self.total = self.n + (self.part.total if self.part else 0)


def cached(n, part=None):
    return Cached(n=n, part=part, lock=threading.Lock(), total=None)


def test_unsaved_is_united_over_bases_and_parts_finish_loading_first():
    into = cached(0, cached(0))
    lock = into.lock
    load(cached(1, cached(2)), into)
    assert (into.lock, into.total) == (lock, 3)
    saved = checkpoint.read(checkpoint.save(cached(1, cached(2))))
    assert (saved.build().lock, saved.build().total) == (None, 3)
    assert saved.build(lock=lock).lock is lock


def test_unsaved_without_its_comma_is_an_error():
    with pytest.raises(TypeError, match=r"write \('lock',\)"):
        checkpoint.save(type("Slip", (), {"_unsaved": "lock"})())


@checkpoint.register
class Stack(list):
    def _save_state(self):
        return {"top": self[-1]}

    def _load_state(self, tree):
        self[:] = [int(tree["top"])]


def test_hooks_replace_the_walker():
    assert load(Stack([1, 2]), Stack([0])) == [2] == copy_of(Stack([1, 2]))
    assert checkpoint.read(checkpoint.save(Thing(s=Stack([5])))).build(("s", "top")) == 5
    with pytest.raises(CheckpointError, match=r"s refused its saved state \(ValueError"):
        load(Thing(s=Stack(["x"])), Thing(s=Stack([0])))


def test_a_part_loads_alone():
    saved = checkpoint.read(checkpoint.save(Thing(parts=[Thing(n=1), {"k": np.ones(1)}])))
    into = Thing(n=0)
    saved.restore(into, at=("parts", 0))
    assert into.n == 1 and saved.build(("parts", 1, "k")) == 1
    with pytest.raises(CheckpointError, match="no policy: the top level has parts"):
        saved.build(("policy",))
    with pytest.raises(TypeError, match=r"write \('parts',\)"):
        saved.build("parts")


def test_a_dict_of_parts_loads_in_place():
    part = Thing(n=0)
    assert load({"part": Thing(n=1), "step": 5}, {"part": part}) == {"part": part, "step": 5}
    assert part.n == 1


@pytest.mark.parametrize(("saved", "into"), [(1, Thing()), (Known(), {}), ({}, Thing()), (1, 1000)])
def test_a_load_that_would_do_nothing_is_an_error(saved, into):
    with pytest.raises(CheckpointError, match="cannot be loaded into"):
        load(saved, into)


def test_results_share_no_memory_with_the_checkpoint_or_each_other():
    data = bytearray(checkpoint.save([np.ones(3), torch.ones(3)]))
    saved = checkpoint.read(data)
    data[:] = bytes(len(data))
    for part in saved.build():
        part += 1
    assert [part.tolist() for part in saved.build()] == [[1, 1, 1]] * 2


@pytest.mark.parametrize("code", [F.relu, torch.tanh, np.add, nn.ReLU, functools.partial(max, 0)])
def test_code_is_a_slot(code):
    saved = checkpoint.read(checkpoint.save(Known(act=code)))
    into = Known(act=abs)
    saved.restore(into)
    assert into.act is abs and saved.build(act=min).act is min
    with pytest.raises(CheckpointError, match=r"slot act is empty.*`act=\.\.\.`"):
        saved.build()
    with pytest.raises(CheckpointError, match="no slot named `atc`"):
        saved.build(act=min, atc=min)


def test_one_keyword_never_fills_two_different_slots():
    saved = checkpoint.read(checkpoint.save(Known(a=Known(f=min), b=Known(f=max))))
    with pytest.raises(CheckpointError, match=r"could mean a\.f or b\.f"):
        saved.build(f=min)
    built = saved.build(**{"a.f": any, "b.f": all})
    assert (built.a.f, built.b.f) == (any, all)


def test_build_makes_only_registered_classes_but_loads_into_given_objects():
    net = nn.Linear(2, 2)
    saved = checkpoint.read(checkpoint.save(Known(net=net)))
    with pytest.raises(CheckpointError, match=r"net is a torch.*Linear.*register"):
        saved.build()
    given = nn.Linear(2, 2)
    assert saved.build(net=given).net is given and torch.equal(given.weight, net.weight)


@checkpoint.register
class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor(2.0))
        self.register_buffer("shift", torch.tensor(1.0))

    def forward(self, x):
        return x * self.weight + self.shift


def test_registered_module_is_built():
    built = copy_of(Scale())
    assert built(3) == 7 and list(built.state_dict()) == ["weight", "shift"]


def test_attribute_that_hides_a_method_is_refused_when_saving():
    layer = nn.Identity()
    layer.forward = 3
    with pytest.raises(CheckpointError, match="forward has the name of a method"):
        checkpoint.save(layer)
