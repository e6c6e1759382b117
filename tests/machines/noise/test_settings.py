import pytest

from banditfleet_machines.noise import Noise


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"kind": "defective"}, "needs rate, such as rate = 0.3"),
        ({"kind": "defective", "rate": 0.1, "pmf": [1, 0]}, "rate or pmf, not both"),
        ({"kind": "defective", "pmf": [0.5, 0.4]}, "adds up to 0.9"),
        ({"kind": "defective", "rate": 1.5}, "less than or equal to 1"),
        ({"kind": "defective", "rate": float("nan")}, "finite"),
        ({"kind": "defective", "rate": True}, "valid number"),
        ({"kind": "defective", "rate": 0.1, "budget": 5}, "takes no budget"),
        ({"rate": 0.1}, 'kind = "honest" takes no rate'),
        ({"kind": "corrupted"}, "needs attack"),
        ({"kind": "corrupted", "attack": "worst_arm"}, 'did you mean "worst-arm"'),
        ({"kind": "corrupted", "attack": ""}, "unknown attack"),
        ({"kind": "corrupted", "attack": "../mine:Attack"}, "unknown attack"),
        ({"kind": "corrupted", "attack": "poison"}, "needs commands"),
        ({"kind": "corrupted", "attack": "shift", "beta": 0.4}, '"shift" takes no beta'),
        ({"kind": "stuck-reward"}, "needs value"),
        ({"kind": "stuck-command", "arm": 1.5}, "valid integer"),
        ({"after": -1}, "greater than or equal to 0"),
    ],
)
def test_a_noise_that_makes_no_sense_is_refused(settings, complaint):
    with pytest.raises(ValueError, match=complaint):
        Noise(**settings)


def test_a_whole_number_may_be_written_as_a_float():
    assert Noise(after=2e4) == Noise(after=20_000)


@pytest.mark.parametrize(
    ("noise", "complaint"),
    [
        (Noise(kind="defective", pmf=[0.5, 0.25, 0.25]), "one for each of 2 arms"),
        (Noise(kind="stuck-command", arm=2), "numbered 0 to 1"),
    ],
)
def test_a_noise_must_fit_the_arms(noise, complaint):
    noise.check(3)
    with pytest.raises(ValueError, match=complaint):
        noise.check(2)
