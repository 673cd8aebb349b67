"""Writing and reading files: a header, and the text's range code under the run's scorer."""

from __future__ import annotations

from eltkit.codec.header import check_settings, model_hash, network_hash, settings_of, text_hash
from eltkit.codec.networks import MISFITS, Path
from eltkit.codec.range_coder import Astray, Decoder, Encoder
from eltkit.codec.scorer import Scorer, exactly
from eltkit.codec.selfcheck import check_arithmetic, check_for_writing
from eltkit.codec.text import exact_tokens, spell
from eltkit.elz import MOST_TEXT_BYTES, Fields, Settings, seal, split_body, unseal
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
    check_for_writing(run)
    settings = settings_of(run)
    scorer = Scorer(run, settings, len(tokens))
    fields = Fields(model_hash(run), text_hash(data), network_hash(scorer.network, run.model), scorer.path, len(tokens))
    encoder = Encoder(tokens)
    scorer.replay(encoder, progress, known=tokens)
    return seal(fields, settings, encoder.finish())


def decompress(run: Run, blob: bytes, progress: bool = False) -> bytes:
    """The text that `compress` was given, in this version or an earlier one, or a UserError."""
    version, body = unseal(blob)
    read = decode_format1 if version == 1 else decode
    return read(run, body, progress)


def decode_format1(run: Run, body: bytes, progress: bool) -> bytes:
    """If the script renames a weight, here is where it gets its first name back."""
    from eltkit.codec import legacy  # which alone needs constriction

    scorer = legacy.Scorer(read_settings(run.folder), run.model.state_dict(), run.tokenizer.proto, run.model_sha256)
    return legacy.decode(scorer, body, progress)


def scorer_of(run: Run, fields: Fields, settings: Settings) -> Scorer:
    """The scorer that wrote a file."""
    same_model = fields.model_hash == model_hash(run)
    require(same_model, f"the input was made with another model, whose SHA-256 begins {fields.model_hash.hex()}")
    require(fields.path <= max(Path), "the input is damaged: its header names no way to run the model")
    check_settings(settings, fields.tokens, run)
    check_arithmetic(run)
    try:
        scorer = Scorer(run, settings, fields.tokens, Path(fields.path))
        require(fields.network_hash == network_hash(scorer.network, run.model), OTHER_ARITHMETIC)
    except MISFITS:  # this script's model cannot take the encoder's path
        raise UserError(OTHER_ARITHMETIC) from None
    return scorer


@exactly()
def decode(run: Run, body: bytes, progress: bool) -> bytes:
    fields, settings, code = split_body(body)
    try:
        tokens = scorer_of(run, fields, settings).replay(Decoder(code), progress)
    except Astray:
        raise UserError(ASTRAY) from None
    data = spell(run.tokenizer, tokens.tolist())
    require(text_hash(data) == fields.text_hash, ASTRAY)
    return data
