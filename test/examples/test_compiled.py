"""The scripts that are written with `torch.optim` match eager PyTorch, and run natively."""

import pytest
import torch

from examples import compiled_ppo, compiled_sac

pytestmark = pytest.mark.filterwarnings("error")


def ppo(compiled):
    torch.manual_seed(0)
    agent, args = compiled_ppo.Agent(4, 2), compiled_ppo.Args()
    optimizer = torch.optim.Adam(agent.parameters(), args.lr, eps=1e-5)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, 100)
    update, logs = compiled_ppo.make_update(agent, optimizer, args), []
    for _ in range(100):
        obs, action = torch.randn(128, 4), torch.randint(2, (128,))
        batch = obs, action, torch.full((128,), -0.7), obs[:, 0] * (action - 0.5), obs.sum(1)
        logs.append((update if compiled else update.__wrapped__)(*batch))
        scheduler.step()
    gradients = [weight.grad for weight in agent.parameters()]
    return update, (logs, agent.state_dict(), optimizer.state_dict()["state"], gradients)


def sac(compiled):
    torch.manual_seed(0)
    agent, logs = compiled_sac.SAC(3, 1, compiled_sac.Args()), []
    for step in range(100):
        obs, action = torch.randn(128, 3), torch.rand(128, 1)
        batch = obs, action, -obs[:, 0].square(), obs + action, torch.zeros(128)
        eager = compiled_sac.SAC.update.__wrapped__
        logs.append(agent.update(step, *batch) if compiled else eager(agent, step, *batch))
    weights = [part.state_dict() for part in (agent.actor, agent.critics, agent.targets)]
    optimizers = agent.actor_optimizer, agent.critic_optimizer, agent.alpha_optimizer
    states = [optimizer.state_dict()["state"] for optimizer in optimizers]
    return agent.update, (logs, weights, agent.log_alpha, states)


@pytest.mark.parametrize("train", [ppo, sac])
def test_compiled_update_matches_eager_over_100_updates(train):
    update, got = train(compiled=True)
    assert update.report().startswith("native")
    torch.testing.assert_close(got, train(compiled=False)[1], rtol=1e-3, atol=2e-5)


def test_scripts_run_natively():
    update = compiled_ppo.main(compiled_ppo.Args(total_steps=512))
    assert update.report().startswith("native")
    update = compiled_sac.main(compiled_sac.Args(total_steps=12, learning_starts=8))
    assert update.report().startswith("native")
