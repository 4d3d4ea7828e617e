"""An engine that records what its runner is asked and answers, and models to check it with."""

import os
from collections import Counter
from functools import cache

import numpy as np
import pytest
import torch
import transformers

from kvcore.engine.torch import Engine, ModelError, Runner
from kvcore.engine.torch.loading import load_model, load_tokenizer

LLAMA = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 256,
}
GPT2 = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 256}
VOCAB = 12

WINDOWS = ["sliding_attention", "sliding_attention", "full_attention"]
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 8}
DELTA = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 4,
    "linear_value_head_dim": 6,
}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2}
SHARED = {**EXPERTS, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
GEMMA = {"num_hidden_layers": 3, "layer_types": WINDOWS, "sliding_window": 6}
GROUPED = {
    "gemma2": {**GEMMA, "attn_logit_softcapping": 0.2, "final_logit_softcapping": 3.0},
    "gemma3_text": GEMMA,
    "bamba": {**MAMBA, "num_hidden_layers": 3, "attn_layer_indices": [1]},
    "falcon_h1": {**MAMBA, "mamba_d_ssm": 32, "lm_head_multiplier": 0.5},
    "granitemoehybrid": {
        **MAMBA,
        "layer_types": ["mamba", "attention"],
        "num_local_experts": 2,
        "shared_intermediate_size": 8,
        "logits_scaling": 2.0,
    },
    "jamba": {**EXPERTS, "attn_layer_period": 2, "attn_layer_offset": 1, "mamba_d_state": 4},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8},
    "qwen3_next": {**DELTA, **SHARED},
    "qwen3_5_text": DELTA,
    "qwen3_5_moe_text": {**DELTA, **SHARED},
}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "image_size": 28}


def tiny_config(kind, **options):
    if kind == "gemma3":
        text, vision = tiny_config("gemma3_text", **options), {**VISION, "num_hidden_layers": 1}
        return transformers.Gemma3Config(
            text_config=text, vision_config=vision, mm_tokens_per_image=4, initializer_range=0.4
        )
    return transformers.AutoConfig.for_model(
        kind,
        **{**(GPT2 if kind == "gpt2" else LLAMA), **GROUPED.get(kind, {}), **options},
        vocab_size=VOCAB,
        initializer_range=0.4,
        bos_token_id=None,
        eos_token_id=None,
        pad_token_id=None,
    )


def tiny(kind="llama", **options):
    """Its weights are large, so that a wrong slot or position moves the logits far."""
    config = tiny_config(kind, **options)
    if kind == "gemma2":  # only the eager attention caps its scores
        config._attn_implementation = "eager"
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@cache
def pretrained(name):
    try:
        return load_model(name), load_tokenizer(name)
    except ModelError as error:
        if os.environ.get("CI") == "true" or not isinstance(error.__cause__, OSError):
            raise
        pytest.skip(f"{name} cannot be downloaded: {error}")


def poisoned(model, num_blocks, block_size, **options):
    runner = Runner(model, num_blocks, block_size, **options)
    runner.pool.fill_(torch.nan)
    return runner


def padded_buffers(rows, slots, width, make=np.empty):
    shapes = {
        **dict.fromkeys(["input_ids", "positions", "slot_mapping"], slots),
        "query_start_loc": rows + 1,
        "seq_lens": rows,
        "copies": (rows, 2),
        "block_table": (rows, width),
    }
    return {name: make(shape, np.int64) for name, shape in shapes.items()}


def plain(model, prompt, max_tokens, stop=(), **options):
    """The answers of transformers' own `generate`, without their padding."""
    ids = torch.tensor([prompt], device=model.device)
    rows = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=max_tokens,
        do_sample=False,
        eos_token_id=list(stop) or None,
        pad_token_id=0,
        **options,
    )[:, len(prompt) :].tolist()
    return [until(row, stop) for row in rows]


def until(tokens, stop):
    return next((tokens[: i + 1] for i, token in enumerate(tokens) if token in stop), tokens)


class Watched(Engine):
    def __init__(self, runner, **options):
        super().__init__(runner, **options)
        self.seen, self.logits = Counter(), []

    def submit(self, prompt, decoding):
        request = super().submit(prompt, decoding)
        choose = request.choose

        def record(job, logits, drafts):
            self.logits.append(((*map(int, prompt), *job.output, *drafts), logits))
            return choose(job, logits, drafts)

        request.choose = record
        return request

    def step(self):
        before = self.manager.stats().trimmed_blocks
        ran = super().step()
        self.seen["steps that trimmed"] += self.manager.stats().trimmed_blocks > before
        return ran

    def _run(self, batch):
        self.seen.update(
            chunks=batch.samples.count(False),
            voided=sum(job.done for job in batch.jobs),
            mixed=len(set(batch.counts)) > 1,
        )
        logits = super()._run(batch)
        self.seen["unknown"] += sum(
            (b.step.tables().input_ids < 0).any() for b in [*self.scheduler.open][1:]
        )
        self.manager.check()
        return logits

    def check_logits(self, model, tolerance):
        """Against passes without a cache. One pass serves all the contexts that it begins with."""
        assert self.logits
        passes = {}
        for context, logits in sorted(self.logits, key=lambda seen: -len(seen[0])):
            longer = next((other for other in passes if other[: len(context)] == context), context)
            if longer not in passes:
                with torch.inference_mode():
                    ids = torch.tensor([context], device=model.device)
                    passes[context] = model(ids, use_cache=False).logits[0]
            expected = passes[longer][len(context) - len(logits) : len(context)]
            torch.testing.assert_close(logits, expected.float(), atol=tolerance, rtol=0)
        assert self.manager.available == self.manager.capacity
