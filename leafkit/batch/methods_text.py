"""A draft of a paper's methods paragraph, written from the results of a run."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

_WILF = "Wilf et al. 2016, doi:10.1073/pnas.1524473113"
_DENG = "Deng et al. 2013, doi:10.1371/journal.pone.0063385"
_DESCRIPTIONS = {
    "paper": f"max-pooled sparse codes of dense SIFT descriptors, with RBF SVMs ({_WILF})",
    "outline": f"sparse codes of each outline's drawing, with RBF SVMs ({_WILF})",
    "shape-context": "inner-distance shape contexts (Ling and Jacobs 2007), with SVMs",
    "bag-of-words": f"histograms of k-means visual words, with intersection SVMs ({_DENG})",
    "differences": f"visual words of discriminative descriptors, with intersection SVMs ({_DENG})",
    "traits": "second moments of margin and SIFT measurements, with ridge regression",
    "deep": "pooled tokens of a frozen pretrained network, with ridge regression",
    "characters": "measured characters of leaf architecture (Ellis et al. 2009)",
}


def format_methods(summaries: Sequence[Mapping[str, Any]], versions: Mapping[str, str]) -> str:
    """Describe some evaluations in one paragraph.

    Parameters
    ----------
    summaries : sequence of dict
        `Result.to_dict()` of each evaluation. A setting that varies is given with all its values.
    versions : dict
        The version of leafkit and of each library, by name.

    Returns
    -------
    str
    """

    def join_setting(name: str) -> str:
        return _join_values(summary[name] for summary in summaries)

    kind = "synthetic leaf images" if summaries[0]["synthetic"] else "images"
    class_counts = _join_values(len(summary["classes"]) for summary in summaries)
    sentences = [
        f"We predicted the {join_setting('rank')} of {join_setting('n_images')} {kind} in "
        f"{class_counts} classes; {join_setting('n_left_out')} further images were excluded."
    ]
    if summaries[0]["prepare"]:
        sentences.append(
            f"Each leaf was segmented automatically (segmenter {join_setting('segmenter')}), "
            f"rotated apex up and scaled to {join_setting('resolution')} px without its petiole; "
            f"{join_setting('n_flagged')} images with a quality flag were retained."
        )
    else:
        sentences.append(f"Images were only resized, to {join_setting('resolution')} px.")
    for method in dict.fromkeys(summary["method"] for summary in summaries):
        own = [summary for summary in summaries if summary["method"] == method]
        settings = [summary["encoder"] | summary["classifier"] for summary in own]
        values = ", ".join(
            f"{name} {_join_values(each[name] for each in settings if name in each)}"
            for name in dict.fromkeys(name for each in settings for name in each)
        )
        description = _DESCRIPTIONS.get(method, "a custom encoder and classifier")
        sentences.append(f"The method '{method}' used {description}; its settings were {values}.")
    protocols = "; or ".join(dict.fromkeys(summary["protocol"] for summary in summaries))
    sentences.append(
        f"Every model was fitted on the training side of each of {join_setting('repeats')} "
        f"split(s), with seed {join_setting('seed')} ({protocols})."
    )
    if any(summary["shared_codebook"] for summary in summaries):
        sentences.append(
            "Nested splits shared one sparse codebook for each repeat and resolution, learned "
            "without labels from images of the whole collection that none of them tested."
        )
    sentences += [
        "Accuracy is the mean recall over classes, averaged over splits; chance is the same "
        "with permuted training labels.",
        f"We used {', '.join(f'{name} {version}' for name, version in versions.items())}.",
    ]
    return " ".join(sentences)


def _join_values(values: Iterable[Any]) -> str:
    """Return the distinct values as "1, 2 or 3"."""
    *others, last = dict.fromkeys(map(str, values))
    return f"{', '.join(others)} or {last}" if others else last
