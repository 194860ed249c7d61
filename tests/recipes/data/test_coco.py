import json

import pytest
import torch
from PIL import Image

from amp_recipes.recipes.data.coco import read_coco
from amp_recipes.recipes.errors import RecipeError
from tests.recipes.conftest import QUIET_CPU, save_image


@pytest.fixture
def document(tmp_path):
    for index in range(4):
        save_image(tmp_path / "día" / f"{index}.png", seed=index)
    return {
        "images": [{"id": index, "file_name": f"día/{index}.png", "width": 40, "height": 32} for index in range(4)],
        "categories": [{"id": 3, "name": "cat"}, {"id": 90, "name": "dog"}],
        "annotations": [
            {"image_id": 0, "category_id": 90, "bbox": [2, 4, 10, 20]},
            {"image_id": 1, "category_id": 3, "bbox": [30, -5, 20, 20]},
            {"image_id": 2, "category_id": 3, "bbox": [0, 0, 40, 32], "iscrowd": 1},
        ],
    }


def written(document, tmp_path, encoding="utf-8"):
    path = tmp_path / "coco.json"
    path.write_text(json.dumps(document, ensure_ascii=False), encoding=encoding)
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_boxes_become_clipped_corners_and_categories_count_from_one(document, tmp_path, encoding):
    images, classes = read_coco(written(document, tmp_path, encoding), tmp_path)
    assert len(classes) == 2
    assert [(image.boxes, image.labels, image.crowds) for image in images] == [
        ([[2, 4, 12, 24]], [2], [False]),
        ([[30, 0, 40, 15]], [1], [False]),
        ([[0, 0, 40, 32]], [1], [True]),
        ([], [], []),
    ]


def test_ids_and_paths_may_be_spelt_as_other_exporters_do(document, tmp_path):
    document["images"][0].update(id="0", file_name="di\u0301a\\0.png")
    document["annotations"][0]["category_id"] = 90.0
    images, _ = read_coco(written(document, tmp_path), tmp_path)
    assert (images[0].path, images[0].labels) == (tmp_path / "día/0.png", [2])


def test_an_empty_box_is_left_out_with_a_warning(document, tmp_path, caplog):
    document["annotations"][0]["bbox"] = [2, 4, 0, 20]
    images, _ = read_coco(written(document, tmp_path), tmp_path)
    assert images[0].boxes == []
    assert "left out 1 boxes" in caplog.text


def test_boxes_in_shares_of_the_image_are_refused(document, tmp_path):
    for annotation in document["annotations"]:
        annotation["bbox"] = [0.1, 0.2, 0.5, 0.5]
    with pytest.raises(RecipeError, match="no box is larger than a pixel"):
        read_coco(written(document, tmp_path), tmp_path)


@pytest.mark.parametrize(("stated", "upright"), [((32, 40), True), ((40, 32), False)])
def test_the_stated_size_tells_whether_boxes_follow_the_exif_rotation(document, tmp_path, stated, upright):
    exif = Image.Exif()
    exif[0x0112] = 6  # a quarter turn
    Image.new("RGB", (40, 32)).save(tmp_path / "turned.jpg", exif=exif)
    document["images"][0].update(file_name="turned.jpg", width=stated[0], height=stated[1])
    images, _ = read_coco(written(document, tmp_path), tmp_path)
    assert (images[0].size, images[0].upright) == (stated, upright)


@pytest.mark.parametrize(
    ("section", "change", "expected"),
    [
        ("images", {"file_name": "gone.png"}, "there is no image .*gone.png"),
        ("images", {"width": 80}, "said to be 80 x 32"),
        ("images", {"id": 1}, r"images\[1\] has the id 1 of an earlier"),
        ("annotations", {"image_id": 9}, r"annotations\[0\] has the image_id 9"),
        ("annotations", {"category_id": None}, r'annotations\[0\] has no "category_id"'),
        ("annotations", {"bbox": [1, 2, 3]}, "bbox must be 4 numbers"),
        ("annotations", {"bbox": [1, 2, 3, float("nan")]}, "bbox must be 4 numbers"),
    ],
)
def test_a_wrong_entry_is_named(document, tmp_path, section, change, expected):
    document[section][0].update(change)
    with pytest.raises(RecipeError, match=expected):
        read_coco(written(document, tmp_path), tmp_path)


@pytest.mark.parametrize(("text", "expected"), [("{", "not valid JSON.*line 1"), ("[]", "not COCO JSON")])
def test_another_kind_of_file_is_named(tmp_path, text, expected):
    (tmp_path / "coco.json").write_text(text)
    with pytest.raises(RecipeError, match=f"coco.json is {expected}"):
        read_coco(tmp_path / "coco.json", tmp_path)


def test_vgg_frcnn_trains_on_it_and_simulates_no_fault_unless_asked(document, tmp_path, command):
    own = [f"data.images='{tmp_path}'", f"data.annotations='{written(document, tmp_path)}'", "data.image_size=32"]
    own += ["+recipe=vgg_frcnn", "trainer.max_epochs=1", "precision=32-true", "guard=none", *QUIET_CPU]
    done = command(*own, "hydra.run.dir=out")
    assert done.status == 0
    assert "0 of 1" in done.out and "No fault is simulated" in done.out and "Simulated fault" not in done.out
    assert torch.load("out/checkpoints/last.ckpt")["DetectionData"]["class_names"] == ["cat", "dog"]

    asked = command(*own, "fault.rate=1")
    assert asked.status == 1 and "Simulated fault" in asked.out
