"""The palette and size of every figure. Importing them does not load Matplotlib."""

BLUE = "#1f6fb2"
ORANGE = "#d9730d"
RED = "#c4271d"
BLACK = "#222222"
GRAY = "#8a8f98"
STATUS_COLORS = {"pass": BLUE, "fail": RED, "inconclusive": GRAY}

FIGURE_WIDTH = 8.5
"""In inches."""
