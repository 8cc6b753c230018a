"""The URL of a folder to download from, whose credentials are sent but never shown."""

import base64
import string
from typing import Any
from urllib.parse import quote, unquote_to_bytes, urlsplit, urlunsplit
from urllib.request import BaseHandler, Request, build_opener

from trainmark.core.errors import UsageError
from trainmark.core.secrets import HIDDEN, without_credentials

_TIMEOUT_SECONDS = 30


class Mirror(BaseHandler):
    """urllib alone takes `user:password@host` for the name of a host."""

    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url.strip())
            # A raw / ? or # in a password ends the host early, and leaves the rest in the path.
            rest = parts.path + parts.query + parts.fragment
            valid = parts.scheme == "file" or (
                parts.scheme in ("http", "https")
                and parts.hostname
                and parts.port != 0
                and "@" not in rest
            )
        except ValueError:
            valid = False
        if not valid:  # not repeated, since we cannot tell which part of it is secret
            raise UsageError(
                "--mirror must be an http, https or file URL. In a password, write / ? # as "
                "%2F %3F %23; after the host, write @ as %40."
            )
        self._login, _, host = parts.netloc.rpartition("@")
        self._parts = parts._replace(netloc=host, query=_quoted(parts.query), fragment="")

    def open(self, file: str) -> Any:
        return build_opener(self).open(self._url(file), timeout=_TIMEOUT_SECONDS)

    def shown(self, file: str) -> str:
        return without_credentials(self._url(file))

    def masked(self, text: str) -> str:
        """A server's answer may repeat the query, or redirect to a signed URL."""
        query = self._parts.query
        return without_credentials(text.replace(query, HIDDEN) if query else text)

    def http_request(self, request: Request) -> Request:
        """Called for each redirect too, so that no other server gets the password."""
        if self._login and urlsplit(request.full_url)[:2] == self._parts[:2]:
            user, _, password = self._login.partition(":")
            token = base64.b64encode(unquote_to_bytes(f"{user}:{password}")).decode()
            request.add_unredirected_header("Authorization", f"Basic {token}")
        return request

    https_request = http_request

    def _url(self, file: str) -> str:
        path = _quoted(f"{self._parts.path.rstrip('/')}/{file}")
        return urlunsplit(self._parts._replace(path=path))


def _quoted(text: str) -> str:
    return quote(text, safe=string.punctuation)
