"""`simulate` takes a scenario's keys as keywords, and class objects in place of their names."""

import importlib
import os
import random
import subprocess
import sys

import pytest

from banditfleet import InputError, read_sweep, run, simulate, write_report
from banditfleet.scenario.keywords import HeldClasses, load_keywords
from banditfleet.scenario.loading import load
from banditfleet_core.usercode.fingerprint import fingerprint
from banditfleet_core.usercode.loading import UserModules
from tests.support.commands import small, write

KEYS = {"rounds": 20, "h": 3, "arms": [0.9, 0.5, 0.1], "machines": 3, "seed": 1}


def always(arm):
    class Always:
        def command(self, history):
            return arm

    return Always


class Last:
    def __init__(self, back=1):
        self.back = back

    def command(self, history):
        return history.arms - self.back

    def pull(self, command, history):
        return history.arms - self.back


def best_arms(sweep):
    return "".join(run.best_arm for run in sweep.runs)


def test_keywords_are_the_scenario_or_change_it():
    spelt_out = simulate(KEYS | {"machines": [{"id": "node", "count": 3}]}).runs
    assert simulate(**KEYS).runs == simulate(small(), **KEYS).runs == spelt_out
    sizes = simulate(**KEYS, vary={"machines": [3, 5]}).runs
    assert [len(run.machines) for run in sizes] == [3, 5]


TABLES = small(
    policy={"name": "ct-ucb", "alpha": 0.1},
    exclusion={"delta": 0.05, "check_every": 8},
    expect={"excluded": ["evil"], "caught_within": {"evil": 500}},
    telemetry={"topic": "shed/{id}"},
)


@pytest.mark.parametrize(
    ("key", "given", "expected"),
    [
        ("exclusion", {"rules": "none"}, {"delta": 0.05, "check_every": 8, "rules": "none"}),
        ("exclusion", {"delta": None, "check_every": 4, "trials": None}, {"check_every": 4}),
        ("exclusion", {}, TABLES["exclusion"]),
        ("expect", {"active": []}, TABLES["expect"] | {"active": []}),
        ("expect", {"excluded": ["good"], "caught_within": None}, {"excluded": ["good"]}),
        (
            "expect",
            {"excluded": None, "caught_within": {"good-1": 9}},
            {"caught_within": {"evil": 500, "good-1": 9}},
        ),
        ("expect", None, None),
        ("telemetry", {"decimals": 1}, {"topic": "shed/{id}", "decimals": 1}),
        ("policy", {"name": "kl-ucb"}, {"name": "kl-ucb"}),
        ("machines", [{"id": "evil"}, {"id": "new"}], [{"id": "evil"}, {"id": "new"}]),
    ],
)
def test_only_a_table_of_independent_settings_is_merged(key, given, expected, tmp_path):
    for scenario in write(tmp_path, TABLES), load(TABLES), TABLES:
        assert load_keywords(scenario, {key: given}).written.get(key) == expected
    assert load(TABLES).written == TABLES


def test_a_keyword_keeps_the_scenarios_own_rule_and_an_override_replaces_it(tmp_path):
    (tmp_path / "faint.py").write_text("def broken(:")
    scenario, none = (
        write(tmp_path, small(exclusion={"extra_rules": ["faint.py"]})),
        {"rules": "none"},
    )
    with pytest.raises(InputError, match=r"faint\.py"):
        simulate(scenario, exclusion=none)
    plan = load_keywords(scenario, {"exclusion": {"delta": 0.1}}, overrides={"exclusion": none})
    assert plan.written["exclusion"] == none


def test_columns_are_merged(tmp_path):
    (tmp_path / "log.csv").write_text("who,a,b\nx,0.1,0.9\ny,0.2,0.8\n")
    keys = {"trace": "log.csv", "rounds": 5, "h": 1, "columns": {"machine": "who", "reward": "a"}}
    plan = load_keywords(write(tmp_path, keys), {"columns": {"reward": "b"}})
    assert plan.written["columns"] == {"machine": "who", "reward": "b"}


def test_removing_a_key_that_is_not_there_changes_nothing_unless_it_is_misspelt():
    scenario = small(telemetry={}, exclusion={})
    assert load_keywords(scenario, {"exclusion": {"trials": None}}) == load(scenario)
    with pytest.raises(InputError, match='did you mean "trials"'):
        load_keywords(scenario, {"exclusion": {"trial": None}})


def test_a_class_stands_for_a_policy_or_an_attack():
    assert best_arms(simulate(**KEYS, policy=Last)) == "2"
    assert best_arms(simulate(**KEYS, policy={"name": Last, "options": {"back": 2}})) == "1"
    [only] = simulate(**KEYS, policy=always(0), overrides={"machines.node-2.noise": Last}).runs
    assert only.regret == pytest.approx(20 * 0.8)


