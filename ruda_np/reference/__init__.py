"""A float64 reference for checking other stacks: their kernels, their files and their models."""

from ruda_np.reference.catalogue import all_records, find_record
from ruda_np.reference.checking import assert_matches, check
from ruda_np.reference.models.comparing import compare_models, compare_trace
from ruda_np.reference.models.recorders import JaxRecorder, MlxRecorder, Recorder, TorchRecorder
from ruda_np.reference.models.report import ModelReport
from ruda_np.reference.models.traces import Trace
from ruda_np.reference.models.tracing import trace_model
from ruda_np.reference.rank_exchange import RanksOutOfStep
from ruda_np.reference.ranks import on_ranks
from ruda_np.reference.repetition import repeating
from ruda_np.reference.report import CaseResult, Report
from ruda_np.reference.vector_files import VectorError
from ruda_np.reference.vectors import compare_vectors, export_vectors
from ruda_np.reference.verdicts import TensorVerdict

__all__ = [
    "CaseResult",
    "JaxRecorder",
    "MlxRecorder",
    "ModelReport",
    "RanksOutOfStep",
    "Recorder",
    "Report",
    "TensorVerdict",
    "TorchRecorder",
    "Trace",
    "VectorError",
    "all_records",
    "assert_matches",
    "check",
    "compare_models",
    "compare_trace",
    "compare_vectors",
    "export_vectors",
    "find_record",
    "on_ranks",
    "repeating",
    "trace_model",
]
