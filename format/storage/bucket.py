"""Requests to one bucket: its clients and credentials, which failures are tried again, and errors without secrets."""

from __future__ import annotations

import errno
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from types import ModuleType
from typing import Any, Literal, TypeVar

from featcache.format.errors import CacheError, StorageError, import_extra
from featcache.format.storage.fork_safety import process
from featcache.format.storage.retries import Retries, may_pass

R = TypeVar("R")
Verb = Literal["read", "list", "create", "write", "upload", "delete"]
CLIENTS = {"s3": "S3Store", "gs": "GCSStore", "az": "AzureStore"}
ENVIRONMENTS = {"s3": "AWS_", "gs": "GOOGLE_", "az": "AZURE_"}
ENDPOINT = re.compile(r"(aws_|azure_|azure_storage_|google_)?(endpoint(_url)?(_s3)?|base_url)")
SECRET = re.compile(r"key|token|secret|sas|password|proxy_url", re.IGNORECASE)
RETRY_SECONDS = 180
# The client's own few retries repeat one failed part, so that a large upload need not start over.
QUICK_RETRIES = {"max_retries": 3, "backoff": {"init_backoff": timedelta(milliseconds=25)}}
TIMEOUTS = {"timeout": "10min", "read_timeout": "60s"}
# The read timeout also runs while a request is being sent, so a part would never get through a slow link.
UPLOAD_TIMEOUTS = {"timeout": "30min"}
TRANSIENT_CODES = ("RequestTimeout", "NoSuchUpload", "InternalError", "SlowDown")
WRONG_REGION = "Received redirect without LOCATION, this normally indicates an incorrectly configured region"
NO_BUCKET_CODES = ("NoSuchBucket", "ContainerNotFound")
DENIED = "Check the credentials, and that they may list, read and (to build) write and delete here."
UNREACHED = "Check the endpoint, the region and the network, and that credentials are set; then try again."
NamedValues = Sequence[tuple[str, Any]]
Provider = Callable[[], dict[str, Any]]
# obstore reads most credentials itself, but not AWS profiles or Google's federated identities.
S3_IDENTITY = re.compile(r"access_key_id|skip_signature|credential_provider|web_identity")
AWS_FILES = {"AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials", "AWS_CONFIG_FILE": "~/.aws/config"}
# botocore renews credentials at the latest ten minutes before they expire.
PROFILE_LIFETIME = timedelta(minutes=9)
GOOGLE_IDENTITY = re.compile(r"service_account|skip_signature|bearer_token")
GCLOUD_FILE = "~/.config/gcloud/application_default_credentials.json"
GOOGLE_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]