def test_classes_of_one_name_are_kept_apart_also_in_a_folder(tmp_path):
    def sweep(*policies):
        return simulate(**KEYS, vary={"policy": policies}, out=tmp_path)

    sweep(always(2), always(1))
    assert best_arms(sweep("ct-ucb", always(2), always(1)))[1:] == "21"
    names = [cell.settings["policy"] for cell in read_sweep(tmp_path).cells]
    assert names == ["ct-ucb", "__main__:Always", "__main__:Always_2"]
    assert "this folder has no copy of it" in write_report(tmp_path).read_text()
    with pytest.raises(InputError, match="one of your modules or classes"):
        sweep("ct-ucb", always(0), always(2))


@pytest.mark.parametrize("wrap", [int, lambda arm: [arm], lambda arm: Last(arm)])
def test_a_class_from_a_factory_can_be_gained_in_any_place(wrap, tmp_path):
    def make(arm):
        held = wrap(arm)

        class Made:
            def command(self, history):
                return held[0] if isinstance(held, list) else getattr(held, "back", held)

        return Made

    def sweep(*arms):
        done, vary = [], {"policy": map(make, arms)}
        keys = KEYS | {
            "arms": [0.9, 0.5, 0.1, 0.1],
            "overrides": {"machines.node-1.policy": make(3)},
        }
        made = simulate(**keys, vary=vary, out=tmp_path, progress=lambda s: done.append(s.done))
        return done[0], best_arms(made), [cell.settings["policy"][9:] for cell in made.cells]

    assert sweep(0, 2) == (0, "02", ["Made", "Made_2"])
    assert sweep(0, 1, 2) == (2, "012", ["Made", "Made_4", "Made_2"])
    assert sweep(2, 1, 0) == (3, "210", ["Made_2", "Made_4", "Made"])
    with pytest.raises(InputError, match="Made_4, which --vary leaves out"):
        sweep(0, 2)


CONFIG = """
import functools
ARM, UNUSED = 0, 0
class Settings:
    arm = 0
settings = Settings()
def pick(): return ARM
cached, TABLE = functools.lru_cache(0)(pick), {"pick": pick, "tags": {"a", "b", "c"}}
"""


@pytest.fixture
def imported(tmp_path, monkeypatch):
    """Writes `mine.A` and a module `cfg`, and imports both as a script would."""

    def write_and_import(top, body, config_in="."):
        folder = tmp_path / config_in
        folder.mkdir(exist_ok=True)
        (folder / "cfg.py").write_text(CONFIG)
        source = f"{top}\nclass A:\n    def command(self, history): {body}"
        (tmp_path / "mine.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.syspath_prepend(folder)
        for name in "mine", "cfg":
            monkeypatch.delitem(sys.modules, name, raising=False)
        return importlib.import_module("mine").A, importlib.import_module("cfg")

    with UserModules().importable():  # so that no earlier scenario's modules are served
        pass
    yield write_and_import
    for name in "mine", "cfg":
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("top", "body"),
    [
        ("import cfg", "return cfg.ARM"),
        ("import cfg", "return cfg.pick()"),
        ("import cfg", "return cfg.cached()"),
        ("import cfg", "return cfg.settings.arm"),
        ("import cfg", "return getattr(cfg, 'arm'.upper())"),
        ("import cfg\ndef read(module): return module.ARM", "return read(cfg)"),
        ("import cfg\nALL = [cfg]", "return ALL[0].ARM"),
        ("from cfg import TABLE", "return TABLE['pick']()"),
        ("from cfg import settings", "return settings.arm"),
        ("", "import cfg; return cfg.ARM"),
        ("", "from cfg import ARM; return ARM"),
    ],
)
def test_a_class_is_played_with_the_changes_to_its_modules(top, body, imported, tmp_path):
    (policy, config), scenario = imported(top, body), write(tmp_path, small(rounds=10))
    assert HeldClasses(scenario).name(policy) == "mine:A"
    config.ARM = config.Settings.arm = 1
    assert best_arms(simulate(scenario, policy=policy)) == "1"


def test_a_real_run_refuses_a_class_that_differs_from_its_file(imported, tmp_path):
    policy, config = imported("import cfg", "return cfg.ARM")
    scenario = write(tmp_path, small(rounds=10))
    assert list(load_keywords(scenario, {"policy": policy}).classes) == ["mine:A"]
    config.ARM = 1
    with pytest.raises(InputError, match=r"policy: A, or something .* differs from its file"):
        run(scenario, overrides={"policy": policy}, out=tmp_path / "out")


