"""The review widget, which previews and saves the overrides of a collection's images."""

import io
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from enum import Enum
from html import escape
from itertools import takewhile
from pathlib import Path
from typing import Any

import ipywidgets
import numpy as np
from PIL import Image
lazy import pandas as pd

from leafkit._parallel import map_parallel
from leafkit.data.images import decode_image, encode_jpeg, read_image
from leafkit.errors import InputError
from leafkit.preprocessing import overrides
from leafkit.preprocessing.geometry import Viewport
from leafkit.preprocessing.interactive import MASK_SIDE, ClickContext, create_click_context
from leafkit.preprocessing.loading import LocatedLeaf, locate_leaves
from leafkit.preprocessing.overrides import Override
from leafkit.preprocessing.pipeline import render_leaf
from leafkit.show.clicks import (
    Click,
    ClickableImage,
    compute_apex_rotation,
    draw_overlay,
    get_pixel_index,
    segment_blade,
)
from leafkit.show.tiles import Tile, encode_data_uri
from leafkit.show.upload import ChunkedUpload
from leafkit.show.widgets import TileView

_CANVAS_SIDE, _PREVIEW_SIDE = 560, 200  # longer sides in pixels
_FULL_CROP = (0, 0, 1, 1)
_WHOLE_IMAGE = -1  # the value of the leaf selector; a Dropdown reserves None for no selection


class ClickMode(Enum):
    """The meaning of a click on the image."""

    POSITIVE = "Leaf"
    NEGATIVE = "Not leaf"
    APEX = "Apex"


