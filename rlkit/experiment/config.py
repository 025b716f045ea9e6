"""A run's settings: the keywords of `rlkit.train` that are not hyperparameters."""

import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, Self

import numpy as np

from rlkit.checks import check_count, check_flag, parse_flag
from rlkit.env.wrapping import Wrappers
from rlkit.experiment.options import Option, reward_range, whole, wrapper_list
from rlkit.trainer import Callback, Logger

GROUPS = {
    "run": "the run",
    "limit": "stopping",
    "dataset": "learning from a dataset",
    "env": "envs",
    "workers": "rollout workers",
    "learners": "several learners",
    "collector": "collecting",
    "hindsight": "hindsight replay",
    "evaluation": "evaluation",
    "trainer": "logs, checkpoints and schedules",
}
"""The parts of a run that take settings, each with its heading in `--help`."""
OF_THE_SITE = (
    *("backend", "address", "context", "worker_cpus", "worker_gpus", "worker_device"),
    *("worker_variables", "worker_timeout", "worker_restarts"),
)
"""The settings that hold for any worker, whether it samples or evaluates."""
_STREAMS = ("envs", "policy", "collector", "rollouts", "evaluation")

_declare: list[Callable[..., Any]] = [partial(Option, group) for group in GROUPS]
_run, _limit, _dataset, _env, _workers, _learners, *_others = _declare
_collector, _hindsight, _evaluation, _trainer = _others


