"""How many of the package's files a reader must open to follow `sample` and `predict`."""

import argparse
import collections
import sys
import threading
from pathlib import Path

import keras
import numpy as np

import tfp_bdl as bdl

PACKAGE = Path(bdl.__file__).parent


def classifier():
    hidden = keras.layers.Dense(8, activation="relu")
    return keras.Sequential([keras.Input((4,)), hidden, keras.layers.Dense(2)])


def traced(title, call, *, lists_files):
    """Prints in how many files a function ran, on any thread, and returns the call's result."""
    functions = collections.defaultdict(set)

    def note(frame, event, _):
        code = frame.f_code
        is_ours = code.co_filename.startswith(str(PACKAGE))
        if event == "call" and is_ours and code.co_name != "<module>":
            functions[code.co_filename].add(code.co_qualname)

    threading.setprofile(note)
    sys.setprofile(note)
    result = call()
    sys.setprofile(None)
    threading.setprofile(None)
    print(f"{title}: {sum(map(len, functions.values()))} functions in {len(functions)} files")
    if lists_files:
        for name in sorted(functions):
            print(f"  {Path(name).relative_to(PACKAGE)}: {len(functions[name])}")
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--list", action="store_true", help="name the files")
    lists_files = parser.parse_args().list
    lengths = [len(path.read_text().splitlines()) for path in PACKAGE.rglob("*.py")]
    print(f"the package: {sum(lengths):,} lines in {len(lengths)} files")
    x = np.random.default_rng(0).normal(size=(64, 4)).astype("float32")
    y, likelihood = (x[:, 0] > 0).astype(int), bdl.likelihoods.Categorical()
    options = {"likelihood": likelihood, "chains": 2, "epochs": 60, "seed": 0, "verbose": 0}
    posterior = traced(
        "sample", lambda: bdl.sample(classifier, x, y, **options), lists_files=lists_files
    )
    traced("predict(x).mean()", lambda: posterior.predict(x).mean(), lists_files=lists_files)


if __name__ == "__main__":
    main()
