"""Uploading an export to the Hugging Face Hub. Nothing becomes public unless the user says so."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub

from train_elt import UserError, require

MESSAGE = "Upload a model with elt export"
# A model's upload removes earlier weights, since a single file or an adapter would be loaded in place of new shards.
ADAPTER = ["adapter_config.json", "adapter_model.safetensors"]
WEIGHTS = ["model.safetensors", "model.safetensors.index.json", "model-?????-of-?????.safetensors", *ADAPTER]


@contextmanager
def explained(problem: str, advice: str = "") -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # the client's errors share no base, and its HTTP library changes between versions
        raise UserError(f"{problem}: {error}{advice}") from None


def is_private(repository: str, may_be_public: bool) -> bool:
    private = huggingface_hub.HfApi().model_info(repository).private
    require(private or may_be_public, f"{repository} exists and is public: add --public, or name another repository")
    return bool(private)


def check_repository(repository: str, may_be_public: bool) -> None:
    """Refuse what can be refused before the export's work. It changes nothing on the Hub."""
    require(repository.count("/") == 1, f"--push {repository}: name the repository as OWNER/NAME")
    require(huggingface_hub.get_token(), "--push needs a token that may write: run `hf auth login`, or set HF_TOKEN")
    api = huggingface_hub.HfApi()
    with explained(f"--push {repository} cannot be used"):
        api.whoami()
        if api.repo_exists(repository):
            is_private(repository, may_be_public)


def push(path: Path, repository: str, may_be_public: bool) -> str:
    """Upload a file or a folder as one commit, and say where it went. A repository that exists keeps its visibility."""
    api = huggingface_hub.HfApi()
    retry = ["hf", "upload", repository, str(path), "--no-private" if may_be_public else "--private"]
    with explained(f"{path} is whole, but its upload failed", f"\nTo try again: {shlex.join(retry)}"):
        address = api.create_repo(repository, private=not may_be_public, exist_ok=True)
        private = is_private(repository, may_be_public)
        if path.is_dir():
            stale = None if (path / ADAPTER[0]).exists() else WEIGHTS  # the weights there may be the adapter's base
            api.upload_folder(repo_id=repository, folder_path=path, commit_message=MESSAGE, delete_patterns=stale)
        else:
            api.upload_file(repo_id=repository, path_or_fileobj=path, path_in_repo=path.name, commit_message=MESSAGE)
    return f"uploaded to {address}, which is {'private' if private else 'public'}"
