"""Fine-tune a job's pretrained model in transformers, in float32 and as fast as it will go."""

import itertools
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import numpy as np
import peft
import torch
import transformers
from torch import Tensor, nn

from benchmarks.peers.peer import Log, parser

_IGNORED = -100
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


def _padded(values: np.ndarray, starts: np.ndarray, rows: np.ndarray, filler: int) -> Tensor:
    """These sequences, filled up to the longest of them."""
    sequences = [torch.from_numpy(values[starts[row] : starts[row + 1]]) for row in rows]
    return nn.utils.rnn.pad_sequence(sequences, batch_first=True, padding_value=filler)


def _loss_function(model: Any, arrays: Arrays, options: Namespace) -> Callable[..., Tensor]:
    """From the rows of a batch to their loss."""
    x, y, generates = arrays["x"], arrays["y"], options.job["model"]["task"] == "generate"
    network = model.base_model if generates else model
    if options.compiled:
        network = torch.compile(network, dynamic="starts" in arrays)

    def of_answers(rows: np.ndarray) -> Tensor:
        # Padding comes last, so causal attention needs no mask. Only answers are scored.
        ids, labels = (_padded(z, arrays["starts"], rows, n) for z, n in [(x, 0), (y, _IGNORED)])
        hidden, counts = network(ids, use_cache=False).last_hidden_state, labels != _IGNORED
        return nn.functional.cross_entropy(model.lm_head(hidden[counts]), labels[counts])

    def of_texts(rows: np.ndarray) -> Tensor:
        ids = _padded(x, arrays["starts"], rows, -1)
        scores = network(ids.clamp(min=0), attention_mask=(ids >= 0).long()).logits
        return nn.functional.cross_entropy(scores, torch.from_numpy(y[rows]))

    def of_pictures(rows: np.ndarray) -> Tensor:
        shift, scale = torch.from_numpy(arrays["scaling"])
        pictures = torch.from_numpy(x[rows]).to(torch.float32, memory_format=torch.channels_last)
        scores = network(pictures.sub_(shift).div_(scale)).logits
        return nn.functional.cross_entropy(scores, torch.from_numpy(y[rows]))

    return of_answers if generates else of_texts if "starts" in arrays else of_pictures


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--threads", type=int, default=1)
    arguments.add_argument("--batches", required=True, help="the array that has each step's rows")
    arguments.add_argument("--compiled", action="store_true", help="use torch.compile")
    options = arguments.parse_args()
    torch.set_flush_denormal(True)  # before the pool starts, so that its threads inherit it
    torch.set_num_threads(options.threads)
    arrays, settings = dict(np.load(options.examples)), options.job["updater"]
    model = _model(options.job, arrays).to(memory_format=torch.channels_last)
    for module in model.modules():
        if isinstance(module, nn.ReLU):
            module.inplace = True
    loss_of = _loss_function(model, arrays, options)
    trained = [x for x in model.parameters() if x.requires_grad]
    updater = torch.optim.AdamW(trained, settings["lr"], fused=True)
    log = Log(options.out, options.log_every, sum(x.numel() for x in trained))
    for rows in itertools.cycle(arrays[options.batches]):
        loss = loss_of(rows)
        loss.backward()  # type: ignore[no-untyped-call]
        if clip_norm := settings.get("clip_norm"):
            nn.utils.clip_grad_norm_(trained, clip_norm, foreach=True)
        updater.step()
        updater.zero_grad()
        log.count_step(loss.item())


if __name__ == "__main__":
    main()
