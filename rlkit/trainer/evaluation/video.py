"""Turns an env's frames into an .mp4 or .gif file, with no display."""

import ctypes.util
import functools
import inspect
import os
import shutil
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.error import DependencyNotInstalled

from rlkit.atomic import replace_file
from rlkit.checks import check_path
from rlkit.data import Episode
from rlkit.env import BaseVectorEnv
from rlkit.env.make import envpool_module, envpool_task
from rlkit.extras import require

FRAMES_PER_SECOND = 30
"""For envs that declare no `render_fps`."""
_FASTEST_GIF = 50  # browsers slow down anything faster
_PALETTE = "split[a][b];[a]palettegen=stats_mode=single[p];[b][p]paletteuse=new=1:dither=none"
_EVEN_SIDES = "pad=ceil(iw/2)*2:ceil(ih/2)*2"
_WHOLE_FRAMES = ["-vf", _PALETTE, "-gifflags", "0"]
_ENCODINGS: dict[str, dict[str, Any]] = {
    # Players need even sides, and padding keeps the pixels sharp where scaling would not.
    "mp4": {"codec": "libx264", "quality": 7, "output_params": ["-vf", _EVEN_SIDES]},
    # Whole frames: ffmpeg's differences between frames go wrong when an earlier palette returns.
    "gif": {"codec": "gif", "quality": None, "pix_fmt_out": "pal8", "output_params": _WHOLE_FRAMES},
}
_OPENGL = "On Debian or Ubuntu: apt-get install libegl1 libgl1-mesa-dri libosmesa6."
_TRY_POOL = """
import ctypes, sys, envpool
libraries = [ctypes.CDLL(name, ctypes.RTLD_GLOBAL) for name in sys.argv[2:]]
pool = envpool.make_gymnasium(sys.argv[1], num_envs=1, render_mode="rgb_array")
pool.reset()
pool.render()
"""


def check_format(name: str) -> str:
    if name not in _ENCODINGS:
        raise ValueError(f"video_format must be {' or '.join(_ENCODINGS)}, not {name!r}.")
    return name


def check_file(file: object) -> Path:
    """The path, once it is known that such a video can be made."""
    path = check_path("video", file)
    if path.suffix[1:].lower() not in _ENCODINGS:
        raise ValueError(f"The name of a video must end in .mp4 or .gif, and {path} does not.")
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Give the name of the video's file.")
    _ffmpeg()
    return path


