"""The numbers of Word's lists and headings, which its files do not hold: Word counts as it shows them."""

import re
from typing import Any

from qcfuse.corpus.readers.marks import numeral
from qcfuse.corpus.readers.office import value

_STYLES = {"lowerLetter": "a", "upperLetter": "A", "lowerRoman": "i", "upperRoman": "I"}


class Numbering:
    def __init__(self, numbering: Any, styles: Any) -> None:
        self._styles = {value(style, ".", "styleId"): style for style in styles.iterfind("{*}style")}
        self._lists = {value(one, ".", "numId"): one for one in numbering.iterfind("{*}num")}
        self._designs = {
            value(one, ".", "abstractNumId"): one for one in numbering.iterfind("{*}abstractNum")
        }
        self._counts: dict[Any, dict[int, int]] = {}
        self._begun: set[tuple[Any, int]] = set()

    def next_label(self, paragraph: Any) -> str:
        """Such as "2.1" or "(b)", or nothing. Call it once for each paragraph, in order."""
        own = self._lists.get(self._inherited(paragraph, "numId"))
        design = self._designs.get(value(own, "abstractNumId"))
        if link := value(design, "numStyleLink"):
            linked = self._lists.get(value(self._styles.get(link), "pPr/numPr/numId"))
            design = self._designs.get(value(linked, "abstractNumId"))
        if own is None or design is None:
            return ""
        levels = {
            int(value(one, ".", "ilvl") or 0): one for one in [*design.iter("{*}lvl"), *own.iter("{*}lvl")]
        }
        depth = int(self._inherited(paragraph, "ilvl") or 0)
        starts = {at: int(value(level, "start") or 1) for at, level in levels.items()}

        counts = self._counts.setdefault(design, {})  # Lists of one design count on, unless one restarts.
        counts[depth] = counts[depth] + 1 if depth in counts else starts.get(depth, 1)
        if (own, depth) not in self._begun:
            self._begun.add((own, depth))
            for change in own.iterfind("{*}lvlOverride"):
                if value(change, ".", "ilvl") == str(depth):
                    counts[depth] = int(value(change, "startOverride") or counts[depth])
        for deeper in [at for at in counts if at > depth and value(levels.get(at), "lvlRestart") != "0"]:
            del counts[deeper]
        if depth not in levels or value(levels[depth], "numFmt") == "bullet":
            return ""

        def number(place: re.Match[str]) -> str:
            at, legal = int(place[1]) - 1, levels[depth].find("{*}isLgl") is not None
            count, style = counts.setdefault(at, starts.get(at, 1)), value(levels.get(at), "numFmt")
            return (
                f"{count:02}"
                if style == "decimalZero"
                else numeral(count, "1" if legal else _STYLES.get(style, "1"))
            )

        return re.sub(r"%([1-9])", number, value(levels[depth], "lvlText") or "")

    def _inherited(self, paragraph: Any, name: str) -> str | None:
        holder, style = paragraph, value(paragraph, "pPr/pStyle")
        for _ in range(20):  # Styles can be based on each other in a circle.
            if holder is None or (found := value(holder, f"pPr/numPr/{name}")) is not None:
                return None if holder is None else found
            holder = self._styles.get(style)
            style = value(holder, "basedOn")
        return None
