import pytest

from banditfleet_core.files import replacing


def test_a_file_is_replaced_whole_or_not_at_all(tmp_path):
    path = tmp_path / "file"
    with replacing(path) as draft:
        draft.write_text("first")
        assert not path.exists()

    def write_half():
        with replacing(path) as draft:
            draft.write_text("sec")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_half()
    assert (path.read_text(), list(tmp_path.iterdir())) == ("first", [path])
