import json
import os
import re
import shutil
import subprocess
import sys
import time
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

import train_elt as elt
from eltkit.artifact import model_byte_breakdown
from eltkit.cli import dispatch
from eltkit.report import charts
from eltkit.report.smoothing import Reading, moving_mean, spread

ROOT = Path(__file__).parent.parent
DIVIDED_BY_0_1_0 = {
    "format1_fisher_brotli.elt": {
        "header": 290,
        "step sizes": 444,
        "spreads": 387,
        "small parameters": 463,
        "bigram table": 551,
        "attention": 351,
        "MLP": 4385,
        "embedding": 1620,
    },
    "format1_rowwise_zstd.elt": {
        "header": 330,
        "step sizes": 244,
        "spreads": 344,
        "small parameters": 459,
        "bigram table": 556,
        "attention": 334,
        "MLP": 4717,
        "embedding": 1514,
    },
}


class Page(HTMLParser):
    """What a reader sees: the rows of tables, and each chart's series or bars under its title."""

    def __init__(self, path):
        super().__init__()
        self.source = path.read_text("utf-8")
        self.tags = []
        self.rows = []
        self.charts = {}
        self.title = None  # of the open chart
        self.tag = None  # the one that has just opened
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.tag = tag
        attributes = dict(attributes)
        self.tags.append((tag, attributes))
        if tag == "tr":
            self.rows.append([])
        if "data-points" in attributes:
            self.charts[self.title][attributes["data-name"].strip()] = json.loads(attributes["data-points"])

    def handle_endtag(self, tag):
        if tag == "tr" and self.title:
            self.charts[self.title][self.rows[-1][0]] = self.rows[-1][1:]
        if tag == "figure":
            self.title = None
        self.tag = None

    def handle_data(self, text):
        is_part_of_bar = self.tag == "span" and "class" in self.tags[-1][1]
        if self.tag == "h3":
            self.title = text
            self.charts[text] = {}
        elif text.strip() and (self.tag in ("th", "td", "input") or is_part_of_bar):
            self.rows[-1].append(text)

    def row(self, name):
        return next(row[1:] for row in self.rows if row[0] == name)

    @property
    def reloads(self):
        return any("data-reload-seconds" in attributes for _, attributes in self.tags)


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def report(tmp_path):
    def write(*words):
        assert dispatch(["report", *map(str, words)]) == 0
        return Page(tmp_path / "report.html")

    return write


def step(number, loss=1.0, **more):
    row = {"step": number, "seconds": number / 2, "progress": number / 10, "terms": {"teacher": loss}}
    return json.dumps({"event": "step", **row, **more}) + "\n"


def write_run(folder, metrics="", **files):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "metrics.jsonl").write_text(metrics)
    for name, value in files.items():
        (folder / f"{name}.json").write_text(json.dumps(value))
    return folder


def test_a_real_runs_curves_are_its_logged_rows(tiny_run, report):
    rows = [json.loads(line) for line in (tiny_run / "metrics.jsonl").read_text().splitlines()]
    steps = [row for row in rows if row["event"] == "step"]
    drawn = report(tiny_run).charts
    for title, term in {"Teacher's loss": "teacher", "Student's loss": "student", "Distillation": "distill"}.items():
        logged = drawn[title].get("run as logged", drawn[title]["run"])
        assert [loss for _, loss in logged] == [row["mean_terms"][term] for row in steps]
    keys = {"Learning rate": "lr_scale", "λ": "ilsd_lambda", "Gradient norm": "grad_norm", "Memory": "peak_memory_mb"}
    for title, key in keys.items():
        assert drawn[title] == {"run": [[row["step"], row[key]] for row in steps]}
    assert drawn["Depths"]["run student"] == [[row["step"], row["student_depth"]] for row in steps]
    assert drawn["Checkpoints"]["run"] == [[steps[-1]["step"], steps[-1]["seconds"]]]


