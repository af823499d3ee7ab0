import pytest


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """The commands' temporary folder, whose name needs quoting. The executable's path names it."""
    folder = tmp_path / 'it\'s a "$folder"'
    folder.mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    return folder
