"""Random padded and packed batches for models of transformers, in every form of mask and mark."""

import random
from itertools import pairwise
from typing import NamedTuple

import torch

# The mask's own forms come first. Each of the others goes with a 2-D mask of 0 and 1.
FORMS = ["numbers", "bool_4d", "additive_4d", "position_ids", "seq_idx", "cu_seq_lens_q"]


class Batch(NamedTuple):
    ids: torch.Tensor  # [B, T]; padding has ordinary ids, whose embeddings are not 0
    numbers: torch.Tensor  # [B, T]: each token's document, from 1 in each row, and 0 for padding

    @classmethod
    def of(cls, *rows):
        """Each row is a string of its tokens' numbers, such as "00112"."""
        numbers = torch.tensor([list(map(int, row)) for row in rows])
        return cls(torch.randint(3, 50, numbers.shape), numbers)

    @classmethod
    def draw(cls, rng: random.Random):
        width, is_packed = rng.randint(2, 14), rng.random() < 0.5
        places = rng.choice(["", "left", "right", "left right", "left middle right"])

        def row():
            first = rng.randrange(width) * rng.randint(0, 1) if "left" in places else 0
            last = rng.randrange(first, width) if "right" in places else width - 1
            text, number = "0" * first + "1", 1
            for _ in range(first, last):
                is_gap = "middle" in places and rng.random() < 0.25
                number += is_packed and not is_gap and number < 9 and rng.random() < 0.25
                text += "0" if is_gap else str(number)
            return text.ljust(width, "0")

        return cls.of(*(row() for _ in range(rng.randint(1, 3))))

    @property
    def is_token(self):
        return self.numbers > 0

    @property
    def positions(self):
        """0 for padding, as ``generate`` has it."""
        is_same = self.numbers[:, :, None] == self.numbers[:, None]
        return is_same.tril(-1).sum(2) * self.is_token

    @property
    def starts(self):
        """The first token of each document but a row's first."""
        return (self.numbers > 1) & (self.positions == 0)

    @property
    def has_gap(self):
        """Whether a token follows padding that follows a token."""
        is_gap = ~self.is_token & (self.is_token.cumsum(1) > 0)
        return bool((self.is_token & (is_gap.cumsum(1) > 0)).any())

    def marks(self, form, first=0, end=None):
        """The keywords of a call on the columns from ``first`` to ``end``."""
        now, numbers = slice(first, end), self.numbers[:, :end]
        if form == "numbers":
            return {"attention_mask": numbers}
        if form.endswith("4d"):
            owners = numbers.cummax(1).values  # a padded query sees the document before it
            sees = ((owners[:, :, None] == numbers[:, None]) & (numbers > 0)[:, None]).tril()
            sees = sees[:, None, now]
            return {"attention_mask": sees if form == "bool_4d" else ~sees * -1e30}
        mask = {} if self.is_token.all() else {"attention_mask": (numbers > 0).long()}
        if form == "position_ids":
            return mask | {form: self.positions[:, now]}
        if form == "seq_idx":
            return mask | {form: (self.numbers - 1)[:, now].int()}
        firsts = self.starts[:, now].clone()
        firsts[:, 0] = True
        offsets = [*firsts.flatten().nonzero()[:, 0].tolist(), firsts.numel()]
        return mask | {form: torch.tensor(offsets, dtype=torch.int32)}

    def alone(self, model):
        """The logits of the tokens, ``[tokens, vocabulary]``, with each document run alone."""
        documents = [
            ids[numbers == number]
            for ids, numbers in zip(self.ids, self.numbers, strict=True)
            for number in range(1, int(numbers.max()) + 1)
        ]
        return torch.cat([model(ids[None], use_cache=False).logits[0] for ids in documents])


def draw_calls(rng: random.Random, width):
    """The first and the end column of each of some calls."""
    cuts = rng.sample(range(1, width), min(rng.choice([0, 0, 1, 2, 4]), width - 1))
    return list(pairwise([0, *sorted(cuts), width]))
