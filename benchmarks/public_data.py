"""Finds the public data that some benchmarks need.

It lies in the folder that RL4TEXT_DATA names. Without that variable, it is downloaded into `runs/public-data`.
"""

import json
import os
from pathlib import Path

GIVEN = os.environ.get("RL4TEXT_DATA")
FOLDER = Path(GIVEN or Path(__file__).parents[1] / "runs/public-data").absolute()
GSM8K = FOLDER / "gsm8k/train.jsonl"
GSM8K_SOLUTIONS = FOLDER / "gsm8k/model_solutions.jsonl"
SST2 = FOLDER / "sst2/train.tsv"

CONTENTS = {
    GSM8K: "train.jsonl from github.com/openai/grade-school-math",
    GSM8K_SOLUTIONS: "example_model_solutions.jsonl from github.com/openai/grade-school-math",
    SST2: "SST-2's training set, with a sentence, a tab and a label on each line",
}
ON_THE_HUB = {
    GSM8K: (("openai/gsm8k", "main"), json.dumps),
    SST2: (("stanfordnlp/sst2",), "{0[sentence]}\t{0[label]}".format),
}
"""Each file has the arguments of `load_dataset`, and the function that makes a row into a line."""


def is_available(file: Path, benchmark: str) -> bool:
    """Downloads the file if need be. Where it cannot, it prints that the benchmark is skipped."""
    if file.is_file():
        return True
    if GIVEN:
        raise SystemExit(f"RL4TEXT_DATA is set, but {file} is missing. It should be {CONTENTS[file]}.")
    try:
        download(file)
    except OSError as error:
        print(f"{benchmark} is SKIPPED: {error}\n  To run it, save as {file}: {CONTENTS[file]}.")
        return False
    return True


def download(file: Path) -> None:
    if file not in ON_THE_HUB:
        raise FileNotFoundError("its data is not downloaded automatically.")
    import datasets

    arguments, to_line = ON_THE_HUB[file]
    rows = datasets.load_dataset(*arguments, split="train")
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(to_line(row) + "\n" for row in rows), encoding="utf-8")


def gsm8k_questions() -> list[str]:
    return [json.loads(line)["question"] for line in GSM8K.read_text(encoding="utf-8").splitlines()]


def sst2_sentences() -> list[str]:
    return [line.split("\t")[0] for line in SST2.read_text(encoding="utf-8").splitlines()]
