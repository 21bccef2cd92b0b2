import os
import secrets
import subprocess
import sys
from pathlib import Path

import pytest
from support import can_unshare


@pytest.mark.skipif(not can_unshare(), reason="it needs user namespaces")
@pytest.mark.long
def test_two_nodes_give_the_local_verdicts_though_workers_are_killed(tmp_path):
    script = (
        f"ip link set lo up && exec {sys.executable} {Path(__file__).with_name('on_cluster.py')}"
    )
    settings = os.environ | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
    command = ["unshare", "-rnm", "sh", "-c", script]
    done = subprocess.run(
        command, cwd=tmp_path, env=settings, capture_output=True, text=True, timeout=550
    )
    assert done.returncode == 0, done.stderr[-4000:]
