"""Transition kernels as Pyro distributions."""

from pyro_snf.distributions.adjusted import HMCKernel, MALAKernel, MetropolisKernel
from pyro_snf.distributions.euler import EulerKernel
from pyro_snf.distributions.unadjusted import LangevinKernel, UnderdampedKernel

__all__ = [
    "EulerKernel",
    "HMCKernel",
    "LangevinKernel",
    "MALAKernel",
    "MetropolisKernel",
    "UnderdampedKernel",
]
