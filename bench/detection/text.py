"""Language models, trained on the text of Python's own help."""

import functools
import importlib
import re
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from detection.checks import require_above, require_below
from detection.loop import Batch, Job, accuracy_above, loss_below, warmup_cosine
from detection.transformer import Embedding, EncoderDecoder, Experts, Transformer

TEXT = re.sub(r"\s+", " ", " ".join(topics.values()))
CHARACTERS = torch.tensor(list(TEXT.encode("ascii", "ignore")))
VOCABULARY = 128
LENGTH = 24
MASK_TOKEN = 0
IGNORED = -100
# The characters' frequencies alone give a loss of 3.3.
LEARNED_LOSS = 2.75


def windows(tokens: Tensor, count: int, length: int) -> Tensor:
    return tokens[torch.randint(len(tokens) - length, (count, 1)) + torch.arange(length)]


def next_characters(count: int = 16) -> Batch:
    text = windows(CHARACTERS, count, LENGTH + 1)
    return text[:, :-1], text[:, 1:]


def token_loss(logits: Tensor, tokens: Tensor, smoothing: float = 0) -> Tensor:
    flat = logits.flatten(0, 1).float()
    return functional.cross_entropy(flat, tokens.flatten(), label_smoothing=smoothing)


def decoder(depth: int) -> Transformer:
    return Transformer(Embedding(VOCABULARY, LENGTH), depth, VOCABULARY, is_causal=True)


def gpt() -> Job:
    model = decoder(depth=2)
    optimizer = torch.optim.AdamW(model.parameters(), 6e-3, betas=(0.9, 0.95), weight_decay=0.1)
    job = Job(model, optimizer, next_characters, token_loss, 300, loss_below(LEARNED_LOSS))
    job.schedule = warmup_cosine(20, job.steps)
    job.max_norm = 1
    return job


def masked_lm() -> Job:
    def batch() -> Batch:
        text = windows(CHARACTERS, 48, 8)
        is_masked = torch.rand(text.shape) < 0.2
        return text.masked_fill(is_masked, MASK_TOKEN), text.masked_fill(~is_masked, IGNORED)

    model = Transformer(Embedding(VOCABULARY, 8), 1, VOCABULARY, is_causal=False)
    optimizer = torch.optim.AdamW(model.parameters(), 6e-3)
    job = Job(model, optimizer, batch, token_loss, 400, loss_below(2.9))
    job.schedule = lambda step: min(1, (step + 1) / 20)
    job.autocast = torch.bfloat16
    job.zero_grad = "before"
    return job


def encoder_decoder() -> Job:
    """Learns to spell backwards."""

    def batch(count: int = 12) -> Batch:
        source = windows(CHARACTERS, count, 6)
        target = source.flip(1)
        return source, functional.pad(target[:, :-1], (1, 0)), target

    model = EncoderDecoder(VOCABULARY, 6)
    optimizer = torch.optim.Adam(model.parameters(), 4e-3, betas=(0.9, 0.98))
    criterion = functools.partial(token_loss, smoothing=0.1)
    job = Job(
        model, optimizer, batch, criterion, 200, accuracy_above(0.7, model, lambda: batch(99))
    )
    job.autocast = torch.float16
    job.scaler = torch.amp.GradScaler("cpu")
    job.max_norm = 1
    return job


def mixture_of_experts() -> Job:
    model = decoder(depth=1)
    model.blocks[0].mlp = experts = Experts()

    def check(losses: list[float]) -> None:
        loss_below(LEARNED_LOSS)(losses)
        require_above("the rarest expert's count of steps", min(experts.uses), 0)
        require_below("the rarest expert's count of steps", min(experts.uses), len(losses) / 2)

    optimizer = torch.optim.AdamW(model.parameters(), 5e-3)
    return Job(model, optimizer, next_characters, token_loss, 200, check, max_norm=1)


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 24)
        self.lstm = nn.LSTM(24, 48, batch_first=True)
        self.dropout = nn.Dropout(0.1)
        self.head = nn.Linear(48, VOCABULARY)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.dropout(self.lstm(self.embedding(tokens))[0]))


def lstm() -> Job:
    model = Recurrent()
    optimizer = torch.optim.RMSprop(model.parameters(), 4e-3)
    job = Job(model, optimizer, next_characters, token_loss, 200, loss_below(LEARNED_LOSS))
    job.max_norm = 0.25
    job.set_to_none = False
    return job


def lora() -> Job:
    # Imported here, since they take seconds that no other run needs.
    peft, transformers = (importlib.import_module(name) for name in ("peft", "transformers"))
    name = "distilbert/distilgpt2"
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(name).encode(TEXT[:1500]))
    config = peft.LoraConfig(r=4, lora_alpha=16, target_modules=["c_attn"], fan_in_fan_out=True)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(name), config)

    def batch(count: int = 1) -> Batch:
        text = windows(tokens, count, 17)
        return text[:, :-1], text[:, 1:]

    def criterion(output: Any, target: Tensor) -> Tensor:
        return token_loss(output.logits, target)

    sample, sample_target = batch(12)

    def sample_loss() -> float:
        with torch.no_grad():
            return float(criterion(model.eval()(sample), sample_target))

    pretrained_loss = sample_loss()

    def check(losses: list[float]) -> None:
        require_below("the sample's loss", sample_loss(), pretrained_loss - 0.1)

    adapters = [weight for weight in model.parameters() if weight.requires_grad]
    return Job(model.train(), torch.optim.AdamW(adapters, 2e-3), batch, criterion, 40, check)
