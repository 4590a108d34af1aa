"""The usual sources of a bucket's credentials that obstore cannot read itself."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

from featcache.format.errors import CacheError, import_extra

Settings = Sequence[tuple[str, Any]]
Provider = Callable[[], dict[str, Any]]
S3_IDENTITY = re.compile(r"access_key_id|skip_signature|credential_provider|web_identity")
AWS_FILES = {"AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials", "AWS_CONFIG_FILE": "~/.aws/config"}
# botocore renews credentials at the latest ten minutes before they expire.
PROFILE_LIFETIME = timedelta(minutes=9)
GOOGLE_IDENTITY = re.compile(r"service_account|skip_signature|bearer_token")
GCLOUD_FILE = "~/.config/gcloud/application_default_credentials.json"
GOOGLE_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]


def aws_profile(settings: Settings, has_endpoint: bool) -> tuple[Provider, dict[str, str]] | None:
    """Credentials and default settings from `~/.aws`, unless `settings` give an identity."""
    names = [name for name, value in settings if value]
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
    defaults = {"region": region, "endpoint": None if has_endpoint else profile.get("endpoint_url")}
    return provide, {name: value for name, value in defaults.items() if value}


def google_federation(settings: Settings) -> Provider | None:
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
