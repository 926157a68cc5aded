"""Units of measure, which an answer may leave out but must not get wrong."""

import regex

_NAMES = {
    "mm": "millimeter millimetre",
    "cm": "centimeter centimetre",
    "m": "meter metre",
    "km": "kilometer kilometre",
    "in": "inch inches",
    "ft": "foot feet",
    "yd": "yard",
    "mi": "mile",
    "mg": "milligram",
    "g": "gram",
    "kg": "kilogram",
    "oz": "ounce",
    "lb": "pound lbs",
    "mL": "milliliter millilitre ml",
    "L": "liter litre l",
    "s": "second sec",
    "min": "minute",
    "h": "hour hr",
    "C": "celsius",
    "F": "fahrenheit",
    "K": "kelvin",
    "am": "a.m AM",
    "pm": "p.m PM",
    **{name: name for name in ("day", "week", "month", "year", "cent", "dollar")},
}
_SYMBOLS = {name: symbol for symbol, names in _NAMES.items() for name in names.split()}
_SYMBOLS |= {f"{name}s": symbol for name, symbol in _SYMBOLS.items() if len(name) > 2 or name == "hr"}

_SI = r"(?:[kMGTcmnμµ]|\\mu\ ?)?(?:[mgsNJWVAΩ]|Hz|Pa|eV|mol|cal|Wh|\\Omega)|[kKMGT]B|rad|atm|mph"
_NAME = rf"(?:{'|'.join(map(regex.escape, sorted({*_SYMBOLS, *_NAMES}, reverse=True)))}|{_SI})(?!\p{{L}}|(?<=in)\ \w)"
_POWER = r"(?:\ ?\^(?:\{-?\d\}|-?\d))"
_TIMES = r"(?:\ *(?:[/·]|\\cdot|per\b)\ *|\ *(?=\w+\^\{?-))"
UNIT = rf"(?:(?:sq\.?|square|cubic)\ )?{_NAME}{_POWER}?(?:{_TIMES}{_NAME}{_POWER}?){{0,3}}"
"""A known unit, such as `cm^2` or "miles per hour"."""

_OPENING_UNIT = regex.compile(rf"\s*(sq\.? |square |cubic )?({_NAME})({_POWER})?(?: *(?:/|per\b) *({_NAME}))?")
_WRITTEN_UNIT = regex.compile(
    rf"""
    (?<=[\w}})]\ ?)
    (?: (?:(?:\\[,;\ ]|[~\s/])*+\\(?:text|mathrm|mbox)\{{(?![ei]\}})(?:[\p{{Latin}}\ ./~]|\\,|{_POWER})++\}}{_POWER}?)++
      | (?:\\[,;\ ]|[~\s])++(?=[ckm]m|kg|ft|\p{{L}}{{3}}){UNIT} )  # Shorter ones may be variables.
    (?=\s*(?:[,;)]|[.$\s]*$))
    """,
    regex.VERBOSE,
)


def without_units(latex: str) -> tuple[str, str]:
    """Returns an expression without the units after its parts, and the last of those units."""
    units = _WRITTEN_UNIT.findall(latex)
    return (_WRITTEN_UNIT.sub("", latex), units[-1]) if units else (latex, "")


def units_agree(first: str, second: str) -> bool:
    """Returns False if both texts open with a known unit, and those differ. "5 miles" agrees with "5 miles an hour"."""
    if not (first and second):
        return True
    return all(a == b for a, b in zip(_parse(first), _parse(second), strict=False))


def _parse(text: str) -> tuple[str, ...]:
    """Returns the symbol and the power of the unit that opens a text, and then the symbol of any divisor."""
    found = _OPENING_UNIT.match(text.replace("mph", "mi/h"))
    if found is None:
        return ()
    adjective, name, power, divisor = found.groups()
    power = power.strip(" ^{}") if power else "1" if not adjective else "3" if "cubic" in adjective else "2"
    return (_SYMBOLS.get(name, name), power, *([_SYMBOLS.get(divisor, divisor)] if divisor else []))