class Bucket:
    """One bucket. It pickles with its options, credentials included, and each process makes its own client."""

    def __init__(self, scheme: str, name: str, options: Mapping[str, Any]) -> None:
        self.scheme = scheme
        self.name = name
        self._options = dict(options)
        self._retries = Retries(self._options.pop("retry_seconds", RETRY_SECONDS))
        self._client(uploads=False)

    def request(self, verb: Verb, where: str, send: Callable[[ModuleType, Any], R]) -> R:
        """`send(library, client)`, repeated with backoff while the failure may pass.

        Raises `FileNotFoundError`, `FileExistsError` (a "create" was refused), `EOFError` (a range past the end)
        or `StorageError`.
        """
        library = process().library()
        client = self._client(uploads=verb == "upload")
        errors = library.exceptions
        again = self._retries.start()
        while True:
            try:
                result = send(library, client)
                self._retries.reached = True
                return result
            except BaseException as error:
                if not _from_client(library, error):
                    raise
                kind = type(error)
                text = str(error).partition("\n\nDebug source")[0]
            # Errors are raised outside the handler, so that no traceback shows the client's, which can quote
            # credentials.
            # The status and code are only in the error's text. S3 refuses a delete with a code inside a reply of 200.
            status = int(_first(r"Server returned non-2xx status code: (\d{3})", text) or 0)
            code = _first(r"<Code>(\w{1,60})</Code>", text) or _first(r"\(code: (\w{1,60})\)$", text)
            self._retries.reached |= bool(status or code)
            if kind is FileNotFoundError and code not in (*NO_BUCKET_CODES, *TRANSIENT_CODES):
                raise FileNotFoundError(errno.ENOENT, "No such file", where)
            # S3 answers 409 while another request for the name is under way, which may yet fail.
            if verb == "create" and kind is errors.AlreadyExistsError and (status, self.scheme) != (409, "s3"):
                raise FileExistsError(errno.EEXIST, "File exists", where)
            if status == 416 or (not status and "Wanted range starting at" in text):
                raise EOFError("it is shorter than recorded")
            if status or code:
                passing = may_pass(status) or status == 409 or code in TRANSIENT_CODES
            else:
                # No answer came, or no credentials did.
                passing = kind in (errors.GenericError, errors.UnauthenticatedError)
                passing &= not text.endswith(WRONG_REGION)
            if not (passing and again()):
                raise StorageError(f"Cannot {verb} {where}: {self._explain(status, code, text)}")

    def endpoint(self) -> str:
        """The server's address where the options or the environment give one."""
        found = (value for name, value in self._settings() if ENDPOINT.fullmatch(name) and value)
        return str(next(found, ""))

    def _settings(self) -> list[tuple[str, Any]]:
        """The options, then the provider's environment variables, with lower-case names."""
        return self._given() + self._environment()

    def _given(self) -> list[tuple[str, Any]]:
        return [(str(name).lower(), value) for name, value in self._options.items()]

    def _environment(self) -> list[tuple[str, Any]]:
        prefix = ENVIRONMENTS[self.scheme]
        return [(name.lower(), value) for name, value in os.environ.items() if name.startswith(prefix)]

    def _client(self, *, uploads: bool) -> Any:
        timeouts = UPLOAD_TIMEOUTS if uploads else TIMEOUTS
        return process().client(self, lambda: self._connect(process().library(), timeouts), uploads)

    def _connect(self, library: ModuleType, timeouts: dict[str, str]) -> Any:
        config = dict(self._options)
        endpoint = self.endpoint()
        if endpoint and not re.fullmatch(r"https?://[^\s@?]+", endpoint):
            raise CacheError(
                f"The endpoint for {self.scheme}://{self.name} is not a plain URL. "
                "Give it as https://host[:port], without credentials."
            )
        provider = config.pop("credential_provider", None)
        try:
            if self.scheme == "s3":
                from_profile, defaults = aws_profile(self._given(), self._environment())
                provider = provider or from_profile
                if not endpoint and "endpoint" in defaults:
                    endpoint = config["endpoint"] = defaults["endpoint"]
                has_region = any(value and name.endswith("region") for name, value in self._settings())
                if not has_region and "region" in defaults:
                    config["region"] = defaults["region"]
            if self.scheme == "gs":
                provider = provider or google_federation(self._settings())
            plain = {"allow_http": True} if endpoint.startswith("http://") else {}
            http = timeouts | plain | config.pop("client_options", {})
            return getattr(library._store, CLIENTS[self.scheme])(
                self.name,
                config=config,
                client_options=http,
                retry_config=QUICK_RETRIES,
                credential_provider=provider,
            )
        except (CacheError, ModuleNotFoundError):
            raise
        except Exception as error:
            text = str(error).partition("\n")[0]
        raise CacheError(
            f"Cannot reach {self.scheme}://{self.name} with these settings: {self._scrubbed(text)}. "
            "storage_options takes obstore's names (endpoint, region, access_key_id, ...) with text values."
        )

    def _explain(self, status: int, code: str, text: str) -> str:
        if code in NO_BUCKET_CODES:
            return f"there is no bucket {self.name!r}. Check its name, or create it."
        if text.endswith(WRONG_REGION) or code == "AuthorizationHeaderMalformed":
            return "the bucket is in another region. Set AWS_REGION, or `region` in storage_options."
        if not (status or code):
            return f"{self._scrubbed(text)}. {UNREACHED}"
        # Only the status and the code are shown, since the body of a refusal repeats the signed request.
        remedy = (
            DENIED
            if status in (400, 401, 403) or code == "AccessDenied"
            else "Check the store, then try again."
        )
        answer = f"{status} ({code})" if status and code else status or code
        return f"the store answered {answer}. {remedy}"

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