class RunConfig:
    """Each attribute is a keyword, a flag and a key of experiment files. It is None where unset.

    Args:
        values: Keywords of `rlkit.train`, of which the run's settings are kept.
        given: Those that the user chose, rather than a preset or a saved run.

    Raises:
        TypeError: If a count, a switch or a dict is of another type.
    """

    __slots__ = ("_values", "given")

    env: Any = _run("what to train on: an id, a function that makes an env, or a live env")
    seed: int | None = _run("fixes the whole run; drawn and recorded if not given")
    preset: str | None = _run("a preset file, or the env id, family or 'default' to use")
    init_from: object = _run("a run folder or a checkpoint whose policy to start from", str)
    encoding: str | None = _run("of the text files that you name, if they are not UTF-8")
    device: str | None = _run("the torch device of the policy")
    capture: bool | None = _run("false runs every step in eager PyTorch")

    steps: int | None = _limit("stop at this total of env steps, and offline gradient steps")
    iterations: int | None = _limit("stop at this total of iterations")
    seconds: float | None = _limit("stop at this total of training time")
    target_return: float | None = _limit("stop at this mean return, or at this score")

    dataset: Any = _dataset("a file, folder or glob of episodes to learn from", str)
    offline_steps: int | None = _dataset("gradient steps on it alone before collecting")
    dataset_share: float | None = _dataset("its part of each batch while collecting")
    scaled_actions: bool | None = _dataset("its actions are a policy's own, as in [-1, 1]")

    num_envs: int | None = _env("envs to train on")
    env_kwargs: dict[str, Any] | None = _env("keywords for the env, as a JSON object")
    wrappers: Wrappers = _env("around each env: names such as module:Name, or JSON", wrapper_list)
    num_agents: int | None = _env("copies of the env that are the agents of one")
    vectorize: str | None = _env("dummy, subprocess, shmem or ray")
    replay: bool | int | None = _env("whether a resume may replay actions; default: in simulators")
    envs_per_worker: int | None = _env("envs in each worker process")
    step_timeout: float | None = _env("seconds after which a worker counts as dead")
    max_restarts: int | None = _env("how often a dead worker is replaced")
    context: str | None = _env("the start method of worker processes")
    wait_num: int | None = _env("step asynchronously, waiting for this many envs")
    timeout: float | None = _env("step asynchronously, waiting this many seconds")

    num_workers: int | None = _workers("processes that share out the envs and act in them")
    backend: str | None = _workers("local or ray: where workers and further learners run")
    address: str | None = _workers("of the Ray cluster to join")
    worker_cpus: float | None = _workers("CPUs of each worker; on Ray also a fraction")
    worker_gpus: float | None = _workers("GPUs of each worker; also a fraction")
    worker_device: str | None = _workers("the torch device on which workers act")
    envs_only_on_workers: bool | None = _workers("this process never makes or imports an env")
    background: bool | None = _workers("sample while the learner works")
    fragment_steps: int | None = _workers("steps of each env in an off-policy fragment")
    worker_restarts: int | None = _workers("how often a dead rollout worker is replaced")
    worker_timeout: float | None = _workers("seconds before one counts as dead", keeps_none=True)
    worker_variables: dict[str, Any] | None = _workers("environment variables, as a JSON object")
    worker_gradients: bool | None = _workers("workers send gradients, not transitions")
    worker_priorities: bool | None = _workers("workers give transitions their priority")
    exploration_spread: float | None = _workers("how far the workers' exploration differs")

    num_learners: int | None = _learners("processes that share out the envs, buffer and batches")
    learner_cpus: float | None = _learners("CPUs of each learner; on Ray also a fraction")
    learner_gpus: float | None = _learners("GPUs of each learner; also a fraction")
    learner_timeout: float | None = _learners("seconds before one counts as dead", keeps_none=True)

    clip_rewards: str | tuple[float, float] | None = _collector("sign, or LOW,HIGH", reward_range)
    horizon: int | None = _collector("truncate episodes at this length")
    soft_horizon: bool | None = _collector("at the horizon, do not reset the env")
    whole_episodes: bool | None = _collector("collect whole episodes only")
    extra_columns: tuple[str, ...] | None = _collector("of episode_id,step_index,prev_act,prev_rew")
    info_metrics: tuple[str, ...] | None = _collector("keys of info to sum over an episode, as A,B")
    preprocess_fn: Callable[..., Any] | None = _collector("edits what envs return, always")
    hooks: object = _collector("the collector's own hooks")

    hindsight: str | None = _hindsight("future or final: also replay the goals reached")
    hindsight_goals: float | None = _hindsight("relabelled samples for each real one")
    hindsight_horizon: int | None = _hindsight("steps ahead that those goals may come from")
    compute_reward_fn: Callable[..., Any] | None = _hindsight("their reward, if not the env's own")

    eval_env: Any = _evaluation("what to evaluate on, if not the training env", str)
    eval_env_kwargs: dict[str, Any] | None = _evaluation("changes to env_kwargs for evaluation")
    eval_wrappers: Wrappers = _evaluation("in place of wrappers; [] for none", wrapper_list)
    eval_every: int | None = _evaluation("env steps between evaluations; none for never")
    eval_every_iterations: int | None = _evaluation("iterations between evaluations")
    eval_episodes: int | None = _evaluation("episodes in an evaluation")
    eval_steps: int | None = _evaluation("env steps in an evaluation, in place of episodes")
    eval_num_envs: int | None = _evaluation("envs to evaluate on")
    eval_vectorize: str | None = _evaluation("dummy, subprocess, shmem or ray")
    eval_deterministic: bool | None = _evaluation("false: sample actions in evaluation")
    eval_hyperparameters: dict[str, Any] | None = _evaluation("values for evaluation, as JSON")
    eval_horizon: int | None = _evaluation("cut evaluation episodes at this length")
    eval_parallel: bool | None = _evaluation("evaluate in another process meanwhile")
    eval_against_random: bool | None = _evaluation("many agents also play random ones")
    eval_hooks: object = _evaluation("collector hooks for evaluation episodes")
    video_every: int | None = _evaluation("env steps between videos in the run's folder")
    video_episodes: int | None = _evaluation("episodes in a video")
    video_format: str | None = _evaluation("mp4 or gif, for video_every")

    score: str | None = _trainer("the metric to judge by, such as success_rate, -cost or estimate")
    run_dir: str | os.PathLike[str] | None = _trainer("the folder for logs and checkpoints", str)
    progress: bool | None = _trainer("show the progress bar", keeps_none=True)
    schedule_steps: int | None = _trainer("the env steps that schedules span")
    warmup_steps: int | None = _trainer("steps in which only critics learn, after init_from")
    count_steps_by: str | None = _trainer("env, or agent: what limits and schedules count")
    iteration_steps: int | None = _trainer("env steps in an off-policy iteration")
    checkpoint_every: int | None = _trainer("env steps between checkpoints")
    keep_checkpoints: int | None = _trainer("how many to keep; none for all", keeps_none=True)
    checkpoint_buffer: bool | None = _trainer("false leaves the replay buffer out", keeps_none=True)
    callbacks: Callback | Iterable[Callback] | None = _trainer("instances of rlkit.Callback")
    loggers: Logger | Iterable[Logger] | None = _trainer("instances of rlkit.Logger")

    def __init__(self, values: Mapping[str, object], given: Iterable[str] = ()) -> None:
        self._values = {n: _checked(n, value) for n, value in values.items() if n in OPTIONS}
        self.given = frozenset(name for name in given if self._values.get(name) is not None)

    @property
    def is_offline(self) -> bool:
        """Whether the run learns from a dataset and never collects."""
        return self.dataset is not None and self.offline_steps is None

    @property
    def evaluation_wrappers(self) -> Wrappers:
        return self.wrappers if self.eval_wrappers is None else self.eval_wrappers

    def seed_for(self, part: str) -> int:
        """The seed of "envs", "policy", "collector", "rollouts" or "evaluation"."""
        words = np.random.SeedSequence(self.seed).generate_state(len(_STREAMS))
        return int(words[_STREAMS.index(part)]) >> 2  # with an env's index, it fits envpool's int32

    def values(self) -> dict[str, Any]:
        """All that is set, even if to None."""
        return dict(self._values)

    def keywords(self, *groups: str) -> dict[str, Any]:
        """What is set in these groups, for a constructor whose defaults hold for the rest."""
        found = ((name, self._values[name]) for name in names(*groups) if name in self._values)
        return {n: value for n, value in found if value is not None or OPTIONS[n].keeps_none}

    def replace(self, **changes: object) -> Self:
        return type(self)(self._values | changes, self.given)


OPTIONS = {name: each for name, each in vars(RunConfig).items() if isinstance(each, Option)}


def names(*groups: str) -> list[str]:
    return [name for name, option in OPTIONS.items() if option.group in groups]


def _checked(name: str, value: object) -> object:
    """Ranges, and all other types, are for the part that takes the setting to check."""
    parse = OPTIONS[name].parse
    if name.endswith("env_kwargs") and not isinstance(value, dict | None):
        raise TypeError(f"{name} must be a dict, not a {type(value).__name__}.")
    if value is None or parse not in (whole, parse_flag):
        return value
    return check_flag(name, value) if parse is parse_flag else check_count(name, value, 0)
