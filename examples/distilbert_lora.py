"""Samples DistilBERT's LoRA adapters for a few steps, and reloads the posterior in a new process.

It needs `pip install keras-hub safetensors`, and downloads the model once.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import keras
import keras_hub
import numpy as np

import tfp_bdl as bdl

PRESET = "hf://distilbert/distilbert-base-uncased"
PRAISE = ["a warm and clever film", "i loved every minute", "the cast is superb", "well worth it"]
BLAME = ["a dull and clumsy film", "i hated every minute", "the cast is wooden", "a waste of time"]
NEW = ["a superb, warm story", "clumsy and wooden", "the train leaves at nine"]


def tokens(texts):
    preprocessor = keras_hub.models.DistilBertTextClassifierPreprocessor
    return dict(preprocessor.from_preset(PRESET, sequence_length=12)(texts))


def classifier():
    backbone = keras_hub.models.DistilBertBackbone.from_preset(PRESET)
    backbone.enable_lora(rank=2)  # It freezes the rest.
    inputs = {
        name: keras.Input((None,), dtype="int32", name=name)
        for name in ("token_ids", "padding_mask")
    }
    first_token = backbone(inputs, training=False)[:, 0]  # With its dropout off.
    return keras.Model(inputs, keras.layers.Dense(2, name="head")(first_token))


def sample(directory, steps):
    x, y = tokens(PRAISE + BLAME), np.repeat([1, 0], 4)
    data, likelihood = bdl.batches(x, y, batch_size=8).repeat(), bdl.likelihoods.Categorical()
    model, options = classifier(), {"steps_per_epoch": steps, "shuffle": False, "verbose": 2}
    model.compile(keras.optimizers.Adam(2e-3), likelihood)
    model.fit(data, **options)

    prior = bdl.priors.around(model, scale=0.02)
    model.compile(bdl.optimizers.SGLD(2e-4, num_data=len(y), prior=prior), likelihood)
    collector = bdl.callbacks.SampleCollector(every=max(steps // 5, 1))
    model.fit(data, callbacks=[collector], **options)
    collector.posterior.save(directory, overwrite=True)
    return collector.posterior


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20, help="of tuning, and then of sampling")
    parser.add_argument("--directory", type=Path, default=Path("build/distilbert"))
    parser.add_argument("--reload", action="store_true", help="only compare with what was saved")
    args = parser.parse_args()
    expected = args.directory.with_suffix(".npy")
    if args.reload:
        found = bdl.Posterior.load(args.directory).predict_draws(tokens(NEW), verbose=0)
        np.testing.assert_allclose(found, np.load(expected), atol=1e-5)
        print(f"In a new process the logits differ by {np.abs(found - np.load(expected)).max()}.")
        return
    keras.utils.set_random_seed(0)
    prediction = sample(args.directory, args.steps).predict(tokens(NEW), verbose=0)
    for text, mean, spread in zip(NEW, prediction.mean(), prediction.stddev(), strict=True):
        print(f"{text:28}praise with probability {mean[1]:.2f} +- {spread[1]:.2f}", flush=True)
    np.save(expected, prediction.outputs)
    subprocess.run(
        [sys.executable, __file__, "--reload", "--directory", args.directory], check=True
    )


if __name__ == "__main__":
    main()
