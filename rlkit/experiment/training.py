"""`rlkit.train`: a preset and the user's keywords become a run."""

import inspect
import os
import secrets
from collections.abc import Mapping
from typing import Any

from rlkit.checks import check_count, check_path
from rlkit.env import wrapping
from rlkit.env.agents import has_agents
from rlkit.experiment import agents, assembly, datasets, options, starting
from rlkit.experiment.keywords import check_names
from rlkit.experiment.preset import preset, registered_name, variants
from rlkit.policy import BasePolicy, algorithms
from rlkit.policy.hyperparameters import without_effect
from rlkit.spelling import suggestion
from rlkit.trainer import Trainer
from rlkit.trainer.envs import is_live
from rlkit.trainer.folder import check_unused
from rlkit.trainer.limits import Limits
from rlkit.trainer.scheduler import check_schedulable
from rlkit.trainer.schedules import Schedule, as_schedule, first_value, is_schedule_text


def train(
    algorithm: str | type[BasePolicy], env: Any = None, steps: int | None = None, **keywords: Any
) -> Trainer:
    """Train an algorithm on an env from its preset, and return the trainer.

    Args:
        algorithm: A name such as "ppo", or a policy class.
        env: A Gymnasium id, "envpool:Pong-v5", a function that makes an env, or any vector env.
            A run with a `dataset` needs none; see docs/offline.md.
        steps: Env steps in all; by default the preset's. 0 builds the run without starting it.
        **keywords: Hyperparameters, as values or schedules, and settings of the run such as
            `seed`, `num_envs`, `run_dir` and `eval_every`. docs/training.md lists them.
    """
    trainer, limits = prepare(algorithm, env, steps, keywords)
    if limits.steps != 0:
        try:
            trainer.run(**limits.given())
        except BaseException:
            # The caller never gets this trainer, so nobody else could close it.
            trainer.close(envs=not is_live(env))
            raise
    return trainer


def prepare(
    algorithm: str | type[BasePolicy], env: Any, steps: int | None, keywords: Mapping[str, Any]
) -> tuple[Trainer, Limits]:
    cls = find_algorithm(algorithm)
    check_names(cls, keywords, keyword_names(cls))
    limit = {} if steps is None else {"steps": steps}
    given, merged = over_preset(algorithm, {**keywords, "env": env, **limit})
    settings = {name: value for name, value in merged.items() if name in options.OPTIONS}
    datasets.check(cls, settings, keywords)
    others = (*settings, *agents.KEYWORDS, *datasets.SPACES)
    values = {name: value for name, value in merged.items() if name not in others}
    seed = settings.get("seed")
    settings["seed"] = secrets.randbelow(2**31) if seed is None else check_count("seed", seed, 0)
    limits = _limits(cls, settings)
    if settings.get("run_dir") is not None:
        check_unused(check_path("run_dir", settings["run_dir"]))

    start = None
    if settings.get("init_from") is not None:
        start = starting.Start(settings["init_from"], cls, given)
        values = start.hyperparameters(values)
        if wrappers := start.wrappers(settings["env"]):
            settings = options.settle(settings, {"wrappers": wrappers})

    schedules = {n: as_schedule(n, v) for n, v in values.items() if is_schedule(cls, n, v)}
    values.update({name: first_value(name, schedule) for name, schedule in schedules.items()})
    if start is not None:
        start.calm_exploration(schedules, values)
    values.update({name: settings[name] for name in ("device", "capture") if name in settings})
    if _takes(cls, "seed"):
        values["seed"] = assembly.seed_for("policy", settings)

    def make_policy(envs: Any) -> BasePolicy:
        if has_agents(envs):
            if start is not None:
                raise ValueError(
                    "init_from starts one policy, but this env has many agents. Pass loaded "
                    "policies in policies= instead."
                )
            seed = assembly.seed_for("policy", settings)
            for_games = _for_games(algorithm, given, envs)
            policies, own = agents.make_policies(
                cls, for_games | values | schedules, given, envs, seed, is_schedule
            )
            schedules.clear()
            schedules.update(own)
            return policies
        agents.check_single(given)
        spaces = envs.single_observation_space, envs.single_action_space
        for name in without_effect(
            cls, values, action_space=spaces[1], observation_space=spaces[0]
        ):
            if name not in given:
                del values[name]
                schedules.pop(name, None)
        policy = cls(**dict(zip(datasets.SPACES, spaces, strict=True)), **values)
        if start is not None:
            start.fill(policy, settings, None if options.is_offline(settings) else len(envs))
        return policy

    trainer = assembly.assemble(make_policy, settings, given, schedules)
    if start is not None:
        starting.skip_random_steps(trainer)
    return trainer, limits


