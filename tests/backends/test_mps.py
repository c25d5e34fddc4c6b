import torch

from amp_nb.backends import backend_for, mps


def test_it_waits_instead_of_using_events_or_copies(monkeypatch):
    waits = []
    monkeypatch.setattr(torch.mps, "synchronize", lambda: waits.append(True))
    monkeypatch.setattr(torch.mps.event, "Event", None)
    backend = backend_for(mps.from_macos(True))
    assert backend.seconds_between(backend.mark(), backend.mark()) >= 0 and len(waits) == 2
    assert backend.read([torch.tensor(2.5)])(False) == [2.5]  # a value on the host is not sent to the GPU