def test_a_real_runs_result_is_its_result_json(tiny_run, report):
    result = json.loads((tiny_run / "result.json").read_text())
    page = report(tiny_run)
    assert page.rows[1][1:3] == ["finished", f"{result['val_bpb']:.4f}"]
    stages = page.charts["From the float model to the headline"]
    assert stages["float model"] == [f"{result['pre_quant_bpb']:.4f}"]
    assert stages["mixer and cache"] == [f"{result['val_bpb']:.4f}", f"{result['val_bpb'] - result['nn_bpb']:+.4f}"]
    depths = result["anytime"].values()
    assert page.charts["Quality against depth"]["run"] == [[row["layers_run"], row["bpb"]] for row in depths]
    latencies = [[1e6 * row["seconds_per_token"][0], row["bpb"]] for row in depths]
    assert page.charts["Quality against latency"]["run"] == latencies
    sizes = {name: int(cells[0].replace(",", "")) for name, cells in page.charts["Where the bytes went"].items()}
    assert sizes == model_byte_breakdown((tiny_run / "model.elt").read_bytes()) | {"code": result["bytes_code"]}


def test_the_page_loads_nothing_else(tiny_run, report):
    page = report(tiny_run)
    assert [value for _, tag in page.tags for name, value in tag.items() if name in ("src", "href")] == ["data:,"]
    assert not re.search(r"url\(|@import|https?:", page.source) and not page.reloads


def test_a_record_of_version_0_1_0_is_drawn_whole(report):
    record = ROOT / "tests/fixtures/released/record"
    drawn = report(record).charts
    stored = json.loads((record / "submission.json").read_text())
    scores = stored["seed_results"]["2"]["bpb_by_loops"]
    assert drawn["Quality against depth"]["record/seed2"] == [[2 + loops, scores[str(loops)]] for loops in (1, 2, 3, 4)]
    assert "Quality against latency" not in drawn
    assert "record/seed1 and its other seeds, mean" in drawn["Teacher's loss"]
    sizes = {name: int(cells[0].replace(",", "")) for name, cells in drawn["Where the bytes went"].items()}
    assert sum(sizes.values()) == stored["seed_results"]["1"]["bytes_total"]
    assert {"code", "embedding", "attention", "MLP"} < set(sizes)


def test_a_report_imports_neither_torch_nor_the_script(tmp_path):
    program = "import sys; from eltkit.cli import dispatch; dispatch(sys.argv[1:]); print(*sys.modules)"
    command = [sys.executable, "-c", program, "report", "records/cpu", "records/demo", "--out", tmp_path / "page.html"]
    modules = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout.split()
    assert "MLP" in Page(tmp_path / "page.html").charts["Where the bytes went"]
    assert not {"torch", "train_elt"} & set(modules)


def drawn_bytes(report, folder, blob, **result):
    write_run(folder, result=result)
    (folder / "model.elt").write_bytes(blob)
    drawn = report(folder).charts["Where the bytes went"]
    return {name: int(cells[0].replace(",", "")) for name, cells in drawn.items()}


@pytest.mark.parametrize("name", DIVIDED_BY_0_1_0)
def test_an_artifact_of_version_0_1_0_is_divided_as_that_version_did(name, tmp_path, report):
    blob = (ROOT / "tests/fixtures" / name).read_bytes()
    config = vars(elt.load_model(blob).shape)
    assert drawn_bytes(report, tmp_path / "a", blob, config=config) == DIVIDED_BY_0_1_0[name]
    assert model_byte_breakdown(blob) == DIVIDED_BY_0_1_0[name]


