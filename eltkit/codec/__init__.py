"""A range coder driven by a run's scorer: files that decode anywhere, and the proof that a score is a code length."""

from eltkit.codec.coder import compress, decompress
from eltkit.codec.proof import prove
from eltkit.codec.scorer import replay
from eltkit.elz import HEADER_BYTES

__all__ = ["HEADER_BYTES", "compress", "decompress", "prove", "replay"]
