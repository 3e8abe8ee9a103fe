"""Reading of an image tree, in which directory and file names are the only metadata.

A directory is identified by its `Parts`: the components of its path below the root.
"""

import os
import re
import unicodedata
from collections import defaultdict, deque
from collections.abc import Collection, Sequence
from functools import lru_cache
from itertools import pairwise
from pathlib import Path

lazy import pandas as pd

from leafkit._io import is_output_directory, list_output_files
from leafkit.data import names
from leafkit.data.images import IMAGE_SUFFIXES, UNREADABLE_SUFFIXES
from leafkit.data.names import is_binomial, is_generic_name, is_species_name, strip_markup
from leafkit.data.notes import Note, NoteKind
from leafkit.errors import InputError
lazy from leafkit.data.tables import decode_text

_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx")
MAX_FILES = 2_000_000
SPLIT_LISTS = {"train": "TrainImages.txt", "test": "TestImages.txt"}  # as in MIT Indoor
_SYSTEM_FILE = re.compile(
    r"(?i)\.|(?:__macosx|thumbs\.db|desktop\.ini|@eadir|system volume information)$"
)
_RECYCLE_BIN = re.compile(
    r"(?i)[#$@]recycle(?:\.bin)?|recycle[rd]|recycle[ _.]?bin|(?:network )?trash(?: folder|box)?"
    r"|[#@~](?:recently-)?snapshots?|lost\+found"
)
_SPLIT_NAMES = {"train", "training", "test", "testing", "val", "valid", "validation", "dev"}
_CACHE_SIZE = 2**12  # directory names
_TWO_WORDS = re.compile(r"[^\W\d_]{3}[\s_.-]*[^\W\d_]{2}")
_MIN_BINOMIAL_FRACTION = 0.7  # of names; Latin has endings that `is_binomial` does not know
_MIN_CANDIDATE_FRACTION = 0.1  # of files; fewer Latin-like names are a coincidence

type Parts = tuple[str, ...]
type Metadata = dict[Parts, dict[str, str]]  # the catalogue columns that each directory sets


def read_directory(root: Path, notes: list[Note], encoding: str | None = None) -> pd.DataFrame:
    """List the images of a directory tree, with the metadata in its directory names.

    Parameters
    ----------
    root : Path
        The directory to search, with its subdirectories.
    notes : list of Note
        Receives a note for each skipped file or directory.
    encoding : str, optional
        The codec of the files `SPLIT_LISTS`.

    Returns
    -------
    DataFrame of shape (n_images, n_columns)
        `path`, and those of `label`, `split`, `lineage` and the taxonomic ranks that are known.
    """
    files, table_paths = [], []
    for parts, name in _list_files(root, notes):
        if (lowercase_name := name.lower()).endswith(IMAGE_SUFFIXES):
            files.append((parts, name))
        elif lowercase_name.endswith(_TABLE_SUFFIXES):
            table_paths.append(root.joinpath(*parts, name))
            _add_skip_note(notes, (*parts, name), "to use a table, give it as the source")
        elif lowercase_name.endswith(UNREADABLE_SUFFIXES):
            reason = "an unsupported image format: export it as TIFF or JPEG"
            _add_skip_note(notes, (*parts, name), reason)
        elif name not in SPLIT_LISTS.values():
            _add_skip_note(notes, (*parts, name), "not an image format")
    if not files:
        hint = f". To read the table there, give its name: {table_paths[0]}" if table_paths else ""
        raise InputError(f"{root} holds no images ({', '.join(IMAGE_SUFFIXES)}){hint}")
    metadata = _assign_labels(list(dict.fromkeys(parts for parts, _ in files)))
    root_parts = (root.name,) if root.name.isalpha() else ()  # "Rosaceae", not "Rosaceae and more"
    for parts, columns in metadata.items():
        columns |= _parse_directory_taxa((*root_parts, *parts))
    _add_species_without_family(metadata)
    _discard_recurring_names(metadata)
    _add_directory_groups(metadata)
    prefixes = {parts: os.path.join(root, *parts, "") for parts in metadata}  # noqa: PTH118
    rows = [{"path": prefixes[parts] + name, **metadata[parts]} for parts, name in files]
    frame = pd.DataFrame(rows, dtype=object)
    for directory in (root, root.parent):
        if all((directory / name).is_file() for name in SPLIT_LISTS.values()):
            keys = [unicodedata.normalize("NFC", "/".join((*p[-1:], name))) for p, name in files]
            return _apply_split_lists(frame, keys, directory, notes, encoding)
    return frame


