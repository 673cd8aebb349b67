"""The validation text of `elt prepare` is not in its training text."""

import json
import random
import string
from contextlib import closing

import pytest
from test_prepare import json_lines, prepare, read_back, refusal_in
from test_recordfiles import parquet, pyarrow, saved_dataset

from eltkit.prepare import duplicates, sources, split
from eltkit.prepare.spool import Spool


def page(seed, words=80):
    draw = random.Random(seed)
    return " ".join("".join(draw.choices(string.ascii_lowercase, k=draw.randint(2, 8))) for _ in range(words))


def edited(text, word="changed"):
    return " ".join(word if number % 20 == 7 else old for number, old in enumerate(text.split()))


def in_chinese(text):
    return "".join(chr(0x4E00 + ord(character)) for character in text)


PAGES = [page(seed) for seed in range(40)]
RELATIVES = {
    "a last newline": lambda text: [text, text + "\n"],
    "case, spaces and punctuation": lambda text: [text, text.upper().replace(" ", ",\n  ")],
    "a word in twenty": lambda text: [text, edited(text)],
    "no spaces": lambda text: [in_chinese(text), in_chinese(edited(text))],
    "within a long one": lambda text: [text[:200], f"{page(text, 300)} {text[:200]} {page(text[1:], 300)}"],
    "a chain": lambda text: [text[:200], text[100:300], text[200:400]],
    "shorter than a passage": lambda text: [text[:15], text[:15].upper() + "!"],
}


def divide(texts, val=(), share=0.3):
    """The training and validation documents, with the user's own `val` or with a share held out."""
    with closing(Spool(":memory:")) as spool:
        for text in val:
            spool.add(text, "val")
        for text in texts:
            spool.add(text)
        index = duplicates.PassageIndex(spool, lambda _: None)
        if val:
            split.drop_overlap(spool, index)
        else:
            split.hold_out(spool, index, share * spool.text_bytes)
        return set(spool.texts("train")), set(spool.texts("val"))


@pytest.mark.parametrize("kind", RELATIVES)
def test_relatives_land_on_one_side(kind):
    families = [set(RELATIVES[kind](text)) for text in PAGES[:20]]
    train, val = divide(sorted(set().union(*families)))
    assert all(family <= train or family <= val for family in families)
    assert 5 <= sum(family <= val for family in families) <= 8


def test_a_sparse_sample_finds_relatives_too(monkeypatch):
    monkeypatch.setattr(duplicates, "sampling_step", lambda _: duplicates.MOST_SAMPLING_STEP)
    families = [{page(seed, 400), edited(page(seed, 400)), page(seed, 100)} for seed in range(20)]
    train, val = divide(sorted(set().union(*families)))
    assert val and all(family <= train or family <= val for family in families)


def test_a_shared_footer_does_not_make_pages_relatives():
    train, val = divide([f"{text} {page('footer', 50)}" for text in PAGES])
    assert 12 <= len(val) <= 13


def test_a_page_with_very_many_near_copies_stays_in_training():
    train, val = divide([*PAGES, *(f"{page('copied')} {number}" for number in range(40))])
    assert val and val <= set(PAGES)


def test_a_large_family_is_held_out_only_if_there_are_no_small_ones():
    books = [page(f"book {seed}", 500) for seed in range(4)]
    chains = [{book[start : start + 200] for start in range(0, 2000, 100)} for book in books]
    assert divide(sorted(set().union(*chains)))[1] in chains
    assert divide(sorted(set(PAGES).union(*chains)))[1] <= set(PAGES)


