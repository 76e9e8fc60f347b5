"""Decoder and encoder models: Hugging Face import and export, generation, and students."""

from ruda_np.models.chat_templates import ChatTemplate
from ruda_np.models.chatting import chat
from ruda_np.models.configs import DecoderConfig, EncoderConfig
from ruda_np.models.decoder import Decoder, DecoderCache, Features
from ruda_np.models.encoder import Encoder
from ruda_np.models.generation import Generations, generate, generate_batch, generate_text
from ruda_np.models.hf.adapters import save_adapter
from ruda_np.models.hf.saving import save, save_config
from ruda_np.models.loading import from_config, load, load_tokenizer
from ruda_np.models.mixer_check import check_mixer
from ruda_np.models.parallelize import parallelize
from ruda_np.models.parameter_groups import muon_split
from ruda_np.models.rope_scaling import RopeScaling
from ruda_np.models.students import build_student, least_damaging_layers, spread_layers
from ruda_np.models.token_shares import TokenShare
from ruda_np.models.tokenization import ByteTokenizer, Tokenizer

__all__ = [
    "ByteTokenizer",
    "ChatTemplate",
    "Decoder",
    "DecoderCache",
    "DecoderConfig",
    "Encoder",
    "EncoderConfig",
    "Features",
    "Generations",
    "RopeScaling",
    "TokenShare",
    "Tokenizer",
    "build_student",
    "chat",
    "check_mixer",
    "from_config",
    "generate",
    "generate_batch",
    "generate_text",
    "least_damaging_layers",
    "load",
    "load_tokenizer",
    "muon_split",
    "parallelize",
    "save",
    "save_adapter",
    "save_config",
    "spread_layers",
]
