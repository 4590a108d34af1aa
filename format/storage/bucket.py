"""Requests to one bucket: its client, its credentials, retries, and errors that hold no secret."""

from __future__ import annotations

import errno
import os
import random
import re
import time
from collections.abc import Callable, Mapping
from datetime import UTC, datetime, timedelta
from types import ModuleType
from typing import Any, TypeVar

from featcache.format.errors import CacheError, StorageError, brief, import_extra
from featcache.format.storage.fork_safety import process

R = TypeVar("R")
CLIENTS = {"s3": "S3Store", "gs": "GCSStore", "az": "AzureStore"}
ENVIRONMENTS = {"s3": "AWS_", "gs": "GOOGLE_", "az": "AZURE_"}
ENDPOINT = re.compile(r"(aws_|azure_|azure_storage_|google_)?(endpoint(_url)?(_s3)?|base_url)")
SECRET = re.compile(r"key|token|secret|sas|password|proxy_url", re.IGNORECASE)
S3_IDENTITY = re.compile(r"access_key_id|skip_signature|credential_provider|web_identity")
AWS_FILES = {"AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials", "AWS_CONFIG_FILE": "~/.aws/config"}
RETRY_SECONDS = 180
FIRST_CONTACT_SECONDS = 3
LONGEST_PAUSE = 10
# botocore renews credentials at the latest ten minutes before they expire.
PROFILE_LIFETIME = timedelta(minutes=9)
# The client's own few retries spare a large upload from starting over for the sake of one part.
QUICK_RETRIES = {"max_retries": 3, "backoff": {"init_backoff": timedelta(milliseconds=25)}}
TIMEOUTS = {"timeout": "10min", "read_timeout": "60s"}
TRANSIENT_CODES = ("RequestTimeout", "NoSuchUpload")
NO_BUCKET_CODES = ("NoSuchBucket", "ContainerNotFound")
DENIED = "Check the credentials, and that they may list, read and (to build) write and delete here."
UNREACHED = "Check the endpoint, the region and the network, and that credentials are set; then try again."

# Its own generator, so that a retry does not disturb the seeded one that training uses.
_jitter = random.SystemRandom()