def find_catalog_table(root: Path) -> Path | None:
    """Find the table that describes a directory.

    Parameters
    ----------
    root : Path
        The directory. Its subdirectories are not searched.

    Returns
    -------
    Path or None
        The table named `catalog` or `catalogue`, if there is one.
    """
    file_names = [stem + suffix for stem in ("catalog", "catalogue") for suffix in _TABLE_SUFFIXES]
    paths = sorted(path for path in root.glob("[Cc]*") if path.name.lower() in file_names)
    if len(paths) > 1:
        raise InputError(f"give one of these as the source: {', '.join(map(str, paths))}")
    return paths[0] if paths else None


def list_images(root: Path) -> list[str]:
    """List the images of a directory tree, including formats that cannot be decoded.

    Parameters
    ----------
    root : Path
        The directory to search, with its subdirectories.

    Returns
    -------
    list of str
        The paths, sorted by directory and name.
    """
    suffixes, files = (*IMAGE_SUFFIXES, *UNREADABLE_SUFFIXES), _list_files(root, [])
    return [str(root.joinpath(*p, name)) for p, name in files if name.lower().endswith(suffixes)]


def parse_file_names(paths: Sequence[str], infer_species: bool = True) -> pd.DataFrame:
    """Parse the taxon and specimen in the name of each file.

    Parameters
    ----------
    paths : sequence of str
        The paths of the images.
    infer_species : bool, default True
        Whether names without a family give a species, provided that most are Latin binomials.

    Returns
    -------
    DataFrame of shape (n_paths, 4)
        `family`, `species`, `collection` and `specimen`, with None for missing values.
    """
    stems = [path.rpartition(os.sep)[2].rpartition(".")[0] for path in paths]
    rows = [names.parse_file_name(stem) for stem in stems]
    indices = [index for index, row in enumerate(rows) if infer_species and not row.family]
    candidates = {
        index: name
        for index in indices
        if _TWO_WORDS.search(stems[index])
        and re.match(r"[^\W\d_]{3,} \D", name := _normalize_name(stems[index]))
        and not is_generic_name(name.partition(" ")[0])
    }
    has_enough = len(candidates) >= _MIN_CANDIDATE_FRACTION * len(indices)
    if has_enough and _are_mostly_binomials(candidates.values()):
        for index, name in candidates.items():
            if is_species_name(name):
                rows[index] = rows[index]._replace(species=names.parse_stem_species(name))
    return pd.DataFrame(rows, dtype=object)


def _add_skip_note(notes: list[Note], parts: Parts, reason: str) -> None:
    """Record that the file or directory `parts` is not read."""
    notes.append(Note(NoteKind.SKIPPED, "/".join(parts), reason, 0))


def _list_files(root: Path, notes: list[Note]) -> list[tuple[Parts, str]]:
    """Return each file's directory and name, sorted, except recycle bins and leafkit's outputs.

    Symbolic links are followed last. A directory with several paths is read once: through the
    one that names a family, else through the one without a link.
    """
    real_root = root.resolve()
    listings: dict[Path, tuple[Parts, bool, list[str]]] = {}  # keyed by the resolved path
    pending: deque[tuple[Parts, bool]] = deque([((), False)])
    file_count = 0
    while pending:
        parts, is_linked = pending.popleft()
        directory = root.joinpath(*parts)
        real_path = directory.resolve() if is_linked else real_root.joinpath(*parts)
        if is_linked and real_root.is_relative_to(real_path):
            _add_skip_note(notes, parts, "a symbolic link to a parent directory")
            continue
        if real_path in listings:
            first, is_first_linked, _ = listings[real_path]
            if _choose_path(root, first, is_first_linked, parts, notes) == first:
                continue
        try:
            is_output = is_output_directory(directory)
            if parts and is_output:
                _add_skip_note(notes, parts, "an output directory of leafkit")
                continue
            with os.scandir(directory) as scan:
                entries = {e.name: e for e in scan if not _SYSTEM_FILE.match(e.name)}
        except OSError as error:
            _add_skip_note(notes, (str(directory),), str(error.strerror))
            continue
        if (file_count := file_count + len(entries)) > MAX_FILES:
            raise InputError(f"{root} holds more than {MAX_FILES:,} files: give a subdirectory")
        outputs = set() if is_output else {path.name for path in list_output_files(directory)}
        file_names = []
        for name, entry in sorted(entries.items()):
            if not (Path(entry).is_dir() if entry.is_symlink() else entry.is_dir()):
                file_names.append(name)
            elif _RECYCLE_BIN.fullmatch(name):
                _add_skip_note(notes, (*parts, name), "a recycle bin or snapshot directory")
            elif entry.is_symlink() or entry.is_junction():
                pending.append(((*parts, name), True))
            else:
                pending.appendleft(((*parts, name), is_linked))
        listings[real_path] = parts, is_linked, [name for name in file_names if name not in outputs]
    return [(parts, name) for parts, _, listing in sorted(listings.values()) for name in listing]


