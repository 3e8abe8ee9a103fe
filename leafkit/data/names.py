"""Parsing of scientific names, and of the taxa and specimen numbers in file names.

`families.csv` lists the families of vascular plants. A flowering plant family has its `order` in
APG IV (2016), Botanical Journal of the Linnean Society 181: 1-20. An old or alternative family has
its `current_family`. Gymnosperms, ferns and lycophytes have neither.

Each line of `genera.txt` holds a current family, then its genera; see `genera.LICENSE.txt` and
`tools/build_genera.py`. Epithets and unlisted genera are recognised by their Latin endings.
"""

import csv
import re
import unicodedata
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

# Read with `csv`, because `leafkit identify` imports this module and does not need pandas.
_FAMILY_CSV = Path(__file__).with_name("families.csv").read_text("utf-8")
_, *_FAMILY_ROWS = csv.reader(_FAMILY_CSV.splitlines())
ORDER_OF = {family: order for family, order, _ in _FAMILY_ROWS if order}
CURRENT_NAME = {family: current for family, _, current in _FAMILY_ROWS if current}
FAMILIES = frozenset(family for family, _, _ in _FAMILY_ROWS)  # current, old and alternative
ORDERS = frozenset(ORDER_OF.values())

_CACHE_SIZE = 2**16  # names; a collection repeats each one for many images
_TIMES = "\N{MULTIPLICATION SIGN}"
_WORD = r"[^\W\d_]+(?:-[^\W\d_]+)*"
_FAMILY_ENDING = re.compile(r"(?:a[ae]?c+[ae]{2,4}|ceae)$")  # -aceae and its common misspellings
_FAMILY_HINT = re.compile(r"(?i)c[ae]{2}|ae")  # a cheap test that rejects most file names
_GENUS = re.compile(rf"(?:(?i:cf|aff)\.\s*|(?:cf|aff)\s*(?=[A-Z])|[xX] |[?{_TIMES}]\s*)?({_WORD})")
_EPITHET = re.compile(rf"\W*?(?:(?i:cf|x)[.\s]+|{_TIMES}\s*)?((?:(?i:st)\.-)?{_WORD})(\.?)")
_BINOMIAL = re.compile(
    rf"\s*(?:[x{_TIMES}][\s_]+)?([^\W\d_]{{3,}})[\s_]+(?:\([a-z]+\) )?"
    rf"(?:(?:x|cf\.?|aff\.?)[\s_]+|{_TIMES}[\s_]*)?(sp(?=[a-z]?(?![a-z]))|{_WORD})"
)
_PLAIN_BINOMIAL = re.compile(
    rf"(([A-Z][a-z]{{2,}}) ([a-z]{{4,}}))(?: (?!\(\w+ [a-z]{{3}})[(A-Z][^x{_TIMES}]*)?"
)
_OTHER_PARENT = re.compile(rf"\s[x{_TIMES}]\s+(?:[A-Z][a-z]*\.?\s+)?([a-z][a-z-]+)")
_LATIN_EPITHET = re.compile(
    r"[a-z-]{2,}(?:a|ae|us|um|is|i|[ae]ns|ense|oides|[aei]x|ur|lor|[aj]or|ale)"
)
_LATIN_GENUS = re.compile(r"[a-z]{2,}(?:a|us|um|is|on|[aeoy]s|[aeiy]x)|acer|piper|ginkgo|aloe")
# Endings such as those of suber, negundo and campestre are evidence only after a Latin genus.
_RARE_EPITHET = re.compile(r"[a-z-]{2,}(?:[aeoy]s|er|on|[oux]|ile|re|ne|me|ar|en|eb|an|am)")
_ANY_LATIN_GENUS = "acer"  # lets `_has_latin_ending` accept the rare endings
_NO_EPITHET = re.compile(
    "sp|spp|ssp|msp|spec|species|morphospecies|subsp|subg|sect|var|cv|cf|aff|indet|unknown|hybrid"
    "|de|del|den|der|du|ex|et|la|le|van|von|."  # these start an author's name
)
# Words for a view, a file format or a processing stage: they identify no group of plants.
_GENERIC_WORDS = (
    "dscn?|dscf|img|image|photo|photograph|foto|pic|picture|scan|scanned|slide|sample|specimen"
    "|sheet|leaf|leaves|cleared|left|right|upper|lower|front|back|top|bottom|copy|new|old|test"
    "|train|training|testing|val|valid|validation|adaxial|abaxial|dorsal|ventral|side|surface"
    "|underside|upperside|view|raw|original|crop|cropped|resized|edited|processed|prepared|mask"
    "|segmented|thumb|thumbnail|jpe?g|png|tiff?|heic|rgb|colou?r|gr[ae]y|gr[ae]yscale|bw|file"
    "|data|dataset|all|dcim|high|low|hi|res|[0-9]+(?:dpi|px)"
)
_GENERIC_WORD = re.compile(rf"(?i)(?:{_GENERIC_WORDS})s?")
# The end of "alba-leaf" and "alba-copy", but not of "crus-galli".
_FILE_NAME_SUFFIX = re.compile(rf"(?:-(?:{_GENERIC_WORDS})s?|(?<=[a-z]{{3}})-[a-z]{{1,2}})+$")
_ENGLISH_WORDS = (
    "alder|apple|ash|aspen|bay|beech|birch|cedar|cherry|creeper|elder|elm|fir|holly|ivy|lime|linden"
    "|maple|oak|pine|poplar|rose|willow|tree|shrub|plant|red|white|black|green|yellow|batch|box"
    "|camera|field|folder|garden|group|herbarium|lab|plot|set|site|area|misc|other|extra|unsorted"
    "|unknown|unidentified|various|healthy|diseased|young|adult|juvenile|mature|dry|dried|fresh"
    "|sun|shade|spring|summer|autumn|winter|north|south|east|west|one|two|three|morphotype|species"
    "|plum|pear|spruce|larch|laurel|lily|flower|grape|fern|palm|hazel|walnut|hickory|cypress|gum"
    "|chestnut|buckeye|sycamore|hemlock|juniper|fig|vine|bush|grass|bean|park|lake|river|street"
)
_NON_LATIN_WORD = re.compile(rf"(?i)(?:{_GENERIC_WORDS}|{_ENGLISH_WORDS})s?(?![a-z])")
_FAMILIES_AND_ORDERS = FAMILIES | ORDERS | {name.replace("aceae", "ales") for name in FAMILIES}
_HIGHER_TAXON = re.compile(
    r"[A-Za-z]+oideae|[A-Z][a-z]+(?:eae|inae|idae)"
    r"|(?i:(?:tracheo|magnolio|spermato|pterido|pino|conifero|strepto)phyta)"
    r"|(?i:(?:magnoli|lili|pin|polypodi|equiset)opsida)"
    r"|(?i:plantae|(?:angio|gymno)sperm(?:s|ae)?|(?:eudi|di|mono)cots?|rosids|asterids)"
)
_SERIAL_NUMBER = re.compile(  # "01 ", "2. ", "(3) ", "A04-", "No. 5 ", "06"
    r"(?>[(\[#]?(?:(?i:no|nr|img|image|dsc|scan|photo)[.-]? ?|[A-Za-z]{1,5})?"
    r"\d+(?:[a-z](?![a-z]))?[\s.,:)\]-]*)+(?=[^\W\d_])"
)
_LEADING_WORD = re.compile(r"([A-Za-z]+)(?!\w)[\s.,:;>/|-]*")
_JOINED_BINOMIAL = re.compile(r"^([A-Za-z]{3,})[-.](?=[A-Za-z]{2})|^([A-Z][a-z]{2,})(?=[A-Z][a-z])")
_SUBGENUS = re.compile(r" \((?:subg\.? |sect\.? )?[A-Z][a-z]+\)(?= [a-z]{3})")
_MORPHOSPECIES = re.compile(
    r"[\s.-]*(?:(?i:morphospecies|species|spec|m?sp)(?![A-Za-z])|sp(?=[A-Z]\b))[\s.#-]*(.*)"
)
_FILE_NAME_TAG = re.compile(r"(?i)sp\.?[^\W_]{1,2}\b|\bsp\.? (?:[a-z]\b|\d\d? \(?\d)")
_MAX_TAG_LENGTH = 2  # characters of a morphospecies tag in a file name
_INFRASPECIFIC = re.compile(
    r"[\s.](?i:subsp|ssp|subspecies|var|variety|forma|fo?|cv)[.\s]+(?!ex |et )([^\W\d_]{3,})"
    r"|\s['\"\u2018]([^'\"\u2019]+)"
)
# The collection and specimen number in the file names of Wilf et al. 2016 and 2021.
_WILF_2016 = re.compile(r"(?P<number>[^{]*?)\s*\{(?P<collection>[^}]+)\}")
_WILF_2021 = re.compile(
    r"(?:^|_)(?P<collection>Axelrod|Florissant|Hickey|NMNS|Wing|Wolfe)_"
    r"(?:(?P=collection)_)?(?P<number>(?:[A-Z]+[_-]?)?\d.*)"
)
_COLLECTION_ALIASES = {"WolfeUSGS": "Wolfe", "AxelrodUCMP": "Axelrod"}


