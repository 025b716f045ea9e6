"""PPO learns CartPole with two learners and two workers on two Ray nodes, and loses a learner.

    scripts/loopback-only python benchmarks/learners_on_ray.py

It starts its own cluster on this machine, takes a minute or two, and fails if any step does.
"""

import os
import signal
import sys
import tempfile
import time
import warnings
from contextlib import suppress
from pathlib import Path

import rlkit

NODE = {"node_ip_address": "127.0.0.1", "num_cpus": 1, "object_store_memory": 100 * 2**20}
# Three actors of half a CPU do not fit on one node.
SIZES = {"num_learners": 2, "num_workers": 2, "learner_cpus": 0.5, "worker_cpus": 0.5}
RUN = {"seed": 0, "backend": "ray", "schedule_steps": 100_000, "eval_every": 5000}


class Whereabouts(rlkit.Callback):
    """Each learner's copy notes its process in a folder."""

    def __init__(self, folder: str) -> None:
        self.folder = folder

    def on_sample_end(self, trainer: object, stats: object) -> None:
        Path(self.folder, str(os.getpid())).touch()


def processes(name: str = "") -> list[int]:
    """The others in this network whose command starts so."""
    own, found = os.readlink("/proc/self/ns/net"), []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            is_named = (process / "cmdline").read_text().startswith(name)
            if is_named and os.readlink(process / "ns/net") == own:
                found.append(int(process.name))
    return [each for each in found if each != os.getpid()]


def wait_until_gone(name: str = "") -> None:
    deadline = time.monotonic() + 60
    while left := processes(name):
        if time.monotonic() > deadline:
            sys.exit(f"These processes were left behind: {left}")
        time.sleep(0.2)


def train(address: str, folder: str, notes: str) -> None:
    local = {"address": address, "callbacks": Whereabouts(notes), "progress": False}
    with rlkit.train("ppo", "CartPole-v1", 0, run_dir=folder, **RUN, **SIZES, **local) as trainer:
        for _ in range(4):
            trainer.step()
        assert len(processes("ray::_Actor")) == 3
        (learner,) = {int(note.name) for note in Path(notes).iterdir()} - {os.getpid()}
        os.kill(learner, signal.SIGKILL)
        try:
            trainer.run(100_000)
            sys.exit("The run went on without its learner.")
        except rlkit.LearnerError as error:
            print(f"At {trainer.env_steps:,} steps: {error}")
    wait_until_gone("ray::_Actor")
    print("No learner or worker is left.")
    with warnings.catch_warnings(action="ignore", category=rlkit.InexactResumeWarning):
        resumed = rlkit.load(folder, **local)
    with resumed:
        assert resumed.env_steps == trainer.env_steps
        result = resumed.run(100_000, target_return=475)
        assert resumed.stop_reason == "target_return" and result["workers"]["healthy"] == 2
        score = result["evaluation"]["return_mean"]
        print(f"The resumed run scores {score:.0f} at {resumed.env_steps:,} steps.")
    wait_until_gone("ray::_Actor")


def main() -> None:
    if Path("/proc/net/route").read_text().splitlines()[1:] or "RAY_TMPDIR" not in os.environ:
        sys.exit("Ray calls out by default. Run this under scripts/loopback-only.")
    import ray
    from ray.cluster_utils import Cluster

    cluster = Cluster(initialize_head=True, head_node_args={**NODE, "include_dashboard": False})
    try:
        cluster.add_node(**NODE)
        ray.init(address=cluster.address)
        with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as notes:
            train(cluster.address, folder, notes)
    finally:
        ray.shutdown()
        cluster.shutdown()
    wait_until_gone()
    print("No process is left.")


if __name__ == "__main__":
    main()
