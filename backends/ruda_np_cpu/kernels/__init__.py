"""Tuned kernels. Each module replaces kernels of the portable module of the same name."""

TUNED_FAMILIES = (
    "activations", "attention", "channel_norms", "convolution", "dropout", "elementwise",
    "embedding", "logit_rows", "newton_schulz", "norms", "pooling", "recurrent", "resampling",
    "rotary", "routing", "short_conv", "softmax", "sums", "updates",
    "delta_gating", "gated_delta", "invariants", "mamba3",
)  # fmt: skip
