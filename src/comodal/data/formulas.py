"""Escaping text that a spreadsheet would evaluate as a formula, in every CSV file that comodal writes."""

import polars as pl

# A spreadsheet evaluates a cell that starts with one of these characters, unless an apostrophe precedes it.
# Text that already has apostrophes there gets one more, so that reading can always remove one.
_FORMULA_PREFIX = r"['\s]*[=+\-@＝＋－＠]"
_NEGATIVE_NUMBER = r"^-[0-9]+(\.[0-9]+)?$"


def escape_formulas(text: pl.Expr) -> pl.Expr:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    is_formula = text.str.contains(f"^{_FORMULA_PREFIX}") & ~text.str.contains(_NEGATIVE_NUMBER)
    return pl.when(is_formula).then("'" + text).otherwise(text)


def unescape_formulas(text: pl.Expr) -> pl.Expr:
    """Invert `escape_formulas`."""
    return text.str.replace(f"^'({_FORMULA_PREFIX})", "${1}")
