"""Write a synthetic COCO instances file of a given size, laid out like the official one.

python benchmarks/inputs_coco.py coco-400mb.json --megabytes 400
"""

import argparse
import json
import random
from pathlib import Path

CATEGORIES = 80
OBJECTS_AN_IMAGE = 7


def write_coco(path: Path, megabytes: float, seed: int = 0) -> None:
    """Outlines of 25 points on average make an annotation about 530 bytes, as in COCO 2017."""
    rng = random.Random(seed)
    outlines = [
        json.dumps([[round(rng.uniform(0, 640), 2) for _ in range(2 * rng.randint(5, 45))]])
        for _ in range(1000)
    ]
    count = round(megabytes * 1e6 / (OBJECTS_AN_IMAGE * 533 + 85))
    images = [{"id": n, "file_name": f"{n:012}.jpg", "height": 480, "width": 640} for n in range(count)]
    categories = [{"id": n + 1, "name": f"class {n}", "supercategory": "thing"} for n in range(CATEGORIES)]
    with path.open("w", encoding="utf-8") as file:
        file.write(
            f'{{"info": {{"description": "synthetic"}}, "images": {json.dumps(images)}, "annotations": ['
        )
        for index in range(count * OBJECTS_AN_IMAGE):
            file.write(
                f'{", " if index else ""}{{"segmentation": {rng.choice(outlines)}, '
                f'"area": {rng.uniform(1, 9e4)}, "iscrowd": 0, "image_id": {rng.randrange(count)}, '
                f'"bbox": [199.84, 200.46, 77.71, 70.88], "category_id": {rng.randint(1, CATEGORIES)}, '
                f'"id": {index}}}'
            )
        file.write(f'], "categories": {json.dumps(categories)}}}')


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path)
    parser.add_argument("--megabytes", type=float, default=400)
    arguments = parser.parse_args()
    write_coco(arguments.path, arguments.megabytes)
