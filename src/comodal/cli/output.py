"""Printing tables and metadata, and the options that name a command's output."""

import inspect
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import wraps
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from comodal.errors import ComodalError
from comodal.outputs import OutputFile, StrPath, to_output

if TYPE_CHECKING:
    import polars as pl


_OUTPUT_FILE = Parameter(
    converter=lambda _, tokens: to_output(tokens[0].value), accepts_keys=False, n_tokens=1, metavar="PATH"
)
_OUTPUT_NAME = Parameter(name=["--output", "-o"])
# A parameter with one of these types is a file that the command writes; see `apply_output_rule`.
OptionalFile = Annotated[OutputFile | None, _OUTPUT_FILE]
OptionalOutput = Annotated[OptionalFile, _OUTPUT_NAME]
RequiredOutput = Annotated[OutputFile, _OUTPUT_FILE, _OUTPUT_NAME]
TableOutput = Annotated[OptionalOutput, Parameter(help="Write the table as .csv, .jsonl, .parquet or .xlsx.")]
ModelOutput = Annotated[RequiredOutput, Parameter(help="The model file to write.")]
Force = Annotated[bool, Parameter(help="Replace an existing output. An input is never replaced.")]
Top = Annotated[int, Parameter(name=["-k", "--top"], help="How many results to list for each.")]
DeviceName = Annotated[str, Parameter(help="cpu, cuda or cuda:N.")]

# Control codes, and the characters that reorder or break a line.
_CONTROL_CODES = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_MAX_PADDED_WIDTH = 60


def escape_control_codes(text: str) -> str:
    """Replace control codes by escape sequences, so that a terminal displays them and does not run them."""
    return _CONTROL_CODES.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def apply_output_rule(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command with `OutputFile` parameters the option --force, and protect all its other arguments.

    The command receives each output with `force` set, and with every other argument recorded as an input.
    """
    signature = inspect.signature(command)
    output_names = [name for name, parameter in signature.parameters.items() if _is_output(parameter)]
    if not output_names:
        return command
    defaults = {name: signature.parameters[name].default for name in output_names}

    @wraps(command)
    def run(*arguments: object, force: bool = False, **options: Any) -> None:
        outputs = {name: output for name in output_names if (output := options.pop(name, defaults[name]))}
        if len({output.path.resolve() for output in outputs.values()}) < len(outputs):
            raise ComodalError(f"--{' and --'.join(outputs)} name the same file; give different files")
        outputs = {name: to_output(path, arguments, options, force=force) for name, path in outputs.items()}
        command(*arguments, **options, **outputs)

    force_parameter = inspect.Parameter(
        "force", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=Force
    )
    run.__signature__ = signature.replace(parameters=[*signature.parameters.values(), force_parameter])  # type: ignore[attr-defined]
    return run


def _is_output(parameter: inspect.Parameter) -> bool:
    return _OUTPUT_FILE in getattr(parameter.annotation, "__metadata__", ())


def show(table: pl.DataFrame | Iterable[pl.DataFrame], output: StrPath | None = None) -> None:
    """Print a table, or a stream of its batches, for people; or write it to `output`."""
    import polars as pl

    batches = [table] if isinstance(table, pl.DataFrame) else table
    if output is not None:
        from comodal.io.table_writer import write_table

        write_table(batches, output)
        return
    widths: list[int] = []
    for batch in batches:
        columns = [[_format_cell(value) for value in column.to_list()] for column in batch]
        if not widths:
            columns = [
                [escape_control_codes(name), *cells]
                for name, cells in zip(batch.columns, columns, strict=True)
            ]
            widths = [min(max(map(_measure_width, cells)), _MAX_PADDED_WIDTH) for cells in columns]
        padded = [
            [_pad_cell(cell, width, dtype.is_numeric()) for cell in cells]
            for cells, width, dtype in zip(columns, widths, batch.dtypes, strict=True)
        ]
        sys.stdout.write("".join("  ".join(row).rstrip() + "\n" for row in zip(*padded, strict=True)))


def show_metadata(metadata: Mapping[str, object]) -> None:
    """Print one `name: value` a line."""
    width = max(map(len, metadata)) + 1
    for name, value in metadata.items():
        text = f"{value:,}" if type(value) is int else _format_cell(value)
        print(escape_control_codes(f"{name + ':':<{width}} {text}"))


def _format_cell(value: object) -> str:
    if isinstance(value, str):
        return escape_control_codes(value)
    if isinstance(value, float):
        return f"{value:.2e}" if 0 < abs(value) < 5e-5 else f"{value:.4f}"
    if isinstance(value, list | tuple):
        return " | ".join(map(_format_cell, value))
    if isinstance(value, dict):
        return ", ".join(
            f"{escape_control_codes(str(name))} {_format_cell(item)}" for name, item in value.items()
        )
    return "" if value is None else str(value)


def _measure_width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def _pad_cell(text: str, width: int, align_right: bool) -> str:
    padding = " " * (width - _measure_width(text))
    return padding + text if align_right else text + padding
