"""Uploading a converted folder to the Hub, or to the server that `HF_ENDPOINT` names."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import HfApi
from huggingface_hub.utils import validate_repo_id

OUTDATED = ["*.py", "*.safetensors", "*.bin", "*.index.json", "*config.json", "chat_template.*"]  # would be read first


def require_pushable(repository: str, force: bool = False) -> str:
    """The full name, if the user is logged in and nothing would be replaced unasked. Nothing is created."""
    validate_repo_id(repository)
    api = HfApi()
    with _explained(f"Cannot push to {repository}. Check the connection, and log in with 'hf auth login'."):
        user = api.whoami()["name"]
        repository = repository if "/" in repository else f"{user}/{repository}"
        files = set(api.list_repo_files(repository)) if api.repo_exists(repository) else set()
    if files - {".gitattributes"} and not force:
        raise FileExistsError(
            f"The repository {repository} holds files. Choose another, or pass --force to replace them."
        )
    return repository


def push(folder: str | os.PathLike[str], repository: str, *, public: bool = False, force: bool = False) -> str:
    """Upload a converted folder, and return the repository's address.

    Args:
        public: Make a new repository public. By default it is private; one that exists stays as it is.
        force: Replace the model in a repository that holds files. Its history keeps the old one.
    """
    if not (Path(folder) / "config.json").is_file():
        raise FileNotFoundError(f"{folder} has no config.json. Give a converted model's folder.")
    api, repository = HfApi(), require_pushable(repository, force)
    with _explained(f"The upload failed, and {folder} is complete. To try again: hf upload {repository} {folder}."):
        address = api.create_repo(repository, private=not public, exist_ok=True)
        api.upload_folder(
            repo_id=repository, folder_path=Path(folder), delete_patterns=OUTDATED, commit_message="Upload with leanvlm"
        )
    return str(address)


@contextmanager
def _explained(remedy: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # which HTTP library raises depends on huggingface_hub's version
        raise OSError(f"{remedy} Cause: {error}") from error