def test_the_stated_layout_divides_any_model_and_a_wrong_one_leaves_it_whole(tmp_path, report):
    name = "format1_fisher_brotli.elt"
    blob = (ROOT / "tests/fixtures" / name).read_bytes()
    layout = elt.layout_of(elt.load_model(blob))
    layout["matrices"] = {name.replace("embed", "experts"): shape for name, shape in layout["matrices"].items()}
    drawn = drawn_bytes(report, tmp_path / "a", blob, **layout)
    assert drawn["other matrices"] == DIVIDED_BY_0_1_0[name]["embedding"]
    assert list(drawn.values()) == sorted(drawn.values(), reverse=True)

    wrong = [{"small_parameters": 9}, {"small_parameters": None}, {"matrices": {"a": [10**6, 10**6]}}, {"matrices": 1}]
    for number, change in enumerate(wrong):
        assert drawn_bytes(report, tmp_path / str(number), blob, **layout | change) == {"model": len(blob)}
    assert drawn_bytes(report, tmp_path / "later format", b"ELT\x63" + blob[4:], **layout) == {"model": len(blob)}


def test_latency_is_the_lower_quartile_with_a_bar_to_the_upper(tmp_path, report):
    anytime = {
        "1": {"bpb": 2.0, "layers_run": 4, "seconds_per_token": [1.0, 2.0, 3.0], "tokens_per_second": 1},
        "2": {"bpb": 1.5, "layers_run": 6, "seconds_per_token": [3.0, 4.0, 9.0], "tokens_per_second": 9},
    }
    page = report(write_run(tmp_path / "a", result={"anytime": anytime, "config": {"l_max": 1}}))
    assert page.charts["Quality against depth"] == {"a": [[4, 2.0], [6, 1.5]]}
    assert page.charts["Quality against latency"] == {"a": [[1e6, 2.0], [3e6, 1.5]]}
    whiskers = [re.findall(r"([\d.]+),", tag["d"]) for _, tag in page.tags if tag.get("class") == "whisker"]
    axis = charts.Axis.around([1, 9], charts.LEFT, charts.RIGHT)
    assert np.array(whiskers, float) == pytest.approx(np.vectorize(axis.place)([[1, 3], [3, 9]]), abs=0.011)
    assert ">L=1<" in page.source and ">L=2*<" in page.source and "* an untrained depth" in page.source


def test_means_of_many_steps_are_drawn_unsmoothed_at_their_middle(tmp_path, report):
    numbers = range(100, 3000, 100)
    rows = "".join(step(n, 9.0, mean_terms={"teacher": n % 7}, averaged_steps=100) for n in numbers)
    drawn = report(write_run(tmp_path / "a", rows)).charts["Teacher's loss"]
    assert drawn == {"a": [[n - 49.5, n % 7] for n in numbers]}


def test_single_batches_are_smoothed_and_stay_visible(tmp_path, report):
    batches = [[n, 3 + (-1) ** n] for n in range(1, 201)]
    page = report(write_run(tmp_path / "a", "".join(step(*batch) for batch in batches)))
    assert page.charts["Teacher's loss"]["a as logged"] == batches and "dots: single batches" in page.source
    assert all(abs(loss - 3) < 0.1 for _, loss in page.charts["Teacher's loss"]["a"][20:])


def test_a_moving_mean_follows_a_steep_start_and_removes_noise():
    steps = np.array([1, *range(100, 10_000, 100)])
    truth = 3 + 4 / steps**0.5
    noise = np.random.default_rng(0).normal(0, 0.2, len(steps))

    def error(losses):
        readings = [Reading(number, number, loss, 1) for number, loss in zip(steps, losses, strict=True)]
        return np.array(moving_mean(readings))[:, 1] - truth

    assert np.abs(error(truth)).max() < noise.std() / 5
    assert error(truth + noise).std() < noise.std() / 3


def test_a_moving_mean_counts_every_batch_once():
    readings = [Reading(100, 100, 1.0, batches=9), Reading(101, 101, 11.0, batches=1)]
    assert moving_mean(readings) == [(100, 2.0), (101, 2.0)]


