"""A mode that is set for one block reaches every kind of module, and ends with the block."""

import pytest
import torch
from torch import nn

from rlkit.capture.settings import in_mode


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_module_changes_mode_and_changes_back():
    root, ones = nn.Sequential(torch.jit.script(nn.Dropout(0.5))), torch.ones(100)
    with in_mode(root, False):
        assert root(ones).all()
    assert not root(ones).all()
    root.eval()
    assert root(ones).all() and not root[0].training


def test_a_module_with_its_own_train_is_told_of_both_changes():
    class Merging(nn.Sequential):
        def train(self, mode=True):
            self.merged = not mode
            return super().train(mode)

    root = nn.Sequential(Merging(nn.Dropout().eval()))
    with in_mode(root, False):
        assert root[0].merged
    assert not root[0].merged
    assert [module.training for module in root.modules()] == [True, True, False]
