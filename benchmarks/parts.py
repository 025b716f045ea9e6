"""The command line of a benchmark whose parts each take seeds and give a result for one file."""

import json
import warnings
from collections.abc import Callable, Sequence

from command_line import add_names, make_parser
from files import RESULTS, read_json, write_json
from rlkit.errors import CaptureWarning


def run_parts(
    description: str, functions: Sequence[Callable[[list[int]], object]], seeds: int, file: str
) -> None:
    """Run the parts that the command line names, and merge their results into results/FILE."""
    parts = {part.__name__: part for part in functions}
    parser = make_parser(description)
    add_names(parser, "part", parts)
    parser.add_argument("--seeds", type=int, default=seeds)
    arguments = parser.parse_args()
    warnings.simplefilter("error", CaptureWarning)
    for name in arguments.parts or parts:
        result = parts[name](list(range(arguments.seeds)))
        print(name, json.dumps(result), flush=True)
        write_json(RESULTS / file, read_json(RESULTS / file) | {name: result})
