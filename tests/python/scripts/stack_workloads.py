"""Trainer, Accelerate or Lightning, with no word of Ringfuse: stack_workloads.py FOLDER STACK

Rank 0 saves the losses, the weights and the seconds of a step in FOLDER/STACK.pt.
"""

import itertools
import os
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

FOLDER, STACK = Path(sys.argv[1]), sys.argv[2]
WIDTH, STEPS = int(os.environ.get("WIDTH", 16)), int(os.environ.get("STEPS", 6))
POISONED = int(os.environ.get("POISONED", -1))  # In that step, one gradient of rank 1 is infinite.
torch.manual_seed(0)
TOKENS = torch.randint(32, (8 * STEPS, 8))
losses, times = [], []


def network():
    return nn.Sequential(nn.Embedding(32, WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 32))


def loss_of(model, tokens):
    return functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())


def watch(parameter):
    """Its hook notes the time of each step, and does the poisoning."""

    def hook(gradient):
        times.append(time.perf_counter())
        return gradient / 0 if len(times) - 1 == POISONED and dist.get_rank() == 1 else gradient

    parameter.register_hook(hook)


def save(model):
    if dist.get_rank() == 0:
        result = {
            "losses": losses,
            "weights": [each.detach() for each in model.parameters()],
            "seconds": statistics.median(b - a for a, b in itertools.pairwise(times)),
            "back end": type(dist.group.WORLD._get_backend(torch.device("cpu"))).__module__,
        }
        torch.save(result, FOLDER / f"{STACK}.pt")


def trainer():
    import transformers

    sizes = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=1, **sizes)
    model = transformers.LlamaForCausalLM(config)
    watch(model.lm_head.weight)
    examples = [{"input_ids": row, "labels": row} for row in TOKENS]
    arguments = transformers.TrainingArguments(
        str(FOLDER / "output"),
        use_cpu=True,
        per_device_train_batch_size=4,
        max_steps=STEPS,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=examples, eval_dataset=examples)
    trainer.train()
    losses.extend(each["loss"] for each in trainer.state.log_history if "loss" in each)
    losses.append(trainer.evaluate()["eval_loss"])
    save(model)


def accelerate():
    from accelerate import Accelerator

    accelerator, plain = Accelerator(cpu=True), network()
    watch(plain[2].weight)
    parts = plain, torch.optim.SGD(plain.parameters(), 0.1), DataLoader(TOKENS, 4)
    model, optimizer, loader = accelerator.prepare(*parts)
    for tokens in loader:
        optimizer.zero_grad()
        accelerator.backward(loss := loss_of(model, tokens))
        optimizer.step()
        losses.append(accelerator.gather(loss.detach()).mean().item())
    save(plain)


def lightning():
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = network()

        def training_step(self, tokens):
            losses.append((loss := loss_of(self.net, tokens)).item())
            return loss

        def validation_step(self, tokens):
            self.log("val_loss", loss_of(self.net, tokens), sync_dist=True)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, **quiet)
    watch((task := Task()).net[2].weight)
    trainer.fit(task, DataLoader(TOKENS, 4), DataLoader(TOKENS[:16], 4))
    losses.append(trainer.callback_metrics["val_loss"].item())
    save(task)


globals()[STACK]()
