"""`elt record`, `elt verify` and `elt reproduce`, on one two-seed record of the tiny preset."""

import ast
import contextlib
import importlib.metadata
import io
import json
import os
import re
import shutil
import socket
import statistics
import sys

import numpy as np
import pytest
from support import write_shard

pytest.importorskip("python_minifier")

import train_elt as elt
from eltkit.cli import dispatch
from eltkit.records import data as record_data
from eltkit.records import leaderboard, pages, reproduce, verify
from eltkit.records import record as recorder
from eltkit.records.submission import headline
from eltkit.runs import SCRIPT, open_run, read_runs, read_submission, stored_config

NOTE = "# <script>*bold*</script> | [link](x)"
SETTINGS = dict(ITERATIONS="6", CASEOPS_ENABLED="1", CANONICAL_PAIRS="1", PARALLEL_START_LAYER="2", TTT_LORA_RANK="2")
COMMAND = "record", "tiny", *map("=".join, SETTINGS.items()), "--seeds", "5,3", "--note", NOTE


def elt_command(*words):
    with contextlib.redirect_stdout(output := io.StringIO()), contextlib.redirect_stderr(output):
        return dispatch(list(map(str, words))), output.getvalue()


def failures(folder, *options):
    status, output = elt_command("verify", folder, *(options or ["--no-score"]))
    lines = [line for line in output.splitlines() if line.startswith("FAIL")]
    assert status == bool(lines), output
    return "\n".join(lines)


@contextlib.contextmanager
def replaced(path, content):
    before = path.read_bytes()
    path.write_bytes(content)
    yield
    path.write_bytes(before)


