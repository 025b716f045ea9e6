"""What must work on a cluster of two nodes. test_ray.py runs this where only 127.0.0.1 exists."""

import gc
import os
import sys
import time
import warnings
from contextlib import suppress
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import rlkit
from rlkit.env import DummyVectorEnv, RayVectorEnv
from rlkit.testing import BanditEnv, assert_close

NODE = {"node_ip_address": "127.0.0.1", "num_cpus": 1, "object_store_memory": 100 * 2**20}


def bandit_run(algorithm, steps, **settings):
    common = {"seed": 0, "num_workers": 2, "hidden": (8,), "lr": 0.03, "capture": False}
    return rlkit.train(
        algorithm, BanditEnv, steps, eval_every=None, progress=False, **common, **settings
    )


def nodes_of(trainer):
    def node(worker):
        import ray

        return ray.get_runtime_context().get_node_id()

    return trainer.collector.foreach_worker(node)


def check_learnt_on_two_nodes(trainer):
    assert len(set(nodes_of(trainer))) == 2
    assert trainer.result["workers"]["healthy"] == 2
    assert trainer.result["return_mean"] > 0.7, trainer.result["return_mean"]
    assert trainer.evaluate(20).returns.min() == 1


def check_vector_env(address):
    makers = [lambda: gymnasium.make("CartPole-v1")] * 3
    local = DummyVectorEnv(makers)
    with RayVectorEnv(makers, address=address, envs_per_worker=2, max_restarts=1) as envs:
        assert_close(envs.reset(seed=3), local.reset(seed=3))
        for action in ([0, 1, 1], [1, 1, 0]):
            assert_close(envs.step(np.array(action)), local.step(np.array(action)))
        with pytest.raises(AttributeError, match="colour"):
            envs.get_env_attr("colour")
        os.kill(envs.foreach_env(lambda env: os.getpid())[2], 9)
        with pytest.warns(RuntimeWarning, match="env 2 was lost by Ray"):
            assert envs.step(np.array([0, 0, 0]))[3].tolist() == [False, False, True]


def check_envs_only_on_workers(ray):
    """Each of the two workers takes a fraction of a CPU."""
    driver = os.getpid()

    def make():
        assert os.getpid() != driver
        return BanditEnv()

    def wait_until_taken(cpus):
        deadline, total = time.monotonic() + 60, ray.cluster_resources()["CPU"]
        while ray.available_resources().get("CPU", 0) != total - cpus:
            assert time.monotonic() < deadline, ray.available_resources()
            time.sleep(0.1)

    apart = {"backend": "ray", "num_workers": 1, "worker_cpus": 0.25, "envs_only_on_workers": True}
    small = {"seed": 0, "rollout_steps": 16, "hidden": (8,), "lr": 0.03, "capture": False}
    with rlkit.train("ppo", make, 512, eval_every=None, progress=False, **apart, **small) as run:
        assert run.evaluate(20).returns.min() == 1
        wait_until_taken(0.5)
    wait_until_taken(0)


def others_in_this_network():
    own, found = os.readlink("/proc/self/ns/net"), []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if int(process.name) != os.getpid() and os.readlink(process / "ns/net") == own:
                found.append((process / "cmdline").read_text()[:200])
    return found


def main():
    routes = Path("/proc/net/route").read_text().splitlines()[1:]
    if routes or "RAY_TMPDIR" not in os.environ:
        sys.exit("Ray calls out by default. Run this under scripts/loopback-only.")
    ppo = {"rollout_steps": 16, "epochs": 2, "normalize_obs": True}
    with bandit_run("ppo", 2000, **ppo) as local:
        expected = local.policy.state_dict()

    import ray
    from ray.cluster_utils import Cluster

    with pytest.raises(ConnectionError, match="rlkit starts none"):
        bandit_run("ppo", 0, backend="ray")
    cluster = Cluster(initialize_head=True, head_node_args={**NODE, "include_dashboard": False})
    try:
        second = cluster.add_node(**NODE)
        on_ray = {"backend": "ray", "address": cluster.address}
        with bandit_run("ppo", 2000, **ppo, **on_ray, worker_variables={"TOY": "1"}) as trainer:
            check_learnt_on_two_nodes(trainer)
            assert_close(trainer.policy.state_dict(), expected, rtol=0, atol=0)
            assert trainer.collector.foreach_worker(lambda _: os.environ["TOY"]) == ["1", "1"]
        assert not ray.is_initialized()
        print("ppo", flush=True)

        ray.init(address=cluster.address)
        gc.disable()  # so that what is left of this run is still there at the fork
        with bandit_run("es", 3000, backend="ray", noise_std=0.5) as trainer:
            check_learnt_on_two_nodes(trainer)
        print("es", flush=True)
        with bandit_run("ppo", 0, **ppo, context="fork") as trainer:
            trainer.collector.foreach_worker(lambda _: gc.collect())
        gc.enable()
        print("fork", flush=True)
        check_vector_env(cluster.address)
        print("vector env", flush=True)
        check_envs_only_on_workers(ray)
        print("apart", flush=True)

        with bandit_run("impala", 5000, background=True, **on_ray) as trainer:
            check_learnt_on_two_nodes(trainer)
            print("impala", flush=True)
            with pytest.warns(RuntimeWarning, match="lost by Ray"):
                cluster.remove_node(second, allow_graceful=False)
                while not trainer.step()["workers"]["restarts"]:
                    pass
            assert trainer.step()["workers"]["healthy"] == 1
            cluster.add_node(**NODE)
            assert second.node_id not in nodes_of(trainer)
            trainer.run(steps=trainer.env_steps + 1000)
            check_learnt_on_two_nodes(trainer)
        print("node removal", flush=True)
        assert ray.is_initialized()
        with RayVectorEnv([BanditEnv]) as envs:
            ray.shutdown()
            with pytest.raises(ConnectionError, match="has left its Ray cluster"):
                envs.reset()
        assert not ray.is_initialized()
    finally:
        ray.shutdown()
        cluster.shutdown()
    deadline = time.monotonic() + 60
    while others_in_this_network() and time.monotonic() < deadline:
        time.sleep(0.2)
    assert others_in_this_network() == []
    print("nothing left", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore", FutureWarning)
    main()
