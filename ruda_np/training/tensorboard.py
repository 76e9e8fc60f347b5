"""A run's metrics as TensorBoard's event files, from tensorboardX's messages.

Its own writer is not used: that has a thread, which dies of a full disk and then blocks the run.
"""

import socket
import struct
import time
from typing import Any

from ruda_np.checkpoint.run_folder import EVENTS_SUFFIX, RunFolder
from ruda_np.common.extras import import_extra
from ruda_np.common.files import Log
from ruda_np.training.metrics import DIGEST, MEASURED, Metrics, read_metrics


def require_library() -> Any:
    return import_extra("tensorboardX", "tensorboard")


class EventLog(Log):
    """Takes the steps after `step`. If it is the run's first, it gets the earlier ones too."""

    def __init__(self, folder: RunFolder, step: int) -> None:
        self._library, count = require_library(), len(folder.event_files())
        earlier = [] if count else read_metrics(folder.path)
        name = f"events.out.tfevents.{int(time.time())}.{socket.gethostname()}.{count:04}"
        super().__init__(folder.path / f"{name}{EVENTS_SUFFIX}")
        self.append(self._record(file_version="brain.Event:2"))
        if count:  # TensorBoard then forgets the steps that a killed job logged and never saved
            self.append(self._record(step=step + 1, session_log={"status": "START"}))
        for metrics in earlier:
            self.write(metrics)

    def write(self, metrics: Metrics) -> None:
        records = []
        for name, value in metrics.items():
            if name not in ("step", DIGEST) and value is not None:
                step = 0 if name.startswith("initial_") else metrics["step"]
                tag = _tag(name.removeprefix("initial_"))
                summary = self._library.summary.scalar(tag, float(value))
                records.append(self._record(step=step, summary=summary))
        self.append(b"".join(records))

    def _record(self, **fields: Any) -> bytes:
        """An event as a TFRecord: its length and its bytes, each followed by a checksum."""
        event = self._library.proto.event_pb2.Event(wall_time=time.time(), **fields)
        data, checksum = event.SerializeToString(), self._library.record_writer.masked_crc32c
        parts = struct.pack("<Q", len(data)), data
        return b"".join(part + struct.pack("<I", checksum(part)) for part in parts)


def _tag(name: str) -> str:
    if name.startswith("eval_"):
        return f"eval/{name.removeprefix('eval_')}"
    return f"{'machine' if name in MEASURED else 'train'}/{name}"
