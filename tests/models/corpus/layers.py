"""Norms, feed-forward blocks, embeddings, adapters and pooling."""

import math

import torch
import torch.nn.functional as F

from .cases import Cases, Indices, Mask, Normal, Positive, Weight

CASES = Cases()
case = CASES.register

HIDDEN = Normal(2, 6, 16)  # batch, tokens, channels
IMAGE = Normal(2, 12, 4, 5)  # batch, channels, height, width


@case(HIDDEN, Positive(16), 1e-6)
def rms_norm_in_float32(x, weight, eps):
    h = x.float()
    h = h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + eps)
    return h.type_as(x) * weight


@case(HIDDEN, Positive(16), Weight(40, 16), Weight(40, 16), Weight(16, 40))
def pre_norm_swiglu_block(x, norm_weight, w_gate, w_up, w_down):
    h = F.rms_norm(x, (x.size(-1),), norm_weight, eps=1e-5)
    return x + F.linear(F.silu(F.linear(h, w_gate)) * F.linear(h, w_up), w_down)


@case(HIDDEN, Weight(48, 16), Normal(48, scale=0.1), Weight(16, 48), Positive(16), Normal(16, scale=0.1))
def post_norm_gelu_block(x, w_in, b_in, w_out, gain, bias):
    h = F.gelu(torch.addmm(b_in, x.view(-1, x.size(-1)), w_in.t()), approximate="tanh")
    h = F.dropout(F.linear(h, w_out), 0.1, training=False).view_as(x)
    return F.layer_norm(x + h, x.shape[-1:], gain, bias, 1e-12)


@case(HIDDEN, Normal(2, 12), Weight(48, 12), Weight(16, 16))
def adaptive_layer_norm_block(x, condition, w_modulation, w):
    shift, scale, gate = F.linear(F.silu(condition), w_modulation).chunk(3, dim=1)
    h = F.layer_norm(x, (x.shape[-1],), eps=1e-6) * (1 + scale.unsqueeze(1)) + shift.unsqueeze(1)
    return torch.addcmul(x, gate[:, None], F.linear(h, w))


@case(IMAGE, Positive(12), Normal(12, scale=0.1), Normal(2, 12))
def group_norm_with_time_embedding(x, gain, bias, time):
    return F.silu(F.group_norm(x + time[:, :, None, None], 3, gain, bias, eps=1e-6))


@case(IMAGE, Positive(12), Normal(12, scale=0.1))
def channels_first_layer_norm(x, gain, bias):
    var, mean = torch.var_mean(x, dim=1, unbiased=False, keepdim=True)
    return (x - mean) / torch.sqrt(var + 1e-6) * gain[:, None, None] + bias[:, None, None]


@case(Normal(2, 4, 5, 12), Normal(12), Normal(12, scale=0.1))
def global_response_norm(x, gamma, beta):
    energy = x.norm(p=2, dim=(1, 2), keepdim=True)
    return x + gamma * x * energy / (energy.mean(dim=-1, keepdim=True) + 1e-6) + beta


@case(IMAGE, Normal(2, 12, 3, 7))
def adaptive_instance_norm(content, style):
    style = style.flatten(2)
    mean, std = style.mean(-1)[..., None, None], style.std(-1)[..., None, None]
    centred = content - content.mean((2, 3), keepdim=True)
    return centred * (content.var(dim=(2, 3), keepdim=True) + 1e-5).rsqrt() * std + mean


@case(IMAGE, Weight(3, 12), Weight(12, 3))
def squeeze_and_excite(x, w_reduce, w_expand):
    gate = F.hardsigmoid(F.linear(F.relu(F.linear(x.mean((2, 3)), w_reduce), inplace=True), w_expand))
    return F.hardswish(x) * gate.view(*gate.shape, 1, 1).expand_as(x)


@case(HIDDEN, Weight(48, 16), Weight(16, 24))
def glu_with_squared_relu(x, w_in, w_out):
    return x + 0.5 * F.linear(F.relu(F.glu(F.linear(x, w_in), dim=-1)).square(), w_out)


@case(Normal(5, 16), Weight(24, 16), Weight(12, 24), Weight(6, 12))
def gaussian_policy_head(observation, w_1, w_2, w_head):
    h = F.leaky_relu(F.mish(observation @ w_1.T) @ w_2.T, negative_slope=0.2)
    mean, spread = torch.chunk(F.selu(h) @ w_head.T, 2, dim=-1)
    return F.hardtanh(mean, -2.0, 2.0), F.softplus(spread, beta=2.0) + 1e-3


@case(HIDDEN, Weight(24, 16), Weight(4, 16), Weight(24, 4), 8)
def lora_linear(x, weight, lora_a, lora_b, alpha):
    result = F.linear(x, weight)
    result += F.dropout(x, p=0.0) @ lora_a.transpose(0, 1) @ lora_b.transpose(0, 1) * (alpha / lora_a.shape[0])
    return result


@case(HIDDEN, Weight(24, 16, gradient=False), Weight(4, 16), Weight(24, 4), Positive(24), 0.5)
def dora_linear(x, weight, lora_a, lora_b, magnitude, scaling):
    merged = weight + scaling * (lora_b @ lora_a)
    norm = torch.linalg.norm(merged, dim=1).detach()
    return (magnitude / norm).view(1, -1) * F.linear(x, merged)


