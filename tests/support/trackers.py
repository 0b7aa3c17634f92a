"""Reading back what wandb's and TensorBoard's files hold."""

import json
import struct
from collections import defaultdict
from types import SimpleNamespace

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray
from wandb.proto.wandb_internal_pb2 import Record

_BLOCK, _HEADER = 32768, 7
_FULL, _LAST = 1, 4


def _records(file):
    """The client keeps a LevelDB log: blocks of fragments, each with a checksum, a length and a kind."""
    data, at, fragments = file.read_bytes(), _HEADER, []
    while at < len(data):
        if (room := -at % _BLOCK) and room < _HEADER:
            at += room
            continue
        length, kind = struct.unpack_from("<4xHB", data, at)
        at += _HEADER + length
        fragments.append(data[at - length : at])
        if kind in (_FULL, _LAST):
            yield Record.FromString(b"".join(fragments))
            fragments = []


def _values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def wandb_sessions(run_dir):
    """One for each command that sent anything, the earliest first."""
    sessions = []
    for file in run_dir.glob("wandb/offline-run-*/*.wandb"):
        of_kind = defaultdict(list)
        for record in _records(file):
            kind = record.WhichOneof("record_type")
            of_kind[kind].append(getattr(record, kind))
        run = of_kind["run"][0]
        sessions.append(
            SimpleNamespace(
                run=run,
                config=_values(run.config.update),
                rows=[_values(history.item) for history in of_kind["history"]],
                axes={metric.name: metric.step_metric for metric in of_kind["metric"]},
                exit_code=of_kind["exit"][0].exit_code,
                kinds=set(of_kind),
                files=file.parent / "files",
            )
        )
    return sorted(sessions, key=lambda session: session.run.start_time.ToNanoseconds())


class Board:
    def __init__(self, folder):
        self._events = EventAccumulator(str(folder), {"scalars": 0, "tensors": 0}).Reload()
        self.tags = self._events.Tags()

    def curve(self, tag):
        return [(event.step, event.value) for event in self._events.Scalars(tag)]

    def steps(self, tag):
        return [step for step, _ in self.curve(tag)]

    def texts(self, tag):
        return {event.step: make_ndarray(event.tensor_proto) for event in self._events.Tensors(tag)}
