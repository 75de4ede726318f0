"""Networks for which pre-trained weights are published. Most layers have torchvision's names."""

from collections.abc import Iterator

from fedfit_core.model.blueprint import Blueprint, BlueprintBuilder, ImageFormat

# Channels, blocks and first stride of each stage (Sandler et al., 2018).
_MOBILENET_STAGES = (
    (16, 1, 1),
    (24, 2, 2),
    (32, 3, 2),
    (64, 4, 2),
    (96, 3, 1),
    (160, 3, 2),
    (320, 1, 1),
)
_MOBILENET_EXPANSION = 6


def _conv_norm(
    builder: BlueprintBuilder,
    conv: str,
    norm: str,
    channels: int,
    side: int,
    stride: int = 1,
    groups: int = 1,
) -> None:
    window = {"kernel": (side, side), "stride": (stride, stride), "padding": (side // 2,) * 2}
    builder.add("conv", conv, channels=channels, groups=groups, bias=False, **window)
    builder.add("batch_norm", norm)


def resnet18(image: ImageFormat, classes: int) -> Blueprint:
    builder = BlueprintBuilder()
    _conv_norm(builder, "conv1", "bn1", 64, side=7, stride=2)
    builder.add("max_pool", "maxpool", kernel=(3, 3), stride=(2, 2), padding=(1, 1))
    builder.add("activation", "relu")
    for stage, channels in enumerate((64, 128, 256, 512), start=1):
        _basic_block(builder, f"layer{stage}.0", channels, stride=1 if stage == 1 else 2)
        _basic_block(builder, f"layer{stage}.1", channels, stride=1)
    builder.add("global_pool", "avgpool")
    builder.add("flatten", "flatten")
    return builder.finish(image, classes, head="fc")


def _basic_block(builder: BlueprintBuilder, name: str, channels: int, stride: int) -> None:
    entry = builder.last
    _conv_norm(builder, f"{name}.conv1", f"{name}.bn1", channels, side=3, stride=stride)
    builder.add("activation", f"{name}.relu1")
    _conv_norm(builder, f"{name}.conv2", f"{name}.bn2", channels, side=3)
    builder.last = entry
    if stride > 1:
        _conv_norm(builder, f"{name}.downsample.0", f"{name}.downsample.1", channels, 1, stride)
    builder.add("add", f"{name}.add", inputs=(f"{name}.bn2", builder.last))
    builder.add("activation", f"{name}.relu2")


def mobilenet_v2(image: ImageFormat, classes: int) -> Blueprint:
    builder = BlueprintBuilder()

    def unit(name: str, channels: int, side: int, stride: int = 1, groups: int = 1) -> None:
        _conv_norm(builder, f"{name}.0", f"{name}.1", channels, side, stride, groups)
        builder.add("activation", f"{name}.2", function="relu6")

    unit("features.0", width := 32, side=3, stride=2)
    for number, (_, _, channels, stride) in enumerate(_mobilenet_blocks(), start=1):
        name, entry, expands = f"features.{number}.conv", builder.last, number > 1
        hidden = width * _MOBILENET_EXPANSION if expands else width
        if expands:
            unit(f"{name}.0", hidden, side=1)
        unit(f"{name}.{expands:d}", hidden, side=3, stride=stride, groups=hidden)
        _conv_norm(builder, f"{name}.{expands + 1}", f"{name}.{expands + 2}", channels, side=1)
        if channels == width:
            builder.add("add", f"features.{number}.add", inputs=(builder.last, entry))
        width = channels
    unit("features.18", 1280, side=1)
    builder.add("global_pool", "avgpool")
    builder.add("flatten", "flatten")
    builder.add("dropout", "classifier.0", rate=0.2)
    return builder.finish(image, classes, head="classifier.1")


def timm_names() -> dict[str, str]:
    """The layers that timm names differently, and their names here."""
    names = {"conv_stem": "features.0.0", "bn1": "features.0.1"}
    names |= {"conv_head": "features.18.0", "bn2": "features.18.1"}
    first = {"conv_dw": "0.0", "bn1": "0.1", "conv_pw": "1", "bn2": "2"}
    later = {
        "conv_pw": "0.0",
        "bn1": "0.1",
        "conv_dw": "1.0",
        "bn2": "1.1",
        "conv_pwl": "2",
        "bn3": "3",
    }
    for number, (stage, block, _, _) in enumerate(_mobilenet_blocks(), start=1):
        for theirs, ours in (later if stage else first).items():
            names[f"blocks.{stage}.{block}.{theirs}"] = f"features.{number}.conv.{ours}"
    return names


def _mobilenet_blocks() -> Iterator[tuple[int, int, int, int]]:
    for stage, (channels, blocks, stride) in enumerate(_MOBILENET_STAGES):
        for block in range(blocks):
            yield stage, block, channels, 1 if block else stride


# Kernel side, hidden and output channels, those of the gate, activation and stride of each block,
# by stage (Howard et al., 2019).
_MOBILENET_V3 = {
    "small": (
        [(3, 16, 16, 8, "relu", 2)],
        [(3, 72, 24, 0, "relu", 2), (3, 88, 24, 0, "relu", 1)],
        [(5, 96, 40, 24, "hardswish", 2), *[(5, 240, 40, 64, "hardswish", 1)] * 2],
        [(5, 120, 48, 32, "hardswish", 1), (5, 144, 48, 40, "hardswish", 1)],
        [(5, 288, 96, 72, "hardswish", 2), *[(5, 576, 96, 144, "hardswish", 1)] * 2],
    ),
    "large": (
        [(3, 16, 16, 0, "relu", 1)],
        [(3, 64, 24, 0, "relu", 2), (3, 72, 24, 0, "relu", 1)],
        [(5, 72, 40, 24, "relu", 2), *[(5, 120, 40, 32, "relu", 1)] * 2],
        [
            (3, 240, 80, 0, "hardswish", 2),
            *[(3, n, 80, 0, "hardswish", 1) for n in (200, 184, 184)],
        ],
        [(3, 480, 112, 120, "hardswish", 1), (3, 672, 112, 168, "hardswish", 1)],
        [(5, 672, 160, 168, "hardswish", 2), *[(5, 960, 160, 240, "hardswish", 1)] * 2],
    ),
}


def mobilenet_v3(image: ImageFormat, classes: int, *, size: str, hidden_features: int) -> Blueprint:
    """Its layers have timm's names."""
    builder, stages = BlueprintBuilder(), _MOBILENET_V3[size]

    def unit(conv: str, norm: str, function: str, *shape: int) -> None:
        _conv_norm(builder, conv, norm, *shape)
        builder.add("activation", f"{norm}.act", function=function)

    unit("conv_stem", "bn1", "hardswish", width := 16, 3, 2)
    for stage, blocks in enumerate(stages):
        for block, (side, hidden, channels, gate, function, stride) in enumerate(blocks):
            name, entry, expands = f"blocks.{stage}.{block}", builder.last, stage > 0
            if expands:
                unit(f"{name}.conv_pw", f"{name}.bn1", function, hidden, 1)
            unit(
                f"{name}.conv_dw", f"{name}.bn{1 + expands}", function, hidden, side, stride, hidden
            )
            if gate:
                _squeeze_and_excite(builder, f"{name}.se", gate, hidden)
            projection = "conv_pwl" if expands else "conv_pw"
            _conv_norm(builder, f"{name}.{projection}", f"{name}.bn{2 + expands}", channels, side=1)
            if channels == width and stride == 1:
                builder.add("add", f"{name}.add", inputs=(builder.last, entry))
            width = channels
    last = f"blocks.{len(stages)}.0"
    unit(f"{last}.conv", f"{last}.bn1", "hardswish", _MOBILENET_EXPANSION * width, 1)
    builder.add("global_pool", "global_pool")
    builder.add("conv", "conv_head", channels=hidden_features, kernel=(1, 1))
    builder.add("activation", "act2", function="hardswish")
    builder.add("flatten", "flatten")
    return builder.finish(image, classes, head="classifier")


def _squeeze_and_excite(builder: BlueprintBuilder, name: str, narrow: int, channels: int) -> None:
    entry = builder.last
    builder.add("global_pool", f"{name}.pool")
    builder.add("conv", f"{name}.conv_reduce", channels=narrow, kernel=(1, 1))
    builder.add("activation", f"{name}.act")
    builder.add("conv", f"{name}.conv_expand", channels=channels, kernel=(1, 1))
    builder.add("activation", f"{name}.gate", function="hardsigmoid")
    builder.add("multiply", f"{name}.scale", inputs=(entry, builder.last))
