"""The CaseOps transform, its byte counts, and upstream's folders as they are published."""

import itertools
import random
import re

import numpy as np
import pytest
from harness import SMALL, run_small
from support import write_shard

import train_elt as elt

NAME = "fineweb10B_sp400_lossless_caps_caseops_v1_reserved"
TOKENIZER_NAME = "fineweb_400_bpe_lossless_caps_caseops_v1_reserved.model"
VALIDATION = ["McDonald's USAs DON'T ÉCOLE I\n" * 8, f"A literal {elt.TITLE}marker, and {elt.LITERAL * 3}More."]


def marked(text):
    return text.replace("[T]", elt.TITLE).replace("[A]", elt.ALLCAPS).replace("[N]", elt.CAPNEXT)


def plain_fold(text):
    """A character at a time, word by word."""
    folded = ""
    for is_word, characters in itertools.groupby(text, lambda c: c.isascii() and c.isalpha()):
        part = "".join(characters)
        if not is_word:
            folded += "".join(elt.LITERAL * (c in elt.MARKERS.values()) + c for c in part)
        elif len(part) > 1 and part.isupper():
            folded += elt.ALLCAPS + part.lower()
        else:
            markers = [elt.TITLE] + [elt.CAPNEXT] * len(part)
            folded += "".join(marker * c.isupper() + c.lower() for marker, c in zip(markers, part, strict=False))
    return folded


def awkward_texts():
    rng = random.Random(0)
    alphabet = [*"aeST THE\n'1Éé", "self", "return", elt.SPACE_MARK, *elt.MARKERS.values()]
    return ["".join(rng.choices(alphabet, k=rng.randrange(30))) for _ in range(500)]


@pytest.fixture(scope="module")
def documents():
    return elt.demo_documents(200_000)[0][:12]


@pytest.fixture(scope="module")
def tokenizer(documents):
    return elt.train_tokenizer(documents, 400, caseops=True)


@pytest.mark.parametrize(
    "text, folded",
    [
        ("McDonald", "[T]mc[N]donald"),
        ("USAs", "[T]u[N]s[N]as"),
        ("DON'T", "[A]don'[T]t"),
        ("ÉCOLE", "É[A]cole"),
        ("I", "[T]i"),
        ("iPhone", "i[N]phone"),
    ],
)
def test_the_published_examples(text, folded):
    assert elt.fold_case(text) == marked(folded)


def test_folding_equals_the_plain_rule():
    assert [elt.fold_case(text) for text in awkward_texts()] == [plain_fold(text) for text in awkward_texts()]


def test_any_text_comes_back_and_counts_its_own_bytes(tokenizer):
    texts = awkward_texts()
    for text, tokens in zip(texts, tokenizer.encode(texts), strict=True):
        assert tokenizer.decode(tokens) == text.encode()
    assert tokenizer.byte_counts(tokenizer.stream(texts)).sum() == len("".join(texts).encode())


def test_any_tokens_that_a_sampler_draws_spell_as_many_bytes_as_they_count(tokenizer):
    tokens = np.random.default_rng(0).choice([1, 4, 5, 6, 7, 7, *range(330, 340)], 5000)
    assert len(tokenizer.decode(tokens[1:].tolist())) == tokenizer.byte_counts(np.append(1, tokens[1:])).sum()
    [space_and_word] = tokenizer.encode([" if"])
    assert tokenizer.decode([4, *space_and_word, 5]) == b" if"


def test_a_plain_tokenizer_keeps_case_and_markers(documents):
    plain = elt.train_tokenizer(documents, 400)
    assert not plain.folds_case and plain.decode(plain.encode(VALIDATION)[1]) == VALIDATION[1].encode()


