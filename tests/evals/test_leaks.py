"""The search for copies of held-out text and for quoted items."""

import json
import random
from string import ascii_lowercase

import numpy as np
import pytest

from mixlab.data.reading.records import Document
from mixlab.data.sources.recall import recall_documents
from mixlab.evals.items import Item, Task
from mixlab.evals.leaks import ngrams
from mixlab.evals.leaks.items import ItemIndex
from mixlab.evals.leaks.texts import TextIndex

RNG = random.Random(0)
WORDS = ["".join(RNG.choices(ascii_lowercase, k=RNG.randint(2, 8))) for _ in range(3000)]
ZIPF = [1 / rank for rank in range(1, len(WORDS) + 1)]


@pytest.fixture(autouse=True)
def seeded():
    RNG.seed(1)


def prose(words):
    return " ".join(RNG.choices(WORDS, ZIPF, k=words))


def edited(text, share):
    words = text.split(" ")
    for place in RNG.sample(range(len(words)), max(1, int(share * len(words)))):
        words[place] = RNG.choice(WORDS)
    return " ".join(words)


def left_of(held_out, trained):
    index = TextIndex([[Document(str(n), text) for n, text in enumerate(held_out)]])
    halves = index.search(trained[::2]).merge(index.search(trained[1::2]))
    return {int(document.id): document.text for document in index.without_copies(halves)[0]}


