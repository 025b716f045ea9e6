"""Several learners: the same update as one, exact resumes, any number on loading, and faults."""

import contextlib
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from torch import nn

import rlkit
from rlkit import checkpoint
from rlkit.capture import across
from rlkit.data import PrioritizedVectorReplayBuffer
from rlkit.errors import CheckpointError, InexactResumeWarning
from rlkit.policy import A2C, DQN, PPO, SAC, TD7, TRPO, CrossQ
from rlkit.testing import BanditEnv, assert_close
from rlkit.trainer.learners.saved import SavedLearners, learners_in
from test.distributed import split
from test.distributed.toys import Counter, is_running, process_ids, small_run

ROOT = Path(__file__).parents[2]
NORMALISED = {"hidden": (8,), "normalize_obs": True, "scale_rewards": True, "max_grad_norm": 0.1}
ROLLOUT = {**NORMALISED, "rollout_steps": split.STEPS}
WHOLE = {"batch_size": 4 * split.STEPS}
EAGER = {"capture": False}
SPLIT = {
    "ppo": (PPO, "CartPole-v1", ROLLOUT | WHOLE | {"epochs": 2, "normalize_returns": True}),
    "dqn": (DQN, "CartPole-v1", NORMALISED | WHOLE | {"target_every": 2}),
    "sac": (SAC, "Pendulum-v1", NORMALISED | WHOLE),
    "ppo that stops by KL": (PPO, "CartPole-v1", ROLLOUT | WHOLE | EAGER | {"target_kl": 2e-7}),
    "a2c with curiosity": (A2C, "CartPole-v1", ROLLOUT | EAGER | {"curiosity": "rnd"}),
    "trpo": (TRPO, "CartPole-v1", ROLLOUT | WHOLE | EAGER | {"epochs": 1, "cg_steps": 2}),
    "crossq": (CrossQ, "Pendulum-v1", NORMALISED | WHOLE | EAGER),
    "dqn with momentum": (
        DQN,
        "CartPole-v1",
        NORMALISED | WHOLE | {"optimizer": "sgd", "optimizer_options": {"momentum": 0.9}},
    ),
}


def two(algorithm, env=None, **settings):
    return small_run(algorithm, env, **{"num_workers": 0, "num_learners": 2, **settings})


def learner_ids():
    return [each.pid for each in multiprocessing.active_children() if "learner" in each.name]


def have_ended(pids):
    deadline = time.monotonic() + 30
    while any(map(is_running, pids)) and time.monotonic() < deadline:
        time.sleep(0.1)
    return not any(map(is_running, pids))


@pytest.fixture(scope="module")
def updates(tmp_path_factory):
    """Of each case: one learner's, and each of two learners'."""
    whole = {name: split.updated(*case, range(4)) for name, case in SPLIT.items()}

    def halves(rank):
        return {
            name: split.updated(*case, (2 * rank, 2 * rank + 1)) for name, case in SPLIT.items()
        }

    first, second = split.in_two_learners(halves, tmp_path_factory.mktemp("group"))
    return {name: (whole[name], first[name], second[name]) for name in SPLIT}


@pytest.mark.parametrize("name", SPLIT)
def test_two_learners_with_half_a_batch_each_update_as_one_with_the_whole(updates, name):
    (before, whole, _), (_, first, report), (_, second, _) = updates[name]
    assert_close(first, second, rtol=0, atol=0)
    tensors = [key for key, value in whole.items() if isinstance(value, torch.Tensor)]
    for key in tensors:
        change = (whole[key] - before[key]).double().norm()
        error = (first[key] - whole[key]).double().norm()
        assert error <= 2e-3 * change + 1e-6 * whole[key].double().norm() + 1e-8, key
    assert any(not torch.equal(whole[key], before[key]) for key in tensors if "head" in key)
    assert any(whole[key] == 5 * 4 * split.STEPS for key in tensors if key.endswith("m.count"))
    if SPLIT[name][2].get("capture", True):
        assert (
            report["gradient_step"].startswith("native") and "reduction" in report["gradient_step"]
        )


