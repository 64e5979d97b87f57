"""What a linearized model loses and gains, beside the untouched one and a plain window.

The part ``fit`` saves a model in FOLDER, and the other parts load it. The text is Python's
reference manual in rows of 1,024 tokens. Every fifth row is for the test. Every fifteenth, from
row 7, was used to choose the settings of ``fit``. The model is fitted on the rest.
"""

import argparse
import random
import sys
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from harness.tables import Rows, print_table
from linattn.integrations.transformers import fit, linearize, load

sys.path.append(str(Path(__file__).parents[2] / "examples"))
import corpus
from linearize import perplexity, rival_window

LENGTH = 1024
OVERLAPPING_ROWS = 108  # about as many as fit records at once for distilgpt2
OTHER_TEXTS = {
    "the GPL, version 3": Path("/usr/share/common-licenses/GPL-3"),
    "argparse.py": Path(argparse.__file__),
}


class Study:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments = arguments
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
        rows = self.rows(corpus.read(None).decode())
        number = torch.arange(len(rows))
        self.test_rows = rows[number % 5 == 4]
        self.fit_rows = rows[(number % 5 != 4) & (number % 15 != 7)]

    def encode(self, text: str) -> Tensor:
        return torch.tensor(self.tokenizer(text, verbose=False).input_ids)

    def rows(self, text: str) -> Tensor:
        return self.encode(text).unfold(0, LENGTH, LENGTH)

    def pretrained(self) -> Any:
        name = self.arguments.model
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")

    def contenders(self) -> dict[str, Any]:
        hybrid, kept = load(self.arguments.folder), self.arguments.softmax_layers
        models = {"softmax": self.pretrained()}
        for window in (64, rival_window(hybrid)):
            models[f"window {window}"] = linearize(
                self.pretrained(), window=window, num_features=0, softmax_layers=kept
            )
        models["hybrid"] = linearize(self.pretrained(), softmax_layers=kept)
        # Layers that were fitted but are to be kept are left out.
        if missing := models["hybrid"].load_state_dict(hybrid.state_dict(), False).missing_keys:
            raise SystemExit(f"The saved model lacks {missing[0]}")
        return {name: x for name, x in models.items() if self.arguments.only in name}

    def fit(self) -> None:
        options, start = self.arguments, time.perf_counter()
        model = linearize(self.pretrained(), softmax_layers=options.softmax_layers)
        rows = self.fit_rows
        if options.more_text:
            ids = torch.cat([rows.flatten(), self.encode(corpus.paragraphs(are_prose=False))])
            rows = ids.unfold(0, LENGTH, len(ids) // OVERLAPPING_ROWS)
        rates = {"learning_rate": options.learning_rate, "label_weight": options.label_weight}
        fit(model, rows, steps=options.steps, layer_steps=300, **rates)
        model.save_pretrained(options.folder)
        print(f"Fitted on {len(rows)} rows in {time.perf_counter() - start:.0f} s")

    def perplexity(self) -> None:
        self._perplexities("the manual's test rows", self.test_rows[:8])

    def other(self) -> None:
        for name, path in OTHER_TEXTS.items():
            self._perplexities(name, self.rows(path.read_text())[:4])

    def long(self) -> None:
        """The test rows are not adjacent, so a continuous text is measured too."""
        self._perplexities("test rows, joined in fours", self.test_rows[:8].view(2, -1))
        name, path = next(iter(OTHER_TEXTS.items()))
        self._perplexities(name, self.encode(path.read_text())[None, : 4 * LENGTH])

    def _perplexities(self, name: str, rows: Tensor) -> None:
        results = (
            {"attention": attention, "perplexity": f"{perplexity(model, rows):.2f}"}
            for attention, model in self.contenders().items()
        )
        print_table(f"{name}, {list(rows.shape)} tokens", results)

    def passkey(self) -> None:
        gaps, trials = (16, 128, 512), 10

        def results() -> Rows:
            for name, model in self.contenders().items():
                hits = {x: sum(self._recalls(model, x, n) for n in range(trials)) for x in gaps}
                yield {"attention": name} | {f"{x} tokens between": str(hits[x]) for x in gaps}

        print_table(f"Passkeys of five digits recalled, of {trials}", results())

    @torch.no_grad()
    def _recalls(self, model: Any, gap: int, trial: int) -> bool:
        """Whether greedy decoding gives the whole key."""
        filler = self.test_rows[trial % len(self.test_rows)]
        key = self.encode(f" {random.Random(trial).randrange(10_000, 100_000)}")
        cue, stop = self.encode("\nThe passkey is"), self.encode(". Remember it.\n")
        ids = torch.cat([filler[:32], cue, key, stop, filler[32 : 32 + gap], cue, key])
        logits = model(ids[None, :-1], use_cache=False, logits_to_keep=len(key)).logits
        return torch.equal(logits[0].argmax(1), key)

    def speed(self) -> None:
        models = {"softmax": self.pretrained(), "hybrid": load(self.arguments.folder)}
        results = (
            {"tokens": f"{length:,}", "attention": name}
            | _speed(model, self.fit_rows.flatten()[None, :length])
            for length in (1024, 8192)
            for name, model in models.items()
        )
        print_table("One sequence in float32", results)


@torch.no_grad()
def _speed(model: Any, ids: Tensor, steps: int = 32) -> dict[str, str]:
    """The last ``steps`` tokens are decoded one by one, and their median time counts."""
    model(ids[:, :128])
    start = time.perf_counter()
    cache = model(ids[:, :-steps], logits_to_keep=1).cache
    times = [time.perf_counter()]
    for token in ids[:, -steps:].split(1, 1):
        model(token, cache=cache)
        times.append(time.perf_counter())
    prefill = (ids.size(1) - steps) / (times[0] - start)
    step = torch.tensor(times, dtype=torch.float64).diff().median()
    held = (y for x in cache.layers for y in getattr(x, "state", (x.keys, x.values)))
    return {
        "prefill, tokens/s": f"{prefill:,.0f}",
        "decoding, tokens/s": f"{1 / step:.1f}",
        "cache, MB": f"{sum(x.nbytes for x in held) / 1e6:.1f}",
    }


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser("run.py linearized", description=__doc__)
    parser.add_argument("model", help="a name on the Hub")
    parser.add_argument("folder", type=Path)
    parts = ["fit", "perplexity", "other", "long", "passkey", "speed"]
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--learning-rate", type=float, default=0.01)
    parser.add_argument("--label-weight", type=float, default=0.5)
    parser.add_argument(
        "--more-text",
        action="store_true",
        help="also fit on the manual's lists and code, and let the rows overlap",
    )
    parser.add_argument("--softmax-layers", type=int, nargs="*", default=[])
    parser.add_argument("--only", default="", help="measure the models with this in their name")
    arguments = parser.parse_args(argv)
    transformers.logging.disable_progress_bar()
    print(f"{arguments.model}, torch {torch.__version__}, {torch.get_num_threads()} threads")
    study = Study(arguments)
    for part in arguments.parts:
        getattr(study, part)()
