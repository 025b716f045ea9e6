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


@pytest.mark.parametrize(
    ("algorithm", "name"),
    [
        ("ppo", "capture[padded-all]"),
        ("ppo", "export[padded-all]"),
        ("ppo", "workers[padded-all]"),
        ("dqn", "workers[padded-all]"),
    ],
)
def test_padded_leaves_combine_with(algorithm, name):
    policy_checks(algorithm, thorough=True)[name]()


def test_the_memory_check_takes_a_policy_that_reads_the_previous_step():
    policy_checks("ppo", previous_action=True, previous_reward=True)["memory[gru]"]()
