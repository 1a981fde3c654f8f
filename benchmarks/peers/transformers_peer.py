"""Fine-tune a job's pretrained model in transformers, in float32 and as fast as it will go.

It takes its set-ups in turn, a step of each, so that they share one start and one model.
"""

import itertools
import os
from argparse import Namespace
from typing import Any

import numpy as np
import peft
import torch
import transformers
from torch import Tensor, nn
from torch._dynamo import config as dynamo_config
from torch._inductor import config as inductor_config
from transformers.modeling_layers import GradientCheckpointingLayer

from benchmarks.peers.peer import Log, parser

_IGNORED = -100
# With the default of 25, a slow link would stand idle for half of a small model's backward pass.
_LINK_BUCKET_MEGABYTES = 4
Arrays = dict[str, np.ndarray]


def _model(job: dict[str, Any], arrays: Arrays) -> Any:
    keys: dict[str, Any] = {"dtype": torch.float32}
    kind: Any = transformers.AutoModelForImageClassification
    if job["model"]["task"] == "generate":
        kind = transformers.AutoModelForCausalLM
    else:
        keys |= {"num_labels": int(arrays["classes"]), "ignore_mismatched_sizes": True}
        if "starts" in arrays:
            kind = transformers.AutoModelForSequenceClassification
    if "starts" in arrays:
        keys["attn_implementation"] = "sdpa"
    model = kind.from_pretrained(job["model"]["pretrained"], **keys)
    if lora := job["model"].get("lora"):
        config = peft.LoraConfig(
            r=lora["rank"], lora_alpha=lora["alpha"], target_modules=lora["targets"]
        )
        model = peft.get_peft_model(model, config).get_base_model()
    return model.train()


def _padded(arrays: Arrays, name: str, rows: np.ndarray, filler: int) -> Tensor:
    """These sequences, filled up to the longest of them."""
    values, starts = arrays[name], arrays["starts"]
    sequences = [torch.from_numpy(values[starts[row] : starts[row + 1]]) for row in rows]
    return nn.utils.rnn.pad_sequence(sequences, batch_first=True, padding_value=filler)


class Objective(nn.Module):
    """From the rows of a batch to their loss."""

    def __init__(self, model: Any, arrays: Arrays, job: dict[str, Any]) -> None:
        super().__init__()
        self.model, self._arrays = model, arrays
        self._generates = job["model"]["task"] == "generate"

    def forward(self, rows: np.ndarray) -> Tensor:
        if self._generates:
            return self._of_answers(rows)
        scores = self._of_texts(rows) if "starts" in self._arrays else self._of_pictures(rows)
        return nn.functional.cross_entropy(scores, torch.from_numpy(self._arrays["y"][rows]))

    def _of_answers(self, rows: np.ndarray) -> Tensor:
        # Padding comes last, so causal attention needs no mask. Only answers are scored.
        ids, labels = (
            _padded(self._arrays, "x", rows, 0),
            _padded(self._arrays, "y", rows, _IGNORED),
        )
        hidden = self.model.base_model(ids, use_cache=False).last_hidden_state
        counts = labels != _IGNORED
        return nn.functional.cross_entropy(self.model.lm_head(hidden[counts]), labels[counts])

    def _of_texts(self, rows: np.ndarray) -> Any:
        ids = _padded(self._arrays, "x", rows, -1)
        return self.model(ids.clamp(min=0), attention_mask=(ids >= 0).long()).logits

    def _of_pictures(self, rows: np.ndarray) -> Any:
        shift, scale = torch.from_numpy(self._arrays["scaling"])
        pictures = torch.from_numpy(self._arrays["x"][rows])
        pictures = pictures.to(torch.float32, memory_format=torch.channels_last)
        return self.model(pictures.sub_(shift).div_(scale)).logits


def _compile(model: Any, threads: int) -> None:
    """A model of text is compiled by layers, as PyTorch advises: equal layers share their code."""
    inductor_config.cpp.threads = threads  # which makes the count part of the cache's key
    dynamo_config.optimize_ddp = False  # gradients leave after each layer anyway
    layers = [x for x in model.modules() if isinstance(x, GradientCheckpointingLayer)]
    for part in layers or [model]:
        part.compile(dynamic=bool(layers))


def _distributed(objective: Objective, options: Namespace) -> nn.Module:
    os.environ["GLOO_SOCKET_IFNAME"] = options.interface
    rendezvous = f"file://{options.out.resolve()}/rendezvous"
    options.out.mkdir(exist_ok=True)
    torch.distributed.init_process_group(
        "gloo", rendezvous, rank=options.rank, world_size=options.ranks
    )
    return nn.parallel.DistributedDataParallel(
        objective,
        broadcast_buffers=False,
        init_sync=False,  # every rank has the same seed
        bucket_cap_mb=None if options.interface == "lo" else _LINK_BUCKET_MEGABYTES,
        gradient_as_bucket_view=True,
    )


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--threads", type=int, default=1)
    arguments.add_argument(
        "--setup", action="append", required=True, help="a batch's name, and perhaps ,compiled"
    )
    arguments.add_argument("--rank", type=int, default=0)
    arguments.add_argument("--ranks", type=int, default=1, help="more than one uses DDP")
    arguments.add_argument("--interface", default="lo", help="on which the ranks meet")
    options = arguments.parse_args()
    torch.set_flush_denormal(True)  # before the pool starts, so that its threads inherit it
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    arrays, settings = dict(np.load(options.examples)), options.job["updater"]
    model = _model(options.job, arrays).to(memory_format=torch.channels_last)
    for module in model.modules():
        if isinstance(module, nn.ReLU):
            module.inplace = True
    setups = [setup.partition(",")[::2] for setup in options.setup]
    if any(compiled for _, compiled in setups):
        _compile(model, options.threads)
    objective = Objective(model, arrays, options.job)
    loss_of = _distributed(objective, options) if options.ranks > 1 else objective
    trained = [x for x in model.parameters() if x.requires_grad]
    updater = torch.optim.AdamW(trained, settings["lr"], fused=True)
    log = Log(options.out, options.log_every, sum(x.numel() for x in trained))
    for batch, compiled in itertools.cycle(setups):
        with torch.compiler.set_stance("default" if compiled else "force_eager"):
            loss = loss_of(arrays[batch][options.rank :: options.ranks])
            loss.backward()
        if clip_norm := settings.get("clip_norm"):
            nn.utils.clip_grad_norm_(trained, clip_norm, foreach=True)
        updater.step()
        updater.zero_grad()
        if options.rank == 0:
            log.count_step(loss.item())


if __name__ == "__main__":
    main()
