"""Converting values to ids, and matching ids that name one file in different ways.

"photos/7.jpg" matches "7.jpg" and "7", but not "other/7.jpg" or "7.png". An id that could match two others
matches neither. A name that an exporter has hashed matches its original.
"""

from collections.abc import Iterable

import polars as pl

from comodal.errors import ComodalError
from comodal.progress import log

EXTENSION_PATTERN = r"\.[A-Za-z][A-Za-z0-9]{1,4}$"
_COCO_2014_PREFIX = r"COCO_[a-z]+201[4-7]_"
_MAX_DIRECTORY_DEPTH = 32
# Roboflow turns "a.jpg" into "a_jpg.rf.HASH.jpg", and Label Studio into "1a2b3c4d-a.jpg".
_ROBOFLOW_SUFFIX = r"(?:_((?i)jpe?g|png|bmp|webp|tiff?))?\.rf\.[0-9A-Za-z]{16,}$"
_UPLOAD_PREFIX = r"^([0-9a-f]{8})(?:-|__)"


def to_strings(values: pl.Series, *, trim: bool = True) -> pl.Series:
    """Convert scalar ids or labels to strings, with null for a missing value. The number 7.0 becomes "7".

    With `trim`, surrounding whitespace is removed and an empty string is missing.
    """
    if values.dtype.is_float():
        values = values.fill_nan(None)
        integers = values.cast(pl.Int64, strict=False)
        is_integer = (integers == values).fill_null(False)
        return integers.cast(pl.String).zip_with(is_integer, values.cast(pl.String))
    strings = values.cast(pl.String)
    return strings.str.strip_chars().replace("", None) if trim else strings


def to_series(values: Iterable[object]) -> pl.Series:
    """Convert any sequence, array or tensor to a polars series. Mixed types get their common supertype."""
    if isinstance(values, pl.Series):
        return values
    if hasattr(values, "to_pylist"):
        return pl.Series(values.to_pylist(), strict=False)
    return pl.Series(values.tolist() if hasattr(values, "tolist") else list(values), strict=False)


def to_ids(values: Iterable[object], name: str) -> pl.Series:
    """Convert a sequence to the string column `id`. `name` is its owner, for error messages."""
    if not isinstance(values, Iterable):
        raise ComodalError(f"{name} has the ids {values!r}; give a sequence of them")
    series = to_series(values)
    if series.dtype.is_nested() or series.dtype == pl.Object:
        raise ComodalError(f"{name} has ids of type {series.dtype}; ids are strings or whole numbers")
    ids = to_strings(series, trim=False)
    if ids.has_nulls():
        raise ComodalError(f"{name}, row {ids.is_null().arg_max()} has no id; give every row one")
    return ids.alias("id")


def normalize_ids(ids: pl.Series, known_ids: pl.Series, name: str | None = None) -> pl.Series:
    """Replace each of `ids` by the one in `known_ids` that names the same file or is equal under NFC.

    File names are matched only if that gives more matches than equality does. Otherwise the two already
    share a convention, and the word "amazon.com" must not become "amazon". With a `name`, matching by file
    name is logged.
    """
    is_known = ids.is_in(known_ids.implode())
    if is_known.all():
        return ids
    equal_count = ids.filter(is_known).n_unique()
    left = _build_name_table(ids.filter(~is_known))
    right = _build_name_table(known_ids.filter(~known_ids.is_in(ids.implode())))
    matches = (
        match_file_names(left, right) if min(left.height, right.height) > equal_count else pl.DataFrame()
    )
    if matches.height <= equal_count:
        matches = left.join(right, "name").filter(pl.col("name").is_unique())
    elif name is not None:
        example = " as ".join(map(repr, matches.sort("key").row(0)))
        log.info(f"{name}: matched {matches.height:,} ids by file name, such as {example}")
    return ids.replace(matches["key"], matches["key_right"]) if matches.height else ids


def _build_name_table(ids: pl.Series) -> pl.DataFrame:
    keys = ids.unique()
    return pl.DataFrame({"key": keys, "name": keys.str.normalize("NFC")})


def normalize_path(path: pl.Expr) -> pl.Expr:
    """Normalize slashes and Unicode form, and remove a leading "./" and COCO 2014's file name prefix."""
    relative_path = path.str.replace_all("\\", "/", literal=True).str.strip_prefix("./")
    return relative_path.str.replace(_COCO_2014_PREFIX, "").str.normalize("NFC")


