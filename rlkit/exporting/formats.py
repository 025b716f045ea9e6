"""The file formats: how a step becomes a file, and how that is tried."""

import io
import json
import os
from collections.abc import Callable
from contextlib import redirect_stderr
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
from torch.export import ExportedProgram

from rlkit.atomic import replace_bytes, replace_file
from rlkit.exporting.c.program import Program
from rlkit.exporting.c.source import MARK, Source
from rlkit.exporting.signature import Arrays, Runner, Signature
from rlkit.exporting.step import Step
from rlkit.exporting.trial import example_inputs
from rlkit.extras import require

_ONNX_PACKAGES = ("onnx", "onnxscript", "onnxruntime")


class Converted(NamedTuple):
    """A step in some format: how to try it, how to put it in place, and its description."""

    run: Runner
    write: Callable[[], None]
    description: dict[str, Any]


class GraphFormat(NamedTuple):
    """A format that is made from the graph of `torch.export`."""

    encode: Callable[[ExportedProgram, Signature, str], bytes]
    load: Callable[[bytes], Runner]

    def convert(self, step: Step, about: dict[str, Any], path: Path) -> Converted:
        signature = step.signature
        description = about | signature.describe()
        data = self.encode(_trace(step, signature), signature, json.dumps(description))
        return Converted(self.load(data), partial(replace_bytes, path, data), description)


class CFormat:
    """C99 and its header, made from the statements of rlkit's own compiler."""

    def convert(self, step: Step, about: dict[str, Any], path: Path) -> Converted:
        program = Program(step, step.signature, example_inputs(step.policy, step.signature))
        files = Source(program, path.stem, f"{about['rlkit']}, from {about['algorithm']}")
        description = about | {"prefix": files.prefix}
        for side, ports in (("inputs", program.inputs), ("outputs", program.outputs)):
            description[side] = {
                name: {"shape": list(port.shape), "dtype": port.dtype.name}
                | {"meaning": port.meaning, "member": files.members[name]}
                for name, (port, _) in ports.items()
            }

        def write_both(header: BinaryIO) -> None:
            # Its room is taken first, so that a full disk cannot part a source from its header.
            header.write(files.header.encode())
            header.flush()
            replace_bytes(path, files.source.encode())

        write = partial(replace_file, path.with_suffix(".h"), write_both)
        return Converted(program.run, write, description)


def _check_header(path: Path) -> None:
    """The user has not named the header, so it must not take the place of another."""
    if path.name in ("math.h", "stdint.h"):
        raise ValueError(f"{path} would hide the C library's <{path.name}>. Choose another name.")
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(MARK)) != MARK.encode():
                raise FileExistsError(
                    f"{path} would be replaced by the header, but is not from an earlier export. "
                    "Move it, or choose another name."
                )


def format_of(path: str | os.PathLike[str]) -> GraphFormat | CFormat:
    """The format that the suffix names, if what it needs is installed."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must name a .onnx, .pt2 or .c file, not be a {type(path).__name__}.")
    suffix = Path(path).suffix
    if suffix == ".pt2":
        return GraphFormat(_encode_pt2, _load_pt2)
    if suffix == ".c":
        _check_header(Path(os.path.expanduser(path)).with_suffix(".h"))
        return CFormat()
    if suffix != ".onnx":
        raise ValueError(
            f"Cannot tell a format from the name {os.fspath(path)!r}. End it in .onnx, for "
            "onnxruntime, or in .pt2, for torch.export.load, or in .c, for a C compiler."
        )
    # onnxruntime reports to its maker unless this is set before anything imports it.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    for name in _ONNX_PACKAGES:
        require(name, "onnx", "Export to .onnx, unlike .pt2,")
    return GraphFormat(_encode_onnx, _load_onnx)


def _trace(step: Step, signature: Signature) -> torch.export.ExportedProgram:
    # With one row, PyTorch would take the batch size for a constant.
    example = {name: torch.from_numpy(port.zeros(2)) for name, port in signature.inputs.items()}
    batch = torch.export.Dim("batch")
    sizes = {
        name: {0: batch} | dict.fromkeys(range(1, 1 + len(port.axes)), torch.export.Dim.DYNAMIC)
        for name, port in signature.inputs.items()
    }
    # A trace that fails prints its graph so far.
    with torch.no_grad(), redirect_stderr(io.StringIO()):
        return torch.export.export(step, (example,), dynamic_shapes=(sizes,))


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
