"""A load that fails changes nothing, and a save gives nothing away."""

import datetime
import decimal
import errno
import stat
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import rlkit
from rlkit import checkpoint
from rlkit.atomic import replace_file
from rlkit.errors import CheckpointError
from rlkit.policy import PPO

KEY = "Zx81-very-private"


class Filled:
    def __init__(self, value):
        self.values = np.full(3, value)

    def _save_state(self):
        return {"values": self.values}

    def _load_state(self, tree):
        self.values[:] = tree["values"]
        if self.values[0] < 0:
            raise ValueError("negative")


class Learner(nn.Module):
    def __init__(self, seed, last):
        super().__init__()
        self.net, self.steps, self.history = nn.Linear(2, 1), seed, [seed]
        self.optimizer = torch.optim.Adam(self.parameters(), lr=0.1 * seed)
        self.net(torch.ones(2)).sum().backward()
        self.optimizer.step()
        self.rng, self.noise = np.random.default_rng(seed), torch.Generator().manual_seed(seed)
        self.first, self.last = Filled(seed), Filled(last)


def test_a_load_that_a_hook_refuses_is_undone():
    receiver = {"learner": Learner(1, last=1), "note": "mine"}
    before = checkpoint.save(receiver)
    with pytest.raises(CheckpointError, match=r"learner\.last refused.*Nothing was changed"):
        checkpoint.read(checkpoint.save({"learner": Learner(2, last=-1)})).restore(receiver)
    assert checkpoint.save(receiver) == before


@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_a_run_whose_restore_fails_goes_on_as_if_it_had_not_been_tried(algorithm):
    small = {"rollout_steps": 16} if algorithm == "ppo" else {"learning_starts": 8}
    small |= {} if algorithm == "ppo" else {"iteration_steps": 16, "train_every": 4, "updates": 1}
    small |= {"num_envs": 1, "seed": 0, "schedule_steps": 999, "capture": False, "progress": False}
    tried, untouched = (rlkit.train(algorithm, "CartPole-v1", 16, **small) for _ in range(2))
    tried.last = Filled(-1)
    saved = tried.save()
    tried.last = Filled(1)
    tried.run(48)
    with pytest.raises(CheckpointError, match="Nothing was changed"):
        tried.restore(saved)
    assert tried.env_steps == 48
    for trainer in (tried, untouched):
        trainer.run(96)
    assert all(map(torch.equal, tried.policy.parameters(), untouched.policy.parameters()))


def test_secrets_are_left_out_and_the_receiver_keeps_its_own():
    def client(key):
        url = f"postgres://ann:{key}@db/orders"
        return SimpleNamespace(api_key=key, headers={"Authorization": key}, urls=[url], name="a")

    saved = checkpoint.save(client(KEY), meta={"password": KEY})
    assert KEY.encode() not in saved
    receiver = client("another-one")
    checkpoint.read(saved).restore(receiver)
    assert receiver == client("another-one")
    built = checkpoint.read(saved).build(api_key="given")
    assert (built.api_key, built.urls) == ("given", ["postgres://ann:<hidden>@db/orders"])


def test_a_column_of_text_is_kept_unless_it_holds_credentials():
    def column(*items):
        return np.array(items, object)

    said = column("take the token: gold", "a pass=left")
    saved = checkpoint.save(
        {"said": said, "api_key": column(KEY), "link": column(f"https://a:{KEY}@host/x")}
    )
    assert KEY.encode() not in saved
    assert KEY.encode() not in checkpoint.save({"error": column(f"refused api_key={KEY}")})
    assert checkpoint.read(saved).build()["said"].tolist() == said.tolist()


def test_observations_and_the_words_of_a_game_are_stored_as_they_are(tmp_path):
    obs = {"token": "w_1024", "page": "see https://shop.example/?key=blue"}
    info = {"secret": "crane", "pass": "long"}
    buffer = rlkit.data.ReplayBuffer(4)
    step = {"act": 0, "rew": 1.0, "terminated": False, "truncated": False}
    buffer.add(rlkit.data.Batch(obs=obs, obs_next=obs, info=info, **step))
    buffer.save(tmp_path / "buffer")
    row = rlkit.data.ReplayBuffer.load(tmp_path / "buffer")[0]
    for part, written in ((row.obs, obs), (row.obs_next, obs), (row.info, info)):
        assert dict(part.items()) == written


def test_a_secret_argument_of_a_policy_is_a_slot(tmp_path):
    class Asking(PPO):
        def __init__(self, api_key, **keywords):
            super().__init__(**keywords)
            self.api_key = api_key

    small = {"num_envs": 1, "rollout_steps": 8, "capture": False, "progress": False}
    rlkit.train(Asking, "CartPole-v1", 8, api_key=KEY, run_dir=tmp_path, **small).close()
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert files and not any(KEY.encode() in path.read_bytes() for path in files)
    with pytest.raises(CheckpointError, match=r"Pass api_key=\.\.\. again"):
        rlkit.load_policy(tmp_path, algorithm=Asking)
    assert rlkit.load_policy(tmp_path, algorithm=Asking, api_key="new").api_key == "new"


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_replaced_file_keeps_its_mode_from_the_first_byte(tmp_path, mode):
    path, seen = tmp_path / "run.ckpt", []
    path.touch()
    path.chmod(mode)
    replace_file(path, lambda _: seen.extend(each.stat().st_mode for each in tmp_path.iterdir()))
    checkpoint.save([1], path)
    assert [stat.S_IMODE(each) for each in (*seen, path.stat().st_mode)] == [mode] * 3


def test_a_full_disk_is_reported_with_the_path(tmp_path):
    def fill(file):
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(OSError, match=r"No space left.*config\.json"):
        replace_file(tmp_path / "config.json", fill)


def test_dates_and_decimals_load_as_they_were():
    zone = datetime.timezone(datetime.timedelta(hours=2))
    values = [
        *(datetime.date(2024, 2, 29), datetime.datetime(2024, 1, 2, 3, 4, 5, 6, zone)),
        *(datetime.time(7, 8), datetime.timedelta(-1, 2, 3), decimal.Decimal("1.10")),
    ]
    loaded = checkpoint.read(checkpoint.save(np.array(values, object))).build()
    assert list(map(repr, loaded)) == list(map(repr, values))
