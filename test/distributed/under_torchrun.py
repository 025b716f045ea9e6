"""A user's script with two runs in it. test_learners.py starts this with torchrun."""

import sys

import rlkit
from test.distributed.toys import small_run

if __name__ == "__main__":
    small_run("ppo", num_workers=0, num_learners=2, run_dir=sys.argv[1]).run(iterations=2)
    rlkit.load(sys.argv[1], capture=False).run(iterations=4)
    print("finished")
