"""The decoder of `.elz` format 1, which version 0.1.0 wrote. It is frozen: do not mend, tidy or reuse its arithmetic.

A range decoder must repeat its encoder's probabilities to the bit. So this folder has its own copy of all that made
them, and shares none of it with the live model, mixer and codec, which are free to change. It makes the same calls of
torch in the same order as that version, since another order rounds differently. The two C files are that version's
text, whole, so that a compiler makes the same machine code of them, and because a file's header holds their hash.

Only what decoding needs is kept: float32, one CPU thread, and one document.
"""

from eltkit.codec.legacy.decoder import Scorer, decode

__all__ = ["Scorer", "decode"]
