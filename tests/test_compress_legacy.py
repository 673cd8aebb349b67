"""The frozen decoder of format 1.

Such a file decodes only where it was made, so the tests write theirs on the spot, with the frozen loop. What ties that
loop to version 0.1.0 is that version's own nats, and the header that it wrote for an empty text.
"""

import ast
import hashlib
import json
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch

pytest.importorskip("constriction")
pytest.importorskip("tqdm")

import constriction

from eltkit.cli import dispatch
from eltkit.codec import decompress, legacy
from eltkit.codec.legacy import decoder, native
from eltkit.codec.legacy.loop import replay
from eltkit.codec.legacy.model import Model
from eltkit.codec.legacy.settings import Settings
from eltkit.codec.legacy.vocabulary import Vocabulary
from eltkit.runs import open_run
from eltkit.runs.folder import read_settings
from train_elt import UserError

HEADER_BYTES = 40
RELEASED = Path(__file__).parent / "fixtures" / "released"
TEXT = "".join(f"Pass {n} scores {n * n} naïve tokens.\n" for n in range(14)).encode()
LEARNING = dict(ttt_enabled=True, ttt_chunk_tokens=100)
# A released folder, and changes to its stored settings. "finished" has every piece of the model.
CASES = {
    "adam": ("finished", LEARNING | dict(ttt_optimizer="adam", ttt_lr=3e-3, eval_l=4, cache_enabled=True)),
    "sgd": ("finished", LEARNING | dict(ttt_lr=0.1, ttt_epochs=2, eval_stride=24, ppm_enabled=False)),
    "record": ("record", dict(eval_seq_len=40)),
}


def released_run(folder, source, knobs):
    shutil.copytree(RELEASED / source, folder)
    path = folder / ("submission.json" if source == "record" else "config.json")
    stored = json.loads(path.read_bytes())
    stored["config"] |= knobs
    path.write_text(json.dumps(stored))
    return open_run(folder)


def legacy_scorer(run):
    return legacy.Scorer(read_settings(run.folder), run.model.state_dict(), run.tokenizer.proto, run.model_sha256)


def format1(run, text):
    """The file that version 0.1.0 would write here, and each token's nats."""
    scorer = legacy_scorer(run)
    settings = Settings.read(scorer.settings)
    vocabulary = Vocabulary(scorer.tokenizer)
    tokens = vocabulary.processor.encode(text.decode())
    encoder = constriction.stream.queue.RangeEncoder()
    nats = []

    def encode(probs):
        token = tokens[len(nats)]
        encoder.encode(token, constriction.stream.model.Categorical(probs, lazy=True))
        nats.append(-np.log(probs[token]))
        return token

    replay(Model(settings, scorer.weights), vocabulary, len(tokens), encode)
    hashed = repr(settings.scoring_knobs()).encode(), decoder.this_platform(), text
    knobs_hash, platform_hash, text_hash = (hashlib.sha256(data).digest() for data in hashed)
    fields = bytes.fromhex(run.model_sha256), knobs_hash, platform_hash, len(tokens), text_hash
    return sealed(struct.pack("<8s4s4sI12s", *fields) + encoder.get_compressed().astype("<u4").tobytes()), nats


def sealed(body):
    return struct.pack("<3sBI", b"ELZ", 1, zlib.crc32(body)) + body


@pytest.fixture(scope="module")
def run():
    return open_run(RELEASED / "finished")


@pytest.fixture(scope="module")
def blob(run):
    return format1(run, TEXT[:60])[0]


@pytest.mark.parametrize("case", CASES)
def test_a_file_with_the_released_probabilities_is_restored(case, tmp_path):
    run = released_run(tmp_path / "run", *CASES[case])
    blob, nats = format1(run, TEXT)
    np.testing.assert_allclose(nats, np.load(RELEASED / "format1_nats.npz")[case], atol=2e-3)
    assert decompress(run, blob) == TEXT


def test_the_command_reads_the_header_that_the_release_wrote(tmp_path):
    assert dispatch(["decompress", str(RELEASED / "finished"), str(RELEASED / "empty.elz"), str(tmp_path / "out")]) == 0
    assert (tmp_path / "out").read_bytes() == b""


@pytest.mark.parametrize("words", [b"\x55" * 40, b"\xff" * 40, b"", b"\0"])
def test_wrong_text_is_never_returned(run, blob, words):
    with pytest.raises(UserError, match="did not restore the text.*damaged"):
        decompress(run, sealed(blob[8:HEADER_BYTES] + words))


def test_another_platform_is_blamed_only_after_a_failure(run, blob, monkeypatch):
    monkeypatch.setattr(torch, "__version__", "9.9")
    assert decompress(run, blob) == TEXT[:60]
    with pytest.raises(UserError, match="another version of torch"):
        decompress(run, sealed(blob[8:HEADER_BYTES]))


def test_another_run_is_named(run, blob, tmp_path):
    with pytest.raises(UserError, match=f"another model, whose SHA-256 begins {run.model_sha256[:16]}"):
        decompress(open_run(RELEASED / "record"), blob)
    with pytest.raises(UserError, match="other EVAL_, PPM_"):
        decompress(released_run(tmp_path / "run", "finished", dict(ppm_order=2)), blob)
    scorer = legacy_scorer(run)
    later_settings = {name: value for name, value in scorer.settings.items() if name != "ttt_epochs"}
    with pytest.raises(UserError, match="lack TTT_EPOCHS: name the run that made it"):
        legacy.decode(scorer._replace(settings=later_settings), blob[8:])


def test_knobs_added_since_are_not_hashed(blob, tmp_path):
    run = released_run(tmp_path / "run", "finished", dict(ttt_later_knob=1))
    assert decompress(run, blob) == TEXT[:60]


def test_the_c_is_the_released_text():
    hashes = {name: hashlib.sha256(native.source(name).encode()).hexdigest()[:16] for name in native.FLAGS}
    assert hashes == {"mixer.c": "a9ef05abc147f79a", "replay.c": "3b44a41452b875de"}


def test_it_takes_nothing_from_the_live_code_but_its_errors():
    imported = set()
    for path in Path(legacy.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported |= {f"{node.module}.{alias.name}" for alias in node.names}
    ours = {name for name in imported if name.startswith(("train_elt", "eltkit"))}
    live = {name for name in ours if not name.startswith("eltkit.codec.legacy.")}
    assert live == {"train_elt.UserError", "train_elt.require"}
