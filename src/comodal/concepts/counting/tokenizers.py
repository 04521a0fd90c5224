"""Split texts into tokens, and normalize labels and words."""

import re
import unicodedata
from collections.abc import Callable
from functools import partial

import polars as pl

from comodal.data.words import normalize_query_word, normalize_texts
from comodal.errors import UnknownNameError, import_optional

# The Unicode blocks of scripts that are written without spaces between words.
_UNSPACED_SCRIPTS = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"  # Thai, Lao, Myanmar, Khmer
    "\u1950-\u19df\u1a20-\u1aaf\u1b00-\u1b7f\ua980-\ua9df\ua000-\ua48f"  # Tai, Balinese, Javanese, Yi
    "\u3040-\u312f\u31f0-\u31ff\uff66-\uff9f"  # kana, Bopomofo
    "\u3005-\u3007\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"  # Han
)
_CHARACTER_PATTERN = rf"[\p{{L}}\p{{N}}&&[{_UNSPACED_SCRIPTS}]]\p{{M}}*"
_WORD_PATTERN = rf"[\p{{L}}\p{{N}}--[{_UNSPACED_SCRIPTS}]][\p{{L}}\p{{M}}\p{{N}}--[{_UNSPACED_SCRIPTS}]]*"
# Persian and Indic spelling puts zero-width joiners inside words.
_LEGACY_PATTERN = f"{_CHARACTER_PATTERN}|{_WORD_PATTERN}(?:[-'\u200c\u200d]{_WORD_PATTERN})*"
# "u.s." and "u.s.a". A Unicode word boundary would disable the regex engine's DFA.
_INITIALISM_PATTERN = r"(?:\p{Ll}\.){2,}(?:[a-z](?-u:\b))?"
# Initialisms, "c#", and the legacy tokens with an optional "++" after a word.
_TOKEN_PATTERN = rf"{_INITIALISM_PATTERN}|[a-z]#|{_LEGACY_PATTERN}(?:\+\+)?"
_NON_LEGACY_CHARACTERS = re.compile("[.#+]")
_INNER_SPACE = re.compile(f"(?<=[{_UNSPACED_SCRIPTS}]) | (?=[{_UNSPACED_SCRIPTS}])")


def normalize_unicode(texts: pl.Series) -> pl.Series:
    """Compose accented letters (NFC). macOS, for example, writes them decomposed."""
    return texts.str.normalize("NFC")


def normalize_label(label: str) -> str:
    """Normalize a label in a query as counting normalizes it."""
    return unicodedata.normalize("NFC", label)


def _extract_tokens(pattern: str, texts: pl.Series) -> pl.Series:
    return normalize_texts(texts).str.extract_all(pattern)


def _tokenize_nltk(texts: pl.Series) -> pl.Series:
    """Apply NLTK's `word_tokenize`, with an untrained sentence splitter so that nothing is downloaded."""
    nltk = import_optional("nltk.tokenize", "nltk")
    sentence_splitter, word_splitter = nltk.PunktSentenceTokenizer(), nltk.NLTKWordTokenizer()
    tokens = [
        [word for sentence in sentence_splitter.tokenize(text) for word in word_splitter.tokenize(sentence)]
        for text in normalize_texts(texts)
    ]
    return pl.Series(texts.name, tokens, pl.List(pl.String))


TOKENIZERS: dict[str, Callable[[pl.Series], pl.Series]] = {
    "default": partial(_extract_tokens, _TOKEN_PATTERN),
    "nltk": _tokenize_nltk,
    "legacy": partial(_extract_tokens, _LEGACY_PATTERN),  # the default of format 1
}


def are_legacy_tokens(tokens: list[str]) -> bool:
    """Return whether the legacy tokenizer would have split alike the texts that gave these default tokens."""
    return not _NON_LEGACY_CHARACTERS.search("".join(tokens))


def check_tokenizer(tokenizer: str) -> None:
    if tokenizer not in TOKENIZERS:
        raise UnknownNameError("tokenizer", tokenizer, TOKENIZERS)


def check_tokenizer_installed(tokenizer: str) -> None:
    """Raise ComodalError if the extra for `tokenizer` is missing. Only counting requires it."""
    if tokenizer == "nltk":
        import_optional("nltk", "nltk")


def tokenize(texts: pl.Series, tokenizer: str = "default") -> pl.Series:
    """Return each text's tokens, as a series of lists.

    A default token is an NFC, lower-cased sequence of letters, marks and digits, keeping an inner hyphen or
    apostrophe. In a script written without spaces it is one character with its marks. "c++", "c#" and "u.s."
    are tokens too, except with the legacy tokenizer.
    """
    check_tokenizer(tokenizer)
    return TOKENIZERS[tokenizer](texts.cast(pl.String).fill_null(""))


def normalize_word(word: str, tokenizer: str = "default") -> str:
    """Normalize a word in a query as counting normalizes it."""
    check_tokenizer(tokenizer)
    return normalize_query_word(word)


def join_tokens(tokens: list[str]) -> str:
    """Join tokens into a phrase, with no space beside a character of an unspaced script."""
    phrase = " ".join(tokens)
    return phrase if phrase.isascii() else _INNER_SPACE.sub("", phrase)
