"""The `download` command."""

import shlex
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from comodal.cli.output import escape_control_codes
from comodal.progress import log


def download(
    data_set: Literal["coco", "open-images"],
    /,
    *,
    output: Annotated[Path | None, Parameter(name=["--output", "-o"])] = None,
    split: list[str] | None = None,
    mirror: str | None = None,
) -> None:
    """Fetch the official annotations of COCO 2017, or of Open Images with Localized Narratives.

    Files that are already there are not fetched again, and an interrupted download resumes.
    It ends by printing the learn command to run next.

    coco is the instances and captions of train and validation: 253 MB, zipped, checked by SHA-256.
    open-images is the verified labels of the boxable classes and their names (419 MB, checked by MD5), and
    the captions, which have no known checksum, so only their length, form and line count are checked. The
    official addresses and checksums are untested: the tests use a local server.

    Example: comodal download open-images --split validation

    Args:
        data_set: Which annotations to fetch. No images are fetched.
        output: The output directory; by default, one named after the data set.
        split: train, validation or, for open-images, test. Repeatable; all of them by default.
        mirror: The URL of a server with the official host's paths, to use instead of it.
    """
    from comodal.io import downloads

    files = downloads.download(data_set, output or Path(data_set), splits=split or (), mirror=mirror)
    names_option = ["--names", files.names] if files.names else []
    command = ["comodal", "learn", *files.paths, *names_option, "-o", f"{data_set}.comodal"]
    log.info("done; to learn from these files, run:")
    print(escape_control_codes(shlex.join(map(str, command))))
