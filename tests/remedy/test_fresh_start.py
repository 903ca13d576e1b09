import subprocess
import sys

import pytest

from tests.support.jobs import write_script

ASK = "print(fresh_start.reruns_the_job())"


@pytest.mark.parametrize(
    ("body", "reruns"),
    [
        (f"if __name__ == '__main__':\n    {ASK}", False),
        (f"def main():\n    {ASK}\nif '__main__' == __name__:\n    main()", False),
        (ASK, True),
        (f"{ASK}\nif __name__ == '__main__':\n    pass", True),
    ],
)
def test_workers_start_afresh_only_if_importing_the_script_would_not_train(tmp_path, body, reruns):
    script = write_script(tmp_path, f"from hangdog.remedy.heal import fresh_start\n{body}\n")
    assert subprocess.check_output([sys.executable, script], cwd=tmp_path, text=True) == f"{reruns}\n"