class FileNameFields(NamedTuple):
    """The fields of a file name, None where absent. `species` may be "Genus sp."."""

    family: str | None = None
    species: str | None = None
    collection: str | None = None
    specimen: str | None = None


_NO_FIELDS = FileNameFields()


def get_current_family(family: str) -> str:
    """Look up the current name of a family.

    Parameters
    ----------
    family : str
        A capitalised family name.

    Returns
    -------
    str
        The family that includes or replaces `family`; otherwise `family` itself.
    """
    return CURRENT_NAME.get(family, family)


@cache
def load_genus_families() -> dict[str, str]:
    """Read the built-in list of the genera of vascular plants.

    Returns
    -------
    dict of str to str
        The current family of each capitalised genus. Callers share it, and must not modify it.
    """
    lines = Path(__file__).with_name("genera.txt").read_text("utf-8").splitlines()
    return {genus: family for family, *genera in map(str.split, lines) for genus in genera}


def is_known_genus(word: str) -> bool:
    """Return whether `word`, in any case, is in the built-in list of genera."""
    return word.capitalize() in load_genus_families()


def normalize_text(text: str) -> str:
    """Normalize Unicode and whitespace.

    Parameters
    ----------
    text : str
        Any text.

    Returns
    -------
    str
        `text` in normal form NFKC, with single spaces between words.
    """
    return " ".join(unicodedata.normalize("NFKC", text).split())


