"""Reproduce the conceptual-systems paper's tables and figures."""

from collections.abc import Iterable
from dataclasses import fields
from functools import partial
from typing import Any

from comodal.compute.threads import limit_blas_threads
from comodal.concepts.embedding.gradient import TARGET_PERPLEXITY
from comodal.data.scenes import Scenes
from comodal.experiments.concepts import naming, vectors, zero_shot
from comodal.experiments.concepts.study import ConceptStudy, ConceptStudyOptions
from comodal.experiments.results import Experiment, ExperimentResult, MissingOption, Reproduction
from comodal.io.inputs import ScenesLike, to_scenes
from comodal.io.options import SceneReadOptions
from comodal.outputs import StrPath, to_output

_TITLE = "Cross-Modal Alignment Learning of Vision-Language Conceptual Systems"
_DEPARTURES = (
    "The paper ran on Open Images V6 with Localized Narratives: 1,908,119 scenes, 669,490 of them with text, "
    "601 labels and 6,209 words. Its detector was YOLOv5l. Columns that start with “paper” are as "
    "published, on that data. On any data, we depart from it in these ways.",
    "Tokens are lower-cased, and NLTK's sentence splitter is untrained.",
    "Rare words are left out when the graph is queried. The paper removed them first, which closes up the "
    "windows slightly.",
    "The paper does not say how it found plurals or broke ties. We use inflect, and break ties by name.",
    "The paper leaves the start and end of training open. Our vectors start small and random, and the heads "
    f"as torch's linear layers do. Training stops once the perplexity is under {TARGET_PERPLEXITY} and ten "
    "steps lower the loss by less than 1%. Under --start identified, self-identification is instead solved "
    "from the first step, so neither the perplexity nor the weight of alignment is then a finding.",
    "The Spearman baseline's million mappings are all pairings of a thousand orders of each side, scored in "
    "one product, so it is far faster than the paper's.",
    "Tables 2 and 4 to 7 call a label a success if its name is among its first three words, which is how "
    "nearly all of the paper's examples divide. Tables 4 to 7 list every label, not a selection.",
)


@limit_blas_threads()
def reproduce(
    scenes: ScenesLike,
    folder: StrPath,
    *,
    detected: ScenesLike | None = None,
    only: Iterable[str] = (),
    **options: Any,
) -> dict[str, ExperimentResult]:
    """Run the paper's experiments, write them into `folder`, and return them by name.

    Args:
        scenes: Labels and texts, as paths, a frame or dicts. They are read more than once.
        folder: For the CSV files, the page, and the cache from which an interrupted run resumes.
        detected: Scenes whose labels came from a detector, for Table 1's right half and Tables 6 and 7.
        only: Names such as "table-3" and "figure-4". By default, all that the inputs allow.
        options: The fields of `ConceptStudyOptions` and of `SceneReadOptions`. Of the latter, only
            `min_confidence` applies to `detected` too.
    """
    read_option_names = options.keys() & {field.name for field in fields(SceneReadOptions)}
    read_options = {name: options.pop(name) for name in read_option_names}
    study_options = ConceptStudyOptions(**options)
    reproduction = Reproduction(to_output(folder), "concepts", _TITLE, _DEPARTURES)
    study = ConceptStudy(to_scenes(scenes, **read_options), study_options, reproduction.cache)
    studies = {"given": study}
    if detected is not None:
        if not isinstance(detected, Scenes):
            min_confidence = read_options.get("min_confidence", SceneReadOptions.min_confidence)
            detected = to_scenes(detected, min_confidence=min_confidence)
        studies["detected"] = ConceptStudy(detected, study_options, reproduction.cache)

    def build_cases_experiment(source: str, *, success: bool) -> Experiment:
        if source not in studies:
            return MissingOption("--detected")
        return partial(naming.list_cases, studies[source], source=source, success=success)

    experiments: dict[str, Experiment] = {
        "table-1": partial(naming.measure_accuracy, studies),
        "table-2": partial(naming.list_examples, study),
        "figure-3": partial(naming.plot_learning_curve, study),
        "table-3": partial(zero_shot.compare_methods, study),
        "figure-4": partial(vectors.plot_similarity_and_map, study),
        "table-4": build_cases_experiment("given", success=True),
        "table-5": build_cases_experiment("given", success=False),
        "table-6": build_cases_experiment("detected", success=True),
        "table-7": build_cases_experiment("detected", success=False),
        "table-8": partial(zero_shot.sweep_aggregation, study, table_number=8),
        "table-9": partial(zero_shot.sweep_aggregation, study, table_number=9),
        "table-10": partial(zero_shot.sweep_alignment, study),
        "table-11": partial(zero_shot.measure_matching_time, study),
    }
    return reproduction.run(experiments, only)