def _choose_path(
    root: Path, first: Parts, is_first_linked: bool, second: Parts, notes: list[Note]
) -> Parts:
    """Return which of two paths to one directory is read, and record the other as skipped."""
    family1, family2 = (_parse_directory_taxa(parts).get("family") for parts in (first, second))
    is_tie = is_first_linked and bool(family1) == bool(family2)
    if is_tie and (family1 or first[0]) != (family2 or second[0]):
        raise InputError(
            f"{root.joinpath(*first)} and {root.joinpath(*second)} are symbolic links to the same "
            f"directory, {root.joinpath(*first).resolve()}, under different classes: remove one"
        )
    kept, skipped = (second, first) if family2 and not family1 else (first, second)
    reason = f"the same directory as {'/'.join(kept)}, through a symbolic link"
    _add_skip_note(notes, skipped, reason)
    return kept


def _assign_labels(directories: list[Parts]) -> Metadata:
    """Use the first level at which `directories` differ as `label`, or as `split` if it is one."""
    nested = [parts for parts in directories if parts]
    depth = 0
    while nested and all(len(p) > depth + 1 and p[depth] == nested[0][depth] for p in nested):
        depth += 1
    level = {parts[depth].lower() for parts in nested}
    is_split = level <= _SPLIT_NAMES and {"train", "test"} <= {n.removesuffix("ing") for n in level}
    columns = ("split", "label") if is_split else ("label",)
    return {parts: dict(zip(columns, parts[depth:], strict=False)) for parts in directories}


@lru_cache(_CACHE_SIZE)
def _normalize_name(name: str) -> str:
    """Return a directory or file name without underscores, serial number or higher taxa."""
    name = names.strip_serial_number(strip_markup(name))
    return names.normalize_binomial(names.split_higher_taxa(name)[1])


@lru_cache(_CACHE_SIZE)
def _parse_directory_family(name: str) -> str | None:
    """Return the family in a directory name, as in "01 Rosaceae" or "Rosa canina (Rosaceae)"."""
    name = names.strip_serial_number(strip_markup(name))
    return names.parse_file_name(re.sub(r"[()\[\],]", " ", name)).family


def _parse_directory_taxa(parts: Parts) -> dict[str, str]:
    """Return the order and family that `parts` name, and the genus or species below the family."""
    taxon: dict[str, str] = {}
    below_family: list[str] = []
    for name in map(strip_markup, parts):
        unnumbered, normalized = names.strip_serial_number(name), _normalize_name(name)
        if unnumbered.capitalize() in names.ORDERS:
            taxon, below_family = {"order": unnumbered}, []
        elif family := _parse_directory_family(name):
            taxon["family"] = family
            is_taxon = is_binomial(normalized) or names.parse_morphospecies_tag(normalized)
            below_family = [normalized] if is_taxon else []
        elif "family" in taxon and not is_generic_name(name):
            # "sp01" is a morphospecies, but a serial number in "sp01 Quercus alba".
            is_tag = names.parse_morphospecies_tag(name) and not is_binomial(normalized)
            below_family.append(name if is_tag else normalized)
    return taxon | _parse_lower_ranks(below_family)


def _parse_lower_ranks(parts: list[str]) -> dict[str, str]:
    """Return the species or genus that the directory names `parts` below a family give."""
    for name in parts:
        if is_species_name(name):
            return {"species": _lower_epithet_case(name)}
    genus_indices = [index for index, name in enumerate(parts) if names.is_genus_name(name)]
    known = (i for i in genus_indices if parts[i].istitle() and names.is_known_genus(parts[i]))
    first_known = next(known, 0)  # earlier names are no genus, as in "Kew/Quercus"
    genus_indices = [index for index in genus_indices if index >= first_known]
    for index in genus_indices:
        genus, epithet, next_name = [*parts[index:], "", ""][:3]
        genus = genus.capitalize()
        if epithet.istitle() and next_name.islower() and is_binomial(f"{epithet} {next_name}"):
            continue  # "Kew/Quercus/alba"
        name = f"{genus} {re.sub(rf'^{genus[0]}[. ]+', '', epithet)}"
        is_species = is_binomial(name) if " " in epithet else is_species_name(name)
        if is_species and not names.is_higher_taxon(epithet):
            return {"genus": genus, "species": _lower_epithet_case(name)}
    return {"genus": parts[genus_indices[0]].capitalize()} if genus_indices else {}


def _lower_epithet_case(name: str) -> str:
    """Lower the case of the second word of a species, so that it is not taken for an author."""
    return re.sub(r"^(\S+ )([A-Za-z]{4,})\b(?!\.)", lambda m: m[1] + m[2].lower(), name)


