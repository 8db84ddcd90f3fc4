"""Runs llama.cpp's converter for each line of JSON arguments, in one process, and answers each with a line.

It knows only published tokenizers, so these files get no vocabulary.
"""

import json
import runpy
import sys
import traceback

from benchmarks.llama_tools import SOURCE

if __name__ == "__main__":
    sys.path.insert(0, str(SOURCE))
    main = runpy.run_path(str(SOURCE / "convert_hf_to_gguf.py"))["main"]
    from conversion.base import ModelBase, TextModel
    from conversion.gemma import Gemma3Model

    def prepare_metadata(model, vocab_only):
        ModelBase.prepare_metadata(model, vocab_only)
        model.gguf_writer.add_tokenizer_model("none")

    TextModel.prepare_metadata = prepare_metadata
    # Gemma 3's converter cuts the embedding to its tokenizer's length.
    Gemma3Model._create_vocab_sentencepiece = lambda model: [range(model.hparams["vocab_size"])]
    for line in sys.stdin:
        sys.argv[1:] = json.loads(line)
        try:
            main()
            print(json.dumps(""), flush=True)
        except BaseException:
            print(json.dumps(traceback.format_exc()), flush=True)
