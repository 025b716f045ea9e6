"""Runs and policies from checkpoints. Nothing that a file names is ever imported."""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any

from rlkit.data import CollectStats
from rlkit.distributed.site import WorkerSite
from rlkit.env import atari_ids
from rlkit.env.foreign import is_live
from rlkit.errors import CheckpointError
from rlkit.experiment import (
    agents,
    assembly,
    datasets,
    distributing,
    env_ids,
    keywords,
    learners,
    recipe,
)
from rlkit.experiment.config import OF_THE_SITE, OPTIONS, RunConfig
from rlkit.experiment.merging import FOR_EVALUATION_TOO, merge
from rlkit.multiagent import MultiAgentPolicy
from rlkit.multiagent.matchmaking import EVALUATION, SLOTS, TRAINING
from rlkit.multiagent.policy import KIND, LOADING_KEYWORDS
from rlkit.trainer import Evaluation, Trainer
from rlkit.trainer.finding import Found, Saved, find
from rlkit.trainer.saved_policy import load_policy, policy_slots, rebuild_policy
from rlkit.trainer.scheduler import function_names, of_present_members
from rlkit.trainer.schedules import is_schedule_text

FIXED = (
    *("seed", "preset", "init_from", "iteration_steps", "count_steps_by"),
    *("hindsight", "hindsight_goals", "hindsight_horizon"),
)
UNPREFIXED = (
    *("episodes", "steps", "deterministic", "hyperparameters", "horizon"),
    *("num_envs", "vectorize", "against_random"),
)
"""The `eval_` settings that `evaluate` takes as `Evaluation` and `trainer.evaluate` name them."""
AS_IN_TRAINING = (*FOR_EVALUATION_TOO, "env", "seed", "video_episodes")
OF_WORKERS = (env_ids.ONLY_ON_WORKERS, *OF_THE_SITE)
"""Say whether a worker evaluates, and where that runs."""
_UNDER_OWN_NAME = (*AS_IN_TRAINING, "eval_env", "eval_env_kwargs", "eval_wrappers", "eval_hooks")
_FOR_EVALUATION = (*_UNDER_OWN_NAME, "horizon", *(f"eval_{name}" for name in UNPREFIXED))


def load(saved: Saved, **objects: Any) -> Trainer:
    """Rebuild a run, ready for `run`.

    Args:
        saved: A checkpoint file, a run folder or bytes. A run from a folder goes on writing there,
            unless `run_dir` names a new folder or is None.
        **objects: Refill the slots of code that the run had, such as `env`, `callbacks` or
            `encoder`, or change settings and hyperparameters. Of a set of policies, `ids` names
            those to go on with, and `policy_mapping`, `eval_policy_mapping` and
            `policies_to_train` replace the saved ones.

    Raises:
        CheckpointError: If the file is damaged, holds no run, or a slot is left empty.
        ValueError: If a keyword would change what is fixed once a run has started.
    """
    learners.serve_if_follower(objects.get("num_learners"))  # its machine may lack the file
    found = find(saved)
    meta = found.meta("trainer")
    if (run := meta.get("run")) is None:
        raise CheckpointError(
            "This run was built from parts, which a checkpoint does not describe. Build them "
            "again and call trainer.restore(path), or use rlkit.load_policy(path)."
        )
    given = {name: value for name, value in objects.items() if name in OPTIONS}
    given = datasets.with_absolute_paths(_as_in_run(given, run, found))
    given = recipe.refilled(run, given, OPTIONS)
    for name, value in given.items():
        is_of_workers = name in ("num_workers", "worker_gradients") and not found.was_offline
        if name in FIXED or (is_of_workers and (value or None) != (run.get(name) or None)):
            raise _fixed(name)
        if OPTIONS[name].group == "limit":
            raise ValueError(f"{name} has no effect on loading. Give it to trainer.run.")
    defaults = recipe.read(run, given, OPTIONS)
    if ((defaults | given).get("dataset") is None) == ("data" in meta):
        raise ValueError("A saved run cannot gain or lose a dataset. Start a new run.")
    if "data" in meta and not found.was_offline and given.get("offline_steps", 0) is None:
        raise ValueError("This run has collected, so it cannot become an offline one.")
    config = merge({**defaults, "run_dir": found.run_dir}, given)
    learners.serve_if_follower(config.num_learners)

    for_policy = (*policy_slots(meta), "algorithm", "device", "capture")
    for_policy += (*LOADING_KEYWORDS, "ids") if meta["policy"].get("algorithm") == KIND else ()
    of_policy = {name: value for name, value in objects.items() if name in for_policy}
    if of_policy.get("ids") is not None:  # before the run is built, which may write to a folder
        agents.check_mapped(load_policy(found, **of_policy))
    policy = rebuild_policy(found, of_policy)
    schedules = of_present_members(policy, meta["schedules"])
    changes = {n: v for n, v in objects.items() if n not in given and n not in for_policy}
    if isinstance(policy, MultiAgentPolicy):
        changes = agents.by_policy(policy, changes, schedules)
    else:
        declared = policy.hyperparameters
        keywords.check_names(type(policy), changes, [*declared, *schedules, *OPTIONS])
        if fixed := [name for name in changes if name in declared and declared[name].fixed]:
            raise _fixed(fixed[0])
        datasets.check(type(policy), config, changes)
    functions = function_names(schedules)
    if empty := [name for name in functions if name not in changes]:
        raise recipe.empty_slots(empty, "; ".join(f"{name} had a schedule" for name in empty))

    # Restoring needs something in each function's place; the real ones follow at the saved step.
    constants = {name: partial(lambda value, _: value, getattr(policy, name)) for name in functions}
    found = found._replace(may_resize="num_envs" in config.given or "num_learners" in given)
    with assembly.building(config) as envs:
        trainer = assembly.assemble(config, envs, policy, constants, resume=found)
        if given.get("schedule_steps") is not None:
            trainer.scheduler.set_span(given["schedule_steps"])
        for name, value in changes.items():
            if callable(value) or is_schedule_text(value):
                trainer.schedule(name, value)
            else:
                trainer.scheduler.remove(name)
                setattr(policy, name, value)
    return trainer