def test_statistics_across_learners_are_right_for_any_type_of_number(tmp_path):
    def statistics(rank):
        mixed, small = [0, 1.5][rank], np.uint8([200, rank])
        flags = torch.tensor([True, bool(rank)])
        numbers = [each(mixed) for each in (across.total, across.minimum, across.maximum)]
        arrays = across.total(small), across.minimum(small), across.mean(flags)
        return repr([*numbers, across.total(rank + 1), *(each.tolist() for each in arrays)])

    expected = "[1.5, 0.0, 1.5, 3, [400, 1], [200, 0], [1.0, 0.5]]"
    assert split.in_two_learners(statistics, tmp_path) == [expected] * 2


def test_importance_weights_are_those_of_the_chance_to_be_drawn_by_any_learner(tmp_path):
    priorities = np.array([[1.0, 3.0], [2.0, 14.0]])

    def weights(rank):
        buffer = PrioritizedVectorReplayBuffer(2, 1, alpha=1, beta=1)
        for _ in range(2):
            buffer.add({"obs": [0], "act": [0], "rew": [0], "terminated": [0], "truncated": [0]})
        buffer.update_weight([0, 1], priorities[rank])
        return buffer.importance_weights(np.arange(2))

    # The chances are 1/8, 3/8, 1/16 and 7/16.
    assert_close(
        np.array(split.in_two_learners(weights, tmp_path)),
        np.array([[1 / 2, 1 / 6], [1, 1 / 7]]),
        rtol=1e-5,
    )


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("ppo", {"capture": True, "normalize_obs": True, "batch_size": 8, "num_workers": 2}),
        ("dqn", {"capture": True, "normalize_obs": True, "prioritized": True}),
        ("sac", {"normalize_obs": True}),
    ],
)
def test_a_run_repeats_from_its_seed_and_resumes_exactly(algorithm, settings, tmp_path):
    with two(algorithm, **settings) as unbroken:
        unbroken.run(iterations=6)
    with two(algorithm, **settings, run_dir=tmp_path) as broken:
        broken.run(iterations=3)
    with rlkit.load(tmp_path, capture=broken.policy.capture) as resumed:
        resumed.run(iterations=6)
    assert_close(resumed.policy.state_dict(), unbroken.policy.state_dict(), rtol=0, atol=0)
    for key in ("env_steps", "gradient_steps", "recent_returns", "losses"):
        assert resumed.result[key] == unbroken.result[key]
    records = [json.loads(line) for line in (tmp_path / "progress.jsonl").read_text().splitlines()]
    assert [record["iteration"] for record in records] == [1, 2, 3, 4, 5, 6]
    assert not learner_ids()


@pytest.mark.parametrize(("algorithm", "settings"), [("ppo", {"batch_size": 4}), ("dqn", {})])
def test_counts_are_those_of_a_run_with_one_learner(algorithm, settings):
    results = []
    for count in (1, 2):
        with two(algorithm, Counter, num_envs=4, num_learners=count, **settings) as trainer:
            results.append(trainer.run(iterations=3))
            assert trainer.collector.env_num == 4 // count
            results[-1]["slots"] = trainer.collector.buffer.maxsize * count
    for key in ("env_steps", "gradient_steps", "episodes", "slots", "data_age"):
        assert results[0][key] == results[1][key], key


def transitions(trainer):
    buffer = trainer.collector.buffer
    slots = buffer.sample_indices(0)
    columns = buffer.obs[slots], buffer.obs_next[slots], buffer.weight[slots][:, None]
    return sorted(map(tuple, np.hstack(columns).tolist()))