def strip_markup(text: str) -> str:
    """Remove underscores, enclosing double quotes, and HTML or Markdown italics.

    Parameters
    ----------
    text : str
        A scientific name as written.

    Returns
    -------
    str
        The name as normalized plain text.
    """
    text = normalize_text(re.sub(r"</?[A-Za-z]+>|[*_\u200b\ufeff]", " ", text))
    return text.replace('"', "").strip() if text.startswith('"') else text


def is_generic_name(name: str) -> bool:
    """Test for a name such as "Upper side", which identifies no group of plants.

    Parameters
    ----------
    name : str
        A taxon, directory or file name.

    Returns
    -------
    bool
        Whether every word describes a view, a file format or a processing stage.
    """
    return all(map(_GENERIC_WORD.fullmatch, re.findall(r"[^\W_]+", name)))


def is_higher_taxon(word: str) -> bool:
    """Test for a known family, or a name such as that of a subfamily or an order.

    Parameters
    ----------
    word : str
        One word.

    Returns
    -------
    bool
        Whether `word` names a rank above the genus.
    """
    name = word.capitalize()  # lower-case "coriaceae" is no family, but a misspelt epithet
    return name in _FAMILIES_AND_ORDERS or bool(_HIGHER_TAXON.fullmatch(word))


@lru_cache(_CACHE_SIZE)
def is_non_latin_word(word: str) -> bool:
    """Test for an English word, such as "Red", that cannot be a genus.

    Parameters
    ----------
    word : str
        One word.

    Returns
    -------
    bool
        Whether `word` is in the built-in list.
    """
    return bool(_NON_LATIN_WORD.fullmatch(word))


def is_genus_name(word: str) -> bool:
    """Test whether a word can be a genus.

    Parameters
    ----------
    word : str
        One word.

    Returns
    -------
    bool
        Whether `word` is capitalised, a known genus or has a Latin ending, and is neither English
        nor a higher taxon.
    """
    has_genus_form = re.fullmatch(r"[A-Z][a-z]{2,}", word) or _is_latin_genus(word.lower())
    return bool(has_genus_form) and not _NON_LATIN_WORD.match(word) and not is_higher_taxon(word)


