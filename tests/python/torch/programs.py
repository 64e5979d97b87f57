"""Scripted and exported programs, after saving and loading them."""

import io

import torch
from contract import script
from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu


def saved_and_loaded(thing, save, load):
    file = io.BytesIO()
    save(thing, file)
    return load(io.BytesIO(file.getvalue()))


def scripted(module):
    return saved_and_loaded(script(module), torch.jit.save, torch.jit.load)


def exported(module, example, **options):
    program = torch.export.export(module, example, **options)
    return saved_and_loaded(program, torch.export.save, torch.export.load)


def packaged(program, folder, monkeypatch):
    """An exported program, compiled by AOTInductor."""
    # torch 2.11 caches declarations by the id of a short-lived method. If the id is used again, the
    # C++ lacks one. So those methods stay alive here.
    declare, alive = CppWrapperCpu.codegen_int_array_var, []

    def keep_and_declare(*given, **options):
        alive.append(given)
        return declare(*given, **options)

    monkeypatch.setattr(CppWrapperCpu, "codegen_int_array_var", keep_and_declare)
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(folder / "model.pt2"))
    return torch._inductor.aoti_load_package(path)
