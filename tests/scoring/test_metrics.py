"""The metrics and the statistics, against scikit-learn, sacrebleu and SciPy on the same replies."""

import json
import random

import pytest
import sacrebleu
from scipy import stats
from sklearn import metrics
from trickletune.engine.inference.answers import Answer
from trickletune.engine.inference.scoring.evidence import clearly_beats, gain_interval, share_interval
from trickletune.engine.inference.scoring.grading import Case, confusion, grade, is_repeating, reply_limit
from trickletune.engine.inference.scoring.task import Task

LABELS = ("billing", "fault", "returns", "rare", "unused")


def graded(task, expected, answers):
    cases = [Case(prompt=[1], question="?", expected=text, reply_tokens=1) for text in expected]
    return grade(task, cases, [each if isinstance(each, Answer) else Answer(each) for each in answers])


@pytest.mark.parametrize("seed", range(8))
def test_accuracy_macro_f1_and_the_confusion_matrix_are_scikit_learns(seed):
    draw = random.Random(seed)
    expected = draw.choices([*LABELS[:4], "never taught"], [9, 5, 3, 1, 1], k=draw.randint(3, 80))
    given = [label if label in LABELS and draw.random() < 0.6 else draw.choice(LABELS) for label in expected]
    ours = graded(Task("label", LABELS), expected, [Answer("Well...", label=label) for label in given]).metrics
    assert ours["accuracy"] == pytest.approx(metrics.accuracy_score(expected, given))
    assert ours["macro_f1"] == pytest.approx(metrics.f1_score(expected, given, average="macro"))
    assert confusion(expected, given)[1] == metrics.confusion_matrix(expected, given).tolist()


def test_a_wordy_reply_is_judged_by_its_likeliest_label_and_also_as_written():
    answers = [
        Answer("I think it is a fault.", False, "fault"),
        Answer("Fault.", label="fault"),
        Answer("rare", label="rare"),
    ]
    ours = graded(Task("label", LABELS), ["fault", "FAULT", "billing"], answers).metrics
    assert (ours["accuracy"], ours["written_accuracy"], ours["known_label"], ours["stopped"]) == (
        2 / 3,
        1 / 3,
        2 / 3,
        2 / 3,
    )


def test_where_only_text_comes_back_an_invented_label_is_a_mistake():
    assert graded(Task("label", LABELS), ["fault", "fault"], ["fault\n", "faulty goods"]).are_right == [True, False]


def test_chrf_is_sacrebleus():
    expected = ["The tide turns at noon.", "Mind the boom, lad!", "\u6f6e\u304c\u5909\u308f\u308b", "Aye."]
    given = ["The tide will turn by noon", "Watch out.", "\u6f6e\u304c\u6e80\u3061\u308b", ""]
    ours = graded(Task("text"), expected, [f"<think>\nHm.\n</think>\n\n{given[0]}", *given[1:]])
    assert ours.metrics["chrf"] == pytest.approx(sacrebleu.corpus_chrf(given, [expected]).score)
    each = [sacrebleu.sentence_chrf(one, [other]).score / 100 for one, other in zip(given, expected, strict=True)]
    assert ours.credits == pytest.approx(each)
    assert (ours.metrics["words"], ours.metrics["expected_words"]) == (9 / 4, 11 / 4)


def test_a_number_is_right_however_it_is_written():
    expected = ["So 2 + 3 = 5\n#### 1,200"] * 4
    given = ["It costs $1200.00.", "First 7, then \\boxed{1200} in 3 steps", "1,201", "No idea."]
    ours = graded(Task("number"), expected, given)
    assert ours.are_right == [True, True, False, False]
    assert ours.metrics["accuracy"] == metrics.accuracy_score([1200] * 4, [1200, 1200, 1201, 0])


def test_json_is_judged_whole_by_its_keys_and_field_by_field():
    given = [
        '```json\n{"paid": true, "count": 2.0}\n```',
        '{"count": 2, "paid": 1}',
        '{"count": 2}',
        '{"count": 2, "paid": true',
    ]
    ours = graded(Task("json"), [json.dumps({"count": 2, "paid": True})] * 4, given)
    expected = {"accuracy": 0.25, "valid": 0.75, "right_keys": 0.5, "field:count": 0.75, "field:paid": 0.25}
    assert expected.items() <= ours.metrics.items()
    assert ours.credits == [1, 0.5, 0.5, 0]


def test_tool_calls_are_judged_by_name_and_arguments_and_by_not_calling():
    def call(name, **arguments):
        return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"

    expected = [call("tide", port="Hull", day=1)] * 4 + ["Good day."] * 2
    given = [
        call("tide", day=1, port="Hull"),
        call("tide", port="Leith", day=1),
        call("wind"),
        "At noon.",
        "Hi",
        call("tide"),
    ]
    shares = {"accuracy": 1 / 3, "right_name": 0.5, "right_arguments": 0.25, "no_needless_call": 0.5}
    assert shares.items() <= graded(Task("tools"), expected, given).metrics.items()


def test_a_loop_counts_as_repetition_unless_the_expected_reply_has_one():
    loop, prose = (
        "I am the captain. " * 6,
        "The lamp was lit at dusk, and the wind rose from the west until the glass fell.",
    )
    assert (is_repeating(loop), is_repeating(prose), is_repeating("ha " * 10)) == (True, False, False)
    assert graded(Task("text"), [prose, loop], [loop, loop]).metrics["repeating"] == 0.5


def test_one_very_long_expected_reply_does_not_set_the_limit():
    assert reply_limit([20] * 99 + [5000], Task("text")) == 38
    assert reply_limit([5000], Task("text")) == 1024
    assert reply_limit([2], Task("number")) == 195


@pytest.mark.parametrize(("right", "examples"), [(0, 1), (3, 3), (7, 8), (0, 40), (91, 100), (1999, 2000)])
def test_the_interval_of_an_accuracy_is_wilsons(right, examples):
    assert share_interval(right, examples) == pytest.approx(
        stats.binomtest(right, examples).proportion_ci(method="wilson")
    )


@pytest.mark.parametrize("pairs", [2, 3, 5, 6, 9, 100])
def test_the_interval_of_a_gain_is_students(pairs):
    draw = random.Random(pairs)
    before, after = ([draw.random() for _ in range(pairs)] for _ in range(2))
    assert gain_interval(before, after) == pytest.approx(stats.ttest_rel(after, before).confidence_interval(), abs=1e-3)


def test_a_clear_win_is_one_by_the_exact_sign_test():
    for wins, losses in [(wins, losses) for wins in range(1, 15) for losses in range(8)] + [(1050, 950), (1010, 990)]:
        one, other = [True] * wins + [False] * losses + [True, False], [False] * wins + [True] * losses + [True, False]
        assert clearly_beats(one, other) == (stats.binomtest(wins, wins + losses, alternative="greater").pvalue < 0.05)
    assert not clearly_beats([True], [True])
