"""Train one small LoRA adapter for each voice in voices.toml, on a CPU."""

import argparse
import random
import tomllib
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

HERE = Path(__file__).parent
BATCH_SIZE = 4
LEARNING_RATE = 2e-3
UNSCORED = -100  # the label that transformers leaves out of the loss

Example = tuple[torch.Tensor, torch.Tensor]  # ids and labels


def make_example(tokenizer: Any, question: str, answer: str) -> Example:
    """A chat in the model's own template. Only the answer and its end token are scored."""
    messages = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    reply = [*tokenizer.encode(answer, add_special_tokens=False), tokenizer.eos_token_id]
    return torch.tensor(prompt + reply), torch.tensor([UNSCORED] * len(prompt) + reply)


def train(model_name: str, examples: list[Example], epochs: int, folder: Path) -> None:
    torch.manual_seed(0)
    shuffler = random.Random(0)
    base = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    config = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model = get_peft_model(base, config).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], LEARNING_RATE)
    starts = range(0, len(examples), BATCH_SIZE)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, epochs * len(starts))
    for epoch in range(1, epochs + 1):
        shuffled, total_loss = shuffler.sample(examples, len(examples)), 0.0
        for start in starts:
            batch = shuffled[start : start + BATCH_SIZE]
            # Padding comes last, where a causal model cannot see it, so no mask is needed.
            ids = pad_sequence([ids for ids, _ in batch], batch_first=True)
            labels = pad_sequence([x for _, x in batch], batch_first=True, padding_value=UNSCORED)
            loss = model(input_ids=ids, labels=labels, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            total_loss += loss.item()
        print(f"{folder.name}: epoch {epoch}/{epochs}, loss {total_loss / len(starts):.2f}")
    model.save_pretrained(str(folder), save_embedding_layers=False)
    print(f"{folder.name}: saved in {folder}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--output", type=Path, default=HERE / "adapters")
    parser.add_argument("--epochs", type=int, default=4)
    arguments = parser.parse_args()
    if arguments.epochs < 1:
        parser.error("--epochs must be at least 1")
    chats = tomllib.loads((HERE / "voices.toml").read_text("utf-8-sig"))["chat"]
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    for voice in sorted(chats[0].keys() - {"question"}):
        examples = [make_example(tokenizer, chat["question"], chat[voice]) for chat in chats]
        train(arguments.model, examples, arguments.epochs, arguments.output / voice)


if __name__ == "__main__":
    main()
