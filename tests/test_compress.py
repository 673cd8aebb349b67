"""The range coder against the run's own score, and `elt compress` and `elt decompress` as commands."""

import dataclasses
import io
import math
import os
import zlib

import edits
import numpy as np
import pytest
import sentencepiece as spm
import torch
from support import random_model, run_tiny, write_shard

pytest.importorskip("tqdm")

import train_elt as elt
from eltkit import codec, elz
from eltkit.cli import dispatch
from eltkit.codec import HEADER_BYTES, compress, decompress, proof, prove, range_coder
from eltkit.codec.predictor import Predictor
from eltkit.codec.scorer import with_pairs
from eltkit.commands.compress import compress_with_notes
from eltkit.runs import open_run

TEXT = "".join(f"def power_{n}(x):\n    return x ** {n * n}  # naïve\n\n" for n in range(60)).encode()
LEARNING = {"eval_seq_len": 8, "ttt_enabled": True, "ttt_optimizer": "adam", "ttt_lr": 3e-3, "ttt_chunk_tokens": 100}
LORA = {"eval_seq_len": 8, "ttt_enabled": True, "ttt_lora_rank": 2, "ttt_lora_lr": 3e-3, "ttt_chunk_size": 7}


@pytest.fixture(scope="module")
def run(tiny_run):
    return open_run(tiny_run)


@pytest.fixture(scope="module")
def blob(run):
    return compress(run, TEXT[:100])


def with_knobs(run, **knobs):
    return dataclasses.replace(run, cfg=dataclasses.replace(run.cfg, **knobs))


def with_edit(run, folder, edit):
    """The same weights in an edited script."""
    model = edits.edited_script(folder, edit).Model(run.cfg).requires_grad_(False).eval()
    model.load_state_dict(run.model.state_dict())
    return dataclasses.replace(run, model=model)


def charged_nats(replay, run, tokens):
    nats = []

    def charge(probs):
        token = int(tokens[len(nats) + 1])
        nats.append(-math.log(probs[token]))
        return token

    replay(run, len(tokens) - 1, charge)
    return nats


def headline(run, tokens):
    return elt.headline_nats(run.model, run.cfg, run.tokenizer, tokens, elt.World(), elt.Log()).headline


def resealed(blob):
    return blob[:4] + zlib.crc32(blob[8:]).to_bytes(4, "little") + blob[8:]


@pytest.mark.parametrize(
    "knobs",
    [
        {"eval_seq_len": 8, "ppm_enabled": False, "eval_l": 1},
        {"eval_seq_len": 40, "eval_stride": 24, "cache_enabled": True},
        LEARNING,
    ],
)
def test_a_file_charges_each_token_what_the_headline_does_without_test_time_training(run, knobs):
    run, tokens = with_knobs(run, **knobs), run.tokenizer.stream([TEXT.decode()])[:300]
    expected = headline(with_knobs(run, ttt_enabled=False), tokens)
    np.testing.assert_allclose(charged_nats(codec.replay, run, tokens), expected, atol=5e-3)


@pytest.mark.parametrize(
    ("knobs", "length"),
    [
        (LEARNING, 300),
        (
            LEARNING | {"ppm_enabled": False, "ttt_optimizer": "sgd", "ttt_lr": 0.1, "ttt_epochs": 2, "eval_stride": 8},
            300,
        ),
        (LORA | {"ttt_piece_tokens": 30}, 70),
    ],
)
def test_the_proof_charges_each_token_what_the_whole_headline_does(run, knobs, length):
    shape = {"vocab_size": run.tokenizer.size, "ngram_heads": (1, 2), "token_shift": True}
    run = dataclasses.replace(with_knobs(run, **knobs, **shape), model=random_model(**shape))
    tokens = run.tokenizer.stream([TEXT.decode()])[:length]
    expected = headline(run, tokens)
    assert np.abs(expected - headline(with_knobs(run, ttt_enabled=False), tokens)).max() > 0.05
    np.testing.assert_allclose(charged_nats(proof.replay_headline, run, tokens), expected, atol=5e-3)


def test_the_size_is_the_total_that_the_script_reports(run, tiny_run, tmp_path):
    write_shard(tmp_path / "text_val_000000.bin", run.tokenizer.stream([TEXT.decode()]))
    result = run_tiny(tmp_path / "run", tmp_path, ARTIFACT=tiny_run / "model.elt")
    reported = result["val_loss"] * result["val_tokens"] / math.log(2) / 8
    assert HEADER_BYTES <= 64
    assert -1 <= len(compress(run, TEXT)) - HEADER_BYTES - reported <= 1.2, "the coder ends on a whole byte"


def test_the_thread_count_is_left_as_it_was(run, blob):
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        assert compress(run, TEXT[:100]) == blob
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize(("knobs", "length"), [(LEARNING, 400), (LORA, 30)])
def test_the_proof_makes_a_round_trip_with_test_time_training_and_leaves_the_run_as_it_was(run, blob, knobs, length):
    code_bytes, score_bytes = prove(with_knobs(run, **knobs), TEXT[:length])
    assert code_bytes == pytest.approx(score_bytes, abs=1.2)
    assert compress(run, TEXT[:100]) == blob


def test_the_proof_fails_for_a_score_that_no_decoder_can_reach(run, monkeypatch):
    score = elt.Mixer.score
    monkeypatch.setattr(elt.Mixer, "score", lambda *arguments: 0.9 * score(*arguments))
    with pytest.raises(elt.UserError, match="the proof failed: the script scores the text at"):
        prove(run, TEXT[:100])


