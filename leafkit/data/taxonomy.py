"""Updating of a catalogue's taxa: standard spelling, synonyms, and missing families and orders.

The steps pass a `Taxon`, the tuple (species, genus, family, order), with None for a missing rank.
"""

import difflib
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import cache
from pathlib import Path

import pandas as pd
lazy from rapidfuzz import process
lazy from rapidfuzz.distance import OSA

from leafkit.data import names
from leafkit.data.names import is_family, is_higher_taxon, parse_taxon, strip_markup
from leafkit.data.notes import Note, NoteKind
from leafkit.data.synthetic import is_synthetic
from leafkit.data.tables import read_table
from leafkit.errors import InputError

type Synonyms = Mapping[str, str] | str | Path | None
type Taxon = tuple[str | None, str | None, str | None, str | None]
RANKS = ["species", "genus", "family", "order"]
_UNKNOWN_VALUES = {
    *("", "-", "--", "?", "#n/a", "n/a", "na", "nan", "none", "null", "s.n", "sn"),
    *("incertae sedis", "indet", "undetermined", "unidentified", "unknown", "unplaced"),
}
_NUMBERED_UNKNOWN = re.compile(r"(?i)^(?:unknown|unidentified|indet)\.? ?(?:sp\.? ?)?(?=\w\d*$)")
_MAX_EDIT_DISTANCE = 2  # between a misspelt genus and its closest match
_SUFFIX_LENGTH = 3
_SYNONYM_HEADERS = {
    "old": ["old", "from", "synonym", "name", "old name", "original", "wrong", "genus"],
    "new": ["new", "to", "accepted", "new name", "accepted name", "current", "correct", "family"],
}


def is_unknown(text: str | None) -> bool:
    """Test whether a cell holds no information.

    Parameters
    ----------
    text : str or None
        The content of the cell.

    Returns
    -------
    bool
        Whether `text` is None, empty, or a placeholder such as "NA" or "indet.".
    """
    return text is None or text.lower().rstrip(".") in _UNKNOWN_VALUES


def read_synonyms(synonyms: Synonyms, encoding: str | None = None) -> dict[str, str]:
    """Read and validate synonyms, and resolve chains of them.

    Parameters
    ----------
    synonyms : mapping, str, Path or None
        Old names with their replacements, or a table with the columns `old` and `new`.
    encoding : str, optional
        The codec of a text table.

    Returns
    -------
    dict of str to str
        The final replacement of each old name, both in standard spelling.
    """
    if isinstance(synonyms, str | Path):
        table = read_table(Path(synonyms).expanduser(), _SYNONYM_HEADERS, "old", [], encoding)
        if "new" not in table:
            raise InputError(f"{synonyms} needs two columns, headed old and new")
        if len(rows := table.index[table.isna().any(axis=1)]):
            raise InputError(f"{synonyms}, row {rows[0]}: give both the old and the new name")
        pairs = list(zip(table["old"], table["new"], strict=True))
    else:
        pairs = list(dict({} if synonyms is None else synonyms).items())
    direct: dict[str, str] = {}
    for pair in pairs:
        old, new = (parse_taxon(n)[1] or _normalize_higher_taxon(n) or n for n in map(str, pair))
        old = names.parse_infraspecific_name(str(pair[0])) or old
        if is_higher_taxon(new) and not is_family(new) and not old.endswith("ales"):
            raise InputError(f"synonym {old} -> {new}: only an order can be renamed to an order")
        if is_family(old) and " " in new:
            raise InputError(f"synonym {old} -> {new}: a family cannot be renamed to a species")
        if direct.setdefault(old, new) != new:
            raise InputError(f"the synonyms turn {old} into both {direct[old]} and {new}")
    resolved = {}
    for old, new in direct.items():
        chain = [old, new]
        while (successor := direct.get(new, new)) != new:
            if is_family(successor) != is_family(new):
                break  # this pair assigns a genus to a family; it renames nothing
            if successor in chain:
                raise InputError(f"the synonyms form a cycle: {' > '.join([*chain, successor])}")
            chain.append(new := successor)
        resolved[old] = new
    return resolved


