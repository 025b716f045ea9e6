"""Every registered algorithm keeps what its `supports` declares."""

import pytest

from rlkit.policy import algorithms
from rlkit.testing import policy_checks

CHECKS = {
    f"{algorithm}-{name}": check
    for algorithm, cls in sorted(algorithms().items())
    if cls.__module__.startswith("rlkit.")  # other tests register classes of their own
    for name, check in policy_checks(cls).items()
}


@pytest.mark.parametrize("name", CHECKS)
def test_conforms(name):
    CHECKS[name]()
