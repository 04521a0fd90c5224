"""Load a gallery into Qdrant, and get the ranking that `search` gives.

    python examples/load_into_qdrant.py

It needs `pip install qdrant-client`, and uses its local mode. For a server, pass its URL to QdrantClient.
"""

import numpy as np
from qdrant_client import QdrantClient, models
from sklearn.datasets import load_digits

import comodal

pixels = load_digits().data
tops, bottoms = pixels[:, :32], pixels[:, 32:]
space = comodal.fit({"top": tops[:1500], "bottom": bottoms[:1500]}, method="linear")
gallery = comodal.View(bottoms[1500:], [f"digit-{index}" for index in range(1500, len(pixels))])
queries = tops[1500:1520]

# With a role, the inner product is the score of `search`. Cosine would rescale the hub penalty.
vectors = space.transform("bottom", gallery, role="gallery")
client = QdrantClient(":memory:")
client.create_collection("bottoms", models.VectorParams(size=vectors.shape[1], distance=models.Distance.DOT))
payloads = [{"item": item} for item in gallery.ids]
client.upload_collection("bottoms", vectors, payloads, ids=range(len(gallery)))

for query, vector in zip(queries, space.transform("top", queries, role="query"), strict=True):
    points = client.query_points("bottoms", vector, limit=10).points
    expected = space.search({"top": query}, {"bottom": gallery})
    assert [point.payload["item"] for point in points] == expected["item"].to_list()
    np.testing.assert_allclose([point.score for point in points], expected["score"], atol=1e-5)
print(f"Qdrant and search agree on the ten best items of all {len(queries)} queries.")
