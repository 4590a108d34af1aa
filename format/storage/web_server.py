"""GET requests to a web server: ranges, redirects, retries, and errors that hold no secret."""

from __future__ import annotations

import errno
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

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
    """That of the whole file, if the server says."""


class _Passing(Exception):
    """A failure that is worth another try, after at least the seconds `asked` by the server."""

    def __init__(self, explanation: str, asked: float = 0) -> None:
        super().__init__(explanation)
        self.asked = asked


class WebServer:
    """Pickles without connections, token or signed URLs; each process has its own."""

    def __init__(self, retry_seconds: Any) -> None:
        self._retries = Retries(retry_seconds)

    def get(self, url: str, where: str, span: tuple[int, int] | None = None, *, probe: bool = False) -> Reply:
        """A file, or its bytes from `span[0]` up to `span[1]`. A `probe` gets only the size. Errors name `where`.

        Raises `FileNotFoundError`, `EOFError` (a range past the end) or `StorageError`.
        """
        # The Hub limits requests to itself, but not to the signed URLs to which it redirects.
        redirects = process().client(self, dict[str, str], "redirects")
        if known := redirects.get(url):
            try:
                return self._attempt(known, where, span, probe)[0]
            except (_Passing, StorageError, FileNotFoundError, EOFError):
                redirects.pop(url, None)
        again = self._retries.start()
        while True:
            try:
                reply, final = self._attempt(url, where, span, probe)
            except _Passing as failure:
                if not again(failure.asked):
                    raise StorageError(f"Cannot read {where}: {failure}") from None
            else:
                if final and url.endswith(".parquet"):
                    redirects[url] = final
                return reply

    def _attempt(self, url: str, where: str, span: tuple[int, int] | None, probe: bool) -> tuple[Reply, str]:
        """The reply, and the URL that gave it if that is another."""
        import requests  # Late, since it takes a tenth of a second.
        import urllib3

        # Offsets count the file's own bytes. A proxy may remember that a version was absent.
        headers = {"Accept-Encoding": "identity"} | ({"Cache-Control": "no-cache"} if probe else {})
        if span := (0, 1) if probe else span:
            headers["Range"] = f"bytes={span[0]}-{span[1] - 1}"
        session, auth = process().client(self, _session), _with_token if hub.serves(url) else None
        try:
            # requests drops the Authorization header at a redirect to another host or port.
            with session.get(url, headers=headers, auth=auth, timeout=TIMEOUTS, stream=True) as response:
                self._retries.reached = True
                _check_status(response, where, hub.serves(url))
                reply = _reply(response, where, span, probe)
                return reply, response.url if response.history else ""
        except (FileNotFoundError, EOFError):
            raise
        except (OSError, ValueError, urllib3.exceptions.HTTPError) as error:
            cause = _first_cause(error)
            lasting = isinstance(error, ValueError | requests.TooManyRedirects) or hasattr(cause, "verify_code")
            # The library's own text is not shown, since it quotes URLs, which may be signed.
            text = getattr(cause, "strerror", None) or type(error).__name__
        explanation = f"the request failed ({text}). Check the URL, the network and any proxy, then try again."
        raise StorageError(f"Cannot read {where}: {explanation}") if lasting else _Passing(explanation)


def _session() -> requests.Session:
    import requests

    session = requests.Session()
    session.max_redirects = MOST_REDIRECTS
    for scheme in ("http://", "https://"):
        session.mount(scheme, requests.adapters.HTTPAdapter(pool_maxsize=2 * REQUESTS))
    return session


def _with_token(request: requests.PreparedRequest) -> requests.PreparedRequest:
    if token := hub.token():
        request.headers["Authorization"] = f"Bearer {token}"
    return request


def _check_status(response: requests.Response, where: str, on_hub: bool) -> None:
    status, headers = response.status_code, response.headers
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


def _reply(response: requests.Response, where: str, span: tuple[int, int] | None, probe: bool) -> Reply:
    status, headers = response.status_code, response.headers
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
        # A server may answer so where the range is the whole file.
        sent = (0, size) if size is not None and size <= span[1] else None
    else:
        match = re.fullmatch(r"bytes ([0-9]+)-([0-9]+)/([0-9]+|\*)", headers.get("Content-Range", ""))
        size = int(match[3]) if match and match[3] != "*" else None
        sent = (int(match[1]), int(match[2]) + 1) if match and not encoded else None
    if sent is None or sent[0] != span[0] or (size is not None and sent[1] != min(span[1], size)):
        raise StorageError(f"Cannot read {where}: {NO_RANGES}")
    if len(content := response.raw.read()) != sent[1] - sent[0]:
        raise _Passing("the reply was cut short. Check the network, then try again.")
    return Reply(content, size)


def _first_cause(error: BaseException) -> BaseException:
    """The operating system's error behind those of the libraries, if there is one."""
    while not getattr(error, "strerror", None) and (inner := error.__cause__ or error.__context__):
        error = inner
    return error
