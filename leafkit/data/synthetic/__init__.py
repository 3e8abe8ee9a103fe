"""A seeded herbarium of synthetic cleared leaves. No file is stored: a path determines its leaf."""

from leafkit.data.synthetic.drawing import FULL_SIZE, draw_leaf
from leafkit.data.synthetic.taxa import is_synthetic, make_synthetic_catalog, planted_trait

__all__ = ["FULL_SIZE", "draw_leaf", "is_synthetic", "make_synthetic_catalog", "planted_trait"]
