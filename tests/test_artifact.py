"""The model file: a stored one must always open, and a bad one must always get a message."""

import struct
import tracemalloc
import zlib
from pathlib import Path

import brotli
import numpy as np
import pytest
import torch
import zstandard
from support import tiny_config

import train_elt as elt
from eltkit.artifact import model_byte_breakdown, read_contents

FIXTURES = Path(__file__).parent / "fixtures"
NAMES = "format1_fisher_brotli", "format1_rowwise_zstd"
HASH = elt.sha256(b"a tokenizer")


@pytest.fixture(params=NAMES)
def blob(request):
    return (FIXTURES / f"{request.param}.elt").read_bytes()


def signed(blob):
    return blob[:4] + struct.pack("<I", zlib.crc32(blob[8:])) + blob[8:]


def payload_of(blob):
    stream = blob[elt.PAYLOAD_START :]
    is_zstd = elt.read_prefix(blob).is_zstd
    return zstandard.ZstdDecompressor().decompressobj().decompress(stream) if is_zstd else brotli.decompress(stream)


def with_payload(blob, payload, size=None):
    """The same file around another payload, with a right checksum."""
    prefix = elt.read_prefix(blob)._replace(payload_bytes=len(payload) if size is None else size)
    stream = zstandard.compress(payload, 1) if prefix.is_zstd else brotli.compress(payload, quality=2)
    return signed(blob[: elt.STAMP.size] + elt.PREFIX.pack(*prefix) + stream)


def with_knobs(blob, words):
    return with_payload(blob, payload_of(blob).replace(b"\n", b" " + words + b"\n", 1))


def refusal(blob):
    """The reader's message. It must have allocated little."""
    tracemalloc.start()
    try:
        with pytest.raises(elt.UserError, match="artifact") as error:
            elt.load_model(blob)
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()
    return str(error.value)


@pytest.mark.parametrize("name", NAMES)
def test_a_stored_artifact_gives_its_stored_weights_and_logits(name):
    model = elt.load_model((FIXTURES / f"{name}.elt").read_bytes(), HASH)
    with np.load(FIXTURES / f"{name}.npz") as expected:
        weights = torch.cat([p.flatten() for _, p in sorted(model.named_parameters())])
        assert elt.sha256(weights.numpy()) == expected["weights_sha256"]
        for loops, logits in enumerate(expected["logits"], 1):
            ours = model.logits(model(torch.from_numpy(expected["tokens"]), loops))
            assert ours.numpy() == pytest.approx(logits, abs=1e-4)


def test_another_tokenizer_is_refused(blob):
    with pytest.raises(elt.UserError, match="another tokenizer"):
        elt.load_model(blob, elt.sha256(b"another"))


def test_every_truncation_extension_and_changed_byte_is_refused(blob):
    changed = [blob[:i] + bytes([blob[i] ^ 1 << i % 8]) + blob[i + 1 :] for i in range(len(blob))]
    for bad in [*(blob[:size] for size in range(len(blob))), blob + b"\n", *changed]:
        with pytest.raises(elt.UserError, match="truncated|newer format"):
            elt.load_model(bad)


def test_a_newer_format_or_a_foreign_file_is_named(blob):
    assert "newer format 2" in refusal(blob[:3] + b"\2" + blob[4:])
    assert "unknown knob 'experts'" in refusal(with_knobs(blob, b"experts=8"))
    assert "no file of this script" in refusal(b"PK\3\4" + bytes(100))


@pytest.mark.parametrize(
    "words, message",
    [
        (b"num_layers=9 model_dim=16384 mlp_mult=16 vocab_size=65536", "too short"),
        (b"bigram_vocab_size=16777216 bigram_dim=16384", "too short"),
        (b"vocab_size=2", "another model"),
        (b"vocab_size=0", "no vocabulary"),
        (b"num_layers=1000000000", "NUM_LAYERS"),
        (b"l_max=-1", "L_MAX"),
        (b"num_heads=0", "NUM_HEADS"),
        (b"model_dim=16.5", "MODEL_DIM"),
        (b"mlp_mult=nan", "MLP_MULT"),
        (b"reinject=maybe", "REINJECT"),
        (b"short_layers=a,b", "SHORT_LAYERS"),
        (b"seed=1", "unknown knob"),
        (b"a=b=c", "cannot be decoded"),
        (b"\xff", "cannot be decoded"),
        pytest.param(b"l_max=2 " * 10_000, "cannot be decoded", id="endless header"),
    ],
)
def test_an_absurd_header_is_refused(blob, words, message):
    assert message in refusal(with_knobs(blob, words))


