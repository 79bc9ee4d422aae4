"""A rewritten graph gives what the code gives, on random programs and on known traps."""

import random

import pytest
import torch
from torch.distributions import Normal

from pyro_snf.compile.graph import Graph
from pyro_snf.compile.record import Recorder

ROWS, COLUMNS = 70, 64
SHAPES = [(ROWS, COLUMNS), (ROWS, 1), (COLUMNS,), (1, COLUMNS), (), (1, 1)]
NUMBERS = [0, 1, -1, 2, 0.5, -4.0, 3, 0.1, 1024]


def as_graph(fn, inputs):
    recorder = Recorder(inline=False)
    recorder.record(fn, inputs)
    assert recorder.failure is None
    return Graph(recorder.recording, inputs, fold_data=True, native=False)


def written(x, y, number):
    z = x * y + number
    z.view(-1)[:1].add_(1) if z.is_contiguous() else z.mul_(2)
    return z


STEPS = [
    lambda x, y, c: x + y,
    lambda x, y, c: x - y,
    lambda x, y, c: x * y,
    lambda x, y, c: x / (y * y + 1),
    lambda x, y, c: torch.add(x, y, alpha=c),
    lambda x, y, c: x * c,
    lambda x, y, c: x / (c or 8),
    lambda x, y, c: c - x,
    lambda x, y, c: x + c,
    lambda x, y, c: -x,
    lambda x, y, c: x * torch.full(y.shape, c, dtype=x.dtype),
    lambda x, y, c: torch.full(y.shape, c, dtype=x.dtype) / (x * x + 1),
    lambda x, y, c: x.tanh() ** 2,
    lambda x, y, c: torch.where(x > y + 0.123, x, y * c),
    lambda x, y, c: x.expand(ROWS, COLUMNS),
    lambda x, y, c: x.expand(ROWS, COLUMNS).sum(1, keepdim=True) / COLUMNS,
    lambda x, y, c: x.expand(ROWS, COLUMNS).sum(0) / ROWS,
    lambda x, y, c: x.expand(ROWS, COLUMNS).sum((0, -1)) / 4096,
    lambda x, y, c: x[None, ..., None].sum(-1)[0],
    lambda x, y, c: x.expand(ROWS, COLUMNS).T.contiguous().T,
    lambda x, y, c: x.expand(ROWS, COLUMNS).reshape(COLUMNS, ROWS).T,
    lambda x, y, c: x.expand(ROWS, COLUMNS) @ y.expand(ROWS, COLUMNS)[:COLUMNS].T / 64,
    lambda x, y, c: torch.nn.functional.layer_norm(x.expand(ROWS, COLUMNS) + 0, [COLUMNS], eps=1),
    lambda x, y, c: (x + 0 * y).as_strided([], []),
    lambda x, y, c: torch.cat([x[None]]).squeeze_(0),
    lambda x, y, c: (x + y).masked_fill_(x > 0.123, c).mul_(y).add_(x, alpha=c).clamp_(max=9),
    lambda x, y, c: torch.nn.functional.softplus(x * c, threshold=40) * y**0,
    lambda x, y, c: (
        x.expand(ROWS, COLUMNS)[:, None].bmm(y.expand(ROWS, COLUMNS)[:1].expand(ROWS, COLUMNS, -1))[
            :, 0
        ]
        / 64
    ),
    lambda x, y, c: x.expand(ROWS, COLUMNS).transpose(0, -1).transpose(1, 0),
    written,
]


@pytest.mark.parametrize("seed", range(150))
def test_random_programs_and_their_gradients(seed):
    choose = random.Random(seed)
    program = [
        (choose.choice(STEPS), *(choose.randint(-5, -1) for _ in "xy"), choose.choice(NUMBERS))
        for _ in range(14)
    ]
    shapes = choose.sample(SHAPES, len(SHAPES))

    def run(*inputs):
        values = [x.detach().requires_grad_() for x in inputs]
        for step, first, second, number in program:
            values.append(step(values[first], values[second], number))
        total = values[-1].sum() + values[-3].sum()
        slopes = torch.autograd.grad(total, values[: len(inputs)], materialize_grads=True)
        return [x.detach() for x in (*values[-2:], *slopes)]

    recorded, new = ([torch.randn(shape, dtype=torch.float64) for shape in shapes] for _ in "12")
    before = [x.clone() for x in new]
    for found, expected in zip(as_graph(run, recorded)(new), run(*new), strict=True):
        scale = 1 + expected.abs().max().item()
        torch.testing.assert_close(found, expected, rtol=1e-7, atol=1e-7 * scale)
    assert all(map(torch.equal, before, new))


@pytest.mark.parametrize(("centre", "unit"), [(0, 1), (0, 1e12), (0, 1e-12), (1e5, 1)])
def test_a_likelihood_takes_few_passes_and_keeps_its_precision(centre, unit):
    data = centre + unit * torch.randn(5000)

    def run(loc, scale):
        loc, scale = (x.detach().requires_grad_() for x in (loc, scale))
        value = Normal(loc, scale, validate_args=False).expand([8, 5000]).log_prob(data.to(loc))
        return [value.sum(1).detach(), *torch.autograd.grad(value.sum(1).sum(), [loc, scale])]

    inputs = [centre + unit * torch.randn(8, 1), unit * (2 + torch.rand(8, 1))]
    graph = as_graph(run, inputs)
    assert graph.work.elements < 4 * 8 * 5000
    for found, exact in zip(graph(inputs), run(*(x.double() for x in inputs)), strict=True):
        torch.testing.assert_close(found.double(), exact, rtol=1e-4, atol=0)


def test_division_stays_exact():
    days = 49 * torch.arange(100, dtype=torch.float64)
    assert as_graph(lambda x: [(x / 49 + 1).floor()], [days])([days])[0].equal(days / 49 + 1)


def test_a_gradient_that_does_not_broadcast():
    def run(x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(torch.nn.functional.gelu(x).sum(1).square().sum(), x)

    x = torch.randn(5, 7)
    torch.testing.assert_close(as_graph(run, [x])([x]), list(run(x)))
