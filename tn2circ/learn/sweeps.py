"""Two-site sweeps with adaptive ranks, after Han et al. 2018, for real and complex chains."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from tn2circ.arrays import as_count, random_normal
from tn2circ.circuit import Circuit
from tn2circ.convert.tensor_train import chain_circuit
from tn2circ.engine.chain import chain_of
from tn2circ.learn.data import Batch, Data
from tn2circ.learn.objective import Objective, trainable
from tn2circ.learn.schedule import Schedule, as_amount
from tn2circ.learn.trainer import Trainer
from tn2circ.limits import check_size
from tn2circ.linalg import Truncation
from tn2circ.models import Squared
from tn2circ.networks import TensorTrain
from tn2circ.scaled.floats import double

_MOMENTUM = 0.9  # overshooting each pair's optimum speeds a sweep up, as in over-relaxation
_LAST_RATE = 0.25  # relative to `lr`
_SPARE_NOISE = 0.1
_CHAINS_ONLY = 'method="sweep" trains a `Squared` chain of discrete sites with one output'


class Sweep(Trainer):
    """A step goes along the chain and back. The model itself changes only in `install`."""

    default_batch_size = 2**62

    def __init__(
        self,
        objective: Objective,
        data: Data,
        batch_size: int | None,
        *,
        max_rank: int | None = None,
        tol: float = 1e-4,
        lr: float = 0.05,
        steps: int = 4,
    ) -> None:
        model = objective.model
        if objective.loss or not isinstance(model, Squared):
            raise ValueError(f'{_CHAINS_ONLY}, by its likelihood. Use method="adam".')
        trainable(model)
        self._variables, self._cores = _read_chain(model.circuit)
        self._is_mirrored = False
        widest = max(core.shape[2] for core in self._cores)
        self._max_rank = max(widest, 16) if max_rank is None else as_count(max_rank, "max_rank")
        self.may_keep_start = widest <= self._max_rank
        self._tol, self._lr = as_amount(tol, "tol", allows_zero=True), as_amount(lr, "lr")
        self._num_descents = as_count(steps, "steps")
        super().__init__(objective, data, batch_size)

    def default_epochs(self) -> int:
        return 10

    def batches(self, seed: int) -> Iterator[Batch]:
        self._seed = seed
        if self.data.whole:
            yield from super().batches(seed)
        elif parts := list(super().batches(seed)):  # a loader's batches are too small to sweep on
            for part in parts:
                self._check(part)
            x = torch.cat([part.fields["x"] for part in parts])
            weights = torch.cat([part.weights for part in parts])
            numbers, size = torch.arange(len(x), device="cpu"), sum(b.size for b in parts)
            self.num_batches = 1
            yield Batch({"x": x}, weights, numbers, "train, as it was loaded", size)

    @torch.no_grad()
    def step(self, batch: Batch, share: float, schedule: Schedule) -> None:
        self._check(batch)
        ranks, dtype = self._checked_ranks(len(batch.weights)), self._cores[0].dtype
        if not (weight := self.objective.sums(batch.weights.new_zeros(()), batch).weight):
            return
        self.good = self.current()
        if not self.steps:
            self.objective.total(batch, self.when)  # it names a row that the model rules out
            wide = _widened(self.good, ranks, self._seed)
            self._cores = list(map(self.objective.team.first_tensor, wide))
        x = list(batch.fields["x"].long().T[self._variables].contiguous())
        shares = (batch.weights / weight).to(dtype.to_real())[:, None]
        outer = [shares.new_ones(len(shares), 1, dtype=dtype)]
        for core, column in zip(self._cores[:0:-1], x[:0:-1], strict=True):
            outer.append(_extend(outer[-1], core.permute(2, 1, 0), column)[0])
        before, self.steps = self.sums, self.steps + 1
        for half in range(2):
            start = share + half / 2 / (self.num_batches or 1)
            log_sizes = self._half_sweep(x, outer, shares, start, schedule)
            sums = self.objective.sums(-2 * log_sizes @ batch.weights, batch)
            if not math.isfinite(sums.loss):
                self.steps -= 1
                self.objective.total(batch, self.when, lambda *_, own=log_sizes, **__: -2 * own)
            self.sums = before.plus(sums)
            self._cores, self._is_mirrored = _mirror(self._cores), not self._is_mirrored
            x.reverse()

    def _half_sweep(
        self, x: list[Tensor], outer: list[Tensor], shares: Tensor, start: float, schedule: Schedule
    ) -> Tensor:
        """Move the centre from the first core to the last, and return each row's log |psi|.

        `outer` holds each row's unit vector on the far side of each bond, the nearest bond last.
        It ends as the same for the way back.
        """
        cores, team, inner = self._cores, self.objective.team, outer[:1]
        dtype, log_sizes = cores[0].dtype, shares.new_zeros(len(shares), dtype=torch.float64)
        # By rank alone: a tolerance would drop units that are still to be used.
        truncation = Truncation(self._max_rank, 0.0, dtype, len(cores))
        for k in range(len(cores) - 1):
            schedule.tick(start + k / len(cores) / 2 / (self.num_batches or 1))
            outer.pop()
            (left, s, _), (_, t, right) = cores[k].shape, cores[k + 1].shape
            pair = (cores[k].flatten(0, 1) @ cores[k + 1].flatten(1)).view(left, s * t, right)
            pair = self._descend(pair, inner[-1], outer[-1], x[k] * t + x[k + 1], shares, schedule)
            matrix = pair.reshape(left * s, t * right)
            basis = team.first_tensor(truncation.basis(matrix.to(double(dtype))).to(dtype))
            rest = basis.mH @ matrix
            rest /= torch.linalg.vector_norm(rest)
            cores[k : k + 2] = basis.reshape(left, s, -1), rest.view(-1, t, right)
            vectors, sizes = _extend(inner[-1], cores[k], x[k])
            inner.append(vectors)
            log_sizes += sizes.log()
        if len(cores) == 1:
            for _ in range(10):
                cores[0] = self._descend(cores[0], inner[0], inner[0], x[0], shares, schedule)
        outer[:] = inner
        return log_sizes + _extend(inner[-1], cores[-1], x[-1])[1].log()

    def _descend(
        self, pair: Tensor, left: Tensor, right: Tensor, x: Tensor, shares: Tensor, clock: Schedule
    ) -> Tensor:
        """Return the centre, (left, state, right) with norm 1, after steps of a fixed length."""
        # Rows are sorted by state, so that each meets only its own matrix.
        tally = x.new_zeros(pair.shape[1]).index_add_(0, x, torch.ones_like(x)).tolist()
        states, order = [k for k, count in enumerate(tally) if count], x.int().argsort(stable=True)
        counts = [tally[state] for state in states]
        left, right, shares = (rows.index_select(0, order) for rows in (left, right, shares))
        pair, work = pair.transpose(0, 1).contiguous(), torch.empty_like(right)
        pull, velocity = torch.zeros_like(pair), torch.zeros_like(pair)
        parts = zip(left.split(counts), work.split(counts), states, strict=True)
        groups = [(rows, products, pair[state], pull[state]) for rows, products, state in parts]
        rate = self._lr * _LAST_RATE**clock.done
        for _ in range(self._num_descents):
            for rows, products, matrix, _ in groups:
                torch.mm(rows, matrix, out=products)
            amplitudes = work.mul_(right).sum(1, keepdim=True)
            # A row that truncation has cut off pulls hardest, and so comes back.
            torch.mul(right, shares / amplitudes.masked_fill_(amplitudes == 0, 1e-9), out=work)
            for rows, products, _, matrix in groups:
                torch.mm(rows.T, products, out=matrix)
            self.objective.team.sum_(direction := pull.clone())
            direction = direction.conj() - pair
            # Near the optimum, half the gradient is Newton's step, which momentum would overshoot.
            step = (rate / torch.linalg.vector_norm(direction)).clamp_(max=0.5).nan_to_num_(0)
            velocity.mul_(step < 0.5).mul_(_MOMENTUM)
            pair += velocity.addcmul_(direction.nan_to_num_(0, 0, 0), step)
            pair /= torch.linalg.vector_norm(pair)
        return pair.transpose(0, 1).contiguous()

    def _checked_ranks(self, num_rows: int) -> list[int]:
        """Return the largest useful rank of each bond, ends included, if a sweep fits with them."""
        states = [core.shape[1] for core in self._cores]
        ranks = [1] * (len(states) + 1)
        for k in range(1, len(states)):
            ranks[k] = min(self._max_rank, ranks[k - 1] * states[k - 1])
        for k in range(len(states) - 1, 0, -1):
            ranks[k] = min(ranks[k], ranks[k + 1] * states[k])
        pairs = map(math.prod, zip(ranks, states, states[1:], ranks[2:], strict=False))
        cores = map(math.prod, zip(ranks, states, ranks[1:], strict=False))
        size = num_rows * sum(ranks) + 8 * max(pairs, default=0) + 2 * sum(cores)
        remedy = "Lower `max_rank`, or pass arrays with a `batch_size`."
        check_size("A sweep", [size], self._cores[0].itemsize, remedy)
        return ranks

    def _check(self, batch: Batch) -> None:
        if batch.fields.keys() != {"x"} or batch.fields["x"].isnan().any():
            raise ValueError(
                f"{_CHAINS_ONLY}, on rows without masks or missing values, which {batch.place} "
                'has. Use method="adam".'
            )
        self.objective.check(batch)

    def layout(self) -> list:
        return [self._variables, [core.shape[1] for core in self._cores], str(self._cores[0].dtype)]

    def current(self) -> list[Tensor]:
        return _mirror(self._cores) if self._is_mirrored else list(self._cores)

    def install(self, tensors: Sequence[Tensor]) -> None:
        if self.steps:
            self.model.circuit.replace_(self._circuit(tensors))

    @contextmanager
    def trying(self, tensors: Sequence[Tensor]) -> Iterator[None]:
        self.objective.model = Squared(self._circuit(tensors))
        yield
        self.objective.model = self.model

    def restore(self, state: dict) -> None:
        device = self.model.circuit.device
        self._cores = [core.to(device) for core in state["current"]]
        self.steps, self.good = state["steps"], self.current()

    def _circuit(self, cores: Sequence[Tensor]) -> Circuit:
        train = TensorTrain(cores).compress(tol=self._tol)
        train.log_scale = 0.0  # its cores have norm 1
        return chain_circuit(train, self._variables).to(self.model.circuit.device)


def _read_chain(circuit: Circuit) -> tuple[list[int], list[Tensor]]:
    """Return the variable and the core of each site, with norm 1."""
    chain = chain_of(circuit.expression, circuit.snapshot())
    if chain is None or circuit.num_outputs > 1:
        raise ValueError(
            f'{_CHAINS_ONLY}, which this is not. Use method="adam", or train '
            "`Squared(to_tensor_train(model))`."
        )
    variables, cores, own = list[int](), list[Tensor](), chain.cores(circuit.snapshot())
    for variable, core in zip(chain.variables.tolist(), own, strict=True):
        if variable < 0:
            cores[-1] = cores[-1] @ core[:, 0]
        else:
            variables.append(variable)
            cores.append(core)
    return variables, TensorTrain(cores).canonicalize(0).cores


def _widened(cores: list[Tensor], ranks: list[int], seed: int) -> list[Tensor]:
    """Return the same train, canonical about its first core, with units that nothing reads yet.

    They offer each pair far more directions than a bond that only doubles in each pass.
    """
    generator, wide = torch.Generator().manual_seed(seed), []
    cores = TensorTrain(cores).compress(max(ranks)).canonicalize(0).cores
    for core, left, right in zip(cores, ranks, ranks[1:], strict=False):
        noise = random_normal((left, core.shape[1], right), core.dtype, generator)
        rows = noise.to(core.device, non_blocking=True) * (_SPARE_NOISE / math.sqrt(right))
        rows += torch.eye(left, right, device=core.device)[:, None]
        rows[: len(core)] = own = torch.nn.functional.pad(core, (0, right - core.shape[2]))
        rows = torch.linalg.qr(rows.flatten(1).T).Q.T.reshape(rows.shape)
        wide.append(torch.cat([own, rows[len(core) :]]))
    return wide


def _mirror(cores: list[Tensor]) -> list[Tensor]:
    return [core.permute(2, 1, 0).contiguous() for core in reversed(cores)]


def _extend(vectors: Tensor, core: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's unit vector after a core, and the norm that was divided out."""
    _, states, right = core.shape
    firsts = torch.arange(0, len(x) * states, states, device=x.device)
    vectors = (vectors @ core.flatten(1)).view(-1, right).index_select(0, firsts + x)
    sizes = torch.linalg.vector_norm(vectors, dim=1)
    return vectors.div_(sizes.masked_fill(sizes == 0, 1)[:, None]), sizes
