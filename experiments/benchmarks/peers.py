"""The peers' side of each benchmark. It runs in their own environment and never imports fisheral.

Usage: python peers.py JOB INPUT.npy COUNT. It prints one line of JSON.
"""

import json
import sys
import time

import numpy as np
import torch
from torch import nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def timed(job):
    start = time.perf_counter()
    result = job().cpu()
    return time.perf_counter() - start, result


def selection(job, z, count):
    """bmdal_reg's methods. Kernel space is the faster only for fewer picks than columns."""
    np.Inf = np.inf  # noqa: NPY201  bmdal_reg predates NumPy 2
    from bmdal_reg.bmdal import selection as methods
    from bmdal_reg.bmdal.feature_data import TensorFeatureData
    from bmdal_reg.bmdal.feature_maps import IdentityFeatureMap
    from bmdal_reg.bmdal.features import Features

    def features(rows):
        return Features(IdentityFeatureMap(z.shape[1]), TensorFeatureData(rows))

    rule, options = {
        "bait": (methods.BaitFeatureSpaceSelectionMethod, {"noise_sigma": 1.0}),
        "maxdet": (methods.MaxDetFeatureSpaceSelectionMethod, {"noise_sigma": 1.0}),
        "maxdet kernel": (methods.MaxDetSelectionMethod, {"noise_sigma": 1.0}),
        "bait backward": (
            methods.BaitFeatureSpaceSelectionMethod,
            {"noise_sigma": 1.0, "overselection_factor": 2.0},
        ),
        "coreset": (methods.MaxDistSelectionMethod, {"sel_with_train": False}),
        "lcmd": (methods.LargestClusterMaxDistSelectionMethod, {"sel_with_train": False}),
    }[job]

    def run(n):
        return timed(
            lambda: rule(features(z), features(0 * z[:1]), verbosity=0, **options).select(n)
        )

    # Every pick costs the same, so a large pool's time is scaled up from its first picks.
    made = (
        count
        if z.numel() < 10**6 or "kernel" in job
        else min(count, 16 if job == "bait backward" else 48)
    )
    setup = min(run(1)[0] for _ in range(2))
    seconds, picks = min((run(made) for _ in range(3 if made == count else 1)), key=lambda r: r[0])
    return {
        "seconds": setup + (seconds - setup) * (count - 1) / max(1, made - 1),
        "result": picks[:48].tolist(),
    }


def scores(job, t, _):
    """Eq. 10 for one parameter by torch.func: as people write it, or tuned to this job."""

    def model(params, t):
        return params["c"] * (torch.exp(-params["ke"] * t) - torch.exp(-params["ka"] * t))

    values = {"c": 21.8, "ke": 0.05884, "ka": 4.298}
    params = {
        name: torch.tensor(value, dtype=t.dtype, device=DEVICE) for name, value in values.items()
    }

    def plain(t):
        return torch.func.grad(model)(params, t)["ka"] ** 2

    def tuned(t):
        return torch.func.grad(lambda ka: model({**params, "ka": ka}, t))(params["ka"]) ** 2

    score, sizes = (tuned, (2**16, 2**18, None)) if job == "tuned scores" else (plain, (None,))
    runs = [
        timed(lambda size=size: torch.func.vmap(score, chunk_size=size)(t)) for size in sizes * 3
    ]
    return {"seconds": min(seconds for seconds, _ in runs), "result": runs[0][1][:48].tolist()}


def convolutional():
    layers = []
    for channels in (3, 32):
        layers += [
            nn.Conv2d(channels, 32, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(32, 32, 3),
            nn.ReLU(),
        ]
        layers += [nn.MaxPool2d(2), nn.Dropout(0.25)]
    dense = nn.Flatten(), nn.Linear(1152, 512), nn.ReLU(), nn.Dropout(0.5), nn.Linear(512, 10)
    return nn.Sequential(*layers, *dense).to(memory_format=torch.channels_last)


def training(job, x, steps):
    """Fused Adam on batches of 32, at the better thread count. Width 0 is the paper's network."""
    if width := int(job.split()[1]):
        hidden = nn.Linear(x.shape[1], width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
        model, y, loss = nn.Sequential(*hidden, nn.Linear(width, 1)), x[:, :1].sin(), nn.MSELoss()
    else:
        model, y, loss = convolutional(), torch.randint(10, x.shape[:1]), nn.CrossEntropyLoss()
        x = x.permute(0, 3, 1, 2)
    model, y = model.to(DEVICE), y.to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True)

    def epoch():
        for rows in torch.randperm(len(x), device=DEVICE).split(32):
            optimizer.zero_grad()
            (value := loss(model(x[rows]), y[rows])).backward()
            optimizer.step()
        return value.detach()

    seconds = []
    for threads in (torch.get_num_threads(), 1):
        torch.set_num_threads(threads)
        seconds += [timed(epoch)[0] for _ in range(12 if width else 3)]
    return {"seconds": min(seconds) * steps / (len(x) / 32), "result": []}


def integrated_variance(job, table, count):
    """BoTorch on 100 labels, 256 points and the pool, which `table` stacks, with y last."""
    from botorch.acquisition.active_learning import qNegIntegratedPosteriorVariance
    from botorch.models import SingleTaskGP
    from botorch.optim import optimize_acqf_discrete
    from gpytorch.kernels import RBFKernel

    known, points, pool = table[:100], table[100:356, :-1], table[356:, :-1]
    noise, kernel = torch.full_like(known[:, -1:], 0.01), RBFKernel().to(table)
    kernel.lengthscale = 0.3
    model = SingleTaskGP(
        known[:, :-1], known[:, -1:], noise, covar_module=kernel, outcome_transform=None
    )
    rule = qNegIntegratedPosteriorVariance(model.eval(), points)

    def run(n, chunk):
        rule.set_X_pending(None)
        return timed(lambda: optimize_acqf_discrete(rule, n, pool, chunk)[0])

    seconds, picks = run(count, min((64, 256, 2048), key=lambda chunk: run(1, chunk)[0]))
    return {"seconds": seconds, "result": torch.cdist(picks, pool.cpu()).argmin(dim=1).tolist()}


def exchange(job, levels, runs):
    """pyoptex's coordinate exchange, for a full quadratic model in 6 factors. One start."""
    from pyoptex.doe import fixed_structure as fixed
    from pyoptex.doe.fixed_structure.metric import Dopt
    from pyoptex.utils.model import model2Y2X, partial_rsm_names

    factors = [fixed.Factor(name, type="continuous", levels=levels.tolist()) for name in "abcdef"]
    model = partial_rsm_names({factor.name: "quad" for factor in factors})
    rules = fixed.default_fn(factors, Dopt(), model2Y2X(model, factors))
    problem, found = fixed.create_parameters(factors, rules, runs), []
    for _ in range(2):
        start = time.perf_counter()
        design = fixed.create_fixed_structure_design(problem, n_tries=1)[0]
        found.append({"seconds": time.perf_counter() - start, "result": design.to_numpy().tolist()})
    return min(found, key=lambda run: run["seconds"])


JOBS = {
    "pyoptex": exchange,
    "scores": scores,
    "train": training,
    "botorch": integrated_variance,
    "": selection,
}

if __name__ == "__main__":
    job, rows, count = (
        sys.argv[1],
        torch.as_tensor(np.load(sys.argv[2]), device=DEVICE),
        int(sys.argv[3]),
    )
    run = next(function for word, function in JOBS.items() if word in job)
    print(json.dumps(run(job, rows, count)))
