"""`python -m timing.runners.rejax_tuned ENV SEED`: rejax with its own settings, until it solves."""

import math
import sys
from typing import Any

import jax
import rejax
from rejax.evaluate import evaluate_single

from timing.runners.rejax import first_state, repeated
from timing.tasks import EPISODES, TASKS

# The figures of configs/gymnax/ in rejax's repository, where they are not its defaults.
_PPO = {
    "agent_kwargs": {"activation": "tanh"},
    "num_envs": 5,
    "num_steps": 100,
    "num_epochs": 5,
    "num_minibatches": 5,
    "learning_rate": 7.5e-4,
    "max_grad_norm": 0.5,
}
_TUNED: dict[str, dict[str, Any]] = {
    "CartPole-v1": _PPO,
    "Acrobot-v1": {**_PPO, "normalize_observations": True},
    "Pendulum-v1": {
        "agent_kwargs": {"activation": "swish"},
        "buffer_size": 10_000,
        "fill_buffer": 256,
        "learning_rate": 0.01,
        "polyak": 0.98,
        "normalize_observations": True,
    },
}


def _score(algorithm: Any, state: Any, seed: int) -> jax.Array:
    """The mean return of deterministic episodes. rejax's own evaluation samples its actions."""

    def act(obs: jax.Array, rng: jax.Array) -> jax.Array:
        if algorithm.normalize_observations:
            obs = algorithm.normalize_obs(state.obs_rms_state, obs)
        actor = algorithm.actor
        choice = actor.apply(state.actor_ts.params, obs[None], method="_action_dist")
        if algorithm.discrete:
            return choice.mode()[0]
        return actor.action_loc + actor.action_scale * jax.numpy.tanh(choice.mean())[0, 0]

    def episode(rng: jax.Array) -> jax.Array:
        env, params = algorithm.env, algorithm.env_params
        return evaluate_single(act, env, params, rng, params.max_steps_in_episode)[1]

    rngs = jax.random.split(jax.random.PRNGKey(1000 * (seed + 1)), EPISODES)
    return jax.vmap(episode)(rngs).mean()


def main(env: str, seed: int) -> None:
    task = TASKS[env]
    algorithm = rejax.get_algo(task.algorithm).create(env=env, **_TUNED[env])
    rollout = algorithm.num_envs * getattr(algorithm, "num_steps", 1)
    train = repeated(algorithm.train_iteration, math.ceil(task.every / rollout))

    def train_and_score(state: Any) -> tuple[Any, jax.Array]:
        state = train(state)
        return state, _score(algorithm, state, seed)

    advance = jax.jit(train_and_score, donate_argnums=0)
    state, score = first_state(algorithm, seed), -math.inf
    while score < task.threshold and state.global_step < task.steps:
        state, score = advance(state)
    print(f"Trained for {int(state.global_step):,} env steps: return {float(score):.2f}")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
