"""One chunk between floats and a format, for compiled code that is given the format's index."""

from typing import Any

from numba import types

from trueodds.ops.cpu import emit
from trueodds.ops.cpu.emit import Definition, offset, primitive
from trueodds.ops.cpu.formats import FORMATS, PANEL, Narrow
from trueodds.ops.cpu.rounding import BLOCK_FLOATS


@primitive
def round_chunk(typing: Any, format_index: Any, floats: Any, target: Any, of_weights: Any) -> Definition:
    """Writes a chunk of floats as a narrow format's products take them."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        narrow = {index: layout for index, layout in enumerate(FORMATS) if isinstance(layout, Narrow)}
        for case in emit.cases(builder, values[0], narrow):
            narrow[case].round(builder, emit.read(builder, values[1], BLOCK_FLOATS), *values[2:])

    return types.void(types.int64, floats, target, types.boolean), lower


@primitive
def read_output(typing: Any, format_index: Any, chunk: Any, output: Any, floats: Any) -> Definition:
    """Writes to `floats` the weights that one `output` of a panel has in the chunk at the pointer `chunk`."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        index, chunk, output, floats = values

        def own(vectors: list[Any]) -> Any:
            return builder.extract_element(emit.shuffle(builder, vectors[0], range(PANEL), vectors[1]), output)

        for case in emit.cases(builder, index, range(len(FORMATS))):
            layout = FORMATS[case]
            header = layout.read_header(builder, chunk)
            with emit.loop(builder, 0, layout.steps) as step:
                source = offset(builder, chunk, layout.header_bytes, (step, layout.step_bytes))
                emit.write(builder, offset(builder, floats, (step, 4)), own(layout.read_step(builder, source, header)))
            if isinstance(layout, Narrow):
                emit.write(builder, floats, layout.unround(builder, floats, header and own(header)))

    return types.void(types.int64, chunk, types.int64, floats), lower
