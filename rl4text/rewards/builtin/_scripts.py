"""What differs between writing systems: the forms of digits and punctuation, and where a word ends."""

import unicodedata

import regex

FOREIGN = r"[^\P{L}\p{Latin}\p{Greek}\p{Common}]"
"""A letter that formulas do not use, and that is therefore prose."""
UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]"
"""A character of a script that puts no spaces between words."""

_UNSPACED_CHARACTER = regex.compile(rf"[\p{{Ps}}\p{{Pi}}]?(?!\p{{P}}){UNSPACED}\p{{M}}*\p{{P}}*")
_VARIANT_FORMS = regex.compile(r"[\uff00-\uffef\ufb50-\ufdff\ufe70-\ufefc\p{Zs}]+")
_DIGIT = regex.compile(r"[^\D0-9]")
_INVISIBLE = regex.compile(r"[\u200b\ufeff\p{Bidi_Control}]")
_PUNCTUATION = str.maketrans(
    {
        "\N{IDEOGRAPHIC FULL STOP}": ". ",
        "\N{IDEOGRAPHIC COMMA}": ", ",
        "\N{DEVANAGARI DANDA}": ".",
        "\N{ARABIC COMMA}": ",",
        "\N{ARABIC SEMICOLON}": ";",
        "\N{ARABIC QUESTION MARK}": "?",
        "\N{ARABIC DECIMAL SEPARATOR}": ".",
        "\N{ARABIC THOUSANDS SEPARATOR}": ",",
        "\N{ARABIC PERCENT SIGN}": "%",
        "\N{MINUS SIGN}": "-",
        "\N{RIGHT SINGLE QUOTATION MARK}": "'",
    }
)


def normalized(text: str) -> str:
    """The text with ASCII digits and punctuation, and no full-width forms. Unlike NFKC, it keeps ² apart from 2."""
    if text.isascii():
        return text
    text = _VARIANT_FORMS.sub(lambda forms: unicodedata.normalize("NFKC", forms[0]), _INVISIBLE.sub("", text))
    text = _DIGIT.sub(lambda digit: str(unicodedata.decimal(digit[0], digit[0])), text)
    return unicodedata.normalize("NFC", text.translate(_PUNCTUATION))


def spaced(text: str) -> str:
    """The text with spaces around each character of an unspaced script, so that it counts as a word."""
    return text if text.isascii() else _UNSPACED_CHARACTER.sub(r" \g<0> ", text)


def is_mostly(script: str, text: str) -> bool:
    """Whether most of the text's letters match the pattern `script`."""
    letters = "" if text.isascii() else regex.sub(r"\P{L}+", "", text)
    return 2 * len(regex.findall(script, letters)) > len(letters)
