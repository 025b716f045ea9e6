"""Writes TensorBoard event files directly: importing a library's writer takes up to seconds.

A file is a series of TFRecords, each holding one `Event` protocol buffer.
"""

import os
import struct
import time
from collections.abc import Mapping
from pathlib import Path

_FLOAT32_MAX = 3.4028234e38


def _crc_of_byte(value: int) -> int:
    for _ in range(8):
        value = (value >> 1) ^ (0x82F63B78 if value & 1 else 0)
    return value


_CRC_TABLE = [_crc_of_byte(value) for value in range(256)]


def _masked_crc32c(data: bytes) -> bytes:
    crc, table = 0xFFFFFFFF, _CRC_TABLE
    for byte in data:
        crc = table[(crc ^ byte) & 0xFF] ^ (crc >> 8)
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF)


def _varint(value: int) -> bytes:
    out = bytearray()
    while value > 0x7F:
        out.append(value & 0x7F | 0x80)
        value >>= 7
    out.append(value)
    return bytes(out)


def _field(number: int, payload: bytes) -> bytes:
    return bytes([number << 3 | 2]) + _varint(len(payload)) + payload


def _event(step: int, body: bytes) -> bytes:
    event = b"\x09" + struct.pack("<d", time.time()) + b"\x10" + _varint(step) + body
    length = struct.pack("<Q", len(event))
    return length + _masked_crc32c(length) + event + _masked_crc32c(event)


def start_file(folder: Path, env_steps: int) -> Path:
    """A new event file, which tells TensorBoard to drop what older ones hold past `env_steps`."""
    # TensorBoard reads a folder's files in the order of their names.
    now = time.time_ns()
    path = folder / f"events.out.tfevents.{now // 10**9}.{now % 10**9:09d}.{os.getpid()}"
    version = _event(0, _field(3, b"brain.Event:2"))
    session_start = _event(env_steps + 1, _field(7, b"\x08\x01"))
    path.write_bytes(version + session_start)
    return path


def append_scalars(path: Path, env_steps: int, scalars: Mapping[str, float]) -> None:
    values = b"".join(
        _field(1, _field(1, tag.encode()) + b"\x15" + struct.pack("<f", _fit(value)))
        for tag, value in scalars.items()
    )
    with path.open("ab") as file:
        file.write(_event(env_steps, _field(5, values)))


def _fit(value: float) -> float:
    return value * float("inf") if abs(value) > _FLOAT32_MAX else value
