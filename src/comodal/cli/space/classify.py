"""The command `classify`."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from comodal.cli.inputs import (
    CheckInputs,
    HubCorrection,
    ViewOptions,
    read_groups,
    read_labels,
    read_named_view,
)
from comodal.cli.output import OptionalOutput, show
from comodal.errors import ComodalError

if TYPE_CHECKING:
    from comodal.spaces.projected_view import NamedView
    from comodal.spaces.space import Space


def classify(
    space: Path,
    /,
    *views: str,
    prompts: str | None = None,
    prompt: Annotated[list[str] | None, Parameter(name=["--prompt", "--text"])] = None,
    labels: Path | None = None,
    label_column: str | None = None,
    test: Annotated[list[str] | None, Parameter(consume_multiple=True)] = None,
    test_labels: Path | None = None,
    test_share: float | None = None,
    groups: Path | None = None,
    group_column: str | None = None,
    output: OptionalOutput = None,
    hub_correction: HubCorrection = True,
    check_inputs: CheckInputs = True,
    seed: int = 0,
    inputs: ViewOptions | None = None,
) -> None:
    """Classify items from class prompts, or from labelled examples.

    Predictions have the columns id, label, score and, where known, truth. Metrics have model, items,
    accuracy, micro_f1, macro_f1, auroc, and low and high, the accuracy's 95% interval.

    Example:
        comodal classify photos.comodal image=photos.parquet --prompt "dog=a dog" --prompt "cat=a cat"
        comodal classify memes.comodal image=image.npy text=text.npy --labels items.csv -o predicted.csv

    Args:
        space: The space file.
        views: The items, as NAME=FILE for each view to use.
        prompts: NAME=FILE of prompt vectors whose ids are the classes. Beside --prompt, the view's NAME.
        prompt: A typed prompt, as CLASS=TEXT or just the text. Repeatable.
        labels: A table of id and label. It trains a small network, or with prompts only scores them.
        label_column: The table's column of labels, if it has no conventional name.
        test: The items to predict, as NAME=FILE. Labels transfer to views that were not trained on.
        test_labels: Their labels, unless --labels has them by id.
        test_share: Without --test, the fraction of each class that is held out and predicted. By default
            it is 0.2, and fewer than 500 labelled items are cross-validated instead.
        groups: A table of id and group. A group's items are held out together.
        group_column: That table's column of groups, if it has no conventional name.
        output: Write the predictions as .csv, .jsonl, .parquet or .xlsx.
        seed: For the split and the network.
    """
    from comodal.spaces.space import Space

    inputs = inputs or ViewOptions()
    if not views:
        raise ComodalError("give the items to classify, as in image=photos.npy")
    model = Space.load(space)
    predictions, metrics = model.classify(
        inputs.read_views(views, beside=[prompts] if prompts else ()),
        prompts=_read_prompts(model, prompts, prompt, inputs),
        labels=read_labels(labels, inputs, label_column),
        test=replace(inputs, ids=None).read_views(test) if test else None,
        test_labels=read_labels(test_labels, inputs, label_column),
        test_share=test_share,
        groups=read_groups(groups, inputs, group_column),
        hub_correction=hub_correction,
        seed=seed,
        check_inputs=check_inputs,
    )
    if output is not None or metrics is None:
        show(predictions, output)
    if metrics is not None:
        show(metrics)


def _read_prompts(
    space: Space, spec: str | None, typed_prompts: list[str] | None, inputs: ViewOptions
) -> NamedView | None:
    """Read the prompts of --prompts, or encode those of --prompt with their classes as ids."""
    if not typed_prompts:
        return None if spec is None else read_named_view(spec, inputs)
    if "=" in (spec or ""):
        raise ComodalError("give the prompts in one way: --prompts NAME=FILE, or --prompt TEXT")
    from comodal.data.ids import to_ids
    from comodal.spaces.querying.query_encoding import encode_queries

    classes = [prompt.split("=", 1)[0] for prompt in typed_prompts]
    texts = [prompt.split("=", 1)[-1] for prompt in typed_prompts]
    name, view = encode_queries(space, "text", texts, view=spec)
    return {name: replace(view, ids=to_ids(classes, "the prompts"))}
