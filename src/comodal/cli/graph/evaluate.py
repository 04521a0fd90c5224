"""The options of `evaluate` for a graph, and the library call that they select."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from cyclopts import Group, Parameter

from comodal.cli.graph.lexicon import MinCount, NoPhrases
from comodal.cli.inputs import InputOptions
from comodal.cli.output import show
from comodal.errors import ComodalError
from comodal.outputs import OutputFile

_NAMING_OPTIONS = ("score", "all_labels", "no_phrases", "curve", "every")
_ZERO_SHOT_OPTIONS = ("protocol", "trials", "method", "baselines", "mappings", "min_shared")


@Parameter(name="*", group=Group("For a graph", sort_key=1))
@dataclass(kw_only=True)
class GraphEvaluation:
    """The options for evaluating a graph.

    Attributes:
        score: explain-away, cross, label-side, word-side, prior or all.
        gold: A table of label and word: the correct names.
        all_labels: Test every label, with phrases, not just one-word labels.
        curve: Count the given scene files from zero, and evaluate at intervals.
        every: Scenes between a curve's points; about 20 points by default.
        tagging: Score the tags of the given scene files against their labels.
        zero_shot: Hide correct pairs, and match them again.
        protocol: Hide only the count of each pair (pair), or all counts of its label and word (strict).
        trials: The number of zero-shot trials.
        method: The concept vectors to test: closed-form or paper.
        baselines: The zero-shot baselines, separated by commas, or none.
        mappings: The maximum number of mappings that the Spearman baseline tries.
        min_shared: Hide only pairs that occur together in at least this many texts.
    """

    score: str = "explain-away"
    gold: Path | None = None
    all_labels: bool = False
    min_count: MinCount = 5
    no_phrases: NoPhrases = False
    curve: bool = False
    every: int | None = None
    tagging: bool = False
    zero_shot: bool = False
    protocol: str = "pair"
    trials: int = 30
    method: str = "closed-form"
    baselines: str = "random,spearman,no-alignment"
    mappings: int = 1_000_000
    min_shared: int = 5

    def run(
        self,
        model: Path,
        data: tuple[str, ...],
        inputs: InputOptions,
        output: OutputFile | None,
        seed: int,
        pairs: list[str] | None,
    ) -> None:
        """Evaluate the graph file `model`, and print the table or write it to `output`."""
        from comodal.concepts.graph import ConceptGraph

        self._check_options(data, pairs)
        graph = ConceptGraph.load(model)
        if self.tagging:
            show(graph.evaluate_tagging(inputs.read_scenes(data), min_count=self.min_count), output)
            return
        options: dict[str, Any] = {"gold": self.gold, "min_count": self.min_count}
        if self.zero_shot:
            options |= {name: getattr(self, name) for name in _ZERO_SHOT_OPTIONS}
            options["baselines"] = (
                [] if self.baselines == "none" else self.baselines.replace(",", " ").split()
            )
            if pairs:
                options["pairs"] = int(pairs[0])
            show(graph.zero_shot(seed=seed, **options), output)
            return
        options |= {"score": self.score, "all_labels": self.all_labels, "phrases": not self.no_phrases}
        if self.curve:
            show(graph.learning_curve(inputs.read_scenes(data), every=self.every, **options), output)
        else:
            show(graph.evaluate(**options), output)

    def _check_options(self, data: tuple[str, ...], pairs: list[str] | None) -> None:
        """Raise ComodalError for an option that the selected evaluation would ignore."""
        provided = {field.name for field in fields(self) if getattr(self, field.name) != field.default}
        if self.tagging and (others := sorted(provided - {"tagging", "min_count"})):
            raise ComodalError(f"--{others[0].replace('_', '-')} cannot be combined with --tagging")
        for name in _NAMING_OPTIONS if self.zero_shot else _ZERO_SHOT_OPTIONS:
            if name in provided:
                constraint = "cannot be combined with" if self.zero_shot else "requires"
                raise ComodalError(f"--{name.replace('_', '-')} {constraint} --zero-shot")
        if pairs is not None and not (self.zero_shot and len(pairs) == 1 and pairs[0].isdecimal()):
            raise ComodalError("for a graph, --pairs requires --zero-shot, and is an integer such as 20")
        if (self.curve or self.tagging) and not data:
            option = "--curve" if self.curve else "--tagging"
            raise ComodalError(f"{option} needs the scene files: comodal evaluate GRAPH SCENES... {option}")
        if self.every is not None and not self.curve:
            raise ComodalError("--every is for a learning curve; add --curve, or omit it")
        if data and not (self.curve or self.tagging):
            raise ComodalError("scene files are for --tagging or a learning curve; add --curve or --tagging")
