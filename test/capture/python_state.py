"""Steps, written as source text, that read and change Python's state in many ways."""

import io
import os
import random
import sys
import types
import warnings
from contextlib import redirect_stdout

import numpy as np
import torch

from rlkit.capture import CapturedStep
from rlkit.errors import CaptureWarning

HELPERS = """
LEVEL = GAIN = 1.0
def gain(): return GAIN
def swapped(): return 1.0
"""

SETUP = """
import argparse, collections, contextlib, contextvars, dataclasses, enum, functools, io, itertools
import logging, math, operator, os, random, threading, time, types, weakref
import numpy as np, torch
from torch import nn
import state_helpers as helpers

@dataclasses.dataclass(slots=True)
class Slotted:
    beta: float = 1.0
    unread: int = 0

@dataclasses.dataclass(frozen=True)
class Frozen:
    beta: float = 1.0

class Base:
    inherited = shadowed = overridden = by_type = 1.0
    def method(self): return 1.0
    def own_method(self): return 1.0
    @classmethod
    def of_class(cls): return cls.by_type

class Config(Base):
    def __init__(self): self._hidden = self.called = self.indexed = self.plain = self.named_1 = 1.0
    @property
    def shown(self): return self._hidden
    def __call__(self): return self.called
    def __getitem__(self, key): return self.indexed
    def method(self): return super().method()

class Node:  # as OmegaConf's
    def __init__(self, **content): self.__dict__["_content"] = content
    def __getattr__(self, name): return self.__dict__["_content"][name]
    def __setattr__(self, name, value): self._content[name] = value

class AttributeDict(dict):
    __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__

class Mode(enum.Enum):
    LOW, HIGH = 1.0, 2.0

class Scale(torch.autograd.Function):
    @staticmethod
    def forward(context, x): return x.clone()
    @staticmethod
    def backward(context, slope): return slope * SLOPE

class Owner(nn.Module):
    of_class = 1.0
    def __init__(self):
        super().__init__()
        self.beta = self.by_vars = 1.0
        self.count, self.config, self.inner = 0, Node(algo=Node(beta=1.0)), nn.LeakyReLU(1.0)
        self.transform = torch.distributions.AffineTransform(0.0, 1.0)
        self.register_buffer("total", torch.zeros(()))

class Own(nn.Linear):
    def forward(self, x): return x

def closure():
    value = 1.0
    def get(): return [value for _ in "a"][0]
    def put(new):
        nonlocal value
        value = new
    return get, put

def default(value=1.0): return value
def keyword(*, value=1.0): return value
def mutable(box=[1.0]): return box[0]
def reloaded(): return 1.0
def marked(): pass
def take(holder): return holder.plain
def slope_at(x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(Scale.apply(x).sum(), x)[0]
def imported():
    from state_helpers import LEVEL
    return LEVEL
def caught():
    try:
        return config.later
    except AttributeError:
        return 1.0
def matched(holder):
    match holder:
        case Slotted(beta=beta): return beta
@torch.no_grad()
def decorated(): return DECORATED
@contextlib.contextmanager
def deeper():
    global depth
    depth += 1
    yield depth
    depth -= 1

GLOBAL = SLOPE = DECORATED = COMPUTED = marked.value = 1.0
owner, config, other, slotted, frozen = Owner(), Config(), Config(), Slotted(), Frozen()
cased, changeling, mode, own = Slotted(), Base(), Mode.LOW, Own(1, 1)
args, more = argparse.Namespace(beta=1.0, step=0), argparse.Namespace(beta=1.0)
space, attributes = types.SimpleNamespace(a=types.SimpleNamespace(b=1.0)), AttributeDict(beta=1.0)
deep = {"a": [{"b": ({"c": [[{"d": 1.0}]]},)}]}
long, growing, table, sparse = [1.0] * 400, [1.0], np.ones(70_000), {}
pair, square, vector = np.ones((2, 1)), torch.arange(4.0).view(2, 2), torch.ones(3)
queue, members, ordered = collections.deque([1.0], 2), {1.0}, {1.0: 0, 2.0: 0}
chained, counter = collections.ChainMap({}, {"beta": 1.0}), collections.Counter(a=1)
row = collections.namedtuple("Row", "beta")(1.0)
tensor, in_place, scalar = torch.ones(()), torch.ones(()), np.float32(1)
get, put = closure()
bound, pointer = functools.partial(default, value=1.0), weakref.ref(other)
variable, local = contextvars.ContextVar("variable", default=1.0), threading.local()
local.beta = 1.0
cached = functools.cache(lambda: GLOBAL)
os.environ["RLKIT_TEST_BETA"] = "1.0"

steps = syncs = depth = flag = 0
log, seen, counts, file = [], {}, np.zeros(2), io.StringIO()
ticks, cycle = itertools.count(), (n % 3 for n in itertools.count())
rng, python_rng, torch_rng = np.random.default_rng(0), random.Random(0), torch.Generator()
logger = logging.Logger("step")
logger.addHandler(logging.StreamHandler(file))
"""

