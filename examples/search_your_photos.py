"""Search a folder of photos with a sentence, after learning from the photos that have captions.

    python examples/search_your_photos.py photos/ captions.csv "a dog on grass"

The table has the columns `image`, a path inside the folder, and `caption`. It needs the `media` extra.
"""

import argparse
from pathlib import Path

import comodal

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("folder", type=Path)
parser.add_argument("captions", type=Path)
parser.add_argument("query")
arguments = parser.parse_args()

try:
    photos = comodal.encode(arguments.folder)
    captions = comodal.encode(arguments.captions)
    space = comodal.Aligner().fit({"image": photos, "text": captions}).space_
    found = space.search(text=arguments.query, gallery={"image": photos}, k=5)
except (comodal.ComodalError, OSError) as error:
    raise SystemExit(f"error: {error}") from error

for photo, score in found.select("item", "score").rows():
    print(f"{score:.2f}  {arguments.folder / photo}")