@pytest.mark.parametrize(
    "member",
    [
        "@staticmethod\n    def arm(): return cfg.ARM",
        "@classmethod\n    def arm(cls): return cfg.ARM",
        "@property\n    def arm(self): return cfg.ARM",
        "@functools.cached_property\n    def arm(self): return cfg.ARM",
        "arm = functools.partial(cfg.pick)",
    ],
)
def test_every_kind_of_member_is_followed(member, imported, tmp_path):
    policy, config = imported("import cfg, functools", f"return 0\n    {member}")
    scenario = write(tmp_path, small())
    assert HeldClasses(scenario).name(policy) == "mine:A"
    config.ARM = 1
    assert HeldClasses(scenario).name(policy) == "__main__:A"


def test_a_module_that_lies_elsewhere_may_have_changed_too(imported, tmp_path):
    policy, config = imported("import cfg", "return cfg.ARM", config_in="elsewhere")
    config.ARM = 1
    assert best_arms(simulate(write(tmp_path, small(rounds=10)), policy=policy)) == "1"


def test_only_the_attributes_that_the_code_names_count(imported, tmp_path):
    policy, config = imported("import cfg", "return cfg.ARM")
    scenario, out = write(tmp_path, small(rounds=10)), tmp_path / "out"
    config.UNUSED = 1
    assert HeldClasses(scenario).name(policy) == "mine:A"
    config.ARM = 1
    simulate(scenario, policy=policy, out=out)
    config.UNUSED = 2
    assert best_arms(simulate(scenario, policy=policy, out=out, runs=2)) == "11"
    config.ARM = 2
    with pytest.raises(InputError, match="one of your modules or classes"):
        simulate(scenario, policy=policy, out=out, runs=2)


def test_another_process_gets_the_same_fingerprint(imported, tmp_path):
    policy, _ = imported("", "import cfg; return cfg.TABLE, cfg.settings, cfg.cached")
    script = (
        "from banditfleet_core.usercode.fingerprint import fingerprint; import mine\n"
        "print(fingerprint(mine.A, plain_data_only=True).hex())"
    )
    env = os.environ | {"PYTHONHASHSEED": "1"}
    theirs = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=env)
    assert theirs.decode().strip() == fingerprint(policy, plain_data_only=True).hex()


def test_a_class_beside_the_scenario_goes_by_name_while_its_file_gives_it(tmp_path, monkeypatch):
    source = "class Fixed:\n    ARM = 1\n    def command(self, history): return self.ARM"
    (tmp_path / "fixed_arm.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    fixed = importlib.import_module("fixed_arm").Fixed
    scenario = write(tmp_path, small(rounds=10))
    try:
        sweep = simulate(scenario, policy=fixed, out=tmp_path / "out")
        assert (best_arms(sweep), sweep.grid.scenario["policy.name"]) == ("1", "fixed_arm:Fixed")
        assert (tmp_path / "out/fixed_arm.py").read_text() == source
        assert list(load_keywords(scenario, {"policy": fixed}).classes) == ["fixed_arm:Fixed"]
        fixed.ARM = 2
        assert best_arms(simulate(scenario, policy=fixed)) == "2"
    finally:
        del sys.modules["fixed_arm"]


def test_a_class_object_is_checked_like_any_other():
    class Drawing:
        def command(self, history):
            return random.randrange(2) if history.round > 10**6 else 0

    class Counting:
        pulls = 0

        def command(self, history):
            Counting.pulls += 1
            return 0

    with pytest.raises(InputError, match="draws from a global generator"):
        simulate(**KEYS, policy=Drawing)
    with pytest.raises(InputError, match=r"changes .*Counting\.pulls"):
        simulate(**KEYS, policy=Counting)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (KEYS | {"policy": Last, "scheduler": "never dialled"}, "cannot be sent to a cluster"),
        (KEYS | {"policy": Last()}, "policy: give the class Last and not an object"),
        (KEYS | {"policy": dict}, "lacks a method"),
        (KEYS | {"round": 5}, 'did you mean "rounds"'),
        ({"rounds": 5}, "the keywords are the whole scenario"),
    ],
)
def test_a_mistake_is_named(keys, expected):
    with pytest.raises(InputError, match=expected):
        simulate(**keys)


def test_a_real_run_refuses_a_class_that_its_processes_cannot_import():
    with pytest.raises(InputError, match="policy: other processes cannot import Always"):
        load_keywords(None, KEYS | {"policy": always(0)})