def evaluate(
    saved: Saved,
    episodes: int | None = None,
    *,
    video: str | os.PathLike[str] | None = None,
    **objects: object,
) -> CollectStats:
    """Evaluate a saved policy as its run would, with no training envs or replay buffer.

    Args:
        episodes: How many; by default as in the run.
        video: An .mp4 or .gif file in which to show the policy too.
        **objects: Refill slots, and change `seed`, `env_kwargs`, `steps`, `deterministic`,
            `hyperparameters`, `horizon`, `num_envs` and `vectorize`; for a set of policies, also
            `ids` and `eval_policy_mapping`. A policy that was saved alone or trained from parts
            needs `env`. A run with `envs_only_on_workers` is evaluated by a worker, and takes
            `address` and the other settings of workers; set that keyword False to evaluate here.
    """
    if video is None and "video_episodes" in objects:
        raise ValueError("video_episodes has no effect without video (or --video).")
    amount = {} if episodes is None else {"episodes": episodes}
    policy, evaluation = for_evaluation(saved, **amount, **objects)
    if video is not None:
        evaluation.film(policy, video)
    return evaluation.run(policy)


def for_evaluation(saved: Saved, **objects: object) -> tuple[Any, Evaluation]:
    """A saved policy and the evaluation of its run, under the keywords of `evaluate`."""
    found = find(saved)
    run = found.meta().get("run") or {"slots": {}}
    of_workers = {name: objects.pop(name) for name in OF_WORKERS if name in objects}
    run = {**run, env_ids.ONLY_ON_WORKERS: env_ids.stay_on_workers(of_workers, run)}
    given, for_policy = _split_for_evaluation(objects)
    given = _as_in_run(given, run, found)
    if "env" in given and "eval_env" in given:
        raise ValueError("Give env or eval_env, not both: here they mean the same.")
    given = recipe.refilled(run, given, needed := _still_needed(run, given))
    defaults = {"seed": 0, **recipe.read(run, given, needed)}
    if is_live(given.get("env")):
        given["eval_env"] = given.pop("env")
    config = merge(defaults, given)
    if given.get("env_kwargs") and "env_kwargs" not in recipe.slots(run):
        # They are for the env that is evaluated on, whatever the run set for that one.
        joined = (config.eval_env_kwargs or {}) | given["env_kwargs"]
        config = config.replace(eval_env_kwargs=joined)
    site = _site(run, of_workers, is_live(config.eval_env))
    if site is not None and for_policy.get("device") is not None:
        raise ValueError("device has no effect, as a worker evaluates. Give worker_device instead.")
    if (evaluation := assembly.make_evaluation(config, is_saved=True, site=site)) is None:
        raise ValueError("This checkpoint names no env to evaluate on. Pass env= (or --env).")
    policy = load_policy(found, **for_policy)
    changed = for_policy.keys() - policy_slots(found.meta())
    if changed & {*SLOTS} == {TRAINING} and policy.eval_policy_mapping is not None:
        raise ValueError(f"{TRAINING} has no effect beside an {EVALUATION}. Give that instead.")
    return policy, evaluation


