import os
import subprocess
import sys

import pytest


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_reader_that_leaves_is_neither_bad_input_nor_a_verdict(unbuffered):
    reader, writer = os.pipe()
    os.close(reader)
    program = "import sys, phasejax.cli; sys.exit(phasejax.cli.main(['reproduce', 'table16', '--list']))"
    with os.fdopen(writer) as pipe:
        done = subprocess.run(
            [sys.executable, "-c", program],
            stdout=pipe,
            stderr=subprocess.PIPE,
            env=os.environ | {"PYTHONUNBUFFERED": unbuffered},
            check=False,
        )
    assert done.returncode == 141
    assert b"pipe" not in done.stderr
