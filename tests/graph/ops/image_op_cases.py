"""Rows for the table of operations: convolutions, padding, upsampling and pooling.

Each is (name, shapes, ours, theirs), for a batch of `n`.
"""

from singa_py import graph as g


def conv_row(n, kind, image, filters, **options):
    is_transposed = "transpose" in kind
    channels = filters[1] * options.get("groups", 1) if is_transposed else filters[0]
    return (
        f"{kind} {image} {filters} {options}",
        [(n, *image), (1, *filters), (1, channels)],
        lambda x, w, b: getattr(g, kind)(x, w, b, **options),
        lambda t, x, w, b: getattr(t.nn.functional, kind)(x, w[0], b[0], **options),
    )


def image_row(n, kind, image, *arguments, **options):
    in_pytorch = "interpolate" if kind == "upsample" else kind
    return (
        f"{kind} {image} {arguments} {options}",
        [(n, *image)],
        lambda x: getattr(g, kind)(x, *arguments, **options),
        lambda t, x: getattr(t.nn.functional, in_pytorch)(x, *arguments, **options),
    )


def image_rows(n):
    return [
        conv_row(n, "conv2d", (19, 5, 7), (19, 1, 3, 3), padding=1, groups=19),
        conv_row(n, "conv2d", (16, 5, 6), (24, 2, 2, 3), stride=2, padding=1, groups=8),
        conv_row(n, "conv2d", (6, 7, 6), (4, 3, 3, 2), stride=(2, 1), dilation=(2, 3), groups=2),
        conv_row(n, "conv2d", (2, 4, 5), (3, 2, 3, 4), padding="same", dilation=(1, 2)),
        conv_row(n, "conv1d", (3, 11), (5, 3, 3), stride=2, padding=3, dilation=2),
        conv_row(n, "conv1d", (2, 70), (2, 1, 5), padding="same", groups=2),
        conv_row(n, "conv_transpose2d", (4, 3, 4), (4, 3, 3, 1), stride=2, output_padding=(1, 0)),
        conv_row(n, "conv_transpose2d", (5, 3, 2), (5, 1, 4, 4), stride=2, padding=1, groups=5),
        conv_row(n, "conv_transpose1d", (4, 5), (4, 3, 3), stride=3, dilation=2, groups=2),
        image_row(n, "pad", (3, 4, 5), (1, 2, 0, 3, 1, 0), value=1.5),
        image_row(n, "pad", (3, 4, 5), (-1, 2, 1, -2)),
        image_row(n, "pad", (3, 4, 5), (4, 2, 1, 3), "reflect"),
        image_row(n, "pad", (3, 4, 5), (1, 7, 3, 0), "replicate"),
        image_row(n, "pad", (3, 5), (5, 2), "circular"),
        image_row(n, "upsample", (35, 3, 4), scale_factor=2),
        image_row(n, "upsample", (3, 5, 7), (8, 3), mode="bilinear"),
        image_row(n, "upsample", (3, 4, 5), scale_factor=1.7, mode="bilinear", align_corners=True),
        image_row(n, "upsample", (3, 30), scale_factor=2.55, mode="linear"),
        image_row(n, "adaptive_avg_pool2d", (3, 7, 5), (3, 6)),
        image_row(n, "adaptive_avg_pool1d", (3, 8), 2),
        image_row(n, "adaptive_max_pool2d", (3, 7, 5), (4, 3)),
        image_row(n, "adaptive_max_pool1d", (17, 8), 1),
        image_row(n, "max_pool1d", (3, 9), 3, 2, 1),
        image_row(n, "avg_pool1d", (3, 9), 4, 3, 2),
    ]
