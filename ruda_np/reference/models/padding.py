"""A batch that is padded under an `attention_mask`, as the documents that our decoder takes."""

import dataclasses

import numpy as np

from ruda_np import nn
from ruda_np.backend import HostArray
from ruda_np.models.decoder import Decoder
from ruda_np.ops import checks as check
from ruda_np.reference.models.traces import Trace

_MASK = "attention_mask"
_IGNORED = -100


def as_documents(model: nn.Module, trace: Trace) -> tuple[Trace, HostArray | None]:
    """The trace with each run of padding as a document apart, and [B, T] of which are tokens."""
    keywords = dict(trace.keywords)
    if not isinstance(model, Decoder) or keywords.get(_MASK) is None or not trace.inputs:
        return trace, None
    mask = check.host_array("trace", _MASK, keywords.pop(_MASK))
    shape = check.host_array("trace", "ids", trace.inputs[0]).shape
    if mask.shape != shape or mask.ndim != 2:
        raise ValueError(
            f"{_MASK} has shape {list(mask.shape)}, expected [B, T] as the ids, {list(shape)}; "
            "after decoding it covers all the tokens that were fed"
        )
    is_token = mask == 1
    starts = np.diff(is_token, axis=1, prepend=~is_token[:, :1])
    if not (is_token | (mask == 0)).all() or ((starts & is_token).sum(axis=1) != 1).any():
        raise ValueError(f"{_MASK}: expected one run of 1s in each row, with 0s before or after it")
    if is_token.all():
        return dataclasses.replace(trace, keywords=keywords), None
    if keywords.get("cu_seqlens") is not None:
        raise ValueError(f"{_MASK} is given with cu_seqlens, expected one of them")
    if keywords.get("labels") is not None:
        labels = check.host_integers("trace", "labels", keywords["labels"])
        check.shape("trace", "labels", labels, shape)
        unusable = ~is_token
        if keywords.get("shift", True):
            unusable, labels = (unusable | starts)[:, 1:], labels[:, 1:]
        if (labels[unusable] != _IGNORED).any():
            raise ValueError(
                "the loss counts padding, whose values are arbitrary; expected labels of "
                f"{_IGNORED} where {_MASK} is 0, and at the first token after padding"
            )
    keywords["cu_seqlens"] = np.append(np.flatnonzero(starts), starts.size)
    return dataclasses.replace(trace, keywords=keywords), is_token
