"""What flows and results show in a terminal, a notebook and a picture."""

import math

import matplotlib
import matplotlib.pyplot as plt
import pyro
import pyro.distributions as dist
import pytest
import torch

import pyro_snf as snf
from tests.common import gaussian, gaussian_log_evidence

matplotlib.use("Agg")
Y = torch.tensor([0.5, 1.5, 1.0])
NAME = "<script>$x_$"


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def result():
    return snf.fit(gaussian, (Y,), seed=0, progress=False)


def target(x):
    return -(x - 1).square().sum(-1) / 2


def test_a_result_shows_its_posterior_and_its_verdict(result):
    state = torch.get_rng_state()
    lines = repr(result).splitlines()
    name, *numbers = lines[2].split()
    exact = [0.75, 0.5, 0.75 - 0.822, 0.75, 0.75 + 0.822]
    assert name == "z" and list(map(float, numbers)) == pytest.approx(exact, abs=0.07)
    assert "Verdict: ok" in lines and all(x in result._repr_html_() for x in numbers)
    assert torch.equal(state, torch.get_rng_state())


def test_names_stay_text_and_long_sites_are_cut():
    def model():
        pyro.sample(NAME, dist.Normal(torch.zeros(3, 5), 1e-9).to_event(2))

    result = snf.fit(model, seed=0, progress=False)
    assert f"{NAME}[1, 4]" in repr(result) and "5 more coordinates" in repr(result)
    assert "<script>" not in result._repr_html_() and "&lt;script&gt;" in result._repr_html_()
    figure = snf.plot_layers(result, n=50)
    figure.canvas.draw()
    assert figure.axes[0].get_ylabel().endswith("[0, 1]")


def test_a_changed_model_shows_no_stale_numbers():
    y = Y.clone()
    result = snf.fit(lambda: gaussian(y), seed=0, progress=False)
    y += 1
    assert "has changed" in repr(result) and "mean" not in repr(result)


def test_a_flow_and_a_guide_show_a_line_for_each_layer(result):
    flow = snf.SNF(
        dist.Normal(torch.zeros(2), 1.0), [snf.Affine(2), snf.Reversed(snf.MALA(0.1, 3))], target
    )
    assert repr(flow).splitlines() == [
        "SNF of 5 parameters, from latent to data",
        "  base     Normal in 2 dimensions",
        "  layer 0  Affine(dim=2)",
        "  layer 1  Reversed(MALA(step_size=0.1, steps=3))",
        "  target   target",
    ]
    assert flow._repr_html_().count("<tr>") == 4
    assert repr(flow.push(7)).startswith("Path(value of shape (7, 2), 3 states")
    assert "first call" in repr(snf.AutoSNF(gaussian)) and "Underdamped" in repr(result.guide)


def test_plot_losses(result):
    raw, mean = snf.plot_losses([math.nan, *range(40), math.inf]).lines
    assert list(raw.get_xdata()) == list(range(2, 42))
    assert list(mean.get_ydata()) == [step + 0.5 for step in range(39)]
    floor = snf.plot_losses(result).lines[-1].get_ydata()[0]
    assert floor == pytest.approx(-gaussian_log_evidence(Y), abs=0.02)
    with pytest.raises(ValueError, match="finite"):
        snf.plot_losses([])


def test_plot_weights(result):
    flow = snf.SNF(dist.Normal(torch.zeros(1), 1.0), [], target)
    elbo, log_z = (line.get_xdata()[0] for line in snf.plot_weights(flow, n=20_000).lines)
    exact = math.log(2 * math.pi) / 2
    assert (elbo, log_z) == pytest.approx((exact - 0.5, exact), abs=0.04)
    log_z = snf.plot_weights(result).lines[1].get_xdata()[0]
    assert log_z == pytest.approx(gaussian_log_evidence(Y), abs=0.02)
    with pytest.raises(ValueError, match="target"):
        snf.plot_weights(snf.coupling_flow(2))
    with pytest.raises(TypeError, match="AutoSNF"):
        snf.plot_weights([1.0])


def test_a_picture_leaves_the_flow_as_it_was():
    flow = snf.glow_flow(2, blocks=1)
    before = {name: x.clone() for name, x in flow.state_dict().items()}
    snf.plot_layers(flow, 9 + torch.randn(50, 2))
    torch.testing.assert_close(flow.state_dict(), before)
