"""The uniform noise that the Repeater takes."""

from collections.abc import Callable

import numpy as np

from rlkit.capture.table import Table


def uniform_filler(rng: np.random.Generator, target: np.ndarray) -> Callable[[], int]:
    table = Table()
    table.fill_uniform(rng, target)
    return table.runner()
