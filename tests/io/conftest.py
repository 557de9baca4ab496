import pytest

from gpuflow_workers.contract.errors import InputError


@pytest.fixture
def save(tmp_path):
    """Writes text or bytes to a file and returns its path."""

    def save(content, name="input.txt"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


@pytest.fixture
def refusal():
    """Returns the message of a call that must fail in one line that names the file."""

    def refusal(function, path, *args, **options):
        with pytest.raises(InputError) as caught:
            function(path, *args, **options)
        message = str(caught.value)
        assert message.startswith(f"{path}: ")
        assert "\n" not in message
        return message

    return refusal
