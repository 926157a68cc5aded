"""Functions for `data.map`."""


def opening(row: dict[str, str], words: int = 3) -> dict[str, str] | None:
    """A review's first words, with the rest as the reference. Fragments too short to be a sentence are dropped."""
    sentence = row["sentence"].split()
    if len(sentence) < 8:
        return None
    return {"prompt": " ".join(sentence[:words]).capitalize(), "ground_truth": " " + " ".join(sentence[words:])}
