"""The range coder against the run's own score, and `elt compress` and `elt decompress` as commands."""

import dataclasses
import io
import math
import os
import zlib

import numpy as np
import pytest
import sentencepiece as spm
import torch
from support import random_model, run_tiny, write_shard

pytest.importorskip("constriction")
pytest.importorskip("tqdm")

import train_elt as elt
from eltkit import codec, elz
from eltkit.cli import dispatch
from eltkit.codec import HEADER_BYTES, coder, compress, decompress
from eltkit.runs import open_run

TEXT = "".join(f"def power_{n}(x):\n    return x ** {n * n}  # naïve\n\n" for n in range(60)).encode()
LEARNING = {"eval_seq_len": 8, "ttt_enabled": True, "ttt_optimizer": "adam", "ttt_lr": 3e-3, "ttt_chunk_tokens": 100}


@pytest.fixture(scope="module")
def run(tiny_run):
    return open_run(tiny_run)


@pytest.fixture(scope="module")
def blob(run):
    return compress(run, TEXT[:100])


def with_knobs(run, **knobs):
    return dataclasses.replace(run, cfg=dataclasses.replace(run.cfg, **knobs))


def distributions(run, tokens):
    seen = []
    codec.replay(run, len(tokens), lambda probs: seen.append(probs) or tokens[len(seen) - 1])
    return np.array(seen)


def resealed(blob):
    return blob[:4] + zlib.crc32(blob[8:]).to_bytes(4, "little") + blob[8:]


@pytest.mark.parametrize(
    "knobs",
    [
        {"eval_seq_len": 8, "ppm_enabled": False, "eval_l": 1},
        {"eval_seq_len": 40, "eval_stride": 24, "cache_enabled": True},
        LEARNING,
        LEARNING | {"ppm_enabled": False, "ttt_optimizer": "sgd", "ttt_lr": 0.1, "ttt_epochs": 2, "eval_stride": 8},
    ],
)
def test_each_token_costs_what_the_headline_charges(run, knobs):
    run, tokens = with_knobs(run, **knobs), run.tokenizer.stream([TEXT.decode()])[:300]
    expected = elt.headline_nats(run.model, run.cfg, run.tokenizer, tokens, elt.World(), elt.Log())[0]
    nats = -np.log(distributions(run, tokens[1:].tolist())[np.arange(len(expected)), tokens[1:]])
    np.testing.assert_allclose(nats, expected, atol=5e-3)


def test_the_size_is_the_total_that_the_script_reports(run, tiny_run, tmp_path):
    write_shard(tmp_path / "text_val_000000.bin", run.tokenizer.stream([TEXT.decode()]))
    result = run_tiny(tmp_path / "run", tmp_path, ARTIFACT=tiny_run / "model.elt")
    reported = result["val_loss"] * result["val_tokens"] / math.log(2) / 8
    assert HEADER_BYTES <= 64
    assert -1 <= len(compress(run, TEXT)) - HEADER_BYTES - reported <= 8, "the coder ends on a whole 32-bit word"


def test_probabilities_do_not_depend_on_the_thread_count(run):
    wide = random_model(vocab_size=run.tokenizer.size, model_dim=128, l_max=1, num_layers=2)
    run = dataclasses.replace(with_knobs(run, **LEARNING | {"ttt_chunk_tokens": 300}, l_max=1), model=wide)
    tokens, results, before = run.tokenizer.encode([TEXT.decode()])[0][:360], [], torch.get_num_threads()
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(distributions(run, tokens))
            assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(before)
    assert np.array_equal(*results)


def test_a_round_trip_with_test_time_training_leaves_the_run_as_it_was(run):
    run = with_knobs(run, **LEARNING)
    assert decompress(run, compress(run, TEXT[:500])) == TEXT[:500]


@pytest.mark.parametrize(
    "text",
    ["", "a", " ", "\0a\0\0", "\u2581 \u2581\u2581a", "a\r\nb\r\n\r", "\ufeffa", "  a\t \n\n ", "<s></s><unk><0x41>",
     "e\u0301\ufb01\ufffd\u2585\U0001f600\U0010ffff日本"],
    ids=ascii,
)  # fmt: skip
def test_any_text_comes_back_exactly(run, text):
    assert decompress(run, compress(run, text.encode())) == text.encode()


def test_bytes_that_are_not_utf8_are_refused(run):
    with pytest.raises(elt.UserError, match="not UTF-8 text: byte 3 is 0xe9"):
        compress(run, "café!".encode("latin-1"))


def test_a_lossy_tokenizer_takes_only_text_that_it_keeps(run):
    proto = io.BytesIO()
    spm.SentencePieceTrainer.train(
        sentence_iterator=iter(["a cat sat on a mat"] * 9), model_writer=proto, vocab_size=30, hard_vocab_limit=False,
        minloglevel=2,
    )  # fmt: skip
    tokenizer = elt.Tokenizer(proto.getvalue())
    run = dataclasses.replace(run, tokenizer=tokenizer, model=random_model(vocab_size=tokenizer.size))
    assert decompress(run, compress(run, b"a cat on a mat")) == b"a cat on a mat"
    with pytest.raises(elt.UserError, match=r"lossy.*line 1, '\\nsat' would come back as ' sat'"):
        compress(run, b"a cat\nsat")
    for text in (b" a", b"a ", b"a  cat", b"a dog"):
        with pytest.raises(elt.UserError, match="lossy"):
            compress(run, text)


