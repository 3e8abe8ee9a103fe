"""Time `load_catalog` on a generated table of 100,000 images, with pandas as the baseline."""

import logging
import tempfile
from functools import partial
from itertools import product
from pathlib import Path
from string import ascii_lowercase

import pandas as pd
from common import measure_best_time

from leafkit.data.catalog import load_catalog
from leafkit.data.names import ORDER_OF

ROW_COUNT = 100_000


def make_table() -> pd.DataFrame:
    """Return a table with a different species in every row, which is the slowest case."""
    families = list(ORDER_OF)
    words = ["".join(letters) for letters in product(ascii_lowercase, repeat=4)][:ROW_COUNT]
    return pd.DataFrame(
        {
            "associatedMedia": f"scans\\IMG_{row}.jpg",
            "catalogNumber": f"{row:06}",
            "scientificName": f"Gen{words[row // 10]} {word}ensis (L.) Mill.",
            "family": families[row // 10 % len(families)],
            "collectionCode": "ABC"[row % 3],
        }
        for row, word in enumerate(words)
    )


if __name__ == "__main__":
    logging.disable()
    with tempfile.TemporaryDirectory() as directory:
        csv, xlsx, table = Path(directory, "t.csv"), Path(directory, "t.xlsx"), make_table()
        table.to_csv(csv, index=False)
        table.to_excel(xlsx, index=False)
        for path, read_baseline in ((csv, pd.read_csv), (xlsx, pd.read_excel)):
            for read in (load_catalog, read_baseline):
                seconds = measure_best_time(partial(read, path), 1)
                print(f"{path.suffix}: {read.__name__} {seconds:.2f} s")
        catalog = load_catalog(csv)
        assert catalog["species"].nunique() == ROW_COUNT
        print(f"reloading a catalogue: {measure_best_time(partial(load_catalog, catalog)):.2f} s")
