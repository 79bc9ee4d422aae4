"""Each kind of guide under each of Pyro's consumers is right, or raises."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import infer, poutine
from pyro.infer.autoguide import AutoGuideList, AutoNormal

import pyro_snf as snf
from tests.common import assert_mean, gaussian, gaussian_log_evidence

Y = torch.tensor([1.0, 2.0, 0.0])
LAYERS = {
    "bijection": lambda dim: [snf.Affine(dim)],
    "unadjusted": lambda dim: [snf.Affine(dim), snf.Langevin(0.2, beta=0.5)],
    "adjusted": lambda dim: [snf.Affine(dim), snf.Metropolis(1.0, beta=0.5)],
}
VECTORISED = {"max_plate_nesting": 1, "vectorize_particles": True}
LOSSES = {
    "Trace": lambda n: infer.Trace_ELBO(n, **VECTORISED),
    "TraceGraph": lambda n: infer.TraceGraph_ELBO(n, **VECTORISED),
    "TraceEnum": lambda n: infer.TraceEnum_ELBO(n, **VECTORISED, strict_enumeration_warning=False),
    "TraceMeanField": lambda n: infer.TraceMeanField_ELBO(n, **VECTORISED),
    "TraceIWAE": lambda n: snf.TraceIWAE(n, groups=n),
    # At alpha near 1 this is the ELBO.
    "Renyi": lambda n: infer.RenyiELBO(0.999, n, **VECTORISED),
    "JitTrace": lambda n: infer.JitTrace_ELBO(n, **VECTORISED),
    "ReweightedWakeSleep": lambda n: infer.ReweightedWakeSleep(n, **VECTORISED),
}
RAISES = {
    *((kind, loss) for kind in LAYERS for loss in ("JitTrace", "ReweightedWakeSleep")),
    ("adjusted", "TraceMeanField"),
    ("adjusted", "Renyi"),
}


@pytest.fixture(params=LAYERS)
def kind(request):
    return request.param


def shifted_guide(kind):
    guide = snf.AutoSNF(gaussian, LAYERS[kind])
    guide(Y)
    guide.layers[0].loc.data += 0.7
    return guide


@torch.no_grad()
def log_weights(guide):
    torch.manual_seed(1)
    u, log_density, _ = guide.propose((100_000,))
    return guide.density(u) - log_density


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("name", LOSSES)
def test_losses(kind, name, double):
    guide, loss = shifted_guide(kind), LOSSES[name](2000)
    loc, values, slopes, sides = guide.layers[0].loc, [], [], []
    if (kind, name) in RAISES:
        with pytest.raises(NotImplementedError):
            loss.loss_and_grads(gaussian, guide, Y)
        return
    for _ in range(15):
        loc.grad = None
        values.append(loss.loss_and_grads(gaussian, guide, Y))
        slopes.append(loc.grad)
    assert_mean(values, -log_weights(guide).mean(), 0.01)
    for shift in (0.1, -0.2):
        loc.data += shift
        sides.append(-log_weights(guide).mean())
    assert_mean(torch.cat(slopes), (sides[0] - sides[1]) / 0.2, 0.02)


def test_importance(kind):
    run = infer.Importance(gaussian, shifted_guide(kind), 300).run(Y)
    assert_mean((torch.stack(run.log_weights) - gaussian_log_evidence(Y)).exp(), 1.0)


@pytest.mark.parametrize("parallel", [False, True])
def test_predictive(kind, parallel):
    guide = shifted_guide(kind)
    draws = infer.Predictive(gaussian, guide=guide, num_samples=200, parallel=parallel)(Y)
    assert_mean(draws["z"], guide.propose((50_000,))[0].mean())
    svi = infer.SVI(gaussian, guide, pyro.optim.Adam({}), LOSSES["Trace"](4000))
    assert svi.evaluate_loss(Y) == pytest.approx(-log_weights(guide).mean().item(), abs=0.05)


def test_as_a_part_of_a_guide_list(kind):
    def local():
        with pyro.plate("others", 2):
            w = pyro.sample("w", dist.Normal(0.0, 1.0))
            pyro.sample("v", dist.Normal(w, 1.0), obs=torch.zeros(2))

    def model():
        gaussian(Y)
        local()

    guide = AutoGuideList(model)
    guide.append(AutoNormal(poutine.block(model, expose=["z"]), init_scale=0.8))
    guide.append(snf.AutoSNF(local, LAYERS[kind]))
    run = infer.Importance(model, guide, 300).run()
    log_evidence = gaussian_log_evidence(Y) - math.log(4 * math.pi)
    assert_mean((torch.stack(run.log_weights) - log_evidence).exp(), 1.0)
    with pytest.raises(ValueError, match=r"hidden by poutine\.block"):
        snf.AutoSNF(poutine.block(model, expose=["w"]))()
