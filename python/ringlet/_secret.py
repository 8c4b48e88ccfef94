"""Signs what a job leaves in a store, under `RINGLET_SECRET`. With none, anyone can sign."""

import functools
import hmac
import json
import os

from ringlet._options import make_config


@functools.cache
def _key(_secret: str | None) -> bytes:
    return make_config("", [], 0, None).secret_key() or b""


def sign(*fields: str | int) -> str:
    """The first field says what the signature is for."""
    key = _key(os.environ.get("RINGLET_SECRET"))
    return hmac.digest(key, json.dumps(fields).encode(), "sha256").hex()
