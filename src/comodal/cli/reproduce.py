"""The `reproduce` command."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Group, Parameter

from comodal.cli.inputs import SceneOptions, get_provided_options
from comodal.cli.output import (
    DeviceName,
    RequiredOutput,
    escape_control_codes,
    show,
)
from comodal.errors import ComodalError
from comodal.experiments.alignxpert.options import ComparisonOptions
from comodal.outputs import OutputFile

if TYPE_CHECKING:
    pass


StringList = Annotated[list[str] | None, Parameter(consume_multiple=True)]

_MAX_PRINTED_ROWS = 40
_DEFAULT_OUTPUT = OutputFile(Path("reproduction"))


@Parameter(name="*", group=Group("For concepts", sort_key=1))
@dataclass(kw_only=True)
class ConceptInputs:
    """
    Attributes:
        detected: Scene files whose labels came from a detector, with their texts, for Tables 1, 6 and 7.
        min_count: Leave out words that occur less often; 5 by default. A higher count trains much faster.
        min_shared: Hide only pairs whose label and word share this many texts; 0 by default.
        start: How the heads start: random, by default, or identified, which needs far fewer steps.
        tokenizer: nltk, by default, or comodal's own: default.
        every: Scenes between the points of Figure 3: 10,000, or a twentieth of a smaller data set.
    """

    detected: StringList = None
    min_count: int | None = None
    min_shared: int | None = None
    start: str | None = None
    tokenizer: str | None = None
    every: int | None = None


@Parameter(name="*", group=Group("For alignxpert", sort_key=2), consume_multiple=True)
@dataclass(frozen=True, kw_only=True)
class AlignXpertInputs(ComparisonOptions):
    """
    Attributes:
        retrieval: A data set's directory that also has queries.csv and queries.npy, for Figures 3 to 5.
        classification: A data set's directory whose items have classes, for Figure 6.
    """

    retrieval: Path | None = None
    classification: Path | None = None


def reproduce(
    paper: Literal["concepts", "alignxpert"],
    /,
    *scenes: str,
    output: RequiredOutput = _DEFAULT_OUTPUT,
    only: StringList = None,
    trials: int | None = None,
    steps: int | None = None,
    seed: int = 0,
    device: DeviceName = "cpu",
    concepts: ConceptInputs | None = None,
    alignxpert: AlignXpertInputs | None = None,
    inputs: SceneOptions | None = None,
) -> None:
    """Run a paper's experiments on your files, and write its results beside ours as CSV files and one page.

    concepts takes scenes. With the paper's settings it trains some 1,700 times: see --trials and --min-count.
    alignxpert takes directories with train/ and test/, each holding items.csv and a file for each of --views.

    Example:
        comodal reproduce concepts open-images --names open-images/class-descriptions-boxable.csv
        comodal reproduce concepts coco.jsonl.gz --only table-3 figure-4 --trials 3 --min-count 50
        comodal reproduce alignxpert --retrieval pokemon --classification memotion
        comodal reproduce alignxpert --classification digits --views fou pix mor

    Args:
        paper: Which paper.
        scenes: For concepts: scene files or directories, as learn takes them.
        output: The directory for the results. An interrupted run resumes from it.
        only: Some of table-1 to table-11, figure-3 and figure-4; or of figure-2 to figure-6 and section-5.1.
        trials: Trials in each zero-shot cell, by default the paper's 20 or 30; or classifiers, by default 3.
        steps: The maximum steps in a training: by default 5,000 for concepts, and 200 for alignxpert.
        seed: For every draw and training.
    """
    options_by_paper = {
        "concepts": get_provided_options(concepts),
        "alignxpert": get_provided_options(alignxpert),
    }
    options = options_by_paper.pop(paper)
    (other_options,) = options_by_paper.values()
    for name in other_options:
        raise ComodalError(f"--{name.replace('_', '-')} is not for {paper}; leave it out")
    shared = {"only": only, "trials": trials, "steps": steps, "seed": seed, "device": device}
    options |= {name: value for name, value in shared.items() if value is not None}
    if paper == "concepts":
        if not scenes:
            raise ComodalError("give scene files, as in: comodal reproduce concepts scenes.jsonl")
        from comodal.experiments.concepts.paper import reproduce as reproduce_concepts

        results = reproduce_concepts(scenes, output, **options, **get_provided_options(inputs))
    else:
        if scenes or get_provided_options(inputs):
            raise ComodalError("alignxpert reads no scenes; give --retrieval or --classification")
        from comodal.experiments.alignxpert.paper import reproduce as reproduce_alignxpert

        results = reproduce_alignxpert(output, **options)
    for name, result in results.items():
        print(escape_control_codes(f"{name}: {result.title}. {result.notes[0]}"))
        for table in result.tables.values():
            if table.height <= _MAX_PRINTED_ROWS:
                show(table)
        print()
    print(escape_control_codes(f"Every table and figure is in {output.path / paper}.html"))
