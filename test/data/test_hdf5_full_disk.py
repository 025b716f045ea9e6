import numpy as np
import pytest

from rlkit.data import hdf5

resource = pytest.importorskip("resource")


@pytest.mark.parametrize("room", [0, 1000, 50_000])
def test_a_disk_that_fills_during_a_write_names_the_file_and_leaves_the_old_one(room, tmp_path):
    path, tree = tmp_path / "a.h5", {str(n): {"x": np.arange(500.0)} for n in range(50)}
    path.write_bytes(b"old")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, before[1]))
    try:
        with pytest.raises(OSError, match=r"File too large: .*a\.h5"):
            hdf5.write_file(path, lambda file: hdf5.write_tree(file, tree))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"old"]
