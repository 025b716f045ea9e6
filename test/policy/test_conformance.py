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
# These runs have masks, frames and, where there is a critic, critic_only.
CHECKS |= {
    f"{algorithm}-{name}-{workers}": policy_checks(algorithm, thorough=True, **settings)[name]
    for algorithm, name, workers in [
        ("ppo", "capture[transformer]", 0),
        ("sac", "export[transformer]", 0),
        ("dqn", "export[own]", 0),
        ("ppo", "resume[transformer]", 1),
        ("sac", "resume[own]", 1),
        ("dqn", "resume[transformer]", 0),
    ]
    for settings in [{"num_workers": workers, "capture": "capture" in name}]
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
        ("dqn", "resume[padded-all]"),
        ("iql", "resume[padded-set]"),
    ],
)
def test_padded_leaves_combine_with(algorithm, name):
    policy_checks(algorithm, thorough=True)[name]()


def test_the_memory_check_takes_a_policy_that_reads_the_previous_step():
    policy_checks("ppo", previous_action=True, previous_reward=True)["memory[gru]"]()
