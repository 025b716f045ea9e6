"""The parts that algorithms are built from. Spaces, masks and memory are solved here, once."""

from rlkit.nn.actor import Actor
from rlkit.nn.critics import QEnsemble, ValueNetwork
from rlkit.nn.heads import PolicyHead, QHead
from rlkit.nn.optimizer import Adam
from rlkit.nn.target import Target

__all__ = [
    "Actor",
    "Adam",
    "PolicyHead",
    "QEnsemble",
    "QHead",
    "Target",
    "ValueNetwork",
]
