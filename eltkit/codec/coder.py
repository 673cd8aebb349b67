"""Writing and reading files: a header, and the text's range code under the run's scorer."""

from __future__ import annotations

from eltkit.codec import legacy
from eltkit.codec.header import knobs_hash, model_hash, network_hash, text_hash
from eltkit.codec.networks import MISFITS, Path
from eltkit.codec.range_coder import Astray, Decoder, Encoder
from eltkit.codec.scorer import Scorer, exactly
from eltkit.codec.selfcheck import check_arithmetic
from eltkit.codec.text import exact_tokens, spell
from eltkit.elz import FIELDS, MOST_TEXT_BYTES, Fields, least_code_bytes, seal, unseal
from eltkit.runs import Run
from eltkit.runs.folder import read_settings
from train_elt import UserError, require

ASTRAY = "decoding did not restore the text, so nothing was written: the input is damaged, or the script was edited"
OTHER_ARITHMETIC = (
    "the input was made with this model, but by a script that orders its arithmetic in another way: "
    "add --run-script if it was made with that, and leave it out if it was not"
)


@exactly()
def compress(run: Run, data: bytes, progress: bool = False) -> bytes:
    """The code of some UTF-8 text, which any machine can decode with the same run."""
    require(len(data) <= MOST_TEXT_BYTES, f"the text has more than the limit of {MOST_TEXT_BYTES:,} bytes: split it")
    tokens = exact_tokens(run.tokenizer, data)
    check_arithmetic(for_writing=True)
    scorer = Scorer(run, len(tokens))
    fields = Fields(
        model_hash(run), knobs_hash(scorer), scorer.path, network_hash(scorer), len(tokens), text_hash(data)
    )
    encoder = Encoder(tokens)
    scorer.replay(encoder, progress, known=tokens)
    code = encoder.finish().ljust(least_code_bytes(len(tokens)), b"\0")  # the decoder reads zeros past the end anyway
    return seal(FIELDS.pack(*fields) + code)


def decompress(run: Run, blob: bytes, progress: bool = False) -> bytes:
    """The text that `compress` was given, in this version or an earlier one, or a UserError."""
    version, body = unseal(blob)
    if version == 1:
        return legacy.decode(legacy_scorer(run), body, progress)
    return decode(run, body, progress)


def legacy_scorer(run: Run) -> legacy.Scorer:
    """If the script renames a weight, here is where it gets its first name back."""
    return legacy.Scorer(read_settings(run.folder), run.model.state_dict(), run.tokenizer.proto, run.model_sha256)


def scorer_of(run: Run, fields: Fields) -> Scorer:
    """The scorer that wrote a file."""
    same_model = fields.model_hash == model_hash(run)
    require(same_model, f"the input was made with another model, whose SHA-256 begins {fields.model_hash.hex()}")
    require(fields.path <= max(Path), "the input is damaged: its header names no way to run the model")
    check_arithmetic(for_writing=False)
    try:
        scorer = Scorer(run, fields.tokens, Path(fields.path))
        same_knobs = fields.knobs_hash == knobs_hash(scorer)
        require(same_knobs, "the input was made with this model under other EVAL_, PPM_ or CACHE_ knobs")
        require(fields.network_hash == network_hash(scorer), OTHER_ARITHMETIC)
    except MISFITS:  # this script's model cannot take the encoder's path
        raise UserError(OTHER_ARITHMETIC) from None
    return scorer


@exactly()
def decode(run: Run, body: bytes, progress: bool) -> bytes:
    fields = Fields(*FIELDS.unpack_from(body))
    try:
        tokens = scorer_of(run, fields).replay(Decoder(body[FIELDS.size :]), progress)
    except Astray:
        raise UserError(ASTRAY) from None
    data = spell(run.tokenizer, tokens.tolist())
    require(text_hash(data) == fields.text_hash, ASTRAY)
    return data
