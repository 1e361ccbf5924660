"""Supernova distances in a flat ΛCDM universe."""

import jax.numpy as jnp
import numpy as np

START = {"omega_m": 0.3, "offset": 43.0}

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(16)


def distance_modulus(params, z):
    """The offset holds the Hubble constant and the supernovae's absolute magnitude."""
    along = z * (_NODES + 1) / 2
    expansion = jnp.sqrt(params["omega_m"] * ((1 + along) ** 3 - 1) + 1)
    return params["offset"] + 5 * jnp.log10((1 + z) * z * jnp.sum(_WEIGHTS / expansion) / 2)