def _as_in_run(given: Mapping[str, Any], run: recipe.Recipe, found: Found) -> dict[str, Any]:
    """With full ids. An Atari game that is given is preprocessed if the policy's own was."""
    given = env_ids.with_full_ids(given, run)
    has_game = any(atari_ids.is_raw(given.get(name)) for name in env_ids.KEYWORDS)
    return env_ids.with_atari_prefix(given, {}, needs_preprocessing(found)) if has_game else given


def needs_preprocessing(source: object) -> bool | None:
    """Whether a policy or a run, saved or not, learnt from preprocessed games; None if unknown."""
    run, observed = None, getattr(source, "observation_space", None)
    if isinstance(source, Trainer):
        run, observed = source.recipe, source.policy.observation_space
    elif isinstance(source, str | os.PathLike | bytes | Found):
        meta = find(source).meta()
        run, observed = (
            meta.get("run"),
            meta["policy"].get("arguments", {}).get("observation_space"),
        )
    for name in env_ids.KEYWORDS:
        if run and (run.get(name) or name in recipe.slots(run)):  # The user's code is of no family.
            return env_ids.is_preprocessed_game(run.get(name))
    is_screen = (getattr(observed, "shape", None) or ())[1:] == (160, 3)
    return False if is_screen else None


def _site(run: recipe.Recipe, given: Mapping[str, Any], has_live_env: bool) -> WorkerSite | None:
    """Of the worker that evaluates, if one does."""
    if run[env_ids.ONLY_ON_WORKERS] and not has_live_env:
        saved = recipe.read(run, given, OF_THE_SITE)
        return distributing.site_of(RunConfig(saved | dict(given), given))
    if unused := [name for name in OF_WORKERS if given.get(name) not in (None, False)]:
        why = "on an env that is already made" if has_live_env else "without envs_only_on_workers"
        raise ValueError(f"{unused[0]} has no effect on evaluating a saved policy {why}.")
    return None


def _split_for_evaluation(objects: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Settings under the names that a run has for them, and the keywords of the policy."""
    given, for_policy = {}, {}
    for name, value in objects.items():
        if name in UNPREFIXED:
            given[f"eval_{name}"] = value
        elif name in _UNDER_OWN_NAME:
            given[name] = value
        elif (bare := name.removeprefix("eval_")) in UNPREFIXED:
            raise TypeError(f"In evaluating a saved policy, {name} is called {bare}.")
        elif name in OPTIONS and name not in ("device", "capture"):
            raise ValueError(f"{name} has no effect on evaluating a saved policy.")
        else:
            for_policy[name] = value
    return given, for_policy


def slots(saved: Saved, to_evaluate: bool = False) -> list[str]:
    """The names under which `load`, or `evaluate`, needs the user's code back."""
    meta = find(saved).meta()
    of_run = [] if meta.get("run") is None else list(recipe.slots(meta["run"]))
    if to_evaluate:
        return [*policy_slots(meta), *(name for name in of_run if name in _FOR_EVALUATION)]
    return [*policy_slots(meta), *of_run, *function_names(meta.get("schedules", {}))]


def _still_needed(run: recipe.Recipe, given: Mapping[str, Any]) -> list[str]:
    """Leave out the saved settings of envs that are not the one to be evaluated on."""
    slots = recipe.slots(run)
    has_own = run.get("eval_env") is not None or "eval_env" in slots
    if "eval_env" in given:
        unneeded = ["env", "env_kwargs"] + ["eval_env_kwargs"] * ("eval_env" not in slots)
    elif "env" not in given:
        unneeded = ["env", "env_kwargs"] if has_own else []
    elif is_live(given["env"]) or not ("env" in slots or given["env"] == run.get("env")):
        unneeded = ["eval_env", "env_kwargs", "eval_env_kwargs"]
    else:
        unneeded = ["eval_env", "eval_env_kwargs"] if has_own else []
    if "wrappers" in given:
        unneeded.append("eval_wrappers")
    elif "eval_wrappers" in (*given, *slots) or run.get("eval_wrappers") is not None:
        unneeded.append("wrappers")
    return [name for name in _FOR_EVALUATION if name not in unneeded]


def _fixed(name: str) -> ValueError:
    return ValueError(f"{name} is part of the saved run, and cannot be changed.")
