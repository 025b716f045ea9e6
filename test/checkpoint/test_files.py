import errno
import os
import stat
import subprocess
import sys
import textwrap

import numpy as np
import pytest

from rlkit import checkpoint
from rlkit.atomic import replace_file
from rlkit.errors import CheckpointError

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX files and signals")


def run(script, *arguments):
    """Run in a fresh process, which is safe to fork and has a peak memory of its own."""
    command = [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    return [float(word) for word in result.stdout.split()]


@posix_only
def test_a_hundred_kills_never_lose_the_last_good_checkpoint(tmp_path):
    script = """
        import itertools, os, random, signal, sys, time
        import numpy as np
        from rlkit import checkpoint

        folder = sys.argv[1]
        path, random, interrupted = folder + "/run", random.Random(0), 0

        def save(step):
            checkpoint.save(np.full(100_000, step), path, meta=step)

        start = time.perf_counter()
        save(0)
        duration, step = min(time.perf_counter() - start, 0.05), 0
        for _ in range(100):
            source, sink = os.pipe()
            child = os.fork()
            if not child:
                for step in itertools.count(step + 1):
                    os.write(sink, (step - 1).to_bytes(8))  # the last save that returned
                    save(step)
            os.close(sink)
            with open(source, "rb") as reports:
                done = reports.read(8)
                time.sleep(random.uniform(0, 3 * duration))
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)
                done = int.from_bytes((done + reports.read())[-8:])
            with checkpoint.read(path) as saved:
                step = saved.meta
                assert step in (done, done + 1) and (saved.build() == step).all()
            assert len(os.listdir(folder)) <= 2
            interrupted += len(os.listdir(folder)) - 1
        save(0)
        print(interrupted)
    """
    [interrupted] = run(script, tmp_path)
    assert interrupted >= 5
    assert os.listdir(tmp_path) == ["run"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")
def test_saving_streams_and_loading_takes_only_what_is_asked_for(tmp_path):
    script = """
        import re, sys
        import numpy as np, torch
        from rlkit import checkpoint

        def peak():
            return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024

        pixels = np.ones((1024, 1024, 128), np.uint8)
        tensor = torch.from_numpy(pixels)
        run = dict(buffer=pixels, view=pixels[::2], tensor=tensor[::2], policy=[1])
        start = peak()
        checkpoint.save(run, sys.argv[1], meta="m")
        print(peak() - start)
        saved = checkpoint.read(sys.argv[1])
        assert (saved.meta, saved.build(("policy",))) == ("m", [1])
        print(peak() - start)
        assert saved.build(("buffer",)).min() == 1
        print(peak() - start)
    """
    saving, small_part, loading = run(script, tmp_path / "big")
    (tmp_path / "big").unlink()
    assert saving < 32 and small_part < 32 and 96 < loading < 128 + 32  # MiB


@posix_only
def test_a_write_that_fails_halfway_leaves_the_old_file(tmp_path):
    import resource

    checkpoint.save("old", tmp_path / "run")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**23, limits[1]))
    try:
        with pytest.raises(CheckpointError, match=r"Cannot save .*run: File too large.*unchanged"):
            checkpoint.save(np.ones(2**21), tmp_path / "run")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert checkpoint.read(tmp_path / "run").build() == "old"
    assert os.listdir(tmp_path) == ["run"]


def test_a_disk_that_is_found_full_on_sync_leaves_the_old_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    checkpoint.save("old", tmp_path / "run")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(CheckpointError, match="run: No space left on device"):
        checkpoint.save("new", tmp_path / "run")
    assert checkpoint.read(tmp_path / "run").build() == "old"
    assert os.listdir(tmp_path) == ["run"]


def test_cleaning_up_spares_a_save_in_progress(tmp_path):
    def write(file):
        checkpoint.save(1, tmp_path / "other")
        file.write(b"done")

    replace_file(tmp_path / "slow", write)
    assert (tmp_path / "slow").read_bytes() == b"done"


@posix_only
def test_file_has_normal_permissions_and_links_are_followed(tmp_path):
    target, link, plain = tmp_path / "new" / "folder" / "run", tmp_path / "link", tmp_path / "plain"
    link.symlink_to(target)
    checkpoint.save(1, link)
    plain.touch()
    assert link.is_symlink()
    assert stat.S_IMODE(target.stat().st_mode) == stat.S_IMODE(plain.stat().st_mode)


@posix_only
def test_open_checkpoint_outlives_its_name_but_notices_an_overwrite(tmp_path):
    path = tmp_path / "run"
    checkpoint.save(np.ones(9), path)
    first = checkpoint.read(path)
    checkpoint.save(np.zeros(9), path)
    assert first.build().all()
    with checkpoint.read(path) as second:
        path.write_bytes(checkpoint.save(np.ones(9)))
        with pytest.raises(CheckpointError, match="checksum"):
            second.build()
    with pytest.raises(CheckpointError, match="closed"):
        second.build()


def test_folders_and_missing_files_are_named(tmp_path):
    with pytest.raises(CheckpointError, match="absent: No such file"):
        checkpoint.read(tmp_path / "absent")
    with pytest.raises(CheckpointError, match="is a folder"):
        checkpoint.read(tmp_path)
    with pytest.raises(CheckpointError, match="is a folder"):
        checkpoint.save(1, tmp_path)


def test_attributes_does_not_blame_the_file_for_the_callers_mistakes():
    with checkpoint.read(checkpoint.save({"part": {"n": 1}})) as saved:
        assert saved.attributes(("part",)) == {"n": 1}
        with pytest.raises(TypeError, match=r"write \('part',\)"):
            saved.attributes("part")
        with pytest.raises(CheckpointError, match="bytes: it has no other"):
            saved.attributes(("other",))
    with pytest.raises(CheckpointError, match="it has been closed"):
        saved.attributes()
