"""Optimiser steps. Most update their arguments in place, and none is differentiated."""

import math

import torch

from .cases import Cases, Normal, Positive

CASES = Cases()
case = CASES.register

MATRIX = Normal(12, 8, gradient=False)
VECTOR = Normal(12, gradient=False)
SQUARES = Positive(12, 8, gradient=False)


@case(MATRIX, MATRIX, MATRIX, SQUARES, 3, 0.1, 0.9, 0.95)
def adamw_step(param, grad, exp_avg, exp_avg_sq, step, lr, beta1, beta2):
    param.mul_(1 - lr * 0.1)
    exp_avg.lerp_(grad, 1 - beta1)
    exp_avg_sq.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
    denominator = (exp_avg_sq.sqrt() / math.sqrt(1 - beta2**step)).add_(1e-8)
    param.addcdiv_(exp_avg, denominator, value=-lr / (1 - beta1**step))


@case(MATRIX, MATRIX, MATRIX, 0.1, 0.9)
@torch.no_grad()
def nesterov_sgd_step(param, grad, buffer, lr, momentum):
    grad = grad.add(param, alpha=0.01)
    buffer.mul_(momentum).add_(grad)
    param.sub_(grad.add(buffer, alpha=momentum), alpha=lr)


@case(MATRIX, MATRIX, MATRIX, 0.1, 0.9, 0.99)
def lion_step(param, grad, exp_avg, lr, beta1, beta2):
    param.data.mul_(1 - lr * 0.1)
    direction = exp_avg.clone().mul_(beta1).add_(grad, alpha=1 - beta1).sign_()
    param.add_(direction, alpha=-lr)
    exp_avg.mul_(beta2).add_(grad, alpha=1 - beta2)


@case(MATRIX, MATRIX, MATRIX, 0.1, 5)
def muon_step(param, grad, momentum, lr, iterations):
    momentum.lerp_(grad, 0.05)
    x = torch.lerp(grad, momentum, 0.95)
    tall = x.size(-2) > x.size(-1)
    if tall:
        x = x.mT
    x = x / (x.norm(dim=(-2, -1), keepdim=True) + 1e-7)
    for _ in range(iterations):
        gram = x @ x.mT
        x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
    param.add_(x.mT if tall else x, alpha=-lr * max(1, param.size(-2) / param.size(-1)) ** 0.5)
    return param, momentum


@case(MATRIX, MATRIX, Positive(12, gradient=False), Positive(8, gradient=False), 0.1, 0.8)
def adafactor_step(param, grad, row, column, lr, decay):
    squares = grad**2 + 1e-30
    row.mul_(decay).add_(squares.mean(dim=-1), alpha=1 - decay)
    column.mul_(decay).add_(squares.mean(dim=-2), alpha=1 - decay)
    update = (row / row.mean(dim=-1, keepdim=True)).rsqrt_().unsqueeze(-1) * column.unsqueeze(-2).rsqrt() * grad
    update.div_((update.norm(2) / update.numel() ** 0.5).clamp_(min=1.0))
    param -= lr * update


@case(MATRIX, MATRIX, MATRIX, SQUARES, 0.1)
def functional_lamb_step(param, grad, m, v, lr):
    m, v = 0.9 * m + 0.1 * grad, 0.999 * v + 0.001 * grad.square()
    update = m / (v.sqrt() + 1e-6) + 0.01 * param
    param_norm, update_norm = torch.norm(param), torch.norm(update)
    trust = torch.where((param_norm > 0) & (update_norm > 0), param_norm / update_norm, torch.ones_like(param_norm))
    return param - lr * trust * update, m, v


@case(MATRIX, MATRIX, SQUARES, SQUARES, 0.1)
def rmsprop_step_with_running_maximum(param, grad, square_avg, max_square_avg, lr):
    square_avg.copy_(0.9 * square_avg + 0.1 * grad * grad)
    torch.maximum(max_square_avg, square_avg, out=max_square_avg)
    param.addcdiv_(grad, max_square_avg.sqrt().add_(1e-8), value=-lr)
    grad.zero_()


@case(MATRIX, VECTOR, MATRIX, VECTOR, 0.9)
@torch.no_grad()
def foreach_ema_update(ema_weight, ema_bias, weight, bias, decay):
    torch._foreach_lerp_([ema_weight, ema_bias], [weight, bias], 1 - decay)


@case(MATRIX, VECTOR, 1.0)
def clip_gradients_by_global_norm(weight_grad, bias_grad, max_norm):
    grads = [weight_grad, bias_grad]
    total = torch.linalg.vector_norm(torch.stack([torch.linalg.vector_norm(g, 2.0) for g in grads]), 2.0)
    factor = torch.clamp(max_norm / (total + 1e-6), max=1.0)
    for g in grads:
        g.mul_(factor)
    return total


@case(MATRIX, MATRIX, 0.9)
def adaptive_gradient_clipping(param, grad, ratio):
    grad = torch.nan_to_num(grad, nan=0.0, posinf=1e4, neginf=-1e4)
    limit = param.detach().norm(2, dim=1, keepdim=True).clamp_min(1e-3) * ratio
    norm = grad.norm(2, dim=1, keepdim=True)
    return torch.where(norm < limit, grad, grad * (limit / norm.clamp_min(1e-6)))