def update_taxa(frame: pd.DataFrame, synonyms: Mapping[str, str], notes: list[Note]) -> None:
    """Replace the taxa of a catalogue with their standard, current names, in place.

    Parameters
    ----------
    frame : DataFrame of shape (n_images, n_columns)
        Has the columns `path` and `RANKS`, with None for missing values.
    synonyms : mapping of str to str
        A result of `read_synonyms`.
    notes : list of Note
        Receives a note for each change or conflict.
    """
    rows: list[Taxon] = list(zip(*(frame[rank].tolist() for rank in RANKS), strict=True))
    image_counts = Counter(rows)
    taxa: dict[Taxon, Taxon] = {}
    totals: Counter[Note] = Counter()  # the number of images that each note concerns
    used_synonyms: set[str] = set()
    for row, image_count in image_counts.items():
        row_notes: list[Note] = []
        taxon = _standardize_taxon(row, row_notes)
        subspecies = names.parse_infraspecific_name(row[0]) if synonyms and row[0] else None
        taxa[row] = _rename_taxon(taxon, subspecies, synonyms, used_synonyms, row_notes)
        for note in row_notes:
            totals[note] += image_count
    _unify_species_spellings(taxa)
    families, orders = defaultdict(set), defaultdict(set)
    for _, genus, family, order in taxa.values():
        if genus and family:
            families[genus].add(family)
        if family and order:
            orders[family].add(order)
    has_real_genera = not all(map(is_synthetic, frame["path"]))
    for row, taxon in taxa.items():
        row_notes = []
        taxon = _fill_family_from_rows(taxon, families, row_notes)
        is_ambiguous = len(families.get(taxon[1] or "", ())) > 1  # reported, and left as given
        if has_real_genera and not is_ambiguous:
            taxon = _look_up_family(taxon, synonyms, used_synonyms, row_notes)
        taxa[row] = _fill_order(taxon, orders, row_notes)
        for note in row_notes:
            totals[note] += image_counts[row]
    frame[RANKS] = pd.DataFrame([taxa[row] for row in rows], frame.index, RANKS, dtype=object)
    notes += [note._replace(images=total) for note, total in sorted(totals.items())]
    for old, new in synonyms.items():
        if old not in used_synonyms and old != new:
            notes.append(Note(NoteKind.UNUSED_SYNONYM, old, "no such name in the catalogue", 0))


def _unify_species_spellings(taxa: dict[Taxon, Taxon]) -> None:
    """Give one spelling to species that differ only in case or punctuation, in place."""
    spellings: dict[str, tuple[str | None, str | None]] = {}
    # Names without a genus come last, so that a parsed binomial supplies the spelling.
    for row, (species, genus, family, order) in sorted(taxa.items(), key=lambda i: not i[1][1]):
        if species:
            key = species.casefold().replace("-", " ").replace(".", "")
            spelling, known_genus = spellings.setdefault(key, (species, genus))
            if spelling != species:
                taxa[row] = (spelling, genus or known_genus, family, order)


@cache
def _normalize_higher_taxon(text: str | None) -> str | None:
    """Return the capitalised name in a family or order cell, without its authority."""
    if text is None or is_unknown(text := strip_markup(text)) or text.isdigit():
        return None
    first = names.strip_serial_number(text).split()[0].strip(',.?"')
    return (first if is_family(first) or first.lower().endswith("ales") else text).capitalize()


@cache
def _parse_genus(text: str | None) -> str | None:
    """Return the genus in a cell of the genus column."""
    if text is None or is_unknown(text):
        return None
    return parse_taxon(names.strip_serial_number(strip_markup(text)))[0]


