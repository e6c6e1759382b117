from types import SimpleNamespace

import pytest

from banditfleet_core.registry import Setting, settings_of


def modules(**types):
    return {
        name: SimpleNamespace(__file__=f"{name}.py", SETTINGS={"rate": Setting(each, 1, "a rate.")})
        for name, each in types.items()
    }


def test_files_may_share_a_setting():
    assert settings_of(modules(a=int, b=int), [])["rate"].description == "a: a rate. b: a rate."


@pytest.mark.parametrize(("types", "taken"), [({"a": int, "b": float}, []), ({"b": int}, ["rate"])])
def test_a_setting_has_one_meaning(types, taken):
    with pytest.raises(TypeError, match=r"b\.py: rate already has another meaning"):
        settings_of(modules(**types), taken)
