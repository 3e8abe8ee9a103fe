"""The Matplotlib style of all figures. The palette is Okabe and Ito's colour-blind-safe one."""

import numpy as np
lazy import seaborn as sns
lazy from matplotlib.axes import Axes

BLUE, ORANGE, GREEN, RED = "#0072B2", "#E69F00", "#009E73", "#D55E00"
SKY, PURPLE, YELLOW, GREY = "#56B4E9", "#CC79A7", "#F0E442", "#8C8C8C"
PALETTE = [BLUE, ORANGE, GREEN, RED, SKY, PURPLE, YELLOW, GREY]
#: The legend label of a value taken from a publication.
PUBLISHED = "published, on other images"


def use_style() -> None:
    """Set Matplotlib's global style and colour cycle to those of leafkit's figures."""
    rc_params = {"figure.constrained_layout.use": True, "legend.frameon": False}
    rc_params |= {"axes.spines.top": False, "axes.spines.right": False}
    sns.set_theme("paper", "ticks", PALETTE, font_scale=1.1, rc=rc_params)


def escape_mathtext(text: object) -> str:
    """Escape dollar signs, so that Matplotlib does not parse `text` as mathtext.

    Parameters
    ----------
    text : object
        Text from the user, such as a taxon name. It is converted with `str`.

    Returns
    -------
    str
    """
    return str(text).replace("$", r"\$")


def show_image(ax: Axes, grey: np.ndarray, title: str = "") -> Axes:
    """Draw an image without ticks or spines.

    Parameters
    ----------
    ax : Axes
    grey : ndarray of uint8, shape (height, width) or (height, width, 3)
    title : str
        Plain text.

    Returns
    -------
    Axes
    """
    ax.imshow(grey, cmap="gray", vmin=0, vmax=255)
    ax.set_title(escape_mathtext(title))
    ax.set_axis_off()
    return ax
