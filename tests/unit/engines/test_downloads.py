import errno
from unittest import mock

import huggingface_hub
import pytest

from moeval.engines.checkpoint import Checkpoint, Model
from moeval.util.errors import BadInput, Unreachable


@pytest.mark.parametrize(("code", "kind"), [(errno.ENOSPC, BadInput), (errno.ECONNREFUSED, Unreachable)])
def test_a_full_disk_is_no_absent_model(monkeypatch, code, kind):
    monkeypatch.setattr(huggingface_hub, "snapshot_download", mock.Mock(side_effect=OSError(code, "failed")))
    with pytest.raises(BadInput) as caught:
        Checkpoint(Model(name="org/model")).weight_files()
    assert caught.type is kind
