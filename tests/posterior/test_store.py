import errno
import itertools
import json
import os
import stat
import warnings
from pathlib import Path

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tfp_bdl as bdl
from tests import posteriors, problems
from tfp_bdl import Posterior, likelihoods
from tfp_bdl._model import ModelFunction
from tfp_bdl._store import Chain, Draw, Record, files

X, Y = problems.classification()


def collect(model=None, **options):
    model = model or problems.dense()
    return problems.collect(model, X, Y, likelihoods.Categorical(), every=2, **options)


def contents(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def posterior():
    keras.utils.set_random_seed(0)
    return collect().posterior


@pytest.fixture
def store(posterior, tmp_path):
    posterior.save(tmp_path)
    return tmp_path


def fill_disk_after(monkeypatch, writes):
    left = iter(range(writes))

    def fsync(descriptor):
        if stat.S_ISREG(os.fstat(descriptor).st_mode) and next(left, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)


def test_a_merged_weighted_posterior_comes_back_whole(posterior, tmp_path):
    other = posteriors.perturbed(problems.dense(), likelihoods.Categorical(), 3)
    merged = posterior.reweight([1, 2, 3]).merge(other)
    merged.save(tmp_path / "new" / "folder")
    loaded = Posterior.load(str(tmp_path / "new" / "folder"))
    for name in ("chains", "steps", "cycles", "step_sizes"):
        assert getattr(loaded, name) == getattr(merged, name)
    np.testing.assert_array_equal(loaded.predict(X).mean(), merged.predict(X).mean())


def test_a_store_written_from_the_documented_format_opens(tmp_path):
    """This is version 1, which every later release must read."""
    chain = tmp_path / "chain-a"
    chain.mkdir()
    manifest = {"format": "tfp_bdl.posterior", "version": 1, "chains": ["chain-a"]}
    likelihood = {
        "module": "tfp_bdl.likelihoods",
        "class_name": "Normal",
        "config": {"scale": 0.5},
        "registered_name": "tfp_bdl.likelihoods>Normal",
    }
    manifest |= {"has_likelihood": True, "likelihood": likelihood}
    (tmp_path / "posterior.json").write_text(json.dumps(manifest))
    variables = [{"path": "", "shape": shape, "dtype": "float32"} for shape in ([1, 1], [1])]
    description = {"id": "a", "run": None, "num_draws": 1, "variables": variables, "model": None}
    (chain / "chain.json").write_text(json.dumps(description))
    np.savez(chain / "shared.npz", header="null", **{"1": np.float32([3])})
    header = json.dumps({"step": 7, "cycle": None, "step_size": 0.1, "weight": 1.0})
    np.savez(chain / "draw-000000000000.npz", header=header, **{"0": np.float32([[2]])})

    loaded = Posterior.load(tmp_path, model=problems.dense(1, inputs=1))
    prediction = loaded.predict([[10.0]])
    assert (loaded.steps, prediction.mean().item(), prediction.stddev().item()) == ([7], 23, 0.5)


def test_a_frozen_backbone_is_stored_once(tmp_path):
    backbone = keras.layers.Dense(20_000, trainable=False)
    pool = [keras.layers.Reshape((5000, 4)), keras.layers.GlobalAveragePooling1D()]
    model = keras.Sequential([backbone, *pool, keras.layers.Dense(3)])
    collect(model, optimizer="sgd", directory=tmp_path)
    assert sum(map(len, contents(tmp_path).values())) < 1.1 * 4 * backbone.count_params()


def test_streamed_samples_are_not_kept_in_memory(tmp_path):
    collector = collect(optimizer="sgd", directory=tmp_path)
    next(tmp_path.glob("*/draw-*2.npz")).unlink()
    with pytest.raises(FileNotFoundError, match="is missing"):
        collector.posterior.get_weights(0)


def test_a_pickle_is_never_loaded(store):
    path = next(store.glob("*/draw-*1.npz"))
    np.savez(path, header=np.load(path)["header"], **{"0": np.array([{}], dtype=object)})
    with pytest.raises(ValueError, match="corrupt"):
        Posterior.load(store).predict(X)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-30]), "truncated or corrupt"),
        (lambda path: path.write_bytes(b""), "truncated or corrupt"),
        (lambda path: path.unlink(), "holds 2 of its 3 draws"),
    ],
)
def test_a_damaged_draw_is_named_and_the_rest_open(store, damage, message):
    damage(next(store.glob("*/draw-*1.npz")))
    with pytest.raises(ValueError, match=f"{message}.*skip_damaged"):
        Posterior.load(store)
    with pytest.warns(UserWarning, match=message):
        assert Posterior.load(store, skip_damaged=True).steps == [2, 6]