def test_a_checkpoint_opens_with_any_number_of_learners_and_its_whole_buffer():
    endless = partial(Counter, length=11)
    with two("dqn", endless, num_envs=4, prioritized=True, buffer_size=240) as trainer:
        trainer.run(iterations=3)
        saved, weights, own = trainer.save(), trainer.policy.state_dict(), transitions(trainer)
    with pytest.warns(InexactResumeWarning, match="2 learner.* goes on with 1"):
        one = rlkit.load(saved, env=endless, num_learners=1, capture=False)
    everything = transitions(one)
    assert len(everything) == 96 == 2 * len(own) and set(own) < set(everything)
    assert {row[1] for row in everything} == {0, 1, 2, 3}  # each env has its own vector_index
    assert (one.collector.env_num, one.collector.buffer.maxsize) == (4, 240)
    assert_close(one.policy.state_dict(), weights, rtol=0, atol=0)
    assert_close(rlkit.load_policy(saved).state_dict(), weights, rtol=0, atol=0)
    with pytest.warns(InexactResumeWarning):
        three = rlkit.load(one.save(), env=endless, num_learners=3, capture=False)
    with three, pytest.warns(InexactResumeWarning):
        again = rlkit.load(three.save(), env=endless, num_learners=1, capture=False)
        assert transitions(again) == everything and len(transitions(three)) < 48
        assert three.run(iterations=5)["gradient_steps"] > one.policy.gradient_steps
    assert three.recipe["num_envs"] == 6


@pytest.mark.parametrize(
    ("change", "said"), [({"version": 2}, "Upgrade it"), ({"total": 3}, "malformed")]
)
def test_learners_of_a_later_version_or_a_wrong_count_are_refused(change, said):
    meta, tree = {}, {}
    SavedLearners(2, parts=(b"part",)).add_to(meta, tree)
    assert learners_in(checkpoint.read(checkpoint.save(tree, meta=meta))).parts == (b"part",)
    meta["learners"] |= change
    with pytest.raises(CheckpointError, match=said):
        learners_in(checkpoint.read(checkpoint.save(tree, meta=meta)))


class Clock:
    """A `preprocess_fn` that shows how many steps it has seen."""

    def __init__(self):
        self.steps = 0

    def __call__(self, obs_next=None, **_):
        if obs_next is not None:
            self.steps += 1
            return {"obs_next": np.full_like(obs_next, self.steps)}


@pytest.mark.parametrize("workers", [{}, {"num_workers": 2, "fragment_steps": 4}])
def test_a_learner_that_joins_goes_on_from_what_a_preprocess_fn_has_kept(workers):
    code = {"env": Counter, "capture": False}
    with two("dqn", preprocess_fn=Clock(), num_learners=1, **code, **workers) as trainer:
        trainer.step()
        saved = trainer.save(buffer=False)
    with pytest.warns(InexactResumeWarning):
        with rlkit.load(saved, num_learners=2, preprocess_fn=Clock(), **code) as both:
            both.step()
            saved = both.save()
        with rlkit.load(saved, num_learners=1, preprocess_fn=Clock(), **code) as one:
            buffer = one.collector.buffer
    assert len(buffer) == 32 and buffer.obs_next[buffer.sample_indices(0)].min() == 17


def test_one_long_episode_is_dealt_out_evenly():
    endless = partial(Counter, length=99)
    with two("dqn", endless, num_envs=1, num_learners=1) as one:
        one.step()
        saved = one.save()
    with pytest.warns(InexactResumeWarning):
        both = rlkit.load(saved, env=endless, num_learners=2, capture=False)
    with both:
        assert len(both.collector.buffer) == 16


def test_workers_are_numbered_through_all_learners_and_go_to_those_that_are_left():
    with two("dqn", Counter, num_workers=2, fragment_steps=4) as trainer:
        assert trainer.run(iterations=2)["workers"]["healthy"] == 2
        saved = trainer.save()
    with pytest.warns(InexactResumeWarning):
        one = rlkit.load(saved, env=Counter, num_learners=1, capture=False)
    with one:
        assert one.run(iterations=3)["workers"]["healthy"] == 2
        buffer = one.collector.buffer
        assert np.bincount(buffer.obs[buffer.sample_indices(0), 0].astype(int)).tolist() == [
            0,
            48,
            48,
        ]


