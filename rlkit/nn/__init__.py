"""The parts that algorithms are built from. Spaces, masks and memory are solved here, once."""

from rlkit.nn.actor import Actor
from rlkit.nn.constrained import LikelyQHead, ProposalHead, SideBySide
from rlkit.nn.costs import CostActionValues, CostValues
from rlkit.nn.critics import CentralCritic, Discriminator, QEnsemble, ValueNetwork
from rlkit.nn.deterministic import DeterministicHead, OrnsteinUhlenbeck, Point
from rlkit.nn.distributions import ActionValues, Distribution, Squashed
from rlkit.nn.heads import PolicyHead, QHead
from rlkit.nn.memory import Memory
from rlkit.nn.mlp import MLP, Bodies
from rlkit.nn.noise import normal_like, uniform_like
from rlkit.nn.normalizer import Normalizer
from rlkit.nn.optimizer import Adam, Optimizer
from rlkit.nn.padded import GraphEncoder, SetEncoder, TextEncoder
from rlkit.nn.renorm import renormalized, running_statistics
from rlkit.nn.return_heads import CategoricalHead, FractionHead, ImplicitHead, QuantileHead
from rlkit.nn.sphere import SphereOutput, to_sphere
from rlkit.nn.tables import table_actor
from rlkit.nn.target import Target
from rlkit.nn.trunk import NOISE, Trunk, View

__all__ = [
    "MLP", "NOISE", "ActionValues", "Actor", "Adam", "Bodies", "CategoricalHead", "CentralCritic",
    "CostActionValues", "CostValues", "DeterministicHead", "Discriminator", "Distribution",
    "FractionHead", "GraphEncoder", "ImplicitHead", "LikelyQHead", "Memory", "Normalizer",
    "Optimizer", "OrnsteinUhlenbeck", "Point", "PolicyHead", "ProposalHead", "QEnsemble", "QHead",
    "QuantileHead", "SetEncoder", "SideBySide", "SphereOutput", "Squashed", "Target", "TextEncoder",
    "Trunk", "ValueNetwork", "View", "normal_like", "renormalized", "running_statistics",
    "table_actor", "to_sphere", "uniform_like",
]  # fmt: skip
