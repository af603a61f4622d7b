"""A product and its loss are one op, with tilemm's own backward pass."""

import pytest
import torch
from differential import outcome
from rehearsal import Rehearsed
from torch.nn import functional as F

from tilemm.autodiff import saved_softmax


@pytest.fixture(autouse=True)
def saving_any_softmax(monkeypatch):
    monkeypatch.setattr(saved_softmax, "SMALLEST_BYTES", 0)


def arguments(batch=2, length=7, dtype=torch.float64):
    torch.manual_seed(0)
    x, w = (torch.randn(shape, dtype=dtype, requires_grad=True) for shape in ((batch, length, 8), (37, 8)))
    return x, w, torch.randint(0, 37, (batch, length))


def shifted_labels(x, w, labels):
    logits = F.linear(x.sin(), w)
    labels = F.pad(labels, (0, 1), value=-100)[..., 1:].contiguous()
    return F.cross_entropy(logits.double().view(-1, logits.size(-1)), labels.view(-1).to(logits.device)), logits


def log_probabilities(x, w, labels):
    logits = x @ w.T
    return logits.log_softmax(-1).gather(-1, labels[..., None]), logits.argmax(-1)


def check(function, args, heads, **options):
    compiled = Rehearsed(function, **options)
    torch.testing.assert_close(outcome(compiled, args), outcome(function, args))
    assert compiled.graphs["heads"] == heads
    return compiled


@pytest.mark.parametrize("function", [shifted_labels, log_probabilities])
def test_gradients_from_the_loss_alone_and_from_the_logits_too(function):
    compiled = check(function, args := arguments(), heads=1)
    torch.testing.assert_close(*(torch.autograd.grad(f(*args)[0].sum(), args[:2]) for f in (compiled, function)))


def test_capped_logits_with_two_losses():
    def function(x, w, labels):
        logits = 5 * torch.tanh(x @ w.T / 5)
        flat = logits[:, :-1].reshape(-1, 37)
        return F.cross_entropy(flat, labels[:, 1:].flatten(), label_smoothing=0.1), logits.logsumexp(-1), logits

    check(function, arguments(), heads=1)


def test_in_the_emulator():
    compiled, args = Rehearsed(shifted_labels, "emulator"), arguments(dtype=torch.float32)
    torch.testing.assert_close(outcome(compiled, args), outcome(shifted_labels, args), rtol=1e-4, atol=1e-4)


def test_returned_logits_can_be_changed_in_place():
    def afterwards(function):
        return lambda *args: (lambda loss, logits: loss + logits.mul_(2).sum())(*function(*args))

    args = arguments()
    torch.testing.assert_close(*(outcome(afterwards(f), args) for f in (Rehearsed(shifted_labels), shifted_labels)))


def test_one_head_can_read_anothers_loss():
    def function(x, w, labels):
        first = (x @ w.T).logsumexp(-1, keepdim=True)
        logits = x @ w.T * first
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten()), logits

    check(function, arguments(), heads=2)


def test_under_autocast():
    compiled, args = Rehearsed(shifted_labels), arguments(dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        got, expected = (outcome(function, args) for function in (compiled, shifted_labels))
    torch.testing.assert_close(got, expected, rtol=0.02, atol=0.3)
    assert compiled.graphs["heads"] == 1


def test_new_sizes_need_no_new_graph():
    compiled = Rehearsed(shifted_labels)
    for batch, length in [(2, 7), (3, 9), (5, 11), (4, 6)]:
        args = arguments(batch, length)
        torch.testing.assert_close(outcome(compiled, args), outcome(shifted_labels, args))
    assert (compiled.graphs["Forward"], compiled.graphs["heads"]) == (2, 2)


def writes_its_logits(x, w, labels):
    logits = x @ w.T
    F.relu(logits, True)
    return logits.logsumexp(-1)


def writes_its_operand_meanwhile(x, w, labels):
    h = x.detach() * 2
    logits = h @ w.detach().T
    h += 1
    return logits.logsumexp(-1), h


def writes_its_labels_meanwhile(x, w, labels):
    logits = (x @ w.T).log_softmax(-1)
    first = logits.gather(-1, labels[..., None])
    labels[0] = 3
    return (first + logits.gather(-1, labels[..., None])).detach()


def changes_the_mode_meanwhile(x, w, labels):
    logits = x @ w.T
    with torch.no_grad():
        largest = logits.logsumexp(-1, keepdim=True)
    return (logits * largest).logsumexp(-1)


def feeds_a_product(x, w, labels):
    return (x @ w.T).log_softmax(-1) @ w


@pytest.mark.parametrize(
    "function",
    [
        writes_its_logits,
        writes_its_operand_meanwhile,
        writes_its_labels_meanwhile,
        changes_the_mode_meanwhile,
        feeds_a_product,
    ],
)
def test_what_is_no_plain_head_stays_in_the_graph(function):
    check(function, arguments(), heads=0)
