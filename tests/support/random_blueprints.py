"""Random graphs over every operation."""

from typing import get_args

from hypothesis import strategies as st

from fedfit_core.model.blueprint import layout_of
from fedfit_core.model.operations import ActivationName
from fedfit_core.support.errors import InputError
from tests.support.models import blueprint, node


def _pair(least, most):
    return st.tuples(st.integers(least, most), st.integers(least, most))


class _Graph:
    def __init__(self, draw):
        self.draw, self.nodes, self.last = draw, [], "image"
        self.format = {"side": draw(st.integers(5, 14)), "channels": draw(st.sampled_from((1, 3)))}
        self.frozen_layers = draw(st.sampled_from((0, 0, 1, 2)))

    def finished(self):
        flat = node("flatten", "last", self.last)
        return blueprint(
            *self.nodes, flat, node("linear", "head", "last", channels=3), **self.format
        )

    @property
    def shape(self):
        return layout_of(self.finished()).shapes[self.last]

    def add(self, op, *inputs, **fields):
        if op in ("conv", "linear", "prelu") or op.endswith("_norm"):
            fields["frozen"] = self.frozen_layers > 0
            self.frozen_layers -= op in ("conv", "linear")
        self.nodes.append(node(op, f"n{len(self.nodes)}", *inputs or (self.last,), **fields))
        self.last = self.nodes[-1]["name"]
        return self.last

    def width(self):
        return self.draw(st.integers(2, 9))

    def conv(self):
        draw, channels = self.draw, self.shape[0]
        groups = draw(st.sampled_from([1, *(n for n in (2, 3, channels) if channels % n == 0)]))
        self.add(
            "conv",
            channels=self.width() if groups == 1 else groups * draw(st.integers(1, 2)),
            groups=groups,
            bias=draw(st.booleans()),
            **draw(st.fixed_dictionaries({"kernel": _pair(1, 4), "stride": _pair(1, 2)})),
            **draw(st.fixed_dictionaries({"padding": _pair(0, 2), "dilation": _pair(1, 2)})),
        )

    def usual_conv(self, channels=None, padding=None):
        padding = padding or self.draw(_pair(0, 2))
        options = {"kernel": (3, 3), "padding": padding, "standardised": self.draw(st.booleans())}
        return self.add("conv", channels=channels or self.width(), **options)

    def activation(self):
        self.add(
            "activation", function=self.draw(st.sampled_from(get_args(ActivationName))), slope=0.1
        )

    def norm(self):
        self.add("batch_norm", fixed_statistics=self.draw(st.booleans()))

    def image_norm(self):
        size = self.draw(st.sampled_from([None, *(n for n in (1, 2, 3) if self.shape[0] % n == 0)]))
        # Among two or three values, a small epsilon leaves float32 too few digits to compare.
        if self.draw(st.booleans()):
            self.add("layer_norm", epsilon=0.01)
        else:
            self.add("group_norm", group_size=size, epsilon=0.01)

    def prelu(self):
        self.add("prelu")

    def pad(self):
        self.add("pad", before=self.draw(_pair(0, 2)), after=self.draw(_pair(0, 2)))

    def select(self):
        channels = st.integers(0, self.shape[0] - 1)
        self.add("select", indices=self.draw(st.lists(channels, min_size=2, max_size=6)))

    def pool(self):
        kernel, stride = self.draw(_pair(2, 3)), self.draw(_pair(1, 2))
        window = {"kernel": kernel, "stride": stride, "padding": self.draw(_pair(0, 1))}
        if self.draw(st.booleans()):
            self.add("max_pool", **window, ceil_mode=self.draw(st.booleans()))
        else:
            self.add("average_pool", **window)

    def resize(self):
        self.add("resize", size=self.draw(_pair(3, 9)))

    def branch(self):
        source = self.last
        other = self.usual_conv(self.shape[0], (1, 1))
        self.add(self.draw(st.sampled_from(("add", "multiply", "concat"))), source, other)

    def gate(self):
        source, channels = self.last, self.shape[0]
        self.add("global_pool"), self.add("flatten"), self.add("linear", channels=channels)
        self.add("dropout", rate=0), self.activation()
        self.add("multiply", self.add("unflatten"), source)


@st.composite
def blueprints(draw):
    graph = _Graph(draw)
    graph.usual_conv()
    blocks = ("conv", "usual_conv", "activation", "norm", "pool", "resize", "branch", "gate")
    blocks += ("image_norm", "prelu", "pad", "select")
    for block in draw(st.lists(st.sampled_from(blocks), min_size=2, max_size=6)):
        before = list(graph.nodes), graph.last
        try:
            getattr(graph, block)()
            layout_of(graph.finished())
        except InputError:
            graph.nodes, graph.last = before
    return graph.finished()
