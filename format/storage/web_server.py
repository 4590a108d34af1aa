"""Requests to a web server: ranges, redirects, retries, and errors that hold no secret."""

from __future__ import annotations

import contextlib
import errno
import re
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any
from urllib.parse import urljoin

from featcache.format.errors import StorageError
from featcache.format.storage import hub
from featcache.format.storage.fork_safety import REQUESTS, process
from featcache.format.storage.retries import Retries, may_pass

if TYPE_CHECKING:
    import requests

TIMEOUTS = (10, 60)
"""The seconds to connect, and between two pieces of a reply."""
MOST_REDIRECTS = 10
NO_RANGES = (
    "the server ignores range requests, which featcache needs to read part of a file. Serve the folder with one "
    "that supports them (`python -m http.server` does not), or download it and open the download."
)
DENIED = "Check the URL, and that the files are public. A user name and password go in ~/.netrc."


class Withheld(StorageError):
    """An answer that some servers give for an absent file: 403, or a web page."""


@dataclass(frozen=True, slots=True)
class Reply:
    content: bytes
    size: int | None
    """The size of the whole file, if the server says."""


class _Passing(Exception):
    """A failure that is worth another try, after at least the seconds `asked` by the server."""

    def __init__(self, explanation: str, asked: float = 0) -> None:
        super().__init__(explanation)
        self.asked = asked


@dataclass(slots=True)
class _Redirect:
    """The URL to which a Parquet file was last redirected, where its other ranges are asked for directly."""

    target: str | None = None
    resolving: threading.Lock = field(default_factory=threading.Lock)


class WebServer:
    """One web server. It pickles without connections, token or signed URLs, which each process gets for itself."""

    def __init__(self, retry_seconds: Any) -> None:
        self._retries = Retries(retry_seconds)
        self._has_served_range = False

    def get(self, url: str, where: str, span: tuple[int, int] | None = None, *, probe: bool = False) -> Reply:
        """A file, or its bytes from `span[0]` up to `span[1]`. A `probe` gets only the size. Errors name `where`.

        Raises `FileNotFoundError`, `EOFError` (a range past the end) or `StorageError`.
        """
        again = self._retries.start()
        while True:
            try:
                return self._attempt(url, where, (0, 1) if probe else span, probe)
            except _Passing as failure:
                if not again(failure.asked):
                    raise StorageError(f"Cannot read {where}: {failure}") from None

    def _attempt(self, url: str, where: str, span: tuple[int, int] | None, probe: bool) -> Reply:
        on_hub = hub.serves(url)
        if not url.endswith(".parquet"):
            return self._fetch(url, where, on_hub, span, probe)[0]
        redirect = process().client(self, dict[str, _Redirect], "redirects").setdefault(url, _Redirect())
        if known := redirect.target:
            # Any failure may mean that the signed URL has expired, since servers have no common way to say so.
            with contextlib.suppress(_Passing, StorageError, FileNotFoundError, EOFError):
                return self._fetch(known, where, on_hub, span, probe)[0]
        if not on_hub:
            redirect.target = None
            reply, redirect.target = self._fetch(url, where, on_hub, span, probe)
            return reply
        # The Hub limits requests to itself, but not to the signed URLs to which it redirects.
        with redirect.resolving:
            if (target := redirect.target) is None or target == known:
                target = redirect.target = self._resolve(url, where)
        return self._fetch(target, where, on_hub, span, probe)[0]

    def _resolve(self, url: str, where: str) -> str:
        """The signed URL from which the Hub serves a file.

        A request with a range would get a URL for that range alone.
        """
        for _ in range(MOST_REDIRECTS):
            with self._request("HEAD", url, where, True, {}) as response:
                if not response.is_redirect:
                    _check_status(response, where, on_hub=True)
                    break
                url = urljoin(url, response.headers["Location"])
            # A repository that was renamed redirects within the Hub first.
            if not hub.serves(url):
                break
        return url

    def _fetch(
        self, url: str, where: str, on_hub: bool, span: tuple[int, int] | None, probe: bool
    ) -> tuple[Reply, str | None]:
        """The reply, and the URL that gave it if the request was redirected."""
        # A proxy may remember that a version was absent.
        headers = {"Cache-Control": "no-cache"} if probe else {}
        if span:
            headers["Range"] = f"bytes={span[0]}-{span[1] - 1}"
        with self._request("GET", url, where, on_hub, headers) as response:
            _check_status(response, where, on_hub)
            reply = _reply(response, span, probe)
        if reply is None and response.status_code == 200 and self._has_served_range:
            # HTTP lets a server answer any range with the whole file, and CDNs do so now and then.
            raise _Passing(NO_RANGES)
        if reply is None:
            raise StorageError(f"Cannot read {where}: {NO_RANGES}")
        if response.status_code == 206:
            self._has_served_range = True
        return reply, response.url if response.history else None

    @contextlib.contextmanager
    def _request(
        self, method: str, url: str, where: str, on_hub: bool, headers: dict[str, str]
    ) -> Iterator[requests.Response]:
        """A response whose body is still to be read. Only a GET follows redirects."""
        import requests  # Late, since it takes a tenth of a second.
        import urllib3

        session = process().client(self, lambda: _session(on_hub), on_hub)
        try:
            with session.request(
                method, url, headers=headers, timeout=TIMEOUTS, stream=True, allow_redirects=method == "GET"
            ) as response:
                self._retries.reached = True
                yield response
                return
        except (FileNotFoundError, EOFError):
            raise
        except (OSError, ValueError, urllib3.exceptions.HTTPError) as error:
            cause = _first_cause(error)
            lasting = isinstance(error, ValueError | requests.TooManyRedirects) or hasattr(cause, "verify_code")
            # The library's own text is not shown, since it quotes URLs, which may be signed.
            text = getattr(cause, "strerror", None) or type(error).__name__
        explanation = f"the request failed ({text}). Check the URL, the network and any proxy, then try again."
        failure = StorageError(f"Cannot read {where}: {explanation}") if lasting else _Passing(explanation)
        raise failure from None


