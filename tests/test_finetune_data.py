"""Fine-tuning data in the forms in which it is published."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("webencodings")

from eltkit.cli import dispatch
from eltkit.finetune import records
from eltkit.finetune.records import Reader
from eltkit.runs import open_run
from eltkit.sample import GREEDY, complete
from train_elt import UserError

ALPACA = [
    {"instruction": "Give the opposite.", "input": "hot", "output": "cold"},
    {"instruction": "Name a colour.", "input": "", "output": "Green."},
]
ALPACA_PAIRS = [("Give the opposite.\n\nhot", "cold"), ("Name a colour.", "Green.")]
TURNS = [
    ("system", "Be brief."),
    ("user", "A colour?"),
    ("assistant", "Green."),
    ("user", "More"),
    ("assistant", "Red"),
]
MESSAGES = [{"role": role, "content": text} for role, text in TURNS]
SHAREGPT = [{"from": {"user": "human", "assistant": "gpt"}.get(role, role), "value": text} for role, text in TURNS]
FIRST_TURN = ("System: Be brief.\nUser: A colour?\nAssistant:", " Green.")
SECOND_TURN = ("System: Be brief.\nUser: A colour?\nAssistant: Green.\nUser: More\nAssistant:", " Red")


def write_lines(folder, rows):
    path = folder / "data.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.parametrize(
    "record, pairs",
    [
        ({"prompt": "a", "completion": "b"}, [("a", "b")]),
        ({"instruction": "a", "Input": "b", "OUTPUT": "c"}, [("a\n\nb", "c")]),
        ({"question": "3+4?", "answer": "3+4=7\n#### 7"}, [("3+4?", "3+4=7\n#### 7")]),
        ({"instruction": "Who?", "context": "Ann ran.", "response": "Ann"}, [("Who?\n\nAnn ran.", "Ann")]),
        ({"prompt": "a", "response": "b", "input": "c", "messages": MESSAGES}, [("a", "b")]),
        ({"messages": MESSAGES}, [FIRST_TURN, SECOND_TURN]),
        ({"prompt": "A colour?", "messages": MESSAGES}, [FIRST_TURN, SECOND_TURN]),
        ({"conversations": SHAREGPT}, [FIRST_TURN, SECOND_TURN]),
        ({"system": "Be brief.", "conversations": SHAREGPT[1:4]}, [FIRST_TURN]),
        ({"prompt": MESSAGES[:4], "completion": MESSAGES[4:]}, [SECOND_TURN]),
        ({"prompt": MESSAGES[:2], "answer": "Green."}, [FIRST_TURN]),
        ({"messages": [*MESSAGES[:2], MESSAGES[2] | {"weight": 0}, *MESSAGES[3:]]}, [SECOND_TURN]),
        ({"messages": [*MESSAGES[:2], MESSAGES[2] | {"content": [{"type": "text", "text": "Green."}]}]}, [FIRST_TURN]),
    ],
)
def test_each_form_gives_its_pairs_and_its_problems(tmp_path, record, pairs):
    path = write_lines(tmp_path, [record])
    assert Reader().pairs(path) == pairs
    assert [(problem.prompt, problem.answer) for problem in Reader().problems(path)] == pairs


@pytest.mark.parametrize("reader", [Reader(), Reader("instruction", "output")])
def test_alpacas_input_reaches_the_prompt_and_its_gaps_are_counted(tmp_path, capsys, reader):
    path = tmp_path / "alpaca.json"
    path.write_text(json.dumps([*ALPACA, ALPACA[0] | {"output": ""}], indent=2))
    assert reader.pairs(path) == ALPACA_PAIRS
    assert "passed over 1 records with no response" in capsys.readouterr().err


def test_a_verifier_needs_only_a_prompt(tmp_path):
    rows = [{"prompt": "a", "most": 2.5}, {"messages": MESSAGES[:2]}, {"messages": MESSAGES}]
    problems = Reader().problems(write_lines(tmp_path, rows), answered=False)
    assert [problem.prompt for problem in problems] == ["a", FIRST_TURN[0], SECOND_TURN[0]]
    assert [problem.record for problem in problems] == rows


def test_numbers_stay_as_they_were_typed(tmp_path):
    typed = ["19.90", "0.00001", "true", "0", "1E5"]
    (path := tmp_path / "numbers.jsonl").write_text("".join(f'{{"prompt":"a","response":{word}}}\n' for word in typed))
    assert [response for _, response in Reader().pairs(path)] == typed


def test_a_file_as_users_save_it_reads_as_a_clean_one(tmp_path):
    path = tmp_path / "saved.jsonl"
    path.write_bytes('\ufeff{"q": "é\\n", "a": "b"}\r\n\r\n{"a": 0, "q": "1\u2028-1"}'.encode())
    assert Reader("q", "a").pairs(path) == [("é\n", "b"), ("1\u2028-1", "0")]
    path = tmp_path / "excel.csv"
    path.write_bytes("prompt;response\r\ncafé?;19.90\r\n".encode("cp1252"))
    assert Reader(encoding="cp1252").pairs(path) == [("café?", "19.90")]
    with pytest.raises(UserError, match="--encoding"):
        Reader().pairs(path)


def test_parquet_and_arrow_hold_conversations(tmp_path):
    pa = pytest.importorskip("pyarrow")
    parquet = pytest.importorskip("pyarrow.parquet")
    table = pa.Table.from_pylist([{"messages": MESSAGES}])
    parquet.write_table(table, tmp_path / "train.parquet")
    saved = tmp_path / "saved"
    saved.mkdir()
    with pa.ipc.new_stream(saved / "data.arrow", table.schema) as stream:
        stream.write_table(table)
    (saved / "state.json").write_text(json.dumps({"_data_files": [{"filename": "data.arrow"}]}))
    (saved / "dataset_info.json").write_text("{}")
    assert Reader().pairs(tmp_path / "train.parquet") == Reader().pairs(saved) == [FIRST_TURN, SECOND_TURN]


@pytest.mark.parametrize(
    "text, cause",
    [
        ("\n", "holds no examples"),
        ('{"messages": [{"role": "user", "content": "a"}]}', "no record has a response"),
        ('\n{"prompt": "a", "reply": "b"}', "line 2: no field 'response'.*--response-field"),
        ('{"prompt": "a", "response": null}', "line 1: field 'response' is empty"),
        ('\n{"prompt": "a", "response": NaN}', "line 2: field 'response' is NaN"),
        ('{"prompt": {"a": 1}, "response": "b"}', "line 1: field 'prompt' is of type dict"),
        ('{"messages": ["a"]}', "line 1: field 'messages', message 1 needs 'role' and 'content'"),
        ('{"messages": [{"role": "user", "content": NaN}]}', "message 1 is NaN"),
        ('{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "a part that is not text"),
        ('{"messages": [{"role": "assistant", "content": null, "tool_calls": [1]}]}', "has 'tool_calls'"),
        (json.dumps({"prompt": "a" * 250_000, "response": "b"}), "line 1: an example of 250,001 characters"),
    ],
    ids=lambda text: text[:40],
)
def test_a_bad_file_is_named_with_its_line(tmp_path, text, cause):
    (path := tmp_path / "bad.jsonl").write_text(text)
    with pytest.raises(UserError, match=f"bad.jsonl.*{cause}"):
        Reader().pairs(path)


def test_a_field_that_the_user_names_must_be_there(tmp_path):
    with pytest.raises(UserError, match="no field 'promt'.*--prompt-field"):
        Reader("promt").pairs(write_lines(tmp_path, [{"messages": MESSAGES}]))


def test_a_file_past_the_limit_is_refused_unread_and_one_that_unfolds_past_it_is_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "MOST_DATA_SIZE", 10_000)
    (path := tmp_path / "large.jsonl").write_bytes(b"\xff" * 10_001)
    with pytest.raises(UserError, match="has 10,001 bytes"):
        Reader().pairs(path)
    with pytest.raises(UserError, match="10,000 characters"):
        Reader().pairs(write_lines(tmp_path, [{"messages": MESSAGES * 30}]))


def test_a_refusal_does_not_wait_for_torch(tmp_path):
    path = write_lines(tmp_path, [{"prompt": "a" * 250_000, "response": "b"}])
    without_torch = "import sys; sys.modules['torch'] = None; from eltkit.cli import main; main()"
    command = [sys.executable, "-c", without_torch, "finetune", "sft", "run", path, "--out", tmp_path / "out"]
    ended = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert "the limit is 250,000" in ended.stderr


def test_sft_teaches_each_answer_and_where_it_ends(tiny_run, tmp_path):
    path = write_lines(tmp_path, [*ALPACA, {"conversations": SHAREGPT}])
    options = "--steps", 50, "--batch", 4, "--lr-scale", 2, "--set", "CALIBRATION_TOKENS=128", "--out", tmp_path / "sft"
    assert dispatch(["finetune", "sft", *map(str, [tiny_run, path, *options])]) == 0
    prompts, responses = zip(*ALPACA_PAIRS, FIRST_TURN, SECOND_TURN, strict=True)
    assert complete(open_run(tmp_path / "sft"), prompts, 20, sampling=GREEDY) == list(responses)


def test_the_exports_chat_template_is_this_layout():
    jinja2 = pytest.importorskip("jinja2")
    template = jinja2.Template(pytest.importorskip("eltkit.export.conventions").CHAT_TEMPLATE)
    assert template.render(messages=MESSAGES[:4], eos_token="|", add_generation_prompt=True) == "|" + SECOND_TURN[0]
    assert template.render(messages=MESSAGES, eos_token="|") == "|" + "".join(SECOND_TURN) + "|"
