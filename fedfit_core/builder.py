"""Write a blueprint layer by layer."""

from fedfit_core.blueprint import IMAGE, Blueprint, ImageFormat


class Chain:
    """Collects nodes. Each reads the one before it, unless it is given `inputs`."""

    def __init__(self) -> None:
        self._nodes: list[dict[str, object]] = []
        self.last = IMAGE

    def add(self, op: str, name: str, **fields: object) -> None:
        self._nodes.append({"op": op, "name": name, "inputs": (self.last,), **fields})
        self.last = name

    def finish(
        self, image: ImageFormat, classes: int, *, bias: bool = True, head: str = "head"
    ) -> Blueprint:
        self.add("linear", head, channels=classes, bias=bias)
        return Blueprint.model_validate({"image": image, "nodes": self._nodes})
