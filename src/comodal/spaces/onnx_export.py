"""Export a space as ONNX: one graph for each view, from `rows` to `vectors`, equal to `transform`."""

import json
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

import numpy as np

from comodal.compute.linalg import EPSILON
from comodal.errors import ComodalError, import_optional
from comodal.outputs import StrPath, write_files_atomically
from comodal.spaces.fitted_space import FittedSpace, find_reference_centroids
from comodal.spaces.hubness import ReferenceCentroids
from comodal.spaces.projection import MIN_ROW_TOTAL, ProjectionPart, Scaler
from comodal.spaces.roles import (
    QUERY,
    VectorFormat,
    build_transform_metadata,
    get_output_width,
    resolve_format,
)
from comodal.storage import JsonObject

if TYPE_CHECKING:
    from onnx import ModelProto, NodeProto

_OPSET = 17
_IR_VERSION = 8
_MAX_PROTOBUF_BYTES = 2**31 - 2**20

# The name of a value in the graph, or a constant. A Python number becomes float32.
type _Operand = str | float | np.ndarray | np.floating


class _GraphBuilder:
    """Collects the nodes and constants of an ONNX graph."""

    def __init__(self) -> None:
        self.onnx = import_optional("onnx", "onnx")
        self.nodes: list[NodeProto] = []
        self.constants: dict[str, np.ndarray] = {}

    def add_node(self, operator: str, *operands: _Operand, **attributes: object) -> str:
        """Add one node, and return the name of its output."""
        inputs = [value if isinstance(value, str) else self._add_constant(value) for value in operands]
        output = f"{operator.lower()}_{len(self.nodes)}"
        self.nodes.append(self.onnx.helper.make_node(operator, inputs, [output], **attributes))
        return output

    def _add_constant(self, value: _Operand) -> str:
        name = f"constant_{len(self.constants)}"
        self.constants[name] = np.asarray(value, np.float32 if type(value) in (int, float) else None)
        return name

    def add_normalization(self, rows: str, dtype: type[np.floating] = np.float32) -> str:
        norms = self.add_node("ReduceL2", rows, axes=[1])
        return self.add_node("Div", rows, self.add_node("Add", norms, dtype(EPSILON)))

    def build_model(
        self, output: str, input_width: int, output_width: int, metadata: JsonObject
    ) -> ModelProto:
        helper = self.onnx.helper
        rows = helper.make_tensor_value_info("rows", self.onnx.TensorProto.FLOAT, ["n", input_width])
        vectors = helper.make_tensor_value_info("vectors", self.onnx.TensorProto.FLOAT, ["n", output_width])
        nodes = [*self.nodes, helper.make_node("Identity", [output], ["vectors"])]
        constants = [self.onnx.numpy_helper.from_array(array, name) for name, array in self.constants.items()]
        model = helper.make_model(
            helper.make_graph(nodes, "comodal", [rows], [vectors], constants),
            opset_imports=[helper.make_opsetid("", _OPSET)],
            ir_version=_IR_VERSION,
            producer_name="comodal",
        )
        helper.set_model_props(model, {"comodal": json.dumps(metadata)})
        return model


def _add_scaler(graph: _GraphBuilder, scaler: Scaler, rows: str) -> str:
    if scaler.counts is not None:
        rows = graph.add_node("Relu", rows)
        totals = graph.add_node("Max", graph.add_node("ReduceL1", rows, axes=[1]), MIN_ROW_TOTAL)
        rows = graph.add_node("Mul", rows, graph.add_node("Div", float(scaler.counts.total), totals))
        rows = graph.add_node("Log", graph.add_node("Add", rows, 1))
        rows = graph.add_node("Mul", rows, scaler.counts.weights)
    centre, scale = scaler.narrowed_parameters
    dtype = centre.dtype.type
    if dtype is np.float64:
        rows = graph.add_node("Cast", rows, to=graph.onnx.TensorProto.DOUBLE)
    if scaler.power != 1:
        signs = graph.add_node("Sign", rows)
        magnitudes = graph.add_node("Pow", graph.add_node("Abs", rows), dtype(scaler.power))
        rows = graph.add_node("Mul", signs, magnitudes)
    if scaler.normalize:
        # Dividing by the largest magnitude first prevents overflow and underflow in the squares.
        max_magnitudes = graph.add_node("ReduceMax", graph.add_node("Abs", rows), axes=[1])
        rows = graph.add_node("Div", rows, graph.add_node("Max", max_magnitudes, np.finfo(dtype).tiny))
        rows = graph.add_normalization(rows, dtype)
    rows = graph.add_node("Mul", graph.add_node("Sub", rows, centre), scale)
    return graph.add_node("Cast", rows, to=graph.onnx.TensorProto.FLOAT) if dtype is np.float64 else rows


