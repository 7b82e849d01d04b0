"""The zoo's rows: a network, its likelihood, and real data in three parts."""

import collections
import dataclasses
import functools
import io
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np
import pandas as pd
from PIL import Image
from sklearn import datasets

from benchmarks import common
from benchmarks.zoo import models


class Folders(NamedTuple):
    data: Path
    fashion_mnist: Path
    output: Path


@dataclasses.dataclass(frozen=True)
class Problem:
    """Each part of the data is `(x, y)`. Real targets are floats, and classes are integers.

    Attributes:
        epochs: The usual length of one network's training. The rival also tries three times that.
        batch_size: The rival's.
        is_raw: Whether the features are in their own units, so that the rival standardises them.
        is_pretrained: Whether the rival fits the last layer first, and has no weight decay.
    """

    make: Callable[[], keras.Model]
    train: tuple
    validation: tuple
    test: tuple
    epochs: int
    batch_size: int = 64
    is_raw: bool = False
    is_pretrained: bool = False

    @property
    def classifies(self):
        return self.train[1].dtype.kind == "i"

    @property
    def unfamiliar(self):
        """Test inputs with their structure destroyed: each element comes from another example."""
        x, rng = self.test[0][:2000], np.random.default_rng(0)
        return rng.permuted(x, axis=0)


def noisy_table(folders):
    """Credit defaults, of which the best models mistake a fifth."""
    x, y = _one_hot_table(folders, "credit")
    return Problem(lambda: models.mlp_with_batch_norm(x.shape[1], 2, 64), *_split(x, y), epochs=30)


def clean_table(folders):
    """scikit-learn's digits, as 64 columns."""
    x, y = datasets.load_digits(return_X_y=True)
    parts = _split((x / 16).astype("float32"), y.astype("int32"))
    return Problem(lambda: models.mlp_with_batch_norm(64, 10, 128), *parts, epochs=60)


def lenet5(folders):
    """10,000 images of Fashion-MNIST."""
    (x, y), test = common.load_fashion_mnist(folders.fashion_mnist, validation=False)
    parts = (x[:10_000], y[:10_000]), (x[-5000:], y[-5000:]), test
    return Problem(common.lenet5, *parts, epochs=20, batch_size=128)


def resnet8(folders):
    """10,000 images of CIFAR-10, with shifts and flips."""
    parts = _cifar(folders, 0, 10_000), _cifar(folders, 10_000, 15_000), _cifar(folders)
    return Problem(models.resnet8, *parts, epochs=40, batch_size=128)


def transformer(folders, words=4000, length=32):
    """Spam among text messages."""
    lines = pd.read_csv(folders.data / "sms.tsv.gz", sep="\t", header=None, quoting=3)
    lines = lines.drop_duplicates(1)
    texts = [re.findall(r"[a-z]+|\d+|\S", text.lower()) for text in lines[1]]
    train = _split(np.arange(len(texts)), np.arange(len(texts)))[0][0]
    frequent = collections.Counter(word for i in train for word in texts[i]).most_common(words - 2)
    ids = {word: number + 2 for number, (word, _) in enumerate(frequent)}
    x = keras.utils.pad_sequences([[ids.get(word, 1) for word in text] for text in texts], length)
    parts = _split(x, (lines[0] == "spam").to_numpy("int32"))
    return Problem(lambda: models.transformer(words, length), *parts, epochs=8, batch_size=32)


def rare_ids(folders):
    """A hotel room's log price, from 6,000 bookings' ids. Most ids occur a few times."""
    table = _table(folders, "hotel_rates").sample(10_000, random_state=0)
    columns = {name: table[name] for name in ("agent", "company", "country", "reserved_room_type")}
    columns["day"] = table["arrival_date_num"]
    columns["agent_in_week"] = table["agent"] + (columns["day"] * 52).astype(int).astype(str)
    x = {name: pd.factorize(column)[0].astype("int32") for name, column in columns.items()}
    counts = {name: int(ids.max()) + 1 for name, ids in x.items()}
    y = np.log(table["avg_price_per_room"].to_numpy("float32"))
    return Problem(lambda: models.embeddings(counts), *_split(x, y), epochs=20)


def pretrained(folders):
    """500 grey images of CIFAR-10, for a ResNet-8 that was trained on 30,000 others in colour."""
    weights = folders.output / "pretrained.weights.h5"
    if not weights.exists():
        _pretrain(*_cifar(folders, 20_000, 50_000)).save_weights(weights)
    parts = _cifar(folders, 0, 500), _cifar(folders, 10_000, 12_000), _cifar(folders)
    grey = [(x.mean(-1, keepdims=True).repeat(3, -1), y) for x, y in parts]
    make = functools.partial(models.with_new_head, weights)
    return Problem(make, *grey, epochs=20, batch_size=32, is_pretrained=True)


def million_rows(folders):
    """A pixel of CIFAR-10 from its eight neighbours, which are highly correlated."""
    windows = _cifar(folders, 0, 11_000)[0][:, :30, :30, 1].reshape(-1, 10, 3, 10, 3)
    windows = windows.swapaxes(2, 3).reshape(-1, 9)
    parts = _in_order(np.delete(windows, 4, 1), windows[:, 4], 1_000_000, 50_000)
    return Problem(lambda: models.linear(8), *parts, epochs=5, batch_size=512)


