"""Builds a run's parts from settled keywords, for new and loaded runs alike."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from rlkit.checks import check_count
from rlkit.data import VectorReplayBuffer
from rlkit.env import make_envs
from rlkit.env.backends.facade import as_vector_env
from rlkit.env.sharing import closing_unless_shared
from rlkit.experiment import datasets, distributing, env_ids, hindsight, options, recipe
from rlkit.policy.global_generators import seeded_globals
from rlkit.trainer import Evaluation, Trainer
from rlkit.trainer.envs import (
    check_actions_fit,
    collector_class,
    derive_seeds,
    is_live,
    seed_envs,
)
from rlkit.trainer.finding import Found
from rlkit.trainer.sources.base import Rollouts, Source

_STREAMS = ("envs", "policy", "collector", "rollouts", "evaluation")


def seed_for(part: str, settings: Mapping[str, Any]) -> int:
    return derive_seeds(settings["seed"], len(_STREAMS))[_STREAMS.index(part)]


def with_full_ids(given: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: env_ids.full_id(value)
        if name in ("env", "eval_env") and type(value) is str
        else value
        for name, value in given.items()
    }


def assemble(
    make_policy: Callable[[Any], Any],
    settings: Mapping[str, Any],
    given: Mapping[str, Any],
    schedules: Mapping[str, Any],
    resume: Found | None = None,
) -> Trainer:
    """`given` are the user's own keywords among the `settings`."""
    evaluation = make_evaluation(settings)
    build = _assemble_offline if options.is_offline(settings) else _assemble_online
    # The user's constructors, first resets and preprocess_fn may draw from the global generators.
    with seeded_globals(settings["seed"], "assembly"):
        return build(make_policy, settings, given, schedules, resume, evaluation)


def _assemble_online(
    make_policy: Callable[[Any], Any],
    settings: Mapping[str, Any],
    given: Mapping[str, Any],
    schedules: Mapping[str, Any],
    resume: Found | None,
    evaluation: Evaluation | None,
) -> Trainer:
    with ExitStack() as on_failure:
        env, seed = settings["env"], seed_for("envs", settings)
        envs: Any
        if settings.get("num_workers"):
            envs = distributing.start_workers(settings, given, seed)
            on_failure.callback(envs.close)
        elif is_live(env):
            envs = as_vector_env(env, settings.get("replay"))
            seed_envs(envs, seed)
        else:
            envs = make_envs(env, seed=seed, **options.without_none(options.pick(settings, "env")))
            on_failure.push(closing_unless_shared(envs))
        if given.get("num_envs") not in (None, len(envs)):  # a function may make a vector env too
            raise ValueError(
                f"num_envs is {given['num_envs']}, but the env that was given has {len(envs)}."
            )
        policy = make_policy(envs)
        check_actions_fit(policy, envs)
        if settings.get("hindsight") is not None:
            hindsight.check_fit(policy, envs, settings)
        if settings.get("num_workers"):
            collector = distributing.collector_for(policy, envs, settings)
        else:
            collector = collector_class(envs)(
                policy,
                envs,
                exploration_noise=True,
                seed=seed_for("collector", settings),
                **options.without_none(options.pick(settings, "collector")),
            )
        for_trainer = options.pick(settings, "trainer")
        if isinstance(collector, Source):
            for_trainer.pop("iteration_steps", None)  # the source has taken it
        else:
            collector.buffer = _make_buffer(policy, collector, settings)
        source = collector
        if (data := settings.get("dataset")) is not None:
            source = datasets.make_source(policy, data, collector, settings, given, resume)
            for_trainer.pop("iteration_steps", None)
        trainer = Trainer(
            policy,
            source,
            schedules=schedules,
            evaluation=evaluation,
            resume=resume,
            recipe=recipe.write({**settings, "num_envs": len(envs)}),
            **for_trainer,
        )
        if resume and isinstance(getattr(trainer.source, "online", trainer.source), Rollouts):
            # The saved buffer was sized for the saved options, and is empty between iterations.
            roomier = _make_buffer(policy, collector, settings)
            if roomier.maxsize > collector.buffer.maxsize:
                collector.buffer = roomier
        on_failure.pop_all()
    return trainer


def _assemble_offline(
    make_policy: Callable[[Any], Any],
    settings: Mapping[str, Any],
    given: Mapping[str, Any],
    schedules: Mapping[str, Any],
    resume: Found | None,
    evaluation: Evaluation | None,
) -> Trainer:
    # A saved policy knows its spaces.
    envs, data = (
        (None, settings["dataset"]) if resume else datasets.spaces_and_data(settings, given)
    )
    policy = make_policy(envs)
    for_trainer = options.pick(settings, "trainer")
    for_trainer.pop("iteration_steps", None)  # the source takes it
    return Trainer(
        policy,
        datasets.make_source(policy, data, None, settings, given, resume),
        schedules=schedules,
        evaluation=evaluation,
        resume=resume,
        recipe=recipe.write(settings),
        **for_trainer,
    )


def make_evaluation(settings: Mapping[str, Any]) -> Evaluation | None:
    chosen = options.without_none(options.pick(settings, "evaluation"))
    keywords = {name.removeprefix("eval_"): value for name, value in chosen.items()}
    if "env" not in keywords and is_live(settings["env"]) and options.is_offline(settings):
        keywords["env"] = settings["env"]
    if "env" not in keywords:
        if (env := settings["env"]) is None or is_live(env):
            return None
        inherited = dict(_keywords(settings, "env_kwargs"))
        if isinstance(env, str) and env.startswith(env_ids.ENVPOOL):
            inherited.pop("batch_size", None)  # asynchronous results do not repeat
        keywords.update(env=env, env_kwargs=inherited | _keywords(settings, "eval_env_kwargs"))
    keywords.pop("wrappers", None)
    if wrappers := options.evaluation_wrappers(settings):
        keywords["wrappers"] = wrappers
    keywords.setdefault("horizon", settings.get("horizon"))
    return Evaluation(
        seed=seed_for("evaluation", settings),
        preprocess_fn=settings.get("preprocess_fn"),
        clip_rewards=settings.get("clip_rewards"),
        info_metrics=settings.get("info_metrics"),
        **keywords,
    )


def _make_buffer(policy: Any, collector: Any, settings: Mapping[str, Any]) -> Any:
    num_envs = collector.env_num
    buffer = policy.make_buffer(num_envs)
    if settings.get("hindsight") is not None:
        return hindsight.make_buffer(
            buffer, collector.env, settings, seed_for("rollouts", settings)
        )
    if policy.on_policy and not policy.evolves:
        # Whole episodes overshoot, and asynchronous envs fill their rings unevenly.
        steps = settings.get("iteration_steps") or buffer.maxsize
        size = collector.buffer_size_for(check_count("iteration_steps", steps))
        if size > buffer.maxsize:
            return VectorReplayBuffer(size, num_envs, seed=seed_for("rollouts", settings))
    return buffer


def _keywords(settings: Mapping[str, Any], name: str) -> dict[str, Any]:
    if not isinstance(value := settings.get(name), dict | None):
        raise TypeError(f"{name} must be a dict, not {value!r}.")
    return value or {}
