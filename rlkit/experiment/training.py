"""`rlkit.train`: a preset and the user's keywords become a run."""

import inspect
import os
import secrets
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from rlkit.checks import check_path
from rlkit.env import atari_ids, wrapping
from rlkit.env.agents import AgentSpaces
from rlkit.env.foreign import is_live
from rlkit.experiment import agents, assembly, datasets, distributing, env_ids, learners
from rlkit.experiment.config import OPTIONS, RunConfig
from rlkit.experiment.keywords import check_names, split_schedules
from rlkit.experiment.loading import needs_preprocessing
from rlkit.experiment.merging import merge
from rlkit.experiment.preset import preset, registered_name, variants
from rlkit.experiment.starting import InitFrom, skip_random_steps
from rlkit.naming import module_of
from rlkit.offline.log import SPACES
from rlkit.policy import BasePolicy, algorithms
from rlkit.policy.protocol import Trainable
from rlkit.spelling import suggestion
from rlkit.trainer import Trainer
from rlkit.trainer.folder import check_unused
from rlkit.trainer.limits import Limits

Algorithm = str | type[BasePolicy]


class Keywords(NamedTuple):
    """Those of one call of `rlkit.train`."""

    given: dict[str, Any]
    """The user's own, with ids and paths in full."""
    merged: dict[str, Any]
    """Those laid over the preset."""
    config: RunConfig
    """The run's settings among them."""


