"""The record that a run on a real GPU leaves: which card, which kernels, and what came of it."""

import datetime
import json
import re
from pathlib import Path
from typing import Any

from ruda_np.backend import get_backend
from ruda_np_cuda import sources
from ruda_np_cuda.findings import card_name, versions

FOLDER = Path(__file__).with_name("records")


def write(kind: str, results: Any, folder: Path = FOLDER) -> Path:
    card = card_name(get_backend("cuda").xp)
    record = {
        "card": card,
        "software": versions(get_backend("cuda").xp),
        "kernel_sources": sources.fingerprint(),
        "date": datetime.date.today().isoformat(),
        "results": results,
    }
    path = folder / f"{kind}-{re.sub(r'[^a-z0-9]+', '-', card.lower())}.json"
    folder.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(record, indent=2) + "\n")
    return path
