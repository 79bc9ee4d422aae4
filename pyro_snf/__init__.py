"""Stochastic normalizing flows for Pyro."""

from pyro_snf.annealing import Bridge, Schedule
from pyro_snf.compile.captured import SlowPathWarning
from pyro_snf.compile.svi import CompiledSVI
from pyro_snf.core import Chain, Context, Layer, Reversed, Step
from pyro_snf.distributions import (
    HMCKernel,
    LangevinKernel,
    MALAKernel,
    MetropolisKernel,
    UnderdampedKernel,
)
from pyro_snf.fitting import fit
from pyro_snf.flow import SNF, Path
from pyro_snf.guides.auto import AutoSNF
from pyro_snf.layers.adapter import FromTransform
from pyro_snf.layers.bijection import Bijection
from pyro_snf.layers.coupling import Coupling
from pyro_snf.layers.linear import Affine, LULinear, Permute
from pyro_snf.layers.mcmc import HMC, MALA, Langevin, Metropolis, Underdamped
from pyro_snf.objectives.kl import forward_kl, reverse_kl
from pyro_snf.posterior.diagnostics import Diagnostics
from pyro_snf.posterior.result import Result

__all__ = [
    "HMC",
    "MALA",
    "SNF",
    "Affine",
    "AutoSNF",
    "Bijection",
    "Bridge",
    "Chain",
    "CompiledSVI",
    "Context",
    "Coupling",
    "Diagnostics",
    "FromTransform",
    "HMCKernel",
    "LULinear",
    "Langevin",
    "LangevinKernel",
    "Layer",
    "MALAKernel",
    "Metropolis",
    "MetropolisKernel",
    "Path",
    "Permute",
    "Result",
    "Reversed",
    "Schedule",
    "SlowPathWarning",
    "Step",
    "Underdamped",
    "UnderdampedKernel",
    "fit",
    "forward_kl",
    "reverse_kl",
]