def publish(root, name, tokenizer_name, tokenizer, documents, extra_bytes=None):
    """A dataset as upstream lays it out, with a file of byte counts if there are `extra_bytes` for each token."""
    folder, tokens = root / "datasets" / name, tokenizer.stream(VALIDATION)
    folder.mkdir(parents=True)
    (root / "tokenizers").mkdir(exist_ok=True)
    (root / "tokenizers" / tokenizer_name).write_bytes(tokenizer.proto)
    write_shard(folder / "fineweb_train_000000.bin", tokenizer.stream(documents))
    write_shard(folder / "fineweb_val_000000.bin", tokens)
    if extra_bytes is not None:
        write_shard(folder / "fineweb_val_bytes_000000.bin", np.append(0, tokenizer.byte_counts(tokens) + extra_bytes))
    return folder


def publish_plain(root, documents):
    return publish(root, "fineweb10B_sp400", "fineweb_400_bpe.model", elt.train_tokenizer(documents, 400), documents)


def test_the_file_of_byte_counts_changes_nothing_but_upstreams_figure(tmp_path, tokenizer, documents):
    results = []
    for extra_bytes in None, 1:
        folder = publish(tmp_path / str(extra_bytes), NAME, TOKENIZER_NAME, tokenizer, documents, extra_bytes)
        results.append(run_small(folder / "run", folder, ITERATIONS=1, VAL_MAX_TOKENS=0))
    without, listed = results
    targets, text_bytes = len(tokenizer.stream(VALIDATION)) - 1, len("".join(VALIDATION).encode())
    assert [(result["val_tokens"], result["val_bytes"]) for result in results] == [(targets, text_bytes)] * 2
    assert listed["val_bpb"] == without["val_bpb"] and "upstream_bpb" not in without
    assert listed["upstream_bpb"] == pytest.approx(listed["val_bpb"] * text_bytes / (text_bytes + targets))


def run_golf(folder, root, **knobs):
    narrow = SMALL | dict(PRESET="golf", VOCAB_SIZE=400, ITERATIONS=1, OUT_DIR=folder, DATA_DIR=root)
    result = elt.run({name: str(value) for name, value in (narrow | knobs).items()}, elt.World())
    return result, (folder / "train.log").read_text()


@pytest.mark.parametrize("below", ["", "datasets/fineweb10B_sp400_caseops/datasets"], ids=["ours", "upstream's"])
def test_golf_takes_caseops_if_it_is_there_and_says_so(below, tmp_path, tokenizer, documents):
    publish_plain(tmp_path, documents)
    plain, log = run_golf(tmp_path / "plain", tmp_path)
    assert plain["config"]["caseops_enabled"] == "0" and "has no CaseOps" in log
    with pytest.raises(elt.UserError, match=f"{NAME} is no folder"):
        run_golf(tmp_path / "missing", tmp_path, CASEOPS_ENABLED=1)

    publish(tmp_path / below, NAME, TOKENIZER_NAME, tokenizer, documents, 0)
    folded, log = run_golf(tmp_path / "folded", tmp_path)
    assert folded["hashes"]["tokenizer"] == tokenizer.sha256 and re.search(f"{NAME} with CaseOps", log)
    assert run_golf(tmp_path / "off", tmp_path, CASEOPS_ENABLED=0)[0]["hashes"] == plain["hashes"]
    for name, first in ("plain", plain), ("folded", folded):  # an artifact finds its own variant
        again, _ = run_golf(tmp_path / f"{name} again", tmp_path, ARTIFACT=tmp_path / name / "model.elt")
        assert again["val_bpb"] == first["val_bpb"]


def test_a_plain_tokenizer_under_the_caseops_name_is_refused(tmp_path, tokenizer, documents):
    folder = publish(tmp_path, NAME, TOKENIZER_NAME, tokenizer, documents)
    (tmp_path / "tokenizers" / TOKENIZER_NAME).write_bytes(elt.train_tokenizer(documents, 400).proto)
    with pytest.raises(elt.UserError, match="has no CaseOps markers"):
        run_small(tmp_path / "run", folder)