def aws_profile(options: NamedValues, environment: NamedValues) -> tuple[Provider | None, dict[str, str]]:
    """Credentials, a region and an endpoint from `~/.aws`. An identity in `options` turns the profile off.

    Credentials in the environment replace only the profile's credentials, as they do for Amazon's own clients.
    """
    files = (os.path.expanduser(os.environ.get(name, usual)) for name, usual in AWS_FILES.items())
    if _has_s3_identity(options) or not any(map(os.path.isfile, files)):
        return None, {}
    session = import_extra("botocore.session", "cloud").Session()
    found = {"region": session.get_scoped_config().get("region"), "endpoint": _s3_endpoint(session)}
    defaults = {name: value for name, value in found.items() if value}
    if _has_s3_identity(environment):
        return None, defaults
    if (credentials := session.get_credentials()) is None:
        raise ValueError("the AWS profile has no credentials (set AWS_PROFILE, or skip_signature=True)")

    def provide() -> dict[str, Any]:
        key, secret, token = credentials.get_frozen_credentials()[:3]
        expiry = datetime.now(UTC) + PROFILE_LIFETIME
        return {"access_key_id": key, "secret_access_key": secret, "token": token, "expires_at": expiry}

    return provide, defaults


def _has_s3_identity(settings: NamedValues) -> bool:
    return any(value and S3_IDENTITY.search(name) for name, value in settings)


def _s3_endpoint(session: Any) -> str | None:
    """The endpoint for S3 in the profile's `services` section, or else the profile's endpoint for all services."""
    if session.get_config_variable("ignore_configured_endpoint_urls"):
        return None
    profile = session.get_scoped_config()
    services = {}
    if section := profile.get("services"):
        services = session.full_config.get("services", {}).get(section)
        if not services:
            raise ValueError(f"the AWS profile names the services section {section!r}, which does not exist")
    endpoint: str | None = services.get("s3", {}).get("endpoint_url") or profile.get("endpoint_url")
    return endpoint


def google_federation(settings: NamedValues) -> Provider | None:
    """Tokens from a file for workload identity federation or impersonation, if that is the file in use."""
    given = (value for name, value in settings if name.endswith("application_credentials") and value)
    path = os.path.expanduser(next(given, GCLOUD_FILE))
    if any(value and GOOGLE_IDENTITY.search(name) for name, value in settings) or not os.path.isfile(path):
        return None
    auth = import_extra("google.auth", "cloud")
    try:
        with open(path, "rb") as file:
            if json.load(file).get("type") in ("service_account", "authorized_user"):
                return None
        # Without scopes, loading sends no request.
        credentials, _ = auth.load_credentials_from_file(path)
    except (OSError, ValueError, AttributeError, auth.exceptions.GoogleAuthError) as error:
        # The library's own text can quote the file.
        raise CacheError(
            f"Cannot use the Google credentials in {path} ({type(error).__name__}). Make the file again with "
            "gcloud, or point GOOGLE_APPLICATION_CREDENTIALS to another."
        ) from None
    scoped = import_extra("google.auth.credentials", "cloud").with_scopes_if_required(
        credentials, GOOGLE_SCOPES
    )
    transport = import_extra("google.auth.transport.requests", "cloud").Request()

    def provide() -> dict[str, Any]:
        scoped.refresh(transport)
        return {"token": scoped.token, "expires_at": scoped.expiry and scoped.expiry.replace(tzinfo=UTC)}

    return provide
