import random

import pytest

from comodal import ComodalError, ConceptGraph

# For each language: a conjunction, sentence templates, and each label's article and name.
LANGUAGES = {
    "English": (
        " and ",
        ["{}", "a photo of {} in the park", "there is {} here"],
        "a |hot dog,a |dog,an |elephant,a |fire hydrant,a |teddy bear,a |bear,"
        "a |new york taxi,a |bird of prey",
    ),
    "French": (
        " et ",
        ["{} dans la rue", "il y a {} sur la table", "on voit {} en ville"],
        "un |ours en peluche,une |brosse à dents,un |chien,une |pomme de terre,un |ours,"
        "une |pomme,un |feu rouge",
    ),
    "Russian": (
        " и ",
        ["{} на улице", "{} в парке", "здесь {}"],
        "|пожарный гидрант,|собака,|плюшевый мишка,|слон,|кошка",
    ),
    "Chinese": (
        "和",
        ["草地上有{}", "{}在房间里", "这是{}的照片"],
        "一头|大象,一只|长颈鹿,一只|狗,一个|热狗,一辆|自行车,一只|猫,一个|甜甜圈",
    ),
}


def learn_language(language, max_label_count, **settings):
    conjunction, templates, entries = LANGUAGES[language]
    articles = {name: article for article, name in (entry.split("|") for entry in entries.split(","))}
    rng = random.Random(0)
    scenes = []
    for _ in range(1000):
        labels = rng.sample(list(articles), rng.randint(1, max_label_count))
        text = rng.choice(templates).format(conjunction.join(articles[label] + label for label in labels))
        scenes.append({"labels": labels, "texts": [text]})
    return ConceptGraph(**settings).update(scenes)


@pytest.mark.parametrize("max_label_count", [1, 2])
@pytest.mark.parametrize("language", LANGUAGES)
def test_phrases_are_complete_and_have_no_article(language, max_label_count):
    graph = learn_language(language, max_label_count)
    labels = graph.counts.labels
    assert graph.words(k=1)["word"].to_list() == labels
    phrases = [label for label in labels if " " in label or (language == "Chinese" and len(label) > 1)]
    assert graph.labels(phrases, k=1)["label"].to_list() == phrases


def test_no_phrase_at_any_rank_has_an_article():
    words = learn_language("English", 2).words(k=100)["word"]
    assert not words.str.contains("^(a|an|the) ").any()


def test_phrases_can_be_disabled_when_learning_or_querying():
    word_graph = learn_language("English", 2, phrases=False)
    assert word_graph.words().equals(learn_language("English", 2).words(phrases=False))
    assert not word_graph.words()["word"].str.contains(" ").any()
    with pytest.raises(ComodalError, match="learned without"):
        word_graph.labels("hot dog")
