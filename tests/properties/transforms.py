"""The ways in which torch can differentiate or transform a function f of one number.

Each is listed with the order of the derivative that it gives, at 0.
"""

import torch
from torch import func
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint


def along_a_line(query):
    """Return a query as a function of how far all its parameters move in some direction."""
    start = {name: p.detach().clone() for name, p in query.named_parameters() if p.requires_grad}
    steps = {name: p * torch.randn_like(p) / 4 for name, p in start.items()}  # zeros stay zero
    return lambda t: func.functional_call(query, {k: p + t * steps[k] for k, p in start.items()})


def number(value=0.0, requires_grad=False):
    return torch.tensor(value, dtype=torch.float64, requires_grad=requires_grad)


def slope(f, at=0.0, **options):
    return torch.autograd.grad(f(t := number(at, True)), t, **options)[0]


def twice(f):
    (first,) = torch.autograd.grad(f(t := number(0.0, True)), t, create_graph=True)
    return torch.autograd.grad(first, t)[0]


def twice_by_backward(f):
    (first,) = torch.autograd.grad(f(t := number(0.0, True)), t, create_graph=True)
    first.backward()
    return t.grad


def retained(f):
    value = f(t := number(0.0, True))
    torch.autograd.grad(value, t, retain_graph=True)
    return torch.autograd.grad(value, t)[0]


def dual(f):
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(f(forward_ad.make_dual(number(), number(1.0)))).tangent
    return number() if tangent is None else tangent


def dual_without_grad(f):
    with torch.no_grad():
        return dual(f)


def batched(f):
    return slope(f, grad_outputs=number([0.5, 1.0]), is_grads_batched=True)[1]


def autocast(f):
    with torch.autocast("cpu"):
        return slope(f)


TRANSFORMS = {
    "retain_graph": (1, retained),
    "checkpoint": (1, lambda f: slope(lambda t: checkpoint(f, t, use_reentrant=False))),
    "autocast": (1, autocast),
    "is_grads_batched": (1, batched),
    "forward mode": (1, dual),
    "forward mode without grad": (1, dual_without_grad),
    "func.grad": (1, lambda f: func.grad(f)(number())),
    "func.jacrev": (1, lambda f: func.jacrev(f)(number())),
    "func.jvp": (1, lambda f: func.jvp(f, (number(),), (number(1.0),))[1]),
    "func.vmap": (0, lambda f: func.vmap(f)(number([0.1, 0.0]))[1]),
    "func.functionalize": (0, lambda f: func.functionalize(f)(number())),
    "functional.jvp": (1, lambda f: torch.autograd.functional.jvp(f, number(), number(1.0))[1]),
    "twice": (2, twice),
    "twice by backward": (2, twice_by_backward),
    "functional.hessian": (2, lambda f: torch.autograd.functional.hessian(f, number())),
    "func.grad twice": (2, lambda f: func.grad(func.grad(f))(number())),
    "func.hessian": (2, lambda f: func.hessian(f)(number())),
}
SUPPORTED = {"retain_graph", "checkpoint", "autocast"}
