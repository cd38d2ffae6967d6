"""What the plots and their legends share. Red is kept for the tolerance and for errors."""

from typing import NamedTuple


class Pen(NamedTuple):
    """A kernel is told by its shape as well as by its colour."""

    colour: str
    marker: str  # matplotlib's name for the glyph
    glyph: str


KERNEL_PENS = (
    Pen("#1f83c4", "o", "●"),
    Pen("#e69f00", "s", "■"),
    Pen("#009e73", "^", "▲"),
    Pen("#9a6bb0", "D", "◆"),
    Pen("#56b4e9", "v", "▼"),
    Pen("#9c7a3c", "P", "✚"),
    Pen("#cc79a7", "X", "✖"),
    Pen("#808080", "*", "★"),
    Pen("#a6b727", "<", "◄"),
    Pen("#17becf", ">", "►"),
)
SHARE_COLOURS = "#ffffff", "#e3edf5", "#a9c6de", "#f6b26b", "#e0532f", "#9c1212", "#1a1a1a"
MASK_COLOURS = "#ffffff", "#a9c6de", "#f6b26b", "#c62828"
