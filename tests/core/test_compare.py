"""The one comparison of settings."""

from distrl.core.compare import DIGEST_MARK, Difference, differences, in_words


def test_keys_of_one_side_are_listed_only_if_nothing_else_differs():
    assert differences({"a": 1, "b": 1}, {"a": 2, "c": 1}) == [Difference("a", 1, 2)]
    assert differences({"a": 1, "b": 1}, {"a": 1}) == [Difference("b", 1, "absent")]


def test_a_missing_key_has_its_default_and_an_unknown_one_counts_only_if_strict():
    ours = {"same": "1", "other": "2", "unknown": "3", f"f.{DIGEST_MARK}": "'x'"}
    defaults = {"same": "1", "other": "1"}
    assert differences(ours, {}, defaults) == [("other", "2", "1")]
    assert differences({}, ours, defaults, is_strict=True) == [("other", "1", "2"), ("unknown", "not set", "3")]


def test_a_whole_number_equals_its_float_but_not_inside_quotes():
    assert not differences({"a": "(1, {'b': 2.0})"}, {"a": "(1.0, {'b': 2})"})
    assert differences({"a": "1.05"}, {"a": "15"})
    assert differences({"a": "'Env-1.0'"}, {"a": "'Env-1'"})


def test_words_name_both_values_and_count_the_rest():
    found = differences(dict.fromkeys("abc", 1), dict.fromkeys("abc", 2))
    assert in_words(found, "there", most=1) == "a is 1 here and 2 there; and 2 more"
