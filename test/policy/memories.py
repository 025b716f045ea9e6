"""A memory as a user would write it."""

import torch
from torch import nn


class Leaky(nn.Module):
    """A running mean of its inputs. Its output has another size than its state."""

    state_size = 5

    def __init__(self, in_features):
        super().__init__()
        self.write = nn.Linear(in_features, self.state_size)

    def forward(self, x, state):
        state = 0.5 * state + self.write(x).tanh()
        return torch.cat([state, x], dim=1), state