def test_a_short_last_stretch_borrows_only_from_the_one_before():
    readings = [Reading(number, number, 9 - number / 1000, batches=100) for number in range(100, 4001, 100)]
    readings.append(Reading(4001, 4001, 5.0, batches=1))
    assert moving_mean(readings)[-2:] == [(4000, 5.0), (4001, 5.0)]


def test_a_spread_covers_what_all_curves_do():
    lowest, mean, highest = spread([[(0, 0), (4, 4)], [(1, 3), (3, 1), (9, 1)]])
    assert lowest == [(1, 1), (3, 1), (4, 1)]
    assert mean == [(1, 2), (3, 2), (4, 2.5)]
    assert highest == [(1, 3), (3, 3), (4, 4)]
    assert spread([[(0, 0)], [(1, 1)]]).mean == []


def test_only_runs_that_differ_in_seed_alone_are_averaged(tmp_path, report):
    rates_and_seeds = {"a": (1, 1), "b": (1, 2), "c": (2, 3), "d": (3, 1), "e": (3, 1)}
    for name, (rate, seed) in rates_and_seeds.items():
        config = {"matrix_lr": rate, "seed": seed, "out_dir": name}
        write_run(tmp_path / "runs" / name, step(1, seed), config={"config": config})
    drawn = report("runs").charts["Teacher's loss"]
    assert drawn.keys() - rates_and_seeds.keys() == {"a and its other seeds, mean"}
    assert drawn["a and its other seeds, mean"] == [[1, 1.5]]


def test_by_setting_shows_means_without_the_runs_that_diverged(tmp_path, report):
    for script, seed in ("a", 1), ("a", 2), ("a", 3), ("b", 1):
        folder = tmp_path / "runs" / script / str(seed)
        ending = {"failure": {"failure": "diverged"}} if seed == 3 else {"result": {"val_bpb": seed}}
        metrics = step(1, seed, grad_norm=10 * seed)
        write_run(folder, metrics, config={"config": {"seed": seed}, "begun_by": script}, **ending)
    page = report("runs", "--by-setting")
    assert page.row("a")[0] == "2 finished, 1 diverged" and page.row("SCRIPT") == ["a", "b"]
    assert page.charts["Teacher's loss"] == {"a": [[1, 1.5]], "b/1": [[1, 1]]}
    assert page.charts["Gradient norm"] == {"a": [[1, 15]], "b/1": [[1, 10]]}


def read_events(folder):
    accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    events = accumulator.EventAccumulator(str(folder)).Reload()
    return {tag: events.Scalars(tag) for tag in events.Tags()["scalars"]}


def test_tensorboard_reads_a_real_runs_metrics(tiny_run, tmp_path):
    pytest.importorskip("tensorboard")
    assert dispatch(["report", str(tiny_run), "--tensorboard", "events"]) == 0
    events = read_events(tmp_path / "events/run")
    rows = [json.loads(line) for line in (tiny_run / "metrics.jsonl").read_text().splitlines()]
    steps = [row for row in rows if row["event"] == "step"]
    losses = events["train/mean_terms/teacher"]
    assert [event.step for event in losses] == [row["step"] for row in steps]
    assert [event.value for event in losses] == pytest.approx([row["mean_terms"]["teacher"] for row in steps])
    assert losses[-1].wall_time - losses[0].wall_time == pytest.approx(
        steps[-1]["seconds"] - steps[0]["seconds"], abs=1e-4
    )
    [final] = events["result/val_bpb"]
    assert final.value == pytest.approx(json.loads((tiny_run / "result.json").read_text())["val_bpb"])
    assert not (tmp_path / "report.html").exists()


def test_events_replace_only_those_of_an_earlier_report(tmp_path):
    pytest.importorskip("tensorboard")
    theirs = write_run(tmp_path / "events/a") / "events.out.tfevents.1.theirs"
    theirs.touch()
    for metrics in step(1) + step(2) + step(3), step(1, 5.0) + step(2, None):
        assert dispatch(["report", str(write_run(tmp_path / "a", metrics)), "--tensorboard", "events"]) == 0
    first, second = read_events(tmp_path / "events/a")["train/terms/teacher"]
    assert first.value == 5 and np.isnan(second.value) and theirs.exists()


