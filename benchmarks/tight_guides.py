"""The guide's own ELBO gap on five posteriors, beside its ablations and two peers at equal time.

Run with ``python -m benchmarks.tight_guides``. Each run has one core and an empty compiler cache.
The peers train for as long as ``fit`` took in all, after pilot runs that choose their settings.
"""

import argparse
import math
import time

import pyro
import torch
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoIAFNormal

from benchmarks.evidence_models import PYRO, TARGETS, numpyro_names
from benchmarks.timing import empty_compiler_cache, on_each_core
from pyro_snf import AutoSNF, Chain, Warped, fit, tight_layers

STEPS, DRAWS, PARTICLES = 3000, 20_000, 16
ABLATIONS = {
    "fit": None,
    "no moves": lambda dim: [Warped(Chain([]), tight_layers(dim)[0].bijection)],
    "no bijection": lambda dim: [tight_layers(dim)[0].moves],
}


def ours(target, variant):
    model, layers = TARGETS[target][0](PYRO), ABLATIONS[variant]
    start = time.perf_counter()
    with empty_compiler_cache():
        guide = layers and AutoSNF(model, layers)
        guide = fit(model, guide=guide, steps=STEPS, seed=0, progress=False).guide
    seconds = time.perf_counter() - start
    with torch.no_grad():
        u, log_density, _ = guide.propose((DRAWS,))
        return (guide.density(u) - log_density).mean().item(), seconds


def iaf(target, seconds):
    model = TARGETS[target][0](PYRO)
    pyro.enable_validation(False)

    def elbo(rate, seconds):
        pyro.clear_param_store()
        pyro.set_rng_seed(0)
        guide = AutoIAFNormal(model, num_transforms=2)
        optimizer = pyro.optim.ClippedAdam({"lr": rate})
        loss = Trace_ELBO(PARTICLES, vectorize_particles=True)
        svi, start = SVI(model, guide, optimizer, loss), time.perf_counter()
        while (done := (time.perf_counter() - start) / seconds) < 1:
            for each in optimizer.optim_objs.values():
                each.param_groups[0]["lr"] = rate * (1 + math.cos(math.pi * done)) / 2
            svi.step()
        with torch.no_grad():
            value = -Trace_ELBO(DRAWS, vectorize_particles=True).loss(model, guide)
        return value if math.isfinite(value) else -math.inf

    return elbo(max((0.003, 0.01), key=lambda rate: elbo(rate, seconds / 10)), seconds)


def dais(target, seconds):
    import jax
    import numpyro
    from numpyro import infer

    model, key = TARGETS[target][0](numpyro_names()), jax.random.key(0)

    def elbo(rate, eta_max, steps):
        guide = infer.autoguide.AutoDAIS(
            model, K=8, base_dist="cholesky", eta_max=eta_max, init_loc_fn=infer.init_to_feasible
        )
        optimizer = numpyro.optim.ClippedAdam(
            lambda i: rate * (1 + jax.numpy.cos(math.pi * i / steps)) / 2
        )
        svi = infer.SVI(model, guide, optimizer, infer.Trace_ELBO(PARTICLES))
        state = svi.init(key)

        def scan(state):
            return jax.lax.scan(lambda state, _: svi.stable_update(state), state, length=steps)[0]

        compiled, start = jax.jit(scan).lower(state).compile(), time.perf_counter()
        params = jax.block_until_ready(svi.get_params(compiled(state)))
        each = (time.perf_counter() - start) / steps
        value = -float(infer.Trace_ELBO(DRAWS).loss(key, params, model, guide))
        return (value if math.isfinite(value) else -math.inf), each

    pilots = {pair: elbo(*pair, 4000) for pair in ((0.01, 0.1), (0.003, 0.1), (0.01, 0.5))}
    best = max(pilots, key=pilots.get)
    return max(pilots[best], elbo(*best, int(seconds / pilots[best][1])))[0]


def call(fn, *args):
    return fn(*args)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", default=list(TARGETS))
    targets = parser.parse_args().targets
    print(f"{'':12}seconds", *(f"{name:>14}" for name in (*ABLATIONS, "AutoDAIS", "AutoIAFNormal")))
    for target in targets:
        runs = list(on_each_core(ours, [(target, variant) for variant in ABLATIONS]))
        seconds = runs[0][1]
        peers = on_each_core(call, [(peer, target, seconds) for peer in (dais, iaf)])
        gaps = [TARGETS[target][1] - elbo for elbo in (*(run[0] for run in runs), *peers)]
        print(f"{target:12}{seconds:7.0f}", *(f"{gap:14.3f}" for gap in gaps), flush=True)


if __name__ == "__main__":
    main()
