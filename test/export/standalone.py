"""Plays recorded episodes through exported files, in a process that cannot import rlkit.

Each argument is a file. `FILE.in.npz` holds its inputs but for the state, time first, and its
outputs go to `FILE.out.npz`. All else that is needed comes from the file's own description.
"""

import json
import os
import sys

import numpy as np


def load(path):
    if path.endswith(".onnx"):
        import onnxruntime

        session = onnxruntime.InferenceSession(path)
        about = json.loads(session.get_modelmeta().custom_metadata_map["rlkit.json"])
        for side, ports in (("inputs", session.get_inputs()), ("outputs", session.get_outputs())):
            assert {p.name: p.shape for p in ports} == {
                name: port["shape"] for name, port in about[side].items()
            }
        names = list(about["outputs"])
        return about, lambda inputs: dict(zip(names, session.run(names, inputs), strict=True))
    import torch

    extra = {"rlkit.json": ""}
    module = torch.export.load(path, extra_files=extra).module()

    def run(inputs):
        # In reverse, because the order of the keys must not matter.
        outputs = module({name: torch.from_numpy(inputs[name]) for name in reversed(inputs)})
        return {name: value.numpy() for name, value in outputs.items()}

    return json.loads(extra["rlkit.json"]), run


def play(path):
    about, run = load(path)
    given = dict(np.load(f"{path}.in.npz"))
    outputs = {}
    for rows in (1, None):
        restart = given["restart"][:, :rows]
        state = {
            name: np.zeros((restart.shape[1], *port["shape"][1:]), port["dtype"])
            for name, port in about["inputs"].items()
            if name.startswith("state.")
        }
        for step, fresh in enumerate(restart):
            for values in state.values():
                values[fresh] = 0
            inputs = {n: state[n] if n in state else given[n][step, :rows] for n in about["inputs"]}
            result = run(inputs)
            state = {name: result[f"next_{name}"].copy() for name in state}
            for name, values in result.items():
                outputs.setdefault(f"{rows}:{name}", []).append(values)
    np.savez(f"{path}.out.npz", **outputs)


if __name__ == "__main__":
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    sys.modules.update(rlkit=None, gymnasium=None)
    if sys.argv[1].endswith(".onnx"):
        sys.modules.update(torch=None)
    for argument in sys.argv[1:]:
        play(argument)
