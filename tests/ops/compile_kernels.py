"""Writes every CPU kernel's assembly to a folder, for test_targets.py.

usage: python -m tests.ops.compile_kernels FOLDER x86|neon

NEON shares its vectors and tiles with AVX2, so `neon` runs the kernels here, and then hands their IR to ARM's compiler.
"""

import itertools
import os
import sys
from pathlib import Path

import llvmlite.binding as llvm

from trueodds.ops.cpu import target


def write_kernels(folder, triple, features):
    from trueodds.engine.checkpoint.gguf.blocks import BLOCK_TYPES
    from trueodds.ops.cpu import calls, formats, kernels, routines

    compiled = {name[4:]: calls.compiled(run) for name, run in vars(kernels).items() if name.startswith("run_")}
    layouts = {layout.name: layout for layout in formats.FORMATS}
    for kind, arithmetic in itertools.product(["Q6_K", "IQ4_NL"], ["fp32", "int8"]):
        layouts[f"{arithmetic}_{kind}"] = routines.choose_layout(BLOCK_TYPES[kind].coding, arithmetic)
    compiled |= {name: routines.routine("multiply", layout) for name, layout in layouts.items()}
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(triple).create_target_machine(features=features)
    for name, function in compiled.items():
        module = llvm.parse_assembly(function.inspect_llvm())
        module.triple, module.data_layout = triple, str(machine.target_data)
        (folder / f"{name}.s").write_text(machine.emit_assembly(module))


def check_kernels():
    from tests.ops import test_cpu, test_quantized

    for weights in test_cpu.FORMATS:
        test_cpu.test_every_tile_gives_a_row_the_same_bits(*weights)
    for kind in test_quantized.RECORDED:
        test_quantized.test_bits_are_those_of_every_other_processor(kind)
    test_quantized.test_bytes_with_offsets_are_read_back("int8")
    test_cpu.test_a_matrix_is_packed_in_many_slices(gated=True)
    test_cpu.test_a_context_of_several_segments_matches_the_reference(window=300)
    test_cpu.test_a_long_context_has_the_same_bits_in_prefill_and_decode_on_any_threads(300, None)


if __name__ == "__main__":
    if sys.argv[2] == "neon":
        target.IS_X86, target.FEATURES = False, frozenset({"neon"})  # Before any kernel's module reads them.
        check_kernels()
        write_kernels(Path(sys.argv[1]), "aarch64-unknown-linux-gnu", "+neon")
    else:
        write_kernels(Path(sys.argv[1]), "x86_64-unknown-linux-gnu", os.environ["NUMBA_CPU_FEATURES"])
