"""The user's own image folders."""

import numpy as np
import pytest
import torch
from PIL import Image

from amp_recipes.recipes.data.files import find_images, open_image, raw_pixels, unit_pixels
from amp_recipes.recipes.data.labelled import LabelledData
from amp_recipes.recipes.data.patches import PatchData
from amp_recipes.recipes.data.segmentation import SegmentationData
from amp_recipes.recipes.errors import RecipeError
from tests.recipes.conftest import save_image


@pytest.fixture
def labelled(tmp_path):
    for label in ("10", "2.5", "7"):
        for index in range(2):
            save_image(tmp_path / label / f"{index}.PNG", seed=index)
    return tmp_path


@pytest.fixture
def segmented(tmp_path):
    (tmp_path / "frames").mkdir()
    (tmp_path / "masks").mkdir()
    for index in range(5):
        frame = np.random.default_rng(index).integers(30000, 65536, (32, 32), dtype=np.uint16)
        Image.fromarray(frame).save(tmp_path / f"frames/{index}.tif")
        Image.fromarray(np.uint8([[0, 128], [255, 0]])).resize((32, 32), 0).save(tmp_path / f"masks/{index}.png")
    return {"images": tmp_path / "frames", "masks": tmp_path / "masks"}


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA", "CMYK"])
def test_white_is_one_in_three_channels_in_every_mode(tmp_path, mode):
    Image.new("RGB", (3, 2), "white").convert(mode).save(tmp_path / "white.tif")
    assert torch.equal(unit_pixels(open_image(tmp_path / "white.tif")), torch.ones(3, 2, 3))


def test_sixteen_bit_values_are_not_clipped(tmp_path):
    Image.fromarray(np.uint16([[300, 65535]])).save(tmp_path / "deep.png")
    image = open_image(tmp_path / "deep.png")
    assert raw_pixels(image)[0].tolist() == [[300, 65535]]
    assert unit_pixels(image)[0, 0].tolist() == pytest.approx([300 / 65535, 1])


def test_hidden_files_and_other_kinds_are_passed_over(tmp_path):
    photos = [save_image(tmp_path / "a.jpg"), save_image(tmp_path / "deep/er/b.png")]
    for name in ("._a.jpg", "Thumbs.db"):
        (tmp_path / name).write_text("not an image")
    assert find_images(tmp_path) == photos


@pytest.mark.parametrize(("numeric", "expected"), [(False, {0, 1, 2}), (True, {10, 2.5, 7})])
def test_subfolders_give_the_labels(labelled, numeric, expected):
    data = LabelledData(images=labelled, numeric_labels=numeric)
    assert (len(data.train_set), len(data.val_set), data.num_classes) == (5, 1, 3)
    assert {label for _, label in [*data.train_set, *data.val_set]} == expected


def test_an_image_outside_the_subfolders_is_named(labelled):
    save_image(labelled / "loose.png")
    with pytest.raises(RecipeError, match=r"loose\.png has no label"):
        LabelledData(images=labelled)


@pytest.mark.parametrize("kept_bytes", [0, 200])
def test_a_broken_image_stops_the_command_before_training(labelled, command, kept_bytes):
    broken = labelled / "7/1.PNG"
    broken.write_bytes(broken.read_bytes()[:kept_bytes])
    done = command("+recipe=pure_half", f"data.images='{labelled}'")
    assert done.status == 2
    assert f"cannot read the image {broken}" in done.err


def test_an_image_too_small_for_a_patch_is_named(labelled):
    with pytest.raises(RecipeError, match=r"0\.PNG is 40 x 32, too small"):
        PatchData(images=labelled)


def test_each_value_in_the_masks_is_a_class(segmented):
    data = SegmentationData(**segmented, image_size=2)
    assert data.num_classes == 3
    assert data.val_set[0][1].tolist() == [[0, 1], [2, 0]]


@pytest.mark.parametrize(
    ("replacement", "size", "expected"),
    [("other.png", (32, 32), "has no mask"), ("0.png", (8, 8), "is 8 x 8"), ("0.jpg", (32, 32), "cannot be a mask")],
)
def test_a_wrong_mask_is_named(segmented, replacement, size, expected):
    (segmented["masks"] / "0.png").unlink()
    Image.new("L", size).save(segmented["masks"] / replacement)
    with pytest.raises(RecipeError, match=rf"0\.\w+ {expected}"):
        SegmentationData(**segmented)


@pytest.mark.parametrize(
    ("name", "override"),
    [("pure_half", "seed=0"), ("resnet_eval", "model.weights=null"), ("super_resolution", "data.patch_size=8")],
)
def test_a_recipe_trains_on_a_folder(labelled, run_recipe, name, override):
    result = run_recipe(name, f"data.images='{labelled}'", override, "trainer.max_steps=1")
    assert (result.steps, result.lost_steps, result.failed) == (1, 0, False)


def test_real_sixteen_bit_frames_overflow_shufflenet_and_are_cured(segmented, run_recipe):
    own = [f"data.{key}='{folder}'" for key, folder in segmented.items()]
    result = run_recipe("shufflenet", *own, "trainer.max_epochs=1")
    assert (result.incidents[0].cause, result.incidents[0].module) == ("precision", "backbone.conv1.0")
    assert (result.steps, result.lost_steps) == (1, 0)
