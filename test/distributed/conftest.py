import pytest

from test.distributed.toys import small_run


@pytest.fixture(scope="package", autouse=True)
def loaded_kernels():
    """Forked workers inherit what this process has loaded, instead of each loading it anew."""
    for algorithm in ("a2c", "apex-dqn"):
        with small_run(algorithm, num_workers=0) as trainer:
            trainer.run(iterations=2)
