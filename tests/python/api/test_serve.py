"""examples/serve.py: a request gets from the server what it would get alone."""

import copy
import random
import runpy
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from contract import F64, assert_within

import linattn

EXAMPLE = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[3] / "examples/serve.py")))
PREFIX = EXAMPLE.orders(5, random.Random(2))[:200]  # its last block ends inside the second piece
EVERYTHING = EXAMPLE.Options(slots=3, prefix=PREFIX)


@pytest.fixture(scope="module")
def trained():
    torch.manual_seed(0)
    model = EXAMPLE.trained_model(30).requires_grad_(False)
    for layer in model.layers:  # a long memory, so that a leak between requests would show
        layer.A_log.clamp_(max=-1)
    return model


def new_requests():
    noise = torch.zeros(3, EXAMPLE.BYTES)
    return [
        *EXAMPLE.random_requests(5, PREFIX, 16),
        EXAMPLE.Request(1, b"{", noise[:1]),
        EXAMPLE.Request(2, PREFIX[:192], noise),
        EXAMPLE.Request(500, PREFIX[1:], noise),
    ]


def served(model, options):
    server, requests = EXAMPLE.Server(model, options), new_requests()
    assert sorted(map(id, server.serve(requests))) == sorted(map(id, requests))
    assert all(len(x.reply) == len(x.noise) for x in requests)
    return server, requests


@pytest.mark.parametrize(
    "change", [{}, {"slots": 1}, {"pieces": False}, {"prefix": b""}, {"drafts": False}], ids=str
)
def test_each_request_gets_the_tokens_that_it_would_get_alone(device, trained, change):
    model, options = copy.deepcopy(trained).to(device, F64), replace(EVERYTHING, **change)
    server, requests = served(model, options)
    for request in requests:
        tokens = torch.tensor([list(request.prompt + request.reply[:-1])], device=device)
        logits = model.head(model(tokens, model.layers))[0, -len(request.reply) :].cpu()
        assert (logits + request.noise).argmax(1).tolist() == list(request.reply)
        assert_within(torch.stack(request.logits), logits, 1e-9)
    spared = 4 * 192 if options.prefix else 0  # five prompts share three whole blocks
    assert server.prompt_tokens == sum(len(x.prompt) for x in requests) - spared
    assert 0 < server.accepted < server.drafted if options.drafts else server.drafted == 0


@pytest.mark.parametrize("drafts", [False, True])
def test_each_request_gets_the_same_bits_under_batch_invariant(device, trained, drafts):
    model = copy.deepcopy(trained).to(device)
    plain = EXAMPLE.Options(slots=1, pieces=False, drafts=drafts)
    with linattn.batch_invariant():
        requests = served(model, replace(EVERYTHING, drafts=drafts))[1]
        for request, twin in zip(requests, new_requests(), strict=True):
            (alone,) = EXAMPLE.Server(model, plain).serve([twin])
            assert torch.equal(torch.stack(request.logits), torch.stack(alone.logits))


def test_the_example_prints_a_speed_without_each_technique(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["serve.py", "--requests=2", "--tokens=4", "--steps=1"])
    EXAMPLE.main()
    lines = [x for x in capsys.readouterr().out.splitlines() if x.startswith("with")]
    assert len(lines) == 5
    assert all(float(x[18:].split()[0].replace(",", "")) > 0 for x in lines)