def strip_serial_number(name: str) -> str:
    """Remove a leading serial number, date or code, as in "01 Quercus alba".

    Parameters
    ----------
    name : str
        A taxon, directory or file name.

    Returns
    -------
    str
        The rest of `name`.
    """
    match = _SERIAL_NUMBER.match(name)
    return name[match.end() :] if match else name


def split_higher_taxa(name: str) -> tuple[str | None, str]:
    """Separate the leading names above the genus from the rest of a name.

    Parameters
    ----------
    name : str
        A taxon, directory or file name.

    Returns
    -------
    tuple of (str or None, str)
        The family among the leading names, and the text after them.
    """
    family = None
    while (match := _LEADING_WORD.match(name)) and _is_above_genus(match[1]):
        family = match[1] if is_family(match[1]) else family
        name = name[match.end() :]
    return family, name


def normalize_binomial(name: str) -> str:
    """Rewrite "01 Quercus-alba", "QuercusAlba" or "Oak (Quercus alba)" as "Quercus alba".

    Parameters
    ----------
    name : str
        A taxon, directory or file name.

    Returns
    -------
    str
        Text that starts with the binomial, or `name` if it contains none.
    """
    match = re.search(r"\(([A-Z][a-z]+ [a-z][^()]+)\)", name)  # "White oak (Quercus alba)"
    if match and is_binomial(match[1]) and not is_binomial(name):
        return match[1]
    if re.match(r"[A-Za-z]{3,} [a-z]{3}", name):
        return name
    if (match := re.match(r"[A-Z][a-z]+-[a-z]+ ([a-z]+)", name)) and _LATIN_EPITHET.fullmatch(
        match[1]
    ):
        return name  # a hyphenated genus, such as Neo-uvaria
    candidate = _JOINED_BINOMIAL.sub(r"\1\2 ", strip_serial_number(name), count=1)
    return candidate if candidate != name and is_binomial(candidate) else name


def parse_morphospecies_tag(text: str) -> str | None:
    """Parse the tag that follows a leading "sp.".

    Parameters
    ----------
    text : str
        The text after a genus, such as "sp. 01 (2)" or "sp. Red Creek".

    Returns
    -------
    str or None
        The tag, such as "1" or "Red Creek".
    """
    if not (match := _MORPHOSPECIES.match(text)):
        return None
    tag = re.sub(r"\(.*|\s-\s.*|['\"\u2018\u2019]", "", match[1]).strip()
    if not tag and (phrase := re.match(r"\(([^)]{4,})\)", match[1])):
        tag = phrase[1]  # a voucher, "sp. (A.Smith 12)", unlike the suffixes "(2)" and "(CS)"
    if code := re.match(r"0*(\d+[A-Za-z]?|[A-Za-z]\d*)(?![\w.])", tag):
        return code[1].upper()
    is_empty = is_generic_name(tag) or re.fullmatch(r"(?i)(?:indet|unknown|nov|l)\.?", tag)
    return None if is_empty or is_higher_taxon(tag) else tag


def parse_infraspecific_name(text: str) -> str | None:
    """Parse the name of a subspecies, variety or cultivar.

    Parameters
    ----------
    text : str
        A scientific name as written.

    Returns
    -------
    str or None
        "Genus epithet subepithet", or None if `text` has no rank below the species.
    """
    genus, species = parse_taxon(text)
    text = strip_markup(text)
    if genus and (match := _INFRASPECIFIC.search(text)):
        return f"{species or genus} {(match[1] or match[2]).lower()}"
    words = text.split()
    if species and len(words) > 2 and " ".join(words[:2]).capitalize() == species:
        return f"{species} {words[2]}" if _has_latin_ending(_ANY_LATIN_GENUS, words[2]) else None
    return None


def is_genus_only(text: str) -> bool:
    """Test for a name without an epithet.

    Parameters
    ----------
    text : str
        A scientific name as written.

    Returns
    -------
    bool
        Whether `text` is a genus alone, or with "sp.", an authority or a cultivar.
    """
    if not (genus_match := _GENUS.match(text)):
        return False
    rest = text[genus_match.end() :]
    second_word = re.match(r"\W*([a-z]+)", rest.lower())
    has_no_epithet = second_word and (
        _NO_EPITHET.fullmatch(second_word[1]) or is_higher_taxon(second_word[1])
    )
    return bool(has_no_epithet or re.fullmatch(r"\W*|\s[(\'\"\u2018].*|\s[A-Z].*[.&,].*", rest))


