"""Plots, widgets and the running of notebooks."""

lazy from leafkit.show.accuracy import (
    browse_confusion,
    find_most_confused_pair,
    plot_bars,
    plot_confusion,
    plot_curve,
    plot_method_comparison,
    plot_reliability,
    plot_resolutions,
    plot_split,
    render_confused_leaves,
)
lazy from leafkit.show.atlas import plot_characters, plot_patches, plot_shares, plot_statements
lazy from leafkit.show.differences import (
    browse_em,
    draw_patch_dots,
    plot_toy_selection,
    render_em_step,
)
lazy from leafkit.show.exercises import check_answer
lazy from leafkit.show.heatmaps import (
    add_colour_bar,
    browse_heatmaps,
    export_heatmaps,
    plot_planted,
    plot_removal,
    render_attribution_steps,
    render_class_heatmaps,
    render_heatmap,
    render_heatmap_grid,
)
lazy from leafkit.show.identification import (
    answer_table,
    render_prediction,
    write_answers,
    write_report,
)
lazy from leafkit.show.label_review import write_label_review
lazy from leafkit.show.matrices import plot_class_matrix, plot_matrix
lazy from leafkit.show.measurement import plot_measurements, write_measurements
lazy from leafkit.show.preprocessing import (
    count_taxa,
    get_raw_image,
    plot_counts,
    render_before_and_after,
    render_preprocessing_steps,
)
lazy from leafkit.show.review import ReviewWidget
lazy from leafkit.show.shape import plot_match, plot_shape_context_steps, plot_visibility_graph
lazy from leafkit.show.sparse_coding import (
    browse_codebook,
    browse_patches,
    plot_codebook,
    plot_overview,
    plot_penalty_curves,
    plot_pyramid,
    render_atom_examples,
    render_descriptor,
    render_patch,
)
lazy from leafkit.show.style import show_image, use_style
lazy from leafkit.show.tiles import Tile, draw_box, plot_tiles, scale_to_uint8, tint_mask
lazy from leafkit.show.upload import make_identification_widget

__all__ = [
    "ReviewWidget", "Tile", "add_colour_bar", "answer_table", "browse_codebook", "browse_confusion",
    "browse_em", "browse_heatmaps", "browse_patches", "check_answer", "count_taxa", "draw_box",
    "draw_patch_dots", "export_heatmaps", "find_most_confused_pair", "get_raw_image",
    "make_identification_widget", "plot_bars", "plot_characters", "plot_class_matrix",
    "plot_codebook", "plot_confusion", "plot_counts", "plot_curve", "plot_match", "plot_matrix",
    "plot_measurements", "plot_method_comparison", "plot_overview", "plot_patches",
    "plot_penalty_curves", "plot_planted", "plot_pyramid", "plot_reliability", "plot_removal",
    "plot_resolutions", "plot_shape_context_steps", "plot_shares", "plot_split", "plot_statements",
    "plot_tiles", "plot_toy_selection", "plot_visibility_graph", "render_atom_examples",
    "render_attribution_steps", "render_before_and_after", "render_class_heatmaps",
    "render_confused_leaves", "render_descriptor", "render_em_step", "render_heatmap",
    "render_heatmap_grid", "render_patch", "render_prediction", "render_preprocessing_steps",
    "scale_to_uint8", "show_image", "tint_mask", "use_style", "write_answers", "write_label_review",
    "write_measurements", "write_report",
]  # fmt: skip
