"""The lookup task, and a small Llama that is trained from nothing to solve it.

A document is filler words with facts, a key and then its value, at random places. A question is
a key, and its answer is the value. Keys and values are paired afresh in every row.
"""

from __future__ import annotations

import random
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from torch.nn import functional
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

KEYS = [f"k{i}" for i in range(64)]
VALUES = [f"v{i}" for i in range(32)]
FILLER = [f"w{i}" for i in range(32)]
DOCUMENTS, FACTS, LENGTHS = 4, 4, (16, 32)

_WORDS = ["<unk>", "<s>", "</s>", *KEYS, *VALUES, *FILLER]
_IDS = {word: number for number, word in enumerate(_WORDS)}


def row(rng: random.Random, dense: bool) -> dict[str, Any]:
    """One question. If `dense`, all the others follow it."""
    facts, texts = _facts(rng, DOCUMENTS * FACTS), []
    for start in range(0, len(facts), FACTS):
        parts = facts[start : start + FACTS]
        parts += rng.choices(FILLER, k=rng.randint(*LENGTHS) - 2 * FACTS)
        rng.shuffle(parts)
        texts.append(" ".join(parts))
    return _asking(texts, rng.sample(facts, len(facts) if dense else 1))


def _drill(rng: random.Random) -> dict[str, Any]:
    """A few facts, asked again and again. The lookup circuit forms much sooner on these."""
    facts = _facts(rng, rng.randint(2, 6))
    return _asking(facts, rng.choices(facts, k=16 - len(facts)))


def _asking(documents: list[str], facts: list[str]) -> dict[str, Any]:
    first, *others = (dict(zip(("prompt", "answer"), f.split(), strict=True)) for f in facts)
    return {"documents": documents, **first, "follow_ups": others}


def _facts(rng: random.Random, count: int) -> list[str]:
    return [f"{key} {rng.choice(VALUES)}" for key in rng.sample(KEYS, count)]


def train_base(folder: Path, steps: int) -> None:
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=len(_WORDS),
        hidden_size=128,
        intermediate_size=128,
        num_hidden_layers=4,
        num_attention_heads=8,
        max_position_embeddings=256,
    )
    model, rng = LlamaForCausalLM(config), random.Random("base")
    torch.nn.init.normal_(model.get_input_embeddings().weight)
    # A lookup needs each value to know the key before it. The answers alone teach that too
    # slowly, so a probe, which is then dropped, asks the last layer's input for the previous token.
    probe = torch.nn.Linear(config.hidden_size, len(_WORDS))
    weights = [*model.parameters(), *probe.parameters()]
    optimizer = torch.optim.AdamW(weights, betas=(0.9, 0.98), fused=True)
    for step in range(1, steps + 1):
        optimizer.param_groups[0]["lr"] = 1e-3 * min(step / 30, 1, 3 * (1 - step / (steps + 3)))
        if step <= steps // 2:
            tokens, labels = _batch([_drill(rng) for _ in range(24)])
        else:
            tokens, labels = _batch([row(rng, dense=True) for _ in range(12)])
        output = model(tokens, labels=labels, use_cache=False, output_hidden_states=True)
        guesses = probe(functional.rms_norm(output.hidden_states[-2][:, 1:], [config.hidden_size]))
        (output.loss + functional.cross_entropy(guesses.mT, tokens[:, :-1])).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step % 100 == 0:
            asked = labels[:, 1:] >= _IDS[VALUES[0]]
            right = (output.logits[:, :-1].argmax(-1) == labels[:, 1:])[asked].float().mean()
            print(f"base model: step {step} of {steps}, accuracy {right:.2f}", flush=True)
    model.save_pretrained(folder)
    _tokenizer().save_pretrained(folder)


def _batch(rows: list[dict[str, Any]]) -> tuple[torch.Tensor, torch.Tensor]:
    tokens, labels = [], []
    for each in rows:
        given = [_IDS[w] for w in " ".join(["<s>", *each["documents"], each["prompt"]]).split()]
        more = [word for turn in each["follow_ups"] for word in turn.values()]
        answer = [_IDS[word] for word in (each["answer"], *more, "</s>")]
        tokens.append(torch.tensor(given + answer))
        labels.append(torch.tensor([-100] * len(given) + answer))
    pad = torch.nn.utils.rnn.pad_sequence
    return pad(tokens, batch_first=True), pad(labels, batch_first=True, padding_value=-100)


def _tokenizer() -> PreTrainedTokenizerFast:
    words = Tokenizer(models.WordLevel(_IDS, unk_token="<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    # With no end token named, an answer is its value alone.
    return PreTrainedTokenizerFast(tokenizer_object=words, unk_token="<unk>", bos_token="<s>")
