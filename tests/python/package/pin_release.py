"""Store what users can store, as the installed linattn writes it, for test_stored to open.

    python tests/python/package/pin_release.py VERSION

Run it once for a release, on a build of that release. It writes stored/VERSION/:

    NAME.pickle        a layer, or an accelerated or linearized model, from torch.save
    NAME.jit           TorchScript
    NAME.pt2           an exported program
    NAME.pretrained/   a linearized model, from save_pretrained
    calls.pt           for each of those: (method, arguments, result, arguments after the call)
    state_dicts.pt     of the layers
    objects.pickle     all public functions and classes, and a linearized model's cache and reports
    interface.json     the operators' schemas and the manual's calls, for test_released
"""

import copy
import io
import json
import sys
import zipfile
from pathlib import Path

import interface
import pinned
import torch
import transformers

from linattn.integrations.transformers import compare


def run(module, method, arguments):
    """Call a method with positional arguments, or with a dict of keywords."""
    call = getattr(module, method)
    result = call(**arguments) if isinstance(arguments, dict) else call(*arguments)
    return result.logits if isinstance(result, transformers.utils.ModelOutput) else result


def record(module, calls):
    recorded = []
    for method, arguments in calls:
        after = copy.deepcopy(arguments)
        recorded.append((method, arguments, run(module, method, after), after))
    return recorded


def store(save, thing, path):
    """Save compressed, and without TorchScript's debug records, which hold source paths."""
    save(thing, buffer := io.BytesIO())
    with zipfile.ZipFile(buffer) as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            if not name.endswith(".debug_pkl"):
                target.writestr(zipfile.ZipInfo(name), source.read(name), zipfile.ZIP_DEFLATED)


def loose_objects(linearized, ids):
    things = interface.public_things(methods=False)
    return {
        "public": {name: x for name, x in things.items() if callable(x)},
        "ids": ids,
        "cache": linearized(ids[:, :-1], use_cache=True).cache,
        "reports": compare(linearized, ids),
    }


@torch.no_grad()
def main(folder):
    folder.mkdir()  # a pinned release is never rewritten
    torch.manual_seed(0)
    layers, calls = pinned.layers(), {}

    def add(file, save, thing, module, module_calls):
        store(save, thing, folder / file)
        calls[file] = record(module, module_calls)

    for name, (layer, layer_calls) in layers.items():
        add(f"{name}.pickle", torch.save, layer, layer, layer_calls)
        if name not in pinned.BLOCKS:
            add(f"{name}.jit", torch.jit.save, torch.jit.script(layer), layer, layer_calls)
    for name, (module, arguments) in pinned.programs(layers).items():
        program = torch.export.export(module, arguments)
        for graph_module in program.graph_module.modules():
            for node in graph_module.graph.nodes:
                node.meta.pop("stack_trace", None)
        add(f"{name}.pt2", torch.export.save, program, module, [("forward", arguments)])
    for name in pinned.FAMILIES:
        model = pinned.accelerated(name)
        add(f"accelerated_{name}.pickle", torch.save, model, model, pinned.model_calls())

    model, model_calls = pinned.linearized(), pinned.model_calls()
    add("linearized.pickle", torch.save, model, model, model_calls)
    model.save_pretrained(folder / "linearized.pretrained")
    calls["linearized.pretrained"] = calls["linearized.pickle"]

    store(torch.save, loose_objects(model, pinned.token_ids()), folder / "objects.pickle")
    state_dicts = {name: layer.state_dict() for name, (layer, _) in layers.items()}
    store(torch.save, state_dicts, folder / "state_dicts.pt")
    store(torch.save, calls, folder / "calls.pt")
    (folder / "interface.json").write_text(json.dumps(interface.released(), indent=1) + "\n")


if __name__ == "__main__":
    main(Path(__file__).parents[1] / "stored" / sys.argv[1])