def _for_games(algorithm: Any, given: Mapping[str, Any], envs: Any) -> dict[str, Any]:
    """What the preset's `[if.takes_turns]` adds, which is known only once the envs are made."""
    cls, takes_turns = find_algorithm(algorithm), envs.single_observation_space.takes_turns
    usual = preset(cls, given["env"], given, algorithm)
    in_turns = preset(cls, given["env"], {**given, "takes_turns": takes_turns}, algorithm)
    return {name: value for name, value in in_turns.items() if name not in usual}


def over_preset(
    algorithm: Any, keywords: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The user's keywords, `env` among them, spelled out; and those laid over the preset."""
    cls = find_algorithm(algorithm)
    given = datasets.with_absolute_paths(assembly.with_full_ids(keywords))
    if isinstance(given.get("preset"), os.PathLike):
        given["preset"] = os.fspath(given["preset"])
    defaults = preset(cls, given["env"], given, algorithm)
    defaults |= datasets.default_mode(cls, given)
    if given.get("eval_env") is not None:
        defaults.pop("eval_env_kwargs", None)
    for name in ("env_kwargs", "eval_env_kwargs"):
        if isinstance(given.get(name), dict):
            given[name] = {**defaults.get(name, {}), **given[name]}
    if given.get("steps") is None and (given.get("iterations"), given.get("seconds")) != (
        None,
        None,
    ):
        defaults["schedule_steps"] = defaults.pop("steps", None)
    return given, options.settle(defaults, given)


def find_algorithm(algorithm: Any) -> type[BasePolicy]:
    if isinstance(algorithm, type) and issubclass(algorithm, BasePolicy):
        return algorithm
    known = algorithms()
    known = {**{name: known[file["algorithm"]] for name, file in variants().items()}, **known}
    if not isinstance(algorithm, str):
        raise TypeError(
            f"The algorithm must be a name such as 'ppo' or a subclass of BasePolicy, not "
            f"{type(algorithm).__name__}. To train a policy that you built, use rlkit.Trainer."
        )
    algorithm = registered_name(algorithm)
    if algorithm not in known:
        own = (
            " Name one of your own with rlkit.policy.register, and import its module first (on the "
            "command line, --import MODULE)."
        )
        raise ValueError(
            f"There is no algorithm {algorithm!r}; there are {', '.join(sorted(known))}."
            + (suggestion(algorithm.lower(), known) or own)
        )
    return known[algorithm]


def keyword_names(cls: type[BasePolicy]) -> list[str]:
    return [
        *options.OPTIONS,
        *cls.hyperparameters,
        *_own_arguments(cls),
        *agents.KEYWORDS,
        *datasets.SPACES,
    ]


def object_names(cls: type[BasePolicy]) -> list[str]:
    """The keywords that take the user's code, which an imported module may hold."""
    of_run = [name for name, option in options.OPTIONS.items() if option.parse is None]
    declared = [name for name, each in cls.hyperparameters.items() if each.kind is object]
    return [*of_run, *wrapping.KEYWORDS, "init_from", *declared, *agents.KEYWORDS, *datasets.SPACES]


def is_schedule(cls: type[BasePolicy], name: str, value: Any) -> bool:
    declared = cls.hyperparameters.get(name)
    if isinstance(value, Schedule):
        if declared is not None:
            check_schedulable(cls, declared)
        return True
    is_float = declared is not None and declared.kind is float
    return is_float and (callable(value) or is_schedule_text(value))


def _limits(cls: type, settings: dict[str, Any]) -> Limits:
    limits = Limits(**options.pick(settings, "limit"))
    if not limits.given():
        raise ValueError(f"{cls.__name__} has no preset to say how long to train. Give steps.")
    if limits.steps == 0 and (others := [name for name in limits.given() if name != "steps"]):
        raise ValueError(f"{others[0]} has no effect with steps=0. Give it to trainer.run.")
    if settings.get("schedule_steps") is None:
        settings["schedule_steps"] = limits.steps or None
    return limits


def _own_arguments(cls: type) -> list[str]:
    """What a user's policy takes in its constructor, beside declared hyperparameters."""
    return [
        name
        for base in cls.__mro__
        if issubclass(base, BasePolicy) and "__init__" in vars(base)
        for name, parameter in list(inspect.signature(base.__init__).parameters.items())[1:]
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        and name not in datasets.SPACES
    ]


def _takes(cls: type, name: str) -> bool:
    parameters = inspect.signature(cls).parameters
    return name in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())
