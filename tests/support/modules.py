"""Small PyTorch modules of common families, each with an example input."""

import torch
from torch import nn
from torch.nn import functional


def conv_bn(read, written, kernel=3, stride=1, groups=1, activation=nn.ReLU):
    layers = [nn.Conv2d(read, written, kernel, stride, kernel // 2, groups=groups, bias=False), nn.BatchNorm2d(written)]
    return nn.Sequential(*layers, *([activation()] if activation else []))


def head(width):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10))


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Gated(nn.Sequential):
    def forward(self, x):
        return x * super().forward(x)


class Dense(nn.Sequential):
    def forward(self, x):
        return torch.cat([x, super().forward(x)], 1)


class Permute(nn.Module):
    def __init__(self, *axes):
        super().__init__()
        self.axes = axes

    def forward(self, x):
        return x.permute(self.axes)


class Attention(nn.Module):
    def __init__(self, width, fused):
        super().__init__()
        self.parts, self.fused = nn.ModuleList(nn.Linear(width, width) for _ in range(4)), fused

    def forward(self, x):
        batch, tokens, width = x.shape
        q, k, v = (part(x).view(batch, tokens, 4, -1).transpose(1, 2) for part in self.parts[:3])
        y = (
            functional.scaled_dot_product_attention(q, k, v)
            if self.fused
            else (q @ k.transpose(2, 3) * 0.25).softmax(-1) @ v
        )
        return self.parts[3](y.transpose(1, 2).reshape(batch, tokens, width))


def mlp(width):
    return nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)


def blocks(fused):
    pairs = [(Residual(nn.LayerNorm(64), Attention(64, fused)), Residual(*mlp(64))) for _ in range(3)]
    return [block for pair in pairs for block in pair]


def repeated(block):
    return [block() for _ in range(3)]


def image():
    return torch.randn(8, 3, 64, 64)


def resnet():
    stages = repeated(lambda: nn.Sequential(Residual(conv_bn(32, 32), conv_bn(32, 32, activation=None)), nn.ReLU()))
    return nn.Sequential(conv_bn(3, 32, 7), nn.MaxPool2d(3, 2, 1), *stages, head(32)), image()


def vgg():
    stages = repeated(lambda: nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)))
    return nn.Sequential(nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(), *stages, nn.Flatten(), nn.Linear(2048, 10)), image()


def mobilenet():
    def block():
        wide = conv_bn(16, 64, 1, activation=nn.ReLU6), conv_bn(64, 64, groups=64, activation=nn.Hardswish)
        return Residual(*wide, conv_bn(64, 16, 1, activation=None))

    return nn.Sequential(conv_bn(3, 16, stride=2), *repeated(block), head(16)), image()


def efficientnet():
    def block():
        gate = Gated(nn.AdaptiveAvgPool2d(1), nn.Conv2d(32, 8, 1), nn.SiLU(), nn.Conv2d(8, 32, 1), nn.Sigmoid())
        return Residual(conv_bn(32, 32, 5, groups=32, activation=nn.SiLU), gate, conv_bn(32, 32, 1, activation=None))

    return nn.Sequential(conv_bn(3, 32, stride=2, activation=nn.SiLU), *repeated(block), head(32)), image()


def densenet():
    layers = [Dense(nn.BatchNorm2d(n), nn.ReLU(), nn.Conv2d(n, 16, 3, padding=1, bias=False)) for n in (16, 32, 48, 64)]
    return nn.Sequential(conv_bn(3, 16), nn.AvgPool2d(2), *layers, head(80)), image()


def convnext():
    def block():
        return Residual(nn.Conv2d(32, 32, 7, padding=3, groups=32), Permute(0, 2, 3, 1), *mlp(32), Permute(0, 3, 1, 2))

    return nn.Sequential(nn.Conv2d(3, 32, 2, 2), *repeated(block), head(32)), image()


def unet():
    def block(read, written):
        return nn.Conv2d(read, written, 3, padding=1), nn.GroupNorm(4, written), nn.SiLU()

    inner = Dense(nn.MaxPool2d(2), *block(16, 32), *block(32, 32), nn.ConvTranspose2d(32, 16, 2, 2))
    return nn.Sequential(
        *block(3, 16), inner, *block(32, 16), nn.Upsample(scale_factor=2), nn.Conv2d(16, 2, 1)
    ), image()


def perceptron():
    layers = [layer for _ in range(4) for layer in (nn.Linear(512, 512), nn.Tanh())]
    return nn.Sequential(*layers, nn.Linear(512, 10)), torch.randn(256, 512)


def vit():
    patches = nn.Conv2d(3, 64, 4, 4), nn.Flatten(2), Permute(0, 2, 1), nn.LayerNorm(64)
    return nn.Sequential(*patches, *blocks(fused=True), nn.Linear(64, 10)), image()


def bert():
    layers = nn.Embedding(1000, 64), *blocks(fused=False), nn.LayerNorm(64), nn.Linear(64, 1000)
    return nn.Sequential(*layers), torch.zeros(8, 128, dtype=torch.long)


MODULES = [resnet, vgg, mobilenet, efficientnet, densenet, convnext, unet, perceptron, vit, bert]
