import os
import subprocess
import sys


def run_python(*arguments, **environment):
    """What a fresh interpreter prints. It must succeed."""
    done = subprocess.run(
        [sys.executable, *arguments],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
