"""Lays the user's keywords over the settings of a preset or a saved run."""

from collections.abc import Iterable, Mapping

from rlkit.env.foreign import is_live
from rlkit.experiment import estimating
from rlkit.experiment.config import OF_THE_SITE, RunConfig, names
from rlkit.experiment.env_ids import ONLY_ON_WORKERS
from rlkit.trainer import Callback

OFFLINE = "in a run that does not collect. To go on online, give an env and offline_steps"
FOR_EVALUATION_TOO = (
    *("info_metrics", "env_kwargs", "wrappers", "num_agents"),
    *("preprocess_fn", "clip_rewards"),
)
_OF_SPACES = ("eval_env", "eval_env_kwargs", "eval_wrappers")
_ALTERNATIVES = (("eval_every", "eval_every_iterations"), ("eval_episodes", "eval_steps"))


def merge(defaults: Mapping[str, object], given: Mapping[str, object]) -> RunConfig:
    """A default that cannot take effect is dropped; a keyword that cannot is a `ValueError`."""
    values = {**defaults, **given}
    asked = RunConfig(values)

    def drop(unusable: Iterable[str], why: str) -> None:
        for name in unusable:
            if given.get(name) is not None:
                raise ValueError(f"{name} has no effect {why}.")
            values.pop(name, None)

    for name in ("hooks", "eval_hooks"):
        if isinstance(given.get(name), Callback):
            raise TypeError(
                f"{name} takes a collector's hooks, such as on_episode_end(self, episode), which "
                "are given no trainer. Pass a Callback as callbacks=."
            )
    replaced = [*_ALTERNATIVES, *(pair[::-1] for pair in _ALTERNATIVES)]
    if asked.eval_every is given.get("eval_every_iterations") is None:
        replaced.append(("eval_every", "eval_parallel"))
    for name, other in replaced:
        if name in given and other not in given:
            values.pop(other, None)
    if asked.run_dir is None:
        drop(["checkpoint_every", "keep_checkpoints", "video_every"], "without a run_dir")
    if values.get("video_every") is None:
        drop(["video_format"], "without video_every")
    env, eval_env = asked.env, asked.eval_env
    # A run that does not collect has no workers that sample, but may have one that evaluates.
    played = env if eval_env is None else eval_env
    has_one = asked.is_offline and asked.envs_only_on_workers and played and not is_live(played)
    kept: tuple[str, ...] = (ONLY_ON_WORKERS, *OF_THE_SITE) if has_one else ()
    if (asked.num_learners or 1) > 1:
        kept += ("backend", "address")
    else:
        drop([name for name in names("learners") if name != "num_learners"], "with one learner")
    if asked.dataset is None:
        drop(names("dataset"), "without a dataset")
    elif asked.is_offline:
        collecting = [n for n in names("env", "workers", "collector", "hindsight") if n not in kept]
        unusable = [name for name in collecting if name not in (*FOR_EVALUATION_TOO, "horizon")]
        drop([*unusable, "checkpoint_buffer", "dataset_share"], OFFLINE)
        if env is None:
            drop(["env_kwargs"], "with no env")
        playing = [*names("evaluation"), "preprocess_fn", "info_metrics"]
        if estimating.is_asked_for(asked):
            followed = *estimating.KEYWORDS, *_OF_SPACES
            drop([n for n in playing if n not in followed], "on an estimate from the dataset")
            if env is eval_env is None:
                drop([*_OF_SPACES, "wrappers", "num_agents"], "with no env")
        elif env is eval_env is None:
            why = "with no env to evaluate on. To judge by the dataset, pass score='estimate'"
            drop([*playing, "horizon", "wrappers", "num_agents"], why)
    elif env is None:
        raise ValueError("offline_steps has no effect with no env to go on in. Give one.")
    if not values.get("num_workers"):
        drop(
            [n for n in names("workers") if n not in ("num_workers", *kept)], "without num_workers"
        )
    if values.get("hindsight") is None:
        drop(names("hindsight"), "without hindsight")
    if is_live(env):
        making = [name for name in names("env") if name not in ("num_envs", "replay")]
        drop(making, "on an env that is already made: give an id or a function instead")
        if asked.is_offline:
            eval_env = env if eval_env is None else eval_env
        elif eval_env is None:
            drop(names("evaluation"), "with no env to evaluate on: give eval_env too")
        elif eval_env is env:
            raise ValueError("eval_env is the training env. Evaluation needs an env of its own.")
    if is_live(eval_env):
        unusable = ["eval_env_kwargs", "eval_num_envs", "eval_vectorize", "eval_parallel"]
        drop(unusable, "on an eval_env that is already made: give an id or a function instead")
        if RunConfig(values).evaluation_wrappers:
            raise ValueError(
                "The env to evaluate on is already made, so it cannot be given the run's wrappers. "
                "Give an id or a function instead, or wrap it yourself and pass eval_wrappers=[]."
            )
    return RunConfig(values, given)
