"""Small language models on disk, batches for them, and ordinary training to compare with."""

import torch
import transformers
from helpers import tiny_lm
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch.nn.functional import cross_entropy

CHAT = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def byte_tokenizer(template=CHAT):
    symbols = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **special)


def saved_lm(folder, family="llama", **settings):
    tiny_lm(family, **{"vocab_size": 700, **settings}).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def make_steps(count, microbatches=2, seed=0):
    """Lengths vary, rows are padded on either side, and some labels are masked."""
    generator = torch.Generator().manual_seed(seed)

    def batch(number):
        length = int(torch.randint(6, 20, (), generator=generator))
        ids = torch.randint(700, (2 + number % 2, length), generator=generator)
        ids[0, 3] = 0
        mask = torch.ones_like(ids)
        mask[1, slice(-3, None) if number % 2 else slice(2)] = 0
        labels = ids.masked_fill((mask == 0) | (mask.roll(1, 1) == 0), -100)
        labels[0, :3] = -100
        return {"input_ids": ids, "attention_mask": mask, "labels": labels}

    return [[batch(step + n) for n in range(microbatches)] for step in range(count)]


def plain_loss(model, batches, learns=True):
    count, total = sum(int((batch["labels"][:, 1:] != -100).sum()) for batch in batches), 0.0
    for batch in batches:
        batch = {key: value.to(next(model.parameters()).device) for key, value in batch.items()}
        inputs = {key: value for key, value in batch.items() if key != "labels"}
        logits = model(**inputs, use_cache=False).logits[:, :-1].flatten(0, 1)
        loss = cross_entropy(logits, batch["labels"][:, 1:].flatten(), reduction="sum") / count
        if learns:
            loss.backward()
        total += loss.item()
    return total


def train_plainly(model, steps, max_grad_norm=None, **options):
    optimizer = torch.optim.AdamW(model.train().parameters(), **{"weight_decay": 0.0, **options})
    losses = []
    for batches in steps:
        optimizer.zero_grad()
        losses.append(plain_loss(model, batches))
        if max_grad_norm:
            torch.nn.utils.clip_grad_norm_(model.parameters(), max_grad_norm)
        optimizer.step()
    return losses


def assert_same_change(actual, expected, start, tolerance=2e-3):
    """Against how far training moved the weights, so that not training at all fails."""
    got, want, was = (dict(model.named_parameters()) for model in (actual, expected, start))
    assert got.keys() == want.keys()
    for name in want:
        # Softmax ignores a key's bias, whose gradient is then rounding alone, which Adam scales up.
        if not name.endswith(("c_attn.bias", "k_proj.bias", "query_key_value.bias")):
            assert (got[name] - want[name]).norm() <= tolerance * (want[name] - was[name]).norm(), name
