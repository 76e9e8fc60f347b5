"""Which kernels the CPU backend replaces. tests/cpu/test_catalogue_in_pieces.py sees them run."""

from ruda_np.backend import get_backend
from tests.support.tuned import assert_replaces, replaced_kernels

REPLACED = {
    "activations": "activation_forward activation_backward gated_forward gated_backward_into",
    "attention": "flash_forward flash_backward",
    "channel_norms": "channel_norm_forward channel_norm_backward channel_moments "
    "batch_norm_forward batch_norm_backward",
    "convolution": "convolve convolve_transposed correlate channel_sums",
    "delta_gating": "gates_forward gates_backward",
    "dropout": "drop",
    "elementwise": "add subtract multiply affine copy_into",
    "embedding": "take_rows scatter_rows add_rows_into",
    "gated_delta": "scan_forward scan_backward",
    "invariants": "largest_magnitude fixed_point_sum position_hash unsign_zeros",
    "logit_rows": "softmax_statistics kl_statistics softmax_gradient "
    "divergence_in_place head_operand",
    "mamba3": "scan_forward scan_backward",
    "newton_schulz": "orthogonalize_in_place",
    "norms": "rms_norm_forward rms_norm_backward layer_norm_forward layer_norm_backward "
    "add_norm_forward add_norm_backward rms_norm_gated_forward rms_norm_gated_backward",
    "pooling": "max_pool_forward max_pool_backward",
    "recurrent": "rnn_states rnn_gradients gru_states gru_gradients lstm_states lstm_gradients",
    "resampling": "resample",
    "rotary": "rotate",
    "routing": "largest_columns sum_routes spread_routes route_products",
    "short_conv": "short_conv_forward short_conv_backward",
    "softmax": "softmax_forward masked_softmax_forward softmax_backward log_softmax_forward "
    "log_softmax_backward",
    "sums": "wide_sum add_into column_sums",
    "updates": "adamw_update momentum_update direction_update scale_in_place euclidean_norms",
}


def test_the_cpu_backend_replaces_these_kernels():
    assert_replaces(get_backend("cpu"), REPLACED)


def test_the_portable_backend_replaces_none():
    assert not replaced_kernels(get_backend("portable"))
