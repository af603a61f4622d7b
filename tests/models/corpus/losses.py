"""Losses for language modelling, distillation, contrastive learning, preferences and control."""

import torch
import torch.nn.functional as F

from .cases import Cases, Indices, Labels, Mask, Normal, Positive, Weight

CASES = Cases()
case = CASES.register

LOGITS = Normal(2, 6, 20)  # batch, tokens, vocabulary
FROZEN_LOGITS = Normal(2, 6, 20, gradient=False)
LABELS = Labels((2, 6), below=20)
FEATURES = Normal(6, 16)


def sequence_log_probs(logits, labels):
    keep = labels != -100
    picked = torch.gather(logits.log_softmax(-1), dim=2, index=labels.masked_fill(~keep, 0).unsqueeze(2))
    return (picked.squeeze(2) * keep).sum(-1)


@case(Normal(2, 6, 16), Weight(20, 16), LABELS)
def shifted_causal_lm_loss(hidden, w_head, labels):
    logits = F.linear(hidden, w_head).float()[..., :-1, :].contiguous()
    return F.cross_entropy(logits.view(-1, logits.size(-1)), labels[..., 1:].contiguous().view(-1), ignore_index=-100)


@case(LOGITS, LABELS)
def label_smoothed_cross_entropy(logits, labels):
    return F.cross_entropy(logits.transpose(1, 2), labels, label_smoothing=0.1)


@case(LOGITS, LABELS, 15.0, 1e-2)
def soft_capped_cross_entropy_with_z_loss(logits, labels, cap, z_weight):
    logits, labels = (cap * torch.tanh(logits / cap)).flatten(0, 1), labels.flatten()
    keep = labels.ne(-100)
    z_loss = torch.where(keep, torch.logsumexp(logits, dim=-1) ** 2, 0.0).sum()
    return (F.cross_entropy(logits, labels, reduction="sum") + z_weight * z_loss) / keep.sum()


@case(Normal(8, 10), Indices((8,), below=10), 0.7)
def mixup_cross_entropy(logits, labels, mix):
    target = F.one_hot(labels, num_classes=logits.shape[-1]).to(logits.dtype)
    return F.cross_entropy(logits, mix * target + (1 - mix) * target.flip(0))


@case(Normal(8, 10), Labels((8,), below=10), Positive(10, gradient=False))
def class_weighted_nll(logits, labels, class_weight):
    return F.nll_loss(F.log_softmax(logits, dim=1), labels, weight=class_weight)


@case(Normal(8, 10), Normal(8, 10, gradient=False), Indices((8,), below=10), 2.0)
def distillation_loss(student, teacher, labels, temperature):
    soft = F.kl_div(
        F.log_softmax(student / temperature, -1), F.softmax(teacher / temperature, -1), reduction="batchmean"
    )
    return 0.9 * temperature**2 * soft + 0.1 * F.cross_entropy(student, labels)


@case(LOGITS, FROZEN_LOGITS, Mask(2, 6))
def jensen_shannon_distillation(student, teacher, mask):
    log_p, log_q = student.log_softmax(-1), teacher.log_softmax(-1)
    log_mixture = torch.logaddexp(log_p, log_q) - torch.log(torch.tensor(2.0, dtype=log_p.dtype, device=log_p.device))
    divergence = sum(F.kl_div(log_mixture, side, reduction="none", log_target=True) for side in (log_p, log_q)) / 2
    return (divergence.sum(-1) * mask).sum() / mask.sum()


@case(Normal(8, 10), Mask(8, 10), Positive(10, gradient=False))
def multi_label_bce(logits, target, pos_weight):
    return F.binary_cross_entropy_with_logits(logits, target.to(logits.dtype), pos_weight=pos_weight)


@case(Normal(3, 6, 7), Mask(3, 6, 7), 2.0)
def focal_and_dice_losses(logits, target, gamma):
    logits, target = logits.flatten(1), target.flatten(1).type_as(logits)
    p = logits.sigmoid()
    miss = p * (1 - target) + (1 - p) * target
    focal = F.binary_cross_entropy_with_logits(logits, target, reduction="none") * miss**gamma
    dice = 1 - (2 * (p * target).sum(1) + 1) / (p.sum(1) + target.sum(1) + 1)
    return focal.mean(), dice.mean()


@case(Normal(3, 4, 5, 6), Normal(3, 4, 5, 6, gradient=False), Positive(3, high=9.0, gradient=False))
def min_snr_diffusion_loss(prediction, noise, snr):
    loss = F.mse_loss(prediction.float(), noise.float(), reduction="none")
    weight = torch.minimum(snr, torch.full_like(snr, 5.0)) / snr
    return (loss.mean(dim=list(range(1, loss.ndim))) * weight).mean()


@case(Normal(8, 5), Normal(8, 5, gradient=False), Indices((8, 1), below=5), Normal(8, gradient=False), Mask(8))
def q_learning_huber_loss(q, next_q, action, reward, done):
    with torch.no_grad():
        target = reward + 0.99 * next_q.max(1)[0] * (~done)
    return F.huber_loss(q.gather(1, action).squeeze(1), target, delta=1.0)


