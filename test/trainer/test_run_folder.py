import json
import math
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import rlkit
from test.trainer.toys import Adder, PaysAction, ReplayAdder, Ticks, hook, make_trainer

ROOT = Path(__file__).parents[2]


def checkpoints(run_dir):
    return sorted(path.name for path in (run_dir / "checkpoints").iterdir())


def logged(run_dir):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    lines = (run_dir / "progress.jsonl").read_text().splitlines()
    return [json.loads(line, parse_constant=refuse) for line in lines]


def drawn(run_dir, tag):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(run_dir)).Reload()
    return [(event.step, event.value) for event in events.Scalars(tag)]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_no_run_dir_no_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_trainer(evaluation=rlkit.Evaluation(Ticks, every=10)).run(20)
    assert not list(tmp_path.iterdir())


def test_results_reach_json_lines_tensorboard_and_loggers(tmp_path):
    calls = []

    class Listener(rlkit.Logger):
        def start(self, config, run_dir):
            calls.append((config["versions"]["rlkit"], run_dir))

        def write(self, result):
            calls.append(result["env_steps"])

        def close(self):
            calls.append("closed")

    evaluation = rlkit.Evaluation(Ticks, every=20)
    with make_trainer(run_dir=tmp_path, evaluation=evaluation, loggers=Listener()) as trainer:
        results = [trainer.step() for _ in range(3)]
    assert logged(tmp_path) == results
    assert drawn(tmp_path, "losses/loss") == [(10, 1), (20, 2), (30, 3)]
    assert drawn(tmp_path, "evaluation/return_mean") == [(20, 5)]
    assert calls == [(rlkit.__version__, tmp_path), 10, 20, 30, "closed"]
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["algorithm"].endswith(":Adder")
    assert config["evaluation"]["every"] == 20


def test_values_that_json_or_float32_lack_do_not_break_the_logs(tmp_path):
    trainer = make_trainer(run_dir=tmp_path)
    trainer.add_metric("odd", math.nan)
    trainer.add_metric("vast", -1e300)
    trainer.step()
    assert logged(tmp_path)[0]["metrics"] == {"odd": None, "vast": -1e300}
    assert drawn(tmp_path, "metrics/vast") == [(10, -math.inf)]


def test_periodic_and_final_checkpoints_keep_the_last_few(tmp_path):
    written = []
    watch = hook(on_checkpoint=lambda trainer, path: written.append(path.name))
    make_trainer(run_dir=tmp_path, checkpoint_every=25, keep_checkpoints=2, callbacks=watch).run(90)
    assert written == [f"step-00000000{steps}.ckpt" for steps in (30, 50, 80, 90)]
    assert checkpoints(tmp_path) == written[-2:]


@pytest.mark.parametrize("parallel", [False, True])
def test_best_checkpoint_holds_the_weights_that_scored_best(tmp_path, parallel):
    def act(trainer, losses):
        trainer.policy.action = [3, 9, 4, 5, 1][trainer.iteration]

    def build():
        evaluation = rlkit.Evaluation(PaysAction, every=10, parallel=parallel)
        watch = hook(on_update_end=act)
        return {"env": PaysAction, "evaluation": evaluation, "callbacks": watch}

    make_trainer(run_dir=tmp_path, **build()).run(30)
    assert drawn(tmp_path, "evaluation/return_mean") == [(10, 3), (20, 9), (30, 4)]
    if not parallel:
        make_trainer(run_dir=tmp_path, resume=tmp_path, **build()).run(50)
    best = make_trainer(env=PaysAction, resume=tmp_path / "checkpoints/best.ckpt")
    assert (best.env_steps, best.policy.action) == (20, 9)
    assert "evaluating.ckpt" not in checkpoints(tmp_path)


