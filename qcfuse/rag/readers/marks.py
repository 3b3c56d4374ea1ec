"""Plain text for what a page shows by its looks: raised and struck text, formulas, ticks and numbering."""

import re
from collections.abc import Sequence

_NO_EXPONENT = re.compile(r"st|nd|rd|th|er|re|e|ème|TM|SM|\[.*\]|[^\w+\u2212-]*|[ºª]")
_ROMAN = {"m": 1000, "cm": 900, "d": 500, "cd": 400, "c": 100, "xc": 90, "l": 50, "xl": 40, "x": 10}
_ROMAN |= {"ix": 9, "v": 5, "iv": 4, "i": 1}
_SYMBOL = "≅ΑΒΧΔΕΦΓΗΙϑΚΛΜΝΟΠΘΡΣΤΥςΩΞΨΖ[∴]⊥_‾αβχδεφγηιϕκλμνοπθρστυϖωξψζ"
_UPPER_SYMBOL = "ϒ′≤⁄∞ƒ♣♦♥♠↔←↑→↓°±″≥×∝∂•÷≠≡≈…⏐⎯↵ℵℑℜ℘⊗⊕∅∩∪⊃⊇⊄⊂⊆∈∉∠∇®©™∏√⋅¬∧∨⇔⇐⇑⇒⇓◊〈®©™∑"  # noqa: RUF001
_FONTS = {
    "symbol": dict(
        [*enumerate(" !∀#∃%&∍()*+,-./0123456789:;<=>?" + _SYMBOL, 32), *enumerate(_UPPER_SYMBOL, 161)]
    ),
    "wingdings": dict(
        zip(b"JKLlnoqx\xa7\xa8\xdf\xe0\xe8\xfb\xfc\xfd\xfe", "☺😐☹●■☐☐☒▪☐←→→✗✓☒☑", strict=True)
    ),
    "wingdings 2": dict(zip(b"OPQRST\xa3", "✗✓☒☑☒☒☐", strict=True)),
}


def raised(text: str) -> str:
    """10^3, but 1st and Acme®."""
    return text if _NO_EXPONENT.fullmatch(text.strip()) else _around(text, "^{}", grouped(text.strip()))


def lowered(text: str, before: str) -> str:
    """V_max and 101_2, but H2O, which is what people search for."""
    plain = not text.strip() or (text.strip().isdigit() and not before[-1:].isdigit())
    return text if plain else _around(text, "_{}", grouped(text.strip()))


def struck(text: str) -> str:
    return _around(text, "~~{}~~", text.strip()) if text.strip() else text


def in_font(text: str, font: str | None) -> str:
    """Symbol draws "m" as "μ", and Wingdings draws letters as signs."""
    if not (table := _FONTS.get((font or "").lower())):
        return text
    return "".join(table.get(ord(own) % 0xF000, own) for own in text)  # Word may add that to a code.


def box(ticked: bool) -> str:
    return "☒" if ticked else "☐"


def grouped(text: str) -> str:
    return (
        text
        if re.fullmatch(r"[+\u2212-]?(\d+(\.\d+)?|[^\W\d_]+)|[+\u2212-]|\([^()]*\)|", text)
        else f"({text})"
    )


def filled(form: str, parts: Sequence[str]) -> str:
    """A piece of a formula, such as "{0}/{1}" of "a+b" and "2", which is (a+b)/2."""
    return form.format(*(grouped(part.strip()) for part in [*parts, "", "", ""]))


def numeral(number: int, style: str) -> str:
    """A list item's number in one of HTML's styles: 1, a, A, i or I."""
    if style.lower() not in ("a", "i") or not 0 < number < 4000:
        return str(number)
    text = ""
    if style.lower() == "a":
        text = chr(ord("a") + (number - 1) % 26) * ((number + 25) // 26)
    else:
        for letters, value in _ROMAN.items():
            times, number = divmod(number, value)
            text += letters * times
    return text.upper() if style.isupper() else text


def _around(text: str, form: str, core: str) -> str:
    """Spaces at the ends stay outside the mark."""
    return text.replace(text.strip(), form.format(core), 1)
