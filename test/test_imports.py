"""What importing costs. Each case has a new interpreter, since this one has imported everything."""

import subprocess
import sys
from pathlib import Path

import pytest

import rlkit

ROOT = Path(__file__).parents[1]
HEAVY = {"torch", "numba", "llvmlite", "tensorboard", "envpool"}
OPTIONAL = {"envpool", "wandb", "onnx", "onnxruntime", "onnxscript", "scipy", "safetensors"}
OPTIONAL |= {"h5py", "lz4", "minari", "msgpack", "pyarrow"}


def modules_after(code):
    done = subprocess.run(
        [sys.executable, "-c", f"{code}\nimport sys\nprint(*sys.modules)"],
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return set(done.stdout.splitlines()[-1].split())


def test_importing_rlkit_imports_nothing_else():
    modules = modules_after("import rlkit; dir(rlkit)")
    assert {name for name in modules if name.startswith("rlkit")} == {"rlkit"}
    assert not modules & (HEAVY | {"numpy", "gymnasium"})


@pytest.mark.parametrize(
    "code",
    [
        "from rlkit.env import *",
        "from rlkit.spaces import *",
        "import rlkit.env.backends.worker",
        "import rlkit; rlkit.env.make_envs('CartPole-v1', 2).reset()",
        "import rlkit; rlkit.NonFiniteError",
        "from rlkit.cli import main; main(['--help'])",
    ],
)
def test_light_parts_import_no_heavy_library(code):
    assert not modules_after(code) & HEAVY


def test_training_needs_no_optional_package():
    modules = modules_after(
        f"import sys; sys.modules.update(dict.fromkeys({sorted(OPTIONAL)}))\n"
        "import rlkit\n"
        "trainer = rlkit.train('ppo', 'CartPole-v1', steps=16, num_envs=1, rollout_steps=16)\n"
        "assert rlkit.load(trainer.save()).env_steps == 16"
    )
    assert "rlkit.trainer" in modules


@pytest.mark.parametrize("name", dir(rlkit))
def test_every_listed_name_resolves(name):
    assert getattr(rlkit, name) is not None


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="trian"):
        rlkit.trian  # noqa: B018
