import pytest

from rlkit.experiment.config import OPTIONS, RunConfig
from rlkit.experiment.merging import merge


def test_settings_are_read_only_attributes_that_are_none_where_unset():
    config = RunConfig({"steps": 1e3, "lr": 0.1})
    assert (repr(config.steps), config.seed, config.values()) == ("1000", None, {"steps": 1000})
    assert (config.replace(steps=5).steps, config.steps) == (5, 1000)
    with pytest.raises(AttributeError):
        config.steps = 5


def test_none_reaches_a_part_only_where_it_is_a_value():
    config = RunConfig({"num_workers": 2, "backend": None, "worker_timeout": None, "seed": 1})
    assert config.keywords("workers") == {"num_workers": 2, "worker_timeout": None}


def test_it_knows_what_the_user_chose():
    config = merge({"num_envs": 8, "eval_every": 5}, {"env": "a", "eval_every": None})
    assert (config.given, config.num_envs, config.eval_every) == ({"env"}, 8, None)


@pytest.mark.parametrize("values", [{"horizon": 2.5}, {"capture": "no"}, {"env_kwargs": [1]}])
def test_a_value_of_the_wrong_type_is_named(values):
    with pytest.raises(TypeError, match=f"{next(iter(values))} must be"):
        RunConfig(values)


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("steps", "1e3", 1000),
        ("seconds", "2", 2.0),
        ("progress", "False", False),
        ("replay", "7", 7),
        ("eval_every", "none", None),
        ("env_kwargs", '{"g": 1}', {"g": 1}),
        ("info_metrics", "a, b", ("a", "b")),
        ("eval_wrappers", "none", []),
        ("wrappers", "", []),
    ],
)
def test_text_is_read_by_the_declared_type(name, text, value):
    assert repr(OPTIONS[name].read(text)) == repr(value)


def test_only_the_users_objects_have_no_flag():
    assert {name for name, option in OPTIONS.items() if option.parse is None} == {
        *("env", "preprocess_fn", "hooks", "compute_reward_fn", "eval_hooks"),
        *("callbacks", "loggers"),
    }
