"""`estimate`: check what is asked, and give each estimate that the logs support."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import gymnasium
import numpy as np

from rlkit.checks import (
    check_count,
    check_flag,
    check_number,
    check_optional_count,
    check_optional_flag,
)
from rlkit.data.transforms import Transforms
from rlkit.errors import DatasetError
from rlkit.multiagent.scripted import ScriptedPolicy
from rlkit.offline import files
from rlkit.offline.controller import checked
from rlkit.offline.dataset import Dataset
from rlkit.offline.estimating.decisions import Decisions, decide
from rlkit.offline.estimating.ensemble import EnsembleFit, Training
from rlkit.offline.estimating.episodes import Episodes
from rlkit.offline.estimating.importance import Weights, log_ratios
from rlkit.offline.estimating.results import Estimate, Estimates
from rlkit.offline.estimating.table import TableFit
from rlkit.offline.estimating.transitions import Fit, Transitions
from rlkit.offline.reading import read_dataset
from rlkit.offline.source import fitted
from rlkit.policy import BasePolicy
from rlkit.policy.protocol import Trainable
from rlkit.seeding import stream
from rlkit.spelling import suggestion
from rlkit.trainer import Trainer
from rlkit.trainer.evaluation.overrides import Overrides
from rlkit.trainer.finding import Saved, find
from rlkit.trainer.saved_policy import load_policy

USUAL = ("fqe", "wis", "dr")
ESTIMATORS = (*USUAL, "is")
CONFIDENCE = 0.9
_MOST_GROWTH = 0.03


def estimate(
    policy: BasePolicy | Trainer | Saved | Callable[[Any], Any],
    dataset: Dataset | files.Source,
    *,
    estimators: str | Iterable[str] | None = None,
    deterministic: bool | None = None,
    gamma: float = 1.0,
    horizon: int | None = None,
    confidence: float = CONFIDENCE,
    min_effective: float = 10,
    fit_steps: int | None = None,
    fit_hidden: Sequence[int] | None = None,
    raw: bool = True,
    scaled_actions: bool | None = None,
    seed: int = 0,
    **objects: object,
) -> Estimates:
    """Estimate from logs alone the mean return that `rlkit.evaluate` would measure.

    Args:
        policy: A policy, a trainer, whatever `load_policy` reads, or a function from one
            observation to the env's action. It is not changed.
        dataset: A Dataset, or whatever `read_dataset` reads.
        estimators: Some of "fqe" (fitted Q evaluation), "wis" (weighted importance sampling), "dr"
            (doubly robust) and "is" (plain importance sampling), which must all be possible. By
            default, those of the first three that are.
        deterministic: False is for the policy that samples. By default as its run evaluates, or
            else True.
        gamma: The discount. The default, like an evaluation, has none.
        horizon: The time limit. By default that of the policy's run, or else that of the logs.
        confidence: How often an interval is to hold the true return.
        min_effective: The least effective sample size for importance weights, in episodes.
        fit_steps: Gradient steps of FQE's networks; by default more for a longer horizon.
        fit_hidden: The sizes of their hidden layers. Either of these two asks for networks, also
            where the logs' states repeat and a table would be used.
        raw: False if the observations have been through the policy's `input_transforms` already.
        scaled_actions: As for `read_dataset`.
        seed: Fixes the resamples, the networks and any sampled actions.
        **objects: Refill the slots of a saved policy, such as `encoder` or `algorithm`.

    Raises:
        DatasetError: If the logs cannot support an estimator that was named, or any at all.
        TypeError: If the policy is of several agents, or an argument is of a wrong type.
        ValueError: If a value is out of range, or the policy cannot act on these logs.
    """
    names = _check_names(estimators)
    gamma, seed = check_number("gamma", gamma, 0, 1), check_count("seed", seed, 0)
    if not 0 < check_number("confidence", confidence) < 1:
        raise ValueError(f"confidence must lie between 0 and 1, as 0.9 does, not {confidence}.")
    check_number("min_effective", min_effective, 1)
    check_flag("raw", raw)
    fit_steps, hidden = check_optional_count("fit_steps", fit_steps), _check_sizes(fit_hidden)
    if (fit_steps or hidden) and {"fqe", "dr"}.isdisjoint(names):
        raise ValueError("fit_steps and fit_hidden have no effect without fqe or dr.")
    acting, run = _policy_and_run(policy, objects)
    horizon = check_optional_count("horizon", horizon) or _time_limit_in_settings(run)
    if check_optional_flag("deterministic", deterministic) is None:
        deterministic = run.get("eval_deterministic") is not False
    if not isinstance(acting, BasePolicy):
        if not deterministic:
            raise ValueError("deterministic has no effect on a function, which acts as it likes.")
        if not isinstance(dataset, Dataset):
            dataset, scaled_actions = read_dataset(dataset, scaled_actions=scaled_actions), None
        acting = _scripted(acting, dataset, seed)
    transforms = acting.input_transforms.present()
    if not raw:  # Logged rewards are the env's even so, and the policy may read them.
        transforms = Transforms(clip_rewards=transforms.clip_rewards)
    if obstacle := transforms.obstacle(getattr(acting, "previous_reward", False)):
        raise ValueError(
            f"This policy cannot act on raw logs, since in training {obstacle}. Log what it sees, "
            "as `record` does with the same settings, and pass raw=False."
        )
    spaces: tuple[Any, Any] = acting.observation_space, acting.action_space
    data = fitted(dataset, *spaces, scaled_actions, env_time_limit=horizon)
    episodes = Episodes(data, gamma, horizon)
    with Overrides(run.get("eval_hyperparameters")).applied(acting):
        decisions = decide(acting, episodes, transforms, bool(deterministic), seed)
    training = Training(fit_steps, hidden, acting.device, acting.capture)
    maker = Estimators(episodes, decisions, training, confidence, min_effective, seed)
    given, refused = {}, {}
    for name in names:
        try:
            given[name] = maker.make(name)
        except DatasetError as reason:
            refused[name] = str(reason)
    if refused and (estimators is not None or not given):
        reasons = " ".join(f"{name} is refused: {reason}" for name, reason in refused.items())
        raise DatasetError(reasons)
    return Estimates(
        given=given,
        refused=refused,
        deterministic=bool(deterministic),
        gamma=gamma,
        horizon=episodes.horizon if episodes.has_limit else None,
        confidence=confidence,
        episodes=len(episodes.starts),
        logged_return=float(episodes.totals(episodes.reward).mean()),
        effective_episodes=maker.effective,
        untried=maker.untried,
    )


class Estimators:
    """Makes estimates by name, from one fit and one set of weights."""

    def __init__(
        self,
        episodes: Episodes,
        decisions: Decisions,
        training: Training,
        confidence: float = CONFIDENCE,
        min_effective: float = 10,
        seed: int = 0,
    ) -> None:
        self._episodes, self._decisions, self._training = episodes, decisions, training
        self._confidence, self._min_effective, self._seed = confidence, min_effective, seed
        self.effective: float | None = None
        self.untried: float | None = None

    def make(self, name: str) -> Estimate:
        """Raises a `DatasetError` with the reason if the logs cannot support it."""
        if name == "fqe":
            return self._direct()
        weights, rng = self._weights, stream(self._seed, "estimate", name)
        self.effective = weights.effective
        weights.check(self._min_effective)
        if name == "dr":
            return weights.doubly_robust(*self._fit().along_logs(), rng, self._confidence)
        return (weights.weighted if name == "wis" else weights.plain)(rng, self._confidence)

    def _direct(self) -> Estimate:
        fit, episodes = self._fit(), self._episodes
        size = max(abs(fit.value), episodes.totals(episodes.reward).std())
        if not episodes.has_limit and abs(fit.value - fit.earlier) > _MOST_GROWTH * size:
            raise DatasetError(
                f"the policy's episodes outlast the logs' longest, of {episodes.longest:,} steps, "
                "so its return depends on a time limit that the logs do not show. Pass horizon= "
                "(or --horizon)."
            )
        value, low, high = Estimate.around(fit.value, fit.error, fit.samples, self._confidence)
        ends = value, low - fit.doubt, high + fit.doubt
        return Estimate(*np.clip(ends, *episodes.possible_returns()).tolist())

    def _fit(self) -> Fit:
        if isinstance(fit := self._fit_or_refusal, DatasetError):
            raise fit
        self.untried = fit.untried
        return fit

    @cached_property
    def _fit_or_refusal(self) -> Fit | DatasetError:
        training, rng = self._training, stream(self._seed, "estimate", "fqe")
        try:
            data = Transitions(self._episodes, self._decisions)
            if training.steps is training.hidden is None and data.suits_table():
                return TableFit(data, rng)
            return EnsembleFit(data, rng, training)
        except DatasetError as refusal:
            return refusal

    @cached_property
    def _weights(self) -> Weights:
        return Weights(self._episodes, log_ratios(self._episodes, self._decisions))


def _time_limit_in_settings(run: Mapping[str, Any]) -> int | None:
    """That of a run's evaluations, if its settings and Gymnasium's registry tell it.

    No env is made to ask it, as a run does: where there are only logs, none may be at hand.
    """
    keywords = {} if run.get("eval_env") else run.get("env_kwargs") or {}
    keywords = {**keywords, **(run.get("eval_env_kwargs") or {})}
    env = run.get("eval_env") or run.get("env")
    spec = gymnasium.registry.get(env) if isinstance(env, str) else None
    limits = [run.get("eval_horizon") or run.get("horizon")]
    # The user's code may change how long an episode is.
    is_plain = not (run.get("wrappers") or run.get("eval_wrappers")) and not any(
        "env" in name or "wrappers" in name for name in run.get("slots", ())
    )
    if spec is not None and is_plain:
        limits.append(keywords.get("max_episode_steps", spec.max_episode_steps))
    return min((limit for limit in limits if type(limit) is int and limit > 0), default=None)


def _policy_and_run(source: Any, objects: Mapping[str, object]) -> tuple[Any, Mapping[str, Any]]:
    """A policy or a function, and the settings of its run, if it comes with one."""
    run = None
    if isinstance(source, Trainer | Trainable) or callable(source):
        if objects:
            raise TypeError(
                f"estimate has no option {next(iter(objects))!r}. Keywords other than its own "
                "refill the slots of a saved policy."
            )
        if isinstance(source, Trainer):
            source, run = source.policy, source.recipe
    else:
        found = find(source)
        source, run = load_policy(found, **objects), found.meta().get("run")
    if isinstance(source, type | Trainable) and not isinstance(source, BasePolicy):
        raise TypeError(
            f"estimate takes the policy of one agent, not {source!r:.80}. Of a set of policies, "
            "pass one member, with the logs of its own agent."
        )
    return source, run if isinstance(run, dict) else {}


def _scripted(function: Callable[[Any], Any], data: Dataset, seed: int) -> BasePolicy:
    def act(obs: object) -> object:
        action = function(obs)
        try:
            return checked(action, data.action_space)
        except ValueError:
            raise ValueError(
                f"The function returned {action!r:.200}, which is not in the logs' action space, "
                f"{data.action_space}. If the env's is wider, give that to read_dataset."
            ) from None

    return ScriptedPolicy(data.action_space, data.observation_space, seed, act)


def _check_names(estimators: str | Iterable[str] | None) -> list[str]:
    if estimators is None:
        return list(USUAL)
    names = [estimators] if isinstance(estimators, str) else list(estimators)
    for name in names or [""]:
        if name not in ESTIMATORS:
            hint = suggestion(str(name).lower(), ESTIMATORS)
            raise ValueError(f"There is no estimator {name!r}; there are {ESTIMATORS}.{hint}")
    return names


def _check_sizes(sizes: Sequence[int] | None) -> tuple[int, ...] | None:
    if sizes is not None and not (isinstance(sizes, tuple | list) and sizes):
        raise TypeError(f"fit_hidden must list the sizes of layers, as (64, 64), not {sizes!r}.")
    return None if sizes is None else tuple(check_count("fit_hidden", size, 2) for size in sizes)
