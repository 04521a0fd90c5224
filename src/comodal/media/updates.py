"""An earlier output of `encode`, and the checks that an update must pass before it replaces that file."""

from dataclasses import dataclass

import polars as pl

from comodal.data.view import View
from comodal.data.view_writer import check_view_path
from comodal.errors import ComodalError
from comodal.io.views.reader import read_view
from comodal.media.manifest import Manifest, read_manifest
from comodal.outputs import OutputFile
from comodal.progress import log
from comodal.storage import JsonObject


@dataclass(frozen=True)
class PreviousOutput:
    """The file that an update replaces, with its vectors, its encoder's identity and its manifest."""

    output: OutputFile
    view: View
    encoder: JsonObject
    manifest: Manifest

    def check_options(
        self, modality: str | None, role: str | None, prompts: dict[str, str], layers: bool | None
    ) -> None:
        """Raise ComodalError if an option that is set differs from the recorded one."""
        hint = "omit that option, or pass --force instead of --update"
        if layers not in (None, "layers" in self.encoder):
            raise ComodalError(
                f"{self.output} was encoded {'without' if layers else 'with'} --layers; {hint}"
            )
        options = {
            "modality": (modality, self.encoder["modality"]),
            "role": (role, self.encoder.get("role", "document")),
        }
        for name, prompt in prompts.items():
            options[f"{name}-prompt"] = (prompt, self.encoder.get("prompts", {}).get(name, ""))
        for name, (requested, recorded) in options.items():
            if requested not in (None, recorded):
                raise ComodalError(
                    f"{self.output} was encoded with --{name} {recorded!r}, not {requested!r}; {hint}"
                )

    def check_dropped_rows(self, ids: pl.Series | None, manifest: Manifest, name: str) -> None:
        """Raise ComodalError if the rows `ids` of the input `name` lack most items, unless it is forced.

        Under another path, or without ids, an item whose content has gone counts as dropped too.
        """
        if self.output.force:
            return
        is_kept = pl.repeat(True, len(self.view), eager=True)
        if self.view.ids is not None:
            is_kept = self.view.ids.is_in([] if ids is None else ids.implode())
        is_same_source = ids is not None and manifest.source["path"] == self.manifest.source.get("path")
        if self.manifest.row_hashes and not is_same_source:
            is_kept &= pl.Series(self.manifest.row_hashes).is_in(manifest.row_hashes)
        if 2 * (dropped_count := int((~is_kept).sum())) > len(self.view):
            raise ComodalError(
                f"{name} lacks {dropped_count:,} of the {len(self.view):,} items in {self.output}; "
                "check the path, or add --force to drop them"
            )

    def is_current(self, ids: pl.Series | None, manifest: Manifest) -> bool:
        """Return whether the file already has the rows `ids` and `manifest`."""
        if ids is None or self.view.ids is None:
            return ids is self.view.ids and manifest == self.manifest
        return manifest == self.manifest and ids.equals(self.view.ids)


def read_previous_output(output: OutputFile) -> PreviousOutput | None:
    """Return the file to update, or None if there is none yet."""
    if check_view_path(output) in (".npy", ".csv"):
        raise ComodalError(f"--update needs hashes, which {output} cannot hold; write .parquet or .npz")
    if not output.path.is_file() or not output.path.stat().st_size:
        return None
    view = read_view(output.path)
    if view.role is not None or not view.encoder or "modality" not in view.encoder:
        raise ComodalError(f"{output} is not an output of `encode`; choose another name")
    manifest = read_manifest(output.path)
    if len(manifest.row_hashes) != len(view):
        log.info(f"{output} does not record its items' content, so all of them are encoded again")
        manifest = Manifest()
    return PreviousOutput(output, view, view.encoder, manifest)
