"""Object stores on the loopback interface, and fixtures that give a test a folder on one.

Every client gets an endpoint and dummy credentials, so that none looks for a cloud's metadata service.
Run as a script, this serves moto's S3 until its standard input closes.
"""

import base64
import contextlib
import email.utils
import glob
import hmac
import http.client
import json
import logging
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from fault_proxy import Proxy

BUCKET = "features"
KEY, SECRET = "dummy-key-id", "dummy-secret-key"
INSTALLED_WEED = Path(__file__).parents[1] / ".venv/seaweedfs/bin/weed"
START_SECONDS = 120


def options_for(endpoint):
    return {"endpoint": endpoint, "access_key_id": KEY, "secret_access_key": SECRET, "region": "us-east-1"}


def signed_put(endpoint, path, content=b"", headers=None):
    """The status of a PUT that is sent without the library under test."""
    request = AWSRequest("PUT", endpoint + path, headers, content)
    S3SigV4Auth(Credentials(KEY, SECRET), "s3", "us-east-1").add_auth(request)
    return _put(endpoint, path, content, dict(request.headers))


def _put(endpoint, path, content, headers):
    with contextlib.closing(http.client.HTTPConnection(endpoint.removeprefix("http://"), timeout=60)) as link:
        link.request("PUT", path, content, headers)
        return link.getresponse().status


@contextlib.contextmanager
def moto_server():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, __file__], **pipes) as server:
        try:
            endpoint = f"http://127.0.0.1:{int(server.stdout.readline())}"
            assert signed_put(endpoint, f"/{BUCKET}") == 200
            yield endpoint
        finally:
            server.kill()


def find_weed():
    return shutil.which(INSTALLED_WEED) or shutil.which("weed")


@contextlib.contextmanager
def seaweed_server():
    assert find_weed(), "SeaweedFS is not installed. `make test-all` installs it."
    parts = ("s3", "master", "volume", "filer")
    ports = _free_ports([f"{part}.port{kind}" for part in parts for kind in ("", ".grpc")])
    identity = {"name": "tests", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    with tempfile.TemporaryDirectory(prefix="seaweed") as folder, open(f"{folder}/log", "w") as log:
        Path(folder, "s3.json").write_text(json.dumps({"identities": [identity]}))
        settings = ports | {"ip": "127.0.0.1", "ip.bind": "127.0.0.1", "master.telemetry": "false"}
        settings |= {"dir": folder, "s3": "true", "s3.config": "s3.json", "s3.port.iceberg": 0}
        settings |= {"master.peers": "none", "master.volumeSizeLimitMB": 1024, "volume.max": 64}
        settings |= {"volume.minFreeSpace": "100MiB"}
        command = [
            find_weed(),
            f"-logdir={folder}",
            "server",
            *(f"-{name}={v}" for name, v in settings.items()),
        ]
        with subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as server:
            try:
                endpoint, deadline = f"http://127.0.0.1:{ports['s3.port']}", time.monotonic() + START_SECONDS
                while not _takes_files(endpoint):
                    assert server.poll() is None and time.monotonic() < deadline, Path(log.name).read_text()
                    time.sleep(0.2)
                yield endpoint
            finally:
                server.kill()
                for port in ports.values():
                    for path in glob.glob(f"/tmp/seaweedfs-*-{port}.sock"):
                        os.unlink(path)


def _takes_files(endpoint):
    with contextlib.suppress(OSError):
        signed_put(endpoint, f"/{BUCKET}")
        return signed_put(endpoint, f"/{BUCKET}/ready", b"ready") == 200
    return False


def _free_ports(names):
    with contextlib.ExitStack() as stack:
        return {n: stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for n in names}


@dataclass
class Remote:
    """A new folder in a bucket. `options` lead to it through `proxy`, and `direct` past it."""

    url: str
    proxy: Proxy
    options: dict
    direct: dict

    @property
    def environment(self):
        """`options` as variables."""
        return {f"AWS_{name.upper()}": value for name, value in self.options.items()}


@pytest.fixture(scope="session")
def moto():
    with moto_server() as endpoint:
        yield endpoint


@pytest.fixture(scope="session")
def seaweed():
    with seaweed_server() as endpoint:
        yield endpoint


@pytest.fixture(scope="session")
def azurite():
    """The options that lead to Azure's emulator."""
    if not shutil.which("azurite-blob"):
        pytest.skip("needs Azurite on the PATH: npm install -g azurite")
    port, key = _free_ports(["blob"])["blob"], base64.b64encode(SECRET.encode()).decode()
    flags = f"--blobHost 127.0.0.1 --blobPort {port} --disableTelemetry --inMemoryPersistence --silent"
    command, endpoint = ["azurite-blob", *flags.split(), "--skipApiVersionCheck"], f"http://127.0.0.1:{port}"
    environment = os.environ | {"AZURITE_ACCOUNTS": f"dummy:{key}"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as server:
        try:
            assert any(b"listens" in line for line in server.stdout)
            headers = {"x-ms-date": email.utils.formatdate(usegmt=True), "x-ms-version": "2021-08-06"}
            lines = ["PUT", *[""] * 11, *map(":".join, headers.items()), f"/dummy/dummy/{BUCKET}"]
            signature = hmac.digest(
                SECRET.encode(), "\n".join([*lines, "restype:container"]).encode(), "sha256"
            )
            headers["Authorization"] = f"SharedKey dummy:{base64.b64encode(signature).decode()}"
            assert _put(endpoint, f"/dummy/{BUCKET}?restype=container", b"", headers) == 201
            yield {"endpoint": f"{endpoint}/dummy", "account_name": "dummy", "account_key": key}
        finally:
            server.kill()


@pytest.fixture
def no_cloud_settings(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("AWS_", "AZURE_", "GOOGLE_", "FEATCACHE_DISK_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


@contextlib.contextmanager
def remote_on(endpoint):
    with Proxy(endpoint) as proxy:
        url = f"s3://{BUCKET}/{secrets.token_hex(4)}"
        yield Remote(url, proxy, options_for(proxy.endpoint), options_for(endpoint))


@pytest.fixture
def remote(request, no_cloud_settings):
    """On moto, unless the test is marked with `on_both_servers`."""
    with remote_on(request.getfixturevalue(getattr(request, "param", "moto"))) as found:
        yield found


SERVERS = ["moto", pytest.param("seaweed", marks=pytest.mark.full)]
on_both_servers = pytest.mark.parametrize("remote", SERVERS, indirect=True)


def _serve_moto():
    from moto.server import create_backend_app
    from werkzeug.serving import make_server

    app, turn = create_backend_app("s3"), threading.Lock()

    def one_at_a_time(environ, start_response):
        # moto checks a condition and then writes, with no lock between.
        with turn:
            return list(app(environ, start_response))

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, one_at_a_time, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.server_port, flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    _serve_moto()