class ReviewWidget(TileView):
    """A widget that corrects the mask, crop and rotation of any leaf, or excludes it.

    Changes are previewed at once and stored by Save. Each image keeps its unsaved changes while
    another is selected.

    Parameters
    ----------
    catalog : DataFrame
        The whole catalogue, excluded images included.
    prepared : DataFrame, optional
        The catalogue of the opened images. Those with `flags` are listed first.
    leaves : {"largest", "all"}
        With "all", corrections can address each leaf of an image.
    segmenter : {"classical", "sam", "auto"}, optional
        As in `load_leaf`. Clicks use GrabCut with "classical", and SAM otherwise.

    Attributes
    ----------
    controls : dict of str to ipywidgets.ValueWidget
    buttons : dict of str to ipywidgets.Button
    canvas : ClickableImage
    status : ipywidgets.HTML
    """

    def __init__(
        self,
        catalog: pd.DataFrame,
        prepared: pd.DataFrame | None = None,
        *,
        leaves: str = "largest",
        segmenter: str | None = None,
    ) -> None:
        super().__init__(side=_PREVIEW_SIDE)
        if catalog.empty:
            raise InputError("catalog has no images to review")
        self._leaves, self._segmenter = "all" if "leaf_index" in catalog else leaves, segmenter
        prepared = catalog if prepared is None else prepared
        self._flags = _collect_column(prepared, "flags")
        self._mask_paths = _collect_column(prepared, "mask") | _collect_column(catalog, "mask")
        self._names = _shorten_paths(catalog["path"].unique().tolist())
        self._states = _read_states(list(self._names), _collect_column(prepared, "content"))
        self._paths = sorted(self._names, key=lambda p: not (p in self._flags or self._states[p]))
        self._unsaved: dict[str, Override] = {}
        self._is_updating = False
        self._create_controls()
        self.run_callback(self._select_image)

    def _create_controls(self) -> None:
        slider = {"continuous_update": False, "readout_format": ".0f", "step": 1}
        compact = {"indent": False, "layout": {"width": "auto", "margin": "2px 12px"}}
        self.controls: dict[str, Any] = {
            "image": ipywidgets.Dropdown(
                options=self._list_images(), description="Image", layout={"width": "60%"}
            ),
            "leaf": ipywidgets.Dropdown(description="Correct"),
            "mode": ipywidgets.ToggleButtons(
                options={mode.value: mode for mode in ClickMode}, style={"button_width": "90px"}
            ),
            "x_range": ipywidgets.FloatRangeSlider(description="Across, %", **slider),
            "y_range": ipywidgets.FloatRangeSlider(description="Down, %", **slider),
            "rotation": ipywidgets.FloatSlider(max=360, description="Rotation, °", **slider),
            "automatic": ipywidgets.Checkbox(description="Find the apex automatically", **compact),
            "exclude": ipywidgets.Checkbox(description="Exclude", **compact),
        }
        controls = self.controls
        observers: dict[str, Callable[[], object]] = {
            "image": self._select_image,
            "leaf": self._select_leaf,
            "x_range": self._edit_crop,
            "y_range": self._edit_crop,
            "rotation": lambda: self._edit(rotation=controls["rotation"].value),
            "automatic": lambda: self._edit(
                rotation=None if controls["automatic"].value else controls["rotation"].value
            ),
            "exclude": lambda: self._edit(exclude=controls["exclude"].value),
        }
        for name, callback in observers.items():
            controls[name].observe(self._make_handler(callback), "value")
        actions: dict[str, tuple[str, Callable[[], object]]] = {
            "undo": ("Undo click", self._undo_click),
            "remove_mask": ("Remove mask", self._remove_mask),
            "save": ("Save", self._save_override),
            "discard": ("Discard changes", self._discard_changes),
            "reset": ("Reset", self._request_confirmation),
            "confirm": ("Delete", self._clear_override),
            "cancel": ("Cancel", self._update_controls),
        }
        buttons: dict[str, ipywidgets.Button] = {}
        self.buttons = buttons
        for name, (text, callback) in actions.items():
            buttons[name] = ipywidgets.Button(description=text)
            buttons[name].on_click(self._make_handler(callback))
        buttons["save"].button_style, buttons["confirm"].button_style = "primary", "danger"
        self.canvas, self.status = ClickableImage(), ipywidgets.HTML()
        self.canvas.on_msg(lambda _, point, __: self.run_callback(lambda: self._click(**point)))
        self.upload = ChunkedUpload(self, self._load_mask, "Upload a mask")

        def make_row(*children: Any) -> ipywidgets.HBox:
            return ipywidgets.HBox(children, layout={"flex_flow": "row wrap"})

        self.row.children = controls["image"], controls["leaf"]
        self.view.layout.flex = f"1 1 {_PREVIEW_SIDE}px"
        self.children = (
            self.row,
            make_row(ipywidgets.Label("A click marks:"), controls["mode"], buttons["undo"]),
            self.message,
            make_row(self.canvas, self.view),
            make_row(controls["x_range"], controls["y_range"]),
            make_row(self.upload, buttons["remove_mask"]),
            make_row(controls["rotation"], controls["automatic"], controls["exclude"]),
            make_row(
                *(buttons[name] for name in ("save", "discard", "reset", "confirm", "cancel"))
            ),
            self.status,
        )

    def _make_handler(self, callback: Callable[[], object]) -> Callable[[object], None]:
        """Wrap `callback` as an observer that ignores the widget's own changes to its controls."""
        return lambda _: None if self._is_updating else self.run_callback(callback)

    # Selection

    def _select_image(self) -> None:
        self._path: str = self.controls["image"].value
        self._saved = self._override = Override()
        self._located: list[LocatedLeaf] = []
        self._masks: list[np.ndarray] = []  # the blade of each located leaf, on the canvas
        self._image: Image.Image | None = None
        self._context: ClickContext | None = None
        self._leaf_index: int | None = None
        self._clicks: list[Click] = []
        self.canvas.uri = ""
        self.clear_tiles()
        try:
            self._saved = overrides.get_override(self._path)
            self._override = self._unsaved.get(self._path, self._saved)
        finally:
            self._update_controls()
        self._image = decode_image(self._path, MASK_SIDE)
        self._viewport = Viewport.from_size(self._image.size).resize_to(_CANVAS_SIDE)
        self._pixels = self._viewport.sample_image(self._image)
        self._update_preview()

    def _select_leaf(self) -> None:
        value = self.controls["leaf"].value
        self._leaf_index, self._clicks = None if value == _WHOLE_IMAGE else value, []
        self._update_preview()

    def _get_correction(self) -> Override:
        """Return the override of the selected leaf, or of the whole image."""
        index = self._leaf_index
        return self._override if index is None else self._located[index].correction

    def _get_target_index(self) -> int | None:
        """Return the index of the one leaf that the selected correction governs, or None."""
        is_single = len(self._located) == 1 and not _describe_override(self._located[0].correction)
        return 0 if is_single else self._leaf_index

    # Editing

    def _edit(self, **changes: Any) -> None:
        """Apply `changes` to the selected correction, without saving, and preview the result."""
        override = replace(self._get_correction(), **changes)
        if self._leaf_index is not None:
            region = self._located[self._leaf_index].region
            override = self._override.replace_leaf_correction(region, override)
        self._override = self._unsaved[self._path] = override
        if overrides.hash_override(override) == overrides.hash_override(self._saved):
            del self._unsaved[self._path]
        self._update_preview()

    def _edit_crop(self) -> None:
        (left, right), (top, bottom) = (self.controls[f"{axis}_range"].value for axis in "xy")
        crop = (left / 100, top / 100, right / 100, bottom / 100)
        self._edit(crop=None if crop == _FULL_CROP else crop)

    def _load_mask(self, file: io.BytesIO) -> None:
        overrides.check_mask_fits(mask := read_image(file) > 0.5, self._path)
        self._clicks = []
        self._edit(mask=mask)

    def _remove_mask(self) -> None:
        self._clicks = []
        self._edit(mask=None)

    def _click(self, x: float, y: float) -> None:
        mode, index = self.controls["mode"].value, self._get_target_index()
        click = Click(x, y, mode is not ClickMode.NEGATIVE)
        if index is None:  # a sheet: a mask for the whole image would replace all its leaves
            for index, mask in enumerate(self._masks):
                if mask[get_pixel_index(click, mask.shape)]:
                    self.controls["leaf"].value = index
                    return
        elif mode is ClickMode.APEX:
            self._edit(rotation=compute_apex_rotation(self._masks[index], click))
        else:
            if not self._clicks:
                self._mask_before_clicks = self._get_correction().mask
                self._plan_before_clicks = self._located[index].plan
                self._estimated_rotation: float | None = None
            self._clicks.append(click)
            self._apply_clicks()

    def _undo_click(self) -> None:
        del self._clicks[-1:]
        self._apply_clicks()

    def _apply_clicks(self) -> None:
        mask, rotation = self._mask_before_clicks, self._get_correction().rotation
        rotation = user_rotation = None if rotation == self._estimated_rotation else rotation
        index = self._get_target_index()
        if self._image and index is not None and any(click.is_positive for click in self._clicks):
            if self._context is None:
                self.status.value = "Analysing the image. Later clicks are faster."
                self._context = create_click_context(self._image, self._segmenter)
            known_rotation = rotation
            if rotation is None and self._leaf_index is not None:
                known_rotation = self._override.rotation
            mask, rotation = segment_blade(
                self._context, self._clicks, self._plan_before_clicks, known_rotation
            )
            self._masks[index] = self._viewport.sample_mask(Image.fromarray(mask).convert("L"))
            self._draw_canvas(None)  # before the preview, which decodes the file
        self._estimated_rotation = rotation if user_rotation is None else None
        self._edit(mask=mask, rotation=rotation)

    # Storage

    def _save_override(self) -> None:
        self._saved = overrides.set_override(self._path, **vars(self._override))
        self._states[self._path] = _describe_override(self._saved)
        self._unsaved.pop(self._path, None)
        self._update_controls("Saved. Every later run uses it.")

    def _discard_changes(self) -> None:
        self._unsaved.pop(self._path, None)
        self._select_image()

    def _request_confirmation(self) -> None:
        question = f"Delete all saved corrections of {self._names[self._path]}?"
        self._update_controls(question, is_confirming=True)

    def _clear_override(self) -> None:
        overrides.clear_override(self._path)
        self._states[self._path] = ""
        self._discard_changes()

    # Display

    def _update_preview(self) -> None:
        try:
            image, self._located = locate_leaves(
                self._path,
                _PREVIEW_SIDE,
                replace(self._override, exclude=False),
                leaves=self._leaves,
                segmenter=self._segmenter,
                mask_path=self._mask_paths.get(self._path),
            )
        finally:  # an unreadable image can still be excluded or restored
            self._update_controls()
        plans, target_index = [leaf.plan for leaf in self._located], self._get_target_index()
        self._masks = [self._viewport.warp_mask(plan.blade_mask, plan.crop) for plan in plans]
        correction = self._get_correction()
        self._draw_canvas(correction.crop if correction.mask is None else None)
        tiles = []
        for index in range(len(plans)) if target_index is None else [target_index]:
            leaf = render_leaf(image, plans[index], _PREVIEW_SIDE)
            lines = [f"Leaf {index}" if len(plans) > 1 else "Prepared leaf", *leaf.flags]
            lines += ["excluded"] * (
                self._override.exclude or self._located[index].correction.exclude
            )
            tiles.append(Tile(leaf.grey, "\n".join(lines)))
        self.side = _PREVIEW_SIDE // 2 if len(tiles) > 1 else _PREVIEW_SIDE
        self.show_tiles(tiles)

    def _draw_canvas(self, crop: tuple[float, ...] | None) -> None:
        image = draw_overlay(
            self._pixels, self._masks, self._get_target_index(), self._clicks, crop
        )
        self.canvas.uri = encode_data_uri(encode_jpeg(image))

    def _update_controls(self, notice: str = "", *, is_confirming: bool = False) -> None:
        """Make the controls, the buttons and the status describe the selected correction."""
        controls, buttons, correction = self.controls, self.buttons, self._get_correction()
        index, has_mask = self._get_target_index(), correction.mask is not None
        rotation = correction.rotation if index is None else self._located[index].plan.rotation
        has_leaf_selector = (
            self._leaves == "all" or self._override.leaf_corrections or self._leaf_index is not None
        )
        has_mask_file = self._path in self._mask_paths and self._leaf_index is None
        leaf_options = [("Whole image", _WHOLE_IMAGE)] + [
            (f"Leaf {index} {_describe_override(leaf.correction)}".strip(), index)
            for index, leaf in enumerate(self._located if has_leaf_selector else ())
        ]
        ranges = 100 * np.reshape(correction.crop or _FULL_CROP, (2, 2)).T
        with self._suspend_observers():
            _set_options(controls["image"], self._list_images(), self._path)
            leaf_value = _WHOLE_IMAGE if self._leaf_index is None else self._leaf_index
            _set_options(controls["leaf"], leaf_options, leaf_value)
            for name, bounds in zip(("x_range", "y_range"), ranges.tolist(), strict=True):
                controls[name].value, controls[name].disabled = (
                    tuple(bounds),
                    has_mask or has_mask_file,
                )
            controls["rotation"].value = (rotation or 0) % 360
            controls["automatic"].value = correction.rotation is None
            controls["exclude"].value = bool(correction.exclude)
        controls["leaf"].layout.display = None if has_leaf_selector else "none"
        buttons["undo"].disabled, buttons["remove_mask"].disabled = not self._clicks, not has_mask
        buttons["save"].disabled = buttons["discard"].disabled = self._path not in self._unsaved
        for name in ("confirm", "cancel"):
            buttons[name].layout.display = None if is_confirming else "none"
        lines = [notice]
        if has_mask:
            lines.append("A mask is set, and replaces the crop. Remove the mask to crop.")
        elif has_mask_file:
            lines.append(f"The mask file {self._mask_paths[self._path]} replaces the crop.")
        if index is None and self._located:
            lines.append("Click a leaf to correct it alone.")
        if self._unsaved:
            lines.append("Unsaved changes: " + ", ".join(self._names[p] for p in self._unsaved))
        self.status.value = "<br>".join(escape(line) for line in lines if line)

    def _list_images(self) -> list[tuple[str, str]]:
        def format_label(path: str) -> str:
            marks = (self._states[path], "[unsaved]" * (path in self._unsaved))
            flags = f"({self._flags[path]})" if path in self._flags else ""
            return " ".join(filter(None, (*marks, self._names[path], flags)))

        return [(format_label(path), path) for path in self._paths]

    @contextmanager
    def _suspend_observers(self) -> Iterator[None]:
        """Change controls without calling their handlers, and send only their final state."""
        with ExitStack() as stack:
            for control in self.controls.values():
                stack.enter_context(control.hold_sync())
            self._is_updating = True
            stack.callback(setattr, self, "_is_updating", False)
            yield


