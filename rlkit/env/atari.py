"""Gymnasium's Atari games with the frames, lives and clipped rewards of envpool's."""

import dataclasses
from collections.abc import Mapping
from typing import Any, SupportsFloat

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.wrappers import AtariPreprocessing, StickyAction

from rlkit.checks import check_count, check_flag, check_number
from rlkit.env import atari_ids
from rlkit.env.rows import LIFE_LOST, SCORE
from rlkit.extras import require

Info = dict[str, Any]
_NEXT_LIFE = {"next_life": True}
_AS_IT_IS = 'For the emulator as it is, write the id alone and give obs_type="rgb" in env_kwargs.'


@dataclasses.dataclass(frozen=True)
class Settings:
    """The keywords that envpool's Atari has too, with its defaults."""

    stack_num: int = 4
    frame_skip: int = 4
    noop_max: int = 30
    img_height: int = 84
    img_width: int = 84
    max_episode_steps: int = 27_000
    gray_scale: bool = True
    use_fire_reset: bool = True
    episodic_life: bool = False
    reward_clip: bool = False

    @classmethod
    def take(cls, keywords: dict[str, Any]) -> "Settings":
        """Check its own keywords, and remove them from the emulator's."""
        values: dict[str, Any] = {}
        for field in dataclasses.fields(cls):
            name, value = field.name, keywords.pop(field.name, field.default)
            if field.type is bool:
                values[name] = check_flag(name, value)
            else:
                values[name] = check_count(name, value, least=0 if name == "noop_max" else 1)
        return cls(**values)


def check_raw_keywords(env_id: str, keywords: Mapping[str, object]) -> None:
    """Refuse those of the preprocessing, for a game that does not get it."""
    for field in dataclasses.fields(Settings):
        if field.name in keywords and field.name != "max_episode_steps":  # Gymnasium has that too
            raise ValueError(
                f"{field.name} is a keyword of Atari preprocessing, but here {env_id} is the "
                f'emulator as it is. Leave it out, or write "{atari_ids.PREFIX}{env_id}".'
            )


def make(spec: EnvSpec, /, **keywords: Any) -> "AtariGame":
    """One preprocessed game. The keywords that are no `Settings` go to the emulator."""
    ale_py = require("ale_py", "atari", "Atari preprocessing")
    require("cv2", "atari", "Atari preprocessing")
    if type(keywords.get("frameskip")) is int and "frame_skip" not in keywords:
        keywords["frame_skip"] = keywords.pop("frameskip")  # the emulator's name for it
    for name in ("frameskip", *atari_ids.OTHER_OBSERVATIONS):
        if name in keywords:
            instead = "Give frame_skip alone" if name == "frameskip" else "Leave it out"
            raise ValueError(f"Atari preprocessing sets {name} itself. {instead}. {_AS_IT_IS}")
    settings, name = Settings.take(keywords), "repeat_action_probability"
    sticks = check_number(name, keywords.pop(name, spec.kwargs.get(name, 0.25)), 0, 1)
    keywords = {"max_num_frames_per_episode": None, "frameskip": 1, name: 0.0, **keywords}
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    env = gymnasium.make(spec, obs_type="grayscale" if settings.gray_scale else "rgb", **keywords)
    env = _Start(env, settings)
    if sticks:  # The emulator's own would not resume: its saved state lacks the last action.
        env = StickyAction(env, sticks)
    env = AtariPreprocessing(
        env,
        noop_max=0,
        frame_skip=settings.frame_skip,
        screen_size=(settings.img_width, settings.img_height),
        grayscale_obs=settings.gray_scale,
        grayscale_newaxis=True,
    )
    return AtariGame(env, settings)


def _emulator(env: gymnasium.Env) -> Any:
    return vars(env.unwrapped)["ale"]


class _Start(gymnasium.Wrapper):
    """Opens a game or a life with up to `noop_max` frames: no-ops, and then FIRE if it has that.

    Its `reset` gives no frame, since `AtariPreprocessing` reads the screen itself.
    """

    def __init__(self, env: gymnasium.Env, settings: Settings) -> None:
        super().__init__(env)
        self._most = settings.noop_max
        actions = self.get_wrapper_attr("get_action_meanings")()
        self._fires = settings.use_fire_reset and "FIRE" in actions

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[None, Info]:
        from ale_py import Action

        if options != _NEXT_LIFE:
            self.env.reset(seed=seed, options=options)
        ale, frames = _emulator(self), self.np_random.integers(self._most) + 1 if self._most else 0
        for action in [Action.NOOP] * (frames - self._fires) + [Action.FIRE] * self._fires:
            ale.act(action)
            if ale.game_over():
                ale.reset_game()
        return None, {}


class AtariGame(gymnasium.Wrapper):
    """Stacks frames, channels first, clips rewards, and ends episodes at lost lives.

    A plain `reset` right after a lost life goes on with the game. The info tells collectors the
    unclipped reward and whether only a life was lost, so that they report whole games.
    """

    def __init__(self, env: gymnasium.Env, settings: Settings) -> None:
        super().__init__(env)
        self.settings = settings
        channels = settings.stack_num * (1 if settings.gray_scale else 3)
        shape = channels, settings.img_height, settings.img_width
        self.observation_space = gymnasium.spaces.Box(0, 255, shape, np.uint8)
        self._stack = np.zeros(shape, np.uint8)
        self._steps, self._lives, self._goes_on = 0, 0, False

    def reset(
        self, *, seed: int | None = None, options: Info | None = None
    ) -> tuple[np.ndarray, Info]:
        if self._goes_on and seed is None and not options:
            self._push(self.env.reset(options=_NEXT_LIFE)[0])
        else:
            frame = self.env.reset(seed=seed, options=options)[0].transpose(2, 0, 1)
            self._stack, self._steps = np.concatenate([frame] * self.settings.stack_num), 0
        self._lives, self._goes_on = _emulator(self).lives(), False
        return self._stack, {"lives": self._lives}

    def step(self, action: int) -> tuple[np.ndarray, SupportsFloat, bool, bool, Info]:
        frame, score, is_over, truncated, info = self.env.step(action)
        self._push(frame)
        self._steps += 1
        settings, lives = self.settings, info["lives"]
        truncated = truncated or self._steps >= settings.max_episode_steps
        # Some games stay at no lives for a while before they end.
        has_died = settings.episodic_life and 0 < lives < self._lives
        self._lives, self._goes_on = lives, has_died and not (is_over or truncated)
        info, reward = {"lives": lives}, float(score)
        if settings.episodic_life:
            info[LIFE_LOST] = self._goes_on
        if settings.reward_clip:
            info[SCORE], reward = reward, float(np.sign(reward))
        return self._stack, reward, is_over or has_died, truncated, info

    def _push(self, frame: np.ndarray) -> None:
        self._stack = np.concatenate([self._stack[frame.shape[2] :], frame.transpose(2, 0, 1)])

    def state_dict(self) -> dict[str, Any]:
        emulator = _emulator(self).cloneState(include_rng=True).serialize()
        return {
            "emulator": np.frombuffer(emulator, np.uint8),
            "stack": self._stack,
            "counts": [self._steps, self._lives, self._goes_on],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        from ale_py import ALEState

        if state["stack"].shape != self._stack.shape:
            raise ValueError(
                f"The game was saved with frames of shape {state['stack'].shape}, but its "
                f"env_kwargs now give {self._stack.shape}. Keep those of the run."
            )
        _emulator(self).restoreState(ALEState(state["emulator"].tobytes()))
        self._stack, (self._steps, self._lives, self._goes_on) = state["stack"], state["counts"]
