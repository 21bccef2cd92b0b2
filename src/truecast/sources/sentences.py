"""A sentence-transformers model, whose answer is pooled and not its network's own."""

import json
from copy import copy
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from truecast.errors import UsageError
from truecast.extras import require
from truecast.sources.hf_repository import Repository


def embeds_sentences(repository: Repository, trusts_code: bool) -> bool:
    name, file = repository.name, repository.find_file("modules.json")
    steps = [each["type"] for each in json.loads(Path(file).read_bytes())] if file else []
    if not (trusts_code or all(each.startswith("sentence_transformers.") for each in steps)):
        raise UsageError(f"{name} brings its own code; if you trust it, pass --trust-remote-code")
    return any(each.endswith(".Pooling") for each in steps)


class SentenceEmbedder(nn.Module):
    def __init__(self, repository: Repository, trusts_code: bool) -> None:
        super().__init__()
        require("sentence_transformers", f"the sentence embedder {repository.name}")
        options = repository.download_options
        self.steps: Any = import_module("sentence_transformers").SentenceTransformer(
            str(repository.download_subfolder()) if repository.subfolder else repository.name,
            revision=repository.commit,
            cache_folder=options.get("cache_dir"),
            token=options.get("token"),
            local_files_only=options.get("local_files_only", False),
            device="cpu",
            trust_remote_code=trusts_code,
            model_kwargs={"dtype": torch.float32},
        )
        self.config = self.steps.transformers_model.config
        self.config.use_cache = False

    def tokenizer(self) -> Any:
        """It may cut texts shorter than the network's own does, or lower their case."""
        tokenizer = copy(self.steps.tokenizer)
        overrides = getattr(self.steps[0], "processing_kwargs", {})
        options = overrides.get("text", {}) | overrides.get("common", {})
        tokenizer.padding_side = options.get("padding_side", tokenizer.padding_side)
        tokenizer.model_max_length = options.get("max_length") or tokenizer.model_max_length
        return tokenizer

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None
    ) -> dict[str, Tensor]:
        features = {"input_ids": input_ids, "attention_mask": attention_mask}
        features |= {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        found = self.steps(features)
        return {name: found[name] for name in ("token_embeddings", "sentence_embedding")}