class Meddler(rlkit.Callback):
    """Changes the run from every kind of hook."""

    def __init__(self):
        self.updates = self.results = 0

    def on_episode_end(self, trainer, episode):
        trainer.add_metric("process", os.getpid())
        episode.metrics["results"] = self.results
        trainer.policy.clip = 0.1 + 0.01 * episode.length

    def on_update_end(self, trainer, losses):
        self.updates += 1
        trainer.policy.lr = 1e-3 * (1 + abs(losses["critic_loss"]))

    def on_result(self, trainer, result):
        self.results += 1
        if self.results == 1:
            trainer.set_env_attr("length", 4)
            trainer.policy.reset_networks("critic")
            trainer.schedule("entropy_weight", lambda steps: steps / 1e4)
        elif self.results == 2:
            trainer.policy.actor.body = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8))
        elif self.results == 8:
            trainer.stop()


def test_what_callbacks_change_reaches_every_learner():
    with two("ppo", Counter, callbacks=(callback := Meddler())) as trainer:
        result = trainer.run(iterations=20)
        assert result["metrics"]["process"] == (os.getpid() + learner_ids()[0]) / 2
    assert (trainer.stop_reason, callback.updates, callback.results) == ("stop", 8, 8)
    assert result["metrics"]["results"] == 7
    assert result["recent_lengths"][-8:] == [4] * 8


class RollsBack(rlkit.Callback):
    _unsaved = ("saved",)
    level = 0

    def on_episode_end(self, trainer, episode):
        episode.metrics["level"] = self.level

    def on_result(self, trainer, result):
        if result["iteration"] == 1:
            self.saved = trainer.save()
        elif result["iteration"] == 3 and not self.level:
            self.level = 1
            trainer.restore(self.saved)


def test_a_hook_that_rolls_the_run_back_leaves_callbacks_and_schedules_alike():
    with two("ppo", Counter, callbacks=RollsBack(), lr=lambda steps: 1 / (100 + steps)) as trainer:
        result = trainer.run(iterations=4)
    assert result["metrics"]["level"] == 1 and trainer.policy.lr == 1 / (100 + 3 * 16)


def test_rollouts_of_unequal_length_take_equally_many_steps():
    def env(vector_index):
        return Counter(0, vector_index, length=3 + 10 * vector_index)

    settings = {"whole_episodes": True, "horizon": 13, "batch_size": 4, "curiosity": "rnd"}
    with two("ppo", env, **settings, memory="gru", sequence_length=2, memory_size=4) as trainer:
        assert trainer.run(iterations=2)["env_steps"] == 2 * (9 + 13)


def test_every_learner_of_a_loaded_run_gets_room_for_whole_episodes():
    def env(vector_index):
        return Counter(0, vector_index, length=13)

    with two("ppo", env) as trainer:
        saved = trainer.save()
    with rlkit.load(saved, env=env, whole_episodes=True, horizon=13, capture=False) as trainer:
        assert trainer.step()["env_steps"] == 2 * 13


class KeepsAverage(DQN):
    pooled = staticmethod(lambda x: x)

    def build(self):
        super().build()
        self.average = 0.0

    def learn(self, batch):
        self.average += 0.1 * (self.pooled(float(batch.obs.mean())) - self.average)
        return super().learn(batch)


class SkipsSteps(DQN):
    def learn(self, batch):
        if batch.obs[0, 1]:
            across.mean(1.0)
        return super().learn(batch)


def own_run(cls, env=None, **settings):
    small = {"learning_starts": 16, "batch_size": 8, "iteration_steps": 32, "num_learners": 2}
    return rlkit.train(cls, env or "CartPole-v1", 64, progress=False, **small | settings)


def test_a_statistic_of_ones_own_is_an_error_until_it_is_reduced():
    with pytest.raises(rlkit.LearnerError, match="no longer agree on average of KeepsAverage"):
        own_run(KeepsAverage, **EAGER)

    class Mended(KeepsAverage):
        pooled = staticmethod(across.mean)

    class Declared(KeepsAverage):
        per_learner = ("average",)

    for cls in (Mended, Declared):
        with own_run(cls, **EAGER) as trainer:
            assert trainer.policy.average


