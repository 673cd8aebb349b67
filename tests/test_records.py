"""The committed records verify as far as their data allows, and the leaderboard lists them."""

from pathlib import Path

import pytest

pytest.importorskip("python_minifier")

from eltkit.cli import dispatch
from eltkit.records import leaderboard, reproduce
from eltkit.runs import open_run
from train_elt import UserError

RECORDS = Path(__file__).parents[1] / "records"
FOLDERS = sorted(path for path in RECORDS.glob("[!.]*") if path.is_dir())

pytestmark = pytest.mark.skipif(not FOLDERS, reason="this checkout has no records")


@pytest.mark.parametrize("folder", FOLDERS, ids=[folder.name for folder in FOLDERS])
def test_the_record_verifies(folder):
    # Its own script scores it, so that a better mixer in train_elt.py does not fail the records before it.
    assert dispatch(["verify", str(folder), "--run-script"]) == 0


@pytest.mark.parametrize("folder", FOLDERS, ids=[folder.name for folder in FOLDERS])
def test_the_record_can_be_reproduced_with_no_flag(folder):
    assert reproduce.is_ours(folder), "add the SHA-256 of its train_gpt.py to RELEASED_SCRIPTS"


def test_the_leaderboard_is_up_to_date():
    committed = (RECORDS / "README.md").read_text("utf-8")
    assert committed == leaderboard.leaderboard(RECORDS), "run `elt record --leaderboard`"


def test_the_demo_record_opens_as_a_run_and_the_cpu_record_names_its_tokenizer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    opened = open_run(RECORDS / "demo")
    assert (opened.cfg.preset, opened.cfg.vocab_size) == ("demo", opened.tokenizer.size)
    with pytest.raises(UserError, match="make data VOCAB_SIZE=1024"):
        open_run(RECORDS / "cpu")
