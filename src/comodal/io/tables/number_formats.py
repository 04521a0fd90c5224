"""Numbers as people write them: decimal commas, digit grouping, currency, percent and accounting signs."""

import polars as pl

_CURRENCY = r"(?:(?:US|[RAC])?\p{Sc}|\b(?:USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD)\b)"
_DIGITS = r"[.,]?[0-9][0-9.,'’\s]*(?:[eE][+-]?[0-9]+)?"
_AMOUNT = rf"[+\-−]?(?:{_CURRENCY}\s*[\-−]?)?{_DIGITS}\s*(?:%|{_CURRENCY})?"
# What looks like a number, whether or not its reading is certain.
NUMBER_PATTERN = (
    rf"^(?:{_AMOUNT}-?|(?:{_CURRENCY}\s*)?\({_AMOUNT}\)\s*(?:%|{_CURRENCY})?|[+\-−]?(?i:nan|inf|infinity))$"
)

_FIRST_DIGIT_GROUP = r"^[+-]?[1-9][0-9]{0,2}"


def parse_formatted_numbers(cells: pl.Series, row_count: int, delimiter: str | None) -> pl.Series:
    """Parse text to Float64, with null where a cell is not a number or has two readings.

    Args:
        cells: columns of `row_count` cells each, concatenated. They share one decimal separator.
        row_count: the length of a column.
        delimiter: the file's delimiter. A semicolon indicates decimal commas.
    """
    numbers = _parse_digits(cells, delimiter)
    if numbers.null_count() == cells.null_count():
        return numbers
    digits = cells.str.replace_all(rf"{_CURRENCY}|[()%]|-$", "").str.strip_chars()
    # These currencies are written with a decimal point, so "$1,234" has one reading.
    has_decimal_point = delimiter != ";" and cells.str.contains(r"^[(\-]?[$£¥]").any()
    frame = pl.DataFrame({"text": cells, "value": _parse_digits(digits, delimiter, has_decimal_point)})
    text, value = pl.col("text"), pl.col("value")
    column_index = pl.int_range(pl.len()) // row_count
    is_negative = text.str.contains(r"\(|-$")
    is_percent = text.str.contains("%", literal=True)
    currency = text.str.extract(f"({_CURRENCY})")
    has_two_signs = is_negative & text.str.contains(r"^[^0-9]*[+\-−]")
    has_other_currency = (currency != currency.drop_nulls().first().over(column_index)).fill_null(False)
    # Among percentages, 0.5 is a fraction, but 50 could be either.
    has_other_scale = (
        is_percent.any().over(column_index) & ~is_percent & (value.abs() > 1) & value.is_not_nan()
    )
    is_certain = text.str.contains(NUMBER_PATTERN) & ~(has_two_signs | has_other_currency | has_other_scale)
    signed = pl.when(is_negative).then(-value).otherwise(value)
    scaled = pl.when(is_percent).then(signed / 100).otherwise(signed)
    return frame.select(pl.when(is_certain).then(scaled)).to_series()


def _parse_digits(cells: pl.Series, delimiter: str | None, has_decimal_point: bool = False) -> pl.Series:
    """Parse numbers that have no symbols, but perhaps digit grouping or a decimal comma."""
    if delimiter == ";" and not cells.str.contains(r"[.−'’\s]").any():
        return cells.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
    cells = cells.str.replace("−", "-", literal=True)
    if _has_decimal_separator(cells, ".", group_separator=","):
        cells = _remove_digit_grouping(cells, group_separator=",")
    elif delimiter == ";" or _has_decimal_separator(cells, ",", group_separator="."):
        cells = _remove_digit_grouping(cells, group_separator=".").str.replace(",", ".", literal=True)
    else:
        cells = _remove_digit_grouping(cells, group_separator="," if has_decimal_point else "")
    return cells.cast(pl.Float64, strict=False)


def _has_decimal_separator(cells: pl.Series, separator: str, *, group_separator: str) -> bool:
    """Return whether some cell shows that `separator` marks decimals, or `group_separator` thousands."""
    has_fraction = cells.str.contains(rf"[{separator}][0-9]+(?:[eE][+-]?[0-9]+)?$")
    may_be_thousands = cells.str.contains(rf"{_FIRST_DIGIT_GROUP}(?:[{separator}][0-9]{{3}})+$")
    if (has_fraction & ~may_be_thousands).any():
        return True
    return cells.str.contains(rf"{_FIRST_DIGIT_GROUP}(?:[{group_separator}][0-9]{{3}}){{2,}}$").any()


def _remove_digit_grouping(cells: pl.Series, *, group_separator: str) -> pl.Series:
    """Remove `group_separator`, spaces and apostrophes from the cells where they separate thousands."""
    separator = rf"[{group_separator}'’\s]"
    pattern = rf"{_FIRST_DIGIT_GROUP}(?:{separator}[0-9]{{3}})+(?:[.,&&[^{group_separator}\s]][0-9]+)?$"
    is_grouped = cells.str.contains(pattern).fill_null(False)
    return cells.str.replace_all(separator, "").zip_with(is_grouped, cells) if is_grouped.any() else cells
