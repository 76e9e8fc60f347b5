"""Records for `ops/mean_losses.py`."""

import numpy as np

from ruda_np import ops
from ruda_np.reference.records import BadInput, Case, OpRecord
from ruda_np.reference.samples import integers, normal, uniform

_ERRORS = Case("plain", {"pred": normal(3, 5), "target": normal(3, 5)})
_ERROR_CASES = [
    _ERRORS,
    Case("scalars", {"pred": normal(), "target": normal()}),
    Case("long_sum", {"pred": normal(5000, scale=9), "target": normal(5000)}, smooth=False),
    Case(
        "kinks",
        {"pred": np.array([2.0, 3, 1, 2.5]), "target": np.full(4, 2.0)},
        hard=True,
        smooth=False,
    ),
]
_BAD_PAIRS = [
    BadInput({"target": normal(5)}, r"target has shape \[5\], expected \[3, 5\]"),
    BadInput({"target": np.ones((3, 5), np.float32)}, "target has dtype float32"),
    BadInput({"pred": normal(0, 5), "target": normal(0, 5)}, "expected no empty axis"),
]
_UNBROADCAST = "No broadcasting."
_LOGITS = Case("plain", {"logits": normal(3, 5, scale=3), "target": uniform(3, 5)})

_CLASSES = Case("plain", {"logits": normal(5, 7), "targets": integers(5, below=7)})
_CLASS_CASES = [
    _CLASSES,
    _CLASSES.but("many_classes", {"logits": normal(5, 1003, scale=3)}),
    _CLASSES.but("large_offset", {"logits": normal(5, 7, scale=8, shift=1000)}, hard=True),
    _CLASSES.but(
        "hidden_classes", {"logits": normal(5, 9).with_value(np.s_[:, 7:], -np.inf)}, hard=True
    ),
    _CLASSES.but("one_class", {"logits": normal(5, 1), "targets": np.zeros(5, int)}, hard=True),
]
_BAD_CLASSES = [
    BadInput({"logits": normal(5, 7, 2)}, r"logits has shape .* expected \[N, C\]"),
    BadInput({"logits": normal(0, 7)}, "expected no empty axis"),
    BadInput({"targets": integers(4, below=7)}, r"targets has shape \[4\], expected \[5\]"),
    BadInput({"targets": uniform(5)}, "targets has dtype float64, expected integers"),
    BadInput({"targets": np.array([7, 0, 0, 0, 0])}, "targets holds 7", IndexError),
    BadInput({"targets": np.array([-100, 0, 0, 0, 0])}, "targets holds -100", IndexError),
]
_MASK = np.array([True, False, True, True, False])
_MASKED = _CLASSES.but("plain", {"mask": _MASK})

_POLICY = Case(
    "plain",
    {
        "new_logp": normal(4, 9, scale=0.2),
        "old_logp": normal(4, 9, scale=0.2),
        "advantage": normal(4, 9, shift=1),
    },
)

