"""How a document starts and ends."""

from collections.abc import Mapping
from typing import Any

from ruda_np.common.json_files import as_json
from ruda_np.models.base import Transformer
from ruda_np.models.hf.origin import GENERATION_FILE


def generation_files(model: Transformer, settings: Mapping[str, Any]) -> dict[str, bytes]:
    """transformers stops generating by this file, and does not ask the tokenizer."""
    if not model._origin and model.tokenizer and settings.get("eos_token_id") is None:
        return {GENERATION_FILE: as_json({"eos_token_id": model.tokenizer.eos_id})}
    return {}