def train(
    algorithm: Algorithm, env: object = None, steps: int | None = None, **keywords: object
) -> Trainer:
    """Train an algorithm on an env from its preset, and return the trainer.

    Args:
        algorithm: A name such as "ppo", or a policy class.
        env: A Gymnasium id, "envpool:Pong-v5", a function that makes an env, or any vector env.
            A run with a `dataset` needs none; see docs/offline.md.
        steps: Env steps in all; by default the preset's. 0 builds the run without starting it.
        **keywords: Hyperparameters, as values or schedules, and settings of the run such as
            `seed`, `num_envs`, `run_dir` and `eval_every`. docs/training.md lists them.

    Raises:
        TypeError: If a keyword is unknown, or its value is of the wrong type.
        ValueError: If a value is out of range, or a keyword could not take effect.
        FileExistsError: If `run_dir` already holds a run.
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
    algorithm: Algorithm, env: object, steps: object, keywords: Mapping[str, object]
) -> tuple[Trainer, Limits]:
    """The run that `train` would start, and its limits."""
    cls = find_algorithm(algorithm)
    check_names(cls, keywords, keyword_names(cls))
    limit = {} if steps is None else {"steps": steps}
    asked = {**keywords, "env": env, **limit}
    given, merged, config = over_preset(algorithm, *_as_workers_know_it(algorithm, asked))
    learners.serve_if_follower(config.num_learners)
    datasets.check(cls, config, keywords)
    limits = Limits(**config.keywords("limit"))
    if not limits.given():
        raise ValueError(f"{cls.__name__} has no preset to say how long to train. Give steps.")
    if limits.steps == 0 and (unused := [name for name in limits.given() if name != "steps"]):
        raise ValueError(f"{unused[0]} has no effect with steps=0. Give it to trainer.run.")
    if config.run_dir is not None:
        check_unused(check_path("run_dir", config.run_dir))
    others = (*OPTIONS.keys() - {"device", "capture"}, *agents.KEYWORDS, *SPACES)
    values = {name: value for name, value in merged.items() if name not in others}
    start = None if config.init_from is None else InitFrom(config.init_from, cls, given)
    if start is not None:
        values = start.hyperparameters(values)
        config = merge(config.values(), given | start.wrappers(config))
    seed = secrets.randbelow(2**31) if config.seed is None else config.seed
    span = (limits.steps or None) if config.schedule_steps is None else config.schedule_steps
    config = config.replace(seed=seed, schedule_steps=span)
    parameters = inspect.signature(cls).parameters.values()
    if any(each.name == "seed" or each.kind is each.VAR_KEYWORD for each in parameters):
        values["seed"] = config.seed_for("policy")

    policy: Trainable
    with assembly.building(config) as envs:
        if envs is None:
            spaces, data = datasets.spaces_and_data(config, given)
        else:
            spaces, data = (envs.single_observation_space, envs.single_action_space), None
        if isinstance(spaces[0], AgentSpaces):
            if start is not None:
                raise ValueError(
                    "init_from starts one policy, but this env has many agents. Pass loaded "
                    "policies in policies= instead."
                )
            # What `[if.takes_turns]` adds is known only once the envs are made.
            turns = {"takes_turns": spaces[0].takes_turns}
            usual, in_turns = (preset(cls, config.env, given | x, algorithm) for x in ({}, turns))
            values = {n: v for n, v in in_turns.items() if n not in usual} | values
            values["seed"] = config.seed_for("policy")
            switches = {"starts_offline": config.is_offline or bool(config.offline_steps)}
            policy, schedules = agents.make_policies(cls, values, given, spaces, switches)
        else:
            agents.check_single(given)
            values, schedules = split_schedules(cls, values, given, *spaces)
            policy = cls(observation_space=spaces[0], action_space=spaces[1], **values)
            if start is not None:
                num_envs = None if envs is None else len(envs) * learners.count_of(config)
                config = start.fill(policy, config, num_envs)
        trainer = assembly.assemble(config, envs, policy, schedules, data=data)
    if start is not None:
        skip_random_steps(trainer)
    return trainer, limits


def _as_workers_know_it(
    algorithm: Algorithm, keywords: dict[str, object]
) -> tuple[dict[str, object], env_ids.Identity | None]:
    """The arguments of `over_preset`, for which a worker looks up an env that only workers have."""
    if not env_ids.stay_on_workers(keywords):
        return keywords, None
    # The preset's tables for any env have a say in where the workers run.
    config = over_preset(algorithm, keywords, env_ids.Identity()).config
    if not env_ids.needs_import(config.env):
        return keywords, None
    identity = distributing.site_of(config).ask(partial(env_ids.identify, config.env))
    return keywords | ({} if module_of(config.env) else {"env": identity.id}), identity


def over_preset(
    algorithm: Algorithm, keywords: Mapping[str, object], identity: env_ids.Identity | None = None
) -> Keywords:
    """Lay the user's keywords over the algorithm's preset for their `env`, or for `identity`."""
    cls = find_algorithm(algorithm)
    given = datasets.with_absolute_paths(env_ids.with_full_ids(keywords))
    if isinstance(given.get("preset"), os.PathLike):
        given["preset"] = os.fspath(given["preset"])
    game = given["env"] if atari_ids.is_raw(given["env"]) else None
    others = preset(cls, game, given, algorithm)
    source = (others | given).get("init_from") if game else None
    given = env_ids.with_atari_prefix(given, others, needs_preprocessing(source))
    mode = datasets.default_mode(cls, given)
    # The switch of a preset's `[if.starts_offline]`. None is for a run that stays offline.
    switches = {"starts_offline": bool(mode) and (mode | given)["offline_steps"] != 0}
    defaults = preset(cls, identity or given["env"], given | switches, algorithm) | mode
    if given.get("eval_env") is not None:
        defaults.pop("eval_env_kwargs", None)
    for name in ("env_kwargs", "eval_env_kwargs"):
        if isinstance(given.get(name), dict):
            given[name] = {**(defaults.get(name) or {}), **given[name]}
    has_other_limit = any(given.get(name) is not None for name in ("iterations", "seconds"))
    if has_other_limit and given.get("steps") is None:
        defaults["schedule_steps"] = defaults.pop("steps", None)
    config = merge(defaults, given)
    others = {name: value for name, value in (defaults | given).items() if name not in OPTIONS}
    return Keywords(given, config.values() | others, config)


def find_algorithm(algorithm: object) -> type[BasePolicy]:
    """The class for a name, in any case, or the class itself."""
    if isinstance(algorithm, type) and issubclass(algorithm, BasePolicy):
        return algorithm
    if not isinstance(algorithm, str):
        raise TypeError(
            f"The algorithm must be a name such as 'ppo' or a subclass of BasePolicy, not "
            f"{type(algorithm).__name__}. To train a policy that you built, use rlkit.Trainer."
        )
    known = {n: algorithms()[file["algorithm"]] for n, file in variants().items()} | algorithms()
    if registered_name(algorithm) not in known:
        hint = suggestion(algorithm.lower(), known) or (
            " Name one of your own with rlkit.policy.register, and import its module first (on the "
            "command line, --import MODULE)."
        )
        listed = ", ".join(sorted(known))
        raise ValueError(f"There is no algorithm {algorithm!r}; there are {listed}.{hint}")
    return known[registered_name(algorithm)]


def keyword_names(cls: type[BasePolicy]) -> list[str]:
    """All that `train` takes, with what a user's policy has in its own constructor."""
    own = [
        name
        for base in cls.__mro__
        if issubclass(base, BasePolicy) and "__init__" in vars(base)
        for name, parameter in list(inspect.signature(base.__init__).parameters.items())[1:]
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    ]
    return [*OPTIONS, *cls.hyperparameters, *own, *agents.KEYWORDS]


def object_names(cls: type[BasePolicy]) -> list[str]:
    """The keywords that take the user's code, which an imported module may hold."""
    of_run = [name for name, option in OPTIONS.items() if option.parse is None]
    declared = [name for name, each in cls.hyperparameters.items() if each.kind is object]
    return [*of_run, *wrapping.KEYWORDS, "init_from", *declared, *agents.KEYWORDS, *SPACES]
