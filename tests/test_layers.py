"""What may import what: between the layers, from other packages, and on the query path."""

import ast
import inspect
import re
import subprocess
import sys
import tomllib
from collections import Counter
from graphlib import CycleError, TopologicalSorter
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

import comodal

ROOT = Path(__file__).parent.parent
SOURCE = ROOT / "src"
MODULE_PATHS = {
    ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__"): path
    for path in SOURCE.rglob("*.py")
}
# A layer imports only from itself and from those after it.
LAYERS = [
    *(
        "__main__",
        "cli",
        "server",
        "experiments",
        "report",
        "api",
        "concepts",
        "fitting",
        "spaces",
        "media",
        "io",
    ),
    *("data", "metrics", "compute", "storage", "outputs", "lazy_mapping", "progress", "errors"),
]
IMPORT_FUNCTIONS = ("import_optional", "import_module")
MAX_FILES_PER_DIRECTORY = 20


def find_imports(source):
    """Yield each dotted name that `source` imports: also in functions, for types only, or by a call."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names=names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module=module, names=names, level=level):
                assert not level, "imports are absolute"
                yield from (f"{module}.{alias.name}" for alias in names)
            case ast.Call(func=ast.Name(id=function), args=[ast.Constant(value=name), *_]):
                yield from [name] if function in IMPORT_FUNCTIONS else []


def find_upward_imports(layer, source):
    """A public name such as `comodal.fit` counts as upward, because it may come from any layer."""
    allowed = {*LAYERS[LAYERS.index(layer) :], "__version__"}
    names = [name.split(".") for name in find_imports(source)]
    return [".".join(parts) for parts in names if parts[0] == "comodal" and not allowed & set(parts[1:2])]


def sort_modules(sources):
    """Sort modules, given as {name: source}, by their imports. A cycle raises CycleError."""
    dependencies = {}
    for module, source in sources.items():
        imported = {name if name in sources else name.rpartition(".")[0] for name in find_imports(source)}
        dependencies[module] = imported & sources.keys() - {module}
    return list(TopologicalSorter(dependencies).static_order())


@pytest.fixture(scope="module")
def sources():
    """Every module but the package's root, which only lists the public names."""
    return {module: path.read_text("utf-8") for module, path in MODULE_PATHS.items() if module != "comodal"}


def test_every_import_points_down(sources):
    upward = {module: find_upward_imports(module.split(".")[1], source) for module, source in sources.items()}
    assert len(upward) > len(LAYERS)
    assert {module: names for module, names in upward.items() if names} == {}


@pytest.mark.parametrize(
    "source",
    [
        "def f():\n    from comodal.io.inputs import to_view",
        "from comodal import io",
        "import comodal.cli.main",
        "import comodal",
        "import_module('comodal.api.models')",
    ],
)
def test_an_upward_import_is_detected(source):
    assert find_upward_imports("data", source)


def test_there_is_no_import_cycle(sources):
    assert len(sort_modules(sources)) == len(sources)


def test_a_type_only_cycle_is_detected():
    with pytest.raises(CycleError):
        sort_modules({"p.a": "from p.b import B", "p.b": "if TYPE_CHECKING:\n    from p import a"})


def test_no_directory_has_too_many_modules():
    file_counts = Counter(path.parent for path in MODULE_PATHS.values())
    assert {name: count for name, count in file_counts.items() if count > MAX_FILES_PER_DIRECTORY} == {}


def normalize_requirements(requirements):
    return {re.match(r"[\w.-]+", text)[0].lower().replace("_", "-") for text in requirements} - {"comodal"}


def test_the_dependencies_are_what_the_source_imports(sources):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    extras = {name: extra for name, extra in project["optional-dependencies"].items() if name != "dev"}
    declared = project["dependencies"] + [text for extra in extras.values() for text in extra]
    packages = {name.split(".")[0] for source in sources.values() for name in find_imports(source)}
    distributions = packages_distributions()
    third_party = packages - sys.stdlib_module_names - {"comodal", "pandas"}  # pandas is for annotations only
    imported = [name for package in third_party for name in distributions.get(package, [package])]
    assert normalize_requirements([*imported, "sentencepiece", "python-multipart"]) == normalize_requirements(
        declared
    )


def list_loaded_packages(code, directory):
    """Return the packages that a fresh interpreter has imported after running `code`."""
    script = f"{code}\nimport sys\nprint(*sys.modules)"
    process = subprocess.run([sys.executable, "-c", script], cwd=directory, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return {name.split(".")[0] for name in process.stdout.splitlines()[-1].split()}


def test_queries_need_neither_scikit_learn_nor_torch(demo_directory):
    code = """
import comodal
from comodal.cli.main import run_command
space = comodal.load("digits.comodal")
views = {name: comodal.read_view(f"{name}-test.npz") for name in space.views}
space.transform("top", views["top"]), space.info(), space.match(views), space.evaluate(views)
search = "search digits.comodal --queries top=top-test.npz --gallery bottom=bottom-test.npz"
assert run_command(search.split()) == 0
assert run_command("words household.comodal couch".split()) == 0
"""
    packages = list_loaded_packages(code, demo_directory)
    assert "numpy" in packages
    assert not packages & {"sklearn", "torch", "pandas", "pyarrow", "inflect"}


def test_help_needs_no_numerical_library(tmp_path):
    setup = "from comodal.cli.main import COMMANDS, run_command\n"
    command_help = "assert not any(run_command([name, '--help']) for name in COMMANDS)"
    assert not list_loaded_packages(setup + command_help, tmp_path) & {"numpy", "polars"}
    assert "cyclopts" not in list_loaded_packages(setup + "run_command(['--help'])", tmp_path)


@pytest.mark.parametrize("name", sorted(set(comodal.__all__) - {"ComodalError"}))
def test_a_public_signature_can_be_inspected(name):
    """Notebooks and command line builders call `inspect.signature`, which evaluates annotations."""
    public = getattr(comodal, name)
    methods = [method for key, method in inspect.getmembers(public, inspect.isfunction) if key[0] != "_"]
    assert all(inspect.signature(function) is not None for function in [public, *methods])
