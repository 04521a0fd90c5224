"""Build a directory for `comodal reproduce alignxpert --retrieval` from Flickr8k's SigLIP vectors.

    COMODAL_DATA=... python benchmarks/quality/flickr_prompts.py OUTPUT_DIRECTORY

A model wrote the prompts and their patterns. A photo answers a prompt if one of its five captions matches.
"""

import os
import shutil
import sys
from pathlib import Path

import numpy as np
import polars as pl

import comodal

# By subject, the words that show it in a caption.
IMAGE_SUBJECTS = {
    "a bicycle": "bikes?|bicycles?|bicyclists?|cyclists?|bmx",
    "a beach": "beach",
    "a swimming pool": "pool",
    "a ball": "balls?",
    "a baby": "baby|babies|toddlers?|infant",
    "a mountain": "mountains?",
    "a street": "streets?",
    "a crowd": "crowds?|crowded",
    "a skateboarder": r"skateboard\w*",
    "a surfer": r"surfers?|surfs|surfing|surfboard\w*",
    "a rock climber": "climbers?|rock.climb\\w*",
    "a soccer game": "soccer",
    "a football game": "football",
    "a forest": "forest|woods|wooded",
    "a boat": "boats?|canoe|kayak|raft",
    "a car": "cars?",
    "a playground": "playground|swings?|slide",
    "a black dog": "black dogs?",
    "a brown dog": "brown dogs?",
    "someone in a red shirt": "red (t-)?shirt",
    "someone in a blue shirt": "blue (t-)?shirt",
    "something yellow": "yellow",
    "something pink": "pink",
    "someone wearing a hat": "hats?|caps?",
    "someone wearing sunglasses": "sunglasses",
    "a jump": r"jump\w*|leap\w*",
}
TEXT_SUBJECTS = {
    "a dog": "dogs?|pupp(y|ies)",
    "a child": "child|children|kids?|boys?|girls?|baby|toddlers?",
    "a man": "man|men",
    "a woman": "woman|women|lady|ladies",
    "water": "water|ocean|lake|river|pool|waves?",
    "snow": "snow|snowy",
    "grass": "grass|grassy|lawn",
    "sand": "sand|sandy|beach",
    "a building": "buildings?",
    "a tree": "trees?",
}

data_directory, output_directory = Path(os.environ["COMODAL_DATA"]), Path(sys.argv[1])
captions = (
    pl.read_csv(data_directory / "media/flickr8k/captions.csv")
    .group_by(id=pl.col("image").str.strip_suffix(".jpg"))
    .agg(captions=pl.col("caption").str.join(" | "))
)
for split in ("train", "test"):
    (split_directory := output_directory / split).mkdir(parents=True, exist_ok=True)
    for path in (data_directory / "vectors/flickr8k-siglip" / split).glob("*.npy"):
        shutil.copyfile(path, split_directory / path.name)
    items = pl.read_csv(data_directory / "vectors/flickr8k" / split / "items.csv")
    items = items.head(len(np.load(split_directory / "image.npy")))
    items.join(captions, "id", "left", maintain_order="left").write_csv(split_directory / "items.csv")

prompts = [(f"a photo of {subject}", 1, 1, words) for subject, words in IMAGE_SUBJECTS.items()]
for subject, words in TEXT_SUBJECTS.items():
    prompts += [
        (f"this photo has {subject}", 2, 1, words),
        (f"this photo does not have {subject}", 2, 0, words),
    ]
queries = pl.DataFrame(prompts, ["text", "table", "relevant_value", "pattern"], orient="row").with_columns(
    relevant_column=pl.lit("captions"), pattern=pl.format(r"\b({})\b", "pattern")
)
queries.write_csv(output_directory / "queries.csv")
comodal.encode(
    output_directory / "queries.csv",
    encoder="google/siglip-base-patch16-224",
    text_column="text",
    output=output_directory / "queries.npz",
    force=True,
)