def test_only_a_losss_opening_may_lie_above_its_chart():
    def chart(high_at):
        points = [(x, 7 if x == high_at else 3 - x / 100) for x in range(100)]
        return charts.plot("", "", "", [charts.Series([0], points)], "after opening")

    assert chart(high_at=0).cut_off == 7 and chart(high_at=0).y.high < 3.1
    assert chart(high_at=50).cut_off is None
    assert chart(high_at=None).cut_off is None


def test_only_the_stages_that_ran_are_drawn(tmp_path, report):
    write_run(tmp_path / "all", result={"quant_bpb": 1.5, "nn_bpb": 1.4, "ttt_bpb": 1.25, "val_bpb": 1.25})
    assert report("all").charts["From the float model to the headline"] == {
        "quantized": ["1.5000"],
        "quantized, sliding": ["1.4000", "-0.1000"],
        "test-time training": ["1.2500", "-0.1500"],
    }


def test_runs_overlay_under_distinct_names_with_the_knobs_that_differ(tmp_path, report):
    for folder, seed in ("runs/a/seed", 1), ("runs/b/seed", 2):
        config = {"config": {"seed": seed, "l_max": 3, "out_dir": folder}, "hashes": {"val": folder}}
        write_run(tmp_path / folder, step(4, seed), config=config)
    page = report("runs", "runs/a/seed", "--x", "seconds")
    assert page.charts["Teacher's loss"] == {"a/seed": [[2, 1]], "b/seed": [[2, 2]]}
    assert page.rows[-2:] == [["knob", "a/seed", "b/seed"], ["SEED", "1", "2"]]
    assert "different validation tokens" in page.source


def test_a_half_written_last_line_is_left_for_later(tmp_path, report, capsys):
    for cut in 1, 20, len(step(3)) - 2:
        page = report(write_run(tmp_path / "a", step(1) + step(2) + step(3)[:cut]))
        assert page.charts["Teacher's loss"] == {"a": [[1, 1], [2, 1]]}
        assert page.row("a")[:2] == ["20% trained", "–"]
    assert not capsys.readouterr().err


def test_damaged_files_are_named_and_the_rest_is_drawn(tmp_path, report, capsys):
    folder = write_run(tmp_path / "a", step(1) + step(2)[:9] + step(3) + "[]\n\n" + step(4))
    (folder / "model.elt").write_bytes(b"not a model")
    (folder / "result.json").write_text("{")
    page = report(folder)
    warnings = capsys.readouterr().err
    assert page.charts["Teacher's loss"] == {"a": [[1, 1], [4, 1]]}
    for text in "left out 2 damaged line(s), from line 2 on", "a: model.elt: ", "result.json is damaged":
        assert text in page.source and text in warnings


def test_json_of_another_form_is_named(tmp_path, report, capsys):
    page = report(write_run(tmp_path / "a", step(1), config={"config": "base.yaml"}))
    assert page.charts["Teacher's loss"] == {"a": [[1, 1]]} and "config.json is damaged" in page.source
    assert dispatch(["report", str(write_run(tmp_path / "b", submission={"elt_format": 1}))]) == 1
    assert "submission.json is damaged" in capsys.readouterr().err


def test_a_link_or_a_device_is_not_replaced_by_the_page(tmp_path, capsys):
    (tmp_path / "empty").touch()
    (tmp_path / "link").symlink_to("empty")
    os.mkfifo("pipe")
    for out in "link", "pipe":
        assert dispatch(["report", str(write_run(tmp_path / "a", step(1))), "--out", out]) == 1
        assert "no plain file" in capsys.readouterr().err
    assert (tmp_path / "link").is_symlink() and (tmp_path / "pipe").is_fifo()


