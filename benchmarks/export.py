"""Time per action of exported C, beside onnxruntime's, on one thread and one observation a call.

    python benchmarks/export.py

It needs gcc and the `onnx` extra, and writes benchmarks/results/export.json. Times are CPU time,
the best of five rounds, and the runtimes take turns.
"""

import ctypes
import os
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import numpy as np
import onnxruntime
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary

import rlkit
from files import RESULTS, write_json
from rlkit.policy import DQN, PPO, SAC

CALLS, ROUNDS = 2000, 5
MASKED = Dict(pos=Box(-9, 9, (16,)), cell=Discrete(4), action_mask=MultiBinary(6))
GRU = {"memory": "gru", "memory_size": 64, "hidden": (64, 64)}
CASES = {
    "PPO, 4 inputs, 64x64": partial(PPO, Discrete(2), Box(-9, 9, (4,)), hidden=(64, 64)),
    "SAC, 17 inputs, 256x256": partial(SAC, Box(-1, 1, (6,)), Box(-9, 9, (17,)), hidden=(256, 256)),
    "PPO, Dict, mask, GRU": partial(PPO, Discrete(6), MASKED, **GRU),
    "DQN, Dict, mask, GRU": partial(DQN, Discrete(6), MASKED, **GRU),
    "SAC, Dict, mask, GRU": partial(SAC, Discrete(6), MASKED, **GRU),
}
FLAGS = {"C, -O2": ["-O2"], "C, -O3 -march=native": ["-O3", "-march=native"]}
DRIVER = """
#include "policy.h"
static policy_memory memory;
static policy_inputs in;
static policy_outputs out;
int act(int calls) {
  int failed = 0;
  %s
  while (calls--) failed |= policy_act(&memory, &in, &out);
  return failed;
}
"""


def in_c(policy, folder, name, flags):
    """A function that makes so many calls. Every input is 1, as for onnxruntime."""
    about = rlkit.export(policy, folder / "policy.c")
    fill = [
        f"for (int i = 0; i < {np.prod(port['shape'])}; i++) in.{port['member']}[i] = 1;"
        if port["shape"]
        else f"in.{port['member']} = 1;"
        for key, port in about["inputs"].items()
        if not key.startswith("state")
    ]
    (folder / "driver.c").write_text(DRIVER % " ".join(fill))
    command = ["gcc", "-std=c99", *flags, "-shared", "-fPIC", "policy.c", "driver.c", "-lm"]
    subprocess.run([*command, "-o", f"{name}.so"], cwd=folder, check=True)
    return ctypes.CDLL(str(folder / f"{name}.so")).act


def in_onnxruntime(policy, folder):
    """With inputs and outputs bound once, which is its fastest way from Python."""
    about = rlkit.export(policy, folder / "policy.onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(folder / "policy.onnx", options)
    binding = session.io_binding()
    for name, port in about["inputs"].items():
        binding.bind_cpu_input(name, np.ones([1, *port["shape"][1:]], port["dtype"]))
    for name in about["outputs"]:
        binding.bind_output(name)

    def act(calls):
        for _ in range(calls):
            session.run_with_iobinding(binding)

    return act


def main():
    results = {}
    for case, make in CASES.items():
        policy = make(seed=0, capture=False)
        with tempfile.TemporaryDirectory() as name:
            runs = {key: in_c(policy, Path(name), n, FLAGS[key]) for n, key in enumerate(FLAGS)}
            runs["onnxruntime"] = in_onnxruntime(policy, Path(name))
        times = {key: [] for key in runs}
        for _ in range(ROUNDS):
            for key, act in runs.items():
                start = time.process_time()
                assert not act(CALLS)
                times[key].append((time.process_time() - start) / CALLS * 1e6)
        results[case] = {key: round(min(each), 2) for key, each in times.items()}
        print(case, results[case], flush=True)
    gcc = subprocess.run(["gcc", "-dumpfullversion"], capture_output=True, text=True, check=True)
    report = {"gcc": gcc.stdout.strip(), "onnxruntime": onnxruntime.__version__}
    write_json(RESULTS / "export.json", report | {"microseconds": results})


if __name__ == "__main__":
    main()