def test_learners_that_take_different_paths_are_an_error():
    with pytest.raises(rlkit.LearnerError, match="out of step"):
        own_run(SkipsSteps, Counter, num_envs=2, **EAGER)
    assert not learner_ids()


class DrawsApart(TD7):
    def learn(self, batch):
        for own in (batch.act, self.rng.random(1), self.learning_noise.get_state(), torch.rand(1)):
            assert len(set(across.gather(np.asarray(own).tobytes()))) == 2
        return super().learn(batch)


@pytest.mark.parametrize("offline_steps", [None, 2])
def test_learners_draw_their_own_samples_and_noise(offline_steps, tmp_path):
    actions = iter(np.linspace(-2, 2, 200, dtype=np.float32)[:, None])
    rlkit.offline.record(
        lambda _: next(actions), "Pendulum-v1", tmp_path / "data.jsonl", episodes=1
    )
    online = {"offline_steps": offline_steps} | ({"learning_starts": 2} if offline_steps else {})
    small = {"hidden": (8,), "embedding_size": 8, "batch_size": 16, "iteration_steps": 4, **EAGER}
    run = {"dataset": tmp_path / "data.jsonl", "prioritized": True, "num_learners": 2, "seed": 0}
    with rlkit.train(DrawsApart, "Pendulum-v1", 8, **run, **small, **online) as trainer:
        assert trainer.policy.gradient_steps >= 8


class Counting(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += self.training
        return super().forward(x)


def test_a_step_with_effects_in_python_runs_once_for_each_call():
    calls = []
    for count in (1, 2):
        with pytest.warns(rlkit.CaptureWarning):
            run = own_run(DQN, network=partial(Counting, out_features=8), num_learners=count)
        with run:
            calls.append(run.policy.actor.body.calls)
    assert calls[0] == calls[1] > 0


@pytest.mark.parametrize(
    ("fault", "said"),
    [("die", "Learner 1 was killed by SIGKILL"), ("hang", "Learner 1 did not answer")],
)
def test_a_lost_learner_ends_the_run_with_a_checkpoint_and_no_process(fault, said, tmp_path):
    folder = tmp_path / "run"
    trainer = two(
        "dqn", Counter, num_workers=2, run_dir=folder, learner_timeout=3, fragment_steps=4
    )
    with trainer:
        trainer.step(), trainer.step()
        (learner,) = learner_ids()
        children = Path(f"/proc/{learner}/task/{learner}/children").read_text().split()
        pids = [learner, *map(int, children), *process_ids(trainer.collector.env)]
        os.kill(learner, signal.SIGKILL if fault == "die" else signal.SIGSTOP)
        with pytest.raises(rlkit.LearnerError, match=said):
            trainer.run(iterations=4)
        with pytest.raises(rlkit.LearnerError, match="have ended"):
            trainer.step()
    assert len(pids) == 3 and have_ended(pids)
    with pytest.warns(InexactResumeWarning, match="a learner was lost"):
        resumed = rlkit.load(folder, env=Counter, capture=False)
    with resumed:
        assert_close(resumed.policy.state_dict(), trainer.policy.state_dict(), rtol=0, atol=0)
        assert resumed.run(iterations=4)["env_steps"] == 4 * 32


def test_the_checkpoint_after_a_loss_keeps_the_last_whole_one_and_its_transitions(tmp_path):
    settings = {"run_dir": tmp_path, "keep_checkpoints": 1, "prioritized": True}
    with two("dqn", Counter, **settings) as trainer:
        trainer.run(iterations=2)
        trainer.step()
        os.kill(*learner_ids(), signal.SIGKILL)
        with pytest.raises(rlkit.LearnerError):
            trainer.step()
    whole, _ = sorted(tmp_path.glob("checkpoints/step-*"))
    with rlkit.load(whole, env=Counter) as exact:
        assert exact.env_steps == 64
    with pytest.warns(InexactResumeWarning, match="their transitions since step 64"):
        resumed = rlkit.load(tmp_path, env=Counter, num_learners=1)
    assert resumed.env_steps == 96
    assert np.bincount([int(row[1]) for row in transitions(resumed)]).tolist() == [48, 32]


def test_another_learners_error_is_raised_as_it_is(tmp_path):
    (trap := tmp_path / "trap").write_text("raise")

    def env(vector_index):
        return Counter(1 + vector_index, 0, trap=trap)

    with two("ppo", env) as trainer:
        with pytest.raises(KeyError, match="the env is broken") as caught:
            trainer.step()
        assert "Raised in learner 1" in str(caught.value.__notes__) and not learner_ids()
        with pytest.warns(InexactResumeWarning, match="lacks the other learners' open episodes"):
            assert rlkit.load_policy(trainer.save()).gradient_steps == 0


class Interrupter(rlkit.Callback):
    def on_update_end(self, trainer, losses):
        if trainer.iteration == 1:
            os.kill(os.getpid(), signal.SIGINT)


def listening_addresses(pid):
    sockets = set()
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            sockets.add(os.readlink(link))
    tables = Path("/proc/net").glob("tcp*")
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    return {
        row[1].split(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets
    }


def test_local_learners_listen_on_loopback_wait_while_idle_and_save_on_ctrl_c(tmp_path, request):
    # A job that a shell starts in the background ignores SIGINT.
    outer = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, outer))
    with two("ppo", run_dir=tmp_path, callbacks=Interrupter(), learner_timeout=1) as trainer:
        for pid in (os.getpid(), *learner_ids()):
            assert listening_addresses(pid) == {"0100007F"}
        time.sleep(6.5)  # past gloo's own limit for a wait too
        with pytest.raises(KeyboardInterrupt):
            trainer.run(iterations=5)
    with rlkit.load(tmp_path, callbacks=(), capture=False) as resumed:
        assert resumed.iteration == 2