def test_a_run_is_drawn_at_every_stage(tmp_path, tiny_run, report):
    folder = tmp_path / "a"
    folder.mkdir()
    stages = {
        "no step yet": ["config.json", "train.log"],
        "exported, no score yet": ["training.json", "model.elt", "metrics.jsonl"],
        "finished": ["result.json"],
    }
    for status, files in stages.items():
        for name in files:
            shutil.copy(tiny_run / name, folder)
        page = report(folder)
        assert page.row("a")[0] == status
        assert ("Quality against depth" in page.charts) == (status != "no step yet")


@pytest.mark.parametrize("values", [(float("inf"), float("nan")), (None, None)])
def test_a_diverged_loss_is_counted_and_not_drawn(values, tmp_path, report):
    lost = (
        step(number, value, grad_norm=value, layer_grain={"embed": value}) for number, value in enumerate(values, 2)
    )
    page = report(write_run(tmp_path / "a", step(1, 2.0, grad_norm=1) + "".join(lost)))
    assert page.source.count("Not drawn: 2 NaN or infinite") == 2
    assert page.charts["Teacher's loss"]["a"] == [[1, 2]]


def test_a_subset_says_so(tmp_path, report):
    result = {"val_subset": True, "val_tokens": 5000, "anytime": {"1": {"tokens": 1000}}}
    source = report(write_run(tmp_path / "a", result=result)).source
    assert "subset of the validation split, 5,000 targets" in source and "each L cover 1,000 of" in source


def test_throughput_is_that_of_each_stretch(tmp_path, report):
    rows = step(2, tokens_per_second=1000) + step(4, tokens_per_second=600)  # 1000 tokens by 1 s, and 1200 by 2 s
    assert report(write_run(tmp_path / "a", rows)).charts["Throughput"] == {"a": [[2, 1000], [4, 200]]}
    tuned = write_run(tmp_path / "b", rows, config={"finetune": {}})
    assert report(tuned).charts["Throughput"] == {"b": [[2, 1000], [4, 600]]}


def test_layer_grain_weights_are_drawn_by_name(tmp_path, report):
    rows = "".join(step(n, layer_grain={"embed": 1 / n, "layer0.pass2": n}) for n in (1, 2))
    drawn = report(write_run(tmp_path / "a", rows)).charts
    assert drawn["Layer-grain weights"] == {"embed": ["0.500"], "layer0.pass2": ["2.000"]}
    assert drawn["Layer-grain weights in training"]["a embed"] == [[1, 1], [2, 0.5]]


def test_fine_tuning_is_drawn_and_ends_with_its_model(tmp_path, tiny_run, report):
    folder = write_run(tmp_path / "a", step(1, terms={"kl": 0.1}, rollouts={"reward": 0.5}), config={"finetune": {}})
    shutil.copy(tiny_run / "model.elt", folder)
    page = report(folder, "--watch")
    assert page.row("a")[0] == "finished"
    assert (page.charts["Reward"], page.charts["Loss term: kl"]) == ({"a": [[1, 0.5]]}, {"a": [[1, 0.1]]})


def test_a_record_is_a_run_for_each_seed(tmp_path, tiny_run, report):
    results = {"7": {"val_bpb": 1.5, "bytes_code": 1000}, "8": {"val_bpb": 1.25, "bytes_code": 2000}}
    folder = tmp_path / "best"
    folder.mkdir()
    record = {"elt_format": 1, "config": {}, "seed_results": results, "artifact_seed": 8}
    (folder / "submission.json").write_text(json.dumps(record))
    (folder / "metrics_seed7.jsonl").write_text(step(1) + '{"event": "score", "label": "quantized", "bpb": 2}\n')
    shutil.copy(tiny_run / "model.elt", folder)
    page = report(folder)
    assert [page.row(f"best/seed{seed}")[1] for seed in results] == ["1.5000", "1.2500"]
    assert page.charts["Teacher's loss"] == {"best/seed7": [[1, 1]]}
    assert page.charts["From the float model to the headline"]["quantized"] == ["2.0000"]
    assert page.charts["Where the bytes went"]["code"][::2] == ["2,000"]  # only the seed whose artifact is kept


