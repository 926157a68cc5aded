"""From `datapool` to `data`."""

from pathlib import Path

from rl4text.compat.convert.base import Choice, Theirs, Tree, warn
from rl4text.support.settings import Count, Share, Whole

_IMDB = {"train": "hf:stanfordnlp/imdb", "split": "train", "eval_size": 0.2}


class Pool(Theirs):
    """A pool's arguments."""

    def data(self) -> Tree:
        raise NotImplementedError

    def run(self) -> Tree:
        return {}

    def _map(self, function: str, *, without: str = "") -> Tree:
        """The keys that pass the arguments on to a function of `compat.pools`, which has their defaults."""
        args = self.model_dump(exclude_none=True, exclude={without})
        return {"map": f"rl4text.compat.pools:{function}"} | ({"map_args": args} if args else {})


def _hub(name: str, *, rows: int | None = None, **more: str) -> Tree:
    cut = f"[:{rows}]" if rows else ""
    splits = {"train": "train", "eval": "validation"}
    return {key: {"source": f"hf:{name}", **more, "split": split + cut} for key, split in splits.items()}


class Dummy(Pool):
    prompt: str
    n_samples: Count = 100

    def data(self) -> Tree:
        return {key: [{"prompt": self.prompt} for _ in range(self.n_samples)] for key in ("train", "eval")}


class Imdb(Pool):
    seed: Whole | None = None

    def data(self) -> Tree:
        return _IMDB | self._map("imdb", without="seed")

    def run(self) -> Tree:
        return {} if self.seed is None else {"seed": self.seed}


class ImdbSeq2Seq(Pool):
    positive_ratio: Share | None = None

    def data(self) -> Tree:
        warn("imdb_seq2seq: evaluation is on held-out positive reviews, where RL4LMs' is on negative ones too.")
        return _IMDB | self._map("imdb_seq2seq")


class CommonGen(Pool):
    prefix: str | None = None
    concept_separator_token: str | None = None
    concept_end_token: str | None = None

    def data(self) -> Tree:
        return _hub("allenai/common_gen") | self._map("commongen")


class CnnDailyMail(Pool):
    prompt_prefix: str | None = None
    prompt_suffix: str | None = None
    truncate_article: Count | None = None
    max_size: Count | None = None

    def data(self) -> Tree:
        sources = _hub("abisee/cnn_dailymail", subset="3.0.0", rows=self.max_size)
        return sources | self._map("cnn_daily_mail", without="max_size")


class Iwslt(Pool):
    prompt_prefix: str | None = None
    prompt_suffix: str | None = None

    def data(self) -> Tree:
        warn(
            "iwslt2017en_de: IWSLT/iwslt2017 was published as a loading script, which datasets 4 and later do not "
            "run. If it fails to load, set data.train and data.eval to files with its translation column."
        )
        return _hub("IWSLT/iwslt2017", subset="iwslt2017-de-en") | self._map("iwslt2017en_de")


class NarrativeQa(Pool):
    def data(self) -> Tree:
        # RL4LMs keeps its downloads here, so its users have them already.
        folder = Path.home() / "narrative_qa"
        files = {"train": folder / "train.tsv", "eval": folder / "val.tsv"}
        if not all(path.is_file() for path in files.values()):
            warn(
                f"narrative_qa: save UnifiedQA's train.tsv and dev.tsv as {files['train']} and {files['eval']}. "
                "They are under https://storage.googleapis.com/unifiedqa/data/narrativeqa/."
            )
        layout = {"columns": ["prompt", "answer"], "merge_references": True}
        return {key: str(path) for key, path in files.items()} | layout | self._map("narrative_qa")


POOLS: dict[str, type[Pool]] = {
    "dummy_pool": Dummy,
    "imdb": Imdb,
    "imdb_seq2seq": ImdbSeq2Seq,
    "commongen": CommonGen,
    "cnn_daily_mail": CnnDailyMail,
    "iwslt2017en_de": Iwslt,
    "narrative_qa": NarrativeQa,
}
REFUSED = dict.fromkeys(
    ["totto", "daily_dialog", "crd3", "wmt16", "wmt14_processed_en_de", "wmt16newsonly"],
    "Convert the config with dummy_pool in its place, and then give your own files as data.train and data.eval.",
)


def read_pool(datapool: Choice) -> Pool:
    return datapool.pick(POOLS, REFUSED, "datapool").parse(datapool.args, "datapool", "args")
