"""`elt export`, and its folder in the hands of Transformers."""

import dataclasses
import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from test_sample import restless_model

pytest.importorskip("safetensors")

import train_elt as elt
from eltkit.cli import dispatch
from eltkit.export import export
from eltkit.export.bundle import bundle
from eltkit.runs import open_run
from eltkit.sample import GREEDY, generate, prompt_tokens

TEXTS = ["def f(x):\n    return x + 1 if x else None", "", " a  \u2581é\0<s>\r\n", "x ", "McDonald's USA \ue001\ue004I"]
# None in sys.modules makes an import fail, even where the project is installed.
WITHOUT_PROJECT = """import runpy, sys
sys.modules.update(dict.fromkeys(["train_elt", "eltkit"]))
runpy.run_module(sys.argv.pop(1), run_name="__main__")"""


def needs(package):
    """Skip without importing, which takes these packages seconds."""
    return pytest.mark.skipif(not importlib.util.find_spec(package), reason=f"needs {package}")


def run_without_project(folder, *command):
    env = os.environ | {"HF_HOME": str(folder / "hf"), "HF_HUB_OFFLINE": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-c", WITHOUT_PROJECT, *command]
    done = subprocess.run(command, cwd=folder, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def logits_of(model, row, loops):
    tokens = torch.tensor([row])
    return model.logits(model(tokens, loops), tokens)[0]


def restless_run(folder, caseops, **fields):
    run = open_run(folder)
    tokenizer = elt.train_tokenizer(elt.demo_documents(50_000)[0], 400, caseops=caseops)
    model = restless_model(vocab_size=tokenizer.size)
    model.shape = dataclasses.replace(model.shape, **fields)
    if not model.shape.canonical_pairs:
        model.forbidden = None
    cfg = dataclasses.replace(run.cfg, **dataclasses.asdict(model.shape))
    return dataclasses.replace(run, tokenizer=tokenizer, model=model, cfg=cfg)


@needs("transformers")
def test_transformers_gives_our_results_without_the_project(tiny_run, tmp_path):
    run = restless_run(tiny_run, caseops=True)
    export(run, tmp_path / "model")
    model, rows = run.model, [prompt_tokens(run.tokenizer, text) for text in TEXTS]
    ours = {
        "tokens": dict(zip(TEXTS, rows, strict=True)),
        "logits": {loops: [logits_of(model, row, loops) for row in rows] for loops in (1, 2, 3)},
        "greedy": generate(model, rows, 6, loops=2, sampling=GREEDY),
    }
    torch.save(ours, tmp_path / "ours.pt")
    checks = shutil.copy(Path(__file__).with_name("exported_model_checks.py"), tmp_path)
    run_without_project(tmp_path, "pytest", "-q", "--tb=short", checks)


def test_a_bundle_holds_what_its_roots_use_and_nothing_else(tmp_path):
    (tmp_path / "a.py").write_text(
        "import functools\nimport json\nfrom math import pi, tau\n\nLOW, HIGH = 1, 2\n\n"
        "@functools.cache\ndef turn():\n    return pi * HIGH  # a reason\n\ndef unused():\n    return json, tau\n"
    )
    (tmp_path / "b.py").write_text(
        '"""B."""\nfrom eltkit.a import turn\n\ndef root(unused=1):\n    return turn() * unused\n'
    )
    source, names = bundle([tmp_path / "a.py", tmp_path / "b.py"], ["root"]), {}
    exec(source, names)
    assert names["root"]() == pytest.approx(6.2831853)
    assert "# a reason" in source and not {"unused", "json", "tau"} & set(names)


def test_the_command_writes_a_whole_folder_and_overwrites_nothing(tiny_run, tmp_path, capsys):
    folder = tmp_path / "new" / "model"
    assert dispatch(["export", str(tiny_run), str(folder)]) == 0
    result = json.loads((tiny_run / "result.json").read_bytes())
    assert f"| 2 | {result['bpb_by_loops']['2']:.4f} |" in (folder / "README.md").read_text()
    code = (folder / "modeling_elt.py").read_text() + (folder / "tokenization_elt.py").read_text()
    assert "class Block" in code and "brotli" not in code and "class Trainer" not in code

    (folder / "README.md").write_text("mine")
    for taken in (folder, folder / "README.md"):
        assert dispatch(["export", str(tiny_run), str(taken)]) == 1
        assert "exists already" in capsys.readouterr().err
    assert (folder / "README.md").read_text() == "mine"
    assert list(folder.parent.iterdir()) == [folder]


def test_a_model_without_a_result_goes_into_an_empty_folder(tiny_run, tmp_path):
    shutil.copytree(tiny_run, tmp_path / "run", ignore=shutil.ignore_patterns("result.json", "*.ckpt"))
    (tmp_path / "model").mkdir()
    assert dispatch(["export", str(tmp_path / "run"), str(tmp_path / "model")]) == 0
    assert "bits per byte" not in (tmp_path / "model/README.md").read_text()
