"""From LLVM's text to a function in this process, with a cache on disk."""

import contextlib
import ctypes
import hashlib
import pathlib

import llvmlite.binding as llvm
from numba.core.caching import FunctionCache
from numba.core.compiler_lock import global_compiler_lock


def _optimized(code: str, machine: llvm.TargetMachine) -> bytes:
    module = llvm.parse_assembly(code)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return machine.emit_object(module)


def _object_code(code: str, machine: llvm.TargetMachine, target: object) -> bytes:
    """A file starts with the digest of the rest, since damaged code would be run."""
    name = hashlib.sha256(f"{target}{code}".encode()).hexdigest()[:32]
    file = None
    # Either is raised where there is no folder to write to.
    with contextlib.suppress(RuntimeError, OSError):
        file = pathlib.Path(FunctionCache(address_of).cache_path, f"loop-{name}.o")
        stored = file.read_bytes()
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:
            return stored[32:]
    compiled = _optimized(code, machine)
    with contextlib.suppress(OSError):
        if file is not None:
            file.write_bytes(hashlib.sha256(compiled).digest() + compiled)
    return compiled


def address_of(code: str, name: str) -> int:
    """Of the function `name` in `code`, which lasts as long as the process."""
    with global_compiler_lock:
        cpu, features = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
        target = llvm.Target.from_triple(llvm.get_process_triple())
        machine = target.create_target_machine(cpu, features, jit=True)
        compiled = _object_code(code, machine, (cpu, features, llvm.llvm_version_info))
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        engine.add_object_file(llvm.ObjectFileRef.from_data(compiled))
        engine.finalize_object()
        # A step may still be running while Python shuts down.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))
        return engine.get_function_address(name)
