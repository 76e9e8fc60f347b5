"""Which kernels the CUDA backend replaces, and that its forms take the calls."""

from unittest import mock

from ruda_np.backend import BFLOAT16
from ruda_np.backend.portable import updates
from ruda_np.reference import catalogue
from ruda_np.reference.evaluation import evaluate
from ruda_np_cuda.kernels import TUNED_FAMILIES
from ruda_np_cuda.self_check import Draw, Family
from tests.cuda import workloads
from tests.support.tuned import assert_replaces, replaced_kernels, tuned_calls

REPLACED = {
    "activations": "activation_forward activation_backward gated_forward gated_backward_into",
    "attention": "flash_forward flash_backward",
    "delta_gating": "gates_forward gates_backward",
    "dropout": "drop",
    "elementwise": "add subtract multiply affine copy_into",
    "embedding": "scatter_rows add_rows_into",
    "gated_delta": "scan_forward scan_backward",
    "logit_rows": "softmax_statistics kl_statistics softmax_gradient "
    "label_cross_entropy divergence_in_place head_operand",
    "mamba3": "scan_forward scan_backward",
    "newton_schulz": "orthogonalize_in_place",
    "norms": "rms_norm_forward rms_norm_backward layer_norm_forward layer_norm_backward "
    "add_norm_forward add_norm_backward rms_norm_gated_forward rms_norm_gated_backward",
    "rotary": "rotate",
    "short_conv": "short_conv_forward short_conv_backward",
    "sums": "wide_sum add_into column_sums",
    "updates": "adamw_update_each momentum_update_each direction_update_each scale_in_place "
    "scale_each copy_each euclidean_norms joint_norms",
}

# These reach the forms that share their launches with others, and so are in no self-check.
OPS = "rms_norm", "kl_logits_terms", "soft_cross_entropy_terms", "linear_cross_entropy"


def test_it_replaces_these_kernels(backend):
    assert_replaces(backend, REPLACED)
    assert sorted(TUNED_FAMILIES) == sorted(REPLACED) == sorted(workloads.families())


def test_every_form_takes_a_call(backend):
    """Nothing is launched: the other tests judge the numbers."""
    from ruda_np_cuda.launch import Launcher

    draw = Draw(backend, BFLOAT16)
    with (
        mock.patch.object(Launcher, "__call__"),
        mock.patch.object(Family, "is_trusted", return_value=True),
        tuned_calls(backend) as ran,
    ):
        for family in workloads.families().values():
            family.example(backend, draw)
        for record in map(catalogue.find_record, OPS):
            evaluate(record, record.arguments(record.cases[0], BFLOAT16), device="cuda")
        updates.scale_in_place(backend, draw(8), backend.asarray(0.5))
    assert sorted(ran) == sorted(replaced_kernels(backend))
