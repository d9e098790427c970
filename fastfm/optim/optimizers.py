"""SGD, Adagrad, Adam and FTRL. On a sparse gradient each updates and decays only the rows that it names."""

from typing import Any

from torch import Tensor
from torch.optim.adagrad import adagrad
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from fastfm.common.checks import sum_dtype
from fastfm.optim.base import Dense, Optimizer, Params
from fastfm.optim.group import Group
from fastfm.optim.plain import follow_leader, with_sign_and_decay


class SGD(Optimizer):
    """`torch.optim.SGD`, for parameters of any shape with dense or sparse gradients.

    A sparse gradient updates and decays only the rows that it names. Momentum would move the other rows, so
    it is refused there: put such tables in a parameter group with `momentum=0`.

    Example:
        >>> table = torch.nn.Embedding.from_pretrained(torch.ones(3, 1), freeze=False, sparse=True)
        >>> optimizer = fastfm.optim.SGD(table.parameters(), lr=0.25)
        >>> table(torch.tensor([0, 0, 2])).sum().backward()  # the rows' gradients are 2, none and 1
        >>> optimizer.step()
        >>> table.weight.detach().flatten()
        tensor([0.5000, 1.0000, 0.7500])
    """

    rule, telltale = "sgd", "nesterov"

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        shared = dict(lr=lr, weight_decay=weight_decay, maximize=maximize)
        super().__init__(params, dict(shared, momentum=momentum, dampening=dampening, nesterov=nesterov))

    def _check_options(self, group: dict[str, Any]) -> None:
        super()._check_options(group)
        if group["nesterov"] and group["momentum"] and group["dampening"]:
            raise ValueError(f"nesterov needs a dampening of 0, got {group['dampening']}")

    def _check_sparse(self, group: Group, param: Tensor, grad: Tensor) -> None:
        super()._check_sparse(group, param, grad)
        if group["momentum"]:
            raise ValueError(
                f"momentum must be 0 for a table with sparse gradients, got {group['momentum']}: "
                "it would move untouched rows. Give the tables a parameter group with momentum=0, "
                "and OneCycleLR or CyclicLR cycle_momentum=False"
            )

    def _moments(self, group: Group) -> tuple[str, ...]:
        return ("momentum_buffer",) if group["momentum"] else ()

    def _new_moment(self, group: Group, param: Tensor, sparse: bool) -> Tensor:
        # torch starts the buffer at the first gradient, undamped. From here, one ordinary step gets there.
        start = super()._new_moment(group, param, sparse)
        if group["dampening"] and param.grad is not None:
            start.add_(param.grad, alpha=-1 if group["maximize"] else 1).add_(
                param, alpha=group["weight_decay"]
            )
            start.mul_(group["dampening"] / group["momentum"])
        return start

    def _step_dense(self, group: Group, dense: Dense) -> None:
        buffers: list[Any] = dense.moments[0] if dense.moments else [None] * len(dense.params)
        options = {
            name: group[name] for name in ("weight_decay", "momentum", "dampening", "nesterov", "maximize")
        }
        sgd(dense.params, dense.grads, buffers, fused=dense.fused, lr=dense.lr, **options)


class Adagrad(Optimizer):
    """`torch.optim.Adagrad`, for parameters of any shape with dense or sparse gradients.

    A sparse gradient updates and decays only the rows that it names. With `rowwise`, a `[V, D]` table with
    sparse gradients keeps `[V]` sums, of each row's mean squared gradient, in place of `[V, D]`.

    Example:
        >>> table = torch.nn.Embedding.from_pretrained(torch.ones(3, 2), freeze=False, sparse=True)
        >>> optimizer = fastfm.optim.Adagrad(table.parameters(), lr=0.25, rowwise=True)
        >>> table(torch.tensor([0, 0, 2])).sum().backward()  # the rows' gradients are 2, none and 1
        >>> optimizer.step()
        >>> optimizer.state[table.weight]["sum"]
        tensor([4., 0., 1.])
        >>> table.weight.detach()[:, 0]
        tensor([0.7500, 1.0000, 0.7500])
    """

    rule, telltale = "adagrad", "lr_decay"

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        *,
        rowwise: bool = False,
        maximize: bool = False,
    ) -> None:
        shared = dict(lr=lr, weight_decay=weight_decay, maximize=maximize)
        own = dict(lr_decay=lr_decay, initial_accumulator_value=initial_accumulator_value, eps=eps)
        super().__init__(params, dict(shared, **own, rowwise=rowwise))

    def _check_sparse(self, group: Group, param: Tensor, grad: Tensor) -> None:
        super()._check_sparse(group, param, grad)
        if group["rowwise"] and grad.sparse_dim() != 1:
            raise ValueError(f"rowwise needs gradients with one sparse dimension, got {grad.sparse_dim()}")

    def _moments(self, group: Group) -> tuple[str, ...]:
        return ("sum",)

    def _new_moment(self, group: Group, param: Tensor, sparse: bool) -> Tensor:
        if sparse and group["rowwise"] and param.shape[1:].numel() > 1:
            start = param.new_empty(len(param), dtype=sum_dtype(param.dtype))
        else:
            start = super()._new_moment(group, param, sparse)
        return start.fill_(group["initial_accumulator_value"])

    def _step_dense(self, group: Group, dense: Dense) -> None:
        options = {name: group[name] for name in ("weight_decay", "lr_decay", "eps", "maximize")}
        adagrad(dense.params, dense.grads, dense.moments[0], dense.steps, dense.fused, lr=dense.lr, **options)


