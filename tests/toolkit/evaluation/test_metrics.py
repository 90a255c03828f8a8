"""Replies as models and people spell them."""

from random import Random

import pytest

from leanvlm.evaluation.metrics import METRICS, as_number, contains, same_reply, words


def pairs(text):
    """Each is a reply, then after => the answer."""
    return [pair.split(" => ") for line in text.strip().splitlines() for pair in line.strip().split(" | ")]


RIGHT = """
    The make is Acme Optics. => acme optics | **Dog**. => dog | _dog_ => dog | The dog's bowl => dog | (B) => B
    Nandos => NANDO'S | Nando\u2019s => Nandos | the U.S. => US | C.W. Khoo => C W KHOO | Tshirt => T-shirt
    99 Speedmart => 99 SPEED MART | l'homme => homme | STRASSE => Straße | İSTANBUL => istanbul | cafe\u0301 => café
    ta\u00adble => table | C++. => C++ | It costs $. => $ | A4 paper => a4 | AB-123 => AB123 | B.Paris => B
    1,000 => 1000 | 1000 => 1,000 | 6 536 => 6536 | 1\u202f234,50 => 1234.5 | 1'000 => 1000 | 1,00,000 => 100000
    1.234,56 => 1,234.56 | 1.000.000 => 1000000 | 30.9 => 30.90 | 31 => 31.00 | .5 => 0.5 | 0,125 => 0.125
    \u22123 => -3 | \u20133 => -3 | -$5 => -5 | $-5 => -5 | +3 => 3 | - 3 apples => 3 | COVID-19 => 19 | -0.0 => 0
    RM30 => 30 | R30.90 => 30.90 | Rs.500 => 500 | 5kg => 5 | 53% => 53 | 1,2,3 => 2 | 1.5,2.5 => 2.5 | 3, 4 => 4
    It is...5 => 5 | 2018 100 => 100 | 09/03/18 100.00 => 100 | \u0663\u0660 => 30
    \uff11\uff0c\uff10\uff10\uff10 => 1000
    5/3/2018 => 05/03/2018 | 05.03.2018 => 5-3-2018 | March 5,2018 => March 5, 2018 | 18/11/2018 => 2018
    21MAR2018 => 21 Mar 2018 | 2018-11-18T10:00 => 2018-11-18 | 555 123 4567 => 555-123-4567 | at 09:30. => 9:30
    首都是北京。 => 北京 | 答案是B。 => B | 温度是-3度 => -3 | 共30元 => 30 | 3\uff0c5 => 5 | 東京タワーです => タワー
    서울입니다 => 서울 | นี่คือแมวดำ => แมว | यह काम है => काम | Это дождь. => ДОЖДЬ
"""
WRONG = """
    Woman => man | snow => no | Answer: B => A | A bus => US | cats => cat | a head => ahead | résumé => sum
    I'd say B => D | It's B => S | can't => can | U.S.A. => A | 3D => D | B12 => B | B12 => 12 | H2O => 2
    C => C++ | C# => C | O+ => O- | anything => $ | котёнок => кот | कामना => काम | कम => काम | किताब => ताब
    3 => -3 | -3 => 3 | \u22123 => 3 | -$5 => 5 | 3-5 => -5 | 5%-10% => -10 | 温度是-3度 => 3 | - 3 apples => -3
    1,000 => 1 | 1,000 => 100 | 1,000,000 => 1000 | 6 536 => 536 | 3.141 => 3141 | 1,234 => 1.234 | .5 => 5
    0.5 => 5 | 30,90 => 30 | 100 => 10 | 10 => 1.0 | 0042 => 42 | 10² => 102 | 1½ => 11 | 12 34 => 1234
    1/2 => 2 | 1/2 => 1.2 | 1.2 => 1/2 | 10:30 => 30 | 2018-11-18 => 11 | 2018-11-18 => 18-11-18 | 1.2.3 => 1.2
    11/12/2018 => 1/12/2018 | 05/03/2018 => 03/05/2018 | 十三 => 三 | 三十 => 三 | 南京 => 北京
    12345678901234567890 => 12345678901234567891
"""


def test_contains_takes_whole_words_and_numbers():
    assert [pair for pair in pairs(RIGHT) if not contains(*pair)] == []
    assert [pair for pair in pairs(WRONG) if contains(*pair)] == []
    assert contains("100\n200", "200")


def test_a_number_is_found_by_its_value_in_any_spelling():
    random = Random(0)
    for _ in range(300):
        cents = random.choice([-1, 1]) * random.randrange(1, 10 ** random.randint(1, 11))
        group, point = random.choice([",.", ".,", " ,", " .", "'.", ("", "."), ("", ",")])
        spelled = f"{cents / 100:,.2f}".translate({ord(","): group, ord("."): point})
        reply = random.choice(["{}", "It is {}.", "Total: {} EUR", "({})", "合计{}元"]).format(spelled)
        assert as_number(spelled) == cents / 100
        for other in (cents, -cents, cents * 10, cents * 100, cents + 1, cents % 1000, cents // 100 * 100):
            assert contains(reply, str(other / 100)) == (other == cents), (reply, other)


def test_a_word_is_found_only_whole():
    random = Random(0)
    for _ in range(300):
        answer, *said = ("".join(random.choices("aéжλ", k=random.randint(1, 3))) for _ in range(8))
        assert contains(random.choice([" ", ", ", "\n"]).join(said).upper(), answer) == (answer in said)


@pytest.mark.parametrize(
    ("metric", "right", "wrong"),
    [
        (
            "yesno",
            "_Yes_ => yes | 答案是no => no | \uff39\uff45\uff53 => yes",
            "nö => no | no\u0308 => no | eyes => yes",
        ),
        (
            "relaxed",
            '30,9 => 31 | 1.234,5 => 1234 | \u20133 => -3 | $-5 => -5 | 5 € => 5 | **53** => 53 | "Peru"! => peru',
            "10² => 102 | 3,5 => 35 | -$5 => 5 | 1,2,3 => 123 | 0,125 => 125 | C => C++",
        ),
    ],
    ids=["yesno", "relaxed"],
)
def test_the_other_metrics_read_alike(metric, right, wrong):
    assert [pair for pair in pairs(right) if not METRICS[metric].is_right(*pair)] == []
    assert [pair for pair in pairs(wrong) if METRICS[metric].is_right(*pair)] == []


def test_agreement_sees_signs_points_and_vowels():
    assert all(same_reply(*pair) for pair in pairs("1,000 kg => 1000kg | $5.0 => 5 | ? => ?"))
    differing = "-3 °C => 3 °C | 5.3 kg => 5-3 kg | की => का | + => - | 12345678901234567890 => 12345678901234567891"
    assert not any(same_reply(*pair) for pair in pairs(differing))


@pytest.mark.parametrize(
    ("reply", "answer", "score"),
    [
        ("<text><loc_12>Magnetic</text><br />FIELD", "\ufb01eld of a magnetic", 1),
        ("red red red", "red blue", 2 * 1 / (3 + 2)),
        ("one two", "one two six ten", 2 * 2 / (2 + 4)),
        ('<td class="wide">12<fcel>345', "345 and 12", 2 * 2 / (2 + 3)),
        ("if a < one and two > b", "one and two", 1),
        ("3.14 -2 1,000", "14.3 2 1000", 1 / 3),
        ("北京大学", "南京大学", 3 / 4),
        ("", "some words", 0),
        ("no", "ok", 0),
        ("", "", 1),
    ],
)
def test_words_is_the_f1_of_two_bags(reply, answer, score):
    assert words(reply, answer) == words(answer, reply) == pytest.approx(score)
