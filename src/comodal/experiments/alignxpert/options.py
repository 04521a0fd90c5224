"""The options of the AlignXpert paper's experiments, shared by the library and the command."""

from collections.abc import Sequence
from dataclasses import dataclass

from comodal.errors import ComodalError, UnknownNameError, check_minimum

BASELINE_SUFFIX = "-space"
ALIGNXPERT_SPACES = ("as-printed", "tuned")


@dataclass(frozen=True, kw_only=True)
class ComparisonOptions:
    """Which spaces to compare, and on what.

    Attributes:
        views: Two or more files of vectors, without their suffixes. test/ may lack some of them.
        spaces: Any of as-printed, tuned, default and, for each view, VIEW-space; by default all.
        text_view: The file to read for the view text, without its suffix.
        items: The table of the items in train/ and in test/.
        label: The column of that table that holds the classes, if it has several.
        item: The id or name of the test item in Figure 3; by default the first.
    """

    views: Sequence[str] = ("text", "image")
    spaces: Sequence[str] | None = None
    text_view: str = "text"
    items: str = "items.csv"
    label: str | None = None
    item: str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.views, str) or len(set(self.views)) < 2:
            raise ComodalError(f"views must name two or more different files, got {self.views!r}")
        check_minimum("the number of spaces", len(self.space_names), 1)
        for name in self.space_names:
            if name not in self._list_known_spaces():
                raise UnknownNameError("space", name, self._list_known_spaces())

    def _list_known_spaces(self) -> list[str]:
        return [*(view + BASELINE_SUFFIX for view in self.views), *ALIGNXPERT_SPACES, "default"]

    @property
    def space_names(self) -> list[str]:
        """The distinct spaces to compare."""
        return list(dict.fromkeys(self._list_known_spaces() if self.spaces is None else self.spaces))


@dataclass(frozen=True, kw_only=True)
class AlignXpertRunOptions(ComparisonOptions):
    """All options of `reproduce`.

    Attributes:
        trials: How many classifiers to train on each space.
        steps: The maximum number of mini-batch steps in one AlignXpert training.
        seed: For the fits and the classifiers.
        device: Where the fits run.
    """

    trials: int = 3
    steps: int = 200
    seed: int = 0
    device: str = "cpu"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_minimum("trials", self.trials, 1)
        check_minimum("steps", self.steps, 1)
        check_minimum("seed", self.seed, 0)
