"""Hugging Face data sets as rows."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rl4text.data.settings import HUB, Source
from rl4text.data.sources.rows import Row
from rl4text.errors import UsageError
from rl4text.support.imports import require


def open_dataset(source: Source, usual_splits: Sequence[str]) -> Any:
    """Loads the split that `source` names, or else the first of `usual_splits` that the data set has."""
    require("datasets", "data")
    import datasets

    name = source.source.removeprefix(HUB)
    saved = any(Path(name, marker).is_file() for marker in ("dataset_dict.json", "state.json"))
    try:
        if saved:
            found = datasets.load_from_disk(name)
        else:
            found = datasets.load_dataset(name, source.subset, split=source.split, revision=source.revision)
    except Exception as error:  # The hub, the network and each file format raise different errors.
        cause = f"{error} ({error.__cause__})" if error.__cause__ else error
        raise UsageError(f"{source.source}: cannot load this data set: {cause}") from error
    if saved and "[" in (source.split or ""):
        raise UsageError(f"{source.source} was written by save_to_disk, so split cannot take a slice of it.")
    if not isinstance(found, datasets.DatasetDict):
        return found
    wanted = [source.split] if source.split else usual_splits
    for split in wanted:
        if split in found:
            return found[split]
    raise UsageError(f"{source.source} has no split {' or '.join(wanted)}. Set split to one of: {', '.join(found)}.")


def dataset_rows(dataset: Any, label: str) -> Iterator[Row]:
    transformed = getattr(dataset, "format", {}).get("type") == "custom"  # `with_transform` sets this.
    batches = (dataset if transformed else _plain(dataset)).iter(batch_size=1024)  # Many times faster than rows.
    rows = (dict(zip(batch, cells, strict=True)) for batch in batches for cells in zip(*batch.values(), strict=True))
    origin = f"{label}, row "
    return (Row(values, number, origin, from_arrow=True) for number, values in enumerate(rows, 1))


def _plain(dataset: Any) -> Any:
    """Makes the data set yield Python values and undecoded images, since decoded ones would fill the memory."""
    import datasets

    encoded = datasets.Image(decode=False)
    for name, feature in (dataset.features or {}).items():
        if isinstance(getattr(feature, "feature", feature), datasets.Image):
            dataset = dataset.cast_column(name, datasets.List(encoded) if hasattr(feature, "feature") else encoded)
    return dataset.with_format(None)