def _session(on_hub: bool) -> requests.Session:
    import requests

    session = requests.Session()
    session.max_redirects = MOST_REDIRECTS
    # A range must count the file's own bytes, and not those of a compressed reply.
    session.headers["Accept-Encoding"] = "identity"
    for scheme in ("http://", "https://"):
        session.mount(scheme, requests.adapters.HTTPAdapter(pool_maxsize=2 * REQUESTS))
    if on_hub:
        session.auth = _with_token
        # After a redirect, requests would put an entry of ~/.netrc in the token's place.
        session.rebuild_auth = lambda request, _: _with_token(request)  # type: ignore[method-assign, assignment]
    return session


def _with_token(request: requests.PreparedRequest) -> requests.PreparedRequest:
    """The Hub is sent the token, and a host to which the Hub redirects is sent no credentials at all."""
    request.headers.pop("Authorization", None)
    if hub.serves(request.url or "") and (token := hub.token()):
        request.headers["Authorization"] = f"Bearer {token}"
    return request


def _check_status(response: requests.Response, where: str, on_hub: bool) -> None:
    status = response.status_code
    headers = response.headers
    if refusal := hub.REFUSALS.get(headers.get("X-Error-Code", "")):
        raise StorageError(f"Cannot read {where}: {refusal}")
    if status in (404, 410):
        raise FileNotFoundError(errno.ENOENT, "No such file", where)
    if may_pass(status):
        # The Hub sends RateLimit with every reply: the requests that remain, and the seconds until it resets.
        asked = re.fullmatch(r"([0-9]{1,9})", headers.get("Retry-After", ""))
        asked = asked or re.search(r"\br=0; *t=([0-9]{1,9})", headers.get("RateLimit", ""))
        raise _Passing(f"the server answered {status}. Try again later.", int(asked[1]) if asked else 0)
    if status not in (200, 206, 416):
        kind = Withheld if status == 403 and not on_hub else StorageError
        raise kind(f"Cannot read {where}: the server answered {status}. {hub.DENIED if on_hub else DENIED}")
    if status == 200 and headers.get("Content-Type", "").startswith("text/html"):
        raise Withheld(f"Cannot read {where}: the server sent a web page in place of the file. {DENIED}")


def _reply(response: requests.Response, span: tuple[int, int] | None, probe: bool) -> Reply | None:
    """The content and size in a response, or None if the server has sent other bytes than those of `span`."""
    status = response.status_code
    headers = response.headers
    encoded = headers.get("Content-Encoding", "identity") != "identity"
    if span is None:
        return Reply(content := response.raw.read(decode_content=True), len(content))
    if status == 416:
        if probe:
            return Reply(b"", 0)
        raise EOFError("it is shorter than recorded")
    if status == 200:
        length = headers.get("Content-Length", "")
        size = int(length) if length.isdecimal() and not encoded else None
        if probe:
            return Reply(b"", size)
        # A server may answer 200 where the range covers the whole file.
        sent = (0, size) if size is not None and size <= span[1] else None
    else:
        match = re.fullmatch(r"bytes ([0-9]+)-([0-9]+)/([0-9]+|\*)", headers.get("Content-Range", ""))
        size = int(match[3]) if match and match[3] != "*" else None
        sent = (int(match[1]), int(match[2]) + 1) if match and not encoded else None
    if sent is None or sent[0] != span[0] or (size is not None and sent[1] != min(span[1], size)):
        return None
    if len(content := response.raw.read()) != sent[1] - sent[0]:
        raise _Passing("the reply was cut short. Check the network, then try again.")
    return Reply(content, size)


def _first_cause(error: BaseException) -> BaseException:
    """The operating system's error behind those of the libraries, if there is one."""
    while not getattr(error, "strerror", None) and (inner := error.__cause__ or error.__context__):
        error = inner
    return error
