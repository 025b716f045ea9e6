"""The file formats: how a traced step becomes bytes, and how those bytes are run."""

import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.export import ExportedProgram

from rlkit.exporting.signature import Signature
from rlkit.extras import require

Arrays = dict[str, np.ndarray]
Runner = Callable[[Arrays], Arrays]

_ONNX_PACKAGES = ("onnx", "onnxscript", "onnxruntime")


class Format(NamedTuple):
    encode: Callable[[ExportedProgram, Signature, str], bytes]
    load: Callable[[bytes], Runner]


def format_of(path: str | os.PathLike[str]) -> Format:
    """The format that the suffix names, if what it needs is installed."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must name a .onnx or .pt2 file, not be a {type(path).__name__}.")
    suffix = Path(path).suffix
    if suffix == ".pt2":
        return Format(_encode_pt2, _load_pt2)
    if suffix != ".onnx":
        raise ValueError(
            f"Cannot tell a format from the name {os.fspath(path)!r}. End it in .onnx, for "
            "onnxruntime, or in .pt2, for torch.export.load."
        )
    # onnxruntime reports to its maker unless this is set before anything imports it.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    for name in _ONNX_PACKAGES:
        require(name, "onnx", "Export to .onnx, unlike .pt2,")
    return Format(_encode_onnx, _load_onnx)


def _encode_pt2(program: ExportedProgram, signature: Signature, description: str) -> bytes:
    # Stack traces hold this machine's paths. The example inputs must stay: without them the
    # loaded module checks its inputs by position, and refuses keys in another order.
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            node.meta.pop("stack_trace", None)
    file = io.BytesIO()
    torch.export.save(program, file, extra_files={"rlkit.json": description})
    return file.getvalue()


def _load_pt2(data: bytes) -> Runner:
    module = torch.export.load(io.BytesIO(data)).module()

    def run(inputs: Arrays) -> Arrays:
        outputs = module({name: torch.from_numpy(value) for name, value in inputs.items()})
        return {name: value.detach().numpy() for name, value in outputs.items()}

    return run


def _encode_onnx(program: ExportedProgram, signature: Signature, description: str) -> bytes:
    converted: Any = torch.onnx.export(
        program,
        input_names=list(signature.inputs),
        output_names=list(signature.outputs),
        opset_version=20,
        verbose=False,
    )
    model = converted.model_proto
    graph = model.graph
    # These notes hold stack traces, and with them this machine's paths.
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        del part.metadata_props[:]
    del graph.value_info[:]
    for port in (*graph.input, *graph.output):
        port.type.tensor_type.shape.dim[0].dim_param = "batch"
    model.metadata_props.add(key="rlkit.json", value=description)
    return model.SerializeToString()


def _load_onnx(data: bytes) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4  # errors arrive as exceptions
    session = onnxruntime.InferenceSession(data, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(names, inputs), strict=True))
