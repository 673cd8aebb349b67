"""A Hugging Face model of the Llama or Qwen families, with a looped span of layers and LoRA adapters."""

from eltkit.pretrained.folder import Adapted, check_base, open_adapted, open_base
from eltkit.pretrained.model import LoopedModel

__all__ = ["Adapted", "LoopedModel", "check_base", "open_adapted", "open_base"]
