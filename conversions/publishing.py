"""Uploading a converted folder to the Hub, or to the server that `HF_ENDPOINT` names."""

import os
import re
import shlex
import warnings
from pathlib import Path

from huggingface_hub import HfApi
from huggingface_hub.utils import validate_repo_id

from leanvlm.storage.files import read_text

from ..utils.checks import as_input_error
from .hub_source import explained
from .model_card import pinned

# An earlier model's files at the top level, which transformers would load instead of the new ones, or with them.
SHADOWING = re.compile(
    r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|pytorch_model(-\d+-of-\d+)?\.bin(\.index\.json)?"
    r"|(generation|processor|preprocessor|video_preprocessor|tokenizer)_config\.json"
    r"|(tokenizer|special_tokens_map|added_tokens|chat_template)\.json|chat_template\.jinja"
)
ADAPTER = "adapter_config.json"


def require_pushable(repository: str, force: bool = False, token: str | bool | None = None) -> str:
    """The full name, if the user is logged in and nothing would be replaced unasked. Nothing is created."""
    return _name_and_files(HfApi(token=token), repository, force)[0]


def _name_and_files(api: HfApi, repository: str, force: bool) -> tuple[str, set[str]]:
    with as_input_error("This is no name of a repository"):
        validate_repo_id(repository)
    message = f"Cannot push to {repository}. Check the connection, and log in with 'hf auth login'."
    with explained(message, OSError, Exception):  # which HTTP library raises depends on huggingface_hub's version
        user = api.whoami()["name"]
        repository = repository if "/" in repository else f"{user}/{repository}"
        files = set(api.list_repo_files(repository)) if api.repo_exists(repository) else set()
    if files - {".gitattributes"} and not force:
        raise FileExistsError(
            f"The repository {repository} holds files. Choose another, or pass --force to replace its model."
        )
    return repository, files


def push(
    folder: str | os.PathLike[str],
    repository: str,
    *,
    public: bool = False,
    force: bool = False,
    token: str | bool | None = None,
) -> str:
    """Upload a converted folder, and return the repository's address.

    Args:
        public: Make a new repository public. By default it is private; one that exists stays as it is.
        force: Replace the model in a repository that holds files. Its other files stay, and its history keeps all.
        token: By default that of the login.
    """
    if not (Path(folder) / "config.json").is_file():
        raise FileNotFoundError(f"{folder} has no config.json. Give a converted model's folder.")
    api = HfApi(token=token)
    repository, files = _name_and_files(api, repository, force)
    others = sorted(name for name in files if not (Path(folder) / name).exists())
    stale = [name for name in others if SHADOWING.fullmatch(name)]
    flags = [*["--private"] * (not public), *(f"--delete={name}" for name in stale)]
    again = shlex.join(["hf", "upload", repository, os.fspath(folder), *flags])
    with explained(f"The upload failed, and {folder} is complete. To try again, run `{again}`.", OSError, Exception):
        address = api.create_repo(repository, private=not public, exist_ok=True)
        commit = api.upload_folder(
            repo_id=repository, folder_path=Path(folder), delete_patterns=stale, commit_message="Upload with leanvlm"
        )
        _pin_example(api, Path(folder) / "README.md", repository, commit.oid)
    if ADAPTER in others:
        warnings.warn(
            f"{repository} still holds {ADAPTER}. Where PEFT is installed, that adapter and its base model are loaded "
            "in place of this model. Move it to a subfolder.",
            stacklevel=2,
        )
    return str(address)


def _pin_example(api: HfApi, card: Path, repository: str, commit: str) -> None:
    """No commit can name itself, so a second one changes the card alone."""
    if card.is_file() and (text := pinned(own := read_text(card), repository, commit)) != own:
        api.upload_file(
            path_or_fileobj=text.encode(), path_in_repo=card.name, repo_id=repository, commit_message="Pin the example"
        )
