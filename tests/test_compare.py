"""The statistics against scipy's own tests and worked values, and `elt compare` on small result files."""

import argparse
import json
import math
from pathlib import Path

import numpy as np
import pytest

scipy_stats = pytest.importorskip("scipy.stats")

from eltkit import stats  # noqa: E402
from eltkit.experiments import compare  # noqa: E402
from train_elt import UserError  # noqa: E402

OLD = {1: 2.00, 2: 2.10, 3: 2.20}
NEW = {3: 2.151, 1: 1.950, 2: 2.049}


def test_estimate_has_students_interval():
    estimate = stats.estimate([1.0, 2.0, 3.0])
    assert (estimate.mean, estimate.standard_error) == pytest.approx((2, 1 / math.sqrt(3)))
    assert estimate.interval() == pytest.approx((-0.48414, 4.48414), abs=1e-5)


def test_runs_are_paired_by_seed_not_by_order():
    expected = scipy_stats.ttest_rel([NEW[seed] for seed in OLD], list(OLD.values()))
    change = stats.difference(OLD, NEW)
    assert change.p_nonzero() == pytest.approx(expected.pvalue)
    assert change.interval() == pytest.approx(tuple(expected.confidence_interval()))


def test_other_seeds_get_welchs_test():
    other = {1: 1.7, 5: 1.72, 6: 1.75, 7: 1.71}
    expected = scipy_stats.ttest_ind(list(other.values()), list(OLD.values()), equal_var=False)
    assert stats.difference(OLD, other).p_nonzero() == pytest.approx(expected.pvalue)


def test_samples_without_spread():
    assert stats.difference(OLD, OLD).p_nonzero() == 1
    assert stats.difference({1: 5, 2: 5}, {3: 4, 4: 4}).p_nonzero() == 0
    assert stats.record_test(OLD, OLD) == (False, 1)
    assert math.isnan(stats.difference({1: 2.0}, NEW).p_nonzero())
    assert not stats.record_test({1: 2.0}, {1: 1.0})[0]


@pytest.mark.parametrize(("gain", "is_record"), [(0.02, True), (0.0051, False), (0.004, False), (-0.02, False)])
def test_record_rule_tests_the_margin_itself(gain, is_record):
    new = {seed: loss - gain + 1e-4 * (seed - 2) for seed, loss in OLD.items()}
    expected = scipy_stats.ttest_1samp([OLD[seed] - new[seed] for seed in OLD], 0.005, alternative="greater")
    assert stats.difference(OLD, new).p_nonzero() < 0.01
    assert stats.record_test(OLD, new) == (is_record, pytest.approx(expected.pvalue))


def test_the_seeds_needed_find_the_difference_four_times_in_five():
    changes = {1: -0.01, 2: 0.01, 3: 0.03}  # a mean of 0.01 and a deviation of 0.02
    zeros = dict.fromkeys(changes, 0.0)
    needed = stats.seeds_needed(zeros, changes, alpha=0.05)
    trials = np.random.default_rng(0).normal(0.01, 0.02, (needed, 20_000))
    assert np.mean(scipy_stats.ttest_1samp(trials, 0).pvalue < 0.05) == pytest.approx(0.8, abs=0.02)
    assert stats.seeds_needed(zeros, {1: -1, 2: 0.01, 3: 1}, alpha=0.05) is None
    assert stats.seeds_needed({1: 0, 2: 0}, {1: 1, 2: 1.3}, alpha=0.05) == 3


def test_friedman_is_exact_for_few_seeds():
    best = {seed: loss - 0.07 for seed, loss in OLD.items()}
    assert stats.friedman([OLD, NEW, best]) == pytest.approx(6 / 6**3)
    assert stats.friedman([OLD, OLD, OLD]) == 1
    with pytest.raises(ValueError, match="same two or more seeds"):
        stats.friedman([OLD, NEW, {7: 1.0, 8: 1.0, 9: 1.0}])


