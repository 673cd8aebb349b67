"""A run's SentencePiece tokenizer, in the terms of runtimes that do not use SentencePiece."""

from __future__ import annotations

from typing import Any

import tokenizers
from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec  # type: ignore[attr-defined]
from tokenizers import Regex, decoders, normalizers, processors

from eltkit.export.conventions import BOUNDARY, CHAT_TEMPLATE
from train_elt import SPACE_MARK, Tokenizer

Piece = ModelProto.SentencePiece
SPECIAL = Piece.CONTROL, Piece.UNKNOWN


def proto_of(tokenizer: Tokenizer) -> Any:
    return ModelProto.FromString(tokenizer.proto)


def tokenizer_obstacles(tokenizer: Tokenizer) -> list[str]:
    """What keeps llama.cpp and `tokenizers` from following this tokenizer, even on plain text."""
    if tokenizer.folds_case:
        return ["CASEOPS_ENABLED=1 (needs data without CaseOps)"]
    proto = proto_of(tokenizer)
    trainer = proto.trainer_spec
    rules = {
        "is not BPE": trainer.model_type == TrainerSpec.BPE,
        "has no byte fallback": trainer.byte_fallback,
        "has no BOS": tokenizer.bos_id >= 0,
        "puts spaces at the ends of words": not trainer.treat_whitespace_as_suffix,
        "has user-defined or unused pieces": all(p.type in (Piece.NORMAL, Piece.BYTE, *SPECIAL) for p in proto.pieces),
    }
    return [f"a tokenizer that {fault} (`elt prepare` makes one that fits)" for fault in rules if not rules[fault]]


def piece_names(tokenizer: Tokenizer) -> list[str]:
    """Runtimes read a special token's name within a text as that token. So "<s>" gets a name that no text holds."""
    pieces = proto_of(tokenizer).pieces
    names = [f"<|elt:{piece.piece.strip('<>')}|>" if piece.type in SPECIAL else piece.piece for piece in pieces]
    names[tokenizer.bos_id] = BOUNDARY
    return names


def chat_template(tokenizer: Tokenizer) -> str:
    """Where the tokenizer reads a line break as a space, the template has the space, as llama.cpp would not."""
    reads_space = tokenizer.encode(["a\nb"]) == tokenizer.encode(["a b"])
    return CHAT_TEMPLATE.replace("\\n", " ") if reads_space else CHAT_TEMPLATE


def llama_cpp_caveat(tokenizer: Tokenizer) -> str:
    """llama.cpp normalises no text for a BPE vocabulary."""
    spec = proto_of(tokenizer).normalizer_spec
    if not spec.precompiled_charsmap and not spec.remove_extra_whitespaces:
        return ""
    return (
        f"this model's tokenizer normalises text ({spec.name}) and llama.cpp does not, so give llama.cpp text in NFKC "
        "with single spaces between words and no line breaks. A tokenizer from `elt prepare` needs no such care"
    )


def merges_of(scores: dict[str, float]) -> list[tuple[str, str]]:
    """SentencePiece joins any two neighbours that spell a piece, and the piece with the best score first."""
    merges = []
    for piece in sorted(scores, key=lambda piece: -scores[piece]):
        cuts = ((piece[:cut], piece[cut:]) for cut in reversed(range(1, len(piece))))
        merges += [(left, right) for left, right in cuts if left in scores and right in scores]
    return merges


def normalizer_of(tokenizer: Tokenizer) -> normalizers.Normalizer:
    spec = proto_of(tokenizer).normalizer_spec
    steps: list[Any] = []
    if spec.precompiled_charsmap:
        steps.append(normalizers.Precompiled(spec.precompiled_charsmap))
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
    if tokenizer.loses_space.any():  # the others spell this character in bytes
        steps.append(normalizers.Replace(SPACE_MARK, " "))
    if spec.add_dummy_prefix:
        steps.append(normalizers.Prepend(" "))
    return normalizers.Sequence(steps)


def fast_tokenizer(tokenizer: Tokenizer) -> tokenizers.Tokenizer:
    """For tokenizer.json. Its pieces hold real spaces, so a space and its mark stay apart."""
    proto = proto_of(tokenizer)
    names = [name.replace(SPACE_MARK, " ") for name in piece_names(tokenizer)]
    pieces = dict(zip(names, proto.pieces, strict=True))
    merges = merges_of({name: piece.score for name, piece in pieces.items() if piece.type == Piece.NORMAL})
    vocabulary = {name: token for token, name in enumerate(names)}
    fast = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, byte_fallback=True))
    fast.add_special_tokens([name for name, piece in pieces.items() if piece.type in SPECIAL])
    fast.normalizer = normalizer_of(tokenizer)
    bos = {"id": "BOS", "ids": [tokenizer.bos_id], "tokens": [BOUNDARY]}
    fast.post_processor = processors.TemplateProcessing(single="BOS $A", pair="BOS $A $B", special_tokens=[bos])
    dummy_prefix = decoders.Strip(" ", left=int(proto.normalizer_spec.add_dummy_prefix))
    fast.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse(), dummy_prefix])
    return fast
