"""``fit`` with default settings on the ten reference posteriors, each run in a fresh process.

Run with ``python -m benchmarks.reference``. The standard: over 4,000 draws, each coordinate's mean
is within 0.1 reference sd, and its sd within 10%. The time runs from the start of the process to
those draws, with an empty compiler cache.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time

import torch

from benchmarks.reference_models import DATA, MODELS, errors, load

LIMITS = {"mean": 0.1, "sd": 0.1, "seconds": 60, "GB": 2}


def measure(name, seed, dtype):
    from pyro_snf import fit

    torch.set_default_dtype(getattr(torch, dtype))
    data, reference = load(name)
    start = time.perf_counter()
    result = fit(MODELS[name], (), data, seed=seed, progress=False)
    fit_seconds = time.perf_counter() - start
    mean, sd = errors(result.sample(4000, seed=seed), reference)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # kB on Linux
    return {
        "mean": mean,
        "sd": sd,
        "fit": fit_seconds,
        "GB": peak / 2**20,
        "ok": result.diagnostics.ok,
        "log Z": result.log_evidence,
    }


def in_fresh_process(name, seed, dtype):
    command = [sys.executable, "-m", __spec__.name, name, "--dtype", dtype, "--child", str(seed)]
    with tempfile.TemporaryDirectory() as cache:
        start = time.perf_counter()
        environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache}
        output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
    return json.loads(output) | {"seconds": time.perf_counter() - start}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MODELS), metavar="posterior")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--dtype", choices=["float32", "float64"], default="float32")
    parser.add_argument("--child", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not (DATA / "posteriors").is_dir():
        parser.error(f"{DATA} has no posteriors folder: set PYRO_SNF_DATA")
    if options.child is not None:
        print(json.dumps(measure(options.names[0], options.child, options.dtype)))
        return

    print(f"Worst of seeds {options.seeds}, {options.dtype}.\n")
    print("| posterior | mean error | sd error | fit s | process s | GB | log Z | verdicts | met |")
    print("| --- " * 9 + "|")
    all_met = True
    for name in options.names:
        runs = [in_fresh_process(name, seed, options.dtype) for seed in options.seeds]
        met = all(run[key] <= limit for run in runs for key, limit in LIMITS.items())
        all_met &= met
        worst = {key: max(run[key] for run in runs) for key in runs[0]}
        lowest = min(run["log Z"] for run in runs)
        print(
            f"| {name} | {worst['mean']:.3f} | {worst['sd']:.3f} | {worst['fit']:.1f} "
            f"| {worst['seconds']:.1f} | {worst['GB']:.2f} | {lowest:.2f} to {worst['log Z']:.2f} "
            f"| {sum(run['ok'] for run in runs)}/{len(runs)} ok | {'yes' if met else 'NO'} |",
            flush=True,
        )
    sys.exit(not all_met)


if __name__ == "__main__":
    main()