def _add_species_without_family(metadata: Metadata) -> None:
    """Read as species each directory level, or genus/epithet pair, that is mostly Latin."""
    levels: dict[tuple[bool, int], dict[Parts, str]] = defaultdict(dict)  # (is_pair, depth)
    for parts, columns in metadata.items():
        if "family" not in columns:
            normalized = [_normalize_name(name) for name in parts if not is_generic_name(name)]
            for depth, name in enumerate(normalized):
                levels[False, depth][parts] = name
            for depth, (genus, epithet) in enumerate(pairwise(normalized)):
                is_pair = genus.isalpha() and epithet.islower()
                levels[True, depth][parts] = f"{genus} {epithet}" if is_pair else ""
    for _, level in sorted(levels.items()):
        if _are_mostly_binomials(set(level.values())):
            for parts, name in level.items():
                if is_species_name(name):
                    metadata[parts].setdefault("species", _lower_epithet_case(name))


@lru_cache(_CACHE_SIZE)
def _split_words(name: str) -> tuple[str, ...]:
    """Return the words of `name` in lower case, without punctuation."""
    return tuple(re.findall(r"[^\W_]+", strip_markup(name).casefold()))


def _add_directory_groups(metadata: Metadata) -> None:
    """Set the `lineage` of each directory below a class to "class/first subdirectory", in place.

    The class is the family directory, or else the label. Generic names, such as "images" and
    "upper", and a name that is the only subdirectory of every class, are ignored.
    """
    classes: dict[Parts, str] = {}
    groups: dict[Parts, list[str]] = {}  # the candidate subdirectories, outermost first
    spellings: dict[tuple[str, ...], str] = {}
    for parts in (parts for parts, columns in metadata.items() if "label" in columns):
        families = [_parse_directory_family(name) for name in parts]
        label_index = parts.index(metadata[parts]["label"])
        index = next((index for index, family in enumerate(families) if family), label_index)
        class_name = (families[index] or "").capitalize() or parts[index]
        classes[parts], groups[parts] = names.get_current_family(class_name), []
        for name in parts[index + 1 :]:
            spelling = spellings.setdefault(words := _split_words(name), name)
            if not all(word in _split_words(class_name) or is_generic_name(word) for word in words):
                groups[parts].append(spelling)
    if len(set(classes.values())) > 1:
        while all(groups.values()) and len({group[0] for group in groups.values()}) == 1:
            groups = {parts: group[1:] for parts, group in groups.items()}
    for parts, group in groups.items():
        if group:
            metadata[parts]["lineage"] = f"{classes[parts]}/{group[0]}"


def _discard_recurring_names(metadata: Metadata) -> None:
    """Remove a non-Latin genus or species that recurs under several families, in place."""
    families = defaultdict(set)
    for columns in metadata.values():
        for name in (columns.get("genus"), columns.get("species")):
            families[name].add(names.get_current_family(columns.get("family", "").capitalize()))
    for columns in metadata.values():
        species = columns.get("species", "")
        if not (is_binomial(species) or names.is_genus_name(species.partition(" ")[0].lower())):
            for rank in ("genus", "species"):
                if rank in columns and len(families[columns[rank]]) > 1:
                    del columns[rank]


def _are_mostly_binomials(candidates: Collection[str]) -> bool:
    """Return whether most `candidates` are binomials, of at least two species.

    A single name with many serial numbers comes from a camera or a scanner.
    """
    binomials = [name for name in candidates if is_binomial(name)]
    species = (names.parse_taxon(name.lower())[1] for name in binomials)
    is_latin = len(binomials) >= _MIN_BINOMIAL_FRACTION * len(candidates)
    return is_latin and any(first != second for first, second in pairwise(species))


def _apply_split_lists(
    frame: pd.DataFrame, keys: list[str], directory: Path, notes: list[Note], encoding: str | None
) -> pd.DataFrame:
    """Set `split` from the lists in `directory`. `keys` has each row's "class/file.jpg" in NFC."""
    splits: dict[str, str] = {}
    list_names = " and ".join(SPLIT_LISTS.values())
    for split, name in SPLIT_LISTS.items():
        text = decode_text(directory / name, encoding, notes)
        for line in unicodedata.normalize("NFC", text).splitlines():
            key = "/".join(line.strip().replace("\\", "/").split("/")[-2:])
            if key and splits.setdefault(key, split) != split:
                raise InputError(f"{key} is in both {list_names} in {directory}")
    if splits.keys().isdisjoint(keys):
        _add_skip_note(notes, (list_names,), "they name no image here")
        return frame
    for key in sorted(splits.keys() - set(keys)):
        notes.append(Note(NoteKind.SKIPPED, key, f"in {SPLIT_LISTS[splits[key]]}, but absent"))
    return frame.assign(split=[splits.get(key) for key in keys])
