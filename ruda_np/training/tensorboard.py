"""A run's metrics as TensorBoard's event files, which tensorboardX writes."""

from typing import Any

from ruda_np.checkpoint.run_folder import EVENTS_SUFFIX, RunFolder
from ruda_np.common.extras import import_extra
from ruda_np.training.metrics import DIGEST, MEASURED, Metrics, read_metrics


def require_library() -> Any:
    return import_extra("tensorboardX", "tensorboard")


class EventLog:
    """Takes the steps after `step`. If it is the run's first, it gets the earlier ones too."""

    def __init__(self, folder: RunFolder, step: int) -> None:
        count = len(folder.event_files())
        earlier = [] if count else read_metrics(folder.path)
        self._writer = require_library().SummaryWriter(
            str(folder.path.absolute()),
            # TensorBoard then forgets the steps that a killed job logged and never saved.
            purge_step=step + 1 if count else None,
            flush_secs=10,
            # The rest of the name is only the host and the second.
            filename_suffix=f".{count:04}{EVENTS_SUFFIX}",
        )
        for metrics in earlier:
            self.write(metrics)

    def write(self, metrics: Metrics) -> None:
        for name, value in metrics.items():
            if name not in ("step", DIGEST) and value is not None:
                step = 0 if name.startswith("initial_") else metrics["step"]
                self._writer.add_scalar(_tag(name.removeprefix("initial_")), float(value), step)

    def sync(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


def _tag(name: str) -> str:
    if name.startswith("eval_"):
        return f"eval/{name.removeprefix('eval_')}"
    return f"{'machine' if name in MEASURED else 'train'}/{name}"
