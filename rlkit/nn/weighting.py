"""The weights that a sample's rows have in a loss."""

from torch import Tensor

from rlkit.nn.trunk import View


def weighted_mean(loss: Tensor, batch: View) -> Tensor:
    """The mean of one loss per row, under the sample's `weight` if it has one."""
    if "weight" not in batch:
        return loss.mean()
    if not loss.ndim:
        raise ValueError(
            "A loss is already one number, so the weights of its samples (from prioritised replay "
            "or memory) cannot be applied. Return it without taking its mean or sum."
        )
    return (loss * batch["weight"]).mean()
