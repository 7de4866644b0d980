"""A small language model with a tokenizer and a chat template, and its artifact from the command."""

import tokenizers
import torch
import transformers
from clocks import Priced
from helpers import in_process, tiny_lm

from intarsia.timing import timed_by

TEMPLATE = (
    "{% for m in messages %}{{ {'system': 'S', 'user': 'Q', 'assistant': 'A'}[m.role] }}: {{ m.content }}\n"
    "{% endfor %}A:"
)
TEXT = 'Why does the ferry wait? It waits for the tide. {"name": "Åse", "age": 31} 船は潮を待つ。'


def byte_tokenizer(text=TEXT):
    """Most of its tokens are bytes, so a random model writes parts of characters, and control codes."""
    inner, bytewise = tokenizers.Tokenizer(tokenizers.models.BPE()), tokenizers.pre_tokenizers.ByteLevel
    inner.pre_tokenizer, inner.decoder = bytewise(add_prefix_space=False), tokenizers.decoders.ByteLevel()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=300,
        special_tokens=[*special.values()],
        initial_alphabet=bytewise.alphabet(),
        show_progress=False,
    )
    inner.train_from_iterator([text], trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=TEMPLATE, **special)


class Talker:
    """As with many real ones, the model has more tokens than its tokenizer."""

    def __init__(self, folder, backend, template=TEMPLATE):
        torch.manual_seed(0)
        self.model, self.tokenizer = tiny_lm(vocab_size=330), byte_tokenizer()
        self.tokenizer.chat_template = template
        self.artifact = folder / "talker.intarsia"
        for part in (self.model, self.tokenizer):
            part.save_pretrained(folder)
        (samples := folder / "samples.txt").write_text(TEXT.replace("? ", "?\n").replace(". ", ".\n"))
        options = "--backends", backend, "--tolerance", 1e-5, "--budget", 5, "--samples", samples
        with timed_by(Priced()):
            in_process("optimize", folder, "-o", self.artifact, *options)

    def answer(self, prompt, tokens=9, **settings):
        """That of transformers."""
        ids = self.tokenizer(prompt, return_tensors="pt")["input_ids"]
        output = self.model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, **settings
        )
        return self.tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True)
