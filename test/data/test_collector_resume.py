"""A restored collector goes on as the saved one would have, or says why it cannot."""

import warnings

import envpool
import numpy as np
import pytest

from rlkit import checkpoint
from rlkit.data import AsyncCollector, Collector, ReplayBuffer, VectorReplayBuffer
from rlkit.env import SubprocVectorEnv, make_envs
from rlkit.errors import CheckpointError, InexactResumeWarning
from test.data.corridor import Clock, Corridor, Shapeless, Steady, Walker, column, vector


class StepCounter:
    def on_episode_step(self, episode):
        episode.data["steps"] = episode.data.get("steps", 0) + 1

    def on_episode_end(self, episode):
        episode.metrics["steps"] = episode.data["steps"]


class Swinger(Walker):
    """Its action depends on its state."""

    def forward(self, batch, state=None):
        result = super().forward(batch, state)
        result.act = (result.state[:, 0] // 3 % 2).astype(int)
        return result


def build(seed, vectorize="dummy"):
    envs = make_envs("CartPole-v1", 3, seed, vectorize=vectorize)
    columns = ["episode_id", "step_index", "prev_act", "prev_rew"]
    policy = Swinger(envs.single_action_space)
    buffer = VectorReplayBuffer(900, 3)
    return Collector(policy, envs, buffer, horizon=30, extra_columns=columns, hooks=StepCounter())


def go_on(collector):
    results = [
        collector.collect(n_step=60),
        collector.collect(n_step=60, random=True),
        collector.collect(n_episode=4),
    ]
    for stats in results:
        assert stats.metrics.get("steps", stats.lens).tolist() == stats.lens.tolist()
    return [stats.returns.tolist() for stats in results], collector.collect_step


@pytest.mark.filterwarnings("error::rlkit.errors.InexactResumeWarning")
@pytest.mark.parametrize("vectorize", ["dummy", "subprocess"])
@pytest.mark.parametrize("before", [0, 50])
def test_restored_collector_goes_on_bit_for_bit(vectorize, before):
    first, second = build(0, vectorize), build(99, vectorize)
    with first.env, second.env:
        if before:
            first.collect(n_step=before, random=True)
            first.collect(n_step=before)
        saved = checkpoint.read(checkpoint.save({"collector": first, "buffer": first.buffer}))
        second.collect(n_step=21)
        for _ in range(2):
            saved.restore(second, at=("collector",))
            saved.restore(second.buffer, at=("buffer",))
        assert go_on(second) == go_on(first)
        assert second.buffer[:] == first.buffer[:]


def test_saving_changes_nothing_and_leaves_out_the_buffer():
    plain, saved = build(0), build(0)
    for collector in (plain, saved):
        collector.collect(n_step=30)
    assert b"obs_next" not in checkpoint.save(saved)
    assert b"obs_next" in checkpoint.save(saved.buffer)
    assert go_on(saved) == go_on(plain)


@pytest.mark.parametrize("options", [{}, {"batch_size": 2}])
def test_envpool_resumes_with_one_warning_and_cut_episodes(options):
    def make():
        pool = envpool.make_gymnasium("CartPole-v1", num_envs=3, **options)
        return AsyncCollector(Steady(), pool, VectorReplayBuffer(300, 3))

    first, second = make(), make()
    first.collect(n_step=6)
    saved = checkpoint.read(checkpoint.save([first, first.buffer]))
    with pytest.warns(InexactResumeWarning, match="envs 0 to 2: envpool") as caught:
        saved.restore(second, at=(0,))
    assert len(caught) == 1
    saved.restore(second.buffer, at=(1,))
    open_slots = second.buffer.unfinished_index()
    stats = second.collect(n_episode=3, equal_share=True)
    assert len(open_slots) and second.buffer.truncated[open_slots].all()
    assert (second.buffer.info.elapsed_step[open_slots + 1] == 1).all()
    assert stats.lens.sum() == stats.n_collected_steps == second.collect_step - 6


def test_only_the_env_that_cannot_be_restored_starts_anew():
    class Connected(Clock):
        def __init__(self, length):
            super().__init__(length)
            self.feed = (price for price in range(9)) if length == 9 else None

    def make():
        return Collector(Steady(), vector(Connected, [8, 9]), VectorReplayBuffer(20, 2))

    first, second = make(), make()
    first.collect(n_step=4)
    saved = checkpoint.save([first, first.buffer])
    with pytest.warns(InexactResumeWarning, match=r"\(env 1: Connected.feed"):
        checkpoint.read(saved).restore([second, second.buffer])
    second.collect(n_step=4)
    assert column(second.buffer, "obs") == [0, 1, 2, 3, 0, 1, 0, 1]
    assert column(second.buffer, "truncated") == [0, 0, 0, 0, 0, 1, 0, 0]


def test_envs_in_flight_start_anew():
    def make():
        envs = vector(Clock, [50] * 3, SubprocVectorEnv, {"wait_num": 1})
        return AsyncCollector(Steady(), envs, VectorReplayBuffer(300, 3))

    first, second = make(), make()
    with first.env, second.env:
        first.collect(n_step=20)
        saved = checkpoint.save([first, first.buffer])
        first.collect(n_step=20)
        second.collect(n_step=5)
        with pytest.warns(InexactResumeWarning):
            checkpoint.read(saved).restore([second, second.buffer])
        second.collect(n_step=20)
    for ring in (*first.buffer.buffers, *second.buffer.buffers):
        if len(ring):
            batch = ring[:]
            assert (batch.obs_next == batch.obs + 1).all()
            assert (batch.obs[1:, 0] == 0).tolist() == batch.done[:-1].tolist()


def test_live_objects_in_info_are_named_and_do_not_stop_the_resume():
    first, second = (Collector(Walker(), Corridor(5), hooks=StepCounter()) for _ in range(2))
    first.collect(n_step=2)
    with pytest.warns(UserWarning, match="info.*Corridor"):
        saved = checkpoint.save(first)
    checkpoint.read(saved).restore(second)
    assert second.collect(n_step=3).metrics["steps"].tolist() == [5]


def test_observation_that_could_not_be_saved_is_never_acted_on():
    first, second = (Collector(Walker(), Shapeless(3, "graph"), ReplayBuffer(5)) for _ in range(2))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        saved = checkpoint.save(first)
    with pytest.warns(InexactResumeWarning):
        checkpoint.read(saved).restore(second)
    second.collect(n_step=1)
    assert len(second.buffer.obs[0].edges) == 3


def test_another_number_of_envs_is_refused():
    saved = checkpoint.save(Collector(Steady(), vector(Clock, [3, 3])))
    other = Collector(Steady(), Clock(3))
    with pytest.raises(CheckpointError, match="saved with 2 envs, but this one has 1"):
        checkpoint.read(saved).restore(other)
    assert np.array_equal(other.collect(n_episode=1).lens, [3])