def _add_part(graph: _GraphBuilder, part: ProjectionPart, rows: str) -> str:
    if part.landmarks is not None:
        points = graph.add_node("MatMul", rows, part.basis)
        exponents = graph.add_node("MatMul", points, 2 * part.landmarks.T)
        exponents = graph.add_node("Sub", exponents, graph.add_node("ReduceSumSquare", points, axes=[1]))
        exponents = graph.add_node("Sub", exponents, np.vecdot(part.landmarks, part.landmarks))
        rows = graph.add_node("Exp", exponents)
    elif part.hidden_bias is not None:
        rows = graph.add_node("Add", graph.add_node("MatMul", rows, part.basis), part.hidden_bias)
        rows = graph.add_node("Relu", rows)
    if part.landmarks is not None and part.weights is not None:
        row_means = graph.add_node("ReduceMean", rows, axes=[1])
        rows = graph.add_node("MatMul", graph.add_node("Sub", rows, row_means), part.weights)
        rows = graph.add_node("Add", rows, graph.add_node("Mul", row_means, part.weight_sums))
    elif part.weights is not None:
        rows = graph.add_node("MatMul", rows, part.weights)
    if part.bias is not None:
        rows = graph.add_node("Add", rows, part.bias)
    if part.length is None:
        return rows
    return graph.add_node("Mul", graph.add_normalization(rows), float(part.length))


def _add_role_column(
    graph: _GraphBuilder, vectors: str, role: str, reference: ReferenceCentroids | None
) -> str:
    if reference is None:
        # The column is derived from the vectors, so that it has their row count and their NaN rows.
        zeros = graph.add_node("Mul", graph.add_node("ReduceL2", vectors, axes=[1]), 0)
        return graph.add_node("Add", zeros, 1) if role == QUERY else zeros
    exponents = graph.add_node("MatMul", vectors, (reference.sharpness * reference.centroids).T)
    weights = reference.weights[:, None].astype(np.float32)
    means = graph.add_node("MatMul", graph.add_node("Exp", exponents), weights)
    return graph.add_node(
        "Mul", graph.add_node("Log", means), float(-reference.strength / reference.sharpness)
    )


def _build_view_model(space: FittedSpace, view: str, vector_format: VectorFormat) -> ModelProto:
    graph = _GraphBuilder()
    projection = space.projections[view]
    role, query_view = vector_format
    rows = _add_scaler(graph, projection.scaler, "rows")
    outputs = [_add_part(graph, part, rows) for part in projection.parts]
    vectors = outputs[0] if len(outputs) == 1 else graph.add_node("Concat", *outputs, axis=1)
    if role is not None:
        vectors = graph.add_normalization(vectors)
        if space.reference_centroids:
            column = _add_role_column(graph, vectors, role, find_reference_centroids(space, query_view, view))
            vectors = graph.add_node("Concat", vectors, column, axis=1)
    if sum(array.nbytes for array in graph.constants.values()) > _MAX_PROTOBUF_BYTES:
        raise ComodalError(f"view {view!r} exceeds ONNX's limit of 2 GB; fit with a smaller --dim")
    metadata = build_transform_metadata(space, view, vector_format)
    metadata["columns"] = space.columns.get(view)
    metadata["encoder"] = dict(space.encoders.get(view, {})) or None
    return graph.build_model(vectors, projection.width, get_output_width(space, role), metadata)


def export_onnx(space: FittedSpace, directory: StrPath, role: str | None, for_view: str | None) -> list[Path]:
    """Write one graph for each view into `directory`, and return their paths."""
    if space.covariates:
        raise ComodalError("an ONNX graph takes no covariates; use transform, or fit without --covariates")
    suffix = ".onnx" if role is None else f".{role}.onnx"

    def write_graph(view: str, path: Path) -> None:
        model = _build_view_model(space, view, resolve_format(space, view, role, for_view))
        path.write_bytes(model.SerializeToString())

    # Quoting keeps a view named "a/b" from adding a directory.
    writers = {quote(view, safe="") + suffix: partial(write_graph, view) for view in space.views}
    return write_files_atomically(directory, writers, _is_exported_graph)


def _is_exported_graph(path: Path) -> bool:
    """Check the producer's name, which is the second field of a serialised ONNX model."""
    with path.open("rb") as file:
        return b"\x12\x07comodal" in file.read(16)
