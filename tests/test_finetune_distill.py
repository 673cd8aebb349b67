"""`elt finetune distill`, with a tiny run and tiny random Hugging Face models as teachers."""

import json

import pytest
import torch

pytest.importorskip("webencodings")
pytest.importorskip("tqdm")

from eltkit.cli import dispatch
from eltkit.finetune import teachers
from eltkit.finetune.options import Lesson
from eltkit.finetune.records import Problem, Reader
from eltkit.finetune.teachers import HubTeacher, Reply, RunTeacher
from eltkit.runs import open_run
from eltkit.sample import GREEDY, complete

PROMPTS = ["the cat", "a", "def f(x): return", "a", "import os, sys"]
THREE_CHARACTERS = "--stop", r"(?s)(?<=\S..)"
TEMPLATE = "{% for m in messages %}<{{ m.role[0] }}>{{ m.content }}{% endfor %}<a>"


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def distill(*words):
    return dispatch(["finetune", "distill", *map(str, words)])


@pytest.fixture
def prompts(tmp_path):
    return write_lines(tmp_path / "prompts.jsonl", [{"prompt": prompt} for prompt in PROMPTS])


def saved_teacher(folder, kind="llama", template=None):
    builders = pytest.importorskip("test_score")
    model = builders.tiny_model(kind, vocab_size=260)
    model.generation_config.eos_token_id = [*range(0, 260, 10), 29, 74]  # so that rows end at different times
    model.save_pretrained(folder)
    builders.byte_level(chat_template=template).save_pretrained(folder)
    return str(folder)


def test_a_run_teaches_what_it_would_sample(tiny_run, prompts, tmp_path):
    out = tmp_path / "new" / "taught.jsonl"
    assert (
        distill(tiny_run, prompts, "--out", out, "--unverified", "--loops", 1, "--max-tokens", 9, *THREE_CHARACTERS)
        == 0
    )
    run = open_run(tiny_run)
    whole = complete(run, PROMPTS, 9, loops=1, sampling=GREEDY)
    replies = [teachers.up_to_stop(Reply(text, False), Lesson(stop=THREE_CHARACTERS[1])) for text in whole]
    assert Reader().pairs(out) == [(p, reply.text) for p, reply in zip(PROMPTS, replies, strict=True) if reply.ended]
    source = read_lines(out)[0]["source"]
    assert source["teacher"] == str(tiny_run) and run.model_sha256.startswith(source["weights"])
    assert source["problem"].startswith(f"{prompts}, line") and source["verifier"] == "unverified"
    assert list(out.parent.iterdir()) == [out]


def test_only_new_responses_that_end_and_pass_are_kept(tiny_run, tmp_path, monkeypatch, capsys):
    texts = [" so 4", " so 4", " thus 4.0", " so 5", "4", " "]
    replies = [*(Reply(text, True) for text in texts), Reply(" cut 4", False)]
    monkeypatch.setattr(RunTeacher, "answer", lambda *_: replies)
    messages = [{"role": "user", "content": "2+2?"}]
    data = write_lines(tmp_path / "p.jsonl", [{"prompt": messages, "answer": 4}])
    assert distill(tiny_run, data, "--out", tmp_path / "out.jsonl", "--samples", 7, "--format", r"\w+ (\S+)") == 0
    assert [row["prompt"] for row in read_lines(tmp_path / "out.jsonl")] == [messages] * 2
    assert Reader().pairs(tmp_path / "out.jsonl") == [("User: 2+2?\nAssistant:", text) for text in texts[1:3]]
    assert "2 kept; 1 repeated; 1 wrong; 1 not in the --format; 1 empty; 1 cut off" in capsys.readouterr().out


def test_a_run_need_not_write_the_spacing_that_its_tokenizer_drops(tiny_run, tmp_path, monkeypatch):
    tokenizer = open_run(tiny_run).tokenizer
    monkeypatch.setattr(type(tokenizer), "decode", lambda *_: b"a b")
    monkeypatch.setattr(RunTeacher, "answer", lambda *_: [Reply("a b", True)] * 2)
    data = write_lines(tmp_path / "p.jsonl", [{"prompt": "1", "answer": "a\nb"}, {"prompt": "2", "answer": "a\nc"}])
    assert distill(tiny_run, data, "--out", tmp_path / "out.jsonl") == 0
    assert Reader().pairs(tmp_path / "out.jsonl") == [("1", "a b")]


