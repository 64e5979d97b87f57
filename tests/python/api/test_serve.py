"""examples/serve.py: a request gets from the pool what it would get alone."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from contract import F64

EXAMPLE = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[3] / "examples/serve.py")))


@pytest.mark.parametrize("size", [1, 3, 16])
@torch.no_grad()
def test_each_request_gets_what_it_would_get_alone(device, size):
    model = EXAMPLE.Model().to(device, F64)
    for layer in model.layers:  # a long memory that outweighs the embedding, so a leak would show
        layer.A_log.fill_(-2)
        layer.out_proj.weight.mul_(10)
    requests = [
        *EXAMPLE.random_requests(8),
        EXAMPLE.Request(5, [7], 1),
        EXAMPLE.Request(500, [7], 3),
    ]
    finished = list(EXAMPLE.serve(model, requests, size))

    assert sorted(id(x) for _, x in finished) == sorted(map(id, requests))
    for _, request in finished:
        assert len(request.reply) == request.count
        logits = model(torch.tensor([request.prompt + request.reply[:-1]], device=device))
        assert logits[0, -request.count :].argmax(1).tolist() == request.reply
    waited = [tick >= x.arrival + x.count for tick, x in finished]
    assert any(waited) == (size < len(requests))


def test_the_example_prints_every_reply(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["serve.py", "--requests", "5", "--slots", "2"])
    EXAMPLE.main()
    assert capsys.readouterr().out.count("ticks") == 5
