"""Sparse encoding, against dense encoding and loops."""

import pytest

torch = pytest.importorskip("torch", reason="needs the deep extra")

from esslocal.backbones.dinov2 import VisionTransformer, ViTConfig  # noqa: E402
from esslocal.detectors.neural import losses, patch_selection  # noqa: E402


@pytest.fixture
def transformer():
    torch.manual_seed(0)
    return VisionTransformer(ViTConfig(8, 4, 2, 14, 56)).eval()


@pytest.fixture
def images():
    generator = torch.Generator().manual_seed(0)
    return torch.randint(256, (3, 64, 80, 3), generator=generator, dtype=torch.uint8)


def test_selecting_every_patch_in_any_order_equals_dense_encoding(transformer, images):
    indices = patch_selection.select_patches(torch.rand(3, 20), 1)
    features = patch_selection.encode_sparsely(transformer, images, indices)
    assert torch.allclose(features, transformer(images), atol=1e-4)


def test_other_patches_get_the_mean_of_the_last_quarter_of_the_selection(transformer, images):
    indices = torch.rand(3, 20).argsort()[:, :8]
    features = patch_selection.encode_sparsely(transformer, images, indices).flatten(2).mT
    tokens = transformer.embed_patches(images).flatten(1, 2)
    for image_tokens, image_indices, actual in zip(tokens, indices, features, strict=True):
        selected = transformer.encode_tokens(image_tokens[None, image_indices])[0]
        expected = selected[6:].mean(0).repeat(20, 1)
        expected[image_indices] = selected
        assert torch.allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize(("object_count", "expected_count"), [(0, 20), (1, 20), (8, 72)])
def test_every_likely_object_is_selected_with_its_neighbours(object_count, expected_count):
    logits, is_near = torch.full((1, 1, 4, 50), -9.0), torch.zeros(4, 50, dtype=torch.bool)
    for column in range(1, 5 * object_count, 5):
        logits[0, 0, 2, column], is_near[1:, column - 1 : column + 2] = 1, True
    priorities = patch_selection.compute_priorities(logits).flatten(1)
    (indices,) = patch_selection.select_patches(priorities, 0.0999)
    assert len(indices) == expected_count
    assert is_near.flatten()[indices].sum() == is_near.sum()


def test_the_objectness_target_includes_ignored_regions_but_not_padding():
    boxes = torch.tensor([[[0, 0, 0.25, 1], [0.25, 0, 0.5, 1], [0.5, 0, 1, 1]]])
    labels = torch.tensor([[0, losses.IGNORED_LABEL, losses.PADDING_LABEL]])
    logits = torch.tensor([[[[20.0, 20, -20, -20]]]])
    assert losses.compute_objectness_loss(logits, boxes, labels) < 1e-6
    assert losses.compute_objectness_loss(-logits, boxes, labels) == pytest.approx(80 / 30)