def test_resuming_from_an_earlier_checkpoint_logs_no_iteration_twice_and_loses_nothing(tmp_path):
    make_trainer(run_dir=tmp_path, checkpoint_every=20).run(50)
    with (tmp_path / "progress.jsonl").open("a") as file:
        file.write('{"iteration": 6, "env_st')
    before = contents(tmp_path)
    trainer = make_trainer(run_dir=tmp_path, resume=tmp_path / "checkpoints/step-0000000020.ckpt")
    assert contents(tmp_path) == before
    result = trainer.run(30)
    assert result["since_restore"]["env_steps"] == 10
    assert [line["iteration"] for line in logged(tmp_path)] == [1, 2, 3]
    assert drawn(tmp_path, "iteration") == [(10, 1), (20, 2), (30, 3)]
    assert checkpoints(tmp_path) == ["step-0000000020.ckpt", "step-0000000030.ckpt"]
    assert sorted(path.name for path in (tmp_path / "superseded/1").iterdir()) == [
        "progress.jsonl",
        "step-0000000040.ckpt",
        "step-0000000050.ckpt",
    ]


def test_a_folder_stands_for_its_newest_good_checkpoint(tmp_path):
    make_trainer(run_dir=tmp_path, checkpoint_every=10).run(20)
    os.truncate(tmp_path / "checkpoints/step-0000000020.ckpt", 100)
    with pytest.warns(UserWarning, match=r"cannot be read.*step-0000000020"):
        assert make_trainer(resume=tmp_path).env_steps == 10
    os.truncate(tmp_path / "checkpoints/step-0000000010.ckpt", 100)
    with pytest.raises(rlkit.CheckpointError, match="No checkpoint of the run"):
        make_trainer(resume=tmp_path)


def test_a_second_run_in_the_folder_is_refused_and_changes_nothing(tmp_path):
    first = make_trainer(run_dir=tmp_path)
    with pytest.raises(FileExistsError, match="already holds a run"):
        make_trainer(run_dir=tmp_path)
    first.run(10)
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match="already holds a run"):
        make_trainer(run_dir=tmp_path, resume=first.save())
    assert contents(tmp_path) == before


def test_two_trainers_never_write_to_one_folder(tmp_path):
    def intrude(trainer, result):
        if trainer.iteration == 2:
            with pytest.raises(FileExistsError, match="right now"):
                make_trainer(run_dir=tmp_path, resume=tmp_path).step()

    first = make_trainer(run_dir=tmp_path, checkpoint_every=10, callbacks=hook(on_result=intrude))
    first.run(30)
    make_trainer(run_dir=tmp_path, resume=tmp_path).run(40)
    with pytest.raises(FileExistsError, match="Another trainer has gone on"):
        first.step()
    assert [line["iteration"] for line in logged(tmp_path)] == [1, 2, 3, 4]


def test_a_non_finite_loss_leaves_the_last_checkpoint_good(tmp_path):
    class Diverges(Adder):
        def update(self, buffer):
            self.lr = math.nan if self.gradient_steps == 2 else 1.0
            return {**super().update(buffer), "value_loss": self.weight.item()}

    with pytest.raises(rlkit.NonFiniteError, match="value_loss was nan in iteration 3"):
        make_trainer(Diverges, run_dir=tmp_path, checkpoint_every=10).run(50)
    assert make_trainer(Diverges, resume=tmp_path).policy.weight.item() == 2


def test_without_the_buffer_a_resume_says_so_and_refills_it_with_the_policy():
    trainer = make_trainer(ReplayAdder, iteration_steps=40, checkpoint_buffer=False)
    trainer.step()
    assert len(trainer.save()) < len(trainer.save(buffer=True))
    with pytest.warns(rlkit.InexactResumeWarning, match="no replay buffer"):
        trainer.restore(trainer.save())
    assert trainer.step()["gradient_steps"] == 10
    assert trainer.policy.sizes[5:] == [24, 28, 32, 36, 40]
    assert not trainer.collector.buffer[:].act.any()


@pytest.mark.parametrize(
    ("number", "times", "ending", "saves"),
    [
        (signal.SIGINT, 1, KeyboardInterrupt, True),
        (signal.SIGINT, 2, KeyboardInterrupt, False),
        (signal.SIGTERM, 1, SystemExit, True),
        (signal.SIGTERM, 2, SystemExit, True),  # as `timeout` sends it
    ],
)
def test_a_signal_saves_at_the_boundary_and_a_second_ctrl_c_stops_at_once(
    tmp_path, number, times, ending, saves
):
    def interrupt(trainer, stats):
        for _ in range(times * (trainer.iteration == 1)):
            signal.raise_signal(number)

    outer = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        before = signal.getsignal(number)
        trainer = make_trainer(run_dir=tmp_path, callbacks=hook(on_sample_end=interrupt))
        with pytest.raises(ending):
            trainer.run(100)
        assert signal.getsignal(number) is before
    finally:
        signal.signal(signal.SIGINT, outer)
    assert checkpoints(tmp_path) == (["step-0000000020.ckpt"] if saves else [])


