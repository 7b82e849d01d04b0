"""laplace-torch on a problem that `benchmarks.laplace_peer` has saved."""

import json
import sys
import time
import warnings

import numpy as np
import torch
from laplace import Laplace
from torch import nn


class ChannelsLast(nn.Module):
    def forward(self, images):
        return images.permute(0, 2, 3, 1).flatten(1)


def network(weights, is_lenet):
    bias = any(each.ndim == 1 for each in weights)
    if is_lenet:
        first, second = nn.Conv2d(1, 6, 5, padding=2, bias=bias), nn.Conv2d(6, 16, 5, bias=bias)
        body = [
            first,
            nn.ReLU(),
            nn.MaxPool2d(2),
            second,
            nn.ReLU(),
            nn.MaxPool2d(2),
            ChannelsLast(),
        ]
    else:
        body = []
    for kernel in (each for each in weights if each.ndim == 2):
        body += [nn.Linear(*kernel.shape, bias=bias), nn.ReLU()]
    model = nn.Sequential(*body[:-1])
    for parameter, value in zip(model.parameters(), weights, strict=True):
        parameter.data = torch.tensor(value.transpose((3, 2, 0, 1) if value.ndim == 4 else None))
        parameter.data = parameter.data.contiguous()
    return model


def main(path, layers, curvature):
    saved = np.load(path)
    weights = [saved[name] for name in saved.files if name.startswith("arr_")]
    is_lenet = saved["x"].ndim == 4
    x, x_test = (torch.tensor(saved[name]) for name in ("x", "x_test"))
    if is_lenet:
        x, x_test = (each.permute(0, 3, 1, 2).contiguous() for each in (x, x_test))
    y = torch.tensor(saved["y"]).long() if is_lenet else torch.tensor(saved["y"])
    data = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), batch_size=128)
    options = {"prior_precision": float(saved["scale"]) ** -2}
    options |= {} if is_lenet else {"sigma_noise": float(saved["noise"])}
    subset = {"last": "last_layer", "all": "all"}[layers]
    structure = {"full": "full", "kronecker": "kron", "diagonal": "diag"}[curvature]
    task, model = "classification" if is_lenet else "regression", network(weights, is_lenet)
    times = [time.perf_counter()]
    found = Laplace(model, task, subset, structure, **options)
    found.fit(data)
    evidence = float(found.log_marginal_likelihood())
    for _ in range(2):
        times.append(time.perf_counter())
        for batch in x_test.split(128):
            found(batch)
    seconds = np.diff([*times, time.perf_counter()]).tolist()
    variances = found._glm_predictive_distribution(x_test[:20])[1].diagonal(dim1=1, dim2=2)  # noqa: SLF001
    print(json.dumps([evidence, variances.tolist(), seconds]))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(*sys.argv[1:])
