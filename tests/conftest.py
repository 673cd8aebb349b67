import os
from pathlib import Path

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests run side by side, and their models are tiny
os.environ["CUDA_VISIBLE_DEVICES"] = ""

from support import run_tiny, write_corpus


@pytest.fixture(scope="session")
def data(tmp_path_factory) -> Path:
    """A DATA_PATH with a slice of the demo corpus and its lossless tokenizer."""
    return write_corpus(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="session")
def tiny_run(tmp_path_factory, data) -> Path:
    """The folder of a finished run of the tiny preset. Tests only read it."""
    folder = tmp_path_factory.mktemp("tiny") / "run"
    run_tiny(folder, data, SAVE_NLL=1)
    return folder
