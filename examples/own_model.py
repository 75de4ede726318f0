"""Federate a torch module of your own. It prints the join token.

python own_model.py NAME CLASS CLASS...
"""

import sys

from torch import nn

from fedfit import Admin


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.inner = nn.Sequential(
            nn.Conv2d(width, width, 3, padding=1, bias=False),
            nn.BatchNorm2d(width),
            nn.ReLU(),
            nn.Conv2d(width, width, 3, padding=1),
        )

    def forward(self, features):
        return (features + self.inner(features)).relu()


name, *classes = sys.argv[1:]
module = nn.Sequential(
    nn.Conv2d(3, 48, 3, stride=2, padding=1),
    Block(48),
    nn.AdaptiveAvgPool2d(1),
    nn.Flatten(),
    nn.Linear(48, len(classes)),
)
created = Admin().create(name, classes=classes, model=module, image_size=32, rounds=20)
for size in created.ladder:
    print(f"{size.parameters:>7,} parameters, {size.macs:>11,} MACs", file=sys.stderr)
print(created.join_token)
