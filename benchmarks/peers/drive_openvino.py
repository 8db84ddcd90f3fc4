"""usage: drive_openvino.py FOLDER THREADS. Drives OpenVINO GenAI's continuous batching, at its default precisions."""

import json
import sys
import time
from itertools import count

import numpy as np
import openvino
import openvino_genai


class Driver:
    def __init__(self, folder: str, threads: int) -> None:
        self._folder, self._settings, self._ids = folder, {"INFERENCE_NUM_THREADS": threads}, count()
        scheduler = openvino_genai.SchedulerConfig()
        scheduler.cache_size, scheduler.max_num_batched_tokens = 1, 512
        self._pipeline = openvino_genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", self._settings)

    def generate(self, prompts: list[list[int]], new: int) -> list[list[float]]:
        config = openvino_genai.GenerationConfig()
        config.max_new_tokens, config.ignore_eos = new, True
        start = time.perf_counter()
        tensors = [openvino.Tensor(np.array([prompt], np.int64)) for prompt in prompts]
        handles = [self._pipeline.add_request(next(self._ids), tensor, config) for tensor in tensors]
        arrivals: list[list[float]] = [[] for _ in prompts]
        while self._pipeline.has_non_finished_requests():
            self._pipeline.step()
            for handle, times in zip(handles, arrivals, strict=True):
                while handle.can_read():
                    made = sum(len(output.generated_ids) for output in handle.read().values())
                    times += [time.perf_counter() - start] * made
        return arrivals

    def save_logits(self, ids: list[int], logits_file: str) -> None:
        """The pipeline keeps its logits to itself, so this runs its model. A prompt there reads no rounded KV."""
        model = openvino.compile_model(f"{self._folder}/openvino_model.xml", "CPU", self._settings)
        tokens = np.array([ids], np.int64)
        inputs = {
            "input_ids": tokens,
            "attention_mask": np.ones_like(tokens),
            "position_ids": np.arange(len(ids))[None],
            "beam_idx": np.zeros(1, np.int32),
        }
        np.save(logits_file, model.create_infer_request().infer(inputs)["logits"][0])


if __name__ == "__main__":
    driver = Driver(sys.argv[1], int(sys.argv[2]))
    for request in map(json.loads, sys.stdin):
        print(json.dumps(getattr(driver, request.pop("method"))(**request)), flush=True)
