"""The Hugging Face Hub: its URLs, its token and its refusals. The environment variables are those of its client."""

from __future__ import annotations

import importlib.util
import os
import re
from urllib.parse import quote, unquote, urlsplit

from featcache.format.errors import CacheError, StorageError, brief

ENDPOINT = "https://huggingface.co"
# A revision holds no slash unless it is escaped, or is one of the Hub's own references.
URL = re.compile(r"hf://datasets/([\w.-]+/[\w.-]+)(?:@(refs/pr/[0-9]+|refs/convert/[\w.-]+|[^/]+))?(/.*)?")
LOG_IN = "set HF_TOKEN, or run `hf auth login`"
REFUSALS = {
    "GatedRepo": f"the repository is gated. Ask for access on its page on the Hub, and {LOG_IN}.",
    "RepoNotFound": f"there is no such repository, or it is private. Check its name; if it is private, {LOG_IN}.",
    "RevisionNotFound": "the repository has no such branch, tag or commit. Check what follows the @.",
    "EgressLimitReached": "the Hub's limit on downloads is reached. Try again when the Hub allows more.",
}
"""The explanation for each value of the Hub's header X-Error-Code."""
DENIED = f"Check the repository's name and your access to it, and {LOG_IN}."


def endpoint() -> str:
    return (os.environ.get("HF_ENDPOINT") or ENDPOINT).rstrip("/")


def web_url(url: str) -> str:
    """Where the Hub serves the files of the folder `hf://datasets/owner/name[@revision][/folder]`."""
    if url.startswith("hf://buckets/"):
        raise CacheError(
            f"{brief(url, 200)} is in a Storage Bucket, which featcache reaches through S3. Give s3://bucket/folder "
            "with the endpoint https://s3.hf.co/owner, the region us-east-1 and the S3 credentials of your token."
        )
    if not (match := URL.fullmatch(url)):
        raise CacheError(
            f"{brief(url, 200)} is not a dataset on the Hugging Face Hub. Give hf://datasets/owner/name, "
            "followed by @revision or /folder if needed."
        )
    revision = quote(unquote(match[2] or "main"), safe="")
    return f"{endpoint()}/datasets/{match[1]}/resolve/{revision}{quote(match[3] or '')}"


def serves(url: str) -> bool:
    """Whether `url` has the Hub's scheme, host and port, which alone may be sent the token."""
    return urlsplit(url.lower())[:2] == urlsplit(endpoint().lower())[:2]


def token() -> str:
    """The user's token, or "". It is looked up for each request, so that no object holds it."""
    environment = os.environ
    if environment.get("HF_HUB_DISABLE_IMPLICIT_TOKEN", "").upper() in ("1", "ON", "YES", "TRUE"):
        return ""
    found = environment.get("HF_TOKEN") or environment.get("HUGGING_FACE_HUB_TOKEN") or _saved_token()
    if not re.fullmatch(r"[!-~]*", found := found.strip()):
        raise StorageError(
            f"The Hugging Face token holds a space or an odd character. To replace it, {LOG_IN}."
        )
    return found


def _saved_token() -> str:
    home = os.environ.get("HF_HOME") or f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    path = os.path.expandvars(os.path.expanduser(os.environ.get("HF_TOKEN_PATH") or f"{home}/token"))
    try:
        with open(path, encoding="ascii", errors="replace") as file:
            saved = file.read()
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        # The token in a shared HF_HOME is someone else's.
        return ""
    except OSError as error:
        raise StorageError(f"Cannot read the Hugging Face token in {path}: {error.strerror}.") from error
    if importlib.util.find_spec("huggingface_hub") is None:
        return saved
    # The Hub's client renews a login that expires. It is asked only if it was imported with these same settings.
    settings = importlib.import_module("huggingface_hub.constants")
    if (path, endpoint()) != (settings.HF_TOKEN_PATH, settings.ENDPOINT):
        return saved
    return importlib.import_module("huggingface_hub").get_token() or ""