def _standardize_taxon(taxon: Taxon, notes: list[Note]) -> Taxon:
    """Return the standard spelling of each rank, without authorities."""
    name, genus, family, order = taxon
    genus = _parse_genus(genus)
    family, order = _normalize_higher_taxon(family), _normalize_higher_taxon(order)
    if name is None or is_unknown(name):
        return None, genus, family, order
    if (parsed := names.parse_plain_binomial(name)) and not is_unknown(parsed[0]):
        return parsed[1], genus or parsed[0], family, order
    if is_unknown(name := strip_markup(name)):
        return None, genus, family, order
    if not (genus and name.islower() and not is_higher_taxon(name)):  # "rosacea" is an epithet
        parsed_family, remainder = names.split_higher_taxa(names.strip_serial_number(name))
        if remainder != names.strip_serial_number(name):
            family = family or _normalize_higher_taxon(parsed_family)
            # An authority follows in "Fagaceae Dumort.", and a species in "Fagaceae Quercus alba".
            if not parse_taxon(remainder)[1] and not names.parse_morphospecies_tag(remainder):
                return None, genus, family, order
            name = remainder
    name = names.normalize_binomial(name)
    if tag := names.parse_morphospecies_tag(_NUMBERED_UNKNOWN.sub("sp. ", name)):
        return f"{genus or family or ''} sp. {tag}".lstrip(), genus, family, order
    first, _, rest = name.partition(" ")
    if is_unknown(first) or first.lower().rstrip(".") in ("sp", "spp"):
        return None, genus, family, order
    if genus and first.rstrip(".") == genus[0] and rest:  # "Q. alba"
        name = f"{genus} {rest}"
    elif genus and first.capitalize() != genus and (first.islower() or not rest):  # "alba L."
        name = f"{genus} {name if rest else name.lower()}"
    elif genus and re.match(rf"(?i){re.escape(genus)} [a-z]+$", name):  # "quercus ALBA"
        name = name.capitalize()
    parsed_genus, species = parse_taxon(name)
    if (species or names.is_genus_only(name)) and not names.is_non_latin_word(parsed_genus or ""):
        return species, genus or parsed_genus, family, order
    # A morphotype or a common name still identifies a group of leaves.
    notes.append(Note(NoteKind.NOT_SCIENTIFIC_NAME, name, "kept as the species"))
    return name, genus, family, order


def _rename_taxon(
    taxon: Taxon, subspecies: str | None, synonyms: Mapping[str, str], used: set, notes: list[Note]
) -> Taxon:
    """Apply `synonyms` and the built-in family names. Add each applied synonym to `used`."""
    species, genus, family, order = taxon

    def apply_synonym(old: str) -> str:
        if (new := synonyms.get(old, old)) != old:
            used.add(old)
            notes.append(Note(NoteKind.RENAMED, old, f"now {new}, by your synonyms"))
        return new

    def find_synonym(*candidates: str | None, to_family: bool = False) -> str | None:
        """Return the first candidate whose replacement is a family, or is not one."""
        keys = (key for name in candidates if name for key in (name, name.capitalize()))
        return next(
            (k for k in keys if k in synonyms and is_family(synonyms[k]) == to_family), None
        )

    def rename_species(old: str) -> tuple[str | None, str | None]:
        parsed = parse_taxon(new := apply_synonym(old))
        return parsed if parsed[1] or names.is_genus_only(new) else (genus, new)

    if synonyms:
        if old := find_synonym(subspecies, species):
            genus, species = rename_species(old)
        if (old := find_synonym(genus)) and not parse_taxon(synonyms[old])[1]:
            genus = apply_synonym(old)
            species = species and re.sub(rf"^{re.escape(old)}\b", lambda _: genus or "", species)
            if old := find_synonym(species):
                genus, species = rename_species(old)
        elif old and not species:  # a genus paired with a species applies only to unnamed rows
            genus, species = rename_species(old)
        if old := find_synonym(subspecies, species, taxon[0], genus, to_family=True):
            family = synonyms[old]
            used.add(old)
            notes.append(Note(NoteKind.FAMILY_ASSIGNED, old, f"in {family}, by your synonyms"))
        family = family and apply_synonym(family)
    if family != taxon[2] and order == names.ORDER_OF.get(taxon[2] or ""):
        order = None  # it was implied by the previous family
    if family in names.CURRENT_NAME and synonyms.get(family) != family:
        old, family = family, names.CURRENT_NAME[family]
        notes.append(Note(NoteKind.RENAMED, old, f"now {family}, by the built-in list"))
    return species, genus, family, order and apply_synonym(order)


