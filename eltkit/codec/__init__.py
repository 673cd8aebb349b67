"""A range coder driven by a run's scorer: the proof that the score is a code length."""

from eltkit.codec.coder import compress, decompress
from eltkit.codec.loop import replay
from eltkit.elz import HEADER_BYTES

__all__ = ["HEADER_BYTES", "compress", "decompress", "replay"]
