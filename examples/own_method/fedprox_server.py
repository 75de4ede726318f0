"""How updates combine. The default is each weight's mean change over the devices that held it."""

from fedfit_coordinator.methods import ServerHalf
from fedfit_coordinator.store.records import SharedState


class FedProxServer(ServerHalf):
    def aggregate(self, state, updates):
        mean, rate = super().aggregate(state, updates).weights, self.settings.server_rate
        weights = {name: old + rate * (mean[name] - old) for name, old in state.weights.items()}
        return SharedState(weights)
