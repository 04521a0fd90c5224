"""What `make bench` times.

Every line runs in an empty directory, where each input that it names is linked. `inputs.py` makes those.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Case:
    """One row of the table.

    Attributes:
        name: The work, a slash, and the input.
        command: What follows `comodal` in the shell. " && comodal " may start a second command.
        python: The same work from Python, after `from comodal import ...` of the public names that it uses.
        peer: A name, and a `comodal` line or a script under benchmarks/ that does comparable work.
        probe: A function of probes.py with its arguments, for a figure taken inside the process.
    """

    name: str
    command: str = ""
    python: str = ""
    peer: tuple[str, str] | None = None
    probe: str = ""


BANKING, EMOTIONS = "data/scenes/banking77-train.jsonl.gz", "data/scenes/goemotions-train.jsonl.gz"
COCO, COCO_VAL = "data/scenes/coco.jsonl.gz", "data/scenes/coco-val.jsonl.gz"
FLICKR, DIGITS = "data/vectors/flickr8k", "data/vectors/digits"
FIVE = ("fou", "fac", "kar", "pix", "zer")
SCENES, HOUSEHOLD, HALVES = "demo/scenes.jsonl", "demo/household.comodal", "demo/digits.comodal"

DEMO_TRAIN = {half: f"demo/{half}.npz" for half in ("top", "bottom")}
DEMO_TEST = {half: f"demo/{half}-test.npz" for half in ("top", "bottom")}
FLICKR_TRAIN = {view: f"{FLICKR}/train/{view}.npy" for view in ("text", "image")}
FLICKR_TEST = {view: f"{FLICKR}/test/{view}.npy" for view in ("text", "image")}
SCIFACT = {"old": "data/vectors/scifact/minilm/corpus.npz", "new": "data/vectors/scifact/e5/corpus.npz"}
MILLION = {"a": "pairs-a.npy", "b": "pairs-b.npy"}
THIRTY = {f"v{index}": f"thirty-views/{index}.npy" for index in range(30)}

COUNTING = ("scikit-learn", "peers/count_sklearn.py paper.jsonl")
RIDGE_CCA = ("cca-zoo", f"peers/fit_cca_zoo.py {FLICKR} linear image text")
KERNEL_CCA = ("cca-zoo", f"peers/fit_cca_zoo.py {DIGITS} kernel {' '.join(FIVE)}")


def format_specs(views: dict[str, str]) -> str:
    return " ".join(f"{name}={path}" for name, path in views.items())


def format_read_calls(views: dict[str, str]) -> str:
    return "{" + ", ".join(f"{name!r}: read_view({path!r})" for name, path in views.items()) + "}"


def build_learn_case(name: str, scenes: str, peer: tuple[str, str] | None = None) -> Case:
    return Case(f"learn/{name}", f"learn {scenes} -o out", f"learn({scenes!r}, 'out')", peer)


def build_learn_and_tag_case(name: str, train: str, test: str) -> Case:
    return Case(
        f"learn-and-tag/{name}",
        f"learn {train} -o out && comodal tag out {test} -o out.csv",
        f"learn({train!r}, 'out').tag(read_scenes({test!r}))",
        ("scikit-learn", f"peers/tag_sklearn.py {train} {test} out.csv"),
    )


def build_tag_text_case(name: str, graph: str, text: str) -> Case:
    return Case(f"tag-text/{name}", f"tag {graph} --text {text!r}", f"load({graph!r}).tag({text!r})")


def build_curation_cases(name: str, scenes: str, fixes: str) -> list[Case]:
    return [
        Case(f"duplicates/{name}", f"audit {scenes} --duplicates out.csv", f"find_duplicates({scenes!r})"),
        Case(f"confusions/{name}", f"audit {scenes} --confusions out.csv", f"find_confusions({scenes!r})"),
        Case(
            f"fix/{name}",
            f"fix {scenes} --fixes {fixes} --min-score 0.1 -o out.jsonl",
            f"fix({scenes!r}, {fixes!r}, 'out.jsonl', min_score=0.1)",
        ),
    ]


def build_fit_case(
    method: str, name: str, views: dict[str, str], peer: tuple[str, str] | None = None
) -> Case:
    command = f"fit {format_specs(views)} --method {method} -o out"
    return Case(f"fit-{method}/{name}", command, f"fit({views}, 'out', method={method!r})", peer)


def build_few_pairs_case(name: str, directory: str, peer: tuple[str, str] | None = None) -> Case:
    views = {view: f"{directory}/{view}.npy" for view in ("left", "right")}
    return Case(f"fit-few-pairs/{name}", f"fit {format_specs(views)} -o out", f"fit({views}, 'out')", peer)


def build_two_encoder_cases(name: str, views: dict[str, str]) -> list[Case]:
    command, target = f"fit {format_specs(views)} -o out", next(iter(views))
    return [
        Case(f"fit-unpaired/{name}", f"{command} --unpaired", f"fit({views}, 'out', unpaired=True)"),
        Case(f"fit-into/{name}", f"{command} --into {target}", f"fit({views}, 'out', into={target!r})"),
    ]


def build_analysis_cases(name: str, space: str, test: dict[str, str]) -> list[Case]:
    model, specs = f"load({space!r})", format_specs(test)
    target, source = test
    source_view = {source: test[source]}
    return [
        Case(f"explain/{name}", f"explain {space} {specs}", f"explain({space!r}, {test})"),
        Case(f"joint/{name}", f"transform {space} {specs} -o out.npz", f"{model}.transform_joint({test})"),
        Case(
            f"predict/{name}",
            f"transform {space} {format_specs(source_view)} --predict {target} -o out.parquet",
            f"{model}.predict({source_view}, {target!r})",
        ),
    ]


def build_pair_audit_case(name: str, views: dict[str, str]) -> Case:
    return Case(f"audit-pairs/{name}", f"audit {format_specs(views)} -o out.csv", f"audit({views})")


def build_concurrent_case(method: str) -> Case:
    views = {view: f"{DIGITS}/train/{view}.npy" for view in ("fou", "pix")}
    command = f"fit {format_specs(views)} --method {method}"
    return Case(
        f"fit-{method}/two-views", f"{command} -o out", peer=("two at once", f"run_twice.py {command}")
    )


def build_query_cases(name: str, graph: str, label: str, word: str) -> list[Case]:
    model = f"load({graph!r})"
    return [
        Case(f"words/{name}", f"words {graph} {label}", f"{model}.words({label!r})"),
        Case(f"labels/{name}", f"labels {graph} {word}", f"{model}.labels({word!r})"),
        Case(f"related/{name}", f"related {graph} --word {word}", f"{model}.related(word={word!r})"),
        Case(f"info/{name}", f"info {graph}", f"{model}.info()"),
    ]


def build_graph_cases(name: str, graph: str, scenes: str, other: str) -> list[Case]:
    model, read = f"load({graph!r})", f"read_scenes({scenes!r})"
    return [
        Case(f"relations/{name}", f"relations {graph}", f"{model}.relations()"),
        Case(
            f"embed/{name}",
            f"embed {graph} -o out",
            f"{model}.embed().save('out')",
            ("the paper's training", f"comodal embed {graph} --method paper -o out")
            if name == "coco"
            else None,
        ),
        Case(
            f"match/{name}",
            f"match {graph} --labels names.txt --words names.txt",
            f"names = open('names.txt').read().split(); {model}.match(names, names)",
        ),
        Case(f"tag/{name}", f"tag {graph} {scenes} -o out.parquet", f"{model}.tag({read})"),
        Case(f"audit/{name}", f"audit {scenes} -o out.parquet", f"audit({read})"),
        Case(f"evaluate-graph/{name}", f"evaluate {graph}", f"{model}.evaluate()"),
        Case(f"merge/{name}", f"merge {graph} {other} -o out", f"merge([{graph!r}, {other!r}], 'out')"),
        Case(f"export-graph/{name}", f"export {graph} -o out", f"{model}.tables()"),
        build_report_case("graph", name, graph, scenes, f"scenes={read}"),
    ]


def build_space_cases(name: str, space: str, test: dict[str, str], item: str) -> list[Case]:
    model, (queries, gallery) = f"load({space!r})", (dict([view]) for view in test.items())
    return [
        Case(
            f"search/{name}",
            f"search {space} --queries {format_specs(queries)} --gallery {format_specs(gallery)} "
            f"--item {item}",
            f"{model}.search({format_read_calls(queries)}, {format_read_calls(gallery)}, items={item!r})",
        ),
        Case(
            f"evaluate-space/{name}",
            f"evaluate {space} {format_specs(test)}",
            f"{model}.evaluate({format_read_calls(test)})",
        ),
        Case(f"export-space/{name}", f"export {space} -o out", f"{model}.export('out')"),
        build_report_case("space", name, space, format_specs(test), f"views={format_read_calls(test)}"),
    ]


def build_report_case(kind: str, name: str, model: str, data: str, keyword: str) -> Case:
    python = f"write_report(load({model!r}), 'out.html', {keyword})"
    return Case(f"report-{kind}/{name}", f"report {model} {data} -o out.html", python)


def build_transform_case(name: str, space: str, view: str, path: str) -> Case:
    python = f"for _ in load({space!r}).transform_blocks({view!r}, read_view({path!r})): pass"
    return Case(f"transform/{name}", f"transform {space} {view}={path} -o out.npy", python)


def build_classify_case(name: str, space: str, views: dict[str, str], labels: str) -> Case:
    python = f"load({space!r}).classify({views}, labels={labels!r})"
    return Case(f"classify/{name}", f"classify {space} {format_specs(views)} --labels {labels}", python)


def build_media_case(work: str, name: str, path: str) -> Case:
    return Case(f"{work}/{name}", f"{work} {path} -o out.parquet", f"{work}({path!r}, output='out.parquet')")


def build_unchanged_encode_case(name: str, photos: str) -> Case:
    output = f"{photos}.parquet"
    python = f"encode({photos!r}, output={output!r}, update=True)"
    return Case(f"encode-unchanged/{name}", f"encode {photos} -o {output} --update", python)


def build_reproduce_case(name: str, scenes: str) -> Case:
    call = f"paper.reproduce(read_scenes({scenes!r}), 'out', only=['table-1', 'figure-3'])"
    command = f"reproduce concepts {scenes} --only table-1 figure-3"
    return Case(f"reproduce/{name}", command, f"from comodal.experiments.concepts import paper; {call}")


CASES = [
    Case("help/none", "--help", "pass"),
    Case("demo/demo", "demo", "from comodal.experiments.demo import run_demo; run_demo('out')"),
    build_learn_case("demo", SCENES, ("scikit-learn", f"peers/count_sklearn.py {SCENES}")),
    build_learn_case("paper", "paper.jsonl", COUNTING),
    Case(
        "learn-no-tagger/paper",
        "learn paper.jsonl --no-tagger -o out",
        "learn('paper.jsonl', 'out', tagger=False)",
        COUNTING,
    ),
    Case(
        "learn-no-phrases-no-tagger/paper",
        "learn paper.jsonl --no-phrases --no-tagger -o out",
        "learn('paper.jsonl', 'out', phrases=False, tagger=False)",
        COUNTING,
    ),
    Case(
        "learn/paper-x10",
        "learn paper-x10.jsonl -o out",
        peer=("a tenth", "comodal learn paper.jsonl -o out"),
    ),
    Case(
        "learn-dask/paper",
        "learn paper-shards/*.jsonl --scheduler SCHEDULER -o out",
        peer=("no cluster", "comodal learn paper-shards/*.jsonl -o out"),
    ),
    build_learn_case("coco-400mb", "coco-400mb.json"),
    *build_query_cases("demo", HOUSEHOLD, "couch", "sofa"),
    *build_query_cases("coco", "coco.comodal", "couch", "sofa")[:1],
    *build_query_cases("wide", "wide.comodal", "label7", "w7"),
    *build_graph_cases("demo", HOUSEHOLD, SCENES, "household-2.comodal"),
    *build_graph_cases("coco", "coco.comodal", COCO, "audiocaps.comodal"),
    build_learn_and_tag_case("demo", SCENES, SCENES),
    build_learn_and_tag_case("banking77", BANKING, "data/scenes/banking77-test.jsonl.gz"),
    build_learn_and_tag_case("goemotions", EMOTIONS, "data/scenes/goemotions-test.jsonl.gz"),
    build_tag_text_case("demo", HOUSEHOLD, "A hound asleep on the sofa."),
    build_tag_text_case("wide", "wide.comodal", "w7 w70 w700 w7000 w70000"),
    Case("embed-alone/coco", probe="embed coco.comodal"),
    Case(
        "audit/coco-val",
        f"audit {COCO_VAL} -o out.csv",
        f"audit(read_scenes({COCO_VAL!r}))",
        ("cleanlab", f"peers/audit_cleanlab.py {COCO_VAL} out.csv"),
    ),
    Case("audit-fixes/demo", f"audit {SCENES} --fixes out.csv", f"suggest_fixes({SCENES!r})"),
    Case(
        "audit-fixes/banking77",
        f"audit {BANKING} --fixes out.csv",
        f"suggest_fixes({BANKING!r})",
        ("scikit-learn", f"peers/audit_logistic.py {BANKING} out.parquet"),
    ),
    *build_curation_cases("demo", SCENES, "household-fixes.csv"),
    *build_curation_cases("coco", COCO, "coco-fixes.csv"),
    build_fit_case("auto", "demo", DEMO_TRAIN),
    build_fit_case("auto", "five-views", {view: f"{DIGITS}/train/{view}.npy" for view in FIVE}, KERNEL_CCA),
    build_fit_case("auto", "flickr8k", FLICKR_TRAIN, RIDGE_CCA),
    build_fit_case("auto", "thirty-views", THIRTY, RIDGE_CCA),
    build_concurrent_case("auto"),
    build_concurrent_case("alignxpert"),
    build_fit_case("linear", "flickr8k", FLICKR_TRAIN, RIDGE_CCA),
    build_fit_case("linear", "million", MILLION),
    Case("fit-alignxpert/flickr8k", f"fit {format_specs(FLICKR_TRAIN)} --method alignxpert -o out"),
    build_fit_case("contrastive", "demo", DEMO_TRAIN),
    build_fit_case("contrastive", "flickr8k", FLICKR_TRAIN),
    build_few_pairs_case("demo", "few-halves"),
    build_few_pairs_case("flickr8k", "few-flickr8k", RIDGE_CCA),
    *build_two_encoder_cases("demo", DEMO_TRAIN),
    *build_two_encoder_cases("scifact", SCIFACT),
    build_pair_audit_case("demo", DEMO_TRAIN),
    build_pair_audit_case("flickr8k", FLICKR_TRAIN),
    Case("moments/million", probe="moments pairs-a.npy pairs-b.npy"),
    build_transform_case("demo", HALVES, "top", DEMO_TEST["top"]),
    build_transform_case("million", "planted.comodal", "a", "pairs-a.npy"),
    Case("transform-one-row/million", probe="one_row planted.comodal a"),
    *build_space_cases("demo", HALVES, DEMO_TEST, "7"),
    *build_space_cases("flickr8k", "flickr8k.comodal", FLICKR_TEST, "7"),
    Case(
        "search/million",
        "search planted.comodal --queries b=queries.npy --gallery a=gallery.npy --prepared -o out.parquet",
        "load('planted.comodal').search("
        "{'b': read_view('queries.npy')}, {'a': read_view('gallery.npy')}, prepared=True)",
        ("faiss", "peers/search_faiss.py gallery.npy prepared-queries.npy"),
    ),
    *build_analysis_cases("demo", HALVES, DEMO_TEST),
    *build_analysis_cases("flickr8k", "flickr8k.comodal", FLICKR_TEST),
    build_classify_case("demo", HALVES, DEMO_TRAIN, "demo/classes.csv"),
    build_classify_case("flickr8k", "flickr8k.comodal", FLICKR_TRAIN, "flickr8k-classes.csv"),
    build_media_case("encode", "captions", "captions.csv"),
    build_media_case("encode", "1-photo", "photos-1"),
    build_media_case("encode", "200-photos", "photos-200"),
    build_unchanged_encode_case("1-photo", "photos-1"),
    build_unchanged_encode_case("200-photos", "photos-200"),
    build_media_case("detect", "1-photo", "photos-1"),
    build_media_case("detect", "8-photos", "photos-8"),
    build_reproduce_case("demo", SCENES),
    build_reproduce_case("coco-val", COCO_VAL),
]