@pytest.fixture(scope="module")
def record(tmp_path_factory):
    """It is interrupted between its seeds, and a knob is left in the shell. Tests only read it."""
    root, run_seed = tmp_path_factory.mktemp("repository"), recorder.run_seed

    def interrupt_second(script, work, data, knobs, ranks, **options):
        if knobs["SEED"] == 3:
            raise KeyboardInterrupt
        return run_seed(script, work, data, knobs, ranks, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        patch.setenv("MATRIX_LR", "0.5")
        patch.setattr(recorder, "run_seed", interrupt_second)
        assert elt_command(*COMMAND)[0] == 130 and not list((root / "records").iterdir())
        patch.setattr(recorder, "run_seed", run_seed)
        status, output = elt_command(*COMMAND)
    assert status == 0 and "the shell's MATRIX_LR is ignored" in output, output
    return root / "records" / "tiny"


@pytest.fixture
def copy(record, tmp_path):
    return shutil.copytree(record, tmp_path / "records" / "copy")


# ---- Record ----


def test_the_folder_is_the_challenges(record):
    names = {"README.md", "submission.json", "train_gpt.py", "train_elt.py", "model.elt", "tokenizer.model"}
    names |= {"requirements.txt", "train_seed5.log", "train_seed3.log", "schedule_seed5.json", "schedule_seed3.json"}
    assert {path.name for path in record.iterdir()} == names | {"metrics_seed5.jsonl", "metrics_seed3.jsonl"}
    submission = read_submission(record)
    assert {"author", "github_id", "name", "blurb", "date", "track", "hardware", "pytorch_version"} <= set(submission)
    results = [json.loads(path.read_bytes()) for path in record.parents[1].glob("runs/*/seed*/result.json")]
    assert submission["seeds"] == [5, 3] and len(results) == 2
    assert submission["val_bpb"] == pytest.approx(statistics.mean(result["val_bpb"] for result in results))
    assert submission["val_bpb_std"] == pytest.approx(statistics.stdev(result["val_bpb"] for result in results))
    assert submission["bytes_code"] == (record / "train_gpt.py").stat().st_size
    assert (record / "train_elt.py").read_bytes() == SCRIPT.read_bytes()
    assert (record / "train_seed5.log").read_text().count("preset:tiny") == 1  # the finished seed did not run again


def test_the_requirements_pin_every_package_that_the_script_imports(record):
    imported = set()
    for node in ast.walk(ast.parse(SCRIPT.read_bytes())):
        if isinstance(node, ast.Import):
            imported |= {alias.name.split(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            imported.add(node.module.split(".")[0])
    packages = imported - sys.stdlib_module_names | {"sympy"}  # whose sources are this record's text
    pins = dict(line.split("==") for line in (record / "requirements.txt").read_text().splitlines())
    assert pins == {name: importlib.metadata.version(name).split("+")[0] for name in packages}
    assert "pip install -r requirements.txt" in (record / "README.md").read_text("utf-8")


def test_what_the_challenge_would_miss_is_said_before_any_run(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(recorder, "pack", interrupt)
    words = "record", "tiny", "MAX_WALLCLOCK_SECONDS=600", "--track", "10min_16mb"
    output = elt_command(*words, "--seeds", "1")[1]
    assert "--github-id" in output and "3 seeds" in output
    assert elt_command(*words, "--author", "A", "--github-id", "a") == (130, "")


def test_the_packed_script_trains_what_the_source_trains(record, tmp_path):
    result = elt.run({"PRESET": "tiny", "SEED": "5", "OUT_DIR": str(tmp_path), **SETTINGS}, elt.World())
    assert (tmp_path / "model.elt").read_bytes() == (record / "model.elt").read_bytes()
    recorded = read_submission(record)["seed_results"]["5"]
    assert [result[key] for key in ("val_bpb", "val_bytes")] == [recorded[key] for key in ("val_bpb", "val_bytes")]


def test_no_file_names_this_machine(record):
    for path in [*record.glob("*.log"), *record.glob("*.json*"), record / "README.md", record.parent / "README.md"]:
        text = path.read_text("utf-8")
        assert str(record.parents[1]) not in text and sys.prefix not in text and str(SCRIPT) not in text
        assert len(socket.gethostname()) < 8 or socket.gethostname() not in text


def test_a_record_opens_as_a_run_and_states_its_layout(record):
    opened = open_run(record)
    assert opened.tokenizer.folds_case and opened.model.forbidden is not None and opened.cfg.lane_start == 2
    assert elt.layout_of(opened.model).items() <= read_runs(record)[0].figures.items()


@pytest.mark.parametrize("knobs", [{"ilsd_weight": 0.0}, {"ilsd_share": 0.0}, {"shallow_share": 1.0}])
def test_the_readme_claims_no_self_distillation_if_no_step_had_a_student(knobs):
    config = vars(elt.load_config({"PRESET": "tiny"}))
    assert "self-distillation" in next(pages.method(config))
    assert "self-distillation" not in next(pages.method(config | knobs))


@pytest.mark.parametrize("words", ["left out of 5", "reaches back 32", "N-gram heads", "neural cache", "60% stop"])
def test_the_readme_says_where_the_model_is_no_plain_transformer(words):
    assert words in " ".join(pages.method(vars(elt.load_config({"PRESET": "elastic"}))))
    assert words not in " ".join(pages.method(vars(elt.load_config({"PRESET": "elt"}))))


def test_the_readme_names_only_the_methods_that_were_used(record):
    submission = read_submission(record)
    submission["config"].update(caseops_enabled="0", canonical_pairs=False, ttt_enabled=False)
    for method in "CaseOps", "canonical pairs", "LoRA":
        assert method in (record / "README.md").read_text("utf-8")
        assert method not in pages.readme(submission, "x")


def test_a_note_stays_text(record):
    markdown = pytest.importorskip("markdown_it").MarkdownIt()
    shown = "<p># &lt;script&gt;*bold*&lt;/script&gt; | [link](x)</p>"
    assert shown in markdown.render((record / "README.md").read_text("utf-8"))
    for text in "1. first", "- item", "---", "_a_ val_bpb", "2.5 `x`":
        assert markdown.render(pages.plain(text)) == f"<p>{text}</p>\n"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "name a preset"),
        (["tiyn"], "choose from"),
        (["tiny", "ITERATONS=3"], "no KNOB=VALUE"),
        (["tiny", "SEED=1"], "cannot set SEED"),
        (["tiny", "VAL_MAX_TOKENS=100"], "whole split"),
        (["tiny", "DATA_PATH=missing"], "is no folder"),
        (["cpu", "MAX_WALLCLOCK_SECONDS=301"], "--track open"),
        (["tiny", "--out", "."], "exists"),
    ],
)
def test_bad_requests_are_refused_before_any_run(words, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, output = elt_command("record", *words)
    assert status == 1 and cause in output and not os.listdir()


def test_the_challenges_tokenizer_is_left_out(record, tmp_path, monkeypatch):
    submission = read_submission(record)
    monkeypatch.setattr(recorder, "CHALLENGE_TOKENIZERS", (submission["seed_results"]["5"]["hashes"]["tokenizer"][:8],))
    recorder.write_record(tmp_path / "out", next(record.parents[1].glob("runs/record-*")), submission)
    assert set(os.listdir(record)) - set(os.listdir(tmp_path / "out")) == {"tokenizer.model"}


def test_compare_reads_a_record(record):
    pytest.importorskip("scipy")
    status, output = elt_command("compare", record)
    assert status == 0 and f"{read_submission(record)['val_bpb']:.4f}" in output


def test_the_leaderboard_ranks_and_spares_a_users_readme(record, copy):
    assert (record.parent / "README.md").read_text("utf-8") == leaderboard.leaderboard(record.parent)
    better = shutil.copytree(copy, copy.with_name("z better"))
    elt.write_json(better / "submission.json", {**read_submission(copy), "val_bpb": 0.5, "name": "a|b"})
    board = copy.with_name("README.md")
    board.write_text("mine")
    assert elt_command("record", "--leaderboard", copy.parent)[0] == 1 and board.read_text() == "mine"
    board.unlink()
    status, output = elt_command("record", "--leaderboard", copy.parent)
    assert status == 0 and "z better fails `elt verify`" in output
    assert "0.5000" not in board.read_text("utf-8") and "(copy/README.md)" in board.read_text("utf-8")
    leaderboard.write_leaderboard(copy.parent)
    first, second = (line for line in board.read_text("utf-8").splitlines() if line.startswith("| ["))
    assert first.startswith(r"| [a\|b](z%20better/README.md) | 0.5000") and "(copy/README.md)" in second


# ---- Verify ----


def numbers_in(value, path=()):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from numbers_in(value[key], (*path, key))
    elif not isinstance(value, str):
        yield path


def with_change(submission, path, change):
    target = changed = json.loads(json.dumps(submission))
    for key in path[:-1]:
        target = target[key]
    target[path[-1]] = change(target[path[-1]])
    return json.dumps(changed).encode()


def test_every_figure_of_the_json_is_checked(copy):
    assert not failures(copy)
    submission = read_submission(copy)
    paths = [path for path in numbers_in(submission) if path[0] not in ("config", "data", "elt_format", "layout")]
    paths += [("layout", "small_parameters"), ("layout", "matrices", "embed", 0)]
    assert len(paths) > 40
    for path in paths:
        step = 0.2 if "seconds" in str(path) else 0.0002
        tampered = with_change(submission, path, lambda value, step=step: value + (step if type(value) is float else 1))
        with replaced(copy / "submission.json", tampered):
            assert failures(copy), path


@pytest.mark.parametrize("value", [None, "x", [], float("nan")])
def test_malformed_json_fails_without_a_traceback(copy, value):
    submission = read_submission(copy)
    for path in ["seed_results"], ["seed_results", "3"], ["seed_results", "3", "val_bpb"], ["track"], ["config"]:
        with replaced(copy / "submission.json", with_change(submission, path, lambda _: value)):
            assert failures(copy), path


def test_every_figure_of_a_log_is_checked(copy):
    log = (path := copy / "train_seed3.log").read_text()
    leads = [" seed:", " val_tokens:", r" val_tokens:\d+ of ", "model_params:", "calibration_batches:", "Code size: "]
    leads += [r"batches:\d+ train_time:", "brotli: ", "final val_loss:", r"final \S+ val_bpb:", r"window \S+ val_bpb:"]
    leads += [r"post-ema \S+ val_bpb:", "at L=2 +", "targets and ", "bytes = ", "steps in ", "scored in "]
    with replaced(path, re.sub("model_sha256:.*", "", log).encode()):
        assert "model_sha256" in failures(copy)
    for lead in leads:
        with replaced(path, re.sub(rf"({lead})(?=\d)", r"\g<1>1", log).encode()):
            assert "seed 3" in failures(copy), lead
    with replaced(path, b"\xef\xbb\xbf" + log.replace("\n", "\r\n").encode()):
        assert not failures(copy)


def test_every_figure_of_the_readme_is_checked(copy):
    text = (path := copy / "README.md").read_text("utf-8")
    for lead in r"val_bpb ", r"\n\| 3 \| ", r"\| bpb \| ", "model has ", "threads: ", "ITERATIONS=", "that ran, ":
        with replaced(path, re.sub(rf"({lead})(?=\d)", r"\g<1>1", text).encode()):
            assert "README" in failures(copy), lead
    path.write_text(text + "\nA paragraph of the author's.\n", "utf-8")
    assert not failures(copy)


@pytest.mark.parametrize(
    ("path", "change", "cause"),
    [
        (["data", "kind"], lambda _: "fineweb", "not the whole of FineWeb's"),
        (["data", "kind"], lambda _: "fineweb-sample", "not the first 450 documents"),
        (["config", "l_max"], lambda _: 9, "L_MAX is 9"),
        (["seed_results"], lambda results: results | {"05": results["5"]}, "counted twice"),
    ],
)
def test_a_false_claim_fails_though_the_readme_agrees(copy, path, change, cause):
    submission = json.loads(with_change(read_submission(copy), path, change))
    submission |= headline(submission["seed_results"])
    submission["data"]["train_shards"] = 80
    elt.write_json(copy / "submission.json", submission)
    (copy / "README.md").write_text(pages.readme(submission, "x"), "utf-8")
    assert cause in failures(copy)


def test_every_file_is_checked(copy):
    for path in sorted(set(copy.iterdir()) - {copy / "submission.json", *copy.glob("metrics_*")}):
        content = path.read_bytes()
        with replaced(path, content.replace(b"1", b"2").replace(b"3", b"4")):
            assert failures(copy), path
            path.unlink()
            assert failures(copy), path
    shutil.copy(copy / "train_seed3.log", copy / "train_seed9.log")
    assert "train_seed9.log is left out" in failures(copy)


@pytest.mark.parametrize(
    ("key", "value"),
    [("bytes_total", 16_000_001), ("bytes_model", 300_001), ("train_seconds", 300.01), ("eval_seconds", 300.01)],
)
def test_each_limit_is_the_tracks(copy, key, value):
    submission = {**read_submission(copy), "track": "cpu"}
    submission["config"].update(max_artifact_bytes=10**9, max_model_bytes=0)
    (copy / "submission.json").write_bytes(with_change(submission, ["seed_results", "3", key], lambda _: value))
    assert re.search(rf"FAIL +{key}: seed 3 has .*, over ", failures(copy))


@pytest.fixture
def longer_split(record, tmp_path):
    """The record's validation tokens and then more, in two shards, as FineWeb is to its first documents."""
    tokenizer = elt.Tokenizer((record / "tokenizer.model").read_bytes())
    tokens = tokenizer.stream([*elt.demo_documents(elt.PRESETS["tiny"]["demo_bytes"])[1], "one more document"])
    for number, part in enumerate(np.array_split(tokens, 2)):
        write_shard(tmp_path / f"longer_val_{number}.bin", part)
    write_shard(tmp_path / "other_train_0.bin", tokens)
    return tmp_path


def test_scoring_again_on_a_longer_split(record, longer_split):
    status, output = elt_command("verify", record, "--data", longer_split)
    assert status == 0 and "+0.00000000 from the record's" in output, output
    (longer_split / "longer_val_0.bin").unlink()
    assert "does not start with the record's" in failures(record, "--data", longer_split)


def test_scoring_again_finds_a_false_score_and_runs_nothing_of_the_record(copy):
    submission = read_submission(copy)
    tampered = with_change(submission, ["seed_results", "5", "val_bpb"], lambda bpb: bpb - 0.001)
    (copy / "submission.json").write_bytes(tampered)
    for name in "train_gpt.py", "train_elt.py":
        (copy / name).write_text(f"open({str(copy / 'ran')!r}, 'w')")
    assert "score: val_bpb is" in failures(copy, "--tokenizer", copy / "tokenizer.model")
    assert not (copy / "ran").exists()


def test_only_the_installed_script_gets_migrated_settings(record, monkeypatch):
    submission = read_submission(record)
    submission["config"]["retired_knob"] = 7
    monkeypatch.setattr(verify, "run_seed", lambda script, work, data, knobs, quiet: knobs)
    monkeypatch.setattr(elt, "config_from_json", lambda stored: elt.Config(matrix_lr=stored["matrix_lr"] * 2))
    own, installed = (verify.score_again(record, submission, None, own_script) for own_script in (True, False))
    assert own["RETIRED_KNOB"] == 7 and "RETIRED_KNOB" not in installed
    assert installed["MATRIX_LR"] == 2 * own["MATRIX_LR"]


def test_the_fineweb_sample_gets_its_own_instructions(record, data, monkeypatch):
    opened = record_data.Data.open(elt.load_config({"PRESET": "tiny", "DATA_PATH": str(data)}))
    assert opened.describe()["kind"] == "own"
    monkeypatch.setattr(record_data, "FINEWEB_SAMPLE_SHA256", opened.describe()["scored_sha256"])
    submission = {**read_submission(record), "data": opened.describe()}
    text = pages.readme(submission, "records/x")
    assert "not distributed" in text and "the first 3 documents of FineWeb's validation split" in text
    assert f"VAL_MAX_TOKENS={submission['seed_results']['5']['val_tokens']} " in text


def test_a_folders_name_does_not_make_it_fineweb(data, tmp_path, monkeypatch):
    folder = shutil.copytree(data, tmp_path / "fineweb10B_sp400")
    opened = record_data.Data.open(elt.load_config({"PRESET": "tiny", "DATA_PATH": str(folder)}))
    assert opened.describe()["kind"] == "own"
    monkeypatch.setattr(record_data, "FINEWEB_LEAST_BYTES", 1000)
    assert opened.describe()["kind"] == "fineweb"


@pytest.mark.parametrize("caseops", ["0", "1"])
def test_a_fineweb_record_names_its_variant_and_finds_it(record, data, tmp_path, monkeypatch, caseops):
    monkeypatch.chdir(tmp_path)
    submission = read_submission(record)
    submission["config"]["caseops_enabled"] = caseops
    submission["data"] |= {"kind": "fineweb", "train_shards": 2}
    folder = elt.data_folder(elt.config_from_json(submission["config"]))
    text = pages.readme(submission, "x")
    assert f"CASEOPS_ENABLED={caseops} TRAIN_SHARDS=2\n" in text and f"--data {folder}\n" in text
    shutil.copytree(data, folder)
    assert record_data.Data.of_record(record, submission, None, None).folder == folder


# ---- Reproduce ----


def test_reproduce_replays_the_schedule(record, tmp_path):
    status, output = elt_command("reproduce", record, "--seed", 3, "--runs", tmp_path)
    assert status == 0 and "reproduced: the same model.elt, byte for byte" in output, output
    assert stored_config(next(tmp_path.glob("*/seed3"))).replay == str(record.resolve() / "schedule_seed3.json")


def test_reproduce_checks_the_data_first(record, longer_split):
    status, output = elt_command("reproduce", record, "--data", longer_split, "--runs", longer_split / "runs")
    assert status == 1 and "the hash of train and of val differs" in output and not (longer_split / "runs").exists()


@pytest.mark.parametrize(
    ("change", "torch", "spread", "passes", "reason"),
    [
        (0.0, None, 0.01, False, "on the record's hardware and versions"),
        (0.029, "9", 0.01, True, "within 3 times"),
        (-0.031, "9", 0.01, False, "outside 3 times"),
        (0.0, "9", None, False, "no spread"),
    ],
)
def test_another_artifact_is_judged_by_the_spread_only_elsewhere(record, change, torch, spread, passes, reason):
    recorded = read_submission(record)["seed_results"]["5"]
    versions = recorded["versions"] | ({"torch": torch} if torch else {})
    result = recorded | {"model_sha256": "other", "val_bpb": recorded["val_bpb"] + change, "versions": versions}
    passed, text = reproduce.verdict(recorded, result, spread)
    assert passed == passes and reason in text and ("and is 9" in text) == bool(torch)