def test_a_model_with_no_exact_kernel_writes_no_file_and_is_still_proved(run, tmp_path):
    run = with_edit(run, tmp_path, edits.in_block("pass", "x = x + 0.1 * x.erfc()"))
    with pytest.raises(elt.UserError, match="uses erfc,.*--prove"):
        compress(run, TEXT[:30])
    code_bytes, score_bytes = prove(run, TEXT[:30])
    assert code_bytes == pytest.approx(score_bytes, abs=1.2)


@pytest.mark.parametrize("sharpness", [0, 3, 300])
def test_the_range_coder_spends_the_tokens_bits_and_at_most_a_byte_more(sharpness):
    generator = np.random.default_rng(0)
    rows = torch.from_numpy(generator.normal(size=(3000, 9)) * sharpness).softmax(-1).numpy()
    tokens = generator.integers(9, size=len(rows)).tolist()
    encoder = range_coder.Encoder(tokens)
    assert list(map(encoder, rows)) == tokens
    code = encoder.finish()
    assert list(map(range_coder.Decoder(code), rows)) == tokens
    bits = -np.log2(1 + np.floor(rows[range(len(rows)), tokens] * 2**36)).sum() + 36 * len(rows)
    assert 0 <= len(code) - bits / 8 <= 1.01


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
    return resealed(
        b"ELZ" + bytes([version]) + blob[4:24] + tokens.to_bytes(4, "little") + blob[28:HEADER_BYTES] + code
    )


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("tokens", [4 * 10**9, 5 * 10**7])
def test_a_count_that_the_code_cannot_hold_is_refused_before_decoding(run, blob, tokens, version):
    with pytest.raises(elt.UserError, match=f"claims {tokens:,} tokens in 1,024 bytes, and the limit is"):
        decompress(run, claiming(tokens, blob, version))


def test_decoding_stops_where_the_code_ends(run, blob, monkeypatch):
    seen = []
    monkeypatch.setattr(Predictor, "update", lambda *given, exact=Predictor.update: seen.append(exact(*given)))
    with pytest.raises(elt.UserError, match="did not restore the text"):
        decompress(run, resealed(claiming(200_000, blob)[:100]))
    assert len(seen) < 20_000  # noise soon decodes to a repeat, which costs very little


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


def test_another_model_is_named(run, blob):
    with pytest.raises(elt.UserError, match=f"another model, whose SHA-256 begins {run.model_sha256[:8]}"):
        decompress(dataclasses.replace(run, model_sha256="0" * 64), blob)


def test_a_file_decodes_whatever_knobs_its_run_has_by_then(run, blob):
    knobs = dict(eval_l=1, eval_seq_len=8, eval_stride=3, ppm_order=2, ppm_memory_mb=1, cache_enabled=True)
    rescored = dataclasses.replace(with_knobs(run, **knobs, cache_tau=1e99), model=with_pairs(run, True))
    other_blob = compress(rescored, TEXT[:100])
    assert other_blob[HEADER_BYTES:] != blob[HEADER_BYTES:]
    assert decompress(rescored, blob) == decompress(run, other_blob) == TEXT[:100]


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        (dict(stride=0), "damaged"),
        (dict(loops=0), "damaged"),
        (dict(cache_tau=math.nan), "damaged"),
        (dict(span=2**20, attention=2**17), "made with EVAL_SEQ_LEN=131072, far above"),
        (dict(ppm_memory_mb=99999), "made with PPM_MEMORY_MB=99999, far above"),
    ],
)
def test_knobs_that_are_impossible_or_would_take_far_more_memory_than_the_runs_are_refused(run, blob, changes, problem):
    fields, settings, code = elz.split_body(elz.unseal(blob)[1])
    with pytest.raises(elt.UserError, match=problem):
        decompress(run, elz.seal(fields._replace(tokens=10**6), settings._replace(**changes), code))


def test_a_comment_or_a_new_knob_in_the_script_shuts_no_file_out(run, blob, tmp_path):
    edit = {"    ppm_order: int = knob(": '    ppm_new: int = knob(0, "new")  # a comment\n    ppm_order: int = knob('}
    assert decompress(with_edit(run, tmp_path, edit), blob) == TEXT[:100]


def test_a_script_that_rounds_the_same_model_in_another_way_is_named(run, blob, tmp_path):
    with pytest.raises(elt.UserError, match="orders its arithmetic in another way.*--run-script"):
        decompress(with_edit(run, tmp_path, edits.in_block("pass", "x = x / 3 * 3")), blob)


def test_a_file_takes_the_released_mixer_where_the_runs_script_has_another_and_says_so(run, blob, tmp_path, capsys):
    edited = with_edit(run, tmp_path, {'MIXER_SOURCE += r"""': 'MIXER_SOURCE += r"""\n#error another mixer'})
    assert compress_with_notes(with_knobs(edited, ttt_enabled=True), TEXT[:100], False) == blob
    notes = capsys.readouterr().err
    assert "files use the released mixer" in notes and "files leave test-time training out" in notes


def test_a_network_that_diverges_is_an_error(run):
    with pytest.raises(elt.UserError, match="not finite: lower TTT_LR"):
        prove(with_knobs(run, **LEARNING | {"ttt_lr": 1e30}), TEXT[:500])


def test_the_command_proves_in_place_of_writing(tiny_run, tmp_path, capsys):
    (tmp_path / "text").write_bytes(TEXT[:100])
    start = ["compress", str(tiny_run), str(tmp_path / "text")]
    assert dispatch([*start, "--prove"]) == 0
    assert "and back" in capsys.readouterr().out
    assert dispatch(start) == dispatch([*start, str(tmp_path / "out"), "--prove"]) == 1
    assert os.listdir(tmp_path) == ["text"]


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
    assert dispatch(["compress", str(tiny_run), str(text), "--force", str(packed)]) == 0
    assert back.read_bytes() == text.read_bytes() == b"\xef\xbb\xbfone\r\ntwo\r\n"
