"""The ten tables, their splits, and the file of results. Both environments import this."""

import argparse
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.model_selection import train_test_split

TUNED = ("credit", "abalone", "hotel_rates", "california", "beijing_pm25", "adult")
UNTUNED = ("ames", "hpc_jobs", "deliveries", "yrbss")
SPLITS = ("0", "1", "2")
VALIDATION = "validation"


class Split(NamedTuple):
    x: pd.DataFrame
    x_test: pd.DataFrame
    y: pd.Series
    y_test: pd.Series

    @property
    def has_classes(self) -> bool:
        return not pd.api.types.is_numeric_dtype(self.y)


def load(folder: Path, table: str, split: str) -> Split:
    """The split `VALIDATION` uses only the rows that none of `SPLITS` tests on."""
    frame = pd.read_csv(
        folder / "tables" / f"{table}.csv.gz", keep_default_na=False, na_values=[""]
    )
    if split == VALIDATION:
        tested = [load(folder, table, each).x_test.index for each in SPLITS]
        frame, split = frame.drop(index=np.unique(np.concatenate(tested))), "0"
    x, y = frame.iloc[:, :-1], frame.iloc[:, -1]
    return Split(*train_test_split(x, y, test_size=0.2, random_state=int(split)))


def parse_arguments(description: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--results", type=Path, default=Path("build/tables.jsonl"))
    parser.add_argument("--splits", nargs="+", default=SPLITS, choices=[*SPLITS, VALIDATION])
    parser.add_argument("--tables", nargs="+", default=TUNED + UNTUNED, choices=TUNED + UNTUNED)
    return parser.parse_args()


def read_results(path: Path) -> list[dict[str, Any]]:
    return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []


def has_result(path: Path, **key: str) -> bool:
    return any(key.items() <= row.items() for row in read_results(path))


def add_result(path: Path, **row: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        print(json.dumps(row), file=file)
    print(row, flush=True)