def test_a_stopped_distillation_goes_on_to_the_same_file(tiny_run, prompts, tmp_path, monkeypatch, capsys):
    words = tiny_run, prompts, "--unverified", "--samples", 3, "--batch", 4, "--max-tokens", 6, *THREE_CHARACTERS
    whole, broken, journal = (tmp_path / name for name in ("whole.jsonl", "broken.jsonl", "broken.jsonl.elt-progress"))
    assert distill(*words, "--out", whole) == 0
    answer = RunTeacher.answer
    calls = []

    def answer_until_interrupted(*arguments):
        calls.append(1)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return answer(*arguments)

    monkeypatch.setattr(RunTeacher, "answer", answer_until_interrupted)
    words += "--out", broken
    assert distill(*words) == 130
    work = journal.read_bytes()
    for content, more, cause in [
        (work, [], "add --resume"),
        (work, ["--resume", "--seed", 1], "seed was 0 and is now 1"),
        (work + b"[1]\n", ["--resume"], "line 4 is damaged"),
    ]:
        journal.write_bytes(content)
        assert distill(*words, *more) == 1
        assert cause in capsys.readouterr().err
        assert journal.read_bytes() == content and not broken.exists()
    journal.write_bytes(work + b'{"outcomes": {"ke')
    assert distill(*words, "--resume") == distill(*words, "--resume") == 0
    assert broken.read_bytes() == whole.read_bytes() and not journal.exists()
    assert len(calls) == 4 + 1


@pytest.mark.parametrize(
    "words, cause",
    [
        ("{run} --out {prompts} --unverified", "exists already"),
        ("{run} --out {prompts} --unverified --resume", "was not made from this teacher"),
        ("{run} --out out.parquet --unverified", "end its name with .jsonl"),
        ("{run} --out out", "or give --verifier or --unverified"),
        ("{run} --out out --unverified --stop (", "--stop '(' is no regular expression"),
        ("{run} --out out --unverified --samples 2 --temperature 0", "would be the same"),
        ("{run} --out out --unverified --max-tokens 1", "no response was kept, so out is not written: 5 cut off"),
        ("./no/such/model --out out --unverified", "no folder, and no name of a model"),
        (". --out out --unverified", "holds no config.json"),
    ],
)
def test_a_refusal_names_its_cause_and_changes_nothing(words, cause, tiny_run, prompts, monkeypatch, capsys):
    teacher, *options = (word.format(run=tiny_run, prompts=prompts) for word in words.split())
    if teacher.startswith("."):
        pytest.importorskip("transformers")
    monkeypatch.chdir(prompts.parent)
    before = prompts.read_bytes()
    assert distill(teacher, prompts, *options) == 1
    assert cause in capsys.readouterr().err
    assert list(prompts.parent.iterdir()) == [prompts] and prompts.read_bytes() == before


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2"])
def test_a_batch_equals_transformers_own_generation_of_each_prompt(kind, tmp_path):
    teacher = HubTeacher(saved_teacher(tmp_path, kind), Lesson(max_tokens=12))
    prompts = [teacher.tokenizer.prompt_tokens(prompt) for prompt in PROMPTS]
    alone = [teacher.model.generate(torch.tensor([row]), max_new_tokens=12)[0, len(row) :].tolist() for row in prompts]
    assert teacher.generate(prompts, torch.Generator(), print) == alone
    assert len(set(map(len, alone))) > 1


def test_a_prompt_that_fills_the_teachers_positions_is_cut_off(tmp_path):
    teacher = HubTeacher(saved_teacher(tmp_path, "gpt2"), Lesson())
    teacher.tokenizer.ends = set()
    assert list(map(len, teacher.generate([[5] * 40, [5] * 30, [5]], torch.Generator(), print))) == [0, 2, 31]
    assert teacher.answer([Problem("", "x" * 40, "", {})], torch.Generator(), print) == [Reply("", ended=False)]


def test_a_chat_template_gets_the_turns(tmp_path):
    folder = saved_teacher(tmp_path / "teacher", template=TEMPLATE)
    turns = [{"role": role, "content": role[-1]} for role in ("system", "user", "assistant")]
    data = write_lines(tmp_path / "p.jsonl", [{"prompt": "Hi"}, {"messages": turns}])
    problems = Reader().problems(data, answered=False)
    for lesson, wanted in (Lesson(), "<u>Hi<a>|<s>m<u>r<a>"), (Lesson(chat_template=False), "Hi|System: m\nUser: r\nA"):
        tokenizer = HubTeacher(folder, lesson).tokenizer
        assert "|".join(tokenizer.inner.decode(tokenizer.prompt_tokens(p.prompt)) for p in problems).startswith(wanted)
    assert distill(folder, data, "--out", tmp_path / "out.jsonl", "--unverified", "--samples", 8) == 0
    assert {prompt for prompt, _ in Reader().pairs(tmp_path / "out.jsonl")} == {p.prompt for p in problems}