@case(Normal(2, 3, 8, 12), Weight(16, 48), Normal(1, 1, 16), Normal(1, 7, 16, scale=0.1), 4)
def patch_embedding_with_class_token(images, weight, class_token, positions, patch):
    B, C, H, W = images.shape
    patches = images.reshape(B, C, H // patch, patch, W // patch, patch).permute(0, 2, 4, 3, 5, 1)
    tokens = F.linear(patches.flatten(3).flatten(1, 2), weight)
    return torch.cat((class_token.expand(B, -1, -1), tokens), dim=1) + positions


@case(Normal(2, 6, 9, 8), 3)
def shifted_window_partition(x, size):
    B, H, W, C = x.shape
    x = torch.roll(x, shifts=(-(size // 2), -(size // 2)), dims=(1, 2))
    x = x.view(B, H // size, size, W // size, size, C)
    return x.permute(0, 1, 3, 2, 4, 5).contiguous().view(-1, size * size, C)


@case(Normal(2, 5, 6, 8), Weight(16, 32))
def padded_patch_merging(x, weight):
    x = F.pad(x, (0, 0, 0, x.shape[2] % 2, 0, x.shape[1] % 2))
    x = torch.cat([x[:, row::2, column::2, :] for column in (0, 1) for row in (0, 1)], -1)
    return F.linear(F.layer_norm(x, x.shape[-1:]), weight).flatten(1, 2)


@case(Indices((2, 6), below=20), Normal(20, 16), Normal(10, 16, scale=0.1))
def tied_embedding_and_head(tokens, table, position_table):
    positions = torch.arange(tokens.size(1), device=tokens.device)
    h = F.embedding(tokens, table, padding_idx=0) + position_table.index_select(0, positions)
    return F.linear(h[:, [-1], :], table) / math.sqrt(table.size(1))


@case(HIDDEN)
def add_sinusoidal_positions(x):
    _, length, dim = x.shape
    position = torch.arange(length, device=x.device).unsqueeze(1)
    rate = torch.exp(torch.arange(0, dim, 2, device=x.device) * (-math.log(10000.0) / dim))
    table = torch.zeros(length, dim, device=x.device)
    table[:, 0::2] = torch.sin(position * rate)
    table[:, 1::2] = torch.cos(position * rate)
    return x + table.to(x)


@case(HIDDEN, Mask(2, 6))
def masked_mean_pooling(hidden, attention_mask):
    mask = attention_mask.unsqueeze(-1).expand(hidden.size()).to(hidden.dtype)
    return F.normalize(torch.sum(hidden * mask, 1) / torch.clamp(mask.sum(1), min=1e-9), p=2, dim=1)


@case(HIDDEN, Indices((2,), below=6), Weight(1, 16))
def last_token_reward(hidden, last, weight):
    return F.linear(hidden[torch.arange(hidden.shape[0], device=hidden.device), last], weight).squeeze(-1)


@case(Normal(10, 16), Weight(4, 16), Normal(4, 16, 24, scale=0.25), Normal(4, 24, 16, scale=0.2))
def dense_mixture_of_experts(x, w_router, w_in, w_out):
    routing = F.softmax(F.linear(x, w_router), dim=-1)
    hidden = F.gelu(torch.tensordot(x, w_in, dims=([1], [1])))
    return (torch.einsum("teh,ehd->ted", hidden, w_out) * routing.unsqueeze(-1)).sum(dim=1)


@case(Normal(5, 8), Normal(5, 12), Normal(3, 8, 12, scale=0.1), Normal(3))
def bilinear_scorer(head, dependent, weight, bias):
    return F.bilinear(torch.tanh(head), F.softsign(dependent), weight, bias)


@case(Normal(3, 10), Normal(3, 8), Normal(3, 8), Weight(32, 18), Normal(32, scale=0.1))
def lstm_cell(x, h, c, weight, bias):
    i, f, g, o = F.linear(torch.cat([x, h], 1), weight, bias).chunk(4, 1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


@case(Normal(10, 8), Normal(14, 8))
def vector_quantiser(z, codebook):
    codes = codebook[torch.cdist(z.float(), codebook.float()).argmin(dim=1)]
    loss = F.mse_loss(codes, z.detach()) + 0.25 * F.mse_loss(z, codes.detach())
    return z + (codes - z).detach(), loss


@case(HIDDEN, Weight(24, 16))
def ternary_quantised_linear(x, weight):
    scale = weight.abs().mean().clamp(min=1e-5)
    quantised = (weight / scale).round().clamp(-1, 1) * scale
    return F.linear(x, weight + (quantised - weight).detach())


@case(HIDDEN, Positive(16, low=0.1, high=0.9), Weight(16, 16))
def token_shift_gate(x, mix, weight):
    previous = torch.zeros_like(x)
    previous[:, 1:] = x[:, :-1]
    h = F.linear(torch.lerp(x, previous, mix), weight)
    return x * 0.5 * (1.0 + torch.erf(h / math.sqrt(2.0)))
