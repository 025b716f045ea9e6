"""What is timed, and against whom. Every runner reads its settings from here."""

from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import pairwise
from math import ceil

PEERS = ("sb3", "sbx", "tianshou")
LIMITS = ("envs", "peak")
ON_TWO = ":2"
"""After a library's name: it has two cores, and a thread for each."""
_BOTH_ON_TWO = ("rlkit:2", "sb3:2")
FASTEST = "fastest"
VARIANTS = ("rlkit:loss", "rlkit:network")
PLAIN = "rlkit:plain"
NAMES = {
    "rlkit": "rlkit",
    "rlkit:loss": "own loss",
    "rlkit:network": "own network",
    PLAIN: "plain env",
    "rlkit:tensor": "rlkit, tensor env",
    "sb3": "SB3",
    "rejax": "rejax",
    "sbx": "SBX",
    "tianshou": "Tianshou",
    "envs": "envpool alone",
    "rltools": "RLtools",
}

LR = 3e-4
GAMMA = 0.99
GAE_LAMBDA = 0.95
CLIP = 0.2
ENTROPY_WEIGHT = 0.01
VALUE_WEIGHT = 0.5
MAX_GRAD_NORM = 0.5
BUFFER_SIZE = 100_000
LEARNING_STARTS = 500
EPSILON = 0.05
TARGET_EVERY = 250  # gradient steps
TAU = 0.005
FRAME_BYTES = 84 * 84
LSTM_UNITS = 64
SEQUENCE_LENGTH = 128  # sb3-contrib has no such setting: its gradients can span a whole rollout


@dataclass(frozen=True)
class Workload:
    name: str
    kind: str
    """ppo, dqn, sac, collect, add, sample or prioritized."""
    env: str = "CartPole-v1"
    vectorize: str = "dummy"
    """dummy, subprocess, envpool or tensor."""
    num_envs: int = 1
    steps: int = 0
    """Steps per env between looks at the clock. For PPO, a rollout."""
    epochs: int = 0
    train_every: int = 1
    batch_size: int = 64
    hidden: tuple[int, ...] = (64, 64)
    images: bool = False
    lstm: bool = False
    parameters: int = 0
    """Trained weights, without target networks."""
    cores: int = 1
    seconds: float = 1.0
    """The least length of a timed stretch."""
    least_updates: int = 5000
    """In a stretch of rlkit's, so that each includes a periodic check against eager PyTorch."""
    startup: str | None = None
    """cold or warm: time a new process up to the end of its first update."""
    others: tuple[str, ...] = PEERS

    @property
    def entrants(self) -> tuple[str, ...]:
        return ("rlkit", *self.others)

    @property
    def chunk(self) -> int:
        return self.steps * self.num_envs

    @property
    def summary(self) -> str:
        envs = f"{self.num_envs} env{'s' * (self.num_envs > 1)}"
        network = "Nature CNN" if self.images else "-".join(map(str, self.hidden))
        return f"{self.kind.upper()}, {self.env.partition('-')[0]}, {envs}, {network}"

    @property
    def multiply_adds(self) -> float:
        """Those of an MLP's layers for each env step. A backward pass costs two forward ones."""
        inputs = {"CartPole-v1": 4, "Pendulum-v1": 3}[self.env]
        actor = _products(inputs, *self.hidden, 2)
        if self.kind == "dqn":  # acting; the target; forward and back
            return actor + self.batch_size / self.train_every * (actor + 3 * actor)
        if self.kind == "sac":  # acting; the targets; the critics' step; the actor's, through them
            critics = 2 * _products(inputs + 1, *self.hidden, 1)
            return actor + self.batch_size * (actor + 4 * critics + 3 * actor + 2 * critics)
        critic = _products(inputs, *self.hidden, 1)
        return (actor + critic) * (1 + 3 * self.epochs) if self.kind == "ppo" else actor

    def cores_of(self, entrant: str) -> int:
        return 2 if entrant.endswith(ON_TWO) else self.cores

    def updates_per_step(self, entrant: str) -> Fraction:
        if entrant in LIMITS:
            return Fraction(0)
        if self.kind == "ppo":
            return Fraction(self.epochs * ceil(self.chunk / self.batch_size), self.chunk)
        return Fraction(self.kind in ("dqn", "sac"), self.train_every)

    def parameters_of(self, entrant: str) -> int:
        if entrant in LIMITS:
            return 0
        if entrant == "rlkit:network":  # LayerNorm has a scale and a shift for each hidden unit
            bodies = {"dqn": 1, "ppo": 2, "sac": 3}[self.kind]
            return self.parameters + bodies * 2 * sum(self.hidden)
        if entrant == "sb3" and self.lstm:  # torch.nn.LSTM adds two biases where one would do
            return self.parameters + 4 * LSTM_UNITS
        return self.parameters


def _mlp(*sizes: int) -> int:
    return sum((inputs + 1) * outputs for inputs, outputs in pairwise(sizes))


def _products(*sizes: int) -> int:
    return sum(inputs * outputs for inputs, outputs in pairwise(sizes))


def _actor_critic(inputs: int, outputs: int, width: int = 64) -> int:
    return _mlp(inputs, width, width, outputs) + _mlp(inputs, width, width, 1)


def _pendulum_sac(*hidden: int) -> int:
    return _mlp(3, *hidden, 2) + 2 * _mlp(4, *hidden, 1) + 1


