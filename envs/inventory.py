"""An agent's task with an SQLite database for each episode, scored on its final state. See configs/inventory.yaml."""

import contextlib
import sqlite3

import numpy as np

from rl4text import Sample, TextGenEnv

ITEMS = ["bolt", "hinge", "nail", "nut", "screw", "washer"]
TABLE = "stock (item TEXT PRIMARY KEY, count INTEGER)"


class Inventory(TextGenEnv):
    """The model books a delivery or a sale. Its config names the method `sql` as a tool."""

    def make_sample(self, rng: np.random.Generator) -> Sample:
        stock = {item: int(rng.integers(10, 50)) for item in rng.choice(ITEMS, 3, replace=False).tolist()}
        item, amount, sign = next(iter(stock)), int(rng.integers(2, 10)), int(rng.choice([1, -1]))
        task = f"We {'received' if sign > 0 else 'sold'} {amount} of the item '{item}'. Update the table {TABLE}."
        expected = stock | {item: stock[item] + sign * amount}
        return Sample([{"role": "user", "content": task}], ground_truth=expected, meta={"stock": stock})

    def begin_episode(self) -> None:
        self.db = sqlite3.connect(":memory:")
        self.db.execute(f"CREATE TABLE {TABLE}")
        self.db.executemany("INSERT INTO stock VALUES (?, ?)", self.sample.meta["stock"].items())
        # The model writes the SQL. It may open no file, and may not fill the memory or run for ever.
        self.db.set_authorizer(lambda action, *_: action in (sqlite3.SQLITE_ATTACH, sqlite3.SQLITE_PRAGMA))
        self.db.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, 1000)
        self.db.set_progress_handler(lambda: True, 100_000)

    def sql(self, statement: str) -> list | str:
        """Runs one SQL statement."""
        cursor = self.db.execute(statement)
        return cursor.fetchmany(20) if cursor.description else f"Rows changed: {max(cursor.rowcount, 0)}."

    def end_episode(self) -> None:
        with contextlib.closing(self.db), contextlib.suppress(sqlite3.Error):  # The model may have dropped the table.
            self.state["stock"] = dict(self.db.execute("SELECT CAST(item AS TEXT), count FROM stock"))


def is_booked(state: dict, ground_truth: dict) -> bool:
    """Whether the table ended as it should, whatever the model said."""
    return state.get("stock") == ground_truth