class OwnOptimizer(DQN):
    def build(self):
        super().build()
        self.own = torch.optim.SGD(self.actor.parameters())


@pytest.mark.parametrize(
    ("algorithm", "env", "settings", "said"),
    [
        ("es", "CartPole-v1", {}, "ES cannot be split among 2 learners: it searches"),
        ("psrl", "FrozenLake-v1", {}, "PSRL cannot be split"),
        ("a3c", "CartPole-v1", {"num_workers": 2}, "worker_gradients"),
        ("ppo", "CartPole-v1", {"num_agents": 2}, "with many agents"),
        (OwnOptimizer, "CartPole-v1", {}, "optimiser of torch.optim"),
        ("ppo", gymnasium.make("CartPole-v1"), {}, "make their own envs"),
        ("ppo", BanditEnv, {"num_envs": 3}, "try 4"),
        ("ppo", BanditEnv, {"learner_cpus": 0.5}, "learner_cpus=0.5 has no effect"),
        ("ppo", BanditEnv, {"learner_gpus": 1}, "does not suit device='cpu'"),
        ("ppo", BanditEnv, {"num_learners": 1, "learner_timeout": 5}, "no effect with one learner"),
        ("ppo", BanditEnv, {"num_learners": 0}, "num_learners"),
    ],
)
def test_what_cannot_be_split_is_refused_with_the_reason(algorithm, env, settings, said):
    with pytest.raises(ValueError, match=said):
        rlkit.train(algorithm, env, 0, **{"num_learners": 2, **settings})
    assert not learner_ids()


def isolated(*arguments):
    """The output of Python with these arguments, where no address but 127.0.0.1 exists."""
    script = str(ROOT / "scripts/loopback-only")
    if sys.platform != "linux" or subprocess.run([script, "true"]).returncode:
        pytest.skip("no network namespace can be made here")
    command = [script, sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_torchrun_gives_the_run_that_local_learners_do(tmp_path):
    launch = "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"
    output = isolated(*launch, "-m", "test.distributed.under_torchrun", tmp_path)
    assert output.split() == ["finished"]  # once: only the first process goes on with the script
    with two("ppo") as local:
        local.run(iterations=4)
    assert_close(
        rlkit.load_policy(tmp_path).state_dict(), local.policy.state_dict(), rtol=0, atol=0
    )
