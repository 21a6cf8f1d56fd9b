from types import SimpleNamespace

import pytest
import torch

import profiler_daemon
from support.daemons import load, of_type

pytestmark = pytest.mark.usefixtures("served")


def sent_map(path):
    with profiler_daemon.record() as recording:
        pass
    recording.save(path / "run.msgpack")
    return [note["devices"] for note in of_type(load(path / "run.msgpack"), "note") if "devices" in note]


@pytest.mark.parametrize(
    ("visible", "expected"), [("GPU-bb, GPU-aa", [{"0": ["GPU-bb"], "1": ["GPU-aa"]}]), ("3,1", [])]
)
def test_before_cuda_starts_only_uuids_in_the_environment_count(tmp_path, monkeypatch, visible, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: pytest.fail("it initialised CUDA"))
    assert sent_map(tmp_path) == expected


def test_a_started_cuda_is_asked(tmp_path, monkeypatch):
    card = SimpleNamespace(uuid="1f-2e", pci_domain_id=0, pci_bus_id=0x3B, pci_device_id=0)
    for name, answer in {"is_initialized": True, "device_count": 1, "get_device_properties": card}.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    assert sent_map(tmp_path) == [{"0": ["GPU-1f-2e", "0000:3b:00.0"]}]


def test_under_rocm_only_the_used_devices_are_sent(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.2")
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda index: index == 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: SimpleNamespace(uuid=index))
    assert sent_map(tmp_path) == [{"1": ["GPU-1"]}]
    assert any(note.get("renumbered") for note in of_type(load(tmp_path / "run.msgpack"), "note"))
