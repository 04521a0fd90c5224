"""The `serve` command."""

from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from comodal.cli.inputs import CheckInputs, Encoders, ViewOptions, load_space, split_spec
from comodal.cli.output import DeviceName
from comodal.errors import ComodalError


def serve(
    space: Path,
    /,
    *galleries: str,
    images: Path | None = None,
    texts: Path | None = None,
    host: str = "127.0.0.1",
    port: int = 8000,
    token: Annotated[str | None, Parameter(env_var="COMODAL_TOKEN")] = None,
    allow_host: list[str] | None = None,
    encoder: Encoders = None,
    prepared: bool = False,
    check_inputs: CheckInputs = True,
    device: DeviceName = "cpu",
    inputs: ViewOptions | None = None,
) -> None:
    """Serve a search page and a JSON API.

    A gallery whose file is replaced, as by `encode --update`, is picked up at the next request.

    Example: comodal serve photos.comodal image=photos.parquet --images photos/

    Args:
        space: The space file.
        galleries: NAME=FILE for each gallery, or the NAME of a view whose items the space carries.
        images: The directory that the images were encoded from, for thumbnails.
        texts: The table that the texts were encoded from.
        host: The address to listen on. Any but a loopback address requires a token.
        port: The port to listen on, or 0 for any free one.
        token: What every request must present. The variable keeps it out of the list of processes.
        allow_host: A host name under which the server is reached, as behind a proxy. Repeatable.
        prepared: The galleries are transformed, but another program saved them without comodal's metadata.
    """
    from comodal.server.app import serve as run_server

    sources = dict(
        split_spec(spec) if "=" in spec or Path(spec).suffix else (spec, None) for spec in galleries
    )
    if len(sources) < len(galleries):
        raise ComodalError("a view is given twice; for shards, give one quoted glob")
    options_by_view: dict[str, Any] = {}
    for name in sources:
        for option, value in (inputs or ViewOptions()).get_read_options(name).items():
            options_by_view.setdefault(option, {})[name] = value
    run_server(
        load_space(space, encoder),
        sources,
        title=space.stem,
        images=images,
        texts=texts,
        host=host,
        port=port,
        token=token or None,
        allowed_hosts=allow_host or (),
        prepared=prepared,
        check_inputs=check_inputs,
        device=device,
        **options_by_view,
    )
