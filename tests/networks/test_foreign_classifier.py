"""What is found out about a user's own module, against its layers called by hand."""

import copy
from types import SimpleNamespace

import pytest
import timm
import torch
from torch import nn
from torch.nn import functional

from dfc.errors import DfcError
from dfc.networks.classifier import ForeignClassifier

IMAGES = torch.rand(5, 3, 8, 8, generator=torch.Generator().manual_seed(1))


class Network(nn.Module):
    """The head is registered first, and a layer of its width runs after it."""

    def __init__(self, classes=3, finish=lambda logits: logits, channels=3):
        super().__init__()
        self.out, self.hidden, self.aside = nn.Linear(3, classes), nn.Linear(4, 3), nn.Linear(3, classes)
        self.stem, self.finish = nn.Conv2d(channels, 4, 3), finish

    def features(self, images):
        return self.hidden(self.stem(images).mean((2, 3))).tanh()

    def forward(self, images):
        features = self.features(images)
        logits = self.out(features)
        self.aside(features)
        return self.finish(logits)


def unchanged(logits):
    return logits


def padded(logit):
    return functional.pad(logit, (1, 0))


def opposed(logit):
    return torch.cat([-logit, logit], dim=1)


@pytest.mark.parametrize(
    ("classes", "finish", "expected"),
    [
        (3, unchanged, unchanged),
        (3, lambda logits: SimpleNamespace(logits=logits), unchanged),
        (3, lambda logits: {"logits": logits}, unchanged),
        (3, lambda logits: logits.div_(2.5), lambda logits: logits / 2.5),
        (3, lambda logits: logits - torch.arange(3), lambda logits: logits - torch.arange(3)),
        (1, unchanged, padded),
        (1, torch.squeeze, padded),
        (1, torch.sigmoid, padded),
        (1, padded, padded),
        (1, opposed, opposed),
    ],
)
def test_the_features_the_logits_and_the_head(classes, finish, expected):
    module = Network(classes, finish)
    classifier = ForeignClassifier(module)
    classifier.probe(8)
    head, features = classifier.linear_head(), module.features(IMAGES)
    logits = expected(module.out(features))
    torch.testing.assert_close(tuple(classifier(IMAGES)[:2]), (features, logits))
    torch.testing.assert_close(classifier(IMAGES[:1]).logits, logits[:1])
    torch.testing.assert_close(head(features), logits)
    assert head.out_features == logits.shape[1]


def test_the_head_follows_training_and_forward_probes_by_itself():
    classifier = ForeignClassifier(Network())
    classifier(IMAGES)
    classifier.module.out.weight.data *= 2
    features, logits, _ = classifier(IMAGES)
    torch.testing.assert_close(classifier.linear_head()(features), logits)


def test_a_distilled_transformer():
    module = timm.models.VisionTransformerDistilled(img_size=8, patch_size=4, embed_dim=8, depth=1, num_heads=1).eval()
    features, logits, _ = ForeignClassifier(module)(IMAGES)
    assert torch.equal(logits, module(IMAGES)) and torch.equal(features, module.forward_features(IMAGES)[:, 1])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("classes", [1, 3])
def test_a_module_in_another_precision_gives_float32_features(dtype, classes):
    module = Network(classes).to(dtype)
    classifier = ForeignClassifier(module)
    features, logits, _ = classifier(IMAGES)
    assert features.dtype == logits.dtype == torch.float32
    assert torch.equal(logits[:, -classes:], module(IMAGES.to(dtype)).float())
    torch.testing.assert_close(classifier.linear_head()(features), logits, atol=0.02, rtol=0)


@pytest.mark.parametrize("level", [0, 1])
def test_one_logit_that_hardly_moves_is_no_softmax_of_another_layer(level):
    module = Network(1).bfloat16()
    nn.init.constant_(module.out.weight, 0.001), nn.init.constant_(module.out.bias, level)
    assert torch.equal(ForeignClassifier(module)(IMAGES).logits[:, 1:], module(IMAGES.bfloat16()).float())


@pytest.mark.parametrize(("mean", "std"), [([0.5], [0.25]), ([0.5] * 3, [0.25] * 3), ([0.4, 0.5, 0.6], [0.25] * 3)])
def test_a_module_with_one_channel_gets_grey_images(mean, std):
    from torchvision.transforms.functional import rgb_to_grayscale

    class Flat(nn.Linear):
        def __call__(self, images):
            return super().__call__(images.reshape(-1, 64))  # would take three channels for three images

    for module in (Network(channels=1), Flat(64, 3)):
        expected = module((rgb_to_grayscale(IMAGES) - 0.5) * 4)
        torch.testing.assert_close(ForeignClassifier(module, mean, std)(IMAGES).logits, expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("finish", "message"),
    [
        (lambda logits: logits[:, :2], "not those of one of its nn.Linear"),
        (lambda logits: (logits, logits), "returns tuple"),
        (lambda logits: logits.argmax(1), "returns torch.int64"),
        (lambda logits: logits @ torch.ones(9, 9), r"failed on an input of shape \[4, 3, 8, 8\]"),
    ],
)
def test_modules_that_are_refused(finish, message):
    with pytest.raises(DfcError, match=message):
        ForeignClassifier(Network(finish=finish)).probe(8)


@pytest.mark.parametrize("finish", [lambda z: z.softmax(1), lambda z: z.log_softmax(1), torch.sigmoid, torch.relu])
def test_logits_are_taken_before_a_squashing_step_and_as_returned_after_any_other(finish):
    module, images = Network(finish=finish), torch.rand(5, 3, 8, 8)
    bare = Network(finish=lambda z: z)
    bare.load_state_dict(module.state_dict())
    expected = (module if finish is torch.relu else bare).eval()(images)
    torch.testing.assert_close(ForeignClassifier(module.eval())(images).logits, expected)


def test_probing_leaves_no_trace():
    module = nn.Sequential(nn.BatchNorm2d(3), nn.Dropout().eval(), Network())
    module.register_buffer("calls", torch.zeros(()))
    module.register_forward_pre_hook(lambda layer, _: layer.calls.add_(torch.rand(())).item() and None)
    classifier = ForeignClassifier(module, [0.5], [0.25])
    state, random_numbers = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    classifier.probe(8)
    classifier.linear_head()
    assert torch.equal(torch.get_rng_state(), random_numbers)
    assert module[0].training and not module[1].training
    stored = [torch.full((1, 1, 1, 1), 0.5), torch.full((1, 1, 1, 1), 0.25), *state.values()]
    torch.testing.assert_close(list(classifier.state_dict().values()), stored, atol=0, rtol=0)


@pytest.mark.gpu
def test_a_module_on_another_device():
    classifier = ForeignClassifier(Network(1).cuda().half())
    classifier.probe(8)
    features, logits, _ = classifier(IMAGES.cuda())
    torch.testing.assert_close(classifier.linear_head()(features), logits, atol=0.01, rtol=0)
