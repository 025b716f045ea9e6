"""`rlkit export`."""

from rlkit.cli import flags
from rlkit.cli.parsing import Parser
from rlkit.experiment import exports, loading
from rlkit.experiment.config import OPTIONS
from rlkit.exporting import format_of
from rlkit.trainer.finding import find


def export(arguments: list[str]) -> None:
    purpose = "Write a saved policy as one file that runs without rlkit."
    parser = Parser("export RUN FILE", purpose, arguments)
    flags.add_run(parser, env=False)
    parser.add_argument("file", metavar="FILE", help=".onnx, for onnxruntime, or .pt2, for PyTorch")
    flags.add_switches(
        parser,
        deterministic="take the best action (default); --no-deterministic samples one",
        mask="add the input `mask`; by default if training had masks outside the observation",
        raw="take raw inputs (default); --no-raw takes those of the wrapped env",
    )
    values = parser.read()
    format_of(file := values.pop("file"))
    found = find(values.pop("run"))
    slots = [name for name in loading.slots(found, to_evaluate=True) if name not in OPTIONS]
    description = exports.export(found, file, **parser.fill_slots(slots), **values)
    print(f"Wrote {file}.")
    width = max(map(len, (*description["inputs"], *description["outputs"])))
    for side in ("inputs", "outputs"):
        print(f"{side}:")
        for name, port in description[side].items():
            print(f"  {name:<{width}}  {port['dtype']}[{', '.join(map(str, port['shape']))}]")
