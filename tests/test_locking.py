import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from cktune import files


def test_writers_take_turns_and_leave_no_lock_file(tmp_path):
    """Each turn removes the file that the others are waiting on."""
    counter = tmp_path / "counter"
    counter.write_text("0")

    def add_one(_):
        with files.locked(counter):
            value = int(counter.read_text())
            time.sleep(0.0005)
            counter.write_text(str(value + 1))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(add_one, range(200)))
    assert (counter.read_text(), list(tmp_path.iterdir())) == ("200", [counter])


def test_the_lock_file_of_a_killed_or_failed_writer_goes(tmp_path):
    (tmp_path / ".ranking.json.lock").touch()
    with pytest.raises(KeyError), files.locked(tmp_path / "ranking.json"):
        raise KeyError
    assert not list(tmp_path.iterdir())