_LSTM = 4 * LSTM_UNITS * (4 + LSTM_UNITS + 1)
_NATURE_CNN = _mlp(4 * 8 * 8, 32) + _mlp(32 * 4 * 4, 64) + _mlp(64 * 3 * 3, 64) + _mlp(3136, 512)
_PPO_8 = Workload(
    "ppo-8", "ppo", num_envs=8, steps=128, epochs=4, batch_size=256, parameters=_actor_critic(4, 2)
)
_SAC_256 = Workload(
    "sac-256",
    "sac",
    "Pendulum-v1",
    steps=25,
    batch_size=256,
    hidden=(256, 256),
    parameters=_pendulum_sac(256, 256),
    least_updates=0,  # here a check costs about two steps in five thousand
    others=(*PEERS, *LIMITS, *_BOTH_ON_TWO),
)
_COLLECT = Workload("collect", "collect", parameters=_actor_critic(4, 2), least_updates=0)
_BUFFER = Workload(
    "add",
    "add",
    num_envs=64,
    batch_size=256,
    seconds=0.5,
    least_updates=0,
    others=("tianshou",),
)

_ALL = (
    Workload(
        "ppo-1",
        "ppo",
        steps=2048,
        epochs=10,
        parameters=_actor_critic(4, 2),
        others=(*VARIANTS, *PEERS, *LIMITS),
    ),
    replace(_PPO_8, others=(*PEERS, *LIMITS)),
    replace(
        _PPO_8,
        name="ppo-64",
        vectorize="envpool",
        num_envs=64,
        steps=32,
        batch_size=512,
        others=(*PEERS, *LIMITS),
    ),
    Workload(
        "dqn",
        "dqn",
        steps=500,
        train_every=4,
        parameters=_mlp(4, 64, 64, 2),
        others=(*VARIANTS, *PEERS, *LIMITS),
    ),
    Workload(
        "sac-64",
        "sac",
        "Pendulum-v1",
        steps=100,
        batch_size=100,
        parameters=_pendulum_sac(64, 64),
        others=(*VARIANTS, *PEERS, "rltools", *LIMITS),
    ),
    _SAC_256,
    replace(
        _SAC_256,
        name="sac-400",
        hidden=(400, 300),
        parameters=_pendulum_sac(400, 300),
        others=("sb3", "sbx", *LIMITS, *_BOTH_ON_TWO),
    ),
    replace(
        _COLLECT,
        vectorize="envpool",
        num_envs=64,
        steps=32,
        others=("tianshou", "envs"),
    ),
    _BUFFER,
    replace(_BUFFER, name="sample", kind="sample"),
    replace(_BUFFER, name="prioritized", kind="prioritized"),
    replace(
        _PPO_8,
        name="ppo-lstm",
        lstm=True,
        parameters=_LSTM + _actor_critic(LSTM_UNITS, 2),
        others=("sb3",),  # sb3-contrib; the other peers' PPO has no memory
    ),
    Workload(
        "ppo-mujoco",
        "ppo",
        "HalfCheetah-v4",
        "envpool",
        num_envs=16,
        steps=128,
        epochs=10,
        parameters=_actor_critic(17, 6) + 6,
    ),
    replace(
        _PPO_8,
        name="ppo-atari",
        env="Pong-v5",
        vectorize="envpool",
        hidden=(),
        images=True,
        parameters=_NATURE_CNN + _mlp(512, 6) + _mlp(512, 1),
        least_updates=0,
        others=("sb3", "tianshou", *_BOTH_ON_TWO),  # SBX cannot share a CNN with the critic
    ),
    replace(
        _COLLECT,
        name="subproc",
        vectorize="subprocess",
        num_envs=16,
        steps=64,
        cores=2,
        others=("sb3", "tianshou"),
    ),
    replace(_PPO_8, name="startup-warm", startup="warm", others=("sb3",)),
    replace(_PPO_8, name="startup-cold", startup="cold", others=("sb3",)),
)
ROWS = {workload.name: workload for workload in _ALL}
# Timed on an env with infos, a Dict observation and a mask, in turns with the same env plain.
RICH = {
    name: replace(ROWS[row], name=name, env="timing.rich_env:RichCartPole-v0", others=(PLAIN,))
    for name, row in (("dqn-rich", "dqn"), ("ppo-rich", "ppo-1"))
}


def _on_tensor_env(row: str, *others: str) -> Workload:
    return replace(ROWS[row], name=f"{row}/tensor", vectorize="tensor", others=others)


TENSOR = {
    workload.name: workload
    for workload in (
        *(
            _on_tensor_env(row, "rejax", "peak", "rlkit:2", "rejax:2")
            for row in ("ppo-1", "ppo-8", "ppo-64", "dqn", "sac-64")
        ),
        _on_tensor_env("collect", "envs", "peak", "rlkit:2"),
        _on_tensor_env("startup-warm", "rejax"),
    )
}


def _resized(row: str, size: str) -> Workload:
    base, (what, _, number) = ROWS[row], size.partition("-")
    width = int(number) if what == "width" else 64
    parameters = {
        "ppo": _actor_critic(4, 2, width),
        "dqn": _mlp(4, width, width, 2),
        "sac": _pendulum_sac(width, width),
    }
    return replace(
        base,
        name=f"{row}/{size}",
        hidden=(width, width),
        batch_size=int(number) if what == "batch" else base.batch_size,
        parameters=parameters[base.kind],
        seconds=0.4,
        others=("sb3",),
    )


RESIZED_ROWS = ("ppo-1", "dqn", "sac-64")
# The first is the workload's own, timed again beside the others. 60 fills no vector evenly.
SIZES = ("width-64", "width-48", "width-60", "width-80", "batch-50", "batch-200")
RESIZED = {f"{row}/{size}": _resized(row, size) for row in RESIZED_ROWS for size in SIZES}
WORKLOADS = ROWS | TENSOR | RICH | RESIZED
