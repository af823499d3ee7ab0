"""Whole networks, after well-known architectures."""

from collections.abc import Callable
from functools import partial

from benchmarks.wide.net import NONE, RELU, RELU6, VALID, Net
from neurun.ir.graph import Model
from neurun.ir.tensor import I32, Tensor


def densenet(net: Net) -> Model:
    x = net.conv(net.pad(net.input(1, 160, 160, 3), 3), 64, 7, 2, padding=VALID)
    x = net.pool("MAX", net.pad(x, 1), 3, 2, VALID)
    for block, layers in enumerate((4, 8, 12, 8)):
        if block:
            x = net.pool("AVERAGE", net.conv(net.batch_norm(x), x.shape[3] // 2, act=NONE), 2, 2, VALID)
        for _ in range(layers):
            x = net.concat(x, net.conv(net.conv(net.batch_norm(x), 128), 32, 3, act=NONE))
    return net.classify(net.batch_norm(x))


def unet(net: Net) -> Model:
    x, skips = net.input(1, 192, 160, 3), []
    for channels in (16, 32, 64, 128):
        skips.append(net.conv(net.conv(x, channels, 3), channels, 3))
        x = net.pool("MAX", skips[-1], 2, 2, VALID)
    x = net.conv(net.conv(x, 256, 3), 256, 3, dilation_h_factor=2, dilation_w_factor=2)
    for level, skip in enumerate(reversed(skips)):
        resize = "RESIZE_BILINEAR" if level % 2 else "RESIZE_NEAREST_NEIGHBOR"
        x = net.concat(net.op(resize, x, skip.shape[1:3], half_pixel_centers=True), skip)
        x = net.conv(net.conv(x, skip.shape[3], 3), skip.shape[3], 3)
    return net.model(net.conv(x, 3, act=NONE))


def xception_odd(net: Net) -> Model:
    def separable(x: Tensor, channels: int) -> Tensor:
        return net.conv(net.depthwise(net.op("RELU", x)), channels, act=NONE)

    x = net.conv(net.conv(net.input(1, 151, 173, 3), 27, 3, 2, padding=VALID), 51, 3, padding=VALID)
    for channels, repeats in ((91, 0), (182, 1), (363, 4), (515, 0)):
        pooled = net.pool("MAX", separable(separable(x, channels), channels), 3, 2)
        x = net.op("ADD", pooled, net.conv(x, channels, 1, 2, NONE))
        for _ in range(repeats):
            x = net.op("ADD", x, separable(separable(x, channels), channels))
    return net.classify(x, 101)


def efficientnet(net: Net) -> Model:
    x = net.silu(net.conv(net.input(1, 224, 224, 3), 32, 3, 2, NONE))
    stages = [(1, 16, 3, 1, 1), (6, 24, 3, 2, 2), (6, 40, 5, 2, 2), (6, 80, 3, 2, 3)]
    stages += [(6, 112, 5, 1, 3), (6, 192, 5, 2, 4), (6, 320, 3, 1, 1)]
    for expansion, channels, size, stride, repeats in stages:
        for repeat in range(repeats):
            y = net.silu(net.conv(x, x.shape[3] * expansion, act=NONE)) if expansion > 1 else x
            y = net.silu(net.depthwise(y, size, 1 if repeat else stride))
            squeezed = net.silu(net.conv(net.mean(y, 1, 2), x.shape[3] // 4, act=NONE))
            gate = net.op("LOGISTIC", net.conv(squeezed, y.shape[3], act=NONE))
            y = net.conv(net.op("MUL", y, gate), channels, act=NONE)
            x = net.op("ADD", x, y) if repeat else y
    return net.classify(net.silu(net.conv(x, 1280, act=NONE)))


def mobilenet_v1(net: Net, batch: int = 1) -> Model:
    x = net.conv(net.input(batch, 128, 128, 3), 16, 3, 2, RELU6)
    for channels in (32, 64, 64, 128, 128, *[256] * 6, 512, 512):
        stride = 2 if channels > max(32, x.shape[3]) else 1
        x = net.conv(net.depthwise(x, 3, stride, RELU6), channels, act=RELU6)
    return net.classify(x)


def resnet18(net: Net, batch: int = 1, from_pytorch: bool = False) -> Model:
    """An export from PyTorch is NCHW, with a TRANSPOSE on each side of every image operator."""

    def image_op(layer: Callable[[Tensor], Tensor], x: Tensor, size: int) -> Tensor:
        if not from_pytorch:
            return layer(x)
        x = net.transpose(x, 0, 2, 3, 1)
        return net.transpose(layer(net.pad(x, size // 2) if size > 1 else x), 0, 3, 1, 2)

    def conv(x: Tensor, channels: int, size: int, stride: int, relu: bool) -> Tensor:
        if not from_pytorch:
            return net.conv(x, channels, size, stride, RELU if relu else NONE)
        y = image_op(lambda x: net.conv(x, channels, size, stride, NONE, padding=VALID), x, size)
        return net.op("RELU", y) if relu else y

    x = conv(net.input(batch, 3, 128, 128) if from_pytorch else net.input(batch, 128, 128, 3), 64, 7, 2, True)
    x = image_op(lambda x: net.pool("MAX", x, 3, 2, VALID), x, 3)
    for block, channels in enumerate((64, 64, 128, 128, 256, 256, 512, 512)):
        stride = 2 if block and block % 2 == 0 else 1
        y = conv(conv(x, channels, 3, stride, True), channels, 3, 1, False)
        x = net.op(
            "ADD", y, conv(x, channels, 1, 2, False) if stride == 2 else x, fused_activation_function=RELU
        )
    pooled = net.mean(x, *((2, 3) if from_pytorch else (1, 2)))
    return net.model(net.dense(net.reshape(pooled, batch, 512), 1000))


def attend(net: Net, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None = None) -> Tensor:
    """Each is [batch, heads, tokens, size]."""
    scores = net.op("MUL", net.op("BATCH_MATMUL", query, keys, adj_y=True), query.shape[3] ** -0.5)
    return net.op("BATCH_MATMUL", net.softmax(net.op("ADD", scores, mask) if mask else scores), values)


def vision_transformer(net: Net, width: int = 192, heads: int = 3, layers: int = 6) -> Model:
    patches = net.reshape(
        net.conv(net.input(1, 224, 224, 3), width, 16, 16, NONE, padding=VALID), 1, 196, width
    )
    x = net.op("ADD", net.concat(net.random(1, 1, width), patches, axis=1), net.random(1, 197, width))
    for _ in range(layers):
        query, keys, values = (
            net.transpose(net.reshape(part, 1, 197, heads, width // heads), 0, 2, 1, 3)
            for part in net.split(net.dense(net.layer_norm(x), 3 * width), 3)
        )
        joined = net.reshape(net.transpose(attend(net, query, keys, values), 0, 2, 1, 3), 1, 197, width)
        x = net.op("ADD", x, net.dense(joined, width))
        x = net.op("ADD", x, net.dense(net.op("GELU", net.dense(net.layer_norm(x), 4 * width)), width))
    first = net.op("SLICE", net.layer_norm(x), [0, 0, 0], [1, 1, width])
    return net.model(net.dense(net.reshape(first, 1, width), 1000))


def decoder_step(net: Net, bits: int, width: int = 1024, layers: int = 4, context: int = 256) -> Model:
    """One token through a language model with grouped queries, whose caches are inputs and outputs."""
    size, shared_heads = 64, 4
    x = net.op("GATHER", net.random(512, width, deviation=1), net.input(1, 1, dtype=I32))
    mask, cos, sin = net.input(1, 1, 1, context), net.random(size, mean=0.7), net.random(size, mean=0.7)
    caches = []

    def rotate(x: Tensor) -> Tensor:
        first, second = net.split(x, 2)
        transposed = net.concat(net.op("NEG", second), first)
        return net.op("ADD", net.op("MUL", x, cos), net.op("MUL", transposed, sin))

    for _ in range(layers):
        normed = net.rms_norm(x)
        query, key, value = (
            net.reshape(net.dense(normed, units, bits=bits), 1, shared_heads, -1, size)
            for units in (width, shared_heads * size, shared_heads * size)
        )
        for row in (rotate(key), value):
            cache = net.input(1, shared_heads, context, size)
            caches.append(net.op("DYNAMIC_UPDATE_SLICE", cache, row, [0, 0, context // 2, 0]))
        attended = net.reshape(attend(net, rotate(query), caches[-2], caches[-1], mask), 1, 1, width)
        x = net.op("ADD", x, net.dense(attended, width, bits=bits))
        normed = net.rms_norm(x)
        gate, up = (net.dense(normed, 3 * width, bits=bits) for _ in range(2))
        x = net.op("ADD", x, net.dense(net.op("MUL", net.silu(gate), up), width, bits=bits))
    return net.model(net.dense(net.rms_norm(x), 8000, bits=bits), *caches)


def blockwise_encoder(net: Net, tokens: int, width: int = 768, heads: int = 12, layers: int = 3) -> Model:
    """A language model reads its prompt, with int4 weights that have a scale for each 32."""
    dense, x = partial(net.dense, bits=4, block=32), net.input(1, tokens, width)
    for _ in range(layers):
        normed = net.rms_norm(x)
        query, keys, values = (
            net.transpose(net.reshape(dense(normed, width), 1, tokens, heads, -1), 0, 2, 1, 3)
            for _ in range(3)
        )
        joined = net.reshape(net.transpose(attend(net, query, keys, values), 0, 2, 1, 3), 1, tokens, width)
        x = net.op("ADD", x, dense(joined, width))
        normed = net.rms_norm(x)
        x = net.op(
            "ADD",
            x,
            dense(net.op("MUL", net.silu(dense(normed, 3 * width)), dense(normed, 3 * width)), width),
        )
    return net.model(x)


def lstm_tagger(net: Net) -> Model:
    return net.model(net.dense(net.lstm(net.lstm(net.input(1, 64, 80), 256), 256), 40))


def convnext(net: Net) -> Model:
    x = net.layer_norm(net.conv(net.input(1, 128, 128, 3), 48, 4, 4, NONE))
    for stage, channels in enumerate((48, 96, 192, 384)):
        if stage:
            x = net.conv(net.layer_norm(x), channels, 2, 2, NONE)
        for _ in range(2):
            y = net.op("GELU", net.dense(net.layer_norm(net.depthwise(x, 7)), 4 * channels))
            x = net.op("ADD", x, net.op("MUL", net.dense(y, channels), net.random(channels)))
    return net.classify(x)


def shufflenet(net: Net) -> Model:
    x = net.pool("MAX", net.conv(net.input(1, 224, 224, 3), 24, 3, 2), 3, 2)
    for half, repeats in ((58, 4), (116, 8), (232, 4)):
        for repeat in range(repeats):
            kept, y = net.split(x, 2) if repeat else (net.conv(net.depthwise(x, 3, 2), half), x)
            y = net.conv(net.depthwise(net.conv(y, half), 3, 1 if repeat else 2), half)
            grouped = net.reshape(net.concat(kept, y), *y.shape[:3], 2, half)
            x = net.reshape(net.transpose(grouped, 0, 1, 2, 4, 3), *y.shape[:3], 2 * half)
    return net.classify(net.conv(x, 1024))


def super_resolution(net: Net) -> Model:
    x = net.conv(net.input(1, 90, 160, 3), 32, 5, act=NONE)
    for _ in range(3):
        x = net.conv(net.op("PRELU", x, net.random(1, 1, 32)), 32, 3, act=NONE)
    x = net.op("LEAKY_RELU", net.transpose_conv(x, 16, 4), alpha=0.2)
    return net.model(net.op("DEPTH_TO_SPACE", net.conv(x, 12, 3, act=NONE), block_size=2))


NETWORKS: dict[str, Callable[[Net], Model]] = {
    "densenet": densenet,
    "unet": unet,
    "xception_odd": xception_odd,
    "efficientnet": efficientnet,
    "mobilenet_v1": mobilenet_v1,
    "mobilenet_v1_batch8": partial(mobilenet_v1, batch=8),
    "resnet18_batch8": partial(resnet18, batch=8),
    "resnet18_pytorch": partial(resnet18, from_pytorch=True),
    "vision_transformer": vision_transformer,
    "decoder_int4": partial(decoder_step, bits=4),
    "decoder_dr8": partial(decoder_step, bits=8),
    "prompt_int4_blocks": partial(blockwise_encoder, tokens=96),
    "token_int4_blocks": partial(blockwise_encoder, tokens=1),
    "lstm_tagger": lstm_tagger,
    "convnext": convnext,
    "shufflenet": shufflenet,
    "super_resolution": super_resolution,
}
