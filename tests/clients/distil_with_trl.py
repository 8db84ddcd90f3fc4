"""TRL's own trainer, as a user's script would run it: python -m tests.clients.distil_with_trl DIR STUDENT TEACHER"""

import json
import sys
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from trl.experimental.async_distillation import AsyncDistillationConfig, AsyncDistillationTrainer

from examples.grpo import TOPICS
from tests.server.asking import MODEL

STEPS = 8  # Enough for it to unload stale adapters.

if __name__ == "__main__":  # It starts a process for rollouts.
    # TRL 1.20 asks for the card's name even on a CPU, to look up its peak FLOPs for a metric.
    torch.cuda.get_device_name = lambda device: "cpu"
    folder, student, teacher = sys.argv[1:]
    config = AsyncDistillationConfig(
        output_dir=folder,
        vllm_server_base_url=student,
        teacher_server_urls={"teacher": teacher},
        model_init_kwargs={"attn_implementation": "sdpa"},
        use_cpu=True,
        bf16=False,
        max_steps=STEPS,
        max_completion_length=12,
        max_concurrent_rollouts=4,
        token_budget=128,
        learning_rate=3e-4,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    prompts = [{"prompt": [{"role": "user", "content": f"Describe {topic}."}]} for topic in TOPICS]
    lora = LoraConfig(r=8, target_modules="all-linear")
    trainer = AsyncDistillationTrainer(MODEL, config, Dataset.from_list(prompts * 20), peft_config=lora)
    trainer.train()
    Path(folder, "history.json").write_text(json.dumps(trainer.state.log_history))
