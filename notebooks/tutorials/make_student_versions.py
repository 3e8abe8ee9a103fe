"""Write each tutorial from its solution, blanking the lines that end in `# solution`."""

import re
from pathlib import Path

TUTORIAL_DIRECTORY = Path(__file__).parent


def make_student_version(solution: str) -> str:
    return re.sub(r'(?m)^( *"\w+ = ).*  # solution', r"\1...  # your answer", solution)


if __name__ == "__main__":
    for path in TUTORIAL_DIRECTORY.glob("solutions/*.ipynb"):
        (TUTORIAL_DIRECTORY / path.name).write_text(
            make_student_version(path.read_text("utf-8")), "utf-8"
        )
