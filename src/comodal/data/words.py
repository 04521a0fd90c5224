"""The normal form of words, in which graphs count them and queries name them."""

import polars as pl

# Typographic variants that must not distinguish two words.
_CHARACTER_REPLACEMENTS = {
    "\u2019": "'",
    "\u2010": "-",
    "\u2011": "-",
    "\u00ad": "",  # a soft hyphen
    "\ufe0f": "",  # the emoji variation selector
    "i\u0307": "i",  # Unicode's lower case of the Turkish dotted capital I
}


def normalize_texts(texts: pl.Series) -> pl.Series:
    """Return `texts` in lower case and NFC, without typographic variants."""
    return texts.str.to_lowercase().str.replace_many(_CHARACTER_REPLACEMENTS).str.normalize("NFC")


def normalize_query_word(word: str) -> str:
    valid_unicode = word.strip().encode(errors="replace").decode()
    return normalize_texts(pl.Series([valid_unicode])).item()