def raw_units(folders):
    """House values in dollars, from columns in their own units."""
    table = _table(folders, "california").dropna().sample(8000, random_state=0)
    values = table.drop(columns="ocean_proximity").to_numpy("float32")
    parts = _split(values[:, :-1], values[:, -1])
    return Problem(lambda: models.mlp(8, 2, 64), *parts, epochs=100, is_raw=True)


def forecast(folders, hours=12):
    """Beijing's log PM2.5 three hours ahead. The parts follow each other in time."""
    table = _table(folders, "beijing_pm25").assign(pm25=lambda t: np.log1p(t["pm25"]))
    series = table[["pm25", "DEWP", "TEMP", "PRES", "Iws", "hour"]].to_numpy("float32")
    series = (series - series[:24_000].mean(0)) / series[:24_000].std(0)
    ends = np.arange(hours, len(series) - 3, 8)
    x = np.stack([series[end - hours : end] for end in ends])
    parts = _in_order(x, series[ends + 2, 0], 3000, 1000)
    return Problem(lambda: models.forecaster(hours, 6), *parts, epochs=30)


def unet(folders):
    """The outline of a garment of Fashion-MNIST, laid half transparent over a photograph."""
    garments = common.load_fashion_mnist(folders.fashion_mnist, validation=False)[0][0][:2000]
    photographs = _cifar(folders, 0, 2000)[0][:, 2:30, 2:30].mean(-1, keepdims=True)
    is_garment = garments > -0.6
    x = np.where(is_garment, (garments + photographs) / 2, photographs)
    parts = _in_order(x, is_garment[..., 0].astype("int32"), 600, 400)
    return Problem(models.unet, *parts, epochs=20, batch_size=16)


def regularized(folders):
    """How long a computing job runs, in four classes, by a network with L2 regularizers."""
    x, y = _one_hot_table(folders, "hpc_jobs")
    l2 = keras.regularizers.L2(1e-4)
    return Problem(lambda: models.mlp(x.shape[1], 4, 64, l2), *_split(x, y), epochs=100)


def survey(folders):
    """A yes or no answer in a survey of teenagers, by a wide network with no regularisation."""
    x, y = _one_hot_table(folders, "yrbss")
    parts = _in_order(*_split(x, y)[0], 3000, 1000)
    return Problem(lambda: models.mlp(x.shape[1], 2, 128), *parts, epochs=20)


def deliveries(folders):
    """The minutes that a restaurant's delivery takes, whose spread grows with their mean."""
    table = _table(folders, "deliveries")
    y = table.pop(table.columns[-1]).to_numpy("float32")
    x = pd.get_dummies(table).to_numpy("float32")
    parts = _in_order(*_split(x, y)[0], 2500, 1000)
    return Problem(lambda: models.mlp(x.shape[1], 2, 64), *parts, epochs=40, is_raw=True)


# The defaults were chosen on the validation rows of `TUNED`. `UNTUNED` was run only after that.
TUNED = [
    *(noisy_table, clean_table, lenet5, resnet8),
    *(transformer, rare_ids, pretrained, million_rows, unet),
]
UNTUNED = [raw_units, forecast, regularized, survey, deliveries]
ROWS = {row.__name__: row for row in TUNED + UNTUNED}


def _table(folders, name):
    path = folders.data / "tables" / f"{name}.csv.gz"
    return pd.read_csv(path, keep_default_na=False, na_values=[""])


def _one_hot_table(folders, name):
    """Numbers are compressed and standardised, and a missing value gets a flag."""
    table = _table(folders, name)
    y = pd.factorize(table.pop(table.columns[-1]), sort=True)[0].astype("int32")
    numbers = np.log1p(table.select_dtypes("number"))
    flags = numbers.isna().loc[:, numbers.isna().any()]
    numbers = ((numbers - numbers.mean()) / numbers.std()).fillna(0)
    levels = pd.get_dummies(table.select_dtypes(exclude="number"))
    return np.hstack([numbers, flags, levels]).astype("float32"), y


def _cifar(folders, start=None, stop=None):
    """Some of the training images, or else the test images."""
    part, stored = "test" if start is None else "train", np.load(folders.data / "cifar10_jpeg.npz")
    sizes, files = stored[f"{part}_sizes"].astype(int), stored[f"{part}_bytes"]
    spans = list(zip(np.cumsum(sizes) - sizes, sizes, strict=True))[start:stop]
    x = np.stack([Image.open(io.BytesIO(files[at : at + size])) for at, size in spans])
    return (x.astype("float32") - 120) / 64, stored[f"{part}_y"][start:stop].astype("int32")


def _pretrain(x, y, epochs=12):
    keras.utils.set_random_seed(0)
    model, rate = (
        models.resnet8(),
        keras.optimizers.schedules.CosineDecay(0.1, epochs * len(y) / 128),
    )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(rate, momentum=0.9, weight_decay=5e-3), loss)
    model.fit(x, y, batch_size=128, epochs=epochs, verbose=0)
    return keras.Model(model.input, model.output)  # Without the optimizer's state.


def _split(x, y):
    """At random: 60% to train, 15% to validate and 25% to test."""
    order = np.random.default_rng(0).permutation(len(y))
    shuffled = keras.tree.map_structure(lambda array: array[order], (x, y))
    return _in_order(*shuffled, int(0.6 * len(y)), int(0.15 * len(y)))


def _in_order(x, y, train, validation):
    parts = slice(train), slice(train, train + validation), slice(train + validation, None)
    return [keras.tree.map_structure(lambda array, p=p: array[p], (x, y)) for p in parts]
