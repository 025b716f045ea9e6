"""Kernels of every vector width and loop order, and the passes that join and order them."""

import re

import llvmlite.binding as llvm
import numpy as np
import pytest
import torch
from torch import nn

from rlkit.capture import backend
from rlkit.capture.cpu.compiler import module_of, optimized, target_machine
from rlkit.capture.cpu.executable import kernel_of
from rlkit.capture.cpu.groups import Group, grouped
from rlkit.capture.cpu.processor import Processor
from rlkit.capture.cpu.products import lay_out
from rlkit.capture.cpu.shares import shares_of
from rlkit.capture.cpu.stages import cycles, in_stages
from rlkit.capture.cpu.sums import join_products
from rlkit.capture.ir.expr import Buffer, dense
from rlkit.capture.ir.graph import CostRule, Graph, Product
from rlkit.capture.settings import torch_threads
from test.capture.test_operations import compare

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
PROCESSORS = {
    "sse": Processor(X86, "x86-64", "+sse2,-avx"),
    "avx2": Processor(X86, "haswell", "+avx,+avx2,-avx512f"),
    "avx512": Processor(X86, "skylake-avx512", "+avx,+avx2,+avx512f"),
    "neon": Processor(ARM, "neoverse-n1", "+neon"),
}


def normal(*shapes, dtype=np.float32):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def outside(*shape):
    """Memory that outlasts a step which is never run."""
    return dense(Buffer(int(np.prod(shape)), torch.float32, address=64), shape)


@pytest.mark.parametrize("name", ["sse", "avx512", "neon"])
def test_kernels_written_for_other_vectors_equal_eager(monkeypatch, name):
    monkeypatch.setattr(backend, "host", lambda: PROCESSORS[name])

    def layers(x, first, bias, second):
        hidden = nn.functional.linear(x, first, bias).relu()
        return (hidden @ second).tanh().mean(0), hidden.amax(1), x[:1].double() @ first.double().T

    compare(layers, normal((29, 13), (75, 13), (75,), (75, 3)), grad=True, tolerance=1e-4)


@pytest.mark.parametrize(
    ("name", "pattern", "count"),
    [
        ("sse", "mulps", 12),
        ("avx2", "vfmadd.*ymm", 12),
        ("avx512", "vfmadd.*zmm", 24),
        ("neon", "fmla", 24),
    ],
)
def test_a_product_keeps_its_tile_in_the_registers_of_each_processor(name, pattern, count):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    processor, graph = PROCESSORS[name], Graph(CostRule())
    graph.matmul(outside(96, 64), outside(64, 64))
    (product,) = lay_out(graph.statements, processor)
    machine, source = (
        target_machine(processor),
        module_of({"k": kernel_of(product, processor, True)}),
    )
    blocks = re.split(r"\n\.LBB\w+:", machine.emit_assembly(optimized(source, machine)))
    (inner,) = (block for block in blocks if re.search(pattern, block))
    inner = inner[: list(re.finditer(pattern, inner))[-1].end()]
    assert len(re.findall(pattern, inner)) == count
    assert not re.search(r"\(%rsp\)|\[sp", inner)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((1100, 300), (300, 35)),  # in blocks of rows
        ((33, 704), (704, 410)),  # shared by columns, and packed along its rows
        ((37, 50, 36), (37, 36, 21)),  # shared by matrices
        ((3, 130, 70), (3, 70, 90)),
        ((40, 1, 33), (40, 33, 20)),
    ],
)
def test_large_and_batched_products_equal_eager(monkeypatch, left, right):
    monkeypatch.setattr(backend, "spare_cores", lambda: 2)
    with torch_threads(2):
        compare(torch.matmul, normal(left, right), grad=True, tolerance=5e-4)


def test_a_batch_may_repeat_an_operand():
    def function(bias, left, right):
        return torch.baddbmm(bias, left, right.expand(5, -1, -1).mT)

    compare(function, normal((20,), (5, 18, 11), (1, 20, 11)), grad=True, tolerance=1e-4)


def test_a_sum_of_shallow_products_is_one_product():
    graph = Graph(CostRule())
    total = graph.matmul(outside(20, 2), outside(2, 30))
    for _ in range(3):
        total = graph.copy(total + graph.matmul(outside(30, 3), outside(3, 20)).permute(1, 0))
    (product,) = (each for each in join_products(graph.statements) if isinstance(each, Product))
    assert product.left.shape == (20, 11) and product.target.place == total.place


def test_sums_of_products_equal_eager():
    def recurrent(state, weight):
        for _ in range(5):
            state = nn.functional.linear(state, weight / 4).tanh() + (state @ weight / 4).sin()
        return state

    def by_hand(a, b):
        a = a.clone()
        first, second = a.T @ b, (b.T @ a).T
        a.mul_(2)  # the earlier terms have used its old values
        part = first + second + a[:1].T @ b[1:]
        return (
            part + a.T @ b + a.T @ a + b.T @ b,
            part,
            (a.T @ b + b.T @ a) + (kept := b.T @ b),
            kept,
        )

    compare(recurrent, normal((2, 17), (17, 17)), grad=True, tolerance=1e-3)
    compare(by_hand, normal((2, 17), (2, 17)))


def test_rows_are_picked_and_added_up_by_index():
    def function(table, index):
        return torch.zeros(4, 21).index_add(0, index % 4, table[index]), table[:, index]

    compare(function, [*normal((9, 21)), np.int64([8, 0, 0, 3, 8, 4, 4, 4, 1])], grad=True)


def test_loops_are_joined_only_where_each_element_stands_alone():
    owner = nn.Module()
    for name, values in zip("abc", normal(*[(2001,)] * 3), strict=True):
        owner.register_buffer(name, torch.tensor(values))

    def function(x):
        mixed = (owner.a * 0.9 + x).tanh()
        owner.a.copy_(mixed)
        owner.b.add_(mixed * owner.a)
        owner.a.mul_(owner.b)
        owner.c.copy_(owner.a.flip(0))
        owner.b[1:] += owner.c[:-1]
        owner.c[1:] *= 2
        owner.a.sub_(owner.a.mean())
        return mixed.sum()

    compare(function, normal((2001,)), owner=owner, tolerance=1e-4)


def test_an_optimiser_makes_one_pass_over_each_tensor():
    graph, triples = Graph(CostRule()), [[outside(2000) for _ in range(3)] for _ in range(2)]
    for _, moment, gradient in triples:
        graph.assign(moment, moment * 0.9 + gradient)
    for weight, moment, _ in triples:
        graph.assign(weight, weight - moment)
    assert [type(work) for work in grouped(graph.statements)] == [Group, Group]


def test_independent_networks_get_a_half_of_the_threads_each():
    graph, x = Graph(CostRule()), outside(256, 32)
    for _ in range(2):
        graph.matmul(graph.matmul(x, outside(32, 256)), outside(256, 256))
    costs = list(map(cycles, graph.statements))
    stages = [stage.numbers for stage in in_stages(graph.statements, costs)]
    assert stages == [[0, 2], [1, 3]]
    shares = shares_of(stages, graph.statements, costs)
    assert shares[0] == shares[1] != shares[2] == shares[3]
