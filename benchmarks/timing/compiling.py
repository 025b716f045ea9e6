"""`python -m timing.compiling FILE ROUNDS`: updates through `rlkit.compile`, and their rivals.

The rows `ppo` and `sac` time the updates of the scripts in `examples/`: compiled, eager, and as a
`CapturedStep` with rlkit's own Adam. The row `no-rule` times PPO's update with and without one
operation that has no rule. All run on one thread.
"""

import itertools
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from files import ROOT
from rlkit.capture import CapturedStep
from rlkit.nn import Adam
from timing import results
from timing.ratios import ratio

sys.path.append(str(ROOT))
from examples import compiled_ppo, compiled_sac

_WARM_UP = 20  # updates, to be past tracing and the first checks against eager PyTorch
_STRETCH_SECONDS = 0.25
_BATCH_SIZE = 128

Way = tuple[Callable[[], object], Callable[[], str]]
"""What makes one update, and what reports how it ran."""


class _WithNoRule(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x + 0.1 * torch.special.i0e(x[:, :1].detach())


def _arrays(batch: dict[str, Tensor]) -> dict[str, Any]:
    return {name: tensor.numpy() for name, tensor in batch.items()}


def _ppo(way: str) -> Way:
    agent, args = compiled_ppo.Agent(4, 2), compiled_ppo.Args(lr=1e-5)
    obs, action = torch.randn(_BATCH_SIZE, 4), torch.randint(2, (_BATCH_SIZE,))
    batch = {"obs": obs, "action": action, "old_log_prob": torch.full((_BATCH_SIZE,), -0.7)}
    batch |= {"advantage": torch.randn(_BATCH_SIZE), "returns": torch.randn(_BATCH_SIZE)}
    if way == "rlkit-adam":
        agent.optimizer, agent.lr = Adam(agent, "actor", "critic", eps=1e-5), args.lr

        def learn(inputs: dict[str, Tensor]) -> dict[str, Tensor]:
            loss, kl = compiled_ppo.ppo_loss(agent, args, **inputs)
            agent.optimizer.minimize(loss, agent.lr, args.max_grad_norm)
            return {"loss": loss, "kl": kl}

        step = CapturedStep(learn, agent)
        return partial(step, _arrays(batch)), step.report
    if way == "with":
        agent.actor.insert(2, _WithNoRule())
    optimizer = torch.optim.Adam(agent.parameters(), args.lr, eps=1e-5)
    update = compiled_ppo.make_update(agent, optimizer, args)
    return partial(update.__wrapped__ if way == "eager" else update, *batch.values()), update.report


def _sac_with_rlkit_adam(agent: compiled_sac.SAC) -> CapturedStep:
    owner, args = nn.Module(), agent.args
    owner.actor, owner.critics, owner.log_alpha = agent.actor, agent.critics, nn.Parameter()
    owner.log_alpha.data = torch.zeros(1)
    adams = {name: Adam(owner, name) for name in ("actor", "critics", "log_alpha")}

    def learn(batch: dict[str, Tensor]) -> dict[str, Tensor]:
        obs, next_obs, alpha = batch["obs"], batch["next_obs"], owner.log_alpha.detach().exp()[0]
        with torch.no_grad():
            next_action, log_prob = owner.actor(next_obs)
            next_value = torch.min(*agent.targets(next_obs, next_action)) - alpha * log_prob
            target = batch["reward"] + args.gamma * (1 - batch["terminated"]) * next_value
        loss = sum(F.mse_loss(value, target) for value in owner.critics(obs, batch["action"]))
        adams["critics"].minimize(loss, args.lr)
        action, log_prob = owner.actor(obs)
        actor_loss = (alpha * log_prob - torch.min(*owner.critics(obs, action))).mean()
        adams["actor"].minimize(actor_loss, args.lr)
        excess = (log_prob.detach() + agent.target_entropy).mean()
        adams["log_alpha"].minimize(-owner.log_alpha[0] * excess, args.lr)
        for new, old in zip(owner.critics.parameters(), agent.targets.parameters(), strict=True):
            old.data.copy_(args.tau * new.data + (1 - args.tau) * old.data)
        return {"critic_loss": loss, "alpha": alpha}

    return CapturedStep(learn, owner)


def _sac(way: str) -> Way:
    agent = compiled_sac.SAC(3, 1, compiled_sac.Args(lr=1e-5, actor_every=1))
    batch = {"obs": torch.randn(_BATCH_SIZE, 3), "action": torch.rand(_BATCH_SIZE, 1)}
    batch |= {"reward": torch.randn(_BATCH_SIZE), "next_obs": torch.randn(_BATCH_SIZE, 3)}
    batch["terminated"] = torch.zeros(_BATCH_SIZE)
    if way == "rlkit-adam":
        step = _sac_with_rlkit_adam(agent)
        return partial(step, _arrays(batch)), step.report
    eager = partial(compiled_sac.SAC.update.__wrapped__, agent)
    update, steps = eager if way == "eager" else agent.update, itertools.count()
    return lambda: update(next(steps), *batch.values()), agent.update.report


ROWS: dict[str, tuple[Callable[[str], Way], tuple[str, ...]]] = {
    "ppo": (_ppo, ("compiled", "eager", "rlkit-adam")),
    "sac": (_sac, ("compiled", "eager", "rlkit-adam")),
    "no-rule": (_ppo, ("with", "without")),
}


def _stretch(update: Callable[[], object]) -> dict[str, float]:
    start, done = time.process_time(), 0
    while (seconds := time.process_time() - start) < _STRETCH_SECONDS:
        for _ in range(20):
            update()
        done += 20
    return {"work": done, "seconds": seconds}


def measure(row: str, rounds: int) -> results.Figures:
    make, names = ROWS[row]
    figures: results.Figures = {}
    updates = {}
    for name in names:
        torch.manual_seed(0)
        updates[name], report = make(name)
        for _ in range(_WARM_UP):
            updates[name]()
        how = "eager" if name == "eager" else report()
        figures[name] = {"rounds": [], "report": how, "batch_size": _BATCH_SIZE}
    for _ in range(rounds):
        for name, update in updates.items():
            figures[name]["rounds"].append(_stretch(update))
    return figures


def main(path: Path, rounds: int) -> None:
    torch.set_num_threads(1)
    for row, (_, (first, *rivals)) in ROWS.items():
        results.merge(path, row, measure(row, rounds))
        figures = results.entrants_here(path, row)
        for rival in rivals:
            print(f"{row}: speed of {first} over {rival}: {ratio(figures, first, rival)}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