@case(FEATURES, FEATURES, Normal(mean=1.0, scale=0.1))
def clip_loss(image, text, logit_scale):
    image, text = image / image.norm(dim=-1, keepdim=True), text / text.norm(dim=-1, keepdim=True)
    logits = logit_scale.exp() * image @ text.t()
    labels = torch.arange(len(logits), device=logits.device)
    return (F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)) / 2


@case(FEATURES, FEATURES, Normal(mean=1.0, scale=0.1), Normal(mean=-1.0, scale=0.1))
def siglip_loss(image, text, logit_scale, logit_bias):
    logits = F.normalize(image) @ F.normalize(text).T * logit_scale.exp() + logit_bias
    signs = 2 * torch.eye(logits.size(0), dtype=logits.dtype, device=logits.device) - 1
    return -F.logsigmoid(signs * logits).sum() / image.shape[0]


@case(FEATURES, FEATURES, 0.5)
def simclr_info_nce(first, second, temperature):
    z = torch.cat([first, second])
    similarity = F.cosine_similarity(z[:, None], z[None], dim=-1) / temperature
    similarity.fill_diagonal_(float("-inf"))
    partner = (torch.arange(z.size(0), device=z.device) + first.size(0)) % z.size(0)
    return F.cross_entropy(similarity, partner)


@case(Normal(10, 6), Normal(10, 6), 0.05)
def barlow_twins_loss(a, b, off_diagonal_weight):
    a, b = (a - a.mean(0)) / a.std(0), (b - b.mean(0)) / b.std(0)
    correlation = torch.mm(a.T, b) / a.size(0)
    diagonal = torch.diagonal(correlation)
    return (diagonal - 1).pow(2).sum() + off_diagonal_weight * (correlation - torch.diag(diagonal)).pow(2).sum()


@case(Normal(4, 6, 20), Normal(4, 6, 20, gradient=False), Labels((4, 6), below=20), 0.1)
def dpo_loss(policy_logits, reference_logits, labels, beta):
    log_ratio = sequence_log_probs(policy_logits, labels) - sequence_log_probs(reference_logits, labels)
    chosen, rejected = (beta * log_ratio).chunk(2)
    return -F.logsigmoid(chosen - rejected).mean(), chosen.detach(), rejected.detach()


@case(
    Normal(12, 5),
    Indices((12,), below=5),
    Normal(12, mean=-1.6, scale=0.3, gradient=False),
    Normal(12, gradient=False),
    0.2,
)
def ppo_clipped_loss(logits, action, old_log_prob, advantage, clip):
    log_probs = logits - logits.logsumexp(dim=-1, keepdim=True)
    ratio = (torch.take_along_dim(log_probs, action[:, None], dim=-1)[:, 0] - old_log_prob).exp()
    advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
    surrogate = torch.min(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)
    entropy = -(log_probs.exp() * log_probs).sum(-1)
    return -surrogate.mean() - 0.01 * entropy.mean(), ((ratio - 1).abs() > clip).float().mean()


@case(
    Normal(8, 6, mean=-2.0, scale=0.3),
    Normal(8, 6, mean=-2.0, scale=0.3, gradient=False),
    Normal(8, gradient=False),
    Mask(8, 6),
    4,
)
def grpo_loss(log_prob, reference, reward, mask, group):
    grouped = reward.view(-1, group)
    advantage = (reward - grouped.mean(1).repeat_interleave(group)) / (grouped.std(1).repeat_interleave(group) + 1e-4)
    kl = torch.expm1(reference - log_prob) - (reference - log_prob)
    per_token = 0.04 * kl - torch.exp(log_prob - log_prob.detach()) * advantage.unsqueeze(1)
    return ((per_token * mask).sum(dim=1) / mask.sum(dim=1).clamp(min=1)).mean()


@case(Normal(12, 4))
def router_load_balancing_loss(router_logits):
    experts = router_logits.size(-1)
    share = F.one_hot(router_logits.argmax(dim=-1), experts).float().mean(dim=0)
    return experts * torch.sum(share * router_logits.softmax(dim=-1).mean(dim=0))


@case(Normal(2, 7, 3), Normal(2, 9, 3))
def chamfer_distance(predicted, target):
    distance = torch.cdist(predicted.float(), target.float(), p=2)
    return distance.min(dim=2).values.mean() + distance.amin(dim=1).mean()


@case(Normal(5, 12), Normal(5, 12, gradient=False), Normal(5, 4), Normal(5, 4, scale=0.5))
def vae_loss(reconstruction, x, mu, log_var):
    kl = 0.5 * torch.sum(mu.square() + log_var.exp() - log_var - 1, dim=1).mean()
    return F.smooth_l1_loss(reconstruction, x, beta=0.5) + F.l1_loss(reconstruction, x) + 0.1 * kl


@case(Normal(8, 16), Normal(10, 16), Indices((8,), below=10), 0.3)
def arcface_loss(features, centres, labels, margin):
    cosine = F.linear(F.normalize(features), F.normalize(centres)).clamp(-0.99, 0.99)
    margins = torch.zeros_like(cosine).scatter_(1, labels.view(-1, 1), margin)
    return F.cross_entropy(8.0 * torch.cos(torch.acos(cosine) + margins), labels)
