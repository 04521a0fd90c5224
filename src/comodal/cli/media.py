"""`encode` and `detect`: images, audio and text through pretrained models."""

from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from comodal.cli.output import DeviceName, RequiredOutput, TableOutput, show
from comodal.progress import log

BatchSize = Annotated[int | None, Parameter(help="The number of items in one forward pass.")]


def encode(
    data: Annotated[list[str], Parameter(name="INPUT")],
    /,
    *,
    output: RequiredOutput,
    update: bool = False,
    encoder: str | None = None,
    layers: Annotated[bool | None, Parameter(negative="--no-layers")] = None,
    modality: Literal["image", "audio", "text"] | None = None,
    role: Literal["document", "query"] | None = None,
    query_prompt: str | None = None,
    document_prompt: str | None = None,
    id_column: str | None = None,
    text_column: str | None = None,
    batch_size: BatchSize = None,
    device: DeviceName = "cpu",
) -> None:
    """Turn photos, sound or text into vectors.

    Unreadable files are listed and skipped. After an interruption, the same command resumes.

    Example: comodal encode photos/ -o photos.parquet

    Args:
        data: A directory of images, a directory of audio, or a table of texts. With several directories
            or files, an id is the whole path as given.
        output: The .parquet or .npz file to write.
        update: Add new items to the output, encode changed ones again and drop deleted ones, with the
            encoder that it records.
        encoder: A Hugging Face name or a directory. By default facebook/dinov2-small,
            sentence-transformers/all-MiniLM-L6-v2 or openai/whisper-base.
        layers: Follow each standard vector with pooled hidden layers, which improve a fitted space. This is
            the default unless --encoder is given.
        modality: Which files to take from a directory that holds both images and audio.
        role: Which prompt the texts get. By default document.
        query_prompt: The prefix of a query. By default the model's own.
        document_prompt: The prefix of a document. By default the model's own.
        id_column: The table's column of ids, if it has no conventional name such as id or image.
        text_column: The table's column of texts, if it has no conventional name such as text or caption.
    """
    from comodal.api import encode

    view = encode.encode(
        data[0] if len(data) == 1 else list(map(Path, data)),
        encoder=encoder,
        layers=layers,
        output=output,
        update=update,
        role=role,
        query_prompt=query_prompt,
        document_prompt=document_prompt,
        modality=modality,
        id_column=id_column,
        text_column=text_column,
        batch_size=batch_size,
        device=device,
    )
    model_name = (view.encoder or {})["model"]
    action = "updated" if update else "wrote"
    log.info(f"{action} {output}: {len(view):,} vectors of {view.width:,} columns, from {model_name}")


def detect(
    directory: str,
    /,
    *,
    output: TableOutput = None,
    detector: Annotated[str | None, Parameter(name=["--detector", "--model"])] = None,
    threshold: float = 0.7,
    size: int | None = None,
    batch_size: BatchSize = None,
    device: DeviceName = "cpu",
) -> None:
    """Label photos with a pretrained detector.

    The table has the columns id, labels, scores and labelled_by, and `learn` takes it as it is.
    Unreadable files are listed and skipped. After an interruption, the same command resumes.

    Example: comodal detect photos/ -o labels.parquet

    Args:
        directory: A directory of images.
        detector: A Hugging Face name or a directory. By default facebook/detr-resnet-50.
        threshold: The minimum score of a label, between 0 and 1.
        size: The length in pixels to which a photo's shorter edge is resized. Smaller is faster.
    """
    from comodal.api import encode

    table = encode.detect(
        directory,
        detector=detector,
        output=output,
        threshold=threshold,
        size=size,
        batch_size=batch_size,
        device=device,
    )
    if output is None:
        show(table)
    else:
        label_count = table["labels"].explode().drop_nulls().n_unique()
        log.info(
            f"wrote {output}: {table.height:,} photos, model-labelled with {label_count:,} distinct labels"
        )
