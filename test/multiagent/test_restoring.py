"""A set of policies goes back to a checkpoint, whatever has become of its members since."""

import pytest
import torch

import rlkit
from rlkit.multiagent import SelfPlay
from rlkit.trainer.scheduler import Scheduler
from test.multiagent.envs import Turns, number
from test.multiagent.support import all_weights, same, small_run

PPO = {"hidden": (4,), "rollout_steps": 5, "epochs": 1}
DQN = ("dqn", {"hidden": (4,), "learning_starts": 2, "train_every": 4, "batch_size": 2})


def own_seats(agent, episode):
    return agent


def seated(**ids):
    return lambda agent, episode: ids[agent]


def league(**keywords):
    torch.manual_seed(0)
    policies = {"a": None, "b": DQN, "bot": lambda obs: 1}
    policies["coded"] = ("ppo", {"encoder": torch.nn.Linear(1, 3)})
    mapping = {"a": "a", "b": "b"}
    return small_run(Turns, 14, policies=policies, policy_mapping=mapping, **keywords)


def add(trainer):
    trainer.policy.add("rival", "ppo", **PPO)


def add_and_seat(trainer):
    trainer.policy.add("rival", DQN)
    trainer.schedule("rival/lr", rlkit.Linear(1e-3, 1e-4, until=1000))
    trainer.policy.policy_mapping = seated(a="a", b="rival")


def remove(trainer):
    trainer.policy.policy_mapping = {"a": "a", "b": "a"}
    for policy_id in ("b", "bot", "coded"):
        trainer.policy.remove(policy_id)


def replace(trainer):
    trainer.policy.remove("bot")
    trainer.policy.add("bot", lambda obs: 0)
    trainer.policy.remove("coded")
    trainer.policy.add("coded", "ppo", encoder=torch.nn.Linear(1, 5), **PPO)


def freeze(trainer):
    trainer.policy.policies_to_train = ["b"]


def state_of(trainer):
    policy, result = trainer.policy, trainer.result
    numbers = [result[key] for key in ("losses", "metrics", "schedules", "gradient_steps")]
    return policy.ids, policy.policies_to_train, numbers


@pytest.mark.parametrize(
    ("change", "options"),
    [
        *((change, {}) for change in (add, add_and_seat, remove, replace, freeze)),
        (replace, {"max_policies_in_memory": 2}),
        (add_and_seat, {"num_workers": 1}),
    ],
)
def test_a_restore_undoes_any_change_of_members(change, options):
    options = {"schedule_steps": 100, "lr": "linear:1e-2,0", **options}
    unbroken, trainer = league(**options), league(**options)
    saved = trainer.save()
    for steps in (14, 28):  # at once, and after training on
        change(trainer)
        trainer.run(steps)
        trainer.restore(saved)
    unbroken.run(42)
    trainer.run(42)
    assert state_of(trainer) == state_of(unbroken)
    assert same(all_weights(trainer), all_weights(unbroken))
    assert trainer.policy["bot"].act(number(0))[0] == 1
    unbroken.close()
    trainer.close()


@pytest.mark.parametrize("change", [add_and_seat, remove, replace])
def test_a_restore_that_fails_changes_nothing(change, monkeypatch):
    unbroken, trainer = (league(schedule_steps=100, lr=1e-2) for _ in range(2))
    saved = trainer.save()
    for each in (unbroken, trainer):
        torch.manual_seed(0)
        change(each)
        each.run(28)
    members = {policy_id: trainer.policy[policy_id] for policy_id in trainer.policy}

    def refuse_once(self, tree):
        monkeypatch.undo()
        raise ValueError("no")

    monkeypatch.setattr(Scheduler, "_load_state", refuse_once)
    with pytest.raises(rlkit.CheckpointError, match="Nothing was changed"):
        trainer.restore(saved)
    assert all(trainer.policy[policy_id] is member for policy_id, member in members.items())
    unbroken.run(56)
    trainer.run(56)
    assert state_of(trainer) == state_of(unbroken)
    assert same(all_weights(trainer), all_weights(unbroken))


def test_a_removed_policy_that_the_user_has_changed_is_left_alone():
    trainer = league()
    saved, taken = trainer.save(), trainer.policy["coded"]
    remove(trainer)
    taken.lr = 0.5
    trainer.restore(saved)
    assert taken.lr == 0.5 != trainer.policy["coded"].lr


def test_snapshots_that_have_left_the_pool_come_back():
    keywords = {"policy_mapping": SelfPlay(every=14, pool_size=1), "lr": 1e-2}
    trainer = small_run(Turns, 14, encoder=torch.nn.Linear(1, 3), **keywords)
    saved = trainer.save()
    trainer.run(56)
    ids, expected = trainer.policy.ids, all_weights(trainer)
    trainer.restore(saved)
    assert trainer.policy.ids == ("shared", "shared_v1")
    trainer.run(56)
    assert trainer.policy.ids == ids and same(all_weights(trainer), expected)


def late_swap(agent, episode):
    return agent if episode.id < 1000 else "b"


@pytest.mark.parametrize("slot", ["policy_mapping", "eval_policy_mapping"])
@pytest.mark.parametrize("later", [seated(a="b", b="a"), late_swap, {"a": "b", "b": "b"}])
def test_a_restore_brings_back_the_mapping_function_of_that_time(slot, later):
    trainer = small_run(Turns, policies=["a", "b"], **{slot: own_seats})
    saved = trainer.save()
    for each in (trainer, rlkit.load(saved, env=Turns, **{slot: own_seats})):
        setattr(each.policy, slot, later)
        each.save()
        each.restore(saved)
        assert getattr(each.policy, slot) is own_seats


def test_another_trainer_needs_a_function_that_seats_alike():
    saved = small_run(Turns, 14, policies=["a", "b"], policy_mapping=seated(a="a", b="b")).save()
    other = small_run(Turns, policies=["a", "b"], policy_mapping=seated(a="b", b="a"))
    before = all_weights(other)
    with pytest.raises(rlkit.CheckpointError, match="seats the agents differently"):
        other.restore(saved)
    assert other.env_steps == 0 and same(all_weights(other), before)
    other.policy.policy_mapping = own_seats
    other.restore(saved)
    assert other.env_steps == 14


@pytest.mark.parametrize(
    "keywords",
    [
        {"policy_mapping": {"a": "a", "b": "b"}},
        {"policy_mapping": {"a": "a", "b": "a"}, "eval_policy_mapping": {"a": "a", "b": "b"}},
        {"policy_mapping": {"a": "a", "b": "a"}, "eval_policy_mapping": own_seats},
    ],
)
def test_a_subset_that_cannot_fill_the_seats_has_no_mapping(keywords):
    saved = small_run(Turns, policies=["a", "b"], **keywords).save()
    subset = rlkit.load_policy(saved, ids=["a"])
    assert subset.policy_mapping is subset.eval_policy_mapping is None
    with pytest.raises(ValueError, match="no mapping"):
        rlkit.evaluate(saved, 1, env=Turns, ids=["a"])


def test_a_subset_that_fills_the_seats_keeps_them():
    saved = small_run(Turns, policies=["a", "b"], policy_mapping={"a": "a", "b": "a"}).save()
    assert rlkit.load_policy(saved, ids=["a"]).policy_mapping == {"a": "a", "b": "a"}
