"""Finds the level of each string of a categorical column, with ONNX's string operators.

`LevelIndex` stays the definition: it is asked about the likely spellings of each level, and its
answers become lookup tables. The operators remove extra spaces and ASCII letter case, recognize
missing markers, and read decimal numbers.
"""

import string
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np
from onnx import numpy_helper

from polymlp.estimators.tabular.encoding import CategoricalEncoder
from polymlp.estimators.tabular.levels import get_spelling_key, get_value_key
from polymlp.estimators.tabular.parsing.cells import MISSING_MARKER
from polymlp.io.onnx_builder import OnnxGraphBuilder
from polymlp.trace.graph import SAMPLES

ML_DOMAIN = "ai.onnx.ml"
_MIN_WORD_COUNT = 3  # Enough for every missing marker.
_OTHER_SPACES = "\t\n\r\N{NO-BREAK SPACE}"
_MAX_OTHER_SPACE_COUNT = 3  # Of each in a cell. It bounds the size of the array of parts.
_MAX_EXACT_INTEGER = 10**15
_DECIMAL = r"[+-]?(\d{1,15}(\.\d{0,30})?|\.\d{1,30}) *"
_ASCII_LOWERCASE = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)
_NEW_MISSING_MARKER = "#new!"  # It stands for the markers that are not levels themselves.
_BOOLEAN_WORDS = {"0": "false", "1": "true"}


def add_level_codes(builder: OnnxGraphBuilder, cells: str, encoder: CategoricalEncoder) -> str:
    """Return the int64 codes of the strings `cells`. A new or ambiguous one has the level count."""
    levels = encoder.levels.tolist()

    def find_code(text: str) -> int:
        candidates = encoder.level_index.find_candidates(text)
        return candidates[0] if len(candidates) == 1 else len(levels)

    spellings = {text: find_code(text) for level in levels for text in _iter_spellings(level)}
    # With one word more than any level has, a longer cell cannot match.
    word_count = 1 + max([_MIN_WORD_COUNT, *(len(_split_words(text)) for text in spellings)])

    def normalize_spaces(text: str) -> str:
        words = _split_words(text)
        return " ".join(words + [""] * (word_count - len(words)))

    def fold_case(text: str) -> str:
        return normalize_spaces(text).translate(_ASCII_LOWERCASE)

    spaced = _add_space_normalization(builder, cells, word_count)
    # Unlike the default locale, "C" exists on every system.
    folded = builder.add_node("StringNormalizer", spaced, case_change_action="LOWER", locale="C")

    # From the loosest match to the strictest, each of which overrides those before it.
    is_missing = builder.add_node("RegexFullMatch", folded, pattern=f"({MISSING_MARKER.pattern}) *")
    missing_code = builder.add_constant(find_code(_NEW_MISSING_MARKER), np.int64)
    codes = builder.add_constant(len(levels), np.int64)
    codes = builder.add_node("Where", is_missing, missing_code, codes)
    if numbers := _find_number_codes(levels):
        codes = _add_lookup(builder, _add_number_parsing(builder, folded), numbers, codes)
    for keys, get_key in (folded, fold_case), (spaced, normalize_spaces), (cells, str):
        table, spellings = _resolve_keys(spellings, get_key)
        codes = _add_lookup(builder, keys, table, codes) if table else codes
    return codes


def _iter_spellings(level: str) -> Iterator[str]:
    """Yield `level`, and its common variants that the operators cannot normalize."""
    key = get_spelling_key(level)
    yield from (level, key, _BOOLEAN_WORDS.get(key, key))
    if key.lstrip("+-").isdecimal():
        yield f"{key}.0"
    if not level.isascii():
        for text in level, key, key.upper(), key.title(), key.capitalize(), level.lower():
            yield from (unicodedata.normalize("NFC", text), unicodedata.normalize("NFD", text))


def _split_words(text: str) -> list[str]:
    """The counterpart of `_add_words`."""
    parts = [text]
    for delimiter in _OTHER_SPACES:
        parts = [p for part in parts for p in part.split(delimiter, _MAX_OTHER_SPACE_COUNT)]
    return [word for part in parts for word in part.split(" ") if word]


def _resolve_keys[Key: Hashable](
    codes: dict[str, int], get_key: Callable[[str], Key]
) -> tuple[dict[Key, int], dict[str, int]]:
    """Return the code of each key whose texts agree on one, and the remaining part of `codes`."""
    codes_by_key = defaultdict(set)
    for text, code in codes.items():
        codes_by_key[get_key(text)].add(code)
    table = {key: min(key_codes) for key, key_codes in codes_by_key.items() if len(key_codes) == 1}
    return table, {text: code for text, code in codes.items() if get_key(text) not in table}


