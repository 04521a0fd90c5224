"""Build the ASGI app of a space, and run it."""

from __future__ import annotations  # `inspect.signature` would evaluate the type-only imports

import socket
from collections.abc import Iterable, Mapping
from pathlib import Path
from threading import Thread
from typing import TYPE_CHECKING, Any

from comodal import __version__
from comodal.errors import ComodalError, import_optional
from comodal.outputs import StrPath
from comodal.progress import log

if TYPE_CHECKING:
    from fastapi import FastAPI, Request, Response
    from fastapi.exceptions import RequestValidationError

    from comodal.io.inputs import ViewLike
    from comodal.media.inputs import MediaLike
    from comodal.spaces.space import Space

_MAX_PORT = 65535


def create_app(
    space: Space | StrPath,
    galleries: Mapping[str, ViewLike | None],
    *,
    images: StrPath | None = None,
    texts: MediaLike | None = None,
    token: str | None = None,
    allowed_hosts: Iterable[str] = (),
    title: str | None = None,
    **open_options: Any,
) -> FastAPI:
    """Return an ASGI app with a search page at / and a JSON API, described at /openapi.json.

    Args:
        space: a space, or its file.
        galleries: the data to search by view, or None for items that the space carries. A gallery that is
            a file is opened again when that file is replaced.
        images: the directory that the images were encoded from, for thumbnails.
        texts: the table that the texts were encoded from.
        token: what every request must present. Without one, the app answers only on loopback addresses.
        allowed_hosts: the host names under which the app is reached, other than localhost.
        title: the page's heading. By default it is the name of the space's file.
        open_options: the keywords of `Space.open_gallery`.
    """
    fastapi = import_optional("fastapi", "serve")
    from comodal.server.galleries import watch_galleries
    from comodal.server.guard import RequestGuard, check_token
    from comodal.server.routes import build_router
    from comodal.server.service import SearchService
    from comodal.spaces.space import Space

    check_token(token)
    if images is not None:
        import_optional("PIL", "serve")
    if not isinstance(space, Space):
        title, space = title or Path(space).stem, Space.load(space)
    if not isinstance(galleries, Mapping) or not galleries:
        raise ComodalError(f"give at least one gallery by its view's name, as in {space.views[0]}=FILE")
    service = SearchService(
        space, title or "Search", watch_galleries(space, galleries, images, texts, open_options)
    )
    Thread(target=service.load_text_encoders).start()

    # The pages at /docs and /redoc would load scripts from other hosts.
    app = fastapi.FastAPI(title="comodal", version=__version__, docs_url=None, redoc_url=None)
    app.include_router(build_router(service))
    app.add_exception_handler(ComodalError, _refuse_request)
    app.add_exception_handler(fastapi.exceptions.RequestValidationError, _refuse_invalid_request)
    hosts = [allowed_hosts] if isinstance(allowed_hosts, str) else list(allowed_hosts)
    app.add_middleware(RequestGuard, token=token, allowed_hosts=hosts)
    return app


def serve(
    space: Space | StrPath,
    galleries: Mapping[str, ViewLike | None],
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    token: str | None = None,
    allowed_hosts: Iterable[str] = (),
    **app_options: Any,
) -> None:
    """Run `create_app` until the process is interrupted. Port 0 is any free port.

    A `host` that is not a loopback address requires a `token`.
    """
    uvicorn = import_optional("uvicorn", "serve")
    import_optional("fastapi", "serve")
    from comodal.server.guard import parse_address

    host = "127.0.0.1" if host.lower() == "localhost" else host
    address = parse_address(host)
    if token is None and not (address is not None and address.is_loopback):
        raise ComodalError(
            f"other machines can reach {host!r}, so it needs a token; set COMODAL_TOKEN or --token"
        )
    hosts = [allowed_hosts] if isinstance(allowed_hosts, str) else list(allowed_hosts)
    if address is None:  # an address here would admit pages from its other ports
        hosts.append(host)
    with _open_listener(host, port) as listener:
        app = create_app(space, galleries, token=token, allowed_hosts=hosts, **app_options)
        url_host = "localhost" if address is not None and address.is_unspecified else host
        url = f"http://{f'[{url_host}]' if ':' in url_host else url_host}:{listener.getsockname()[1]}/"
        log.info(f"serving on {url}{'' if token is None else '?token=TOKEN'} (Ctrl-C stops it)")
        # An access log would record the token in a URL.
        config = uvicorn.Config(app, log_level="warning", access_log=False, timeout_graceful_shutdown=5)
        uvicorn.Server(config).run([listener])


def _open_listener(host: str, port: int) -> socket.socket:
    if not 0 <= port <= _MAX_PORT:
        raise ComodalError(f"port must be from 0 to {_MAX_PORT}, got {port}")
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]
        raise ComodalError(f"cannot listen on {host} port {port}: {cause}; try another --port") from error
    # Connections inherit this. Without it, a response's body waits 40 ms for its header to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _refuse_request(_: Request, error: Exception) -> Response:
    from fastapi.responses import JSONResponse

    return JSONResponse({"detail": str(error).encode(errors="replace").decode()}, 422)


def _refuse_invalid_request(request: Request, error: RequestValidationError) -> Response:
    """Name the most specific problem in one line. FastAPI's own response would repeat the whole body."""
    problem = max(
        error.errors(), key=lambda problem: (len(problem["loc"]), problem["type"].endswith("too_long"))
    )
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] in ("json_invalid", "model_attributes_type"):
        message = "send a JSON object, with Content-Type: application/json"
    elif len(problem["loc"]) > 1:
        message = f"{problem['loc'][1]}: {message}"
    return _refuse_request(request, ComodalError(message))
