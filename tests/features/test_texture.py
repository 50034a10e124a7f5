import cv2
import numpy as np

from esslocal.features import texture

NEIGHBOUR_OFFSETS = [(-1, -1), (-1, 0), (-1, 1), (0, 1), (1, 1), (1, 0), (1, -1), (0, -1)]


def test_lbp_matches_the_reference():
    noise = np.random.default_rng(0).normal(240, 60, (41, 50))
    grey = cv2.blur(noise, (3, 3)).clip(0, 255).astype(np.uint8)
    patterns = [f"{code:08b}" for code in range(256)]
    uniform = [bits for bits in patterns if (bits + bits[0]).count("01") <= 1]
    counts = np.zeros(59)
    for y in range(4, 36):
        for x in range(12, 44):
            neighbours = [int(grey[y + i, x + j]) for i, j in NEIGHBOUR_OFFSETS]
            bits = "".join("01"[neighbour > int(grey[y, x]) + 2] for neighbour in neighbours)
            counts[uniform.index(bits) if bits in uniform else 58] += 1
    descriptors = texture.describe_patches(grey, np.array([[27.5, 19.5]]), np.array([32]))
    np.testing.assert_allclose(descriptors[0], np.sqrt(counts / counts.sum()), atol=1e-6)


def test_descriptors_have_unit_length_even_beyond_the_border():
    rng = np.random.default_rng(1)
    grey = rng.integers(0, 256, (30, 41), np.uint8)
    descriptors = texture.describe_patches(
        grey, rng.uniform(-5, 45, (20, 2)), rng.uniform(3, 70, 20)
    )
    np.testing.assert_allclose(np.linalg.norm(descriptors, axis=1), 1, atol=1e-5)
