"""The table of whole models: each with its columns, and its job's loss or None for its own."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from torch import nn

from tests.pytorch import sequence_models as sequences
from tests.pytorch import vision_models as vision


def floats(*shape):
    return lambda generator, rows: generator.standard_normal((rows, *shape), np.float32)


def ids(count, *shape):
    return lambda generator, rows: generator.integers(count, size=(rows, *shape))


def padded(length):
    def make(generator, rows):
        is_real = np.arange(length) < generator.integers(2, length + 1, (rows, 1))
        return generator.integers(1, sequences.WORDS, (rows, length)) * is_real

    return make


def edges(generator, rows):
    return (generator.random((rows, 5, 5)) < 0.4).astype(np.float32)


class Architecture(NamedTuple):
    build: Callable
    columns: dict
    loss: str | None = "cross_entropy"

    def data(self, rows):
        generator = np.random.default_rng(0)
        return {name: make(generator, rows) for name, make in self.columns.items()}


def mlp():
    return nn.Sequential(nn.Linear(7, 16), nn.ReLU(), nn.Linear(16, 5))


CLASS = {"y": ids(5)}
PICTURES, TEXT = {"x": floats(3, 8, 8)} | CLASS, {"x": padded(6)} | CLASS
SIGNALS, TABLE = {"x": floats(3, 9)} | CLASS, {"x": floats(7)} | CLASS
PAIRS = {"src": padded(6), "tgt": padded(4), "y": ids(sequences.WORDS, 4)}

ARCHITECTURES = {
    "MLP": Architecture(mlp, TABLE),
    "ResNet": Architecture(vision.resnet, PICTURES),
    "VGG": Architecture(vision.vgg, PICTURES),
    "MobileNetV3": Architecture(vision.MobileNetV3, PICTURES),
    "ConvNeXt": Architecture(vision.ConvNeXt, PICTURES),
    "DenseNet": Architecture(vision.DenseNet, PICTURES),
    "U-Net": Architecture(vision.UNet, PICTURES | {"y": ids(3, 8, 8)}),
    "ViT": Architecture(vision.ViT, PICTURES),
    "Swin": Architecture(vision.SwinBlock, PICTURES),
    "MLP-Mixer": Architecture(vision.Mixer, PICTURES),
    "ShuffleNet": Architecture(vision.ShuffleNet, PICTURES),
    "super-resolution": Architecture(
        vision.super_resolution, PICTURES | {"y": floats(3, 8, 8)}, "mse"
    ),
    "discriminator": Architecture(vision.discriminator, PICTURES),
    "frozen backbone": Architecture(vision.FrozenBackbone, PICTURES),
    "GPT": Architecture(sequences.GPT, TEXT | {"y": padded(6)}, None),
    "rotary decoder": Architecture(sequences.RotaryDecoder, {"x": padded(6)}, None),
    "encoder-decoder": Architecture(sequences.Translator, PAIRS),
    "encoder": Architecture(sequences.Encoder, TEXT),
    "BiLSTM with attention": Architecture(sequences.AttentiveLstm, TEXT),
    "packed tagger": Architecture(sequences.PackedTagger, TEXT | {"y": ids(5, 6)}, None),
    "decoder of cells": Architecture(sequences.CellDecoder, PAIRS),
    "text CNN": Architecture(sequences.TextCnn, TEXT),
    "TCN": Architecture(sequences.TemporalConvNet, SIGNALS),
    "WaveNet": Architecture(sequences.WaveNet, SIGNALS),
    "VAE": Architecture(sequences.Vae, {"x": floats(7)}, None),
    "VQ-VAE": Architecture(sequences.VectorQuantiser, {"x": floats(7)}, None),
    "DeepFM": Architecture(sequences.DeepFM, TEXT, None),
    "graph network": Architecture(
        sequences.GraphNetwork, {"nodes": floats(5, 3), "adjacency": edges} | CLASS
    ),
    "mixture of experts": Architecture(sequences.Experts, TABLE, None),
    "two towers": Architecture(sequences.TwoTowers, PAIRS | CLASS, None),
}
