"""Writes every CPU kernel's assembly to a folder, for test_targets.py.

usage: python -m tests.ops.compile_kernels FOLDER x86|neon

NEON shares its vectors and tiles with AVX2, so `neon` runs the kernels here, and then hands their IR to ARM's compiler.
"""

import os
import sys
from pathlib import Path

import llvmlite.binding as llvm

from trueodds.ops.cpu import target


def write_kernels(folder, triple, features):
    from trueodds.ops.cpu import calls, kernels, tiles

    compiled = {name[4:]: calls.compiled(run) for name, run in vars(kernels).items() if name.startswith("run_")}
    compiled |= {f"tiles{index}": tiles.multiplier(index) for index in range(len(tiles.FORMATS))}
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(triple).create_target_machine(features=features)
    for name, function in compiled.items():
        module = llvm.parse_assembly(function.inspect_llvm())
        module.triple, module.data_layout = triple, str(machine.target_data)
        (folder / f"{name}.s").write_text(machine.emit_assembly(module))


def check_kernels():
    from tests.ops import test_cpu

    for weights in test_cpu.FORMATS:
        test_cpu.test_every_tile_gives_a_row_the_same_bits(*weights)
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
