"""The identity of an encoder, which views and spaces record, and the comparison of two.

An identity is a JSON object with these keys. Only the first three are in a file of format 1.

- model, modality: a hub name or a directory, and "image", "audio" or "text".
- fingerprint: a hash of the weights, the pooling, the preprocessing and both prompts. In format 1 it covers
  only the weights and the pooling.
- format_1_fingerprint: the fingerprint that format 1 gave the same vectors. Prompted vectors have none.
- declared: true if the vectors were made elsewhere, and the user named the model.
- revision: the model's commit, if it came from the hub.
- prompts, role: the prefix of a "query" and of a "document", and which of the two the vectors have.
- layers: only for vectors with layer features. The first "standard_width" columns are the standard vector,
  which is all that the fingerprint covers. Each of the following "blocks" has a layer, pooling and width.
"""

import shlex
from collections.abc import Mapping

type EncoderIdentity = Mapping[str, object]


def is_same_encoder(recorded: EncoderIdentity | None, other: EncoderIdentity | None) -> bool:
    """Return whether vectors of the two identities are comparable. The order does not matter.

    The queries and the documents of one encoder are comparable. None, for no record, equals only None.
    """
    recorded, other = recorded or {}, other or {}
    return recorded.get("fingerprint") == other.get("fingerprint") or any(
        "fingerprint" in older and older["fingerprint"] == newer.get("format_1_fingerprint")
        for older, newer in ((recorded, other), (other, recorded))
    )


def format_encode_options(expected: EncoderIdentity, actual: EncoderIdentity) -> str:
    """Return the options of `comodal encode` that give vectors of `expected` where it gave `actual`."""
    options = ["--encoder", str(expected.get("model"))]
    if "layers" in expected:
        options.append("--layers")
    prompts = expected.get("prompts")
    if prompts is None and "prompts" in actual and "declared" not in expected:
        prompts = {"document": ""}  # format 1 applied no prompt
    if isinstance(prompts, Mapping) and prompts != actual.get("prompts"):
        for role, prompt in prompts.items():
            options += [f"--{role}-prompt", prompt]
    return shlex.join(options)
