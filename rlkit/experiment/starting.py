"""The keyword `init_from`: the settings that a run takes from its source, and its first steps."""

import copy
import os
from collections.abc import Mapping
from typing import Any

from rlkit.env import wrapping
from rlkit.env.foreign import is_live
from rlkit.experiment import recipe, transfer
from rlkit.experiment.config import RunConfig
from rlkit.multiagent import MultiAgentPolicy
from rlkit.policy import BasePolicy
from rlkit.policy.recipe import fixed_settings
from rlkit.trainer import Trainer
from rlkit.trainer.finding import Found, Saved, find
from rlkit.trainer.saved_policy import load_policy
from rlkit.trainer.schedules import is_schedule_text, parse_schedule
from rlkit.trainer.sources.base import Replay

WARMUP_ROLLOUTS, LEAST_WARMUP_STEPS = 2, 8_000
WARMUP_GRADIENT_STEPS = 5_000
_MODULES = ("encoder", "network", "memory")
_OF_THE_ACTOR = (
    *("graph_rounds", "text_key"),
    *("hidden", "activation", "architecture", "cnn", "normalize_obs", "frame_stack"),
    *("previous_action", "previous_reward", "memory", "memory_size", "layer_norm", "min_cnn_side"),
    *("memory_window", "memory_layers", "critic_only"),
    *("candidates", "max_perturbation", "min_likelihood", "embedding_size"),
)
# Fixed hyperparameters that say how a run gets its data, and shape no weights.
_OF_THE_RUN = (
    *("threads", "rollout_steps", "buffer_size", "prioritized", "priority_alpha", "single_frames"),
    *("curiosity", "curiosity_hidden", "log_std", "population_size", "ou_noise"),
    *("optimizer", "optimizer_options", "noise_correlation"),
)


class InitFrom:
    """The source of a new run. Nothing refers to it once the run is built.

    `given` are the user's keywords, which also refill the slots of a saved source.
    """

    def __init__(self, source: object, cls: type[BasePolicy], given: Mapping[str, Any]) -> None:
        self._cls, self._given = cls, given
        self._run: recipe.Recipe | None = None
        if isinstance(source, Trainer):
            source, self._run = source.policy, source.recipe
        elif isinstance(source, str | os.PathLike | bytes | Found):
            source = self._load(source)
        if not isinstance(source, BasePolicy | MultiAgentPolicy):
            raise TypeError(
                "init_from takes a run folder, a checkpoint, a trainer or a policy, not a "
                f"{type(source).__name__}."
            )
        self.policy: BasePolicy = source.only() if isinstance(source, MultiAgentPolicy) else source

    def wrappers(self, config: RunConfig) -> dict[str, Any]:
        """Those of the source's run, which made the inputs that it knows and the scores it had."""
        wanted = [name for name in wrapping.KEYWORDS if name not in config.values()]
        env = config.eval_env if config.env is None else config.env
        if not self._run or env is None or is_live(env) or "wrappers" not in wanted:
            return {}
        if code := [name for name in wanted if name in recipe.slots(self._run)]:
            raise ValueError(
                f"The run of init_from had the {code[0]} {self._run['slots'][code[0]]:.200}, and "
                f"code is never saved. Give {code[0]} again, or [] to go on with none."
            )
        return RunConfig(recipe.read(self._run, {}, wanted)).keywords("env", "evaluation")

    def hyperparameters(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """`values`, with the source's architecture in place of the preset's."""
        source, declared, given = self.policy, self._cls.hyperparameters, self._given
        theirs, in_effect, values = source.settings(), fixed_settings(source), dict(values)
        names = [*_OF_THE_ACTOR, "mask_key"]
        if theirs.get("previous_reward"):
            names.append("scale_rewards")
        if transfer.is_same_algorithm(self._cls, source):
            names += [n for n, each in declared.items() if each.fixed and n not in _OF_THE_RUN]
        elif "critic_hidden" in declared and values.get("critic_hidden") is None:
            # The critics start afresh, so they need not be as small as the source.
            values["critic_hidden"] = values.get("hidden", declared["hidden"].default) or None
        for name in declared.keys() & theirs.keys() & {*names}:
            if name not in given:
                values.pop(name, None)
                values.update({name: theirs[name]} if name in in_effect else {})
            elif callable(given[name]) and callable(theirs[name]):
                continue  # code is compared by the weights that it makes
            elif name in _OF_THE_ACTOR and declared[name].check(given[name]) != theirs[name]:
                raise ValueError(
                    f"{name} is {given[name]!r}, but the weights of init_from were made with "
                    f"{theirs[name]!r}. Leave it out."
                )
        for name in _MODULES:
            if name not in given and theirs.get(name) is not None:
                values[name] = copy.deepcopy(theirs[name])
        return with_last_epsilon(values, given)

    def fill(self, policy: BasePolicy, config: RunConfig, num_envs: int | None) -> RunConfig:
        """Give `policy` the weights. Returns the settings, with a warm-up if they had none."""
        transfer.transfer(self.policy, policy, set(self._given))
        carried = policy.input_transforms.present()
        changes_inputs = carried.of_observations or "observations" in carried.preprocessed
        if config.dataset is not None and changes_inputs:
            raise ValueError(
                f"init_from reads its observations through {policy.input_transforms!r}, and a "
                "dataset's go through none. Leave out init_from or the dataset."
            )
        if config.warmup_steps is not None:
            return config
        usual = _usual_warmup(policy, None if config.offline_steps else num_envs)
        return config.replace(warmup_steps=min(usual, (config.steps or 4 * usual) // 4))

    def _load(self, source: Saved) -> BasePolicy | MultiAgentPolicy:
        try:
            found = find(source)
            self._run, saved = found.meta().get("run"), found.meta()["policy"]
            slots = {name: self._given[name] for name in saved["slots"] if name in self._given}
            if saved.get("algorithm") is None and saved.get("class") == self._cls.__name__:
                slots["algorithm"] = self._cls
            return load_policy(found, **slots)
        except Exception as error:
            error.add_note("This is about init_from, which also takes rlkit.load_policy(...).")
            raise


def with_last_epsilon(values: dict[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """A preset's epsilon begins with random play, which a source that was `given` is past.

    A preset file that names the source itself was written for it.
    """
    is_past = given.get("init_from") is not None and "epsilon" not in given
    if is_past and is_schedule_text(text := values.get("epsilon")):
        return values | {"epsilon": parse_schedule(text).points[-1][1]}
    return values


def skip_random_steps(trainer: Trainer) -> None:
    """The first steps of an off-policy run are then the policy's own."""
    if isinstance(online := getattr(trainer.source, "online", trainer.source), Replay):
        online.has_learnt = True


def _usual_warmup(policy: BasePolicy, num_envs: int | None) -> int:
    """Long enough for a critic to learn the source's values. With no envs, in gradient steps."""
    if not policy.has_actor:
        return 0
    has_critic = hasattr(policy, "critic") or hasattr(policy, "critics")
    if num_envs is None:
        return WARMUP_GRADIENT_STEPS * has_critic
    if policy.on_policy or policy.evolves:
        rollout = getattr(policy, "rollout_steps", 0) * num_envs
        return max(WARMUP_ROLLOUTS * rollout, LEAST_WARMUP_STEPS) * has_critic
    per_step = getattr(policy, "train_every", 1) / getattr(policy, "updates", 1)
    starts = getattr(policy, "learning_starts", 0)
    return starts + int(WARMUP_GRADIENT_STEPS * per_step) * has_critic
