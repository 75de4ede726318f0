"""How a device trains. This loads without torch too, so torch is imported late."""

from edge_sdk.methods import DeviceHalf


class FedProxDevice(DeviceHalf):
    def objective(self, network, work):
        from torch.nn.functional import cross_entropy

        starts = [(weight, weight.detach().clone()) for weight in network.parameters()]

        def losses(network, images, labels):
            yield cross_entropy(network(images), labels)
            yield (
                self.settings.pull / 2 * sum((now - start).square().sum() for now, start in starts)
            )

        return losses
