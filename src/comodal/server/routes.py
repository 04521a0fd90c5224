"""The routes of the API and of the page."""

import os
from collections.abc import Callable
from functools import partial
from importlib.resources import files
from typing import Annotated, Any, Literal

from anyio import CapacityLimiter, to_thread
from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from starlette.datastructures import UploadFile

from comodal.errors import ComodalError
from comodal.media.images import render_thumbnail
from comodal.media.network import UnreadableFileError
from comodal.server.schemas import MAX_K, ErrorBody, GalleryItem, Health, SearchBody, SearchResult
from comodal.server.service import SearchService
from comodal.server.uploads import check_audio, check_image
from comodal.storage import JsonObject

_ASSET_TYPES = {
    "index.html": "text/html",
    "search.js": "text/javascript",
    "search.css": "text/css",
    "icon.svg": "image/svg+xml",
}
_FILE_SCHEMA = {"type": "string", "format": "binary"}
_UPLOAD_BODY = {
    "application/octet-stream": {"schema": _FILE_SCHEMA},
    "multipart/form-data": {"schema": {"type": "object", "properties": {"file": _FILE_SCHEMA}}},
}
_UPLOAD_PARAMETERS = ("gallery", "view", "k", "among")
_MAX_THUMBNAIL_SIZE = 1600

ResultCount = Annotated[int, Query(ge=1, le=MAX_K)]


def build_router(service: SearchService) -> APIRouter:
    router = APIRouter(responses={"4XX": {"model": ErrorBody, "description": "The request is refused."}})
    results: dict[str, Any] = {"response_model": list[SearchResult], "response_model_exclude_unset": True}

    # Requests wait for these without a worker thread, and they bound the memory of decoded images.
    upload_limiter, thumbnail_limiter = CapacityLimiter(1), CapacityLimiter(os.process_cpu_count() or 1)

    @router.post("/search", dependencies=[Depends(_check_parameters)], **results)
    def search(body: SearchBody) -> list[JsonObject]:
        """Search by text, by vectors, or by an item of a gallery."""
        return service.search(body)

    @router.post(
        "/search/{modality}",
        dependencies=[Depends(_check_parameters)],
        openapi_extra={"requestBody": {"content": _UPLOAD_BODY}},
        **results,
    )
    async def search_upload(
        modality: Literal["image", "audio"],
        request: Request,
        gallery: str | None = None,
        view: str | None = None,
        k: ResultCount = 10,
        among: Annotated[list[str] | None, Query()] = None,
    ) -> list[JsonObject]:
        """Search by an image or a recording: the body itself, or the one file of a form."""
        content = await _read_upload(request)
        await run_in_threadpool(check_image if modality == "image" else check_audio, content)
        run_search = partial(service.search_upload, view, gallery, k=k, among=among, **{modality: content})
        return await to_thread.run_sync(run_search, limiter=upload_limiter)

    @router.get("/items", response_model=list[GalleryItem], response_model_exclude_unset=True)
    def list_items(gallery: str | None = None, k: ResultCount = 10) -> list[JsonObject]:
        """List a sample of a gallery's items."""
        return service.list_items(gallery, k)

    @router.get("/thumbnail", response_class=Response, responses={200: {"content": {"image/jpeg": {}}}})
    async def get_thumbnail(
        item: str,
        gallery: str | None = None,
        size: Annotated[int, Query(ge=16, le=_MAX_THUMBNAIL_SIZE)] = 480,
    ) -> Response:
        """Get an item's image as a JPEG without metadata, whose longer edge is at most `size` pixels."""
        path = (await run_in_threadpool(service.get_snapshot, gallery)).image_paths.get(item)
        if path is None:
            raise HTTPException(404, "the gallery has no image with this id")
        try:
            content = await to_thread.run_sync(render_thumbnail, path, size, limiter=thumbnail_limiter)
        except UnreadableFileError as error:
            raise HTTPException(404, "this item's image is missing or unreadable") from error
        return Response(content, media_type="image/jpeg", headers={"Cache-Control": "private, max-age=60"})

    @router.get("/health", response_model=Health)
    def get_health() -> JsonObject:
        """Describe the space and its galleries."""
        return service.describe()

    for name, media_type in _ASSET_TYPES.items():
        path = "/" if name == "index.html" else f"/{name}"
        router.add_api_route(path, _build_asset_route(name, media_type), include_in_schema=False)
    return router


async def _check_parameters(request: Request) -> None:
    """Refuse URL parameters that a search would ignore, such as a misspelt filter."""
    names = _UPLOAD_PARAMETERS if "modality" in request.path_params else ()
    if unknown_names := request.query_params.keys() - set(names):
        hint = f"choose from {', '.join(names)}" if names else "give the options in the JSON body"
        raise ComodalError(f"unknown URL parameter {min(unknown_names)!r}; {hint}")


def _build_asset_route(name: str, media_type: str) -> Callable[[], Response]:
    content = files("comodal.server").joinpath("assets", name).read_bytes()
    return lambda: Response(content, media_type=media_type, headers={"Cache-Control": "no-cache"})


async def _read_upload(request: Request) -> bytes:
    if not request.headers.get("content-type", "").startswith("multipart/form-data"):
        return await request.body()
    async with request.form(max_files=1) as form:
        uploads = [value for _, value in form.multi_items() if isinstance(value, UploadFile)]
        if len(uploads) != 1 or len(form.multi_items()) > 1:
            raise HTTPException(400, "send one file in the form, and the options in the URL")
        return await uploads[0].read()
