"""A script for gdb: writes down where a libnccl keeps the orders for its kernels, from its debug information.

The layout is private, and most releases change it. `native/nccl_layout.cpp` reads the file, which is named
for NCCL's version code and goes into the working directory.
"""

import ctypes
import itertools
import struct
from pathlib import Path

import gdb

# Each under its newest name, followed by earlier ones. A release has only some of them.
RECORDS = """
    ncclKernelComm,ncclDevComm ncclDevChannel ncclDevChannelPeer ncclConnInfo ncclConnFifo
    ncclDevKernelArgs ncclDevWorkBatch ncclDevWorkColl ncclDevWorkP2p ncclDevWorkBcast
    ncclWork ncclWorkElem ncclWorkElemP2p
"""
# In the order of NCCL's table of functions (src/device/generate.py).
PROTOCOLS = ("LL", "LL128", "Simple")
OPERATORS = ("Sum", "Prod", "MinMax", "PreMulSum", "SumPostDiv")
TYPES = ("i8", "u8", "i32", "u32", "i64", "u64", "f16", "f32", "f64", "bf16", "f8e4m3", "f8e5m2")


def fields(record, prefix, start=0):
    """The name, first bit and bits of each field, with those of nested records."""
    for field in record.fields():
        kind, first = field.type.strip_typedefs(), start + field.bitpos
        name = f"{prefix}.{field.name}" if field.name else prefix
        if kind.code in (gdb.TYPE_CODE_STRUCT, gdb.TYPE_CODE_UNION):
            yield from fields(kind, name, first)
        else:
            yield name, first, field.bitsize or kind.sizeof * 8


def records():
    for names in (entry.split(",") for entry in RECORDS.split()):
        for name in names:
            try:
                record = gdb.lookup_type(f"struct {name}")
            except gdb.error:
                continue
            yield names[0], 0, record.sizeof * 8
            yield from fields(record, names[0])
            break


def rows(version):
    """What each row of ncclDevFuncRowToId stands for."""
    gathers = ("Ring", "CollNetDirect", "NVLS", "PAT")[: 4 if version >= 22300 else 3]
    reductions = OPERATORS, TYPES[: 12 if version >= 22400 else 10]
    copies = ("Sum",), ("u8",)
    yield "SendRecv", "Sum", "u8", "Ring", "Simple"
    for collective, arithmetic, algorithms in [
        ("AllGather", copies, gathers),
        ("Broadcast", copies, ["Ring"]),
        ("AllGatherV", copies, ["Ring"] if version >= 22900 else []),
        ("AllReduce", reductions, ["Tree", "Ring", "CollNetDirect", "CollNetChain", "NVLS", "NVLSTree"]),
        ("Reduce", reductions, ["Ring"]),
        ("ReduceScatter", reductions, gathers),
    ]:
        yield from itertools.product([collective], *arithmetic, algorithms, PROTOCOLS)


def functions(version):
    """By id. A signed type that shares its function with the unsigned one goes by the unsigned."""
    meanings = list(rows(version))
    table = int(gdb.parse_and_eval("(long) &ncclDevFuncRowToId"))
    shape = struct.Struct(f"{len(meanings) + 1}i")
    *ids, end = shape.unpack(gdb.selected_inferior().read_memory(table, shape.size))
    assert (ids[0], end) == (max(ids), -1), "this release has another table of functions"
    return {number: meaning for number, meaning in zip(ids, meanings, strict=True) if number >= 0}


def main():
    version = ctypes.c_int()
    ctypes.CDLL(gdb.current_progspace().filename).ncclGetVersion(ctypes.byref(version))
    lines = [f"field {name} {first} {bits}" for name, first, bits in records()]
    assert lines, "this libnccl has no debug information"
    lines += [f"function {number} {' '.join(words)}" for number, words in functions(version.value).items()]
    Path(f"{version.value}.layout").write_text("\n".join(lines) + "\n")


main()