def test_names_stay_text(tmp_path, report):
    def tags(name):
        metrics = step(1, terms={name: 1}, layer_grain={name: 2})
        write_run(tmp_path / name, metrics, config={"config": {"data_path": f"</script>{name}"}})
        page = report(name, write_run(tmp_path / "other", config={"config": {"data_path": ""}}))
        assert page.charts[f"Loss term: {name}"] == {name: [[1, 1]]} and page.row("DATA_PATH") == [f"</script>{name}"]
        return [(tag, list(attributes)) for tag, attributes in page.tags]

    assert tags("\"'><img src=x onerror=alert(1)> &amp; {{ 7 * 7 }} 模型") == tags("plain")


def test_watch_follows_a_run_from_before_its_start_to_its_end(tmp_path, report, monkeypatch):
    events = [
        lambda: write_run(tmp_path / "a", step(1) + step(2)[:30]),
        lambda: write_run(tmp_path / "a", step(1) + step(2) + step(3)),
        lambda: write_run(tmp_path / "a", step(1) + step(2)),  # resuming forgets the steps after the checkpoint
        lambda: write_run(tmp_path / "a", step(1) + step(2), result={"val_bpb": 1.25}),
    ]
    seen = []

    def sleep(_):
        page = Page(tmp_path / "report.html")
        seen.append((page.row("a")[0], page.reloads))
        events.pop(0)()

    monkeypatch.setattr(time, "sleep", sleep)
    page = report("a", "--watch")
    assert seen == [(status, True) for status in ("no step yet", "10% trained", "30% trained", "20% trained")]
    assert page.row("a")[:2] == ["finished", "1.2500"] and not page.reloads


def test_an_interrupted_watch_leaves_a_page_that_does_not_reload(tmp_path, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(time, "sleep", interrupt)
    assert dispatch(["report", str(write_run(tmp_path / "a", step(1))), "--watch"]) == 0
    assert not Page(tmp_path / "report.html").reloads


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["typo"], "typo holds no run"),
        (["a", "--out", "a/metrics.jsonl"], "exists and is no report"),
        (["a", "--out", "no/page.html"], "the folder no does not exist"),
        (["a", "--watch", "--interval", "0"], "--interval 0.0"),
    ],
)
def test_a_wrong_command_is_refused_and_changes_nothing(tmp_path, capsys, words, message):
    metrics = write_run(tmp_path / "a", step(1)) / "metrics.jsonl"
    assert dispatch(["report", *words]) == 1
    assert message in capsys.readouterr().err
    assert metrics.read_text() == step(1) and not (tmp_path / "report.html").exists()


def test_thinning_keeps_the_ends_and_every_spike():
    points = [(x, {7777: 50, 12345: -50}.get(x, x % 3)) for x in range(20_000)]
    kept = charts.thin(points)
    assert len(kept) <= charts.MOST_POINTS + 2 and kept == sorted(kept)
    assert {points[0], points[7777], points[12345], points[-1]} <= set(kept)


@pytest.mark.parametrize("values", [[0], [3, 3], [1, 2], [1.0801, 1.0803], [-0.4, 0.3], [5e6, 7.7e6], [1e-9, 1e30]])
def test_an_axis_holds_its_values_and_its_ticks_are_where_they_say(values):
    axis = charts.Axis.around(values, 0, 100)
    assert all(0 <= axis.place(value) <= 100 for value in values) and 1 <= len(axis.ticks) <= 7
    for at, label in axis.ticks:
        number, unit = re.fullmatch("(.*?)([kMG]?)", label).groups()
        assert axis.place(float(number) * {"": 1, "k": 1e3, "M": 1e6, "G": 1e9}[unit]) == pytest.approx(at, abs=0.011)