def test_accuracies():
    assert stats.wilson_interval(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert stats.wilson_interval(0, 20) == pytest.approx((0, 0.1611), abs=1e-4)
    before, after = [False] * 9 + [True] * 31, [True] * 39 + [False]
    assert stats.mcnemar(before, after) == pytest.approx(2 * (1 + 10) / 2**10)
    assert stats.mcnemar(before, before) == 1


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def elt_compare(capsys):
    def call(*arguments):
        parser = argparse.ArgumentParser()
        compare.add_arguments(parser)
        compare.run(parser.parse_args(arguments))
        return capsys.readouterr().out

    return call


def write_json(path, data):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps(data))


def scores(bpb, tokens=1000):
    return {"val_bpb": bpb, "val_loss": bpb * math.log(2) * 2400 / tokens, "val_tokens": tokens, "val_bytes": 2400}


def write_group(name, sample, tokens=1000, **changes):
    for seed, bpb in sample.items():
        result = scores(bpb, tokens) | {
            "bpb_by_loops": {"1": bpb + 1},
            "val_subset": False,
            "config": {"seed": seed, "run_id": f"{name}{seed}", "matrix_lr": 0.02},
            "hashes": {"val": "v", "train": "t", "tokenizer": "k"},
        }
        write_json(f"{name}/{seed}/result.json", result | changes)


def rows(output):
    cells = [[cell.strip() for cell in line[2:-2].split(" | ")] for line in output.splitlines() if line.startswith("|")]
    return {row[0]: row[1:] for row in cells[2:]}


def test_table(elt_compare):
    write_group("old", OLD)
    write_group("lr=0.1", NEW)
    write_group("worse", {1: 2.3, 2: 2.2, 3: 2.4})
    output = elt_compare("old", "lr=0.1", "a|b=worse/[12]", "a|b=worse/3/result.json")
    better = "-0.0500", "-0.0525 to -0.0475", "0.00013", "yes (p = 7.5e-05)"
    worse = "+0.2000", "-0.0484 to +0.4484", "0.074", "no (p = 0.96)"
    assert rows(output) == {
        "old": ["3", "2.1000", "0.0577", "1.8516 to 2.3484", "", "", "", ""],
        "lr=0.1": ["3", "2.0500", "0.0580", "1.8003 to 2.2997", *better],
        r"a\|b": ["3", "2.3000", "0.0577", "2.0516 to 2.5484", *worse],
    }
    assert "paired by seed.\nFriedman test over all 3 groups: p = 0.028.\n" in output
    assert output.splitlines()[-3:] == [
        "lr=0.1 is better than old, by 0.05.",
        "a|b looks worse than old, by 0.2, but that may be luck: it takes about 3 more seeds, 6 in all.",
        "lr=0.1 has the lowest val_bpb, and old the next.",
    ]


def test_one_of_many_needs_a_lower_p_for_a_verdict(elt_compare):
    write_group("old", OLD)
    write_group("new", {1: 1.99, 2: 2.08, 3: 2.183})  # p = 0.034
    write_group("same", OLD)
    assert "new is better than old" in elt_compare("old", "new")
    output = elt_compare("old", "new", "same")
    assert "new looks better than old" in output and "same gives the same val_bpb as old." in output


def test_a_folder_is_grouped_by_knobs_and_script(elt_compare):
    for seed in OLD:
        for name, rate, script, sample in ("a", 0.02, "ab", OLD), ("b", 0.04, "ab", NEW), ("c", 0.02, "cd", NEW):
            config = {"seed": seed, "matrix_lr": rate, "l_max": 3, "train_log_every": seed}
            write_json(
                f"runs/{name}{seed}/result.json", scores(sample[seed]) | {"config": config, "script_sha256": script}
            )
    table = rows(elt_compare("runs/[ab]*"))
    assert {name: cells[:2] for name, cells in table.items()} == {
        "MATRIX_LR=0.02": ["3", "2.1000"],
        "MATRIX_LR=0.04": ["3", "2.0500"],
    }
    assert {name: cells[:2] for name, cells in rows(elt_compare("runs")).items()} == {
        "runs/a1": ["SCRIPT=ab MATRIX_LR=0.02", "3"],
        "runs/b1": ["MATRIX_LR=0.04", "3"],
        "runs/c1": ["SCRIPT=cd", "3"],
    }


