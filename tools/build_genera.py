"""Write leafkit/data/genera.txt from taxonlookup's table: `build_genera.py GENERA_CSV`."""

import csv
import sys
from collections import defaultdict
from pathlib import Path

from rapidfuzz import process
from rapidfuzz.distance import OSA

from leafkit.data.names import FAMILIES, get_current_family

OUTPUT_PATH = Path(__file__).parents[1] / "leafkit" / "data" / "genera.txt"
FAMILY_NAMES = {
    "Anarthriaceae": "Restionaceae",
    "Batidaceae": "Bataceae",
    "Centrolepidaceae": "Restionaceae",
    "Haptanthaceae": "Buxaceae",
    "Isoëtaceae": "Isoetaceae",
    "Rhipogonaceae": "Ripogonaceae",
}
# Genera that the source lacks, or assigns differently from APG IV (for ferns, from PPG I).
CORRECTIONS = {
    "Alzateaceae": "Alzatea",
    "Calophyllaceae": "Agasthiyamalaia Calophyllum",
    "Crypteroniaceae": "Axinandra Crypteronia Dactylocladus",
    "Didymochlaenaceae": "Didymochlaena",
    "Gelsemiaceae": "Pteleocarpa",
    "Griseliniaceae": "Griselinia",
    "Hemidictyaceae": "Hemidictyum",
    "Kewaceae": "Kewa",
    "Macarthuriaceae": "Macarthuria",
    "Maundiaceae": "Maundia",
    "Mazaceae": "Dodartia Lancea Mazus",
    "Metteniusaceae": "Apodytes Calatola Dendrobangia Emmotum Oecopetalum Ottoschulzia "
    "Pittosporopsis Platea Poraqueiba Rhaphiostylis",
    "Microteaceae": "Microtea",
    "Montiniaceae": "Kaliphora",
    "Nyssaceae": "Camptotheca Davidia Diplopanax Mastixia Nyssa",
    "Orobanchaceae": "Lindenbergia Rehmannia Triaenophora",
    "Petiveriaceae": "Gallesia Hilleria Ledenbergia Monococcus Petiveria Rivina Schindleria "
    "Seguieria Trichostigma",
    "Resedaceae": "Borthwickia Forchhammeria Neothorelia Stixis Tirania",
    "Ripogonaceae": "Ripogonum",
    "Rutaceae": "Cedrelopsis",
    "Thomandersiaceae": "Thomandersia",
    "Torricelliaceae": "Toricellia Torricellia",
}


def read_families(path: Path) -> dict[str, str]:
    """Return the current family of each genus of vascular plants in taxonlookup's table."""
    with path.open(encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if row["group"] != "Bryophytes"]
    families = {
        row["genus"]: get_current_family(FAMILY_NAMES.get(row["family"], row["family"]))
        for row in rows
        if not row["genus"].endswith("eae")  # a tribe
    }
    accepted = [row["genus"] for row in rows if row["number.of.accepted.species"] != "0"]
    accepted = [genus for genus in accepted if genus in families]
    # A name without accepted species may be a misspelling, such as "Hipericum" in Clusiaceae.
    for genus in families.keys() - accepted:
        matches = process.extract(genus, accepted, scorer=OSA.distance, score_cutoff=1, limit=None)
        is_type_genus = genus.startswith(families[genus].removesuffix("aceae"))
        if not is_type_genus and any(families[m] != families[genus] for m, _, _ in matches):
            del families[genus]
    return families | {g: family for family, genera in CORRECTIONS.items() for g in genera.split()}


if __name__ == "__main__":
    genera_by_family = defaultdict(list)
    for genus, family in sorted(read_families(Path(sys.argv[1])).items()):
        genera_by_family[family].append(genus)
    if unknown := genera_by_family.keys() - FAMILIES:
        sys.exit(f"families.csv lacks {sorted(unknown)}")
    lines = (" ".join([family, *genera]) for family, genera in sorted(genera_by_family.items()))
    OUTPUT_PATH.write_text("\n".join(lines) + "\n", "utf-8")
