"""The speed goals, each a limit on a value from one case of cases.py."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Goal:
    """A limit on a value, which `get_value` takes from the named case's results."""

    work: str
    case: str
    get_value: Callable[[dict], float]
    unit: str
    minimum: float | None = None
    maximum: float | None = None


def get_seconds(row: dict) -> float:
    return row["command"]["seconds"]


def get_gigabytes(row: dict) -> float:
    return row["command"]["bytes"] / 1e9


def compute_speedup(row: dict) -> float:
    return row["peer"]["seconds"] / get_seconds(row)


def compute_slowdown(row: dict) -> float:
    return 1 / compute_speedup(row)


def get_probe_metric(name: str) -> Callable[[dict], float]:
    return lambda row: row["probe"]["metrics"][name]


GOALS = [
    Goal("`comodal --help`", "help/none", get_seconds, "s", maximum=0.3),
    Goal("One `words` query on coco", "words/coco", get_seconds, "s", maximum=1),
    Goal("One `search` query on flickr8k", "search/flickr8k", get_seconds, "s", maximum=1),
    Goal("`learn` against scikit-learn", "learn/paper", compute_speedup, "times as fast", minimum=3),
    Goal("With `--no-tagger`", "learn-no-tagger/paper", compute_speedup, "times as fast", minimum=4.5),
    Goal(
        "With `--no-phrases` too",
        "learn-no-phrases-no-tagger/paper",
        compute_speedup,
        "times as fast",
        minimum=5,
    ),
    Goal("Its memory", "learn-no-phrases-no-tagger/paper", get_gigabytes, "GB", maximum=1),
    Goal("`learn` on ten times the scenes", "learn/paper-x10", compute_slowdown, "times as long", maximum=11),
    Goal("Its memory", "learn/paper-x10", get_gigabytes, "GB", maximum=2),
    Goal("`learn` on two Dask workers", "learn-dask/paper", compute_slowdown, "times as long", maximum=1.5),
    Goal("`learn` from a 400 MB COCO file", "learn/coco-400mb", get_seconds, "s", maximum=5),
    Goal("Its memory", "learn/coco-400mb", get_gigabytes, "GB", maximum=1),
    Goal("`evaluate` on coco's graph", "evaluate-graph/coco", get_seconds, "s", maximum=1),
    Goal("`tag --text` on the wide graph", "tag-text/wide", get_seconds, "s", maximum=1),
    Goal(
        "`learn`, then `tag`, against scikit-learn on banking77",
        "learn-and-tag/banking77",
        compute_speedup,
        "times as fast",
        minimum=1,
    ),
    Goal("The same on goemotions", "learn-and-tag/goemotions", compute_speedup, "times as fast", minimum=1),
    Goal("`audit --fixes` against it", "audit-fixes/banking77", compute_speedup, "times as fast", minimum=2),
    Goal("`embed` on coco", "embed/coco", get_seconds, "s", maximum=3),
    Goal("The same against the paper's training", "embed/coco", compute_speedup, "times as fast", minimum=30),
    Goal(
        "The same without start-up",
        "embed-alone/coco",
        get_probe_metric("times"),
        "times as fast",
        minimum=30,
    ),
    Goal("Linear `fit` against cca-zoo", "fit-linear/flickr8k", compute_speedup, "times as fast", minimum=5),
    Goal("Default `fit` against it", "fit-auto/flickr8k", compute_speedup, "times as fast", minimum=3),
    Goal("Thirty views against it", "fit-auto/thirty-views", compute_speedup, "times as fast", minimum=1),
    Goal("Few pairs against it", "fit-few-pairs/flickr8k", compute_speedup, "times as fast", minimum=1),
    Goal("Default `fit` on the demo's rows", "fit-auto/demo", get_seconds, "s", maximum=2),
    Goal("Its memory", "fit-auto/demo", get_gigabytes, "GB", maximum=0.3),
    Goal("Two default fits at once", "fit-auto/two-views", compute_speedup, "times as long", maximum=2.5),
    Goal("Two AlignXpert fits", "fit-alignxpert/two-views", compute_speedup, "times as long", maximum=2.5),
    Goal(
        "Five views against its kernel CCA",
        "fit-auto/five-views",
        compute_speedup,
        "times as fast",
        minimum=10,
    ),
    Goal("AlignXpert with its searches", "fit-alignxpert/flickr8k", get_seconds, "s", maximum=35),
    Goal("Memory to fit a million pairs", "fit-linear/million", get_gigabytes, "GB", maximum=1),
    Goal(
        "Accumulating their moments",
        "moments/million",
        get_probe_metric("percent"),
        "% of BLAS's rate",
        minimum=70,
    ),
    Goal("`search` against faiss", "search/million", compute_slowdown, "times as long", maximum=1.25),
    Goal(
        "`transform` of one row",
        "transform-one-row/million",
        get_probe_metric("microseconds"),
        "µs",
        maximum=100,
    ),
    Goal("The report on coco, with its scenes", "report-graph/coco", get_seconds, "s", maximum=20),
]