def _fill_family_from_rows(taxon: Taxon, families: dict[str, set[str]], notes: list[Note]) -> Taxon:
    """Fill a missing family from `families`, which has those of each genus in the catalogue."""
    species, genus, family, order = taxon
    candidates = sorted(families.get(genus or "", ()))
    if genus and len(candidates) > 1:
        notes.append(Note(NoteKind.DISAGREEMENT, genus, f"kept in {' and '.join(candidates)}"))
    elif genus and candidates and not family:
        family = candidates[0]
        notes.append(Note(NoteKind.FAMILY_ASSIGNED, genus, f"in {family}, like its other images"))
    return species, genus, family, order


def _look_up_family(
    taxon: Taxon, synonyms: Mapping[str, str], used: set[str], notes: list[Note]
) -> Taxon:
    """Fill a missing family from the built-in list of genera, or report a conflict with it."""
    species, genus, family, order = taxon
    if not genus:
        return taxon
    if not (listed := names.load_genus_families().get(genus)):
        if match := _find_closest_genus(genus, family):
            detail = f"kept; the closest known genus is {match}"
            notes.append(Note(NoteKind.UNKNOWN_GENUS, genus, detail))
        if not family:
            notes.append(Note(NoteKind.NO_FAMILY, genus, "pair it with one in a synonym table"))
    elif family:
        is_by_synonym = family in (synonyms.get(listed), synonyms.get(genus))
        if names.get_current_family(family) != listed and not is_by_synonym:
            detail = f"kept in {family}; the built-in list has {listed}"
            notes.append(Note(NoteKind.DISAGREEMENT, genus, detail))
    elif species and names.is_non_latin_word(species.split()[-1]):  # "Victoria plum"
        notes.append(Note(NoteKind.NO_FAMILY, species, "it looks like a common name"))
    else:
        family = _rename_taxon((None, None, listed, None), None, synonyms, used, notes)[2]
        notes.append(Note(NoteKind.FAMILY_ASSIGNED, genus, f"in {family}, by the built-in list"))
    return species, genus, family, order


@cache
def _index_genera() -> dict[str, list[str]]:
    """Return the known genera for each family, each initial and each suffix."""
    index = defaultdict(list)
    for genus, family in names.load_genus_families().items():
        for key in (family, genus[0], genus[-_SUFFIX_LENGTH:]):
            index[key].append(genus)
    return dict(index)


@cache
def _find_closest_genus(genus: str, family: str | None) -> str | None:
    """Return "Genus (Family)" for the known genus closest to `genus`, within `family` if given."""
    # Requiring the same initial or suffix avoids a comparison with every genus.
    keys = [names.get_current_family(family)] if family else [genus[0], genus[-_SUFFIX_LENGTH:]]
    candidates = [name for key in keys for name in _index_genera().get(key, ())]
    match = process.extractOne(
        genus, candidates, scorer=OSA.distance, score_cutoff=_MAX_EDIT_DISTANCE
    )
    return f"{match[0]} ({names.load_genus_families()[match[0]]})" if match else None


def _fill_order(taxon: Taxon, orders: dict[str, set[str]], notes: list[Note]) -> Taxon:
    """Fill a missing order from `orders`, which has those given for each family, or from APG IV."""
    species, genus, family, order = taxon
    if not family:
        return taxon
    apg_order = names.ORDER_OF.get(names.get_current_family(family))
    given_orders = sorted(orders.get(family, ()))
    order = order or (given_orders[0] if len(given_orders) == 1 else apg_order)
    if apg_order and order != apg_order:
        notes.append(Note(NoteKind.ORDER_KEPT, family, f"{order} as given; APG IV has {apg_order}"))
    if family not in names.FAMILIES:
        notes.append(Note(NoteKind.UNKNOWN_FAMILY, family, _describe_closest_family(family)))
    return species, genus, family, order


@cache
def _describe_closest_family(family: str) -> str:
    """Return the detail of the note on an unknown `family`."""
    match = difflib.get_close_matches(family, sorted(names.FAMILIES), n=1)
    return f"kept; the closest known name is {match[0]}" if match else "kept; no name is close"
