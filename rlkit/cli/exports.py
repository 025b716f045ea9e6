"""`rlkit export`."""

from rlkit.cli.flags import parser_of_saved
from rlkit.cli.parsing import add_flag, fill_slots, import_modules
from rlkit.experiment import exports, loading, options
from rlkit.exporting import format_of
from rlkit.trainer.finding import find


def export(arguments: list[str]) -> int:
    modules = import_modules(arguments)
    purpose = "Write a saved policy as one file that runs without rlkit."
    parser = parser_of_saved("export", purpose, "FILE", env=False)
    parser.add_argument(
        "file", metavar="FILE", help="ends in .onnx, for onnxruntime, or .pt2, for PyTorch"
    )
    for name, doc in (
        ("deterministic", "take the best action (default); --no-deterministic samples one"),
        ("mask", "add the input `mask`; by default if training had masks outside the observation"),
        ("raw", "take raw inputs (default); --no-raw takes those of the wrapped env"),
    ):
        add_flag(parser, name, options.boolean, doc, is_switch=True)
    values = parser.read(arguments)
    file = values.pop("file")
    format_of(file)
    found = find(values.pop("run"))
    slots = [name for name in loading.slots(found, to_evaluate=True) if name not in options.OPTIONS]
    description = exports.export(found, file, **fill_slots(modules, slots), **values)
    print(f"Wrote {file}.")
    width = max(map(len, (*description["inputs"], *description["outputs"])))
    for side in ("inputs", "outputs"):
        print(f"{side}:")
        for name, port in description[side].items():
            print(f"  {name:<{width}}  {port['dtype']}[{', '.join(map(str, port['shape']))}]")
    return 0
