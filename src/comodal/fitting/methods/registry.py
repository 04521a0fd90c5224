"""The fitting methods by name. `Aligner`, `fit --method` and `--compare` all read `METHODS`.

To add a method, write a module in this package with a function
`(training_set: TrainingSet, folds: Sequence[Fold], options: FitOptions) -> FitCandidate`, and add one line
to `METHODS`. `model_selection.build_candidate` makes the candidate from a function that fits some items.
Modules are named as strings and imported at their first use, so that `--help` imports no NumPy.
"""

from typing import NamedTuple


class MethodEntry(NamedTuple):
    """Where a method is implemented, and what it needs.

    Attributes:
        function: "module:function", relative to this package.
        extra: the optional package that it imports, which is also the name of the extra that installs it.
        maps_into_view: it requires `into`, so `--compare` runs it once for each possible target view.
    """

    function: str
    extra: str | None = None
    maps_into_view: bool = False


METHODS = {
    "auto": MethodEntry("auto:select_auto"),
    "linear": MethodEntry("linear:select_linear"),
    "kernel": MethodEntry("kernel:select_kernel"),
    "contrastive": MethodEntry("contrastive:select_contrastive", extra="torch"),
    "map": MethodEntry("map_selection:select_map", maps_into_view=True),
    "ridge": MethodEntry("view_mapping:select_ridge", maps_into_view=True),
    "alignxpert": MethodEntry("alignxpert:select_alignxpert", extra="torch"),
}