RECORDS = [
    *(
        OpRecord(
            op,
            _ERROR_CASES,
            _BAD_PAIRS,
            torch=torch,
            differences=_UNBROADCAST,
            constants=["target"],
        )
        for op, torch in [
            (ops.mse, "F.mse_loss"),
            (ops.l1, "F.l1_loss"),
            (ops.smooth_l1, "F.smooth_l1_loss"),
        ]
    ),
    OpRecord(
        ops.bce,
        [
            Case("plain", {"pred": uniform(3, 5, low=0.05, high=0.95), "target": uniform(3, 5)}),
            Case(
                "clipped",
                {"pred": np.array([0.0, 1, 0, 1, -1, 2]), "target": np.array([0.0, 1, 1, 0, 0, 1])},
                hard=True,
                smooth=False,
            ),
            Case("confident", {"pred": np.array([2.0**-13]), "target": np.zeros(1)}, hard=True),
        ],
        _BAD_PAIRS,
        torch="F.binary_cross_entropy",
        differences=f"{_UNBROADCAST} pred is clipped to [1e-7, 1 − 1e-7] and keeps a "
        "gradient there; "
        "PyTorch floors the logarithms at −100, and refuses pred outside [0, 1].",
        constants=["target"],
    ),
    OpRecord(
        ops.cross_entropy,
        _CLASS_CASES,
        _BAD_CLASSES,
        torch="F.cross_entropy",
        differences="The mean only, and no label is ignored by default. For class weights, "
        "smoothing or soft targets, use `nn.CrossEntropyLoss`.",
        index_axes={"targets": ("logits", -1)},
    ),
    OpRecord(
        ops.masked_cross_entropy,
        [
            *(case.but(case.name, {"mask": _MASK}) for case in _CLASS_CASES),
            _MASKED.but("valid_count", {"valid_count": 4}),
            _MASKED.but("mask_is_no_weight", {"mask": _MASK * -2.5}, hard=True),
            _MASKED.but("all_masked", {"mask": np.zeros(5, int)}, hard=True),
            _MASKED.but(
                "junk_in_masked_rows",
                {
                    "logits": normal(5, 7).with_value(1, np.nan).with_value(4, np.inf),
                    "targets": np.array([0, -100, 6, 2, 99]),
                },
                hard=True,
            ),
        ],
        [
            *_BAD_CLASSES,
            BadInput({"mask": _MASK[:4]}, r"mask has shape \[4\], expected \[5\]"),
            BadInput({"valid_count": 0}, "valid_count is 0"),
            BadInput({"valid_count": 6}, "valid_count is 6, expected at most 5"),
        ],
        torch="F.cross_entropy(ignore_index=…)",
        differences="A mask marks the ignored rows. With none kept the loss is 0, not NaN.",
        constants=["mask"],
        index_axes={"targets": ("logits", -1)},
    ),
    OpRecord(
        ops.ppo_clipped_policy,
        [
            _POLICY,
            _POLICY.but("wide_clip", {"clip_epsilon": 0.9}),
            Case(
                "on_the_boundary",
                {
                    "new_logp": np.zeros(3),
                    "old_logp": np.zeros(3),
                    "advantage": np.array([2.0, -1, 0]),
                    "clip_epsilon": 0.0,
                },
                hard=True,
                smooth=False,
            ),
            Case(
                "ratio_overflows",
                {
                    "new_logp": np.array([0.0, 0, -1]),
                    "old_logp": np.array([-100.0, -100, -1]),
                    "advantage": np.array([0.0, 1, 1]),
                },
                hard=True,
            ),
        ],
        [
            BadInput({"advantage": normal(4)}, r"advantage has shape \[4\], expected \[4, 9\]"),
            BadInput(
                {"clip_epsilon": 1.0}, "clip_epsilon is 1.0, expected .* at least 0 and below 1"
            ),
            BadInput({"clip_epsilon": -0.1}, "clip_epsilon is -0.1"),
            BadInput({"clip_epsilon": np.nan}, "clip_epsilon is nan"),
        ],
        constants=["old_logp", "advantage"],
    ),
    OpRecord(
        ops.binary_cross_entropy_with_logits,
        [
            _LOGITS,
            _LOGITS.but("each_term", {"reduction": "none"}),
            _LOGITS.but("weighted", {"weight": uniform(3, 1), "pos_weight": uniform(5, high=4)}),
            _LOGITS.but("saturated", {"logits": normal(3, 5, scale=200)}, hard=True),
        ],
        [
            BadInput({"target": uniform(5)}, r"target has shape \[5\], expected \[3, 5\]"),
            BadInput({"pos_weight": uniform(4)}, r"pos_weight has shape \[4\]"),
            BadInput({"reduction": "batchmean"}, "reduction is 'batchmean'"),
        ],
        torch="F.binary_cross_entropy_with_logits",
    ),
]