def test_folders_tell_apart_runs_whose_files_do_not(elt_compare):
    write_group("runs/old", OLD)
    write_group("runs/new", NEW)
    assert [cells[:2] for cells in rows(elt_compare("runs")).values()] == [["3", "2.0500"], ["3", "2.1000"]]


def test_a_group_that_lost_a_run_wins_nothing(elt_compare):
    write_group("old", OLD)
    write_group("new", {1: 1.0, 2: 1.1})
    write_json("new/3/failure.json", {"failure": "diverged", "config": {"seed": 3}})
    output = elt_compare("old", "new=new")
    assert rows(output)["new"][:2] == ["2 (1 diverged)", "1.0500"]
    assert output.endswith("new diverged in 1 of 3 seeds, and is not compared.\n") and "better" not in output


def test_nested_metric_and_single_runs(elt_compare):
    write_group("old", OLD)
    output = elt_compare("old/1", "old/2", "--metric", "bpb_by_loops.1")
    assert rows(output)["old/2"] == ["1", "3.1000", "-", "-", "+0.1000", "-", "-"]
    assert "two or more seeds" in output


def test_record_reads_like_its_runs(elt_compare):
    write_group("old", OLD)
    write_group("new", NEW)
    write_json("record/submission.json", {"seed_results": {seed: scores(bpb) for seed, bpb in NEW.items()}})
    assert elt_compare("old", "new=record") == elt_compare("old", "new")


def test_what_weakens_a_comparison_is_said(elt_compare):
    write_group("old", OLD, val_subset=True)
    write_group("old", {4: 2.0}, config={"seed": 4, "matrix_lr": 0.5})
    write_json("theirs/submission.json", {"seed_results": {"42": {"val_bpb": 1.0}, "7": {"val_bpb": 1.1}}})
    output = elt_compare("old=old", "theirs")
    for words in ("Welch", "more than the seed: MATRIX_LR.", "old was scored on a subset", "does not give val_bytes"):
        assert words in output


def test_two_tokenizers_compare_in_bytes_only(elt_compare):
    write_group("old", OLD)
    write_group("new", NEW, tokens=600, hashes={"val": "other", "tokenizer": "other"})
    assert rows(elt_compare("old", "new"))["new"][-1] == "yes (p = 7.5e-05)"
    with pytest.raises(UserError, match="different tokenizers"):
        elt_compare("old", "new", "--metric", "val_loss")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hashes": {"val": "other", "tokenizer": "k"}}, "different text: hashes.val"),
        ({"val_bytes": 99, "val_subset": True}, "different text: val_bytes .* subset"),
        ({"val_split": "train"}, "different text: one has VAL_SPLIT=train"),
        ({"val_bpb": math.nan}, "val_bpb = nan"),
        ({"val_bpb": None}, "no number 'val_bpb'; it has val_loss, .*bpb_by_loops.1"),
        ({"config": {"seed": 1}}, "seed 1 twice"),
        ({"config": {}}, 'no "config" with a "seed"'),
        ({"config": None}, "damaged result.json"),
    ],
)
def test_bad_results_are_refused(elt_compare, changes, message):
    write_group("old", OLD)
    write_group("new", NEW, **changes)
    with pytest.raises(UserError, match=message):
        elt_compare("old", "new")


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("4/train.log", "", "4 has no result.json"),
        ("2/result.json", '{"val_bpb": 2', "damaged result.json"),
        ("submission.json", "{}", 'no "seed_results"'),
        ("submission.json", '{"seed_results": {}}', "has no runs"),
    ],
)
def test_broken_folders_are_refused(elt_compare, file, text, message):
    write_group("old", OLD)
    Path("old", file).parent.mkdir(exist_ok=True)
    Path("old", file).write_text(text)
    with pytest.raises(UserError, match=message):
        elt_compare("old")


def test_pattern_without_a_match(elt_compare):
    with pytest.raises(UserError, match=r"lost-\* does not exist"):
        elt_compare("a=lost-*")
