"""GGUF files in the hands of the real llama.cpp."""

import json
import os
import shutil

import pytest
import torch
from stock_support import AWKWARD_TEXTS, CHALLENGE_OPTIONS, PREFIX_OPTIONS, foreign_tokenizer, stock_run

pytest.importorskip("transformers")
pytest.importorskip("gguf")

import train_elt as elt
from eltkit.bench.llama_cpp import call, reading, saved_predictions
from eltkit.cli import dispatch
from eltkit.export.gguf_file import write_gguf
from eltkit.export.stock_tokenizer import llama_cpp_caveat
from eltkit.export.unroll import unroll
from eltkit.runs import open_run

pytestmark = pytest.mark.slow
CONTEXT = 128
NARROW_10M = f"""
    PRESET=10m NUM_LAYERS=2 LOOP_END=1 MODEL_DIM=64 NUM_HEADS=2 NUM_KV_HEADS=1 TRAIN_SEQ_LEN={CONTEXT}
    TRAIN_BATCH_TOKENS=512 ITERATIONS=80 MAX_WALLCLOCK_SECONDS=0 COMPILE=0 PRECISION=float32 PPM_ENABLED=0
"""


def need_llama_cpp():
    """CI sets NO_SKIPPED_BUILDS, since a skip there would go unseen."""
    if not shutil.which("llama-perplexity"):
        stop = pytest.fail if os.environ.get("NO_SKIPPED_BUILDS") else pytest.skip
        stop("this needs llama.cpp on the PATH")


@pytest.fixture(scope="module", autouse=True)
def llama_cpp():
    need_llama_cpp()


@pytest.fixture(scope="module")
def folder(tmp_path_factory, data):
    path = tmp_path_factory.mktemp("10m") / "run"
    knobs = dict(word.split("=") for word in NARROW_10M.split())
    elt.run(knobs | {"DATA_PATH": str(data), "OUT_DIR": str(path)}, elt.World())
    return path


def their_tokens(model, text):
    path = model.with_name("text.txt")
    path.write_bytes(text.encode())
    return json.loads(call("llama-tokenize", "-m", model, "-f", path, "--no-escape", "--ids"))


def written(run, tmp_path, loops=1):
    write_gguf(tmp_path / "model.gguf", unroll(run, loops), run)
    return tmp_path / "model.gguf"


@pytest.mark.parametrize("options", [None, PREFIX_OPTIONS], ids=["ours", "a space before each text"])
def test_the_tokens_are_ours_on_awkward_text(options, tiny_run, tmp_path):
    run = stock_run(tiny_run, options and foreign_tokenizer(**options))
    model = written(run, tmp_path)
    assert not llama_cpp_caveat(run.tokenizer)
    for text in *AWKWARD_TEXTS, "".join(elt.demo_documents(100_000)[1]):
        assert their_tokens(model, text) == run.tokenizer.stream([text]).tolist(), text


def test_the_mark_for_a_space_is_read_as_a_space(tiny_run, tmp_path):
    run = stock_run(tiny_run)
    assert their_tokens(written(run, tmp_path), "a\u2581b") == run.tokenizer.stream(["a b"]).tolist()


def test_a_normalising_tokenizer_agrees_on_normalised_text_and_says_so(tiny_run, tmp_path):
    run = stock_run(tiny_run, foreign_tokenizer(**CHALLENGE_OPTIONS))
    model = written(run, tmp_path)
    assert llama_cpp_caveat(run.tokenizer).encode() in model.read_bytes()
    assert "NFKC" in llama_cpp_caveat(run.tokenizer)
    for text in AWKWARD_TEXTS:
        tokens = run.tokenizer.stream([text]).tolist()
        assert their_tokens(model, run.tokenizer.decode(tokens).decode()) == tokens, text


def perplexity(log_probs, rows):
    """As llama-perplexity has it, over the second half of each context."""
    return elt.token_nats(log_probs, rows[:, CONTEXT // 2 + 1 :]).mean().exp().item()


def test_perplexity_is_within_a_thousandth_of_ours_at_both_depths(folder, tmp_path):
    run = open_run(folder)
    text = "".join(elt.demo_documents(200_000)[1])[:12_000].strip()
    (tmp_path / "text.txt").write_bytes(text.encode())
    tokens = torch.from_numpy(run.tokenizer.stream([text]).astype(int))
    rows = tokens[: len(tokens) // CONTEXT * CONTEXT].view(-1, CONTEXT)
    rows[:, 0] = run.tokenizer.bos_id

    ours = {}
    for loops in 1, 4:
        hidden = run.model(rows[:, :-1], loops)[:, CONTEXT // 2 :]
        ours[loops] = perplexity(run.model.logits(hidden), rows)
        model = tmp_path / f"{loops}.gguf"
        assert dispatch(["export", str(folder), str(model), "--format", "gguf", "--loops", str(loops)]) == 0
        saved = model.with_suffix(".logits")
        call("llama-perplexity", "-m", model, *reading(tmp_path / "text.txt", CONTEXT, 1), "--save-all-logits", saved)
        theirs = perplexity(torch.stack(list(saved_predictions(saved))), rows)
        assert theirs == pytest.approx(ours[loops], rel=0.001)
    assert ours[4] < run.tokenizer.size / 5, "the model has learnt"
    assert ours[1] != pytest.approx(ours[4], rel=0.01), "its depths can be told apart"


def test_the_benchmark_measures_every_variant_at_each_depth(folder, capsys):
    assert dispatch(["bench", "gguf", str(folder), "--loops", "1", "4", "--tokens", "1024", "--threads", "1"]) == 0
    lines = [line.strip("| ").split("|") for line in capsys.readouterr().out.splitlines() if line.startswith("| ")]
    rows = {}
    for weights, caches, *cells in lines[2:]:
        rows[weights.strip(), caches.strip()] = torch.tensor([list(map(float, cell.split("/"))) for cell in cells])
    assert len(rows) == 13 and all(row.shape == (4, 2) for row in rows.values())
    size, kl, same_top, speed = range(4)
    exact = rows["BF16", "f16, f16"]
    coarse = rows["Q4_K_M", "f16, f16"]
    assert 50 < coarse[same_top].min() < 100 and exact[speed].min() > 0
    assert exact[size, 1] > exact[size, 0] > coarse[size, 0]
    assert (coarse[kl] > rows["Q8_0", "f16, f16"][kl]).all()
    assert (rows["BF16", "q4_0, q4_0"][kl] > rows["BF16", "q8_0, q8_0"][kl]).all()
    assert not coarse[kl].equal(rows["Q4_K_M + imatrix", "f16, f16"][kl])