# An expression that a step reads, and a statement that sets it to `v`.
GUARDED = {
    "global": ("GLOBAL", "GLOBAL = v"),
    "argparse": ("args.beta", "args.beta = v; args.step += 1"),
    "module attribute": ("helpers.LEVEL", "helpers.LEVEL = v"),
    "imported inside": ("imported()", "helpers.LEVEL = v"),
    "helper's global": ("helpers.gain()", "helpers.GAIN = v"),
    "helper replaced": ("helpers.swapped()", "helpers.swapped = lambda v=v: v"),
    "code replaced": ("reloaded()", "reloaded.__code__ = eval(f'lambda: {v}').__code__"),
    "decorated": ("decorated()", "DECORATED = v"),
    "closure": ("get()", "put(v)"),
    "default": ("default()", "default.__defaults__ = (v,)"),
    "keyword default": ("keyword()", "keyword.__kwdefaults__['value'] = v"),
    "mutable default": ("mutable()", "mutable.__defaults__[0][0] = v"),
    "partial": ("bound()", "bound.keywords['value'] = v"),
    "function attribute": ("marked.value", "marked.value = v"),
    "inherited": ("config.inherited", "Base.inherited = v"),
    "shadowed": ("config.shadowed", "config.shadowed = v"),
    "overridden": ("config.overridden", "Config.overridden = v"),
    "class method": ("Config.of_class()", "Base.by_type = v"),
    "class replaced": (
        "changeling.by_type",
        "changeling.__class__ = type('B', (), {'by_type': v})",
    ),
    "method of a base": ("config.method()", "Base.method = lambda self, v=v: v"),
    "method of the instance": ("config.own_method()", "config.own_method = lambda v=v: v"),
    "slot": ("slotted.beta", "slotted.beta = v; slotted.unread += 1"),
    "frozen": ("frozen.beta", "frozen = Frozen(v)"),
    "property": ("config.shown", "config._hidden = v"),
    "call": ("config()", "config.called = v"),
    "subscript": ("config[0]", "config.indexed = v"),
    "argument": ("take(config)", "config.plain = v"),
    "dict replaced": ("take(other)", "other.__dict__ = {'plain': v}"),
    "weak reference": ("pointer().plain", "other.plain = v"),
    "computed name": ("getattr(config, f'named_{len(row)}')", "config.named_1 = v"),
    "absent": ("getattr(config, 'absent', 1.0)", "config.absent = v"),
    "caught": ("caught()", "config.later = v"),
    "vars": ("vars(more)['be' + 'ta'.lower()]", "more.beta = v"),
    "attrgetter": ("operator.attrgetter('beta')(more)", "more.beta = v"),
    "match": ("matched(cased)", "cased.beta = v"),
    "namespace": ("space.a.b", "space.a.b = v"),
    "attribute dict": ("attributes.beta", "attributes.beta = v"),
    "deep": (
        "deep['a'][0]['b'][0]['c'][-1][0].get('d')",
        "deep['a'][0]['b'][0]['c'][0][0]['d'] = v",
    ),
    "long list": ("sum(long) - 399", "long[-1] = v"),
    "growing list": ("growing[-1]", "growing.append(v)"),
    "absent key": ("sparse.get('beta', 1.0)", "sparse['beta'] = v"),
    "order of keys": (
        "next(iter(ordered))",
        "k = next(iter(ordered)); ordered[k] = ordered.pop(k)",
    ),
    "array": ("float(table[-1])", "table[-1] = v"),
    "small array": ("float(pair.sum())", "pair[-1] = v"),
    "shape of an array": ("len(pair)", "pair.shape = pair.shape[::-1]"),
    "NumPy scalar": ("float(np.clip(np.sqrt(scalar), 0, 9))", "scalar = np.float32(v)"),
    "deque": ("queue[-1]", "queue.append(v)"),
    "set": ("max(members)", "members.clear(); members.add(v)"),
    "chain map": ("chained['beta']", "chained['beta'] = v"),
    "counter": ("counter['a']", "counter['a'] += 1"),
    "named tuple": ("row.beta", "row = row._replace(beta=v)"),
    "enum": ("mode.value", "mode = Mode.HIGH if mode is Mode.LOW else Mode.LOW"),
    "environ": ("float(os.environ['RLKIT_TEST_BETA'])", "os.environ['RLKIT_TEST_BETA'] = str(v)"),
    "getenv": ("float(os.getenv('RLKIT_TEST_BETA'))", "os.environ['RLKIT_TEST_BETA'] = str(v)"),
    "tensor replaced": ("tensor", "tensor = torch.tensor(v)"),
    "tensor in place": ("in_place", "in_place.fill_(v)"),
    "tensor transposed": ("square[0, 1]", "square.t_()"),
    "tensor shortened": ("vector.sum()", "vector.data = vector.data[:-1]"),
    "type of a float": ("(isinstance(owner.beta, float) and owner.beta > 1)", "owner.beta = v"),
    "float as a key": ("{2.0: 3}.get(owner.beta, 1)", "owner.beta = v"),
    "math": ("math.exp(-GLOBAL)", "GLOBAL = v"),
    "branch": ("(2 if GLOBAL > 1 else 3)", "GLOBAL = v"),
    "backward": ("slope_at(x)", "SLOPE = v"),
    "owner's float": ("owner.beta", "owner.beta = v"),
    "owner's dict": ("owner.__dict__['by_vars']", "owner.by_vars = v"),
    "owner's class": ("type(owner).of_class", "Owner.of_class = v"),
    "owner's config": ("owner.config.algo.beta", "owner.config.algo.beta = v"),
    "submodule": ("owner.inner(-x.abs())", "owner.inner.negative_slope = v"),
    "call of a module": ("own(x)", "Own.__call__ = lambda self, x, v=v: v"),
    "frozen weight": ("(1 + own.weight.requires_grad)", "own.weight.requires_grad ^= True"),
    "transform": ("owner.transform(x)", "owner.transform.scale = v"),
}
UNGUARDED = {
    "globals": ("globals()['COMP' + 'UTED'.upper()]", "COMPUTED = v"),
    "eval": ("eval('COMPUTED')", "COMPUTED = v"),
    "context variable": ("variable.get()", "variable.set(v)"),
    "thread local": ("local.beta", "local.beta = v"),
    "cache": ("cached()", "GLOBAL = v; cached.cache_clear()"),
    "file": ("len(file.getvalue())", "file.write('.')"),
    "clock": ("(time.time() > 0) + GLOBAL", "GLOBAL = v"),
}
# Statements of a step, whose result so far is `y`.
EFFECTS = {
    "global counter": "steps += 1\nif steps % 3 == 0: syncs += 1",
    "nonlocal counter": "put(get() + 1)",
    "owner's counter": "owner.count += 1",
    "config's counter": "args.step += 1",
    "slot": "slotted.unread += 1",
    "class attribute": "Base.inherited += 1",
    "new attribute": "setattr(config, f'made_{len(vars(config))}', 1)",
    "append": "log.append(len(log))",
    "tensor kept": "seen['last'] = y.detach()",
    "array": "counts[0] += 1",
    "iterator": "y = y + next(ticks)",
    "generator": "y = y + next(cycle)",
    "print": "print('step')",
    "file": "file.write('step')",
    "logging": "logger.warning('step')",
    "environ": "os.environ['RLKIT_TEST_BETA'] = str(float(os.environ['RLKIT_TEST_BETA']) + 1)",
    "random": "y = y + random.random()",
    "own random": "y = y + python_rng.random()",
    "np.random": "y = y + np.random.rand()",
    "NumPy generator": "y = y + rng.random()",
    "torch generator": "y = y + torch.rand((), generator=torch_rng)",
    "manual seed": "torch.manual_seed(3)",
    "hook that stays": "owner.inner.register_forward_hook(lambda *a: None)",
    "hook": "handle = owner.inner.register_forward_hook(lambda *a: log.append(0))\n"
    "y = owner.inner(y)\nhandle.remove()",
}
# These leave no mark on some calls, or on any.
QUIET_EFFECTS = {
    "flag that is set again": "flag = 1.0",
    "copy of a float": "seen['beta'] = owner.beta",
    "only above a level": "if GLOBAL > 1: log.append(GLOBAL)",
    "only above the owner's level": "if owner.beta > 1: print('high')",
    "only for some data": "if x.sum() > 0: log.append(1)",
    "on the way to an error": "try:\n    assert GLOBAL < 1, log.append(2)\n"
    "except AssertionError: pass",
    "for a while": "with deeper() as level: y = y * level",
    "for a while, cut short": "depth += 1\ny = y + x.sum().item()\ndepth -= 1",
    "first time only": "if 'table' not in seen: seen['table'] = torch.arange(3.0)\n"
    "y = y + seen['table']",
}
STATE = """(
    steps, syncs, depth, flag, get(), owner.count, owner.total.item(), args.step, slotted.unread,
    Base.inherited, sorted(vars(config)), list(log), counts.tolist(), repr(ticks), file.getvalue(),
    {key: np.round(np.asarray(value), 3).tolist() for key, value in seen.items()},
    os.environ["RLKIT_TEST_BETA"], python_rng.getstate(), rng.bit_generator.state,
    torch_rng.get_state().tolist(), random.getstate(), np.random.get_state()[1:3][1],
)"""


