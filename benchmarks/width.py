"""Each command as a whole process, with an empty cache and again with a full one.

python benchmarks/width.py
"""

import tempfile
from pathlib import Path

from common import DATA, time_command

from leafkit import load_catalog
from leafkit.models.method import is_method_installed

with tempfile.TemporaryDirectory() as temporary_directory:
    directory, leaves = Path(temporary_directory), DATA / "leaves" / "catalog.csv"
    uci, one = directory / "uci.csv", sorted((DATA / "slides").iterdir())[0]
    catalog = load_catalog(leaves)
    catalog[catalog["path"].str.contains("uci")].iloc[:, :7].to_csv(uci, index=False)
    scenes = [DATA / "scenes", "--rank", "label", "--train-size", 100, "--resolution", 300]
    scenes += ["--no-prepare", "--repeats", 1, "--method"]
    train, report = (
        ["train", uci, "--resolution", 512, "--repeats", 1],
        ["--report", directory / "r"],
    )
    commands = {"--help": ["--help"], "check 3,106": ["check", leaves]}
    commands["prepare 402"] = ["prepare", uci, directory / "prepared"]
    for method in filter(is_method_installed, ("paper", "traits", "deep")):
        model = directory / method
        size = ["--resolution", 224] * (method == "deep")
        commands[f"train {method}"] = [*train, *size, "--method", method, "--out", model]
        commands[f"identify 1, {method}"] = ["identify", model, one]
        commands[f"report on 29, {method}"] = ["identify", model, DATA / "slides", *report]
    for method in ("paper", "differences"):
        commands[f"scenes, {method}"] = ["evaluate", *scenes, method]
    for number, (name, command) in enumerate(commands.items()):
        for state in ("cold", "warm"):
            outcome = time_command("-m", "leafkit", *command, cache=directory / str(number))
            print(f"{name:22} {state} {outcome}", flush=True)
