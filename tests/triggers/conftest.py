import sys

import pytest

from support import free_port


@pytest.fixture
def torchrun(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}", "--rdzv-id=seven"]
    return [sys.executable, "-m", "torch.distributed.run", *options]
