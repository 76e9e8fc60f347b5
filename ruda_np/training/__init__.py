"""The training loop, for any model, loss, data and optimizer, on any number of ranks."""

from ruda_np.data.batches import TextBatch
from ruda_np.data.datasets import Dataset, as_dataset
from ruda_np.data.examples import PairBatch
from ruda_np.data.text import load_text
from ruda_np.training.alignment import Alignment, align_layers
from ruda_np.training.damage import layer_damage
from ruda_np.training.evaluation import evaluate
from ruda_np.training.frozen import FrozenModel, load_frozen
from ruda_np.training.metrics import read_metrics
from ruda_np.training.objectives import distillation_loss, next_token_loss
from ruda_np.training.passkey import Recall, passkey_recall
from ruda_np.training.preferences import preference_loss
from ruda_np.training.recording import TrainingFailed
from ruda_np.training.signals import Interrupted
from ruda_np.training.trainer import Trainer

__all__ = [
    "Alignment",
    "Dataset",
    "FrozenModel",
    "Interrupted",
    "PairBatch",
    "Recall",
    "TextBatch",
    "Trainer",
    "TrainingFailed",
    "align_layers",
    "as_dataset",
    "distillation_loss",
    "evaluate",
    "layer_damage",
    "load_frozen",
    "load_text",
    "next_token_loss",
    "passkey_recall",
    "preference_loss",
    "read_metrics",
]