def test_a_page_pieced_together_from_others_stays_in_training():
    mosaics = [" ".join(text[start : start + 70] for text in PAGES[start // 70 :: 5]) for start in range(0, 350, 70)]
    train, val = divide([*PAGES, *mosaics], share=0.45)
    assert set(mosaics) <= train


def test_one_long_document_does_not_swell_the_validation_split():
    train, val = divide([*PAGES, *(page(f"long {seed}", 1500) for seed in range(4))], share=0.02)
    assert val and val <= set(PAGES)


@pytest.mark.parametrize("kind", RELATIVES)
@pytest.mark.parametrize("side", [0, -1])
def test_a_relative_of_the_users_validation_text_leaves_training(kind, side):
    pair = RELATIVES[kind](page("held"))[:2]
    assert divide([*PAGES[:20], *pair], val=[pair[side]]) == (set(PAGES[:20]), {pair[side]})


def test_very_many_near_copies_of_the_users_validation_text_leave_training():
    train, _ = divide([*PAGES, *(f"{page('held')} {number}" for number in range(20))], val=[page("held")])
    assert train == set(PAGES)


def test_the_sources_of_a_pieced_validation_text_leave_training():
    train, _ = divide(PAGES, val=[" ".join(text[:90] for text in PAGES[:8])])
    assert train == set(PAGES[8:])


def test_notes_and_their_backups_land_on_one_side(tmp_path):
    files = {f"notes/{number}.txt": text.encode() for number, text in enumerate(PAGES)}
    files |= {f"notes/backup/{number}.txt": text.encode() + b"\n" for number, text in enumerate(PAGES)}
    train, val = read_back(prepare(tmp_path, files))
    assert len(train + val) == 80 and not set(map(str.strip, train)) & set(map(str.strip, val))


def test_val_names_files_that_may_lie_among_the_others(tmp_path):
    files = {"in/a.jsonl": json_lines([*PAGES[1:], edited(PAGES[0])]), "in/held.jsonl": json_lines(PAGES[:3])}
    out = prepare(tmp_path, files, "--val", tmp_path / "in/held.jsonl")
    assert read_back(out) == (PAGES[3:], PAGES[:3])
    summary = json.loads((out / "prepare.json").read_text())
    assert (summary["duplicates"], summary["overlapping"]) == (2, 1)


def test_a_dataset_that_comes_split_stays_so(tmp_path):
    parts = {"train": PAGES[:20], "validation": PAGES[20:30], "test": PAGES[30:]}
    files = {f"in/{name}-00000-of-00001.parquet": parquet(pyarrow.table({"text": parts[name]})) for name in parts}
    assert read_back(prepare(tmp_path / "files", files)) == (PAGES[:20], PAGES[20:30])
    assert sorted(sum(read_back(prepare(tmp_path / "anew", files, "--val-fraction", 0.1)), [])) == sorted(PAGES)
    saved = saved_dataset(PAGES[:20], "in/train") | saved_dataset(PAGES[30:], "in/test")
    assert read_back(prepare(tmp_path / "saved", saved | {"in/dataset_dict.json": b"{}"})) == (PAGES[:20], PAGES[30:])


def test_only_the_names_of_a_split_dataset_choose_validation_files(tmp_path):
    def val_of(*names):
        return [file.name for file in sources.own_split([tmp_path / name for name in names])[1]]

    assert val_of("wiki.train.raw", "wiki.valid.raw", "wiki.test.raw") == ["wiki.valid.raw"]
    assert val_of("README.md", "c4-train.0.json.gz", "c4-validation.0.json.gz") == ["c4-validation.0.json.gz"]
    assert val_of("train-times.md", "test-results.md", "shopping.md") == []
    assert val_of("training.jsonl", "interval.jsonl") == val_of("a.jsonl", "test.jsonl") == []
    assert val_of("README.md", "LICENSE.txt", "train.txt", "valid.txt", "test.txt") == ["valid.txt"]
    assert val_of("dev/train.jsonl", "dev/eval.jsonl") == ["eval.jsonl"]
    assert val_of("train/dev-blog.jsonl", "train/news.jsonl", "val/held.jsonl") == ["held.jsonl"]
    assert val_of("train/pos/1.txt", "train/neg/2.txt", "test/pos/3.txt") == ["3.txt"]
    assert val_of("README.md", "train/train.jsonl", "train/val.jsonl") == ["val.jsonl"]


def test_a_split_of_a_few_bytes_is_refused(tmp_path, capsys):
    files = {"a.jsonl": json_lines([page(0, 4000), "A book."])}
    assert "only 7 of" in refusal_in(tmp_path, capsys, files)
    assert len("".join(read_back(prepare(tmp_path, files, "--piece-chars", 1000))[1])) > 1000


def test_text_from_one_template_takes_allow_overlap(tmp_path, capsys):
    files = {"a.jsonl": json_lines(f"{PAGES[0]} {number}" for number in range(40))}
    assert "--allow-overlap" in refusal_in(tmp_path, capsys, files)
    (held := tmp_path / "held.txt").write_text(f"{PAGES[0]} 3")
    assert "most training documents overlap" in refusal_in(tmp_path, capsys, files, "--val", held)
    train, val = read_back(prepare(tmp_path, files, "--val", held, "--allow-overlap"))
    assert len(train) == 39 and val == [held.read_text()]
