"""What makes two runs differ."""

from tfp_bdl._model import change_between


def prior(module, scale):
    return {"prior": {"module": module, "class_name": "Normal", "config": {"scale": scale}}}


def test_a_class_may_move_to_another_module_but_not_change_its_settings():
    assert change_between(prior("old", 1.0), prior("new", 1.0)) is None
    change = change_between(prior("old", 1.0), prior("new", 2.0))
    assert change == "in `prior`, Normal's scale=1.0 became 2.0"


def test_a_setting_that_is_called_module_is_compared():
    assert change_between({"a": {"module": 1}}, {"a": {"module": 2}})
