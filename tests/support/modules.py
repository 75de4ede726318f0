"""Small torch models with each family's topology, written as users write them."""

import torch
from torch import nn
from torch.nn import functional as F


def unit(inputs, outputs, side=3, activation=nn.ReLU, **options):
    conv = nn.Conv2d(inputs, outputs, side, padding=side // 2, bias=False, **options)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), activation(inplace=True))


class Residual(nn.Module):
    def __init__(self, classes=3):
        super().__init__()
        self.stem, self.relu = unit(3, 16), nn.ReLU(inplace=True)
        self.conv1, self.conv2 = (
            unit(16, 32, stride=2),
            nn.Conv2d(32, 32, 3, padding="same", groups=8),
        )
        self.shortcut, self.conv3 = nn.Conv2d(16, 24, 1, 2), nn.Conv2d(32, 24, 1)
        self.pool, self.fc = nn.AdaptiveAvgPool2d(1), nn.Linear(24, classes)

    def forward(self, x):
        x = self.stem(x)
        out = self.conv3(self.relu(self.conv2(self.conv1(x))))
        out += self.shortcut(x)
        return self.fc(torch.flatten(self.pool(self.relu(out)), 1))


class Functional(nn.Module):
    """Flatten into dense layers, with its own normalisation and softmax."""

    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.tensor([0.1, 0.2, 0.3]))
        self.conv1, self.conv2 = nn.Conv2d(3, 16, 3), nn.Conv2d(16, 16, 3)
        self.fc1, self.norm, self.fc2 = nn.Linear(64, 32), nn.BatchNorm1d(32), nn.Linear(32, 3)

    def forward(self, x):
        x = (x - self.centre.view(1, 3, 1, 1)) / 2
        x = F.leaky_relu(F.max_pool2d(self.conv1(x), 2), 0.1)
        x = F.avg_pool2d(self.conv2(x).relu(), 2)
        x = F.dropout(F.gelu(self.fc1(x.view(x.size(0), -1))), 0.2, self.training)
        return F.log_softmax(self.fc2(F.elu(self.norm(x))), dim=1)


def vgg():
    """Its adaptive pooling stretches 4 x 4 to 7 x 7."""
    features = (unit(3, 16), nn.MaxPool2d(2), unit(16, 16, activation=nn.Mish), nn.MaxPool2d(2))
    dense = (nn.Dropout(), nn.Linear(16 * 49, 32), nn.ReLU(), nn.Linear(32, 3))
    return nn.Sequential(*features, nn.AdaptiveAvgPool2d(7), nn.Flatten(), *dense)


class Mobile(nn.Module):
    """An inverted residual, with squeeze-and-excite by convolutions and by dense layers."""

    def __init__(self):
        super().__init__()
        self.stem, self.expand = unit(3, 16, 3, nn.Hardswish), unit(16, 48, 1, nn.ReLU6)
        self.depthwise, self.project = unit(48, 48, 5, nn.SiLU, groups=48), nn.Conv2d(48, 16, 1)
        self.excite = nn.Sequential(
            nn.Conv2d(48, 8, 1), nn.ReLU(), nn.Conv2d(8, 48, 1), nn.Hardsigmoid()
        )
        self.dense_excite = nn.Sequential(
            nn.Linear(16, 8), nn.Tanh(), nn.Linear(8, 16), nn.Sigmoid()
        )
        self.classifier = nn.Linear(16, 3)

    def forward(self, x):
        x = self.stem(x)
        y = self.depthwise(self.expand(x))
        y = self.project(self.excite(F.adaptive_avg_pool2d(y, 1)) * y)
        y = y * self.dense_excite(y.mean((2, 3)))[:, :, None, None].expand_as(y)
        y = y * F.relu6(y + 3) / 6
        return self.classifier((x + y).mean((-2, -1), keepdim=True).squeeze(-1).squeeze(-1))


class Fire(nn.Module):
    """It scores with a convolution, and has no dense layer."""

    def __init__(self):
        super().__init__()
        self.squeeze, self.pool = nn.Conv2d(3, 16, 3), nn.MaxPool2d(3, 2, ceil_mode=True)
        self.narrow, self.wide = nn.Conv2d(16, 16, 1), nn.Conv2d(16, 24, 3, padding=1)
        self.score = nn.Conv2d(40, 12, 1)

    def forward(self, x):
        x = self.pool(F.relu(self.squeeze(x)))
        x = torch.cat([self.narrow(x).relu(), self.wide(x).clamp(min=0)], 1)
        return F.adaptive_avg_pool2d(self.score(x).relu(), (1, 1)).flatten(1)


class Dense(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.classifier = nn.Conv2d(3, 16, 3), nn.Linear(40, 3)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.BatchNorm2d(width), nn.ReLU(), nn.Conv2d(width, 12, 3, padding=1))
            for width in (16, 28)
        )

    def forward(self, x):
        features = [self.stem(x)]
        for layer in self.layers:
            features.append(layer(torch.cat(features, 1)))
        pooled = F.adaptive_max_pool2d(torch.cat(features, dim=1), 1)
        return {"logits": self.classifier(pooled.reshape(len(x), -1))}


class Modern(nn.Module):
    """Uneven padding, group and layer norm, PReLU, dense layers on each pixel, splits, shuffles."""

    def __init__(self):
        super().__init__()
        self.stem, self.norm, self.prelu = nn.Conv2d(3, 32, 3, 2), nn.GroupNorm(8, 32), nn.PReLU()
        self.down, self.layer_norm = nn.Conv2d(32, 16, 2, padding="same"), nn.LayerNorm(16)
        self.expand, self.project = nn.Linear(16, 48), nn.Linear(48, 24)
        self.scale = nn.Parameter(torch.rand(24))
        self.inner = nn.Sequential(
            nn.Conv2d(12, 16, 1), nn.InstanceNorm2d(16), nn.Conv2d(16, 12, 1)
        )
        self.shuffle, self.last_norm, self.fc = (
            nn.ChannelShuffle(3),
            nn.LayerNorm(18),
            nn.Linear(18, 3),
        )

    def forward(self, x):
        x = self.prelu(self.norm(self.stem(F.pad(x, (0, 1, 2, 0)))))
        x = self.layer_norm(self.prelu(self.down(x)).permute(0, 2, 3, 1))
        x = (self.scale * self.project(F.gelu(self.expand(x)))).permute(0, 3, 1, 2)
        left, right = x.chunk(2, dim=1)
        x = torch.cat([left, self.inner(right)], 1)
        x = x.unflatten(1, (2, 12)).transpose(1, 2).reshape(x.shape)
        x, _ = self.shuffle(x)[:, 2:].split([18, 4], 1)
        return self.fc(self.last_norm(x.mean((2, 3))))


def with_statistics(module):
    """As if it had seen images."""
    module.train()(torch.randn(8, 3, 16, 16))
    return module.eval()
