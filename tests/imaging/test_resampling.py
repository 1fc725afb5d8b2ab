import numpy as np
import pytest
from nibabel.affines import apply_affine
from scipy import ndimage

from bids_app.core.images import Atlas, Grid, Image
from bids_app.imaging.affine import pose
from bids_app.imaging.resampling import label_fractions, resample, sample
from bids_app.imaging.smoothing import coarsen, smooth

AFFINE = np.diag([2.0, 3.0, 2.5, 1.0])


def noise(*shape):
    return np.random.default_rng(0).random(shape, dtype=np.float32)


@pytest.mark.parametrize("order", [0, 1])
def test_resampling_agrees_with_scipy(order):
    image, grid = Image(noise(20, 18, 22), AFFINE), Grid((25, 26, 27), np.diag([2.0, 2, 2, 1]))
    matrix = pose((20, 20, 20), (22.1, 24.3, 19.2), (10, -5, 20), 1.1)
    to_voxels = np.linalg.inv(AFFINE) @ matrix @ grid.affine
    expected = ndimage.affine_transform(
        image.data, to_voxels, output_shape=grid.shape, order=order, cval=np.nan
    )
    found, inside = resample(image, grid, matrix, order=order).data, np.isfinite(expected)
    assert np.allclose(found[inside], expected[inside], atol=1e-4)
    assert 0.7 * (~inside).sum() < np.isnan(found).sum() <= (~inside).sum()


def test_a_missing_voxel_does_not_spread_on_its_own_grid():
    data = noise(6, 7, 8, 2)
    data[2, 3, 4] = np.nan
    image = Image(data, pose((0, 0, 0), (3, 4, 5), (10, 20, 30), 1.7))
    np.testing.assert_allclose(resample(image, image.grid).data, data, atol=1e-6)


def test_labels_keep_their_type_and_are_zero_outside():
    labels = Image(np.full((4, 4, 4), 2035, dtype=np.int16), np.eye(4))
    moved = resample(labels, Grid((6, 4, 4), np.eye(4)), order=0).data
    assert moved.dtype == np.int16
    assert moved[:, 0, 0].tolist() == [2035] * 4 + [0] * 2


def test_sampling_is_exact_on_a_ramp():
    ramp = np.indices((5, 6, 7)).transpose(1, 2, 3, 0)
    points = np.vstack([noise(50, 3) * 4, [[-3, 0, 0], [np.nan, 0, 0]]])
    values = sample(ramp, points, -1.0)
    assert np.allclose(values[:50], points[:50], atol=1e-4)
    assert (values[50:] == -1).all()


def test_smoothing_agrees_with_scipy_and_ignores_missing_voxels():
    data = noise(30, 30, 30)
    expected = ndimage.gaussian_filter(data, 6 / 2.35482 / np.diag(AFFINE)[:3])
    inner = (slice(6, -6),) * 3
    assert np.allclose(smooth(Image(data, AFFINE), 6).data[inner], expected[inner], atol=1e-3)
    flat = np.where(data < 0.3, np.nan, 5.0)
    np.testing.assert_allclose(smooth(Image(flat, AFFINE), 6).data, flat, rtol=1e-5)


def test_coarsening_keeps_world_positions():
    world = apply_affine(AFFINE, np.indices((40, 40, 40)).transpose(1, 2, 3, 0))
    coarse, share = coarsen(Image(world, AFFINE), 9.0, 5.0)
    whole = share > 0.9999
    assert whole.any()
    assert np.allclose(
        coarse.data[whole], apply_affine(coarse.affine, np.argwhere(whole)), atol=0.01
    )


def test_a_small_region_keeps_its_volume_on_a_coarse_grid():
    labels = np.zeros((24, 24, 24), dtype=np.int16)
    labels[9:11, 9:12, 10:12], labels[12:20, 4:20, 4:20], labels[0] = 7, 3, 99
    regions = {7: ("small", "L"), 3: ("large", "R"), 5: ("absent", "both")}
    atlas = Atlas("test", Image(labels, np.eye(4)), regions)
    grid = Grid((6, 6, 6), pose((0, 0, 0), (1.5, 1.5, 1.5), zoom=4.0))
    assert np.allclose(label_fractions(atlas, grid).sum(axis=1) * 64, [12, 2048, 0])
    shifted = label_fractions(atlas, grid, pose((0, 0, 0), (4, 0, 0))).toarray()
    assert np.argwhere(shifted[0].reshape(grid.shape)).tolist() == [[1, 2, 2]]


def test_fractions_sum_to_one_when_every_voxel_holds_many_labels():
    labels = Image(np.arange(1, 513).reshape(8, 8, 8), np.eye(4))
    atlas = Atlas("test", labels, {n: (str(n), "both") for n in range(1, 513)})
    grid = Grid((2, 2, 2), pose((0, 0, 0), (1.5, 1.5, 1.5), zoom=4.0))
    assert np.allclose(label_fractions(atlas, grid).sum(axis=0), 1)