@lru_cache(_CACHE_SIZE)
def is_family(word: str) -> bool:
    """Test whether a word has the form of a family name.

    Parameters
    ----------
    word : str
        One word.

    Returns
    -------
    bool
        Whether `word` ends in "ceae", or is a known family with a correct or misspelt ending.
    """
    word = word.capitalize()
    corrected = _FAMILY_ENDING.sub("aceae", word)  # counts only if known: Echinacea is a genus
    return (word.isalpha() and word.endswith("ceae")) or corrected in FAMILIES


def parse_plain_binomial(text: str) -> tuple[str, str] | None:
    """Parse a name that needs no cleaning; the fast path of `parse_taxon`.

    Parameters
    ----------
    text : str
        A scientific name as written.

    Returns
    -------
    tuple of (str, str) or None
        The genus and species if `text` is exactly "Genus epithet" and an optional authority.
    """
    match = _PLAIN_BINOMIAL.fullmatch(text)
    if not match or _is_above_genus(match[2]) or is_non_latin_word(match[2]):
        return None
    is_epithet = not (_NO_EPITHET.fullmatch(match[3]) or is_higher_taxon(match[3]))
    return (match[2], match[1]) if is_epithet else None


def parse_taxon(text: str) -> tuple[str | None, str | None]:
    """Parse a scientific name.

    Authorities, varieties, cultivars and a leading hybrid sign are dropped, and "cf." counts as the
    species that it is compared with. "sp." and "aff." name no species, but "sp. 1" names a
    morphospecies.

    Parameters
    ----------
    text : str
        A scientific name as written.

    Returns
    -------
    tuple of (str or None, str or None)
        The genus, and the species as "Genus epithet".
    """
    text = strip_markup(text)
    text = text.capitalize() if text.isupper() else text
    if not (genus_match := _GENUS.match(text)) or _is_above_genus(genus_match[1]):
        return None, None
    genus, rest = genus_match[1].capitalize(), text[genus_match.end() :]
    if subgenus := _SUBGENUS.match(rest):
        rest = rest[subgenus.end() :]
    if tag := parse_morphospecies_tag(rest):
        return genus, f"{genus} sp. {tag}"
    if not (match := _EPITHET.match(rest)):
        return genus, None
    word, epithet = match[1], match[1].lower()
    is_cultivar_or_author = rest.lstrip()[0] in "('\"\N{LEFT SINGLE QUOTATION MARK}" or (
        word[0].isupper() and (match[2] or not _has_latin_ending(genus.lower(), epithet))
    )
    if is_cultivar_or_author or _NO_EPITHET.fullmatch(epithet) or is_higher_taxon(word):
        return genus, None
    epithet = _FILE_NAME_SUFFIX.sub("", epithet)
    other = _OTHER_PARENT.search(rest, match.end())
    return genus, f"{genus} {epithet}" + (f" {_TIMES} {other[1]}" if other else "")


def is_binomial(text: str) -> bool:
    """Test for a Latin binomial. Other words can pass, so callers require many such names.

    Parameters
    ----------
    text : str
        A taxon, directory or file name.

    Returns
    -------
    bool
        Whether `text` starts with a genus, followed by "sp" or an epithet with a Latin ending.
    """
    if not (match := _BINOMIAL.match(text.lower())) or _NON_LATIN_WORD.match(match[1]):
        return False
    return match[2] == "sp" or _has_latin_ending(match[1], match[2])


def is_species_name(name: str) -> bool:
    """Test a name where a species is expected, less strictly than `is_binomial`.

    Parameters
    ----------
    name : str
        A taxon, directory or file name.

    Returns
    -------
    bool
        Whether `name` can be a species.
    """
    match = _BINOMIAL.match(name.lower())
    if not match or any(map(_NON_LATIN_WORD.match, match.groups())):
        return False
    has_genus = _is_latin_genus(match[1]) or re.match(r"[A-Z][a-z-]+ [a-z]{3}", name)
    return bool(has_genus) or is_binomial(name)


