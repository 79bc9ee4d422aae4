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
from pyro_snf.guides.training import train
from pyro_snf.posterior.correction import Corrector
from pyro_snf.posterior.diagnostics import diagnose
from pyro_snf.posterior.result import Result
from pyro_snf.seeding import seeded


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
    :param loss: a Pyro ELBO. The default is ``Trace_ELBO`` with 32 particles.
    :param steps: the number of SVI steps. By default, training stops when the loss does.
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
    guide = AutoSNF(model) if guide is None else guide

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
            loss = Trace_ELBO(num_particles=32 if batched else 4) if loss is None else loss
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
