"""Simulated household scenes with known answers. A grammar generates the captions."""

import random
from dataclasses import dataclass

import polars as pl

from comodal.data.scenes import SCENE_SCHEMA
from comodal.errors import check_minimum


@dataclass(frozen=True)
class ObjectClass:
    """A label, and how the captions refer to it.

    Attributes:
        rooms: the keys of the `ROOMS` where it normally occurs.
        salience: the probability that a caption mentions it, up to three mentions a caption.
        synonyms: words that sometimes replace the label.
        companion: an unlabelled object that is often mentioned with it.
        hyponyms: narrower words, one for each of `rooms`.
        parent: a broader label that every scene with this one also has.
        requires: the label of another object that every scene with this one also has.
    """

    label: str
    rooms: str
    salience: float = 0.7
    synonyms: tuple[str, ...] = ()
    companion: str | None = None
    hyponyms: tuple[str, ...] = ()
    parent: str | None = None
    requires: str | None = None


ROOMS = {"l": "lounge", "k": "kitchen", "b": "bedroom", "s": "study", "w": "bathroom", "g": "garden"}
OBJECT_CLASSES = (
    ObjectClass("person", "lkbswg", 0.8, ("adult",)),
    ObjectClass("dog", "lkg", 0.9, ("hound",), "leash", parent="animal"),
    ObjectClass("cat", "lbs", 0.9, ("kitty",), "collar", parent="animal"),
    ObjectClass("rabbit", "gb", 0.9, ("bunny",), "hutch", parent="animal"),
    ObjectClass("couch", "ls", 0.8, ("sofa",), "cushion", parent="furniture"),
    ObjectClass("chair", "lksg", 0.4, parent="furniture"),
    ObjectClass("bed", "b", 0.8, companion="pillow", parent="furniture"),
    ObjectClass("desk", "sb", 0.6, companion="drawer", parent="furniture"),
    ObjectClass("coffee table", "l", 0.6, parent="furniture"),
    ObjectClass("cup", "kls", 0.6, ("mug",), "saucer"),
    ObjectClass("kettle", "k", 0.6, parent="appliance"),
    ObjectClass("refrigerator", "k", 0.7, ("fridge",), "magnet", parent="appliance"),
    ObjectClass("stove", "k", 0.7, ("cooker",), "pan", parent="appliance"),
    ObjectClass("washing machine", "kw", 0.8, companion="basket", parent="appliance"),
    ObjectClass("apple", "kg", 0.6, parent="fruit"),
    ObjectClass("banana", "ks", 0.6, parent="fruit"),
    ObjectClass("orange", "kl", 0.6, parent="fruit"),
    ObjectClass("television", "lb", 0.7, ("tv",), "cable"),
    ObjectClass("laptop", "slb", 0.8, ("computer",), "charger"),
    ObjectClass("book", "slb", 0.5, companion="bookmark"),
    ObjectClass("lamp", "lbs", 0.4),
    ObjectClass("rug", "lbw", 0.5, ("carpet",)),
    ObjectClass("teddy bear", "bl", 0.9, companion="ribbon"),
    ObjectClass("alarm clock", "b", 0.7),
    ObjectClass("sink", "wk", 0.7, ("basin",), "tap"),
    ObjectClass("bathtub", "w", 0.8, ("tub",), "sponge"),
    ObjectClass("towel", "wk", 0.5),
    ObjectClass("mirror", "wb", 0.5),
    ObjectClass("plant", "gwk", 0.7, companion="pot", hyponyms=("rosebush", "fern", "herb")),
    ObjectClass("tool", "gks", 0.7, hyponyms=("spade", "whisk", "stapler")),
    ObjectClass("bicycle", "g", 0.9, ("bike",), "helmet", requires="person"),
    ObjectClass("watering can", "g", 0.8, requires="plant"),
    ObjectClass("ball", "gl", 0.6),
    ObjectClass("light switch", "lkbsw", 0.0),
    ObjectClass("skirting board", "lbs", 0.0),
)

_MENTIONED_PARENTS = ("animal", "appliance", "fruit")  # "furniture" is not a count noun
_ADJECTIVES = ("small", "large", "old", "new", "white", "black", "brown", "grey", "pretty", "plain")
_PREFIXES = ("", "", "", "there is ", "a photo of ", "we can see ", "a view of ", "this shows ")
_CONNECTIVES = ("next to", "near", "and", "beside", "behind", "in front of", "close to")
_SUFFIXES = ("", "", "", " in the {}", " in a sunny {}", " in a tidy {}", " at night", " by the wall")


