"""A run deletes and overwrites only what it wrote, and says which file it could not write."""

import json
import os
import shutil
import signal
import sys
from contextlib import contextmanager

import pytest

import rlkit
from test.trainer.test_run_folder import checkpoints, contents
from test.trainer.toys import PaysAction, hook, make_trainer

needs_posix = pytest.mark.skipif(sys.platform == "win32", reason="needs modes and limits")


def improving(parallel=False):
    """Keywords of a run whose every evaluation is its best so far."""

    def act(trainer, losses):
        trainer.policy.action = trainer.iteration + 1

    evaluation = rlkit.Evaluation(PaysAction, every=10, episodes=1, parallel=parallel)
    return {"env": PaysAction, "evaluation": evaluation, "callbacks": hook(on_update_end=act)}


@pytest.mark.parametrize("name", ["step-10", "step-0000000010", "step-0000000030", "step-999"])
def test_a_checkpoint_that_the_user_saved_is_never_pruned_or_overwritten(tmp_path, name):
    trainer = make_trainer(run_dir=tmp_path, checkpoint_every=10, keep_checkpoints=2)
    trainer.run(10)
    mine = tmp_path / f"checkpoints/{name}.ckpt"
    trainer.save(mine)
    before = mine.read_bytes()
    trainer.run(60)
    assert mine.read_bytes() == before
    assert set(checkpoints(tmp_path)) == {mine.name, "step-0000000050.ckpt", "step-0000000060.ckpt"}


def test_a_run_whose_usual_name_is_taken_saves_beside_it_and_resumes_from_there(tmp_path):
    trainer = make_trainer(run_dir=tmp_path)
    trainer.save(tmp_path / "checkpoints/step-0000000020.ckpt")
    trainer.run(20)
    assert checkpoints(tmp_path) == ["step-0000000020.1.ckpt", "step-0000000020.ckpt"]
    assert make_trainer(resume=tmp_path).env_steps == 20


def test_a_file_that_was_copied_over_a_checkpoint_is_the_users(tmp_path):
    trainer = make_trainer(run_dir=tmp_path, keep_checkpoints=1)
    trainer.run(10)
    (mine := tmp_path / "checkpoints/step-0000000010.ckpt").write_bytes(b"mine")
    trainer.run(20)
    assert mine.read_bytes() == b"mine"


def test_going_back_leaves_the_users_later_checkpoint_in_place_and_passes_it_by(tmp_path):
    trainer = make_trainer(run_dir=tmp_path)
    trainer.run(10)
    early = trainer.save()
    trainer.run(40)
    trainer.save(tmp_path / "checkpoints/step-40.ckpt")
    trainer.restore(early)
    trainer.run(20)
    assert checkpoints(tmp_path) == ["step-0000000010.ckpt", "step-0000000020.ckpt", "step-40.ckpt"]
    assert make_trainer(resume=tmp_path).env_steps == 20


@pytest.mark.parametrize("parallel", [False, True])
def test_the_users_own_best_checkpoint_stays(tmp_path, parallel):
    trainer = make_trainer(run_dir=tmp_path, **improving(parallel))
    for name in ("best.ckpt", "evaluating.ckpt"):
        trainer.save(tmp_path / "checkpoints" / name)
    (tmp_path / "checkpoints/best.json").write_text("mine")
    before = contents(tmp_path / "checkpoints")
    with pytest.warns(UserWarning, match=r"its own best is best\.1\.ckpt"):
        trainer.run(20)
    assert before.items() <= contents(tmp_path / "checkpoints").items()
    assert make_trainer(env=PaysAction, resume=tmp_path / "checkpoints/best.1.ckpt").env_steps == 20
    assert json.loads((tmp_path / "checkpoints/best.1.json").read_text())["env_steps"] == 20


def test_a_video_of_the_users_stays(tmp_path, monkeypatch):
    monkeypatch.setattr(rlkit.Evaluation, "film", lambda self, policy, path: path.write_text("run"))
    trainer = make_trainer(run_dir=tmp_path, evaluation=rlkit.Evaluation(PaysAction))
    trainer.evaluation.video_every = 10
    (tmp_path / "videos").mkdir()
    (tmp_path / "videos/step-0000000010.mp4").write_text("mine")
    trainer.run(10)
    videos = {path.name: path.read_text() for path in (tmp_path / "videos").iterdir()}
    assert videos == {"step-0000000010.mp4": "mine", "step-0000000010.1.mp4": "run"}


@pytest.mark.parametrize("ledger", ["copied", "absent", "damaged"])
def test_a_copied_or_older_folder_still_prunes_its_own(tmp_path, ledger):
    trainer = make_trainer(run_dir=tmp_path / "a")
    trainer.run(10)
    trainer.save(tmp_path / "a/checkpoints/step-5.ckpt")
    folder = shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copy)
    if ledger == "absent":
        (folder / ".ledger.json").unlink()
    elif ledger == "damaged":
        (folder / ".ledger.json").write_text("{")
    make_trainer(run_dir=folder, resume=folder, keep_checkpoints=1).run(20)
    unknown = ["step-0000000010.ckpt"] * (ledger == "damaged")
    assert checkpoints(folder) == [*unknown, "step-0000000020.ckpt", "step-5.ckpt"]


@pytest.mark.parametrize(
    "name", ["checkpoints/model.pt", "checkpoints/step-5.ckpt", "config.json", ".lock"]
)
def test_a_folder_that_is_no_run_is_not_called_one(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text('{"mine": 1}')
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match="a new run needs that name") as refusal:
        make_trainer(run_dir=tmp_path)
    assert "delete" not in str(refusal.value).lower()
    assert contents(tmp_path) == before


@needs_posix
@pytest.mark.parametrize("parallel", [False, True])
def test_files_that_are_replaced_keep_their_mode(tmp_path, parallel):
    trainer = make_trainer(run_dir=tmp_path, **improving(parallel))
    trainer.run(10)
    rlkit.report(tmp_path, tmp_path / "scores.csv")
    names = ("checkpoints/best.ckpt", "checkpoints/best.json", "progress.jsonl", "scores.csv")
    for name in names:
        (tmp_path / name).chmod(0o600)
    before = contents(tmp_path)
    trainer.run(20)
    rlkit.report(tmp_path, tmp_path / "scores.csv")
    for path in (tmp_path / name for name in names):
        assert path.read_bytes() != before[path] and path.stat().st_mode & 0o777 == 0o600


@contextmanager
def no_room():
    """No file can grow, as on a full disk."""
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@needs_posix
def test_a_full_disk_names_the_file_and_the_run_can_start_once_there_is_room(tmp_path):
    make_trainer().step()  # its kernels are cached while there is room
    with pytest.raises(OSError, match=r"config\.json"), no_room():
        make_trainer(run_dir=tmp_path)
    assert os.listdir(tmp_path) == []
    trainer = make_trainer(run_dir=tmp_path)
    with pytest.raises(OSError, match=r"\.lock"), no_room():
        trainer.step()
    trainer.step()
    with pytest.raises(OSError, match=r"progress\.jsonl"), no_room():
        trainer.step()
    rlkit.report(tmp_path, page := tmp_path / "scores.csv")
    before = page.read_bytes()
    with pytest.raises(OSError, match=r"scores\.csv"), no_room():
        rlkit.report(tmp_path, page)
    assert page.read_bytes() == before
