"""Align modalities: learn which words name which labels, and search across encoders."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from comodal.api.audit import audit as audit
    from comodal.api.description import describe as describe
    from comodal.api.encode import detect as detect
    from comodal.api.encode import encode as encode
    from comodal.api.explain import explain as explain
    from comodal.api.fit import fit as fit
    from comodal.api.fix import fix as fix
    from comodal.api.learn import learn as learn
    from comodal.api.models import load as load
    from comodal.api.models import merge as merge
    from comodal.concepts.audit import suggest_fixes as suggest_fixes
    from comodal.concepts.curation.confusions import find_confusions as find_confusions
    from comodal.concepts.curation.duplicates import find_duplicates as find_duplicates
    from comodal.concepts.graph import ConceptGraph as ConceptGraph
    from comodal.data.view import View as View
    from comodal.errors import ComodalError as ComodalError
    from comodal.fitting.aligner import Aligner as Aligner
    from comodal.io.paired_views import PairedViews as PairedViews
    from comodal.io.scenes.reader import read_scenes as read_scenes
    from comodal.io.views.reader import read_view as read_view
    from comodal.report import write_report as write_report
    from comodal.server.app import create_app as create_app
    from comodal.server.app import serve as serve
    from comodal.spaces.space import Space as Space


__version__ = "0.2.0"

_MODULE_BY_NAME = {
    "Aligner": "fitting.aligner",
    "ComodalError": "errors",
    "ConceptGraph": "concepts.graph",
    "PairedViews": "io.paired_views",
    "Space": "spaces.space",
    "View": "data.view",
    "learn": "api.learn",
    "describe": "api.description",
    "detect": "api.encode",
    "encode": "api.encode",
    "explain": "api.explain",
    "audit": "api.audit",
    "find_confusions": "concepts.curation.confusions",
    "find_duplicates": "concepts.curation.duplicates",
    "create_app": "server.app",
    "serve": "server.app",
    "fit": "api.fit",
    "fix": "api.fix",
    "load": "api.models",
    "merge": "api.models",
    "read_scenes": "io.scenes.reader",
    "read_view": "io.views.reader",
    "suggest_fixes": "concepts.audit",
    "write_report": "report",
}
__all__ = list(_MODULE_BY_NAME)


def __getattr__(name: str) -> object:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'comodal' has no attribute {name!r}")
    return getattr(import_module(f"comodal.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return __all__