COPIES = {
    "a final newline": lambda text: [text + "\n"],
    "a date line": lambda text: [f"Fetched on day {RNG.random()}\n{text}"],
    "other case and wrapping": lambda text: [text.upper().replace(" ", "\n  ")],
    "one word in twenty": lambda text: [edited(text, 0.05)],
    "inside a long document": lambda text: [f"{prose(2000)} {text} {prose(50)}"],
    "most of it": lambda text: [text[: len(text) * 3 // 4]],
    "in paragraphs": lambda text: [text[n : n + 400] for n in range(0, len(text), 400)],
}


@pytest.mark.parametrize("copy", COPIES.values(), ids=COPIES)
def test_near_copies_of_held_out_documents_are_found_and_the_others_stay(copy):
    held_out = [prose(RNG.randint(40, 600)) for _ in range(150)]
    trained = [each for text in held_out[:100] for each in (*copy(text), prose(200))]
    left = left_of(held_out, trained)
    assert len(left.keys() & range(100)) <= 2
    assert [left[n] for n in range(100, 150)] == held_out[100:]


@pytest.mark.parametrize(
    "make",
    [
        lambda: "".join(RNG.choices(ascii_lowercase, k=300)),
        lambda: "".join(RNG.choices("ACGT", k=300)),
        lambda: "".join(map(chr, RNG.choices(range(0x4E00, 0x5000), k=120))),
        lambda: f"{RNG.randrange(10**6)}+{RNG.randrange(10**6)}",
    ],
    ids=["letters", "bases", "chinese", "tiny"],
)
def test_text_without_words_is_searched_too(make):
    held_out = [make() for _ in range(20)]
    trained = [make() for _ in range(500)] + [f" {text}\n" for text in held_out[:10]]
    assert left_of(held_out, trained).keys() == {*range(10, 20)}


def test_a_page_that_is_held_out_many_times_is_still_a_copy():
    page = prose(150)
    fetched = [f"Fetched on day {day}\n{page}" for day in range(30)]
    assert left_of([*fetched[:10], prose(150)], fetched[10:]).keys() == {10}


def form_letter(header):
    return f"{header} Dear {prose(2)}, {header[:90]} {prose(25)} Yours, {prose(2)}"


def story(_):
    people, places = ("Mary", "John", "Sandra", "Daniel"), ("kitchen", "garden", "office", "hall")
    verbs = ("went to", "moved to", "ran to")
    pick = RNG.choice
    return " ".join(f"{pick(people)} {pick(verbs)} the {pick(places)}." for _ in range(12))


def lookup(_):
    return recall_documents(16, 900, 1, [RNG.randrange(2**31)]).tobytes().decode()


@pytest.mark.parametrize("make", [form_letter, story, lookup])
def test_documents_that_only_share_a_template_stay(make):
    header = prose(50)
    held_out, trained = ([make(header) for _ in range(count)] for count in (100, 2000))
    left = left_of(held_out, trained)
    assert sum(left.get(n) == text for n, text in enumerate(held_out)) >= 99


def test_a_long_document_loses_only_its_copied_passages():
    licence, own = prose(700), prose(3000)
    (left,) = left_of([f"{own}\n{licence}"], [f"{prose(3000)}\n{licence}"]).values()
    assert left.startswith(own[:-1200])
    assert licence[1200:1300] not in left
    assert licence[-100:] not in left


def test_a_copy_is_found_wherever_a_long_text_is_cut_into_blocks(monkeypatch):
    monkeypatch.setattr(ngrams, "BLOCK", 5000)
    held_out = [prose(100) for _ in range(60)]
    assert left_of(held_out, [" ".join(f"{prose(37)} {text}" for text in held_out)]) == {}


def test_equal_runs_hash_alike_at_any_offset():
    text = RNG.randbytes(50)
    alone, inside = ngrams.NGrams(text).hashes(24), ngrams.NGrams(b"abc" + text).hashes(24)
    assert (len(set(alone)), np.array_equal(alone, inside[3:])) == (27, True)
    assert len(ngrams.NGrams(b"short").hashes(24)) == 0


def asked(question, answer, context=""):
    return Item(context=context, question=f"Question: {question}\nAnswer:", answers=(f" {answer}",))


def quoted(items, texts):
    return ItemIndex({"": Task(judge="text", items=tuple(items))}).search(texts)


QUOTES = {
    "plain": lambda q, a: f"{q} {a}",
    "labelled": lambda q, a: f"**Q:** {q.upper()}\n\n**A:** {a}.",
    "json": lambda q, a: json.dumps({"answer": a, "question": q}),
    "a word changed": lambda q, a: f"{edited(q, 0)} {a}",
    "worked out": lambda q, a: f"{q}\n{prose(40)}\n#### {a}",
}


@pytest.mark.parametrize("quote", QUOTES.values(), ids=QUOTES)
def test_an_item_is_found_where_its_question_and_answer_stand_together(quote):
    pairs = [(f"{prose(RNG.randint(16, 40))}?", f"z{n}") for n in range(200)]
    texts = [f"{prose(100)}\n{quote(*pair)}\n{prose(100)}" for pair in pairs[:100]]
    texts += [f"{prose(100)}\n{question}\n{prose(100)}" for question, _ in pairs[100:150]]
    texts += [text for pair in pairs[150:] for text in pair]
    found = quoted([asked(*pair) for pair in pairs], texts)
    assert (len(found) >= 98, found <= {*range(100)}) == (True, True)


def sum_of(a, b):
    return f"{a} + {b} =", str(a + b)


def word_problem(a, b):
    name = WORDS[(a * b) % 40]
    question = (
        f"{name} had {a} apples in a basket and then bought {b} more at the market on the way "
        f"home. How many apples does {name} have in the basket now?"
    )
    return question, str(a + b)


def fact(a, b):
    return f"The capital of {WORDS[a]}{b} is", WORDS[b]


def yes_or_no(a, b):
    return f"Read the two numbers with care and say whether {a} is more than {b}.", "yes"


@pytest.mark.parametrize("make", [sum_of, word_problem, fact, yes_or_no])
def test_items_that_only_share_a_template_stay_and_their_short_copies_go(make):
    numbers = RNG.sample([(a, b) for a in range(60) for b in range(60)], 3000)
    pairs = [make(*each) for each in numbers]
    trained = [
        "\n".join(" ".join(pair) for pair in pairs[n : n + 50]) for n in range(100, 3000, 50)
    ]
    found = quoted([asked(*pair) for pair in pairs[:200]], trained)
    assert len(found & {*range(100)}) <= 1
    assert found >= {*range(100, 200)}


def test_a_passage_in_training_does_not_give_its_questions_away():
    passages = [prose(120) for _ in range(20)]
    pairs = [(f"{prose(9)}?", passage.split()[-3], passage) for passage in passages]
    for items in (
        [asked(question, answer, f"{passage}\n") for question, answer, passage in pairs],
        [Item(question=f"{passage} {q}", answers=(a,)) for q, a, passage in pairs],
    ):
        question, answer, passage = pairs[3]
        assert quoted(items, passages) == set()
        assert quoted(items, [f"{passage}\n{question} {answer}"]) == {3}


def test_choices_sentence_pairs_and_other_scripts():
    lettered = "Which river flows through the old town?\nA. the Arno\nB. the Tiber\nAnswer:"
    items = [
        Item(question=lettered, answers=(" A", " B"), credit=(0, 1)),
        Item(answers=("The cats annoy Tim.", "The cats annoys Tim."), credit=(1, 0)),
        Item(question="日本の首都はどこですか", answers=("東京",)),
        Item(question="a", answers=("the",)),
    ]
    texts = [
        "Which river flows through the old town? The Tiber.",
        "and so the cats annoy Tim, who leaves",
        "問題:日本の首都はどこですか。答え:東京です。",
        "a the",
    ]
    assert quoted(items, texts) == {0, 1, 2}
    assert (
        quoted(items, ["Which river flows through the old town?", "The cats annoys Tim."]) == set()
    )
