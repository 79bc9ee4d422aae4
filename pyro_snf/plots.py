"""Pictures of flows and gradients. They need matplotlib, which is the ``plot`` extra."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from pyro_snf.flow import SNF

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_COLUMNS = 5


def plot_layers(
    flow: SNF,
    data: Any = None,
    condition: Tensor | None = None,
    *,
    n: int = 2000,
    coordinates: tuple[int, int] = (0, 1),
) -> "Figure":
    """The particles after each layer: ``n`` pushed from the base or, given ``data``, those pulled.

    A particle keeps the colour of its first coordinate at the start. A state that lacks one of
    the two ``coordinates`` is shown as a histogram.
    """
    import matplotlib.pyplot as plt

    names = [f"{index}: {type(layer).__name__}" for index, layer in enumerate(flow.layers)]
    with torch.no_grad():
        path = flow.push(n, condition) if data is None else flow.pull(data, condition)
    titles = ["base", *names] if data is None else ["data", *reversed(names)]
    states = [state.reshape(-1, state.shape[-1]).cpu() for state in path.states]
    if not 0 <= min(coordinates) < max(state.shape[1] for state in states):
        raise ValueError(f"No state of the flow has the coordinates {coordinates}.")

    columns = min(len(states), _COLUMNS)
    rows = math.ceil(len(states) / columns)
    figure = plt.figure(figsize=(2.6 * columns, 2.6 * rows), layout="constrained")
    colours = states[0][:, 0].argsort().argsort()
    for index, (state, title) in enumerate(zip(states, titles, strict=True)):
        axes = figure.add_subplot(rows, columns, index + 1)
        finite = state.isfinite().all(-1)
        lost = "" if finite.all() else f" ({(~finite).sum()} not finite)"
        axes.set_title(title + lost, fontsize="medium")
        if max(coordinates) < state.shape[1]:
            x, y = state[finite][:, list(coordinates)].T
            axes.scatter(x, y, c=colours[finite], s=3, alpha=0.6, linewidths=0, rasterized=True)
        else:
            axes.hist(state[finite, min(*coordinates, state.shape[1] - 1)], bins=50, density=True)
    return figure


def plot_snr(
    ratios: Mapping[int, Mapping[str, Tensor]],
    repeats: int | None = None,
    *,
    label: str = "",
    axes: "Axes | None" = None,
) -> "Axes":
    """Each parameter's mean signal-to-noise ratio against the number of particles.

    :param ratios: what :func:`gradient_snr` gave, for each number of particles.
    :param repeats: draws the floor below which that many repeats cannot see.
    :param label: added to the parameters' names, to tell losses apart on the same ``axes``.
    """
    import matplotlib.pyplot as plt

    if not ratios:
        raise ValueError("Pass {num_particles: gradient_snr(...)}, with at least one entry.")
    axes = plt.figure(layout="constrained").add_subplot() if axes is None else axes
    for name in dict.fromkeys(name for each in ratios.values() for name in each):
        counts = sorted(count for count in ratios if name in ratios[count])
        means = [ratios[count][name].mean().item() for count in counts]
        # Matplotlib reads dollars as mathematics, and hides labels that start with "_".
        axes.loglog(counts, means, "o-", label=f" {name} {label}".rstrip().replace("$", r"\$"))
    if repeats is not None:
        axes.axhline(repeats**-0.5, color="grey", linestyle=":", label=" floor")
    axes.set(xlabel="particles", ylabel="signal-to-noise ratio")
    axes.legend()
    return axes
