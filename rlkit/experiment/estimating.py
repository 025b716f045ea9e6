"""The evaluation of an offline run whose `score` is an estimate from its dataset."""

from rlkit.experiment.config import RunConfig
from rlkit.offline import DatasetSource, Estimation
from rlkit.offline.estimating.evaluation import SCORES

KEYWORDS = (
    *("eval_every", "eval_every_iterations"),
    *("eval_deterministic", "eval_hyperparameters", "eval_horizon"),
)
"""The settings of evaluation that an estimate follows."""


def is_asked_for(config: RunConfig) -> bool:
    """A run with no dataset may have a metric of that name."""
    return config.dataset is not None and config.score in SCORES


def make_estimation(config: RunConfig, source: object, time_limit: int | None) -> Estimation:
    """`time_limit` is the env's. Raises `ValueError` unless the run is one agent's, and offline."""
    if type(source) is not DatasetSource or not config.is_offline:
        raise ValueError(
            f"score={config.score!r} is for one agent that learns from a dataset alone. To go by "
            "played episodes, pass score='return'."
        )
    given = config.keywords("evaluation")
    keywords = {n.removeprefix("eval_"): given[n] for n in KEYWORDS if given.get(n) is not None}
    limits = keywords.get("horizon", config.horizon), time_limit
    keywords["horizon"] = min((each for each in limits if each is not None), default=None)
    seed = config.seed_for("evaluation")
    return Estimation(source.dataset, clip_rewards=config.clip_rewards, seed=seed, **keywords)
