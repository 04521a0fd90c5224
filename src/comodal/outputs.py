"""Writing files safely: which existing files may be replaced, atomic writes, and write locks.

One rule covers every writer:

1. An input is never replaced.
2. A model, or an output that is costly to compute again, is replaced only with `force`.
3. Any other file is replaced with `force`, or if its columns or metadata show that the same writer made it.
"""

import glob
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields, is_dataclass, replace
from pathlib import Path

from comodal.errors import ComodalError
from comodal.progress import log

type StrPath = str | os.PathLike[str]
# Tells whether an existing file was made by the writer that is about to replace it.
type OutputRecognizer = Callable[[Path], bool]

_OWNER_ONLY_MODE = 0o600


@dataclass(frozen=True)
class OutputFile(os.PathLike[str]):
    """An output path with its permissions. Every writer takes one, and treats a plain path as not forced.

    Attributes:
        path: the file to write.
        force: whether a file that comodal did not write may be replaced.
        input_paths: the files and directories that the job reads.
    """

    path: Path
    force: bool = False
    input_paths: tuple[Path, ...] = ()

    def __fspath__(self) -> str:
        return str(self.path)

    __str__ = __fspath__

    def check_replaceable(self, is_own_output: OutputRecognizer) -> None:
        """Raise ComodalError unless the path is unused, or rule 1 and rule 3 allow replacing its file."""
        if not self.path.is_file() or not self.path.stat().st_size or is_own_output(self.path):
            return
        if any(self.path.resolve().is_relative_to(path.resolve()) for path in self.input_paths):
            raise ComodalError(f"{self} is among the inputs; choose another name for the output")
        if not self.force:
            raise ComodalError(
                f"{self} exists, and is not an earlier output of this command; "
                "pass --force to replace it, or choose another name"
            )

    def check_unused(self, hint: str = "--force to replace it") -> None:
        """Apply rule 2. `hint` names the options that would allow the write."""
        if not self.force and self.path.is_file() and self.path.stat().st_size:
            raise ComodalError(f"{self} exists; pass {hint}, or choose another name")

    def join(self, file_name: str) -> OutputFile:
        """Return the file `file_name` in this directory, with the same permissions."""
        return to_output(replace(self, path=self.path / file_name))


def to_output(path: StrPath, *inputs: object, force: bool = False) -> OutputFile:
    """Return `path` as an OutputFile, or raise ComodalError if it is one of the job's input files.

    Args:
        path: the output. An OutputFile keeps its own permissions and inputs.
        inputs: paths, globs, NAME=FILE strings, objects with `paths`, and lists, dicts or dataclasses of
            those. Other values are ignored, so a job can pass its arguments as they are.
        force: replace a file that comodal did not write.
    """
    output = path if isinstance(path, OutputFile) else OutputFile(Path(path).expanduser())
    input_paths = (*output.input_paths, *_find_paths(inputs)) if output.path.exists() else ()
    # A model's state file is an input whenever the model is.
    protected_paths = [*input_paths, *filter(Path.exists, map(get_state_path, input_paths))]
    if output.path.is_file() and any(map(output.path.samefile, protected_paths)):
        raise ComodalError(f"{output} is also an input; choose another name for the output")
    return OutputFile(output.path, output.force or force, input_paths)


def get_state_path(path: StrPath) -> Path:
    """Return the path of a model's state file. A symbolic link's state is beside its target."""
    target = Path(path).resolve() if Path(path).is_symlink() else Path(path)
    return Path(f"{target}.state")


def _find_paths(value: object) -> Iterator[Path]:
    """Yield the existing files and directories that `value` refers to; see `to_output`."""
    if isinstance(value, str | os.PathLike):
        text = os.fspath(value)
        for pattern in map(os.path.expanduser, {text, text.partition("=")[2]}):
            is_literal = os.path.exists(pattern)  # noqa: PTH110 (Path("") is the working directory)
            yield from map(Path, [pattern] if is_literal else glob.iglob(pattern, recursive=True))  # noqa: PTH207
    elif hasattr(type(value), "paths") or (is_dataclass(value) and hasattr(value, "paths")):
        yield from _find_paths(value.paths)  # type: ignore[attr-defined]
    elif is_dataclass(value):
        yield from _find_paths([getattr(value, field.name) for field in fields(value)])
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _find_paths(item)


@contextmanager
def _use_temporary_path(target: Path, shown_path: StrPath) -> Iterator[Path]:
    """Yield an unused hidden path beside `target`. Remove it afterwards, and any that a killed run left.

    An OSError that names the temporary path, or no file, is made to name `shown_path`.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    for stale_path in target.parent.glob(f".{glob.escape(target.name)}.{'?' * 8}.partial"):
        _remove_path(stale_path)
    temporary_path = target.with_name(f".{target.name}.{os.urandom(4).hex()}.partial")
    try:
        yield temporary_path
    except OSError as error:
        if error.strerror and str(error.filename or temporary_path).startswith(str(temporary_path)):
            relative_name = str(error.filename or "").removeprefix(str(temporary_path))
            error.filename = f"{shown_path}{relative_name}"
        raise
    finally:
        _remove_path(temporary_path)


def _remove_path(path: Path) -> None:
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


@contextmanager
def write_atomically(path: StrPath, *, private: bool = False) -> Iterator[Path]:
    """Yield a temporary path beside `path`. If the block succeeds, flush it and rename it to `path`.

    The file keeps the mode of the one that it replaces. With `private`, only its owner can read it.
    """
    target = Path(path).resolve()
    if target.is_dir():
        raise ComodalError(f"{path} is a directory; give a file name")
    with _use_temporary_path(target, path) as temporary_path:
        temporary_path.touch(_OWNER_ONLY_MODE if private else 0o666)
        if target.exists() and not private:
            shutil.copymode(target, temporary_path)
        mode = temporary_path.stat().st_mode
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.chmod(mode)  # some writers, safetensors among them, make their files private
        temporary_path.replace(target)


def write_files_atomically(
    directory: StrPath,
    writers: Mapping[str, Callable[[Path], object]],
    is_own_output: OutputRecognizer,
) -> list[Path]:
    """Write several files into `directory`, or on any error none of them, and return their paths.

    Args:
        directory: a path or an OutputFile.
        writers: by file name, a function that writes that file to a given path.
        is_own_output: recognises an earlier version of one of the files.
    """
    output = to_output(directory)
    if output.path.is_file():
        raise ComodalError(f"{output} is a file; give a directory")
    targets = {file_name: output.join(file_name) for file_name in writers}
    with _use_temporary_path(output.path / "export", output) as staging_directory:
        staging_directory.mkdir()
        for file_name, target in targets.items():
            if target.path.is_dir():
                raise ComodalError(f"{target} is a directory; remove it, or choose another output")
            target.check_replaceable(is_own_output)
            staged_path = staging_directory / file_name
            try:
                writers[file_name](staged_path)
            except ComodalError as error:
                raise ComodalError(str(error).replace(str(staged_path), str(target))) from error
        for file_name, target in targets.items():
            (staging_directory / file_name).replace(target)
    return [target.path for target in targets.values()]


@contextmanager
def lock_output(path: StrPath) -> Iterator[None]:
    """Lock `path` for a read-modify-write, so that a second writer waits. The lock is reentrant."""
    from filelock import FileLock, Timeout

    target = Path(path).resolve()
    lock = FileLock(target.with_name(f".{target.name}.lock"), is_singleton=True)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        log.warning(f"waiting for another process that is writing {path}")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
