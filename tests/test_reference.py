"""The reference posteriors, where their data are at hand. The benchmark runs all ten."""

import pytest

import pyro_snf as snf
from benchmarks.reference_models import DATA, MODELS, errors, load

pytestmark = pytest.mark.skipif(
    not (DATA / "posteriors").is_dir(), reason="set PYRO_SNF_DATA to the reference data"
)


@pytest.mark.parametrize("name", ["earn_height", "blr_correlated", "gp_regr", "garch11"])
def test_accuracy_standard(name):
    data, reference = load(name)
    result = snf.fit(MODELS[name], (), data, seed=0, progress=False)
    mean_error, sd_error = errors(result.sample(4000), reference)
    assert result.diagnostics.ok and mean_error < 0.1 and sd_error < 0.1
