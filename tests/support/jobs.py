"""Jobs that take a mesh, and a program that runs them in a process of its own."""

import os
import pickle
import signal
import sys
from pathlib import Path

import jax
import numpy as np

import fisheral as fal
from tests.support.models import LINE, line, site_fit, sites

TABLE = sites(9001)


def batch(mesh, pool=TABLE, **options):
    options = {"n": 15, "error": "err", "pending": [3, 9000], "exclude": [8]} | options
    picks = fal.select(site_fit(), pool, mesh=mesh, **options)
    return np.append(picks.indices, [picks.stderr, picks.efficiency or 0])


def study(mesh, **options):
    return fal.simulate(
        line,
        LINE,
        lambda key, m: jax.random.normal(key, (m,)),
        {"ours": fal.DOptimal()},
        "b",
        **({"pool_size": 20, "rounds": 5, "realizations": 37, "mesh": mesh} | options),
    ).mse["ours"]


def members(mesh, **options):
    from tests.support.networks import BRIEF, SMALL, wave

    return fal.half_sample(SMALL, *wave(256), **BRIEF, mesh=mesh, **options)


def draws(mesh):
    import numpyro.distributions as dist

    prior, x = {"a": dist.Normal(0.0, 1.0), "b": dist.Normal(0.0, 1.0)}, np.arange(5.0)
    sampler = fal.Nuts(draws=200, warmup=50, chains=3)
    found = fal.sample_posterior(line, prior, x, x, fal.Gaussian(2.0), sampler=sampler, mesh=mesh)
    return found.samples["b"]


BATCHES = {
    "default": {"target": "slope"},
    "predictions": {"strategy": fal.IOptimal(), "error": TABLE.err.to_numpy()},
    "distances": {"strategy": fal.Lcmd()},
    "scores": {"strategy": fal.AdjustedFisher()},
    "limits": {"cost": "err", "budget": 5, "constraints": fal.SameLevel("site"), "n": None},
}


def failure(mesh, pool):
    try:
        batch(mesh, pool)
    except fal.InputError as error:
        return str(error)
    return ""


def as_one_of_two(folder, port, host):
    address, host = f"127.0.0.1:{port}", int(host)
    jax.distributed.initialize(address, 2, host, coordinator_bind_address=address)
    mesh = jax.make_mesh((jax.device_count(),), ("all",))
    mine = (TABLE.index >= 4500) == host
    ensemble = members(mesh, checkpoint=folder / "members")
    if not host:
        ensemble.save(folder / "saved")
    results = {name: batch(mesh, **options) for name, options in BATCHES.items()}
    results |= {
        "own rows": batch(mesh, TABLE.assign(x=TABLE.x.where(mine)), **BATCHES["default"]),
        "parquet": batch(mesh, folder / "pool.parquet", **BATCHES["limits"]),
        "chunks": batch(mesh, iter([TABLE[3000:] if host else TABLE[:3000]]), **BATCHES["limits"]),
        "fisher_scores": fal.fisher_scores(site_fit(), TABLE, error="err", mesh=mesh),
        "bad row": failure(mesh, TABLE.assign(x=TABLE.x.where(TABLE.index != 8000))),
        "same chunks": failure(mesh, iter([TABLE])),
        "study": study(mesh, checkpoint=folder / "study"),
        "members": ensemble.contrasts(np.eye(2)),
        "draws": draws(mesh),
    }
    (folder / f"{host}.pickle").write_bytes(pickle.dumps(results))


def killed_while_saving(folder):
    """Die with the third part half written."""
    from fisheral.runtime import checkpoints
    from fisheral.studies import campaign

    checkpoints.SECONDS_BETWEEN_SAVES, campaign._CPU_NUMBERS, save = 0, 500, np.savez

    def savez(path, *arrays):
        save(path, *arrays)
        if len(list(folder.iterdir())) == 3:
            os.truncate(path, 100)
            os.kill(os.getpid(), signal.SIGKILL)

    np.savez = savez
    study(None, checkpoint=folder)


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
