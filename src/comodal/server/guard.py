"""The ASGI middleware that decides who may ask, and how much they may send."""

import hashlib
import secrets
import socket
from collections.abc import Iterable
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address
from urllib.parse import quote, urlsplit

from fastapi import HTTPException, Request, Response
from fastapi.responses import JSONResponse, RedirectResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from comodal.errors import ComodalError

MAX_BODY_BYTES = 20_000_000
MIN_TOKEN_LENGTH = 8
_CONTENT_POLICY = "default-src 'self'; img-src 'self' blob:; base-uri 'none'; frame-ancestors 'none'"
_RESPONSE_HEADERS = [
    (b"content-security-policy", _CONTENT_POLICY.encode()),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"referrer-policy", b"same-origin"),
    (b"x-content-type-options", b"nosniff"),
]
_BODY_TOO_LARGE = f"the body is over {MAX_BODY_BYTES:,} bytes; send a smaller one"


def parse_address(host: str) -> IPv4Address | IPv6Address | None:
    """Return `host` as an IP address, or None if it is a name."""
    with suppress(ValueError):
        return ip_address(host)
    return None


def check_token(token: str | None) -> None:
    if token is not None and (len(token) < MIN_TOKEN_LENGTH or quote(token) != token):
        raise ComodalError(f"a token needs {MIN_TOKEN_LENGTH} or more letters, digits or the signs - _ . ~")


class RequestGuard:
    """Refuses other sites' host names and origins, requests without the token, and large bodies.

    A page on another site can point its own name at 127.0.0.1 (DNS rebinding), so loopback alone is no guard.
    """

    def __init__(self, app: ASGIApp, token: str | None, allowed_hosts: Iterable[str]) -> None:
        self._app = app
        self._token = token
        own_names = [] if token is None else [socket.gethostname()]
        self._allowed_hosts = {host.lower() for host in ["localhost", *own_names, *allowed_hosts]}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        received_bytes = 0

        async def receive_within_limit() -> Message:
            nonlocal received_bytes
            message = await receive()
            received_bytes += len(message.get("body", b""))
            if received_bytes > MAX_BODY_BYTES:
                raise HTTPException(413, _BODY_TOO_LARGE)
            return message

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), *_RESPONSE_HEADERS]
            await send(message)

        request = Request(scope)
        try:
            self._check_source(request)
            handler: ASGIApp = self._authenticate(request) or self._app
            length = request.headers.get("content-length", "")
            if length.isdecimal() and float(length) > MAX_BODY_BYTES:
                raise HTTPException(413, _BODY_TOO_LARGE)
        except HTTPException as error:
            handler = JSONResponse({"detail": error.detail}, error.status_code, error.headers)
        return await handler(scope, receive_within_limit, send_with_headers)

    def _check_source(self, request: Request) -> None:
        server_host = (request.scope.get("server") or ("",))[0]
        server_address = parse_address(server_host)
        if self._token is None and server_address is not None and not server_address.is_loopback:
            raise HTTPException(403, "this server has no token, so it answers only on 127.0.0.1")
        host, origin = request.headers.get("host", "").lower(), request.headers.get("origin", "").lower()
        name = _parse_host_name(f"//{host}")
        address = parse_address(name)
        is_own_address = address is not None and (address.is_loopback or self._token is not None)
        if not (is_own_address or name in self._allowed_hosts or (name and name == server_host)):
            raise HTTPException(400, "this host name is not the server's; add it with --allow-host")
        is_allowed_origin = _parse_host_name(origin) in self._allowed_hosts - {"localhost"}
        if origin and origin.partition("://")[2] != host and not is_allowed_origin:
            raise HTTPException(403, "requests from other sites' pages are refused")

    def _authenticate(self, request: Request) -> Response | None:
        """Check the token. One in the URL gets a redirect that moves it to a cookie, out of the history."""
        if self._token is None:
            return None
        # Browsers share a host's cookies among its ports, so servers with other tokens need other names.
        cookie_name = f"comodal_{hashlib.sha256(self._token.encode()).hexdigest()[:4]}"
        if request.method == "GET" and self._is_token(request.query_params.get("token", "")):
            query = request.url.remove_query_params("token").query
            url = f"./{quote(request.scope['path'].rpartition('/')[2])}"
            response = RedirectResponse(f"{url}?{query}" if query else url, 303)
            # Without a path, the cookie is for this URL's directory: the prefix of a mount or of a proxy.
            is_https = request.url.scheme == "https"
            response.set_cookie(cookie_name, self._token, path=None, httponly=True, secure=is_https)
            return response
        scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
        has_bearer_token = scheme.lower() == "bearer" and self._is_token(credentials)
        if has_bearer_token or self._is_token(request.cookies.get(cookie_name, "")):
            return None
        hint = "send 'Authorization: Bearer TOKEN', or open the page as /?token=TOKEN"
        raise HTTPException(401, f"the token is missing or wrong; {hint}", {"WWW-Authenticate": "Bearer"})

    def _is_token(self, value: str) -> bool:
        return secrets.compare_digest(value.encode(errors="replace"), str(self._token).encode())


def _parse_host_name(url: str) -> str:
    """Return the host name in `url`, or "" if it is malformed or has a user name."""
    with suppress(ValueError):
        return "" if "@" in url else urlsplit(url).hostname or ""
    return ""
