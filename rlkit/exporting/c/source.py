"""The text of the header and of the source file."""

import re
import zlib
from collections.abc import Iterator

import numpy as np
import torch

from rlkit.capture.ir.expr import Buffer
from rlkit.exporting.c import names
from rlkit.exporting.c.functions import TYPES, Function, literal
from rlkit.exporting.c.loops import Loops, place_scratch
from rlkit.exporting.c.program import Program
from rlkit.exporting.signature import Port

MARK = "/* Written by rlkit"
_PER_LINE = 6

_HEADER = """\
#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

/* What one step reads. */
typedef struct {{
{inputs}
}} {prefix}_inputs;

/* What one step gives. */
typedef struct {{
{outputs}
}} {prefix}_outputs;

/* All that changes: keep one for each env. A static one is ready for its first episode. */
typedef struct {{
{memory}
}} {prefix}_memory;

/* Call this at the start of each episode. */
void {prefix}_reset({prefix}_memory *memory);

/* Chooses an action and returns 0. If a number is not finite, a category or a link is out of
   range, or no action is legal, it returns 1: ignore `out`; the state is as it was. */
int {prefix}_act({prefix}_memory *memory, const {prefix}_inputs *in, {prefix}_outputs *out);

#ifdef __cplusplus
}}
#endif
"""

_SOURCE = """\
{title}
{include}
#include <math.h>

#if {guard} != {layout}
#error "The header is that of another export. Export the policy again."
#endif
#if defined(__FAST_MATH__) || defined(__ASSOCIATIVE_MATH__)
#error "Reordered arithmetic gives wrong actions. Compile this file with -fno-fast-math."
#endif

{definitions}
void {prefix}_reset({prefix}_memory *memory)
{{
{reset}
}}

int {prefix}_act({prefix}_memory *memory, const {prefix}_inputs *in, {prefix}_outputs *out)
{{
  (void)memory, (void)in;
{act}
  return 0;
}}
"""


class Source:
    """The two files of a program.

    Args:
        stem: The name of both, without the suffix.
        title: A few words for their first lines.
    """

    def __init__(self, program: Program, stem: str, title: str) -> None:
        self.prefix, self._stem = names.prefix_of(stem), stem
        self.members = names.members([*program.inputs, *program.outputs])
        self._title = names.comment(f"{MARK[3:]} {title}. Do not edit.")
        self._ports = program.inputs | program.outputs
        self._state = program.signature.state
        kept = [*self._state, *(f"next_{name}" for name in self._state)]
        self._structs = {
            "in": [name for name in program.inputs if name not in kept],
            "out": [name for name in program.outputs if name not in kept],
            "memory": kept,
        }
        self._loops = Loops(program.statements, program.constants)
        self._starts, self._lengths = place_scratch(self._loops.loops)
        self._pointers = {
            self._ports[name][1].ctypes.data: self._pointer_to(struct, name)
            for struct, members in self._structs.items()
            for name in members
        }
        self._definitions: list[str] = []
        self.header, self.source = self._write()

    def _write(self) -> tuple[str, str]:
        declared = {
            struct: [self._member(name, *self._ports[name]) for name in members]
            for struct, members in self._structs.items()
        }
        work = [f"  {TYPES[kind]} {_work(kind)}[{size}];" for kind, size in self._lengths.items()]
        declarations = _HEADER.format(
            prefix=self.prefix,
            inputs="\n".join(declared["in"]),
            outputs="\n".join(declared["out"]),
            memory="\n".join(declared["memory"] + work) or "  char unused;",
        )
        guard, layout = f"RLKIT_{self.prefix}_H", f"0x{zlib.crc32(declarations.encode()):08x}"
        header = f"{self._title}\n#ifndef {guard}\n#define {guard} {layout}\n{declarations}#endif\n"
        act = [*self._calls(), *(self._set(name, f"next_{name}") for name in self._state)]
        # `#include` has no escapes, so a header with an odd name is repeated instead.
        is_plain = re.fullmatch(r"[\w .+-]+", self._stem, re.ASCII)
        return header, _SOURCE.format(
            title=self._title,
            include=f'#include "{self._stem}.h"' if is_plain else header,
            guard=guard,
            layout=layout,
            prefix=self.prefix,
            definitions="\n".join(self._definitions),
            reset="\n".join(self._set(name, None) for name in self._state) or "  (void)memory;",
            act="\n".join(act),
        )

    def _member(self, name: str, port: Port, memory: np.ndarray) -> str:
        kind = TYPES[torch.from_numpy(memory).dtype]
        length = f"[{max(memory.size, 1)}]" if port.shape else ""
        shape = f", {list(port.shape)} in row-major order" * (len(port.shape) > 1)
        meaning = "set by the functions" if name in self._structs["memory"] else port.meaning
        return (
            f"  {kind} {self.members[name]}{length}; {names.comment(f'{name}{shape}: {meaning}')}"
        )

    def _pointer_to(self, struct: str, name: str) -> str:
        return "&" * (not self._ports[name][0].shape) + f"{struct}->{self.members[name]}"

    def _set(self, name: str, source: str | None) -> str:
        """A statement that gives a part of the state the values of `source`, or zeros."""
        port, memory = self._ports[name]
        index = "[i]" if port.shape else ""
        loop = f"for (long i = 0; i < {memory.size}; i++) " if port.shape else ""
        value = f"memory->{self.members[source]}{index}" if source else "0"
        return f"  {loop}memory->{self.members[name]}{index} = {value};"

    def _calls(self) -> Iterator[str]:
        """The call of each loop's function, which it defines. Equal loops share one."""
        defined: dict[tuple[str, str], str] = {}
        for loop in self._loops.loops:
            function = Function(loop)
            arguments = ", ".join(map(self._pointer, function.buffers))
            if (text := function.definition()) not in defined:
                defined[text] = f"loop{len(defined)}"
                self._definitions.append(f"{text[0]} {defined[text]}{text[1]}")
            call = f"{defined[text]}({arguments})"
            yield f"  if ({call}) return 1;" if function.can_fail else f"  {call};"

    def _pointer(self, buffer: Buffer) -> str:
        """To a buffer's first element. A constant is defined at its first use."""
        if buffer.address is None:
            return f"memory->{_work(buffer.dtype)} + {self._starts[buffer]}"
        if buffer.address not in self._pointers:
            name = self._pointers[buffer.address] = f"table{len(self._definitions)}"
            items = [literal(x, buffer.dtype) for x in self._loops.constants[buffer.address]]
            lines = (", ".join(items[n : n + _PER_LINE]) for n in range(0, len(items), _PER_LINE))
            start = f"static const {TYPES[buffer.dtype]} {name}[{len(items)}]"
            self._definitions.append(start + " = {\n  " + ",\n  ".join(lines) + "\n};\n")
        return self._pointers[buffer.address]


def _work(dtype: torch.dtype) -> str:
    return f"work_{str(dtype).removeprefix('torch.')}"
