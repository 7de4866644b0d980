"""The two operators of a key-value cache in pages. Only `native` has kernels for them.

The cache is int32, and each page of it holds 64 tokens of one sequence, for all layers. A layer's part begins
at the word `start` of each page. `runs` has a row for each run of consecutive tokens in the step: their
count, how many keys the last of them sees, and the numbers of the pages that hold those.

`store_keys` is the one operator that writes to an input. Its result is empty, and only orders what follows.
"""

import torch

from intarsia.graph.narrow import padded

PAGE = 64
CACHE_BITS = (8, 16, 32)
STORE, ATTEND = "intarsia.store_keys", "intarsia.attend_pages"


def value_channels(value_size: int, bits: int) -> int:
    return padded(value_size) if bits == 8 else value_size + -value_size % 32


def layer_words(heads: int, key_size: int, value_size: int, bits: int) -> int:
    """Of a page, as `pages.c` lays it out."""
    key_channels = padded(key_size) if bits == 8 else key_size + key_size % 2
    return heads * PAGE * (2 + (key_channels + value_channels(value_size, bits)) * bits // 32)


_PAGES = "Tensor runs, int page_words, int start, int bits"
torch.library.define(
    "intarsia::store_keys", f"(Tensor key, Tensor value, Tensor(a!) cache, {_PAGES}) -> Tensor"
)
# A `window` of 0 is none. `bias` is added to the scores by [head, distance], and its last column goes on.
torch.library.define(
    "intarsia::attend_pages",
    f"(Tensor query, Tensor? stored, Tensor cache, {_PAGES}, int key_heads, float scale, bool causal, "
    "int window, Tensor? bias) -> Tensor",
)
