"""Spreads one long sequence over processes, and checks the result against a single process.

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/sequence_parallel.py
"""

import argparse
import os

import torch
import torch.distributed as dist

import linattn


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=32768)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    arguments = parser.parse_args()
    if arguments.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if arguments.device == "cuda" else "gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()

    # Each rank draws the whole sequence only for the comparison.
    torch.manual_seed(0)
    whole = torch.randn(3, 1, 4, arguments.tokens, 64, device=arguments.device, requires_grad=True)
    mine = whole.detach().tensor_split(ranks, 3)[rank].requires_grad_()
    out = linattn.distributed.linear_attention(mine[0], mine[1], mine[2], is_causal=True)
    (grad,) = torch.autograd.grad(out.square().sum(), mine)

    whole_out = linattn.linear_attention(whole[0], whole[1], whole[2], is_causal=True)
    (whole_grad,) = torch.autograd.grad(whole_out.square().sum(), whole)
    torch.testing.assert_close(out, whole_out.tensor_split(ranks, 2)[rank])
    torch.testing.assert_close(grad, whole_grad.tensor_split(ranks, 3)[rank])
    print(f"rank {rank} of {ranks}: {out.size(2)} tokens match the single process")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
