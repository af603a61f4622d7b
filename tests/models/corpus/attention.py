"""Attention, position encodings and masks."""

import math

import torch
import torch.nn.functional as F

from .cases import Cases, Indices, Mask, Normal, Positive, Uniform, Weight

CASES = Cases()
case = CASES.register

HIDDEN = Normal(2, 6, 16)  # batch, tokens, channels
HEADS = Normal(2, 4, 6, 8)  # batch, heads, tokens, channels


def rotate_half(x):
    half = x.shape[-1] // 2
    return torch.cat((-x[..., half:], x[..., :half]), dim=-1)


@case(HIDDEN, Weight(48, 16), Normal(48, scale=0.1), Weight(16, 16), 4)
def gpt_causal_self_attention(x, w_qkv, b_qkv, w_out, n_head):
    B, T, C = x.size()
    q, k, v = (t.view(B, T, n_head, C // n_head).transpose(1, 2) for t in F.linear(x, w_qkv, b_qkv).split(C, dim=2))
    visible = torch.tril(torch.ones(T, T, device=x.device)).view(1, 1, T, T)
    scores = (q @ k.transpose(-2, -1)) * (1.0 / math.sqrt(k.size(-1)))
    probs = F.softmax(scores.masked_fill(visible == 0, float("-inf")), dim=-1)
    y = F.dropout(probs, p=0.0) @ v
    return F.linear(y.transpose(1, 2).contiguous().view(B, T, C), w_out)


@case(Normal(2, 5, 16), Weight(48, 16), Weight(16, 16), Normal(16, scale=0.1), 4)
def vit_attention(x, w_qkv, w_out, b_out, num_heads):
    B, N, C = x.shape
    q, k, v = F.linear(x, w_qkv).reshape(B, N, 3, num_heads, -1).permute(2, 0, 3, 1, 4).unbind(0)
    attn = ((q * q.shape[-1] ** -0.5) @ k.mT).softmax(dim=-1)
    return F.linear((attn @ v).transpose(1, 2).reshape(B, N, C), w_out, b_out)


@case(HEADS, HEADS, HEADS, Mask(2, 6))
def bert_padded_attention(q, k, v, attention_mask):
    bias = (1.0 - attention_mask[:, None, None, :].to(q.dtype)) * torch.finfo(q.dtype).min
    scores = torch.matmul(q, k.transpose(-1, -2)) / math.sqrt(q.size(-1)) + bias
    probs = F.dropout(F.softmax(scores, dim=-1), p=0.1, training=False)
    context = torch.matmul(probs, v).permute(0, 2, 1, 3).contiguous()
    return context.view(*context.size()[:-2], -1), probs


@case(Normal(2, 6, 5, 8), Normal(2, 3, 5, 8), Normal(2, 3, 5, 8))
def grouped_query_attention(q, k, v):
    batch, heads, length, dim = q.shape
    groups = heads // k.shape[1]
    k, v = (t[:, :, None, :, :].expand(-1, -1, groups, -1, -1).reshape(batch, heads, length, dim) for t in (k, v))
    mask = torch.full((length, length), float("-inf"), dtype=q.dtype, device=q.device).triu(diagonal=1)
    scores = torch.matmul(q, k.transpose(2, 3)) * dim**-0.5 + mask
    return torch.matmul(F.softmax(scores, dim=-1, dtype=torch.float32).to(q.dtype), v)


@case(Normal(2, 6, 5, 8), Normal(2, 3, 5, 8), Normal(2, 3, 5, 8))
def sdpa_causal_grouped(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, dropout_p=0.0, is_causal=True, enable_gqa=True)


@case(HIDDEN, Normal(2, 7, 12), Weight(24, 16), Weight(48, 12), Mask(2, 7))
def sdpa_cross_attention(x, context, w_q, w_kv, keep):
    k, v = F.linear(context, w_kv).chunk(2, dim=-1)
    q, k, v = (t.unflatten(-1, (3, -1)).transpose(1, 2) for t in (F.linear(x, w_q), k, v))
    out = F.scaled_dot_product_attention(q, k, v, attn_mask=keep[:, None, None], scale=0.25)
    return out.transpose(1, 2).flatten(2)


@case(Normal(2, 6, 1, 8), Normal(2, 3, 1, 8), Normal(2, 3, 1, 8), Normal(2, 3, 9, 8), Normal(2, 3, 9, 8))
def decode_with_growing_cache(q, k, v, past_k, past_v):
    k, v = torch.cat([past_k, k], dim=-2), torch.cat([past_v, v], dim=-2)
    repeats = q.size(1) // k.size(1)
    out = F.scaled_dot_product_attention(q, k.repeat_interleave(repeats, dim=1), v.repeat_interleave(repeats, dim=1))
    return out, k, v


@case(Normal(2, 3, 4, 8), Normal(2, 3, 4, 8), Normal(2, 12, 4, 8, gradient=False), 5)
def scores_from_static_cache(q, k, cache, start):
    end = start + k.shape[1]
    cache = cache.clone()
    cache[:, start:end] = k
    return torch.einsum("bqhd,bkhd->bhqk", q, cache[:, :end]) / math.sqrt(q.shape[-1]), cache


@case(HEADS, HEADS, Uniform(2, 6, 8, gradient=False), Uniform(2, 6, 8, gradient=False))
def rotary_by_halves(q, k, cos, sin):
    cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    return q * cos + rotate_half(q) * sin, k * cos + rotate_half(k) * sin


@case(Normal(2, 6, 3, 8), Uniform(10, 4, 2, gradient=False), Indices((2, 6), below=10))
def rotary_by_neighbours(x, table, positions):
    cos, sin = table[positions].unsqueeze(2).unbind(-1)
    pairs = x.float().reshape(*x.shape[:-1], -1, 2)
    even, odd = pairs[..., 0], pairs[..., 1]
    return torch.stack([even * cos - odd * sin, odd * cos + even * sin], dim=-1).flatten(3).type_as(x)


@case(Normal(2, 4, 6, 16), 8, 10000.0)
def partial_rotary_built_inside(x, rotary_dim, base):
    inv_freq = 1.0 / base ** (torch.arange(0, rotary_dim, 2, device=x.device).float() / rotary_dim)
    angles = torch.outer(torch.arange(x.shape[-2], device=x.device, dtype=inv_freq.dtype), inv_freq).repeat(1, 2)
    rotated, rest = x[..., :rotary_dim], x[..., rotary_dim:]
    rotated = rotated * angles.cos().to(x.dtype) + rotate_half(rotated) * angles.sin().to(x.dtype)
    return torch.cat((rotated, rest), dim=-1)


@case(Normal(2, 6, 3, 8))
def strided_rotary_built_inside(x):
    length, dim = x.size(1), x.size(-1)
    inv_freq = torch.pow(10000.0, -torch.arange(0, dim, 2, dtype=x.dtype, device=x.device) / dim)
    angles = torch.einsum("i,j->ij", torch.arange(length, device=x.device).type_as(x), inv_freq)
    angles = torch.repeat_interleave(angles, 2, dim=-1)[None, :, None, :]
    swapped = torch.stack((-x[..., 1::2], x[..., ::2]), dim=-1).flatten(-2)
    return x * torch.cos(angles) + swapped * torch.sin(angles)


@case(Normal(4, 6, 8), Normal(4, 6, 8), Normal(4, 6, 8))
def alibi_attention(q, k, v):
    heads, length, dim = q.shape
    slopes = 2.0 ** (-8.0 * torch.arange(1, heads + 1, device=q.device) / heads)
    position = torch.arange(length, device=q.device)
    alibi = -slopes.view(-1, 1, 1) * (position[None, :] - position[:, None]).abs()
    scores = torch.baddbmm(alibi.to(q.dtype), q, k.transpose(1, 2), beta=1.0, alpha=dim**-0.5)
    return torch.bmm(scores.softmax(-1), v)


@case(HEADS, HEADS, HEADS, 3, 5.0)
def soft_capped_sliding_window_attention(q, k, v, window, cap):
    scores = cap * torch.tanh(q @ k.mT * q.size(-1) ** -0.5 / cap)
    ones = torch.ones(q.size(2), k.size(2), dtype=torch.bool, device=q.device)
    hidden = ones.triu(1) | torch.tril(ones, diagonal=-window)
    scores.masked_fill_(hidden, torch.finfo(scores.dtype).min)
    return torch.softmax(scores, dim=-1) @ v


@case(HEADS, HEADS, HEADS, Indices((2, 6), below=3))
def packed_document_attention(q, k, v, document):
    position = torch.arange(q.shape[2], device=q.device)
    allowed = (document.unsqueeze(-1) == document.unsqueeze(-2)) & (position[:, None] >= position)
    bias = torch.zeros_like(allowed, dtype=q.dtype).masked_fill(~allowed, -math.inf)
    return F.scaled_dot_product_attention(q, k, v, attn_mask=bias.unsqueeze(1))


@case(HEADS, HEADS, HEADS, Normal(4))
def attention_with_sinks(q, k, v, sinks):
    scores = q @ k.transpose(2, 3) / q.shape[-1] ** 0.5
    logits = torch.cat([scores, sinks.reshape(1, -1, 1, 1).expand(q.shape[0], -1, q.shape[2], -1)], dim=-1)
    logits = logits - logits.max(dim=-1, keepdim=True).values
    return F.softmax(logits, dim=-1)[..., :-1] @ v


@case(HEADS, HEADS, HEADS, Normal(15, 4, scale=0.5), Indices((6, 6), below=15), Normal(4, 1, 1, scale=0.5))
def cosine_attention_with_relative_bias(q, k, v, table, index, logit_scale):
    scores = F.normalize(q, dim=-1) @ F.normalize(k, dim=-1).transpose(-2, -1)
    scores = scores * torch.clamp(logit_scale, max=math.log(100.0)).exp()
    bias = table[index.view(-1)].view(*index.shape, -1).permute(2, 0, 1).contiguous()
    return (scores + bias.unsqueeze(0)).softmax(dim=-1) @ v


@case(HEADS, HEADS, Weight(7, 8), 3)
def clipped_relative_position_scores(q, k, table, reach):
    position = torch.arange(q.size(2), dtype=torch.long, device=q.device)
    distance = (position.view(1, -1) - position.view(-1, 1)).clamp(-reach, reach)
    relative = torch.einsum("bhld,lrd->bhlr", q, F.embedding(distance + reach, table))
    return (q @ k.transpose(-1, -2) + relative) / math.sqrt(q.size(-1))


@case(Normal(2, 6, 4, 8), Normal(2, 7, 4, 8), Normal(2, 7, 4, 5))
def linear_attention(q, k, v):
    q, k = F.elu(q) + 1, F.elu(k) + 1
    state = torch.einsum("nshd,nshm->nhmd", k, v)
    scale = torch.reciprocal(torch.einsum("nlhd,nhd->nlh", q, k.sum(dim=1)) + 1e-6)
    return torch.einsum("nlhd,nhmd,nlh->nlhm", q, state, scale)


@case(Normal(2, 6, 20), Positive(12), Weight(48, 12), 3)
def latent_attention_keys_and_values(compressed, norm_weight, w_up, heads):
    batch, length, _ = compressed.shape
    latent, k_position = torch.split(compressed, [12, 8], dim=-1)
    kv = F.linear(F.rms_norm(latent, (12,), norm_weight, eps=1e-6), w_up).view(batch, length, heads, -1)
    k_content, v = kv.split([10, 6], dim=-1)
    k = k_content.new_empty(batch, length, heads, 18)
    k[..., :10] = k_content
    k[..., 10:] = k_position.unsqueeze(2)
    return k, v


@case(Normal(2, 12), Normal(2, 7, 16), Weight(10, 12), Weight(10, 16), Weight(10), Indices((2,), below=7))
def additive_attention(query, memory, w_query, w_memory, w_score, last):
    energy = torch.tanh(F.linear(query, w_query).unsqueeze(1) + F.linear(memory, w_memory)) @ w_score
    padding = torch.arange(memory.size(1), device=memory.device).repeat(memory.size(0), 1) > last.unsqueeze(1)
    weights = energy.masked_fill(padding, -1e4).softmax(dim=1)
    return weights.unsqueeze(1).bmm(memory).squeeze(1), weights


@case(HEADS, HEADS, HEADS, Positive(4, low=0.6, high=0.95))
def retention_with_decay(q, k, v, decay):
    position = torch.arange(q.size(2), device=q.device, dtype=q.dtype)
    distance = (position.unsqueeze(1) - position.unsqueeze(0)).clamp_min(0)
    scores = torch.einsum("...id,...jd->...ij", q, k) * q.size(-1) ** -0.5
    scores = (scores * decay[:, None, None] ** distance).tril()
    return scores / scores.detach().abs().sum(dim=-1, keepdim=True).clamp(min=1) @ v