def _find_number_codes(levels: list[str]) -> dict[Any, int]:
    """Return the code of each number that is the "value" key of only one level."""
    values = {level: get_value_key(get_spelling_key(level)) for level in levels}
    table, _ = _resolve_keys({level: code for code, level in enumerate(levels)}, values.__getitem__)
    return {
        float(value): code
        for value, code in table.items()
        if not isinstance(value, str) and abs(value) < _MAX_EXACT_INTEGER
    }


def _add_words(builder: OnnxGraphBuilder, cells: str, word_count: int) -> str:
    """Return the first `word_count` words of each cell, padded with empty strings."""
    # ONNX has no replacement of substrings, so each split adds an axis with some empty parts.
    parts = cells
    for delimiter in _OTHER_SPACES:
        attributes = {"delimiter": delimiter, "maxsplit": _MAX_OTHER_SPACE_COUNT}
        parts, _ = builder.add_multi_output_node("StringSplit", [parts], 2, **attributes)
    parts, _ = builder.add_multi_output_node("StringSplit", [parts], 2, maxsplit=word_count)
    empty, last_axis = builder.add_constant("", object), builder.add_constant([-1], np.int64)
    padding = builder.add_node("Expand", empty, builder.add_node("Shape", cells))
    padding = builder.add_reshape(padding, (SAMPLES, 1))
    parts = builder.add_node("Concat", builder.add_node("Flatten", parts), padding, axis=1)

    # Word k is the last part with at most k words before it. If there is none, the padding is.
    is_word = builder.add_node("Not", builder.add_node("Equal", parts, empty))
    is_word, one = builder.add_cast(is_word, np.int64), builder.add_constant(1, np.int64)
    earlier_word_counts = builder.add_node("CumSum", is_word, one, exclusive=1)
    word_numbers = builder.add_constant(np.arange(word_count)[:, None, None], np.int64)
    is_reached = builder.add_node("LessOrEqual", earlier_word_counts, word_numbers)
    is_reached = builder.add_cast(is_reached, np.int64)
    indices = builder.add_node("ReduceSum", is_reached, last_axis, keepdims=0)
    indices = builder.add_node("Transpose", builder.add_node("Sub", indices, one))
    return builder.add_node("GatherElements", parts, indices, axis=1)


def _add_space_normalization(builder: OnnxGraphBuilder, cells: str, word_count: int) -> str:
    """Return the result of `_add_words`, joined by single spaces."""
    words = _add_words(builder, cells, word_count)
    first, *others = (
        builder.add_node("Gather", words, builder.add_constant(index, np.int64), axis=1)
        for index in range(word_count)
    )
    space, joined = builder.add_constant(" ", object), first
    for word in others:
        with_space = builder.add_node("StringConcat", joined, space)
        joined = builder.add_node("StringConcat", with_space, word)
    return joined


def _add_number_parsing(builder: OnnxGraphBuilder, cells: str) -> str:
    """Return the "value" key of each decimal number, and infinity for any other string."""
    is_decimal = builder.add_node("RegexFullMatch", cells, pattern=_DECIMAL)
    decimals = builder.add_node("Where", is_decimal, cells, builder.add_constant("INF", object))
    values = builder.add_cast(decimals, np.float64)
    is_integer = builder.add_node("Equal", builder.add_node("Floor", values), values)
    rounded = builder.add_cast(builder.add_cast(values, np.float32), np.float64)
    return builder.add_node("Where", is_integer, values, rounded)


def _add_lookup(builder: OnnxGraphBuilder, keys: str, table: dict[Any, int], codes: str) -> str:
    """Return the code in `table` for each of `keys`, or else the entry of `codes`."""
    key_dtype = object if isinstance(next(iter(table)), str) else float
    found = builder.add_node(
        "LabelEncoder",
        keys,
        domain=ML_DOMAIN,
        keys_tensor=numpy_helper.from_array(np.array(list(table), key_dtype)),
        values_tensor=numpy_helper.from_array(np.array(list(table.values()), np.int64)),
        default_tensor=numpy_helper.from_array(np.array([-1], np.int64)),
    )
    is_absent = builder.add_node("Less", found, builder.add_constant(0, np.int64))
    return builder.add_node("Where", is_absent, codes, found)
