"""The keywords of `rlkit.train` that are not hyperparameters, and how they combine."""

import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from rlkit.checks import check_optional_count
from rlkit.trainer import Callback
from rlkit.trainer.envs import is_live


class Option(NamedTuple):
    group: str
    """The part of the run that takes it, such as "env" or "trainer"."""
    parse: Callable[[str], Any] | None
    """Reads it from the command line; None for the user's objects."""
    doc: str

    def read(self, text: str) -> Any:
        """The value of a flag, or of text in a file."""
        if self.parse is None:
            return text
        return None if text.lower() == "none" else self.parse(text)


def whole(text: str) -> int:
    if not (value := float(text)).is_integer():
        raise ValueError("expected a whole number")
    return int(text) if text.isdigit() else int(value)


def boolean(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise ValueError("expected true or false")
    return text.lower() == "true"


def _keywords(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise ValueError("""expected a JSON object such as '{"g": 9.81}'""")
    return value


def _wrappers(text: str) -> Any:
    if not text.lstrip().startswith(("[", "{")):
        return [name.strip() for name in text.split(",")]
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise ValueError(
            """expected names, or JSON such as '[{"wrapper": "DelayObservation", "delay": 2}]'"""
        ) from None


def _clip(text: str) -> Any:
    return text if text == "sign" else tuple(map(float, text.split(",")))


def _replay(text: str) -> bool | int:
    return boolean(text) if text.isalpha() else whole(text)


def _words(text: str) -> tuple[str, ...]:
    return tuple(text.split(","))


OPTIONS = {
    "env": Option("run", None, "what to train on"),
    "seed": Option("run", whole, "fixes the whole run; drawn and recorded if not given"),
    "preset": Option("run", str, "a preset file, or the env id, family or 'default' to use"),
    "init_from": Option("run", str, "a run folder or a checkpoint whose policy to start from"),
    "encoding": Option("run", str, "of the text files that you name, if they are not UTF-8"),
    "device": Option("run", str, "the torch device of the policy"),
    "capture": Option("run", boolean, "false runs every step in eager PyTorch"),
    "steps": Option("limit", whole, "stop at this total of env steps, and offline gradient steps"),
    "iterations": Option("limit", whole, "stop at this total of iterations"),
    "seconds": Option("limit", float, "stop at this total of training time"),
    "target_return": Option("limit", float, "stop at this mean return, or at this score"),
    "dataset": Option("dataset", str, "a file, folder or glob of episodes to learn from"),
    "offline_steps": Option("dataset", whole, "gradient steps on it alone before collecting"),
    "dataset_share": Option("dataset", float, "its part of each batch while collecting"),
    "scaled_actions": Option("dataset", boolean, "its actions are a policy's own, as in [-1, 1]"),
    "num_envs": Option("env", whole, "envs to train on"),
    "env_kwargs": Option("env", _keywords, "keywords for the env, as a JSON object"),
    "wrappers": Option("env", _wrappers, "around each env: names such as module:Name, or JSON"),
    "vectorize": Option("env", str, "dummy, subprocess, shmem or ray"),
    "replay": Option("env", _replay, "whether a resume may replay actions; default: in simulators"),
    "envs_per_worker": Option("env", whole, "envs in each worker process"),
    "step_timeout": Option("env", float, "seconds after which a worker counts as dead"),
    "max_restarts": Option("env", whole, "how often a dead worker is replaced"),
    "context": Option("env", str, "the start method of worker processes"),
    "wait_num": Option("env", whole, "step asynchronously, waiting for this many envs"),
    "timeout": Option("env", float, "step asynchronously, waiting this many seconds"),
    "num_workers": Option("workers", whole, "processes that share out the envs and act in them"),
    "backend": Option("workers", str, "local or ray"),
    "address": Option("workers", str, "of the Ray cluster to join"),
    "background": Option("workers", boolean, "sample while the learner works"),
    "fragment_steps": Option("workers", whole, "steps of each env in an off-policy fragment"),
    "worker_restarts": Option("workers", whole, "how often a dead rollout worker is replaced"),
    "worker_timeout": Option("workers", float, "seconds after which a rollout worker is dead"),
    "worker_variables": Option("workers", _keywords, "environment variables, as a JSON object"),
    "worker_gradients": Option("workers", boolean, "workers send gradients, not transitions"),
    "worker_priorities": Option("workers", boolean, "workers give transitions their priority"),
    "exploration_spread": Option("workers", float, "how far the workers' exploration differs"),
    "clip_rewards": Option("collector", _clip, "sign, or LOW,HIGH"),
    "horizon": Option("collector", whole, "truncate episodes at this length"),
    "soft_horizon": Option("collector", boolean, "at the horizon, do not reset the env"),
    "whole_episodes": Option("collector", boolean, "collect whole episodes only"),
    "extra_columns": Option("collector", _words, "of episode_id,step_index,prev_act,prev_rew"),
    "info_metrics": Option("collector", _words, "keys of info to sum over each episode, as A,B"),
    "preprocess_fn": Option("collector", None, "edits what envs return, in evaluation too"),
    "hooks": Option("collector", None, "the collector's own hooks"),
    "hindsight": Option("hindsight", str, "future or final: also replay the goals reached"),
    "hindsight_goals": Option("hindsight", float, "relabelled samples for each real one"),
    "hindsight_horizon": Option("hindsight", whole, "steps ahead that those goals may come from"),
    "compute_reward_fn": Option("hindsight", None, "their reward, if not the env's compute_reward"),
    "eval_env": Option("evaluation", str, "what to evaluate on, if not the training env"),
    "eval_env_kwargs": Option("evaluation", _keywords, "changes to env_kwargs for evaluation"),
    "eval_wrappers": Option("evaluation", _wrappers, "in place of wrappers; [] for none"),
    "eval_every": Option("evaluation", whole, "env steps between evaluations; none for never"),
    "eval_every_iterations": Option("evaluation", whole, "iterations between evaluations"),
    "eval_episodes": Option("evaluation", whole, "episodes in an evaluation"),
    "eval_steps": Option("evaluation", whole, "env steps in an evaluation, in place of episodes"),
    "eval_num_envs": Option("evaluation", whole, "envs to evaluate on"),
    "eval_vectorize": Option("evaluation", str, "dummy, subprocess, shmem or ray"),
    "eval_deterministic": Option("evaluation", boolean, "false: sample actions in evaluation"),
    "eval_horizon": Option("evaluation", whole, "cut evaluation episodes at this length"),
    "eval_parallel": Option("evaluation", boolean, "evaluate in another process meanwhile"),
    "eval_against_random": Option("evaluation", boolean, "many agents also play random ones"),
    "eval_hooks": Option("evaluation", None, "collector hooks for evaluation episodes"),
    "video_every": Option("evaluation", whole, "env steps between videos in the run's folder"),
    "video_episodes": Option("evaluation", whole, "episodes in a video"),
    "video_format": Option("evaluation", str, "mp4 or gif, for video_every"),
    "score": Option("trainer", str, "the metric to judge by, such as success_rate or -cost"),
    "run_dir": Option("trainer", str, "the folder for logs and checkpoints; without it, no files"),
    "progress": Option("trainer", boolean, "show the progress bar"),
    "schedule_steps": Option("trainer", whole, "the env steps that schedules span"),
    "warmup_steps": Option("trainer", whole, "steps in which only critics learn, after init_from"),
    "count_steps_by": Option("trainer", str, "env, or agent: what limits and schedules count"),
    "iteration_steps": Option("trainer", whole, "env steps in an off-policy iteration"),
    "checkpoint_every": Option("trainer", whole, "env steps between checkpoints"),
    "keep_checkpoints": Option("trainer", whole, "how many to keep; none for all"),
    "checkpoint_buffer": Option("trainer", boolean, "false leaves the replay buffer out"),
    "callbacks": Option("trainer", None, "instances of rlkit.Callback"),
    "loggers": Option("trainer", None, "instances of rlkit.Logger"),
}


OFFLINE = "in a run that does not collect. To go on online, give an env and offline_steps"
_FOR_EVALUATION_TOO = (
    "info_metrics",
    "env_kwargs",
    "wrappers",
    "horizon",
    "preprocess_fn",
    "clip_rewards",
)


def names(group: str) -> list[str]:
    return [name for name, option in OPTIONS.items() if option.group == group]


def pick(settings: Mapping[str, Any], group: str) -> dict[str, Any]:
    return {name: settings[name] for name in names(group) if name in settings}


def without_none(values: Mapping[str, Any]) -> dict[str, Any]:
    """So that the defaults of whatever takes them hold."""
    return {name: value for name, value in values.items() if value is not None}


def evaluation_wrappers(settings: Mapping[str, Any]) -> Any:
    own = settings.get("eval_wrappers")
    return settings.get("wrappers") if own is None else own


def is_offline(settings: Mapping[str, Any]) -> bool:
    """Whether the run learns from a dataset and never collects."""
    return settings.get("dataset") is not None and settings.get("offline_steps") is None


def settle(defaults: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Lay the user's keywords over those of a preset or a saved run.

    A default that cannot take effect is dropped; a keyword that cannot is an error.
    """
    settings = {**defaults, **given}

    def drop(unusable: Iterable[str], why: str) -> None:
        for name in unusable:
            if given.get(name) is not None:
                raise ValueError(f"{name} has no effect {why}.")
            settings.pop(name, None)

    def replaces(name: str, *others: str) -> None:
        for other in others if name in given else ():
            if other not in given:
                settings.pop(other, None)

    for name in ("hooks", "eval_hooks"):
        if isinstance(given.get(name), Callback):
            raise TypeError(
                f"{name} takes a collector's hooks, such as on_episode_end(self, episode), which "
                "are given no trainer. Pass a Callback as callbacks=."
            )
    replaces("eval_every", "eval_every_iterations")
    replaces("eval_every_iterations", "eval_every")
    replaces("eval_episodes", "eval_steps")
    replaces("eval_steps", "eval_episodes")
    if settings.get("eval_every") is None and settings.get("eval_every_iterations") is None:
        replaces("eval_every", "eval_parallel")
    if settings.get("run_dir") is None:
        drop(
            ["checkpoint_every", "keep_checkpoints", "video_every"], "without a run_dir to write to"
        )
    if settings.get("video_every") is None:
        drop(["video_format"], "without video_every")
    if settings.get("dataset") is None:
        drop(["offline_steps", "dataset_share", "scaled_actions"], "without a dataset")
    elif is_offline(settings):
        groups = ("env", "workers", "collector", "hindsight")
        collecting = [n for group in groups for n in names(group) if n not in _FOR_EVALUATION_TOO]
        drop([*collecting, "checkpoint_buffer", "dataset_share"], OFFLINE)
        if settings["env"] is None:
            drop(["env_kwargs"], "with no env")
        if settings["env"] is settings.get("eval_env") is None:
            unusable = [*names("evaluation"), "horizon", "preprocess_fn", "wrappers"]
            drop(unusable, "with no env to evaluate on")
    elif settings["env"] is None:
        raise ValueError("offline_steps has no effect with no env to go on in. Give one.")
    if not check_optional_count("num_workers", settings.get("num_workers"), 0):
        drop([name for name in names("workers") if name != "num_workers"], "without num_workers")
    if settings.get("hindsight") is None:
        drop(names("hindsight"), "without hindsight")
    env, eval_env = settings["env"], settings.get("eval_env")
    if is_live(env):
        making = [name for name in names("env") if name not in ("num_envs", "replay")]
        drop(making, "on an env that is already made: give an id or a function instead")
        if is_offline(settings):
            eval_env = env if eval_env is None else eval_env
        elif eval_env is None:
            drop(names("evaluation"), "with no env to evaluate on: give eval_env too")
        elif eval_env is env:
            raise ValueError("eval_env is the training env. Evaluation needs an env of its own.")
    if is_live(eval_env):
        unusable = ["eval_env_kwargs", "eval_num_envs", "eval_vectorize", "eval_parallel"]
        drop(unusable, "on an eval_env that is already made: give an id or a function instead")
        if evaluation_wrappers(settings):
            raise ValueError(
                "The env to evaluate on is already made, so it cannot be given the run's wrappers. "
                "Give an id or a function instead, or wrap it yourself and pass eval_wrappers=[]."
            )
    return settings
