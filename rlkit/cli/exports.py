"""`rlkit export`."""

from rlkit.cli import flags
from rlkit.cli.parsing import Parser
from rlkit.experiment import exports, loading
from rlkit.experiment.config import OPTIONS
from rlkit.exporting import format_of
from rlkit.trainer.finding import find


def _width(texts: list[str]) -> int | dict[str, int]:
    pairs = [text.rpartition("=")[::2] for text in texts]
    if not all(number.isdecimal() and (name or len(pairs) == 1) for name, number in pairs):
        raise ValueError(f"--width takes one number, or NAME=N for each name, not {texts}.")
    return {name: int(number) for name, number in pairs} if pairs[0][0] else int(pairs[0][1])


def export(arguments: list[str]) -> None:
    purpose = "Write a saved policy as one file that runs without rlkit."
    parser = Parser("export RUN FILE", purpose, arguments)
    flags.add_run(parser, env=False)
    parser.add_argument(
        "file", metavar="FILE", help=".onnx for onnxruntime, .pt2 for PyTorch, or .c"
    )
    parser.add_argument(
        "--width",
        action="append",
        metavar="[NAME=]N",
        help="for C, the most elements, nodes, edges or words; once for all, or once for each NAME",
    )
    flags.add_switches(
        parser,
        deterministic="take the best action (default); --no-deterministic samples one",
        mask="add the input `mask`; by default if training had masks outside the observation",
        raw="take raw inputs (default); --no-raw takes those of the wrapped env",
    )
    values = parser.read()
    format_of(file := values.pop("file"))
    if texts := values.pop("width", None):
        values["width"] = _width(texts)
    found = find(values.pop("run"))
    slots = [name for name in loading.slots(found, to_evaluate=True) if name not in OPTIONS]
    description = exports.export(found, file, **parser.fill_slots(slots), **values)
    print(f"Wrote {file}{' and its header' * ('prefix' in description)}.")
    width = max(map(len, (*description["inputs"], *description["outputs"])))
    for side in ("inputs", "outputs"):
        print(f"{side}:")
        for name, port in description[side].items():
            print(f"  {name:<{width}}  {port['dtype']}[{', '.join(map(str, port['shape']))}]")
