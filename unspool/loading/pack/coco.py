"""COCO's JSON, as a table with a row for each image."""

import json
from collections import defaultdict
from typing import Any

from unspool.common.errors import InputError
from unspool.loading.pack.tables import Row, Table


def read_coco(data: bytes, name: str) -> Table:
    try:
        return _as_table(json.loads(data), name)
    except KeyError as error:
        raise InputError(f"{name} is not in COCO's format: {error} is missing.") from error
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{name} is not in COCO's format: {error}.") from error


def _as_table(coco: dict[str, Any], name: str) -> Table:
    categories = sorted(coco.get("categories", ()), key=lambda category: category["id"])
    labels = {category["id"]: label for label, category in enumerate(categories)}
    annotations, by_image = coco.get("annotations", ()), defaultdict(list)
    for annotation in annotations:
        by_image[annotation["image_id"]].append(annotation)
    kinds = {kind for annotation in annotations for kind, value in annotation.items() if value}
    rows = []
    for image in coco["images"]:
        own, values = by_image.pop(image["id"], []), {"image_id": image["id"]}
        if "bbox" in kinds:
            objects = [annotation for annotation in own if annotation.get("bbox")]
            if unknown := {annotation["category_id"] for annotation in objects} - labels.keys():
                raise ValueError(f"the category {unknown.pop()!r} is used but not listed")
            values["boxes"] = [[x, y, x + width, y + height] for x, y, width, height in (o["bbox"] for o in objects)]
            values["labels"] = [labels[annotation["category_id"]] for annotation in objects]
            values["category_ids"] = [annotation["category_id"] for annotation in objects]
            values["iscrowd"] = [int(annotation.get("iscrowd", 0)) for annotation in objects]
        if "caption" in kinds:
            values["captions"] = [annotation["caption"] for annotation in own if "caption" in annotation]
        rows.append(Row(f"{name}, image {image['id']}", image["file_name"], None, values))
    doubts = [f"{name} has annotations for {len(by_image):,} image id(s) that it does not list."] * bool(by_image)
    if dropped := sorted(kinds & {"segmentation", "keypoints", "segments_info"}):
        doubts.append(f"The {' and '.join(dropped)} in {name} is not packed. Give masks as images, with --masks.")
    return Table(name, rows, False, False, [str(category["name"]) for category in categories], doubts)
