"""Tensor rings, also called periodic matrix product states."""

from torch import Tensor

from tn2circ.networks.cores import Cores
from tn2circ.networks.tensor_network import TensorNetwork


class TensorRing(Cores):
    """T[x] = exp(log_scale) * trace(cores[0][:, x[0], :] @ ... @ cores[n - 1][:, x[n - 1], :]).

    Args:
        layout: the order of each core's left, state and right axes, such as "lrs".
            The attribute `cores` is always "lsr".
    """

    _IS_CLOSED = True

    def as_network(self) -> TensorNetwork:
        """Return the same ring as a general network, whose index k is variable k."""
        n = len(self.cores)
        indices = [(n + site, site, n + (site + 1) % n) for site in range(n)]
        return TensorNetwork(self.cores, indices, range(n), log_scale=self.log_scale)

    def dense(self) -> Tensor:
        """Return the whole tensor, scale included."""
        return self.as_network().dense()