def test_a_run_works_outside_the_main_thread():
    trainer = make_trainer()
    thread = threading.Thread(target=trainer.run, args=(20,))
    thread.start()
    thread.join()
    assert trainer.env_steps == 20


WANDB = """
import sys, rlkit, wandb
from test.trainer.toys import make_trainer

with make_trainer(run_dir=sys.argv[1], loggers=rlkit.WandbLogger(mode="offline")) as trainer:
    trainer.run(30)
    print(wandb.run.summary["env_steps"], wandb.run.summary["losses/loss"])
    print(wandb.run.config["versions"]["rlkit"])
print(wandb.run)

shared = rlkit.WandbLogger(mode="offline")
loggers, ids = [rlkit.WandbLogger(mode="offline") for _ in range(2)], set()
trainers = [make_trainer(loggers=logger) for logger in loggers]
for steps in (10, 20, 30):  # in turns, and neither is closed
    trainers[steps == 20].run(steps)
print(*(logger.run.summary["env_steps"] for logger in loggers))
for _ in range(2):
    make_trainer(loggers=shared).run(10)
    ids |= {logger.run.id for logger in (*loggers, shared)}
print(len(ids))

from unittest import mock
from rlkit.cli import main

real, sent = wandb.Run.log_artifact, []
def noting(run, *arguments):
    artifact = real(run, *arguments)
    sent.append(f"{run.name}:{artifact.name.split('-')[0]}:{min(artifact.manifest.entries)}")
words = "train dqn CartPole-v1 --steps 20 --iteration-steps 10 --num-envs 1 --no-capture".split()
words += "--checkpoint-every 10 --keep-checkpoints 1 --eval-every 20 --eval-episodes 1".split()
with mock.patch.object(wandb.Run, "log_artifact", noting):
    for name, more in (("quiet", []), ("loud", ["--wandb-checkpoints"])):
        more += ["--wandb", "mine", "--wandb-name", name, "--run-dir", f"{sys.argv[1]}/{name}"]
        assert main([*words, *more]) == 0
print("sent", *sent)
print("with no folder", main([*words[:5], "--wandb", "mine", "--wandb-checkpoints"]))
"""


def test_each_trainer_has_its_own_run_at_weights_and_biases(tmp_path):
    import importlib.util

    if importlib.util.find_spec("wandb") is None:
        pytest.skip("wandb is not installed")
    isolated = str(ROOT / "scripts/loopback-only")
    if sys.platform != "linux" or subprocess.run([isolated, "true"]).returncode:
        pytest.skip("wandb runs only without a network, and no network namespace can be made here")
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_DIR": tmp_path}
    offline["WANDB_DATA_DIR"] = tmp_path / "staged"
    done = subprocess.run(
        [isolated, sys.executable, "-c", WANDB, str(tmp_path), "--api-key", "k3yOfOurs77"],
        cwd=ROOT,
        env={**os.environ, **offline},
        capture_output=True,
        text=True,
        timeout=300,
    )
    printed = done.stdout.split()[:7]
    assert printed == ["30", "3", rlkit.__version__, "None", "30", "20", "4"], done.stderr
    steps = [f"loud:checkpoint:step-{step:010d}.ckpt" for step in (10, 20)]
    assert f"sent {steps[0]} loud:best:best.ckpt {steps[1]}" in done.stdout.splitlines()
    assert "with no folder 1" in done.stdout and "only from a run_dir" in done.stderr
    assert len(list(tmp_path.glob("wandb/offline-run-*/*.wandb"))) == 5
    assert [path for path, data in contents(tmp_path).items() if b"k3yOfOurs77" in data] == []


