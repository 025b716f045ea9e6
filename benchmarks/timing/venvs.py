"""Builds the peers' virtual environments under `.peers/`."""

import json
import subprocess
import sys

from files import ROOT

# First and alone: any other package that asks for torch would take the newest, a CUDA build.
_TORCH = "torch==2.13.0"
_SHARED = "gymnasium==1.4.0 numpy==2.4.6 envpool==1.2.5"
_SB3 = "stable-baselines3==2.9.2 sb3-contrib==2.9.2 sbx-rl==0.28.0 jax==0.10.2"
_TIANSHOU_NEEDS = (
    "numba==0.68.1 deepdiff h5py matplotlib overrides pandas pettingzoo sensai-utils "
    "tensorboard tqdm"
)
_INSTALLS = {
    "sb3": [_TORCH, f"{_TORCH} {_SHARED} {_SB3}", "box2d==2.3.10 pygame-ce==2.5.8"],
    # Without its own pins, Tianshou runs on the same Gymnasium and torch as everyone else.
    "tianshou": [_TORCH, f"{_TORCH} {_SHARED} {_TIANSHOU_NEEDS}", "--no-deps tianshou==2.1.0"],
    "d3rlpy": [_TORCH, f"{_TORCH} numpy==2.4.6 d3rlpy==2.8.1"],
    # Later versions of gymnax break rejax.
    "rejax": ["rejax==0.1.3 gymnax==0.0.9 jax==0.10.2"],
    "rltools": ["gymnasium==1.4.0 numpy==2.4.6 pybind11==3.1.0 rltools==2.2.1"],
}
_HOMES = {**{name: name for name in _INSTALLS}, "sbx": "sb3"}


def python_for(entrant: str) -> str:
    """The interpreter that has its library. A peer's is built if it is missing or out of date."""
    if (library := entrant.partition(":")[0]) not in _HOMES:
        return sys.executable
    folder, installs = ROOT / ".peers" / _HOMES[library], _INSTALLS[_HOMES[library]]
    python, stamp = folder / "bin" / "python", folder / "installs.json"
    if not stamp.exists() or json.loads(stamp.read_text()) != installs:
        print(f"Building {folder}, once.", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        for install in installs:
            subprocess.run([python, "-m", "pip", "install", "-q", *install.split()], check=True)
        stamp.write_text(json.dumps(installs))
    return str(python)
