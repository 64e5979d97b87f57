"""Spreads a layer's packed documents over processes, and checks the result against one process.

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/sequence_parallel.py
"""

import argparse
import copy
import os

import torch
import torch.distributed as dist

import linattn


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=32768)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    arguments = parser.parse_args()
    tokens, device = arguments.tokens, arguments.device
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()

    # Each rank keeps an ordinary layer and the whole row only for the comparison.
    torch.manual_seed(0)
    alone = linattn.nn.GatedDeltaNet(128, 2, device=device)
    row = torch.randn(1, tokens, 128, device=device)
    cu_seqlens = torch.tensor([0, tokens // 5, tokens], device=device)  # the same on every rank

    layer = linattn.distributed.sequence_parallel(copy.deepcopy(alone))
    out = layer(row.tensor_split(ranks, 1)[rank], cu_seqlens=cu_seqlens)
    (out.square().sum() / tokens).backward()
    for parameter in layer.parameters():
        dist.all_reduce(parameter.grad)  # sums the ranks' shares

    whole_out = alone(row, cu_seqlens=cu_seqlens)
    (whole_out.square().sum() / tokens).backward()
    torch.testing.assert_close(out, whole_out.tensor_split(ranks, 1)[rank])
    for parameter, expected in zip(layer.parameters(), alone.parameters(), strict=True):
        torch.testing.assert_close(parameter.grad, expected.grad)
    print(f"rank {rank} of {ranks}: {out.size(1)} tokens match the single process")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