def _set_options(dropdown: ipywidgets.Dropdown, options: list[tuple], value: object) -> None:
    if list(dropdown.options) != options:
        dropdown.options = options
    dropdown.value = value


def _collect_column(catalog: pd.DataFrame, column: str) -> dict[str, str]:
    """Map each path to its first non-empty value in `column`, which may be absent."""
    if column not in catalog:
        return {}
    rows = catalog[catalog[column].fillna("") != ""].drop_duplicates("path")
    return dict(zip(rows["path"], rows[column], strict=True))


def _shorten_paths(paths: list[str]) -> dict[str, str]:
    """Map each path to its part below the directory that all `paths` share."""
    levels = zip(*(Path(path).parts[:-1] for path in paths), strict=False)
    depth = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    return {path: "/".join(Path(path).parts[depth:]) for path in paths}


def _describe_override(override: Override) -> str:
    if override.exclude:
        return "[excluded]"
    return "[corrected]" if override.corrects or override.leaf_corrections else ""


def _read_states(paths: list[str], fingerprints: dict[str, str]) -> dict[str, str]:
    """Describe the saved override of each path. Files are hashed only if any override exists."""
    if not any(overrides.get_overrides_directory().glob("*.json")):
        return dict.fromkeys(paths, "")

    def read_state(path: str) -> str:
        with suppress(InputError):  # selecting the image displays the error
            return _describe_override(overrides.get_override(path, fingerprints.get(path)))
        return "[unreadable]"

    return dict(zip(paths, map_parallel(read_state, paths), strict=True))
