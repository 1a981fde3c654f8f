"""The layers of image and signal networks, trained beside PyTorch's modules."""

import numpy as np
import pytest

from singa_py.job.building.training import prepare
from singa_py.job.spec.load import job_from_dict
from singa_py.report.layers import tabulate_layers
from tests.nn import test_against_pytorch as peer
from tests.nn.test_against_pytorch import IMAGES, LABELS, SERIES, Case, layer, linear, nn

CASES = {
    "images": Case(
        [
            layer("conv2d", filters=8, kernel=3, groups=2, padding=1, padding_mode="reflect"),
            layer("batch_norm"),
            layer("relu6"),
            layer("conv2d", filters=8, kernel=3, groups=8, dilation=[2, 1], padding="same"),
            layer("conv_transpose2d", filters=6, kernel=2, stride=2, groups=2, output_padding=1),
            layer("pad", padding=[1, 0, 2, 1], mode="replicate"),
            layer("upsample", scale_factor=0.7, mode="bilinear"),
            layer("adaptive_max_pool2d", size=[4, 3]),
            layer("adaptive_avg_pool2d"),
            layer("flatten"),
            linear(3),
        ],
        lambda: nn.Sequential(
            nn.Conv2d(2, 8, 3, groups=2, padding=1, padding_mode="reflect"),
            nn.BatchNorm2d(8),
            nn.ReLU6(),
            nn.Conv2d(8, 8, 3, groups=8, dilation=(2, 1), padding="same"),
            nn.ConvTranspose2d(8, 6, 2, stride=2, groups=2, output_padding=1),
            nn.ReplicationPad2d((1, 0, 2, 1)),
            nn.Upsample(scale_factor=0.7, mode="bilinear"),
            nn.AdaptiveMaxPool2d((4, 3)),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(6, 3),
        ),
        IMAGES,
    ),
    "signals": Case(
        [
            layer("conv1d", filters=4, kernel=3, padding=2, padding_mode="circular"),
            layer("max_pool1d", kernel=2),
            layer("conv_transpose1d", filters=3, kernel=3, stride=2),
            layer("pad", padding=1, value=0.5),
            layer("avg_pool1d", kernel=3, stride=1, padding=1, count_padding=False),
            layer("upsample", size=13),
            layer("adaptive_max_pool1d", size=5),
            layer("adaptive_avg_pool1d", size=2),
            layer("flatten"),
            linear(3),
        ],
        lambda: nn.Sequential(
            nn.Conv1d(5, 4, 3, padding=2, padding_mode="circular"),
            nn.MaxPool1d(2),
            nn.ConvTranspose1d(4, 3, 3, stride=2),
            nn.ConstantPad1d(1, 0.5),
            nn.AvgPool1d(3, 1, 1, count_include_pad=False),
            nn.Upsample(13),
            nn.AdaptiveMaxPool1d(5),
            nn.AdaptiveAvgPool1d(2),
            nn.Flatten(),
            nn.Linear(6, 3),
        ),
        SERIES,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_training_ends_at_pytorchs_weights(name, tmp_path, monkeypatch):
    monkeypatch.setattr(peer, "CASES", CASES)
    peer.test_training_ends_at_pytorchs_weights(name, tmp_path)


CONV = layer("conv1d", filters=2, kernel=3)


@pytest.mark.parametrize(
    ("layers", "channels", "multiply_adds"),
    [
        ([CONV], 5, 2 * 4 * 5 * 3),
        ([layer("transpose"), CONV], 6, 2 * 3 * 6 * 3),
        ([CONV | {"type": "conv_transpose1d", "stride": 2}], 5, 5 * 6 * 2 * 3),
    ],
)
def test_the_channels_of_a_series_are_scaled_and_its_work_is_counted(
    layers, channels, multiply_adds, tmp_path
):
    np.savez(tmp_path / "series.npz", x=SERIES, y=LABELS)
    job = {
        "data": {"train": "series.npz"},
        "model": {"layers": [*layers, layer("flatten"), linear(3)], "loss": "cross_entropy"},
        "train": {"batch": 4, "steps": 1},
        "updater": {"type": "sgd", "lr": 0.1},
    }
    training = prepare(job_from_dict(job, tmp_path / "job.toml"))
    assert training.data["train"].scaling.shift.size == channels
    row = tabulate_layers(training.model, is_python=False).rows[len(layers) - 1]
    assert row[4] == str(multiply_adds)