class Adam(Optimizer):
    """`torch.optim.Adam` for dense gradients and `SparseAdam` for sparse ones, in one optimizer.

    A sparse gradient changes the weights and the moments only of the rows that it names, and weight decay
    reaches only those. With `decoupled_weight_decay` the decay is AdamW's. There is no `amsgrad`.

    Example:
        >>> table = torch.nn.Embedding.from_pretrained(torch.ones(3, 1), freeze=False, sparse=True)
        >>> optimizer = fastfm.optim.Adam(table.parameters(), lr=0.25)
        >>> table(torch.tensor([0, 0, 2])).sum().backward()
        >>> optimizer.step()  # Adam's first step moves a weight by lr; row 1 was not read
        >>> table.weight.detach().flatten()
        tensor([0.7500, 1.0000, 0.7500])
    """

    rule, telltale = "adam", "betas"

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        *,
        decoupled_weight_decay: bool = False,
        maximize: bool = False,
    ) -> None:
        shared = dict(lr=lr, weight_decay=weight_decay, maximize=maximize)
        super().__init__(
            params, dict(shared, betas=betas, eps=eps, decoupled_weight_decay=decoupled_weight_decay)
        )

    def _check_options(self, group: dict[str, Any]) -> None:
        super()._check_options(group)
        if len(group["betas"]) != 2 or not all(0 <= beta < 1 for beta in group["betas"]):
            raise ValueError(f"betas must be two numbers from 0 to below 1, got {group['betas']}")
        if group.get("amsgrad"):
            raise ValueError("amsgrad must be False: fastfm.optim.Adam does not implement it")

    def _moments(self, group: Group) -> tuple[str, ...]:
        return ("exp_avg", "exp_avg_sq")

    def _step_dense(self, group: Group, dense: Dense) -> None:
        options = {
            name: group[name] for name in ("weight_decay", "decoupled_weight_decay", "eps", "maximize")
        }
        options["beta1"], options["beta2"] = map(float, group["betas"])
        means, squares = dense.moments
        options.update(fused=dense.fused, amsgrad=False, lr=dense.lr)
        adam(dense.params, dense.grads, means, squares, [], dense.steps, **options)


class FTRL(Optimizer):
    """FTRL-proximal (McMahan et al., 2013), whose `l1` leaves weak weights at exactly zero.

    It takes parameters of any shape. A sparse gradient updates only the rows that it names. Weights that do
    not start at zero go on from where they are.

    Args:
        lr, beta: a weight's rate is `lr / (beta + sqrt(the sum of its squared gradients))`.
        l1, l2: penalties against the sum of the losses of all steps so far. A weight that starts at zero
            stays there until the sum of its gradients is larger in size than `l1`.
        weight_decay: adds that multiple of the weight to each step's gradient, as in torch.

    Example:
        >>> weight = torch.zeros(2, requires_grad=True)
        >>> optimizer = fastfm.optim.FTRL([weight], lr=1.0, beta=1.0, l1=1.0)
        >>> weight.grad = torch.tensor([0.5, -3.0])
        >>> optimizer.step()  # 0.5 is within l1; the other weight moves by (3 - l1) / (beta + 3)
        >>> weight.tolist()
        [0.0, 0.5]
    """

    rule, telltale = "ftrl", "l1"

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.1,
        beta: float = 1.0,
        l1: float = 0,
        l2: float = 0,
        weight_decay: float = 0,
        *,
        maximize: bool = False,
    ) -> None:
        shared = dict(lr=lr, weight_decay=weight_decay, maximize=maximize)
        super().__init__(params, dict(shared, beta=beta, l1=l1, l2=l2))

    def _check_options(self, group: dict[str, Any]) -> None:
        super()._check_options(group)
        if not group["beta"] > 0:
            raise ValueError(f"beta must be above 0, got {group['beta']}")

    def _moments(self, group: Group) -> tuple[str, ...]:
        return ("clipped_z", "sum_sq")

    def _step_dense(self, group: Group, dense: Dense) -> None:
        for param, grad, clipped, square, step in zip(
            dense.params, dense.grads, *dense.moments, dense.steps, strict=True
        ):
            grad = with_sign_and_decay(grad, param, group.numbers)
            follow_leader(param, grad, clipped, square, dense.lr, group.numbers)
            step.add_(1)
