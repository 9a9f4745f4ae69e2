"""Fine-tunes a pretrained language model on a text file, with Hugging Face's Trainer.

    pip install transformers accelerate
    ringfuse run -np 2 python examples/pytorch_finetune.py LICENSE-APACHE

torchrun can start it too. Only the call of `init_process_group` differs from a usual script.
"""

import argparse
import math
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

TOKENS, BATCH = 32, 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="a file in UTF-8")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--save", help="a folder for the tuned model")
    parser.add_argument("--compile", action="store_true", help="use torch.compile")
    parser.add_argument("--backend", default="ringfuse", help="such as gloo, for comparison")
    arguments = parser.parse_args()

    # The Trainer would choose Gloo, but it keeps a process group that already exists.
    torch.distributed.init_process_group(arguments.backend)

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    words = arguments.text.read_text(encoding="utf-8-sig").split()
    tokens = torch.tensor(tokenizer.encode(" ".join(words), verbose=False))
    if len(tokens) < 10 * TOKENS:
        parser.error(f"the text has {len(tokens)} tokens, but at least {10 * TOKENS} are needed")
    rows = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, TOKENS, TOKENS)]
    held_out, training = rows[::10], [row for index, row in enumerate(rows) if index % 10]

    with tempfile.TemporaryDirectory() as scratch:
        options = TrainingArguments(
            scratch,
            use_cpu=not torch.cuda.is_available(),
            per_device_train_batch_size=BATCH,
            max_steps=arguments.steps,
            save_strategy="no",
            report_to=[],
            torch_compile=arguments.compile,
        )
        model = AutoModelForCausalLM.from_pretrained(arguments.model)
        trainer = Trainer(model, options, train_dataset=training)
        before = trainer.evaluate(held_out)["eval_loss"]
        trainer.train()
        after = trainer.evaluate(held_out)["eval_loss"]
    if trainer.is_world_process_zero():
        if arguments.save:
            model.save_pretrained(arguments.save)
            tokenizer.save_pretrained(arguments.save)
        print(f"{options.world_size} ranks have changed the perplexity of held-out text", end=" ")
        print(f"from {math.exp(before):.1f} to {math.exp(after):.1f}")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