@pytest.fixture(scope="module")
def two_chains(tmp_path_factory):
    """BatchNorm's statistics are both shared and in each draw, so a lost array would not show."""
    folder = tmp_path_factory.mktemp("two_chains")
    keras.utils.set_random_seed(0)
    layers = [keras.Input((4,)), keras.layers.Dense(3), keras.layers.BatchNormalization()]
    model, rng = keras.Sequential(layers), np.random.default_rng(0)
    statistics = {i: v.numpy() for i, v in enumerate(model.weights) if not v.trainable}
    first, second = (Chain(ModelFunction(model), statistics, settings={"a": n}) for n in (1, 2))

    def draw(chain, step):
        values = [rng.random(v.shape, "float32") for v in model.weights]
        return Draw(chain, Record(step), dict(enumerate(values)), weight=step)

    draws = [draw(first, 1), draw(first, 2), draw(second, 3)]
    Posterior(draws, likelihoods.Categorical()).save(folder)
    return folder, model, numbers_in(Posterior.load(folder))


def numbers_in(posterior):
    weights = [
        np.hstack([w.ravel() for w in posterior.get_weights(i)]) for i in range(len(posterior))
    ]
    rows = zip(posterior.chains, posterior.steps, map(bytes, weights), strict=True)
    return list(rows), posterior.weights.tolist(), repr(posterior.likelihood), posterior.settings


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(st.randoms(use_true_random=True), st.sampled_from(["flip", "flip near the end", "cut"]))
def test_damage_gives_the_intact_numbers_or_names_the_file(two_chains, random, kind):
    folder, model, intact = two_chains
    path = random.choice(sorted(folder.rglob("*.json")) + sorted(folder.rglob("*.npz")))
    whole = path.read_bytes()
    damaged = bytearray(whole)
    place = random.randrange(max(len(whole) - 400, 0) if "end" in kind else 0, len(whole))
    damaged[place] ^= 1 << random.randrange(8)
    path.write_bytes(whole[:place] if kind == "cut" else damaged)
    try:
        found, faults = outcome_of(lambda: Posterior.load(folder, model=model))
        rest, warned = outcome_of(lambda: Posterior.load(folder, model=model, skip_damaged=True))
    finally:
        path.write_bytes(whole)
    assert found == intact or str(path) in faults
    assert rest == intact or str(path) in warned
    if path.name != "posterior.json":
        assert set(rest[0]) <= set(intact[0])


def outcome_of(load):
    """The numbers, if any, and the text of any error or warning."""
    with warnings.catch_warnings(record=True, action="always") as seen:
        try:
            return numbers_in(load()), " ".join(str(each.message) for each in seen)
        except ValueError as error:
            return None, str(error)


def test_every_bit_of_an_archives_framing_is_checked(tmp_path):
    path, arrays = tmp_path / "a.npz", {0: np.arange(3000.0), 1: np.ones(1), 2: np.zeros(1)}
    files.write_arrays(path, arrays)
    whole, outcomes = path.read_bytes(), set()
    start = whole.index(arrays[0].tobytes())
    for place, bit in itertools.product([*range(start - 128, start), *range(-240, 0)], range(8)):
        damaged = bytearray(whole)
        damaged[place] ^= 1 << bit
        path.write_bytes(damaged)
        try:
            found = files.read_arrays(path)
            assert found.keys() == arrays.keys()
            assert all(np.array_equal(found[i], array) for i, array in arrays.items())
            outcomes.add("intact")
        except files.DamagedFileError:
            outcomes.add("refused")
    assert outcomes == {"intact", "refused"}


def test_stray_files_are_not_draws(store):
    draw = next(store.glob("*/draw-*2.npz"))
    for name in (f"{draw.stem} (conflicted copy).npz", f"{draw.stem}-laptop.npz", f"._{draw.name}"):
        draw.with_name(name).write_bytes(draw.read_bytes())
    assert Posterior.load(store).steps == [2, 4, 6]


@pytest.mark.parametrize("name", ["posterior.json", "chain.json"])
def test_a_missing_or_unknown_field_is_named(store, name):
    path = next(store.rglob(name))
    content = files.read_json(path)
    files.write_json(path, content | {"mirrored": True})
    with pytest.raises(ValueError, match=rf"{name} has the fields \['mirrored'\].*Upgrade"):
        Posterior.load(store)
    files.write_json(path, {k: v for k, v in content.items() if k not in ("chains", "variables")})
    with pytest.raises(ValueError, match=f"{name} lacks the fields"):
        Posterior.load(store)