def test_every_damage_is_refused(run, blob):
    flipped = [blob[:at] + bytes([blob[at] ^ 4]) + blob[at + 1 :] for at in range(len(blob))]
    for damaged in [*flipped, *(blob[:at] for at in range(len(blob))), blob + b"\0" * 4, TEXT]:
        with pytest.raises(elt.UserError, match="damaged|truncated"):
            decompress(run, damaged)


@pytest.mark.parametrize("words", [b"\x55" * 40, b"\xff" * 40, b"", b"\0"])
def test_wrong_text_is_never_returned_even_if_the_file_looks_whole(run, blob, words):
    with pytest.raises(elt.UserError, match="did not restore the text"):
        decompress(run, resealed(blob[:HEADER_BYTES] + words))


def claiming(tokens, blob, version=2):
    """A file of 1 KB with a true checksum and a false count."""
    code = np.random.default_rng(0).bytes(1024 - HEADER_BYTES)
    return resealed(b"ELZ" + bytes([version]) + blob[4:24] + tokens.to_bytes(4, "little") + blob[28:40] + code)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("tokens", [4 * 10**9, 5 * 10**7])
def test_a_count_that_the_code_cannot_hold_is_refused_before_decoding(run, blob, tokens, version):
    with pytest.raises(elt.UserError, match=f"claims {tokens:,} tokens in 1,024 bytes, and the limit is"):
        decompress(run, claiming(tokens, blob, version))


def test_decoding_stops_where_the_code_ends(run, blob, monkeypatch):
    seen = []
    monkeypatch.setattr(coder, "categorical", lambda probs, exact=coder.categorical: seen.append(1) or exact(probs))
    with pytest.raises(elt.UserError, match="did not restore the text"):
        decompress(run, resealed(claiming(20_000, blob)[:100]))
    assert len(seen) < 2000


def test_a_text_that_compresses_beyond_the_limit_is_padded_and_restored(run, blob, monkeypatch):
    monkeypatch.setattr(elz, "FREE_TOKENS", 1)
    monkeypatch.setattr(elz, "TOKENS_A_BYTE", 0.1)
    padded = compress(run, TEXT[:100])
    assert len(padded) > len(blob) and decompress(run, padded) == TEXT[:100]


@pytest.mark.parametrize("command", ["compress", "decompress"])
def test_a_huge_file_is_refused_unread(tiny_run, tmp_path, capsys, command):
    (tmp_path / "huge").touch()
    os.truncate(tmp_path / "huge", 10**11)
    assert dispatch([command, str(tiny_run), str(tmp_path / "huge"), str(tmp_path / "out")]) == 1
    assert "more than the limit" in capsys.readouterr().err


def test_the_format_is_2_and_a_later_one_is_named(run, blob):
    assert blob.startswith(b"ELZ\x02")
    with pytest.raises(elt.UserError, match="format 3.*newer elt"):
        decompress(run, b"ELZ\x03" + blob[4:])


def test_another_model_and_other_knobs_are_named(run, blob):
    with pytest.raises(elt.UserError, match=f"another model, whose SHA-256 begins {run.model_sha256[:16]}"):
        decompress(dataclasses.replace(run, model_sha256="0" * 64), blob)
    with pytest.raises(elt.UserError, match="other EVAL_, PPM_"):
        decompress(with_knobs(run, ppm_order=2), blob)


def test_another_platform_is_blamed_only_if_it_rounds_differently(run, blob, monkeypatch):
    monkeypatch.setattr(torch, "__version__", "9.9")
    assert decompress(run, blob) == TEXT[:100]
    monkeypatch.setattr(coder, "categorical", lambda probs, exact=coder.categorical: exact(probs**1.01))
    with pytest.raises(elt.UserError, match="another version of torch"):
        decompress(run, blob)


def test_a_network_that_diverges_is_an_error(run):
    with pytest.raises(elt.UserError, match="not finite"):
        compress(with_knobs(run, **LEARNING | {"ttt_lr": 1e30}), TEXT[:500])


def test_the_commands_round_trip_and_overwrite_nothing(tiny_run, tmp_path, capsys):
    def fails(command, source, target, problem, *more):
        before = {path: path.read_bytes() for path in tmp_path.iterdir()}
        assert dispatch([command, str(tiny_run), str(source), str(target), *more]) == 1
        assert problem in capsys.readouterr().err
        assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before

    text, packed, back = (tmp_path / name for name in ("a.elz.partial", "a.elz", "back.txt"))
    text.write_bytes(b"\xef\xbb\xbfone\r\ntwo\r\n")
    assert dispatch(["compress", str(tiny_run), str(text), str(packed)]) == 0
    assert f"13 bytes to {packed.stat().st_size}" in capsys.readouterr().out
    back.write_bytes(b"mine")
    fails("compress", text, back, "exists already")
    fails("decompress", packed, back, "exists already")
    fails("decompress", text, back, "not made by", "--force")
    fails("compress", text, text, "same file", "--force")
    fails("compress", text, tmp_path, "no plain file", "--force")
    fails("compress", text, tmp_path / "absent" / "a", "cannot be written")
    fails("compress", tmp_path / "absent", tmp_path / "new", "cannot be read")
    assert dispatch(["decompress", str(tiny_run), str(packed), str(back), "--force"]) == 0
    assert back.read_bytes() == text.read_bytes() == b"\xef\xbb\xbfone\r\ntwo\r\n"
