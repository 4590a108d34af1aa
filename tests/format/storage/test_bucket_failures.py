"""Which of a bucket's failures are waited out and which are not, and credentials that obstore cannot read itself."""

import json
import subprocess
import sys
import threading
import time
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from object_servers import BUCKET, KEY, SECRET
from web_servers import with_tls

from featcache.format.errors import CacheError, StorageError
from featcache.format.storage import bucket, retries
from featcache.format.storage.locations import open_store

OUTAGE = 6
"""More failures than the client's own retries cover."""


def refusing_deletes(remote, code, times):
    """S3 answers 200 to DeleteObjects, and lists in the body each key that it did not delete."""
    left = [
        f"<DeleteResult><Error><Key>a</Key><Code>{code}</Code><Message>No</Message></Error></DeleteResult>"
    ] * times

    def rewrite(request, body):
        if "?delete" not in request.path or not left:
            return body
        return left.pop().replace(">a<", f">{remote.url.rpartition('/')[2]}/a<").encode()

    remote.proxy.rewrite = rewrite
    return open_store(remote.url, remote.options)


def test_a_refused_delete_is_not_repeated_and_names_the_right_that_it_lacks(remote):
    with pytest.raises(StorageError, match="answered AccessDenied. Check the credentials"):
        refusing_deletes(remote, "AccessDenied", 9).delete("a")
    assert len(remote.proxy.log) == 1


@pytest.mark.parametrize("code", ["InternalError", "SlowDown"])
def test_a_delete_that_fails_for_the_moment_is_repeated(remote, code):
    refusing_deletes(remote, code, 2).delete("a")
    assert len(remote.proxy.log) == 3


def test_a_failed_refresh_of_credentials_is_repeated(remote):
    calls = []

    def provide():
        calls.append(None)
        if len(calls) == 2:
            raise ConnectionError("no answer")
        return {
            "access_key_id": KEY,
            "secret_access_key": SECRET,
            "token": None,
            "expires_at": datetime.now(UTC),
        }

    store = open_store(remote.url, {"endpoint": remote.proxy.endpoint, "credential_provider": provide})
    store.put("a", b"content")
    assert store.read("a") == b"content" and len(calls) == 3


def test_words_in_a_path_decide_nothing_and_a_wrong_region_is_named(remote):
    store = open_store(f"{remote.url}/no-redirects", remote.options)
    store.put("a", b"content")
    remote.proxy.fail_next(["cut"] * OUTAGE)
    assert store.read("a") == b"content"
    remote.proxy.fail_next(["301"])
    with pytest.raises(StorageError, match="another region"):
        store.read("a")


@pytest.mark.parametrize("scheme", ["gs", "az"])
def test_a_conflict_means_an_existing_file_only_to_a_create(remote, scheme):
    options = {
        "gs": {"base_url": remote.proxy.endpoint, "skip_signature": True, "bearer_token": "dummy"},
        "az": {"endpoint": remote.proxy.endpoint, "account_name": "dummy", "sas_key": "sig=dummy"},
    }
    store = open_store(f"{scheme}://{BUCKET}/cache", options[scheme] | {"retry_seconds": 0})
    remote.proxy.meddle = lambda request: "409"
    for attempt in store.read, store.stat, store.names, store.delete, lambda path: store.put(path, b""):
        with pytest.raises(StorageError, match="answered 409"):
            attempt("a")


def test_an_upload_may_take_longer_than_a_reply_is_waited_for(remote, monkeypatch):
    monkeypatch.setitem(bucket.TIMEOUTS, "read_timeout", "20ms")
    store, remote.proxy.latency = open_store(remote.url, remote.options | {"retry_seconds": 0}), 0.2
    upload = store.upload("a")
    upload.write([b"content"])
    upload.finish()
    with pytest.raises(StorageError):
        store.read("a")


def test_patience_counts_from_the_first_failure(monkeypatch):
    clock, patience = [1.0], retries.Retries(100)
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    again, patience.reached = patience.start(), True
    answers = []
    for clock[0] in (5000.0, 5099.0, 5101.0):
        answers.append(again())
    assert answers == [True, True, False]


class TokenService(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        granted = {"accessToken": "dummy-impersonated", "expireTime": "2999-01-01T00:00:00Z"}
        reply = json.dumps(granted | {"access_token": "dummy-exchanged", "expires_in": 3600}).encode()
        self.send_response_only(200)
        self.send_header("Content-Length", len(reply))
        self.end_headers()
        self.wfile.write(reply)


@pytest.mark.parametrize("impersonates", [False, True])
def test_googles_federation_and_impersonation_files_give_the_token(remote, tmp_path, monkeypatch, impersonates):
    (tmp_path / "subject").write_text("dummy")
    with HTTPServer(("127.0.0.1", 0), TokenService) as service:
        here = with_tls(service, tmp_path / "certificate.pem")
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "certificate.pem"))
        threading.Thread(target=service.serve_forever, args=(0.02,), daemon=True).start()
        document = {"type": "external_account", "audience": "dummy", "token_url": here}
        document |= {"subject_token_type": "jwt", "credential_source": {"file": str(tmp_path / "subject")}}
        if impersonates:
            document["service_account_impersonation_url"] = f"{here}/serviceAccounts/dummy:generateAccessToken"
        (tmp_path / "file.json").write_text(json.dumps(document))
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "file.json"))
        remote.proxy.meddle = lambda request: "404"
        with pytest.raises(FileNotFoundError):
            open_store(f"gs://{BUCKET}/cache", {"base_url": remote.proxy.endpoint}).read("a")
        service.shutdown()
    token = "dummy-impersonated" if impersonates else "dummy-exchanged"
    assert remote.proxy.log[0].headers["authorization"] == f"Bearer {token}"


def test_a_users_impersonation_file_is_taken_and_a_broken_one_is_named(remote, tmp_path):
    """Opening a store sends no request."""
    user = {"type": "authorized_user", "client_id": "dummy", "client_secret": SECRET, "refresh_token": "dummy"}
    document = {"type": "impersonated_service_account", "source_credentials": user}
    url = remote.proxy.endpoint.replace("http", "https") + "/serviceAccounts/dummy:generateAccessToken"
    file = tmp_path / "file.json"
    options = {"google_application_credentials": str(file), "base_url": remote.proxy.endpoint}
    file.write_text(json.dumps(document | {"service_account_impersonation_url": url}))
    assert open_store(f"gs://{BUCKET}/cache", options).url == f"gs://{BUCKET}/cache"
    for broken in json.dumps(document), "[]", SECRET:
        file.write_text(broken)
        with pytest.raises(CacheError, match=f"Cannot use the Google credentials in {file}") as caught:
            open_store(f"gs://{BUCKET}/cache", options)
        assert SECRET not in str(caught.value)


FORKED = """
import json, os, signal, sys
import obstore, obstore.store

def request():
    options = {"client_options": {"allow_http": True}, "config": json.loads(sys.argv[2])}
    obstore.put(obstore.store.S3Store(sys.argv[1], **options), "forked", b"")

request()
if not os.fork():
    signal.alarm(5)
    request()
    os._exit(0)
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""


@pytest.mark.full
def test_obstore_still_needs_a_second_copy_of_its_library_after_a_fork(remote):
    command = [sys.executable, "-c", FORKED, BUCKET, json.dumps(remote.options)]
    assert subprocess.check_output(command, text=True).strip() != "0", (
        "obstore now works in a forked child. Require this version, and remove _copy_of from fork_safety.py."
    )
