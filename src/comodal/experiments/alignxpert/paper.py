"""Running the AlignXpert paper's figures."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from comodal.compute.threads import limit_blas_threads
from comodal.errors import ComodalError
from comodal.experiments.alignxpert.classification import compare_classifiers, find_label_column
from comodal.experiments.alignxpert.data_set import MultiViewDataSet
from comodal.experiments.alignxpert.options import AlignXpertRunOptions
from comodal.experiments.alignxpert.retrieval import Prompts, rank_images, rank_statements, score_prompts
from comodal.experiments.alignxpert.widths import compare_widths, plot_stress_curves
from comodal.experiments.results import Experiment, ExperimentResult, MissingOption, Reproduction
from comodal.fitting.options import AlignXpertOptions
from comodal.outputs import StrPath, to_output

TITLE = "An Optimization Algorithm for Multimodal Data Alignment"
DEPARTURES = (
    "The paper retrieved from a small set of Pokémon with CLIP's encoders, and classified 8,000 memes with "
    "ViT and mpnet. Its results are charts, so we set its claims beside ours, not its numbers. On any data, "
    "we depart from it in these ways.",
    "The paper does not say how it projects one view into the other's space. Our space for each view "
    "is a ridge regression into it, tuned on held-out training items.",
    "As printed, AlignXpert has Appendix D's weights and learning rate and a random start. It trains on "
    "centred views, and for a set number of mini-batch steps in place of 1,000 epochs. Tuned, it starts from "
    "a rotation, chooses both weights and a linear or kernel feature map on held-out items, and trains its "
    f"first {AlignXpertOptions.trained_dim} dimensions freely and the others through one gain.",
    "The paper does not say how it searches the dimension. We try a few from the narrowest view's width to "
    "the widest's, and score retrieval on held-out items, less a small penalty for width.",
    "Every space is fitted on the training items and measured on the test items. Only our default uses hub "
    "correction.",
    "Text retrieval ranks the test images for each statement and scores the first 150, which is how we read "
    "the paper's binary classification at k = 150.",
)


@limit_blas_threads()
def reproduce(
    folder: StrPath,
    *,
    retrieval: StrPath | None = None,
    classification: StrPath | None = None,
    only: Iterable[str] = (),
    **options: Any,
) -> dict[str, ExperimentResult]:
    """Run the paper's experiments, write them into the directory `folder`, and return them by name.

    Args:
        folder: For the CSV files, the page, and the cache from which an interrupted run resumes.
        retrieval: A data set's directory, with train/, test/ and the prompts, for Figures 3 to 5.
        classification: A data set's directory, with train/ and test/, for Figure 6.
        only: Names such as "figure-5" and "section-5.1". By default, all that the inputs allow.
        options: The fields of `AlignXpertRunOptions`.
    """
    run_options = AlignXpertRunOptions(**options)
    reproduction = Reproduction(to_output(folder), "alignxpert", TITLE, DEPARTURES)
    directories = dict.fromkeys(Path(path) for path in (retrieval, classification) if path is not None)
    data_sets = [MultiViewDataSet(directory, run_options, reproduction.cache) for directory in directories]
    if not data_sets:
        raise ComodalError("give a data set's directory as --retrieval, as --classification, or both")
    # These are read now, so that an error in them is not raised after minutes of fitting.
    prompts = Prompts.read(data_sets[0]) if retrieval is not None else None
    column = find_label_column(data_sets[-1]) if classification is not None else None

    no_prompts, no_classes = MissingOption("--retrieval"), MissingOption("--classification")
    experiments: dict[str, Experiment] = {
        "figure-2": partial(plot_stress_curves, data_sets),
        "figure-3": partial(rank_statements, prompts) if prompts else no_prompts,
        "figure-4": partial(rank_images, prompts) if prompts else no_prompts,
        "figure-5": partial(score_prompts, prompts) if prompts else no_prompts,
        "figure-6": partial(compare_classifiers, data_sets[-1], column) if column else no_classes,
        "section-5.1": partial(compare_widths, data_sets),
    }
    return reproduction.run(experiments, only)