def test_a_logger_gets_each_checkpoint_while_it_exists(tmp_path):
    class Files(rlkit.Logger):
        def write(self, result):
            pass

        def write_checkpoint(self, path):
            seen.append((path.name, path.exists()))

    seen = []
    make_trainer(run_dir=tmp_path, checkpoint_every=10, keep_checkpoints=1, loggers=Files()).run(20)
    assert seen == [("step-0000000010.ckpt", True), ("step-0000000020.ckpt", True)]


def test_a_hook_can_roll_a_run_back(tmp_path):
    seen = []

    def roll_back(trainer, result):
        seen.append(result["iteration"])
        if len(seen) == 6:
            trainer.restore(saved)
        assert len(seen) < 20, "the run lost its limit"

    trainer = make_trainer(
        run_dir=tmp_path,
        checkpoint_every=10,
        keep_checkpoints=2,
        callbacks=hook(on_result=roll_back),
    )
    trainer.run(10)
    saved = trainer.save()
    trainer.run(70)
    assert seen == [1, 2, 3, 4, 5, 6, 2, 3, 4, 5, 6, 7]
    assert [line["iteration"] for line in logged(tmp_path)] == [1, 2, 3, 4, 5, 6, 7]
    aside = tmp_path / "superseded" / "1"
    assert [line["iteration"] for line in logged(aside)] == [2, 3, 4, 5, 6]
    assert sorted(path.name for path in aside.glob("*.ckpt")) == [
        "step-0000000040.ckpt",
        "step-0000000050.ckpt",
    ]


def test_restoring_before_the_iteration_has_its_record_is_refused():
    trainer = make_trainer(
        evaluation=rlkit.Evaluation(Ticks, every=10),
        callbacks=hook(on_evaluation=lambda trainer, stats: trainer.restore(trainer.save())),
    )
    with pytest.raises(RuntimeError, match=r"cannot be restored.*on_result"):
        trainer.step()


def test_a_tilde_is_the_home_folder_and_an_empty_name_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    trainer = make_trainer(run_dir="~/run")
    trainer.run(10)
    trainer.save("~/file")
    trainer.restore("~/run")
    assert sorted(os.listdir(tmp_path / "home")) == ["file", "run"]
    with pytest.raises(ValueError, match="run_dir is empty"):
        make_trainer(run_dir="")
    assert os.listdir(tmp_path) == ["home"]


def test_the_advice_about_a_taken_folder_can_be_followed(tmp_path):
    folder = tmp_path / "my run"
    trainer = make_trainer(run_dir=folder)
    with pytest.raises(FileExistsError, match="no checkpoint to go on from"):
        make_trainer(run_dir=folder)
    trainer.run(10)
    with pytest.raises(FileExistsError, match=r"rlkit resume '.*my run'"):
        make_trainer(run_dir=folder)


def test_a_rollback_goes_by_env_steps_in_a_run_that_counts_agent_steps(tmp_path):
    def second_agent(trainer, stats):
        trainer.totals.agent_steps += stats.n_collected_steps

    def roll_back(trainer, result):
        if result["iteration"] == 4 and saved:
            trainer.restore(saved.pop())

    watch = hook(on_sample_end=second_agent, on_result=roll_back)
    trainer, saved = make_trainer(run_dir=tmp_path, count_steps_by="agent", callbacks=watch), []
    trainer.run(iterations=2)
    saved.append(trainer.save())
    trainer.run(iterations=3)
    trainer.run(iterations=5)
    assert (tmp_path / "superseded/1/step-0000000030.ckpt").exists()
    assert drawn(tmp_path, "iteration") == [(10 * n, n) for n in range(1, 6)]


def test_a_folder_of_a_newer_version_is_never_written_to(tmp_path):
    make_trainer(run_dir=tmp_path).run(10)
    config, file = tmp_path / "config.json", tmp_path / "checkpoints/step-0000000010.ckpt"
    assert json.loads(config.read_text())["version"] == 1
    config.write_text('{"version": 2}')
    for saved in (tmp_path, file):
        with pytest.raises(ValueError, match="has version 2, and this rlkit reads 1"):
            make_trainer(run_dir=tmp_path, resume=saved)
    with pytest.raises(ValueError, match=r"no run to report on.*has version 2"):
        rlkit.report(tmp_path)
    config.write_text("")
    assert make_trainer(run_dir=tmp_path, resume=tmp_path).run(20)["iteration"] == 2
