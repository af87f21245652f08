"""Reads back what a run wrote for TensorBoard and for Weights & Biases."""

import json
import struct

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto.wandb_internal_pb2 import Record

OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
HEADER_BYTES, BLOCK_BYTES, WHOLE, LAST = 7, 2**15, 1, 4


def in_tensorboard(run_dir):
    events = EventAccumulator(str(run_dir / "tensorboard")).Reload()
    return {tag: {e.step: e.value for e in events.Scalars(tag)} for tag in events.Tags()["scalars"]}


def records_in(log):
    """It is a LevelDB log: blocks of pieces, each after a checksum, a length and a kind."""
    at, record = HEADER_BYTES, b""
    while at + HEADER_BYTES <= len(log):
        length, kind = struct.unpack_from("<4xHB", log, at)
        at += HEADER_BYTES + length
        record += log[at - length : at]
        if kind in (WHOLE, LAST):
            yield record
            record = b""
        if (left := -at % BLOCK_BYTES) < HEADER_BYTES:
            at += left


def in_wandb(run_dir):
    rows = []
    for file in sorted(run_dir.glob("wandb/offline-run-*/*.wandb")):
        for record in map(Record.FromString, records_in(file.read_bytes())):
            items = record.history.item
            rows += [{e.key or e.nested_key[0]: json.loads(e.value_json) for e in items}] * bool(
                items
            )
    return rows