class Bucket:
    """Pickles with its options, credentials included; each process makes its own client."""

    def __init__(self, scheme: str, name: str, options: Mapping[str, Any]) -> None:
        self.scheme, self.name, self._options = scheme, name, dict(options)
        self._patience = self._options.pop("retry_seconds", RETRY_SECONDS)
        self._reached = False
        if not isinstance(self._patience, int | float) or not self._patience >= 0:
            raise CacheError(f"retry_seconds is {brief(self._patience)}. Give a number of seconds.")
        process().client(self, self._connect)

    def request(self, verb: str, where: str, send: Callable[[ModuleType, Any], R]) -> R:
        """`send(library, client)`, repeated with backoff while the failure may pass.

        Raises `FileNotFoundError`, `FileExistsError` (a conditional PUT was refused), `EOFError` (a range
        past the end) or `StorageError`.
        """
        library, client = process().client(self, self._connect)
        start, pause = time.monotonic(), 0.05
        while True:
            try:
                result = send(library, client)
                self._reached = True
                return result
            except BaseException as error:
                if not _from_client(library, error):
                    raise
                kind, text = type(error).__name__, str(error).partition("\n\nDebug source")[0]
            # Outside the handler, so that no traceback shows the client's error, which can quote credentials.
            status = int(_first(r"status code: (\d{3})", text) or 0)
            code = _first(r"<Code>(\w{1,60})</Code>", text)
            self._reached |= status > 0
            if kind == "FileNotFoundError" and code not in (*NO_BUCKET_CODES, *TRANSIENT_CODES):
                raise FileNotFoundError(errno.ENOENT, "No such file", where)
            # S3 answers 409 while another request for the name is under way, which may yet fail.
            if kind == "AlreadyExistsError" and not (status == 409 and self.scheme == "s3"):
                raise FileExistsError(errno.EEXIST, "File exists", where)
            if status == 416 or "Wanted range starting at" in text:
                raise EOFError("it is shorter than recorded")
            transient = (
                status in (408, 409, 429) or (status >= 500 and status != 501) or code in TRANSIENT_CODES
            )
            transient |= not status and kind == "GenericError" and "redirect" not in text
            # An endpoint that has never answered is more likely mistyped than busy.
            patience = self._patience if self._reached else min(self._patience, FIRST_CONTACT_SECONDS)
            if not transient or time.monotonic() - start >= patience:
                raise StorageError(f"Cannot {verb} {where}: {self._explain(status, code, text)}")
            time.sleep(_jitter.uniform(pause / 2, pause))
            pause = min(2 * pause, LONGEST_PAUSE)

    def endpoint(self) -> str:
        """The server's address where the options or the environment give one."""
        found = (value for name, value in self._settings() if ENDPOINT.fullmatch(name) and value)
        return str(next(found, ""))

    def _settings(self) -> list[tuple[str, Any]]:
        """The options, then the provider's environment variables, with lower-case names."""
        prefix = ENVIRONMENTS[self.scheme]
        environment = [(name, value) for name, value in os.environ.items() if name.startswith(prefix)]
        return [(str(name).lower(), value) for name, value in (*self._options.items(), *environment)]

    def _connect(self, library: ModuleType) -> Any:
        config, endpoint = dict(self._options), self.endpoint()
        if endpoint and not re.fullmatch(r"https?://[^\s@?]+", endpoint):
            raise CacheError(
                f"The endpoint for {self.scheme}://{self.name} is not a plain URL. "
                "Give it as https://host[:port], without credentials."
            )
        provider = config.pop("credential_provider", None)
        try:
            if self.scheme == "s3" and (profile := self._aws_profile()):
                provider, defaults = profile
                config, endpoint = defaults | config, endpoint or defaults.get("endpoint", "")
            plain = {"allow_http": True} if endpoint.startswith("http://") else {}
            http = TIMEOUTS | plain | config.pop("client_options", {})
            return getattr(library._store, CLIENTS[self.scheme])(
                self.name,
                config=config,
                client_options=http,
                retry_config=QUICK_RETRIES,
                credential_provider=provider,
            )
        except ModuleNotFoundError:
            raise
        except Exception as error:
            text = str(error).partition("\n")[0]
        raise CacheError(
            f"Cannot reach {self.scheme}://{self.name} with these settings: {self._scrubbed(text)}. "
            "storage_options takes obstore's names (endpoint, region, access_key_id, ...) with text values."
        )

    def _aws_profile(self) -> tuple[Callable[[], dict[str, Any]], dict[str, str]] | None:
        """Credentials and settings from `~/.aws`, the one link of the usual chain that obstore lacks."""
        names = [name for name, value in self._settings() if value]
        files = (os.path.expanduser(os.environ.get(name, usual)) for name, usual in AWS_FILES.items())
        if any(map(S3_IDENTITY.search, names)) or not any(map(os.path.isfile, files)):
            return None
        session = import_extra("botocore.session", "cloud").Session()
        credentials, profile = session.get_credentials(), session.get_scoped_config()
        if credentials is None:
            raise ValueError("the AWS profile has no credentials (set AWS_PROFILE, or skip_signature=True)")

        def provide() -> dict[str, Any]:
            key, secret, token = credentials.get_frozen_credentials()[:3]
            expiry = datetime.now(UTC) + PROFILE_LIFETIME
            return {"access_key_id": key, "secret_access_key": secret, "token": token, "expires_at": expiry}

        region = None if any(name.endswith("region") for name in names) else profile.get("region")
        defaults = {"region": region, "endpoint": None if self.endpoint() else profile.get("endpoint_url")}
        return provide, {name: value for name, value in defaults.items() if value}

    def _explain(self, status: int, code: str, text: str) -> str:
        if code in NO_BUCKET_CODES:
            return f"there is no bucket {self.name!r}. Check its name, or create it."
        if "redirect" in text or code == "AuthorizationHeaderMalformed":
            return "the bucket is in another region. Set AWS_REGION, or `region` in storage_options."
        if not status:
            return f"{self._scrubbed(text)}. {UNREACHED}"
        # Only the status and the code are shown, since the body of a refusal repeats the signed request.
        remedy = DENIED if status in (400, 401, 403) else "Check the store, then try again."
        return f"the store answered {status}{code and f' ({code})'}. {remedy}"

    def _scrubbed(self, text: str) -> str:
        for name, value in self._settings():
            if SECRET.search(name) and isinstance(value, str) and len(value.strip()) > 3:
                text = text.replace(value.strip(), "***")
        text = re.sub(r"(?<=://)[^/\s]*@|\?\S+", "", text)
        return "".join(c if c.isprintable() else " " for c in text)[:400].rstrip(". ")


def _from_client(library: ModuleType, error: BaseException) -> bool:
    # A Rust panic, such as a line break in a key causes, is not an `Exception`.
    known = (library.exceptions.BaseError, OSError, ValueError, NotImplementedError)
    return isinstance(error, known) or type(error).__name__ == "PanicException"


def _first(pattern: str, text: str) -> str:
    return match[1] if (match := re.search(pattern, text)) else ""