def run(statements, changes, capture):
    """Call a step once for each statement of `changes`, which runs first.

    Returns the outputs, Python's state after each call, and the step.
    """
    helpers, names = types.ModuleType("state_helpers"), {"__name__": "state"}
    exec(HELPERS, vars(helpers))
    body = ["global steps, syncs, depth, flag", "x = y = inputs['x']", "owner.total.add_(1)"]
    body += [*"\n".join(statements).splitlines(), "return {'y': y + torch.rand(3)}"]
    outer = random.getstate(), np.random.get_state()
    sys.modules["state_helpers"] = helpers
    try:
        exec(SETUP + "\n    ".join(["def step(inputs):", *body]), names)
        random.seed(0), np.random.seed(0)
        generator, inputs = torch.Generator().manual_seed(0), np.random.default_rng(0)
        step = CapturedStep(names["step"], names["owner"], capture=capture, generator=generator)
        outputs, states = [], []
        with redirect_stdout(io.StringIO()) as printed, warnings.catch_warnings():
            warnings.simplefilter("ignore", CaptureWarning)
            for change in changes:
                exec(change, names)
                outputs.append(step({"x": inputs.normal(size=3).astype(np.float32)})["y"])
                states.append((eval(STATE, names), printed.getvalue()))
        return outputs, states, step
    finally:
        del sys.modules["state_helpers"], os.environ["RLKIT_TEST_BETA"]
        random.setstate(outer[0]), np.random.set_state(outer[1])


def compare(statements, changes):
    """Captured equals eager at every call, in outputs and in state. Returns the captured step."""
    got, states, step = run(statements, changes, True)
    want, expected_states, _ = run(statements, changes, False)
    for call, change in enumerate(changes):
        where = f"call {call} of {statements}, after {change!r}: {step.report()}"
        np.testing.assert_allclose(got[call], want[call], 1e-4, 1e-4, err_msg=where)
        assert states[call] == expected_states[call], where
    return step
