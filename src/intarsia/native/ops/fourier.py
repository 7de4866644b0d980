"""Fourier transforms, and the short-time ones of sound. `complex_numbers` says how their operands come."""

from collections.abc import Sequence

from intarsia.graph.sizes import Size, call, product
from intarsia.native.codegen.builder import Builder
from intarsia.native.ir.nests import spread_axis
from intarsia.native.ir.steps import Pointer
from intarsia.native.ir.values import FLOAT, Buffer, Number, Read, Value, cast, with_item
from intarsia.native.ops.context import Context, Rule, require
from intarsia.native.ops.copies import with_borders

# The most threads that share one transform's rows.
_SLOTS = 16
_ZERO = Number(0.0, FLOAT)


def _transform(
    builder: Builder,
    parts: Sequence[Value],
    axis: int,
    length: Size,
    shrinking: float,
    inverse: bool,
    halved: bool,
) -> list[Value]:
    """Times `length ** -shrinking`. If `halved`, the signal is real, and its spectrum has only one side."""
    require(not isinstance(length, int) or length > 0, "its length must be positive")
    order = [*(other for other in range(len(parts[0].shape)) if other != axis), axis]
    side, size = length // 2 + 1, parts[0].shape[axis]
    wanted, kept = (length, length) if not halved else (side, length) if inverse else (length, side)
    given = size if size == wanted else call("min", size, wanted)
    real, *imaginary = (builder.rows(part.narrow(axis, 0, given).arrange(order)) for part in parts)
    shape = (*(parts[0].shape[other] for other in order[:-1]), kept)
    outs, results = zip(*(builder.new(shape) for _ in range(1 if halved and inverse else 2)), strict=True)
    # Two arrays of points and three of roots, at the length of a chirp's convolution.
    rows, lanes = product(shape[:-1]), builder.target.lanes
    slots, slot_size = call("min", (rows + lanes - 1) // lanes, _SLOTS), 4 * length * (4 * lanes + 8)
    scratch = Buffer(FLOAT, slots * slot_size)
    builder.call(
        "fourier",
        [*outs, scratch],
        re=real.pointer,
        re_row=real.strides[0],
        im=imaginary[0].pointer if imaginary else 0,
        im_row=imaginary[0].strides[0] if imaginary else 0,
        rows=rows,
        given=given,
        length=length,
        kept=kept,
        inverse=int(inverse),
        shrinking=float(shrinking),
        out_re=Pointer(outs[0]),
        out_im=Pointer(outs[1]) if outs[1:] else 0,
        scratch=Pointer(scratch),
        slots=slots,
        slot_size=slot_size,
    )
    return [result.arrange([order.index(other) for other in range(len(order))]) for result in results]


def _signal(c: Context) -> list[Value]:
    require(c.builder.has_kernels, "it has no loops for this operator")
    parts = c["self"] if isinstance(c["self"], list) else [c["self"]]
    return [Value(part.shape, cast(part.term, FLOAT)) for part in parts]


def _along(
    c: Context, dims: Sequence[int], lengths: Sequence[Size], shrinking: float, inverse: bool, halved: bool
) -> list[Value]:
    """The last of `dims` is the `halved` one, which must be next to the real signal."""
    parts = _signal(c)
    rank = len(parts[0].shape)
    require(rank and dims and len(dims) == len(lengths), "it needs a length for each dimension")
    turns = [(dim % rank, length, False) for dim, length in zip(dims, lengths, strict=True)]
    turns[-1] = (*turns[-1][:2], halved)
    for axis, length, is_halved in turns if inverse else reversed(turns):
        parts = _transform(c.builder, parts, axis, length, shrinking, inverse, is_halved)
    return parts


def _public(inverse: bool, halved: bool) -> Rule:
    """The functions of `torch.fft`, over one dimension or several."""

    def lower(c: Context) -> list[Value]:
        shape, dims = _signal(c)[0].shape, c["dim"]
        require(len(shape) == len(c.result.shape) > 0, "it needs a tensor with dimensions here")
        asked = [c["n"]] if isinstance(dims, int) else c["s"]
        dims = [dims] if isinstance(dims, int) else dims or range(-len(asked or shape), 0)
        dims = [dim % len(shape) for dim in dims]
        lengths = [c.result.shape[dim] for dim in dims]
        if halved and not inverse:
            lengths[-1] = shape[dims[-1]] if not asked or asked[-1] in (None, -1) else asked[-1]
        shrinking = 0.5 if c["norm"] == "ortho" else (c["norm"] == "forward") != inverse
        return _along(c, dims, lengths, shrinking, inverse, halved)

    return lower


def _core(c: Context) -> list[Value]:
    """What those decompose into."""
    to_real = c.node.kind.endswith("c2r")
    shape = c.result.shape if to_real else _signal(c)[0].shape
    require(shape, "it needs a tensor with dimensions here")
    inverse = to_real or not c.node.arguments.get("forward", True)
    halved = to_real or c.node.arguments.get("onesided", False)
    lengths = [shape[dim % len(shape)] for dim in c["dim"]]
    return _along(c, c["dim"], lengths, c["normalization"] / 2, inverse, halved)


def _window(c: Context) -> tuple[Value, int]:
    """The window in the middle of a frame, and the hop."""
    size, given = c["n_fft"], c["window"]
    hop, width = c["hop_length"] or size // 4, c["win_length"] or size
    require(
        all(isinstance(n, int) and n > 0 for n in (size, hop, width)), "its frames must have a fixed size"
    )
    window = given or Value((width,), Number(1.0, FLOAT))
    fits = isinstance(window, Value) and (window.shape, window.dtype) == ((width,), FLOAT) and width <= size
    require(fits, "it needs a real window that fits its frames")
    before = (size - width) // 2
    if width < size:
        window = with_borders(c.builder, window, (size,), [(before, size - width - before)], _ZERO)
    return window, hop


def _stft(c: Context) -> list[Value]:
    b, parts, (window, hop) = c.builder, _signal(c), _window(c)
    moved = c.node.arguments.get("center") or c["align_to_window"]
    require(not moved and len(parts[0].shape) in (1, 2), "it takes frames only from the signal's start")
    (size,), axis = window.shape, len(parts[0].shape) - 1
    require(len(c.result.shape) >= axis + 2, "its result doesn't match its signal")
    bins, count = c.result.shape[axis : axis + 2]
    frames = [spread_axis(b.settle(part), axis, 0, (count, hop), (size, 1)) for part in parts]
    frames = [b.formula("{0} * {1}", part, window) for part in frames]
    spectrum = _transform(b, frames, axis + 1, size, 0.5 * c["normalized"], False, bins != size)
    spectrum = [part.arrange([*range(axis), axis + 1, axis]) for part in spectrum]
    return spectrum if len(c.node.outputs) == 2 else [side_by_side(b, spectrum)]


def side_by_side(builder: Builder, parts: Sequence[Value]) -> Value:
    """As `view_as_real` has a real and an imaginary part."""
    rank = len(parts[0].shape)
    pairs = builder.new((*parts[0].shape, 2))[1]
    for place, part in enumerate(parts):
        builder.write(part, pairs.narrow(rank, place, 1).arrange(range(rank)))
    return pairs


def _overlap_add(c: Context, frames: Value, hop: int) -> Value:
    """From [batch, frame, sample] to [batch, time]. A frame is cut into hops, and zeros surround them all."""
    b, (batch, count, size) = c.builder, frames.shape
    hops = (size + hop - 1) // hop
    buffer, padded = b.new((batch, count + 2 * (hops - 1), hops * hop))
    for axis, start, length in (
        (1, 0, hops - 1),
        (1, hops - 1 + count, hops - 1),
        (2, size, hops * hop - size),
    ):
        border = (padded if axis == 1 else padded.narrow(1, hops - 1, count)).narrow(axis, start, length)
        b.write(Value(border.shape, _ZERO), border)
    b.write(frames, padded.narrow(1, hops - 1, count).narrow(2, 0, size))
    # Each later frame gives an earlier one of its hops.
    strides = (product(padded.shape[1:]), hops * hop, 1, (hops - 1) * hop)
    overlaps = Value((batch, count + hops - 1, hop, hops), Read(buffer, (hops - 1) * hop, strides))
    return b.reshape(b.fold("sum", overlaps, [3]), (batch, (count + hops - 1) * hop))


def _istft(c: Context) -> Value:
    b, parts, (window, hop) = c.builder, _signal(c), _window(c)
    rank, (size,) = len(parts[0].shape), window.shape
    require(rank in (2, 3) and len(c.result.shape) == rank - 1, "its result doesn't match its spectrum")
    require(len(c.node.outputs) == 1, "it gives only real signals")
    parts = [part.arrange([0, 2, 1] if rank == 3 else [None, 1, 0]) for part in parts]
    (frames,) = _transform(b, parts, 2, size, 0.5 if c["normalized"] else 1, True, True)
    count, start = frames.shape[1], size // 2 if c["center"] else 0
    sums = _overlap_add(c, b.formula("{0} * {1}", frames, window), hop)
    envelope = _overlap_add(c, b.formula("{0} * {0}", window).broadcast((1, count, size)), hop)
    wanted = c.result.shape[-1]
    length = wanted if c["length"] is None else call("min", wanted, size + hop * (count - 1) - start)
    signal = b.formula("{0} / {1}", sums.narrow(1, start, length), envelope.narrow(1, start, length))
    if length != wanted:
        signal = with_borders(b, signal, with_item(signal.shape, 1, wanted), [(0, wanted - length)], _ZERO)
    return b.reshape(signal, c.result.shape)


RULES: dict[str, Rule] = {
    **{
        f"complex.fft_{'i' if inverse else ''}{'r' if halved else ''}fft{dimensions}": _public(
            inverse, halved
        )
        for inverse in (False, True)
        for halved in (False, True)
        for dimensions in ("", "2", "n")
    },
    **{f"complex._fft_{ends}": _core for ends in ("r2c", "c2c", "c2r")},
    "aten.stft": _stft,
    "complex.stft": _stft,
    "complex.istft": _istft,
}