def test_a_newer_format_or_no_store(store):
    manifest = store / "posterior.json"
    files.write_json(manifest, files.read_json(manifest) | {"version": 3})
    with pytest.raises(ValueError, match=r"version 3.*Upgrade"):
        Posterior.load(store)
    with pytest.raises(FileNotFoundError, match="holds no samples"):
        Posterior.load(store / "elsewhere")


@pytest.mark.parametrize("address", [Path("memory://bucket/run"), Path("memory://b")])
def test_a_remote_address_is_refused(posterior, address, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="local or mounted disk"):
        posterior.save(address)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("change", ["likelihood", "model"])
def test_a_second_target_is_not_pooled(change, on_disk, tmp_path):
    model, options = problems.dense(1), {"directory": tmp_path if on_disk else None, "every": 2}
    collector = problems.collect(model, X, X[:, 0], likelihoods.Normal(3.0), **options)
    if change == "model":
        model.layers[0].activation = keras.activations.tanh
    model.compile(model.optimizer, likelihoods.Normal(1.0 if change == "likelihood" else 3.0))
    with pytest.raises((ValueError, FileExistsError), match=f"another posterior: in `{change}`"):
        problems.fit(model, bdl.batches(X, X[:, 0], batch_size=16), callbacks=[collector])
    assert (collector.posterior.steps, collector.posterior.likelihood.scale) == ([2, 4, 6], 3)


def test_saving_replaces_only_when_told_to_and_only_whole(posterior, store, monkeypatch):
    before = contents(store)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        posterior.save(store)
    with pytest.raises(ValueError, match="reads its draws from"):
        Posterior.load(store).save(store, overwrite=True)
    with monkeypatch.context() as patch:
        fill_disk_after(patch, 3)
        with pytest.raises(OSError, match="No space left"):
            posterior.save(store, overwrite=True)
    assert contents(store) == before
    posterior[:1].save(store, overwrite=True)
    assert len(Posterior.load(store)) == len(list(store.glob("*/draw-*"))) == 1


def test_a_full_disk_keeps_the_earlier_samples(tmp_path, monkeypatch):
    fill_disk_after(monkeypatch, 6)
    with pytest.raises(OSError, match=r"No space left.*intact"):
        collect(directory=tmp_path)
    assert Posterior.load(tmp_path).steps == [2, 4]
    assert not list(tmp_path.rglob("*.partial"))


def test_a_directory_takes_its_own_run_back_and_no_other(tmp_path):
    model, samples = problems.dense(), tmp_path / "samples"
    collect(model, directory=samples)
    model.save(tmp_path / "model.keras")
    before = contents(samples)
    with pytest.raises(FileExistsError, match="another run"):
        collect(directory=samples)
    assert contents(samples) == before

    resumed = keras.saving.load_model(tmp_path / "model.keras")
    collector = bdl.callbacks.SampleCollector(every=2, directory=samples)
    problems.fit(resumed, bdl.batches(X, Y, batch_size=16), callbacks=[collector])
    assert collector.posterior.steps == Posterior.load(samples).steps == [2, 4, 6, 8]


def test_a_script_with_a_warm_up_is_not_resumed_by_running_it_again(tmp_path):
    def script():
        model = problems.dense()
        collect(model)
        collector = bdl.callbacks.SampleCollector(directory=tmp_path)
        problems.fit(model, bdl.batches(X, Y, batch_size=16), callbacks=[collector])

    script()
    with pytest.raises(FileExistsError, match="another run"):
        script()


def test_a_replay_that_differs_is_refused_and_changes_nothing(tmp_path):
    model = problems.dense()
    collector = collect(model, directory=tmp_path)
    before = contents(tmp_path)
    model.optimizer.iterations.assign(3)
    with pytest.raises(ValueError, match="holds another sample of step 4"):
        problems.fit(model, bdl.batches(X, Y, batch_size=16), callbacks=[collector])
    assert contents(tmp_path) == before


def test_a_field_of_a_later_version_asks_for_an_upgrade(tmp_path):
    Posterior.from_model(problems.dense(), num_draws=1).save(tmp_path)
    [path] = tmp_path.glob("*/draw-*")
    np.savez(path, header=json.dumps({"step": 1, "mirrored": True}))
    with pytest.raises(ValueError, match=r"draw-0+.npz has the fields \['mirrored'\].*Upgrade"):
        Posterior.load(tmp_path, skip_damaged=True)