def simulate(n: int, seed: int = 0) -> pl.DataFrame:
    """Return `n` scenes with the columns id, labels and texts. About one in eight has no text."""
    check_minimum("n", n, 0)
    rng = random.Random(seed)
    rows = []
    for index in range(n):
        room = rng.choice("llkkbswg")
        objects = _sample_objects(room, rng)
        labels = {item.label for item in objects} | {item.parent for item in objects if item.parent}
        text_count = rng.choice((0, 1, 1, 2, 2, 2, 3, 3))
        texts = [_generate_caption(objects, room, rng) for _ in range(text_count)]
        rows.append((str(index), sorted(labels), texts))
    return pl.DataFrame(rows, schema=SCENE_SCHEMA, orient="row")


def list_true_relations() -> pl.DataFrame:
    """Return the ground truth of `simulate`, with the columns label, relation and name of `relations`.

    A label that the captions never mention has no row with the relation "name".
    """
    rows = [(parent, "name", parent) for parent in _MENTIONED_PARENTS]
    for item in OBJECT_CLASSES:
        names = [item.label] if item.salience else []
        rows += [(item.label, "name", name) for name in names]
        rows += [(item.label, "other name", name) for name in item.synonyms]
        rows += [(item.label, "narrower word", name) for name in item.hyponyms]
        if item.companion:
            rows.append((item.label, "companion", item.companion))
        if item.parent:
            rows.append((item.label, "broader label", item.parent))
            rows.append((item.parent, "narrower label", item.label))
            rows += [(item.parent, "narrower word", name) for name in (*names, *item.synonyms)]
    return pl.DataFrame(rows, schema=["label", "relation", "name"], orient="row").sort(pl.all())


def _sample_objects(room: str, rng: random.Random) -> list[ObjectClass]:
    """Sample up to four objects of `room`, sometimes one of any room, and the objects that they require."""
    candidates = [item for item in OBJECT_CLASSES if room in item.rooms]
    objects = rng.sample(candidates, rng.randint(1, 4))
    outlier = rng.choice(OBJECT_CLASSES)
    if rng.random() < 0.15 and outlier not in objects:
        objects.append(outlier)
    required_labels = {item.requires for item in objects}
    return objects + [
        item for item in OBJECT_CLASSES if item.label in required_labels and item not in objects
    ]


def _generate_caption(objects: list[ObjectClass], room: str, rng: random.Random) -> str:
    salient = [item for item in objects if rng.random() < item.salience]
    mentions = [_generate_mention(item, room, rng) for item in rng.sample(salient, min(len(salient), 3))]
    if not mentions:
        return f"{_generate_noun_phrase(ROOMS[room], rng).capitalize()}."
    text = rng.choice(_PREFIXES) + mentions[0]
    for mention in mentions[1:]:
        text += f" {rng.choice(_CONNECTIVES)} {mention}"
    return f"{text}{rng.choice(_SUFFIXES).format(ROOMS[room])}.".capitalize()


def _generate_mention(item: ObjectClass, room: str, rng: random.Random) -> str:
    noun = item.label
    if item.synonyms and rng.random() < 0.3:
        noun = rng.choice(item.synonyms)
    elif item.hyponyms and room in item.rooms and rng.random() < 0.55:
        noun = item.hyponyms[item.rooms.index(room)]
    elif item.parent in _MENTIONED_PARENTS and rng.random() < 0.1:
        noun = item.parent
    mention = _generate_noun_phrase(noun, rng)
    if item.companion and rng.random() < 0.35:
        connective = rng.choice(("with", "with", "and", "by"))
        mention += f" {connective} {_generate_noun_phrase(item.companion, rng)}"
    return mention


def _generate_noun_phrase(noun: str, rng: random.Random) -> str:
    words = f"{rng.choice(_ADJECTIVES)} {noun}" if rng.random() < 0.35 else noun
    indefinite_article = "an" if words[0] in "aeiou" else "a"
    return f"{'the' if rng.random() < 0.3 else indefinite_article} {words}"
