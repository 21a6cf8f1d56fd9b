"""Small real models. Each comes with the shape of one row of its batch."""

# Each forked job would otherwise spend seconds importing these, for its optimizer and its profiler.
import torch._dynamo
import torch._inductor.config  # noqa: F401
from torch import nn

import profiler_daemon.client.profile  # noqa: F401


class _Lstm(nn.LSTM):
    def forward(self, batch):
        return super().forward(batch)[0]


def mlp():
    layers = [layer for _ in range(4) for layer in (nn.Linear(512, 512), nn.ReLU())]
    return nn.Sequential(*layers, nn.Linear(512, 10)), (512,)


def transformer():
    layers = [nn.TransformerEncoderLayer(128, 4, 512, batch_first=True) for _ in range(2)]
    return nn.Sequential(*layers), (32, 128)


def cnn():
    layers = [nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU(), nn.Conv2d(64, 64, 3)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)), (3, 20, 20)


def lstm():
    return _Lstm(64, 192, num_layers=2, batch_first=True), (24, 64)
