"""rejax, which compiles gymnax's env together with the algorithm. One call trains a whole chunk."""

from collections.abc import Callable
from typing import Any

import jax
import rejax
from rejax.buffers import ReplayBuffer

from timing import workloads as w
from timing.runners import Job

PACKAGES = ("rejax", "gymnax", "jax", "flax", "optax")


class _WithReplacement(ReplayBuffer):
    """Samples as the other libraries do. rejax's own way draws a number for every slot."""

    def sample(self, num: int, rng: jax.Array) -> Any:
        slots = jax.random.randint(rng, (num,), 0, self.num_entries)
        return jax.tree.map(lambda column: column[slots], self.data)


def first_state(algorithm: Any, seed: int) -> Any:
    def start(rng: jax.Array) -> Any:
        state = algorithm.init_state(rng)
        if isinstance(algorithm, rejax.PPO):
            return state
        return state.replace(replay_buffer=_WithReplacement(**vars(state.replay_buffer)))

    # Plain numbers would come back as arrays, and the second call would be compiled again.
    state = jax.jit(start)(jax.random.PRNGKey(seed))
    return jax.tree.map(lambda leaf: leaf.astype(leaf.dtype), state)


def repeated(iteration: Callable[[Any], Any], times: int) -> Callable[[Any], Any]:
    return lambda state: jax.lax.fori_loop(0, times, lambda _, state: iteration(state), state)


def _algorithm(workload: w.Workload) -> Any:
    settings = {
        "env": workload.env,
        "num_envs": workload.num_envs,
        "learning_rate": w.LR,
        "gamma": w.GAMMA,
        "agent_kwargs": {"activation": "tanh" if workload.kind == "ppo" else "relu"},
    }
    if workload.kind == "ppo":
        return rejax.PPO.create(
            num_steps=workload.steps,
            num_epochs=workload.epochs,
            num_minibatches=workload.chunk // workload.batch_size,
            gae_lambda=w.GAE_LAMBDA,
            clip_eps=w.CLIP,
            ent_coef=w.ENTROPY_WEIGHT,
            vf_coef=w.VALUE_WEIGHT,
            max_grad_norm=w.MAX_GRAD_NORM,
            **settings,
        )
    settings.update(
        buffer_size=w.BUFFER_SIZE, fill_buffer=w.LEARNING_STARTS, batch_size=workload.batch_size
    )
    if workload.kind == "sac":
        return rejax.SAC.create(polyak=1 - w.TAU, **settings)
    return rejax.DQN.create(
        eps_start=w.EPSILON,
        eps_end=w.EPSILON,
        ddqn=False,
        polyak=0.0,
        target_update_freq=w.TARGET_EVERY * workload.train_every,
        max_grad_norm=10.0,
        **settings,
    )


def build(workload: w.Workload, variant: str) -> Job:
    algorithm = _algorithm(workload)

    def collect(state: Any) -> Any:
        state, rows = algorithm.collect_transitions(state, w.EPSILON)
        return state.replace(replay_buffer=state.replay_buffer.extend(rows))

    def iteration(state: Any) -> Any:
        # rejax updates after every step, so the steps between DQN's updates are taken here.
        if workload.train_every > 1:
            state = repeated(collect, workload.train_every - 1)(state)
        return algorithm.train_iteration(state)

    times = 1 if workload.kind == "ppo" else workload.steps // workload.train_every
    train, state = jax.jit(repeated(iteration, times), donate_argnums=0), first_state(algorithm, 0)
    trained = [name for name in vars(state) if name.endswith("_ts")]

    def advance() -> None:
        nonlocal state
        state = jax.block_until_ready(train(state))

    weights = jax.tree.leaves([getattr(state, name).params for name in trained])
    return Job(
        advance,
        work=lambda: int(state.global_step),
        updates=lambda: min(int(getattr(state, name).step) for name in trained),
        parameters=sum(each.size for each in weights),
    )
