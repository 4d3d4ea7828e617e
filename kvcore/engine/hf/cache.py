"""A transformers cache that starts from a pool's KV, and adds its own to the pool."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import DynamicCache, PreTrainedModel

import kvcore
from kvcore.engine.adapters import adapter_obstacle
from kvcore.engine.fingerprint import Fingerprint
from kvcore.engine.hf.hooks import HookWatch
from kvcore.engine.hf.models import placement
from kvcore.engine.hf.pool import Label, PrefixPool

# Any other argument of the forward pass may change the KV, or ask for the outputs of every token.
_UNDERSTOOD = frozenset(
    ("input_ids", "attention_mask", "position_ids", "logits_to_keep", "use_cache", "return_dict")
)


class PrefixCache(DynamicCache):
    """The cache of one `generate` call. Outside `reusing`, it is an ordinary `DynamicCache`.

    The attention of transformers reads contiguous KV, so this is a working copy of the pool's.
    A cache is never told the tokens, so a hook notes what the model is really given: after beams,
    drafts and token healing, that is not what `generate` was given or what it returns.
    """

    def __init__(self) -> None:
        super().__init__()
        self.hit_tokens = 0
        self.computed_tokens = 0
        self.bypass: str | None = None
        """Why the pool was left alone, if it was."""
        # `[rows, 3, length]`: the token, mask and position behind each column of the KV.
        self._columns: torch.Tensor | None = None

    @contextmanager
    def reusing(
        self,
        model: PreTrainedModel,
        pool: PrefixPool,
        *,
        salt: Label = None,
        adapter: Label = None,
        pad_token: int | None = None,
    ) -> Iterator[None]:
        """Lets forward passes with this cache skip what `pool` has. Saves to it unless they raise.

        If the model has changed since `pool` last served it, the pool is emptied first.
        A run of `pad_token` at the end of a row, as follows a finished answer, is not saved.
        """
        if self.get_seq_length():
            raise kvcore.StateError("this cache has been used; make a PrefixCache for each call")
        if reason := adapter_obstacle(model):
            self.bypass = f"the model's KV cannot be reused: {reason}"
        seen, watch = Fingerprint.of(model), HookWatch()
        state = hash((seen.declared, seen.other))
        epoch = pool.serve_model((seen.weights, placement(model)), state, adapter)
        skipped: list[tuple[int, int, dict[str, Any]]] = []  # what the present pass started from

        # A pass in another thread that meets a hook as it is removed calls it without `kwargs`.
        def before(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None = None) -> Any:
            if kwargs is None or not any(value is self for value in kwargs.values()):
                return None
            self.bypass = self.bypass or self._note(args, kwargs)
            if self.bypass:
                return None
            start, hits = self.get_seq_length(), self.hit_tokens
            with pool.unchanged_since(epoch) as is_same:
                rest = self._skip_hits(kwargs, pool if is_same else None, salt, adapter)
            skipped[:] = [(start, hits, kwargs)] * (self.hit_tokens > hits)
            return args, rest

        def after(_: Any, args: Any, kwargs: Any, output: Any = None) -> Any:
            if not watch.changed or output is None or not any(v is self for v in kwargs.values()):
                return None
            self.bypass = self.bypass or "a hook changes the model's activations"
            if not skipped:
                return None
            start, self.hit_tokens, whole = skipped.pop()  # the hit was computed without that hook
            self.crop(start - self.get_seq_length())
            return model.forward(**whole)

        with (
            watch.around(model),
            model.register_forward_pre_hook(before, with_kwargs=True),
            model.register_forward_hook(after, with_kwargs=True, prepend=True),
        ):
            yield
        with pool.unchanged_since(epoch) as is_same:
            if is_same and not self.bypass:
                self._save(pool, salt, adapter, pad_token)

    def _note(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        """Notes the inputs of a forward pass, or returns why they do not identify its KV."""
        for name, value in kwargs.items():
            if name not in _UNDERSTOOD and not any(value is v for v in (self, None, False)):
                return f"the model is given {name}"
        ids, keep = kwargs.get("input_ids"), kwargs.get("logits_to_keep")
        if args or ids is None or ids.ndim != 2:
            return "the model is not given input_ids"
        if not isinstance(keep, int) or keep < 1:
            return "the model does not limit its logits by logits_to_keep"
        start, end = self.get_seq_length(), self.get_seq_length() + ids.shape[1]
        if start != (0 if self._columns is None else self._columns.shape[2]):
            return "the model does not keep one KV entry for each token"
        mask, positions = kwargs.get("attention_mask"), kwargs.get("position_ids")
        if mask is None:
            mask = ids.new_ones(len(ids), end)
        if positions is None:
            positions = torch.arange(start, end)[None]
        if getattr(mask, "shape", None) != (len(ids), end):
            return "attention_mask does not have one entry for each token"
        if positions.shape not in (ids.shape, (1, ids.shape[1])):
            return "position_ids does not have one entry for each token"
        new = torch.stack([t.to(ids).expand_as(ids) for t in (ids, mask[:, start:], positions)], 1)
        self._columns = new if self._columns is None else torch.cat([self._columns, new], 2)
        return None

    def _rows(self) -> list[tuple[int, list[int]]]:
        """Each row's padding and tokens; no rows, and a `bypass`, if the KV depends on more."""
        if self._columns is None:
            return []
        ids, mask, positions = self._columns.cpu().unbind(1)
        padding = (mask == 0).sum(1, keepdim=True)
        expected = torch.arange(ids.shape[1]) - padding
        if (mask != (expected >= 0)).any():
            self.bypass = "attention_mask hides more than padding on the left"
        elif ((positions != expected) & (expected >= 0)).any():
            self.bypass = "the positions do not count from each row's first token"
        if self.bypass:
            return []
        pairs = zip(padding[:, 0].tolist(), ids.tolist(), strict=True)
        return [(pad, row[pad:]) for pad, row in pairs]

    def _skip_hits(
        self, kwargs: dict[str, Any], pool: PrefixPool | None, salt: Label, adapter: Label
    ) -> dict[str, Any]:
        """Loads the leading columns that every row hits, and returns the inputs without them."""
        start, (rows, width) = self.get_seq_length(), kwargs["input_ids"].shape
        limit = start + width - kwargs["logits_to_keep"]
        end = self._load(start, limit, pool, salt, adapter) if pool and limit > start else start
        self.computed_tokens += rows * (start + width - end)
        return kwargs | {
            name: kwargs[name][:, end - start :]
            for name in ("input_ids", "position_ids")
            if kwargs.get(name) is not None
        }

    def _load(self, start: int, end: int, pool: PrefixPool, salt: Label, adapter: Label) -> int:
        """Fills the columns from `start` towards `end`. Returns where it stopped."""
        rows = self._rows()
        hits: dict[tuple[int, ...], list[torch.Tensor]] = {}  # beams start as equal rows
        for pad, tokens in rows:
            if (key := tuple(tokens)) not in hits:
                hits[key] = pool.read(tokens, salt=salt, adapter=adapter)
            end = min(end, pad + (hits[key][0].shape[1] if hits[key] else 0))
        found = [(pad, hits[tuple(tokens)]) for pad, tokens in rows]
        gained = sum(max(0, end - max(start, pad)) for pad, _ in found)
        if gained == 0:
            return start

        example = next(hit for _, hit in found if hit)

        def batched(index: int) -> torch.Tensor:
            heads, _, head_dim = example[index].shape
            # Padding is masked, but must be finite: 0 * NaN is NaN.
            states = example[index].new_zeros(len(found), heads, end, head_dim)
            for row, (pad, hit) in enumerate(found):
                if pad < end:
                    states[row, :, pad:] = hit[index][:, : end - pad]
            return states[:, :, start:]

        for layer in range(len(example) // 2):
            self.update(batched(2 * layer), batched(2 * layer + 1), layer)
        self.hit_tokens += gained
        return end

    def _save(self, pool: PrefixPool, salt: Label, adapter: Label, pad_token: int | None) -> None:
        if self._columns is None:
            self.bypass = "the model did not use the cache"
            return
        states: list[Any] = [state for keys, values, *_ in self for state in (keys, values)]
        rows_and_length = self._columns.shape[::2]
        if not states or any(s is None or s.shape[::2] != rows_and_length for s in states):
            self.bypass = "the model does not keep one KV entry for each token"
            return
        for row, (pad, tokens) in enumerate(self._rows()):
            while tokens[-2:] == [pad_token, pad_token]:  # the first may be the end token
                tokens.pop()
            pool.write(tokens, [s[row, :, pad:] for s in states], salt=salt, adapter=adapter)

    # Whatever moves the KV moves the notes with it.

    def crop(self, tokens_to_remove: int) -> None:
        super().crop(tokens_to_remove)
        if self._columns is not None:
            self._columns = self._columns[:, :, : self.get_seq_length()]

    def reorder_cache(self, beam_idx: torch.LongTensor) -> None:
        super().reorder_cache(beam_idx)
        if self._columns is not None:
            self._columns = self._columns[beam_idx.to(self._columns.device)]

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        super().batch_select_indices(indices)
        if self._columns is not None:
            self._columns = self._columns[indices.to(self._columns.device)]

    def batch_repeat_interleave(self, repeats: int) -> None:
        super().batch_repeat_interleave(repeats)
        if self._columns is not None:
            self._columns = self._columns.repeat_interleave(repeats, 0)

    def reset(self) -> None:
        super().reset()  # type: ignore[no-untyped-call]
        self._columns = None