def match_file_names(left: pl.DataFrame, right: pl.DataFrame) -> pl.DataFrame:
    """Match two frames of `key` and `name`, and return the mutually closest pairs as `key` and `key_right`.

    Two names match if one is the other without some leading directories, and their extensions do not
    conflict. The fewer directories are removed, the closer they are.
    """
    left, right = _split_extensions(left), _split_extensions(right)
    matches = _match_path_suffixes(left, right)
    left = left.join(matches, "key", "anti")
    right = right.join(matches, left_on="key", right_on="key_right", how="anti")
    if left.is_empty() or right.is_empty():
        return matches
    return pl.concat([matches, _match_hashed_names(left, right)])


def _match_hashed_names(left: pl.DataFrame, right: pl.DataFrame) -> pl.DataFrame:
    """Match hashed names to names without a hash. Raise ComodalError if one has several candidates."""
    left, right = _remove_hashes(left), _remove_hashes(right)
    if not (left["is_hashed"].any() or right["is_hashed"].any()):
        left = left.clear()
    # Exporters also replace spaces and punctuation.
    slug = pl.col("stem").str.replace_all(r"[\W_]+", "-").str.strip_chars("-")
    pairs = left.with_columns(stem=slug).join(right.with_columns(stem=slug), "stem")
    has_same_extension = (pl.col("extension") == pl.col("extension_right")).fill_null(True)
    pairs = pairs.filter(pl.col("is_hashed") != pl.col("is_hashed_right"), has_same_extension)
    pairs = pairs.unique(["key", "key_right"]).sort("name", "name_right")
    is_ambiguous = pl.col("key").is_duplicated() | pl.col("key_right").is_duplicated()
    for name, other_name in pairs.filter(is_ambiguous).select("name", "name_right").iter_rows():
        raise ComodalError(
            f"{name!r} may be {other_name!r}, but several files have that name without the exporter's hash; "
            "use the exported names in both inputs, or export without augmented copies"
        )
    return pairs.select("key", "key_right")


def _remove_hashes(names: pl.DataFrame) -> pl.DataFrame:
    """Set the original `stem` and `extension`, and `is_hashed`, in the result of `_split_extensions`."""
    stem = pl.col("stem")
    prefix = stem.str.extract(_UPLOAD_PREFIX)
    # Eight digits may be a date, unless other prefixes show that they are hexadecimal.
    is_upload = prefix.str.contains("[a-f]").any() | pl.col("name").str.contains("/upload/", literal=True)
    unprefixed = pl.when(is_upload).then(stem.str.replace(_UPLOAD_PREFIX, "")).otherwise(stem)
    original_stem = unprefixed.str.replace(_ROBOFLOW_SUFFIX, "")
    original_extension = "." + stem.str.extract(_ROBOFLOW_SUFFIX).str.to_lowercase()
    return names.with_columns(stem=pl.col("name").str.extract("[^/]*$", 0)).with_columns(
        stem=original_stem,
        is_hashed=original_stem != stem,
        extension=pl.coalesce(original_extension, "extension"),
    )


def _match_path_suffixes(left: pl.DataFrame, right: pl.DataFrame) -> pl.DataFrame:
    columns = ("key", "key_right", "extension", "extension_right", "depth")
    longer_left = _expand_path_suffixes(left).join(right, "name").select(columns)
    longer_right = left.join(_expand_path_suffixes(right), "name").select(columns)
    depth = pl.col("depth")
    return (
        pl.concat([longer_left, longer_right])
        .filter((pl.col("extension") == pl.col("extension_right")).fill_null(True))
        .filter(depth == depth.min().over("key"))
        .filter(depth == depth.min().over("key_right"))
        .select("key", "key_right")
        .unique()
        .filter(pl.col("key_right").is_unique())
        .filter(pl.col("key").is_unique())
    )


def _split_extensions(names: pl.DataFrame) -> pl.DataFrame:
    """Normalize `name`, and move its extension, in lower case, to the column `extension`."""
    paths = names.select("key", name=normalize_path(pl.col("name")))
    extension = pl.col("name").str.extract(EXTENSION_PATTERN, 0).str.to_lowercase()
    return paths.with_columns(pl.col("name").str.replace(EXTENSION_PATTERN, ""), extension=extension)


def _expand_path_suffixes(names: pl.DataFrame) -> pl.DataFrame:
    """Return one row for each `name` and each `depth`, with that many leading directories removed."""
    levels = [names.with_columns(depth=0)]
    for depth in range(1, _MAX_DIRECTORY_DEPTH + 1):
        nested = levels[-1].filter(pl.col("name").str.contains("/", literal=True))
        if nested.is_empty():
            break
        levels.append(nested.with_columns(pl.col("name").str.replace("^[^/]*/", ""), depth=depth))
    return pl.concat(levels)
