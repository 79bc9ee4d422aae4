"""What a result does after the fit: predict, save, load, and survive Ctrl-C."""

import subprocess
import sys
from pathlib import Path

import pyro
import pyro.distributions as dist
import pytest
import torch

import pyro_snf as snf
from pyro_snf.guides import training
from pyro_snf.posterior.correction import Corrector
from tests.common import assert_mean, gaussian
from tests.test_fit import Y, fit

X = torch.linspace(-1, 1, 10)


def regression(x, y=None):
    slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
    offset = pyro.param("offset", torch.tensor(1.0), constraint=dist.constraints.positive)
    with pyro.plate("rows", len(x)):
        mean = pyro.deterministic("mean", offset + slope * x, event_dim=0)
        pyro.sample("y", dist.Normal(mean, 1.0), obs=y)


def test_predict_on_other_rows():
    result, new = fit(regression, X, 1 + 2 * X), torch.tensor([0.0, 1.0, 3.0])
    precision = 1 + X.square().sum()
    mean = pyro.param("offset").item() + new * 2 * (precision - 1) / precision
    for predictions in (result.predict(new), result.predict(new, y=0 * new)):
        assert {k: x.shape for k, x in predictions.items()} == dict.fromkeys(
            ["mean", "y"], (1000, 3)
        )
        assert_mean(predictions["y"], mean)
        assert_mean((predictions["y"] - mean) ** 2, 1 + new**2 / precision)


def test_predict_redraws_local_latents_only_when_told():
    def model(n, y=None):
        with pyro.plate("rows", n):
            pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(0.0, 1.0)), 1.0), obs=y)

    result = fit(model, 3, Y)
    assert_mean(result.predict(3)["y"], Y / 2)
    assert_mean(result.predict(2, redraw=["z"])["y"] ** 2, 2.0)
    with pytest.raises(ValueError, match=r"redraw=\['z'\]"):
        result.predict(2)


def test_a_new_process_gives_the_same_draws(tmp_path):
    result = fit(regression, X, 2 + X)
    result.save(tmp_path / "fit.snf")
    script = (
        "import sys, torch, pyro_snf; from tests.test_result import regression, X\n"
        "result = pyro_snf.load(sys.argv[1] + '/fit.snf', regression, (X, 2 + X))\n"
        "torch.save([result.sample(50, seed=1), str(result)], sys.argv[1] + '/draws.pt')"
    )
    subprocess.run(
        [sys.executable, "-c", script, tmp_path], check=True, cwd=Path(__file__).parents[1]
    )
    draws, text = torch.load(tmp_path / "draws.pt")
    torch.testing.assert_close(draws, result.sample(50, seed=1))
    assert text == str(result)


def test_own_layers_and_more_training(tmp_path):
    def layers(dim):
        return [snf.Affine(dim), snf.MALA(0.5, 2, 0.9)]

    result = fit(gaussian, Y, guide=snf.AutoSNF(gaussian, layers), steps=3)
    assert result.diagnostics.layers[0].acceptance is None
    assert 0.8 < result.diagnostics.layers[1].acceptance < 1
    result.save(path := tmp_path / "fit")
    for wrong, message in [(None, "layers of your own"), (lambda dim: [], "other layers")]:
        with pytest.raises(ValueError, match=message):
            snf.load(path, gaussian, (Y,), layers=wrong)
    loaded = snf.load(path, gaussian, (Y,), layers=layers)
    torch.testing.assert_close(loaded.guide.state_dict(), result.guide.state_dict())
    assert_mean(fit(gaussian, Y, guide=loaded.guide, steps=3).sample(4000)["z"], 0.75)


def test_the_first_format_still_opens():
    result = snf.load(Path(__file__).parent / "version_1.snf", gaussian, (Y,))
    assert result.diagnostics.ok and len(result.losses) == 25
    assert_mean(result.sample(4000)["z"], 0.75)


class Payload:
    def __reduce__(self):
        return print, ("code ran",)


def test_wrong_files_are_refused_and_change_nothing(tmp_path, capsys, monkeypatch):
    result, path, bad = fit(regression, X, 2 + X), tmp_path / "fit", tmp_path / "bad"
    result.save(path)
    whole = path.read_bytes()
    flipped = bytearray(whole)
    flipped[len(whole) // 2] ^= 1
    for contents in (b"", whole[:-100], flipped):
        bad.write_bytes(contents)
        with pytest.raises(ValueError, match="damaged"):
            snf.load(bad, regression, (X, 2 + X))
    newer = {**torch.load(path), "version": 2}
    for contents, message in [(Payload(), "damaged"), ({}, "not written"), (newer, "Upgrade")]:
        torch.save(contents, bad)
        with pytest.raises(ValueError, match=message):
            snf.load(bad, regression, (X, 2 + X))
    assert not capsys.readouterr().out

    monkeypatch.setattr(torch, "save", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        result.save(path)
    assert path.read_bytes() == whole and len(list(tmp_path.iterdir())) == 2

    pyro.clear_param_store()
    with pytest.raises(ValueError, match="differ at 'slope'"):
        snf.load(path, gaussian, (Y,))
    with pytest.raises(ValueError, match="other data"):
        snf.load(path, regression, (X, 2.01 + X))
    assert pyro.param("offset").item() == 1


def test_ctrl_c_keeps_the_work(monkeypatch):
    step, calls = training._step, iter(range(100))

    def interrupt(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr(training, "_step", lambda *a: step(*a) if next(calls) < 30 else interrupt())
    result = fit(gaussian, Y, steps=500)
    assert len(result.losses) == 25
    assert_mean(result.sample(1000)["z"], 0.75)

    monkeypatch.setattr(Corrector, "tuned", interrupt)
    with pytest.raises(KeyboardInterrupt) as caught:
        fit(gaussian, Y)
    monkeypatch.undo()
    assert not list(pyro.get_param_store())
    assert_mean(fit(gaussian, Y, guide=caught.value.guide).sample(1000)["z"], 0.75)
