"""Hard variants of the samples: what real traffic holds, tidy samples lack, and rounding hurts most."""

from collections.abc import Iterator

import torch
from torch import Tensor

from intarsia.errors import NotCoveredError
from intarsia.graph.capture import Capture
from intarsia.graph.dimensions import resize
from intarsia.graph.entry import Entry, solve_sizes
from intarsia.graph.reference import Tensors
from intarsia.graph.sizes import symbols_in

_PADDED_LENGTH = 64
# An opening token, one word, and a closing token.
_FEWEST_TOKENS = 3
_CONTRAST = 0.12
_LEAST_SIDE = 16


def hard_variants(capture: Capture) -> Iterator[Tensors]:
    """Rows that are nearly all padding, and a dark and a pale picture. The model may refuse some."""
    first, last = capture.samples[0], capture.samples[-1]
    if mask := find_mask(capture):
        yield from (_padded(capture, sample, *mask) for sample in capture.samples[:2])
    if any(map(_is_picture, first)):
        for sample, ground in ((first, torch.amin), (last, torch.amax)):
            yield [torch.lerp(ground(x, (2, 3), True), x, _CONTRAST) if _is_picture(x) else x for x in sample]


def find_mask(capture: Capture) -> tuple[int, int] | None:
    """The index of the padding mask among the inputs, and what marks a real token in it."""
    reals = map(_real_value, capture.samples[0], capture.entry.signature.labels)
    return next(((index, real) for index, real in enumerate(reals) if real is not None), None)


def without_padding(entry: Entry, variant: Tensors, mask: int, real: int) -> Tensors | None:
    """A padded variant cut to its tokens, if the graph takes that length."""
    kept = variant[mask][0] == real
    cut = [x[:, kept] if x.shape[:2] == variant[mask].shape else x for x in variant]
    return cut if _takes(entry, cut) else None


def _takes(entry: Entry, inputs: Tensors) -> bool:
    try:
        entry.sizes_for(entry.as_given(inputs))
    except NotCoveredError:
        return False
    return True


def _is_picture(x: Tensor) -> bool:
    has_pixels = x.dim() == 4 and x.shape[1] in (1, 3) and min(x.shape[2:]) >= _LEAST_SIDE
    return has_pixels and x.is_floating_point()


def _real_value(x: Tensor, label: str) -> int | None:
    """What marks a real token, if this is a padding mask. In PyTorch's own layers that is 0."""
    is_mask = x.dim() == 2 and x.shape[1] > _FEWEST_TOKENS and ("mask" in label or x.dtype == torch.bool)
    if not is_mask or not ((x == 0) | (x == 1)).all():
        return None
    # Padding is on one side, so a row's first or last position is always real.
    return next((real for real in (1, 0) for end in (0, -1) if (x[:, end] == real).all()), None)


def _lengthened(entry: Entry, sample: Tensors, mask: int) -> Tensors:
    """With room for much padding, if the graph takes that length."""
    sizes = solve_sizes(entry.input_types, sample)
    for name in symbols_in(entry.input_types[mask].shape[1]):
        sizes[name] = max(sizes[name], min(_PADDED_LENGTH, entry.graph.ranges[name].high or _PADDED_LENGTH))
    longer = [resize(x, kind.shape_at(sizes)) for x, kind in zip(sample, entry.input_types, strict=True)]
    return longer if _takes(entry, longer) else sample


def _padded(capture: Capture, sample: Tensors, mask: int, real: int) -> Tensors:
    """Each row's start and its closing token, with padding after them, or before them in a prompt."""
    padded = [x.clone() for x in _lengthened(capture.entry, sample, mask)]
    by_token = [x.shape[:2] == padded[mask].shape and x is not padded[mask] for x in padded]
    has_signal = any(x.is_floating_point() for x, cut in zip(padded, by_token, strict=True) if cut)
    kept = max(padded[mask].shape[1] // 4, 1) if has_signal else _FEWEST_TOKENS
    for label, x, given, cut in zip(capture.entry.signature.labels, padded, sample, by_token, strict=True):
        if x is padded[mask]:
            x[:, :kept], x[:, kept:] = real, 1 - real
        elif cut and label == "input_ids" and x.dim() == 2:
            closing = (sample[mask] == real).cumsum(1).argmax(1, keepdim=True)
            x[:, kept - 1 : kept], x[:, kept:] = given.gather(1, closing), _pad_id(capture.reference.model)
        elif cut and x.is_floating_point():
            x[:, kept:] = 0
    if capture.pads_on_the_left:
        return [x.roll(-kept, 1) if x.shape[:2] == padded[mask].shape else x for x in padded]
    return padded


def _pad_id(model: torch.nn.Module) -> int:
    ids = (getattr(getattr(model, "config", None), name, None) for name in ("pad_token_id", "eos_token_id"))
    return next((found for found in ids if isinstance(found, int)), 0)
