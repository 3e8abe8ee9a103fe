"""Notes: a record of what loading a catalogue renamed, could not classify or skipped."""

from collections.abc import Iterable
from enum import StrEnum
from typing import NamedTuple

lazy import pandas as pd


class NoteKind(StrEnum):
    """The category of a note. Its value appears in the `kind` column of `catalog_notes`."""

    ASSUMED_ENCODING = "assumed encoding"
    DISAGREEMENT = "disagreement"
    INVALID_VALUE = "invalid value"
    NO_FAMILY = "no family"
    NOT_DOWNLOADED = "not downloaded"
    NOT_SCIENTIFIC_NAME = "not a scientific name"
    ORDER_KEPT = "order kept"
    FAMILY_ASSIGNED = "placed"
    RENAMED = "renamed"
    SKIPPED = "skipped"
    SPECIMEN_NUMBER = "specimen number"
    UNKNOWN_FAMILY = "unknown family"
    UNKNOWN_GENUS = "unknown genus"
    UNLISTED = "unlisted"
    UNUSED_COLUMN = "unused column"
    UNUSED_SYNONYM = "unused synonym"


class Note(NamedTuple):
    """One event, such as ``Note(NoteKind.RENAMED, "Aceraceae", "now Sapindaceae", 12)``.

    Attributes
    ----------
    kind : NoteKind
        The category, and the only field that code may branch on.
    subject : str
        The taxon, file, row or column concerned.
    detail : str
        What happened to `subject`.
    images : int
        The number of images affected.
    """

    kind: NoteKind
    subject: str
    detail: str
    images: int = 1


class Notes(tuple[Note, ...]):
    """Immutable notes for `DataFrame.attrs`, which pandas deep-copies in every operation."""

    def __deepcopy__(self, memo: dict) -> Notes:
        return self


def catalog_notes(catalog: pd.DataFrame) -> pd.DataFrame:
    """List what `load_catalog` renamed, could not classify or skipped.

    Parameters
    ----------
    catalog : DataFrame
        A result of `load_catalog`, or a selection of its rows.

    Returns
    -------
    DataFrame of shape (n_notes, 4)
        The columns are `kind`, `subject`, `detail` and `images`, the number of images affected.

    Examples
    --------
    >>> import pandas as pd
    >>> from leafkit import catalog_notes, load_catalog
    >>> catalog = load_catalog(pd.DataFrame({"path": ["1.jpg"], "family": ["Aceraceae"]}))
    >>> catalog_notes(catalog).to_numpy().tolist()
    [['renamed', 'Aceraceae', 'now Sapindaceae, by the built-in list', 1]]
    """
    rows = [(str(kind), *fields) for kind, *fields in catalog.attrs.get("notes", ())]
    return pd.DataFrame(rows, columns=list(Note._fields))


def summarize_notes(notes: Iterable[Note]) -> str:
    """Summarize notes in one line.

    Parameters
    ----------
    notes : iterable of Note
        The notes, in order of appearance.

    Returns
    -------
    str
        The first note of each kind, with the number of further ones.
    """
    notes_by_kind: dict[NoteKind, list[Note]] = {}
    for note in notes:
        notes_by_kind.setdefault(note.kind, []).append(note)
    return "; ".join(
        f"{kind}: {first.subject} ({first.detail})" + (f" and {len(rest):,} more" if rest else "")
        for kind, (first, *rest) in notes_by_kind.items()
    )
