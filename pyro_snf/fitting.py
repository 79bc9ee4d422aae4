"""From a Pyro model to its posterior in one call."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from pyro.infer import Trace_ELBO
from tqdm.auto import tqdm

from pyro_snf.guides import survey
from pyro_snf.guides.auto import AutoSNF
from pyro_snf.guides.flat import Call
from pyro_snf.guides.recipes import tight_layers
from pyro_snf.guides.training import train
from pyro_snf.posterior.correction import Corrector
from pyro_snf.posterior.diagnostics import diagnose
from pyro_snf.posterior.result import Result
from pyro_snf.seeding import seeded

#: From this many steps on, a richer guide ends up the tighter.
_LONG_RUN = 1000


def fit(
    model: Callable[..., Any],
    model_args: Sequence[Any] = (),
    model_kwargs: Mapping[str, Any] | None = None,
    *,
    guide: AutoSNF | None = None,
    loss: Any = None,
    steps: int | None = None,
    seed: int | None = None,
    progress: bool = True,
) -> Result:
    """Set up a guide for ``model``, train it, and correct its draws.

    :param guide: an :class:`AutoSNF` of this model, for layers of your own or to go on training.
    :param loss: a Pyro ELBO. The default is ``Trace_ELBO`` with 32 particles, or 64 in a long run.
    :param steps: the number of SVI steps. By default, training stops when the loss does. A long
        run, of 1,000 or more, trains :func:`tight_layers`.
    :param seed: makes the fit repeatable, and leaves torch's global generator untouched.
    :param progress: whether to show a progress bar.
    """
    if not isinstance(model_args, tuple | list):
        raise TypeError(
            f"model_args must be a tuple, not a {type(model_args).__name__}: write (data,)."
        )
    if steps is not None and operator.index(steps) < 0:
        raise ValueError(f"steps must be 0 or more, not {steps}.")
    if guide is not None and not isinstance(guide, AutoSNF):
        raise TypeError(
            f"fit corrects the draws of an AutoSNF, not of a {type(guide).__name__}. "
            "Train other guides with CompiledSVI."
        )
    call = Call(model, tuple(model_args), dict(model_kwargs or {}))
    ours = guide is None
    long = steps is not None and steps >= _LONG_RUN
    guide = AutoSNF(model, tight_layers if long else None) if guide is None else guide

    bar = tqdm(desc="set-up", disable=not progress, unit="step")
    try:
        with seeded(seed), torch.inference_mode(False), torch.enable_grad():
            guide.set_up(call.args, call.kwargs, bar.update)
            if not ours:
                survey.refuse_other_density(guide.density.flat, call, guide.frames.loc[0])
            batched = guide.density.batched

            def report(value: float) -> None:
                bar.set_postfix_str(f"loss {value:.2f}", refresh=False)
                bar.update()

            bar.set_description("training")
            if loss is None:
                loss = Trace_ELBO(num_particles=(64 if long else 32) if batched else 4)
            training = train(guide, loss, steps, report)
            bar.set_description("correcting")
            corrector, weights, draws = Corrector.tuned(
                guide, 4096 if batched else 2048, bar.update
            )
        diagnostics = diagnose(corrector, weights, draws, training.problems)
        bar.set_description("ok" if diagnostics.ok else "FAILED")
    finally:
        bar.close()
        if ours:
            guide.leave_store()
    return Result(corrector, draws, diagnostics, training.losses)
