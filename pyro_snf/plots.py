"""Pictures of flows. They need matplotlib: ``pip install pyro_snf[plot]``."""

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from pyro_snf.flow import SNF

if TYPE_CHECKING:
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