def test_a_payload_of_the_wrong_size_is_refused(blob):
    payload = payload_of(blob)
    assert "too long" in refusal(with_payload(blob, payload + b"\0"))
    assert "too short" in refusal(with_payload(blob, payload[:-1]))
    assert "stated" in refusal(with_payload(blob, payload, len(payload) + 1))
    assert "stated" in refusal(with_payload(blob, payload, len(payload) - 1))


def test_a_decompression_bomb_is_refused(blob):
    bomb = with_payload(blob, payload_of(blob) + bytes(50_000_000))
    assert "cannot hold" in refusal(bomb)
    modest = bomb[: elt.PAYLOAD_START - 4] + struct.pack("<I", len(payload_of(blob))) + bomb[elt.PAYLOAD_START :]
    assert "stated" in refusal(signed(modest))


@pytest.mark.parametrize("base", [np.nan, np.inf, 1e4])
def test_a_step_that_is_not_finite_is_refused(blob, base):
    header, _, body = payload_of(blob).partition(b"\n")
    assert "not finite" in refusal(with_payload(blob, header + b"\n" + struct.pack("<f", base) + body[4:]))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("target", ["file", "header", "payload"])
def test_random_damage_under_a_right_checksum_gives_a_message_or_a_finite_model(blob, target):
    rng, payload, refused = np.random.default_rng(0), payload_of(blob), 0
    for _ in range(40):
        data = bytearray(blob if target == "file" else payload)
        for at in rng.integers(payload.index(b"\n") if target == "header" else len(data), size=rng.integers(1, 3)):
            alphabet = b"0123456789-.,= " if target == "header" else range(256)
            data[at : at + rng.choice([0, 1, 1, 1, 2])] = [rng.choice(list(alphabet))]
        try:
            model = elt.load_model(signed(bytes(data)) if target == "file" else with_payload(blob, bytes(data)))
            assert all(p.isfinite().all() for p in model.parameters())
        except elt.UserError:
            refused += 1
    assert refused > 10


def test_the_breakdown_accounts_for_every_byte(blob):
    parts = model_byte_breakdown(blob)
    assert sum(parts.values()) == len(blob) and all(type(size) is int and size > 0 for size in parts.values())
    assert {"embedding", "attention", "MLP", "bigram table"} < set(parts)
    header = payload_of(blob).partition(b"\n")[0] + b"\n"
    alone = elt.compress_sections([header], "zstd" if elt.read_prefix(blob).is_zstd else "brotli")
    assert parts["header"] == pytest.approx(elt.PAYLOAD_START + len(alone), abs=4)
    with pytest.raises(elt.UserError):
        model_byte_breakdown(blob[:-1])


@pytest.mark.parametrize("compressor", ["brotli", "zstd"])
def test_symbols_survive_the_container_in_little_more_than_their_entropy(compressor):
    cfg = tiny_config(vocab_size=4096, model_dim=64, compressor=compressor)
    model, rng, matrices = elt.Model(cfg), np.random.default_rng(0), []
    for weight in elt.matrices_of(model).values():
        rows, columns, row_spreads, spreads = (rng.integers(0, 6, n, np.int8) for n in [*weight.shape] * 2)
        deviations = 6 * np.exp2(np.add.outer(row_spreads, spreads - columns) / 4)
        symbols = np.abs(rng.normal(0, deviations)).astype(np.uint8)
        matrices.append(elt.Codes(np.float32([-20]), rows, columns, row_spreads, spreads, symbols))
    blob = elt.pack(elt.header_of(cfg), model, matrices, cfg, HASH)
    for ours, theirs in zip(matrices, elt.unpack(elt.read_payload(blob)[1], model.requires_grad_(False)), strict=True):
        assert all(map(np.array_equal, ours, theirs))
    parts = model_byte_breakdown(blob)
    entropy_bytes = sum(read_contents(blob, elt.layout_of(model)).entropy_bytes.values())
    assert 1 <= (parts["embedding"] + parts["attention"] + parts["MLP"]) / entropy_bytes < 1.015
