import sys

import gymnasium
import imageio_ffmpeg
import numpy as np
import pettingzoo
import pytest

import rlkit
from rlkit.cli import main

SMALL = {"seed": 0, "num_envs": 1, "rollout_steps": 8, "epochs": 1, "capture": False}
SMALL |= {"progress": False, "eval_episodes": 1}


class Fade(gymnasium.Env):
    """Three steps, each redder by 60. Its sides are odd, which H.264 does not allow."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 5}  # noqa: RUF012
    observation_space = gymnasium.spaces.Box(0, 3, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        return np.full(1, self.time, np.float32), self.np_random.random(), self.time == 3, False, {}

    def render(self):
        if self.render_mode == "rgb_array":
            return np.tile(np.uint8([60 * self.time, 100, 0]), (33, 47, 1))


def watch(path):
    reader = imageio_ffmpeg.read_frames(str(path))
    meta = next(reader)
    shape = (*meta["size"][::-1], 3)
    return np.array([np.frombuffer(frame, np.uint8).reshape(shape) for frame in reader]), meta


@pytest.mark.parametrize("name", ["a b%d.mp4", "new/a.GIF"])
def test_a_video_has_each_state_of_each_episode_once_at_the_envs_rate(tmp_path, name):
    saved = rlkit.train("ppo", Fade, 0, **SMALL).save()
    stats = rlkit.evaluate(saved, 3, env=Fade, video=tmp_path / name, video_episodes=2)
    frames, meta = watch(tmp_path / name)
    expected = [[red, 100, 0] for red in (0, 60, 120, 180) * 2]
    np.testing.assert_allclose(frames[:, 16, 20], expected, atol=6)
    assert meta["fps"] == 5
    assert stats.returns.tolist() == rlkit.evaluate(saved, 3, env=Fade).returns.tolist()


def test_periodic_videos_change_nothing_and_go_on_after_a_resume(tmp_path):
    filmed = rlkit.train("ppo", Fade, 24, run_dir=tmp_path, video_every=16, **SMALL)
    assert filmed.result["losses"] == rlkit.train("ppo", Fade, 24, **SMALL).result["losses"]
    rlkit.load(tmp_path, env=Fade, video_format="gif").run(32)
    names = sorted(path.name for path in (tmp_path / "videos").iterdir())
    assert names == ["step-0000000016.mp4", "step-0000000032.gif"]


def test_a_video_has_the_number_of_its_checkpoint_when_agent_steps_are_counted(tmp_path):
    class SecondAgent(rlkit.Callback):
        def on_sample_end(self, trainer, stats):
            trainer.totals.agent_steps += stats.n_collected_steps

    counting = {"count_steps_by": "agent", "callbacks": SecondAgent()}
    rlkit.train("ppo", Fade, 16, run_dir=tmp_path, video_every=16, **counting, **SMALL)
    names = sorted(path.name for path in tmp_path.glob("*/step-*"))
    assert names == ["step-0000000008.ckpt", "step-0000000008.mp4"]


@pytest.mark.parametrize("env", ["CartPole-v1", "envpool:CartPole-v1"])
def test_the_command_films_with_no_display(tmp_path, monkeypatch, capsys, env):
    monkeypatch.delenv("DISPLAY", raising=False)
    rlkit.train("ppo", env, 0, eval_horizon=4, **SMALL).save(tmp_path / "a")
    assert main(["eval", str(tmp_path / "a"), "--video", str(tmp_path / "a.mp4")]) == 0
    frames, _ = watch(tmp_path / "a.mp4")
    assert len(frames) == 5 and frames[0].std() > 5 and (frames[0] != frames[-1]).any()
    assert "Wrote" in capsys.readouterr().out


def test_a_game_of_many_agents_has_a_frame_for_each_move(tmp_path):
    def make_env(render_mode=None):
        return pettingzoo.make("aec", "classic/tictactoe-v3", render_mode=render_mode)

    trainer = rlkit.train("ppo", make_env, 0, run_dir=tmp_path, video_every=8, **SMALL)
    stats = trainer.evaluate(video=tmp_path / "a.mp4")
    assert len(watch(tmp_path / "a.mp4")[0]) == stats.lens[0] + 1


def test_an_env_that_cannot_draw_is_refused_before_the_run_starts(tmp_path):
    with pytest.raises(ValueError, match='render_mode="rgb_array"'):
        rlkit.train("ppo", lambda: Fade(), 8, run_dir=tmp_path / "a", video_every=8, **SMALL)
    assert not (tmp_path / "a").exists()


def test_a_failure_in_mid_film_keeps_the_older_file(tmp_path):
    class Shrinks(Fade):
        def render(self):
            return super().render()[self.time :]

    (tmp_path / "a.mp4").write_text("older")
    with pytest.raises(ValueError, match="changed shape"):
        rlkit.train("ppo", Shrinks, 0, **SMALL).evaluate(video=tmp_path / "a.mp4")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["older"]


def test_wrong_requests_say_what_is_missing(tmp_path, monkeypatch):
    trainer = rlkit.train("ppo", Fade, 0, **SMALL)
    with pytest.raises(ValueError, match=r"\.mp4 or \.gif"):
        trainer.evaluate(video=tmp_path / "a.avi")
    with pytest.raises(ValueError, match="run_dir"):
        rlkit.train("ppo", Fade, 0, video_every=8)
    with pytest.raises(ValueError, match="without video"):
        rlkit.evaluate(trainer.save(), env=Fade, video_episodes=2)
    monkeypatch.setitem(sys.modules, "imageio_ffmpeg", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[video\]"'):
        trainer.evaluate(video=tmp_path / "a.mp4")
