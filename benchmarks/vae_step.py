"""A warm training step of Burda's VAE at batch size 20, beside Pyro's and a hand-written one.

Run with ``python -m benchmarks.vae_step``. The compiler's cache starts empty.
"""

import math

import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SVI, RenyiELBO, Trace_ELBO
from torch.nn.functional import binary_cross_entropy_with_logits

from benchmarks.mnist import LATENTS, PIXELS, Decoder, Encoder, burda
from benchmarks.timing import compare, empty_compiler_cache, seconds
from pyro_snf import CompiledSVI, TraceIWAE

BATCH, WARM_UP, ROUNDS, STEPS = 20, 30, 7, 100
ADAM = {"lr": 1e-4, "fused": True}


def pyro_step(particles, x):
    decoder, encoder = Decoder(), Encoder()

    def model(x):
        pyro.module(f"decoder{particles}", decoder)
        with pyro.plate("rows", len(x)):
            z = pyro.sample("z", dist.Normal(x.new_zeros(LATENTS), 1.0).to_event(1))
            pyro.sample("x", decoder(z), obs=x)

    def guide(x):
        pyro.module(f"encoder{particles}", encoder)
        with pyro.plate("rows", len(x)):
            pyro.sample("z", encoder(x))

    loss = Trace_ELBO() if particles == 1 else RenyiELBO(0, particles, 1, vectorize_particles=True)
    svi = SVI(model, guide, pyro.optim.Adam(ADAM), loss)
    return lambda: svi.step(x)


def torch_step(particles, x):
    decoder, encoder = Decoder().net, Encoder().net
    optimizer = torch.optim.Adam([*decoder.parameters(), *encoder.parameters()], **ADAM)

    def step():
        loc, log_scale = encoder(x).chunk(2, -1)
        noise = torch.randn(particles, *loc.shape)
        z = loc + log_scale.exp() * noise
        pixels = x.expand(particles, -1, -1)
        errors = binary_cross_entropy_with_logits(decoder(z), pixels, reduction="none")
        log_weights = ((noise**2 - z**2) / 2 + log_scale).sum(-1) - errors.sum(-1)
        loss = (math.log(particles) - log_weights.logsumexp(0)).sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def our_step(engine, loss, x, **options):
    vae = burda()
    svi = engine(vae.model, vae.guide, pyro.optim.Adam(ADAM), loss, **options)
    return lambda: svi.step(x)


def main():
    torch.manual_seed(0)
    x = torch.bernoulli(torch.full((BATCH, PIXELS), 0.13))
    for particles in (1, 5):
        steps = {
            f"SVI, {'Trace_ELBO' if particles == 1 else 'RenyiELBO'}": pyro_step(particles, x),
            "hand-written torch": torch_step(particles, x),
            "SVI, TraceIWAE": our_step(SVI, TraceIWAE(particles), x),
            "CompiledSVI, TraceIWAE, as a graph": our_step(CompiledSVI, TraceIWAE(particles), x),
            "CompiledSVI, TraceIWAE": our_step(
                CompiledSVI, TraceIWAE(particles), x, expected_steps=100_000
            ),
        }
        with empty_compiler_cache():
            warm_up = {name: seconds(step, WARM_UP) * WARM_UP for name, step in steps.items()}
        print(f"K = {particles}")
        rounds = [{k: seconds(step, STEPS) for k, step in steps.items()} for _ in range(ROUNDS)]
        compare(rounds, warm_up)


if __name__ == "__main__":
    main()