def drawing_options(env: Callable[..., Any] | str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Keywords of `make_envs` for an env in this process that draws its frames."""
    keywords = dict(options.get("env_kwargs") or {})
    if isinstance(env, str):
        if (task := envpool_task(env)) is not None:
            _ready_pool_to_draw(task)
            keywords.pop("batch_size", None)
        keywords["render_mode"] = "rgb_array"
    else:
        with suppress(TypeError, ValueError):  # it takes none, and may set the mode itself
            inspect.signature(env).bind_partial(render_mode="rgb_array")
            keywords["render_mode"] = "rgb_array"
    return {"env_kwargs": keywords, **{n: options.get(n) for n in ("wrappers", "num_agents")}}


@contextmanager
def headless() -> Iterator[None]:
    """Keep pygame and MuJoCo from looking for a screen or speakers that are not there."""
    wanted = {"SDL_AUDIODRIVER": "dummy", "PYGAME_HIDE_SUPPORT_PROMPT": "1"}
    if sys.platform == "linux" and not any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY"))):
        wanted["SDL_VIDEODRIVER"] = "dummy"
        if "mujoco" in sys.modules:  # its import would fail on a machine with no EGL
            wanted["MUJOCO_GL"] = "egl"
    added = {name: value for name, value in wanted.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


def frame_of(envs: BaseVectorEnv) -> np.ndarray:
    """What the first env shows, as `[height, width, 3]` bytes."""
    _ffmpeg()
    try:
        with headless():
            frame = envs.render()[0]
    except NotImplementedError:
        frame = None
    except DependencyNotInstalled:
        require("pygame", "video", "Drawing this env")
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        if any(frame.name == "_get_opengl_backend" for frame in frames):  # Gymnasium's
            raise OSError(f"MuJoCo needs OpenGL to draw, and failed: {error}. {_OPENGL}") from error
        raise
    if not isinstance(frame, np.ndarray):
        raise ValueError(
            f"A video needs images, but the env's render() returned {frame!r:.40}. Make it with "
            'render_mode="rgb_array": a function that makes an env is given that keyword if it '
            "takes it."
        )
    if frame.ndim == 2:
        frame = frame[..., None]
    if frame.dtype != np.uint8 or frame.ndim != 3 or frame.shape[2] not in (1, 3, 4):
        raise ValueError(
            f"A video needs uint8 images of shape (height, width, 3), but the env's render() "
            f"returned {frame.dtype} of shape {frame.shape}."
        )
    return np.ascontiguousarray(np.broadcast_to(frame[..., :3], (*frame.shape[:2], 3)))


class Camera:
    """A collector's hooks that film the first env. Frames stream out, so none is kept."""

    def __init__(self, envs: BaseVectorEnv, draft: Path) -> None:
        self._envs, self._draft = envs, draft
        self._opening: np.ndarray | None = None
        self._shape: tuple[int, ...] | None = None
        self._writer: Any = None

    def on_episode_start(self, episode: Episode) -> None:
        # Held back, because a collector also starts an episode that it never plays.
        if episode.env_id == 0:
            self._opening = frame_of(self._envs)

    def on_episode_step(self, episode: Episode) -> None:
        if episode.env_id == 0:
            if self._opening is not None:
                self._write(self._opening)
                self._opening = None
            self._write(frame_of(self._envs))

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()

    def _write(self, frame: np.ndarray) -> None:
        if self._writer is None:
            self._shape, kind, rate = frame.shape, self._draft.suffix[1:], _frame_rate(self._envs)
            options = {"macro_block_size": 1, "ffmpeg_log_level": "error", **_ENCODINGS[kind]}
            options["fps"] = min(rate, _FASTEST_GIF) if kind == "gif" else rate
            self._writer = _ffmpeg().write_frames(str(self._draft), frame.shape[1::-1], **options)
            self._writer.send(None)
        if frame.shape != self._shape:
            raise ValueError(
                f"The env's frames changed shape from {self._shape} to {frame.shape}. Those of "
                "one video must be alike."
            )
        self._writer.send(frame)


@contextmanager
def filming(envs: BaseVectorEnv, path: Path) -> Iterator[Camera]:
    """The file appears, or replaces an older one, only when it is whole."""
    with tempfile.TemporaryDirectory() as folder:
        draft = Path(folder, "video" + path.suffix.lower())
        with closing(Camera(envs, draft)) as camera:
            yield camera
        if not draft.exists() or not draft.stat().st_size:
            raise OSError(f"ffmpeg could not encode {path}. Its own message is above.")
        with draft.open("rb") as source:
            replace_file(path, lambda file: shutil.copyfileobj(source, file))


def _ffmpeg() -> Any:
    return require("imageio_ffmpeg", "video", "Writing a video")


def _frame_rate(envs: BaseVectorEnv) -> float:
    with suppress(AttributeError, KeyError, TypeError):
        if (rate := float(envs.get_env_attr("metadata", 0)[0]["render_fps"])) > 0:
            return rate
    return FRAMES_PER_SECOND


@functools.cache
def _ready_pool_to_draw(task: str) -> None:
    """Without OpenGL, envpool's MuJoCo ends the whole process, so another one tries first."""
    if not envpool_module(task).startswith("envpool.mujoco"):
        return
    # Its MuJoCo may not see the EGL that comes in its own wheel, but does see a loaded OSMesa.
    osmesa = ctypes.util.find_library("OSMesa")
    for libraries in ([], [osmesa]) if osmesa else ([],):
        command = [sys.executable, "-c", _TRY_POOL, task, *libraries]
        if (trial := subprocess.run(command, capture_output=True)).returncode == 0:
            for library in libraries:
                ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
            return
    said = (trial.stderr or trial.stdout).decode(errors="replace").strip()[-200:]
    raise OSError(f"envpool needs OpenGL to draw {task}, and failed: {said}. {_OPENGL}")
