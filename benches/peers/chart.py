"""Draws the results of `compare.py` as an SVG: `chart.py RESULTS.json CHART.svg`."""

import json
import math
import sys
from pathlib import Path
from xml.sax.saxutils import escape

from compare import OURS, Results, figure

ROWS = ["Warm command, median, ms", "1 KiB file round trip, ms", "Create to first result, ms"]
LABEL, PANEL, LINE = 140, 270, 22
# The axis is logarithmic, from 0.01 ms to 10 s.
LOWEST, DECADES, DECADE = 0.01, 6, 36


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'


def draw(results: Results) -> str:
    bold = 'font-weight="bold"'
    shapes = [text(LABEL + PANEL * index, 22, row, bold) for index, row in enumerate(ROWS)]
    y = 26
    for place, columns in results.items():
        y += LINE
        shapes.append(text(10, y, place, bold))
        for name, column in columns.items():
            y += LINE
            shapes.append(text(10, y, name))
            for index, value in enumerate(column[row] for row in ROWS):
                if value is not None:
                    x, width = (
                        LABEL + PANEL * index,
                        DECADE * min(DECADES, math.log10(max(1, value / LOWEST))),
                    )
                    colour = "#0b6bcb" if name == OURS else "#a9b1ba"
                    shapes.append(
                        f'<rect x="{x}" y="{y - 13}" width="{width:.0f}" height="16" fill="{colour}"/>'
                    )
                    shapes.append(text(x + width + 5, y, figure(value)))
    note = "Shorter is better. The scale is logarithmic and starts at 0.01 ms."
    shapes.append(text(LABEL, y + 28, note, 'fill="#59636e"'))
    size = f'width="{LABEL + PANEL * len(ROWS)}" height="{y + 40}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(draw(json.loads(Path(sys.argv[1]).read_text())["results"]))
