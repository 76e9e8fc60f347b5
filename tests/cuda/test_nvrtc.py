"""NVIDIA's own compiler takes every kernel, and keeps the common sizes in registers."""

import re
import sys
from unittest import mock

import pytest
from cupy_backends.cuda.libs import nvrtc

from ruda_np import ops
from ruda_np.backend import as_dtype
from ruda_np.backend.portable import activations
from ruda_np.reference.evaluation import evaluate
from ruda_np_cuda import sources
from ruda_np_cuda.self_check import Draw, Family
from tests.cuda import workloads
from tests.cuda.support import emulated_only
from tests.cuda.workloads import record_and_case

pytestmark = emulated_only  # on a GPU, every other test compiles

ARCHITECTURES = ["sm_80", "sm_90"]
CUPY_OPTIONS = ("-ftz=true", "--device-as-default-execution-space")


@pytest.fixture(autouse=True, scope="module")
def _loaded_compiler():
    """The binding finds its library through the real CuPy."""
    from tests.cuda.stand_in import real

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "cupy", real.cupy)
        nvrtc.getVersion()


def compile_log(source, architecture):
    program = nvrtc.createProgram(source, "kernel.cu", [], [])
    options = (*sources.COMPILER_OPTIONS, *CUPY_OPTIONS, f"-arch={architecture}")
    try:
        nvrtc.compileProgram(program, [*options, "--ptxas-options=-v"])
        return nvrtc.getProgramLog(program)
    except nvrtc.NVRTCError:
        pytest.fail(nvrtc.getProgramLog(program))
    finally:
        nvrtc.destroyProgram(program)


def sources_of(work):
    """The sources, as specialised, of the kernels that `work()` would launch."""
    from ruda_np_cuda.launch import Launcher

    with (
        mock.patch.object(Launcher, "__call__", autospec=True) as spy,
        mock.patch.object(Family, "is_trusted", return_value=True),
    ):
        work()
    return {call.args[0].source for call in spy.call_args_list}


def sources_of_case(op, name, dtype):
    record, case = record_and_case(op, name)
    with workloads.on_the_ops_own_kernels():
        return sources_of(lambda: evaluate(record, record.arguments(case, dtype), device="cuda"))


def assert_compiles(found, architecture, *, may_spill=False):
    assert found, "no kernel was launched"
    for source in found:
        log = compile_log(source, architecture)
        assert "warning" not in log, log
        # The stack also holds any array that is indexed by a variable.
        stacks = re.findall(r"properties for (\w+)\s.*?(\d+) bytes stack frame", log)
        assert stacks, log
        assert {name for name, _ in stacks} == sources.kernels_in(source).keys()
        assert may_spill or all(size == "0" for _, size in stacks), log


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_every_kernel(backend, dtype, architecture):
    """The self-checks have heads of 128."""
    examples = [family.example for family in workloads.families().values()]
    found = sources_of(lambda: [each(backend, Draw(backend, as_dtype(dtype))) for each in examples])
    if dtype != "float32":
        every_kernel = sources.kernels_in(
            "".join(x.read_text() for x in sources.FOLDER.glob("*.cu"))
        )
        assert sources.kernels_in("".join(found)).keys() == every_kernel.keys()
    assert_compiles(found, architecture)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize(
    ("op", "name", "dtype"),
    [
        ("chunk_gated_delta_rule", "heads of 64", "bfloat16"),
        ("chunk_gated_delta_rule", "heads of 64", "float32"),
        ("chunk_gated_delta_rule", "odd heads", "float16"),
        ("chunk_gated_delta_rule", "KDA, odd heads", "bfloat16"),
        ("mamba3_siso", "the usual sizes", "bfloat16"),
        ("mamba3_mimo", "small", "bfloat16"),
        ("flash_attention", "causal", "bfloat16"),
        ("flash_attention", "heads of 128, grouped", "bfloat16"),
        ("rms_norm", "wide", "bfloat16"),
        ("rms_norm", "wide and odd", "float32"),
        ("short_conv", "1 taps", "bfloat16"),
        ("short_conv", "8 taps", "bfloat16"),
    ],
)
def test_other_sizes(op, name, dtype, architecture):
    assert_compiles(sources_of_case(op, name, dtype), architecture)


@pytest.mark.parametrize(
    ("op", "dtype"),
    [
        ("chunk_gated_delta_rule", "bfloat16"),
        ("chunk_gated_delta_rule", "float32"),
        ("flash_attention", "bfloat16"),
    ],
)
def test_heads_of_256(op, dtype):
    assert_compiles(sources_of_case(op, "heads of 256", dtype), "sm_90", may_spill=True)


@pytest.mark.parametrize("name", [None, *activations.FUNCTIONS])
def test_elementwise_kernels_move_16_bytes_at_once(backend, name):
    x = backend.zeros((4, 8), as_dtype("bfloat16"))
    (source,) = sources_of(
        lambda: activations.activation_forward(backend, name, x, 0.0) if name else ops.add(x, x)
    )
    program = nvrtc.createProgram(source, "kernel.cu", [], [])
    nvrtc.compileProgram(program, [*sources.COMPILER_OPTIONS, *CUPY_OPTIONS, "-arch=compute_80"])
    assert set(re.findall(r"st\.global\.(\w+)", nvrtc.getPTX(program).decode())) == {"v4"}


def test_the_checks_fail_where_the_portable_forms_run():
    with pytest.raises(AssertionError, match="no kernel was launched"):
        assert_compiles(sources_of(lambda: None), "sm_90")
    with pytest.raises(AssertionError, match=r"only \['activations"):  # its tanh is launched
        sources_of_case("mamba3_mimo", "rank 3", "bfloat16")


def test_kda_with_heads_of_64_spills_next_to_nothing():
    found = sources_of_case("chunk_gated_delta_rule", "KDA, heads of 64", "bfloat16")
    assert_compiles(found, "sm_80")
    logs = "".join(compile_log(source, "sm_90") for source in found)
    assert max(map(int, re.findall(r"(\d+) bytes spill stores", logs))) <= 4


@pytest.mark.parametrize("name", ["KDA, heads of 256", "KDA, four slices of keys"])
def test_the_widest_heads_of_kda(name):
    found = sources_of_case("chunk_gated_delta_rule", name, "bfloat16")
    assert_compiles(found, "sm_90", may_spill=True)


def test_the_widest_heads_of_mamba():
    found = sources_of_case("mamba3_siso", "wide heads", "bfloat16")
    assert_compiles(found, "sm_90", may_spill=True)
