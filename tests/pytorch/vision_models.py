"""Small image models, each written in a style that people use."""

from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import nn


class BasicBlock(nn.Module):
    def __init__(self, inplanes, planes, stride=1):
        super().__init__()
        self.conv1 = nn.Conv2d(inplanes, planes, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(planes)
        self.relu = nn.ReLU(inplace=True)
        self.conv2 = nn.Conv2d(planes, planes, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(planes)
        nn.init.zeros_(self.bn2.weight)
        self.downsample = None
        if stride != 1:
            self.downsample = nn.Sequential(
                nn.Conv2d(inplanes, planes, 1, stride), nn.BatchNorm2d(planes)
            )

    def forward(self, x):
        out = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        out += x if self.downsample is None else self.downsample(x)
        return self.relu(out)


def resnet():
    stem = nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5)
    return nn.Sequential(*stem, BasicBlock(4, 4), BasicBlock(4, 8, 2), *head)


def vgg():
    """Wide enough for Winograd's algorithm, on tiles of both sizes."""
    mirrored = nn.Conv2d(16, 18, 3, padding="same", padding_mode="reflect")
    return nn.Sequential(
        *(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU()),
        *(nn.utils.parametrizations.weight_norm(mirrored), nn.BatchNorm2d(18), nn.ReLU()),
        *(nn.Conv2d(18, 20, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(180, 5)),
    )


class MobileNetV3(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = self.unit(3, 4, 3, nn.Hardswish, stride=2)
        self.expand = nn.Sequential(
            self.unit(4, 8, 1, nn.ReLU), self.unit(8, 8, 5, nn.Hardswish, groups=8)
        )
        self.fc1, self.fc2 = nn.Conv2d(8, 2, 1), nn.Conv2d(2, 8, 1)
        self.project = self.unit(8, 4, 1, nn.Identity)
        self.classifier = nn.Sequential(
            nn.Linear(4, 8), nn.Hardswish(inplace=True), nn.Linear(8, 5)
        )

    @staticmethod
    def unit(cin, cout, k, activation, **options):
        conv = nn.Conv2d(cin, cout, k, padding=k // 2, bias=False, **options)
        return nn.Sequential(
            conv, nn.BatchNorm2d(cout, eps=1e-3, momentum=0.01), activation(inplace=True)
        )

    def forward(self, x):
        x = self.stem(x)
        wide = self.expand(x)
        scale = F.hardsigmoid(self.fc2(F.relu(self.fc1(F.adaptive_avg_pool2d(wide, 1)))))
        return self.classifier((x + self.project(scale * wide)).mean([2, 3]))


class ConvNeXt(nn.Module):
    def __init__(self, dim=8):
        super().__init__()
        self.patchify = nn.Conv2d(3, dim, 2, 2)
        self.weight, self.bias = nn.Parameter(torch.ones(dim)), nn.Parameter(torch.zeros(dim))
        self.dwconv = nn.Conv2d(dim, dim, 7, padding=3, groups=dim)
        self.norm = nn.LayerNorm(dim, eps=1e-6)
        self.pwconv1, self.pwconv2 = nn.Linear(dim, 4 * dim), nn.Linear(4 * dim, dim)
        self.gamma = nn.Parameter(1e-6 * torch.ones(dim))
        self.head = nn.Linear(dim, 5)

    def forward(self, x):
        x = self.patchify(x)
        u = x.mean(1, keepdim=True)
        x = (x - u) / torch.sqrt((x - u).pow(2).mean(1, keepdim=True) + 1e-6)
        x = self.weight[:, None, None] * x + self.bias[:, None, None]
        y = self.pwconv2(F.gelu(self.pwconv1(self.norm(self.dwconv(x).permute(0, 2, 3, 1)))))
        return self.head((x + (self.gamma * y).permute(0, 3, 1, 2)).mean([-2, -1]))


class DenseNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.layers = nn.Conv2d(3, 4, 3), nn.ModuleDict()
        for i in range(2):
            parts = OrderedDict(
                norm=nn.BatchNorm2d(4 + 2 * i),
                relu=nn.ReLU(True),
                conv=nn.Conv2d(4 + 2 * i, 2, 3, padding=1),
            )
            self.layers[f"denselayer{i}"] = nn.Sequential(parts)
        self.classifier = nn.Linear(8 * 9, 5)

    def forward(self, x):
        features = [self.first(x)]
        for layer in self.layers.values():
            features.append(layer(torch.cat(features, 1)))
        return self.classifier(torch.flatten(F.avg_pool2d(torch.cat(features, 1), 2), 1))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down1, self.down2, self.up = self.block(3, 4), self.block(4, 8), self.block(8, 4)
        self.grow, self.out = nn.ConvTranspose2d(8, 4, 2, stride=2), nn.Conv2d(4, 3, 1)

    @staticmethod
    def block(cin, cout):
        return nn.Sequential(nn.Conv2d(cin, cout, 3, padding=1), nn.GroupNorm(2, cout), nn.SiLU())

    def forward(self, x):
        skip = self.down1(x[..., :7, :7])
        deep = self.grow(self.down2(F.max_pool2d(skip, 2)))
        deep = F.pad(deep, [0, skip.size(3) - deep.size(3), 0, skip.size(2) - deep.size(2)])
        y = self.out(self.up(torch.cat([skip, deep], dim=1)))
        return F.interpolate(y, size=x.shape[2:], mode="bilinear", align_corners=False)


class ViT(nn.Module):
    def __init__(self, dim=8):
        super().__init__()
        self.proj = nn.Conv2d(3, dim, 4, 4)
        self.cls_token = nn.Parameter(torch.zeros(1, 1, dim))
        self.pos_embed = nn.Parameter(torch.randn(1, 5, dim) * 0.02)
        self.norm1, self.qkv, self.out = (
            nn.LayerNorm(dim),
            nn.Linear(dim, 3 * dim),
            nn.Linear(dim, dim),
        )
        self.mlp = nn.Sequential(
            nn.LayerNorm(dim), nn.Linear(dim, 16), nn.GELU(), nn.Linear(16, dim)
        )
        self.head = nn.Linear(dim, 5)

    def forward(self, x):
        x = self.proj(x).flatten(2).transpose(1, 2)
        x = torch.cat((self.cls_token.expand(x.shape[0], -1, -1), x), dim=1) + self.pos_embed
        B, N, C = x.shape
        q, k, v = (
            self.qkv(self.norm1(x)).reshape(B, N, 3, 2, C // 2).permute(2, 0, 3, 1, 4).unbind(0)
        )
        attn = ((q @ k.transpose(-2, -1)) * 0.5).softmax(dim=-1)
        x = x + self.out((attn @ v).transpose(1, 2).reshape(B, N, C))
        return self.head((x + self.mlp(x))[:, 0])


def window_partition(x, size):
    B, H, W, C = x.shape
    x = x.view(B, H // size, size, W // size, size, C)
    return x.permute(0, 1, 3, 2, 4, 5).contiguous().view(-1, size * size, C)


class SwinBlock(nn.Module):
    def __init__(self, dim=8):
        super().__init__()
        self.embed, self.qkv, self.head = (
            nn.Conv2d(3, dim, 2, 2),
            nn.Linear(dim, 3 * dim),
            nn.Linear(dim, 5),
        )
        self.bias_table = nn.Parameter(torch.randn(9, 2) * 0.02)
        places = torch.cartesian_prod(torch.arange(2), torch.arange(2))
        self.register_buffer(
            "index", ((places[:, None] - places + 1) * torch.tensor([3, 1])).sum(-1)
        )

    def forward(self, x):
        x = self.embed(x).permute(0, 2, 3, 1)
        regions = x.new_zeros(1, 4, 4, 1)
        for i, rows in enumerate((slice(-2), slice(-2, -1), slice(-1, None))):
            regions[:, rows] += 3 * i
            regions[:, :, rows] += i
        regions = window_partition(regions, 2)
        mask = (regions != regions.mT) * -100.0
        windows = window_partition(torch.roll(x, (-1, -1), (1, 2)), 2)
        B_, N, C = windows.shape
        qkv = self.qkv(windows).reshape(B_, N, 3, 2, C // 2).permute(2, 0, 3, 1, 4)
        attn = qkv[0] * 0.5 @ qkv[1].transpose(-2, -1)
        attn = attn + self.bias_table[self.index.view(-1)].view(N, N, -1).permute(
            2, 0, 1
        ).unsqueeze(0)
        attn = attn.view(B_ // 4, 4, 2, N, N) + mask.unsqueeze(1).unsqueeze(0)
        y = (attn.view(-1, 2, N, N).softmax(-1) @ qkv[2]).transpose(1, 2).reshape(B_, N, C)
        B = int(y.shape[0] / (4 * 4 / 2 / 2))
        y = y.view(B, 2, 2, 2, 2, -1).permute(0, 1, 3, 2, 4, 5).contiguous().view(B, 4, 4, -1)
        return self.head((x + torch.roll(y, (1, 1), (1, 2))).flatten(1, 2).mean(1))


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.tokens, self.channels = nn.Linear(48, 6), nn.Linear(4, 4), nn.Linear(6, 12)
        self.norm, self.head = nn.RMSNorm(6), nn.Linear(6, 5)

    def forward(self, x):
        x = self.embed(F.unfold(x, 4, stride=4).transpose(1, 2))
        x = x + self.tokens(self.norm(x).transpose(1, 2)).transpose(1, 2).tanh()
        return self.head((x + F.glu(self.channels(x))).amax(1))


class ShuffleNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.branch = (
            nn.Conv2d(3, 8, 3, 2),
            nn.Sequential(nn.Conv2d(4, 4, 1, groups=2), nn.PReLU(4)),
        )
        self.fc = nn.Linear(8 * 4, 5)

    def forward(self, x):
        a, b = self.stem(x).chunk(2, dim=1)
        x = torch.cat((a, self.branch(b)), dim=1)
        n, c, h, w = x.size()
        x = torch.transpose(x.view(n, 2, c // 2, h, w), 1, 2).contiguous().view(n, -1, h, w)
        return F.log_softmax(self.fc(F.max_pool2d(x, 2, ceil_mode=True).view(-1, 32)), dim=1)


def super_resolution():
    conv = nn.utils.parametrizations.weight_norm(nn.Conv2d(3, 6, 3, 2, 1, padding_mode="reflect"))
    return nn.Sequential(
        conv,
        nn.InstanceNorm2d(6, affine=True),
        nn.LeakyReLU(0.2),
        nn.Conv2d(6, 12, 1),
        nn.PixelShuffle(2),
    )


def discriminator():
    normed = nn.utils.parametrizations.spectral_norm
    return nn.Sequential(
        normed(nn.Conv2d(3, 4, 4, 2, 1)), nn.ELU(), nn.Flatten(), normed(nn.Linear(64, 5))
    )


class FrozenBackbone(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU6()).eval()
        self.backbone.requires_grad_(False)
        self.register_buffer(
            "mean", torch.tensor([0.4, 0.5, 0.6]).view(1, 3, 1, 1), persistent=False
        )
        self.p, self.fc, self.unused = (
            nn.Parameter(torch.tensor(3.0)),
            nn.Linear(4, 5),
            nn.Linear(4, 2),
        )

    def forward(self, x):
        with torch.no_grad():
            features = self.backbone(x - self.mean)
        return self.fc(features.clamp(min=1e-3).pow(self.p).mean((-1, -2)).pow(1 / self.p))