@lru_cache(_CACHE_SIZE)
def parse_stem_species(stem: str) -> str | None:
    """Parse the species that starts a file name, after any serial number.

    Parameters
    ----------
    stem : str
        A file name without extension and family.

    Returns
    -------
    str or None
        The species, or "Genus sp.".
    """
    name = normalize_binomial(strip_markup(stem))
    if _NON_LATIN_WORD.match(name):
        return None
    name = re.sub(r"(?<=[a-z]{3})\. ", " ", name) if name.istitle() else name
    genus, species = parse_taxon(name.lower() if name.istitle() and is_species_name(name) else name)
    if species and _NON_LATIN_WORD.fullmatch(species.split()[1]):
        species = None
    if species and " sp. " in species:
        # The number in "Inga_sp_1" may count images. It is a tag in "Inga_sp1" and "Inga_sp_1_03".
        is_short = len(species.partition(" sp. ")[2]) <= _MAX_TAG_LENGTH
        species = species if is_short and _FILE_NAME_TAG.search(name) else None
    return species or (genus and f"{genus} sp.")


def parse_file_name(stem: str) -> FileNameFields:
    """Parse a file name of the form `Family_Genus_epithet_...`.

    Parameters
    ----------
    stem : str
        A file name without extension.

    Returns
    -------
    FileNameFields
        No field is set without a family. The collection and specimen are set only if `stem` follows
        the naming scheme of Wilf et al. 2016 or 2021.
    """
    if not _FAMILY_HINT.search(stem):
        return _NO_FIELDS
    words = re.split(r"\s*_[\s_]*" if "_" in stem else r"\s+" if " " in stem else "-", stem.strip())
    index, words = 0, [word for word in words if word != "-"] or [""]
    if not is_family(words[0]):
        words[0] = strip_serial_number(words[0])
        index = next((index for index, word in enumerate(words) if is_family(word)), -1)
        # After the first word, "rosacea" is an epithet and not a misspelt family.
        if index < 0 or (index and not is_higher_taxon(words[index])):
            return _NO_FIELDS
    family, prefix, words = words[index], " ".join(words[:index]), words[index + 1 :]
    if prefix and is_binomial(normalize_binomial(prefix)):  # "Quercus_alba_Fagaceae_1"
        return FileNameFields(family, parse_stem_species(prefix))
    if prefix and not prefix[-1].isdigit() and not all(map(_can_precede_family, prefix.split())):
        return _NO_FIELDS  # "not Rosaceae"
    while words and _is_above_genus(words[0]) and not is_family(words[0]):
        del words[0]
    rest = "_".join(words)
    collection = specimen = None
    if match := _WILF_2016.match(rest):
        rest, _, number = match["number"].rpartition("_")
        collection = _COLLECTION_ALIASES.get(match["collection"], match["collection"])
        if re.search(r"\d", number):
            specimen = re.sub(r"(?<=\d)[a-z]$", "", number)
    elif match := _WILF_2021.search(rest):
        rest, collection = rest[: match.start()], match["collection"]
        specimen = re.split(r"(?<=\d)(?!\d)", match["number"])[0]
    # "Rosaceae_IMG_0001" and "Rosaceae_Scan_12" name no genus.
    has_genus = re.match(r"(?:cf\.?_?)?[A-Z][a-z-]+_(?!\d)", rest)
    has_taxon = has_genus or is_binomial(normalize_binomial(strip_markup(rest)))
    return FileNameFields(
        family, parse_stem_species(rest) if has_taxon else None, collection, specimen
    )


def _is_latin_genus(word: str) -> bool:
    """Return whether lower-case `word` has the ending of a genus, or is a known genus."""
    return bool(_LATIN_GENUS.fullmatch(word)) or is_known_genus(word)


def _has_latin_ending(genus: str, epithet: str) -> bool:
    """Return whether lower-case `epithet` has the form of an epithet of lower-case `genus`."""
    is_rare_form = _RARE_EPITHET.fullmatch(epithet) and _is_latin_genus(genus)
    return bool(is_rare_form or _LATIN_EPITHET.fullmatch(epithet)) and not _NON_LATIN_WORD.match(
        epithet
    )


@lru_cache(_CACHE_SIZE)
def _is_above_genus(word: str) -> bool:
    """Return whether `word` is a family, even a misspelt one, or another higher taxon."""
    return is_family(word) or is_higher_taxon(word)


def _can_precede_family(word: str) -> bool:
    """Return whether `word` may come before the family in a file name."""
    return word.lower() == "family" or is_generic_name(word) or is_higher_taxon(word)
